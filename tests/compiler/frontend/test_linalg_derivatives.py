"""Derivatives of the linear algebra in kernels, in both modes and to second order."""

import math

import mpmath
import numpy as np
import pytest
from array_harness import results_of
from matrix_harness import IS_FULL, cases, each, in_full_runs, normal, pulled, pushed, with_values
from numpy import linalg as la

import ka
from ka import ad


def differences(f, a, direction, step=2e-3):
    """Of sixth order, from the debug backend, which is NumPy with the kernel's signs."""
    weights = {1: 3 / 4, 2: -3 / 20, 3: 1 / 60}
    runs = [
        (sign * w, each("debug", f, a + sign * k * step * direction)) for k, w in weights.items() for sign in (1, -1)
    ]
    return [sum(w * results[n] for w, results in runs) / step for n in range(len(runs[0][1]))]


def check_both_modes(backend, f, a):
    rng = np.random.default_rng(0)
    direction = normal(rng, a.shape, a.dtype) / a.shape[-1]
    wanted = differences(f, a, direction)
    for got, want in zip(pushed(backend, f, a, direction), wanted):
        np.testing.assert_allclose(got, want, 1e-7, 1e-7)
    seeds = [normal(rng, x.shape, x.dtype) for x in wanted]
    expected = sum(np.sum(seed * x).real for seed, x in zip(seeds, wanted))
    assert np.sum(pulled(backend, f, a, seeds) * direction).real == pytest.approx(expected, 1e-7, 1e-7)


def check_second_order(backend, f, a):
    """Both modes over a gradient that the kernel takes, against differences of differences."""

    def total(a):
        return sum([np.sum(np.sin(x.real + 0.3)) for x in results_of(f(a))])

    u, v = normal(np.random.default_rng(1), (2, *a.shape), a.dtype) / a.shape[-1]
    slopes = [differences(total, a + k * 1e-3 * u, v)[0] for k in (-2, -1, 1, 2)]
    wanted = np.dot([1, -8, 8, -1], slopes) / 12e-3
    forward = pushed(backend, ad.grad(total), a, u)[0]
    np.testing.assert_allclose(np.sum(forward * v, (1, 2)).real, wanted, 1e-5, 1e-5)
    backward = pulled(backend, ad.grad(total), a, [v])
    np.testing.assert_allclose(np.sum(backward * u, (1, 2)).real, wanted, 1e-5, 1e-5)


def spread(shape, dtype):
    return with_values(np.random.default_rng(2), shape, dtype, 1.0 + np.arange(min(shape)))[None]


SQUARE_FUNCTIONS = {
    "elimination": lambda a: (la.inv(a), la.solve(a, a[0]), la.slogdet(a).logabsdet),
    "cholesky": lambda a: la.cholesky(a + 2 * len(a) * np.eye(len(a))),
    "eigh": lambda a: la.eigh(a),
}
FUNCTIONS = {
    "svd": lambda a: la.svd(a, max(a.shape) - min(a.shape) == 1 and a.dtype == float),
    "qr": lambda a: la.qr(a),
}


@cases([((2, 2), "f8")], [((3, 3), "f8"), ((5, 5), "f8"), ((2, 2), "c16"), ((1, 1), "f8")])
@pytest.mark.parametrize("name", SQUARE_FUNCTIONS)
def test_square_matrices(interpreter, name, shape, dtype):
    check_both_modes(interpreter, SQUARE_FUNCTIONS[name], spread(shape, dtype))
    if IS_FULL:
        check_second_order(interpreter, SQUARE_FUNCTIONS[name], spread(shape, dtype))


@cases([((2, 2), "f8")], [((3, 2), "f8"), ((2, 4), "f8"), ((5, 5), "f8"), ((3, 2), "c16")])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_matrix(interpreter, name, shape, dtype):
    check_both_modes(interpreter, FUNCTIONS[name], spread(shape, dtype))
    if IS_FULL:
        check_second_order(interpreter, FUNCTIONS[name], spread(shape, dtype))


@cases([((3, 3), "f8")], [((2, 2), "f8"), ((4, 4), "f8"), ((6, 6), "f8"), ((4, 4), "c16")])
def test_a_determinant_at_every_rank(interpreter, shape, dtype):
    rng, n = np.random.default_rng(3), shape[0]
    masks = [np.arange(n) < rank for rank in range(n + 1)]
    a = np.array([x for mask in masks for x in (with_values(rng, shape, dtype, mask), np.diag(mask)[::-1])], dtype)
    check_both_modes(interpreter, la.det, a)
    if IS_FULL:
        check_second_order(interpreter, la.det, a)


def clustered(shape, dtype, is_symmetric):
    rng, steps = np.random.default_rng(4), np.arange(min(shape))
    spectra = [1 + 0 * steps, 1 + steps // 2, 1 + 1e-9 * steps, 1 + 1e-4 * steps, 1 + steps]
    return np.array([np.eye(*shape), *(with_values(rng, shape, dtype, x, is_symmetric) for x in spectra)])


@cases([((2, 2), "f8")], [((3, 3), "f8"), ((5, 5), "f8"), ((3, 2), "f8"), ((2, 3), "f8"), ((2, 2), "c16")])
def test_polar_at_repeated_values(interpreter, shape, dtype):
    a = clustered(shape, dtype, False)
    a[2, 0] *= -1
    check_both_modes(interpreter, ka.polar, a)
    check_second_order(interpreter, ka.polar, a[:3])


def hencky(a):
    return ka.matrix_function(math.log, a)


@cases([((2, 2), "f8")], [((3, 3), "f8"), ((5, 5), "f8"), ((2, 2), "c16")])
def test_a_matrix_function_at_repeated_values(interpreter, shape, dtype):
    a = clustered(shape, dtype, True)
    check_both_modes(interpreter, hencky, a)
    check_second_order(interpreter, hencky, a)


@in_full_runs
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f8", 2e-12)])
def test_divided_differences_keep_their_digits_at_every_gap(dtype, tolerance):
    def functions(a):
        return hencky(a)[0, 1], ka.matrix_function(lambda x: math.exp(x) - math.e, a)[0, 1]

    a = np.array([np.diag([1, 1 + gap]) for gap in np.geomspace(1e-17, 5, 60)], dtype)
    for got, f in zip(pushed("cpu", functions, a, 0 * a + 1), (mpmath.log, mpmath.exp)):
        with mpmath.workdps(60):
            ends = [mpmath.mpf(float(x)) + 1e-30 for x in a[:, 1, 1]]
            np.testing.assert_allclose(got, [float((f(x) - f(1)) / (x - 1)) for x in ends], tolerance)


@in_full_runs
def test_a_matrix_function_may_close_over_what_is_differentiated(interpreter):
    def power(a):
        exponent = a[0, 0] + 0.5
        return ka.matrix_function(lambda x: x**exponent, a)

    check_both_modes(interpreter, power, a := clustered((2, 2), "f8", True))
    with pytest.raises(ka.DifferentiationError, match="closes over"):
        pushed(interpreter, ad.grad(lambda a: power(a).sum()), a, a + 1)


@pytest.mark.parametrize("function", [la.eigh, la.svd][: 1 + IS_FULL])
def test_only_the_vectors_of_a_repeated_value_are_a_fault(interpreter, function):
    a = with_values(np.random.default_rng(5), (3, 3), float, [1, 1, 3], True)[None]
    values, vectors, alone = (1, 0, 0) if function is la.svd else (0, 1, 2)

    def sound(a):
        found = function(a)
        return np.sum(found[values] ** 3), found[vectors][:, alone]

    check_both_modes(interpreter, sound, a)
    for run, seed in ((pushed, a + 1), (pulled, [np.ones((1, 3))])):
        with pytest.raises(
            ka.DifferentiationError, match=r"(?s)(?=.*ka\.polar)(?=.*ka\.matrix_function).*function\(a\)"
        ):
            run(interpreter, lambda a: function(a)[vectors][:, 1], a, seed)


@in_full_runs
def test_what_has_no_derivative_is_a_fault(interpreter):
    a = np.zeros((1, 2, 2))
    third = ad.grad(lambda a: ad.grad(lambda b: hencky(b + np.eye(2))[0, 1])(a)[0, 0])
    for f, message in ((ka.polar, "does not fix the rotation"), (la.qr, "dependent"), (third, "two orders")):
        with pytest.raises(ka.DifferentiationError, match=message):
            pushed(interpreter, f, a, a + 1)


def test_the_hencky_strain_on_the_host():
    def shear(f):
        return ka.matrix_function(np.log, ka.polar(f)[1])[0, 1]

    np.testing.assert_allclose(np.asarray(ad.grad(shear)(np.eye(2))), [[0, 0.5], [0.5, 0]], atol=1e-15)


@in_full_runs
@pytest.mark.parametrize("f", [lambda a: la.solve(a, a[0]), lambda a: la.eigvalsh(a), lambda a: ka.polar(a)[0]])
def test_large_matrices(f):
    check_both_modes("cpu", f, spread((18, 18), "f8"))

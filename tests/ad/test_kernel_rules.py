"""Custom rules on small arrays and with several results, and the library's rules, which are linear maps."""

import math

import numpy as np
import pytest
from gradient_helpers import expect, floats

import ka
from ka import ad
from ka.compiler.frontend.library.tangent_rules import differentiable_if, with_tangent


def cube_root(x):
    r = x
    while abs(r**3 - x) > 1e-14:
        r -= (r**3 - x) / (3 * r * r)
    return ka.stop_gradient(r)


ad.custom_rule(cube_root)(lambda x: (1 / (3 * cube_root(x) ** 2),))


def polar(v, scale):
    length = ka.stop_gradient(math.sqrt(v @ v))
    return length * ka.stop_gradient(scale), ka.stop_gradient(v) / length, len(v)


@ad.custom_rule(polar)
def _(v, scale):
    length, unit, _ = polar(v, 1.0)
    return (scale * unit, length), ((np.eye(len(v)) - unit[:, None] * unit) / length, None), None


def test_a_rule_that_calls_its_function_has_every_order(interpreter):
    @ka.kernel
    def kernel(y, x):
        y[0] = ad.grad(ad.grad(ad.grad(ad.grad(cube_root))))(x[0])

    (y, _) = expect(kernel, [floats(0), floats(8)], [0], {1: 880 / 243 / 2**14}, ndrange=1, backend=interpreter)
    assert y[0] == pytest.approx(-80 / 81 / 2**11)


def test_several_results_of_small_arrays(interpreter):
    @ka.kernel
    def kernel(y, x, scale):
        length, unit, _ = polar(x[0], scale)
        y[0] = length + 25 * unit[0] + ad.grad(lambda v: polar(v, scale)[0])(x[1])[1] * 125

    x = np.array([[3.0, 4], [3, 4]])
    wanted = {1: [[1.2 + 3.2, 1.6 - 2.4], [-24, 18]], 2: 5 + 100}
    expect(kernel, [floats(0), x, 2.0], [0], wanted, ndrange=1, backend=interpreter)


def test_a_rule_may_take_derivatives_but_not_of_its_own_function(interpreter):
    def step(x):
        return 1.0 if x > 0 else 0.0

    def circular(x):
        return x * x

    ad.custom_rule(step)(lambda x: (ad.grad(math.tanh)(x),))
    ad.custom_rule(circular)(lambda x: (ad.grad(circular)(x),))

    @ka.kernel
    def kernel(y, x, f):
        y[0] = f(x[0])

    options, slope = {"ndrange": 1, "backend": interpreter}, 1 - math.tanh(2) ** 2
    expect(kernel, [floats(0), floats(2), ad.grad(step)], [0], {1: -2 * math.tanh(2) * slope}, **options)
    kernel(y := floats(0), floats(2), circular, **options)
    assert y == 4
    with pytest.raises(ka.DifferentiationError, match="needs that very rule"):
        expect(kernel, [y, floats(2), circular], [0], {1: 4}, **options)


def slopes(function, partials, backend):
    ad.custom_rule(function)(partials)

    @ka.kernel
    def kernel(y, x):
        y[:] = function(x[0], x)

    x, y, dy = np.arange(1.0, 5).reshape(2, 2), np.zeros(2), np.zeros(2)
    kernel(y, x, ndrange=1, backend=backend)
    ad.forward(kernel, ad.Duplicated(y, dy), ad.Duplicated(x, x * 10), ndrange=1, backend=backend)
    return dy.tolist()


def test_the_shapes_that_a_partial_derivative_may_have(interpreter):
    assert slopes(lambda v, x: v + 1, lambda v, x: (((1, 2), (3, 4)), None), interpreter) == [50, 110]
    assert slopes(lambda v, x: v + 1, lambda v, x: (v, None), interpreter) == [10, 40]
    assert slopes(lambda v, x: v, lambda v, x: (3.0, 0.0), interpreter) == [30, 60]
    assert slopes(lambda v, x: v[0] + x[1, 1], lambda v, x: (v, x), interpreter) == [350, 350]


def doubling(v, x):
    v *= 2
    return v


@pytest.mark.parametrize(
    ("function", "partials", "message"),
    [
        (lambda v, x: v + 1, lambda v, x: (np.ones(3), None), r"must have the shape \(2, 2\), not \(3,\)"),
        (lambda v, x: (v[0], v[1]), lambda v, x: (v, None), "for each result a tuple of 2"),
        (lambda v, x: (v[0], v[1]), lambda v, x: ((v, None),), "an entry for each result"),
        (lambda v, x: v * x[1], lambda v, x: (x[1], None), "also reads differentiated data"),
        (doubling, lambda v, x: (2.0, None), "updates an array in place"),
    ],
)
def test_a_rule_that_does_not_fit_stops_only_differentiation(interpreter, function, partials, message):
    with pytest.raises(ka.DifferentiationError, match=message):
        slopes(function, partials, interpreter)


def substituted(a, b):
    x = b.copy()
    for row in range(len(b)):
        for column in range(row):
            x[row] -= a[row, column] * x[column]
        x[row] /= a[row, row]
    return x


def _solved_tangent(args, x, tangents):
    (a, _), (da, db) = args, tangents
    return substituted(a, db - da @ x)


solved = with_tangent(lambda a, b: ka.stop_gradient(substituted(a, b)), _solved_tangent)


@pytest.mark.parametrize("n", [2, 9])
def test_a_linear_map_is_transposed_and_has_a_second_order(interpreter, n):
    @ka.kernel
    def kernel(y, a, b):
        y[:] = ad.grad(lambda a: solved(a, b).sum())(a)

    rng = np.random.default_rng(0)
    a, da, b, seed = (
        np.tril(rng.random((n, n))) + np.eye(n),
        np.tril(rng.random((n, n))),
        rng.random(n),
        rng.random((n, n)),
    )

    def gradient(a):
        return -np.outer(np.linalg.solve(a.T, np.ones(n)), np.linalg.solve(a, b))

    y, dy, back, options = np.zeros((n, n)), np.zeros((n, n)), np.zeros((n, n)), {"ndrange": 1, "backend": interpreter}
    ad.forward(kernel, ad.Duplicated(y, dy), ad.Duplicated(a, da), b, **options)
    np.testing.assert_allclose(y, gradient(a), 1e-11)
    np.testing.assert_allclose(dy, gradient(a + 1e-30j * da).imag * 1e30, 1e-10)
    ad.reverse(kernel, ad.Duplicated(y, seed.copy()), ad.Duplicated(a, back), b, **options)
    assert np.vdot(back, da) == pytest.approx(np.vdot(seed, dy))


def _halves_tangent(args, result, tangents):
    return 2 * args[0] * tangents[0], differentiable_if(np.sign(args[0]) * tangents[0], args[0] != 0, "a kink")


halves = with_tangent(lambda x: (x * x, abs(x)), _halves_tangent)


def test_a_fault_needs_its_result_to_be_differentiated(interpreter):
    @ka.kernel
    def kernel(y, z, x):
        y[0], z[0] = halves(x[0])

    options = {"ndrange": 1, "backend": interpreter}
    expect(kernel, [floats(0), floats(0), floats(-3)], [0, 1], {2: -7}, **options)
    for mode in (ad.forward, ad.reverse):
        y, z, x = (ad.Duplicated(floats(0), floats(1)) for _ in range(3))
        mode(kernel, y, ad.Const(floats(0)), x, **options)
        with pytest.raises(ka.DifferentiationError, match=r"(?s)a kink.*halves\(x\[0\]\)"):
            mode(kernel, y, z, x, **options)

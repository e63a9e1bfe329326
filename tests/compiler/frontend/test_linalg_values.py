"""np.linalg, ka.polar and ka.matrix_function in kernels: values, conventions and faults."""

import mpmath
import numpy as np
import pytest
import scipy.linalg
from array_harness import agree
from matrix_harness import IS_FULL, cases, dagger, each, in_full_runs, normal, with_values
from numpy import linalg as la

import ka

SQUARE = cases(
    [((3, 3), "f4")],
    [((n, n), d) for n, d in [(1, "f8"), (2, "f4"), (2, "f8"), (3, "f8"), (4, "f4"), (7, "f8"), (32, "f4")]]
    + [((1, 1), "c16"), ((2, 2), "c8"), ((5, 5), "c16")],
)


def awkward(shape, dtype, is_symmetric=False):
    """Ill-conditioned, singular, reflected, repeated, graded, tiny and huge matrices."""
    rng, n, limits = np.random.default_rng(1), min(shape), np.finfo(dtype)
    steps = np.arange(n)
    spectra = [1 + steps, np.ones(n), 1 + steps // 2, 1 + steps * limits.eps**0.5, limits.eps ** (steps / n), steps]
    spectra += [steps == 0, (-1.0) ** steps, *rng.standard_normal((12, n))]
    stack = [with_values(rng, shape, dtype, values, is_symmetric) for values in spectra]
    stack += [np.eye(*shape), -np.eye(*shape), np.eye(*shape)[::-1], np.zeros(shape), np.ones(shape)]
    stack += [np.eye(*shape) * np.logspace(0, -12, shape[1])]
    stack += [x * scale for x in stack[:2] for scale in (limits.tiny / limits.eps, limits.max / 64 / n)]
    return np.array(stack, dtype)


def sizes(stack):
    return np.maximum(abs(stack).max((1, 2), keepdims=True), np.finfo(stack.dtype).tiny).astype(float)


def near(got, want, stack, scale=1):
    """To the few roundings that LAPACK allows itself."""
    allowed = 6 * max(stack.shape[1:]) * np.finfo(stack.dtype).eps
    assert got.shape == np.broadcast_shapes(got.shape, np.shape(want))
    np.testing.assert_array_less(abs(got / scale - want / scale), allowed)


def wide(stack):
    return stack.astype(np.result_type(stack, float))


def orthonormal(q, stack):
    near(dagger(q) @ q, np.eye(q.shape[-1]), stack)


@cases(
    [((3, 3), "f4")],
    [((2, 2), "f4"), ((3, 3), "f8"), ((3, 2), "f8"), ((2, 6), "f4"), ((1, 1), "f8"), ((4, 1), "f4"), ((32, 32), "f4")]
    + [((2, 2), "c16"), ((6, 3), "c8"), ((3, 5), "c16"), ((12, 12), "f8")],
)
def test_factors_of_any_matrix(quick_backend, shape, dtype):
    a, n = awkward(shape, dtype), min(shape)
    u, s, vh, q, r, rotation, stretch = each(quick_backend, lambda a: (la.svd(a), la.qr(a), ka.polar(a)), a)
    scale = sizes(a) * n**0.5
    near(s, la.svdvals(wide(a)), a, scale[:, 0])
    assert (np.diff(s) <= 0).all() and (s >= 0).all()
    near(u[..., :n] * s[:, None] @ vh[:, :n], a, a, scale)
    near(q @ r, a, a, scale)
    near(rotation @ stretch, a, a, scale)
    for basis in (u, vh, q, rotation if shape[0] >= shape[1] else dagger(rotation)):
        orthonormal(basis, a)
    near(stretch, np.array([scipy.linalg.polar(x)[1] for x in wide(a)]), a, scale)
    for k in (0, 1, 7, 20, 21, 22):  # whose factors are unique
        near(rotation[k], scipy.linalg.polar(wide(a)[k])[0], a, n)
        near(q[k], la.qr(a[k]).Q, a, 4 * n)
    assert (r == np.triu(r)).all() and (stretch == dagger(stretch)).all()


@SQUARE
def test_symmetric_matrices(quick_backend, shape, dtype):
    a = awkward(shape, dtype, is_symmetric=True)
    spoilt = np.tril(a) + np.triu(np.full(shape, np.nan, dtype), 1)
    w, v = each(quick_backend, la.eigh, spoilt)
    scale = sizes(a) * shape[0] ** 0.5
    near(w, la.eigvalsh(wide(a)), a, scale[:, 0])
    near(v * w[:, None] @ dagger(v), a, a, scale)
    orthonormal(v, a)
    assert (np.diff(w) >= 0).all()
    (size,) = each(quick_backend, lambda a: ka.matrix_function(abs, a), a)
    near(size, np.array([scipy.linalg.polar(x)[1] for x in wide(a)]), a, scale)


@SQUARE
def test_elimination(quick_backend, shape, dtype):
    rng, n, eps = np.random.default_rng(2), shape[0], np.finfo(dtype).eps
    spectra = [np.ones(n), np.geomspace(1, 1000 * eps, n), np.where(np.arange(n), eps**0.5, 1)]
    stack = [with_values(rng, shape, dtype, values) for values in spectra] + list(normal(rng, (5, *shape), dtype))
    a = np.array([*stack, np.eye(n)[::-1], np.eye(n, k=-1) + np.eye(n, k=n - 1) + 1e-20 * np.eye(n)], dtype)

    def results(a):
        return la.inv(a), la.solve(a, a[0]), la.det(a), la.slogdet(a)

    inverse, x, det, sign, logarithm = each(quick_backend, results, a)
    condition = la.cond(wide(a))
    near(inverse, la.inv(wide(a)), a, sizes(inverse) * condition[:, None, None])
    near(np.einsum("kij,kj->ki", wide(a), x), a[:, 0], a, sizes(a)[:, 0] * abs(x).max(1, keepdims=True))
    near(det, la.det(wide(a)), a, abs(det) * condition + np.finfo(dtype).tiny / eps)
    near(sign, la.slogdet(wide(a)).sign, a, condition)
    near(logarithm, la.slogdet(wide(a)).logabsdet, a, condition)
    definite = np.array([with_values(rng, shape, dtype, values, True) for values in spectra])
    lower, upper = each(
        quick_backend, lambda a: (la.cholesky(np.tril(a)), la.cholesky(np.triu(a), upper=True)), definite
    )
    near(lower @ dagger(lower), definite, a)
    near(dagger(upper) @ upper, definite, a)
    near(lower[0], la.cholesky(definite[0]), a)


def test_a_determinant_keeps_its_digits_and_its_range(interpreter):
    rng = np.random.default_rng(3)
    stack = [
        with_values(rng, (3, 3), "f4", [1, 1e-4, 1e-4]),
        np.diag([1e30, 1e-30, 1e-30]),
        np.diag([1e-30, 1e30, 1e30]),
    ]
    a = np.array([*stack, np.arange(9).reshape(3, 3)], "f4")
    with mpmath.workdps(80):
        wanted = [float(mpmath.det(mpmath.matrix(x.tolist()))) for x in a]
    np.testing.assert_allclose(each(interpreter, la.det, a)[0], wanted, 2e-3, 1e-40)


@in_full_runs
def test_options_stacks_and_integers(interpreter):
    a = normal(np.random.default_rng(4), (1, 2, 3, 2), float)
    functions = [
        lambda a: (la.det(a[:, :2]), la.slogdet(a[:, 1:]).sign, la.solve(a[:, :2], a[0, 0]), la.solve(a[0, :2], a.mT)),
        lambda a: (la.qr(a, "complete"), la.qr(a[0].T, mode="r"), la.eigh(a[0, :2], "U").eigenvalues),
        lambda a: (la.svd(a[0], compute_uv=False), la.svd(a[0, :2], hermitian=True).S, la.norm(a[0, :1], "nuc")),
        lambda a: (la.inv((a[0, :2] * 9).astype(np.int8)), la.matrix_power(a[0, :2], -2)),
        lambda a: la.solve([[a[0, 0, 0].astype(np.float32)]], (1j,)),
    ]
    agree(interpreter, functions, a)


@pytest.mark.parametrize("shape", [(2, 2), (3, 2), (1, 3)] if IS_FULL else [(2, 1)])
def test_every_backend_gives_vectors_the_same_signs(interpreter, shape):
    def vectors(a):
        return la.svd(a), la.eigh(a @ a.T)

    a = np.array([*normal(np.random.default_rng(5), (4, *shape), float), 1 + np.eye(*shape)])
    for got, want in zip(each(interpreter, vectors, a), each("debug", vectors, a)):
        np.testing.assert_allclose(got, want, atol=1e-12)


def test_what_is_not_finite_gives_nan(interpreter):
    def results(a):
        return la.svd(a), la.eigh(a), ka.polar(a), ka.matrix_function(np.exp, a)

    a = np.array([np.eye(3 if IS_FULL else 2) + 0.1] * 2)
    a[:, 1, 0] = np.nan, np.inf
    for backend in (interpreter, "debug"):
        assert all(np.isnan(x).all() for x in each(backend, results, a))
        assert all(np.isnan(x).any() for x in each(backend, lambda a: (la.inv(a), la.det(a), la.cholesky(a)), a[:1]))


@pytest.mark.parametrize(
    ("function", "matrix"),
    [
        (lambda a: la.inv(a), np.arange(1.0, 10).reshape(3, 3) / 10),  # whose last pivot is rounding error
        (lambda a: la.solve(a, a[0]), [[1.0, 2], [2, 4]]),
        (lambda a: la.cholesky(a), [[1.0, 2], [2, 1]]),
    ],
)
def test_a_singular_matrix_is_a_fault(quick_backend, function, matrix):
    with pytest.raises(la.LinAlgError, match=r"(?s)singular.*work-item 1 .*lambda a: la\.") as caught:
        each(quick_backend, function, np.array([np.eye(len(matrix)), matrix]))
    assert isinstance(caught.value, ka.KernelLinAlgError) and isinstance(caught.value, ka.KernelAssertionError)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: la.inv(a[:2]), r"square matrix.*\(2, 3\)"),
        (lambda a: la.svd(a[0]), r"a matrix.*\(3,\)"),
        (lambda a: la.solve(a, a[0, :2]), r"\(3, 3\) and \(2,\)"),
        (lambda a: la.det(a.astype(np.float16)), "float16"),
        (lambda a: la.qr(a, "raw"), "'reduced', 'complete' or 'r'"),
        (lambda a: ka.matrix_function(lambda x: (x, x), a), "must take a real number"),
    ],
)
def test_refusals(interpreter, function, message):
    with pytest.raises(ka.CompileError, match=message):
        ka.kernel(lambda a: function(a) and None)(np.eye(3), ndrange=1, backend=interpreter)


@in_full_runs
def test_on_the_host():
    f = normal(np.random.default_rng(6), (2, 2, 2), float)
    s = f @ f.mT
    for given in (np.asarray, ka.backend("cpu").asarray):
        for got, want in zip(ka.polar(given(f[0])), scipy.linalg.polar(f[0])):
            assert type(got) is type(given(f))
            np.testing.assert_allclose(np.asarray(got), want, atol=1e-14)
        np.testing.assert_allclose(np.asarray(ka.matrix_function(np.exp, given(s))), scipy.linalg.expm(s), 1e-12)
        with pytest.raises(la.LinAlgError, match=r"square.*\(1, 2\)"):
            ka.matrix_function(np.exp, given(s[0, :1]))

"""Linear algebra: values against NumPy, and derivatives against its finite differences."""

import numpy as np
import pytest
from array_cases import IS_LONG, is_thorough
from library_cases import close, sample, with_float64

import ka
from ka import ad
from ka import array as xp

CPU = ka.backend("cpu")


def back(a):
    return a.mT.conj()


def rebuilt(left, values, right):
    """The same whatever the signs of the vectors."""
    return (left * (values * values)[..., None, :]) @ right


def positive(a):
    return a + 20 * np.eye(a.shape[-1])  # as one triangle gives it, the matrix is positive definite


SQUARE = {
    "solve": lambda la, a: la.solve(a, a[0, :, :2] * a[1, :, :2]),
    "solve for a vector": lambda la, a: la.solve(a, a[0, 0]),
    "inv": lambda la, a: la.inv(a),
    "det": lambda la, a: la.det(a),
    "slogdet": lambda la, a: la.slogdet(a).sign * la.slogdet(a).logabsdet,
    "cholesky": lambda la, a: la.cholesky(positive(a)),
    "upper cholesky": lambda la, a: la.cholesky(positive(a), upper=True),
    "eigh": lambda la, a: rebuilt((found := la.eigh(a)).eigenvectors, found.eigenvalues, back(found.eigenvectors)),
    "eigvalsh": lambda la, a: la.eigvalsh(a, "U"),
    "matrix_power": lambda la, a: la.matrix_power(a, -5),
}
OBLONG = {
    "q": lambda la, a: la.qr(a).Q,
    "r": lambda la, a: la.qr(a, "r"),
    "svd": lambda la, a: rebuilt(*la.svd(a, full_matrices=False)),
    "svdvals": lambda la, a: la.svdvals(a),
    "pinv": lambda la, a: la.pinv(a),
    "norms": lambda la, a: la.matrix_norm(a, ord="nuc") + la.norm(a, axis=(2, 1), ord=1) * la.norm(a),
}
CASES = [(name, f, (2, 3, 3)) for name, f in (SQUARE | OBLONG).items()]
CASES += [(name, f, shape) for name, f in OBLONG.items() for shape in ((2, 4, 3), (2, 3, 4))]


def test_values_agree_with_numpy(ka_backend):
    device = with_float64(ka_backend)
    for name, f, shape in CASES:
        if IS_LONG or name == "svdvals" or (is_thorough(device) and not device.device.runs_python):
            close(f(xp.linalg, device.asarray(a := sample(shape))), f(np.linalg, a), 1e-9)


@pytest.mark.parametrize("dtype", "fdFD")
def test_matrices_that_are_large_enough_for_a_gpus_library(dtype, ka_backend):
    device = with_float64(ka_backend)

    def given(*shape):
        return sample((2, *shape), dtype in "FD").astype(dtype)

    def check(found, expected):
        close(found, np.asarray(expected), 2e-3 if dtype in "fF" else 1e-9)

    if not is_thorough(device):
        pytest.skip("the host does them, as for smaller ones")
    la, a, b = xp.linalg, positive(given(70, 70)).astype(dtype) + 20 * np.eye(70, dtype=dtype), given(70, 5)
    check(la.solve(device.asarray(a), b), np.linalg.solve(a, b))
    check(la.cholesky(device.asarray(a)), np.linalg.cholesky(a))
    check(la.eigvalsh(device.asarray(a)), np.linalg.eigvalsh(a))
    found, expected = [each.numpy() for each in la.eigh(device.asarray(a))], np.linalg.eigh(a)
    check(*[rebuilt(vectors, values, back(vectors)) for values, vectors in (found, expected)])
    for a in given(80, 70), given(70, 80):
        check(la.svdvals(device.asarray(a)), np.linalg.svdvals(a))
        for is_full in False, True:
            u, s, vh = (each.numpy() for each in la.svd(device.asarray(a), is_full))
            q, r = (each.numpy() for each in la.qr(device.asarray(a), "complete" if is_full else "reduced"))
            check((u[..., :70] * s[:, None]) @ vh[:, :70], a)
            check(q @ np.triu(r), a)
            for basis in u, back(vh), q:
                check((back(basis) @ basis)[1], np.eye(basis.shape[2], dtype=dtype))
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        la.solve(device.zeros((70, 70), dtype), b)
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        la.cholesky(device.zeros((70, 70), dtype))


@pytest.mark.parametrize("is_complex", [False, True][: 1 + IS_LONG])
@pytest.mark.parametrize(
    "name, f, shape", CASES if IS_LONG else CASES[2:4], ids=lambda each: each if type(each) is str else ""
)
def test_derivatives_agree_with_finite_differences(name, f, shape, is_complex):
    a, v, step = sample(shape, is_complex), sample(shape, is_complex), 1e-4
    a += 2 * np.eye(*shape[1:])
    near = [f(np.linalg, a + n * step * v) for n in (-1, 0, 1)]
    slope, curvature = (near[2] - near[0]) / (2 * step), (near[0] - 2 * near[1] + near[2]) / step**2
    seed, point, direction = sample(slope.shape, np.iscomplexobj(slope)), CPU.asarray(a), CPU.asarray(v)
    close(ad.jvp(lambda a: f(xp.linalg, a), [point], [direction])[1], slope, 1e-4)
    gradient = ad.grad(lambda a: xp.sum((f(xp.linalg, a) * seed).real))
    close((gradient(point).numpy() * v).sum().real, (slope * seed).sum().real, 1e-4)
    second = ad.jvp(gradient, [point], [direction])[1].numpy()
    close((second * v).sum().real, (curvature * seed).sum().real, 1e-3)
    if IS_LONG and not is_complex and shape[1] == shape[2]:
        close(ad.grad(lambda a: xp.sum(gradient(a) * direction))(point), second, 1e-8)
        jitted = ka.jit(gradient)
        for _ in range(3):
            close(jitted(point), gradient(point).numpy(), 1e-10)


def test_derivatives_at_singular_matrices_and_repeated_values():
    close(ad.grad(xp.linalg.det)(CPU.asarray([[1.0, 2.0], [2.0, 4.0]])), np.array([[4.0, -2.0], [-2.0, 1.0]]))
    close(ad.grad(lambda a: xp.linalg.eigh(a)[0].sum())(CPU.asarray(np.eye(2))), np.eye(2))
    with pytest.raises(ka.DifferentiationError, match="repeated value"):
        ad.grad(lambda a: xp.linalg.eigh(a)[1].sum())(CPU.asarray(np.eye(2)))
    with pytest.raises(ka.DifferentiationError, match='mode="reduced"'):
        ad.grad(lambda a: xp.linalg.qr(a, "complete").Q.sum())(CPU.asarray(sample((3, 2))))


def test_a_singular_matrix_is_an_error_when_replayed_too(ka_backend):
    device = with_float64(ka_backend)
    solve, b = ka.jit(xp.linalg.solve), device.asarray([2.0, 4.0])
    for _ in range(4):
        close(solve(device.asarray(2 * np.eye(2)), b), np.array([1.0, 2.0]))
    for function in xp.linalg.solve, solve:
        with pytest.raises(np.linalg.LinAlgError, match=r"(?s)singular.*test_array_linalg\.py"):
            function(device.asarray(np.ones((2, 2))), b)
    close(solve(device.asarray(np.eye(2)), b), np.array([2.0, 4.0]))


def test_empty_matrices_and_wrong_shapes():
    for shape in (0, 2, 2), (2, 0, 0):
        for f in SQUARE["inv"], SQUARE["det"], SQUARE["slogdet"], SQUARE["eigvalsh"], OBLONG["q"], OBLONG["pinv"]:
            close(f(xp.linalg, CPU.zeros(shape)), f(np.linalg, np.zeros(shape)))
    for words, work in [
        ("square matrices", lambda: xp.linalg.inv(CPU.zeros((2, 3)))),
        ("a matrix or a stack", lambda: xp.linalg.qr(CPU.zeros(3))),
        ("needs 2 rows", lambda: xp.linalg.solve(CPU.zeros((2, 2)), CPU.zeros(3))),
        ("order of a matrix", lambda: xp.linalg.matrix_norm(CPU.zeros((2, 2)), ord=3)),
    ]:
        with pytest.raises(ValueError, match=words):
            work()

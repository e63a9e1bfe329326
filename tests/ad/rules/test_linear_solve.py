"""ad.linear_solve against NumPy's dense solver, and complex-step derivatives of that."""

from types import SimpleNamespace

import numpy as np
import pytest

import ka
from ka import ad
from ka import array as xp

N = 12
cpu = ka.backend("cpu")
RNG = np.random.default_rng(0)
K, B, W = RNG.uniform(0.5, 1.5, (3, N))


@ka.kernel
def diffuse(y, x, k, shift, drift):
    i = ka.global_id()
    y[i] = (2 + shift + k[i]) * x[i + 1] - (1 + drift) * x[i] - x[i + 2]


def operator(k, shift, drift=0.0):
    def matvec(x):
        padded, y = k.backend.zeros(N + 2, x.dtype), xp.empty_like(x)
        padded[1:-1] = x
        diffuse(y, padded, k * k, shift, drift, ndrange=N)
        return y

    return matvec


def dense(k, shift, drift=0.0):
    return np.diag(2 + shift + k * k) - (1 + drift) * np.eye(N, k=-1) - np.eye(N, k=1)


def close(found, expected, tolerance=1e-8):
    np.testing.assert_allclose(np.array(found), expected, rtol=0, atol=tolerance * np.abs(expected).max())


def slopes(f, *args):
    flat = np.hstack(args)
    cuts = np.cumsum([np.size(each) for each in args])[:-1]
    return np.array([f(*np.split(flat + 1e-30j * e, cuts)).imag.item() * 1e30 for e in np.eye(len(flat))])


def cost(k, shift, b, drift=0.0, **options):
    x = ad.linear_solve(operator(k, shift, drift), b, **{"symmetric": not drift, **options})
    k[...] = 0  # the derivative must keep what the operator was
    return xp.sum((x + 1) ** 2 * k.backend.asarray(W))


def numpy_cost(k, shift, b, drift=0.0):
    return (np.linalg.solve(dense(k, shift, drift), b) + 1) ** 2 @ W


def require_gradient(gradient, backend, k=K, shift=0.3, b=B, drift=0.0):
    found = gradient(backend.asarray(k), shift, backend.asarray(b))
    close(np.hstack([*map(np.array, found)]), slopes(lambda *a: numpy_cost(*a, drift), k, shift, b))


@pytest.mark.parametrize("drift", [0.0, 0.5])
def test_values_and_both_modes(quick_backend, drift):
    k, b = quick_backend.asarray(K), quick_backend.asarray(B)
    close(ad.linear_solve(operator(k, 0.3, drift), b, symmetric=not drift), np.linalg.solve(dense(K, 0.3, drift), B))
    require_gradient(ad.grad(lambda *a: cost(*a, drift), (0, 1, 2)), quick_backend, drift=drift)
    tangent = ad.jvp(lambda *a: cost(*a, drift), (k, 0.3, b), (b, 2.0, k))[1]
    close(tangent, slopes(lambda *a: numpy_cost(*a, drift), K, 0.3, B) @ np.r_[B, 2, K])


@pytest.mark.parametrize("b", [np.zeros(N), np.sin(np.pi * np.arange(1, N + 1) / (N + 1))], ids=["zero", "smooth"])
def test_a_right_hand_side_that_needs_no_or_one_iteration(quick_backend, b):
    require_gradient(ad.grad(cost, (0, 1, 2)), quick_backend, np.ones(N), 0.0, b)


@pytest.mark.parametrize("is_inside", [False, True])
def test_under_jit(is_inside):
    gradient = ad.grad(ka.jit(cost), (0, 1, 2)) if is_inside else ka.jit(ad.grad(cost, (0, 1, 2)))
    for n in range(1, 5):
        require_gradient(gradient, cpu, K * n, 0.1 * n, B + n)


def test_second_and_third_order():
    def f(shift):
        return cost(cpu.asarray(K, copy=True), shift, cpu.asarray(B), 0.5)

    inverse = np.linalg.inv(dense(K, 0.3, 0.5))
    x, first, second, third = [
        sign * np.linalg.matrix_power(inverse, n + 1) @ B for n, sign in enumerate((1, -1, 2, -6))
    ]
    close(ad.grad(ad.grad(f))(0.3), 2 * W @ (first**2 + (x + 1) * second))
    close(ad.jvp(ad.grad(ad.grad(f)), (0.3,), (1.0,))[1], 2 * W @ (3 * first * second + (x + 1) * third))


@pytest.mark.parametrize("wrap", [lambda f: f, ka.jit], ids=["plain", "jit"])
def test_in_a_checkpointed_loop_with_an_operator_that_changes(wrap):
    def simulate(k, shift, b):
        def step(u, n):
            k[...] = 0.9 * k
            return ad.linear_solve(operator(k, shift * n), u, symmetric=True)

        return xp.sum(ad.checkpointed(step, b, 4, 2))

    def in_numpy(k, shift, b):
        for n in range(4):
            b = np.linalg.solve(dense(k := 0.9 * k, shift * n), b)
        return b.sum()

    gradient = wrap(ad.grad(simulate, (0, 1, 2)))
    for shift in 0.1, 0.2, 0.3:
        close(
            np.hstack([*map(np.array, gradient(cpu.asarray(K), shift, cpu.asarray(B)))]), slopes(in_numpy, K, shift, B)
        )


@pytest.mark.parametrize("ones", [cpu.ones, np.ones])
def test_a_structure_of_arrays_and_scratch_that_matvec_keeps(ones):
    def f(k):
        scratch = cpu.asarray(ones(N + 1))

        def matvec(x):
            scratch[1:] = k * x["u"].values
            u = SimpleNamespace(values=3 * scratch[1:] * scratch[0] + x["p"][0], spacing=0.5)
            return {"u": u, "p": (xp.sum(x["u"].values),)}

        x = ad.linear_solve(matvec, {"u": SimpleNamespace(values=cpu.asarray(B), spacing=0.5), "p": (1.0,)})
        assert x["u"].spacing == 0.5
        return x["u"].values[0] * x["p"][0]

    def in_numpy(k):
        x = np.linalg.solve(np.block([[np.diag(3 * k), np.ones((N, 1))], [np.ones(N), 0]]), np.r_[B, 1])
        return x[0] * x[-1]

    close(ad.grad(f)(K), slopes(in_numpy, K))


@pytest.mark.parametrize("drift", [0.0, 0.5])
def test_a_preconditioner_saves_iterations_and_changes_no_gradient(drift):
    k = 10.0 ** np.linspace(0, 3, N)

    def f(k, shift, b, is_eased=True):
        diagonal = k * k + 2
        eases = (lambda r: r / diagonal) if is_eased else None
        return cost(k, shift, b, drift, preconditioner=eases, max_iterations=10)

    require_gradient(ad.grad(f, (0, 1, 2)), cpu, k, drift=drift)
    with pytest.raises(ka.DifferentiationError, match="in 10 iterations: the relative residual is"):
        f(cpu.asarray(k), 0.3, cpu.asarray(B), False)


def test_scratch_that_numpy_reads_gives_the_answer_or_an_error():
    scratch = cpu.asarray(alias := np.zeros(N))

    def matvec(x):
        scratch[...] = x
        return x + cpu.asarray(2 * alias)

    close(ad.linear_solve(matvec, cpu.asarray(B)), B / 3)
    with pytest.raises(ka.DifferentiationError, match="not linear"):
        ad.grad(lambda b: ad.linear_solve(matvec, b)[0])(B)


def test_a_false_claim_of_symmetry_gives_the_right_gradient():
    require_gradient(ad.grad(lambda *a: cost(*a, 0.01, symmetric=True), (0, 1, 2)), cpu, drift=0.01)


def test_the_users_solvers_get_each_their_operator():
    used = []

    def direct(name):
        def solve(matvec, b):
            used.append(name)
            return np.linalg.solve(np.array([np.asarray(matvec(e)) for e in np.eye(N)]).T, np.asarray(b))

        return solve

    options = {"solve": direct("solve"), "transpose_solve": direct("transposed")}
    require_gradient(ad.grad(lambda *a: cost(*a, 0.5, **options), (0, 1, 2)), cpu, drift=0.5)
    require_gradient(ad.grad(lambda *a: cost(*a, solve=direct("solve")), (0, 1, 2)), cpu)
    assert used == ["solve", "transposed", "solve", "solve"]


@pytest.mark.parametrize("wrap", [lambda f: f, ka.jit], ids=["plain", "jit"])
def test_a_matvec_that_works_on_the_host(wrap):
    even, odd = dense(K, 0.0), dense(K, 0.0, 0.5)
    product = ad.linear(lambda x: odd @ np.asarray(x), lambda y: odd.T @ np.asarray(y))

    def f(b):
        x = ad.linear_solve(lambda x: even @ np.asarray(x), b, symmetric=True)
        return ad.linear_solve(product, x)[0]

    gradient = wrap(ad.grad(f))
    for _ in range(3):
        close(gradient(cpu.asarray(B)), np.linalg.inv(even @ odd)[0])
    with pytest.raises(ka.DifferentiationError, match="ad.linear, or give transpose_solve"):
        ad.grad(lambda b: ad.linear_solve(lambda x: odd @ np.asarray(x), b)[0])(B)


@pytest.mark.parametrize(
    ("matrix", "b", "tolerance"),
    [
        (np.roll(np.eye(N), 1, 0), np.eye(N)[0], 1e-8),  # BiCGSTAB breaks down
        (dense(K, 0.5j, 0.5), B, 1e-8),
        (dense(K, 0.0, 0.5), B * 1e-200, 1e-8),
        (dense(K, 0.0, 0.5).astype(np.float32), B.astype(np.float32), 1e-5),
    ],
    ids=["permutation", "complex", "tiny", "float32"],
)
def test_awkward_systems(matrix, b, tolerance):
    on_cpu, expected = cpu.asarray(matrix), np.linalg.solve(matrix, b)
    x = ad.linear_solve(lambda x: on_cpu @ x, cpu.asarray(b))
    assert x.dtype == expected.dtype
    close(x, expected, tolerance)


@pytest.mark.parametrize(
    ("matvec", "options", "message"),
    [
        (lambda x: x - xp.roll(x, 1), {}, "did not converge in .* the relative residual is 0"),
        (lambda x: 2 * x - xp.roll(x, 1) - xp.roll(x, -1), {"symmetric": True}, "residual"),
        (lambda x: 3 * x, {"solve": lambda matvec, b: 0 * b}, "given solver: the relative residual is 1,"),
        (lambda x: x + 1, {}, "not linear"),
        (lambda x: x[1:], {}, r"matvec has the shape \(11,\), but b has \(12,\)"),
        (lambda x: (x, x), {}, "matvec is a tuple"),
        (lambda x: None, {}, "matvec is None"),
    ],
)
def test_what_has_no_answer_is_refused(matvec, options, message):
    with pytest.raises(ka.DifferentiationError, match=message) as caught:
        ad.linear_solve(matvec, cpu.asarray(B), **options)
    assert "ad.linear_solve(matvec" in caught.value.location.text


def test_small_integers_are_solved_for_in_float64():
    found = ad.linear_solve(lambda x: 3 * x, cpu.asarray(np.int8([1, 2])))
    np.testing.assert_allclose(found.numpy(), [1 / 3, 2 / 3], 1e-10, strict=True)

"""ad.custom_vjp and ad.linear. Calculus gives the expected values."""

import itertools
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import ka
from ka import ad
from ka import array as xp

cpu = ka.backend("cpu")
X = np.linspace(0.5, 1.5, 5)
MATRIX = np.random.default_rng(0).normal(size=(3, 5))


def close(found, expected, tolerance=1e-12):
    np.testing.assert_allclose(np.array(found), expected, rtol=tolerance, atol=tolerance)


def on_host(calls):
    """a * sin(x), all in NumPy."""

    @ad.custom_vjp
    def wave(x, a):
        return a * np.sin(np.asarray(x))

    def forward(x, a):
        calls.append("forward")
        return wave(x, a), (x, a, SimpleNamespace(slope=np.cos(np.asarray(x))))

    def backward(saved, cotangent):
        calls.append("backward")
        x, a, more = saved
        return a * more.slope * np.asarray(cotangent), float(np.sin(x.numpy()) @ cotangent.numpy())

    def rule(args, tangents):
        x, dx = np.asarray(args[0]), np.asarray(tangents[0])
        return wave(*args), args[1] * np.cos(x) * dx + np.sin(x) * tangents[1]

    wave.defvjp(forward, backward)
    wave.defjvp(rule)
    return wave


@pytest.mark.parametrize("order", ["plain", "jit(grad)", "grad(jit)"])
def test_both_modes(quick_backend, order):
    wave = on_host(calls := [])
    inside, outside = (ka.jit if order == name else lambda f: f for name in ("grad(jit)", "jit(grad)"))

    @inside
    def cost(x, a):
        u = 2 * x
        y = wave(u, a * a)
        u[...] = 0  # which the rule saved
        return xp.sum(y * y)

    both, push = outside(ad.value_and_grad(cost, (0, 1))), outside(lambda x, a: ad.jvp(cost, (x, a), (x, 1.0))[1])
    for n in range(1, 5):
        x, a = X / n, 0.5 * n
        value, (dx, da) = both(quick_backend.asarray(x), a)
        close(value, a**4 * (np.sin(2 * x) ** 2).sum())
        close(dx, slopes := 2 * a**4 * np.sin(4 * x))
        close(da, slope := 4 * float(value) / a)
        close(push(quick_backend.asarray(x), a), slopes @ x + slope)
    assert calls == ["forward", "backward"] * 4
    assert wave(quick_backend.asarray(X), 1.0).backend is quick_backend and type(wave(X, 1.0)) is np.ndarray


def test_structures_numbers_keywords_and_none():
    @ad.custom_vjp
    def f(p, n, scale=2.0):
        return {"sum": float(np.sum(np.asarray(p["x"]) ** n)) * scale, "twice": (2 * p["y"], n)}

    def backward(saved, cotangent):
        x, n, scale = saved
        assert cotangent["twice"][1] == n and type(cotangent["sum"]) is float
        return {"x": cotangent["sum"] * scale * n * x ** (n - 1), "y": 2 * cotangent["twice"][0]}, None, None

    f.defvjp(lambda p, n, scale: (f(p, n, scale), (p["x"], n, scale)), backward)

    def cost(p, scale):
        result = f(p, n=3, scale=scale)
        return result["sum"] * result["twice"][0] + f(p, 1)["sum"]

    for gradient in ad.grad(cost, (0, 1)), *[ka.jit(ad.grad(cost, (0, 1)))] * 3:
        found, by_scale = gradient({"x": X, "y": 0.25}, 4.0)
        close(found["x"], 6 * X**2 + 2)
        close([found["y"], by_scale], [8 * (X**3).sum(), 0])


def cube():
    f = ad.custom_vjp(lambda x: np.asarray(x) ** 3)
    f.defvjp(lambda x: (f(x), x), lambda x, cotangent: (3 * x * x * cotangent,))
    f.defjvp(lambda args, tangents: (f(*args), 3 * args[0] ** 2 * tangents[0]))
    return f


@pytest.mark.parametrize("wrap", [lambda f: f, ka.jit], ids=["plain", "jit"])
def test_rules_in_array_operations_are_differentiated_in_turn(wrap):
    f = cube()

    def cost(x):
        return xp.sum(f(x) ** 2)

    @wrap
    def products(x):
        return (
            ad.hvp(cost, (x,), (x,))[0],
            ad.grad(lambda y: xp.sum(ad.grad(cost)(y) * x))(x),
            ad.grad(lambda y: ad.jvp(cost, (y,), (x,))[1])(x),
        )

    for n in range(1, 4):
        for found in products(cpu.asarray(n * X)):
            close(found, 30 * (n * X) ** 5)


def scaled_by(w):
    f = ad.custom_vjp(lambda x: x * w)
    f.defvjp(lambda x: (x * w, None), lambda _, cotangent: (cotangent * w,))
    return f


@pytest.mark.parametrize("order", [0, 1])
def test_a_closure_made_in_a_jitted_function_gets_each_calls_values(order):
    def cost(x, w, a):
        return xp.sum(scaled_by(w + 1)(scaled_by(a)(x)))

    gradient = ka.jit(ad.grad(cost)) if order else ad.grad(ka.jit(cost))
    for n in range(4):
        close(gradient(cpu.asarray(X), cpu.asarray(n * X), n + 0.5), (n * X + 1) * (n + 0.5))


@pytest.mark.parametrize("w", [cpu.asarray(X, copy=True), 2.0], ids=["array", "float"])
@pytest.mark.parametrize("wrap", [lambda f: f, ka.jit], ids=["plain", "jit"])
def test_capturing_differentiated_data_is_refused(w, wrap):
    with pytest.raises(ka.DifferentiationError, match="captures(.|\n)*x \\* w"):
        wrap(ad.grad(lambda w: xp.sum(scaled_by(w)(cpu.ones(5)))))(w)
    close(
        wrap(ad.grad(lambda w: xp.sum(scaled_by(ad.stop_gradient(w))(w * cpu.ones(5)))))(w),
        np.size(X) // np.size(w) * np.array(w),
    )


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (lambda x: x, None, r"forward rule .* pair \(result, saved\)"),
        (None, lambda _, g: g, "a tuple of 1"),
        (None, lambda _, g: (g, g), "a tuple of 1"),
        (None, lambda _, g: (g[1:],), r"gradients\[0\] has the shape \(4,\), but the argument has \(5,\)"),
        (None, lambda _, g: ([g],), r"gradients\[0\] is a list"),
        (lambda x: (x.fill(0), None), None, "in place"),
        (lambda x: (print, None), None, "returned a builtin"),
    ],
)
def test_a_bad_rule_is_refused(forward, backward, message):
    f = ad.custom_vjp(lambda x: x)
    f.defvjp(forward or (lambda x: (x, None)), backward or (lambda _, g: (g,)))
    with pytest.raises(ka.DifferentiationError, match=message) as caught:
        ad.grad(lambda x: xp.sum(f(x)))(X)
    assert caught.value.location.file == __file__


def test_a_mode_without_a_rule_is_refused():
    f = ad.custom_vjp(lambda x: x)
    with pytest.raises(ka.DifferentiationError, match="defvjp"):
        ad.grad(f)(1.0)
    with pytest.raises(ka.DifferentiationError, match="defjvp"):
        ad.jvp(f, (1.0,), (1.0,))
    f.defjvp(lambda args, tangents: (args[0], np.ones(2)))
    with pytest.raises(ka.DifferentiationError, match=r"the tangent has the shape \(2,\)"):
        ad.jvp(f, (1.0,), (1.0,))


@pytest.mark.parametrize("wrap", [lambda f: f, ka.jit], ids=["plain", "jit"])
def test_in_a_checkpointed_loop(quick_backend, wrap):
    wave = on_host([])
    gradient = wrap(ad.grad(lambda x, a: xp.sum(ad.checkpointed(lambda u, n: wave(u, a + 0.1 * n), x, 5, 2)), (0, 1)))
    for a in 0.5, 0.7, 0.9:
        u = np.array([X + 1e-30j, X])
        for n in range(5):
            u = (np.array([[a], [a + 1e-30j]]) + 0.1 * n) * np.sin(u)
        dx, da = gradient(quick_backend.asarray(X), a)
        close(dx, u[0].imag * 1e30)
        close(da, u[1].imag.sum() * 1e30)


def test_a_captured_value_that_changes_between_steps_is_refused():
    f = scaled_by(w := cpu.ones(5))

    def step(u, n):
        w[...] = n + 1
        return f(u)

    with pytest.raises(ka.DifferentiationError, match="captures has changed"):
        ad.grad(lambda x: xp.sum(ad.checkpointed(step, x, 4)))(X)


def forward_map(x):
    return MATRIX @ np.asarray(x)


def transposed_map(y):
    return MATRIX.T @ np.asarray(y)


def test_a_linear_map_in_both_modes_and_to_third_order(quick_backend):
    product = pickle.loads(pickle.dumps(ad.linear(forward_map, transposed_map)))
    x, y = quick_backend.asarray(X), MATRIX @ X

    def cost(x):
        return xp.sum(product(x) ** 3)

    close(product(x), y)
    for gradient in ad.grad(cost), *[ka.jit(ad.grad(cost))] * 3:
        close(gradient(x), 3 * y**2 @ MATRIX)
    close(ad.jvp(cost, (x,), (x,))[1], 3 * (y**3).sum())
    if quick_backend is cpu:
        close(ad.grad(lambda z: xp.sum(ad.hvp(cost, (z,), (x,))[0] * x))(x), 6 * y**2 @ MATRIX)


def test_a_transpose_of_the_wrong_shape_is_refused():
    with pytest.raises(ka.DifferentiationError, match=r"transpose .* \(3,\) for an argument of shape \(5,\)"):
        ad.grad(lambda x: xp.sum(ad.linear(forward_map, lambda y: y)(x)))(X)


def test_a_rule_that_is_given_again_reaches_a_jitted_gradient():
    f = ad.custom_vjp(lambda x: x)
    gradient = ka.jit(ad.grad(lambda x: xp.sum(f(x))))
    for slope in 2, 3:
        f.defvjp(lambda x: (x, None), lambda _, cotangent, slope=slope: (slope * cotangent,))
        for _ in range(3):
            close(gradient(X), np.full(5, slope))


@pytest.mark.parametrize("order", [0, 1])
def test_a_method_that_factorises_a_sparse_matrix(order):
    sparse = pytest.importorskip("scipy.sparse")
    from scipy.sparse.linalg import splu

    class Solver:
        def __init__(self):
            self.matrix, self.scale = sparse.csc_matrix(([1.0, 1.0, 2.0], [1, 0, 1], [0, 2, 3])), np.array([3.0])

        @ad.custom_vjp
        def solve(self, b):
            return self.forward(b)[0]

        def forward(self, b):
            factors = splu(self.matrix)  # which sorts its indices in place
            return factors.solve(b.numpy()) * self.scale, (factors, self.scale)

        solve.defvjp(forward, lambda saved, cotangent: (None, saved[0].solve(cotangent.numpy(), "T") * saved[1]))

    solver, runs = Solver(), itertools.count()

    def cost(b):
        next(runs)
        return solver.solve(b)[1] ** 2

    solver.solve(cpu.ones(2)) if order else ad.grad(lambda b: solver.solve(b)[0])(np.ones(2))
    gradient = ka.jit(ad.grad(cost)) if order else ad.grad(ka.jit(cost))
    for n in range(4):
        close(gradient(np.array([1.0, n])), 4.5 * (n - 1) * np.array([-1, 1]))
    assert next(runs) == 2


def test_a_kernel_cannot_call_one(quick_backend):
    f = ad.custom_vjp(lambda x: 2 * x)

    @ka.kernel
    def double(x):
        x[0] = f(x[0])

    with pytest.raises(ka.CompileError, match="ad.custom_rule"):
        double(quick_backend.ones(1), ndrange=1)


def through_all_three(x):
    y = ad.linear(forward_map, transposed_map)(cube()(x))
    return xp.sum(ad.linear_solve(lambda z: z * x[:3], y, symmetric=True))


SLOPES = 3 * X**2 * (1 / X[:3] @ MATRIX) - np.r_[MATRIX @ X**3 / X[:3] ** 2, 0, 0]


def test_through_torch():
    torch = pytest.importorskip("torch")
    operation, leaf = ka.torch.function(through_all_three), torch.tensor(X, requires_grad=True)
    close(torch.autograd.grad(operation(leaf), leaf)[0].numpy(), SLOPES, 1e-9)
    close(torch.func.jvp(operation, (leaf.detach(),), (leaf.detach(),))[1].item(), SLOPES @ X, 1e-9)
    (first,) = torch.autograd.grad(operation(leaf), leaf, create_graph=True)
    close(torch.autograd.grad(first @ leaf.detach(), leaf)[0].numpy(), SLOPES, 1e-8)  # it has degree 2


def test_through_jax():
    jax = pytest.importorskip("jax")
    with jax.enable_x64():
        close(jax.jit(jax.grad(ka.jax.function(through_all_three, ())))(X), SLOPES, 1e-9)

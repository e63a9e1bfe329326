"""`ad.grad` and its relatives inside kernels. Expected values are worked out by hand, or by complex steps."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from gradient_helpers import expect, floats

import ka
from ka import ad


def run(body, x, size, backend, *more):
    """`body(x, *more)` in a kernel. It returns `size` numbers, in a tuple or an array."""

    def kernel(out, x, *more):
        out[:] = body(x, *more)

    out = np.zeros(size)
    ka.kernel(kernel)(out, np.array(x, float), *more, ndrange=1, backend=backend)
    return out


def complex_steps(f, x):
    x = np.array(x, float)
    steps = np.eye(x.size).reshape(-1, *x.shape)
    found = np.array([np.imag(f(x + 1e-30j * step)) * 1e30 for step in steps])
    return np.moveaxis(found, 0, -1).reshape(found.shape[1:] + x.shape)


def potential(r, depth=1.0):
    return 4 * depth * (r**-12 - r**-6)


force = ad.grad(potential)
stiffness = ad.grad(force)


class Point(NamedTuple):
    x: float
    y: float


@dataclass
class Spring:
    k: float
    ends: tuple
    count: int = 2


def test_each_transformation_of_numbers(ka_backend):
    @ka.kernel
    def kernel(out, x):
        i = ka.global_id()
        a, b = x[i], 2 * x[i]

        def f(p, q):
            return p * p * q, q + 1

        out[i, 0], out[i, 1] = force(a, depth=0.5), stiffness(a)
        (out[i, 2], out[i, 3]), (out[i, 4], out[i, 5]) = ad.value_and_grad(f, (0, -1), has_aux=True)(a, b)
        out[i, 6] = ad.jvp(f, (a, b), (1.0, a))[1][0]
        out[i, 7] = ad.vjp(f, a, b)[1]((2.0, 3.0))[1]
        out[i, 8] = ad.hvp(lambda p, n: p**3 * n, (a, 2), (b, None))[0]
        # This is 2 or more if perturbations are confused.
        out[i, 9] = ad.grad(lambda p: p * ad.grad(lambda q: p + q)(p) + a)(a)
        out[i, 10] = ad.grad(lambda p: p * ad.stop_gradient(p))(a) + ad.grad(lambda p: 1.0)(a) + ad.grad(math.sin)(0.0)

    x, out = np.linspace(1, 2, 19), np.zeros((19, 11))
    kernel(out, x, ndrange=19, backend=ka_backend)
    columns = [12 * x**-7 - 24 * x**-13, 624 * x**-14 - 168 * x**-8, 2 * x**3, 2 * x + 1, 4 * x * x, x * x]
    columns += [4 * x * x + x**3, 2 * x * x + 3, 24 * x * x, x * 0 + 1, x + 1]
    np.testing.assert_allclose(out, np.transpose(columns), 1e-12)


def test_tuples_records_and_complex_numbers(interpreter):
    def energy(s):
        return s.k * s.count * (s.ends[0].x - s.ends[1]["y"]) ** 2

    def body(x, given):
        g = ad.grad(energy)(Spring(x[0], (Point(x[1], 5.0), {"y": x[2]})))
        assert g.count is None
        z = ad.grad(lambda z: (z * z).real)(complex(x[0], x[1]))
        w = ad.vjp(lambda z: z**3, complex(x[0], x[1]))[1](1j)[0]
        h = ad.grad(lambda s: s.k * s.ends[1])(given)
        return g.k, g.ends[0].x, g.ends[0].y, g.ends[1]["y"], z.real, z.imag, w.real, w.imag, h.k, h.ends[1]

    found = run(body, [2, 3, 7], 10, interpreter, Spring(1.5, (0.0, 4.0)))
    np.testing.assert_allclose(found, [32, -32, 0, 32, 4, 6, -36, -15, 4, 1.5])


def test_structured_records(interpreter):
    def energy(one):
        one["x"][0] *= 2
        return one["m"] * one["n"] * (one["x"] @ one["x"])

    @ka.kernel
    def kernel(g, p, out):
        g[0] = ad.grad(energy)(p[0])
        out[0] = ad.jvp(energy, (p[0],), (p[0],))[1]
        out[1:] = ad.jacobian(lambda one: one["m"] * one["x"])(p[0])["m"]

    p = np.array([([1, 2, 3], 0.5, 4)], [("x", float, 3), ("m", np.float32), ("n", np.int32)])
    g, out = np.ones_like(p), np.zeros(4)
    kernel(g, p, out, ndrange=1, backend=interpreter)
    assert (g["x"].tolist(), g["m"][0], g["n"][0], p["x"][0, 0]) == ([[16, 8, 12]], 68, 0, 1)
    assert out.tolist() == [102, 1, 2, 3]


def recurrence(v, trips):
    a = v[0]
    for k in range(trips):
        a = np.sin(a * v[k % len(v)]) + v[1]
    return a


def until_small(v, n):
    a = v[0]
    for _ in range(30):
        a = a * np.cos(v[1]) * v[2]
        if a.real < 0.01:
            break
    return a


def neighbours(v, n):
    total = v[0] * 0
    for j in range(n):
        if j != 1:
            total += 1 / np.sqrt(((v - j) ** 2).sum())
    return total


def eliminated(v, n):
    m = v[:, None] * v + np.eye(len(v))
    for k in range(min(n, len(v))):
        for row in range(k + 1, len(v)):
            for column in range(len(v) - 1, k - 1, -1):
                m[row, column] -= m[row, k] / m[k, k] * m[k, column]
    return m[-1, -1]


@pytest.mark.parametrize(
    ("f", "size", "tape"),
    [
        (lambda v, n: recurrence(v, 40), 3, True),
        (until_small, 3, True),
        (eliminated, 4, True),
        (neighbours, 3, False),
        (recurrence, 3, False),
        (recurrence, 14, False),
    ],
)
def test_loops_are_taped_only_if_bounded(interpreter, f, size, tape):
    @ka.kernel
    def kernel(out, x, n):
        out[:] = ad.grad(f)(x, n[0])

    x, out, n = np.linspace(0.5, 0.9, size), np.zeros(size), np.array([17])
    kernel(out, x, n, ndrange=1, backend=interpreter)
    np.testing.assert_allclose(out, complex_steps(lambda v: f(v, 17), x), 1e-11)
    assert ("the tape of a derivative" in kernel.inspect(out, x, n, ndrange=1, backend=interpreter)) == tape


def test_jacobians_and_hessians_of_arrays(interpreter):
    def field(m):
        return np.sin(m @ m[0])

    def body(m):
        wide, tall = ad.jacobian(field)(m), ad.jacobian(lambda s: s * m * s)(m[0, 0])
        blocks = ad.hessian(lambda v, s: s * (v @ v) ** 2, (0, 1))(m[0], m[1, 1])
        assert wide.shape == (2, 2, 3) and tall.shape == (2, 3)
        return np.concatenate((wide.ravel(), tall.ravel(), blocks[0][0].ravel(), blocks[1][0]))

    m = np.arange(1.0, 7).reshape(2, 3) / 7
    v, s = m[0], m[1, 1]
    parts = complex_steps(field, m), 2 * m[0, 0] * m, s * (8 * np.outer(v, v) + 4 * v @ v * np.eye(3)), 4 * v @ v * v
    np.testing.assert_allclose(run(body, m, 30, interpreter), np.concatenate([p.ravel() for p in parts]), 1e-12)


def test_memory_that_changes_does_not_change_a_derivative(interpreter):
    def body(x, n):
        scratch = ka.private_array(3, float, 2.0)

        def f(a):
            for k in range(n):
                scratch[k % 3] *= a * x[k]
            return scratch[0]

        _, pull = ad.vjp(f, 3.0)
        _, other = ad.vjp(lambda a: a * scratch[n - 3] * x[n - 1], 1.0)
        kept, total = scratch[0], 0.0
        for k in range(n):
            total += pull(1.0)[0] + other(1.0)[0]
            x[k], scratch[k % 3] = 0.0, 0.0
        return kept, total

    assert run(body, [1, 2, 3, 4], 2, interpreter, 4).tolist() == [72, 4 * (48 + 48)]


def test_the_function_prints_and_faults_once(capsys):
    def f(a, x, n):
        print("at", a)
        return a * x[n]

    def body(x, n):
        return (ad.grad(f)(x[0], x, n),)

    assert run(body, [2, 5], 1, "debug", 1) == 5
    assert capsys.readouterr().out == "at 2.0\n"
    with pytest.raises(ka.KernelIndexError, match=r"a \* x\[n\]"):
        run(body, [2, 5], 1, "debug", 2)


def test_such_a_kernel_has_derivatives_of_its_own():
    backend = ka.backend("debug")

    @ka.kernel
    def kernel(y, x, c):
        def f(a):
            power = 1.0
            for _ in range(20):
                power *= a
            return c * power

        y[0] = ad.grad(f)(x[0])

    def total(x):
        y = backend.zeros(1)
        kernel(y, x, 0.5, ndrange=1, backend=backend)
        return y[0]

    wanted = {1: 190 * 1.1**18, 2: 20 * 1.1**19}
    expect(kernel, [floats(0), floats(1.1), 0.5], [0], wanted, ndrange=1, backend=backend)
    (second,) = ad.hvp(total, (backend.asarray([1.1]),), (np.ones(1),))
    np.testing.assert_allclose(second.numpy(), 3420 * 1.1**17)


def test_derivatives_as_arguments_and_under_decorators(interpreter):
    @functools.wraps(force)
    def doubled(r):
        return 2 * force(r)

    curvature, jacobian = ad.hessian(potential), ad.jacobian(lambda r: (r, r * r))

    def body(x, given):
        chosen = ad.grad(math.sin) if x[0] > 0 else ad.grad(math.exp)
        return given(x[0]), doubled(x[0]), chosen(x[0]), curvature(x[0]), jacobian(x[0])[1]

    np.testing.assert_allclose(run(body, [1], 5, interpreter, force), [-24, -48, math.cos(1), 456, 2])


def test_float32_stays_float32_and_adds_stay_atomic():
    @ka.kernel
    def kernel(out, x):
        out[ka.global_id() // 8] += ad.grad(neighbours)(x, len(out))[0]

    args = np.zeros(3, np.float32), np.full(3, 0.5, np.float32)
    kernel(*args, ndrange=24, backend="debug")
    np.testing.assert_allclose(args[0], 8 * complex_steps(lambda v: neighbours(v, 3), args[1])[0], 1e-5)
    assert "f64" not in kernel.inspect(*args, ndrange=24, backend="debug")


def storing(a, x):
    x[0] = a
    return a


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: ad.grad(storing)(x[0], x), r"(?s)writes to x.*x\[0\] = a"),
        (lambda x: ad.grad(lambda a: ka.atomic_add(x, 0, a))(x[0]), "writes to x"),
        (lambda x: ad.grad(ka.group_sum)(x[0]), "barrier or a group operation"),
        (lambda x: ad.grad(math.sin)(1), "Write 2.0 for 2"),
        (lambda x: ad.grad(np.sin)(x), r"one real float, not an array of shape \(2,\)"),
        (lambda x: ad.grad(math.sin, 1)(x[0]), "argnums=1 does not suit"),
        (lambda x: ad.grad(math.sin, has_aux=True)(x[0]), "must return a pair"),
        (lambda x: ad.jvp(np.sin, x, x), "must be tuples"),
        (lambda x: ad.jvp(np.sin, (x,), (1.0,)), r"has the shape \(\), but goes with \(2,\)"),
        (lambda x: ad.jvp(math.sin, (1,), (1.0,)), "not a float"),
        (lambda x: ad.vjp(lambda a: (a, a), x[0])[1](1.0), "structure of a tuple of 2"),
        (lambda x: ad.grad(lambda a: a if a > 0 else (a, a))(x[0]), "one structure"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(ka.CompileError, match=message):
        run(body, [1, 2], 1, "debug")

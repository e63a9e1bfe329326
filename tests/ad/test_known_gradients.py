"""Small kernels for which other libraries have given wrong gradients, with the right ones worked out by hand."""

import math

import numpy as np
import pytest
from gradient_helpers import expect, floats, in_reverse

import ka
from ka import ad
from ka.testing import check_gradients


def test_in_place_updates(ka_backend):
    @ka.kernel
    def square(a):
        i = ka.global_id()
        a[i] *= a[i]

    @ka.kernel
    def scale(a, b):
        a[ka.global_id()] *= b

    a = np.arange(1.0, 65)
    expect(square, [a], [0], {0: 2 * a}, ndrange=64, backend=ka_backend)
    expect(scale, [a, 1.2], [0], {0: 1.2, 1: 2080}, ndrange=64, backend=ka_backend)


def test_values_made_before_a_loop(ka_backend):
    @ka.kernel
    def kernel(y, x, s, n):
        square = x * x
        total = 0.0
        for _ in range(n):
            total += s
        y[0] = square * total

    expect(kernel, [floats(0), 3.0, 2.0, 4], [0], {1: 48, 2: 36}, ndrange=1, backend=ka_backend)


def test_loop_in_a_helper(ka_backend):
    def helper(x, n):
        total = 1.0
        for _ in range(n):
            total += x
        return total * total

    @ka.kernel
    def kernel(y, x, n):
        y[0] = helper(x[0], n)

    y, *_ = expect(kernel, [floats(0), floats(2), 3], [0], {1: 42}, ndrange=1, backend=ka_backend)
    assert y[0] == 49


def test_break_and_continue(ka_backend):
    @ka.kernel
    def until(y, x):
        i = ka.global_id()
        p = 1.0
        for _ in range(100):
            p *= x[i]
            if p > 5:
                break
        y[i] = p

    @ka.kernel
    def running_maximum(y, x, c):
        i = ka.global_id()
        best = -math.inf
        for k in range(len(c)):
            if c[k] == 0:
                continue
            best = max(best, x[i] * c[k])
        y[i] = best

    expect(until, [floats(0, 0), floats(2, 3)], [0], {1: [12, 6]}, ndrange=2, backend=ka_backend)
    args = [floats(0, 0), floats(1, -1), floats(2, 0, -3)]
    expect(running_maximum, args, [0], {1: [2, -3]}, ndrange=2, backend=ka_backend)


def iterated_sine(v, n):
    slope = 1.0
    for _ in range(n):
        v, slope = math.sin(v), slope * math.cos(v)
    return slope


def test_long_and_uneven_loops(ka_backend):
    @ka.kernel
    def same(y, x, n):
        v = x[0]
        for _ in range(n):
            v = math.sin(v)
        y[0] = v

    @ka.kernel
    def uneven(y, x, n):
        i = ka.global_id()
        v = x[i]
        for _ in range(n[i]):
            v = math.sin(v)
        y[i] = v

    for n in (31, 500, 100_000 if ka_backend.name != "debug" else 0):
        wanted = {1: iterated_sine(0.7, n)}
        expect(same, [floats(0), floats(0.7), n], [0], wanted, rtol=1e-9, ndrange=1, backend=ka_backend)
    trips = np.array([0, 1, 1000])
    wanted = {1: [iterated_sine(0.7, n) for n in trips]}
    expect(uneven, [np.zeros(3), np.full(3, 0.7), trips], [0], wanted, ndrange=3, workgroup=4, backend=ka_backend)


def test_newton(ka_backend):
    @ka.kernel
    def root(y, x):
        r = x[0]
        while abs(r * r - x[0]) > 1e-14:
            r = 0.5 * (r + x[0] / r)
        y[0] = r

    expect(root, [floats(0), floats(1.5)], [0], {1: 0.5 / math.sqrt(1.5)}, ndrange=1, backend=ka_backend)


def test_trip_count_that_the_kernel_overwrites(ka_backend):
    @ka.kernel
    def power(y, x, n):
        p = 1.0
        for _ in range(n[0]):
            p *= x[0]
        y[0] = p
        n[0] = 0

    y, _, n = expect(power, [floats(0), floats(2), np.array([3])], [0], {1: 12}, ndrange=1, backend=ka_backend)
    assert (y[0], n[0]) == (8, 0)


@ka.kernel
def square_into(y, x):
    i = ka.global_id()
    y[i] = x[i] * x[i]


def test_input_changed_between_the_passes(ka_backend):
    y, x, dy, dx = (ka_backend.asarray(floats(v)) for v in (0, 3, 1, 0))
    tape = ad.augmented_forward(square_into, ad.Duplicated(y, dy), ad.Duplicated(x, dx), ndrange=1)
    x.fill(5)
    tape.reverse()
    assert (dx.item(), dy.item()) == (6, 0)


def test_one_array_as_input_and_output(ka_backend):
    for mode in (ad.forward, ad.reverse):
        x, dx = floats(3), floats(1)
        mode(square_into, ad.Duplicated(x, dx), ad.Duplicated(x, dx), ndrange=1, backend=ka_backend)
        assert (x[0], dx[0]) == (9, 6)


def test_overwritten_output(ka_backend):
    @ka.kernel
    def twice(y, a, b):
        y[0] = 2 * a[0]
        y[0] = 3 * b[0]

    @ka.kernel
    def scaled(y, x, factor):
        y[0] = factor * x[0]

    expect(twice, [floats(0), floats(1), floats(1)], [0], {1: 0, 2: 3}, ndrange=1, backend=ka_backend)
    y, a, b = (ad.Duplicated(floats(1), floats(seed)) for seed in (1, 0, 0))
    tapes = [ad.augmented_forward(scaled, y, x, f, ndrange=1, backend=ka_backend) for x, f in ((a, 2), (b, 3))]
    for tape in reversed(tapes):
        tape.reverse()
    assert (a.shadow[0], b.shadow[0]) == (0, 3)


def test_thomas_solve_with_bare_scratch(ka_backend):
    @ka.kernel
    def solve(x, lower, middle, upper, scratch):
        j = ka.global_id()
        n = x.shape[0]
        scratch[0, j] = upper[0, j] / middle[0, j]
        x[0, j] /= middle[0, j]
        for k in range(1, n):
            pivot = middle[k, j] - lower[k, j] * scratch[k - 1, j]
            scratch[k, j] = upper[k, j] / pivot
            x[k, j] = (x[k, j] - lower[k, j] * x[k - 1, j]) / pivot
        for k in range(n - 2, -1, -1):
            x[k, j] -= scratch[k, j] * x[k + 1, j]

    right, lower, middle, upper = np.random.default_rng(0).uniform(-1, 1, (4, 4, 3))
    middle += 4
    wanted = {n: np.zeros((4, 3)) for n in range(4)}
    for j in range(3):
        matrix = np.diag(middle[:, j]) + np.diag(lower[1:, j], -1) + np.diag(upper[:-1, j], 1)
        solution, adjoint = np.linalg.solve(matrix, right[:, j]), np.linalg.solve(matrix.T, np.ones(4))
        wanted[0][:, j], wanted[2][:, j] = adjoint, -adjoint * solution
        wanted[1][1:, j], wanted[3][:-1, j] = -adjoint[1:] * solution[:-1], -adjoint[:-1] * solution[1:]
    expect(solve, [right, lower, middle, upper, np.zeros((4, 3))], [0], wanted, ndrange=3, backend=ka_backend)


def test_kinks_and_infinite_slopes(ka_backend):
    @ka.kernel
    def guarded(y, x):
        i = ka.global_id()
        eager = 1 / x[i]
        y[0, i] = 1 / x[i] if x[i] > 1 else 0
        y[1, i] = eager if x[i] > 1 else 0

    @ka.kernel
    def kinks(y, x):
        y[0] = x[0] ** x[1]
        y[1] = x[2] ** ka.stop_gradient(x[3])
        y[2] = math.sqrt(x[4] * x[4] + x[5] * x[5]) ** 2
        y[3] = math.sqrt(x[6] * x[6] + x[7] * x[7])
        y[4] = max(x[8], x[8]) + abs(x[9]) + min(x[10], x[11]) + math.hypot(x[12], x[13])

    expect(guarded, [np.zeros((2, 2)), floats(0, 2)], [0], {1: [0, -0.5]}, ndrange=2, backend=ka_backend)
    x = floats(0, 1, -2, 2, 0, 0, 0, 0, 3, 0, 1, 1, 0, 0)
    wanted = {1: [1, 0, -4, 0, 0, 0, 0, 0, 1, 0, 0.5, 0.5, 0, 0]}
    expect(kinks, [np.zeros(5), x], [0], wanted, ndrange=1, backend=ka_backend)


def test_atomic_maximum(ka_backend):
    @ka.kernel
    def largest(y, x):
        ka.atomic_max(y, 0, 2 * x[ka.global_id()])

    expect(largest, [floats(0), floats(1, 5, 3)], [0], {0: 0, 1: [0, 2, 0]}, ndrange=3, backend=ka_backend)
    expect(largest, [floats(20), floats(1, 5, 3)], [0], {0: 1, 1: [0, 0, 0]}, ndrange=3, backend=ka_backend)
    x = np.tile(floats(1, 5, 3), 100)
    _, (dx,) = in_reverse(largest, [floats(0), x], [0], [1], False, ndrange=300, backend=ka_backend)
    assert dx[x == 5].sum() == 2 and not dx[x != 5].any()


def test_dot_product_through_local_memory(ka_backend):
    @ka.kernel
    def dot(y, a, b):
        products = ka.local_array(8, np.float64)
        i = ka.local_id()
        products[i] = a[i] * b[i]
        ka.barrier()
        if i == 0:
            total = 0.0
            for k in range(8):
                total += products[k]
            y[0] = total

    a, b = np.arange(1.0, 9), np.arange(11.0, 19)
    expect(dot, [floats(0), a, b], [0], {1: b, 2: a}, ndrange=8, workgroup=8, backend=ka_backend)


def test_items_that_read_one_cell(ka_backend):
    @ka.kernel
    def gather(y, x, index):
        i = ka.global_id()
        y[i] = x[index[i]]

    @ka.kernel
    def weigh(y, x, w):
        i = ka.global_id()
        y[i] = w[0] * x[i]

    index = np.random.default_rng(0).integers(0, 3, 100)
    expect(gather, [np.zeros(100), np.ones(3), index], [0], {1: np.bincount(index)}, ndrange=100, backend=ka_backend)
    n = 2**20 if ka_backend.name != "debug" else 64
    ones = np.ones(n, np.float32)
    expect(weigh, [0 * ones, ones, ones[:1].copy()], [0], {2: n}, ndrange=n, backend=ka_backend)


def test_most_of_local_memory(ka_backend):
    size = int(0.6 * ka_backend.limits.local_bytes) // 8

    @ka.kernel
    def kernel(y, x, last):
        tile = ka.local_array(size, np.float64)
        i = ka.local_id()
        tile[last - i] = x[i]
        ka.barrier()
        y[i] = 3 * tile[last - (i + 1) % 4]

    y, x, dy, dx = np.zeros(4), np.ones(4), np.ones(4), np.zeros(4)
    options = {"ndrange": 4, "workgroup": 4, "backend": ka_backend}
    for mode in (ad.forward, ad.reverse):
        with pytest.raises(ka.LaunchError, match=f"{2 * 8 * size} bytes.*{ka_backend.limits.local_bytes}"):
            mode(kernel, ad.Duplicated(y, dy), ad.Duplicated(x, dx), size - 1, **options)
    assert not y.any()


@pytest.mark.parametrize("shape", [(0,), (4, 0), (0, 4)])
def test_empty_ranges(ka_backend, shape):
    @ka.kernel
    def kernel(y, a):
        y[ka.global_id()] *= y[ka.global_id()] * a

    y = ad.Duplicated(np.ones([n or 2 for n in shape]), np.ones([n or 2 for n in shape]))
    assert ad.reverse(kernel, y, ad.Active(2.0), ndrange=shape, backend=ka_backend) == (None, 0)
    ad.forward(kernel, y, 2.0, ndrange=shape, backend=ka_backend)
    assert (y.value == 1).all() and (y.shadow == 1).all()


def test_record_of_150_arrays(ka_backend):
    @ka.kernel
    def total(y, fields):
        y[ka.global_id()] = sum(field[ka.global_id()] for field in fields)

    y, fields = np.zeros((2, 2, 2)), tuple(np.ones((2, 2, 2)) for _ in range(150))
    shadows = ad.make_zero(fields)
    ad.reverse(total, ad.Duplicated(y, y + 1), ad.Duplicated(fields, shadows), ndrange=y.shape, backend=ka_backend)
    assert (y == 150).all() and (np.array(shadows) == 1).all()


def test_code_does_not_grow_with_constant_sizes():
    def kernel_of(side, trips):
        @ka.kernel
        def kernel(y, x):
            table = ka.private_array((side, side), np.float64)
            for k in range(trips):
                table[k % side, k // side % side] += math.sin(x[0] * k)
            y[0] = table[1, 0] * table[2, 0]

        return kernel

    y, x = (ad.Duplicated(floats(0.3), floats(1)) for _ in "yx")
    small, large = (len(ad.inspect(kernel_of(*n), y, x, ndrange=1).splitlines()) for n in ((20, 20), (70, 4000)))
    assert large <= 1.5 * small
    check_gradients(kernel_of(70, 4000), floats(0), floats(0.3), ndrange=1, backend="cpu")


def test_three_tied_arguments_share_evenly(ka_backend):
    @ka.kernel
    def extremes(y, x):
        y[0] = max(x[0], x[1], x[2], x[3]) + 10 * min((x[0], x[1], 2))

    expect(
        extremes, [floats(0), floats(2, 2, 2, 1)], [0], {1: [11 / 3, 11 / 3, 1 / 3, 0]}, ndrange=1, backend=ka_backend
    )


def test_custom_rule_of_a_complex_function(ka_backend):
    def scaled_square(z, t):
        return ka.stop_gradient(z * z * t)

    ad.custom_rule(scaled_square)(lambda z, t: (2 * z * t, z * z))

    @ka.kernel
    def apply(y, z, t):
        y[0] = scaled_square(z, t)

    z, seed = 1 + 2j, 3 - 1j
    y = ad.Duplicated(np.zeros(1, complex), np.full(1, seed))
    _, dz, dt = ad.reverse(apply, y, ad.Active(z), ad.Active(0.5), ndrange=1, backend=ka_backend)
    assert (dz, dt) == (seed * z, (seed * z * z).real)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_check_gradients_at_a_flat_point(ka_backend, dtype):
    def cube(x):
        return x**3

    def misruled(x):
        return x**3

    ad.custom_rule(misruled)(lambda x: (3 * x**2 + 1e-3,))

    @ka.kernel
    def apply(y, x, f):
        y[0] = f(x[0])

    check_gradients(apply, np.zeros(1, dtype), np.zeros(1, dtype), cube, ndrange=1, backend=ka_backend)
    with pytest.raises(AssertionError, match="finite differences"):
        check_gradients(apply, np.zeros(1, dtype), np.zeros(1, dtype), misruled, ndrange=1, backend=ka_backend)

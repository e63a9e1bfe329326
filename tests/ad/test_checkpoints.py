"""`ad.checkpointed`: right gradients, few recomputations, little memory."""

import functools
import gc
import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ka
from ka import ad
from ka.ad.tracing.loops.snapshots import steps_to_next_snapshot


@ka.kernel
def advance(new, old, rate, forcing):
    i = ka.global_id()
    new[i] = old[i] + rate * math.sin(old[i]) * forcing[i]


@ka.kernel
def add_squares(total, x):
    ka.atomic_add(total, (), x[ka.global_id()] ** 2)


def model(x, rate, steps, snapshots):
    """Closes over a float, a differentiated input that changes later, scratch, and a sum that is not state."""
    backend = x.backend
    forcing, scratch, total = x.copy(), backend.empty(len(x)), backend.zeros(())

    def step(state, n):
        advance(scratch, state["x"], rate / (n + 1), forcing, ndrange=len(x))
        state["x"][...] = scratch
        add_squares(total, state["x"][:2], ndrange=2)

    ad.checkpointed(step, {"x": x}, steps, snapshots)
    rate = None
    forcing[...] = x
    add_squares(total, forcing, ndrange=len(x))
    return total


def model_in_numpy(x, rate, steps):
    forcing, total = x, 0
    for n in range(steps):
        x = x + rate / (n + 1) * np.sin(x) * forcing
        total += np.sum(x[:2] ** 2)
    return total + np.sum(x * x)


X = np.array([0.3, -0.7, 1.1])


def exact(x, rate, steps):
    dx = [model_in_numpy(x + 1e-30j * unit, rate, steps).imag / 1e-30 for unit in np.eye(3)]
    return np.array([*dx, model_in_numpy(x, rate + 1e-30j, steps).imag / 1e-30])


@pytest.mark.parametrize(("steps", "snapshots"), [(0, 1), (1, 1), (6, 1), (13, 2), (13, None), (5, 50)])
def test_gradients(ka_backend, steps, snapshots):
    value, pullback = ad.vjp(functools.partial(model, steps=steps, snapshots=snapshots), ka_backend.asarray(X), 0.4)
    for seed in (1, 2):
        dx, drate = pullback(seed)
        np.testing.assert_allclose([*dx.numpy(), drate], seed * exact(X, 0.4, steps), rtol=1e-11)
        assert float(value) == pytest.approx(model_in_numpy(X, 0.4, steps), rel=1e-13)


def test_forward_mode_and_second_order(ka_backend):
    f, x = functools.partial(model, steps=7, snapshots=2), ka_backend.asarray(X)
    assert float(ad.jvp(f, (x, 0.4), (X, 1.0))[1]) == pytest.approx(exact(X, 0.4, 7) @ [*X, 1], rel=1e-11)
    dx, drate = ad.hvp(f, (x, 0.4), (X, 1.0))
    wanted = (exact(X * (1 + 1e-6), 0.4 + 1e-6, 7) - exact(X * (1 - 1e-6), 0.4 - 1e-6, 7)) / 2e-6
    np.testing.assert_allclose([*dx.numpy(), drate], wanted, rtol=1e-6)


def slope_of_sines(v, rate, steps):
    slope = 1.0
    for _ in range(steps):
        v, slope = v + rate * math.sin(v), slope * (1 + rate * math.cos(v))
    return slope


def test_nested_loops():
    def f(x):
        forcing = x.backend.ones(3)

        def inner(state, n):
            advance(state, state, 0.1, forcing, ndrange=3)

        ad.checkpointed(lambda state, n: ad.checkpointed(inner, state, 4, 2), x, 5, 2)
        return x[1]

    slope = slope_of_sines(X[1], 0.1, 20)
    np.testing.assert_allclose(ad.grad(f)(ka.backend("cpu").asarray(X)).numpy(), [0, slope, 0])


def test_a_thousand_steps_with_twenty_snapshots():
    cpu = ka.backend("cpu")
    x, forcing = cpu.full((2, 50_000), 0.5), cpu.ones(50_000)

    def f(x, steps):
        def step(state, n):
            advance(state[1 - n % 2], state[n % 2], 0.001, forcing, ndrange=100)

        return ad.checkpointed(step, x, steps, 20)[0, 0]

    ad.grad(f)(x[:, :100], 2)  # compiles
    tracemalloc.start()
    gradient = ad.grad(f)(x, 1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 10 * x.nbytes < peak < 25 * x.nbytes
    assert gradient[0, 0].item() == pytest.approx(slope_of_sines(0.5, 0.001, 1000))


def test_the_schedule_is_optimal():
    @functools.cache
    def cost(steps, snapshots, choose):
        if steps == 1 or snapshots == 1:
            return steps * (steps - 1) // 2
        choices = [steps_to_next_snapshot(steps, snapshots)] if choose else range(1, steps)
        return min(m + cost(m, snapshots, choose) + cost(steps - m, snapshots - 1, choose) for m in choices)

    for snapshots in range(2, 7):
        assert [cost(n, snapshots, True) for n in range(1, 70)] == [cost(n, snapshots, False) for n in range(1, 70)]


def test_a_step_may_assign_data_that_only_later_steps_differentiate():
    def power(rate):
        def step(state, n):
            state[1][...] = state[0]
            state[0][...] = state[1] * rate

        cpu = ka.backend("cpu")
        return ad.checkpointed(step, (cpu.ones(1), cpu.ones(1)), 4)[0][0]

    assert ad.grad(power)(2.0) == 4 * 2.0**3


@pytest.mark.parametrize("snapshots", [1, 3, 30])
def test_scratch_that_only_some_steps_refresh(ka_backend, snapshots):
    def f(x):
        forcing = x.backend.empty(3)

        def step(state, n):
            if n % 5 == 0:
                forcing[...] = state
            advance(state, state, 0.1, forcing, ndrange=3)

        return ad.checkpointed(step, x, 12, snapshots)[1]

    v = X[1] + 1e-30j
    for n in range(12):
        if n % 5 == 0:
            held = v
        v = v + 0.1 * np.sin(v) * held
    np.testing.assert_allclose(ad.grad(f)(ka_backend.asarray(X)).numpy(), [0, v.imag / 1e-30, 0], rtol=1e-12)


def test_equal_floats_keep_their_own_derivatives():
    def f(rates):
        x, given = ka.backend("cpu").ones(3), {}
        for given["rate"] in rates:
            ad.checkpointed(lambda state, n: advance(state, state, given["rate"] / 2, state, ndrange=3), x, 4)
        return x[0]

    def in_python(*rates):
        v = 1
        for rate in np.repeat(rates, 4):
            v += rate / 2 * np.sin(v) * v
        return v.imag * 1e30

    assert ad.grad(f)((0.1, 0.1)) == pytest.approx((in_python(0.1 + 1e-30j, 0.1), in_python(0.1, 0.1 + 1e-30j)))


def test_variables_of_a_steps_helper_may_be_rebound_or_deleted():
    def f(a):
        def scale(state):
            state *= factor

        x = ka.backend("cpu").ones(1)
        factor = a
        ad.checkpointed(lambda state, n: scale(state), x, 3)
        factor = 1.0
        ad.checkpointed(lambda state, n: scale(state), x, 3)
        del scale.__closure__[0].cell_contents  # as `del factor` does
        return x[0]

    assert ad.grad(f)(2.0) == 12


@pytest.mark.parametrize(("snapshots", "until", "repeats"), [(None, None, 2), (4, None, 4), (None, lambda u: False, 3)])
def test_few_steps_are_recomputed(snapshots, until, repeats):
    cpu = ka.backend("cpu")
    ones = cpu.ones(3)

    def f(x):
        return ad.checkpointed(lambda u, n: advance(u, u, 0.1, ones, ndrange=3), x, 70, snapshots, until)[0]

    with ka.profile() as profile:
        ad.grad(f)(cpu.asarray(X))
    assert 70 < sum(row.launches for row in profile.rows if row.kernel == "advance") <= repeats * 70


def test_the_record_of_like_steps_is_small():
    def f(x, steps):
        def step(state, n):
            state["t"] += 0.01
            advance(state["new"], state["u"], state["t"] / (n + 1), ones, ndrange=3)
            state["u"], state["new"] = state["new"], state["u"]

        return ad.checkpointed(step, {"u": x, "new": x.copy(), "t": 0.0}, steps, 3)["u"]

    def held(steps):
        tracemalloc.start()
        kept = ad.vjp(functools.partial(f, steps=steps), ones.copy())  # noqa: F841
        gc.collect()
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size

    ones = ka.backend("cpu").ones(3)
    held(20)
    assert held(1100) - held(100) < 1000 * 48


def test_three_threads_call_one_pullback(ka_backend):
    _, pullback = ad.vjp(functools.partial(model, steps=13, snapshots=3), ka_backend.asarray(X), 0.4)
    with ThreadPoolExecutor(3) as pool:
        for seed, (dx, drate) in enumerate(pool.map(pullback, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0])):
            np.testing.assert_allclose([*dx.numpy(), drate], seed * exact(X, 0.4, 13), rtol=1e-11)


def test_reverse_mode_twice():
    def power(a):
        return ad.checkpointed(lambda u, n: u * a, ka.backend("cpu").ones(1), 5, 2)[0]

    assert ad.grad(ad.grad(power))(2.0) == 20 * 2.0**3


def test_bad_counts_are_refused():
    for steps, snapshots in (-1, None), (3, 0):
        with pytest.raises(ka.DifferentiationError, match="steps >= 0 and snapshots >= 1"):
            ad.checkpointed(lambda u, n: None, (), steps, snapshots)

"""`ad.checkpointed`: right gradients, few recomputations, little memory."""

import functools
import math
import tracemalloc

import numpy as np
import pytest

import ka
from ka import ad
from ka.ad.tracing.checkpoints import steps_to_next_snapshot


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
    cpu, calls = ka.backend("cpu"), np.zeros((), int)
    x, forcing = cpu.full((2, 50_000), 0.5), cpu.ones(50_000)

    def f(x, steps):
        def step(state, n):
            calls[()] += 1
            advance(state[1 - n % 2], state[n % 2], 0.001, forcing, ndrange=100)

        return ad.checkpointed(step, x, steps, 20)[0, 0]

    ad.grad(f)(x[:, :100], 2)  # compiles
    calls[()] = 0
    tracemalloc.start()
    gradient = ad.grad(f)(x, 1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert calls <= 4 * 1000 and 20 * x.nbytes < peak < 25 * x.nbytes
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


def test_steps_that_cannot_be_repeated_are_refused():
    cpu = ka.backend("cpu")
    ones = cpu.ones(3)

    def swaps(x):
        def step(state, n):
            advance(state[1], state[0], 0.1, ones, ndrange=3)
            state.reverse()

        return ad.checkpointed(step, [x, x.copy()], 4)[0][0]

    def counts(x):
        time = 0.0

        def step(state, n):
            nonlocal time
            time += 0.1
            advance(state, state, time, ones, ndrange=3)

        return ad.checkpointed(step, x, 4)[0]

    def leaks(x):
        frames = []
        ad.checkpointed(lambda state, n: frames.append(state.copy()), x, 4)
        return frames[1][0]

    def remembers(x):
        ring = cpu.ones((2, 3))

        def step(state, n):
            ring[n % 2] = state
            advance(state, ring[(n + 1) % 2], 0.5, ones, ndrange=3)

        return ad.checkpointed(step, x, 9, 4)[0]

    def draws(x):
        random = np.random.default_rng(0)
        return ad.checkpointed(lambda state, n: advance(state, state, 0.1, random.random(3), ndrange=3), x, 4)[0]

    def assigns_a_count(x):
        counter = iter(range(100))
        return ad.checkpointed(lambda state, n: state[1:].fill(next(counter)), x, 4)[0]

    def rebinds(x):
        given = {}
        for given["forcing"] in (x.copy(), x.copy()):
            ad.checkpointed(lambda state, n: advance(state, state, 0.1, given["forcing"], ndrange=3), x, 4)
        return x[0]

    def changes_numpy(x):
        forcing = np.ones(3)
        ad.checkpointed(lambda state, n: advance(state, state, 0.1, forcing, ndrange=3), x, 4)
        forcing[0] = 2
        return x[0]

    for f, message in (
        (swaps, "swapped"),
        (counts, "other launches"),
        (leaks, "used after"),
        (remembers, "came out differently"),
        (draws, "came out differently"),
        (assigns_a_count, "came out differently"),
        (rebinds, "other arguments"),
        (changes_numpy, "NumPy array"),
    ):
        with pytest.raises(ka.DifferentiationError, match=message):
            ad.grad(f)(cpu.asarray(X))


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


def test_an_equal_float_cannot_stand_in_when_a_step_is_repeated():
    def f(rates):
        x, given = ka.backend("cpu").ones(3), {}
        for given["rate"] in rates:
            ad.checkpointed(lambda state, n: advance(state, state, given["rate"] / 2, state, ndrange=3), x, 4)
        return x[0]

    with pytest.raises(ka.DifferentiationError, match="other arguments"):
        ad.grad(f)((0.1, 0.1))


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

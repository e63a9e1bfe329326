"""`ad.checkpointed` gives what the plain loop gives, whatever its step does.

Each program takes a loop and an array library, so that NumPy and a complex step give the reference.
"""

import numpy as np
import pytest

import ka
from ka import ad
from ka import array as xp
from ka.ad.tracing.loops import lowering

X = np.array([0.3, -0.7, 1.1, 0.9])


def plainly(step, state, steps, until=None):
    for n in range(steps):
        if until and until(state):
            break
        result = step(state, n)
        state = state if result is None else result
    return state


def with_room(snapshots):
    return lambda step, state, steps, until=None: ad.checkpointed(step, state, steps, snapshots, until)


class Model:
    def __init__(self, u):
        self.u, self.new, self.t, self.loss = u.copy(), u.copy(), 0.0, 0.0


def swaps(loop, lib, x, steps=5):
    def step(model, n):
        model.new[...] = lib.sin(model.u)
        model.u, model.new = model.new, model.u

    return lib.sum(loop(step, Model(x), steps).u)


def doubles(loop, lib, x):
    return lib.sum(loop(lambda u, n: 2 * u, x, 3))


def returns_a_structure(loop, lib, x):
    def step(state, n):
        return {"u": state["v"] * state["t"], "v": state["u"], "t": state["t"] + 1}

    return lib.sum(loop(step, {"u": x, "v": x, "t": 1.0}, 6)["u"])


def marks_an_outside_array(loop, lib, x):
    seen, total = lib.zeros_like(x), lib.zeros_like(x)

    def step(u, n):
        seen[n] = 1
        total[...] += u * seen

    loop(step, x, 3)
    return lib.sum(total)


def rebinds_between_windows(loop, lib, x):
    model = Model(x)

    def step(model, n):
        model.u *= 0.5
        model.loss = model.loss + lib.sum((model.u - model.obs) * (model.u - model.obs))

    for level in (1, 5):
        model.obs = lib.full_like(x, level)
        loop(step, model, 2)
    return model.loss


def writes_part_of_its_scratch(loop, lib, x):
    scratch = lib.zeros_like(x)

    def step(state, n):
        scratch[n] = 2
        state[0][...] = state[0] * scratch + state[0] * (1 - scratch / 2)

    return lib.sum(loop(step, (x.copy(), lib.full_like(x, 1e5, dtype=np.float32)), 3)[0])


def has_a_clock_and_a_diagnostic(loop, lib, x):
    frames = []

    def step(model, n):
        model.t += 0.25
        model.u = lib.sin(model.u) * model.t
        if n % 3 == 1:
            frames.append(model.u.copy())

    return lib.sum(loop(step, Model(x), 7).u + frames[0] * frames[1])


def keeps_a_ring(loop, lib, x):
    ring = lib.stack([x, x])

    def step(u, n):
        ring[n % 2] = u
        u *= lib.sin(ring[(n + 1) % 2])

    return lib.sum(loop(step, x.copy(), 7))


def ends_by_its_clock(loop, lib, x):
    def step(model, n):
        model.u[...] = lib.sin(model.u)
        model.t += 1

    return lib.sum(loop(step, Model(x), 10**9, until=lambda model: model.t >= 11).u)


def nests(loop, lib, x):
    return lib.sum(loop(lambda u, n: loop(lambda v, k: lib.sin(v) * (n + k + 1), u, 3) + u, x, 3))


def branches_on_data(loop, lib, x):
    def step(u, n):
        u *= 0.5 if lib.real(u[2]) > 2 else 1.5

    return lib.sum(loop(step, x.copy(), 20, until=lambda u: lib.real(u[3]) > 2.1))


def changes_a_numpy_array(loop, lib, x):
    forcing, random = np.ones(4), np.random.default_rng(0)

    def step(u, n):
        forcing[n % 4] += 1
        u[...] = lib.sin(u) * forcing + u * random.random(4)

    result = loop(step, x.copy(), 6)
    forcing[...] = 0
    return lib.sum(result)


EVERYWHERE = [
    swaps,
    doubles,
    marks_an_outside_array,
    rebinds_between_windows,
    writes_part_of_its_scratch,
    has_a_clock_and_a_diagnostic,
    changes_a_numpy_array,
]


def require_right(program, x, value, gradient):
    moved = [program(plainly, np, x + 1e-30j * unit) for unit in np.eye(len(x))]
    np.testing.assert_allclose(float(value), moved[0].real, rtol=1e-12)
    np.testing.assert_allclose(gradient.numpy(), np.imag(moved) * 1e30, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("program", EVERYWHERE)
def test_gradients(ka_backend, program):
    x = ka_backend.asarray(X, copy=True)
    for snapshots in (1, 2, None):
        require_right(program, X, *ad.value_and_grad(lambda x: program(with_room(snapshots), xp, x))(x))  # noqa: B023
    assert float(program(with_room(2), xp, x)) == pytest.approx(program(plainly, np, X))


@pytest.mark.parametrize("program", [returns_a_structure, keeps_a_ring, ends_by_its_clock, nests, branches_on_data])
def test_gradients_on_the_cpu(program):
    test_gradients(ka.backend("cpu"), program)


@pytest.mark.parametrize("program", [swaps, returns_a_structure, rebinds_between_windows, ends_by_its_clock, nests])
def test_jitted_gradients(program):
    gradient = ka.jit(ad.value_and_grad(lambda x: program(with_room(2), xp, x)))
    for x in X, X / 2, X + 1, -X:
        require_right(program, x, *gradient(ka.backend("cpu").asarray(x, copy=True)))


@pytest.mark.parametrize("program", [swaps, returns_a_structure, rebinds_between_windows, has_a_clock_and_a_diagnostic])
def test_steps_that_are_optimised_as_those_of_long_loops_are(program, monkeypatch):
    for name in "_MIN_STEPS", "_MIN_LAUNCHES", "_MIN_OPTIMISED_BYTES":
        monkeypatch.setattr(lowering, name, 0)
    x = ka.backend("cpu").asarray(X, copy=True)
    require_right(program, X, *ad.value_and_grad(lambda x: program(with_room(2), xp, x))(x))


def test_a_derivative_inside_a_step(ka_backend):
    """The inner gradient is a float that the host reads from an array, and that the outer one follows."""

    def cost(x):
        def step(u, n):
            u *= ad.grad(lambda a: xp.sum(u * u) * a * a)(0.25)

        return xp.sum(ad.checkpointed(step, x, 3, 2))

    def in_numpy(loop, lib, x):
        return np.sum(loop(lambda u, n: u * np.sum(u * u) / 2, x, 3))

    require_right(in_numpy, X, *ad.value_and_grad(cost)(ka_backend.asarray(X)))


def test_a_step_that_moves_data_to_the_host_and_back(ka_backend):
    def step(u, n):
        return ka_backend.asarray(xp.sin(ka.backend("cpu").asarray(u, copy=True)), copy=True)

    require_right(swaps, X, *ad.value_and_grad(lambda x: xp.sum(ad.checkpointed(step, x, 5, 2)))(ka_backend.asarray(X)))


def test_known_gradients(ka_backend):
    for steps, slope in (3, 0.41598), (11, 0.09537):
        gradient = ad.grad(lambda x, steps: swaps(with_room(None), xp, x, steps))(ka_backend.full(4, 1.3), steps)
        assert gradient.numpy().sum() == pytest.approx(slope, abs=1e-5)
    assert ad.grad(lambda x: marks_an_outside_array(with_room(None), xp, x))(ka_backend.ones(3)).tolist() == [3, 2, 1]


def test_random_numbers_are_drawn_once_and_output_is_written_once(ka_backend):
    random, saved = xp.random.default_rng(1, ka_backend), []

    def step(u, n):
        factors = random.random(4)
        u *= factors
        saved.append(factors.numpy().copy())

    gradient = ad.grad(lambda x: xp.sum(ad.checkpointed(step, x, 20)))(ka_backend.ones(4))
    assert len(saved) == 20
    np.testing.assert_allclose(gradient.numpy(), np.prod(saved, axis=0), rtol=1e-12)


def test_a_kernel_prints_once(ka_backend, capfd):
    @ka.kernel
    def halve(u, n):
        u[0] *= 0.5
        print("step", n)

    step = halve.bind(ka_backend, ndrange=1)
    assert ad.grad(lambda x: ad.checkpointed(step, x, 3, 1)[0])(ka_backend.ones(1)).tolist() == [1 / 8]
    ka_backend.synchronize()
    assert capfd.readouterr().out.split() == "step 0 step 1 step 2".split()


def test_the_result_of_a_step_that_writes_its_state_is_ignored(ka_backend):
    def by_launch(u, n):
        u *= 2
        return u * 100

    def by_copy(u, n):
        u[...] = u * 2
        return u * 100

    for step in by_launch, by_copy, ka.jit(by_launch), ka.jit(by_copy):
        for _ in range(2):
            assert ad.checkpointed(step, ka_backend.ones(4), 6).tolist() == [64] * 4
        assert ad.grad(lambda x: xp.sum(ad.checkpointed(step, x, 6)))(ka_backend.ones(4)).tolist() == [64] * 4  # noqa: B023


def test_a_jitted_step(ka_backend):
    @ka.jit
    def step(model, n):
        model.new[...] = xp.sin(model.u)
        model.u, model.new = model.new, model.u

    gradient = ad.value_and_grad(lambda x: xp.sum(ad.checkpointed(step, Model(x), 5, 2).u))
    for _ in range(2):
        require_right(swaps, X, *gradient(ka_backend.asarray(X)))


def test_an_eager_function_runs_once_a_step_at_every_call(ka_backend):
    calls = []

    @ka.eager
    def factor(seen, scale, n):
        calls.append(n)
        scale[...] = scale.numpy() + 1
        return float(np.abs(seen.numpy()).max())

    def cost(x):
        scale = xp.ones_like(x)

        def step(u, n):
            u *= scale / factor(ad.stop_gradient(u), scale, n)
            u *= scale

        return xp.sum(ad.checkpointed(step, x, 3, 1))

    jitted = ka.jit(ad.grad(cost))
    for x in X, X / 2, X + 1, -X:
        u = x
        for n in range(3):
            u = u * (n + 2) ** 2 / np.abs(u).max()
        calls.clear()
        np.testing.assert_allclose(jitted(ka_backend.asarray(x, copy=True)).numpy(), u / x, rtol=1e-12)
        assert calls == [0, 1, 2]


def test_a_step_may_write_its_state_by_a_graph(ka_backend):
    u = ka_backend.ones(4)
    with ka_backend.capture() as graph:
        u *= 2

    def step(u, n):
        graph.launch()
        return u * 100

    assert ad.checkpointed(step, u, 3).tolist() == [8] * 4

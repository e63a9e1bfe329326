import numpy as np
import pytest

import ka
from ka import ad
from ka import array as xp
from ka.program.passes import pipeline, templates

N = 12


@pytest.fixture
def optimised(monkeypatch):
    """Short steps count as long. It lists the length of each record that the passes were given."""
    lengths, optimise = [], pipeline.optimise
    monkeypatch.setattr(templates, "_LEAST_STEP", 2)
    monkeypatch.setattr(templates, "_LEAST_SAVING", 0)
    monkeypatch.setattr(pipeline, "optimise", lambda record: lengths.append(len(record.entries)) or optimise(record))
    return lengths


@ka.kernel
def relax(new, old, rate):
    i = ka.global_id()
    new[i] = old[i] + rate * (old[i - 1] * old[i + 1] - old[i])


def cost(u, steps):
    """It has swapped buffers, halos that outlast the steps, a clock, a running total and a history."""
    history, total = xp.zeros((8, N), device=u.device), xp.zeros_like(u)

    def step(buffers, n):
        relax(buffers[1], buffers[0], 0.1 + 0.01 * n, ndrange=range(1, N - 1))
        buffers.reverse()
        total[...] += buffers[0]
        history[0] += total

    last, _ = ad.checkpointed(step, [u.copy(), 2 * u], steps, snapshots=3)
    return xp.sum(last * total) + xp.sum(history)


def numpy_cost(u, steps):
    old, new, total, history = u.copy(), 2 * u, 0, 0
    for n in range(steps):
        new[1:-1] = old[1:-1] + (0.1 + 0.01 * n) * (old[:-2] * old[2:] - old[1:-1])
        old, new = new, old
        total = total + old
        history = history + total
    return np.sum(old * total) + np.sum(history)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_steps_are_optimised_once_and_keep_their_own_numbers(optimised, monkeypatch, is_grouped):
    if is_grouped:
        monkeypatch.setattr(templates, "_LEAST_STEP", 8)
        monkeypatch.setattr(templates, "_LONG_RECORD", 0)
    work = []
    for steps in 12, 36:
        differentiated = ka.jit(ad.value_and_grad(lambda u, steps=steps: cost(u, steps)))
        for u in np.random.default_rng(0).random((4, N)):
            value, gradient = differentiated(ka.backend("cpu").asarray(u, copy=True))
        np.testing.assert_allclose(float(value), numpy_cost(u, steps), rtol=1e-12)
        exact = [numpy_cost(u + 1e-30j * each, steps).imag * 1e30 for each in np.eye(N)]
        np.testing.assert_allclose(gradient.numpy(), exact, rtol=1e-11)
        work.append(sum(optimised))
        optimised.clear()
    assert work[1] < (2 if is_grouped else 1.5) * work[0]


def test_a_fault_in_a_later_step_leaves_what_the_steps_before_it_did(optimised):
    @ka.kernel
    def look_up(out, table, where):
        out[ka.global_id()] += table[where[0]]

    class Walker:
        def __init__(self):
            self.out, self.where, self.steps = np.zeros(2), np.zeros(1, int), 0

        def step(self, _):
            self.steps += 1
            look_up(self.out, table, self.where, ndrange=2, backend="cpu")
            advance(self.where, ndrange=1, backend="cpu")

    @ka.kernel
    def advance(where):
        where[0] += 1

    table, walk = np.arange(8.0), ka.jit(lambda walker: ad.checkpointed(Walker.step, walker, 8))
    for _ in range(3):
        walk(Walker())
    assert optimised == [2]
    walker = Walker()
    walker.where[0] = 3
    with pytest.raises(ka.KernelIndexError):
        walk(walker)
    assert (walker.steps, walker.where[0], walker.out[0]) == (6, 8, 3 + 4 + 5 + 6 + 7)


def test_like_stretches_between_host_steps_are_optimised_once(optimised):
    halve = ka.eager(lambda x: float(x[0]) / 2)

    @ka.jit
    def run(x):
        for _ in range(10):
            x = 3 * x + halve(x)
        return x

    for start in 1.0, 2.0, 3.0, 4.0:
        assert run(ka.backend("cpu").asarray(np.full(4, start))).tolist() == [start * 3.5**10] * 4
    assert len(optimised) == 3  # the first, the last and all the others

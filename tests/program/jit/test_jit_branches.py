"""Python's branches on what a `ka.eager` function gave."""

import numpy as np
import pytest
from jit_support import Model, axpy, counted, described, gather, ramp

import ka
from ka import array as xp

top = ka.eager(lambda u: float(u.numpy().max()))


class Adaptive(Model):
    def __init__(self, backend):
        super().__init__(backend)
        self.log, self.reports, self.dt = [], [], 0.25

    @ka.eager
    def report(self, notes):
        self.reports.append(self.time)
        notes["seen"] = "yes"
        if self.steps % 5 == 4:
            self.dt /= 2
        return ramp(self.steps, self.u.backend), self.steps % 3 == 0

    def run(self):
        self.time += 1
        self.steps += 1
        self.log.append(self.time)
        spare, rarely_used, notes = self.u.copy(), self.new.copy(), {}
        axpy(spare, self.new, self.dt, ndrange=8)
        self.u, self.new = self.new, self.u
        self.log.append(notes)
        extra, is_third = self.report(notes)
        axpy(extra, spare, 0.5, ndrange=8)
        if is_third:
            notes["third"] = self.time
            self.u[...] = rarely_used
        for _ in range(round(top(spare)) % 2 + 1):
            axpy(self.new, extra, -0.125, ndrange=8)
        self.log.append(self.dt)
        return spare, extra, notes


@pytest.mark.filterwarnings("error")
def test_each_way_is_recorded_twice_and_no_work_is_repeated(ka_backend):
    (jitted, count), model, expected = counted(Adaptive.run), Adaptive(ka_backend), Adaptive(ka_backend)
    for _ in range(25):
        assert described((jitted(model), model)) == described((expected.run(), expected))
    assert count() <= 8 or ka_backend.name == "debug"


def test_a_number_with_no_end_of_values_makes_the_function_just_run():
    def step(u, exact):
        u += float(top(u)) if exact else 1
        return xp.copy(u)

    jitted, u, expected = ka.jit(step), ramp(), np.arange(8.0)
    with pytest.warns(RuntimeWarning, match="at every call"):
        for _ in range(30):
            expected += expected.max()
            assert jitted(u, True).tolist() == expected.tolist()


def test_pythons_own_errors_and_types_follow_from_its_numbers():
    def step(u):
        u[0] = 5
        return 1 / ka.eager(lambda u: max(0, float(u[1])))(u), ka.eager(lambda u: max(3, float(u[1])))(u) * 2

    jitted = ka.jit(step)
    assert [jitted(ramp(n)) for n in (0, 1, 0, 3.5, 3.5, 3.5)] == [(1, 6), (0.5, 6), (1, 6), *[(1 / 4.5, 9)] * 3]
    with pytest.raises(ZeroDivisionError):
        jitted(u := ramp(-1))
    assert float(u[0]) == 5


@pytest.mark.parametrize("is_eager", [False, True])
def test_a_fault_leaves_appends_and_new_arrays(is_eager):
    def step(model, index):
        model.time += top(model.u) if is_eager else 1
        model.log.append((model.time, "before"))
        model.u = model.u.copy()
        axpy(model.u, model.new, 1.0, ndrange=8)
        gather(model.new, model.u, index, ndrange=8)
        model.log.append("after")

    outcomes = []
    for function in (step, ka.jit(step)):
        model, index = Adaptive("cpu"), np.arange(8)
        for _ in range(3):
            function(model, index)
        index[0] = 8
        with pytest.raises(ka.KernelIndexError):
            function(model, index)
        outcomes.append((model.time, model.log, model.u.tolist()))
    assert outcomes[0] == outcomes[1]

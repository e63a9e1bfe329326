"""`ka.eager`."""

import numpy as np
import pytest
from jit_support import Model, axpy, check_like_plain, counted, ramp

import ka


def test_elsewhere_it_is_just_the_function():
    assert ka.eager(lambda x, y: [x, y])(1, y="a") == [1, "a"]


class Logged(Model):
    def __init__(self, backend="cpu"):
        super().__init__(backend)
        self.log, self.saved = [], 0

    @ka.eager
    def output(self):
        assert type(self.time) is float
        self.log.append((self.time, self.u.tolist()))
        self.saved += self.steps % 3 == 0

    def run(self):
        for _ in range(2):
            self.step(0.5)
            self.output()


def test_it_sees_the_callers_objects_as_they_are_then(ka_backend):
    check_like_plain(Logged.run, lambda: (Logged(ka_backend),), 5 if ka_backend.name == "debug" else 2)


def test_its_numbers_and_arrays_go_on_into_the_recording():
    @ka.eager
    def measure(u):
        return {"top": float(u.numpy().max()), "sorted": np.sort(-u.numpy()), "note": None}

    def step(model):
        found = measure(model.u)
        axpy(model.u, found["sorted"], 1 / found["top"], ndrange=8)
        model.time += found["top"]

    check_like_plain(step, lambda: (Model(),))


def test_a_closure_over_the_functions_own_values_is_made_again():
    seen = []

    def note(value):
        seen.append(value)

    def step(u, dt):
        axpy(v := u.copy(), u, dt, ndrange=8)
        ka.eager(lambda: seen.append((float(v[1]), dt)))()
        ka.eager(note)(dt + 1)
        ka.eager(seen.append)(dt + 2)

    jitted, count = counted(step)
    for n in range(4):
        jitted(ramp(n), float(n))
        assert seen[3 * n :] == [((n + 1) ** 2, n), n + 1, n + 2]
    assert count() == 2


def test_members_that_it_rebinds_are_read_again():
    @ka.eager
    def adapt(model):
        model.time, model.u = 1 / float(model.u[1]), ramp(float(model.u[0]) % 5)

    def step(model):
        adapt(model)
        model.step(0.5)

    check_like_plain(step, lambda: (Model(),))


def test_it_may_rebind_a_member_in_only_some_calls():
    @ka.eager
    def adapt(model, options):
        if model.steps % 4 == 3:
            model.time = 0.0
            options["dt"] /= 2

    def step(model, options):
        adapt(model, options)
        model.step(options["dt"])

    check_like_plain(step, lambda: (Model(), {"dt": 0.5}), calls=9)


def test_a_change_that_was_not_recorded_is_refused():
    @ka.eager
    def reset(model):
        if model.steps == 3:
            vars(model).update(time=0.0)

    jitted, model = ka.jit(lambda model: (model.step(0.5), reset(model), model.step(0.5))), Model()
    for steps in (4, 4):
        model.steps = steps
        jitted(model)
    model.steps = 2
    with pytest.raises(ka.LaunchError, match=r"(?s)changed 'time'.*reset\(model\)"):
        jitted(model)


def test_a_result_of_another_structure_is_refused():
    jitted = ka.jit(lambda n: ka.eager(lambda n: (n, n) if n < 2 else [n, None])(n))
    assert [jitted(0), jitted(1)] == [(0, 0), (1, 1)]
    with pytest.raises(ka.LaunchError, match="same shapes each time"):
        jitted(2)


def test_a_flag_that_it_sets_keeps_the_function_running():
    @ka.eager
    def test(model):
        model.phase = "late" if model.time > 2 else "early"

    def step(model):
        model.phase = None
        test(model)
        model.time += 10 if model.phase == "late" else 1

    check_like_plain(step, lambda: (Model(),), runs=5)

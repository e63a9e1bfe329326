"""What a jitted function does to its arguments, and what it returns."""

import collections
import dataclasses
import functools
import threading
import types
from typing import NamedTuple

import numpy as np
import pytest
from jit_support import Model, axpy, check_like_plain, counted, gather, ramp

import ka


def test_a_step_swaps_buffers_and_advances_a_clock(ka_backend):
    runs = 5 if ka_backend.name == "debug" else 2
    check_like_plain(Model.step, lambda: (Model(ka_backend), 0.25), runs)


class Pair(NamedTuple):
    u: ka.Array
    time: float


@dataclasses.dataclass(frozen=True)
class Frozen:
    u: ka.Array
    time: float


class Slotted:
    __slots__ = ("spare", "time", "u")

    def __init__(self, u, time):
        self.u, self.time = u, time


class Bag(dict):
    def __init__(self, u, time):
        super().__init__(u=u, time=time)
        self.__dict__ = self


@pytest.mark.parametrize("cls", [Pair, Frozen, Slotted, Bag, types.SimpleNamespace])
def test_structures_are_read_and_made(cls):
    def step(state):
        old = state[0]
        axpy(u := old.u.copy(), old.u, old.time, ndrange=8)
        state[0] = cls(u=u, time=old.time + 1)
        return old

    check_like_plain(step, lambda: ([cls(u=ramp(), time=1.0)],))


def change_containers(state, dt):
    state["ring"].append(state["ring"][0])
    state["list"].reverse()
    state["list"].append(state["list"].pop(0) + dt)
    state["ordered"].move_to_end("a")
    state["ordered"].move_to_end("b")
    state["sums"]["t"] += dt
    state["pair"] = state["pair"][::-1]
    state["set"].add(2)
    return {"new": [collections.deque([dt], 3), {1, 2}, collections.defaultdict(list, a=dt)], "text": "done"}


def test_containers_change():
    def make():
        return {
            "ring": collections.deque([ramp(0), ramp(1), ramp(2)], 3),
            "list": [1.0, 2.0, 3.0],
            "ordered": collections.OrderedDict(a=1, b=2),
            "sums": collections.defaultdict(float, t=1.0),
            "pair": (ramp(3), ramp(4)),
            "set": {1, 2},
        }, 0.5

    check_like_plain(change_containers, make)


def test_members_are_added_and_deleted_on_new_objects():
    def reshape(model, table, queue, slotted, tags):
        model.spare = table.pop("u")
        table["count"], slotted.spare = model.steps + 1, queue.pop()
        del model.new, slotted.time
        tags.add("seen")

    jitted, count = counted(reshape)
    for n in range(4):
        model, table, queue, slotted, tags = Model(), {"u": (u := ramp())}, [1, n], Slotted(None, 0.0), set()
        model.steps = n
        jitted(model, table, queue, slotted, tags)
        assert (table, queue, slotted.spare, tags) == ({"count": n + 1}, [1], n, {"seen"})
        assert model.spare is u and not hasattr(model, "new") and not hasattr(slotted, "time")
    assert count() == 2


def test_a_list_that_is_only_appended_to_may_grow():
    def step(model):
        model.step(0.5)
        model.history.append((model.time, model.u.copy()))

    def measure(model):
        model.sizes.append(len(model.sizes))

    def make():
        model = Model()
        model.history, model.sizes = [], []
        return (model,)

    check_like_plain(step, make)
    check_like_plain(measure, make, runs=5)


def test_results_are_new_and_alias_as_the_functions_do():
    @ka.jit
    def views(model):
        made = model.u.copy()
        cycle = [made]
        cycle.append(cycle)
        return model, model.u, model.u[2:], made, made[::2], cycle, lambda: made

    earlier = []
    for n in range(4):
        model = Model()
        same, u, tail, made, evens, cycle, closure = views(model)
        assert same is model and u is model.u and cycle[0] is made is closure() and cycle[1] is cycle
        tail[0] = evens[1] = -1.0 - n
        assert float(u[2]) == float(made[2]) == -1 - n
        earlier.append(made)
    assert [float(made[2]) for made in earlier] == [-1, -2, -3, -4]


def test_numpy_arrays_stay_numpys():
    def step(model, dt):
        model.new[...] = model.u + dt * model.u
        model.u, model.new = model.new, model.u
        return model.u * 2, model.u[1:]

    check_like_plain(step, lambda: (types.SimpleNamespace(u=np.arange(8.0), new=np.zeros(8)), 0.5))


def test_an_exception_leaves_plain_members_and_no_recording():
    def fail(model):
        model.step(0.5)
        model.extra = [model.time]
        raise KeyError("mine")

    jitted, count = counted(fail)
    for _ in range(3):
        with pytest.raises(KeyError, match="mine"):
            jitted(model := Model())
        assert [type(each) for each in (model.time, model.steps, model.extra[0])] == [float, int, float]
    assert count() == 3


def test_a_fault_stops_the_changes_where_the_function_would():
    def step(model, index):
        model.step(0.5)
        gather(model.new, model.u, index, ndrange=8)
        model.step(0.25)

    outcomes = []
    for function in (step, ka.jit(step)):
        model, index = Model(), np.arange(8)
        for _ in range(3):
            function(model, index)
        index[0] = 8
        with pytest.raises(ka.KernelIndexError) as caught:
            function(model, index)
        outcomes.append((model.time, model.steps, model.u.tolist(), str(caught.value)))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("make", [threading.Lock, np.random.random, lambda: np.random.random(3)])
def test_what_differs_between_the_first_calls_is_refused(make):
    jitted = ka.jit(functools.partial(lambda x: (x, make())))
    first = jitted(ramp())
    with pytest.raises(ka.LaunchError, match=r"(?s)ka\.eager.*test_jit_effects\.py"):
        jitted(first[0])

"""Which calls share a recording, and what is watched."""

import array
import sys
import types
import weakref
from collections import ChainMap, deque

import numpy as np
import pytest
from jit_support import Model, axpy, counted, ramp

import ka


def add(y, x, a=1.0):
    axpy(y, x, a, ndrange=y.shape)


def test_other_arrays_and_numbers_replay():
    (jitted, count), rows = counted(add), np.zeros((5, 8))
    for n, row in enumerate(rows):
        jitted(row, np.full(8, n + 1.0), a=float(n))
    assert rows[:, 7].tolist() == [0, 2, 6, 12, 20] and count() == 2


def test_shapes_layouts_and_overlap_are_told_apart():
    def twice(y, x):
        add(y, x.copy())
        add(y, x.copy())

    jitted = ka.jit(twice)
    cuts = [np.s_[:4, 4:8], np.s_[:3, 4:7], np.s_[:8:2, 8:], np.s_[:4, :4], np.s_[1:5, :4], np.s_[2:6, :4]]
    for y, x in cuts * 3:
        given, expected = ka.backend("cpu").asarray(np.arange(12.0)), np.arange(12.0)
        jitted(given[y], given[x])
        for _ in range(2):
            expected[y] += expected[x].copy()
        assert given.tolist() == expected.tolist()


def test_constants_and_identities_are_told_apart():
    def tell(a, b, mode):
        a.n += 1
        return b.n, str(mode)

    jitted = ka.jit(tell)
    for mode in ["a", "b", None, True, ka.Static(1), ka.Static(1.0), ka.Static(0.0), ka.Static(-0.0), range(2)] * 3:
        a, b = types.SimpleNamespace(n=0), types.SimpleNamespace(n=0)
        a.other, b.other = a, b
        assert (jitted(a, b, mode), jitted(b, b, mode)) == ((0, str(mode)), (1, str(mode)))


def test_a_lambda_that_is_made_again_replays():
    jitted, count = counted(lambda function, x: function(x))
    for scale in (1.0, 1.0, 1.0, 1.0, 3.0):
        jitted(lambda x: add(x, ramp_of_ones, scale), x := ramp())  # noqa: B023
        assert float(x[0]) == scale
    assert count() == 3


ramp_of_ones = np.ones(8)
SCALE, FORCING, TABLE, CALLS, LOG = 1.0, None, np.array([1.0, 2.0]), 0, []
config = types.ModuleType("config")
config.settings = {"dt": 1.0}
WEIGHTS = [1.0] * 20


class Physics:
    rate = 1.0

    def factor(self, bias=0.0):
        return self.rate + bias


@ka.kernel
def scale_by_global(y):
    y[ka.global_id()] *= SCALE


def forced(physics):
    y = FORCING.copy()
    add(y, FORCING, config.settings["dt"] * physics.factor() * TABLE[1] * WEIGHTS[19])
    scale_by_global(y, ndrange=8)
    return y


def test_whatever_the_code_names_is_watched(monkeypatch):
    module = sys.modules[__name__]
    monkeypatch.setattr(module, "FORCING", ramp(1))
    monkeypatch.setattr(module, "TABLE", TABLE.copy())
    jitted, count = counted(forced)
    changes = [
        (lambda: None, 2),
        (lambda: monkeypatch.setattr(module, "FORCING", ramp(5)), 0),
        (lambda: monkeypatch.setattr(module, "SCALE", 2.0), 2),
        (lambda: monkeypatch.setitem(config.settings, "dt", 3.0), 2),
        (lambda: monkeypatch.setattr(Physics, "rate", 4.0), 2),
        (lambda: monkeypatch.setattr(Physics.factor, "__defaults__", (1.0,)), 2),
        (lambda: monkeypatch.setattr(Physics, "factor", lambda self: 7.0), 2),
        (lambda: monkeypatch.setattr(module, "WEIGHTS", [1.0] * 19 + [3.0]), 2),
        (lambda: TABLE.fill(9.0), 2),
    ]
    for change, runs in changes:
        before = count()
        change()
        for _ in range(3):
            assert jitted(Physics()).tolist() == forced(Physics()).tolist()
        assert count() - before == runs


def test_globals_and_closure_values_end_as_the_function_leaves_them(monkeypatch):
    monkeypatch.setitem(globals(), "CALLS", 0)
    monkeypatch.setitem(globals(), "LOG", [])
    model, expected, total = Model(), Model(), 0.0

    def step():
        global CALLS
        nonlocal total
        model.step(0.5)
        CALLS, total = CALLS + 1, total + model.time
        LOG.append(CALLS)

    jitted, count = counted(step)
    for _ in range(6):
        jitted()
        expected.step(0.5)
    assert (CALLS, total, LOG, count()) == (6, 10.5, [1, 2, 3, 4, 5, 6], 2)
    assert model.u.tolist() == expected.u.tolist()


def test_fixed_messages_show_when_the_python_runs_unless_their_list_gets_results():
    runs, mixed, model = [], [], Model()
    model.notes = []

    @ka.jit
    def step(model):
        runs.append(("step", 1))
        mixed.append("begin")
        model.notes.append("step")
        ka.eager(int)()
        model.step(0.5)
        mixed.append(model.time)

    for _ in range(4):
        step(model)
    assert (runs, model.notes) == ([("step", 1)] * 2, ["step"] * 4)
    assert mixed == ["begin", 0.5, "begin", 1.0, "begin", 1.5, "begin", 2.0]


def test_watched_items_and_numpy_arrays_that_change_are_traced_from_then_on():
    state, field = {"t": 0.0}, np.zeros(8)

    def step():
        state["t"] += 1
        field[...] = 0.0
        add(field, ramp_of_ones, state["t"])

    jitted, count = counted(step)
    for n in range(1, 7):
        jitted()
        assert (state["t"], field[3]) == (n, n)
    assert count() == 3


def test_the_default_backend_is_part_of_the_call(ka_backend):
    jitted = ka.jit(lambda: ka.backend().zeros(8))
    for backend in [ka.backend("cpu")] * 3 + [ka_backend] * 3:
        with backend:
            assert jitted().backend is backend


def test_a_branch_on_a_number_has_a_recording_for_each_way():
    jitted, count = counted(lambda n: n + 1 if n % 2 else -n)
    assert [jitted(n) for n in range(8)] == [0, 2, -2, 4, -4, 6, -6, 8] and count() == 4


def test_the_32nd_recording_warns_with_the_line():
    @ka.jit
    def needs_value(n):
        return len(range(n))

    assert [needs_value(n) for n in range(31)] == list(range(31))
    with pytest.warns(UserWarning, match=r"(?s)32 times.*len\(range\(n\)\)"):
        needs_value(31)


def test_the_32nd_recording_names_what_keeps_changing():
    jitted = ka.jit(lambda model: None)
    with pytest.warns(UserWarning, match=r"args\[0\]\.u keeps changing"):
        for n in range(32):
            jitted(types.SimpleNamespace(u=np.zeros(n)))


class Source:
    def __init__(self):
        self.rate = 1.0

    def get(self):
        return self.rate


class Ring(deque):
    pass


class Tags(set):
    pass


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (weakref.ref, lambda held: held().rate),
        (weakref.proxy, lambda held: held.rate),
        (lambda source: weakref.WeakMethod(source.get), lambda held: held()()),
        (lambda source: weakref.WeakSet([source]), lambda held: sum(each.rate for each in held)),
        (lambda source: weakref.WeakKeyDictionary({source: 0}), lambda held: sum(each.rate for each in held)),
        (lambda source: weakref.WeakValueDictionary(a=source), lambda held: held["a"].rate),
        (lambda source: np.array([source]), lambda held: held[0].rate),
        (lambda source: Ring([source]), lambda held: held[0].rate),
        (lambda source: Tags([source]), lambda held: sum(each.rate for each in held)),
        (lambda source: ChainMap(vars(source)), lambda held: held["rate"]),
        (lambda source: types.MappingProxyType(vars(source)), lambda held: held["rate"]),
        (lambda source: vars(source).values(), sum),
    ],
)
def test_a_change_is_seen_through_whatever_leads_to_it(hold, read):
    (jitted, count), source, y = counted(lambda y, held: add(y, np.ones(8), read(held))), Source(), np.zeros(8)
    held = hold(source)
    for source.rate in (1.0, 1.0, 1.0, 1.0, 10.0):
        jitted(y, held)
    assert y[0] == 14 and count() <= 3


def test_a_weak_reference_is_written_through_and_may_die():
    def step(y, reference):
        if source := reference():
            add(y, np.ones(8), source.rate)
            source.rate *= 2

    (jitted, count), sources, y = counted(step), [Source()], np.zeros(8)
    reference = weakref.ref(sources[0])
    for _ in range(5):
        jitted(y, reference)
    assert sources.pop().rate == 32 and count() == 2
    jitted(y, reference)
    assert y[0] == 31


def test_a_subclass_of_deque_is_changed_and_made_as_a_deque_is():
    def step(ring):
        ring.append(ring[0] + ring[1])
        return Ring(ring, maxlen=3)

    (jitted, count), ring = counted(step), Ring([1, 1], maxlen=2)
    *_, last = [jitted(ring) for _ in range(5)]
    assert list(ring) == list(last) == [8, 13] and (type(last), last.maxlen, count()) == (Ring, 3, 2)


def test_the_contents_of_a_standard_array_are_watched():
    jitted, rates, y = ka.jit(lambda y, rates: add(y, np.ones(8), rates[0])), array.array("d", [0]), np.zeros(8)
    for rates[0] in (1, 1, 1, 10):
        jitted(y, rates)
    assert y[0] == 13

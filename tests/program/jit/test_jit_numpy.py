"""Jitted functions that are written for NumPy's arrays."""

import itertools
import random
from types import ModuleType

import numpy as np
import pytest
from jit_support import axpy, counted, ramp

import ka


def launched(x):
    for n in range(3):
        total = np.full(8, 1.0 * n)
        axpy(total, x, 2.0, ndrange=8)
        axpy(x, total, 0.5, ndrange=8)
    return total


def assigned(x):
    table, work = np.zeros(8), np.empty(8)
    table[3] = float(table.sum()) + 4
    work[...] = x
    axpy(work[1:], table, 1.0, ndrange=7)
    return work


def converted(x):
    same, other = np.asarray(x), np.array(x)
    axpy(same, other, 1.0 if isinstance(x, np.ndarray) else 0.0, ndrange=8)
    return other


def filled_eagerly(x):
    work = np.zeros(8)
    ka.eager(np.cumsum)(x, out=work)
    axpy(x, work, 1.0, ndrange=8)
    return work


@pytest.mark.parametrize(("function", "runs"), [(launched, 2), (assigned, 3), (converted, 2), (filled_eagerly, 3)])
def test_numpy_may_make_the_arrays(ka_backend, function, runs):
    jitted, count = counted(function)
    with ka_backend:
        for n in range(5):
            x, same = np.arange(8.0) + n, np.arange(8.0) + n
            result = jitted(x)
            assert type(result) is np.ndarray
            assert (result.tolist(), x.tolist()) == (function(same).tolist(), same.tolist())
    assert (count() <= runs or ka_backend.name == "debug") and type(np) is ModuleType


def test_a_table_that_is_copied_to_the_device_is_not_taken_to_change(ka_backend):
    table = np.arange(8.0)
    jitted, count = counted(lambda y: axpy(y, table, 1.0, ndrange=8, backend=y.backend))
    y = ramp(0, ka_backend)
    for _ in range(4):
        jitted(y)
    assert count() == 2 or ka_backend.name == "debug"
    table[1] = 10
    jitted(y)
    assert y.tolist()[:3] == [0, 15, 12]


@pytest.mark.parametrize("generator", [np.random, random, np.random.default_rng(0), random.Random(0)])
def test_a_draw_is_refused_though_it_steers_two_calls_alike(generator):
    jitted = ka.jit(lambda x: x if generator.random() < 2 else None)
    jitted(ramp())
    with pytest.raises(ka.LaunchError, match=r"(?s)draws random numbers.*generator\.random"):
        jitted(ramp())


def test_a_seeded_or_eager_draw_is_replayed():
    def step(x):
        np.random.seed(1)
        axpy(x, np.random.rand(8), 1.0, ndrange=8)
        ka.eager(random.random)()

    (jitted, count), x = counted(step), np.zeros(8)
    for _ in range(4):
        jitted(x)
    np.testing.assert_allclose(x, 4 * np.random.RandomState(1).rand(8))
    assert count() == 2


def test_it_may_stand_above_classmethod():
    class Scaled:
        @ka.jit
        @classmethod
        def name(cls):
            return cls.__name__

    assert [Scaled.name() for _ in range(3)] == ["Scaled"] * 3


def test_numpy_is_not_taken_for_the_users_code_during_a_recording():
    from ka.program import names

    found = ka.jit(lambda: names._imports_ka.__wrapped__("numpy"))()
    assert found is False


@pytest.mark.parametrize("rates", [lambda: itertools.cycle([1, 1, 1, 10]), lambda: (n for n in [1, 1, 1, 10])])
def test_an_iterator_among_the_arguments_is_advanced_only_by_eager_functions(rates):
    def step(x, state, take):
        axpy(x, np.ones(8), take(state["rates"]), ndrange=8)
        return state["rates"]

    jitted, x, state = ka.jit(step), np.zeros(8), {"rates": rates()}
    jitted(x, state, next)
    with pytest.raises(ka.LaunchError, match=r"takes items from the iterator args\[1\]\['rates'\]"):
        jitted(x, state, next)

    x[:], take = 0, ka.eager(lambda rates: float(next(rates)))
    state["rates"] = given = rates()
    assert all(jitted(x, state, take) is given for _ in range(4)) and x[0] == 13
    for _ in range(4):  # a new one is a new argument
        jitted(x, {"rates": rates()}, next)
    assert x[0] == 17

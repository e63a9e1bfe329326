"""Launches and array operations take traced numbers without tying them, unless the code depends on their values."""

from types import SimpleNamespace

import numpy as np
import pytest

import ka
from ka import ad
from ka import array as xp
from ka.program.numbers import NumberTrace
from ka.tracked import example

CPU = ka.backend("cpu")


@ka.kernel
def scale(x, by):
    x[ka.global_id()] *= by.factor * by.pair[0] + abs(by.pair[1])


@ka.kernel
def add_every(x, stride):
    x[ka.global_id() * stride] += 1.0


def in_object(x, a):
    scale(x, SimpleNamespace(factor=a, pair=(np.float32(2) * a, a * 1j)), ndrange=4)
    return x


def filled(x, a):
    x[1:] = a
    x[:1].fill(a + 1)
    return x + xp.full(4, a, backend=CPU)


def captured(x, a):
    numbers, table = (a, a + 1), {"a": [a]}
    return xp.map(lambda v: v * sum(numbers) + max(table["a"]), x)


def outcome(function, a):
    """The result, and whether the recording would stand for another number."""
    trace = NumberTrace()
    result = function(CPU.asarray(np.arange(4, dtype=np.float32)), trace.add(a))
    trace.close()
    return np.asarray(example(result)), trace.compile([])[0]((a * 2,)) is not None


X = np.arange(4, dtype=np.float32)


@pytest.mark.parametrize(
    "function, expected, is_free",
    [
        (in_object, X * 21, True),
        (filled, np.array([7.0, 6, 6, 6]), True),
        (lambda x, a: x * a + np.float32(1) * a, X * 3 + 3, True),
        (lambda x, a: np.float64(1) * a * x, np.arange(4.0) * 3, True),
        (lambda x, a: xp.where(a > 1, np.clip(x, 1, a), a), np.clip(X, 1, 3), True),
        (lambda x, a: ad.grad(lambda y: xp.sum(y * a))(x), X * 0 + 3, True),
        (lambda x, a: xp.map(lambda v: v * a, x), X * 3, False),
        (captured, X * 7 + 3, False),
    ],
)
def test_use(function, expected, is_free):
    result, stands = outcome(function, 3.0)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert stands == is_free


def test_int_is_tied_only_to_what_its_type_needs():
    trace = NumberTrace()
    CPU.zeros(4, np.int8) + trace.add(3)
    (replay,) = trace.compile([])
    assert replay((100,)) == () and replay((300,)) is replay((2**63,)) is None


def test_scalar_that_settles_ownership_is_rechecked():
    trace = NumberTrace()
    add_every(CPU.zeros(8), trace.add(2), ndrange=2)
    (replay,) = trace.compile([])
    assert replay((3,)) == () and replay((0,)) is None

"""Traced numbers give what Python's own do, in the recorded call and in each replay that matches."""

import copy
import datetime
import itertools
import math
import numbers
import operator
import pickle
import warnings
from fractions import Fraction

import numpy as np
import pytest

from ka.program.numbers import NumberTrace, fingerprint
from ka.tracked import example

KINDS = [
    (3, -2, 0, 70),
    (0.5, -1.5, 0.0, -0.0, math.nan),
    (1 + 2j, 0j),
    (np.float32(0.1), np.float32(-3)),
    (np.int8(100), np.int8(-3)),
    (np.float64(2.5), np.float64(0)),
]
BINARY = [
    *[getattr(operator, name) for name in "add sub mul truediv floordiv mod pow lshift and_ lt ge eq ne".split()],
    *(divmod, max, np.maximum, np.hypot),
    lambda a, b: (a * 2**70) // 3 + b,
    lambda a, b: np.float32(2) * a + (np.float64(1) < b),
    lambda a, b: np.clip(a, 0, b),
    lambda a, b: a if b else -a,
]
UNARY = [
    *(abs, round, int, float, complex, bool, str, math.floor, math.sin, np.sin, np.modf, np.isnan, np.float32),
    lambda x: (round(x, 1), x.real, x.imag, x.conjugate(), f"{x:.2f}"),
    lambda x: ([1, 2, 3, 4][x], [0] * x, x * "a", list(range(x)), pow(x, 5, 7)),
    lambda x: (x * np.ones(2, np.float32), np.ones(2, np.float32) * x, np.array([x, 1]), np.full(2, x)),
    lambda x: (x * Fraction(1, 2), Fraction(1, 2) + x),
    lambda x: x * datetime.timedelta(1),
    lambda x: [isinstance(x, cls) for cls in (int, float, complex, np.generic, numbers.Real)],
    lambda x: (np.isscalar(x), np.ndim(x), np.result_type(x, np.float16), hasattr(x, "dtype"), x in (None, "a")),
    lambda x: (type(x)(2), copy.deepcopy(x), pickle.loads(pickle.dumps(x)), {3: 1, 0.5: 2}.get(x)),
    lambda x: (x.astype(np.float64), x.item(), x[()], np.iterable(x)),
    lambda x: np.where(x == 3, x, 2)[()],
    lambda x: np.interp(x, [0, 1], np.array([2.0, 5.0])),
]


def flat(result):
    return list(result) if type(result) is tuple else [result]


def outcome(function, *args):
    try:
        return flat(function(*args))
    except (ArithmeticError, TypeError, ValueError, LookupError, AttributeError) as error:
        return [type(error)]


def exactly(results):
    return [(type(example(each)), repr(example(each))) for each in results]


def record(function, *args):
    trace = NumberTrace()
    results = outcome(function, *map(trace.add, args))
    trace.close()
    return trace, results, trace.compile(results)[0]


@pytest.mark.parametrize("functions, arity", [(UNARY, 1), (BINARY, 2)], ids=["unary", "binary"])
def test_as_python(functions, arity):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for (n, function), kinds in itertools.product(enumerate(functions), itertools.product(KINDS, repeat=arity)):
            cases = {args: exactly(outcome(function, *args)) for args in itertools.product(*kinds)}
            for args in list(cases)[:: 2 * arity - 1]:
                _, results, replay = record(function, *args)
                assert exactly(results) == exactly(replay(args)) == exactly(outcome(function, *args)), (n, args)
                for other in cases:
                    if (found := replay(other)) is not None:
                        assert exactly(found) == exactly(outcome(function, *other)), (n, args, other)


def test_only_the_needed_value_is_tied():
    _, _, replay = record(lambda n, t: (np.exp(t) * n if n % 2 and t < 1 else 0, int(t)), 3, 0.5)
    assert replay((5, 0.25)) == (np.exp(0.25) * 5, 0)
    assert replay((4, 0.25)) is replay((5, 1.5)) is replay((5, -1.5)) is replay((5.0, 0.25)) is None


def test_unused_expression_that_raises_does_not_match():
    _, _, replay = record(lambda x: (1 / x, 7)[1], 2.0)
    assert replay((4.0,)) == (7,) and replay((0.0,)) is None


def test_error_state_is_kept():
    def quiet(x):
        with np.errstate(divide="ignore"):
            return np.log(x)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert record(quiet, 1.0)[2]((0.0,)) == (-math.inf,)


def test_stages_test_the_arguments_first():
    trace = NumberTrace()
    a = trace.add(2.0)
    trace.next_stage()
    b = trace.add(3)
    assert a > 0 and b > 0
    first, second = trace.compile([a + 1], [a * b, a])
    assert first((-1.0,), {}) is None
    assert (first((5.0,), kept := {}), second((4,), kept), second((-4,), kept)) == ((6.0,), (20.0, 5.0), None)


def test_comparison_and_lines():
    def f(n, scale):
        for _ in range(n):
            pass
        return n * 0 + scale

    def scaled(value, scale):
        def g(x):
            return x * scale

        return record(g, value)

    assert record(f, 1, 1.0)[0].parting_line(record(f, 2, 1.0)[0]).text.strip() == "for _ in range(n):"
    (a, [x], _), (b, [y], _), (_, [z], _) = scaled(1.0, -1), scaled(1.0, -2), scaled(4.0, -1)
    assert fingerprint(x) == fingerprint(z) != fingerprint(y)
    assert a.novel_line(b).text.strip() == "return x * scale"


def test_leaked_number_is_its_value():
    trace, [leaked], _ = record(lambda x: x + 1, 2.0)
    assert type(leaked * 2) is float and math.sqrt(leaked + 1) == 2 and not trace.guards
    assert record(lambda x: x * leaked, 1.0)[2]((5.0,)) == (15.0,)

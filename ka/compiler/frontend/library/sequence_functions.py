"""Functions of sequences, and NumPy's that are not ufuncs, written in the kernel language.

They are compiled, never run.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ka.compiler.frontend import arithmetic, conversions, kinds, registry
from ka.compiler.frontend.library.real_functions import degrees, round_to
from ka.compiler.frontend.values import Builtin

present: Any = Builtin(conversions.present)  # rules out None, which the language has no spelling for
_widened: Any = Builtin(lambda t, x: conversions.convert(t, x, kinds.accumulating(arithmetic.kind(x))))


def total(values: Any, /, start: Any = 0) -> Any:
    for value in values:
        start = start + value
    return start


def prod(values: Any, /, *, start: Any = 1) -> Any:
    for value in values:
        start = start * value
    return start


def sumprod(p: Any, q: Any) -> Any:
    return sum(a * b for a, b in zip(p, q, strict=True))


def dist(p: Any, q: Any) -> Any:
    return math.sqrt(sum((a - b) ** 2 for a, b in zip(p, q, strict=True)))


def any_of(values: Any) -> Any:
    found = False
    for value in values:
        if value:
            found = True
            break
    return found


def all_of(values: Any) -> Any:
    return not any_of(not value for value in values)


def fold(function: Any, values: Any, *initial: Any) -> Any:
    result = initial[0] if initial else None
    for value in values:
        result = value if result is None else function(result, value)
    assert result is not None, "the sequence is empty"
    return present(result)


def first_by(key: Any, is_better: Any, values: Any) -> Any:
    return fold(lambda best, new: new if is_better(new[0], best[0]) else best, ((key(v), v) for v in values))[1]


def count_of(values: Any, wanted: Any) -> Any:
    return sum(bool(value == wanted) for value in values)


def index_of(values: Any, wanted: Any) -> Any:
    return first_of(n for n, value in enumerate(values) if value == wanted)


def first_of(values: Any, *default: Any) -> Any:
    for value in values:
        return value
    assert default, "no such member was found"
    return default[0]


def _first_extreme(a: Any, is_better: Any) -> Any:
    if isinstance(a, np.ndarray) and a.ndim != 1:
        raise TypeError("argmin and argmax take one axis in a kernel. Pass a row")
    best = fold(lambda b, new: new if b[1] == b[1] and not is_better(b[1], new[1]) else b, enumerate(a))
    return np.int64(best[0])


def array_argmin(a: Any) -> Any:
    return _first_extreme(a, lambda x, y: x <= y)


def array_argmax(a: Any) -> Any:
    return _first_extreme(a, lambda x, y: x >= y)


def numpy_norm(x: Any) -> Any:
    squares = sum(np.real(v * np.conj(v) if np.iscomplexobj(v) else v * 1.0 * v) for v in map(_widened, x))
    return np.sqrt(np.real(x.dtype.type(0) * 1.0).dtype.type(squares) if isinstance(x, np.ndarray) else squares)


def numpy_unravel_index(indices: Any, shape: Any) -> Any:
    rest, found = int(indices), []
    assert 0 <= rest < prod(shape), "the index is outside the shape"
    for extent in shape[::-1]:
        found.append(np.int64(rest % extent))
        rest //= extent
    return tuple(found[::-1])


def _elements(function: Any, a: Any, *initial: Any) -> Any:
    if isinstance(a, np.ndarray) and a.ndim > 1:
        return fold(function, (_elements(function, row, *initial) for row in a), *initial)
    return fold(function, a, *initial)


def _accumulated(function: Any, a: Any, identity: Any) -> Any:
    if not isinstance(a, np.ndarray):
        return _elements(function, a, identity)
    start = np.sum(a.dtype.type(identity))  # in the type of NumPy's result
    return start.dtype.type(_elements(function, a, _widened(start)))


def array_sum(a: Any) -> Any:
    return _accumulated(lambda x, y: x + y, a, 0)


def array_prod(a: Any) -> Any:
    return _accumulated(lambda x, y: x * y, a, 1)


def array_min(a: Any) -> Any:
    return _elements(min, a)


def array_max(a: Any) -> Any:
    return _elements(max, a)


def array_mean(a: Any) -> Any:
    if not isinstance(a, np.ndarray):
        return array_sum(a) / len(a)
    zero = np.mean(a.dtype.type(0))  # a float, so a sum of integers does not wrap
    return zero.dtype.type(_elements(lambda x, y: x + y, a, _widened(zero)) / a.size)


def numpy_dot(a: Any, b: Any, working: Any) -> Any:
    return total((working(x) * working(y) for x, y in zip(a, b, strict=True)), working(0))


def numpy_polyval(p: Any, x: Any) -> Any:
    x = np.asarray(x)
    zeros = np.zeros_like(x, np.result_type(x, p) if isinstance(p, np.ndarray) else None)
    return fold(lambda total, coefficient: total * x + np.asarray(coefficient), p, zeros)


def numpy_round(a: Any, decimals: Any = 0) -> Any:
    if np.iscomplexobj(a):
        return numpy_round(a.real, decimals) + 1j * numpy_round(a.imag, decimals)
    return round_to(np.positive(a), decimals)


def numpy_fix(x: Any) -> Any:
    return np.trunc(x)


def numpy_angle(z: Any, deg: Any = False) -> Any:
    angle = np.arctan2(np.imag(z), np.real(z))
    return degrees(angle) if deg else angle


def numpy_sinc(x: Any) -> Any:
    y = math.pi * np.positive(x)
    return 1 - y * y / 6 * (1 - y * y / 20 * (1 - y * y / 42)) if abs(y) < 0.03 else np.sin(y) / y


def numpy_isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: Any = False) -> Any:
    is_near = np.isfinite(b) and abs(a * 1.0 - b) <= atol + rtol * abs(b)
    return np.bool_(is_near or a == b or (equal_nan and a != a and b != b))


def numpy_nan_to_num(x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = np.positive(x)
    if isinstance(x, np.integer):
        return x
    largest = np.finfo(x.dtype).max
    if np.isinf(x):
        return x.dtype.type(
            (largest if posinf is None else posinf) if x > 0 else -largest if neginf is None else neginf
        )
    return x.dtype.type(nan) if x != x else x


def numpy_isposinf(x: Any) -> Any:
    return np.equal(x, math.inf)


def numpy_isneginf(x: Any) -> Any:
    return np.equal(x, -math.inf)


registry.define(globals())

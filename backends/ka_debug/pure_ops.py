"""The pure ops of the IR as functions of NumPy scalars."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ka.dtypes import category
from ka.ir import Type
from ka.ir.ops import ELEMENTWISE, MARKERS

# On scalars these give what the ufuncs give, ten times sooner.
_OPERATORS: dict[Any, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.invert: operator.invert,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
}


def function_of(name: str, result: Type) -> Callable[..., Any]:
    """Call it with NumPy's floating-point errors ignored."""
    dtype = result.dtype
    if name == "cast":
        return lambda x: converted(x, dtype)
    if name == "bitcast":
        return lambda x: x.view(dtype)
    if name == "select":
        return lambda condition, a, b: a if condition else b
    if name == "bounds":
        return lambda *pairs: np.bool_(all(0 <= i < n for i, n in zip(pairs[::2], pairs[1::2])))
    if name in MARKERS:
        return lambda x, *partials: x
    value, scalar = ELEMENTWISE[name].value, dtype.type
    return _OPERATORS.get(value) or (lambda *args: scalar(value(*args)))


def converted(x: Any, dtype: np.dtype[Any]) -> Any:
    """A NumPy scalar as another type: integers wrap, and a float truncates and saturates, NaN giving 0."""
    if dtype.kind in "iu" and category(x.dtype) == "f":
        limits, number = np.iinfo(dtype), float(x)
        return dtype.type(0 if math.isnan(number) else int(min(max(number, limits.min), limits.max)))
    return x.astype(dtype)

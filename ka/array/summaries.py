"""NumPy's reductions that are a few of the basic ones: weighted means, ranges, and those that skip NaN."""

from __future__ import annotations

import math
from typing import Any

from ka.array import elementwise, manipulation, reductions
from ka.array.operands import array_of, arrays_of, axes_of, deliver, stretched
from ka.dtypes import category, result_type
from ka.memory.arrays import Array


def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    """The weighted mean, and if `returned` the sum of the weights. Weights that sum to zero give NaN or infinity."""
    if weights is None:
        x = array_of(a)
        mean = reductions.mean(x, axis, keepdims=keepdims)
        count = math.prod([x.shape[number] for number in axes_of(axis, x.ndim)])
        return (mean, x.backend.full(mean.shape, count, mean.dtype)) if returned else mean
    x, weights = arrays_of(a, weights)
    if weights.shape != x.shape:
        axes = axes_of(axis, x.ndim)
        if axis is None or weights.shape != tuple([x.shape[number] for number in axes]):
            raise ValueError(f"weights of shape {weights.shape} suit neither the shape {x.shape} nor its axis {axis}.")
        weights = manipulation.moveaxis(weights[(..., *[None] * (x.ndim - len(axes)))], [*range(len(axes))], axes)
    weights = weights.astype(result_type(reductions.inexact(x.dtype, x.backend), weights.dtype), copy=False)
    total = reductions.sum(weights, axis, keepdims=keepdims)
    mean = reductions.sum(x * weights, axis, keepdims=keepdims) / total
    return (mean, stretched(total, mean.shape).copy()) if returned else mean


def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    """The largest element less the smallest."""
    return elementwise.subtract(
        reductions.max(a, axis, None, keepdims), reductions.min(a, axis, None, keepdims), out=out
    )


def _is_number(x: Array) -> Array:
    return elementwise.equal(x, x)


def nansum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    """`sum` of the elements that are not NaN."""
    return reductions.sum(x := array_of(a), axis, dtype, out, keepdims, where=_is_number(x))


def nanmean(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    """`mean` of the elements that are not NaN."""
    return reductions.mean(x := array_of(a), axis, dtype, out, keepdims, where=_is_number(x))


def _extreme_number(extreme: Any, worst: float, x: Array, axis: Any, out: Any, keepdims: bool) -> Any:
    if category(x.dtype) not in "fc":
        return extreme(x, axis, out, keepdims)
    is_number = _is_number(x)
    stand_in = complex(worst, worst) if x.dtype.kind == "c" else worst
    found = extreme(elementwise.where(is_number, x, stand_in), axis, None, keepdims)
    return deliver(elementwise.where(reductions.any(is_number, axis, None, keepdims), found, math.nan), out)


def nanmin(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    """`min` of the elements that are not NaN."""
    return _extreme_number(reductions.min, math.inf, array_of(a), axis, out, keepdims)


def nanmax(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    """`max` of the elements that are not NaN."""
    return _extreme_number(reductions.max, -math.inf, array_of(a), axis, out, keepdims)


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    """Whether the shapes and all the elements are equal."""
    a, b = arrays_of(a1, a2)
    return a.shape == b.shape and bool(reductions.all((a == b) | ((a != a) & (b != b)) if equal_nan else a == b))

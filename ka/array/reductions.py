"""Sums, products, extremes, moments and truth tests along axes."""

from __future__ import annotations

import builtins
import math
import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ka.array import elementwise, formulas, mapping
from ka.array import fold_kernels as kernels
from ka.array.folding import Fold, accumulator, fold, reduced_shape
from ka.array.operands import (
    BOOL,
    INDEX,
    DType,
    array_of,
    arrays_of,
    axes_of,
    axis_of,
    deliver,
    output,
    planned,
    stretched,
)
from ka.custom_rules import custom_rule
from ka.device.recording import is_differentiating, thread
from ka.dtypes import category, finfo, is_half, result_type
from ka.memory.arrays import Array, as_dtype
from ka.memory.backends import Backend
from ka.memory.geometry import Ints


class _Reduction(NamedTuple):
    name: str
    op: Any
    identity: Any = None
    f: Any = mapping.same
    finish: Any = kernels.keep_state
    result: DType | None = None  # else the operand's


_SUM, _PROD = _Reduction("sum", np.add, 0, finish=kernels.start_from_zero), _Reduction("prod", np.multiply, 1)
_MIN, _MAX = _Reduction("min", formulas.minimum), _Reduction("max", formulas.maximum)
_MEAN = _Reduction("mean", np.add, math.nan, finish=kernels.divide_by_extra)
_SQUARES = _MEAN._replace(f=formulas.squared_size)
_ANY = _Reduction("any", np.logical_or, False, formulas.is_nonzero, result=BOOL)
_ALL = _Reduction("all", np.logical_and, True, formulas.is_nonzero, result=BOOL)
_COUNT = _Reduction("count_nonzero", np.add, 0, formulas.is_nonzero, result=INDEX)
_ARGMIN = _Reduction("argmin", formulas.is_new_minimum, finish=kernels.keep_position, result=INDEX)
_ARGMAX = _ARGMIN._replace(name="argmax", op=formulas.is_new_maximum)


def widened(dtype: DType) -> DType:
    """The type of a sum or product."""
    return dtype if category(dtype) in "fc" else np.dtype(np.uint64 if dtype.kind == "u" else np.int64)


def inexact(dtype: DType, backend: Backend) -> DType:
    return dtype if category(dtype) in "fc" else np.dtype(np.float64 if backend.limits.has_float64 else np.float32)


@planned
def _prepared(kind: _Reduction, backend: Backend, shape: Ints, given: DType, axis: Any, dtype: Any) -> tuple[Fold, int]:
    """The fold, and how many elements go into each result."""
    if dtype is not None:
        result = as_dtype(dtype)
    elif kind.finish is kernels.divide_by_extra:
        result = inexact(given, backend)
    else:
        result = widened(given) if kind in (_SUM, _PROD) else given if kind.result is None else kind.result
    running = given if kind.finish is kernels.keep_position else result
    if kind.op in (np.add, np.multiply):
        running = accumulator(running, backend, kind.op is np.add)
    count = math.prod([shape[number] for number in axes_of(axis, len(shape))])
    return Fold(running, result, True, kind.finish, kind.op, is_sum=kind.op is np.add), count


def _reduce(kind: _Reduction, x: Any, axis: Any, dtype: Any, keepdims: bool, out: Any, less: Any = 0) -> Any:
    """A mean's divisor is made `less`."""
    if type(x) is not Array:
        x = array_of(x)
    if dtype is not None and x.dtype.kind == "c" and np.dtype(dtype).kind != "c" and kind is not _SQUARES:
        x = x.astype(dtype)
    if axis is not None and type(axis) is not int:
        axis = axes_of(axis, x.ndim)
    elif axis in (0, -1) and not x.shape and kind is not _MEAN:  # NumPy lets these pass
        axis = None
    how, count = _prepared(kind, x.backend, x.shape, x.dtype, axis, dtype)
    extra = None
    if kind.finish is kernels.divide_by_extra:
        if count <= less:
            warnings.warn("there are too few elements for this mean or variance", RuntimeWarning, 3)
        extra = how.running.type(builtins.max(count - less, 0)).real
    if count and kind in (_SUM, _MEAN) and (recorder := thread.recorder) and x.dtype == how.result:
        work = partial(fold, how, kind.f, kind.op, (x,), axis, keepdims, extra)
        result = recorder.sum(x, axes_of(axis, x.ndim), extra, work)
    elif count:
        result = fold(how, kind.f, kind.op, (x,), axis, keepdims, extra)
    elif kind.identity is None:
        raise ValueError(f"{kind.name} needs at least one element, but an axis that it reduces in {x.shape} has none.")
    else:
        result = x.backend.full(reduced_shape(x.shape, axes_of(axis, x.ndim), keepdims), kind.identity, how.result)
    return result if out is None else deliver(result, out, "unsafe")


def wanted_dtype(dtype: Any, x: Any, out: Any) -> Any:
    """As in NumPy, a wider `out` widens the computation."""
    if dtype is not None or out is None:
        return dtype
    return result_type(array_of(x).dtype, output(out).dtype)


def _chosen(x: Any, where: Any, neutral: Any) -> Any:
    """`x`, with `neutral` for the elements that are left out."""
    if where is True:
        return x
    x, where = arrays_of(x, where)
    return elementwise.where(stretched(where, x.shape), x, x.backend.full((), neutral, x.dtype))


def _total(kind: _Reduction, x: Any, axis: Any, dtype: Any, out: Any, keepdims: bool, initial: Any, where: Any) -> Any:
    x, dtype = _chosen(x, where, kind.identity), wanted_dtype(dtype, x, out)
    if initial is None:
        return _reduce(kind, x, axis, dtype, keepdims, out)
    total = _reduce(kind, x, axis, dtype, keepdims, None)
    return deliver(kind.op(total, total.backend.full((), initial, total.dtype)), out, "unsafe")


def sum(
    x: Any, /, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False,
    initial: Any = None, where: Any = True,
) -> Any:  # fmt: skip
    """The sum along `axis`, or of all the elements. Small integers are summed in 64 bits unless `dtype` is given."""
    return _total(_SUM, x, axis, dtype, out, keepdims, initial, where)


def prod(
    x: Any, /, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False,
    initial: Any = None, where: Any = True,
) -> Any:  # fmt: skip
    """The product along `axis`, or of all the elements. Small integers take 64 bits unless `dtype` is given."""
    return _total(_PROD, x, axis, dtype, out, keepdims, initial, where)


def _mean_where(x: Any, axis: Any, dtype: Any, keepdims: bool, where: Any, less: Any = 0) -> Any:
    x, where = arrays_of(x, where)
    dtype = as_dtype(dtype)
    total = sum(x, axis, np.float32 if is_half(dtype) else dtype, None, keepdims, where=where)
    count = elementwise.maximum(count_nonzero(stretched(where, x.shape), axis, keepdims=keepdims) - less, 0)
    return (total / count.astype(result_type(total.dtype, np.float32))).astype(dtype, copy=False)


def mean(
    x: Any, /, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Any:
    """The mean along `axis`, or of all the elements. The mean of integers is a float64."""
    if dtype is None and out is not None:
        x = array_of(x)
        dtype = result_type(inexact(x.dtype, x.backend), output(out).dtype)
    if where is True:
        return _reduce(_MEAN, x, axis, dtype, keepdims, out)
    x, where = arrays_of(x, where)
    dtype = inexact(x.dtype, x.backend) if dtype is None else dtype
    return deliver(_mean_where(x, axis, dtype, keepdims, where), out, "unsafe")


def var(
    x: Any, /, axis: Any = None, dtype: Any = None, out: Any = None, ddof: Any = 0, keepdims: bool = False,
    *, correction: Any = None, where: Any = True,
) -> Any:  # fmt: skip
    """The sum of squared distances from the mean, over the count less `correction`, which is NumPy's `ddof`."""
    if correction is not None and ddof:
        raise ValueError("ddof and correction are two names for one thing. Give only one.")
    x, less = array_of(x), ddof if correction is None else correction
    distances = elementwise.subtract(x, mean(x, axis, dtype, keepdims=True, where=where))
    dtype = finfo(distances.dtype).dtype if dtype is None else dtype
    if where is True:
        return _reduce(_SQUARES, distances, axis, dtype, keepdims, out, less)
    squares = elementwise.square(elementwise.abs(distances) if distances.dtype.kind == "c" else distances)
    return deliver(_mean_where(squares, axis, dtype, keepdims, where, less), out, "unsafe")


def std(
    x: Any, /, axis: Any = None, dtype: Any = None, out: Any = None, ddof: Any = 0, keepdims: bool = False,
    *, correction: Any = None, where: Any = True,
) -> Any:  # fmt: skip
    """The square root of `var`."""
    variance = var(x, axis, dtype, None, ddof, keepdims, correction=correction, where=where)
    return deliver(elementwise.sqrt(variance).astype(variance.dtype, copy=False), out)


def min(
    x: Any, /, axis: Any = None, out: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    """The least element along `axis`, or of all. NaN propagates, and tied elements share the derivative evenly."""
    return _bounded(_MIN, x, axis, keepdims, out, initial, where)


def max(
    x: Any, /, axis: Any = None, out: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    """The greatest element along `axis`, or of all. NaN propagates, and tied elements share the derivative evenly."""
    return _bounded(_MAX, x, axis, keepdims, out, initial, where)


def _bounded(kind: _Reduction, x: Any, axis: Any, keepdims: bool, out: Any, initial: Any, where: Any) -> Any:
    if initial is None:
        if where is not True:
            raise ValueError(f"{kind.name} with where= needs initial=, for when it chooses no element.")
        return _extreme(kind, x, axis, keepdims, out)
    x = array_of(_chosen(x, where, initial))
    bound = x.backend.full(reduced_shape(x.shape, axes_of(axis, x.ndim), keepdims), initial, x.dtype)
    if x.size:
        bound = (elementwise.minimum if kind is _MIN else elementwise.maximum)(
            _extreme(kind, x, axis, keepdims, None), bound
        )
    return deliver(bound, out, "unsafe")


def _moving_with(value: Any, winners: Any, count: Any) -> Any:
    return value


custom_rule(_moving_with)(lambda value, winners, count: (0.0, 1 / count, 0.0))
_MOVING_WITH = mapping.Formula(_moving_with)


def _extreme(kind: _Reduction, x: Any, axis: Any, keepdims: bool, out: Any) -> Any:
    if not is_differentiating() or category((x := array_of(x)).dtype) != "f":
        return _reduce(kind, x, axis, None, keepdims, out)
    # A chain of pairwise choices would need a tape, and would favour the later of tied elements.
    value = _reduce(kind, elementwise.stop_gradient(x), axis, None, True, None)
    wins = elementwise.equal(x, value)
    winners = sum(elementwise.where(wins, x, 0), axis, keepdims=keepdims)
    count = sum(wins, axis, result_type(x.dtype, np.float32), keepdims=keepdims)
    return deliver(mapping.apply(_MOVING_WITH, (value.reshape(winners.shape), winners, count)), out, "unsafe")


def any(x: Any, /, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True) -> Any:
    """Whether some element is not zero."""
    return _reduce(_ANY, _chosen(x, where, 0), axis, None, keepdims, out)


def all(x: Any, /, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True) -> Any:
    """Whether no element is zero."""
    return _reduce(_ALL, _chosen(x, where, 1), axis, None, keepdims, out)


def count_nonzero(x: Any, /, axis: Any = None, *, out: Any = None, keepdims: bool = False) -> Any:
    """How many elements are not zero."""
    return _reduce(_COUNT, x, axis, None, keepdims, out)


def argmin(x: Any, /, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
    """The index of the first NaN, or else of the first minimum. Without an axis it counts in C order."""
    return _reduce(_ARGMIN, x, _one_axis(x, axis), None, keepdims, out)


def argmax(x: Any, /, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
    """The index of the first NaN, or else of the first maximum. Without an axis it counts in C order."""
    return _reduce(_ARGMAX, x, _one_axis(x, axis), None, keepdims, out)


def _one_axis(x: Any, axis: Any) -> int | None:
    return axis if axis is None or type(axis) is int else axis_of(axis, np.ndim(x))


def allclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(all(elementwise.isclose(a, b, rtol, atol, equal_nan)))

"""New arrays. `device`, or `backend`, is a backend or its name."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from ka.array import elementwise, manipulation, mapping
from ka.array.operands import array_of, arrays_of, holds_arrays, is_scalar, kernel_of, promotable
from ka.containers import contents
from ka.dtypes import is_half, result_type
from ka.language import global_id
from ka.memory import backends
from ka.memory.arrays import Array
from ka.memory.backends import Backend
from ka.memory.interop.foreign import get_backend
from ka.memory.views import assign_to, view_of


def _where(device: Any, backend: Any, like: Any = None) -> Backend:
    if type(device) is Backend and backend is None:
        return device
    if device is not None and backend is not None:
        raise TypeError("device and backend are two names for one thing. Give only one.")
    return backends.backend(device or backend or (like.backend if type(like) is Array else None))


def asarray(
    obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None, backend: Any = None
) -> Array:
    """`obj` as a ka.Array, sharing its memory if that is on the device already. A ka.Array stays where it is."""
    obj = contents(obj)
    if holds_arrays(obj) and copy is not False:  # joined on the device, which keeps derivatives
        rows = [asarray(row, device=device, backend=backend) if holds_arrays(row) else row for row in obj]
        obj, copy = manipulation.stack(rows), None
    return _where(device, backend, obj).asarray(obj, dtype, copy=copy)


def copy(x: Any, /) -> Array:
    """A C-contiguous copy."""
    return array_of(x).copy()


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """Another library's array, where it is unless `device` is given."""
    return backends.backend(device or get_backend(x)).asarray(x, copy=copy)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    """The elements converted to `dtype`."""
    x = array_of(x)
    return _where(device, None, x).asarray(x, dtype, copy=copy or None)


def empty(shape: Any, dtype: Any = None, *, device: Any = None, backend: Any = None) -> Array:
    """An array that is not filled."""
    return _where(device, backend).empty(shape, dtype)


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None, backend: Any = None) -> Array:
    """An array filled with `fill_value`, whose dtype it takes if none is given."""
    return _where(device, backend, fill_value).full(shape, fill_value, dtype)


def zeros(shape: Any, dtype: Any = None, *, device: Any = None, backend: Any = None) -> Array:
    """An array of zeros, on `device` or `backend` if one is given and otherwise on the default backend."""
    return _where(device, backend).zeros(shape, dtype)


def ones(shape: Any, dtype: Any = None, *, device: Any = None, backend: Any = None) -> Array:
    """An array of ones, on `device` or `backend` if one is given and otherwise on the default backend."""
    return _where(device, backend).ones(shape, dtype)


def empty_like(x: Any, /, dtype: Any = None, *, device: Any = None, backend: Any = None) -> Array:
    """An array with the shape of `x`, and its dtype and backend unless others are given."""
    x = array_of(x)
    return _where(device, backend, x).empty(x.shape, x.dtype if dtype is None else dtype)


def full_like(x: Any, /, fill_value: Any, dtype: Any = None, *, device: Any = None, backend: Any = None) -> Array:
    """`fill_value` in the shape of `x`, and with its dtype and backend unless others are given."""
    result = empty_like(x, dtype, device=device, backend=backend)
    assign_to(result, fill_value)
    return result


def zeros_like(x: Any, /, dtype: Any = None, *, device: Any = None, backend: Any = None) -> Array:
    """Zeros with the shape of `x`, and with its dtype and backend unless others are given."""
    return full_like(x, 0, dtype, device=device, backend=backend)


def ones_like(x: Any, /, dtype: Any = None, *, device: Any = None, backend: Any = None) -> Array:
    """Ones with the shape of `x`, and with its dtype and backend unless others are given."""
    return full_like(x, 1, dtype, device=device, backend=backend)


def _count_up(target: Any, start: Any, step: Any) -> None:
    target[global_id()] = target.dtype.type(start + type(step)(global_id()) * step)


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None, backend: Any = None
) -> Array:
    """Evenly spaced numbers from `start` up to, but without, `stop`."""
    start, stop = (0, start) if stop is None else (start, stop)
    given = map(contents, (start, stop, step))
    start, stop, step = [each.item() if isinstance(each, Array | np.ndarray | np.generic) else each for each in given]
    is_whole = all(isinstance(each, int) for each in (start, stop, step))
    if step == 0:
        raise ZeroDivisionError("the step of arange cannot be zero.")
    size = len(range(start, stop, step)) if is_whole else max(math.ceil((stop - start) / step), 0)
    result = empty(size, (np.int64 if is_whole else None) if dtype is None else dtype, device=device, backend=backend)
    if size:  # as in NumPy, the step is the difference of the first two elements
        first = np.array([start, start + step][:size], result.dtype)
        first = first.astype(np.float32) if is_half(result.dtype) else first
        kernel_of(_count_up)(result, first[0], (first[-1:] - first[:1])[0], ndrange=size)
    return result


def linspace(
    start: Any, stop: Any, /, num: int = 50, *,
    dtype: Any = None, device: Any = None, endpoint: bool = True, backend: Any = None,
) -> Array:  # fmt: skip
    """`num` evenly spaced numbers from `start`, the last being `stop` if `endpoint`."""
    if operator.index(num) < 0:
        raise ValueError(f"the number of samples cannot be {num}.")
    place = _where(device, backend, start if type(start) is Array else stop)
    ends = [end if is_scalar(end) else place.asarray(end) for end in (start, stop)]
    working = result_type(*map(promotable, ends), 1.0 if place.limits.has_float64 else np.float32)
    start, stop = manipulation.broadcast_arrays(*[place.asarray(end, working) for end in ends])
    step = elementwise.divide(elementwise.subtract(stop, start), max(num - bool(endpoint), 1))
    counts = arange(num, dtype=working, device=place).reshape(num, *[1] * start.ndim)
    result = elementwise.add(elementwise.multiply(counts, step), start)
    if endpoint and num > 1:
        result[-1] = stop
    if dtype is not None and np.dtype(dtype).kind in "iu":
        result = elementwise.floor(result)
    return result if dtype is None else result.astype(dtype, copy=False)


def eye(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None, *, device: Any = None, backend: Any = None
) -> Array:
    """Ones on diagonal `k`, and zeros elsewhere."""
    result = zeros((n_rows, n_rows if n_cols is None else n_cols), dtype, device=device, backend=backend)
    corner = result[max(-k, 0) :, max(k, 0) :]
    view_of(corner, 0, (min(corner.shape),), (sum(result.strides),)).fill(1)
    return result


def _triangle(x: Any, k: int, keeps: Any) -> Array:
    x = array_of(x)
    if x.ndim < 2:
        raise ValueError(f"an array of shape {x.shape} is not a matrix or a stack of them.")
    rows, columns = arange(k, k + x.shape[-2], device=x.backend), arange(x.shape[-1], device=x.backend)
    result: Array = elementwise.where(keeps(columns, rows[:, None]), x, x.dtype.type(0))
    return result


def tril(x: Any, /, k: int = 0) -> Array:
    """A copy with zeros above diagonal `k`."""
    return _triangle(x, k, elementwise.less_equal)


def triu(x: Any, /, k: int = 0) -> Array:
    """A copy with zeros below diagonal `k`."""
    return _triangle(x, k, elementwise.greater_equal)


def meshgrid(*arrays: Any, indexing: str = "xy") -> tuple[Array, ...]:
    """For each 1-D array, a copy that is repeated along the axes of the others."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}.")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [x.reshape([-1 if n == axis else 1 for n in range(len(axes))]) for x, axis in zip(arrays_of(*arrays), axes)]
    return tuple(map(mapping.copy, manipulation.broadcast_arrays(*lines)))

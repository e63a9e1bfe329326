"""Cumulative sums and products."""

from __future__ import annotations

from typing import Any

import numpy as np

from ka.array.folding import Fold, accumulator
from ka.array.operands import DType, array_of, axis_of, deliver, planned, sliced
from ka.array.reductions import wanted_dtype, widened
from ka.array.scanning import scan_to
from ka.memory.arrays import Array, as_dtype
from ka.memory.backends import Backend


def along(x: Any, axis: Any) -> tuple[Array, int]:
    """The array and axis of a scan. Only a 1-D array needs no axis."""
    x = array_of(x)
    if not x.shape:
        x = x.reshape(1)
    if axis is None and len(x.shape) > 1:
        raise ValueError(f"an array of shape {x.shape} has several axes. Say which with axis=, or reshape it to -1.")
    return x, 0 if axis is None else axis_of(axis, len(x.shape))


@planned
def _types(op: np.ufunc, given: DType, dtype: Any, backend: Backend) -> tuple[Fold, DType]:
    result = widened(given) if dtype is None else as_dtype(dtype)
    running = accumulator(result, backend, False)
    return Fold(running, running, tag=op), result


def _cumulative(op: np.ufunc, x: Any, axis: Any, dtype: Any, include_initial: bool, out: Any) -> Any:
    x, axis = along(x, axis)
    dtype = wanted_dtype(dtype, x, out)
    if dtype is not None and x.dtype.kind == "c" and np.dtype(dtype).kind != "c":
        x = x.astype(dtype)
    how, dtype = _types(op, x.dtype, dtype, x.backend)
    if not include_initial:
        return scan_to(how, op, x, axis, dtype, out)
    result = x.backend.empty([extent + (number == axis) for number, extent in enumerate(x.shape)], dtype)
    sliced(result, axis, 0, 1).fill(op.identity)
    scan_to(how, op, x, axis, dtype, sliced(result, axis, 1, None))
    return deliver(result, out, "unsafe")


def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False, out: Any = None
) -> Any:
    """The running sum along `axis`, after a zero if `include_initial`."""
    return _cumulative(np.add, x, axis, dtype, include_initial, out)


def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False, out: Any = None
) -> Any:
    """The running product along `axis`, after a one if `include_initial`."""
    return _cumulative(np.multiply, x, axis, dtype, include_initial, out)


def cumsum(x: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
    """`cumulative_sum`, which flattens if there is no axis."""
    return _cumulative(np.add, array_of(x).reshape(-1) if axis is None else x, axis, dtype, False, out)


def cumprod(x: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
    """`cumulative_prod`, which flattens if there is no axis."""
    return _cumulative(np.multiply, array_of(x).reshape(-1) if axis is None else x, axis, dtype, False, out)

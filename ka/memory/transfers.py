"""Copies and fills of strided arrays, on one device and between a device and the host."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from ka.device import recording
from ka.device.commands import HostArray, HostCall
from ka.device.queues import refuse_in_capture
from ka.errors import LaunchError
from ka.memory import copies, geometry, overlap, structured
from ka.tracked import at_run_time

if TYPE_CHECKING:
    from ka.memory.arrays import Array

_SMALL_BYTES = 1 << 18  # moving this much takes about as long as a launch, and needs no compile


def _wait_for(array: Array) -> None:
    if recording.opened:
        refuse_in_capture(array._backend, "reading an array on the host", "Read it after graph.launch().")
        if recorder := recording.thread.recorder:
            recorder.read(array)
    array._backend._open.wait_for(array._allocation)


def read_number(array: Array) -> Any:
    """`read(array).item()` of a 0-d array."""
    if array._is_borrowed or array._dtype.names or not array._backend.device.is_host:
        return read(array).item()
    _wait_for(array)
    return np.ndarray((), array._dtype, copies.CELLS[array._dtype.itemsize].from_address(array._address)).item()


def read(array: Array) -> HostArray:
    """Wait, raise any pending fault, and give the values: in place on the host, else in a new array."""
    _wait_for(array)
    backend = array._backend
    if backend.device.is_host:
        return array._as_numpy()
    if not array.size:
        return np.empty(array.shape, array.dtype)
    if array._is_contiguous():
        values = np.empty(array.shape, array.dtype)
        backend._default.download(values, array._allocation, array._address)
        return values
    low, high = array._span()
    if high - low > max(array.nbytes, _SMALL_BYTES):
        return read(_compact(array))
    raw = np.empty(high - low, np.uint8)
    backend._default.download(raw, array._allocation, low)
    return np.ndarray(array.shape, array.dtype, raw.data, array._address - low, array.strides).copy()


def check_writable(target: Array) -> None:
    if not target._writable:
        raise ValueError("the array is read-only. Assign to a copy of it.")
    if overlap.overlaps_itself(target):
        raise ValueError("the array's elements overlap each other, as after broadcasting. Assign to a copy of it.")


def assign(target: Array, value: Any, source: Array | None) -> None:
    """`target[...] = value` by NumPy's rules for broadcasts, casts and overlap. `source` is `value`, if an array."""
    backend = target.backend
    if source is not None and (copy := _quick_copier(target, source)):
        copy(target, source)
    elif backend.device.is_host:
        host = target._as_numpy()
        if recording.deferred_on():
            _record_on_host(target, value, source)
        elif target.nbytes > _SMALL_BYTES and _is_zero(value) and target._is_contiguous():
            backend._queue.clear(target._allocation, target._address, target.nbytes)  # on all threads
        elif source is None:
            host[...] = value
        else:  # NumPy's own check misses some overlaps of 1-D arrays whose strides differ
            host[...] = read(source).copy() if overlap.shares(target, source) else read(source)
    elif source is not None and source.backend is backend:
        copy_on_device(target, _compact(source) if overlap.shares(target, source) else source)
    else:
        is_literal = source is None or (source._is_borrowed and not source._allocation.shared)
        if recording.deferred_on() and not is_literal:
            remedy = "Copy it before the capture, or with stream.copy to read it again at each replay."
            refuse_in_capture(backend, "staging a NumPy or other host array", remedy)
        given = value if source is None else read(source)
        if not isinstance(given, np.ndarray):
            given = np.empty(np.shape(value), target.dtype)
            given[...] = value
        _upload(target, np.asarray(given, target.dtype, order="C"))


def fill_at_run_time(target: Array, number: Any) -> None:
    """By a kernel, which can take another number at each replay."""
    converted = at_run_time(_as_element, number, target.dtype)
    if target.size:
        copies.store(target, converted)


def _as_element(number: Any, dtype: np.dtype[Any]) -> Any:
    element = np.empty((), dtype)
    element[...] = number
    return element[()]


def _is_zero(value: Any) -> bool:
    return type(value) in (int, float) and value == 0 and math.copysign(1, value) > 0


def _record_on_host(target: Array, value: Any, source: Array | None) -> None:
    """An array is read at each replay. Anything else is converted now, and any error raised now."""
    if source is None:
        values = np.empty(np.shape(value), target.dtype)
        values[...] = value
    elif target._backend._reaches(source):
        values = source._as_numpy()
    else:
        raise LaunchError(f"a copy from {source.backend.name} cannot be captured in a graph. Copy it beforehand.")
    geometry.broadcast_strides(values.shape, values.strides, target.shape)
    host, overlaps = target._as_numpy(), source is not None and overlap.shares(target, source)
    target._backend._queue.submit(HostCall(lambda stream: host.__setitem__(..., values.copy() if overlaps else values)))


def _quick_copier(target: Array, source: Array) -> copies.Copier | None:
    is_alike = (source._backend, source._shape, source._dtype) == (target._backend, target._shape, target._dtype)
    if not is_alike or recording.is_differentiating() or source._is_irregular or target._is_irregular:
        return None
    copy = copies.copier(target._backend, target._shape, target.itemsize, source._strides, target._strides)
    return None if copy is None or overlap.shares(target, source) else copy


def _compact(array: Array) -> Array:
    result = array.backend.empty(array.shape, array.dtype)
    copy_on_device(result, array)
    return result


def _upload(target: Array, values: HostArray) -> None:
    strides = geometry.broadcast_strides(values.shape, values.strides, target.shape)
    if not target.size:
        return
    stream = target._backend._queue
    low, high = target._span()
    if values.size == 1 and high - low == target.nbytes and not any(values.tobytes()):
        stream.clear(target._allocation, low, high - low)
    elif target._is_contiguous() and (values.size == target.size or target.nbytes <= _SMALL_BYTES):
        repeated = np.ndarray(target.shape, values.dtype, values, 0, strides)
        stream.upload(target._allocation, target._address, np.ascontiguousarray(repeated))
    elif values.size == 1 and target.dtype.kind != "c":
        bits = _as_bits(target)
        copies.store(bits, values.reshape(1).view(bits.dtype)[0])
    else:
        staged = target.backend.empty(values.shape, values.dtype)
        stream.upload(staged._allocation, staged._address, np.ascontiguousarray(values))
        copy_on_device(target, staged)


def copy_on_device(target: Array, source: Array) -> None:
    """The two do not overlap."""
    source = source._view(0, target.shape, geometry.broadcast_strides(source.shape, source.strides, target.shape))
    if not target.size:
        return
    if source.dtype.kind == "c" and target.dtype.kind not in "cb":
        warnings.warn("casting complex values to real discards the imaginary part", np.exceptions.ComplexWarning, 5)
        source = source._view(0, source.shape, source.strides, np.dtype(f"f{source.itemsize // 2}"))
    if source.dtype != target.dtype:
        copies.store(target, source)
    elif target._is_contiguous() and source._is_contiguous():
        stream = target._backend._queue
        stream.copy(target._allocation, target._address, source._allocation, source._address, target.nbytes)
    else:
        copies.store(_as_bits(target), _as_bits(source))


def _as_bits(array: Array) -> Array:
    """The same bytes as unsigned integers, so that all dtypes of a size share their compiled kernels."""
    size = array.itemsize
    if array.dtype.names:
        return structured.as_bytes(array)
    if array.dtype.kind == "c":  # aligned only as its halves are
        return array._view(0, (*array.shape, 2), (*array.strides, size // 2), np.dtype(f"u{size // 2}"))
    return array._view(0, array.shape, array.strides, np.dtype(f"u{size}"))

"""`target[...] = value` as launches, copies and fills, which a recorder can see and the passes can fuse."""

from __future__ import annotations

from typing import Any

import numpy as np

from ka.device.recording import on_host
from ka.memory import copies, geometry, overlap, transfers
from ka.memory.arrays import DTYPES, Array
from ka.memory.interop.foreign import Irregular, as_array, borrow
from ka.memory.views import (
    address_of,
    allocation_of,
    array_at,
    as_numpy,
    assign_to,
    current_queue,
    is_contiguous,
    reaches,
    view_of,
)
from ka.program.inputs import MemoryMap


def assign(target: Array, value: Any, memory: MemoryMap) -> None:
    backend = target.backend
    memory.check_writable(target)
    source = None if isinstance(value, int | float) else as_array(value)
    if source is None:
        values = np.empty(np.shape(value), DTYPES[target.dtype])
        values[...] = value
        if not values.ndim and not isinstance(target, Irregular):
            return _fill(_plain(target), values)
        source = borrow(values)
    if not source.ndim and memory.is_constant(source) and not isinstance(target, Irregular):
        memory.note_table(source)
        return _fill(_plain(target), as_numpy(source).astype(target.dtype))
    if memory.is_constant(source) and (isinstance(source, Irregular) or not reaches(backend, source)):
        memory.note_table(source)
        values = np.array(as_numpy(source), DTYPES[target.dtype], order="C")
        source = backend.empty(values.shape, values.dtype)
        if values.size:
            current_queue(backend).upload(allocation_of(source), address_of(source), values)
    if isinstance(target, Irregular) or isinstance(source, Irregular) or not reaches(backend, source):
        on_host(assign_to, target, source)
        return
    target, source = _plain(target), _plain(source)
    if overlap.shares(target, source):
        source = source.copy()
    is_block = _is_whole(target) and is_contiguous(source) and source.size == target.size
    if target.size and target.dtype == source.dtype and backend.limits.has_float64 and not is_block:
        strides = geometry.broadcast_strides(source.shape, source.strides, target.shape)
        copies.store(target, view_of(source, 0, target.shape, strides))
    else:
        transfers.copy_on_device(target, source)


def _is_whole(array: Array) -> bool:
    """Passes forward whole copies and fills. A part is written by a typed launch, which can join its neighbours."""
    return is_contiguous(array) and array.nbytes == allocation_of(array).nbytes


def _plain(array: Array) -> Array:
    """A launch would take a borrowed array to the default device."""
    return array_at(array.backend, allocation_of(array), address_of(array), array.shape, array.strides, array.dtype)


def _fill(target: Array, value: np.ndarray[Any, Any]) -> None:
    if not target.size:
        return
    if not any(value.tobytes()) and _is_whole(target):
        current_queue(target.backend).clear(allocation_of(target), address_of(target), target.nbytes)
    elif target.backend.limits.has_float64:
        copies.store(target, value[()])
    else:
        transfers.assign(target, value, None)

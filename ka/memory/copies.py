"""The quick ways to copy between arrays of one backend and dtype, planned once for each layout."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ka.abi.contract import Allocation
from ka.device import interception
from ka.device.queues import thread
from ka.memory import geometry
from ka.memory.arrays import Array
from ka.memory.geometry import Ints
from ka.memory.operators import operation

if TYPE_CHECKING:
    from ka.memory.backends import Backend

Copier: TypeAlias = Callable[[Array, Array], Any]  # from a source to a target that it does not overlap

_KERNEL_BYTES = 1 << 20  # a smaller copy does not repay the compiling of a kernel for its layout
CELLS: dict[int, Any] = {size: ctypes.c_char * size for size in (1, 2, 4, 8, 16)}  # the host memory of one element


@lru_cache(maxsize=512)
def blank(backend: Backend, shape: Ints, dtype: np.dtype[Any]) -> Callable[[], Array]:
    """`backend.empty`, with all but the allocation done in advance."""
    strides, nbytes = geometry.c_strides(shape, dtype.itemsize), max(math.prod(shape) * dtype.itemsize, 1)
    if nbytes > backend.limits.allocation_bytes:
        backend.empty(shape, dtype)  # raises
    allocate, at = backend._open.allocate, Array._at

    def make() -> Array:
        allocation = allocate(nbytes)
        return at(backend, allocation, allocation.address, shape, strides, dtype)

    return make


@lru_cache(maxsize=512)
def copier(backend: Backend, shape: Ints, itemsize: int, source: Ints, target: Ints) -> Copier | None:
    """None if nothing beats the general assignment for these strides."""
    device, nbytes = backend.device, math.prod(shape) * itemsize
    if nbytes and all(geometry.is_c_contiguous(shape, strides, itemsize) for strides in (source, target)):
        return lambda a, b: backend._queue.copy(b._allocation, b._address, a._allocation, a._address, nbytes)
    has_rows = source[-1:] == target[-1:] == (itemsize,)  # which NumPy copies well
    if nbytes < _KERNEL_BYTES or hasattr(device, "run_function") or (device.is_host and has_rows):
        return None
    planned: Copier = operation("copy", "ka.array.mapping")
    return planned


def element(array: Array, offset: int) -> Array:
    """A 0-d copy of the element that is `offset` bytes from the first."""
    backend = array._backend
    if not backend.device.is_host or interception.observer or thread.graph or type(array) is not Array:
        return array._view(offset, (), ()).copy()
    size = array._dtype.itemsize
    cell = CELLS[size].from_buffer_copy(CELLS[size].from_address(array._address + offset))
    address = ctypes.addressof(cell)
    return Array._at(backend, Allocation(address, size, cell), address, (), (), array._dtype)


def duplicate(array: Array) -> Array:
    backend, shape, dtype = array._backend, array._shape, array._dtype
    result = blank(backend, shape, dtype)()
    if copy := copier(backend, shape, dtype.itemsize, array._strides, result._strides):
        copy(array, result)
    else:
        result._assign(array)
    return result

"""The quick ways to copy between arrays of one backend and dtype, planned once for each layout."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

from ka.abi.contract import Allocation
from ka.device import recording
from ka.memory import geometry
from ka.memory.geometry import Ints
from ka.memory.operations import operations

if TYPE_CHECKING:
    from ka.memory.arrays import Array
    from ka.memory.backends import Backend

Copier: TypeAlias = "Callable[[Array, Array], None]"  # to a target from a source that it does not overlap

_KERNEL_BYTES = 1 << 20  # a smaller copy does not repay the compiling of a kernel for its layout
CELLS: dict[int, Any] = {size: ctypes.c_char * size for size in (1, 2, 4, 8, 16)}  # the host memory of one element


@lru_cache(maxsize=512)
def copier(backend: Backend, shape: Ints, itemsize: int, source: Ints, target: Ints) -> Copier | None:
    """None if nothing beats the general assignment for these strides."""
    device, nbytes = backend.device, math.prod(shape) * itemsize
    if nbytes and all(geometry.is_c_contiguous(shape, strides, itemsize) for strides in (source, target)):
        return lambda to, at: backend._queue.copy(to._allocation, to._address, at._allocation, at._address, nbytes)
    has_rows = source[-1:] == target[-1:] == (itemsize,)  # which NumPy copies well
    if nbytes < _KERNEL_BYTES or device.runs_python or (device.is_host and has_rows):
        return None
    return store


def store(target: Array, source: Any) -> None:
    """By a kernel. Derivatives have had their say about the assignment that this is part of."""
    with recording.untraced():
        operations().store(target, source)


def element(array: Array, offset: int) -> Array:
    """A 0-d copy of the element of a host array that is `offset` bytes from the first."""
    size = array._dtype.itemsize
    cell = CELLS[size].from_buffer_copy(CELLS[size].from_address(array._address + offset))
    address = ctypes.addressof(cell)
    return array._at(array._backend, Allocation(address, size, cell), address, (), (), array._dtype)

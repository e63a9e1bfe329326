"""Differentiated memory that another library can write: each use is compared with what ka last left there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ka.abi.contract import Allocation
from ka.ad.elementwise import copy_kernel, launch_elementwise
from ka.device.recording import deferred_on, is_compiling, untraced
from ka.errors import DifferentiationError
from ka.language import atomic_max, global_id
from ka.launch.dispatch import kernel
from ka.memory.arrays import Array
from ka.memory.structured import field_parts
from ka.memory.views import address_of, allocation_of, current_queue, is_contiguous, peek, reaches, span_of, view_of
from ka.tracebacks import calling_line

_ALIGNMENT = 16


@kernel(boundscheck=False)
def _compare(a: Any, b: Any, differs: Any) -> None:
    if a[global_id()] != b[global_id()]:
        atomic_max(differs, 0, 1)


def _bits(array: Array) -> Array:
    parts = 2 if array.dtype.kind == "c" else 1
    size = array.itemsize // parts
    return view_of(array, 0, (parts, *array.shape), (size, *array.strides), np.dtype(f"u{size}"))


def same_bits(a: Array, b: Array) -> bool:
    """For arrays of one shape, dtype and device. Unlike `==`, it tells 0.0 from -0.0, and a NaN only from others."""
    if a.dtype.names:
        return all(map(same_bits, field_parts(a), field_parts(b)))
    if a.backend.device.is_host or not a.size:
        return bool(np.array_equal(peek(_bits(a)), peek(_bits(b))))
    with untraced():
        differs = a.backend.zeros(1, np.int32)
        launch_elementwise(_compare, [_bits(a), _bits(b)], differs)
    return not peek(differs)[0]


def is_replayed() -> bool:
    """A graph or a jitted function runs no Python between its launches, so no other library can write there."""
    return bool(deferred_on()) or is_compiling()


class SharedMemory:
    """One tracer's copies of such memory."""

    def __init__(self) -> None:
        self.copies: dict[Allocation, Array] = {}

    def _copies_of(self, array: Array) -> Iterator[Array]:
        if allocation_of(array).shared and array.size and not is_replayed():
            low, high = span_of(array)
            for allocation, copy in self.copies.items():
                start = allocation.address
                if reaches(copy.backend, array) and start <= low and high <= start + allocation.nbytes:
                    yield view_of(copy, address_of(array) - start, array.shape, array.strides, array.dtype)

    def check(self, arrays: Iterable[Array]) -> None:
        for array in arrays:
            if not all(same_bits(array, copy) for copy in self._copies_of(array)):
                raise DifferentiationError(
                    "this uses differentiated data that was changed through NumPy, or another library that shares its "
                    "memory, which the derivative cannot follow. Make that change through the ka.Array, or give it "
                    "memory of its own with asarray(..., copy=True).",
                    calling_line(),
                )

    def note(self, written: Array) -> None:
        """ka has just written this differentiated array."""
        allocation = allocation_of(written)
        if not allocation.shared or not written.size or is_replayed():
            return
        copies = list(self._copies_of(written))
        if not copies:
            lead = allocation.address % _ALIGNMENT
            self.copies[allocation] = written.backend.empty(lead + allocation.nbytes, np.uint8)[lead:]
            self._renew(allocation)
        for copy in copies:
            if is_contiguous(written):
                queue = current_queue(written.backend)
                queue.copy(allocation_of(copy), address_of(copy), allocation, address_of(written), written.nbytes)
            else:
                with untraced():
                    launch_elementwise(copy_kernel, [_bits(copy), _bits(written)])

    def _renew(self, allocation: Allocation) -> None:
        copy = self.copies[allocation]
        current_queue(copy.backend).copy(
            allocation_of(copy), address_of(copy), allocation, allocation.address, allocation.nbytes
        )

    def forget(self) -> None:
        self.copies.clear()

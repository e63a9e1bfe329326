"""Host memory. Large buffers are used again, since the page faults of a fresh one cost more than filling it."""

from __future__ import annotations

import ctypes
from collections import deque
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ka.abi.contract import Allocation

_RECYCLED_FROM = 128 << 10
_SPARE_BUFFERS = 16
_IDLE_BYTES = 64 << 20  # the most that spare buffers may add to the process's peak
_PAGE = 4096
# A large NumPy array starts 16 bytes into a page. On AMD, glibc copies four times slower to just past that place.
_PLACE_IN_PAGE = 2048


class HostBuffer(NamedTuple):
    owner: np.ndarray[Any, Any]
    address: int
    nbytes: int


@cache
def _cache_lines(count: int) -> Any:
    return ctypes.c_char * (64 * count)


def address_of(array: np.ndarray[Any, Any]) -> int:
    """Of a contiguous array. `array.ctypes.data` takes several times as long."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):  # it is read-only or empty
        return array.ctypes.data


def new_buffer(nbytes: int) -> HostBuffer:
    """Aligned to 64 and not filled. It comes from NumPy, which asks for huge pages for large ones."""
    period, place = (64, 0) if nbytes < _RECYCLED_FROM else (_PAGE, _PLACE_IN_PAGE)
    owner = np.empty(nbytes + period - 1, np.uint8)
    address = address_of(owner)
    return HostBuffer(owner, address + (place - address) % period, nbytes)


class _RecycledAllocation(Allocation):
    """It gives its buffer back when the last array that uses it goes."""

    __slots__ = ("allocator",)

    allocator: Allocator

    def __del__(self) -> None:
        if allocator := getattr(self, "allocator", None):  # Ctrl-C may have come before it was set
            allocator.take_back(self.handle)


class Allocator:
    """It takes no lock, as a buffer may come back in the middle of any call: each step on the deque is atomic."""

    def __init__(self, spare_bytes: int) -> None:
        self._spare_bytes = spare_bytes
        self._spare: deque[HostBuffer] = deque(maxlen=_SPARE_BUFFERS)
        self._largest = 0  # of the buffers so far, which bounds the spare ones' sum

    def allocate(self, nbytes: int) -> Allocation:
        if nbytes <= _PAGE:  # ctypes gives the memory and its address in a fifth of NumPy's time
            small = _cache_lines((nbytes + 126) // 64)()
            return Allocation(ctypes.addressof(small) + 63 & -64, nbytes, small)
        if nbytes < _RECYCLED_FROM:
            owner, address, _ = new_buffer(nbytes)
            return Allocation(address, nbytes, owner)
        size = nbytes + -nbytes % _PAGE
        buffer = self._reuse(size)
        if buffer is None:
            self._trim(_IDLE_BYTES)
            self._largest = max(self._largest, size)
            try:
                buffer = new_buffer(size)
            except MemoryError:
                self._spare.clear()
                buffer = new_buffer(size)
        allocation = _RecycledAllocation(buffer.address, nbytes, buffer)
        allocation.allocator = self
        return allocation

    def _reuse(self, size: int) -> HostBuffer | None:
        """The latest spare buffer of that size, which is the likeliest to be in the cache."""
        others, found = [], None
        try:
            while (buffer := self._spare.pop()).nbytes != size:
                others.append(buffer)
            found = buffer
        except IndexError:
            pass
        if others:
            self._spare.extend(reversed(others))
        return found

    def take_back(self, buffer: HostBuffer) -> None:
        self._spare.append(buffer)
        if self._largest * len(self._spare) > self._spare_bytes:
            self._trim(self._spare_bytes)

    def _trim(self, nbytes: int) -> None:
        try:
            while sum([spare.nbytes for spare in self._spare.copy()]) > nbytes:
                self._spare.popleft()
        except (IndexError, RuntimeError):  # another thread is at it too
            pass

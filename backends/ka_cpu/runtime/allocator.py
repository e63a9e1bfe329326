"""Host memory. Large blocks are used again, since the page faults of a fresh one cost more than filling it."""

from __future__ import annotations

import ctypes
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from ka.abi.contract import Allocation

_RECYCLED_FROM = 128 << 10
_SPARE_BLOCKS = 16
_IDLE_BYTES = 64 << 20  # the most that spare blocks may add to the process's peak
_PAGE = 4096
# A large NumPy array starts 16 bytes into a page. On AMD, glibc copies four times slower to just past that place.
_PLACE_IN_PAGE = 2048


class Block(NamedTuple):
    owner: np.ndarray[Any, Any]
    address: int
    nbytes: int


def new_block(nbytes: int) -> Block:
    """Aligned to 64 and not filled. It comes from NumPy, which asks for huge pages for large ones."""
    period, place = (64, 0) if nbytes < _RECYCLED_FROM else (_PAGE, _PLACE_IN_PAGE)
    owner = np.empty(nbytes + period - 1, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(owner.data))
    return Block(owner, address + (place - address) % period, nbytes)


class _Loan(Allocation):
    """It gives its block back when the last array that uses it goes."""

    __slots__ = ("lender",)

    lender: Allocator

    def __del__(self) -> None:
        if lender := getattr(self, "lender", None):  # Ctrl-C may have come before it was set
            lender.take_back(self.handle)


class Allocator:
    """It takes no lock, as a block may come back in the middle of any call: each step on the deque is atomic."""

    def __init__(self, spare_bytes: int) -> None:
        self._spare_bytes = spare_bytes
        self._spare: deque[Block] = deque(maxlen=_SPARE_BLOCKS)
        self._largest = 0  # of the blocks so far, which bounds the spare ones' sum

    def allocate(self, nbytes: int) -> Allocation:
        if nbytes < _RECYCLED_FROM:
            owner, address, _ = new_block(nbytes)
            return Allocation(address, nbytes, owner)
        size = nbytes + -nbytes % _PAGE
        block = self._reuse(size)
        if block is None:
            self._trim(_IDLE_BYTES)
            self._largest = max(self._largest, size)
            try:
                block = new_block(size)
            except MemoryError:
                self._spare.clear()
                block = new_block(size)
        loan = _Loan(block.address, nbytes, block)
        loan.lender = self
        return loan

    def _reuse(self, size: int) -> Block | None:
        """The latest spare block of that size, which is the likeliest to be in the cache."""
        others, found = [], None
        try:
            while (block := self._spare.pop()).nbytes != size:
                others.append(block)
            found = block
        except IndexError:
            pass
        if others:
            self._spare.extend(reversed(others))
        return found

    def take_back(self, block: Block) -> None:
        self._spare.append(block)
        if self._largest * len(self._spare) > self._spare_bytes:
            self._trim(self._spare_bytes)

    def _trim(self, nbytes: int) -> None:
        try:
            while sum([spare.nbytes for spare in self._spare.copy()]) > nbytes:
                self._spare.popleft()
        except (IndexError, RuntimeError):  # another thread is at it too
            pass

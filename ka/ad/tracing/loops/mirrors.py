"""Private copies of the memory that another library can change unseen. A loop's record names these in its place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ka.abi.contract import Allocation
from ka.ad.tracing.aliases import same_bits
from ka.ad.tracing.loops.snapshots import copy_type, whole
from ka.ad.tracing.tracer import chain
from ka.device import recording
from ka.device.recording import Recorder, under
from ka.dtypes import BYTE
from ka.memory import overlap
from ka.memory.arrays import Array
from ka.memory.views import address_of, allocation_of, array_at, assign_to, layout_of, view_of

_ALIGNMENT = 16  # a mirror lies as far past a multiple of this as its original does, as a shadow does


def needs_mirror(array: Array) -> bool:
    allocation = allocation_of(array)
    return bool(allocation.shared or allocation.address % _ALIGNMENT)


class Mirror:
    """It holds what a replay would have there."""

    def __init__(self, array: Array, start: int, nbytes: int) -> None:
        self.start, self.nbytes = start, nbytes
        self.allocation = allocation_of(array.backend.empty(start % _ALIGNMENT + nbytes, BYTE))
        self.last = array  # the latest view of the original
        self.is_stale = False
        assign_to(self.of(original := self.original(array)), original)

    def original(self, array: Array) -> Array:
        """All that it mirrors, of which `array` is a part."""
        row = whole(array.backend, Allocation(self.start, self.nbytes, None), copy_type(array.dtype))
        return view_of(array, self.start - address_of(array), row.shape, row.strides, row.dtype)

    def of(self, array: Array) -> Array:
        shape, strides, dtype, backend = layout_of(array)
        address = self.allocation.address + self.start % _ALIGNMENT + address_of(array) - self.start
        return array_at(backend, self.allocation, address, shape, strides, dtype)

    def changed_part(self, array: Array) -> Array | None:
        """What must be copied again before `array` is read."""
        if compiler := recording.compiler():  # which allows no look at the values
            is_stale, self.is_stale = self.is_stale or compiler.is_constant(array), False
            return self.original(array) if is_stale else None
        if same_bits(self.of(array), array):
            return None
        return self.original(array) if overlap.overlaps_itself(array) else array


class Mirrors:
    """Two of them may cover the same bytes. A write through one is then a change that the other has not seen."""

    def __init__(self) -> None:
        self.by_place: dict[tuple[Any, int, int], Mirror] = {}

    def find(self, arrays: Sequence[Array], written: Sequence[int], below: Recorder | None) -> dict[int, Mirror]:
        """By position. Arrays that overlap a written one get the same. New ones are filled `below`."""
        spans = {n: _span(array) for n, array in enumerate(arrays) if array.size and needs_mirror(array)}
        for members in overlap.find(arrays, written) if len(spans) > 1 else ():
            if joined := [spans[n] for n in members if n in spans]:
                spans.update(dict.fromkeys(members, (min(low for low, _ in joined), max(high for _, high in joined))))
        found = {}
        for n, (low, high) in spans.items():
            array = arrays[n]
            key = None if array.backend.device.is_host else array.backend, low, high
            with under(below):
                found[n] = self.by_place.get(key) or self.by_place.setdefault(key, Mirror(array, low, high - low))
            found[n].last = array
        return found

    def mark_stale(self, array: Array, but: Mirror | None = None) -> None:
        low, high = _span(array)
        for (_, start, end), mirror in self.by_place.items():
            mirror.is_stale |= mirror is not but and low < end and start < high


def _span(array: Array) -> tuple[int, int]:
    """That of its region if it has one, so that a derivative has one mirror."""
    regions = (tracer.regions.find(array) for tracer in chain())
    memory = next(filter(None, regions), None) or allocation_of(array)
    return memory.address, memory.address + memory.nbytes

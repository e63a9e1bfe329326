"""Memory that carries a derivative. A shadow mirrors a whole allocation, so views and overlap need no care."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np

from ka.abi.contract import Allocation
from ka.ad.scratch import zeros
from ka.ad.shares import TOLERABLE
from ka.ad.tracing.floats import serials
from ka.ad.wide_shadows import WideShadows, layout_of
from ka.device.recording import Watchlist
from ka.dtypes import is_half
from ka.errors import DifferentiationError
from ka.memory.arrays import Array
from ka.memory.views import allocation_of, current_queue, reaches, span_of, view_of
from ka.program.record import BufferView, ProgramBuffer

_ALIGNMENT = 16  # a shadow lies as far past a multiple of this as its region does
_MAX_REPEATS, _MAX_VIEWS = 1024, 64
_MAX_WAITING = 8  # bytes of wide shadows for each byte of a region


class ActiveRegion(ProgramBuffer):
    """A buffer with a derivative. Regions and floats are numbered together."""

    __slots__ = ("allocation",)

    def __init__(self, array: Array, on_free: Callable[[object], object]) -> None:
        super().__init__(next(serials), array.backend, allocation_of(array))
        self.allocation = ref(allocation_of(array), on_free)


class Regions:
    """One tracer's differentiated memory. A region lasts as long as its allocation."""

    def __init__(self, watchlist: Watchlist) -> None:
        self._watchlist = watchlist
        self.by_stamp: dict[int, ActiveRegion] = {}  # of its allocation; a weak dictionary would be slower
        # A time loop repeats its launches on the same views, so what was found out about each is kept.
        self.repeats: dict[Hashable, Any] = {}
        self._newest = -1  # the latest stamp of any memory in `repeats`
        self._shared: dict[Allocation, ActiveRegion] = {}  # kept alive: the bytes may outlast their wrapper

    def find(self, array: Array) -> ActiveRegion | None:
        allocation = allocation_of(array)
        region = self.by_stamp.get(allocation.stamp)
        if region or not allocation.shared:
            return region
        # Another library's memory gets a new wrapper each time it is passed.
        low, high = span_of(array)
        for region in list(self._shared.values()):
            start, end = region.address, region.address + region.nbytes
            if reaches(region.backend, array) and low < end and start < high:
                if low < start or high > end:
                    raise DifferentiationError(
                        "this array covers differentiated memory and more, so no one shadow can follow it. Make one "
                        "ka.Array of the whole, and take views of that."
                    )
                return region
        return None

    def add(self, array: Array) -> ActiveRegion:
        stamp = allocation_of(array).stamp
        if stamp <= self._newest:  # they may take it for a constant
            self.repeats.clear()
        region = self.by_stamp[stamp] = ActiveRegion(array, partial(_forget, ref(self), stamp))
        if allocation_of(array).shared:
            self._shared[allocation_of(array)] = region
        self._watchlist.add(allocation_of(array))
        return region

    def remember(self, key: Hashable, found: Any, arrays: Sequence[Array]) -> None:
        if len(self.repeats) >= _MAX_REPEATS:
            self.repeats.clear()
        self._newest = max(self._newest, *[allocation_of(array).stamp for array in arrays])
        self.repeats[key] = found

    def watch(self) -> None:
        """For a tracer that opens again."""
        for region in list(self.by_stamp.values()):
            if allocation := region.allocation():
                self._watchlist.add(allocation)


def _forget(regions: ref[Regions], stamp: int, _: object) -> None:
    if alive := regions():
        alive.by_stamp.pop(stamp, None)


def _zeros(region: ProgramBuffer, scale: int) -> Array:
    return zeros(current_queue(region.backend), (scale * (region.address % _ALIGNMENT + region.nbytes),), np.uint8)


class ShadowBuffers:
    """The tangents of regions, zero until first used."""

    def __init__(self) -> None:
        self.buffers: WeakKeyDictionary[ActiveRegion, Array] = WeakKeyDictionary()

    def of(self, region: ActiveRegion, array: Array) -> Array:
        buffer = self.buffers.get(region)
        if buffer is None:
            buffer = self.buffers[region] = _zeros(region, 1)
        _, offset, shape, strides, dtype = region.view(array)
        return view_of(buffer, region.address % _ALIGNMENT + offset, shape, strides, dtype)


class _RegionAdjoint:
    """One region's adjoint is the sum of its mirror and of the wide shadows that are not yet added to that."""

    def __init__(self) -> None:
        self.mirrors: dict[int, Array] = {}  # by scale: float16's is twice the size
        self.views: dict[Hashable, Array] = {}  # of the mirrors, as a time loop asks for the same ones again
        self.waiting: dict[Hashable, WideShadows] = {}
        self.waiting_bytes = 0
        self.shares: dict[Hashable, int] = {}  # the most that a cell of each view of the mirrors holds

    def complete(self) -> None:
        self.waiting_bytes = 0
        self.shares.clear()
        while self.waiting:
            self.waiting.popitem()[1].add_back()


class AdjointBuffers:
    """The adjoints of regions, zero until first used. Those of float16 are float32."""

    def __init__(self) -> None:
        self.buffers: WeakKeyDictionary[ProgramBuffer, _RegionAdjoint] = WeakKeyDictionary()

    def view(self, view: BufferView, complete: bool = True) -> Array:
        """The adjoint of a view of a region. An add needs no `complete` one."""
        adjoint = self.buffers.get(view[0]) or self.buffers.setdefault(view[0], _RegionAdjoint())
        if complete and (adjoint.waiting or adjoint.shares):
            adjoint.complete()
        found = adjoint.views.get(key := view[1:])
        if found is None:
            if len(adjoint.views) >= _MAX_VIEWS:
                adjoint.views.clear()
            found = adjoint.views[key] = self._new_view(adjoint, view)
        return found

    @staticmethod
    def _new_view(adjoint: _RegionAdjoint, view: BufferView) -> Array:
        region, offset, shape, strides, dtype = view
        scale = 1
        if is_half(dtype):
            scale, dtype, strides = 2, np.dtype(np.float32), tuple([2 * stride for stride in strides])
        if scale not in adjoint.mirrors:
            adjoint.mirrors[scale] = _zeros(region, scale)
        return view_of(adjoint.mirrors[scale], scale * (region.address % _ALIGNMENT + offset), shape, strides, dtype)

    def place(self, region: ProgramBuffer, address: int) -> tuple[Allocation, int]:
        """Where the complete adjoint of a byte of the region lies, unless that is of a float16."""
        adjoint = self.buffers.get(region)
        if adjoint is None or adjoint.waiting or 1 not in adjoint.mirrors:
            self.view(region.bytes_at(address, 0))
            adjoint = self.buffers[region]
        allocation = allocation_of(adjoint.mirrors[1])
        return allocation, allocation.address + region.address % _ALIGNMENT + address - region.address

    def lend(self, region: ProgramBuffer, mirror: Array) -> None:
        """Let these bytes be the adjoint of an aligned region that has none yet, and no float16."""
        self.buffers.setdefault(region, _RegionAdjoint()).mirrors[1] = mirror

    def has_filled(self, region: ProgramBuffer, view: Array, shares: int) -> bool:
        """Whether these shares, with those before, are as many as float32 should sum. If so, the count starts again."""
        counts, key = self.buffers[region].shares, layout_of(view)
        total = counts.pop(key, 0) + shares
        if total < TOLERABLE:
            counts[key] = total
        return total >= TOLERABLE

    def wide(self, region: ProgramBuffer, layouts: Hashable, make: Callable[[], WideShadows]) -> WideShadows:
        """Launches that read the same views add to the same wide shadows, so a table is cleared and rounded once."""
        adjoint = self.buffers[region]
        if layouts not in adjoint.waiting:
            if adjoint.waiting_bytes > _MAX_WAITING * region.nbytes:
                adjoint.complete()
            adjoint.waiting[layouts] = make()
            adjoint.waiting_bytes += adjoint.waiting[layouts].nbytes
        return adjoint.waiting[layouts]

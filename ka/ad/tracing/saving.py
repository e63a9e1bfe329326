"""Keeps what reverse passes will read: an array is copied only when something is about to overwrite it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import lru_cache

from ka.abi.contract import Allocation
from ka.ad.tracing.aliases import same_bits
from ka.ad.tracing.tracer import is_differentiated
from ka.device import recording
from ka.device.recording import Watchlist
from ka.memory import geometry, overlap
from ka.memory.arrays import Array, blank
from ka.memory.views import address_of, allocation_of, current_queue, layout_of, span_of, view_of


def view_key(array: Array) -> Hashable:
    return address_of(array), layout_of(array)


@lru_cache(maxsize=512)
def _row_bytes(shape: geometry.Ints, strides: geometry.Ints, itemsize: int) -> int:
    """The size of an array that has exactly a new one's strides, else 0."""
    return math.prod(shape) * itemsize if strides == geometry.c_strides(shape, itemsize) else 0


def compact_copy(array: Array) -> Array:
    """A copy that stays broadcast where `array` is."""
    shape, strides, dtype, backend = layout_of(array)
    if recording.thread.recorder is None and (nbytes := _row_bytes(shape, strides, dtype.itemsize)):
        copy = blank(backend, shape, dtype)()
        source = allocation_of(array), address_of(array)
        current_queue(backend).copy(allocation_of(copy), address_of(copy), *source, nbytes)
        return copy
    distinct = tuple(extent if stride else min(extent, 1) for extent, stride in zip(array.shape, array.strides))
    copy = Array.copy(view_of(array, 0, distinct, array.strides))
    return view_of(copy, 0, array.shape, tuple(new if old else 0 for new, old in zip(copy.strides, array.strides)))


def _give_copy(array: Array, users: list[Callable[[Array], None]]) -> None:
    copy = compact_copy(array)
    for replace in users:
        replace(copy)


class _NeededViews:
    """Those of one allocation."""

    __slots__ = ("_high", "_low", "unmeasured", "views")

    def __init__(self) -> None:
        self.views: dict[Hashable, tuple[Array, list[Callable[[Array], None]]]] = {}
        self.unmeasured: list[Array] = []
        self._low, self._high = math.inf, -math.inf

    def may_meet(self, written: Array) -> bool:
        """By the range that holds them all, so that filling a history row by row takes linear time."""
        while self.unmeasured:
            low, high = span_of(self.unmeasured.pop())
            self._low, self._high = min(self._low, low), max(self._high, high)
        low, high = span_of(written)
        return low < self._high and self._low < high


class Saver:
    def __init__(self, watchlist: Watchlist) -> None:
        self._watchlist = watchlist
        self._watched: dict[Allocation, _NeededViews] = {}
        self._last_copies: dict[Hashable, Array] = {}

    def keep(self, array: Array, replace: Callable[[Array], None]) -> None:
        """Call `replace` with a copy of `array` before its contents change."""
        allocation = allocation_of(array)
        if allocation.shared:
            replace(self._copy_of_shared(array) if array.backend.device.is_host else compact_copy(array))
            return
        watched, key = self._watched.get(allocation), view_key(array)
        if watched is None:
            self._watchlist.add(allocation)
            watched = self._watched[allocation] = _NeededViews()
        if key in watched.views:
            watched.views[key][1].append(replace)
        else:
            watched.views[key] = array, [replace]
            watched.unmeasured.append(array)

    def _copy_of_shared(self, array: Array) -> Array:
        """NumPy can change this unseen, so it is copied now. A field that stays the same is copied once."""
        last = self._last_copies.get(view_key(array))
        if last is None or is_differentiated(array) or not same_bits(last, array):
            last = self._last_copies[view_key(array)] = compact_copy(array)
        return last

    def before_write(self, written: Array) -> None:
        watched = self._watched.get(allocation_of(written))
        if watched is None:
            return
        views = watched.views
        if (key := view_key(written)) in views:  # as in most time loops
            _give_copy(*views[key])
            del views[key]
        if views and watched.may_meet(written):
            for key in [key for key, (array, _) in views.items() if overlap.shares(array, written)]:
                _give_copy(*views[key])
                del views[key]
        if not views:
            del self._watched[allocation_of(written)]

    def needs(self, array: Array) -> bool:
        watched = self._watched.get(allocation_of(array))
        return watched is not None and any(overlap.shares(view, array) for view, _ in list(watched.views.values()))

    def save_allocation(self, allocation: Allocation) -> None:
        if watched := self._watched.get(allocation):
            for array, users in list(watched.views.values()):
                _give_copy(array, users)
            self._watched.pop(allocation, None)

    def save_all(self) -> None:
        for allocation in list(self._watched):
            self.save_allocation(allocation)

    def forget(self) -> None:
        """Nothing more will be written, so each array may go with its last user."""
        self._watched.clear()
        self._last_copies.clear()

"""Keeps what reverse passes will read: an array is copied only when something is about to overwrite it."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from ka.abi.contract import Allocation
from ka.ad.tracing.aliases import same_bits
from ka.ad.tracing.tracer import is_differentiated
from ka.device import recording
from ka.device.recording import Watchlist
from ka.memory import overlap
from ka.memory.arrays import Array, blank
from ka.memory.views import address_of, allocation_of, current_queue, is_contiguous, layout_of, span_of, view_of


def view_key(array: Array) -> Hashable:
    return address_of(array), layout_of(array)


def compact_copy(array: Array) -> Array:
    """A copy that stays broadcast where `array` is."""
    if recording.thread.recorder is None and is_contiguous(array) and (nbytes := array.nbytes):
        shape, strides, dtype, backend = layout_of(array)
        copy = blank(backend, shape, dtype)()
        current_queue(backend).copy(
            allocation_of(copy), address_of(copy), allocation_of(array), address_of(array), nbytes
        )
        return view_of(copy, 0, shape, strides)
    distinct = tuple(extent if stride else min(extent, 1) for extent, stride in zip(array.shape, array.strides))
    copy = Array.copy(view_of(array, 0, distinct, array.strides))
    return view_of(copy, 0, array.shape, tuple(new if old else 0 for new, old in zip(copy.strides, array.strides)))


class _Watched:
    """The needed views of one allocation, and the range that holds them all."""

    def __init__(self, low: int, high: int) -> None:
        self.low, self.high = low, high
        self.views: dict[Hashable, tuple[Array, list[Callable[[Array], None]]]] = {}


class Saver:
    def __init__(self, watchlist: Watchlist) -> None:
        self._watchlist = watchlist
        self._watched: dict[Allocation, _Watched] = {}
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
            watched = self._watched[allocation] = _Watched(*span_of(array))
        elif key in watched.views:
            watched.views[key][1].append(replace)
            return
        else:
            low, high = span_of(array)
            watched.low, watched.high = min(watched.low, low), max(watched.high, high)
        watched.views[key] = array, [replace]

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
        if len(watched.views) == 1 and view_key(written) in watched.views:  # as in most time loops
            self.save_allocation(allocation_of(written))
        else:
            low, high = span_of(written)
            if low < watched.high and watched.low < high:
                self._save(allocation_of(written), lambda array: overlap.shares(array, written))

    def needs(self, array: Array) -> bool:
        watched = self._watched.get(allocation_of(array))
        return watched is not None and any(overlap.shares(view, array) for view, _ in list(watched.views.values()))

    def save_allocation(self, allocation: Allocation) -> None:
        if allocation in self._watched:
            self._save(allocation, lambda array: True)

    def save_all(self) -> None:
        for allocation in list(self._watched):
            self.save_allocation(allocation)

    def _save(self, allocation: Allocation, chosen: Callable[[Array], bool]) -> None:
        views = self._watched[allocation].views
        for key, (array, users) in list(views.items()):
            if chosen(array):
                copy = compact_copy(array)
                for replace in users:
                    replace(copy)
                del views[key]
        if not views:
            del self._watched[allocation]

    def forget(self) -> None:
        """Nothing more will be written, so each array may go with its last user."""
        self._watched.clear()
        self._last_copies.clear()

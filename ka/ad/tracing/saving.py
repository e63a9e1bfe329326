"""Keeps what reverse passes will read: an array is copied only when something is about to overwrite it."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ka.abi.contract import Allocation
from ka.ad.tracing.aliases import same_bits
from ka.ad.tracing.tracer import is_differentiated
from ka.device import recording
from ka.device.recording import Watchlist
from ka.memory import geometry, overlap
from ka.memory.arrays import Array, blank
from ka.memory.backends import Backend
from ka.memory.geometry import Ints
from ka.memory.views import address_of, allocation_of, current_queue, layout_of, span_of, view_of

_SMALL_BYTES = 1 << 12  # on the host, a queue would take longer than the copy


@lru_cache(maxsize=512)
def _dense_copier(
    shape: Ints, strides: Ints, dtype: np.dtype[Any], backend: Backend
) -> Callable[[Array], Array] | None:
    """For arrays that have exactly a new one's strides."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes or strides != geometry.c_strides(shape, dtype.itemsize):
        return None
    make, is_direct = blank(backend, shape, dtype), backend.device.is_host and nbytes <= _SMALL_BYTES

    def copy(array: Array) -> Array:
        new = make()
        to, at = address_of(new), address_of(array)
        if is_direct and recording.thread.recorder is None:
            ctypes.memmove(to, at, nbytes)
        else:
            current_queue(backend).copy(allocation_of(new), to, allocation_of(array), at, nbytes)
        return new

    return copy


def compact_copy(array: Array) -> Array:
    """A copy that stays broadcast where `array` is."""
    recorder = recording.thread.recorder
    is_plain = recorder is None or (recorder.compiles and recorder.below is None and _is_own_whole(array))
    if is_plain and (copier := _dense_copier(*layout_of(array))):
        return copier(array)
    distinct = geometry.distinct(array.shape, array.strides)
    copy = Array.copy(view_of(array, 0, distinct, array.strides))
    return view_of(copy, 0, array.shape, tuple(new if old else 0 for new, old in zip(copy.strides, array.strides)))


def _is_own_whole(array: Array) -> bool:
    """Whether `ka.jit` would record its copy as one of bytes."""
    allocation = allocation_of(array)
    return allocation.was_blank and not allocation.shared and array.nbytes == allocation.nbytes


def unshared(arrays: Sequence[Array]) -> tuple[Array, ...]:
    """For a host step of `ka.jit`, which would take a NumPy table that it is given to be written."""
    return tuple([compact_copy(array) if allocation_of(array).shared else array for array in arrays])


def _give_copy(array: Array, users: list[Callable[[Array], None]]) -> None:
    copy = compact_copy(array)
    for replace in users:
        replace(copy)


class Saver:
    def __init__(self, watchlist: Watchlist) -> None:
        self._watchlist = watchlist
        self._needed: dict[Allocation, dict[Hashable, tuple[Array, list[Callable[[Array], None]]]]] = {}
        # The range that holds all the needed views, once it is wanted, so that filling a history takes linear time.
        self._bounds: dict[Allocation, tuple[int, int]] = {}
        self._last_copies: dict[Hashable, Array] = {}

    def keep(self, array: Array, replace: Callable[[Array], None]) -> None:
        """Call `replace` with a copy of `array` before its contents change."""
        allocation, key = allocation_of(array), (address_of(array), layout_of(array))
        if allocation.shared:
            replace(self._copy_of_shared(array, key) if array.backend.device.is_host else compact_copy(array))
        elif (views := self._needed.get(allocation)) is None:
            self._watchlist.add(allocation)
            self._needed[allocation] = {key: (array, [replace])}
        elif key in views:
            views[key][1].append(replace)
        else:
            views[key] = array, [replace]
            if bounds := self._bounds.get(allocation):
                self._bounds[allocation] = _joined([bounds, span_of(array)])

    def _copy_of_shared(self, array: Array, key: Hashable) -> Array:
        """NumPy can change this unseen, so it is copied now. A field that stays the same is copied once."""
        last = self._last_copies.get(key)
        if last is None or is_differentiated(array) or recording.is_compiling() or not same_bits(last, array):
            last = self._last_copies[key] = compact_copy(array)
        return last

    def before_write(self, written: Array) -> None:
        allocation = allocation_of(written)
        views = self._needed.get(allocation)
        if views is None:
            return
        if same := views.get(key := (address_of(written), layout_of(written))):  # as in most time loops
            _give_copy(*same)
            del views[key]
        if views:
            if allocation not in self._bounds:
                self._bounds[allocation] = _joined([span_of(array) for array, _ in views.values()])
            (low, high), (start, end) = self._bounds[allocation], span_of(written)
            for other, (array, users) in list(views.items()) if start < high and low < end else ():
                if overlap.shares(array, written):
                    _give_copy(array, users)
                    del views[other]
        if not views:
            del self._needed[allocation]
            self._bounds.pop(allocation, None)

    def keeps_any(self, allocation: Allocation) -> bool:
        return allocation in self._needed

    def needs(self, array: Array) -> bool:
        views = self._needed.get(allocation_of(array), {})
        return any(overlap.shares(view, array) for view, _ in list(views.values()))

    def save_allocation(self, allocation: Allocation) -> None:
        for array, users in list(self._needed.get(allocation, {}).values()):
            _give_copy(array, users)
        self._needed.pop(allocation, None)
        self._bounds.pop(allocation, None)

    def save_all(self) -> None:
        for allocation in list(self._needed):
            self.save_allocation(allocation)

    def forget(self) -> None:
        """Nothing more will be written, so each array may go with its last user."""
        self._needed, self._bounds, self._last_copies = {}, {}, {}


def _joined(ranges: Sequence[tuple[int, int]]) -> tuple[int, int]:
    return min(low for low, _ in ranges), max(high for _, high in ranges)

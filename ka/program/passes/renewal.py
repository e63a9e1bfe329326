"""Lets a launch write a temporary's next contents to a new buffer, and leave the old one as it is.

That pays if the old one can then stand for a copy, or if the launch can then fuse with one that reads its neighbours.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ka.dtypes import category
from ka.ir import Axis, Builder, Kernel, Memory
from ka.launch.overloads import Overload
from ka.memory.backends import Backend
from ka.program.effects import Effects, Use
from ka.program.fusion.derived import overload_of
from ka.program.passes.buffers import moved, temporary_like, with_homes
from ka.program.record import BufferView, CopyEntry, Entry, LaunchEntry, ProgramBuffer
from ka.program.regions import Region, row

# The least buffer for which copying a halo costs less than a pass over the interior.
_LEAST_HOST_BYTES, _LEAST_DEVICE_BYTES = 64 << 10, 4 << 20
_LEAST_SHARE = 0.8  # of its buffer, that an interior takes


class Renewals:
    def __init__(self, seen: set[ProgramBuffer]) -> None:
        self._seen = seen
        self._latest: dict[ProgramBuffer, tuple[ProgramBuffer, int]] = {}  # for the record's own buffers
        self._originals: dict[ProgramBuffer, ProgramBuffer] = {}
        self.halo_copies: list[Entry] = []  # to follow the current entry

    def renamed(self, entry: Entry) -> Entry:
        return with_homes(entry, self._latest)

    def renewed(self, view: BufferView, overwritten: Region) -> BufferView:
        """The same view of a new buffer, if that may be."""
        buffer = view.buffer
        is_whole = overwritten == row(0, buffer.nbytes)
        if buffer in self._seen or not (is_whole or _is_interior(view, overwritten)):
            return view
        new = temporary_like(buffer, buffer.nbytes)
        original = self._originals[new] = self._originals.get(buffer, buffer)
        self._latest[original] = new, 0
        self.halo_copies += () if is_whole else _halo_copies(new, view, overwritten)
        return moved(view, new)


def _is_interior(view: BufferView, region: Region) -> bool:
    buffer, size = view.buffer, view.dtype.itemsize
    return (
        buffer.nbytes >= (_LEAST_HOST_BYTES if buffer.backend.device.is_host else _LEAST_DEVICE_BYTES)
        and region.run * math.prod(count for _, count in region.axes) >= _LEAST_SHARE * buffer.nbytes
        and len(region.axes) <= 2
        and category(view.dtype) in "iuf"
        and not any(number % size for number in (region.start, *[stride for stride, _ in region.axes]))
    )


def _halo_copies(new: ProgramBuffer, old: BufferView, interior: Region) -> list[Entry]:
    buffer, size = old.buffer, old.dtype.itemsize
    ends = [(0, interior.start), (interior.stop, buffer.nbytes)]
    rows = [buffer.bytes_at(buffer.address + start, stop - start) for start, stop in ends if start < stop]
    copies: list[Entry] = [CopyEntry(moved(each, new), each) for each in rows]
    span = interior.run
    for axis, (stride, count) in reversed(list(enumerate(interior.axes))):  # the gaps between the steps of each axis
        outer = interior.axes[:axis]
        shape = (*[n for _, n in outer], count - 1, (stride - span) // size)
        gaps = BufferView(buffer, interior.start + span, shape, (*[step for step, _ in outer], stride, size), old.dtype)
        if stride > span:
            overload = _copy_kernel(buffer.backend, old.dtype, len(shape))
            copies.append(LaunchEntry(overload, tuple(map(range, shape)), [moved(gaps, new), gaps], [], ()))
        span += stride * (count - 1)
    return copies


@functools.lru_cache(64)
def _copy_kernel(backend: Backend, dtype: np.dtype[Any], rank: int) -> Overload:
    kernel = Kernel("copy_halo", [Axis.make(axis, True, None) for axis in range(rank)])
    kernel.boundscheck = False
    target, source = kernel.arrays = [Memory.argument(name, dtype, rank, True) for name in ("target", "source")]
    builder = Builder(kernel)
    ids = [builder.global_id(axis) for axis in range(rank)]
    builder.store(target, ids, builder.load(source, ids))
    return overload_of(kernel, backend)


class Stretch:
    """The latest launches that could run as one: they have as many items, and none reads what other items wrote."""

    def __init__(self) -> None:
        self._items = 0
        self._read: dict[ProgramBuffer, set[Region | None]] = {}  # None: not at one cell for each item
        self._written: dict[ProgramBuffer, Region | None] = {}

    def extend(self, entry: LaunchEntry, done: Effects) -> None:
        """With a launch, which may start a new stretch. It has not written yet."""
        items, written = 0 if done.reports else math.prod(map(len, entry.ranges)), self._written
        read = [(use.view.buffer, _window(use)) for use in done.uses if use.reads]
        if not items or items != self._items or any(b in written and (not at or written[b] != at) for b, at in read):
            self._items, self._read, self._written = items, {}, {}
        for buffer, window in read:
            self._read.setdefault(buffer, set()).add(window)

    def note_writes(self, done: Effects) -> None:
        for use in done.uses:
            if use.writes:
                self._read.pop(use.view.buffer, None)
                self._written[use.view.buffer] = _window(use)

    def is_broken_by(self, use: Use) -> bool:
        """Whether it writes what other items have read."""
        return any(window != use.region for window in self._read.get(use.view.buffer, ()))


def _window(use: Use) -> Region | None:
    return use.region if use.footprint.cells else None

"""What each entry of a record does to its buffers, at its own shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ka.compiler.analysis.footprints import ArrayFootprint, Box, Footprints
from ka.launch.overloads import Overload
from ka.program.record import BufferView, CopyEntry, Entry, FillEntry, LaunchEntry, Parameter
from ka.program.regions import Region, meets, region_of

_Layout: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...], np.dtype[Any]]  # a view without its buffer
_MAX_LAYOUTS = 1024  # that are remembered for one overload


class Use(NamedTuple):
    """What an entry does to one view. The fields that its footprint has too mean the same, in the view's own axes."""

    view: BufferView
    reads: bool
    writes: bool
    box: Box | None
    covered: Box | None
    only_adds: bool
    whole: Region  # the bytes of the view
    region: Region  # of `box`
    covers: Region | None  # of `covered`
    footprint: ArrayFootprint

    @property
    def touched(self) -> BufferView:
        return BufferView(self.view.buffer, *_narrowed(self.view[1:], self.box))


class Effects(NamedTuple):
    uses: tuple[Use, ...]  # for each of a launch's views; a copy has its target, then its source
    reports: bool  # it may fault, print or run Python


def effects(entry: Entry) -> Effects:
    """They are kept with the entry, so passes make new entries and change none."""
    known: Effects | None = entry.__dict__.get("_effects")
    if known is None:
        known = entry.__dict__["_effects"] = _effects(entry)
    return known


def forget_effects(entries: Iterable[Entry]) -> None:
    for entry in entries:
        entry.__dict__.pop("_effects", None)


def _effects(entry: Entry) -> Effects:
    if type(entry) is LaunchEntry:
        overload, views = entry.overload, entry.views
        if overload.routine:
            uses = [_whole(view, n in overload.reads, n in overload.writes) for n, view in enumerate(views)]
            return Effects(tuple(uses), overload.routine.may_fail)
        decisive, summarise = overload.remembered("effects", lambda: _summariser(overload))
        scalars = tuple([None if type(n := entry.scalars[at]) is Parameter else int(n) for at in decisive])
        summaries, reports = summarise(entry.ranges, tuple([view[1:] for view in views]), scalars)
        return Effects(tuple([_new_use((view, *rest)) for view, rest in zip(views, summaries)]), reports)
    if type(entry) is CopyEntry:
        return Effects((_whole(entry.target, False, True), _whole(entry.source, True, False)), False)
    if type(entry) is FillEntry:
        return Effects((_whole(entry.target, False, True),), False)
    reads, writes = entry.reads, entry.writes
    return Effects(tuple([_whole(view, True, view in writes) for view in dict.fromkeys([*reads, *writes])]), True)


def bytes_of(view: BufferView) -> Region:
    return region_of(view.offset, view.shape, view.strides, view.dtype.itemsize)


def may_overlap(a: BufferView, b: BufferView) -> bool:
    return a.buffer is b.buffer and meets(bytes_of(a), bytes_of(b))


_new_use = functools.partial(tuple.__new__, Use)


def _whole(view: BufferView, reads: bool, writes: bool) -> Use:
    return _new_use((view, *_whole_summary(view[1:], reads, writes)))


@functools.lru_cache(_MAX_LAYOUTS)
def _whole_summary(layout: _Layout, reads: bool, writes: bool) -> tuple[Any, ...]:
    box = tuple((0, extent) for extent in layout[1])
    return _summary(layout, ArrayFootprint(reads, writes, box, None if reads else box))


def _narrowed(layout: _Layout, box: Box | None) -> _Layout:
    offset, shape, strides, dtype = layout
    if box is None:
        return offset, (0,), (dtype.itemsize,), dtype
    offset += sum(low * stride for (low, _), stride in zip(box, strides))
    return offset, tuple(high - low for low, high in box), strides, dtype


def _summary(layout: _Layout, footprint: ArrayFootprint) -> tuple[Any, ...]:
    """The fields of a `Use` after its view."""

    def region(box: Box | None) -> Region:
        return region_of(*_narrowed(layout, box)[:3], layout[3].itemsize)

    ndim = len(layout[1])  # a complex array's IR has one more axis
    box, covered = footprint.box, footprint.covered
    box = None if box is None else box[:ndim]
    covered = covered[:ndim] if covered is not None and covered[ndim:] in ((), ((0, 2),)) else None
    regions = region_of(*layout[:3], layout[3].itemsize), region(box), None if covered is None else region(covered)
    return footprint.reads, footprint.writes, box, covered, footprint.only_adds, *regions, footprint


def _summariser(overload: Overload) -> tuple[list[int], Callable[..., tuple[list[tuple[Any, ...]], bool]]]:
    analysis = Footprints(overload.prepared())
    footprints_at = functools.lru_cache(_MAX_LAYOUTS)(analysis.at)  # rows of one array differ only in their offsets

    @functools.lru_cache(_MAX_LAYOUTS)
    def summarise(
        ranges: tuple[range, ...], layouts: tuple[_Layout, ...], scalars: tuple[int | None, ...]
    ) -> tuple[list[tuple[Any, ...]], bool]:
        footprints, reports = footprints_at(ranges, tuple([layout[1] for layout in layouts]), scalars)
        return list(map(_summary, layouts, footprints)), reports

    return analysis.decisive, summarise

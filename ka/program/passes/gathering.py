"""Turns adds to neighbouring cells, such as the adjoints of stencils and of shifted slices, into a gather.

The window of a buffer that is most often added to is its *centre*, and those adds stay. A launch that adds to a window
near it, or round a periodic edge, stores its shares in a temporary instead. Before the buffer is next needed, one
launch adds up all such temporaries. No atomics are left, and each item of every launch owns its cell, so they can fuse.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ka.compiler.analysis.footprints import ShiftedAdd
from ka.compiler.passes.simplify import simplify
from ka.ir import Axis, Builder, Kernel, Memory, Op, Rewriter, Type, Value
from ka.ir.folding import neutral
from ka.launch.overloads import Overload
from ka.memory.backends import Backend
from ka.program.effects import Effects, Use, bytes_of, effects
from ka.program.fusion.derived import derive, overload_of
from ka.program.passes.arguments import trim_arguments
from ka.program.passes.buffers import temporary_like
from ka.program.passes.contents import is_distinct
from ka.program.record import BufferView, Entry, LaunchEntry, ProgramBuffer, Record

_Ints: TypeAlias = tuple[int, ...]
_Shares: TypeAlias = tuple[tuple[Value, bool], ...]

_MAX_SHIFT = 4
_MAX_TEMPORARIES = 3  # for one array of one launch; past this, their traffic costs more than atomics
_MAX_TERMS = 32  # of one gather


class _ShiftedShares(NamedTuple):
    shift: _Ints  # of its window from the centre
    turn: _Ints
    shares: BufferView


def gather_adds(record: Record) -> Record:
    done = list(map(effects, record.entries))
    gathering = _Gathering(record, done)
    if not gathering.centres:
        return record
    entries = [new for pair in zip(record.entries, done) for new in gathering.visit(*pair)]
    return replace(record, entries=[*entries, *gathering.flush(list(gathering.pending))])


def _window(entry: LaunchEntry, use: Use, add: ShiftedAdd) -> BufferView:
    view = use.view
    offset = view.offset + sum(index * stride for index, stride in zip(add.origin, view.strides))
    return BufferView(view.buffer, offset, tuple(map(len, entry.ranges)), view.strides, view.dtype)


@functools.lru_cache(1024)
def _shift(distance: int, shape: _Ints, strides: _Ints) -> _Ints | None:
    """The few steps along each axis that go so many bytes."""
    steps = [0] * len(shape)
    for axis in sorted(range(len(shape)), key=lambda axis: -abs(strides[axis])):
        if strides[axis] and shape[axis] > 1:
            steps[axis] = round(distance / strides[axis])
            distance -= steps[axis] * strides[axis]
    is_near = not distance and all(abs(step) <= min(_MAX_SHIFT, extent // 2) for step, extent in zip(steps, shape))
    return tuple(steps) if is_near else None


def _hull(centre: BufferView, shifts: Sequence[_Ints]) -> tuple[BufferView, _Ints]:
    """The view that holds those windows, and its shift."""
    lows = tuple(map(min, zip(*shifts)))
    shape = tuple(extent + max(axis) - min(axis) for extent, axis in zip(centre.shape, zip(*shifts)))
    offset = centre.offset + sum(low * stride for low, stride in zip(lows, centre.strides))
    return centre._replace(offset=offset, shape=shape), lows


class _Gathering:
    def __init__(self, record: Record, done: Sequence[Effects]) -> None:
        self._backend = record.backend
        self.pending: dict[ProgramBuffer, list[_ShiftedShares]] = {}
        self.centres: dict[ProgramBuffer, BufferView] = {}
        self._shifts: dict[BufferView, _Ints] = {}  # of the windows that may be gathered
        self._stencils: set[ProgramBuffer] = set()  # those with more than two
        counts: defaultdict[ProgramBuffer, Counter[BufferView]] = defaultdict(Counter)
        turned: defaultdict[ProgramBuffer, set[BufferView]] = defaultdict(set)
        for entry, (uses, reports) in zip(record.entries, done):
            for use in uses:
                if use.footprint.adds and isinstance(entry, LaunchEntry) and not reports:
                    if use.view.dtype in (np.float32, np.float64):
                        counts[use.view.buffer].update({_window(entry, use, add) for add in use.footprint.adds})
                        turned[use.view.buffer] |= {_window(entry, use, a) for a in use.footprint.adds if any(a.turn)}
        inputs = set(record.inputs)
        for buffer, windows in counts.items():
            if len(windows) > 1 or turned[buffer]:
                self._choose(buffer, windows, buffer not in inputs, turned[buffer])

    def _choose(
        self, buffer: ProgramBuffer, windows: Counter[BufferView], may_widen: bool, turned: set[BufferView]
    ) -> None:
        """A hull has corners that no window has. In an input, those may not be the program's to touch."""
        merits = {window: (math.prod(window.shape), window in turned, count) for window, count in windows.items()}
        best = max(merits.values())
        tied = [window for window, merit in merits.items() if merit == best]
        centre = sorted(tied, key=lambda window: window.offset)[len(tied) // 2]
        near = {
            window: shift
            for window in (windows if may_widen else [centre])
            if window[2:] == centre[2:] and (shift := _shift(window.offset - centre.offset, *centre[2:4]))
        }
        hull, _ = _hull(centre, list(near.values()))
        region = bytes_of(hull)
        if is_distinct(hull) and (not may_widen or 0 <= region.start < region.stop <= buffer.nbytes):
            if len(near) > 1 or turned:
                self.centres[buffer] = centre
                self._shifts |= near
                self._stencils |= {buffer} if len(near) > 2 else set()

    def visit(self, entry: Entry, done: Effects) -> Iterator[Entry]:
        uses, reports = done
        needed = {use.view.buffer: None for use in uses if not (use.footprint.adds or use.only_adds)}
        # An add of another type does not commute.
        needed |= {
            b: None for use in uses if (b := use.view.buffer) in self.centres and use.view[4] != self.centres[b][4]
        }
        yield from self.flush(list(self.pending if reports else needed))
        if reports or not isinstance(entry, LaunchEntry):
            yield entry
            return
        moved = [
            (use.view.buffer, place, adds)
            for use in uses
            if use.view.buffer in self.centres and use.view.buffer not in needed
            for place, adds in self._movable(entry, use).items()
        ]
        yield self._split(entry, moved) if moved else entry
        yield from self.flush([buffer for buffer, _, _ in moved if len(self.pending[buffer]) >= _MAX_TERMS])

    def _movable(self, entry: LaunchEntry, use: Use) -> dict[tuple[_Ints, _Ints], tuple[ShiftedAdd, ...]]:
        """By shift and turn."""
        places: dict[tuple[_Ints, _Ints], tuple[ShiftedAdd, ...]] = {}
        for add in use.footprint.adds:
            shift = self._shifts.get(_window(entry, use, add))
            if shift is None:
                return {}
            if any(shift + add.turn):
                places[shift, add.turn] = (*places.get((shift, add.turn), ()), add)
        is_costly = use.view.buffer in self._stencils or any(add.op.name == "atomic" for add in use.footprint.adds)
        return places if is_costly and len(set(map(_shares_of, places.values()))) <= _MAX_TEMPORARIES else {}

    def _split(
        self, entry: LaunchEntry, moved: Sequence[tuple[ProgramBuffer, tuple[_Ints, _Ints], tuple[ShiftedAdd, ...]]]
    ) -> LaunchEntry:
        temporaries: dict[_Shares, BufferView] = {}
        for buffer, place, adds in moved:
            if (shares := _shares_of(adds)) not in temporaries:
                temporaries[shares] = _packed(self.centres[buffer])
            self.pending.setdefault(buffer, []).append(_ShiftedShares(*place, temporaries[shares]))
        dropped = frozenset(add.op for _, _, adds in moved for add in adds)
        sums = tuple(temporaries)

        def make() -> Overload:
            return derive(simplify(_Splitting(entry.overload.prepared(), dropped).storing(sums)), entry.overload)

        overload = entry.overload.remembered(("split", dropped, sums), make)
        return trim_arguments(replace(entry, overload=overload, views=[*entry.views, *temporaries.values()]))

    def flush(self, buffers: Sequence[ProgramBuffer]) -> Iterator[LaunchEntry]:
        for buffer in buffers:
            if terms := self.pending.pop(buffer, None):
                target, lows = _hull(self.centres[buffer], [term.shift for term in terms])
                sources = list(dict.fromkeys(term.shares for term in terms))
                pattern = tuple(
                    (sources.index(shares), tuple(a - b for a, b in zip(shift, lows)), _signed(turn, shares.shape))
                    for shift, turn, shares in terms
                )
                overload = _gather(self._backend, target.dtype, target.strides[-1] == target.dtype.itemsize, pattern)
                yield LaunchEntry(overload, tuple(map(range, target.shape)), [target, *sources], [], ())


def _shares_of(adds: Sequence[ShiftedAdd]) -> _Shares:
    return tuple(share for add in adds for share in add.shares)


def _signed(turn: _Ints, shape: _Ints) -> _Ints:
    return tuple(step - extent if 2 * step > extent else step for step, extent in zip(turn, shape))


def _packed(like: BufferView) -> BufferView:
    shape, size = like.shape, like.dtype.itemsize
    strides = tuple(size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return BufferView(temporary_like(like.buffer, size * math.prod(shape)), 0, shape, strides, like.dtype)


class _Splitting(Rewriter):
    def __init__(self, source: Kernel, dropped: frozenset[Op]) -> None:
        super().__init__(source)
        self._dropped = dropped

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        return () if op in self._dropped else self.copy(op, args)

    def storing(self, sums: Sequence[_Shares]) -> Kernel:
        """With a further array for each sum."""
        kernel = self.run()
        position = [self.id("position", axis) for axis in range(len(kernel.axes))]
        for shares in sums:
            type = shares[0][0].type
            total: Value = neutral("add", type)
            for share, is_subtracted in shares:
                total = self.op("sub" if is_subtracted else "add", total, self.new(share))
            kernel.arrays.append(Memory.argument("shares", type.dtype, len(position), unit_stride=True))
            self.store(kernel.arrays[-1], position, total)
        return kernel


@functools.lru_cache(256)
def _gather(
    backend: Backend, dtype: np.dtype[Any], unit_stride: bool, pattern: tuple[tuple[int, _Ints, _Ints], ...]
) -> Overload:
    """Each of `pattern` is the number of a source, where its window starts in the target, and its turn."""
    rank, zero = len(pattern[0][1]), neutral("add", Type.of(dtype))
    kernel = Kernel("gather", [Axis.make(axis, True, None) for axis in range(rank)])
    kernel.boundscheck = False
    target = Memory.argument("target", dtype, rank, unit_stride)
    sources = [Memory.argument("shares", dtype, rank, True) for _ in {source for source, _, _ in pattern}]
    kernel.arrays = [target, *sources]
    builder = Builder(kernel)
    ids = [builder.global_id(axis) for axis in range(rank)]
    widened = [axis for axis in range(rank) if any(starts[axis] for _, starts, _ in pattern)]

    def share(source: Memory, cell: Sequence[Value], turn: _Ints) -> list[Value]:
        turned = [
            builder.op("mod", builder.op("add", index, -step), extent) if step else index
            for index, step, extent in zip(cell, turn, source.shape)
        ]
        return [builder.load(source, turned)]

    total = builder.load(target, ids)
    for number, starts, turn in pattern:
        source, cell = sources[number], [builder.op("add", index, -start) for index, start in zip(ids, starts)]
        inside = builder.bounds([cell[axis] for axis in widened], [source.shape[axis] for axis in widened])
        (value,) = builder.if_(inside, functools.partial(share, source, cell, turn), lambda: [zero])
        total = builder.op("add", total, value)
    builder.store(target, ids, total)
    return overload_of(simplify(kernel), backend)

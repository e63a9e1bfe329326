"""The entries of a record that can be part of a fused launch."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ka.compiler.fusion.bodies import FixedBody, Ints, Operand, axes_of_rank, body_of, is_joinable
from ka.dtypes import category
from ka.ir import Builder, Kernel, Memory, Type, const
from ka.launch.overloads import Overload
from ka.memory import geometry
from ka.program.effects import Effects, Use, bytes_of, effects
from ka.program.fusion.derived import overload_of
from ka.program.record import BufferView, CopyEntry, Entry, FillEntry, LaunchEntry, ProgramBuffer, Record
from ka.program.regions import Region, meets

SMALL = 1 << 18  # items that take a GPU less time than their launch does
_MAX_LAYOUTS = 64  # of one kernel: more come from a loop whose ranges keep changing, which no compile would repay


class OperandView(NamedTuple):
    """The view of a cell lists its items' elements in order, on the fewest axes, so equal cells have equal views."""

    view: BufferView
    is_cell: bool
    operand: Operand
    region: Region

    def clashes(self, other: OperandView) -> bool:
        """Whether one item might touch what another writes. The two are of one buffer."""
        if not (self.operand.writes or other.operand.writes):
            return False
        return not (self.is_cell and other.is_cell and self.view == other.view) and meets(self.region, other.region)


class Member(NamedTuple):
    entry: Entry
    launch: LaunchEntry  # that does the same
    body: FixedBody
    accesses: list[OperandView]  # for each of the body's operands


def replaces_all(use: Use) -> bool:
    """Whether nothing that its buffer held before is read or left."""
    buffer = use.view.buffer
    return not use.reads and use.covers == bytes_of(buffer.bytes_at(buffer.address, buffer.nbytes))


def element_strides(view: BufferView) -> Ints:
    size = view.dtype.itemsize >> (view.dtype.kind == "c")
    return tuple([stride // size for stride in view.strides])


class Fusibles:
    def __init__(self, record: Record) -> None:
        self._backend = record.backend
        self._movers: dict[tuple[np.dtype[Any], int], Overload] = {}
        self._bodies: dict[Overload, dict[Any, tuple[FixedBody, list[tuple[Any, ...] | None]]] | None] = {}
        self._known: dict[Entry, tuple[Effects, Member | None]] = {}
        self._dtypes: dict[ProgramBuffer, set[np.dtype[Any]]] = {}
        for entry in record.entries:
            for view in entry.views if isinstance(entry, LaunchEntry) else ():
                self._dtypes.setdefault(view.buffer, set()).add(view.dtype)

    def describe(self, entry: Entry) -> tuple[Effects, Member | None]:
        found = self._known.get(entry)
        if found is None:
            done = effects(entry)
            launch = entry if type(entry) is LaunchEntry else self._as_launch(entry)
            member = None
            if launch and not done.reports:
                member = self._member(entry, launch, done if launch is entry else effects(launch))
            found = self._known[entry] = done, member
        return found

    def _member(self, entry: Entry, launch: LaunchEntry, done: Effects) -> Member | None:
        overload, views = launch.overload, launch.views
        if overload not in self._bodies:
            joins = not overload.routine and is_joinable(overload.prepared(), self._backend.device.is_gpu)
            self._bodies[overload] = {} if joins else None
        bodies = self._bodies[overload]
        if bodies is None or launch.workgroup or not all(launch.ranges):
            return None
        key = tuple(launch.ranges), tuple([view[2:4] for view in views])
        if key not in bodies:
            if len(bodies) >= _MAX_LAYOUTS:
                return None
            bodies[key] = _body(overload, key[0], tuple([(view.shape, element_strides(view)) for view in views]))
        (body, cells), accesses = bodies[key], list[OperandView]()
        if body.has_loops and math.prod(body.shape) > SMALL:
            return None
        for operand, cell in zip(body.operands, cells):
            view = views[operand.position]
            if cell:
                view = BufferView(view.buffer, view.offset + cell[0], *cell[1:])
            region = bytes_of(view) if cell else done.uses[operand.position].region
            access = OperandView(view, bool(cell), operand, region)
            if any(other.view.buffer is view.buffer and access.clashes(other) for other in accesses):
                return None
            accesses.append(access)
        return Member(entry, launch, body, accesses)

    def _as_launch(self, entry: Entry) -> LaunchEntry | None:
        """A copy or fill of bytes, in the type that launches give them."""
        if not isinstance(entry, CopyEntry | FillEntry):
            return None
        rows = [*entry.writes, *entry.reads]
        dtypes = {dtype for row in rows for dtype in self._dtypes.get(row.buffer, ())}
        if len(dtypes) != 1 or any(row.buffer.backend is not self._backend or row.strides != (1,) for row in rows):
            return None
        (dtype,), (nbytes,) = dtypes, entry.target.shape
        size = dtype.itemsize
        if category(dtype) not in "iufc" or nbytes % size or any(row.offset % size for row in rows):
            return None
        if (dtype, len(rows)) not in self._movers:
            self._movers[dtype, len(rows)] = overload_of(_mover(dtype, len(rows) > 1), self._backend)
        views = [BufferView(row.buffer, row.offset, (nbytes // size,), (size,), dtype) for row in rows]
        return LaunchEntry(self._movers[dtype, len(rows)], (range(nbytes // size),), views, (), ())


@functools.lru_cache(256)  # the steps of a loop are optimised apart, and have most of their kernels in common
def _body(
    overload: Overload, ranges: tuple[range, ...], layouts: tuple[tuple[Ints, Ints], ...]
) -> tuple[FixedBody, list[tuple[Any, ...] | None]]:
    # The CPU's compiler finds the interior of a row by the extents that its tests name.
    body = body_of(overload.prepared(), ranges, layouts, not overload.backend.device.is_host)
    return body, [_cell(body, *pair) for pair in zip(body.operands, body.kernel.arrays)]


def _cell(body: FixedBody, operand: Operand, memory: Memory) -> tuple[Any, ...] | None:
    """Its view's offset, shape, strides and dtype."""
    if operand.place is None:
        return None
    (offset, steps), size = operand.place, memory.type.size
    shape, (strides,) = geometry.merge_axes(body.shape, [tuple([step * size for step in steps])])
    return offset * size, shape, strides, memory.type.dtype


def _mover(dtype: np.dtype[Any], copies: bool) -> Kernel:
    kernel = Kernel("copy" if copies else "fill", axes_of_rank(1))
    kernel.arrays = [Memory.argument(name, dtype, 1, True) for name in ("target", "source")[: 1 + copies]]
    builder = Builder(kernel)
    item = builder.global_id(0)
    for at in [(item, const(0)), (item, const(1))] if dtype.kind == "c" else [(item,)]:
        builder.store(kernel.arrays[0], at, builder.load(kernel.arrays[1], at) if copies else const(0, Type.of(dtype)))
    return kernel

"""Deterministic mode: the steps that stand for a launch with float atomics. See Note [Sums that ignore order].

This happens beneath every recorder, so that derivatives need not know of it. Steps name places and not memory, so they
serve both a launch and an entry of a record.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ka import cache as disk
from ka.compiler.ordering import bins
from ka.compiler.ordering.runs import RunStage, SumTable, rounding_kernel, run_kernel, stages, table_type
from ka.compiler.ordering.survey import AddSurvey, Unrepeatable, float_atomics, refuse
from ka.device import determinism, recording
from ka.errors import LaunchError
from ka.ir import F32, F64, Kernel, Scope
from ka.launch.overloads import Overload
from ka.launch.record import Launch, enqueue
from ka.memory import geometry
from ka.memory.geometry import Ints
from ka.memory.views import address_of, allocation_of, view_of

_ALIGNMENT = 256


class Place(NamedTuple):
    """An array that starts `offset` bytes from the argument at position `number`, or else in the scratch memory."""

    number: int | None
    offset: int
    shape: Ints
    strides: Ints
    dtype: np.dtype[Any]


class CopyStep(NamedTuple):
    """To the scratch memory. With no `source`, it clears that."""

    offset: int
    nbytes: int
    source: tuple[int, int] | None = None  # a position, and an offset from that argument


class LaunchStep(NamedTuple):
    overload: Overload
    places: Sequence[Place | int]  # or the position of an argument as it is
    ranges: tuple[range, ...] | None  # None for a run over the launch's own, which takes its scalars first
    scalars: tuple[int, ...] = ()


class OrderedSteps(NamedTuple):
    scratch_bytes: int
    steps: list[CopyStep | LaunchStep]


_Layout: TypeAlias = tuple[Ints, Ints, np.dtype[Any]]
_Built: TypeAlias = tuple[Overload, list[SumTable]]


class OrderedForm:
    """The kernels that stand for one overload."""

    def __init__(self, overload: Overload, survey: AddSurvey) -> None:
        self.survey, self.reread = survey, survey.reread() if len(stages(survey)) > 1 else []
        self._parent = overload.backend, overload.digest, overload.root
        wide = F64 if overload.backend.device.limits.has_float64 else F32
        self.runs = {stage: self._build(stage.value, run_kernel(survey, stage, wide)) for stage in stages(survey)}

        @cache
        def rounding(number: int, ndim: int, is_dense: bool) -> _Built:
            return self._build(f"round {ndim} {is_dense}", rounding_kernel(survey, number, ndim, is_dense, wide))

        self.rounding = rounding
        self._steps = lru_cache(256)(lambda layouts, shifts: _StepWriter(self, layouts, shifts).steps())

    def _build(self, role: str, made: tuple[Kernel, list[SumTable]]) -> _Built:
        (backend, digest, root), (kernel, tables) = self._parent, made
        writes = kernel.written_positions()
        overload = Overload(backend, disk.digest(digest, f"ordered {role} {tables}"), lambda: kernel, writes, root)
        overload.derived["prepared"], overload.is_ordered = kernel, True
        return overload, tables

    def steps(self, arrays: Sequence[Any], address: Callable[[Any], int]) -> OrderedSteps:
        """Each of `arrays` has a shape, strides and a dtype."""
        shifts = []  # copies keep their distances and their alignment
        for members in self.reread:
            addresses = [address(arrays[n]) for n in members]
            shifts += [each - (addresses[0] & -16) for each in addresses]
        return self._steps(tuple([(array.shape, array.strides, array.dtype) for array in arrays]), tuple(shifts))

    def workgroup(self, given: tuple[int, ...], ranges: Sequence[range]) -> tuple[int, ...]:
        """One for all the runs."""
        shape = tuple(map(len, ranges))
        return given or min([run.loaded().workgroup_for(shape) for run, _ in self.runs.values()], key=math.prod)


def ordered_form(overload: Overload) -> OrderedForm | None:
    """None if its launches are repeatable as they are."""
    try:
        found: OrderedForm | bool = overload.remembered("ordered form", partial(_make_form, overload))
    except Unrepeatable as refusal:
        if not determinism.only_warns():
            raise LaunchError(refusal.message, refusal.location) from None
        warnings.warn(str(refusal), stacklevel=1)
        return None
    return None if isinstance(found, bool) else found


def _make_form(overload: Overload) -> OrderedForm | bool:
    device = overload.backend.device
    if overload.is_ordered or overload.routine or device.runs_python or not float_atomics(overload.prepared()):
        return False
    survey = AddSurvey(overload.prepared(), overload.is_derivative, device.is_host, device.orders_adds)
    if not device.limits.has_atomics64 and (needy := [*survey.fixed, *survey.binned, *survey.elected]):
        refuse(survey.first_atomic(needy[0]), f"{device.limits.device} has no 64-bit atomics", "Use another device")
    return OrderedForm(overload, survey) if survey.atomics else False


class _Cells(NamedTuple):
    """The distinct scalars of an argument, each of which has a cell in its tables."""

    shape: Ints
    steps: Ints  # in cells
    first: int  # the cell of the argument's first scalar
    row: Place  # in the order of the cells


def _cells(number: int, layout: _Layout) -> _Cells:
    shape, strides, dtype = layout
    if dtype.kind == "c":
        dtype = np.dtype(dtype.char.lower())
        shape, strides = (*shape, 2), (*strides, dtype.itemsize)
    distinct = geometry.distinct(shape, strides)
    if not geometry.is_nested(distinct, strides, dtype.itemsize):  # windows that overlap lie on one evenly spaced row
        unit = math.gcd(*[step for step, n in zip(strides, distinct) if n > 1])
        low, high = geometry.span(0, shape, strides, dtype.itemsize)
        row = Place(number, low, (-((low - high) // unit),), (unit,), dtype)
        return _Cells(shape, tuple([step // unit for step in strides]), -low // unit, row)
    steps = tuple([new if old else 0 for new, old in zip(geometry.c_strides(distinct, 1), strides)])
    merged, (apart,) = geometry.merge_axes(distinct, [strides])
    return _Cells(shape, steps, 0, Place(number, 0, merged or (1,), apart or (dtype.itemsize,), dtype))


class _StepWriter:
    def __init__(self, form: OrderedForm, layouts: Sequence[_Layout], shifts: Ints) -> None:
        self._form, self._layouts, self._shifts, self._survey = form, layouts, shifts, form.survey
        self._cells = cache(lambda number: _cells(number, layouts[number]))
        self._size = 0
        self._offsets: dict[SumTable, int] = {}

    def _reserve(self, nbytes: int) -> int:
        start = self._size
        self._size += nbytes + -nbytes % _ALIGNMENT
        return start

    def _copies(self, members: Sequence[int], shifts: Sequence[int]) -> tuple[dict[int, Place], list[CopyStep]]:
        spans = {}
        for n, shift in zip(members, shifts):
            shape, strides, dtype = self._layouts[n]
            spans[n] = (shift, *geometry.span(shift, shape, strides, dtype.itemsize))
        least = min(low for _, low, _ in spans.values()) & -16
        start = self._reserve(max(high for _, _, high in spans.values()) - least) - least
        places = {n: Place(None, start + shift, *self._layouts[n]) for n, (shift, _, _) in spans.items()}
        steps = [CopyStep(start + low, high - low, (n, low - shift)) for n, (shift, low, high) in spans.items()]
        return places, [step for step in steps if step.nbytes]

    def _extent(self, table: SumTable) -> tuple[int, int]:
        """Its planes, and the cells in each."""
        if table.kind in ("count", "strayed"):
            return 1, 1
        memory = self._survey.kernel.arrays[table.number]
        planes = bins.slot_count(self._survey.binned[memory]) if table.kind == "slots" else 1
        return planes, math.prod(self._cells(table.number).row.shape)

    def _place(self, table: SumTable, is_flat: bool) -> Place:
        dtype = table_type(table, self._survey.kernel.arrays[table.number].type).dtype
        whole = SumTable("slots", table.number) if table.kind == "slot" else table
        (planes, count), size, offset = self._extent(whole), dtype.itemsize, self._offsets[whole]
        if is_flat or table.kind in ("count", "strayed"):
            return Place(None, offset + (table.kind == "slot") * table.word * count * size, (count,), (size,), dtype)
        shape, steps, first, _ = self._cells(table.number)
        if table.kind == "slots":
            shape, steps = (planes, *shape), (count, *steps)
        return Place(None, offset + first * size, shape, tuple([step * size for step in steps]), dtype)

    def steps(self) -> OrderedSteps:
        form, arrays = self._form, self._survey.kernel.arrays
        tables = dict.fromkeys(table for _, tables in form.runs.values() for table in tables)
        sizes = {t: math.prod(self._extent(t)) * table_type(t, arrays[t.number].type).size for t in tables}
        self._offsets = {table: self._reserve(size) for table, size in sizes.items() if table.kind != "best"}
        steps: list[CopyStep | LaunchStep] = [CopyStep(0, self._size)] if self._size else []
        best: dict[int, Place] = {}
        for number in [table.number for table in tables if table.kind == "best"]:
            places, copies = self._copies([number], [0])
            best, steps = best | places, [*steps, *copies]
        shifts = iter(self._shifts)
        stand_ins = [self._copies(members, [next(shifts) for _ in members]) for members in form.reread]
        for stage, (overload, own) in form.runs.items():
            given: dict[int, Place | int] = dict(enumerate(range(len(arrays))))
            for places, copies in stand_ins if stage is not RunStage.REAL else ():
                given.update(places)
                steps += copies
            extras = [best[table.number] if table.kind == "best" else self._place(table, False) for table in own]
            steps.append(LaunchStep(overload, [*given.values(), *extras], None, (0,) * (stage is not RunStage.REAL)))
            if stage is not RunStage.REAL:
                steps += [CopyStep(self._offsets[t], sizes[t]) for t in own if t.kind == "slots" and sizes[t]]
        for memory in [*self._survey.binned, *self._survey.fixed]:
            if memory.scope is Scope.GLOBAL:
                steps.append(self._rounding(arrays.index(memory)))
        return OrderedSteps(max(self._size, 1), steps)

    def _rounding(self, number: int) -> LaunchStep:
        row = self._cells(number).row
        overload, tables = self._form.rounding(number, len(row.shape), row.strides[-1] == row.dtype.itemsize)
        return LaunchStep(overload, [row, *[self._place(t, True) for t in tables]], (range(math.prod(row.shape)),))


def enqueue_ordered(launch: Launch) -> bool:
    """False, with nothing done, if the launch is repeatable as it is."""
    _, queue, ranges, arrays, scalars, workgroup = launch
    if not all(ranges) or (form := ordered_form(launch.overload)) is None:
        return False
    (nbytes, steps), workgroup = form.steps(arrays, address_of), form.workgroup(workgroup, ranges)
    if len(steps) == 1 and isinstance(steps[0], LaunchStep):
        enqueue(launch._replace(overload=steps[0].overload, workgroup=workgroup))
        return True
    with recording.untraced():
        scratch = launch.backend.empty(nbytes, np.uint8)
        home, start = allocation_of(scratch), address_of(scratch)
        for step in steps:
            if isinstance(step, LaunchStep):
                views = [
                    arrays[at] if isinstance(at, int) else view_of(scratch if at[0] is None else arrays[at[0]], *at[1:])
                    for at in step.places
                ]
                if step.ranges:
                    enqueue(Launch(step.overload, queue, step.ranges, views, ()))
                else:
                    enqueue(Launch(step.overload, queue, ranges, views, [*scalars, *step.scalars], workgroup))
            elif step.source:
                source, offset = arrays[step.source[0]], step.source[1]
                queue.copy(home, start + step.offset, allocation_of(source), address_of(source) + offset, step.nbytes)
            else:
                queue.clear(home, start + step.offset, step.nbytes)
    return True

"""Computes a temporary array's elements where they are read, if that costs less than storing them.

So a reduction takes in what produces its operand, and a backward pass computes the forward values again.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ka.compiler.analysis.costs import cost
from ka.compiler.fusion.bodies import Ints, is_joinable
from ka.compiler.fusion.formulas import CellFormula, Substitution, count_loads, formula_of, substitute
from ka.ir import Value
from ka.launch.overloads import Overload
from ka.memory import geometry
from ka.program.effects import Use
from ka.program.fusion.derived import overload_of
from ka.program.fusion.launches import MAX_KERNELS, cell_strides
from ka.program.fusion.members import Fusibles, Member, element_strides, replaces_all
from ka.program.record import BufferView, CopyEntry, Entry, FillEntry, LaunchEntry, ProgramBuffer, Record

_MAX_LOADS = 9  # of each element, by one launch
_MAX_OPS, _MAX_ARRAYS = 1200, 24  # that one launch may gain
_CACHED_ITEMS = 1 << 17


class _Consumer(NamedTuple):
    launch: LaunchEntry
    position: int  # among its views
    inputs: list[BufferView]  # of the formula, laid out as that view is
    loads: float  # by the whole launch
    sites: int  # loads in its code


@dataclass(eq=False)
class _Temporary:
    """One of a producer's cells, and all that reads it."""

    producer: Member
    cell: BufferView
    formula: CellFormula
    inputs: list[BufferView]
    versions: list[int]  # of the inputs' buffers
    readings: list[_Consumer] = field(default_factory=list)
    is_needed: bool = False  # in memory


def recompute(record: Record, members: Fusibles) -> Record:
    """Producers stay in the record, with stores that nothing reads. Returns `record` itself if nothing is gained."""
    chosen: dict[Entry, list[tuple[_Temporary, _Consumer]]] = {}
    for temporaries in _find_temporaries(record, members):
        candidates = [each for each in temporaries if each.readings and not each.is_needed]
        if candidates and candidates[0].producer.entry not in chosen:
            is_host = record.backend.device.is_host
            cheap = [each for each in candidates if _gain([each], is_host) > 0]
            best = max([], cheap, candidates, key=lambda some: _gain(some, is_host))
            pairs = [(each, reading) for each in best for reading in each.readings]
            grown = {reading.launch: list(chosen.get(reading.launch, ())) for _, reading in pairs}
            for pair in pairs:
                grown[pair[1].launch].append(pair)
            if all(map(_fits, grown.values())):
                chosen.update(grown.items())
    made: dict[Any, Overload] = {}
    entries = [_with_formulas(chosen[entry], made) if entry in chosen else entry for entry in record.entries]
    return replace(record, entries=entries) if chosen else record


def _find_temporaries(record: Record, members: Fusibles) -> list[list[_Temporary]]:
    """For each producer, in order."""
    seen, formula_at = {*record.inputs, *record.outputs}, functools.cache(formula_of)
    loads_at = functools.cache(_loads)
    versions: Counter[ProgramBuffer] = Counter()
    current: dict[ProgramBuffer, _Temporary] = {}
    found = []
    for entry in record.entries:
        (uses, reports), member = members.describe(entry)
        if not isinstance(entry, LaunchEntry | CopyEntry | FillEntry):  # it may change what it does not name
            current.clear()
        before = [versions[access.view.buffer] for access in member.accesses] if member else []
        versions.update([use.view.buffer for use in uses if use.writes])
        for position, use in enumerate(uses):
            if (temporary := current.get(use.view.buffer)) and not temporary.is_needed and not replaces_all(use):
                is_fresh = temporary.versions == [versions[view.buffer] for view in temporary.inputs]
                if type(entry) is LaunchEntry and is_fresh and not (reports or use.writes or entry.overload.routine):
                    reading = _reading(temporary, entry, position, use, loads_at)
                    temporary.readings += [reading] if reading else []
                    temporary.is_needed = use.reads and not reading
                else:
                    temporary.is_needed = use.reads or use.writes
        for use in uses:
            if use.writes:
                current.pop(use.view.buffer, None)
        if member:
            own, buffers = [], [access.view.buffer for access in member.accesses]
            for n, (view, _, operand, _) in enumerate(member.accesses):
                if operand.overwrites and view.buffer not in seen and buffers.count(view.buffer) == 1:
                    if formula := formula_at(member.body, n):
                        inputs = [member.accesses[at].view for at in formula.inputs]
                        own.append(_Temporary(member, view, formula, inputs, [before[at] for at in formula.inputs]))
                        current[view.buffer] = own[-1]
            found.append(own)
    return found


def _reading(temporary: _Temporary, launch: LaunchEntry, position: int, use: Use, loads_at: Any) -> _Consumer | None:
    cell, view, kernel = temporary.cell, use.view, launch.overload.prepared()
    if (
        not use.reads
        or view.dtype != cell.dtype
        or kernel.fastmath != temporary.formula.kernel.fastmath
        or any(position in positions for positions in kernel.overlaps)
    ):
        return None
    shape = temporary.producer.body.shape
    layouts = tuple([cell_strides(each, shape) for each in (cell, *temporary.inputs)])
    placed = _compose(view.offset - cell.offset, view.shape, view.strides, shape, layouts)
    if placed is None:
        return None
    inputs = [
        BufferView(each.buffer, each.offset + offset, view.shape, strides, each.dtype)
        for each, (offset, strides) in zip(temporary.inputs, placed)
    ]
    for axis, (extent, stride) in enumerate(zip(view.shape, view.strides)):  # neighbours must stay neighbours
        if extent > 1 and abs(stride) == view.dtype.itemsize:
            if any(abs(each.strides[axis]) > each.dtype.itemsize for each in inputs):
                return None
    numbers = tuple([n if isinstance(n, int) else None for n in launch.scalars])
    counts = loads_at(launch.overload, launch.ranges, tuple([each.shape for each in launch.views]), numbers)[position]
    loads, size = sum(counts) * math.prod(map(len, launch.ranges)), math.prod(view.shape)
    if max(counts, default=0) > 1 and loads < 2.1 * size:  # the count takes a short last chunk for a whole one
        loads = min(loads, size)
    return _Consumer(launch, position, inputs, loads, len(counts))


def _loads(
    overload: Overload, ranges: Sequence[range], shapes: Sequence[Ints], scalars: Sequence[int | None]
) -> list[list[float]]:
    kernel = overload.prepared()
    numbers: dict[Value, int] = {name: n for name, n in zip(kernel.scalars, scalars) if n is not None}
    for axis, ids in zip(kernel.axes, ranges):
        numbers.update(zip(axis, (len(ids), ids.start, ids.step)))
    for array, shape in zip(kernel.arrays, shapes):
        numbers.update(zip(array.shape, shape))
    counts = count_loads(kernel, numbers)
    return [counts.get(array, []) for array in kernel.arrays]


@functools.lru_cache(1024)
def _compose(
    offset: int, extents: Ints, strides: Ints, shape: Ints, layouts: tuple[Ints, ...]
) -> list[tuple[int, Ints]] | None:
    """A view into the first of some layouts of one `shape`, as an offset and strides into each of the others."""
    shape, (own, *others) = geometry.fewest_axes(shape, layouts)
    if any(stride <= 0 for stride in own):
        return None

    def position(distance: int) -> list[int] | None:
        digits, left = [], abs(distance)
        for stride in own:
            digit, left = divmod(left, stride)
            digits.append(-digit if distance < 0 else digit)
        return None if left else digits

    wanted = [offset, *[stride if extent > 1 else 0 for extent, stride in zip(extents, strides)]]
    moves = [digits for distance in wanted if (digits := position(distance)) is not None]
    if len(moves) < len(wanted):
        return None
    for axis, size in enumerate(shape):
        low, high = geometry.span(moves[0][axis], extents, tuple([move[axis] for move in moves[1:]]), 1)
        if low < 0 or high > size:
            return None
    rows = [[sum(digit * stride for digit, stride in zip(move, other)) for move in moves] for other in others]
    return [(row[0], tuple(row[1:])) for row in rows]


def _bytes(view: BufferView) -> int:
    return view.dtype.itemsize * math.prod([extent for extent, stride in zip(view.shape, view.strides) if stride])


def _gain(temporaries: Sequence[_Temporary], is_host: bool) -> float:
    """The time saved if none of these, which have one producer, is stored. The unit is an addition."""
    if not temporaries:
        return 0
    producer = temporaries[0].producer
    items = math.prod(producer.body.shape)
    byte, launch = (4 if items > _CACHED_ITEMS else 0.75, 4e3) if is_host else (8, 5e7)
    gain = byte * sum(_bytes(each.cell) for each in temporaries)
    if len(temporaries) == sum(access.operand.writes for access in producer.accesses):
        gain += launch + items * producer.body.cost
        gain += byte * sum(_bytes(access.view) for access in producer.accesses if access.operand.reads)
    by_launch: dict[LaunchEntry, list[tuple[_Temporary, _Consumer]]] = {}
    for each in temporaries:
        for reading in each.readings:
            by_launch.setdefault(reading.launch, []).append((each, reading))
    for reader, pairs in by_launch.items():
        work: dict[Any, float] = {}  # readings of one layout share what their formulas have in common
        for each, reading in pairs:
            if reading.loads > _MAX_LOADS * items and (each.formula.cost or len(each.inputs) > 1):
                return -math.inf
            layout = reader.views[reading.position][1:4]
            work.update({(op, layout): cost(op) * reading.loads for op in each.formula.ops})
            work.update(dict.fromkeys(reading.inputs, reading.loads))
            gain += reading.loads
        old = {each.cell.buffer: _bytes(reader.views[reading.position]) for each, reading in pairs}
        new = {view.buffer: _bytes(view) for _, reading in pairs for view in reading.inputs}
        for view in reader.views:
            new.pop(view.buffer, None)
        # A GPU's reduction computes while it waits for memory.
        hidden = 0 if is_host or is_joinable(reader.overload.prepared(), True) else byte * sum(new.values())
        gain += byte * (sum(old.values()) - sum(new.values())) - max(sum(work.values()) - hidden, 0)
    return gain


def _fits(pairs: Sequence[tuple[_Temporary, _Consumer]]) -> bool:
    ops = sum(len(each.formula.ops) * reading.sites for each, reading in pairs)
    return ops <= _MAX_OPS and len({view for _, reading in pairs for view in reading.inputs}) <= _MAX_ARRAYS


def _with_formulas(pairs: Sequence[tuple[_Temporary, _Consumer]], made: dict[Any, Overload]) -> LaunchEntry:
    launch = pairs[0][1].launch
    views: dict[BufferView, int] = {}
    first_scalars: dict[Entry, int] = {}
    scalars: list[Any] = []
    extents: list[int] = []
    substitutions = []
    for each, reading in pairs:
        if each.producer.entry not in first_scalars:
            first_scalars[each.producer.entry] = len(scalars)
            scalars += each.producer.launch.scalars
        inputs = tuple([views.setdefault(view, len(views)) for view in reading.inputs])
        extents += () if inputs else launch.views[reading.position].shape
        substitutions.append(Substitution(reading.position, each.formula, inputs, first_scalars[each.producer.entry]))
    strides = tuple(map(element_strides, views))
    key = launch.overload, strides, *substitutions
    if key not in made:
        if len(made) >= MAX_KERNELS:
            return launch
        kernel = substitute(launch.overload.prepared(), substitutions, strides)
        made[key] = overload_of(kernel, launch.overload.backend)
    gone = {each.position for each in substitutions}
    kept = [view for n, view in enumerate(launch.views) if n not in gone]
    return replace(launch, overload=made[key], views=[*kept, *views], scalars=[*launch.scalars, *scalars, *extents])

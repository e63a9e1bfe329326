"""A whole recording, ready to replay: segments of device work, with host steps between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from ka.abi.contract import Allocation
from ka.dtypes import NumPyFloat
from ka.errors import Error, LaunchError
from ka.location import Location
from ka.memory.arrays import DTYPES, Array
from ka.memory.backends import Backend
from ka.memory.interop.foreign import Irregular, as_array
from ka.memory.views import (
    address_of,
    allocation_of,
    array_at,
    assign_to,
    current_queue,
    default_queue,
    span_of,
)
from ka.program.inputs import BufferSource, MemoryMap, space_of
from ka.program.numbers import NumberTrace, Stage, is_traceable
from ka.program.record import BufferView, Entry, LaunchEntry, Parameter, ProgramBuffer, Record
from ka.program.replay import Replay, stop_of
from ka.tracebacks import line_of
from ka.tracked import example

Instruction = tuple[CodeType, int]  # finding its line takes time that grows with the function
Places = dict[ProgramBuffer, tuple[Allocation, int]]  # each buffer's memory, and the address that its views count from


class ArrayRecipe(NamedTuple):
    """An array that Python gets."""

    view: BufferView
    is_writable: bool
    convert: Callable[[Array], Any] | None

    def make(self, places: Places) -> Any:
        buffer, offset, shape, strides, dtype = self.view
        allocation, address = places[buffer]
        array = array_at(buffer.backend, allocation, address + offset, shape, strides, dtype, self.is_writable)
        return array if self.convert is None else self.convert(array)


class Returned(NamedTuple):
    """An array that a host step gave. It lay in `view` if the recording knew its memory, and else began a buffer."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    backend: Backend
    view: BufferView | None
    source: BufferSource | None


class StepResults(list[Any]):
    """The numbers and arrays that a host step gave, and what its caller needs beside them to do without the step."""

    rest: Any = None


class RunState(NamedTuple):
    """How far a replay has come."""

    places: Places
    inputs: list[Sequence[Any]]  # the numbers of each stage
    results: list[Sequence[Any]]  # of each host step, if the program has branches


class Diverged(Exception):
    """The latest host step gave a number for which the recording does not stand. See Note [Catching up]."""

    def __init__(self, state: RunState) -> None:
        self.state = state


def take_state(error: BaseException) -> RunState | None:
    """That of the replay which raised it."""
    state: RunState | None = vars(error).pop("_run_state", None)
    return state


@dataclass(eq=False)
class HostStep:
    function: Callable[[list[Any], Any], Sequence[Any]]
    given: list[Any]  # recipes and numbers
    location: Location | None
    is_wait: bool
    results: list[Returned | type] = field(default_factory=list)
    live: list[ProgramBuffer] | None = None  # those that Python had, if a replay can be caught up with here
    is_assignment: bool = False  # of its second array to its first

    @property
    def views(self) -> list[BufferView]:
        known = [result.view for result in self.results if isinstance(result, Returned) and result.view]
        return [*[each.view for each in self.given if type(each) is ArrayRecipe], *known]

    @property
    def writes(self) -> list[BufferView]:
        return self.views[:1] if self.is_assignment else self.views

    @property
    def bound(self) -> list[ProgramBuffer]:
        """The buffers that its results begin."""
        return [each.source.buffer for each in self.results if isinstance(each, Returned) and each.source]

    def run(self, places: Places, numbers: Sequence[Any], context: Any) -> tuple[Sequence[Any], list[Any]]:
        """Binds the arrays that it gives. Returns its results, and the numbers among them."""
        values = _made(self.given, places, numbers)
        results = self.function(values, context)
        if len(results) != len(self.results):
            raise self._changed(f"{len(self.results)} numbers and arrays", f"{len(results)}")
        found, others = [], [value for value in values if isinstance(value, Array | np.ndarray)]
        for result, before in zip(results, self.results):
            if isinstance(before, Returned):
                self._bind(result, before, places, others)
                others.append(result)
            elif type(example(result)) is before:
                found.append(result)
            elif _holds(before, result):
                found.append(before(result))
            elif self.live is not None and is_traceable(result):  # with which the next stage diverges
                found.append(result)
            else:
                raise self._changed(f"a {before.__name__}", f"a {type(result).__name__}")
        return results, found

    def _bind(self, result: Any, before: Returned, places: Places, others: Sequence[Any]) -> None:
        shape, strides, dtype, backend, view, source = before
        array = as_array(result)
        if array is None or (array.shape, DTYPES[array.dtype], array.backend) != (shape, DTYPES[dtype], backend):
            now = f"a {type(result).__name__}" if array is None else _described(array.shape, array.dtype, array.backend)
            raise self._changed(_described(shape, dtype, backend), now)
        if view and (address_of(array), array.strides) != (places[view.buffer][1] + view.offset, strides):
            raise self._changed("a view of an array that the jitted function has", "other memory")
        if source:
            buffer, (low, high) = source.buffer, span_of(array)
            spans = [span_of(other) for other in map(as_array, others) if other is not None]
            is_unlike = array.strides != strides or isinstance(array, Irregular)
            if is_unlike or any(start < high and low < end for start, end in spans):
                allocation = _allocate(buffer)
                copy = array_at(backend, allocation, allocation.address + source.lead, shape, strides, dtype)
                assign_to(copy, array)
                array = copy
            places[buffer] = allocation_of(array), address_of(array) - source.lead

    def _changed(self, before: str, now: str) -> LaunchError:
        return LaunchError(
            f"a function marked with ka.eager gave {before} when this call was recorded, but now gives {now}. It "
            "must return numbers and arrays of the same types and shapes each time.",
            self.location,
        )


def _holds(cls: type, number: Any) -> bool:
    """As a float holds the 0 that `max(0, x)` may give."""
    try:
        return isinstance(number, int | float | np.integer | NumPyFloat) and bool(cls(number) == number)
    except (ValueError, OverflowError):
        return False


def _described(shape: tuple[int, ...], dtype: np.dtype[Any], backend: Backend) -> str:
    return f"an array of {dtype} and shape {shape} on {backend.name}"


def _allocate(buffer: ProgramBuffer) -> Allocation:
    return default_queue(buffer.backend).owner.allocate(buffer.nbytes)


def _made(recipes: Sequence[Any], places: Places, numbers: Sequence[Any]) -> list[Any]:
    return [
        each.make(places) if type(each) is ArrayRecipe else numbers[each.position] if type(each) is Parameter else each
        for each in recipes
    ]


def views_of(entry: Entry | HostStep) -> Sequence[BufferView]:
    return entry.views if isinstance(entry, LaunchEntry | HostStep) else (*entry.writes, *entry.reads)


class Work(NamedTuple):
    """What a recorder saw, in order. Numbers are as the function had them."""

    entries: list[Entry | HostStep]
    lines: list[Instruction | None]  # the user's, for each entry
    sources: list[BufferSource]
    seen: list[Any]  # recipes and numbers
    memory: MemoryMap
    trace: NumberTrace

    def line(self, position: int) -> Location | None:
        if (instruction := self.lines[position]) is None:
            return None
        code, offset = instruction
        number = next(line for start, end, line in code.co_lines() if start <= offset < end)
        return line_of(code.co_filename, number or code.co_firstlineno, code.co_name)


class _Numbers:
    """Those that one stage computes."""

    def __init__(self, trace: NumberTrace) -> None:
        self.wanted: list[Any] = []
        self._trace, self._parameters = trace, dict[int, Parameter]()

    def replaced(self, value: Any) -> Any:
        if type(value) is ArrayRecipe or not self._trace.varies(value):
            return example(value)
        if id(value) not in self._parameters:
            self._parameters[id(value)] = Parameter(len(self.wanted))
            self.wanted.append(value)
        return self._parameters[id(value)]


class _Segment:
    def __init__(self, record: Record, has_streams: bool) -> None:
        self.record = record
        self._replay = Replay(self.record)
        self._queue_of = default_queue if has_streams else current_queue  # the default one is ordered with all others

    def run(self, places: Places, numbers: Sequence[Any]) -> None:
        record = self.record
        allocations, addresses = zip(*map(places.__getitem__, record.inputs)) if record.inputs else ((), ())
        made: list[Allocation] = []
        try:
            made = self._replay.run(allocations, numbers, self._queue_of(record.backend), addresses)
        except Error as error:
            made = stop.outputs if (stop := stop_of(error)) else []
            raise
        finally:
            for buffer, allocation in zip(record.outputs, made):
                places[buffer] = allocation, allocation.address


class _Part(NamedTuple):
    """From one host step up to and with the next."""

    segments: list[_Segment]
    blank: list[ProgramBuffer]  # that Python gets before anything has written them
    step: HostStep | None
    dead: list[ProgramBuffer]


class _Plan(NamedTuple):
    parts: list[_Part]
    stages: list[Stage]
    seen: list[Any]


class Program:
    """Optimises and compiles its segments when they are first wanted."""

    def __init__(
        self,
        work: Work,
        written: list[int],
        has_streams: bool,
        is_replayable: bool,
        branches: dict[int, Location | None] | None = None,
    ) -> None:
        self.work = work
        self.branches = branches or {}  # the stages with numbers whose values Python needed, and where it did
        self.written = written  # positions among the arguments' arrays
        self.is_replayable = is_replayable  # else the function itself must run
        self.has_streams = has_streams
        self._carried: dict[int, set[ProgramBuffer]] = {}
        memory = work.memory
        self._fixed: Places = {buffer: (kept, kept.address) for buffer, kept in memory.fixed.items()}
        self._outside = [buffer for buffer in memory.fixed if buffer not in memory.digests]
        self._tables = [(table, table.owner()) for table in memory.tables.values()]

    @property
    def records(self) -> list[Record]:
        return [segment.record for part in self._plan.parts for segment in part.segments]

    def segment(self, record: Record) -> Any:
        """What runs a record. A program that is being differentiated has its own."""
        return _Segment(self._optimise(record), self.has_streams)

    @cached_property
    def _optimise(self) -> Callable[[Record], Record]:
        from ka.program.passes.pipeline import optimiser

        return optimiser()

    def stages(self, wanted: list[list[Any]]) -> list[Stage]:
        return self.work.trace.compile(*wanted)

    def _split(self) -> tuple[list[list[Any]], list[_Numbers], list[Any]]:
        """Each run is a host step, or entries of one backend. The numbers that vary become parameters."""
        entries, _, _, seen, _, trace = self.work
        stages = [_Numbers(trace)]
        runs: list[list[Any]] = []
        for entry in entries:
            if isinstance(entry, HostStep):
                given = list(map(stages[-1].replaced, entry.given))
                runs.append([replace(entry, given=given, live=entry.live if len(stages) in self.branches else None)])
                stages.append(_Numbers(trace))
                continue
            if isinstance(entry, LaunchEntry):
                scalars = list(map(stages[-1].replaced, entry.scalars))
                starts_step = entry.starts_step
                entry = LaunchEntry(entry.overload, entry.ranges, entry.views, scalars, entry.workgroup)
                entry.starts_step = starts_step
            if not runs or isinstance(runs[-1][0], HostStep) or _backend_of(runs[-1][0]) is not _backend_of(entry):
                runs.append([])
            runs[-1].append(entry)
        return runs, stages, list(map(stages[-1].replaced, seen))

    @cached_property
    def _plan(self) -> _Plan:
        runs, stages, seen = self._split()
        sources = self.work.sources
        used = [dict.fromkeys(view.buffer for entry in run for view in views_of(entry)) for run in runs]
        met: set[ProgramBuffer] = set()
        for run, buffers in zip(runs, used) if self.branches else ():
            met.update(buffers)
            if isinstance(run[0], HostStep):
                buffers.update(dict.fromkeys(each for each in run[0].live or () if each in met))
                met.update(run[0].bound)
        used.append(dict.fromkeys(each.view.buffer for each in seen if type(each) is ArrayRecipe))
        last = {buffer: n for n, buffers in enumerate(used) for buffer in buffers}
        bound = dict.fromkeys([*self._fixed, *[source.buffer for source in sources]])
        parts, segments, dead = [], list[_Segment](), list[ProgramBuffer]()
        for n, (run, buffers) in enumerate(itertools.zip_longest(runs, used)):
            inputs = [buffer for buffer in buffers if buffer in bound]
            new = [buffer for buffer in buffers if buffer not in bound]
            if run and not isinstance(run[0], HostStep):
                new = [buffer for buffer in new if last[buffer] > n]
                segments.append(self.segment(Record(_backend_of(run[0]), run, inputs, new)))
                dead += [buffer for buffer in inputs if last[buffer] == n]
            else:
                step = run[0] if run else None
                dead += [buffer for buffer in buffers if last[buffer] == n]
                parts.append(_Part(segments, new, step, dead))
                segments, dead = [], []
                new = new + (step.bound if step else [])
            bound.update(dict.fromkeys(new))
        vars(self).pop("_optimise", None)  # with its templates
        return _Plan(parts, self.stages([stage.wanted for stage in stages]), seen)

    def holds(self, numbers: Sequence[Any]) -> bool:
        """Whether the guards on the arguments' numbers hold."""
        return self._plan.stages[0](numbers, {}) is not None

    def run(self, arrays: Sequence[Array], numbers: Sequence[Any], context: Any = None) -> list[Any] | None:
        """The arrays and numbers that are seen. None, before any work, if the recording does not stand for these."""
        kept: dict[str, Any] = {}
        values = self._plan.stages[0](numbers, kept)
        if values is None or ((self._outside or self._tables) and not self._stands(arrays)):
            return None
        places = self._fixed.copy()
        for buffer, position, lead in self.work.sources:
            array = arrays[position]
            places[buffer] = allocation_of(array), address_of(array) - lead
        return self._run_from(RunState(places, [numbers], []), values, kept, context)

    def take_over(self, arrays: Sequence[Array], state: RunState, places: Places, context: Any) -> list[Any] | None:
        """Go on from where another program diverged, with its memory in `places`. None if this one would have too."""
        stages, kept, values = self._plan.stages, dict[str, Any](), None
        for stage, inputs in zip(stages, state.inputs):
            if (values := stage(inputs, kept)) is None:
                return None
        places |= self._fixed
        for buffer, position, lead in self.work.sources:
            places[buffer] = allocation_of(arrays[position]), address_of(arrays[position]) - lead
        if values is None or not (self._stands(arrays) and self._needed(len(state.results)) <= places.keys()):
            return None
        return self._run_from(state._replace(places=places), values, kept, context)

    def _needed(self, stage: int) -> set[ProgramBuffer]:
        """The buffers that are made before this stage, and used in it or later."""
        if stage not in self._carried:
            parts, made = self._plan.parts[:stage], set[ProgramBuffer]()
            for segments, blank, step, _ in parts:
                made.update(blank, *[segment.record.outputs for segment in segments])
                made.update(step.bound if step else ())
            later = self._plan.parts[stage:]
            self._carried[stage] = made.intersection(itertools.chain(*[part.dead for part in later]))
        return self._carried[stage]

    def _run_from(self, state: RunState, values: Any, kept: dict[str, Any], context: Any) -> list[Any]:
        (parts, stages, seen), (places, inputs, results) = self._plan, state
        try:
            for segments, blank, step, dead in parts[len(results) :] if results else parts:
                for segment in segments:
                    segment.run(places, values)
                for buffer in blank:
                    places[buffer] = (allocation := _allocate(buffer)), allocation.address
                if step:
                    given, numbers = step.run(places, values, context)
                    inputs.append(numbers)
                    if self.branches:
                        results.append(given)
                    if (values := stages[len(inputs) - 1](numbers, kept)) is None:
                        break
                    for buffer in dead:
                        places.pop(buffer, None)
            else:
                return _made(seen, places, values)
        except Exception as error:
            vars(error)["_run_state"] = state
            raise
        if len(results) in self.branches:
            raise Diverged(state)
        raise LaunchError(
            "a number that the host got here has a value that the rest of the recorded call cannot take. Move the code "
            "that uses it into a function marked with ka.eager.",
            step.location if step else None,
        )

    def _stands(self, arrays: Sequence[Array]) -> bool:
        """Whether the memory that the recording keeps is still as it was, and is apart from the arguments."""
        for buffer, array in itertools.product(self._outside, arrays):
            low, high = span_of(array)
            if low < buffer.address + buffer.nbytes and buffer.address < high:
                if space_of(buffer.backend) is space_of(array.backend):
                    return False
        return all(table.is_unchanged() for table, _ in self._tables)


def _backend_of(entry: Entry) -> Backend:
    return entry.overload.backend if isinstance(entry, LaunchEntry) else entry.writes[0].buffer.backend

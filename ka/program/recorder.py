"""Watches a function run eagerly, beneath any tracers, and keeps its work as a program.

Note [Nothing goes unseen]
Whatever reads or changes memory reaches this recorder as a launch, a command, an assignment or a host step, or else is
refused. Work on several streams is kept in the order in which it was given, which is always one of its valid orders.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from opcode import opname
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ka import trees
from ka.abi.contract import Allocation
from ka.device import devices, queues, recording
from ka.device.commands import Clear, Command, Copy, Order, Transfer, Upload
from ka.device.queues import Queue
from ka.device.recording import Recorder, Watchlist, under
from ka.dtypes import BYTE
from ka.errors import Error, LaunchError
from ka.launch.record import Launch, enqueue, submit
from ka.location import Location
from ka.memory.arrays import Array
from ka.memory.backends import Backend
from ka.memory.interop.foreign import Borrowed, Irregular, as_array, borrow
from ka.memory.staging import send_staged
from ka.memory.views import (
    allocation_of,
    as_numpy,
    assign_to,
    backend_of,
    is_contiguous,
    is_writable,
    layout_of,
    span_of,
)
from ka.program import assignments
from ka.program.branches import CatchUp
from ka.program.inputs import MemoryMap, bytes_of, owner_of
from ka.program.numbers import NumberTrace
from ka.program.numpy_scratch import NumPyScratch
from ka.program.record import CopyEntry, Entry, FillEntry, LaunchEntry, ProgramBuffer
from ka.program.segments import ArrayRecipe, HostStep, Instruction, Program, Returned, StepResults, Work
from ka.program.stand_ins import NumPyStandIn, as_numpy_result, numpy_form, plain, stand_in
from ka.tracebacks import calling_line, is_own
from ka.tracked import RuntimeNumber, Tracked, example, primal

_T = TypeVar("_T")

_is_own = lru_cache(maxsize=1024)(lambda module: is_own(str(module)))
_MAX_LIVE = 256  # buffers that a replay keeps at a branch
_EAGER = "Move it into a function marked with ka.eager, whose Python runs at every call."


def current() -> ProgramRecorder | None:
    recorder = recording.compiler()
    return recorder if isinstance(recorder, ProgramRecorder) else None


class ProgramRecorder(Recorder):
    compiles = True

    def __init__(self, arrays: Sequence[Array], trace: NumberTrace, catch_up: CatchUp | None = None) -> None:
        self.catch_up = catch_up  # until it has been caught up with
        self._steps: list[HostStep] = []
        self._made = weakref.WeakValueDictionary[int, Allocation]()  # by stamp
        self._results = weakref.WeakValueDictionary[ProgramBuffer, Allocation]()
        self._can_catch_up = True
        self._arrays, self._trace = arrays, trace
        self._entries: list[Entry | HostStep] = []
        self._lines: list[Instruction | None] = []
        self._segment_start = 0
        self._is_between_steps = False
        self.scratch = NumPyScratch(lambda: current() is not None)
        self._memory = MemoryMap(self._add, self.scratch.follow)
        self.began = self._memory.began
        self._sources = self._memory.bind(arrays, True)
        self._argument_buffers = {source.buffer for source in self._sources}
        self._watchlist = Watchlist(self)
        self._thread: int | None = None  # while the function runs, but not during a host step
        self._has_streams = False
        self._last_queue: Queue | None = None
        self._refusal: LaunchError | None = None  # stands even if the function catches it

    def run(self, work: Callable[[], _T]) -> _T:
        self.below, self._queues = recording.thread.recorder, dict(queues.thread.queues)
        try:
            for array in self._arrays:
                self._watchlist.add(allocation_of(array))
            self._switch(True)
            with under(self), self.scratch.watching():
                return work()
        except BaseException:
            self._trace.close()
            raise
        finally:
            self._switch(False)
            self._watchlist.clear()

    def _switch(self, is_open: bool) -> None:
        self._thread = threading.get_ident() if is_open else None
        recording.thread.watching = 0
        recording.enrol(self, recording.opened, is_open)
        recording.enrol(self, recording.watching, is_open)
        recording.thread.watching = int(is_open)  # too few is safe

    def finish(self, seen: Sequence[Any]) -> Program:
        """`seen` are the arrays and numbers that Python has after the call."""
        memory = self._memory
        try:
            if self._refusal and self.compiles:
                raise self._refusal
            with under(None):
                recipes = [self._recipe(each, is_new=True) for each in seen]
            given_away = {id(owner_of(array)) for array in map(_array_or_none, seen) if array is not None}
            memory.tables = {
                place: table
                for place, table in memory.tables.items()
                if (owner := table.owner()) is not None and id(owner) not in given_away and table.is_unchanged()
            }
            memory.adopted = [each for each in memory.adopted if id(each.owner()) not in given_away]
            work = Work(self._entries, self._lines, self._sources, recipes, memory, self._trace)
            return Program(work, self._written(), self._has_streams, self.compiles, self._branches())
        finally:
            self._trace.close()
            memory.close()

    def _written(self) -> list[int]:
        changed = {view.buffer for entry in self._entries for view in entry.writes}
        return [n for n, array in enumerate(self._arrays) if self._memory.find(array) in changed]

    def _branches(self) -> dict[int, Location | None]:
        """The stages after the first that have guards. A test that an int fits is none."""
        found: dict[int, Location | None] = {}
        for expression, location in self._trace.guards:
            limits = [limit for test in expression.operands for limit in getattr(test, "operands", ())]
            is_range_test = any(type(limit) is int and abs(limit) == 1 << 63 for limit in limits)
            if expression.stage and not is_range_test:
                found.setdefault(expression.stage, location or self._steps[expression.stage - 1].location)
        return found

    def _live(self) -> dict[ProgramBuffer, Allocation]:
        """The memory with contents that the function made or was given by a host step, and still has."""
        own = self._memory.own
        return {**{buffer: each for stamp, each in self._made.items() if (buffer := own[stamp])}, **self._results}

    def _add(self, entry: Entry | HostStep) -> None:
        frame = _users_frame()
        if self._is_between_steps and isinstance(entry, Entry):
            entry.starts_step, self._is_between_steps = True, False
        self._entries.append(entry)
        self._lines.append(frame and (frame.f_code, frame.f_lasti))

    def between_steps(self) -> None:
        self._is_between_steps = True

    def _add_step(self, step: HostStep) -> None:
        self._add(step)
        self._steps.append(step)
        self._segment_start = len(self._entries)
        self._memory.outlines.clear()
        self._trace.next_stage()

    def _refuse(self, message: str, location: Location | None = None) -> LaunchError:
        error = LaunchError(message, location or calling_line())
        self._refusal = self._refusal or LaunchError(message, error.location)
        return error

    def _is_interpreted(self, queue: Queue) -> bool:
        """A device that runs the user's own Python ends the recording, and the function just runs."""
        if queue is not self._last_queue:
            self._last_queue, owner = queue, queue.owner
            self.compiles &= not owner.device.runs_python
            self._has_streams |= queue is not self._queues.get(owner, owner.default)
            self._memory.outlines.clear()
        return not self.compiles

    def allocated(self, allocation: Allocation) -> None:
        self._memory.own[allocation.stamp], self._made[allocation.stamp] = None, allocation
        self._watchlist.add(allocation)

    def launch(self, launch: Launch) -> bool:
        overload, queue, ranges, arrays, scalars, workgroup = launch
        if self._is_interpreted(queue):
            return False
        if all(ranges):
            memory, reads = self._memory, overload.reads
            written = {n: memory.view(arrays[n], True) for n in overload.writes}  # first, as it may make a buffer
            views = [
                written.get(n) or (memory.view(array) if n in reads else memory.outline(array))
                for n, array in enumerate(arrays)
            ]
            self._add(LaunchEntry(overload, ranges, views, [*map(primal, scalars)], workgroup))
            if self.catch_up:
                return True
            stack = recording.thread
            outer = stack.recorder
            try:
                stack.recorder = self.below  # as `under` does, at less cost
                (submit if self.below else enqueue)(launch)
            finally:
                stack.recorder = outer
        return True

    def assign(self, target: Array, value: Any) -> bool:
        if isinstance(primal(value), RuntimeNumber) or target.backend.device.runs_python or not self.compiles:
            self.compiles &= not target.backend.device.runs_python
            self._memory.check_writable(target)
            return False
        with under(self):
            assignments.assign(target, primal(value), self._memory)
        return True

    def command(self, queue: Queue, command: Command) -> bool:
        if self._is_interpreted(queue):
            return False
        backend, memory = backend_of(queue), self._memory
        if isinstance(command, Order):
            self._has_streams |= not command.allocations
        elif isinstance(command, Copy):
            target, source = command.allocations
            to = memory.view(bytes_of(backend, target, command.to, command.nbytes), True)
            self._add(CopyEntry(to, memory.view(bytes_of(backend, source, command.at, command.nbytes))))
        elif isinstance(command, Clear):
            cleared = bytes_of(backend, command.allocations[0], command.address, command.nbytes)
            self._add(FillEntry(memory.view(cleared, True)))
        elif isinstance(command, Transfer):
            return self._transfer(backend, command)
        else:
            raise self._refuse(f"ka.jit cannot replay this work, which the host does. {_EAGER}")
        return bool(self.catch_up)

    def _transfer(self, backend: Backend, command: Transfer) -> bool:
        host, memory = borrow(command.values.reshape(-1).view(BYTE)), self._memory
        array = bytes_of(backend, command.allocations[0], command.address, host.size)
        if isinstance(command, Upload) and memory.is_constant(host):
            memory.note_table(host)
            constant = memory.constant(backend, command.values)
            self._add(CopyEntry(memory.view(array, True), constant.bytes_at(constant.address, host.size)))
            return bool(self.catch_up)
        target, source = (array, host) if isinstance(command, Upload) else (host, array)
        memory.check_writable(target)
        self.on_host(assign_to, (target, source))
        return True

    def copied_back(self, arrays: Sequence[Array]) -> None:
        for array in arrays if self.compiles else ():
            self._memory.check_writable(array)

    def is_constant(self, array: Array) -> bool:
        if found := self._memory.is_constant(array):
            self._memory.note_table(array)
        return found

    def read(self, array: Array) -> None:
        self.compiles &= not array.backend.device.runs_python
        if self.compiles and array.size and not self.is_constant(array):
            if isinstance(array, Borrowed) and _is_assigning() and self.scratch.suspect_all():
                self.compiles = False
                return
            raise self._refuse(
                "this reads an array on the host (to print it, to branch on it, for NumPy, or for a shape that depends "
                f"on its data), which ka.jit cannot replay. {_EAGER}"
            )

    expose = read

    def refuse(self, what: str) -> None:
        raise self._refuse(f"ka.jit cannot replay {what}. {_EAGER}")

    def waited(self, queue: Queue) -> None:
        last = self._entries[-1] if self._entries else None
        if self.compiles and not queue.owner.device.is_host and not (isinstance(last, HostStep) and last.is_wait):
            self._has_streams |= queue.is_side
            self._add_step(HostStep(partial(_wait, backend_of(queue)), [], calling_line(), True))

    def reported(self, queue: Queue, fault: Error | None) -> None:
        if fault and self._thread == threading.get_ident():
            self._refuse(
                f"the jitted function caught this fault, which a replay would raise. {_EAGER} It was: {fault.message}",
                fault.location,
            )

    def used_elsewhere(self, arrays: Sequence[Any], scalars: Sequence[Any], written: Sequence[Any]) -> None:
        if self._thread in (None, threading.get_ident()):
            return
        own, given = self._memory.own, [(array.backend, span_of(array)) for array in self._arrays]
        if any(isinstance(array, Array) and allocation_of(array).stamp in own for array in arrays) or any(
            backend is array.backend and low < end and start < high
            for array, (low, high) in zip(written, map(span_of, written))
            for backend, (start, end) in given
        ):
            self._refuse(f"another thread used the jitted function's arrays here, which cannot be replayed. {_EAGER}")

    def exposed_elsewhere(self, array: Array) -> None:
        self.used_elsewhere([array], [], [])

    def _recipe(self, value: Any, is_new: bool = False) -> Any:
        """With `is_new`, a constant is copied, as whoever gets it may write it."""
        array = _array_or_none(value)
        if array is None:
            return primal(value)
        memory = self._memory
        view = memory.adopt(array) if is_new and array.size and memory.is_constant(array) else memory.view(array)
        return ArrayRecipe(view, is_writable(array) and view.buffer not in memory.digests, numpy_form(value))

    def on_host(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        if not self.compiles:
            return function(*args)
        (recording.thread.recorder or self).before_host_step()
        given: list[Any] = []
        form = _hollow(tuple(args), given)

        def call(values: list[Any], context: Any) -> list[Any]:
            results = StepResults()
            results.rest = _hollow(function(*_filled(form, values)), results)
            return results

        results = self._step(call, given, keeps_borrowed=True)
        self._steps[-1].is_assignment = function in (assign_to, send_staged)
        return _filled(results.rest, results)

    def on_host_early(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Its step goes before the open segment, and so does not split it."""
        place, result = self._segment_start, self.on_host(function, args)
        self._entries.insert(place, self._entries.pop())
        self._lines.insert(place, self._lines.pop())
        self._segment_start, self._steps[-1].live = place + 1, None
        return result

    def host_step(
        self, function: Callable[[list[Any], Any], Sequence[Any]], given: Sequence[Any], is_eager: bool = True
    ) -> StepResults:
        """`function(values, context)` runs now and at each replay, with the arrays and numbers of that call."""
        if is_eager and (innermost := recording.thread.recorder):
            innermost.before_eager([each if (array := _array_or_none(each)) is None else array for each in given])
        return self._step(function, given, keeps_borrowed=False)

    def _step(
        self, function: Callable[[list[Any], Any], Sequence[Any]], given: Sequence[Any], keeps_borrowed: bool
    ) -> StepResults:
        memory = self._memory
        for each in given:
            if isinstance(each, NumPyStandIn) and self.scratch.made.get(id(owner_of(each))) is not None:
                memory.check_writable(each)
        recipes = list(map(self._recipe, given))
        values = [plain(example(each)) for each in given]
        if keeps_borrowed:  # ka's own functions take ka's own arrays
            for n, each in enumerate(given):
                if isinstance(each, Borrowed):
                    recipes[n], values[n] = recipes[n]._replace(convert=_borrowed), each
        constants = [
            (array, np.array(as_numpy(array)))
            for array in map(_array_or_none, given)
            if array is not None and memory.is_constant(array)
        ]
        step = HostStep(_within(devices.chosen(), function), recipes, calling_line(), False)
        try:
            self._switch(False)
            with under(None):
                results = self.catch_up.results[len(self._steps)] if self.catch_up else function(values, None)
        except Exception as error:
            self._refuse(
                f"the jitted function caught a {type(error).__name__} here, which a replay would raise. Catch it in "
                "the function marked with ka.eager."
            )
            raise
        finally:
            self._switch(True)
        for array, before in constants:
            if before.tobytes() != as_numpy(array).tobytes():
                if self.scratch.follow(owner_of(array)):
                    self.compiles = False
                    continue
                raise self._refuse(
                    "this changes a host array that the jitted function made, which ka.jit cannot follow. Make the "
                    "array in the function marked with ka.eager and return it, or allocate it with ka.array."
                )
        self._add_step(step)
        taken = StepResults([self._take(result, step, given) for result in results])
        taken.rest = getattr(results, "rest", None)
        views = [each.view for each in step.results if isinstance(each, Returned) and each.view]
        self._can_catch_up &= not memory.adopted and all(view.buffer in self._argument_buffers for view in views)
        if self._can_catch_up and len(self._made) + len(self._results) <= _MAX_LIVE:
            step.live = list(self._live())
        if self.catch_up and len(self._steps) == len(self.catch_up.results):
            catch_up, self.catch_up = self.catch_up, None
            work = Work(self._entries, self._lines, self._sources, [], memory, self._trace)
            catch_up.hand_over(work, self._live(), step)
        return taken

    def _take(self, result: Any, step: HostStep, given: Sequence[Any]) -> Any:
        """A result of a host step, as the function is to have it."""
        array, memory = _array_or_none(result), self._memory
        if array is None:
            step.results.append(type(result))
            return self._trace.add(result)
        if isinstance(result, np.ndarray):
            values = result
            result = array = stand_in(values)
            for other in map(_array_or_none, given):  # ka's own memory is known by its allocation alone
                if other is not None and memory.find(other) and _lies_in(array, other):
                    result = array = stand_in(values, allocation_of(other))
        if buffer := memory.find(array):
            step.results.append(Returned(*layout_of(array), buffer.view(array), None))
            return result
        if not is_contiguous(array) or isinstance(array, Irregular):  # as its layout may differ from call to call
            with under(None):
                array = array.backend.asarray(array, copy=True)
            result = array = as_numpy_result(array) if isinstance(result, Borrowed) else array
        if source := next(iter(memory.bind([array], False)), None):
            self._results[source.buffer] = allocation_of(array)
        step.results.append(Returned(*layout_of(array), None, source))
        return result


def _users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    while frame and _is_own(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame


def _is_assigning() -> bool:
    frame = _users_frame()
    return frame is not None and opname[frame.f_code.co_code[frame.f_lasti]] in ("STORE_SUBSCR", "STORE_SLICE")


def _lies_in(array: Array, other: Array) -> bool:
    (low, high), (start, end) = span_of(array), span_of(other)
    return other.backend.device.is_host and start <= low < high <= end


def _borrowed(array: Array) -> Array:
    return borrow(as_numpy(array))


def _within(default: Any, function: Callable[[list[Any], Any], Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """A replay runs none of the `with backend:` blocks round a host step."""

    def call(values: list[Any], context: Any) -> Sequence[Any]:
        with default.face:
            return function(values, context)

    return call if isinstance(default, devices.OpenDevice) else function


def _wait(backend: Backend, values: list[Any], context: Any) -> list[Any]:
    backend.synchronize()
    return []


def _array_or_none(value: Any) -> Array | None:
    return None if isinstance(value, Tracked | int | float | complex | np.generic) else as_array(value)


class _Hole(NamedTuple):
    position: int


def _hollow(tree: Any, taken: list[Any]) -> Any:
    """Nested tuples, lists and dicts, with their arrays and numbers moved to `taken`."""
    if isinstance(tree, Tracked | Array | np.ndarray | np.generic | int | float | complex):
        taken.append(tree)
        return _Hole(len(taken) - 1)
    return _map_members(lambda member: _hollow(member, taken), tree)


def _filled(form: Any, values: Sequence[Any]) -> Any:
    return values[form.position] if type(form) is _Hole else _map_members(lambda each: _filled(each, values), form)


def _map_members(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, tuple | list | dict) and (record := trees.members(tree)):
        return trees.rebuild(tree, list(map(function, record[1])))
    return tree

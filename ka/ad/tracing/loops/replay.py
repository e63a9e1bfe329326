"""Runs recorded steps again, on memory of its own, so that the program's arrays and other threads are undisturbed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ka.abi.contract import Allocation
from ka.ad.tracing import external
from ka.ad.tracing.entries import Reversible, run_backward
from ka.ad.tracing.floats import Float, settled
from ka.ad.tracing.loops.lowering import lowered
from ka.ad.tracing.loops.mirrors import needs_mirror
from ka.ad.tracing.loops.recorder import StepRecorder
from ka.ad.tracing.loops.snapshots import SavedContents, Snapshot, Snapshots, default_room, schedule, whole
from ka.ad.tracing.loops.steps import InnerLoop, RecordedStep, StepBody, StepOperation, WorkKind
from ka.ad.tracing.regions import ActiveRegion
from ka.ad.tracing.reverse_tracer import ReverseTracer
from ka.ad.tracing.saving import compact_copy
from ka.ad.tracing.sweep import Sweep
from ka.ad.tracing.tracer import call_whole, chain
from ka.device import recording
from ka.device.recording import beneath_tracers, under
from ka.errors import DifferentiationError, Error, LaunchError
from ka.launch.record import Launch, submit
from ka.memory.arrays import Array
from ka.memory.views import address_of, allocation_of, array_at, assign_to, current_queue
from ka.program.record import BufferView
from ka.program.replay import Replay


def run_loop(tracer: ReverseTracer, step: Callable[[int], bool], steps: int, room: int | None, may_end: bool) -> None:
    """Call `step(n)` until it returns False, and give the tracer one entry for all of them."""
    snapshots = Snapshots(None if may_end else steps, room)
    recorder = StepRecorder(tracer, snapshots)

    def all_steps() -> None:
        for n in range(steps):
            snapshots.before_step(n)
            recording.between_steps()
            goes_on = step(n)
            recording.between_steps()
            recorder.end_step()
            if not goes_on:
                break

    entries = tracer.entries
    assert entries is not None
    try:
        recorder.follow(all_steps)
    finally:
        entries.append(_LoopEntry(recorder, room or default_room(len(recorder.steps))))


class _StepTracer(ReverseTracer):
    """Tapes one step. Other threads may read the same snapshots, and none writes them."""

    def used_elsewhere(self, arrays: Sequence[Any], scalars: Sequence[Any], written: Sequence[Array]) -> None:
        pass

    def exposed_elsewhere(self, array: Array) -> None:
        pass


class _LoopMemory:
    """The buffers between two steps. It shares them with snapshots until it must write them."""

    def __init__(self, snapshot: Snapshot, is_last_use: bool, last_reads: Sequence[int]) -> None:
        self._contents, self._last_reads = dict(snapshot.contents), last_reads
        self._own: set[int] = set()
        if is_last_use:
            self._own = {n for n, each in self._contents.items() if each.is_private and each.since == snapshot.step}
            snapshot.contents = {}

    def snapshot(self, number: int, step: RecordedStep) -> Snapshot:
        for slot, buffer in step.buffers.items():
            if step.body.slots[slot].is_covered:
                self._contents.pop(buffer, None)
        for buffer in self._own.intersection(self._contents):
            self._contents[buffer].since = number
        self._own.clear()
        return Snapshot(number, dict(self._contents))

    def bind(self, step: RecordedStep) -> dict[int, Allocation]:
        """The slots that are there before the step. One without contents is one that it will not read."""
        bound = {}
        for number, buffer in step.buffers.items():
            slot, contents = step.body.slots[number], self._contents.get(buffer)
            if slot.is_new:
                continue
            if contents and (buffer in self._own or not slot.is_written):
                bound[number] = contents.allocation
            elif contents and not slot.is_covered:
                bound[number] = allocation_of(compact_copy(whole(slot.backend, contents.allocation, slot.dtype)))
            else:
                bound[number] = current_queue(slot.backend).owner.allocate(slot.nbytes)
        return bound

    def keep(self, number: int, step: RecordedStep, bound: dict[int, Allocation]) -> None:
        for slot, buffer in step.buffers.items():
            if self._last_reads[buffer] <= number or slot not in bound:
                self._contents.pop(buffer, None)
                self._own.discard(buffer)
            elif step.body.slots[slot].is_written:
                self._contents[buffer] = SavedContents(bound[slot], number + 1, True)
                self._own.add(buffer)


class _LoopEntry(Reversible):
    """The entry for all the steps. Its adjoint tapes them one at a time, last first, and runs their adjoints."""

    def __init__(self, recorder: StepRecorder, room: int) -> None:
        snapshots = recorder.snapshots
        self._steps, self._room, self._has_faults = recorder.steps, room, recorder.has_faults
        self._level, self._peers = recorder.tracer.level, recorder.tracer.peers
        self._last_reads, self._regions = snapshots.last_reads, snapshots.regions
        self._first, *later = snapshots.taken
        self._unclaimed = [later]  # the first backward pass uses these up
        self._replays: dict[StepBody, Replay | None] = {}

    @property
    def reads(self) -> Sequence[BufferView]:
        return [region.bytes_at(region.address, region.nbytes) for region in self._regions.values()]

    writes = reads

    def reverse(self, sweep: Sweep) -> None:
        try:
            snapshots = [self._first, *self._unclaimed.pop()]
        except IndexError:
            snapshots = [self._first]
        shadows = sweep.shadows.buffers
        adjoints = {number: shadows.pop(region) for number, region in self._regions.items() if region in shadows}
        for number in reversed(range(len(self._steps))):
            step = self._steps[number]
            buffers, slots = step.buffers, step.body.slots
            bound = self._memory_before(number, snapshots).bind(step)
            recording.between_steps()
            entries, regions = self._tape(step, bound)
            del bound
            for slot, region in regions.items():
                if buffers[slot] in adjoints:
                    shadows[region] = adjoints.pop(buffers[slot])
            run_backward(entries, sweep)
            for slot, region in regions.items():
                if (adjoint := shadows.pop(region, None)) and slots[slot].is_active:
                    adjoints[buffers[slot]] = adjoint
            recording.between_steps()
        shadows.update({region: adjoints[number] for number, region in self._regions.items() if number in adjoints})

    def _memory_before(self, last: int, snapshots: list[Snapshot]) -> _LoopMemory:
        """It leaves snapshots for the way back."""
        while snapshots[-1].step > last:
            snapshots.pop()
        start = snapshots[-1]
        memory = _LoopMemory(start, 0 < start.step == last, self._last_reads)
        due = set(schedule(start.step, last, self._room - len(snapshots))) if start.step < last else set()
        for number in range(start.step, last):
            step = self._steps[number]
            if number in due:
                snapshots.append(memory.snapshot(number, step))
            bound = memory.bind(step)
            if replay := self._replay_of(step.body):
                _run_lowered(replay, step, bound)
            else:
                recording.between_steps()
                _Player(step, bound, self._level, None, self._has_faults).play()
                recording.between_steps()
            memory.keep(number, step, bound)
        return memory

    def _replay_of(self, body: StepBody) -> Replay | None:
        if recording.thread.recorder or self._has_faults:
            return None
        if body not in self._replays:
            is_noisy = any(each.kind is WorkKind.LAUNCH and each.detail[0].prints for each in body.operations)
            self._replays[body] = None if is_noisy else lowered(body)
        return self._replays[body]

    def _tape(
        self, step: RecordedStep, bound: dict[int, Allocation]
    ) -> tuple[list[Reversible], dict[int, ActiveRegion]]:
        tracer, slots = _StepTracer(), step.body.slots
        tracer.peers = self._peers
        for number, allocation in bound.items():
            if slots[number].is_active:
                tracer.regions.add(whole(slots[number].backend, allocation, slots[number].dtype))
        tracer.follow(_Player(step, bound, self._level, tracer, self._has_faults).play)
        tracer.saver.forget()
        regions = {n: tracer.regions.by_stamp.get(bound[n].stamp) for n in step.body.lasting if n in bound}
        return tracer.entries or [], {n: region for n, region in regions.items() if region}


def _run_lowered(replay: Replay, step: RecordedStep, bound: dict[int, Allocation]) -> None:
    record = replay.record
    values = [settled(value) for value in step.values]
    outputs = replay.run([bound[buffer.number] for buffer in record.inputs], values, current_queue(record.backend))
    bound.update(zip([buffer.number for buffer in record.outputs], outputs))


class _Player:
    """Gives one step's operations to this thread's recorders. `tracer` stands for the one of that `level`."""

    def __init__(
        self,
        step: RecordedStep,
        bound: dict[int, Allocation],
        level: int,
        tracer: ReverseTracer | None,
        has_faults: bool,
    ) -> None:
        self._body, self._values, self._bound = step.body, step.values, bound
        self._level, self._tracer, self._has_faults = level, tracer, has_faults
        self._in_flight: dict[int, external.Finish] = {}

    def play(self) -> None:
        self._play(0, len(self._body.operations), self._body.loops if self._tracer else ())

    def _play(self, start: int, stop: int, loops: Sequence[InnerLoop]) -> bool:
        """Inner loops are checkpointed again, so that a step's tape holds none of their steps."""
        for bounds, room in loops:
            if self._tracer and start <= bounds[0] < bounds[-1] <= stop:
                self._play(start, bounds[0], ())
                run_loop(self._tracer, partial(self._inner_step, bounds), len(bounds) - 1, room, False)
                start = bounds[-1]
        for position in range(start, stop):
            operation = self._body.operations[position]
            if operation.level == self._level:
                self._run(position, operation, self._arrays(operation))
            else:
                self._run_below(position, operation)
            for slot in self._body.ends.get(position, ()):
                self._bound.pop(slot, None)
        return True

    def _inner_step(self, bounds: Sequence[int], n: int) -> bool:
        return self._play(bounds[n], bounds[n + 1], ())

    def _run_below(self, position: int, operation: StepOperation) -> None:
        arrays, recorder = self._arrays(operation), beneath_tracers()
        for tracer in chain():
            if tracer.level <= operation.level:
                recorder = tracer
                break
            if operation.kind in (WorkKind.LAUNCH, WorkKind.ASSIGN):
                with under(tracer.below):
                    tracer.before_access([], [arrays[n] for n in operation.written])
        with under(recorder):
            self._run(position, operation, arrays)

    def _arrays(self, operation: StepOperation) -> list[Array]:
        """Without those that it makes."""
        made = len(operation.written) if operation.kind in (WorkKind.CALL, WorkKind.RECEIVE) else 0
        return [self._array(operation, n) for n in range(len(operation.operands) - made)]

    def _array(self, operation: StepOperation, position: int) -> Array:
        slot, shape, strides, dtype, backend = operation.operands[position]
        if (allocation := self._bound.get(slot)) is None:
            allocation = self._bound[slot] = current_queue(backend).owner.allocate(self._body.slots[slot].nbytes)
        address = allocation.address + self._values[operation.start + position]
        return array_at(backend, allocation, address, shape, strides, dtype)

    def _take(self, operation: StepOperation, results: Sequence[Array]) -> None:
        for n, result in zip(operation.written, results, strict=True):
            view, allocation = operation.operands[n], allocation_of(result)
            place = address_of(result) - allocation.address, allocation.nbytes, result.strides
            recorded = self._values[operation.start + n], self._body.slots[view.slot].nbytes, view.strides
            if place == recorded and not needs_mirror(result):
                self._bound[view.slot] = allocation
            else:
                assign_to(self._array(operation, n), result)

    def _run(self, position: int, operation: StepOperation, arrays: list[Array]) -> None:
        kind, _, operands, _, start, stop, detail = operation
        scalars = [self._number(n) if type(n) is Float else n for n in self._values[start + len(operands) : stop]]
        if kind is WorkKind.LAUNCH:
            overload, ranges, workgroup = detail
            self._launch(Launch(overload, current_queue(overload.backend), ranges, arrays, scalars, workgroup))
        elif kind is WorkKind.ASSIGN:
            assign_to(*arrays, *scalars)
        elif kind is WorkKind.CALL:
            self._take(operation, call_whole(detail, arrays, *scalars))
        elif kind is WorkKind.SEND:
            self._in_flight[position] = external.start(scalars[0], arrays[0], *detail)
        elif kind is WorkKind.RECEIVE:
            self._take(operation, [self._in_flight.pop(detail)().array])
        elif self._tracer:
            self._tracer.note_lift(arrays[0], scalars[0])

    def _number(self, number: Float) -> Any:
        """A sweep knows a float by its serial, so the adjoint of this one goes to the original."""
        if self._tracer is None or number.tracer.level != self._level:
            return settled(number)
        twin = Float(self._tracer, settled(number.value), number.derivative)
        twin.serial = number.serial
        return twin

    def _launch(self, launch: Launch) -> None:
        queue = launch.queue
        if not (self._has_faults or launch.overload.prints):
            submit(launch)
            queue.settle()
            return
        queue.synchronize()
        try:
            submit(launch)
        except Error as error:
            if not self._has_faults or isinstance(error, DifferentiationError | LaunchError):
                raise
        reports = queue.collect()  # the first run has printed, and has raised
        if reports and reports.fault and not self._has_faults:
            raise reports.fault

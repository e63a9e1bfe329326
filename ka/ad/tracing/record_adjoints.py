"""Turns a record into two optimised ones, its forward and backward passes, by tracing it without running it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ka.abi.contract import Allocation
from ka.ad.tracing.entries import run_backward
from ka.ad.tracing.floats import Float
from ka.ad.tracing.reverse_tracer import ReverseTracer
from ka.ad.tracing.sweep import Sweep
from ka.device.commands import Clear, Command, Copy
from ka.device.queues import Queue
from ka.device.recording import Recorder, under
from ka.dtypes import BYTE, is_half
from ka.errors import Error
from ka.launch.record import Launch, submit
from ka.memory import geometry, transfers
from ka.memory.arrays import Array
from ka.memory.backends import Backend
from ka.memory.views import address_of, allocation_of, assign_to, current_queue, is_contiguous
from ka.program.numbers import NumberTrace, Stage
from ka.program.passes.buffers import with_homes
from ka.program.record import (
    Buffers,
    BufferView,
    CopyEntry,
    Entry,
    FillEntry,
    LaunchEntry,
    Parameter,
    ProgramBuffer,
    Record,
)
from ka.program.replay import Replay
from ka.program.segments import ArrayRecipe, Places, views_of
from ka.tracked import example, primal

Stretch = tuple[int, int, int]  # the position of a buffer, and an offset and a size in bytes
_ALIGNMENT = 256
_SMALL_BYTES = 1 << 12  # the forward pass copies so little to its tape sooner than Python could watch it


class RecordAdjoint(NamedTuple):
    """Positions count the record's inputs, and then its outputs.

    `forward` has the record's inputs, and gives its outputs and then the tapes. `backward` takes what is `kept`, the
    adjoints of the `shadowed` buffers, the `totals` and the tapes.
    """

    stage: Stage  # from the record's numbers to the parameters of both passes
    forward: Replay
    backward: Replay
    read: list[int]
    written: list[Stretch]
    kept: list[Stretch]  # as they are when the forward pass ends
    gaining: dict[int, int]  # the sizes of those that had no derivative before
    shadowed: list[int]
    totals: list[list[int]]  # which of the differentiated floats each is for
    is_use: bool


class Underivable(Exception):
    """A pass needs the host between its launches."""


def submit_record(record: Record, places: Places, numbers: Sequence[Any]) -> None:
    """Give its work to this thread's tracers, and add its outputs to `places`."""
    queue, seen = current_queue(record.backend), {*record.inputs, *record.outputs}
    last = {view.buffer: entry for entry in record.entries for view in views_of(entry)}
    for entry in record.entries:
        views = views_of(entry)
        for view in views:
            if view.buffer not in places:
                places[view.buffer] = (allocation := queue.owner.allocate(view.buffer.nbytes)), allocation.address
        arrays = [ArrayRecipe(view, True, None).make(places) for view in views]
        if isinstance(entry, LaunchEntry):
            scalars = [numbers[each.position] if type(each) is Parameter else each for each in entry.scalars]
            submit(Launch(entry.overload, queue, entry.ranges, arrays, scalars, entry.workgroup))
            queue.settle()
        else:  # of integers, constants or new memory
            assign_to(arrays[0], arrays[1] if isinstance(entry, CopyEntry) else 0)
        for view in views:
            if last[view.buffer] is entry and view.buffer not in seen:
                places.pop(view.buffer, None)


class DeferringRecorder(Recorder):
    """Keeps work instead of running it, and holds none of its memory."""

    def __init__(self, backend: Backend, trace: NumberTrace) -> None:
        self.deferred_on, self.entries, self.buffers = backend, list[Entry](), Buffers()
        self.wanted: list[Any] = []
        self._trace, self._parameters = trace, dict[int, Parameter]()

    def buffer_of(self, array: Array) -> ProgramBuffer:
        return self.buffers.of(array.backend, allocation_of(array))

    def _scalar(self, number: Any) -> Any:
        if not self._trace.varies(number):
            return example(number)
        if id(number) not in self._parameters:
            self._parameters[id(number)] = Parameter(len(self.wanted))
            self.wanted.append(number)
        return self._parameters[id(number)]

    def launch(self, launch: Launch) -> bool:
        overload, _, ranges, arrays, scalars, workgroup = launch
        views, numbers = [*map(self.buffers.view, arrays)], [self._scalar(primal(each)) for each in scalars]
        self.entries.append(LaunchEntry(overload, ranges, views, numbers, workgroup))
        return True

    def assign(self, target: Array, value: Any) -> bool:
        queue = current_queue(target.backend)
        if type(value) is int and not value and is_contiguous(target):
            queue.clear(allocation_of(target), address_of(target), target.nbytes)
        elif type(value) is not Array:
            raise Underivable
        else:
            transfers.copy_on_device(target, value)
        return True

    def command(self, queue: Queue, command: Command) -> bool:
        buffers = [self.buffers.of(self.deferred_on, allocation) for allocation in command.allocations]
        if isinstance(command, Copy):
            (target, source), size = buffers, command.nbytes
            self.entries.append(CopyEntry(target.bytes_at(command.to, size), source.bytes_at(command.at, size)))
        elif isinstance(command, Clear):
            self.entries.append(FillEntry(buffers[0].bytes_at(command.address, command.nbytes)))
        else:
            raise Underivable
        return True


def derive(
    record: Record, active: Sequence[bool], floats: Sequence[int], numbers: Sequence[Any]
) -> RecordAdjoint | None:
    """For these inputs and numbers with derivatives. None where tracers must see each launch, or refuse one."""
    if any(is_half(view.dtype) for entry in record.entries for view in views_of(entry)):
        return None  # its adjoints have another layout
    trace = NumberTrace()
    try:
        with suppress(Underivable, Error):
            return _derive(record, active, floats, [*map(trace.add, numbers)], trace)
        return None
    finally:
        trace.close()


def _derive(
    record: Record, active: Sequence[bool], positions: Sequence[int], numbers: list[Any], trace: NumberTrace
) -> RecordAdjoint:
    from ka.program.passes.pipeline import optimise

    backend, count, seen = record.backend, len(record.inputs), [*record.inputs, *record.outputs]
    tracer, work, sweep = ReverseTracer(), DeferringRecorder(backend, trace), Sweep()
    arrays = [backend.empty(buffer.nbytes, BYTE) for buffer in seen]
    places = {buffer: (allocation_of(array), address_of(array)) for buffer, array in zip(seen, arrays)}
    for array, is_active in zip(arrays, active):
        if is_active:
            tracer.regions.add(array)
    floats = [Float(tracer, numbers[n], ()) for n in positions]
    for n, number in zip(positions, floats):
        numbers[n] = number
    with under(work):
        tracer.follow(lambda: submit_record(record, places, numbers))
    tracer.saver.forget()
    forward, work.entries = work.entries, []

    regions = {n: region for n, array in enumerate(arrays) if (region := tracer.regions.find(array))}
    mirrors = {n: backend.empty(region.nbytes, BYTE) for n, region in regions.items()}
    for n, region in regions.items():
        sweep.shadows.lend(region, mirrors[n])
    with under(work):
        run_backward(tracer.entries or [], sweep)
        for adjoint in list(sweep.shadows.buffers.values()):
            adjoint.complete()
    totals = [work.buffer_of(array) for _, array in sweep.totals.values()]  # each replay adds to those of its sweep
    backward = [entry for entry in work.entries if not (type(entry) is FillEntry and entry.target.buffer in totals)]

    buffers, shadows = [*map(work.buffer_of, arrays)], {n: work.buffer_of(each) for n, each in mirrors.items()}
    made = dict.fromkeys(view.buffer for entry in forward for view in entry.writes)
    tapes = [buffer for buffer in made if buffer not in buffers]
    backward = optimise(Record(backend, backward, [*buffers, *shadows.values(), *totals, *tapes], [])).entries
    views = [view for entry in backward for view in views_of(entry)]
    used, needed = {view.buffer for view in views}, {view.buffer for entry in backward for view in entry.reads}
    kept = stretches(buffers, [view for view in views if view.buffer in needed])
    tapes, shadowed = [each for each in tapes if each in needed], [n for n in shadows if shadows[n] in used]
    read = [n for n, _, _ in stretches(buffers[:count], [view for entry in forward for view in entry.reads])]
    written = stretches(buffers[:count], [view for entry in forward for view in entry.writes])
    homes = {}
    for n, offset, nbytes in [each for each in kept if sum(each[1:]) <= _SMALL_BYTES]:
        original, tape = buffers[n], work.buffer_of(backend.empty(offset + nbytes, BYTE))
        forward.append(CopyEntry(*[each.bytes_at(each.address + offset, nbytes) for each in (tape, original)]))
        homes[original] = tape, 0
        tapes.append(tape)
        kept.remove((n, offset, nbytes))
    backward = [with_homes(entry, homes) for entry in backward]
    fast = optimise(Record(backend, forward, buffers[:count], [*buffers[count:], *tapes])).entries
    tapes, (fast, backward) = joined(tapes, fast, backward)
    inputs = [*[buffers[n] for n, _, _ in kept], *[shadows[n] for n in shadowed], *totals, *tapes]
    return RecordAdjoint(
        trace.compile(work.wanted)[0],
        Replay(Record(backend, fast, buffers[:count], [*buffers[count:], *tapes])),
        Replay(Record(backend, backward, inputs, [])),
        read,
        written,
        kept,
        {n: seen[n].nbytes for n in regions if n >= count or not active[n]},
        shadowed,
        [[[*map(id, floats)].index(id(number)) for number in each] for each, _ in sweep.totals.values()],
        bool(tracer.uses),
    )


def stretches(buffers: Sequence[ProgramBuffer], views: Iterable[BufferView]) -> list[Stretch]:
    """What the views span of each buffer."""
    bounds: dict[ProgramBuffer, tuple[int, int]] = {}
    for buffer, offset, shape, strides, dtype in views:
        if 0 not in shape:
            low, high = geometry.span(offset, shape, strides, dtype.itemsize)
            start, end = bounds.get(buffer, (low, high))
            bounds[buffer] = min(low, start), max(high, end)
    return [(n, bounds[each][0], bounds[each][1] - bounds[each][0]) for n, each in enumerate(buffers) if each in bounds]


def joined(tapes: list[ProgramBuffer], *passes: list[Entry]) -> tuple[list[ProgramBuffer], Sequence[list[Entry]]]:
    """One buffer for them all, so that a call allocates once however many launches it has."""
    offsets, size = {}, 0
    for buffer in tapes:
        offsets[buffer], size = size, size + buffer.nbytes + -buffer.nbytes % _ALIGNMENT
    if len(tapes) < 2 or size > tapes[0].backend.limits.allocation_bytes:
        return tapes, passes
    whole = ProgramBuffer(tapes[0].number, tapes[0].backend, Allocation(0, size, None))
    homes = {buffer: (whole, offset) for buffer, offset in offsets.items()}
    return [whole], [[with_homes(entry, homes) for entry in entries] for entries in passes]

"""Records the steps of a checkpointed loop as they first run.

Note [What a step is recorded as]
Each tracer, from the loop's own down, shows this recorder the launches, moves and messages that it is given. The
recorder itself lies just beneath them, for the work that passes them by. It stops listening while it passes one piece
of work on, so it keeps what the step asked for, and not what derivatives made of that.
"""

from __future__ import annotations

import threading
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import ref

import numpy as np

from ka.abi.contract import Allocation
from ka.ad.tracing.floats import Float, settled
from ka.ad.tracing.loops.mirrors import Mirror, Mirrors, needs_mirror
from ka.ad.tracing.loops.snapshots import LoopBuffer, Snapshots, copy_type, whole
from ka.ad.tracing.loops.steps import UNTRACED, InnerLoop, LoopRecord, SlotView, StepOperation, StepSlot, WorkKind
from ka.ad.tracing.reverse_tracer import ReverseTracer
from ka.ad.tracing.tracer import Tracer, chain
from ka.device import recording
from ka.device.commands import Clear, Command, Copy, Download, Order, Upload
from ka.device.queues import Queue
from ka.device.recording import Recorder, under
from ka.dtypes import BYTE, category
from ka.errors import DifferentiationError, Error, LaunchError
from ka.launch.overloads import Overload
from ka.launch.record import Launch, submit
from ka.memory.arrays import Array, HostArray
from ka.memory.backends import Backend
from ka.memory.interop.foreign import Borrowed, Irregular, as_array, borrow
from ka.memory.views import (
    address_of,
    allocation_of,
    array_at,
    assign_to,
    backend_of,
    is_contiguous,
    is_unaligned,
    layout_of,
    peek,
)
from ka.program.record import Buffers, LaunchEntry
from ka.tracebacks import calling_line
from ka.tracked import RuntimeNumber, Tracked, primal

_T = TypeVar("_T")

_SMALL_BYTES = 1 << 15  # saving less is cheaper than finding out whether a launch overwrites it all


class _OpenSlot:
    __slots__ = ("allocation", "backend", "buffer", "dtype", "is_active", "is_covered", "is_read", "is_written", "size")

    def __init__(self, backend: Backend, allocation: Allocation | None) -> None:
        self.backend, self.size = backend, allocation.nbytes if allocation else 1
        self.allocation = allocation and ref(allocation)
        self.buffer: LoopBuffer | None = None  # if it was there before the step
        self.dtype: np.dtype[Any] = BYTE
        self.is_active = self.is_covered = self.is_read = self.is_written = False


class StepRecorder(Recorder):
    def __init__(self, tracer: ReverseTracer, snapshots: Snapshots) -> None:
        self.tracer, self.snapshots = tracer, snapshots
        self.steps = LoopRecord()
        self.is_listening = False
        self.has_faults = False
        self._tracers = list(chain())
        self._thread = threading.get_ident()
        self._mirrors = Mirrors()
        self._constants: dict[tuple[Any, ...], tuple[HostArray, Array]] = {}
        self._begin_step()

    def _begin_step(self) -> None:
        self.operations: list[StepOperation] = []
        self.loops: list[InnerLoop] = []
        self._values: list[Any] = []
        self._slots: list[_OpenSlot] = []
        self._by_stamp: dict[int, int] = {}
        self._allocated: set[int] = set()

    def follow(self, work: Callable[[], None]) -> None:
        """`work()`, which calls `end_step` after each step. One that it leaves by an exception counts too."""
        tracer, entries = self.tracer, self.tracer.entries
        self.below = self._tracers[-1].below
        try:
            try:
                self._switch(True, None)
                work()
            except BaseException:
                self.end_step()
                raise
            finally:
                self._switch(False, entries)
        except BaseException:
            self._switch(False, entries)  # Ctrl-C may have come in the middle of the first
            raise
        finally:
            self._hand_over(tracer)

    def _switch(self, is_open: bool, entries: Any) -> None:
        self.is_listening, self.tracer.entries = is_open, entries
        recording.enrol(self, recording.watching, is_open)
        self._tracers[-1].below = self if is_open else self.below
        for tracer in self._tracers:
            tracer.logs = [self] * is_open + [log for log in tracer.logs if log is not self]

    def _hand_over(self, tracer: ReverseTracer) -> None:
        """From now on the tracer saves what snapshots still share with the program."""
        snapshots = self.snapshots
        snapshots.close()
        originals = {mirror.allocation: mirror for mirror in self._mirrors.by_place.values()}
        for allocation, buffer in list(snapshots.buffers.items()):
            if mirror := originals.get(allocation):
                region = tracer.regions.find(mirror.last)
                region = region if region and (region.address, region.nbytes) == (mirror.start, mirror.nbytes) else None
            else:
                region = None if allocation.shared else tracer.regions.by_stamp.get(allocation.stamp)
                if contents := buffer.contents():
                    with under(tracer.below):
                        tracer.saver.keep(whole(buffer.backend, allocation, buffer.dtype), contents.replace)
            if region:
                snapshots.regions[buffer.number] = region
        snapshots.buffers.clear()

    def end_step(self) -> None:
        slots = []
        for slot in self._slots:
            buffer = slot.buffer
            if not buffer and slot.allocation and (allocation := slot.allocation()):
                buffer = self.snapshots.add(allocation, slot.backend, slot.dtype, True)
                self.tracer.watchlist.add(allocation)
            if buffer:
                self._values.append(buffer.number)
            facts = slot.is_active, slot.is_written, slot.is_covered
            slots.append(StepSlot(slot.backend, slot.size, slot.dtype, not slot.buffer, bool(buffer), *facts))
        self.steps.append(self.operations, slots, self.loops, self._values)
        self._begin_step()

    def unheard(self, work: Callable[..., _T], *args: Any) -> _T:
        was_listening = self.is_listening
        try:
            self.is_listening = False
            return work(*args)
        finally:
            self.is_listening = was_listening

    def record(
        self,
        kind: WorkKind,
        level: int,
        arrays: Sequence[Array],
        read: Sequence[int],
        written: tuple[int, ...],
        scalars: Sequence[Any],
        detail: Any,
        work: Callable[[], _T],
    ) -> _T:
        """Do one operation, and keep it unless it is refused."""
        stack = recording.thread
        outer = stack.recorder
        try:
            self.is_listening = False
            mirrors: dict[int, Mirror] = {}
            if any(map(needs_mirror, arrays)):
                stack.recorder = self.tracer
                mirrors = self._mirror(arrays, read, written)
            stack.recorder = self.tracer.below
            places = [mirrors[n].of(array) if n in mirrors else array for n, array in enumerate(arrays)]
            operands, offsets = self._operands(places, arrays, read, written)
            self._before_access(kind, places, operands, read, written, scalars, detail)
            stack.recorder = outer
            try:
                result = work()
            except Error as error:
                if isinstance(error, DifferentiationError | LaunchError) or kind is not WorkKind.LAUNCH:
                    raise
                self.has_faults = True  # a launch that failed may have written too
                self._append(kind, level, operands, written, [*offsets, *scalars], detail)
                raise
            self._append(kind, level, operands, written, [*offsets, *scalars], detail)
            stack.recorder = self.tracer.below
            for n in written if mirrors else ():
                if n in mirrors:
                    self._after_shared_write(arrays[n], mirrors[n])
            return result
        finally:
            stack.recorder, self.is_listening = outer, True

    def _append(
        self, kind: WorkKind, level: int, operands: tuple[SlotView, ...], written: Any, values: list[Any], detail: Any
    ) -> None:
        start = len(self._values)
        self._values += values
        self.operations.append(StepOperation(kind, level, operands, written, start, start + len(values), detail))

    def _operands(
        self, places: Sequence[Array], arrays: Sequence[Array], read: Sequence[int], written: Sequence[int]
    ) -> tuple[tuple[SlotView, ...], list[int]]:
        """Each place is its array, or the same view of that one's mirror."""
        operands, offsets = [], []
        for n, place in enumerate(places):
            allocation, (shape, strides, dtype, backend) = allocation_of(place), layout_of(place)
            if is_empty := 0 in shape:
                number = len(self._slots)
                self._slots.append(_OpenSlot(backend, None))
            elif (number := self._by_stamp.get(allocation.stamp, -1)) < 0:
                is_filled = n in read and not any(allocation_of(places[k]) is allocation for k in written)
                number = self._add_slot(place, arrays[n], is_filled or isinstance(place, Borrowed))
            slot = self._slots[number]
            if slot.dtype is BYTE and category(dtype) in "fc":
                slot.dtype = copy_type(dtype)
                if slot.buffer:
                    slot.buffer.dtype = slot.dtype
            if category(dtype) in "fc" and self._tracers[1:] and not is_empty:
                _require_one_type(place, slot.dtype)
            operands.append(SlotView(number, shape, strides, dtype, backend))
            offsets.append(0 if is_empty else address_of(place) - allocation.address)
        return tuple(operands), offsets

    def _add_slot(self, place: Array, array: Array, has_contents: bool) -> int:
        """New memory that `has_contents` got them unseen, so it counts as having been there all along."""
        allocation, snapshots = allocation_of(place), self.snapshots
        self._slots.append(slot := _OpenSlot(place.backend, allocation))
        number = self._by_stamp[allocation.stamp] = len(self._slots) - 1
        if has_contents or allocation.stamp not in self._allocated:
            region = self.tracer.regions.find(array)
            slot.buffer, slot.is_active = snapshots.buffers.get(allocation), region is not None
            if not slot.buffer:
                slot.buffer = snapshots.add(allocation, place.backend, BYTE, False)
                self.tracer.watchlist.add(allocation)
                if region:
                    snapshots.regions[slot.buffer.number] = region
            slot.dtype = slot.buffer.dtype
        return number

    def _before_access(
        self,
        kind: WorkKind,
        places: Sequence[Array],
        operands: Sequence[SlotView],
        read: Sequence[int],
        written: Sequence[int],
        scalars: Sequence[Any],
        detail: Any,
    ) -> None:
        for n in read:
            slot = self._slots[operands[n].slot]
            if slot.buffer and not (slot.is_read or slot.is_covered):
                slot.is_read = True
                slot.buffer.decide(True)
                self.snapshots.last_reads[slot.buffer.number] = len(self.steps)
        for n in written:
            slot = self._slots[operands[n].slot]
            if slot.buffer and not slot.is_written:
                if not slot.is_read and places[n].nbytes == slot.size >= _SMALL_BYTES and is_contiguous(places[n]):
                    slot.is_covered = kind is WorkKind.ASSIGN or _covers(places, n, scalars, *detail)
                if slot.is_covered:
                    slot.buffer.decide(False)
                slot.buffer.save()
            slot.is_written = True

    def _mirror(self, arrays: Sequence[Array], read: Sequence[int], written: Sequence[int]) -> dict[int, Mirror]:
        """Called with the loop's tracer innermost. What another library has changed becomes an assignment."""
        mirrors = self._mirrors.find(arrays, written, self.tracer.below)
        with under(self.tracer.below):
            for n in read:
                # The tracer itself refuses differentiated data that has changed.
                if n in mirrors and not self.tracer.regions.find(arrays[n]):
                    if (changed := mirrors[n].changed_part(arrays[n])) is not None:
                        pair = [mirrors[n].of(changed), Array.copy(changed)]
                        operands, offsets = self._operands(pair, pair, (1,), (0,))
                        self._before_access(WorkKind.ASSIGN, pair, operands, (1,), (0,), (), None)
                        assign_to(*pair)
                        self._append(WorkKind.ASSIGN, self.tracer.level, operands, (0,), offsets, None)
        return mirrors

    def _after_shared_write(self, array: Array, mirror: Mirror) -> None:
        region = self.tracer.regions.find(array)
        if region and (region.address, region.nbytes) != (mirror.start, mirror.nbytes):
            raise DifferentiationError(
                "ad.checkpointed cannot follow differentiated data that overlaps another library's array in one "
                "launch. Give it memory of its own, with asarray(..., copy=True).",
                calling_line(),
            )
        assign_to(mirror.of(array), array)
        if recording.is_compiling():
            self._mirrors.mark_stale(array, mirror)

    def made(
        self, kind: WorkKind, level: int, read: Sequence[Array], new: Sequence[Array], scalars: Any, detail: Any
    ) -> None:
        """An operation has run that made these `new` arrays."""
        self._allocated.update(allocation_of(array).stamp for array in new)
        written = tuple(range(len(read), len(read) + len(new)))
        self.record(kind, level, [*read, *new], range(len(read)), written, scalars, detail, lambda: None)

    def call(
        self, tracer: Tracer, function: Callable[..., Sequence[Array]], arrays: Sequence[Array], *scalars: Any
    ) -> Sequence[Array]:
        """`function(*arrays, *scalars)`, for work that is opaque and has its own adjoint. Each replay calls it again.

        It writes no argument, reads no other array, and returns new arrays with memory of their own. It gives those
        their regions, and appends its own entry if the innermost tracer has `entries`. Like steps give an equal one.
        """
        results = self.unheard(function, *arrays, *scalars)
        self.made(WorkKind.CALL, tracer.level, arrays, results, [*map(settled, scalars)], function)
        return results

    def launched(self, launch: Launch, tracer: Tracer | None) -> bool:
        overload, queue, ranges, arrays, scalars, workgroup = launch
        if recording.deferred_on():
            raise LaunchError("a step of ad.checkpointed cannot capture a graph. Capture it first.", calling_line())
        level, number = (tracer.level, settled) if tracer else (UNTRACED, primal)
        read = overload.remembered("needs contents", partial(_needing_contents, overload))
        work = partial(tracer.launch if tracer else self._submit_below, launch)
        detail = overload, ranges, workgroup
        with queue.current():
            self.record(WorkKind.LAUNCH, level, arrays, read, overload.writes, [*map(number, scalars)], detail, work)
        return True

    def lifted(self, array: Array, floats: Sequence[Float]) -> None:
        self.record(WorkKind.LIFT, self.tracer.level, [array], (), (), [floats], None, lambda: None)

    def _submit_below(self, launch: Launch) -> None:
        with under(self.below):
            submit(launch)

    def launch(self, launch: Launch) -> bool:
        return self.launched(launch, None) if self.is_listening and all(launch.ranges) else super().launch(launch)

    def assign(self, target: Array, value: Any) -> bool:
        if not self.is_listening or isinstance(target, Irregular) or not target.size:
            return super().assign(target, value)
        value = primal(value)
        arrays, scalars = [target], [value]
        if not isinstance(value, RuntimeNumber | int | float | complex | np.generic):
            source = as_array(value)
            if source is None or isinstance(source, Irregular):
                values = np.array(value if source is None else peek(source), target.dtype)
                source = self._constant(values)
            arrays, scalars = [target, source], []

        def work() -> None:
            with under(self.below):
                assign_to(target, value)

        self.record(WorkKind.ASSIGN, UNTRACED, arrays, range(1, len(arrays)), (0,), scalars, None, work)
        return True

    def command(self, queue: Queue, command: Command) -> bool:
        if not self.is_listening or isinstance(command, Order | Download):
            return super().command(queue, command)

        def row(position: int, address: int, nbytes: int) -> Array:
            return array_at(backend_of(queue), command.allocations[position], address, (nbytes,), (1,), BYTE)

        def work() -> None:
            with under(self.below):
                queue.submit(command)

        if isinstance(command, Copy):
            arrays = [row(0, command.to, command.nbytes), row(1, command.at, command.nbytes)]
        elif isinstance(command, Upload):
            values = command.values.reshape(-1).view(BYTE)
            arrays = [row(0, command.address, values.size), self._constant(values)]
        elif isinstance(command, Clear):
            arrays = [row(0, command.address, command.nbytes)]
        elif command.allocations or command.kernel:
            raise DifferentiationError("ad.checkpointed cannot replay this work. Use a plain loop.", calling_line())
        else:
            return super().command(queue, command)
        self.record(WorkKind.ASSIGN, UNTRACED, arrays, range(1, len(arrays)), (0,), [0] * (2 - len(arrays)), None, work)
        return True

    def _constant(self, values: HostArray) -> Array:
        """A private copy on the host, which steps that give the same values share."""
        values = np.asarray(values, order="C")
        raw = values.reshape(-1).view(BYTE)
        key = values.shape, values.dtype, zlib.crc32(raw.data)
        if key not in self._constants or not np.array_equal(self._constants[key][0], raw):
            copy = borrow(own := values.copy())
            allocation_of(copy).shared = False
            self._constants[key] = own.reshape(-1).view(BYTE), copy.backend.asarray(copy)
        return self._constants[key][1]

    def allocated(self, allocation: Allocation) -> None:
        if self.is_listening:
            self._allocated.add(allocation.stamp)
        super().allocated(allocation)

    def expose(self, array: Array) -> None:
        super().expose(array)
        if array.backend.device.is_host or allocation_of(array).shared:
            self._save(array)

    def exposed_elsewhere(self, array: Array) -> None:
        if self._thread != threading.get_ident() and (buffer := self.snapshots.buffers.get(allocation_of(array))):
            buffer.save()

    def _save(self, array: Array) -> None:
        if buffer := self.snapshots.buffers.get(allocation_of(array)):
            with under(self.tracer.below):
                self.unheard(buffer.save)

    def before_eager(self, given: Sequence[Any]) -> None:
        """What that function leaves in an array counts as another buffer."""
        for array in [each for each in given if isinstance(each, Array)]:
            allocation = allocation_of(array)
            self._mirrors.mark_stale(array)
            if not self.tracer.regions.find(array):
                self._save(array)
                self.snapshots.buffers.pop(allocation, None)
                self._allocated.discard(allocation.stamp)
                if (number := self._by_stamp.pop(allocation.stamp, None)) is not None:
                    self._slots[number].allocation = None
        super().before_eager(given)

    def used_elsewhere(self, arrays: Sequence[Any], scalars: Sequence[Any], written: Sequence[Array]) -> None:
        if self._thread != threading.get_ident() and any(
            allocation in self.snapshots.buffers or allocation.stamp in self._by_stamp
            for allocation in map(allocation_of, written)
        ):
            raise DifferentiationError(
                "the steps of ad.checkpointed use this array on another thread, which cannot follow it here. Write it "
                "from the thread that called ad.grad.",
                calling_line(),
            )

    def reported(self, queue: Queue, fault: Error | None) -> None:
        self.has_faults |= fault is not None


def _needing_contents(overload: Overload) -> tuple[int, ...]:
    """The derivative of an atomic may need what was there, even if the kernel does not."""
    kernel = overload.kernel
    updated = {op.memory for op in kernel.body.walk() if op.name != "store"}
    return tuple(n for n, array in enumerate(kernel.arrays) if n in overload.reads or array in updated)


def _covers(
    arrays: Sequence[Array], position: int, scalars: Sequence[Any], overload: Overload, ranges: Any, workgroup: Any
) -> bool:
    from ka.program.effects import effects
    from ka.program.record import Parameter

    numbers = [Parameter(0) if isinstance(scalar, Tracked) else scalar for scalar in scalars]
    uses, may_fail = effects(LaunchEntry(overload, ranges, [*map(Buffers().view, arrays)], numbers, workgroup))
    return not may_fail and uses[position].covered == tuple((0, extent) for extent in arrays[position].shape)


def _require_one_type(array: Array, copied_as: np.dtype[Any]) -> None:
    """Outer tracers follow snapshots, each of which copies a whole allocation as numbers of one type."""
    row = whole(array.backend, allocation_of(array), copied_as)
    if row.dtype != copy_type(array.dtype) or is_unaligned(array):
        raise DifferentiationError(
            "ad.checkpointed has no second derivatives for records that are not aligned, or whose floats differ in "
            "type. Make the dtype with align=True and one type of float, or use a plain loop.",
            calling_line(),
        )

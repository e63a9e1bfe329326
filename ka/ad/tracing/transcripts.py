"""The work by which a function's results follow from its arguments, as a pure function that can be run again.

Note [Transcripts]
The function runs once, under the recorders that are open. Only work that depends on the arguments is written down.
Whatever that work reads besides, captured or just computed, becomes a constant: an array that the caller gets, with
any derivatives that outer tracers gave it. So a transcript has no hidden inputs, and playing it writes no old memory.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ka.abi.contract import Allocation
from ka.ad.scratch import zeros
from ka.ad.tracing import external
from ka.ad.tracing.floats import Float, settled
from ka.ad.tracing.primitives import arrays_among
from ka.ad.tracing.provenance import is_whole
from ka.ad.tracing.regions import ActiveRegion
from ka.ad.tracing.saving import Saver
from ka.ad.tracing.tracer import Differentiated, Tracer
from ka.device.commands import Clear, Command, Order
from ka.device.queues import Queue
from ka.device.recording import under
from ka.launch.overloads import Overload
from ka.launch.record import Launch, submit
from ka.memory.arrays import Array, HostArray
from ka.memory.backends import Backend
from ka.memory.geometry import Ints
from ka.memory.interop.foreign import Borrowed
from ka.memory.views import address_of, allocation_of, current_queue, is_contiguous, layout_of, place_of, view_of
from ka.program.jit.function import Jitted
from ka.program.primitives import Primitive, apply


class _InSlot(NamedTuple):
    """A view of memory that the transcript makes. With no slot, it is one of which a launch uses only the layout."""

    slot: int | None
    offset: int
    shape: Ints
    strides: Ints
    dtype: np.dtype[Any]
    backend: Backend


_Source = _InSlot | int  # or else the position of a constant


class _NewSlot(NamedTuple):
    slot: int
    backend: Backend
    nbytes: int
    contents: int | None  # a constant, or else zeros


class _Launched(NamedTuple):
    overload: Overload
    ranges: tuple[range, ...]
    workgroup: tuple[int, ...]
    sources: tuple[_Source, ...]
    numbers: range  # positions


class _Applied(NamedTuple):
    primitive: Primitive | int  # or the position of one that is not static
    sources: tuple[_Source, ...]
    slots: tuple[int, ...]


class _Send(NamedTuple):
    operation: _ByText
    sources: tuple[_Source]
    slot: int


class _Receive(NamedTuple):
    slot: int


class _ByText:
    """Linear maps are alike if they are written alike."""

    def __init__(self, value: external.LinearMap) -> None:
        self.value, self._text = value, repr(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByText) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


_Work = _NewSlot | _Launched | _Applied | _Send | _Receive


class Transcript:
    """Like work gives the same object, which keeps what was compiled for it. The first slots are the arguments."""

    def __init__(self, work: tuple[_Work, ...], results: tuple[_Source, ...], changed: frozenset[int]) -> None:
        self._work, self._results, self._changed = work, results, changed
        self.length = len(work)
        self.plays = 0
        self.has_only_launches = all(isinstance(each, _NewSlot | _Launched) for each in work)
        self._jitted: dict[Hashable, Jitted] = {}
        last = {each.slot: n for n, step in enumerate(work) for each in _in_slots(getattr(step, "sources", ()))}
        self._ends: dict[int, list[Any]] = {}
        for slot in last.keys() - {each.slot for each in _in_slots(results)}:
            self._ends.setdefault(last[slot], []).append(slot)

    def jitted(self, function: Callable[..., Any], *key: Hashable) -> Jitted:
        """For a function that plays it."""
        return self._jitted.get((function, *key)) or self._jitted.setdefault((function, *key), Jitted(function))

    def play(self, bindings: TranscriptInputs, arguments: Sequence[Array]) -> list[Array]:
        """Under this thread's recorders. A result may share the memory of an argument or a constant."""
        constants, numbers, primitives = bindings
        slots = {n: x if is_contiguous(x) and n not in self._changed else x.copy() for n, x in enumerate(arguments)}
        in_flight: dict[int, external.Finish] = {}

        def made(source: _Source) -> Array:
            if isinstance(source, int):
                return constants[source]
            slot, offset, shape, strides, dtype, backend = source
            return view_of(backend.empty(2, complex) if slot is None else slots[slot], offset, shape, strides, dtype)

        for position, step in enumerate(self._work):
            if isinstance(step, _Launched):
                queue, scalars = current_queue(step.overload.backend), [numbers[n] for n in step.numbers]
                submit(Launch(step.overload, queue, step.ranges, [*map(made, step.sources)], scalars, step.workgroup))
                queue.settle()
            elif isinstance(step, _NewSlot) and step.contents is None:
                slots[step.slot] = zeros(current_queue(step.backend), (step.nbytes,), np.uint8)
            elif isinstance(step, _NewSlot) and step.contents is not None:
                slots[step.slot] = constants[step.contents].copy()
            elif isinstance(step, _Applied):
                primitive = primitives[step.primitive] if isinstance(step.primitive, int) else step.primitive
                results = arrays_among(apply(primitive, *map(made, step.sources)))
                slots.update(zip(step.slots, [x if is_whole(x) else x.copy() for x in results], strict=True))
            elif isinstance(step, _Send):
                in_flight[step.slot] = external.start(step.operation.value, made(step.sources[0]))
            else:
                slots[step.slot] = in_flight.pop(step.slot)().array
            for slot in self._ends.get(position, ()):
                slots.pop(slot, None)
        return [*map(made, self._results)]


def _in_slots(sources: Sequence[_Source]) -> list[_InSlot]:
    return [each for each in sources if isinstance(each, _InSlot)]


_shared_transcript = lru_cache(maxsize=64)(Transcript)


class TranscriptInputs(NamedTuple):
    """What a transcript takes beside its arguments."""

    constants: Sequence[Array]
    numbers: Sequence[Any]
    primitives: Sequence[Primitive]


class Transcriber(Tracer):
    """See Note [Transcripts]. Its regions are the memory that depends on the arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.is_faithful = True  # until the function does something that cannot be written down
        self._work: list[_Work] = []
        self._slots: dict[ActiveRegion, int] = {}
        self._count = 0
        self._changed: set[int] = set()
        self._constants: list[Array] = []
        self._positions: dict[Allocation, dict[Hashable, int]] = {}
        self._numbers: list[Any] = []
        self._primitives: list[Primitive] = []
        self._saver = Saver(self.watchlist)
        self._blank: set[int] = set()  # the stamps of new memory that holds zeros or nothing

    def give_up(self) -> None:
        self.is_faithful = False

    def before_shared_write(self) -> None:
        """Another library could read what is written, unseen."""
        self.give_up()

    def add_argument(self, array: Array) -> None:
        """It must be the whole of its allocation."""
        self._bind(array, self._new_slot())

    def finish(self, results: Sequence[Array]) -> tuple[Transcript, TranscriptInputs]:
        sources = tuple(map(self._source, results))
        self._saver.forget()
        constants = tuple([each.backend.asarray(each) for each in self._constants])
        transcript = _shared_transcript(tuple(self._work), sources, frozenset(self._changed))
        return transcript, TranscriptInputs(constants, tuple(self._numbers), tuple(self._primitives))

    def _new_slot(self) -> int:
        self._count += 1
        return self._count - 1

    def _bind(self, array: Array, slot: int) -> None:
        self._slots[self.regions.add(array)] = slot

    def _source(self, array: Array) -> _Source:
        if region := self.regions.find(array):
            return _InSlot(self._slots[region], address_of(array) - region.address, *layout_of(array))
        known, key = self._positions.setdefault(allocation_of(array), {}), (place_of(array), array.dtype)
        if key not in known:
            known[key] = len(self._constants)
            self._constants.append(array)
            self._saver.keep(array, partial(self._constants.__setitem__, known[key]))
        return known[key]

    def _begin(self, array: Array) -> None:
        """This memory is about to depend on the arguments."""
        allocation, contents = allocation_of(array), None
        lead = address_of(array) - allocation.address
        if isinstance(array, Borrowed):
            self.give_up()
        elif allocation.shared:
            self.before_shared_write()
        if allocation.shared or allocation.stamp not in self._blank:
            if lead % array.itemsize or allocation.nbytes % array.itemsize:
                self.give_up()
            contents = len(self._constants)
            whole = view_of(array, -lead, (allocation.nbytes // array.itemsize,), (array.itemsize,))
            self._constants.append(whole.copy())
        self._bind(array, slot := self._new_slot())
        self._work.append(_NewSlot(slot, array.backend, allocation.nbytes, contents))

    def launch(self, launch: Launch) -> bool:
        overload, queue, ranges, arrays, scalars, workgroup = launch
        if not all(ranges):
            return True
        read, written = [arrays[n] for n in overload.reads], [arrays[n] for n in overload.writes]
        with under(self.below), queue.current():
            if any(map(self.follows, (*read, *written))):
                for array in written:
                    if array.size and not self.follows(array):
                        self._begin(array)
                used = {*overload.reads, *overload.writes}
                sources = [
                    self._source(array) if n in used and array.size else _InSlot(None, 0, *layout_of(array))
                    for n, array in enumerate(arrays)
                ]
                self._changed.update(self._slots[region] for region in map(self.regions.find, written) if region)
                numbers = range(len(self._numbers), len(self._numbers) + len(scalars))
                self._numbers += map(settled, scalars)
                self._work.append(_Launched(overload, ranges, workgroup, tuple(sources), numbers))
            self.before_access(read, written)
            submit(launch)
        return True

    def before_access(self, read: Sequence[Array], written: Sequence[Array]) -> None:
        super().before_access(read, written)
        for array in written:
            self._saver.before_write(array)
            self._positions.pop(allocation_of(array), None)
            self._blank.discard(allocation_of(array).stamp)

    def before_exposure(self, array: Array) -> None:
        self._saver.save_allocation(allocation_of(array))
        self._positions.pop(allocation_of(array), None)

    def allocated(self, allocation: Allocation) -> None:
        self._blank.add(allocation.stamp)
        super().allocated(allocation)

    def command(self, queue: Queue, command: Command) -> bool:
        for allocation in () if isinstance(command, Order) else command.allocations:
            if allocation.stamp in self.regions.by_stamp or allocation in self._positions:
                self.give_up()
            if not isinstance(command, Clear):
                self._blank.discard(allocation.stamp)
        with under(self.below):
            queue.submit(command)
        return True

    def call_primitive(self, primitive: Primitive, operands: Sequence[Array]) -> list[Any]:
        with under(self.below):
            self.before_access(operands, [])
            results = apply(primitive, *operands)
            if not (any(map(self.follows, operands)) or primitive.is_collective):
                return results
            sources, results = tuple(map(self._source, operands)), [*map(_copied, results)]
        slots = tuple([self._new_slot() for _ in arrays_among(results)])
        for result, slot in zip(arrays_among(results), slots):
            self._bind(result, slot)
        self._work.append(_Applied(primitive if primitive.is_static else len(self._primitives), sources, slots))
        self._primitives += [] if primitive.is_static else [primitive]
        return results

    def start_linear_map(self, operation: external.LinearMap, source: Array, modes: str, activity: int) -> Any:
        """Written down even if this process sends a constant, as another may not."""
        self.peers = operation.peers if operation.peers.size > 1 else self.peers
        with under(self.below):
            self._work.append(_Send(_ByText(operation), (self._source(source),), slot := self._new_slot()))
            finish_below = external.start(operation, source, modes, activity)

        def finish() -> external.Received:
            with under(self.below):
                received = finish_below()
                received = received._replace(array=received.array.copy())
            self._bind(received.array, slot)
            self._work.append(_Receive(slot))
            return received

        return finish

    def call_jitted(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return jitted.function(*args, **kwargs)

    def expose(self, array: Array) -> None:
        if self.follows(array):
            self.give_up()
        self.arguments.accessed([array], [])
        if array.backend.device.is_host:
            with under(self.below):
                self.before_exposure(array)
        if self.below:
            self.below.expose(array)

    def before_eager(self, given: Sequence[Any]) -> None:
        if any(isinstance(each, Array) and self.follows(each) for each in given):
            self.give_up()
        super().before_eager([each for each in given if not (isinstance(each, Array) and self.follows(each))])

    def before_host_step(self) -> None:
        self.give_up()
        super().before_host_step()

    def before_rule(self) -> None:
        self.give_up()

    def before_loop(self) -> None:
        self.give_up()

    def after_move(self, target: Array, source: Array, region: ActiveRegion) -> None:
        self.give_up()

    def lift(self, array: Array, region: ActiveRegion, values: HostArray) -> Sequence[Any]:
        self.give_up()
        numbers: list[Any] = values.ravel().tolist()
        return numbers

    def differentiate(self, launch: Launch, part: Differentiated) -> None:
        raise AssertionError

    def derive(self, value: Any, slopes: Sequence[tuple[Float, Any]]) -> Float:
        raise AssertionError


def _copied(result: Any) -> Any:
    return result.copy() if isinstance(result, Array) else result

"""A jitted function and its reverse pass as replays between a framework's own buffers, with no tracer and no Python.

Note [Pure replays]
A bridge's function may update its arguments, and its results belong to the framework. The general path sees to both by
copying. Here those copies are entries of a record, so the optimiser keeps only the ones that matter. This serves a
recording that is one stretch of launches, and that changes nothing but its arguments. Any other takes the general path.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from types import MethodType
from typing import Any, NamedTuple, TypeAlias

from ka.abi.contract import Allocation
from ka.ad.tracing import jitted
from ka.ad.tracing.entries import run_backward
from ka.ad.tracing.operations import is_inexact
from ka.ad.tracing.provenance import is_whole
from ka.ad.tracing.record_adjoints import DeferringRecorder, Underivable, joined, stretches, submit_record
from ka.ad.tracing.reverse_tracer import ReverseTracer
from ka.ad.tracing.sweep import Sweep
from ka.device.recording import under
from ka.dtypes import BYTE
from ka.errors import Error
from ka.memory.arrays import Array
from ka.memory.views import address_of, allocation_of, assign_to, current_queue, is_contiguous
from ka.program.inputs import groups
from ka.program.jit.function import Jitted
from ka.program.jit.holders import BoundMethod
from ka.program.jit.recordings import CallRecording
from ka.program.numbers import NumberTrace
from ka.program.passes.buffers import with_homes
from ka.program.record import CopyEntry, Entry, ProgramBuffer, Record
from ka.program.replay import Replay
from ka.program.segments import ArrayRecipe, HostStep, Places, Program, views_of
from ka.tracked import Tracked

Flatten: TypeAlias = Callable[[Any], tuple[list[Any], Any]]  # from a result to its leaves and its structure
Allocations: TypeAlias = Sequence[Allocation]  # each is the whole of a contiguous array
_MAX_REMEMBERED, _MAX_VARIANTS = 256, 8
_ALIGNMENT = 256


def is_jitted(function: Any) -> bool:
    return type(function.__func__ if type(function) in (BoundMethod, MethodType) else function) is Jitted


class _Unoptimised(NamedTuple):
    record: Record


class _StraightProgram(Program):
    """A recording with no step on the host."""

    def segment(self, record: Record) -> Any:
        return _Unoptimised(record)

    @property
    def results(self) -> list[Any]:
        return self._plan.seen

    @property
    def has_only_constants(self) -> bool:
        """Whether all the memory that it keeps is its own."""
        return not self._outside

    def parameters(self, arrays: Sequence[Array], numbers: Sequence[Any]) -> Sequence[Any] | None:
        values = self._plan.stages[0](numbers, {})
        return None if (self._outside or self._tables) and not self._stands(arrays) else values


def _straightened(recorded: CallRecording) -> _StraightProgram | None:
    given = recorded.program
    if given.has_streams or not recorded.update.is_pure or HostStep in map(type, given.work.entries):
        return None
    program = _StraightProgram(given.work, given.written, False, True)
    return program if len(program.records) == 1 else None


class MatchedCall(NamedTuple):
    """A call of a jitted function that one of its recordings stands for."""

    recorded: CallRecording
    program: _StraightProgram
    known: list[Any]
    arrays: list[Array]
    parameters: Sequence[Any]
    positions: tuple[int, ...]  # of the framework's inputs among `arrays`

    @property
    def identity(self) -> Hashable:
        """Equal for calls that are one function of the inputs. None if it reads other arrays, which may change."""
        is_closed = self.program.has_only_constants and len(self.arrays) == len(self.positions)
        return (self.program, self.positions, repr(self.parameters)) if is_closed else None


def distinct(inputs: Sequence[Array]) -> Sequence[Array]:
    """With a copy for each repeat of an array, as the function that was recorded had."""
    addresses = [*map(address_of, inputs)]
    if len(set(addresses)) == len(addresses):
        return inputs
    return [x if addresses.index(address_of(x)) == n else x.copy() for n, x in enumerate(inputs)]


def match(function: Any, args: Any, kwargs: Any, inputs: Sequence[Array], is_varied: bool) -> MatchedCall | None:
    """For a function that `is_jitted`. The `inputs` are among the arguments, and writable if it may update them."""
    if type(function) is not Jitted:
        function, args = function.__func__, (function.__self__, *args)
    found = jitted.recordings_for(function, args, kwargs)
    if not is_varied:
        found = itertools.chain(function.recordings_for(args, kwargs), found)
    for recorded, (known, arrays, numbers) in found:
        own = vars(recorded)
        program = own["straight"] if "straight" in own else own.setdefault("straight", _straightened(recorded))
        if program is None or any(isinstance(number, Tracked) for number in numbers):
            return None
        if (parameters := program.parameters(arrays, numbers)) is not None:
            where = {id(array): n for n, array in enumerate(arrays)}
            positions = tuple([where.get(id(array), -1) for array in inputs])
            return None if -1 in positions else MatchedCall(recorded, program, known, arrays, parameters, positions)
    return None


class ReplayTape(NamedTuple):
    parameters: Sequence[Any]
    allocations: list[Allocation]


class PureReplay:
    """See Note [Pure replays]. Every array that it is given is contiguous.

    The backward pass reads the inputs at `lent` again. Of all else that it needs, the forward pass keeps a copy.
    """

    def __init__(self, call: MatchedCall, flatten: Flatten, varied: Sequence[int], lent: Sequence[int]) -> None:
        (self._record,) = call.program.records
        self.lent, self.backend, trace = lent, self._record.backend, NumberTrace()
        try:
            work = DeferringRecorder(self.backend, trace)
            self._transcribe(work, call, flatten, varied, [*map(trace.add, call.parameters)])
            self.stage = trace.compile(work.wanted)[0]
        finally:
            trace.close()

    def _transcribe(
        self, work: DeferringRecorder, call: MatchedCall, flatten: Flatten, varied: Sequence[int], numbers: list[Any]
    ) -> None:
        record, backend, tracer = self._record, self.backend, ReverseTracer()
        inputs = [call.arrays[n] for n in call.positions]
        overlapping = {n for group in groups(call.arrays) for n, _ in group}  # type: ignore[attr-defined]
        if overlapping.intersection(call.positions) or len(set(call.positions)) < len(inputs):
            raise Underivable
        if not all(x.size and is_contiguous(x) and x.backend is backend and not x.dtype.names for x in inputs):
            raise Underivable
        if any(view.buffer.backend is not backend for entry in record.entries for view in views_of(entry)):
            raise Underivable
        sources, fixed = call.program.work.sources, call.program.work.memory.fixed
        own = {position: buffer for buffer, position, _ in sources}
        arguments = [own[position] for position in call.positions]
        self._sources = [each for each in sources if each.buffer in record.inputs and each.buffer not in arguments]
        self._fixed = [allocation for buffer, allocation in fixed.items() if buffer in record.inputs]
        captured = [*[each.buffer for each in self._sources], *[each for each in fixed if each in record.inputs]]
        written = {view.buffer for entry in record.entries for view in entry.writes}
        if not written.isdisjoint(captured):
            raise Underivable

        given = [backend.empty(x.shape, x.dtype) for x in inputs]  # these are never touched
        others = [backend.empty(buffer.nbytes, BYTE) for buffer in captured]
        made = [backend.empty(buffer.nbytes, BYTE) for buffer in record.outputs]
        with under(work):
            taken = [x.copy() if buffer in written else x for x, buffer in zip(given, arguments)]
            pairs = zip([*arguments, *captured, *record.outputs], [*taken, *others, *made])
            places: Places = {buffer: (allocation_of(array), address_of(array)) for buffer, array in pairs}
            for n in varied:
                tracer.regions.add(taken[n])
            if varied:
                tracer.follow(lambda: submit_record(record, places, numbers))
                tracer.saver.forget()
            else:
                submit_record(record, places, numbers)
            results = self._results(call, flatten, places, dict(zip(map(id, inputs), taken)))
            outputs = _apart(results, [*given, *others])
        self.input_shapes, self.shapes = ([(x.shape, x.dtype) for x in arrays] for arrays in (given, outputs))
        self.has_complex = any(x.dtype.kind == "c" for x in (*given, *outputs))
        self._forward_entries, work.entries = work.entries, []

        seeds = [backend.empty(y.shape, y.dtype) for y in results if is_inexact(y)]
        with under(work):
            sweep = Sweep()
            for y, seed in zip(filter(is_inexact, results), seeds):
                if not (region := tracer.regions.find(y)):
                    continue
                if is_whole(y) and region not in sweep.shadows.buffers:  # the optimiser sees through a copy best
                    assign_to(sweep.shadows.view(region.view(y)), seed)
                else:
                    sweep.seed(region.view(y), seed)
            run_backward(tracer.entries or [], sweep)
            gradients = _apart([sweep.gradient(tracer.view(taken[n])) for n in varied], [])
        self._backward_entries = work.entries
        self._inputs, self._captured, self._outputs, self._seeds, self._gradients = (
            [*map(work.buffer_of, arrays)] for arrays in (given, others, outputs, seeds, gradients)
        )

    def _results(self, call: MatchedCall, flatten: Flatten, places: Places, taken: dict[int, Array]) -> list[Array]:
        recipes = call.program.results
        if not all(type(each) is ArrayRecipe and not each.convert and each.view.buffer in places for each in recipes):
            raise Underivable
        values = [recipe.make(places) for recipe in recipes]
        leaves, self.structure = flatten(call.recorded.update.apply(list(call.known), values))
        found = taken | {id(value): value for value in values}
        if not all(id(leaf) in found and leaf.size and not leaf.dtype.names for leaf in leaves):
            raise Underivable
        return [found[id(leaf)] for leaf in leaves]

    def _optimised(
        self, entries: list[Entry], inputs: list[ProgramBuffer], outputs: list[ProgramBuffer]
    ) -> list[Entry]:
        from ka.program.passes.pipeline import optimise

        return optimise(Record(self.backend, entries, inputs, outputs)).entries

    @cached_property
    def _passes(self) -> tuple[Replay, Replay]:
        given, lent = [*self._inputs, *self._captured], [self._inputs[n] for n in self.lent]
        seen = [*given, *self._outputs]
        made = dict.fromkeys(view.buffer for entry in self._forward_entries for view in entry.writes)
        tapes = [buffer for buffer in made if buffer not in seen]
        backward = self._optimised(self._backward_entries, [*seen, *tapes, *self._seeds], self._gradients)
        views = [view for entry in backward for view in views_of(entry)]
        needed = {view.buffer for entry in backward for view in entry.reads}
        tapes = [buffer for buffer in tapes if buffer in needed]
        forward = self._optimised(self._forward_entries, given, [*self._outputs, *tapes])
        homes, copied = {}, [buffer for buffer in seen if buffer in needed and buffer not in lent]
        for n, offset, nbytes in stretches(copied, views):
            buffer, start = copied[n], offset % _ALIGNMENT
            tapes.append(copy := ProgramBuffer(-1, self.backend, Allocation(0, start + nbytes, None)))
            homes[buffer] = copy, start - offset
            forward = [
                *forward,
                CopyEntry(copy.bytes_at(start, nbytes), buffer.bytes_at(buffer.address + offset, nbytes)),
            ]
        tapes, (forward, backward) = joined(tapes, forward, [with_homes(entry, homes) for entry in backward])
        return (
            Replay(Record(self.backend, forward, seen, tapes)),
            Replay(Record(self.backend, backward, [*lent, *self._seeds, *self._gradients, *tapes], [])),
        )

    @cached_property
    def _both(self) -> Replay:
        given = [*self._inputs, *self._captured, *self._seeds]
        entries = self._optimised([*self._forward_entries, *self._backward_entries], given, self._gradients)
        return Replay(Record(self.backend, entries, [*given, *self._gradients], []))

    @property
    def records(self) -> list[Record]:
        """Those of the two passes."""
        return [replay.record for replay in self._passes]

    def _run(self, replay: Replay, call: MatchedCall, parameters: Any, others: Allocations) -> list[Allocation]:
        arrays, allocations, addresses = call.arrays, [], []
        for position in call.positions:
            allocations.append(allocation_of(arrays[position]))
            addresses.append(address_of(arrays[position]))
        for _, position, lead in self._sources:
            allocations.append(allocation_of(arrays[position]))
            addresses.append(address_of(arrays[position]) - lead)
        for allocation in (*self._fixed, *others):
            allocations.append(allocation)
            addresses.append(allocation.address)
        return replay.run(allocations, parameters, current_queue(self.backend), addresses)

    def forward(self, call: MatchedCall, parameters: Sequence[Any], outputs: Allocations) -> ReplayTape:
        return ReplayTape(parameters, self._run(self._passes[0], call, parameters, outputs))

    def backward(self, tape: ReplayTape, memory: Allocations) -> None:
        """On the lent inputs, the seeds and the gradients."""
        self._passes[1].run([*memory, *tape.allocations], tape.parameters, current_queue(self.backend))

    def pull(self, call: MatchedCall, parameters: Sequence[Any], memory: Allocations) -> None:
        """Both passes as one, on the seeds and the gradients, without the forward work that those do not need."""
        self._run(self._both, call, parameters, memory)


def _apart(arrays: Sequence[Array], others: Sequence[Array]) -> list[Array]:
    """Each as the whole of an allocation of its own."""
    found, used = [], set(map(allocation_of, others))
    for array in arrays:
        if allocation_of(array) in used or not is_whole(array):
            array, source = array.backend.empty(array.shape, array.dtype), array
            assign_to(array, source)
        used.add(allocation_of(array))
        found.append(array)
    return found


class PureReplays:
    """Those of one function whose results are flattened in one way."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[PureReplay | None]] = {}

    def find(
        self, call: MatchedCall, flatten: Flatten, varied: tuple[int, ...], lent: tuple[int, ...] = ()
    ) -> tuple[PureReplay, Sequence[Any]] | None:
        """With its parameters for this call."""
        known = self._known.get(key := (call.program, call.positions, varied, lent))
        if known is None:
            if len(self._known) >= _MAX_REMEMBERED:
                self._known.clear()
            known = self._known.setdefault(key, [])
        for replay in known:
            if replay is None:
                return None
            if (parameters := replay.stage(call.parameters)) is not None:
                return replay, parameters
        if len(known) >= _MAX_VARIANTS:  # as integers may size its tapes
            return None
        replay = None
        with suppress(Underivable, Error):  # the general path raises it again
            replay = PureReplay(call, flatten, varied, lent)
        known.append(replay)
        if replay is None or (parameters := replay.stage(call.parameters)) is None:
            return None
        return replay, parameters

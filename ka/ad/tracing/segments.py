"""Runs a jitted function's record under tracers: as one entry in reverse mode, and otherwise launch by launch."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from ka.abi.contract import Allocation
from ka.ad.tracing.entries import Reversible
from ka.ad.tracing.faults import Outcome
from ka.ad.tracing.floats import Float, settled
from ka.ad.tracing.record_adjoints import RecordAdjoint, derive, submit_record
from ka.ad.tracing.regions import ActiveRegion
from ka.ad.tracing.reverse_tracer import ReverseTracer
from ka.ad.tracing.sweep import Sweep
from ka.ad.tracing.tracer import thread
from ka.device import recording
from ka.device.queues import Queue
from ka.dtypes import BYTE
from ka.errors import DifferentiationError, Error
from ka.memory.arrays import Array
from ka.memory.views import address_of, allocation_of, array_at, current_queue
from ka.program.record import Record
from ka.program.segments import Places
from ka.tracked import primal

_stamp_of = attrgetter("stamp")
_MAX_ADJOINTS = 8  # for one pattern of activity. Integers that size tapes may ask for more.


@dataclass(eq=False)
class TapedCall(Reversible):
    adjoint: RecordAdjoint
    queue: Queue
    parameters: Sequence[Any]
    floats: Sequence[Float]
    shadowed: Sequence[tuple[ActiveRegion, int]]  # with the address of each buffer
    born: Sequence[ActiveRegion]
    kept: list[Array]
    tapes: Sequence[Allocation]
    outcome: Outcome

    def reverse(self, sweep: Sweep) -> None:
        if fault := self.outcome.fault:
            raise DifferentiationError(
                "a jitted call failed, so what it wrote has no derivative. Catch its error outside ad.grad, or call "
                f"the function without ka.jit. It was: {fault.message}",
                fault.location,
            )
        adjoint, queue = self.adjoint, self.queue.owner.current
        if queue is not self.queue:
            queue.after(self.queue)
        allocations, addresses = [*map(allocation_of, self.kept)], [*map(address_of, self.kept)]
        for n, (_, offset, _) in enumerate(adjoint.kept):
            addresses[n] -= offset
        for region, address in self.shadowed:
            allocation, at = sweep.shadows.place(region, address)
            allocations.append(allocation)
            addresses.append(at)
        totals = [sweep.totals_for(queue, [self.floats[n] for n in each]) for each in adjoint.totals]
        for allocation in (*map(allocation_of, totals), *self.tapes):
            allocations.append(allocation)
            addresses.append(allocation.address)
        adjoint.backward.run(allocations, self.parameters, queue, addresses)
        for region in self.born:
            sweep.shadows.buffers.pop(region, None)


class DifferentiableSegment:
    """Its record is not optimised, as the passes know nothing of derivatives."""

    def __init__(self, record: Record, is_compiled: bool) -> None:
        self.record, self._is_compiled = record, is_compiled
        self._adjoints: dict[Hashable, list[RecordAdjoint | None]] = {}  # by what has a derivative

    def run(self, places: Places, numbers: Sequence[Any]) -> None:
        tracer = recording.thread.recorder
        if (
            self._is_compiled
            and type(tracer) is ReverseTracer
            and not (tracer.below or tracer.logs or thread.provenance)
        ):
            try:
                recording.thread.recorder = None
                if tracer.entries is not None and self._run_whole(tracer, tracer.entries, places, numbers):
                    return
            finally:
                recording.thread.recorder = tracer
        submit_record(self.record, places, numbers)

    def _adjoint(self, key: tuple[Any, Any], numbers: Sequence[Any]) -> tuple[RecordAdjoint, Sequence[Any]] | None:
        known = self._adjoints.get(key) or self._adjoints.setdefault(key, [])
        for adjoint in known:
            if adjoint is None:
                return None
            if (parameters := adjoint.stage(numbers)) is not None:
                return adjoint, parameters
        if len(known) >= _MAX_ADJOINTS:
            return None
        known.append(adjoint := derive(self.record, *key, numbers))
        return None if adjoint is None or (parameters := adjoint.stage(numbers)) is None else (adjoint, parameters)

    def _run_whole(self, tracer: ReverseTracer, entries: list[Reversible], places: Places, numbers: Any) -> bool:
        record, backend, by_stamp = self.record, self.record.backend, tracer.regions.by_stamp
        bound = [*map(places.__getitem__, record.inputs)]
        allocations, addresses = zip(*bound) if bound else ((), ())

        def part(n: int, offset: int, nbytes: int) -> Array:
            return array_at(backend, bound[n][0], bound[n][1] + offset, (nbytes,), (1,), BYTE)

        shared = [n for n, each in enumerate(allocations) if each.shared]
        if shared and any(tracer.follows(part(n, 0, record.inputs[n].nbytes)) for n in shared):
            return False
        floats: list[Float] = []
        positions: tuple[int, ...] = ()
        if Float in map(type, numbers):
            positions = tuple([n for n, number in enumerate(numbers) if tracer.owns(settled(number))])
            floats, numbers = [settled(numbers[n]) for n in positions], [*map(primal, numbers)]
        found = self._adjoint((tuple(map(by_stamp.__contains__, map(_stamp_of, allocations))), positions), numbers)
        if found is None or (shared and not found[0].gaining.keys().isdisjoint(shared)):
            return False
        adjoint, parameters = found
        if shared or tracer.arguments.lie_in(allocations):
            read = [part(n, 0, record.inputs[n].nbytes) for n in adjoint.read]
            tracer.before_access(read, [part(*each) for each in adjoint.written])
        else:  # only the saver can be concerned
            for stretch in adjoint.written:
                if tracer.saver.keeps_any(allocations[stretch[0]]):
                    tracer.saver.before_write(part(*stretch))
        tracer.uses += adjoint.is_use
        queue = current_queue(backend)
        outcome = tracer.outcomes.expect(queue, None)
        try:
            made = adjoint.forward.run(allocations, parameters, queue, addresses)
        except Error as fault:
            outcome.fault = fault
            entries.append(TapedCall(adjoint, queue, (), (), (), (), [], (), outcome))
            raise
        for buffer, allocation in zip(record.outputs, made):
            bound.append(places.setdefault(buffer, (allocation, allocation.address)))
        born = [
            tracer.regions.add(part(n, 0, nbytes))
            for n, nbytes in adjoint.gaining.items()
            if bound[n][0].stamp not in by_stamp
        ]
        if adjoint.shadowed:
            shadowed = [(by_stamp[bound[n][0].stamp], bound[n][1]) for n in adjoint.shadowed]
            kept, tapes = [part(*each) for each in adjoint.kept], made[len(record.outputs) :]
            entries.append(TapedCall(adjoint, queue, parameters, floats, shadowed, born, kept, tapes, outcome))
            for n, array in enumerate(kept):
                tracer.saver.keep(array, partial(kept.__setitem__, n))
        return True

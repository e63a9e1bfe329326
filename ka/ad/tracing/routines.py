"""Reverse mode for library routines. See Note [A routine is a launch]."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from ka.ad.tracing.entries import Reversible, run_backward
from ka.ad.tracing.regions import ActiveRegion
from ka.ad.tracing.reverse_tracer import ReverseTracer
from ka.ad.tracing.sweep import Sweep
from ka.ad.tracing.tracer import Differentiated
from ka.launch.record import Launch, submit
from ka.launch.routines import Routine, RoutineOverload
from ka.memory.arrays import Array
from ka.memory.views import assign_to
from ka.program.record import BufferView


def record_routine(tracer: ReverseTracer, launch: Launch, part: Differentiated) -> Reversible:
    """Call it, and keep the operands that its rule will read."""
    overload, arrays, regions = launch.overload, launch.arrays, part.by_position()
    assert isinstance(overload, RoutineOverload)
    submit(launch)
    routine, varied = overload.routine, [n for n in overload.reads if n in regions]
    sources, targets = ({n: regions[n].view(arrays[n]) for n in each} for each in (varied, part.activity.written))
    entry = _RoutineEntry(routine, len(overload.reads), list(overload.call.operands), sources, targets, part.born)
    for n in routine.needs(varied) if varied else ():
        entry.operands[n] = arrays[n]
        tracer.saver.keep(arrays[n], partial(entry.operands.__setitem__, n))
    return entry


@dataclass(eq=False)
class _RoutineEntry(Reversible):
    routine: Routine
    inputs: int
    operands: list[Any]
    sources: dict[int, BufferView]  # the operands with derivatives, by position
    targets: dict[int, BufferView]
    born: Sequence[ActiveRegion]

    @property
    def reads(self) -> Sequence[BufferView]:
        return list(self.sources.values())

    @property
    def writes(self) -> Sequence[BufferView]:
        return list(self.targets.values())

    def reverse(self, sweep: Sweep) -> None:
        shadows = sweep.shadows
        adjoints = [shadows.view(view) if view.buffer in shadows.buffers else None for view in self.targets.values()]
        if self.sources and any(adjoint is not None for adjoint in adjoints):
            shares = self.routine.adjoints(self.operands, adjoints, list(self.sources)) or self._transposed(adjoints)
            for view, share in zip(self.sources.values(), shares):
                sweep.add_share(view, share)
        for view, adjoint in zip(self.targets.values(), adjoints):
            if adjoint is not None and view.buffer not in self.born:
                assign_to(adjoint, 0)
        for region in self.born:
            sweep.shadows.buffers.pop(region, None)

    def _transposed(self, adjoints: Sequence[Array | None]) -> list[Array]:
        """The rule for tangents is linear, so its reverse pass at zero is the rule for adjoints."""
        tracer, sweep = ReverseTracer(), Sweep()
        zeros = {n: view.buffer.backend.zeros(view.shape, view.dtype) for n, view in self.sources.items()}
        views = [tracer.regions.add(zero).view(zero) for zero in zeros.values()]
        seeds = {n - self.inputs: adjoint for n, adjoint in zip(self.targets, adjoints) if adjoint is not None}
        given = [zeros.get(n) for n in range(self.inputs)]
        found = tracer.follow(lambda: list(islice(self.routine.tangents(self.operands, given), max(seeds) + 1)))
        tracer.saver.forget()
        for n, adjoint in seeds.items():
            if (tangent := found[n]) is not None and tracer.follows(tangent):
                sweep.seed(tracer.view(tangent), adjoint)
        run_backward(tracer.entries or [], sweep)
        return list(map(sweep.gradient, views))

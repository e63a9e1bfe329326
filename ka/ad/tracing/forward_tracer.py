"""Forward mode over a program: every launch that touches differentiated data also updates its tangents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ka.ad.modes import make_request, run_tangent
from ka.ad.tracing.floats import Float, times
from ka.ad.tracing.regions import ActiveRegion, ShadowBuffers
from ka.ad.tracing.tracer import Differentiated, Tracer, numbers
from ka.launch.record import Launch, submit
from ka.memory.arrays import Array, HostArray
from ka.memory.views import assign_to


def push_through_routine(launch: Launch, part: Differentiated, directions: Sequence[ShadowBuffers]) -> None:
    """Call it, and apply its rule in each direction. See Note [A routine is a launch]."""
    overload, arrays, regions = launch.overload, launch.arrays, part.by_position()
    assert overload.routine
    submit(launch)
    for direction in directions:
        known = {n: direction.of(region, arrays[n]) for n, region in regions.items()}
        given, is_varied = [known.get(n) for n in overload.reads], not known.keys().isdisjoint(overload.reads)
        found = dict(zip(overload.writes, overload.routine.tangents(arrays, given))) if is_varied else {}
        for n in part.activity.written:
            assign_to(known[n], 0 if found.get(n) is None else found[n])


class ForwardTracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.tangents = ShadowBuffers()

    def differentiate(self, launch: Launch, part: Differentiated) -> None:
        if launch.overload.routine:
            push_through_routine(launch, part, [self.tangents])
            return
        shadows = {n: [self.tangents.of(region, launch.arrays[n])] for n, region in part.by_position().items()}
        request = make_request(launch, shadows, part.activity.floats, (), 1, accumulates=False)
        run_tangent(launch, request, shadows, [number.derivative for number in part.floats])

    def derive(self, value: Any, slopes: Sequence[tuple[Float, Any]]) -> Float:
        return Float(self, value, sum(times(operand.derivative, slope) for operand, slope in slopes))

    def after_move(self, target: Array, source: Array, region: ActiveRegion) -> None:
        assign_to(self.tangents.of(self.regions.add(target), target), self.tangents.of(region, source))

    def lift(self, array: Array, region: ActiveRegion, values: HostArray) -> Sequence[Float]:
        tangents = numbers(self.tangents.of(region, array))
        return [Float(self, *pair) for pair in zip(values.ravel().tolist(), tangents.ravel().tolist())]

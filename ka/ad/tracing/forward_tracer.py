"""Forward mode over a program: every launch that touches differentiated data also updates its tangents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ka.ad.modes import make_request, run_tangent
from ka.ad.tracing.floats import Float, times
from ka.ad.tracing.regions import ActiveRegion, ShadowBuffers
from ka.ad.tracing.tracer import Differentiated, Tracer, numbers
from ka.launch.record import Launch
from ka.memory.arrays import Array, HostArray
from ka.memory.views import assign_to


class ForwardTracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.tangents = ShadowBuffers()

    def differentiate(self, launch: Launch, part: Differentiated) -> None:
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

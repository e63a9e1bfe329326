"""The reverse pass of a launch that the user differentiates, and the gradients of its scalars."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ka.ad.modes import Recording, Shadows, new_totals
from ka.compiler.autodiff.interface import Request
from ka.device.queues import refuse_in_capture
from ka.device.recording import is_differentiating, on_host
from ka.launch.record import Launch
from ka.memory.arrays import Array
from ka.memory.views import peek


def refuse_captured_scalars(launch: Launch, request: Request) -> None:
    if request.scalars:
        remedy = "Pass the number in an array, with ad.Duplicated, and read its shadow after graph.launch()."
        refuse_in_capture(launch.backend, "an Active gradient, which is returned to the host,", remedy)


def run_backward(recording: Recording, shadows: Shadows) -> Array | None:
    request = recording.plan.request
    totals = new_totals(recording.launch.queue, len(request.scalars), request.width) if request.scalars else None
    recording.backward(shadows, totals)
    recording.launch.queue.settle()
    return totals


def read_totals(recording: Recording, totals: Array | None) -> Sequence[Sequence[Any]]:
    """The gradient of each differentiated scalar, in each direction."""
    if totals is None:
        return ()
    with recording.launch.queue.current():
        if is_differentiating():
            from ka.ad.tracing.tracer import summed

            return summed([totals])[0]
        rows: list[list[Any]] = on_host(read_sums, totals)[0]
    return rows


def read_sums(*totals: Array) -> list[list[list[Any]]]:
    return [peek(each).sum(axis=0).tolist() for each in totals]

"""The reverse pass of a launch that the user differentiates, and the gradients of its scalars."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ka.ad.modes import Recording, Shadows
from ka.compiler.autodiff.interface import Request
from ka.device.queues import refuse_in_capture
from ka.device.recording import is_differentiating
from ka.launch.record import Launch
from ka.memory.arrays import Array
from ka.memory.views import peek


def refuse_captured_scalars(launch: Launch, request: Request) -> None:
    if request.scalars:
        remedy = "Pass the number in an array, with ad.Duplicated, and read its shadow after graph.launch()."
        refuse_in_capture(launch.backend, "an Active gradient, which is returned to the host,", remedy)


def run_backward(recording: Recording, shadows: Shadows) -> Array | None:
    totals = recording.new_totals() if recording.plan.request.scalars else None
    recording.backward(shadows, totals)
    recording.launch.queue.settle()
    return totals


def read_totals(recording: Recording, totals: Array | None) -> Sequence[Sequence[Any]]:
    """The gradient of each differentiated scalar, in each direction."""
    if totals is None:
        return ()
    read = peek
    if is_differentiating():
        from ka.ad.tracing.tracer import numbers as read  # type: ignore[assignment]
    with recording.launch.queue.current():
        rows: list[list[Any]] = read(totals).sum(axis=0).tolist()
    return rows

"""`ad.checkpointed`: reverse mode through a long time loop, keeping a few states and recomputing the rest."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from ka.ad.tracing.loops.replay import run_loop
from ka.ad.tracing.loops.state import Stepper
from ka.ad.tracing.loops.steps import InnerLoop
from ka.ad.tracing.reverse_tracer import ReverseTracer
from ka.ad.tracing.tracer import chain, innermost
from ka.device import queues
from ka.device.recording import between_steps, deferred_on
from ka.errors import DifferentiationError
from ka.tracebacks import calling_line


def checkpointed(
    step: Callable[[Any, int], object],
    state: Any,
    steps: int,
    snapshots: int | None = None,
    until: Callable[[Any], object] | None = None,
) -> Any:
    """Call `step(state, n)` once for each `n` in `range(steps)`, or until `until(state)`, and return the state.

    A step updates `state` in place, or writes nothing of it and returns the next one. Reverse mode keeps at most
    `snapshots` copies of what the steps change (by default about the root of twice `steps`), and replays the rest.
    """
    steps, room = operator.index(steps), None if snapshots is None else operator.index(snapshots)
    if steps < 0 or (room is not None and room < 1):
        raise DifferentiationError(
            f"ad.checkpointed needs steps >= 0 and snapshots >= 1, not {steps} and {snapshots}.", calling_line()
        )
    for each in chain():
        each.before_loop()
    stepper, tracer = Stepper(step, state), innermost()
    del state  # a step may replace it

    def advance(n: int) -> bool:
        if until is not None and until(stepper.state):
            return False
        stepper.advance(n)
        return True

    if isinstance(tracer, ReverseTracer) and tracer.entries is not None and steps:
        if captured := deferred_on():
            queues.refuse_in_capture(captured, "the gradient of ad.checkpointed", "Use a plain loop.")
        run_loop(tracer, advance, steps, room, until is not None)
        return stepper.state
    outer = tracer.loop if isinstance(tracer, ReverseTracer) else None
    bounds = [len(outer.operations)] if outer else []
    inner = len(outer.loops) if outer else 0
    between_steps()
    for n in range(steps):
        if not advance(n):
            break
        between_steps()
        if outer:
            bounds.append(len(outer.operations))
    if outer:
        outer.loops[inner:] = [InnerLoop(tuple(bounds), room)]
    return stepper.state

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
    """Run a long loop, whose gradient recomputes steps from a few snapshots in place of keeping them all.

    It returns the last state. The value and the gradient are those of the plain loop.

    Args:
        step: a function `step(state, n)`, called once for each `n` in `range(steps)`. It either updates `state` in
            place, or writes nothing of it and returns the next one.
        state: the first state, which may be an array or any structure of arrays and numbers.
        steps: the number of steps, or the most that may run if `until` is given.
        snapshots: the most copies that reverse mode may keep of what the steps change. The default is about `sqrt(2 *
            steps)`. Fewer take less memory and more time.
        until: a function `until(state)`, asked before each step. The loop ends when it is true.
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

"""Linear operations that happen outside ka's kernels and between processes, such as messages, under both modes.

Note: agreement. One process may hold differentiated data where another holds a constant. So each open tracer always
makes its derivative of the operation, on zeros if need be, and no process can wait for one that another left out.
Whether the result counts as differentiated travels with the data, as one bit a tracer.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from ka.ad.tracing.entries import Reversible
from ka.ad.tracing.forward_tracer import ForwardTracer
from ka.ad.tracing.loops.steps import WorkKind
from ka.ad.tracing.regions import ActiveRegion
from ka.ad.tracing.reverse_tracer import ReverseTracer
from ka.ad.tracing.sweep import Sweep, add_into
from ka.ad.tracing.tracer import innermost
from ka.device import queues
from ka.device.recording import deferred_on, is_compiling, on_host, under
from ka.dtypes import category
from ka.errors import DifferentiationError
from ka.location import Location
from ka.memory.arrays import Array
from ka.memory.views import assign_to
from ka.program.record import BufferView
from ka.tracebacks import calling_line

if TYPE_CHECKING:
    from ka.ad.tracing.loops.recorder import StepRecorder


class Peers(Protocol):
    """The processes that take part in an operation. Each makes the same calls in the same order."""

    size: int

    def total(self, value: Any) -> Any:
        """The sum over the processes of a float or an array. It is differentiable."""

    def differing(self, numbers: Sequence[Any]) -> int | None:
        """The position of a number that is not the same on every process, rounding aside."""


class Received(NamedTuple):
    array: Array  # new
    activity: int  # the union of that of all the sources that it depends on


Finish: TypeAlias = Callable[[], Received]


class LinearMap(Protocol):
    """A linear map from the processes' source arrays to new arrays."""

    @property
    def peers(self) -> Peers: ...

    @property
    def transposed(self) -> LinearMap: ...

    def start(self, source: Array, modes: str, activity: int) -> Finish:
        """Begin, on plain data that stays unchanged until the end. `activity` has a bit for each letter of `modes`,
        which must be the same on every process."""


def start(operation: LinearMap, source: Array, modes: str = "", activity: int = 0) -> Finish:
    """Begin an operation under this thread's tracers. `source` must not be written before it is finished."""
    if captured := deferred_on():
        queues.refuse_in_capture(captured, "communication between ranks", "Do it between graph launches.")
    tracer = innermost()
    if tracer is None:
        if is_compiling():
            return _start_at_each_call(operation, source, modes, activity)
        return operation.start(source, modes, activity)
    for log in tracer.logs:
        if log.is_listening:
            return _start_in_step(log, tracer.level, operation, source, modes, activity)
    if not isinstance(tracer, ForwardTracer | ReverseTracer):
        return tracer.start_linear_map(operation, source, modes, activity)
    if operation.peers.size > 1:
        if tracer.peers not in (None, operation.peers):
            raise DifferentiationError(
                "this function communicates on two communicators, so the ranks that share its scalars are not "
                "clear. Give all its decompositions the same one.",
                calling_line(),
            )
        tracer.peers = operation.peers
    mode = "forward" if isinstance(tracer, ForwardTracer) else "skipped" if tracer.entries is None else "reverse"
    region = tracer.regions.find(source)
    with under(tracer.below):
        tracer.before_access([source], [])
        finish_primal = start(operation, source, modes + mode[0], activity << 1 | (region is not None))
        if category(source.dtype) not in "fc":
            finish_derivative = None
        elif isinstance(tracer, ForwardTracer):
            finish_derivative = _start_tangent(tracer, operation, source, region)
        else:
            finish_derivative = _start_adjoint(tracer, operation, source)

    def finish() -> Received:
        with under(tracer.below):
            target, activity = finish_primal()
            if finish_derivative:
                finish_derivative(target, tracer.regions.add(target) if activity & 1 else None)
        return Received(target, activity >> 1)

    return finish


_tickets = itertools.count()
_in_flight: dict[int, Finish] = {}  # by ticket, a number that a jitted function carries from one host step to another


def _start_at_each_call(operation: LinearMap, source: Array, modes: str, activity: int) -> Finish:
    def begin(source: Array) -> int:
        _in_flight[ticket := next(_tickets)] = operation.start(source, modes, activity)
        return ticket

    recorded: list[int] = []
    ticket = on_host(begin, source)
    return lambda: Received(on_host(partial(_end, recorded), ticket), recorded[0])


def _end(recorded: list[int], ticket: int) -> Array:
    array, activity = _in_flight.pop(ticket)()
    if not recorded:
        recorded.append(activity)
    elif activity != recorded[0]:
        raise DifferentiationError(
            "another rank's data has gained or lost a derivative since this jitted function was recorded. Let each "
            "rank differentiate the same data at every call, or differentiate outside ka.jit.",
            calling_line(),
        )
    return array


def _start_in_step(
    log: StepRecorder, level: int, operation: LinearMap, source: Array, modes: str, activity: int
) -> Finish:
    work = partial(start, operation, source, modes, activity)
    finish_unheard = log.record(WorkKind.SEND, level, [source], (0,), (), [operation], (modes, activity), work)
    operations, position, location = log.operations, len(log.operations) - 1, calling_line()

    def finish() -> Received:
        if log.operations is not operations:
            raise _crossing(location)
        received = log.unheard(finish_unheard)
        log.made(WorkKind.RECEIVE, level, [], [received.array], (), position)
        return received

    return finish


def _crossing(location: Location | None) -> DifferentiationError:
    return DifferentiationError(
        "an exchange cannot cross a step of ad.checkpointed. Finish it in the step that starts it.", location
    )


_Derivative: TypeAlias = Callable[[Array, ActiveRegion | None], None]


def _start_tangent(
    tracer: ForwardTracer, operation: LinearMap, source: Array, region: ActiveRegion | None
) -> _Derivative:
    tangent = tracer.tangents.of(region, source) if region else source.backend.zeros(source.shape, source.dtype)
    finish_tangent = start(operation, tangent)

    def finish(target: Array, born: ActiveRegion | None) -> None:
        arrived = finish_tangent().array
        if born:
            assign_to(tracer.tangents.of(born, target), arrived)

    return finish


@dataclass(eq=False)
class _Started(Reversible):
    """The transpose finishes here, where the operation started, so the backward pass overlaps the same launches."""

    source: BufferView
    location: Location | None
    in_flight: list[Finish] = field(default_factory=list)

    @property
    def reads(self) -> Sequence[BufferView]:
        return [self.source]

    def reverse(self, sweep: Sweep) -> None:
        if not self.in_flight:
            raise DifferentiationError("an exchange was started and never finished. Call its finish().", self.location)
        arrived = self.in_flight.pop()().array
        if isinstance(self.source.buffer, ActiveRegion):
            add_into(sweep.shadows.view(self.source), arrived)


@dataclass(eq=False)
class _Finished(Reversible):
    operation: LinearMap
    started: _Started
    target: BufferView

    @property
    def writes(self) -> Sequence[BufferView]:
        return [self.target]

    def reverse(self, sweep: Sweep) -> None:
        buffer, _, shape, _, dtype = self.target
        adjoint = (
            sweep.gradient(self.target) if isinstance(buffer, ActiveRegion) else buffer.backend.zeros(shape, dtype)
        )
        self.started.in_flight.append(start(self.operation.transposed, adjoint))
        sweep.shadows.buffers.pop(buffer, None)


def _start_adjoint(tracer: ReverseTracer, operation: LinearMap, source: Array) -> _Derivative:
    entries, started = tracer.entries, _Started(tracer.view(source), calling_line())
    if entries is not None:
        entries.append(started)

    def finish(target: Array, born: ActiveRegion | None) -> None:
        if tracer.entries is not entries:
            raise _crossing(started.location)
        if entries is not None:
            entries.append(_Finished(operation, started, tracer.view(target)))

    return finish

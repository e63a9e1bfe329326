"""Linear operations that happen outside ka's kernels and between processes, such as messages, under both modes.

Note: agreement. One process may hold differentiated data where another holds a constant. So each open tracer always
makes its derivative of the operation, on zeros if need be, and no process can wait for one that another left out.
Whether the result counts as differentiated travels with the data, as one bit a tracer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from ka.ad.tracing.forward_tracer import ForwardTracer
from ka.ad.tracing.regions import Region
from ka.ad.tracing.reverse_tracer import ReverseTracer
from ka.ad.tracing.sweep import Sweep, add_into
from ka.ad.tracing.tracer import innermost
from ka.device import queues
from ka.device.recording import deferred_on, under
from ka.errors import DifferentiationError
from ka.memory.arrays import Array
from ka.memory.views import address_of, assign_to
from ka.tracebacks import calling_line


class Peers(Protocol):
    """The processes that take part in an operation. Each makes the same calls in the same order."""

    size: int

    def total(self, value: Any) -> Any:
        """The sum over the processes of a float or an array. It is differentiable."""

    def differing(self, numbers: Sequence[Any]) -> int | None:
        """The position of a number that is not the same on every process, rounding aside."""


class Result(NamedTuple):
    array: Array  # new
    marks: int  # the union of those of all the sources that it depends on


Finish: TypeAlias = Callable[[], Result]


class Linear(Protocol):
    """A linear map from the processes' source arrays to new arrays."""

    @property
    def peers(self) -> Peers: ...

    @property
    def transposed(self) -> Linear: ...

    def start(self, source: Array, modes: str, marks: int) -> Finish:
        """Begin, on plain data that stays unchanged until the end. `marks` has a bit for each letter of `modes`,
        which must be the same on every process."""


def start(operation: Linear, source: Array, modes: str = "", marks: int = 0) -> Finish:
    """Begin an operation under this thread's tracers. `source` must not be written before it is finished."""
    if captured := deferred_on():
        queues.refuse_in_capture(captured, "communication between ranks", "Do it between graph launches.")
    tracer = innermost()
    if tracer is None:
        return operation.start(source, modes, marks)
    assert isinstance(tracer, ForwardTracer | ReverseTracer)
    if operation.peers.size > 1:
        if tracer.peers not in (None, operation.peers):
            raise DifferentiationError(
                "this function communicates on two communicators, so the ranks that share its scalars are not "
                "clear. Give all its decompositions the same one.",
                calling_line(),
            )
        tracer.peers = operation.peers
    mode = "forward" if isinstance(tracer, ForwardTracer) else "skipped" if tracer.nodes is None else "reverse"
    region = tracer.regions.find(source)
    with under(tracer.below):
        tracer.before_access([source], [])
        finish_primal = start(operation, source, modes + mode[0], marks << 1 | (region is not None))
        if source.dtype.kind not in "fc":
            finish_derivative = None
        elif isinstance(tracer, ForwardTracer):
            finish_derivative = _start_tangent(tracer, operation, source, region)
        else:
            finish_derivative = _start_adjoint(tracer, operation, source, region)

    def finish() -> Result:
        with under(tracer.below):
            target, marks = finish_primal()
            if finish_derivative:
                finish_derivative(target, tracer.regions.add(target) if marks & 1 else None)
        return Result(target, marks >> 1)

    return finish


_Derivative: TypeAlias = Callable[[Array, Region | None], None]


def _start_tangent(tracer: ForwardTracer, operation: Linear, source: Array, region: Region | None) -> _Derivative:
    tangent = tracer.tangents.of(region, source) if region else source.backend.zeros(source.shape, source.dtype)
    finish_tangent = start(operation, tangent)

    def finish(target: Array, born: Region | None) -> None:
        arrived = finish_tangent().array
        if born:
            assign_to(tracer.tangents.of(born, target), arrived)

    return finish


def _start_adjoint(tracer: ReverseTracer, operation: Linear, source: Array, region: Region | None) -> _Derivative:
    """The transpose starts where the operation finished, so the backward pass overlaps the same launches."""
    nodes, outline, address = tracer.nodes, tracer._outline(source), address_of(source)
    in_flight: list[Finish] = []

    def finish_transposed(sweep: Sweep) -> None:
        if not in_flight:
            raise DifferentiationError("an exchange was started and never finished. Call its finish().", location)
        arrived = in_flight.pop()().array
        if region:
            add_into(sweep.shadows.view(region, outline, address), arrived)

    def finish(target: Array, born: Region | None) -> None:
        if tracer.nodes is not nodes:
            raise DifferentiationError(
                "an exchange cannot cross a step of ad.checkpointed. Finish it in the step that starts it.", location
            )
        if born:
            tracer._note([born], [born])
        like, at = tracer._outline(target), address_of(target)

        def start_transposed(sweep: Sweep) -> None:
            adjoint = sweep.gradient(born, like, at) if born else like.backend.zeros(like.shape, like.dtype)
            in_flight.append(start(operation.transposed, adjoint))
            if born:
                del sweep.shadows.buffers[born]

        if nodes is not None:
            nodes.append(start_transposed)

    location = calling_line()
    if nodes is not None:
        nodes.append(finish_transposed)
    return finish

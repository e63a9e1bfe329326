"""A framework's backward pass may run the user's function again. These refuse one that then computes something else."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from ka.ad.tracing.operations import Operation, is_inexact, recorded
from ka.ad.tracing.provenance import Provenance, is_whole
from ka.ad.tracing.reverse_tracer import ReverseTracer
from ka.ad.tracing.sketches import differs, sketch
from ka.ad.tracing.tracer import innermost, thread
from ka.device import recording
from ka.device.recording import untraced
from ka.errors import DifferentiationError
from ka.location import Location
from ka.memory.arrays import Array
from ka.tracebacks import calling_line

_T = TypeVar("_T")

SIGNATURE_WORDS = 12  # of int32: a digest, and a sketch of the results
_DIGEST_BYTES = 32
_AGREEMENT = 0.6  # the share of their digits in which results must agree where no digest can tell


def _changed(place: Location | None) -> DifferentiationError:
    return DifferentiationError(
        "the function ran again for its derivative and computed something else, so an array or number that it "
        "captures, or finds in an object, has changed since the forward pass. Pass that value as an array argument, "
        "or change it only after the backward pass.",
        place,
    )


def _with_provenance(operation: Operation, inputs: Sequence[Array]) -> tuple[list[Array], Provenance]:
    """Always under a tracer, as some array functions launch other kernels when there is none."""
    tracer = innermost()
    if tracer is None:
        idle = ReverseTracer()
        idle.entries = None
        return idle.follow(lambda: _with_provenance(operation, inputs))
    inputs = [array if is_whole(array) else array.copy() for array in inputs]
    provenance = Provenance(tracer, inputs)
    try:
        recording.put_at_bottom(provenance)
        return provenance.during(lambda: operation(inputs)), provenance
    finally:
        recording.remove(provenance)


def as_found(prepare: Callable[[], _T]) -> _T:
    """For the first step of a run: the arrays that `prepare` makes count as ones that were there before."""
    if not (provenance := thread.provenance):
        return prepare()
    prepared = provenance.during(prepare, is_watching=False)
    provenance.begin()
    return prepared


def signed(operation: Operation, inputs: Sequence[Array]) -> tuple[list[Array], bytes]:
    """The outputs, and a signature by which `verified` knows what was computed."""
    outputs, provenance = _with_provenance(operation, inputs)
    if provenance.has_left_behind(outputs):
        outputs, provenance = _with_provenance(operation, inputs)  # later runs are like this, not the first
    origin = provenance.of_results(outputs)
    return outputs, origin.digest + np.array(sketch(outputs) if origin.is_doubtful else (0.0, 0.0)).tobytes()


def verified(operation: Operation, inputs: Sequence[Array], signature: bytes, place: Location | None) -> list[Array]:
    """The outputs. It refuses to compute anything but what was signed."""
    outputs, provenance = _with_provenance(operation, inputs)
    origin = provenance.of_results(outputs)
    if origin.digest != signature[:_DIGEST_BYTES]:
        raise _changed(place)
    if origin.is_doubtful and differs(outputs, np.frombuffer(signature[_DIGEST_BYTES:]).tolist(), _AGREEMENT):
        raise _changed(place)
    return outputs


def depends_on_values(signature: bytes) -> bool:
    return any(signature[_DIGEST_BYTES:])


def pulled_back_as_taped(operation: Operation, count: int, varied: Sequence[int], tape: Operation) -> Operation:
    """As `pulled_back`, where the first run left a tape: the two must give one gradient for a random cotangent."""
    unchecked = [tape]  # only the next run is compared: a later one has that run's tape to agree with

    def pull_back(arrays: Sequence[Array]) -> list[Array]:
        outputs, pull = recorded(operation, arrays[:count], varied)
        if not unchecked:
            return pull(arrays[count:])
        with untraced():
            random = np.random.default_rng(0)
            seeds = [y.backend.asarray(random.uniform(0.5, 1.5, y.shape), y.dtype) for y in outputs if is_inexact(y)]
            if differs(pull(seeds), sketch(unchecked.pop()(seeds)), _AGREEMENT):
                raise _changed(calling_line())
        return pull(arrays[count:])

    return pull_back

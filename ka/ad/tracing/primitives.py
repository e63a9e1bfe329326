"""Differentiates a primitive by its own rules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ka.abi.contract import allocation_stamps
from ka.ad.tracing.entries import Reversible
from ka.ad.tracing.forward_tracer import ForwardTracer
from ka.ad.tracing.provenance import is_whole
from ka.ad.tracing.reverse_tracer import ReverseTracer
from ka.ad.tracing.sketches import differs, sketch
from ka.ad.tracing.sweep import Sweep
from ka.ad.tracing.tracer import Tracer, call_whole, innermost, thread
from ka.device.recording import on_host, under, untraced
from ka.dtypes import category
from ka.errors import DifferentiationError
from ka.fields import has_floats
from ka.location import Location
from ka.memory.arrays import Array
from ka.memory.views import allocation_of, assign_to, is_writable
from ka.program.primitives import Primitive, apply
from ka.program.record import BufferView
from ka.tracebacks import calling_line

AGREEMENT = 0.4  # the share of their digits in which two runs of the user's function must agree


def arrays_among(results: Sequence[Any]) -> list[Array]:
    return [each for each in results if isinstance(each, Array)]


def call(tracer: Tracer, primitive: Primitive, operands: Sequence[Array]) -> list[Any]:
    if (provenance := thread.provenance) and provenance.tracer is tracer:
        results = provenance.during(partial(call, tracer, primitive, operands), is_watching=False)
        provenance.called(operands, arrays_among(results))
        return results
    wanted = [has_floats(each.dtype) and tracer.follows(each) for each in operands]
    if any(log.is_listening for log in tracer.logs):
        return _CallInStep(primitive, wanted if isinstance(tracer, ReverseTracer) else []).first(operands)
    began = next(allocation_stamps)
    with under(tracer.below):
        tracer.before_access(operands, [])
        if not (any(wanted) or primitive.is_collective):
            return _owned(apply(primitive, *operands), began)
        tracer.uses += 1
        if isinstance(tracer, ForwardTracer):
            return _push(tracer, primitive, operands, began)
        assert isinstance(tracer, ReverseTracer)
        return _record(tracer, primitive, operands, wanted, began)


def _owned(results: list[Any], began: int) -> list[Any]:
    """A region is a whole allocation, so each result needs a new one to itself."""
    seen = set()

    def own(array: Array) -> Array:
        allocation = allocation_of(array)
        is_own = allocation.stamp > began and not allocation.shared and allocation not in seen
        seen.add(allocation)
        return array if is_own and is_whole(array) and is_writable(array) else array.copy()

    return [own(each) if isinstance(each, Array) else each for each in results]


def _in_dtype_of(like: Any, derivative: Array) -> Array:
    return derivative.real if derivative.dtype.kind == "c" and category(like.dtype) == "f" else derivative


def _push(tracer: ForwardTracer, primitive: Primitive, operands: Sequence[Array], began: int) -> list[Any]:
    regions = [tracer.regions.find(each) if has_floats(each.dtype) else None for each in operands]
    given = [tracer.tangents.of(region, each) if region else None for region, each in zip(regions, operands)]
    results, tangents = primitive.push(operands, given)
    results = _owned(results, began)
    for result, tangent in zip(arrays_among(results), tangents, strict=True):
        if tangent is not None and has_floats(result.dtype):
            assign_to(tracer.tangents.of(tracer.regions.add(result), result), _in_dtype_of(result, tangent))
    return results


def _record(
    tracer: ReverseTracer, primitive: Primitive, operands: Sequence[Array], wanted: list[bool], began: int
) -> list[Any]:
    results, kept = primitive.record(operands, wanted)
    results = _owned(results, began)
    targets = [
        tracer.regions.add(each).view(each) if has_floats(each.dtype) else None for each in arrays_among(results)
    ]
    if tracer.entries is not None:
        sources = [tracer.view(each) if is_wanted else None for each, is_wanted in zip(operands, wanted)]
        tracer.entries.append(entry := _TapedPrimitive(primitive, sources, targets, list(kept)))
        for n, each in enumerate(kept):
            if isinstance(each, Array):
                tracer.saver.keep(each, partial(entry.kept.__setitem__, n))
    return results


@dataclass(eq=False)
class _TapedPrimitive(Reversible):
    primitive: Primitive
    sources: Sequence[BufferView | None]
    targets: Sequence[BufferView | None]
    kept: list[Any]

    @property
    def reads(self) -> Sequence[BufferView]:
        return [view for view in self.sources if view]

    @property
    def writes(self) -> Sequence[BufferView]:
        return [view for view in self.targets if view]

    def reverse(self, sweep: Sweep) -> None:
        adjoints = sweep.shadows.buffers
        if self.primitive.is_static and not any(view.buffer in adjoints for view in self.writes):
            return
        cotangents = [sweep.gradient(view) if view else None for view in self.targets]
        gradients = self.primitive.cotangents(self.kept, cotangents, [*map(bool, self.sources)])
        for view, gradient in zip(self.sources, gradients, strict=True):
            if view and gradient is not None:
                sweep.seed(view, _in_dtype_of(view, gradient))
        for view in self.writes:
            adjoints.pop(view.buffer, None)


def ran_differently(place: Location | None) -> DifferentiationError:
    return DifferentiationError(
        "this function, which has its own derivative rule, ran again for a derivative and computed something else. So "
        "a value that it captures has changed, or it is random. Pass what changes as an argument.",
        place,
    )


class _CallInStep:
    """One that a checkpointed loop makes again. It is the only Python of a step that does run again."""

    __slots__ = ("place", "primitive", "results", "sketch", "wanted")

    def __init__(self, primitive: Primitive, wanted: list[bool]) -> None:
        self.primitive, self.wanted = primitive, wanted
        self.results: list[Any] | None = []  # while it first runs
        self.sketch: Sequence[Any] = ()
        self.place: Location | None = None

    def first(self, operands: Sequence[Array]) -> list[Any]:
        call_whole(_call_in_step, operands, self)
        results, self.results = self.results, None
        assert results is not None
        return results

    def run(self, operands: Sequence[Array]) -> list[Array]:
        if innermost() is None and any(self.wanted):  # as the taped run will, since the rule may round otherwise
            results = self.primitive.record(operands, self.wanted)[0]
        else:
            results = apply(self.primitive, *operands)
        arrays, is_first = arrays_among(results), self.results is not None
        if is_first:
            self.results = results
        if not self.primitive.is_repeatable:
            with untraced():
                if is_first:
                    self.sketch, self.place = on_host(sketch, arrays), calling_line()
                else:
                    on_host(partial(_compare, self.place), arrays, self.sketch)
        return arrays


def _call_in_step(*given: Any) -> list[Array]:
    made: _CallInStep = given[-1]
    return made.run(given[:-1])


def _compare(place: Location | None, arrays: Sequence[Array], expected: Sequence[float]) -> None:
    if differs(arrays, expected, AGREEMENT):
        raise ran_differently(place)

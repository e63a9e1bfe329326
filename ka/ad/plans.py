"""Warm calls of `ad.forward` and `ad.reverse` whose differentiated arguments are arrays and real numbers.

The plan makes every check of `Annotated`: each shadow has its array's shape, dtype and backend, is writable if it is
written, and overlaps just what it did. What else decides the derivative's code is in the key of the handover.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ka.ad.annotations import Active, Annotation, BatchDuplicated, Const, Duplicated
from ka.ad.arguments import Annotated, Gradients
from ka.ad.derivatives import DerivedOverload, tangent
from ka.ad.modes import Recording, ReversePlan, Shadows, make_request, run_tangent
from ka.ad.results import read_totals, refuse_captured_scalars, run_backward
from ka.compiler.autodiff.interface import Extra, Request
from ka.dtypes import BFloat16
from ka.launch.dispatch import Kernel, fixed_options
from ka.launch.native import tables as at
from ka.launch.native.handover import Key
from ka.launch.native.nodes import CallPlan, Unplannable
from ka.launch.native.plans import CallPlanner
from ka.launch.record import Launch, submit
from ka.signature import ArraySpec, ScalarSpec, Spec, StructuredSpec

Places: TypeAlias = dict[int, range]  # for each shadowed array, where its shadows are among those handed over
_MAX_KEYS = 64


class AnnotatedPlanner(CallPlanner):
    """The shadows are handed over after the launch's own arrays, and the tangents after its scalars."""

    def __init__(
        self,
        annotated: Annotated,
        request: Request,
        written: Sequence[Extra],
        kernel: Kernel,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        mode: str,
    ) -> None:
        super().__init__(annotated.call, fixed_options(kernel), args, kwargs)
        self.request, self.gradients = request, annotated.gradients if mode == "reverse" else None
        self.shadows = {n: self.add_arrays(shadows) for n, shadows in annotated.shadows.items()}
        self.written = {*self.written, *[self.shadows[extra.number][extra.direction] for extra in written]}
        self.tangent_places: list[int] = []

    def plan(self) -> list[CallPlan]:
        self.match()
        counts = len(self.launch.arrays), len(self.launch.scalars)
        self.scalar_places += self.tangent_places
        self.scalar_conversions += [(n, float) for n in range(counts[1], len(self.scalar_places))]
        self.keep_overlap({*self.written, *self.shadows, *itertools.chain(*self.shadows.values())}, exactly=True)
        self.lists[at.KEY] += [*itertools.chain(*map(self.layout_words, range(len(self.arrays)))), *self.integer_words]
        return [self.finish_with(_runner(self.request, self.shadows, *counts, self.gradients))]

    def whole_argument(self, value: Any, spec: Spec) -> int:
        if not isinstance(value, Annotation):
            return self.argument(value, spec)
        number = len([n for n in self.array_places if n < len(self.launch.arrays)])
        nodes = {"value": self.argument(value.value, spec)}
        owners = range(number, number + (len(spec.members) if isinstance(spec, StructuredSpec) else 1))
        is_array = isinstance(spec, ArraySpec | StructuredSpec) and not spec.has_origin
        is_array = is_array and not self.shadows.keys().isdisjoint(owners)
        if type(value) is not Const and not is_array and not (isinstance(spec, ScalarSpec) and _is_real(value.value)):
            raise Unplannable

        def shadow(given: Any, direction: int) -> int:
            if not is_array:
                return self.tangent(given)
            parts = [self.shadow(n, self.shadows[n][direction]) if n in self.shadows else (None, 0) for n in owners]
            if isinstance(spec, StructuredSpec):
                return self.records(given, spec, parts)
            return self.array(given, self.shadows[number][direction], parts[0][1])

        if type(value) is Duplicated:
            nodes["shadow"] = shadow(value.shadow, 0)
        elif type(value) is BatchDuplicated and len(value.shadows) == self.request.width:
            nodes["shadows"] = self.members(list(map(shadow, value.shadows, itertools.count())))
        elif type(value) not in (Const, Active):
            raise Unplannable
        return self.attributes(type(value), nodes)

    def shadow(self, owner: int, number: int) -> tuple[int, bool]:
        """It must keep its owner's shape. Gives its number, and whether its last axis is contiguous."""
        extents = zip(self.layout_words(owner)[: self.arrays[owner].ndim], self.layout_words(number))
        self.lists[at.DISTANCES] += [word for pair in extents for word in (*pair, 0)]
        array = self.arrays[number]
        return number, not array.ndim or array.strides[-1] == array.itemsize

    def tangent(self, value: Any) -> int:
        if not _is_real(value):
            raise Unplannable
        self.tangent_places.append(self.new_place())
        return self.node(at.OBJECT, type(value), self.tangent_places[-1], 0)


def _is_real(value: Any) -> bool:
    return type(value) in (float, np.float16, np.float32, np.float64) or isinstance(value, BFloat16)


def _runner(
    example: Request, places: Places, arrays: int, scalars: int, gradients: Gradients | None
) -> Callable[[Key, Launch], Any]:
    """Forward mode if there are no `gradients` to return. The launch's own `arrays` and `scalars` come first."""
    decided: dict[Key, Callable[[Launch], Any]] = {}

    def split(whole: Launch) -> tuple[Launch, Shadows]:
        overload, queue, ranges, every, numbers, _ = whole
        shadows = {n: every[where.start : where.stop] for n, where in places.items()}
        return Launch(overload, queue, ranges, every[:arrays], numbers[:scalars]), shadows

    def forward(request: Request, whole: Launch) -> None:
        launch, shadows = split(whole)
        run_tangent(launch, request, shadows, whole.scalars[scalars:])
        launch.queue.settle()

    def reverse(plan: ReversePlan, gradients: Gradients, whole: Launch) -> tuple[Any, ...]:
        launch, shadows = split(whole)
        refuse_captured_scalars(launch, plan.request)
        recording = Recording(launch, plan)
        recording.forward()
        launch.queue.settle()
        return gradients.of(read_totals(recording, run_backward(recording, shadows)))

    def decide(launch: Launch, shadows: Shadows) -> Callable[[Launch], Any]:
        asked = example.scalars, example.write_only, example.width
        request = make_request(launch, shadows, *asked, accumulates=gradients is not None, in_program=False)
        if gradients is None:
            return _single(tangent(launch.overload, request), places, arrays, None) or partial(forward, request)
        plan = ReversePlan(launch, request, fuse=True)
        passes, general = plan.passes, partial(reverse, plan, gradients)
        if passes.forward or passes.backward[1:] or passes.waits or request.widening.types or request.scalars:
            return general
        return _single(passes.backward[0], places, arrays, gradients.of(())) or general

    def run(key: Key, whole: Launch) -> Any:
        found = decided.get(key)
        if found is None:
            if len(decided) >= _MAX_KEYS:
                decided.clear()
            found = decided[key] = decide(*split(whole))
        return found(whole)

    return run


def _single(derived: DerivedOverload, places: Places, arrays: int, result: Any) -> Callable[[Launch], Any] | None:
    """For a derivative that is one launch on the user's own arrays and shadows, as most are."""
    if not all(extra.kind == "shadow" and extra.number in places for extra in derived.extras):
        return None
    order = [*range(arrays), *[places[extra.number][extra.direction] for extra in derived.extras]]

    def run(whole: Launch) -> Any:
        _, queue, ranges, every, scalars, _ = whole
        submit(Launch(derived, queue, ranges, [every[n] for n in order], scalars))
        queue.settle()
        return result

    return run

"""Warm calls of `ad.forward` and `ad.reverse` whose differentiated arguments are arrays and real numbers.

The plan makes every check of `Annotated`: each shadow has its array's shape, dtype and backend, is writable if it is
written, and overlaps just what it did. What else decides the derivative's code is in the key of the handover.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ka.ad.annotations import Active, Annotation, BatchDuplicated, Const, Duplicated
from ka.ad.arguments import Annotated, Gradients
from ka.ad.modes import Recording, ReversePlan, make_request, run_tangent
from ka.ad.results import read_totals, refuse_captured_scalars, run_backward
from ka.compiler.autodiff.interface import Extra, Request
from ka.launch.dispatch import Kernel, fixed_options
from ka.launch.native import tables as at
from ka.launch.native.handover import Key
from ka.launch.native.nodes import CallPlan, Unplannable
from ka.launch.native.plans import CallPlanner
from ka.launch.record import Launch
from ka.signature import ArraySpec, ScalarSpec, Spec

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
        is_array = isinstance(spec, ArraySpec) and not spec.has_origin and number in self.shadows
        if type(value) is not Const and not is_array and not (isinstance(spec, ScalarSpec) and _is_real(value.value)):
            raise Unplannable

        def shadow(given: Any, direction: int) -> int:
            return self.shadow(given, number, self.shadows[number][direction]) if is_array else self.tangent(given)

        if type(value) is Duplicated:
            nodes["shadow"] = shadow(value.shadow, 0)
        elif type(value) is BatchDuplicated and len(value.shadows) == self.request.width:
            nodes["shadows"] = self.members(list(map(shadow, value.shadows, itertools.count())))
        elif type(value) not in (Const, Active):
            raise Unplannable
        return self.attributes(type(value), nodes)

    def shadow(self, value: Any, owner: int, number: int) -> int:
        extents = zip(self.layout_words(owner)[: self.arrays[owner].ndim], self.layout_words(number))
        self.lists[at.DISTANCES] += [word for pair in extents for word in (*pair, 0)]
        array = self.arrays[number]
        return self.array(value, number, not array.ndim or array.strides[-1] == array.itemsize)

    def tangent(self, value: Any) -> int:
        if not _is_real(value):
            raise Unplannable
        self.tangent_places.append(self.new_place())
        return self.node(at.OBJECT, type(value), self.tangent_places[-1], 0)


def _is_real(value: Any) -> bool:
    return type(value) in (float, np.float16, np.float32, np.float64)


def _runner(
    example: Request, places: dict[int, range], arrays: int, scalars: int, gradients: Gradients | None
) -> Callable[[Key, Launch], Any]:
    """Forward mode if there are no `gradients` to return."""
    decided: dict[Key, Any] = {}
    parts = [(n, slice(numbers.start, numbers.stop)) for n, numbers in places.items()]
    nothing = gradients and not example.scalars and gradients.of(())

    def run(key: Key, whole: Launch) -> Any:
        overload, queue, ranges, all_arrays, all_scalars, _ = whole
        launch = Launch(overload, queue, ranges, all_arrays[:arrays], all_scalars[:scalars])
        shadows = {n: all_arrays[part] for n, part in parts}
        found = decided.get(key)
        if found is None:
            asked = example.scalars, example.write_only, example.width
            request = make_request(launch, shadows, *asked, accumulates=gradients is not None, in_program=False)
            if len(decided) >= _MAX_KEYS:
                decided.clear()
            found = decided[key] = request if gradients is None else ReversePlan(launch, request, fuse=True)
        if gradients is None:
            run_tangent(launch, found, shadows, all_scalars[scalars:])
            return queue.settle()
        refuse_captured_scalars(launch, example)
        recording = Recording(launch, found)
        if found.passes.forward:
            recording.forward()
            queue.settle()
        totals = run_backward(recording, shadows)
        return nothing or gradients.of(read_totals(recording, totals))

    return run

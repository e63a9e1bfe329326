"""What a tracer decides once for each overload and each choice of its differentiated arguments."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache

import numpy as np

from ka.ad.modes import ReversePlan, make_request
from ka.device.recording import under
from ka.dtypes import category
from ka.launch.overloads import Overload
from ka.launch.record import Launch
from ka.launch.routines import RoutineOverload
from ka.location import Location
from ka.memory import overlap
from ka.memory.arrays import Array
from ka.memory.backends import Backend
from ka.memory.views import layout_of, view_of

_MAX_PLANS = 256  # of one activity


def inexact_positions(overload: Overload, arrays: Sequence[Array]) -> list[int]:
    """Those of the arrays that could carry a derivative into or out of a launch."""
    return [n for n in sorted({*overload.reads, *overload.writes}) if category(arrays[n].dtype) in "fc"]


class LaunchActivity:
    def __init__(self, overload: Overload, given: Sequence[int], floats: tuple[int, ...]) -> None:
        """`given` and `floats` are the positions of the arrays and scalars that have a derivative beforehand."""
        varied = _varied_outputs(overload, tuple(given), floats) if given or floats else {}
        self.floats = floats
        self.gaining = {n: line for n, line in varied.items() if n not in given}  # with a line that stores one
        self.arrays = (*given, *self.gaining)
        self.written = [n for n in overload.writes if n in self.arrays]
        self.is_use = bool(floats) or any(n in self.arrays for n in overload.reads)
        self._plans: dict[Hashable, tuple[ReversePlan, list[Array | None]]] = {}

    def reverse_plan(self, launch: Launch, may_overlap: bool) -> tuple[ReversePlan, list[Array | None]]:
        """With an outline of each array that the reverse pass does not read: its layout, so that its memory can go."""
        overload, _, ranges, arrays, _, workgroup = launch
        overlaps = overlap.find(arrays, {*overload.writes, *self.arrays}) if may_overlap else ()
        key = ranges, workgroup, overlaps, *map(layout_of, arrays)
        found = self._plans.get(key)
        if found is None or (found[0].shares and not found[0].suits_scalars(launch)):
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = ReversePlan(launch, make_request(launch, {n: [arrays[n]] for n in self.arrays}, self.floats, (), 1))
            found = plan, [None if n in plan.needed else _outline(array) for n, array in enumerate(arrays)]
            self._plans[key] = found
        return found


def _varied_outputs(overload: Overload, arrays: tuple[int, ...], floats: tuple[int, ...]) -> dict[int, Location | None]:
    if isinstance(overload, RoutineOverload):
        outputs = [n for n in overload.writes if category(overload.call.operands[n].dtype) in "fc"]
        return {} if set(arrays).isdisjoint(overload.reads) else dict.fromkeys(outputs)
    from ka.compiler.autodiff.activity import find_varied

    kernel = overload.kernel
    varied = find_varied(kernel, arrays, floats)
    writes = {op.memory: op.location for op in kernel.body.walk() if op.memory and varied.intersection(op.operands)}
    return {n: writes.get(array) for n, array in enumerate(kernel.arrays) if array in writes}


def outline_on(memory: Array, array: Array) -> Array:
    return view_of(memory, 0, array.shape, array.strides, array.dtype)


def _outline(array: Array) -> Array:
    return outline_on(_nowhere(array.backend), array)


@lru_cache
def _nowhere(backend: Backend) -> Array:
    with under(None):
        return backend.empty(2, np.complex128)

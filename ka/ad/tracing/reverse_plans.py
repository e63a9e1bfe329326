"""Plans the reverse pass of a program's launch once for each overload, range, set of layouts and activity."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache

import numpy as np

from ka.ad.modes import ReversePlan, make_request
from ka.launch.record import Launch
from ka.memory import overlap
from ka.memory.arrays import Array
from ka.memory.backends import Backend
from ka.memory.views import allocation_of, layout_of, view_of

_MAX_PLANS = 256  # of one overload


def plan_for(launch: Launch, active: tuple[int, ...], floats: tuple[int, ...]) -> tuple[ReversePlan, list[Array]]:
    """The plan, and an outline of each array: its layout with no memory, for when it is never accessed again."""
    overload, _, ranges, arrays, _, workgroup = launch
    apart = {allocation for allocation in map(allocation_of, arrays) if not allocation.shared}
    overlaps = () if len(apart) == len(arrays) else overlap.find(arrays, {*overload.writes, *active})
    key = ranges, workgroup, active, floats, overlaps, *map(layout_of, arrays)
    plans: dict[Hashable, tuple[ReversePlan, list[Array]]] = overload.derived.setdefault("reverse plans", {})
    found = plans.get(key)
    if found is None or not found[0].suits_scalars(launch):
        if len(plans) >= _MAX_PLANS:
            plans.clear()
        request = make_request(launch, {n: [arrays[n]] for n in active}, floats, (), 1)
        outlines = [view_of(_nowhere(array.backend), 0, array.shape, array.strides, array.dtype) for array in arrays]
        found = plans[key] = ReversePlan(launch, request), outlines
    return found


@lru_cache
def _nowhere(backend: Backend) -> Array:
    return backend.empty(2, np.complex128)

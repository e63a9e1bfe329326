"""The state of one backward pass over a program: the adjoints of its arrays and floats."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from functools import partial
from typing import Any

from ka.ad.elementwise import launch_elementwise
from ka.ad.modes import Recording, new_totals
from ka.ad.shares import distinct, repeats, sum_dtype
from ka.ad.tracing.floats import Float, times
from ka.ad.tracing.regions import AdjointBuffers
from ka.ad.tracing.tracer import summed
from ka.ad.wide_shadows import WideShadows, layout_of
from ka.device.queues import Queue
from ka.dtypes import category
from ka.fields import numeric_fields
from ka.language import global_id
from ka.launch.dispatch import kernel
from ka.memory import overlap
from ka.memory.arrays import Array
from ka.memory.structured import float_parts
from ka.memory.views import assign_to, current_queue
from ka.program.record import BufferView


@kernel(boundscheck=False)
def _add(target: Any, source: Any) -> None:
    target[global_id()] += target.dtype.type(source[global_id()])


def add_into(target: Array, source: Array) -> None:
    """`target += source`, for equal shapes. A broadcast target gets the sum of its repeats."""
    if repeated := tuple(n for n, extent in enumerate(target.shape) if extent > 1 and not target.strides[n]):
        from ka.array import sum as total

        add_into(distinct(target), total(source, repeated, target.dtype, keepdims=True))
    elif overlap.overlaps_itself(target):
        axis = next(n for n, extent in enumerate(target.shape) if extent > 1)
        for n in range(target.shape[axis]):
            index = (*[slice(None)] * axis, slice(n, n + 1))
            add_into(target[index], source[index])
    elif target.size:
        launch_elementwise(_add, [target, source])


def _float_views(view: BufferView) -> list[BufferView]:
    if not view.dtype.names:
        return [view]
    return [
        BufferView(view.buffer, view.offset + offset, view.shape + shape, view.strides + strides, dtype)
        for _, dtype, offset, shape, strides in numeric_fields(view.dtype)
        if category(dtype) in "fc"
    ]


class Sweep:
    def __init__(self) -> None:
        self.shadows = AdjointBuffers()
        self._adjoints: dict[int, tuple[Float, Any]] = {}  # by serial
        self.totals: dict[tuple[Any, ...], tuple[Sequence[Float], Array]] = {}

    def add(self, number: Float, share: Any) -> None:
        self._adjoints[number.serial] = number, self.adjoint(number) + share

    def adjoint(self, number: Float) -> Any:
        """Complete once `propagate` has passed it."""
        return self._adjoints.get(number.serial, (number, 0.0))[1]

    def undo(self, recording: Recording, views: Sequence[BufferView], floats: Sequence[Float]) -> Queue:
        """Run one launch's reverse pass on the current queue, and return that. `views` are its arrays."""
        queue, plan, adjoints = recording.move_to_current_queue(), recording.plan, self.shadows
        written = recording.launch.overload.writes
        if plan.only_shadows is not None:
            recording.backward_on([adjoints.view(views[n], n in written) for n in plan.only_shadows])
        else:
            shadows = {n: [adjoints.view(views[n], n in written)] for n, _ in plan.request.shadowed}
            totals = self.totals_for(queue, floats) if floats else None
            recording.backward(shadows, totals, lambda n, layouts, make: adjoints.wide(views[n].buffer, layouts, make))
        if plan.shares:
            self._count_shares(recording, views)
        return queue

    def _count_shares(self, recording: Recording, views: Sequence[BufferView]) -> None:
        """A few shares in each of many launches are many too."""
        plan, written, adjoints = recording.plan, recording.launch.overload.writes, self.shadows
        types, compensated, _ = plan.request.widening
        crowded = {*compensated, *[n for n, dtype in types if dtype == "float64"]}
        for n, _ in plan.request.shadowed:
            if n in plan.shares and n not in written and n not in crowded:
                shadow = adjoints.view(views[n], complete=False)
                shares = plan.shares[n].of_a_cell * (repeats([shadow]) if plan.request.overlaps else 1)
                self._drain_if_filled(recording.launch.queue, views[n], shadow, shares)

    def _drain_if_filled(self, queue: Queue, view: BufferView, shadow: Array, shares: int) -> None:
        if self.shadows.has_filled(view.buffer, shadow, shares):
            dtype = sum_dtype(shadow.backend.limits)
            make = partial(WideShadows, queue, [shadow], dtype, dtype == "float32")
            self.shadows.wide(view.buffer, (layout_of(shadow),), make).drain()

    def add_share(self, view: BufferView, share: Array) -> None:
        """To the adjoint of a view of real numbers, no two of which overlap."""
        is_first = view.buffer not in self.shadows.buffers
        shadow = self.shadows.view(view, complete=False)
        if is_first and not overlap.overlaps_itself(shadow):
            assign_to(shadow, share)  # `ka.jit` sees through a copy, but not through a sum with zeros
        else:
            add_into(shadow, share)
        if shadow.dtype.char == "f":
            self._drain_if_filled(current_queue(shadow.backend), view, shadow, 1)

    def gradient(self, view: BufferView) -> Array:
        """A finished adjoint, in the view's dtype."""
        if not view.dtype.names:
            return self.shadows.view(view).astype(view.dtype, copy=False)
        records = view.buffer.backend.zeros(view.shape, view.dtype)
        for target, part in zip(float_parts(records), _float_views(view)):
            target[...] = self.shadows.view(part)
        return records

    def seed(self, view: BufferView, seeds: Array) -> None:
        """Add to the adjoint of a view."""
        for part, given in zip(_float_views(view), float_parts(seeds)):
            add_into(self.shadows.view(part), given)

    def totals_for(self, queue: Queue, floats: Sequence[Float]) -> Array:
        """Launches that take the same floats add to one array, which the host reads only at the end."""
        key = queue, *[number.serial for number in floats]
        if key not in self.totals:
            self.totals[key] = floats, new_totals(queue, len(floats), 1)
        return self.totals[key][1]

    def propagate(self, down_to: int = -1) -> None:
        """Pass on the adjoints of all floats made after the one with this serial."""
        for queue in {key[0] for key in self.totals}:
            if queue is not queue.owner.current:  # which reading waits for
                queue.synchronize()
        for (floats, _), rows in zip(self.totals.values(), summed([totals for _, totals in self.totals.values()])):
            for number, (share,) in zip(floats, rows):
                self.add(number, share)
        self.totals.clear()
        pending = [-serial for serial in self._adjoints]
        heapq.heapify(pending)
        while pending and -pending[0] > down_to:
            number, adjoint = self._adjoints[-heapq.heappop(pending)]
            if number.derivative:
                del self._adjoints[number.serial]
            for operand, slope in number.derivative:
                if operand.serial not in self._adjoints:
                    heapq.heappush(pending, -operand.serial)
                self.add(operand, times(adjoint, slope))

"""Stand-ins of a wider type for shadows whose own would round away their shares."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ka.ad.elementwise import copy_kernel, launch_elementwise
from ka.ad.scratch import zeros
from ka.ad.shares import distinct
from ka.device.queues import Queue
from ka.dtypes import result_type
from ka.language import global_id
from ka.launch.dispatch import Kernel, kernel
from ka.memory import overlap
from ka.memory.arrays import Array
from ka.memory.geometry import Ints
from ka.memory.views import address_of, backend_of, span_of, view_of


@kernel(boundscheck=False)
def round_gradient(adds: Any, shadow: Any, total: Any, *residue: Any) -> None:
    at = global_id()
    value = total[at] + residue[0][at] if residue else total[at]
    shadow[at] = shadow.dtype.type(value if adds is None else shadow[at] + value)


@kernel(boundscheck=False)
def drain_gradient(shadow: Any, total: Any) -> None:
    at = global_id()
    total[at] += shadow[at]
    shadow[at] = 0


@kernel(boundscheck=False)
def round_sparse_gradient(shadow: Any, keys: Any, sums: Any) -> None:
    rank = keys[global_id()] - 1
    if rank >= 0:
        at = tuple([rank // math.prod(shadow.shape[axis + 1 :]) % shadow.shape[axis] for axis in range(shadow.ndim)])
        shadow[at] = shadow.dtype.type(shadow[at] + sums[global_id()])


def real_type(array: Array) -> np.dtype[Any]:
    return np.dtype(array.dtype.char.lower()) if array.dtype.kind == "c" else array.dtype


def _halves(array: Array) -> Array:
    if array.dtype.kind != "c":
        return array
    return view_of(array, 0, (*array.shape, 2), (*array.strides, array.itemsize // 2), real_type(array))


def _dense_strides(array: Array, itemsize: int) -> Ints:
    """In the order of the array's own, and zero where those are."""
    strides = [0] * array.ndim
    for axis in sorted(range(array.ndim), key=lambda axis: (abs(array.strides[axis]), -axis)):
        if array.strides[axis]:
            strides[axis], itemsize = itemsize, itemsize * array.shape[axis]
    return tuple(strides)


class WideShadows:
    """For shadows of one real type that overlap each other: `totals` overlap alike, and start as zeros."""

    def __init__(self, queue: Queue, shadows: Sequence[Array], dtype: str, compensated: bool) -> None:
        self._backend, self._shadows = backend_of(queue), shadows
        first, wide = shadows[0], np.dtype(dtype)
        narrow = real_type(first)
        cells = distinct(first)
        if len(set(map(layout_of, shadows))) == 1 and not overlap.overlaps_itself(cells):
            strides = _dense_strides(cells, first.itemsize // narrow.itemsize * wide.itemsize)
            places = [(0, strides)] * len(shadows)
            self._cells = _halves(cells)
            cell_strides = (*strides, wide.itemsize)[: self._cells.ndim]
        else:  # all their elements lie on one evenly spaced row
            low, high = min(span_of(each)[0] for each in shadows), max(span_of(each)[1] for each in shadows)
            steps = [s for each in map(_halves, shadows) for n, s in zip(each.shape, each.strides) if n > 1]
            step = math.gcd(*steps, *[address_of(each) - low for each in shadows]) or narrow.itemsize
            places = [
                (
                    (address_of(each) - low) // step * wide.itemsize,
                    tuple(s // step * wide.itemsize for s in each.strides),
                )
                for each in shadows
            ]
            self._cells = view_of(first, low - address_of(first), (-((low - high) // step),), (step,), narrow)
            cell_strides = (wide.itemsize,)
        buffers = [zeros(queue, (self._cells.size,), wide) for _ in range(1 + compensated)]
        self.nbytes = sum(buffer.nbytes for buffer in buffers)
        self._sums = [view_of(buffer, 0, self._cells.shape, cell_strides) for buffer in buffers]
        self.parts = [  # for each shadow: its total, and its residue if there is one
            [view_of(buffer, offset, each.shape, strides, result_type(each.dtype, wide)) for buffer in buffers]
            for each, (offset, strides) in zip(shadows, places)
        ]

    def _launch(self, elementwise: Kernel, arrays: list[Array], *first: Any) -> None:
        if self._cells.size:
            launch_elementwise(partial(elementwise, *first, backend=self._backend), arrays)

    def add_back(self) -> None:
        self._launch(round_gradient, [self._cells, *self._sums], True)

    def drain(self) -> None:
        """Take over what the shadows hold."""
        self._launch(drain_gradient, [self._cells, self._sums[0]])

    def copy_in(self) -> None:
        self._launch(copy_kernel, [self._sums[0], self._cells])

    def copy_back(self) -> None:
        """One shadow at a time, as what lies between them may have changed since `copy_in`."""
        for shadow, parts in zip(self._shadows, self.parts):
            cells = distinct(shadow)
            arrays = [cells, *[view_of(part, 0, cells.shape, part.strides) for part in parts]]
            self._launch(round_gradient, list(map(_halves, arrays)), None)


class SparseShadow:
    """A hash table with room for twice as many cells as there are `shares`, so that every search ends soon."""

    def __init__(self, queue: Queue, shadow: Array, shares: int) -> None:
        self._backend, self._shadow = backend_of(queue), _halves(shadow)
        self.keys, self.sums = (zeros(queue, (2 << shares.bit_length(),), dtype) for dtype in (np.int64, np.float64))

    def add_back(self) -> None:
        round_sparse_gradient(self._shadow, self.keys, self.sums, ndrange=self.keys.size, backend=self._backend)


def layout_of(array: Array) -> tuple[Any, ...]:
    return address_of(array), array.shape, array.strides, array.dtype

"""Plans a reduction as a chain of passes over arrays of shape (outer, length, inner)."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ka.array import fold_kernels as kernels
from ka.array import mapping
from ka.array.operands import INDEX, DType, Layout, axes_of, host_threads, kernel_of, pieces, planned
from ka.dtypes import is_half, result_type
from ka.memory import geometry
from ka.memory.arrays import Array, blank
from ka.memory.backends import Backend
from ka.memory.geometry import Ints
from ka.memory.views import view_of

_LAYOUT = operator.attrgetter("strides", "dtype")
_THREADS_PER_UNIT = 2048  # that keep a GPU's compute unit busy


class Fold(NamedTuple):
    """A reduction's types and manner. Its functions come with each call."""

    running: DType
    result: DType
    commutes: bool = True
    finish: Any = kernels.keep_state
    tag: Any = None  # tells functions apart, so that each gets its own launch plans
    is_users: bool = False
    is_sum: bool = False

    @property
    def locates(self) -> bool:
        return self.finish is kernels.keep_position


class _PassShape(NamedTuple):
    """How one pass is launched."""

    function: Callable[..., None]
    ndrange: Ints
    workgroup: Ints | None
    scalars: tuple[int | None, ...]
    left: int  # the length of axis 1 afterwards


class _FoldPass(NamedTuple):
    launch: Callable[..., None]
    steps: kernels.Steps
    scalars: tuple[int | None, ...]
    sources: list[Layout]
    targets: list[Callable[[], Array]]
    result: Layout | None  # of the last pass's target


class _FoldPlan(NamedTuple):
    passes: list[_FoldPass]
    order: Ints | None  # if set, the sources are first copied with their axes in this order


def accumulator(dtype: DType, backend: Backend, is_sum: bool) -> DType:
    """A sum of 32-bit floats runs in 64 bits, which is at least as accurate as summing pairwise."""
    if is_half(dtype):
        return np.dtype(np.float32)
    if is_sum and dtype in (np.float32, np.complex64) and backend.limits.has_float64:
        return result_type(dtype, np.float64)
    return dtype


def reduced_shape(shape: Ints, axes: Ints, keepdims: bool) -> Ints:
    return tuple([1 if axis in axes else extent for axis, extent in enumerate(shape) if keepdims or axis not in axes])


def fold(how: Fold, f: Any, op: Any, sources: Sequence[Array], axis: Any, keepdims: bool, extra: Any = None) -> Array:
    """Reduce `f(*sources)` by `op`. The sources have one shape, and no axis that is reduced is empty."""
    first = sources[0]
    plan = _plan(how, first.backend, first.shape, axis, keepdims, *map(_LAYOUT, sources))
    if plan.order is not None:
        sources = [mapping.copy(x.transpose(plan.order)) for x in sources]
    for launch, steps, scalars, layouts, blanks, result in plan.passes:
        views = tuple([view_of(x, 0, shape, strides) for x, (shape, strides) in zip(sources, layouts)])
        sources = [make() for make in blanks]
        if result is None:
            launch(steps, f, op, None, views, tuple(sources), *scalars)
            f = None
        else:
            launch(steps, f, op, extra, views, (view_of(sources[0], 0, *result),), *scalars)
    return sources[0]


@planned
def _plan(
    how: Fold, backend: Backend, shape: Ints, axis: Any, keepdims: bool, *sources: tuple[Ints, DType]
) -> _FoldPlan:
    if any(dtype.names for _, dtype in sources):
        raise TypeError("a reduction takes numbers, not whole records. Give it a field, as in p['mass'].")
    axes = sorted(axes_of(axis, len(shape)))
    kept = [number for number in range(len(shape)) if number not in axes]
    result = blank(backend, reduced_shape(shape, tuple(axes), keepdims), how.result)
    if 0 in shape:
        return _FoldPlan([_FoldPass(lambda *args: None, _steps(how, True, True), (), [], [result], ((0,), (0,)))], None)
    out_strides = dict(zip(kept, geometry.c_strides(geometry.picked(shape, kept), how.result.itemsize)))
    layouts, order = [strides for strides, _ in sources], None
    found = _three_axes(how, shape, layouts, kept, axes, out_strides)
    if found is None:
        order = (*kept, *axes)
        moved = geometry.picked(shape, order)
        places = [order.index(number) for number in range(len(shape))]
        layouts = [geometry.picked(geometry.c_strides(moved, dtype.itemsize), places) for _, dtype in sources]
        found = _three_axes(how, shape, layouts, kept, axes, out_strides)
        assert found
    extents, (*layouts, out) = found
    states = (how.running, INDEX) if how.locates else (how.running,)
    passes: list[_FoldPass] = []
    while True:
        if _is_better_across(extents, how, layouts, backend):
            extents, layouts, out = extents[::-1], [each[::-1] for each in layouts], out[::-1]
        outer, length, inner = extents
        chosen = _on_host(extents, how, layouts) if backend.device.is_host else _on_device(extents, how, backend)
        views = [(extents, each) for each in layouts]
        merge = _merge(how) if chosen.function is kernels.fold_lanes and inner == 1 else None
        if chosen.function is kernels.fold_lanes:
            views = [((outer, length * inner), (each[0], each[2 if inner > 1 else 1])) for each in layouts]
        if merge and how.locates and not passes and length >= kernels.BATCH:
            chosen = _locating(outer, length, backend)
        left = chosen.left // kernels.LANES if merge else chosen.left
        is_last = left == 1
        launch = kernel_of(chosen.function, how.is_users, not merge).bind(None, chosen.workgroup, chosen.ndrange)
        steps = _steps(how, not passes, is_last)._replace(merge=merge)
        if is_last:
            target = (outer, 1, inner), _tidy((outer, 1, inner), out, how.result.itemsize)
            return _FoldPlan([*passes, _FoldPass(launch, steps, chosen.scalars, views, [result], target)], order)
        extents = outer, left, inner
        written = chosen.ndrange if chosen.function is kernels.fold_lanes and not merge else extents
        targets = [blank(backend, written, dtype) for dtype in states]
        passes.append(_FoldPass(launch, steps, chosen.scalars, views, targets, None))
        layouts = [geometry.c_strides(extents, dtype.itemsize) for dtype in states]


def _tidy(extents: Ints, strides: Ints, itemsize: int) -> Ints:
    return (*strides[:2], itemsize) if extents[2] == 1 else strides


def _steps(how: Fold, is_first: bool, is_last: bool) -> kernels.Steps:
    finish = how.finish if is_last else kernels.keep_state
    if how.locates:
        enter = kernels.enter_located if is_first else kernels.enter_state
        extend = kernels.extend_located if is_first else kernels.join_located
        return kernels.Steps(enter, how.running.type, extend, kernels.join_located, finish)
    enter = kernels.enter_value if is_first else kernels.enter_state
    return kernels.Steps(enter, how.running.type, kernels.join_values, kernels.join_values, finish)


def _merge(how: Fold) -> Any:
    """What joins a CPU's lanes within their kernel, which saves a pass."""
    if how.running.kind not in "iuf" or how.running.itemsize < 4:
        return None
    return kernels.merge_located if how.locates else kernels.merge_sums if how.is_sum else None


def _three_axes(
    how: Fold, shape: Ints, layouts: list[Ints], kept: list[int], axes: list[int], out: dict[int, int]
) -> tuple[Ints, list[Ints]] | None:
    """The shape (outer, length, inner), and the strides of each source and of the result, if views can have it."""
    guide = min(range(len(layouts)), key=lambda n: layouts[n].count(0))  # the source that is least broadcast

    def merged(numbers: list[int], strides: list[Any], reorder: bool) -> tuple[Ints, list[Ints]]:
        numbers = sorted(numbers, key=lambda number: -abs(layouts[guide][number])) if reorder else numbers
        extents, *picked = [geometry.picked(each, numbers) for each in (shape, *strides)]
        return geometry.merge_axes(extents, picked)

    lengths, along = merged(axes, layouts, how.commutes and not how.locates)
    extents, across = merged(kept, [*layouts, out], True)
    if len(lengths) > 1 or len(extents) > 2:
        return None
    along = [*[each or (0,) for each in along], (0,)]
    if len(extents) == 1 and (not lengths or abs(across[guide][0]) < abs(along[guide][0])):
        extents, across = (1, *extents), [(0, *each) for each in across]
    extents, across = (*extents, 1, 1), [(*each, 0, 0) for each in across]
    return (extents[0], math.prod(lengths), extents[1]), [(a[0], b[0], a[1]) for a, b in zip(across, along)]


def _has_long_rows(extents: Ints, how: Fold, layouts: list[Ints]) -> bool:
    """Whether axes 1 and 2 are one run of memory, in which SIMD lanes can take turns."""
    _, length, inner = extents
    is_one_run = inner == 1 or all(each[1] == inner * each[2] for each in layouts)
    return how.commutes and is_one_run and inner < 32 and length >= (32 if inner == 1 else 128)


def _is_better_across(extents: Ints, how: Fold, layouts: list[Ints], backend: Backend) -> bool:
    """Whether each item takes a whole short row, so that the rows should be the range's last axis."""
    outer, length, inner = extents
    is_short = length <= 128 and not _has_long_rows(extents, how, layouts) if backend.device.is_host else length <= 16
    return is_short and inner < min(8, outer)


def _on_host(extents: Ints, how: Fold, layouts: list[Ints]) -> _PassShape:
    outer, length, inner = extents
    if _has_long_rows(extents, how, layouts):
        lanes, run = kernels.LANES, 256
        chunks = pieces(length // lanes, run)
        scalars = run, inner if inner > 1 else None
        return _PassShape(kernels.fold_lanes, (outer, chunks, lanes * inner), (1, 1, lanes), scalars, chunks * lanes)
    if length > 128 and inner < 8:  # runs that are far apart, for which lanes gain nothing
        chunks = pieces(length, 1024)
        return _PassShape(kernels.fold_in_order, (outer, chunks, inner), (1, 1, 1), (1024,), chunks)
    chunks = pieces(length, 128)
    return _PassShape(kernels.fold_alone, (outer, chunks, inner), None, (128,), chunks)


def _locating(outer: int, length: int, backend: Backend) -> _PassShape:
    """Chunks cost a second pass, so they are only for threads to share. A place within one fits 32 bits."""
    lanes, run = kernels.LANES, 1 << (30 if host_threads(backend) == 1 else 14)
    chunks = pieces(length, run)
    return _PassShape(kernels.locate_lanes, (outer, chunks, lanes), (1, 1, lanes), (run,), chunks * lanes)


def _on_device(extents: Ints, how: Fold, backend: Backend) -> _PassShape:
    outer, length, inner = extents
    threads = backend.limits.compute_units * _THREADS_PER_UNIT
    if length <= 16 or (inner >= 32 and outer * inner >= threads and length <= 256):
        return _PassShape(kernels.fold_alone, (outer, 1, inner), None, (length,), 1)
    workgroup = (1, 32, 8) if inner > 4 else (1, 64, 4) if inner > 1 else (1, 256, 1) if length > 2048 else (8, 32, 1)
    while math.prod(workgroup) > backend.limits.workgroup_items:
        workgroup = workgroup[0], workgroup[1] // 2, workgroup[2]
    items = workgroup[1]
    run = pieces(length, items)
    if not how.commutes and inner < 8:  # an item's run must stay within the cache lines that its group reads
        run = min(run, 8 if length > 16 * items else 16)
    elif run > 64:
        run = min(run, max(8, min(outer * length * inner // (2 * threads), 64)))
    chunks = pieces(length, items * run)
    function = kernels.fold_interleaved if how.commutes else kernels.fold_in_order
    return _PassShape(function, (outer, chunks * items, inner), workgroup, (run,), chunks)

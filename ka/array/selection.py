"""Finds the elements that meet a condition."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ka.array import elementwise, formulas, mapping
from ka.array.fold_kernels import LANES
from ka.array.inference import infer
from ka.array.operands import BOOL, INDEX, array_of, arrays_of, kernel_of, pieces, planned
from ka.array.scanning import COUNTING, scan
from ka.dtypes import result_type
from ka.language import (
    atomic_max,
    barrier,
    global_id,
    group_id,
    group_scan,
    group_size,
    group_sum,
    local_array,
    local_id,
    unroll,
)
from ka.memory.arrays import Array, blank
from ka.memory.backends import Backend
from ka.memory.views import address_of, allocation_of, current_queue, peek, view_of

_RUN = 8  # flags for each item of a tile
_GROUP_ITEMS = 256
_HOST_CHUNK = 8192


def _count_tile(mask: Any, counts: Any) -> None:
    items = group_size(0)
    first = group_id(0) * items * _RUN + local_id(0)
    count = np.int32(0)
    for turn in unroll(range(_RUN)):
        if first + turn * items < len(mask):
            count += mask[first + turn * items]
    count = group_sum(count)
    if local_id(0) == 0:
        counts[group_id(0)] = count


def _pack_tile(mask: Any, ends: Any, source: Any, target: Any) -> None:
    """Lists a tile's chosen places in local memory, so that the group writes neighbouring elements."""
    items, me, tile = group_size(0), local_id(0), group_id(0)
    begin = tile * items * _RUN
    places = local_array(items * _RUN, np.int16, fill=None)
    flags = [begin + me * _RUN + turn < len(mask) and bool(mask[begin + me * _RUN + turn]) for turn in range(_RUN)]
    count = np.int32(sum([int(flag) for flag in flags]))
    rank = group_scan(count) - count
    for turn in unroll(range(_RUN)):
        if flags[turn]:
            places[rank] = me * _RUN + turn
            rank += 1
    barrier()
    start = ends[tile - 1] if tile > 0 else 0
    for k in range(me, ends[tile] - start, items):
        place = begin + int(places[k])
        target[start + k] = place if source is None else source[place]


def _pack_alone(mask: Any, ends: Any, source: Any, target: Any) -> None:
    """Stores every element and moves on only after a chosen one, so that no branch depends on the mask."""
    chunk = group_id(0)
    rank, end, place = int(ends[chunk - 1]) if chunk > 0 else 0, ends[chunk], chunk * _HOST_CHUNK
    for batch in unroll((_RUN, 1)):
        while rank + batch <= end:
            for k in unroll(range(batch)):
                target[rank] = place + k if source is None else source[place + k]
                rank += int(mask[place + k])
            place += batch


def _count_alone(mask: Any, counts: Any) -> None:
    count = np.int16(0)  # holds a chunk's count, and takes few registers
    begin = group_id(0) * _HOST_CHUNK
    size = min(len(mask) - begin, _HOST_CHUNK)
    for vector in range(size // LANES):
        count += mask[begin + vector * LANES + local_id(0)]
    if local_id(0) < size % LANES:
        count += mask[begin + size - size % LANES + local_id(0)]
    count = group_sum(count)
    if local_id(0) == 0:
        counts[group_id(0)] = count


class _PackPlan(NamedTuple):
    counts: Callable[[], Array]
    tally: Callable[..., None]
    pack: Callable[..., None]


@planned
def _packing(backend: Backend, size: int) -> _PackPlan:
    if backend.device.is_host:
        chunks = pieces(size, _HOST_CHUNK)
        count = kernel_of(_count_alone, masked=False).bind(None, LANES, chunks * LANES)
        return _PackPlan(blank(backend, (chunks,), INDEX), count, kernel_of(_pack_alone).bind(None, 1, chunks))
    items = min(_GROUP_ITEMS, backend.limits.workgroup_items)
    chunks = pieces(size, items * _RUN)
    count, pack = [kernel_of(function).bind(None, items, chunks * items) for function in (_count_tile, _pack_tile)]
    return _PackPlan(blank(backend, (chunks,), INDEX), count, pack)


def flat(x: Array) -> Array:
    """The elements in C order: a view if the strides allow one."""
    return x if len(x.shape) == 1 else view_of(mapping.contiguous(x), 0, (x.size,), (x.dtype.itemsize,))


def pack(mask: Array, source: Array | None = None) -> Array:
    """The elements of `source` where the 1-D `mask` is set, or else those positions. This waits for their number."""
    backend, dtype = mask.backend, INDEX if source is None else source.dtype
    if not mask.shape[0]:
        return backend.empty(0, dtype)
    plan = _packing(backend, mask.shape[0])
    counts = plan.counts()
    plan.tally(mask, counts)
    ends = scan(COUNTING, np.add, counts, 0)
    total = int(peek(view_of(ends, (ends.shape[0] - 1) * INDEX.itemsize, (), ())))
    target = blank(backend, (total,), dtype)()
    if total:
        plan.pack(mask, ends, source, target)
    return target


def flatnonzero(x: Any, /) -> Array:
    """The C-order positions of the elements that are not zero."""
    x = array_of(x)
    return pack(flat(x if x.dtype == BOOL else elementwise.not_equal(x, 0)))


def _unravel(positions: Any, targets: Any, extents: Any) -> None:
    k = global_id()
    rest = positions[k]
    for target, extent in zip(targets[:0:-1], extents[:0:-1]):
        # Below 2**52 the float quotient is off by less than one, and is much faster than an integer one.
        whole = int(rest / extent) if type(extent) is float else rest // extent
        whole -= whole * int(extent) > rest
        target[k], rest = rest - whole * int(extent), whole
    targets[0][k] = rest


def nonzero(x: Any, /) -> tuple[Array, ...]:
    """For each axis, the indices of the elements that are not zero, in C order."""
    x = array_of(x)
    if not x.shape:
        raise ValueError("nonzero needs an array with at least one axis. Reshape this one to (1,).")
    positions = flatnonzero(x)
    if x.ndim == 1:
        return (positions,)
    targets = (positions, *[blank(x.backend, positions.shape, INDEX)() for _ in x.shape[1:]])
    extents = tuple(map(float, x.shape)) if x.backend.limits.has_float64 else x.shape
    kernel_of(_unravel)(positions, targets, extents, ndrange=positions.shape[0])
    return targets


def _find(predicate: Any, x: Any, found: Any, begin: int, length: int) -> None:
    """`found[0]` becomes how far the first match is from the end. An item looks closer only if it has a match."""
    width = group_size(0)
    start = begin + group_id(0) * length * width
    first, size = start + local_id(0), min(len(x) - start, length * width)
    matches = False
    for turn in range(size // width):
        matches |= bool(predicate(x[first + turn * width]))
    if matches or size < length * width:
        best = 0
        for turn in range(length):
            place = first + (length - 1 - turn) * width
            if place < len(x) and predicate(x[place]):
                best = len(x) - place
        atomic_max(found, 0, best)


def find_first(x: Any, /, predicate: Any = None) -> int | None:
    """The C-order position of the first element that meets a condition, or None if there is none.

    Args:
        x: the array.
        predicate: a function of one element, in the kernel language. The default asks whether it is not zero.
    """
    line = flat(array_of(x))
    backend, size = line.backend, line.shape[0]
    if predicate is not None:
        infer(predicate, (line.dtype,), backend)
    found = blank(backend, (1,), INDEX)()
    current_queue(backend).clear(allocation_of(found), address_of(found), INDEX.itemsize)
    for launch, begin, length in _searches(backend, size, predicate is not None):
        launch(predicate or formulas.is_nonzero, line, found, begin, length)
        if from_end := int(peek(found)[0]):
            return size - from_end
    return None


@planned
def _searches(backend: Backend, size: int, is_users: bool) -> list[tuple[Any, int, int]]:
    """Blocks of growing size, so that an early match ends the search early."""
    width, length, least = (LANES, 256, 1 << 18) if backend.device.is_host else (_GROUP_ITEMS, 16, 1 << 23)
    width, searches, begin = min(width, backend.limits.workgroup_items), [], 0
    while begin < size:
        chunks = pieces(min(max(begin // 2, least), size - begin), width * length)
        searches.append((kernel_of(_find, is_users).bind(None, width, chunks * width), begin, length))
        begin += chunks * width * length
    return searches


def _bisect(before: Any, haystack: Any, needles: Any, target: Any, right: Any) -> None:
    needle = needles[global_id()]
    low, high = 0, len(haystack)
    while low < high:
        middle = (low + high) >> 1
        is_before = not before(needle, haystack[middle]) if right else before(haystack[middle], needle)
        low, high = (middle + 1, high) if is_before else (low, middle)
    target[global_id()] = low


def searchsorted(x1: Any, x2: Any, /, side: str = "left", sorter: Any = None) -> Array:
    """Where each of `x2` would go in the sorted 1-D array `x1`."""
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}.")
    haystack, needles = arrays_of(x1, x2)
    if haystack.ndim != 1:
        raise ValueError(f"searchsorted looks in a 1-D array, not in one of shape {haystack.shape}.")
    common = result_type(haystack.dtype, needles.dtype)
    haystack = (haystack if sorter is None else haystack[sorter]).astype(common, copy=False)
    result = haystack.backend.empty(needles.shape, INDEX)
    needles = flat(needles.astype(common, copy=False))
    kernel_of(_bisect)(formulas.ascending, haystack, needles, flat(result), side == "right", ndrange=result.size)
    return result

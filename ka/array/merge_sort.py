"""A stable merge sort of the rows of a matrix, for devices with local memory.

A group sorts each tile of a row. Sorted runs are then merged in pairs, one tile of the result to a group. An item finds
its share of a merge by bisection along a diagonal of the two runs (Odeh, Green, Mwassi, Shmueli and Birk's merge path).
An entry is a tuple: a key, and perhaps the index that it started from.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ka.array.operands import INDEX, DType, kernel_of, pieces, planned
from ka.array.scanning import RUN
from ka.language import barrier, global_id, group_id, group_size, local_array, local_id, unroll
from ka.memory.arrays import Array, blank
from ka.memory.backends import Backend
from ka.memory.geometry import Ints


def _split(before: Any, keys: Any, a: Any, a_size: Any, b: Any, b_size: Any, diagonal: Any) -> Any:
    """How many of the first `diagonal` merged keys come from the run at `a`."""
    low, high = max(diagonal - b_size, 0), min(diagonal, a_size)
    while low < high:
        middle = (low + high) >> 1
        if before(keys[b + diagonal - 1 - middle], keys[a + middle]):
            high = middle
        else:
            low = middle + 1
    return low


def _merged(before: Any, tiles: Any, a: Any, b: Any, end: Any, diagonal: Any) -> Any:
    """`RUN` entries of the merge of `tiles[a:b]` and `tiles[b:end]`. Those past the end mean nothing."""
    keys, middle = tiles[0], b
    taken = _split(before, keys, a, b - a, b, end - b, diagonal)
    a, b, last = a + taken, b + diagonal - taken, np.int32(len(keys) - 1)
    from_a, from_b = keys[min(a, last)], keys[min(b, last)]
    entries: Any = ()
    for _ in unroll(range(RUN)):
        takes_b = (b < end) & ((a >= middle) | before(from_b, from_a))
        place = b if takes_b else a
        entries = (*entries, (from_b if takes_b else from_a, *[tile[min(place, last)] for tile in tiles[1:]]))
        following = keys[min(place + 1, last)]
        a, b, from_a, from_b = (a, b + 1, from_a, following) if takes_b else (a + 1, b, following, from_b)
    return entries


def _put(tiles: Any, entries: Any) -> None:
    barrier()
    for turn in unroll(range(RUN)):
        for tile, part in zip(tiles, entries[turn]):
            tile[local_id(1) * RUN + turn] = part
    barrier()


def _write(tiles: Any, targets: Any, begin: Any, size: Any) -> None:
    for turn in unroll(range(RUN)):
        k = turn * group_size(1) + local_id(1)
        if k < size:
            for tile, target in zip(tiles, targets):
                if target is not None:
                    target[global_id(0), begin + k] = tile[k]


def _tiles(dtypes: Any) -> Any:
    rows, width = group_size()
    return [local_array((rows, width * RUN), dtype, fill=None)[local_id(0)] for dtype in dtypes]


def _sort_tiles(before: Any, index_type: Any, keys: Any, targets: Any) -> None:
    width, me = group_size(1), np.int32(local_id(1))
    begin = group_id(1) * width * RUN
    size = np.int32(min(keys.shape[1] - begin, width * RUN))
    tiles = _tiles((keys.dtype, index_type)[: len(targets)])
    for turn in unroll(range(RUN)):
        tiles[0][turn * width + me] = keys[global_id(0), begin + int(min(turn * width + me, size - 1))]
    barrier()
    entries: Any = [
        (tiles[0][me * RUN + k], index_type(begin + local_id(1) * RUN + k))[: len(targets)] for k in range(RUN)
    ]
    for turn in unroll(range(RUN)):  # swapping only neighbours keeps equal keys in order
        for k in unroll(range(turn % 2, RUN - 1, 2)):
            a, b = entries[k], entries[k + 1]
            swaps = (me * RUN + k + 1 < size) & before(b[0], a[0])
            entries = (*entries[:k], b if swaps else a, a if swaps else b, *entries[k + 2 :])
    _put(tiles, entries)
    for level in range((width - 1).bit_length()):
        members = np.int32(1 << level)  # who hold one sorted run
        first = (me & -2 * members) * RUN
        a, b, end = min(first, size), min(first + members * RUN, size), min(first + 2 * members * RUN, size)
        _put(tiles, _merged(before, tiles, a, b, end, min(me * RUN - first, end - a)))
    _write(tiles, targets, begin, size)


def _runs(number: Any, tile: Any, tiles_a_run: Any, size: Any) -> Any:
    """Where the two runs that tile `number` is merged from start, and where they end."""
    a = (number & -2 * tiles_a_run) * tile
    return a, min(a + tiles_a_run * tile, size), min(a + 2 * tiles_a_run * tile, size)


def _split_runs(before: Any, keys: Any, splits: Any, tile: int, tiles_a_run: int) -> None:
    row, number = global_id()
    a, b, end = _runs(number, tile, tiles_a_run, keys.shape[1])
    splits[row, number] = _split(before, keys[row], a, b - a, b, end - b, number * tile - a)


def _merge_runs(before: Any, sources: Any, splits: Any, targets: Any, tiles_a_run: int) -> None:
    row, number, width, me = global_id(0), group_id(1), group_size(1), np.int32(local_id(1))
    begin = number * width * RUN
    a, b, end = _runs(number, width * RUN, tiles_a_run, sources[0].shape[1])
    size, skipped = min(end - begin, width * RUN), splits[row, number]
    a_size = (b - a if begin + size == end else splits[row, number + 1]) - skipped
    tiles = _tiles([source.dtype for source in sources])
    for turn in unroll(range(RUN)):
        k = min(turn * width + local_id(1), size - 1)
        place = a + skipped + k if k < a_size else b + (begin - a - skipped) + (k - a_size)
        for tile, source in zip(tiles, sources):
            tile[turn * width + me] = source[row, place]
    barrier()
    _put(tiles, _merged(before, tiles, np.int32(0), np.int32(a_size), np.int32(size), min(me * RUN, np.int32(size))))
    _write(tiles, targets, begin, size)


class _SortPlan(NamedTuple):
    sort: Callable[..., None]
    split: Callable[..., None]
    merge: Callable[..., None]
    tile: int
    tiles: int
    index_type: DType


@planned
def _plan(backend: Backend, shape: Ints, dtype: DType, has_indices: bool) -> _SortPlan:
    rows, size = shape
    index = np.dtype(np.int32 if size < 1 << 31 else np.int64)
    items, limits = 256, backend.limits
    entry = dtype.itemsize + has_indices * index.itemsize
    while items > limits.workgroup_items or items * RUN * entry > min(limits.local_bytes, 32 << 10):
        items //= 2
    width = min(next((width for width in (1, 8, 64) if size <= width * RUN), items), items)
    tiles = pieces(size, width * RUN)
    options = None, (items // width if width < 64 else 1, width), (rows, tiles * width)
    split = kernel_of(_split_runs).bind(ndrange=(rows, tiles))
    return _SortPlan(
        kernel_of(_sort_tiles).bind(*options), split, kernel_of(_merge_runs).bind(*options), width * RUN, tiles, index
    )


def sort_rows(keys: Array, before: Any, gives_indices: bool) -> Array:
    """The sorted keys, or the indices that sort them."""
    backend, shape = keys.backend, keys.shape
    plan = _plan(backend, shape, keys.dtype, gives_indices)
    passes = (plan.tiles - 1).bit_length()
    dtypes = (keys.dtype, plan.index_type)[: 1 + gives_indices]
    result = blank(backend, shape, INDEX if gives_indices else keys.dtype)()
    final: Any = (None, result) if gives_indices else (result,)
    spare = [tuple([blank(backend, shape, dtype)() for dtype in dtypes]) for _ in range(min(passes, 1 + gives_indices))]
    turns = [*spare, final][:2]  # passes write these in turn; sorted keys can share the result's memory
    buffers = [*[turns[(passes - 1 - n) % 2] for n in range(passes)], final]
    plan.sort(before, plan.index_type.type, keys, buffers[0])
    splits = blank(backend, (shape[0], plan.tiles), INDEX)() if passes else None
    for n in range(passes):
        plan.split(before, buffers[n][0], splits, plan.tile, 1 << n)
        plan.merge(before, buffers[n], splits, buffers[n + 1], 1 << n)
    return result

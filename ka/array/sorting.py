"""Stable sorts along an axis. A host hands the comparisons to NumPy, and other devices merge in local memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from ka.array import elementwise, formulas, functional, mapping, merge_sort
from ka.array.folding import Fold, fold
from ka.array.indexing import gather_along
from ka.array.inference import infer
from ka.array.operands import BOOL, INDEX, array_of, axis_of, deliver, host_threads, kernel_of, moved_last
from ka.array.selection import flat
from ka.device.recording import is_differentiating, on_host
from ka.dtypes import NumPyFloat, category, is_half
from ka.language import global_id
from ka.memory.arrays import Array, HostArray
from ka.memory.views import peek, view_of
from ka.wrappers import Static

_THREADED_SIZE = 1 << 21
_SHORT_ROW = 8


def _is_negative_zero(x: Any) -> Any:
    return x == 0 and np.signbit(x)


def _rank_bits(key: Any, descending: Any) -> Any:
    """A uint32 in the key's order, equal for equal keys."""
    if not isinstance(key, NumPyFloat):
        bits = np.uint32(np.int64(key) - np.iinfo(np.int32).min if isinstance(key, np.signedinteger) else key)
        return ~bits if descending else bits
    bits = np.float32(0 if key == 0 else -key if descending else key).view(np.uint32)
    return np.uint32(0xFFFFFFFF) if key != key else ~bits if bits >> 31 else bits | 0x80000000


def _tag_keys(keys: Any, tagged: Any, descending: Any) -> None:
    tagged[global_id()] = np.uint64(_rank_bits(keys[global_id()], descending)) << 32 | np.uint64(global_id(1))


def _rank_short_rows(before: Any, size: Any, keys: Any, target: Any, gives_indices: Any) -> None:
    """Each key goes where its count of predecessors says. A library sort spends longer than that on each call."""
    row = global_id()
    values = [keys[row, k] for k in range(size)]
    ranks = [
        sum(
            [
                int(not before(value, other) if j < k else before(other, value))
                for j, other in enumerate(values)
                if j != k
            ]
        )
        for k, value in enumerate(values)
    ]
    for k, rank in enumerate(ranks):
        target[row, rank] = k if gives_indices else values[k]


def _sort_in_place(rows: HostArray, threads: int) -> None:
    """NumPy releases the GIL, so threads share the rows. One long row is first split about its quantiles."""
    if rows.size < _THREADED_SIZE or threads == 1:
        return rows.sort()
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as pool:
        parts = np.array_split(rows, min(threads, len(rows)))
        while len(rows) == 1 and 2 * len(parts) <= threads:
            list(pool.map(lambda part: part.partition(part.size // 2), parts))
            parts = [half for part in parts for half in np.split(part, [part.size // 2], axis=1)]
        list(pool.map(np.ndarray.sort, parts))


def _reversed_keys(keys: Array) -> Array:
    """Keys whose ascending order is the descending order of these."""
    return elementwise.negative(keys) if category(keys.dtype) in "fc" else elementwise.bitwise_invert(keys)


def _order_on_host(keys: Array, descending: bool) -> Array:
    backend = keys.backend
    if keys.itemsize > 4 or keys.shape[1] > 1 << 32:
        keys = _reversed_keys(keys) if descending else keys
        return backend.asarray(np.argsort(peek(keys), stable=True), INDEX)
    # With its index in the low bits each key is unique, so NumPy's much faster unstable sort will do.
    tagged = backend.empty(keys.shape, np.uint64)
    kernel_of(_tag_keys)(keys, tagged, descending, ndrange=keys.shape)
    _sort_in_place(peek(tagged), host_threads(backend))
    order = view_of(tagged, 0, tagged.shape, tagged.strides, INDEX)
    return elementwise.bitwise_and(order, 0xFFFFFFFF, out=order)


def _values_on_host(keys: Array, descending: bool) -> Array | None:
    """None where equal keys can differ, as zeros do in sign, so that an unstable sort would show."""
    if keys.dtype.kind == "c" or is_half(keys.dtype):
        return None
    if category(keys.dtype) == "f":
        if fold(Fold(BOOL, BOOL, tag=_is_negative_zero), _is_negative_zero, np.logical_or, (keys,), None, False):
            return None
    values = _reversed_keys(keys) if descending else mapping.copy(keys)
    _sort_in_place(peek(values), host_threads(keys.backend))
    return _reversed_keys(values) if descending else values


def _sort_rows(keys: Array, descending: bool, gives_indices: bool) -> Array:
    before = formulas.descending if descending else formulas.ascending
    if not keys.size or keys.shape[1] <= _SHORT_ROW:
        result = keys.backend.empty(keys.shape, INDEX if gives_indices else keys.dtype)
        if keys.size:
            size, launch = Static(keys.shape[1]), kernel_of(_rank_short_rows)
            launch(before, size, keys, result, Static(gives_indices), ndrange=len(keys))
        return result
    if not keys.backend.device.is_host:
        return merge_sort.sort_rows(keys, before, gives_indices)
    rows: Array = on_host(_sort_with_numpy, keys, descending, gives_indices)
    return rows


def _sort_with_numpy(keys: Array, descending: bool, gives_indices: bool) -> Array:
    values = None if gives_indices else _values_on_host(keys, descending)
    if values is not None:
        return values
    order = _order_on_host(keys, descending)
    return order if gives_indices else gather_along(keys, order, 1)


def _keys(rows: Array, key: Any) -> list[Array]:
    """What to sort by, in turn: the members of a tuple come last first."""
    if key is not None and (members := infer(key, (rows.dtype,), rows.backend, may_be_tuple=True).members):
        return [keys for k in reversed(range(members)) for keys in _keys(rows, _member(key, k))]
    keys = rows if key is None else functional.map(key, rows)
    is_tracked = is_differentiating() and category(keys.dtype) in "fc"  # derivatives follow the gather alone
    return [elementwise.stop_gradient(keys) if is_tracked else keys]


def _member(key: Any, k: int) -> Any:
    return lambda x: key(x)[k]


def _sorted(x: Any, axis: Any, descending: bool, key: Any, gives_indices: bool) -> Array:
    x = array_of(x)
    if axis is None or (gives_indices and not x.shape):
        x, axis = flat(x), 0
    axis = axis_of(axis, x.ndim)
    is_last = axis == x.ndim - 1
    moved = x if is_last else moved_last(x, axis)
    rows = moved if moved.ndim == 2 else moved.reshape(moved.size // max(moved.shape[-1], 1), moved.shape[-1])
    keys, *others = _keys(rows, key)
    result = _sort_rows(keys, descending, gives_indices or keys is not rows)
    for other in others:
        result = gather_along(result, _sort_rows(gather_along(other, result, 1), descending, True), 1)
    if not gives_indices and keys is not rows:
        result = gather_along(rows, result, 1)
    result = result.reshape(moved.shape)
    return result if is_last else result.transpose(*range(axis), x.ndim - 1, *range(axis, x.ndim - 1))


def sort(
    x: Any, /, axis: int | None = -1, kind: str | None = None, *,
    descending: bool = False, stable: bool | None = True, key: Any = None, out: Any = None,
) -> Any:  # fmt: skip
    """A sorted copy, ordered by `key` of each element if that is given: a number or a tuple. NaN comes last.

    It is stable whatever `kind` and `stable` say.
    """
    return deliver(_sorted(x, axis, bool(descending), key, False), out)


def argsort(
    x: Any, /, axis: int | None = -1, kind: str | None = None, *,
    descending: bool = False, stable: bool | None = True, key: Any = None, out: Any = None,
) -> Any:  # fmt: skip
    """The indices along `axis` that `sort` would take its elements from."""
    return deliver(_sorted(x, axis, bool(descending), key, True), out)

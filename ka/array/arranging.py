"""NumPy's shorthands for reshaping, joining and splitting, which the Array API leaves out."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ka.array import linalg
from ka.array.indexing import take
from ka.array.manipulation import concat, flip, moveaxis
from ka.array.operands import array_of, arrays_of, axes_of, axis_of, sliced
from ka.bases import ArrayBase
from ka.memory.arrays import Array
from ka.memory.views import make_read_only


def swapaxes(a: Any, axis1: int, axis2: int) -> Array:
    """A view with two axes exchanged."""
    x: Array = array_of(a)
    order, first, second = list(range(x.ndim)), axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    order[first], order[second] = second, first
    return x.transpose(order)


def fliplr(m: Any) -> Any:
    """A view with the columns reversed."""
    return flip(m, 1)


def flipud(m: Any) -> Any:
    """A view with the rows reversed."""
    return flip(m, 0)


def rot90(m: Any, k: int = 1, axes: Sequence[int] = (0, 1)) -> Any:
    """A view turned `k` quarters from the first of `axes` towards the second."""
    x = array_of(m)
    first, second = axes_of(axes, x.ndim)
    turned = flip(x, [(), (second,), (first, second), (first,)][k % 4])
    return swapaxes(turned, first, second) if k % 2 else turned


def _with_axes(x: Array, ndim: int) -> Array:
    if x.ndim >= ndim:
        return x
    return x.reshape(*[1] * (min(ndim, 2) - x.ndim), *x.shape, *[1] * (ndim == 3))


def _at_least(ndim: int) -> Callable[..., Any]:
    def at_least(*arrays: Any) -> Any:
        views = tuple([_with_axes(array_of(x), ndim) for x in arrays])
        return views[0] if len(views) == 1 else views

    at_least.__name__ = at_least.__qualname__ = f"atleast_{ndim}d"
    at_least.__doc__ = f"Each array, with the axes of length one that NumPy adds to make it {ndim}-D."
    return at_least


atleast_1d, atleast_2d, atleast_3d = map(_at_least, (1, 2, 3))


def hstack(tup: Sequence[Any]) -> Any:
    """Joins along the second axis, or along the only one."""
    parts = [_with_axes(x, 1) for x in arrays_of(*tup)]
    return concat(parts, int(bool(parts) and parts[0].ndim > 1))


def vstack(tup: Sequence[Any]) -> Any:
    """Joins along the first axis. A vector is a row."""
    return concat([_with_axes(x, 2) for x in arrays_of(*tup)], 0)


def dstack(tup: Sequence[Any]) -> Any:
    """Joins along the third axis."""
    return concat([_with_axes(x, 3) for x in arrays_of(*tup)], 2)


def column_stack(tup: Sequence[Any]) -> Any:
    """Joins along the second axis. A vector is a column."""
    return concat([x if x.ndim > 1 else x.reshape(x.size, 1) for x in arrays_of(*tup)], 1)


def append(arr: Any, values: Any, axis: int | None = None) -> Any:
    """`concat` of two, which flattens if there is no axis."""
    return concat([arr, values], axis)


def _positions(x: Array, first: int = 0) -> Any:
    return np.arange(first, first + x.size).reshape(x.shape)


def _on_host(obj: Any) -> Any:
    """Under `ka.jit`, NumPy would hand a call with a ka.Array straight back."""
    return np.asarray(obj) if isinstance(obj, ArrayBase) else obj


def delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    """A copy without the indices that `obj` names along `axis`, or in C order."""
    x = array_of(arr)
    extent = x.size if axis is None else x.shape[axis_of(axis, x.ndim)]
    return take(x, np.delete(np.arange(extent), _on_host(obj)), axis)


def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    """A copy with `values` before the indices that `obj` names along `axis`, or in C order."""
    x, new = arrays_of(arr, values)
    sources = np.insert(_positions(x), _on_host(obj), _positions(new, x.size), axis)
    return take(append(x, new.astype(x.dtype, copy=False)), sources)


def block(arrays: Any) -> Any:
    """Joins the innermost lists along the last axis, those around them along the one before, and so on."""

    def members(nested: Any, depth: int) -> list[tuple[Any, int]]:
        return (
            [each for row in nested for each in members(row, depth + 1)] if type(nested) is list else [(nested, depth)]
        )

    found = members(arrays, 0)
    if len({depth for _, depth in found}) != 1 or any(isinstance(x, tuple) for x, _ in found):
        raise ValueError("block takes arrays in lists that are all nested equally deep.")
    parts, depth = arrays_of(*[x for x, _ in found]), found[0][1]
    ndim, remaining = max(depth, *[x.ndim for x in parts]), iter(parts)

    def joined(nested: Any, axis: int) -> Any:
        if axis:
            return concat([joined(row, axis + 1) for row in nested], axis)
        return (x := next(remaining)).reshape((1,) * (ndim - x.ndim) + x.shape)

    return joined(arrays, -depth) if depth else parts[0].copy()


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Views between the given indices, or so many of nearly equal length."""
    x = array_of(ary)
    axis = axis_of(axis, x.ndim)
    if _is_count(indices_or_sections):
        if (count := int(indices_or_sections)) <= 0:
            raise ValueError(f"an array cannot be split into {count} parts.")
        size, longer = divmod(x.shape[axis], count)
        indices_or_sections = [n * size + min(n, longer) for n in range(1, count)]
    cuts = [0, *map(operator.index, indices_or_sections), None]
    return [sliced(x, axis, start, stop) for start, stop in zip(cuts, cuts[1:])]


def _is_count(value: Any) -> bool:
    return not isinstance(value, Sequence) and not getattr(value, "ndim", 0)


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Views between the given indices, or so many of equal length."""
    parts = array_split(ary, indices_or_sections, axis)
    if _is_count(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise ValueError(f"axis {axis} does not split into {len(parts)} equal parts. Use array_split.")
    return parts


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """A read-only view, with the diagonal as its last axis."""
    view = linalg.diagonal(moveaxis(a, (axis1, axis2), (-2, -1)), offset=offset)
    make_read_only(view)
    return view


def diag(v: Any, k: int = 0) -> Array:
    """Diagonal `k` of a matrix, or a matrix with a vector there."""
    x = array_of(v)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ValueError(f"diag takes a vector or a matrix, not an array of shape {x.shape}.")
    result = x.backend.zeros((len(x) + abs(k),) * 2, x.dtype)
    linalg.diagonal(result, offset=k)[...] = x
    return result

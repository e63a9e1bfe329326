"""Subscripts that hold arrays of integers or bools, with NumPy's rules."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ka.array import elementwise, mapping, selection
from ka.array.operands import (
    BOOL,
    INDEX,
    array_of,
    arrays_of,
    axis_of,
    deliver,
    is_scalar,
    kernel_of,
    placed,
    stretched,
)
from ka.device.recording import is_compiling, is_differentiating
from ka.language import atomic_add, atomic_exchange, atomic_max, global_id
from ka.memory import overlap
from ka.memory.arrays import Array, HostArray
from ka.memory.geometry import Ints
from ka.memory.interop.conversion import require_plain
from ka.memory.interop.foreign import Borrowed
from ka.memory.operators import is_advanced
from ka.memory.transfers import check_writable
from ndrange import MAX_RANK


def _wrapped(index: Any, extent: Any) -> Any:
    """An index that is out of range stays as it is, for the error to show."""
    return int(index) + extent if -extent <= index < 0 else int(index) if index < 1 << 62 else 1 << 62


def _cell(array: Any, indices: Any) -> Any:
    return tuple([_wrapped(index[global_id(0)], extent) for index, extent in zip(indices, array.shape)])


def _ids(array: Any) -> Any:
    return tuple([global_id(axis) for axis in range(array.ndim)])


def _gather(array: Any, indices: Any, result: Any) -> None:
    result[_ids(result)] = array[(*_cell(array, indices), *_ids(result)[1:])]


def _scatter(array: Any, indices: Any, values: Any, writers: Any) -> None:
    if writers is None or writers[_cell(array, indices)] == global_id(0):
        array[(*_cell(array, indices), *_ids(values)[1:])] = values[_ids(values)]


def _scatter_add(array: Any, indices: Any, values: Any) -> None:
    atomic_add(array, (*_cell(array, indices), *_ids(values)[1:]), values[_ids(values)])


def _clear_writers(array: Any, indices: Any) -> None:
    atomic_exchange(array, _cell(array, indices), 0)


def _elect_writers(array: Any, indices: Any) -> None:
    atomic_max(array, _cell(array, indices), global_id(0))


def _gather_along(array: Any, indices: Any, result: Any) -> None:
    outer, _, *inner = global_id()
    result[global_id()] = array[(outer, _wrapped(indices[global_id()], array.shape[1]), *inner)]


class _AdvancedSubscript(NamedTuple):
    view: Array  # with the indexed axes first
    indices: list[Array | HostArray]  # one for each of those
    shape: Ints  # that they broadcast to
    place: int  # of that shape among the result's axes
    is_distinct: bool  # no element is named twice

    def result_shape(self) -> Ints:
        rest = self.view.shape[len(self.indices) :]
        return (*rest[: self.place], *self.shape, *rest[self.place :])

    def rows(self, result: Array) -> Array:
        """An array of the result's shape, with the indices' axes first and merged."""
        end = self.place + len(self.shape)
        moved = result.transpose(*range(self.place, end), *range(self.place), *range(end, result.ndim))
        return moved.reshape(math.prod(self.shape), *self.view.shape[len(self.indices) :])

    def flat_indices(self) -> tuple[Array, ...]:
        backend = self.view.backend
        return tuple([selection.flat(stretched(placed(index, backend), self.shape)) for index in self.indices])


def _as_index(part: Any, x: Array) -> Any:
    """A part of a subscript as a basic index, a ka.Array on the array's backend, or a NumPy array."""
    if part is None or part is ... or isinstance(part, slice):
        return part
    if isinstance(part, Borrowed):  # a NumPy argument of a jitted function, which the host may not read
        part = placed(part, x.backend)
    if type(part) is not Array or part.backend is not x.backend:
        require_plain(part)
        is_typed = hasattr(part, "dtype")
        part = np.asarray(part)
        if not part.size and not is_typed:
            part = part.astype(INDEX)
    if part.dtype.kind not in "biu":
        raise IndexError(f"an array that is used as an index must hold integers or bools, not {part.dtype}.")
    return part


def _parse(x: Array, key: Any) -> _AdvancedSubscript:
    parts = [_as_index(part, x) for part in (key if isinstance(key, tuple) else (key,))]
    is_array = [isinstance(part, Array | np.ndarray) for part in parts]
    used = sum(part.ndim if chosen and part.dtype == BOOL else chosen or isinstance(part, slice)
               for part, chosen in zip(parts, is_array))  # fmt: skip
    basic: list[Any] = []
    indexed: list[tuple[int, Any]] = []  # axes of the basic view
    axis = 0
    for part, chosen in zip(parts, is_array):
        width = 1 if not chosen or part.dtype != BOOL else max(part.ndim, 1)
        if chosen:
            indexed.append((axis, part))
        basic += [part] if not chosen else [None] if part.dtype == BOOL and not part.ndim else [slice(None)] * width
        axis += x.ndim - used if part is ... else width
    view = x[tuple(basic) if any(part is ... for part in basic) else (*basic, ...)]
    axes: list[int] = []
    indices: list[Any] = []
    for axis, part in indexed:
        found = _positions(part, view.shape[axis:]) if part.dtype == BOOL else [part]
        axes += range(axis, axis + len(found))
        indices += found
    try:
        shape = np.broadcast_shapes(*[index.shape for index in indices])
    except ValueError:
        shapes = ", ".join(str(index.shape) for index in indices)
        raise IndexError(f"index arrays of shapes {shapes} do not broadcast together.") from None
    for axis, index in zip(axes, indices):
        if isinstance(index, np.ndarray) and (0 not in shape or not index.ndim):
            _check_bounds(index, view.shape[axis], x.shape)
    first = is_array.index(True)
    are_adjacent = all(is_array[first : first + len(indexed)])
    view = view.transpose(*axes, *[axis for axis in range(view.ndim) if axis not in axes])
    is_distinct = len(indexed) == 1 and indexed[0][1].dtype == BOOL
    return _AdvancedSubscript(view, indices, shape, axes[0] if are_adjacent else 0, is_distinct)


def _positions(mask: Any, extents: Ints) -> list[Any]:
    mask = mask.reshape(mask.shape or 1)
    # As in NumPy, an empty axis of a mask suits any extent.
    if mask.ndim > len(extents) or any(own not in (0, extent) for own, extent in zip(mask.shape, extents)):
        raise IndexError(f"a mask of shape {mask.shape} does not suit axes of shape {extents[: mask.ndim]}.")
    return list(selection.nonzero(mask) if isinstance(mask, Array) else np.nonzero(mask))


def _check_bounds(index: HostArray, extent: int, shape: Ints) -> None:
    for worst in (int(index.min()), int(index.max())):
        if not -extent <= worst < extent:
            raise IndexError(f"index {worst} is out of bounds for an axis of size {extent}, in shape {shape}.")


def _launch(function: Any, array: Array, indices: tuple[Array, ...], rows: Array, *others: Any) -> None:
    if rows.ndim <= MAX_RANK:
        kernel_of(function, True)(array, indices, rows, *others, ndrange=rows.shape)
        return
    for k in range(rows.shape[-1]):
        _launch(function, array[..., k], indices, rows[..., k], *others)


def _is_whole_mask(x: Array, key: Any) -> bool:
    return (type(key) is np.ndarray or isinstance(key, Array)) and key.dtype == BOOL and key.shape == x.shape


def get(x: Array, key: Any) -> Array:
    """`x[key]`, as a new array."""
    if _is_whole_mask(x, key) and not (type(key) is np.ndarray and is_compiling()):
        mask, values = selection.flat(placed(key, x.backend)), selection.flat(x)
        if not is_differentiating():
            return selection.pack(mask, values)
        x, key = values, selection.pack(mask)  # the derivative of a gather needs no tape
    subscript = _parse(x, key)
    rest = subscript.view.shape[len(subscript.indices) :]
    result = x.backend.empty((*subscript.shape, *rest), x.dtype)
    if result.size:
        _launch(_gather, subscript.view, subscript.flat_indices(), result.reshape(-1, *rest))
    count, place = len(subscript.shape), subscript.place
    return result.transpose(*range(count, count + place), *range(count), *range(count + place, result.ndim))


def put(x: Array, key: Any, value: Any) -> None:
    """`x[key] = value`. Of several values for one element, the last stays."""
    check_writable(x)
    backend = x.backend
    values = backend.full((), value, x.dtype) if is_scalar(value) else backend.asarray(value, x.dtype)
    if _is_whole_mask(x, key) and not values.ndim:
        elementwise.where(placed(key, backend), values, x, out=x)
        return
    subscript = _parse(x, key)
    shape = subscript.result_shape()
    while values.ndim > len(shape) and values.shape[0] == 1:
        values = values[0, ...]
    if is_differentiating() or overlap.shares(values, x):
        values = mapping.copy(values)
    rows = subscript.rows(stretched(values, shape))
    if not rows.size:
        return
    indices = tuple([mapping.copy(index) if overlap.shares(index, x) else index for index in subscript.flat_indices()])
    writers = None
    if not subscript.is_distinct and len(rows) > 1:
        writers = backend.empty(subscript.view.shape[: len(indices)], np.int32 if len(rows) < 1 << 31 else np.int64)
        for function in (_clear_writers, _elect_writers):
            kernel_of(function, True)(writers, indices, ndrange=len(rows))
    _launch(_scatter, subscript.view, indices, rows, writers)


def add_at(x: Array, key: Any, values: Array) -> None:
    """`x[key] += values`, in which an element that is named several times gets every share."""
    check_writable(x)
    values = values.astype(x.dtype)
    if not is_advanced(key):
        x[key] += values
        return
    subscript = _parse(x, key)
    rows = subscript.rows(stretched(values, subscript.result_shape()))
    if rows.size:
        indices = [mapping.copy(index) if overlap.shares(index, x) else index for index in subscript.flat_indices()]
        _launch(_scatter_add, subscript.view, tuple(indices), rows)


def take(x: Any, indices: Any, /, axis: int | None = None, *, out: Any = None) -> Any:
    """The elements at `indices` along `axis`, or of the flattened array."""
    x = arrays_of(x, indices)[0] if type(indices) is Array else array_of(x)
    x, axis = (selection.flat(x), 0) if axis is None else (x, axis_of(axis, x.ndim))
    indices = _as_index(indices, x)
    return deliver(get(x, (*[slice(None)] * axis, indices.astype(INDEX) if indices.dtype == BOOL else indices)), out)


def gather_along(x: Array, indices: Array, axis: int) -> Array:
    """For arrays whose other axes agree."""
    result = x.backend.empty(indices.shape, x.dtype)
    if result.size:
        outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        views = [each.reshape(outer, each.shape[axis], *[inner] * (inner > 1)) for each in (x, indices, result)]
        kernel_of(_gather_along, True)(*views, ndrange=views[2].shape)
    return result


def take_along_axis(x: Any, indices: Any, /, axis: int | None = -1, *, out: Any = None) -> Any:
    """The elements that `indices` name along `axis`. The other axes broadcast."""
    x, indices = arrays_of(x, indices)
    x, axis = (selection.flat(x), 0) if axis is None else (x, axis_of(axis, x.ndim))
    if indices.dtype.kind not in "iu":
        raise IndexError(f"the indices must be integers, not {indices.dtype}.")
    if indices.ndim != x.ndim:
        raise ValueError(f"indices of shape {indices.shape} need as many axes as the array, of shape {x.shape}.")
    try:
        others = np.broadcast_shapes(*[(*each.shape[:axis], *each.shape[axis + 1 :]) for each in (x, indices)])
    except ValueError:
        raise IndexError(f"indices of shape {indices.shape} do not suit an array of shape {x.shape}.") from None
    x, indices = [stretched(each, (*others[:axis], each.shape[axis], *others[axis:])) for each in (x, indices)]
    return deliver(gather_along(x, indices, axis), out)

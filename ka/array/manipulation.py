"""Rearranging and joining. As in NumPy, the result is a view wherever strides can express it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ka.array import elementwise, mapping, selection
from ka.array.operands import (
    BOOL,
    Layout,
    array_of,
    arrays_of,
    axes_of,
    axis_of,
    deliver,
    is_scalar,
    kernel_of,
    output,
    planned,
    sliced,
    stretched,
)
from ka.device.recording import is_compiling
from ka.dtypes import result_type
from ka.language import global_id
from ka.launch.dispatch import Kernel
from ka.memory import geometry
from ka.memory.arrays import Array
from ka.memory.geometry import Ints
from ka.memory.transfers import check_writable
from ka.memory.views import make_read_only, view_of
from ndrange import MAX_RANK

_STENCIL_REACH = 4  # each shift up to this gets a kernel of its own


def _view_or_copy(view: Array, out: Any) -> Any:
    if out is not None and output(out).shape != view.shape:
        deliver(view, out)  # raises
    return view if out is None else mapping.copy(view, out)


def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Array:
    """The same elements in another shape: a view if the strides allow one."""
    return array_of(x).reshape(shape, copy=copy)


def ravel(x: Any, /) -> Array:
    """The elements in C order, contiguous."""
    return selection.flat(mapping.contiguous(array_of(x)))


def permute_dims(x: Any, /, axes: Any = None, *, out: Any = None) -> Any:
    """A view with the axes in the given order, or reversed. With `out`, a copy there."""
    x = array_of(x)
    return _view_or_copy(view_of(x, 0, *_permuted(x.shape, x.strides, axes if axes is None else tuple(axes))), out)


@planned
def _permuted(shape: Ints, strides: Ints, axes: Any) -> Layout:
    order = axes_of(axes, len(shape))[:: -1 if axes is None else 1]
    if len(order) != len(shape):
        raise ValueError(f"{axes} is not an order of the axes of an array of shape {shape}.")
    return geometry.picked(shape, order), geometry.picked(strides, order)


def moveaxis(x: Any, source: Any, destination: Any, /) -> Array:
    """A view with the `source` axes at `destination`, and the others in their order."""
    array = array_of(x)
    sources, places = axes_of(source, array.ndim), axes_of(destination, array.ndim)
    if len(sources) != len(places):
        raise ValueError(f"source {source} and destination {destination} must name as many axes.")
    order = [axis for axis in range(array.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources)):
        order.insert(place, axis)
    return array.transpose(order)


def matrix_transpose(x: Any, /) -> Array:
    """A view with the last two axes swapped."""
    x = array_of(x)
    if x.ndim < 2:
        raise ValueError(f"an array of shape {x.shape} is not a matrix or a stack of them.")
    return moveaxis(x, -1, -2)


def expand_dims(x: Any, /, axis: Any = 0) -> Array:
    """A view with new axes of length one."""
    array = array_of(x)
    ndim = array.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    axes = axes_of(axis, ndim)
    return array[(*[None if number in axes else slice(None) for number in range(ndim)], ...)]


def squeeze(x: Any, /, axis: Any = None) -> Array:
    """A view without the given axes of length one, or without all such."""
    array = array_of(x)
    axes = [number for number in axes_of(axis, array.ndim) if axis is not None or array.shape[number] == 1]
    if any(array.shape[number] != 1 for number in axes):
        raise ValueError(f"axis {axis} of an array of shape {array.shape} does not have length one.")
    return array[(*[0 if number in axes else slice(None) for number in range(array.ndim)], ...)]


def broadcast_to(x: Any, /, shape: Any) -> Array:
    """A read-only view that repeats `x` over `shape`."""
    view = stretched(array_of(x), geometry.as_shape(shape))[...]
    make_read_only(view)
    return view


def broadcast_arrays(*arrays: Any) -> tuple[Array, ...]:
    """Views of one common shape."""
    found = arrays_of(*arrays)
    shape = np.broadcast_shapes(*[x.shape for x in found])
    return tuple([stretched(x, shape) for x in found])


def _swap(a: Any, b: Any) -> None:
    a[global_id()], b[global_id()] = b[global_id()], a[global_id()]


@planned
def _flipped(shape: Ints, strides: Ints, axes: Ints) -> tuple[int, Ints, Ints]:
    steps = tuple([slice(None, None, -1 if axis in axes else 1) for axis in range(len(shape))])
    return geometry.index(shape, strides, steps)


@planned
def _swaps(shape: Ints, strides: Ints, axes: Ints) -> list[tuple[Any, tuple[int, Layout], tuple[int, Layout]]]:
    """Launches that flip in place: each swaps two halves, and leaves the slice between them to the next."""
    swaps, middle = [], 0
    for count, axis in enumerate(axes):
        offset, _, reverse = _flipped(shape, strides, axes[count:])
        extent = shape[axis]
        half = (*shape[:axis], extent // 2, *shape[axis + 1 :])
        merged, (here, there) = geometry.fewest_axes(half, [strides, reverse])
        if extent > 1:
            merged, here, there = merged or (1,), here or (0,), there or (0,)
            swaps.append(
                (kernel_of(_swap).forall(merged), (middle, (merged, here)), (middle + offset, (merged, there)))
            )
        if extent % 2 == 0:
            break
        middle += extent // 2 * strides[axis]
        shape = (*shape[:axis], 1, *shape[axis + 1 :])
    return swaps


def flip(x: Any, /, axis: Any = None, *, out: Any = None) -> Any:
    """A view with the order along `axis`, or along all axes, reversed. With `out=x` it is done in place."""
    x = array_of(x)
    axes = axes_of(axis, len(x.shape))
    if out is not x or len(x.shape) > MAX_RANK or 0 in x.shape:
        return _view_or_copy(view_of(x, *_flipped(x.shape, x.strides, axes)), out)
    check_writable(x)
    for launch, (first, here), (second, there) in _swaps(x.shape, x.strides, axes):
        launch(view_of(x, first, *here), view_of(x, second, *there))
    return x


def concat(arrays: Sequence[Any], /, axis: int | None = 0, *, out: Any = None) -> Any:
    """The arrays one after another along `axis`, or flattened."""
    parts = arrays_of(*arrays)
    if not parts:
        raise ValueError("there are no arrays to join.")
    if axis is None:
        parts, axis = list(map(selection.flat, parts)), 0
    if not parts[0].ndim:
        raise ValueError("0-d arrays have no axis to be joined along. Use stack.")
    axis = axis_of(axis, parts[0].ndim)
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    if any(part.ndim <= axis or (part.shape[:axis], part.shape[axis + 1 :]) != (before, after) for part in parts):
        shapes = ", ".join(str(part.shape) for part in parts)
        raise ValueError(f"arrays of shapes {shapes} cannot be joined along axis {axis}: their other axes must agree.")
    shape = (*before, sum(part.shape[axis] for part in parts), *after)
    result, start = parts[0].backend.empty(shape, result_type(*{part.dtype for part in parts})), 0
    for part in parts:
        mapping.copy(part, sliced(result, axis, start, start + part.shape[axis]))
        start += part.shape[axis]
    return deliver(result, out)


def stack(arrays: Sequence[Any], /, axis: int = 0, *, out: Any = None) -> Any:
    """Arrays of one shape, along a new axis."""
    return concat([expand_dims(x, operator.index(axis)) for x in arrays_of(*arrays)], axis, out=out)


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Array, ...]:
    """A view for each index along `axis`."""
    x = moveaxis(x, axis, 0)
    return tuple([x[k, ...] for k in range(len(x))])


@cache
def _roller(shifts: tuple[int, ...]) -> Kernel:
    """`ka.jit` fuses this with its readers, which it could not do with copies of blocks."""

    def roll(out: Any, x: Any) -> None:
        ids = [global_id(axis) for axis in range(x.ndim)]
        out[tuple(ids)] = x[tuple([(i - shift) % n if shift else i for i, shift, n in zip(ids, shifts, x.shape)])]

    return kernel_of(roll)


def roll(x: Any, /, shift: Any, axis: Any = None, *, out: Any = None) -> Any:
    """A copy whose elements have moved up by `shift` along `axis`, or in C order, and wrapped round."""
    x = array_of(x)
    if axis is None:
        return deliver(roll(selection.flat(x), shift, 0).reshape(x.shape), out)
    shifts = [0] * x.ndim
    for step, number in np.broadcast(shift, axis):
        shifts[axis_of(number, x.ndim)] += int(step)
    result = x.backend.empty(x.shape, x.dtype)
    if is_compiling() and x.size and 0 < x.ndim <= MAX_RANK and max(map(abs, shifts)) <= _STENCIL_REACH:
        _roller(tuple(shifts))(result, x, ndrange=x.shape)
        return deliver(result, out)
    blocks = [(x, result)]
    for number, (step, extent) in enumerate(zip(shifts, x.shape)):
        if extent and (step := step % extent):
            cuts = ((None, -step), (step, None)), ((-step, None), (None, step))
            blocks = [(sliced(a, number, *old), sliced(b, number, *new)) for a, b in blocks for old, new in cuts]
    for source, target in blocks:
        mapping.copy(source, target)
    return deliver(result, out)


def tile(x: Any, repetitions: Any, /) -> Array:
    """Copies of the whole array, so many along each axis."""
    x, counts = array_of(x), geometry.as_shape(repetitions)
    shape = (1,) * (len(counts) - x.ndim) + x.shape
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, shape))
    spaced = x.reshape([extent for size in shape for extent in (1, size)])
    copies = mapping.copy(stretched(spaced, tuple([extent for pair in pairs for extent in pair])))
    result: Array = copies.reshape([count * size for count, size in pairs])
    return result


def repeat(x: Any, repeats: Any, /, axis: int | None = None) -> Array:
    """Each element so many times along `axis`, or in C order."""
    from ka.array import creation, cumulative, indexing, reductions

    x = array_of(x)
    x, axis = (selection.flat(x), 0) if axis is None else (x, axis_of(axis, x.ndim))
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if is_scalar(repeats):
        (count,) = geometry.as_shape(repeats)
        copies: Array = mapping.copy(stretched(expand_dims(x, axis + 1), (*before, extent, count, *after)))
        return copies.reshape(*before, extent * count, *after)
    counts = stretched(x.backend.asarray(repeats), (extent,))
    if extent and (counts.dtype.kind not in "biu" or reductions.any(elementwise.less(counts, 0))):
        raise ValueError("the numbers of repeats must be integers that are not negative.")
    ends = cumulative.cumulative_sum(counts, dtype=np.int64)
    places = creation.arange(int(ends[-1]) if extent else 0, device=x.backend)
    result: Array = indexing.take(x, selection.searchsorted(ends, places, "right"), axis)
    return result


def diff(x: Any, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None, *, out: Any = None) -> Any:
    """The differences of neighbours along `axis`, `n` times over."""
    x = array_of(x)
    if n < 0 or not x.ndim:
        raise ValueError(f"diff needs an array with an axis and an order that is not negative, not {x.shape} and {n}.")
    axis = axis_of(axis, x.ndim)
    if n and (prepend is not None or append is not None):
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        parts = arrays_of(*[part for part in (prepend, x, append) if part is not None])
        x = concat([part if part.ndim else stretched(part, edge) for part in parts], axis)
    for _ in range(n):
        difference = elementwise.not_equal if x.dtype == BOOL else elementwise.subtract
        x = difference(sliced(x, axis, 1, None), sliced(x, axis, None, -1))
    return deliver(x, out)

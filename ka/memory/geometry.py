"""Arithmetic on shapes and strides. Strides count bytes, and nothing here touches memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

Ints: TypeAlias = tuple[int, ...]


def as_shape(shape: Any) -> Ints:
    if type(shape) is tuple:
        for extent in shape:
            if type(extent) is not int or extent < 0:
                break
        else:
            return shape
    extents = tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)
    if extents and min(extents) < 0:
        raise ValueError(f"the shape {extents} has a negative extent.")
    return extents


def c_strides(shape: Ints, itemsize: int) -> Ints:
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= extent or 1
    return tuple(strides[::-1])


def is_c_contiguous(shape: Ints, strides: Ints, itemsize: int) -> bool:
    for extent, stride in zip(reversed(shape), reversed(strides)):
        if extent != 1 and stride != itemsize:
            return 0 in shape
        itemsize *= extent
    return True


def span(address: int, shape: Ints, strides: Ints, itemsize: int) -> tuple[int, int]:
    """The first byte, and the one after the last. They are equal for an empty array."""
    low, high = address, address + itemsize
    for extent, stride in zip(shape, strides):
        if not extent:
            return address, address
        if stride < 0:
            low += (extent - 1) * stride
        else:
            high += (extent - 1) * stride
    return low, high


@lru_cache(maxsize=512)  # each write asks
def distinct(shape: Ints, strides: Ints) -> Ints:
    """The shape without the repeats of its broadcast axes."""
    return tuple([extent if stride else min(extent, 1) for extent, stride in zip(shape, strides)])


def is_nested(shape: Ints, strides: Ints, itemsize: int) -> bool:
    """Whether each axis steps over all that the finer ones cover, which proves that no two elements overlap."""
    covered = itemsize
    for stride, extent in sorted(zip(map(abs, strides), shape)):
        if extent > 1:
            if stride < covered:
                return 0 in shape
            covered += (extent - 1) * stride
    return True


def is_unaligned(address: int, shape: Ints, strides: Ints, dtype: np.dtype[Any]) -> bool:
    """Whether any of these numbers lies off a multiple of its size, as in a field of packed records."""
    size = dtype.itemsize >> (dtype.kind == "c")
    if not math.gcd(address, *strides) % size or 0 in shape:
        return False
    return bool(math.gcd(address, *[stride for extent, stride in zip(shape, strides) if extent > 1]) % size)


@lru_cache(maxsize=4096)
def are_interleaved(distance: int, *layouts: tuple[Ints, Ints, int]) -> bool:
    """Whether two arrays keep to different parts of some period, as fields do, which proves that they are apart.

    Each is a shape, strides and an item's size. The second starts `distance` bytes after the first.
    """
    steps = sorted({abs(s) for shape, strides, _ in layouts for n, s in zip(shape, strides) if n > 1 and s})
    for period in {math.gcd(*steps[n:]) for n in range(len(steps))}:
        (low, high), (start, end) = (
            span(at, shape, tuple([stride if stride % period else 0 for stride in strides]), size)
            for at, (shape, strides, size) in zip((0, distance), layouts)
        )
        if high - low <= (start - low) % period <= period - (end - start):
            return True
    return False


def element(shape: Ints, strides: Ints, key: Any) -> int | None:
    """The byte offset, if the subscript is a plain int for each axis and all are in range."""
    parts = key if type(key) is tuple else (key,)
    if len(parts) != len(shape):
        return None
    offset = 0
    for part, extent, stride in zip(parts, shape, strides):
        if type(part) is not int or not -extent <= part < extent:
            return None
        offset += part % extent * stride
    return offset


def index(shape: Ints, strides: Ints, key: Any) -> tuple[int, Ints, Ints]:
    """The byte offset, shape and strides of a basic subscript."""
    parts = key if isinstance(key, tuple) else (key,)
    ellipses = sum(part is ... for part in parts)
    skipped = len(shape) - sum(part is not None and part is not ... for part in parts)
    if ellipses > 1:
        raise IndexError("an index can have only one ellipsis.")
    if skipped < 0:
        raise IndexError(f"too many indices for an array of shape {shape}.")
    offset, axis = 0, 0
    axes: list[tuple[int, int]] = []
    for part in parts if ellipses else (*parts, ...):
        if part is None:
            axes.append((1, 0))
        elif part is ...:
            axes += zip(shape[axis : axis + skipped], strides[axis : axis + skipped])
            axis += skipped
        else:
            if isinstance(part, slice):
                chosen = range(shape[axis])[part] or range(0)
                step = chosen.step if abs(chosen.step) <= shape[axis] + 1 else 2  # a huge step is never taken
                axes.append((len(chosen), strides[axis] * step))
                offset += chosen.start * strides[axis]
            else:
                offset += _position(part, shape, axis) * strides[axis]
            axis += 1
    return offset, tuple([extent for extent, _ in axes]), tuple([stride for _, stride in axes])


def _position(part: Any, shape: Ints, axis: int) -> int:
    try:
        if isinstance(part, bool | np.bool_):
            raise TypeError
        position = operator.index(part)
    except TypeError:
        raise IndexError(
            f"a ka.Array takes ints, slices, ... and None as indices, not {type(part).__name__}."
        ) from None
    if not -shape[axis] <= position < shape[axis]:
        raise IndexError(f"index {position} is out of bounds for axis {axis} of an array of shape {shape}.")
    return position % shape[axis]


def infer_shape(wanted: Iterable[Any], shape: Ints) -> Ints:
    """`wanted` with its -1 worked out, for reshaping an array of `shape`."""
    extents = [operator.index(extent) for extent in wanted]
    size, known = math.prod(shape), -math.prod(extents)
    if extents.count(-1) == 1 and known > 0:
        extents[extents.index(-1)] = size // known
    if min(extents, default=0) < 0 or math.prod(extents) != size:
        raise ValueError(f"cannot reshape an array of shape {shape} to {tuple(wanted)}.")
    return tuple(extents)


def reshaped_strides(shape: Ints, strides: Ints, itemsize: int, wanted: Ints) -> Ints | None:
    """The strides of a view with the same elements in C order, if there is one."""
    if is_c_contiguous(shape, strides, itemsize):
        return c_strides(wanted, itemsize)
    extents, (steps,) = merge_axes(shape, [strides])
    runs = list(zip(extents, steps))
    result = []
    left, stride = runs.pop()
    for extent in reversed(wanted):
        if left == 1 and runs:
            left, stride = runs.pop()
        if left % extent:
            return None
        result.append(stride)
        left, stride = left // extent, stride * extent
    return tuple(result[::-1])


def merge_axes(shape: Ints, layouts: Sequence[Ints]) -> tuple[Ints, list[Ints]]:
    """The fewest axes that visit the same elements of each layout in the same order."""
    extents: list[int] = []
    steps: list[list[int]] = []
    for axis, extent in enumerate(shape):
        if extent == 1:
            continue
        here = [strides[axis] for strides in layouts]
        if steps and steps[-1] == [stride * extent for stride in here]:
            extents[-1] *= extent
            steps[-1] = here
        else:
            extents.append(extent)
            steps.append(here)
    return tuple(extents), [tuple([step[which] for step in steps]) for which in range(len(layouts))]


def picked(values: Ints, order: Sequence[int]) -> Ints:
    return tuple([values[axis] for axis in order])


def fewest_axes(shape: Ints, layouts: Sequence[Ints]) -> tuple[Ints, list[Ints]]:
    """`merge_axes` in the order of the first layout's memory, with its finest stride last."""
    order = sorted(range(len(shape)), key=lambda axis: -abs(layouts[0][axis]))
    return merge_axes(picked(shape, order), [picked(strides, order) for strides in layouts])


def broadcast_strides(shape: Ints, strides: Ints, wanted: Ints) -> Ints:
    """The strides that repeat an array over `wanted`. As in assignment, leading axes of one may be dropped."""
    extra = len(shape) - len(wanted)
    padded = (1,) * -extra + shape
    if any(extent not in (1, target) for extent, target in zip(padded, (1,) * extra + wanted)):
        raise ValueError(f"cannot broadcast an array of shape {shape} to shape {wanted}.")
    repeated = [0 if extent == 1 else stride for extent, stride in zip(padded, (0,) * -extra + strides)]
    return tuple(repeated[max(extra, 0) :])

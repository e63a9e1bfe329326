"""`pad`: one kernel in which each element of the result finds its own source, or else copies of blocks."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from ka.array import creation, indexing, mapping
from ka.array.operands import array_of, arrays_of, axis_of, kernel_of, sliced, stretched
from ka.device.recording import is_compiling
from ka.language import global_id
from ka.launch.dispatch import Kernel
from ka.memory.arrays import Array
from ka.tracked import tied_within
from ka.wrappers import Static
from ndrange import MAX_RANK

_MODES = ("constant", "edge", "wrap", "reflect", "symmetric")
_LARGE = 1 << 17  # elements, from which a CPU copies blocks faster than it gathers
_STENCIL_REACH = 4  # under `ka.jit`, each width up to this gets a kernel of its own


def _source(mode: Any, is_far: Any, i: Any, n: Any) -> Any:
    """The index that `i` stands for on an axis of length `n`. Unless `is_far`, one turn takes it there."""
    if mode == "wrap":
        return i % n if is_far else i + n if i < 0 else i - n if i >= n else i
    if mode in ("constant", "edge"):
        return min(max(i, 0), n - 1)
    repeated = int(mode == "symmetric")
    period = 2 * (n - 1 + repeated)
    j = i % max(period, 1) if is_far else -i - repeated if i < 0 else i
    return j if j < n else period - repeated - j


@cache
def _padder(mode: str, axes: tuple[int, ...], is_far: bool, has_table: bool) -> Kernel:
    def pad(out: Any, x: Any, starts: Any, fill: Any) -> None:
        ids = [global_id(axis) for axis in range(x.ndim)]
        places = [i - start if axis in axes else i for axis, (i, start) in enumerate(zip(ids, starts))]
        pairs = enumerate(zip(places, x.shape))
        value = x[tuple([_source(mode, is_far, i, n) if axis in axes else i for axis, (i, n) in pairs])]
        if mode == "constant":
            for axis in axes:  # as in NumPy, the last axis has the corners
                if places[axis] < 0 or places[axis] >= x.shape[axis]:
                    value = fill[axis, int(places[axis] >= 0)] if has_table else fill
        out[tuple(ids)] = value

    return kernel_of(pad)


def _widths(pad_width: Any, ndim: int) -> list[tuple[int, int]]:
    if isinstance(pad_width, dict):
        given = {axis_of(axis, ndim): _widths(width, 1)[0] for axis, width in pad_width.items()}
        return [given.get(axis, (0, 0)) for axis in range(ndim)]
    table = np.asarray(tied_within(pad_width))
    if table.dtype.kind not in "iu":
        raise TypeError(f"pad_width must hold integers, not {pad_width!r}.")
    if (table < 0).any():
        raise ValueError(f"pad_width cannot be negative, as in {pad_width!r}. Slice the array to shorten it.")
    _check_pairs("pad_width", table.shape, ndim)
    return [(before, after) for before, after in np.broadcast_to(table, (ndim, 2)).tolist()]


def _check_pairs(name: str, shape: tuple[int, ...], ndim: int) -> None:
    if len(shape) > 2 or any(own not in (1, full) for own, full in zip(shape[::-1], (2, ndim))):
        raise ValueError(
            f"{name} must be one number, one (before, after) pair, or a pair for each of the array's {ndim} axes, "
            f"but it has the shape {shape}."
        )


def _fill(x: Array, values: Any) -> Any:
    """A number, or else a table with a row for each axis."""
    if type(values) in (bool, int, float, complex):
        return x.dtype.type(values)
    table = creation.asarray(values, x.dtype, device=x.backend, copy=True)
    _check_pairs("constant_values", table.shape, x.ndim)
    return stretched(table, (x.ndim, 2))


def _copy_in_blocks(result: Array, x: Array, widths: list[tuple[int, int]], mode: Any, fill: Any) -> None:
    inside = [slice(before, before + n) for n, (before, _) in zip(x.shape, widths)]
    mapping.copy(x, result[tuple(inside)])
    for axis, (n, (before, after)) in enumerate(zip(x.shape, widths)):
        filled = result[(*[slice(None)] * (axis + 1), *inside[axis + 1 :])]
        for side, (start, stop) in enumerate([(0, before), (before + n, before + n + after)]):
            if not (margin := sliced(filled, axis, start, stop)).size:
                continue
            if mode == "constant":
                margin[...] = fill[axis, side, ...] if isinstance(fill, Array) else fill
            else:
                sources = [before + _source(mode, True, i - before, n) for i in range(start, stop)]
                margin[...] = indexing.take(filled, sources, axis)


def _padded(x: Array, widths: list[tuple[int, int]], mode: str, fill: Any) -> Array:
    axes = tuple([axis for axis, pair in enumerate(widths) if any(pair)])
    if not axes:
        return x.copy()
    result = x.backend.empty([before + n + after for n, (before, after) in zip(x.shape, widths)], x.dtype)
    if not x.size or x.ndim > MAX_RANK or (x.size >= _LARGE and x.backend.device.is_host and not is_compiling()):
        _copy_in_blocks(result, x, widths, mode, fill)
        return result
    is_far = mode not in ("constant", "edge") and any(max(widths[axis]) >= x.shape[axis] for axis in axes)
    starts = tuple([before for before, _ in widths])
    is_stencil = is_compiling() and max(starts) <= _STENCIL_REACH
    launch = _padder(mode, axes, is_far, isinstance(fill, Array))
    launch(result, x, Static(starts) if is_stencil else starts, fill, ndrange=result.shape)
    return result


def pad(
    array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = None, reflect_type: str | None = None
) -> Array:
    """A copy with more elements before and after each axis, as `np.pad` gives.

    `mode` is "constant", "edge", "wrap", "reflect" or "symmetric". `pad_width` and `constant_values` are each a number,
    a (before, after) pair, or a pair for each axis.
    """
    x = arrays_of(array, constant_values)[0] if type(constant_values) is Array else array_of(array)
    if mode not in _MODES:
        raise ValueError(f"pad's mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}.")
    if constant_values is not None and mode != "constant":
        raise ValueError(f"constant_values goes with the mode 'constant', not with {mode!r}.")
    if reflect_type is not None and mode not in ("reflect", "symmetric"):
        raise ValueError(f"reflect_type goes with the modes 'reflect' and 'symmetric', not with {mode!r}.")
    if reflect_type not in (None, "even", "odd"):
        raise ValueError(f"reflect_type must be 'even' or 'odd', not {reflect_type!r}.")
    widths = _widths(pad_width, x.ndim)
    if mode == "constant":
        return _padded(x, widths, mode, _fill(x, 0 if constant_values is None else constant_values))
    if any(any(pair) and not n for pair, n in zip(widths, x.shape)):
        raise ValueError(f"an array of shape {x.shape} has an empty axis, which only the mode 'constant' can pad.")
    return _odd(x, widths, mode) if reflect_type == "odd" else _padded(x, widths, mode, None)


def _odd(x: Array, widths: list[tuple[int, int]], mode: str) -> Array:
    """Mirrors the values about the edge's too, a whole number of the array's lengths at a time."""
    x, skipped = x.copy(), int(mode == "reflect")
    for axis, (before, after) in enumerate(widths):
        period = x.shape[axis] - skipped
        while before or after:
            reach = (x.shape[axis] - skipped) // period * period if period else max(before, after)
            step = min(before, reach), min(after, reach)
            own = [step if number == axis else (0, 0) for number in range(x.ndim)]
            inside = (*[slice(None)] * axis, slice(step[0], step[0] + x.shape[axis]))
            wider = (2 * _padded(x, own, "edge", None) - _padded(x, own, mode, None)).astype(x.dtype, copy=False)
            wider[inside] = x
            x, before, after = wider, before - step[0], after - step[1]
    return x

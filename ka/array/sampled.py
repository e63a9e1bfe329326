"""Functions that are known at sample points: their slopes, integrals, interpolation and convolution."""

from __future__ import annotations

from typing import Any

import numpy as np

from ka.array import elementwise, manipulation, reductions, selection
from ka.array.arranging import atleast_1d
from ka.array.operands import arrays_of, axes_of, axis_of, home, is_scalar, kernel_of, placed, sliced
from ka.dtypes import is_half, result_type
from ka.language import global_id
from ka.memory.arrays import Array


def _floats(x: Array) -> Array:
    return x.astype(reductions.inexact(x.dtype, x.backend), copy=False)


def _along(x: Array, axis: int, ndim: int) -> Array:
    return x.reshape(len(x), *[1] * (ndim - axis - 1))


def _slopes(f: Array, axis: int, spacing: Any, edge_order: int) -> Array:
    count = f.shape[axis]
    if count <= edge_order:
        raise ValueError(f"a gradient of edge_order {edge_order} needs more than {count} elements along axis {axis}.")
    steps = spacing if is_scalar(spacing) else _floats(placed(spacing, f.backend))
    if not (is_even := is_scalar(steps) or not steps.ndim):
        if steps.shape != (count,):
            raise ValueError(f"coordinates of shape {steps.shape} do not suit axis {axis} of the shape {f.shape}.")
        steps = _along(manipulation.diff(steps), axis, f.ndim)

    def step(first: int, length: int = 1) -> Any:
        return steps if is_even else steps[first : first + length]

    def chord(first: int, length: int = 1) -> Any:
        return manipulation.diff(sliced(f, axis, first, first + length + 1), axis=axis) / step(first, length)

    result, inner = f.backend.empty(f.shape, f.dtype), count - 2
    if is_even:
        elementwise.divide(
            sliced(f, axis, 2, None) - sliced(f, axis, None, -2), 2 * steps, out=sliced(result, axis, 1, -1)
        )
    else:
        before, after = step(0, inner), step(1, inner)
        sliced(result, axis, 1, -1)[...] = (chord(0, inner) * after + chord(1, inner) * before) / (before + after)
    for place, near, far in ((0, 0, 1), (count - 1, count - 2, count - 3)):
        slope = chord(near)
        if edge_order == 2:  # of the parabola through three points
            slope = slope + (slope - chord(far)) * (step(near) / (step(near) + step(far)))
        sliced(result, axis, place, place + 1)[...] = slope
    return result


def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """Central differences along each axis, and one-sided ones at its ends. Give each axis' spacing or coordinates."""
    values = _floats(placed(f, home((f, *varargs))))
    axes = axes_of(axis, values.ndim)
    if not varargs or (len(varargs) == 1 and not np.ndim(varargs[0])):
        varargs = (varargs or (1.0,)) * len(axes)
    if len(varargs) != len(axes):
        raise TypeError(f"gradient takes one spacing, or one for each of {len(axes)} axes, not {len(varargs)}.")
    if edge_order not in (1, 2):
        raise ValueError(f"edge_order must be 1 or 2, not {edge_order!r}.")
    slopes = tuple([_slopes(values, own, spacing, edge_order) for own, spacing in zip(axes, varargs)])
    return slopes[0] if len(slopes) == 1 else slopes


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    """The integral along `axis` by the trapezoid rule, over the points `x` or in steps of `dx`."""
    y = placed(y, home((y, x, dx)))
    own = axis_of(axis, y.ndim)
    if x is not None:
        x = placed(x, y.backend)
        dx = _along(manipulation.diff(x), own, y.ndim) if x.ndim == 1 else manipulation.diff(x, axis=axis)
    return reductions.sum((sliced(y, own, 1, None) + sliced(y, own, None, -1)) * dx / 2.0, axis)


def _between(x: Any, points: Any, values: Any, ends: Any, out: Any) -> None:
    k = global_id()
    high = min(max(ends[k], 1), len(points) - 1)
    low = max(high - 1, 0)
    if x[k] < points[0]:
        out[k] = values[0]
    elif x[k] > points[high] or (x[k] == points[high] and x[k] == points[low]):
        out[k] = values[high]
    else:
        near = high if x[k] == points[high] else low  # so that a sample's own value is exact
        slope = (values[high] - values[low]) / (points[high] - points[low])
        value = values[near] + (x[k] - points[near]) * slope
        if value != value and x[k] == x[k]:  # beside an infinite value
            is_known = x[k] == points[near] or values[low] == values[high]
            value = values[near] if is_known else values[high] + (x[k] - points[high]) * slope
        out[k] = value


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    """Linear interpolation at `x` of the values `fp` at the increasing points `xp`."""
    at, points, values = arrays_of(x, xp, fp)
    if points.ndim != 1 or points.shape != values.shape or not points.size:
        raise ValueError(f"xp and fp must be vectors of one length, not of shapes {points.shape} and {values.shape}.")
    beyond = [end for end in (left, right) if end is not None and values.dtype.kind != "c"]
    if any(map(np.iscomplexobj, (at, points, *beyond))):
        raise TypeError("interp needs real x and xp, and real left and right unless fp is complex.")
    real = reductions.inexact(np.dtype(int), at.backend)
    at, points = at.astype(real, copy=False), points.astype(real, copy=False)
    values = values.astype(result_type(real, values.dtype), copy=False)
    if period is not None:
        if period == 0:
            raise ValueError("the period cannot be zero.")
        period, left, right = abs(period), None, None
        at, points = at % period, points % period
        order = points.argsort()
        points, values = points[order], values[order]
        points = manipulation.concat([points[-1:] - period, points, points[:1] + period])
        values = manipulation.concat([values[-1:], values, values[:1]])
    line, result = selection.flat(at), at.backend.empty(at.shape, values.dtype)
    ends = selection.searchsorted(points, line, "right")
    kernel_of(_between)(line, points, values, ends, selection.flat(result), ndrange=at.size)
    if left is not None:
        result = elementwise.where(at < points[0, ...], left, result)
    return result if right is None else elementwise.where(at > points[-1, ...], right, result)


def polyval(p: Any, x: Any) -> Any:
    """The polynomial whose coefficients are `p`, highest power first, by Horner's rule."""
    p, x = arrays_of(p, x)
    result = x.backend.zeros(x.shape, x.dtype)
    for coefficient in manipulation.unstack(p):
        result = result * x + coefficient
    return result


def _convolve(a: Any, v: Any, first: int, out: Any) -> None:
    n = global_id() + first
    total = out.dtype.type(0)
    for k in range(max(n - len(a) + 1, 0), min(n + 1, len(v))):
        total += a[n - k] * v[k]
    out[global_id()] = total


def convolve(a: Any, v: Any, mode: str = "full") -> Array:
    """The discrete convolution of two vectors: the "full" one, the "same" length as the longer, or the "valid" part."""
    a, v = sorted(map(atleast_1d, arrays_of(a, v)), key=len, reverse=True)
    if a.ndim != 1 or v.ndim != 1 or not v.size:
        raise ValueError(
            f"convolve takes two vectors that have elements, not arrays of shapes {a.shape} and {v.shape}."
        )
    cuts = {"full": 0, "same": len(v) - 1, "valid": 2 * (len(v) - 1)}
    if mode not in cuts:
        raise ValueError(f"mode must be 'full', 'same' or 'valid', not {mode!r}.")
    dtype = result_type(a.dtype, v.dtype)
    if is_half(dtype):  # whose sums would stop growing
        return convolve(a.astype(np.float32), v.astype(np.float32), mode).astype(dtype)
    result: Array = a.backend.empty(len(a) + len(v) - 1 - cuts[mode], dtype)
    kernel_of(_convolve)(a, v, cuts[mode] // 2, result, ndrange=len(result))
    return result

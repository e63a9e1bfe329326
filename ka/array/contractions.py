"""Products of vectors and matrices."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ka.array import manipulation
from ka.array.operands import arrays_of, axes_of, axis_of, deliver, moved_last, stretched
from ka.array.products import dots, multiply
from ka.memory.arrays import Array
from ka.memory.views import is_contiguous


def _conjugate_product(a: Any, b: Any) -> Any:
    return np.conjugate(a) * b if np.iscomplexobj(a) else a * b


def _check_lengths(a: Array, b: Array, first: int, second: int) -> None:
    if not a.ndim or not b.ndim or a.shape[first] != b.shape[second]:
        raise ValueError(f"arrays of shapes {a.shape} and {b.shape} have no axes of one length to sum products along.")


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1, out: Any = None) -> Any:
    """The sum of `conj(x1) * x2` along `axis`. The other axes broadcast."""
    a, b = [moved_last(x, axis_of(axis, x.ndim)) for x in arrays_of(x1, x2)]
    _check_lengths(a, b, -1, -1)
    return deliver(dots(_conjugate_product, a, b), out)


def matmul(x1: Any, x2: Any, /, *, out: Any = None) -> Any:
    """The matrix product over the last two axes. A 1-D operand is a vector, and the other axes broadcast."""
    a, b = arrays_of(x1, x2)
    _check_lengths(a, b, -1, -min(b.ndim, 2))
    if a.ndim + b.ndim == 3:
        a, b = (a[None], b[None, :, None]) if b.ndim == 1 else (a[None, None], b[None])
        return deliver(multiply(a, b).reshape(a.shape[1] * b.shape[2]), out)
    if b.ndim == 1 or a.ndim == 1:
        return deliver(dots(np.multiply, a, b if b.ndim == 1 else manipulation.matrix_transpose(b)), out)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if b.ndim == 2 and a.size and is_contiguous(a):  # a stack of matrices is one tall matrix
        a, batch = a.reshape(-1, a.shape[-1]), ()
    stacks = [stretched(x, (*batch, *x.shape[-2:])).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b)]
    return deliver(multiply(stacks[0], stacks[1]).reshape(shape), out)


def tensordot(x1: Any, x2: Any, /, axes: Any = 2) -> Any:
    """The sum of products over the last `axes` axes of `x1` and the first of `x2`, or over two lists of axes."""
    a, b = arrays_of(x1, x2)
    pairs = axes if isinstance(axes, tuple | list) else (list(range(-axes, 0)), list(range(axes)))
    summed = [axes_of(own, x.ndim) for own, x in zip(pairs, (a, b))]
    lengths = [[x.shape[axis] for axis in own] for own, x in zip(summed, (a, b))]
    if lengths[0] != lengths[1]:
        raise ValueError(f"the axes {axes} of arrays of shapes {a.shape} and {b.shape} differ in length.")
    kept = [[axis for axis in range(x.ndim) if axis not in own] for own, x in zip(summed, (a, b))]
    left, right = [[x.shape[axis] for axis in own] for own, x in zip(kept, (a, b))]
    a = a.transpose([*kept[0], *summed[0]]).reshape(math.prod(left), math.prod(lengths[0]))
    b = b.transpose([*summed[1], *kept[1]]).reshape(math.prod(lengths[0]), math.prod(right))
    return matmul(a, b).reshape([*left, *right])


def dot(a: Any, b: Any, /) -> Any:
    """`np.dot`: the sum of products along the last axis of `a` and the last but one, or only, axis of `b`."""
    a, b = arrays_of(a, b)
    if not a.ndim or not b.ndim:
        return a * b
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))

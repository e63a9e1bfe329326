"""Norms of vectors and matrices."""

from __future__ import annotations

import math
from typing import Any

from ka.array import decompositions, elementwise, reductions
from ka.array.operands import array_of, axes_of, inexact, stack_of
from ka.dtypes import category
from ka.memory.arrays import Array


def _sizes(x: Any) -> Any:
    x = array_of(x)
    return abs(x if category(x.dtype) == "f" else inexact(x))


def _largest(x: Array, axis: Any, keepdims: bool = False) -> Any:
    """Of numbers that are not negative. It is zero if there are none."""
    return (reductions.max if x.size else reductions.sum)(x, axis=axis, keepdims=keepdims)


def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    """The `ord`-norm along `axis`, or of all the elements. For 0 it counts those that are not zero."""
    if isinstance(ord, str):
        raise ValueError(f"the order of a vector's norm is a number, not {ord!r}.")
    x = array_of(x)
    if ord == 2 and category(x.dtype) in "fc":  # the square of a size has no second derivative at zero
        squares = x * x if category(x.dtype) == "f" else (x * x.conj()).real
        return elementwise.sqrt(reductions.sum(squares, axis=axis, keepdims=keepdims))
    sizes = _sizes(x)
    if abs(ord) == math.inf:
        return (_largest if ord > 0 else reductions.min)(sizes, axis=axis, keepdims=keepdims)
    terms = (sizes != 0).astype(sizes.dtype) if ord == 0 else sizes if ord == 1 else sizes ** float(ord)
    total = reductions.sum(terms, axis=axis, keepdims=keepdims)
    return total if ord in (0, 1) else total ** (1 / float(ord))


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    """The norm of each matrix: `"fro"`, `"nuc"`, 1, 2, `inf`, or the negative of one of those numbers."""
    stack, batch = stack_of(x, "matrix_norm")
    if ord in ("fro", "f", None):
        found = vector_norm(stack, axis=(1, 2))
    elif ord in ("nuc", 2, -2):
        found = decompositions.singular_values(stack)
    elif ord in (1, -1, math.inf, -math.inf):
        found = reductions.sum(abs(stack), axis=1 if abs(ord) == 1 else 2)
    else:
        raise ValueError(f'the order of a matrix\'s norm is "fro", "nuc", 1, -1, 2, -2, inf or -inf, not {ord!r}.')
    if found.ndim > 1:
        found = (reductions.sum if ord == "nuc" else _largest if ord > 0 else reductions.min)(found, axis=1)
    return found.reshape(batch + (1, 1) * keepdims)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """NumPy's: `vector_norm` over one axis, or `matrix_norm` over two."""
    axes = axes_of(axis, (x := array_of(x)).ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ValueError(f"norm takes one axis or two, not {len(axes)}. Use vector_norm for more.")
    found = matrix_norm(x.transpose(*[n for n in range(x.ndim) if n not in axes], *axes), ord=ord)
    return found.reshape([1 if n in axes else extent for n, extent in enumerate(x.shape)]) if keepdims else found

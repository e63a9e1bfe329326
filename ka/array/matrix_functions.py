"""`ka.polar` and `ka.matrix_function`: by NumPy for its own arrays, and else by a kernel, an item for each matrix."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ka import matrices
from ka.array.operands import arrays_of, kernel_of
from ka.dtypes import category, is_half
from ka.language import global_id
from ka.memory.arrays import Array


def _polar_of_each(rotations: Any, stretches: Any, stack: Any) -> None:
    i = global_id()
    rotations[i], stretches[i] = matrices.polar(stack[i])


def _function_of_each(out: Any, f: Any, stack: Any) -> None:
    i = global_id()
    out[i] = matrices.matrix_function(f, stack[i])


def _is_for_numpy(value: Any) -> bool:
    return not isinstance(value, Array) and isinstance(value, np.ndarray | np.generic | list | tuple | int | float)


def _stack(name: str, value: Any, is_square: bool) -> tuple[Array, tuple[int, ...], Any]:
    """With one leading axis, the shape that this stands for, and the dtype of the results."""
    (a,) = arrays_of(value)
    matrices.require_matrices(name, a.shape, is_square)
    a, batch = a.astype(np.float32) if is_half(a.dtype) else a, a.shape[:-2]
    return a.reshape(math.prod(batch), *a.shape[-2:]), batch, a.dtype if category(a.dtype) in "fc" else np.float64


def polar(F: Any) -> tuple[Any, Any]:
    """`(R, S)` with `F == R @ S`, where `R` is orthogonal and `S` is symmetric and positive semidefinite.

    As in `scipy.linalg.polar`, `R` is a reflection if `det(F) < 0`. It takes a matrix or a stack of them, in a kernel
    or on the host, and has right derivatives at repeated singular values.

    Args:
        F: the matrix to factor, or a stack of them.
    """
    if _is_for_numpy(F):
        return matrices.polar(F)
    stack, batch, dtype = _stack("ka.polar", F, False)
    count, rows, columns = stack.shape
    rotations, stretches = (stack.backend.empty((count, n, columns), dtype) for n in (rows, columns))
    kernel_of(_polar_of_each)(rotations, stretches, stack, ndrange=count)
    return rotations.reshape(*batch, rows, columns), stretches.reshape(*batch, columns, columns)


def matrix_function(f: Callable[[Any], Any], A: Any) -> Any:
    """The matrix that has the eigenvectors of the symmetric `A`, and `f` of each eigenvalue.

    It reads `A` as `(A + A.T) / 2`. It takes a matrix or a stack of them, in a kernel or on the host, and has right
    first and second derivatives at repeated eigenvalues.

    Args:
        f: a function of one number, such as `math.log`.
        A: a square matrix, or a stack of them.
    """
    if _is_for_numpy(A):
        return matrices.matrix_function(f, A)
    stack, batch, dtype = _stack("ka.matrix_function", A, True)
    out = stack.backend.empty(stack.shape, dtype)
    kernel_of(_function_of_each, checked=True)(out, f, stack, ndrange=len(stack))
    return out.reshape(*batch, *stack.shape[1:])


polar.__dict__["_ka_for_numbers"] = matrices.polar
matrix_function.__dict__["_ka_for_numbers"] = matrices.matrix_function

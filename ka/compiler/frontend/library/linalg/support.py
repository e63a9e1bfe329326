"""What the factorisations share.

Rows and columns are exchanged by selects, never by an index that data decides. So a small matrix stays in registers,
and the lanes of a CPU's vector all touch the same element of a large one.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ka.compiler.frontend import operators, registry
from ka.compiler.frontend.library.tangent_rules import differentiable_if, with_tangent
from ka.compiler.frontend.values import Builtin
from ka.language import unroll

_MAX_UNROLLED = 4  # rows or columns

require: Any = Builtin(lambda t, ok, message: t.check(operators.truth(t, ok), "KernelLinAlgError", [message]))


def span(a: Any, *bounds: Any) -> Any:
    """A range for a loop over the array `a`, unrolled if that is small."""
    return unroll(range(*bounds)) if max(a.shape) <= _MAX_UNROLLED else range(*bounds)


def is_complex(x: Any) -> Any:
    return x.dtype.kind == "c"


def conjugated(x: Any) -> Any:
    return np.conjugate(x) if is_complex(x) else x


def dagger(a: Any) -> Any:
    """The conjugate transpose."""
    return conjugated(a.T)


def squared(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if is_complex(x) else x * x


def size(x: Any) -> Any:
    return abs(x.real) + abs(x.imag) if is_complex(x) else abs(x)


def epsilon(x: Any) -> Any:
    return np.finfo(x.dtype).eps


def real_type(x: Any) -> Any:
    return np.finfo(x.dtype).dtype.type


def identity(n: int, like: Any) -> Any:
    return np.eye(n, dtype=like.dtype)


def mirrored(a: Any) -> Any:
    """The Hermitian matrix that has this lower triangle."""
    full = a.copy()
    for i in span(a, len(a)):
        full[i, i] = a[i, i].real
        for j in span(a, i):
            full[j, i] = conjugated(a[i, j])
    return full


def swap_rows_if(swaps: Any, a: Any, p: Any, q: Any) -> None:
    for j in span(a, a.shape[1]):
        x, y = a[p, j], a[q, j]
        a[p, j], a[q, j] = (y, x) if swaps else (x, y)


def powers_of_two(x: Any) -> Any:
    """A power of two near `x`, which is not negative, and its reciprocal. Scaling by them rounds nothing."""
    limits = np.finfo(x.dtype)
    whole = np.int32 if limits.bits == 32 else np.int64
    bits = min(max(x, limits.tiny), 1 / limits.tiny).view(whole) >> limits.nmant
    return (bits << limits.nmant).view(x.dtype), (2 * limits.maxexp - 2 - bits << limits.nmant).view(x.dtype)


def _displacement_tangent(args: Any, zeros: Any, tangents: Any) -> Any:
    return tangents[0] * (1 + unchanging(zeros))


def unchanging(zero: Any) -> Any:
    """For a tangent map to add to a coefficient whose own derivative it leaves out."""
    problem = "ka.matrix_function, and ka.polar of other than a real 2x2 or 3x3 matrix, have two orders of derivative"
    return differentiable_if(zero, False, problem)


def _displacement(a: Any) -> Any:
    """Zeros with the first derivative of `a`: how far `a` is from the point at which a series was taken."""
    return np.zeros(a.shape, a.dtype) if a.ndim else a.dtype.type(0)


displacement = with_tangent(_displacement, _displacement_tangent)

registry.define(globals(), "linalg.")

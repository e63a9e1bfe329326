"""Linear algebra with the Array API's names. Matrices are the last two axes, and the others make a stack of them."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from ka.array import creation, decompositions, manipulation, mapping, reductions
from ka.array.contractions import dot as dot
from ka.array.contractions import matmul, tensordot, vecdot
from ka.array.manipulation import matrix_transpose
from ka.array.norms import matrix_norm, norm, vector_norm
from ka.array.operands import array_of, arrays_of, axis_of, inexact, moved_last, stack_of, stretched
from ka.dtypes import result_type
from ka.matrices import EighResult, LinAlgError, QRResult, SlogdetResult, SVDResult
from ka.memory.arrays import Array
from ka.memory.geometry import Ints

__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv", "matmul", "matrix_norm",
    "matrix_power", "matrix_rank", "matrix_transpose", "norm", "outer", "pinv", "qr", "slogdet", "solve", "svd",
    "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip


def _squares(x: Any, name: str) -> tuple[Array, Ints]:
    stack, batch = stack_of(x, name)
    if stack.shape[1] != stack.shape[2]:
        raise LinAlgError(f"{name} needs square matrices, but these are {stack.shape[1]} by {stack.shape[2]}.")
    return stack, batch


def _unstacked(batch: Ints, *stacks: Array) -> list[Array]:
    return [stack.reshape((*batch, *stack.shape[1:])) for stack in stacks]


def solve(x1: Any, x2: Any, /) -> Array:
    """The `x` for which `x1 @ x` is `x2`. That is one vector if it has one axis, and otherwise a stack of matrices."""
    a, given = map(inexact, arrays_of(x1, x2))
    a = _squares(a, "solve")[0].reshape(a.shape)  # so that flattening it again needs no second copy
    size, b = a.shape[-1], given[:, None] if given.ndim == 1 else given
    if b.ndim < 2 or b.shape[-2] != size:
        raise ValueError(f"solve needs {size} rows on the right of a matrix of shape {a.shape}, not {given.shape}.")
    batch, dtype = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), result_type(a.dtype, b.dtype)
    a, b = [stack_of(stretched(x.astype(dtype, copy=False), (*batch, *x.shape[-2:])), "solve")[0] for x in (a, b)]
    return decompositions.solve(a, b).reshape(batch + given.shape[-2:])


def inv(x: Any, /) -> Array:
    """The inverse."""
    stack, batch = _squares(x, "inv")
    return _unstacked(batch, decompositions.inverse(stack))[0]


def det(x: Any, /) -> Array:
    """The determinant."""
    stack, batch = _squares(x, "det")
    return decompositions.determinant(stack).reshape(batch)


def slogdet(x: Any, /) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its size."""
    stack, batch = _squares(x, "slogdet")
    return SlogdetResult(*_unstacked(batch, *decompositions.log_determinant(stack)[::-1]))


def cholesky(x: Any, /, *, upper: bool = False) -> Array:
    """The triangular factor of a positive definite matrix, of which it reads only that triangle."""
    stack, batch = _squares(x, "cholesky")
    factor = mapping.contiguous(decompositions.cholesky(stack.mT).mT) if upper else decompositions.cholesky(stack)
    return _unstacked(batch, factor)[0]


def _hermitian(x: Any, triangle: str, name: str) -> tuple[Array, Ints]:
    if triangle.upper() not in ("L", "U"):
        raise ValueError(f'UPLO must be "L" or "U", not {triangle!r}.')
    stack, batch = _squares(x, name)
    return stack if triangle.upper() == "L" else decompositions.conjugate_transpose(stack), batch


def eigh(x: Any, /, UPLO: str = "L") -> EighResult:
    """The rising eigenvalues of a Hermitian matrix, and its eigenvectors as columns. It reads one triangle."""
    stack, batch = _hermitian(x, UPLO, "eigh")
    return EighResult(*_unstacked(batch, *decompositions.eigh(stack)))


def eigvalsh(x: Any, /, UPLO: str = "L") -> Array:
    """The values of `eigh`."""
    stack, batch = _hermitian(x, UPLO, "eigvalsh")
    return _unstacked(batch, decompositions.eigenvalues(stack))[0]


def qr(x: Any, /, mode: str = "reduced") -> Any:
    """Orthonormal columns `Q`, and an upper triangle `R`. `"complete"` makes `Q` square, and `"r"` leaves it out."""
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f'mode must be "reduced", "complete" or "r", not {mode!r}.')
    stack, batch = stack_of(x, "qr")
    found = QRResult(*_unstacked(batch, *decompositions.qr(stack, mode == "complete")))
    return found.R if mode == "r" else found


def svd(x: Any, /, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """The singular value decomposition, with the largest value first."""
    if not compute_uv:
        return svdvals(x)
    stack, batch = stack_of(x, "svd")
    s, u, vh = _unstacked(batch, *decompositions.svd(stack, bool(full_matrices)))
    return SVDResult(u, s, vh)


def svdvals(x: Any, /) -> Array:
    """The values of `svd`."""
    stack, batch = stack_of(x, "svdvals")
    return _unstacked(batch, decompositions.singular_values(stack))[0]


def _tolerances(stack: Array, batch: Ints, rtol: Any) -> Array:
    real = np.finfo(stack.dtype)
    given = max(stack.shape[1:]) * float(real.eps) if rtol is None else rtol
    tolerances = creation.asarray(given, dtype=real.dtype, device=stack.backend)
    return stretched(tolerances, batch).reshape(math.prod(batch))


def pinv(x: Any, /, rcond: Any = None, *, rtol: Any = None) -> Array:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as zero. `rcond` is its older name."""
    stack, batch = stack_of(x, "pinv")
    if rcond is not None and rtol is not None:
        raise ValueError("rcond and rtol are two names for one thing. Give only one.")
    rtol = rcond if rtol is None else rtol
    is_rounding = rtol is None or (type(rtol) is float and rtol <= 100 * np.finfo(stack.dtype).eps)
    return _unstacked(batch, decompositions.pseudo_inverse(stack, _tolerances(stack, batch, rtol), not is_rounding))[0]


def matrix_rank(x: Any, /, *, rtol: Any = None) -> Any:
    """How many singular values are over `rtol` times the largest."""
    stack, batch = stack_of(x[None] if (x := array_of(x)).ndim == 1 else x, "matrix_rank")
    values = decompositions.singular_values(stack)
    least = values[:, :1] * _tolerances(stack, batch, rtol)[:, None]
    return reductions.count_nonzero(values > least, axis=1).reshape(batch)


def matrix_power(x: Any, n: int, /) -> Array:
    """The product of `n` copies of a matrix, or of its inverse if `n` is negative."""
    x, n = array_of(x), operator.index(n)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise LinAlgError(f"matrix_power needs square matrices, not an array of shape {x.shape}.")
    if n in (0, 1):
        return (x if n else stretched(creation.eye(x.shape[-1], dtype=x.dtype, device=x.backend), x.shape)).copy()
    power = base = inv(x) if n < 0 else x
    for bit in bin(abs(n))[3:]:
        power = matmul(matmul(power, power), base) if bit == "1" else matmul(power, power)
    return power


def diagonal(x: Any, /, *, offset: int = 0) -> Array:
    """A view of each matrix's diagonal, or of the one `offset` places above it."""
    if (x := array_of(x)).ndim < 2:
        raise ValueError(f"an array of shape {x.shape} has no diagonal.")
    return decompositions.diagonals(x[..., max(-offset, 0) :, max(offset, 0) :])


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    """The sum of `diagonal`."""
    return reductions.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def outer(x1: Any, x2: Any, /) -> Any:
    """The product of each element of one vector with each of another."""
    a, b = arrays_of(x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"outer needs two vectors, not arrays of shapes {a.shape} and {b.shape}.")
    return a[:, None] * b


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    """The cross product of vectors of three elements along `axis`. The other axes broadcast."""
    a, b = [moved_last(x, axis_of(axis, x.ndim)) for x in arrays_of(x1, x2)]
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ValueError(f"cross needs vectors of 3 elements, not of {a.shape[-1]} and {b.shape[-1]}.")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return manipulation.stack(parts, axis=axis)

"""What the linear algebra of kernels means beyond NumPy's, for the compiler, the debug backend and the host."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ka.dtypes import category, is_half
from ka.errors import Error, KernelAssertionError

SINGULAR = {
    "inv": "np.linalg.inv got a matrix that is singular to working precision. Test for that, or regularise it",
    "solve": "np.linalg.solve got a matrix that is singular to working precision. Test for that, or regularise it",
    "cholesky": "np.linalg.cholesky got a matrix that is singular or not positive definite. Add to its diagonal",
}


class LinAlgError(Error, np.linalg.LinAlgError):
    """A matrix is singular, or does not suit a function of `ka.array.linalg` in another way."""


class KernelLinAlgError(KernelAssertionError, np.linalg.LinAlgError):
    """A work-item gave a singular matrix to `inv`, `solve` or `cholesky`."""

    __module__ = "ka"


# NumPy's own are private.
class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


class QRResult(NamedTuple):
    Q: Any
    R: Any


class EighResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


def sign_weights(n: int) -> tuple[float, ...]:
    """The sum of an eigenvector or a singular vector with these weights is positive, on every backend.

    LAPACK leaves the sign to chance. No vector of algebraic numbers, as symmetry gives, makes this sum zero.
    """
    return tuple([1 / (k + math.pi) for k in range(n)])


def dagger(a: Any) -> Any:
    return np.conjugate(np.swapaxes(a, -1, -2))


def require_matrices(name: str, shape: tuple[int, ...], is_square: bool) -> None:
    if len(shape) < 2 or (is_square and shape[-1] != shape[-2]):
        wanted = "a square matrix" if is_square else "a matrix"
        raise np.linalg.LinAlgError(f"{name} takes {wanted} or a stack of them, and this has the shape {shape}.")


def _matrices(name: str, value: Any, is_square: bool) -> Any:
    require_matrices(name, (a := np.asarray(value)).shape, is_square)
    return a.astype(float) if category(a.dtype) in "biu" else a.astype(np.float32) if is_half(a.dtype) else a


def finite_part(a: Any) -> tuple[Any, Any]:
    """Zeros in place of each matrix that LAPACK would refuse, and for each matrix NaN if it is one, or else 0."""
    is_finite = np.isfinite(a).all((-2, -1), keepdims=True)
    return np.where(is_finite, a, 0), np.where(is_finite, 0, np.nan).astype(a.real.dtype)


def polar(F: Any) -> tuple[Any, Any]:
    f, unknown = finite_part(_matrices("ka.polar", F, False))
    u, _, vh = np.linalg.svd(f, full_matrices=False)
    r = u @ vh + unknown
    half = dagger(r) @ f / 2
    return r, half + dagger(half)


def matrix_function(f: Callable[[Any], Any], A: Any) -> Any:
    a, unknown = finite_part(_matrices("ka.matrix_function", A, True))
    w, v = np.linalg.eigh(a / 2 + dagger(a) / 2)
    w += unknown[..., 0]
    values = np.array([f(x) for x in w.flat])
    if values.ndim > 1 or category(values.dtype) not in "biuf":
        raise TypeError("the function that ka.matrix_function applies must take a real number, and return one.")
    return v * values.astype(w.dtype).reshape(w.shape)[..., None, :] @ dagger(v) + unknown

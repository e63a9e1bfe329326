"""NumPy's linear algebra, with a kernel's faults, signs and NaNs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ka import matrices
from ka.dtypes import result_type
from ka.matrices import SINGULAR, KernelLinAlgError, dagger, finite_part
from ka_debug.arithmetic import Fault
from ka_debug.small_arrays import with_bfloat16

if TYPE_CHECKING:
    from ka_debug.hooks import Hooks


def _inexact(value: Any) -> Any:
    a = np.asarray(value)
    return a if a.dtype.kind in "fc" else a.astype(float)


def _require_pivots(name: str, stack: Any) -> None:
    """A pivot that is only rounding error is a fault, where NumPy stops just for an exact zero."""
    for a in stack.reshape(-1, *stack.shape[-2:]).copy():
        for k in range(len(a)):
            best = k if name == "cholesky" else k + np.argmax(abs(a[k:, k]))
            a[[k, best]] = a[[best, k]]
            pivot = a[k, k].real if name == "cholesky" else abs(a[k, k])
            if pivot <= 0 or pivot < np.finfo(a.dtype).eps * (abs(a[k, :k]) @ abs(a[:k, k])):
                raise Fault(KernelLinAlgError, SINGULAR[name])
            a[k + 1 :, k] /= a[k, k]
            a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


def _faulting(name: str, *args: Any, **options: Any) -> Any:
    try:
        return getattr(np.linalg, name)(*args, **options)
    except np.linalg.LinAlgError:
        raise Fault(KernelLinAlgError, SINGULAR[name]) from None


def _inv(a: Any) -> Any:
    _require_pivots("inv", a := _inexact(a))
    return _faulting("inv", a)


def _solve(a: Any, b: Any) -> Any:
    a, b = _inexact(a), _inexact(b)
    _require_pivots("solve", a.astype(result_type(a, b)))
    return _faulting("solve", a, b)


def _mirrored(value: Any, upper: bool) -> Any:
    a = dagger(_inexact(value)) if upper else _inexact(value)
    return np.tril(a) + dagger(np.tril(a, -1))


def _cholesky(a: Any, /, *, upper: bool = False) -> Any:
    _require_pivots("cholesky", _mirrored(a, upper))
    return _faulting("cholesky", np.asarray(a), upper=upper)


def _matrix_power(a: Any, n: int) -> Any:
    return with_bfloat16(np.linalg.matrix_power)(_inv(a) if n < 0 else np.asarray(a), abs(n))


def _phases(v: Any) -> Any:
    return np.conjugate(np.sign(np.array(matrices.sign_weights(v.shape[-2]), v.dtype) @ v))[..., None, :]


def _eigh(a: Any, UPLO: str = "L") -> Any:
    a, unknown = finite_part(_mirrored(a, UPLO.upper() == "U"))
    w, v = np.linalg.eigh(a)
    return matrices.EighResult(w + unknown[..., 0], v * _phases(v) + unknown)


def _svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    a, unknown = finite_part(_mirrored(a, False) if hermitian else _inexact(a))
    is_wide, n = a.shape[-2] < a.shape[-1], min(a.shape[-2:])
    found = np.linalg.svd(dagger(a) if is_wide else a, full_matrices=False)
    u, s, v = found.U, found.S + unknown[..., 0], dagger(found.Vh)
    u, v = u * _phases(v) + unknown, v * _phases(v) + unknown
    if full_matrices:
        u = np.concatenate((u, np.linalg.qr(u, "complete").Q[..., n:]), -1)
    u, v = (v, u) if is_wide else (u, v)
    return matrices.SVDResult(u.copy(), s, dagger(v).copy()) if compute_uv else s


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.linalg.inv: _inv,
    np.linalg.solve: _solve,
    np.linalg.cholesky: _cholesky,
    np.linalg.matrix_power: _matrix_power,
    np.linalg.eigh: _eigh,
    np.linalg.eigvalsh: lambda *args, **options: _eigh(*args, **options)[0],
    np.linalg.svd: _svd,
    np.linalg.svdvals: partial(_svd, full_matrices=False, compute_uv=False),
}


def of_numpy(function: Any) -> Callable[..., Any] | None:
    return _FUNCTIONS.get(function) if function.__module__ == "numpy.linalg" else None


def replacements(hooks: Hooks) -> dict[Any, Callable[..., Any]]:
    return {
        matrices.polar: matrices.polar,
        matrices.matrix_function: lambda f, A: matrices.matrix_function(hooks.callee(f), A),
    }

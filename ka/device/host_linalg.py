"""The decompositions of `ka.abi.routines` by NumPy's LAPACK."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from ka.abi.routines import RoutineCall
from ka.device import openblas
from ka.errors import DifferentiationError, Error
from ka.matrices import LinAlgError
from ka.tracebacks import calling_line

_LEAST_THREADED = 600**3  # see Note [Two pools of threads]
_COMPLAINTS = {
    "solve": "the matrix is singular, so it has no inverse. Check its rank, or use pinv.",
    "cholesky": "the matrix is not positive definite, so it has no Cholesky factor. Check it, or add to its diagonal.",
}


def failure(name: str) -> Error:
    usual = f"{name} did not converge. Check that the matrix is finite."
    return LinAlgError(_COMPLAINTS.get(name, usual), calling_line())


def _cofactors(a: Any) -> list[Any]:
    """A singular matrix has them too."""
    determinants, found = np.linalg.det(a), np.empty_like(a)
    is_singular = determinants == 0
    found[~is_singular] = determinants[~is_singular, None, None] * np.linalg.inv(a[~is_singular])
    u, s, vh = np.linalg.svd(a[is_singular])
    others = np.where(np.eye(a.shape[-1], dtype=bool), 1, s[:, None]).prod(-1) * np.linalg.det(u @ vh)[:, None]
    found[is_singular] = (vh.mT.conj() * others[:, None]) @ u.mT.conj()
    return [found.mT]


def _svd(is_full: bool, a: Any) -> list[Any]:
    u, s, vh = np.linalg.svd(a, is_full)
    return [s, u, vh]


def _distinct(name: str, with_zero: bool, values: Any) -> list[Any]:
    gaps = np.abs(np.diff(values, append=np.zeros((len(values), int(with_zero)))))
    if (gaps <= 16 * np.finfo(values.dtype).eps * np.abs(values).max(-1, keepdims=True)).any():
        raise DifferentiationError(
            f"the vectors of {name} have no derivative at a repeated{' or zero' * with_zero} value. For the values "
            "alone, use eigvalsh or svdvals, which have a first derivative there.",
            calling_line(),
        )
    return [0]


_FUNCTIONS: dict[str, Callable[..., Sequence[Any]]] = {
    "solve": lambda a, b: [np.linalg.solve(a, b)],
    "det": lambda a: [np.linalg.det(a)],
    "cofactors": _cofactors,
    "slogdet": lambda a: np.linalg.slogdet(a)[::-1],
    "cholesky": lambda a: [np.linalg.cholesky(a)],
    "eigh": np.linalg.eigh,
    "eigvalsh": lambda a: [np.linalg.eigvalsh(a)],
    "qr": lambda is_full, a: np.linalg.qr(a, "complete" if is_full else "reduced"),
    "svd": _svd,
    "svdvals": lambda a: [np.linalg.svdvals(a)],
    "pinv": lambda a, tolerance: [np.linalg.pinv(a, tolerance)],
    "distinct": _distinct,
}


def decomposition(call: RoutineCall) -> Callable[..., None]:
    """A function of the operands as NumPy's arrays."""
    function, sides = _FUNCTIONS[call.name], call.operands[0].shape[1:]
    threads = (min(sides) ** 2 * max(sides) < _LEAST_THREADED and openblas.find()) or nullcontext()

    def decompose(*operands: Any) -> None:
        try:
            with threads, np.errstate(all="ignore"):
                results = function(*call.options, *operands[: call.inputs])
                for output, result in zip(operands[call.inputs :], results):
                    output[...] = result
        except np.linalg.LinAlgError:
            raise failure(call.name) from None

    return decompose

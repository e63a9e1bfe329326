"""Eigenvalues and eigenvectors of a Hermitian matrix, by cyclic Jacobi rotations."""

from __future__ import annotations

from typing import Any

import numpy as np

from ka.compiler.frontend import registry
from ka.compiler.frontend.library.linalg import jacobi
from ka.compiler.frontend.library.linalg.support import (
    conjugated,
    dagger,
    epsilon,
    identity,
    is_complex,
    mirrored,
    span,
    squared,
)
from ka.compiler.frontend.library.tangent_rules import with_tangent
from ka.matrices import EighResult

_REPEATED = (
    "np.linalg.eigh has a repeated value here, so its vectors have no derivative, and its values no second one. "
    "Use ka.matrix_function or ka.polar, which have"
)


def _is_coupled(a: Any, w: Any, p: Any, q: Any) -> Any:
    return squared(a[p, q]) > (epsilon(a) / 2) ** 2 * abs(w[p] * w[q]) + np.finfo(a.dtype).tiny


def diagonalise(a: Any) -> Any:
    """The eigenvalues, in no order, and their vectors. It overwrites `a`."""
    n, sweeps = len(a), 0
    unit, zero = jacobi.normalise(a)
    w, v = np.diag(a).real.copy(), identity(n, a) + zero
    goes_on = np.bool_(n > 1)
    while goes_on:
        for p in span(a, n):
            for q in span(a, p + 1, n):
                cosine, sine, shift = jacobi.rotation(w[p], w[q], a[p, q], _is_coupled(a, w, p, q))
                w[p] -= shift
                w[q] += shift
                jacobi.rotate_columns(v, p, q, cosine, sine)
                jacobi.rotate_columns(a, p, q, cosine, sine)
                a[p, q] = a[q, p] = a[p, p] = a[q, q] = 0
                for k in span(a, n):
                    a[p, k], a[q, k] = conjugated(a[k, p]), conjugated(a[k, q])
        sweeps, goes_on = sweeps + 1, np.False_
        if n > 2:
            for p in span(a, n):
                for q in span(a, p + 1, n):
                    goes_on |= _is_coupled(a, w, p, q)
            goes_on &= sweeps < jacobi.MAX_SWEEPS
    return w * (1 / jacobi.boost(a)) * unit, v


def _eigh(a: Any) -> Any:
    w, v = diagonalise(a)
    jacobi.sort_columns(w, False, v)
    return w, v * jacobi.phases(v)


def _eigh_tangent(args: Any, result: Any, tangents: Any) -> Any:
    w, v = result
    change = dagger(v) @ tangents[0] @ v
    dv = v @ (change * jacobi.reciprocals(w - w[:, None], jacobi.resolution(w)))
    if is_complex(v):
        dv = dv - v * jacobi.phase_drift(v, dv)
    return np.diag(change).real, jacobi.columns_if(dv, jacobi.are_distinct(w), _REPEATED)


_ruled_eigh = with_tangent(_eigh, _eigh_tangent)


def eigh(a: Any, upper: bool) -> Any:
    return EighResult(*_ruled_eigh(mirrored(dagger(a) if upper else a)))


def eigvalsh(a: Any, upper: bool) -> Any:
    return eigh(a, upper)[0]


registry.define(globals(), "linalg.")

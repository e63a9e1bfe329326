"""The singular value decomposition: rotations make the columns orthogonal, and reflections then make them a basis."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ka.compiler.frontend import registry
from ka.compiler.frontend.library.linalg import householder, jacobi
from ka.compiler.frontend.library.linalg.support import (
    conjugated,
    dagger,
    epsilon,
    identity,
    is_complex,
    mirrored,
    real_type,
    span,
    squared,
)
from ka.compiler.frontend.library.tangent_rules import with_tangent
from ka.matrices import SVDResult

_REPEATED = (
    "np.linalg.svd has a repeated value here, or a zero one, so its vectors have no derivative, and its values no "
    "second one. Use ka.polar or ka.matrix_function, which have"
)
_EXTRA = (
    "the vectors that full_matrices=True adds to np.linalg.svd are at a repeated value of zero, and have no "
    "derivative. Pass full_matrices=False, or use ka.polar or ka.matrix_function"
)


def _gram(a: Any, p: Any, q: Any) -> Any:
    """The products of two columns, and whether they are further from orthogonal than rounding leaves them."""
    first, second, between = squared(a[0, p]), squared(a[0, q]), conjugated(a[0, p]) * a[0, q]
    for i in span(a, 1, len(a)):
        first += squared(a[i, p])
        second += squared(a[i, q])
        between += conjugated(a[i, p]) * a[i, q]
    level = epsilon(a) ** 2
    # The second term ends the shrinking of a column that is only the rounding error of another.
    least = len(a) * level * (first * second) + squared(level * (first + second)) + np.finfo(a.dtype).tiny
    return first, second, between, squared(between) > least


def _orthogonalise(a: Any, v: Any) -> None:
    n, sweeps = len(v), 0
    goes_on = np.bool_(n > 1)
    while goes_on:
        for p in span(a, n):
            for q in span(a, p + 1, n):
                cosine, sine, _ = jacobi.rotation(*_gram(a, p, q))
                jacobi.rotate_columns(a, p, q, cosine, sine)
                jacobi.rotate_columns(v, p, q, cosine, sine)
        sweeps, goes_on = sweeps + 1, np.False_
        for p in span(a, n):
            for q in span(a, p + 1, n):
                goes_on |= _gram(a, p, q)[3]
        goes_on &= sweeps < jacobi.MAX_SWEEPS


def decompose(a: Any, columns: int, has_signs: bool = True) -> Any:
    """That many left vectors, the values and the right vectors of a matrix that is not wide. It overwrites `a`."""
    n = a.shape[1]
    unit, zero = jacobi.normalise(a)
    v, s = identity(n, a) + zero, np.zeros(n, real_type(a))
    _orthogonalise(a, v)
    for k in span(a, n):
        s[k] = math.sqrt(_gram(a, k, k)[0])
    jacobi.sort_columns(s, True, a, v)
    u = householder.factorise(a, columns)
    u[:, :n] *= np.copysign(1, np.diag(a).real) + zero
    if has_signs:
        phases = jacobi.phases(v)
        u[:, :n] *= phases
        v *= phases
    return u, s * (1 / jacobi.boost(a)) * unit, v


def _svd_tangent(args: Any, result: Any, tangents: Any) -> Any:
    (whole, s, v), n = result, len(result[1])
    u, moved, least = whole[:, :n], tangents[0] @ v, jacobi.resolution(s)
    change = dagger(u) @ moved
    together = (change + dagger(change)) * (0.5 * jacobi.reciprocals(s - s[:, None], least))
    apart = (change - dagger(change)) * (0.5 * jacobi.reciprocals(s + s[:, None], least))
    du, dv, are_distinct = u @ (together + apart), v @ (together - apart), jacobi.are_distinct(s)
    if len(u) > n:
        du += (moved - u @ change) * jacobi.reciprocals(s, least)
    if is_complex(v):
        drift = jacobi.phase_drift(v, dv)
        du, dv = du - u * drift, dv - v * drift
    is_fixed = are_distinct & ~(s <= least) if len(u) > n or is_complex(u) else are_distinct
    du = householder.with_complement(whole, jacobi.columns_if(du, is_fixed, _REPEATED), True, _EXTRA)
    return du, np.diag(change).real, jacobi.columns_if(dv, are_distinct, _REPEATED)


_ruled_svd = with_tangent(decompose, _svd_tangent)


def svd(a: Any, full_matrices: bool, hermitian: bool) -> Any:
    is_wide = len(a) < a.shape[1]
    tall = mirrored(a) if hermitian else dagger(a) if is_wide else a
    u, s, v = _ruled_svd(tall, tall.shape[0 if full_matrices else 1])
    return SVDResult(v, s, dagger(u).copy()) if is_wide else SVDResult(u, s, dagger(v).copy())


def svdvals(a: Any, hermitian: bool) -> Any:
    return svd(a, False, hermitian)[1]


registry.define(globals(), "linalg.")

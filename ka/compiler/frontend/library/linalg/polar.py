"""The polar decomposition. Its derivative divides by sums of singular values, never by their differences."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ka.compiler.frontend import registry
from ka.compiler.frontend.library.linalg import determinants, eigenvalues, jacobi, singular_values
from ka.compiler.frontend.library.linalg.elimination import try_inv
from ka.compiler.frontend.library.linalg.support import dagger, displacement, epsilon, identity, is_complex
from ka.compiler.frontend.library.tangent_rules import differentiable_if, with_tangent
from ka.language import stop_gradient

_COLLAPSED = (
    "ka.polar has no derivative at a matrix whose rank is this low, as it does not fix the rotation. "
    "Keep the matrix from collapsing, or use ka.stop_gradient on it"
)


def _has_formulas(f: Any) -> Any:
    return f.shape in ((2, 2), (3, 3)) and not is_complex(f)


def _plane_rotation(f: Any) -> Any:
    jacobi.normalise(f)
    (a, b), (c, d) = f
    sign = -1 if a * d < b * c else 1
    x, y = a + sign * d, c - sign * b
    x = 1 if x == 0 and y == 0 else x
    scale = 1 / math.sqrt(x * x + y * y)
    cosine, sine = x * scale, y * scale
    return np.array(((cosine, -sign * sine), (sine, sign * cosine)))


def _rotation(f: Any) -> Any:
    if f.shape == (2, 2) and not is_complex(f):
        return _plane_rotation(f)
    u, _, v = singular_values.decompose(f, f.shape[1], False)
    return u @ dagger(v)


def _stretch(r: Any, f: Any) -> Any:
    half = dagger(r) @ f * 0.5
    return half + dagger(half)


def _spin(s: Any, change: Any) -> Any:
    """The skew `x` with `s @ x + x @ s == change - change.T`, and whether it is unique."""
    trace = np.trace(s)
    if len(s) == 2:
        rate = (change[1, 0] - change[0, 1]) / trace
        return np.array(((0, -rate), (rate, 0)), s.dtype), trace != 0
    system = identity(3, s) - s / trace
    minors = determinants.cofactors(system)
    det = minors[0] @ system[0]
    twist = np.array([change[i, j] - change[j, i] for i, j in ((2, 1), (0, 2), (1, 0))])
    x, y, z = minors * (1 / (det * trace)) @ twist
    return np.array(((0, -z, y), (z, 0, -x), (-y, x, 0)), s.dtype), not (trace == 0 or det <= 8 * epsilon(s))


def _spin_of_any_size(s: Any, change: Any, is_real_square: bool) -> Any:
    """In the eigenvectors of `s`, held still, with one more term of the series in how `s` moves from there."""
    w, v = eigenvalues.diagonalise(stop_gradient(s))
    least = (8 + 2 * len(w)) * epsilon(w) * w.max()
    shares = jacobi.reciprocals(w + w[:, None], least)
    x = dagger(v) @ (change - dagger(change)) @ v * shares
    bend = displacement(dagger(v) @ s @ v) @ x
    return v @ (x - (bend - dagger(bend)) * shares) @ dagger(v), np.sum(w <= least) <= is_real_square


def _rotation_tangent(args: Any, r: Any, tangents: Any) -> Any:
    (f,), (df,) = args, tangents
    s, change, is_square = _stretch(r, f), dagger(r) @ df, len(f) == f.shape[1]
    if _has_formulas(f):
        spin, is_unique = _spin(s, change)
    else:
        spin, is_unique = _spin_of_any_size(s, change, is_square and not is_complex(f))
    dr = r @ spin if is_square else r @ spin + (df - r @ change) @ try_inv(s)[0]
    return differentiable_if(dr, is_unique, _COLLAPSED)


_ruled_rotation = with_tangent(_rotation, _rotation_tangent)


def polar(f: Any) -> Any:
    r = dagger(_ruled_rotation(dagger(f))).copy() if len(f) < f.shape[1] else _ruled_rotation(f)
    return r, _stretch(r, f)


registry.define(globals(), "linalg.")

"""The Cholesky factor."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ka.compiler.frontend import registry
from ka.compiler.frontend.library.linalg.elimination import try_inv
from ka.compiler.frontend.library.linalg.support import conjugated, dagger, identity, mirrored, require, span, squared
from ka.compiler.frontend.library.tangent_rules import with_tangent
from ka.matrices import SINGULAR


def _cholesky(a: Any) -> Any:
    n, lower, is_definite = len(a), np.zeros(a.shape, a.dtype), True
    for j in span(a, n):
        rest = a[j, j].real
        for k in span(a, j):
            rest -= squared(lower[j, k])
        is_definite &= not (rest <= 0 or rest < np.finfo(a.dtype).eps * a[j, j].real)  # which lets NaN through
        lower[j, j] = root = math.sqrt(rest)
        for i in span(a, j + 1, n):
            entry = a[i, j]
            for k in span(a, j):
                entry -= lower[i, k] * conjugated(lower[j, k])
            lower[i, j] = entry / root
    return lower, is_definite


def _cholesky_tangent(args: Any, result: Any, tangents: Any) -> Any:
    lower = result[0]
    inverse = try_inv(lower)[0]
    shares = np.tri(len(lower), dtype=lower.dtype) - identity(len(lower), lower) / 2
    return lower @ (inverse @ mirrored(tangents[0]) @ dagger(inverse) * shares), None


_try_cholesky = with_tangent(_cholesky, _cholesky_tangent)


def cholesky(a: Any, upper: bool) -> Any:
    lower, is_definite = _try_cholesky(a.T if upper else a)
    require(is_definite, SINGULAR["cholesky"])
    return lower.T.copy() if upper else lower


registry.define(globals(), "linalg.")

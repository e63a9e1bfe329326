"""What `eigh` and `svd` share: Jacobi's rotations, and the order, signs and derivatives of the vectors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ka.compiler.frontend import registry
from ka.compiler.frontend.library.linalg.support import (
    conjugated,
    epsilon,
    is_complex,
    powers_of_two,
    real_type,
    span,
    squared,
    swap_rows_if,
)
from ka.compiler.frontend.library.tangent_rules import differentiable_if
from ka.compiler.frontend.values import Builtin
from ka.matrices import sign_weights

MAX_SWEEPS = 60  # 32 rows need about ten

_weights: Any = Builtin(lambda t, n: sign_weights(n))


def boost(a: Any) -> float:
    """The size of a normalised matrix, which leaves most room below it while fourth powers still fit."""
    return 2.0 ** (np.finfo(a.dtype).maxexp // 4 - 8)


def normalise(a: Any) -> Any:
    """Scale `a` to about `boost(a)`. Gives the size that it had, and a zero; both are NaN unless `a` is finite."""
    largest = real_type(a)(0)
    for i in span(a, len(a)):
        for j in span(a, a.shape[1]):
            largest = max(largest, max(abs(a[i, j].real), abs(a[i, j].imag)) if is_complex(a) else abs(a[i, j]))
    (unit, scale), zero = powers_of_two(largest), largest - largest
    scale += zero
    a[...] = a * scale * boost(a)
    return unit + zero, zero


def rotation(first: Any, second: Any, between: Any, is_needed: Any) -> Any:
    """The cosine and sine that make a Hermitian 2x2 matrix diagonal, and what its second entry gains from its first."""
    gap, twice = (second - first, between + between) if is_needed else (1, 0)
    coupling, sign = squared(twice), math.copysign(1, gap)
    radius = math.sqrt(gap * gap + coupling)
    side = abs(gap) + radius
    scale = 1 / math.sqrt(side * side + coupling)
    return side * scale, sign * scale * twice, sign * (coupling * scale) * (radius * scale)


def rotate_columns(a: Any, p: Any, q: Any, cosine: Any, sine: Any) -> None:
    for i in span(a, len(a)):
        x, y = a[i, p], a[i, q]
        a[i, p], a[i, q] = cosine * x - conjugated(sine) * y, sine * x + cosine * y


def sort_columns(values: Any, descending: bool, *matrices: Any) -> None:
    for p in span(values, len(values)):
        for q in span(values, p + 1, len(values)):
            swaps = values[q] > values[p] if descending else values[q] < values[p]
            swap_rows_if(swaps, values[:, None], p, q)
            for a in matrices:
                swap_rows_if(swaps, a.T, p, q)


def _weighted(v: Any) -> Any:
    return np.array(_weights(len(v)), v.dtype) @ v


def phases(v: Any) -> Any:
    """The factors that give each column its sign. See `sign_weights`."""
    sums = _weighted(v)
    return np.where(sums == 0, 1, conjugated(sums) / abs(sums)) if is_complex(v) else np.copysign(1, sums)


def phase_drift(v: Any, dv: Any) -> Any:
    """What to take from the tangent of complex columns, as a multiple of each, so that they keep their phases."""
    return 1j * (_weighted(dv) / _weighted(v)).imag


def resolution(values: Any) -> Any:
    """Values that are no further apart may be equal."""
    return (8 + 2 * len(values)) * epsilon(values) * max(abs(values[0]), abs(values[-1]))


def reciprocals(x: Any, least: Any) -> Any:
    is_tiny = abs(x) <= least
    return np.where(is_tiny, 0, 1 / np.where(is_tiny, 1, x))


def are_distinct(values: Any) -> Any:
    """For each of the sorted values, whether it differs from its neighbours."""
    found, least = np.ones(len(values), bool), resolution(values)
    for k in span(values, 1, len(values)):
        found[k] = not abs(values[k] - values[k - 1]) <= least
        found[k - 1] &= found[k]
    return found


def columns_if(change: Any, ok: Any, problem: str) -> Any:
    """The tangent of vectors, of which those that are not `ok` have none."""
    return np.stack([differentiable_if(change[:, k], ok[k], problem) for k in range(len(ok))], 1)


registry.define(globals(), "linalg.")

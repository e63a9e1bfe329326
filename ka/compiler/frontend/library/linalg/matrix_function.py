"""A function of a symmetric matrix's eigenvalues.

In eigenvectors that are held still, `f(diag(w) + d)` has the series of Daleckii and Krein, whose coefficients are
the divided differences of `f`. Those are smooth where eigenvalues meet. The value is ordinary code, so it has
derivatives in whatever `f` closes over; the series is the rule of a term whose value is zero.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ka.compiler.frontend import registry
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.library.derivatives import jvp
from ka.compiler.frontend.library.linalg.eigenvalues import diagonalise
from ka.compiler.frontend.library.linalg.support import dagger, displacement, epsilon, span, unchanging
from ka.compiler.frontend.library.tangent_rules import differentiable_if, with_tangent
from ka.compiler.frontend.values import Builtin, Number, number
from ka.language import stop_gradient

_MIXED = (
    "ka.matrix_function cannot be differentiated in what its function closes over, and then again in its matrix. "
    "Apply that data to the matrix or to the result"
)


def _sloped(t: Trace, x: Any, slope: Number) -> Any:
    """`x`, whose derivative is multiplied by `slope`."""
    if type(x) is not Number:
        return x
    return number(x.kind, t.emit("custom", (*x.parts, *x.parts, *slope.parts), (x.kind.type,))[0])


_with_slope: Any = Builtin(_sloped)


def _value(f: Any, x: Any) -> Any:
    y = f(x)
    if np.ndim(y) or np.iscomplexobj(y):
        raise TypeError("the function that ka.matrix_function applies must take a real number, and return one")
    return x.dtype.type(y)


def _with_first(f: Any, x: Any) -> Any:
    return jvp(lambda at: _value(f, at), (x,), (1.0,))


def _second(f: Any, x: Any) -> Any:
    return jvp(lambda at: _with_first(f, at)[1], (x,), (1.0,))[1]


def _first_difference(f: Any, a: Any, b: Any, at_a: Any, at_b: Any) -> Any:
    """`(f(a) - f(b)) / (a - b)` from the value and slope at each end, and an estimate of its error.

    Simpson's mean of the slope does not cancel. It is taken where it agrees with the quotient to within that one's
    rounding error, so it needs no notion of the scale on which `f` varies.
    """
    (fa, da), (fb, db) = at_a, at_b
    gap, middle, rounding = a - b, _with_first(f, 0.5 * a + 0.5 * b)[1], 4 * epsilon(a)
    bend, reach = (da - middle) + (db - middle), max(abs(a), 1)
    mean, noise = middle + bend / 6, rounding * (abs(fa) + abs(fb) + abs(a * da) + abs(b * db))
    if abs(bend) < epsilon(a) ** 0.5 * (abs(da) + abs(db)):  # `f` may cancel inside, as exp(x) - 1 does
        noise += rounding * reach * (abs(middle) + reach * abs((da - db) / gap))
    if abs(gap) <= rounding * abs(a) or abs(mean * gap - (fa - fb)) < noise:
        error = abs(bend) if gap == 0 else min(abs(bend), noise / abs(gap))
        return da if gap == 0 else mean, error + rounding * abs(mean)
    return (fa - fb) / gap, noise / abs(gap)


def _second_difference(f: Any, w: Any, first: Any, errors: Any, i: Any, j: Any, k: Any) -> Any:
    """Likewise half the mean of the curvature over a triangle, or the quotient over the widest gap."""
    a, b, c = w[i], w[j], w[k]
    mean = a.dtype.type(0)
    for side in range(3):
        mean += _second(f, 0.5 * (b if side == 0 else a) + 0.5 * (b if side == 2 else c)) / 6
    ab, bc, ac = (first[i, j], errors[i, j]), (first[j, k], errors[j, k]), (first[i, k], errors[i, k])
    gap, upper, lower = a - c, ab, bc
    if abs(a - b) > abs(gap):
        gap, upper, lower = a - b, ac, bc
    if abs(b - c) > abs(gap):
        gap, upper, lower = b - c, ab, ac
    rise, noise = upper[0] - lower[0], upper[1] + lower[1] + 8 * epsilon(a) * abs(mean) * max(abs(a), 1)
    is_close = abs(gap) <= 8 * epsilon(a) * abs(a) or abs(mean * gap - rise) < noise
    return mean if is_close else rise / gap


def _bends(f: Any, w: Any, first: Any, errors: Any, i: Any, row: Any) -> Any:
    """Zeros, which stand for the second differences at `w[i]` times how far that `row` of the matrix has moved."""
    return np.zeros(first.shape, row.dtype)


def _bends_tangent(args: Any, zeros: Any, tangents: Any) -> Any:
    f, w, first, errors, i, _ = args
    second = np.empty(first.shape, first.dtype)
    for j in range(len(w)):
        for k in range(j + 1):
            second[j, k] = second[k, j] = _second_difference(f, w, first, errors, i, j, k)
    return (second + unchanging(zeros)) * tangents[5][:, None]


def _series(f: Any, w: Any, v: Any, a: Any) -> Any:
    return np.zeros(a.shape, a.dtype)


def _series_tangent(args: Any, zeros: Any, tangents: Any) -> Any:
    (f, w, v, a), n = args, len(args[1])
    ends, first, errors = np.empty((n, 2), w.dtype), np.empty((n, n), w.dtype), np.empty((n, n), w.dtype)
    for i in span(w, n):
        ends[i] = _with_first(f, w[i])
        first[i, i], errors[i, i] = ends[i, 1], 4 * epsilon(w) * abs(ends[i, 1])
        for j in span(w, i):
            found = _first_difference(f, w[i], w[j], ends[i], ends[j])
            first[i, j], errors[i, j] = first[j, i], errors[j, i] = found
    moved, change = dagger(v) @ a @ v, dagger(v) @ tangents[3] @ v
    bend, held = np.empty(a.shape, a.dtype), stop_gradient((first, errors))
    for i in span(w, n):
        bend[i] = np.sum(_ruled_bends(f, w, *held, i, moved[i]) * change, 0)
    return v @ (first * change + bend + dagger(bend)) @ dagger(v)


_ruled_bends = with_tangent(_bends, _bends_tangent)
_ruled_series = with_tangent(_series, _series_tangent)


def matrix_function(a: Any, f: Any) -> Any:
    a = 0.5 * a + 0.5 * dagger(a)
    w, v = diagonalise(stop_gradient(a))
    values, slope = np.empty(len(w), w.dtype), 1 + differentiable_if(displacement(np.sum(a).real), False, _MIXED)
    for k in span(w, len(w)):
        values[k] = _with_slope(_value(f, w[k]), slope)
    return v * values @ dagger(v) + _ruled_series(f, w, v, a)


registry.define(globals(), "linalg.")

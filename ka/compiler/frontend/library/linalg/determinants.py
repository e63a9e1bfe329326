"""`det` and `slogdet`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ka.compiler.frontend import registry
from ka.compiler.frontend.library.linalg.elimination import eliminate, try_inv, try_solve
from ka.compiler.frontend.library.linalg.support import identity, is_complex, real_type, size, span, swap_rows_if
from ka.compiler.frontend.library.special_support import fused
from ka.compiler.frontend.library.tangent_rules import differentiable_if, with_tangent
from ka.language import stop_gradient, unroll
from ka.matrices import SlogdetResult

_TOO_SINGULAR = "np.linalg.det has three orders of derivative where the rank is short by four or more"


def _sign(a: Any) -> Any:
    """Of the determinant. It leaves the pivots on the diagonal."""
    sign = a.dtype.type(-1 if eliminate(a)[0] else 1)
    for k in span(a, len(a)):
        sign *= np.sign(a[k, k])
    return 0 if sign == 0 else sign


def _slogdet(a: Any) -> Any:
    sign, total = _sign(a), real_type(a)(0)
    for k in span(a, len(a)):
        total += math.log(abs(a[k, k]))
    return sign, total


def _slogdet_tangent(args: Any, result: Any, tangents: Any) -> Any:
    change = np.sum(try_inv(args[0])[0].T * tangents[0])
    return result[0] * 1j * change.imag if is_complex(change) else None, change.real


def _pivot_product(a: Any) -> Any:
    """It overflows only if the determinant does."""
    sign, product, exponent = _sign(a), real_type(a)(1), 0
    for k in span(a, len(a)):
        fraction, power = math.frexp(abs(a[k, k]))
        product, exponent = product * fraction, exponent + power
    return sign * math.ldexp(product, exponent)


def _minor(a: Any, b: Any, c: Any, d: Any) -> Any:
    """`a * d - b * c`, right to its last digits however they cancel."""
    product = b * c
    return fused(a, d, -product) - fused(b, c, -product)


def _det(a: Any) -> Any:
    n = len(a)
    if n == 1:
        return a[0, 0]
    if n > 3 or is_complex(a):
        return _pivot_product(a)
    if n == 2:
        found, least = _minor(a[0, 0], a[0, 1], a[1, 0], a[1, 1]), -1
    else:
        (x, y, z), (x1, y1, z1), (x2, y2, z2) = a
        found = x * _minor(y1, z1, y2, z2) + y * _minor(z1, x1, z2, x2) + z * _minor(x1, y1, x2, y2)
        least = np.finfo(a.dtype).tiny * (abs(x) + abs(y) + abs(z))
    if not least <= abs(found) < math.inf:  # a product may have left the range of floats
        found = _pivot_product(a)
    return found


def cofactors(a: Any) -> Any:
    """Of up to three rows."""
    if len(a) == 1:
        return identity(1, a)
    if len(a) == 2:
        return np.array(((a[1, 1], -a[1, 0]), (-a[0, 1], a[0, 0])))
    others = (1, 2), (2, 0), (0, 1)
    return np.array([[a[i, k] * a[j, m] - a[i, m] * a[j, k] for k, m in others] for i, j in others])


def _regular_tangent(args: Any, det: Any, tangents: Any) -> Any:
    return det * np.sum(try_inv(args[0])[0].T * tangents[0])


def _complete_pivots(a: Any, count: int) -> Any:
    """Orders of the rows and the columns that put the largest pivots first, their sign, and the last such pivot."""
    n, sign, best = len(a), 1, real_type(a)(0)
    rows, columns = np.arange(n)[:, None], np.arange(n)[:, None]
    for k in range(count):
        best, row, column = real_type(a)(0), k, k
        for i in range(k, n):
            for j in range(k, n):
                best, row, column = (size(a[i, j]), i, j) if size(a[i, j]) > best else (best, row, column)
        sign = sign if (row == k) == (column == k) else -sign
        for i in range(k + 1, n):
            for chosen, lines, order in unroll(((row, a, rows), (column, a.T, columns))):
                swap_rows_if(i == chosen, lines, k, i)
                swap_rows_if(i == chosen, order, k, i)
        for i in range(k + 1, n):
            factor = a[i, k] / a[k, k]
            for j in range(k + 1, n):
                a[i, j] -= factor * a[k, j]
    return rows[:, 0], columns[:, 0], sign, best


def _reordered(a: Any, rows: Any, columns: Any) -> Any:
    b = np.empty(a.shape, a.dtype)
    for i in span(a, len(a)):
        for j in span(a, len(a)):
            b[i, j] = a[rows[i], columns[j]]
    return b


def _det_tangent(args: Any, result: Any, tangents: Any) -> Any:
    """The determinant is that of a regular block times that of its 3x3 Schur complement, which needs no division.

    If there is no such block, the rank is short by four or more, and the first three derivatives are zero.
    The fourth is then a fault.
    """
    (a,), (da,), m = args, tangents, len(args[0]) - 3
    if m <= 0:
        return np.sum(cofactors(a) * da)
    rows, columns, sign, pivot = _complete_pivots(stop_gradient(a), m)
    b, db = _reordered(a, rows, columns), _reordered(da, rows, columns)
    block = np.where(pivot > 0, b[:m, :m], identity(m, a))
    inverse, solved = try_inv(block)[0], try_solve(block, b[:m, m:])[0]
    rest = b[m:, m:] - b[m:, :m] @ solved
    moved = db[:, m:] - db[:, :m] @ solved
    d_rest, minors = moved[m:] - b[m:, :m] @ inverse @ moved[:m], cofactors(rest)
    change = (minors[0] @ rest[0]) * np.sum(inverse.T * db[:m, :m]) + np.sum(minors * d_rest)
    return (sign if pivot > 0 else 0) * _regular_det(block) * change + _ruled_zero(a, pivot > 0) * da[0, 0]


def _zero(a: Any, ok: Any) -> Any:
    """Its first two derivatives are zero too, and its third is a fault unless `ok`."""
    return a.dtype.type(0)


def _zero_tangent(args: Any, zero: Any, tangents: Any) -> Any:
    return _ruled_slope(*args) * tangents[0][0, 0]


def _slope(a: Any, ok: Any) -> Any:
    return a.dtype.type(0)


def _slope_tangent(args: Any, zero: Any, tangents: Any) -> Any:
    return differentiable_if(zero, args[1], _TOO_SINGULAR) * tangents[0][0, 0]


_ruled_zero = with_tangent(_zero, _zero_tangent)
_ruled_slope = with_tangent(_slope, _slope_tangent)
det = with_tangent(_det, _det_tangent)
_regular_det = with_tangent(_pivot_product, _regular_tangent)
_ruled_slogdet = with_tangent(_slogdet, _slogdet_tangent)


def slogdet(a: Any) -> Any:
    return SlogdetResult(*_ruled_slogdet(a))


registry.define(globals(), "linalg.")

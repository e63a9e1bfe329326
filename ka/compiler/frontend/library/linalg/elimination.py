"""Gaussian elimination with partial pivoting: `solve` and `inv`."""

from __future__ import annotations

from typing import Any

from ka.compiler.frontend import registry
from ka.compiler.frontend.library.linalg.support import epsilon, identity, real_type, require, size, span, swap_rows_if
from ka.compiler.frontend.library.tangent_rules import with_tangent
from ka.matrices import SINGULAR


def eliminate(a: Any, b: Any = None) -> Any:
    """Overwrite `a` with its LU factors, and treat the rows of `b` alike.

    Says whether the rows were exchanged an odd number of times, and whether each pivot is more than rounding error.
    """
    n, is_odd, is_regular = len(a), False, True
    for k in span(a, n):
        for i in span(a, k + 1, n):
            swaps = size(a[i, k]) > size(a[k, k])
            is_odd ^= swaps
            swap_rows_if(swaps, a, k, i)
            if b is not None:
                swap_rows_if(swaps, b, k, i)
        pivot, subtracted = a[k, k], real_type(a)(0)
        for j in span(a, k):
            subtracted += size(a[k, j] * a[j, k])
        is_regular &= not ((pivot == 0) | (size(pivot) < epsilon(a) * subtracted))
        divisor = 1 if pivot == 0 else pivot
        for i in span(a, k + 1, n):
            a[i, k] = factor = a[i, k] / divisor
            for j in span(a, k + 1, n):
                a[i, j] -= factor * a[k, j]
            if b is not None:
                for j in span(b, b.shape[1]):
                    b[i, j] -= factor * b[k, j]
    return is_odd, is_regular


def _solve(a: Any, b: Any, divides: bool = True) -> Any:
    n, is_regular = len(a), eliminate(a, b)[1]
    for i in span(a, n - 1, -1, -1):
        reciprocal = 1 / a[i, i]
        for j in span(b, b.shape[1]):
            rest = b[i, j]
            for k in span(a, i + 1, n):
                rest -= a[i, k] * b[k, j]
            b[i, j] = rest / a[i, i] if divides else rest * reciprocal
    return b, is_regular


def _inv(a: Any) -> Any:
    return _solve(a, identity(len(a), a), False)  # where a reciprocal overflows, so does the inverse


def _inv_tangent(args: Any, result: Any, tangents: Any) -> Any:
    return -(result[0] @ tangents[0] @ result[0]), None


def _solve_tangent(args: Any, result: Any, tangents: Any) -> Any:
    return try_inv(args[0])[0] @ (tangents[1] - tangents[0] @ result[0]), None


try_inv = with_tangent(_inv, _inv_tangent)
try_solve = with_tangent(_solve, _solve_tangent)


def inv(a: Any) -> Any:
    x, is_regular = try_inv(a)
    require(is_regular, SINGULAR["inv"])
    return x


def solve(a: Any, b: Any) -> Any:
    x, is_regular = try_solve(a, b[:, None] if b.ndim == 1 else b)
    require(is_regular, SINGULAR["solve"])
    return x[:, 0] if b.ndim == 1 else x


registry.define(globals(), "linalg.")

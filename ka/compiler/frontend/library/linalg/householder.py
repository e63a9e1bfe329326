"""The QR factorisation by Householder reflections, with LAPACK's signs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ka.compiler.frontend import registry
from ka.compiler.frontend.library.linalg.elimination import try_inv
from ka.compiler.frontend.library.linalg.support import (
    conjugated,
    dagger,
    epsilon,
    is_complex,
    powers_of_two,
    real_type,
    size,
    span,
    squared,
)
from ka.compiler.frontend.library.tangent_rules import differentiable_if, with_tangent
from ka.matrices import QRResult


def _make_reflection(a: Any, k: Any) -> Any:
    """Clear column `k` below the diagonal, where the vector is left. Its first element is 1. Gives its weight."""
    head, largest = a[k, k], real_type(a)(0)
    for i in span(a, k + 1, len(a)):
        largest = max(largest, size(a[i, k]))
    if largest == 0 and head.imag == 0:
        return a.dtype.type(0)
    unit, scale = powers_of_two(max(largest, size(head)))
    head *= scale
    total = squared(head)
    for i in span(a, k + 1, len(a)):
        total += squared(a[i, k] * scale)
    image = -math.copysign(math.sqrt(total), head.real)
    a[k, k], reciprocal = image * unit, 1 / (head - image)
    for i in span(a, k + 1, len(a)):
        a[i, k] = a[i, k] * scale * reciprocal
    return (image - head) / image


def _reflect(target: Any, first: Any, a: Any, k: Any, weight: Any) -> None:
    """The columns of `target` from the `first` on."""
    for j in span(target, first, target.shape[1]):
        along = target[k, j]
        for i in span(a, k + 1, len(a)):
            along += conjugated(a[i, k]) * target[i, j]
        along *= weight
        target[k, j] -= along
        for i in span(a, k + 1, len(a)):
            target[i, j] -= a[i, k] * along


def factorise(a: Any, columns: int) -> Any:
    """That many columns of Q. R is left in the upper triangle of `a`."""
    count = min(a.shape) if is_complex(a) else min(len(a) - 1, a.shape[1])
    weights, q = np.zeros(min(a.shape), a.dtype), np.eye(len(a), columns, dtype=a.dtype)
    for k in span(a, count):
        weights[k] = _make_reflection(a, k)
        _reflect(a, k + 1, a, k, conjugated(weights[k]))
    for k in span(a, count - 1, -1, -1):
        _reflect(q, k, a, k, weights[k])
    return q


def with_complement(q: Any, change: Any, is_regular: Any, problem: str) -> Any:
    """The tangent of all the orthonormal columns `q`, from the `change` of the first ones."""
    n = change.shape[1]
    if n == q.shape[1]:
        return change
    is_fixed = q.shape[1] == n + 1 and not is_complex(q)
    rest = differentiable_if(-(q[:, :n] @ (dagger(change) @ q[:, n:])), is_regular & is_fixed, problem)
    return np.concatenate((change, rest), 1)


def _qr(a: Any, columns: int) -> Any:
    q = factorise(a, columns)
    return q, np.triu(a[: min(a.shape)])


def _qr_tangent(args: Any, result: Any, tangents: Any) -> Any:
    (whole, r), da = result, tangents[0]
    n, is_regular = len(r), True
    for k in span(r, n):
        is_regular &= not abs(r[k, k]) <= epsilon(r) * np.sum(size(r[:, k]))
    q, moved = whole[:, :n], da[:, :n] @ try_inv(r[:, :n])[0]
    inside = dagger(q) @ moved
    turn = np.tril(inside, -1)
    turn = turn - dagger(turn)
    if is_complex(q):
        turn += 1j * np.diag(np.diag(inside).imag)
    problem = "np.linalg.qr has no derivative where the leading columns are dependent. Leave such a column out"
    dq = q @ turn if len(q) == n else moved - q @ (inside - turn)
    dq, dr = differentiable_if((dq, np.triu(dagger(q) @ da - turn @ r)), is_regular, problem)
    problem = "the last columns of a complete np.linalg.qr are not unique, and have no derivative. Use mode='reduced'"
    return with_complement(whole, dq, is_regular, problem), dr


_ruled_qr = with_tangent(_qr, _qr_tangent)


def qr(a: Any, mode: str) -> Any:
    q, r = _ruled_qr(a, len(a) if mode == "complete" else min(a.shape))
    if len(r) < q.shape[1]:
        r = np.concatenate((r, np.zeros((len(a) - len(r), a.shape[1]), a.dtype)))
    return r if mode == "r" else QRResult(q, r)


registry.define(globals(), "linalg.")

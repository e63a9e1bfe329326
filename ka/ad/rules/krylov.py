"""Conjugate gradients, BiCGSTAB and GMRES on lists of arrays. Complex numbers count as pairs of real ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ka import array as xp
from ka.ad.rules.operators import LinearOperator, Vector, zeros_like
from ka.ad.tracing.external import Peers
from ka.memory.arrays import Array

_STEPS_A_READ = 8  # on a device, which a read makes idle. A step changes nothing once the residual is small enough
_DIVERGED = 1e16  # times the least squared residual
_WHOLE_BASIS, _BASIS = 500, 40  # GMRES solves a system up to the first size in one cycle


class VectorSpace(NamedTuple):
    """All that a step uses, in a form that `ka.jit` takes as an argument."""

    matvec: LinearOperator
    preconditioner: LinearOperator | None
    peers: Peers | None

    def total(self, share: Any) -> Any:
        return share if self.peers is None else self.peers.total(share)

    def dot(self, a: Vector, b: Vector) -> Any:
        first, *rest = [xp.sum((xp.conj(x) * y).real if x.dtype.kind == "c" else x * y) for x, y in zip(a, b)]
        return self.total(sum(rest, first))

    def norm(self, a: Vector) -> float:
        return math.sqrt(float(self.dot(a, a)))

    def eased(self, r: Vector) -> Vector:
        if self.preconditioner is None:
            return r
        return [z.astype(x.dtype, copy=False) for z, x in zip(self.preconditioner(r), r)]


def added(a: Vector, factor: Any, b: Vector) -> tuple[Array, ...]:
    """`a + factor * b`, in the dtypes of `a`."""
    return tuple([(x + factor * y).astype(x.dtype, copy=False) for x, y in zip(a, b)])


def taken(a: Vector, factor: Any, b: Vector) -> tuple[Array, ...]:
    """`a - factor * b`, with no launch to negate the factor."""
    return tuple([(x - factor * y).astype(x.dtype, copy=False) for x, y in zip(a, b)])


def _quotient(a: Any, b: Any, squares: Any, enough: Any) -> Any:
    return a / b if b != 0 and squares > enough else a - a


def _cg_step(space: VectorSpace, enough: float, squares: Any, x: Vector, r: Vector, p: Vector, last: Any) -> Any:
    z = space.eased(r)
    rho = squares if z is r else space.dot(r, z)
    p = added(z, xp.map(_quotient, rho, last, squares, enough), p)
    q = space.matvec(p)
    alpha = xp.map(_quotient, rho, space.dot(p, q), squares, enough)
    r = taken(r, alpha, q)
    return space.dot(r, r), added(x, alpha, p), r, p, rho


def _bicgstab_step(space: VectorSpace, enough: float, squares: Any, x: Vector, r: Vector, *rest: Any) -> Any:
    p, last, shadow = rest  # `last` is the last step's rho * omega / alpha
    rho = space.dot(shadow, r)
    p = added(r, xp.map(_quotient, rho, last, squares, enough), p)
    v = space.matvec(y := space.eased(p))
    slope = space.dot(shadow, v)
    alpha = xp.map(_quotient, rho, slope, squares, enough)
    s = taken(r, alpha, v)
    t = space.matvec(z := space.eased(s))
    omega = xp.map(_quotient, space.dot(t, s), space.dot(t, t), squares, enough)
    r = taken(s, omega, t)
    return space.dot(r, r), added(added(x, alpha, y), omega, z), r, taken(p, omega, v), slope * omega, shadow


class KrylovSolver:
    """Each method gives its best answer for a target on the residual's norm, and the caller checks it."""

    def __init__(self, space: VectorSpace, like: Vector, compiled: Callable[[Any], Any], limit: int | None) -> None:
        self._space, self._compiled = space, compiled
        self._size = int(space.total(sum(x.size * (1 + (x.dtype.kind == "c")) for x in like)))
        self._stride = 1 if like[0].backend.device.is_host or space.peers or limit else _STEPS_A_READ
        self._limit = math.inf if limit is None else limit
        self.iterations = 0

    @property
    def is_spent(self) -> bool:
        return self.iterations >= self._limit

    def conjugate_gradients(self, b: Vector, target: float) -> Vector:
        return self._iterate(_cg_step, b, target)

    def bicgstab(self, b: Vector, target: float) -> Vector:
        return self._iterate(_bicgstab_step, b, target, tuple([x.copy() for x in b]))

    def _iterate(self, step: Callable[..., Any], b: Vector, target: float, *rest: Any) -> Vector:
        space, step, squares = self._space, self._compiled(step), self._space.dot(b, b)
        state: Any = squares, zeros_like(b), tuple(b), zeros_like(b), xp.zeros_like(squares), *rest
        now = least = milestone = float(squares)
        best, waited, patience = state[1], 0, min(10 * self._size + 200, 20_000)
        while now > target**2 and waited < patience and not self.is_spent:
            for _ in range(self._stride):
                state = step(space, target**2, *state)
            self.iterations += self._stride
            before, now = now, float(state[0])
            if now == before or not now < _DIVERGED * least:  # it has broken down
                break
            if now < least:
                best, least = state[1], now
            waited, milestone = (0, now) if now < 0.9 * milestone else (waited + self._stride, milestone)
        return tuple(best)

    def gmres(self, b: Vector, target: float) -> Vector:
        """One cycle, with the preconditioner on the right."""
        space = self._space
        room = self._size if self._size <= _WHOLE_BASIS else _BASIS
        bases = [x.backend.empty((room, x.size), x.dtype) for x in b]
        triangle, rotations, sides = np.zeros((room, room)), list[tuple[float, float]](), [norm := space.norm(b)]

        def combined(weights: Any) -> list[Array]:
            rows = [each.backend.asarray(weights, each.dtype) @ each[: len(weights)] for each in bases]
            return [row.reshape(x.shape) for row, x in zip(rows, b)]

        def components(w: Vector, count: int) -> Any:
            parts = [(each[:count] @ xp.conj(x).reshape(-1)).real.numpy() for each, x in zip(bases, w)]
            return space.total(np.sum(parts, axis=0, dtype=float))

        w = b
        while (k := len(rotations)) < room and abs(sides[-1]) > target and norm > 0 and not self.is_spent:
            v = [x / norm for x in w]
            for basis, x in zip(bases, v):
                basis[k] = x.reshape(-1)
            w, column = space.matvec(space.eased(v)), np.zeros(k + 1)
            self.iterations += 1
            for _ in range(2):  # the second pass takes out what rounding left
                column += (weights := components(w, k + 1))
                w = added(w, -1, combined(weights))
            norm = space.norm(w)
            for n, (cos, sin) in enumerate(rotations):
                column[n : n + 2] = cos * column[n] + sin * column[n + 1], cos * column[n + 1] - sin * column[n]
            if not 0 < (length := math.hypot(column[k], norm)) < math.inf:
                break
            rotations.append((column[k] / length, norm / length))
            triangle[:k, k], triangle[k, k] = column[:k], length
            sides[k:] = sides[k] * rotations[k][0], -sides[k] * rotations[k][1]
        if not (k := len(rotations)):
            return zeros_like(b)
        return space.eased(combined(np.linalg.lstsq(triangle[:k, :k], np.array(sides[:k]), rcond=None)[0]))

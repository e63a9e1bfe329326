"""Decompositions of stacks of matrices, which have three axes and a type that LAPACK takes, with their derivatives.

A rule gives its tangents one at a time, so that a reverse pass which needs only values never asks for the vectors'.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ka.array import creation, elementwise, mapping, reductions
from ka.array.operands import kernel_of, stretched
from ka.array.products import multiply
from ka.errors import DifferentiationError
from ka.language import global_id
from ka.launch.routines import Routine, call
from ka.memory.arrays import Array
from ka.memory.geometry import Ints
from ka.memory.views import view_of
from ka.tracebacks import calling_line


@dataclass(frozen=True)
class _MatrixRoutine(Routine):
    may_fail = True

    def __call__(self, inputs: Sequence[Array], *outputs: tuple[Ints, Any]) -> list[Array]:
        """Each output is given by the shape of one matrix's, and its type."""
        backend, stacked = inputs[0].backend, [((len(inputs[0]), *shape), dtype) for shape, dtype in outputs]
        if not all(x.size for x in inputs):
            return [_identities(backend, shape, dtype) for shape, dtype in stacked]
        return call(self, inputs if backend.device.is_host else list(map(mapping.contiguous, inputs)), *stacked)


def _identities(backend: Any, shape: Ints, dtype: Any) -> Array:
    """What any decomposition of an empty matrix gives."""
    if len(shape) < 3 or 0 in shape:
        zeros: Array = backend.zeros(shape, dtype)
        return zeros
    return stretched(creation.eye(shape[1], shape[2], dtype=dtype, device=backend), shape).copy()


def _real(x: Array) -> Any:
    return np.finfo(x.dtype).dtype


def conjugate_transpose(x: Array) -> Array:
    flipped: Array = (x.conj() if x.dtype.kind == "c" else x).mT
    return flipped


def diagonals(x: Array) -> Array:
    """A view, along the last axis."""
    return view_of(x, 0, (*x.shape[:-2], min(x.shape[-2:])), (*x.strides[:-2], sum(x.strides[-2:])))


def _chain(first: Array, *factors: Array) -> Any:
    for factor in factors:
        first = multiply(first, factor, True)
    return first


def _inner(a: Array, b: Array) -> Any:
    return reductions.sum(a * b, axis=(1, 2))


def _keep_lower_half(target: Any, source: Any) -> None:
    n, row, column = global_id()
    element = source[n, row, column]
    target[n, row, column] = element if row > column else element / 2 if row == column else target.dtype.type(0)


def _lower_half(x: Array) -> Any:
    """The lower triangle, with half of the diagonal."""
    kernel_of(_keep_lower_half)(half := x.backend.empty(x.shape, x.dtype), x, ndrange=x.shape)
    return half


def _plus_mirror(x: Array) -> Any:
    return x + conjugate_transpose(x)


def _divide_by_gaps(target: Any, source: Any, values: Any) -> None:
    n, row, column = global_id()
    gap = values[n, column] - values[n, row]
    target[n, row, column] = source[n, row, column] / gap if row != column else target.dtype.type(0)


def _over_gaps(x: Array, values: Array) -> Any:
    kernel_of(_divide_by_gaps)(result := x.backend.empty(x.shape, x.dtype), x, values, ndrange=x.shape)
    return result


@dataclass(frozen=True)
class _Distinct(_MatrixRoutine):
    """Raises at a repeated value."""

    name = "distinct"
    of: str
    with_zero: bool

    def check(self, values: Array) -> None:
        self([values], ((), np.int32))


def _refuse_full(name: str, remedy: str) -> DifferentiationError:
    message = f"the vectors that complete the basis in this {name} are not unique, so they have no derivative."
    return DifferentiationError(f"{message} Pass {remedy}.", calling_line())


class _Solve(_MatrixRoutine):
    name, needed = "solve", (0, 2)

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> list[Array]:
        (a, _, x), (da, db) = operands, tangents
        return [solve(a, db if da is None else -_chain(da, x) if db is None else db - _chain(da, x))]

    def adjoints(self, operands: Sequence[Any], adjoints: Sequence[Any], varied: Sequence[int]) -> list[Array]:
        share = solve(operands[0].mT, adjoints[0])
        return [share if n else _chain(-share, operands[2].mT) for n in varied]


def solve(a: Array, b: Array) -> Array:
    return _Solve()([a, b], (b.shape[1:], a.dtype))[0]


def inverse(a: Array) -> Array:
    return solve(a, stretched(creation.eye(a.shape[1], dtype=a.dtype, device=a.backend), a.shape))


class _Determinant(_MatrixRoutine):
    name, needed = "det", (0,)

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> list[Array]:
        return [_inner(_cofactors(operands[0]), tangents[0])]

    def adjoints(self, operands: Sequence[Any], adjoints: Sequence[Any], varied: Sequence[int]) -> list[Array]:
        cofactors = _cofactors(a := operands[0]).reshape(len(a), 1, -1)
        return [_chain(adjoints[0].reshape(-1, 1, 1), cofactors).reshape(a.shape)]


def determinant(a: Array) -> Array:
    return _Determinant()([a], ((), a.dtype))[0] if a.size else a.backend.ones(len(a), a.dtype)


class _Cofactors(_MatrixRoutine):
    name, needed = "cofactors", (0, 1)

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> list[Array]:
        cofactors, change = operands[1], solve(operands[0], tangents[0])
        return [reductions.sum(diagonals(change), axis=1)[:, None, None] * cofactors - _chain(cofactors, change.mT)]


def _cofactors(a: Array) -> Array:
    return _Cofactors()([a], (a.shape[1:], a.dtype))[0]


class _LogDeterminant(_MatrixRoutine):
    name, needed = "slogdet", (0, 2)

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> Iterator[Array | None]:
        change = _inner(inverse(operands[0]).mT, tangents[0])
        yield change.real
        yield 1j * change.imag * operands[2] if change.dtype.kind == "c" else None


def log_determinant(a: Array) -> list[Array]:
    """The logarithm of its size, and its sign."""
    logarithm, sign = _LogDeterminant()([a], ((), _real(a)), ((), a.dtype))
    return [logarithm, sign if a.size else sign + 1]


class _Cholesky(_MatrixRoutine):
    name, needed = "cholesky", (1,)

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> list[Array]:
        factor, change = operands[1], _plus_mirror(_lower_half(tangents[0]))
        return [_chain(factor, _lower_half(solve(factor, conjugate_transpose(solve(factor, change)))))]


def cholesky(a: Array) -> Array:
    """From the lower triangle. A GPU's library leaves the other as it was."""
    (factor,) = _Cholesky()([a], (a.shape[1:], a.dtype))
    return factor if a.backend.device.is_host else creation.tril(factor)


def _in_basis(vectors: Array, tangent: Array) -> Any:
    return _chain(conjugate_transpose(vectors), _plus_mirror(_lower_half(tangent)), vectors)


class _Eigh(_MatrixRoutine):
    name, needed = "eigh", (1, 2)

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> Iterator[Array]:
        _, values, vectors = operands
        change = _in_basis(vectors, tangents[0])
        yield diagonals(change).real
        _Distinct("eigh", False).check(values)
        yield _chain(vectors, _over_gaps(change, values))


def eigh(a: Array) -> list[Array]:
    """From the lower triangle."""
    return _Eigh()([a], (a.shape[1:2], _real(a)), (a.shape[1:], a.dtype))


class _Eigenvalues(_MatrixRoutine):
    name, needed = "eigvalsh", (0,)

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> list[Array]:
        return [diagonals(_in_basis(eigh(operands[0])[1], tangents[0])).real]


def eigenvalues(a: Array) -> Array:
    return _Eigenvalues()([a], (a.shape[1:2], _real(a)))[0]


@dataclass(frozen=True)
class _Qr(_MatrixRoutine):
    name, needed = "qr", (1, 2)
    is_full: bool

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> list[Array]:
        if self.is_full:
            raise _refuse_full("qr", 'mode="reduced"')
        (_, q, raw), (da,) = operands, tangents
        r, back, rank = creation.triu(raw), conjugate_transpose(q), raw.shape[1]
        moved = solve(r[:, :, :rank].mT, da[:, :, :rank].mT).mT
        within = _chain(back, moved)
        turn = (half := _lower_half(within)) - conjugate_transpose(half)
        return [moved + _chain(q, turn - within), creation.triu(_chain(back, da) - _chain(turn, r))]


def qr(a: Array, is_full: bool) -> list[Array]:
    _, rows, columns = a.shape
    inner = rows if is_full else min(rows, columns)
    q, r = _Qr(inner > columns)([a], ((rows, inner), a.dtype), ((inner, columns), a.dtype))
    return [q, r if a.backend.device.is_host else creation.triu(r)]


@dataclass(frozen=True)
class _Svd(_MatrixRoutine):
    name, needed = "svd", (1, 2, 3)
    is_full: bool

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> Iterator[Array]:
        (_, s, u, vh), (da,) = operands, tangents
        (_, rows, columns), rank, is_complex = da.shape, s.shape[1], da.dtype.kind == "c"
        u, v, across = u[:, :, :rank], conjugate_transpose(vh[:, :rank]), s[:, None]
        change = _chain(conjugate_transpose(u), da, v)
        yield diagonals(change).real
        if self.is_full:
            raise _refuse_full("svd", "full_matrices=False, or use svdvals")
        _Distinct("svd", is_complex or rows != columns).check(s)
        # It divides by the gaps between squares in two steps. The diagonal is dropped, but must not be zero.
        sums = across + s[:, :, None] + creation.eye(rank, dtype=s.dtype, device=s.backend)
        left, right = [_over_gaps(_plus_mirror(change * each) / sums, s) for each in (across, s[:, :, None])]
        du, dv = _chain(u, left), _chain(v, right)
        if is_complex:
            du = du + u * (1j * diagonals(change).imag / s)[:, None]
        if rows > columns:
            du = du + (_chain(da, v) - _chain(u, change)) / across
        if rows < columns:
            dv = dv + (_chain(conjugate_transpose(da), u) - _chain(v, conjugate_transpose(change))) / across
        yield du
        yield conjugate_transpose(dv)


def svd(a: Array, is_full: bool) -> list[Array]:
    """The values, and then the two bases."""
    (_, rows, columns), rank = a.shape, min(a.shape[1:])
    shapes = ((rows, rows), (columns, columns)) if is_full else ((rows, rank), (rank, columns))
    return _Svd(is_full and rows != columns)([a], ((rank,), _real(a)), *[(shape, a.dtype) for shape in shapes])


class _SingularValues(_MatrixRoutine):
    name, needed = "svdvals", (0,)

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> list[Array]:
        _, u, vh = svd(operands[0], False)
        return [diagonals(_chain(conjugate_transpose(u), tangents[0], conjugate_transpose(vh))).real]


def singular_values(a: Array) -> Array:
    return _SingularValues()([a], ((min(a.shape[1:]),), _real(a)))[0]


def _across_the_cut(a: Array, da: Array, tolerances: Array) -> Any:
    """What the tangent of `pinv` gains if the singular values that it drops are not zero."""
    s, u, vh = svd(a, False)
    is_kept, column, row = s > s[:, :1] * tolerances[:, None], s[:, :, None], s[:, None]
    is_across = is_kept[:, :, None] != is_kept[:, None]
    high = elementwise.where(is_across, elementwise.maximum(column, row), 1)
    ratio = elementwise.where(is_across, elementwise.minimum(column, row), 0) / high
    back, v = conjugate_transpose(u), conjugate_transpose(vh)
    change = _chain(back, da, v) / high
    return _chain(v, (change + ratio * conjugate_transpose(change)) * (ratio / (1 - ratio * ratio) / high), back)


class _PseudoInverse(_MatrixRoutine):
    name, needed = "pinv", (0, 1, 2)

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> list[Array | None]:
        """Golub and Pereyra's, for a matrix that keeps its rank."""
        (a, _, p), (da, _) = operands, tangents
        if da is None:
            return [None]
        back, mirrored = conjugate_transpose(p), conjugate_transpose(da)
        left, right = _chain(p, back, mirrored), _chain(mirrored, _chain(back, p))
        return [left + right - _chain(_chain(left, a) + _chain(p, da), p) - _chain(p, a, right)]


class _TruncatedInverse(_PseudoInverse):
    """For a tolerance that may drop more than rounding errors."""

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> list[Array | None]:
        (tangent,) = super().tangents(operands, tangents)
        return [None if tangent is None else tangent + _across_the_cut(operands[0], tangents[0], operands[1])]


def pseudo_inverse(a: Array, tolerances: Array, may_truncate: bool) -> Array:
    routine = _TruncatedInverse() if may_truncate else _PseudoInverse()
    return routine([a, tolerances], (a.shape[:0:-1], a.dtype))[0]

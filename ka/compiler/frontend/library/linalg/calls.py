"""The arguments of each function: their shapes, dtypes and options, and stacks of matrices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ka import matrices
from ka.compiler.frontend import array_elements, arrays, kinds, registry, small_arrays
from ka.compiler.frontend.array_elements import Index, Shape, shape_of, sized
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.context import Keywords, Trace
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.library.linalg import (
    cholesky,
    determinants,
    eigenvalues,
    elimination,
    householder,
    matrix_function,
    polar,
    singular_values,
)
from ka.compiler.frontend.library.numpy_arrays.offering import flag_of, offer, taking_choices
from ka.compiler.frontend.storage import Made
from ka.ir import F64, const
from ka.reads import MISSING


def _operand(t: Trace, name: str, value: Any, is_square: bool = False, least_rank: int = 2) -> View:
    view = sized(t, small_arrays.as_array(t, value))
    shape = shape_of(t, view)
    if len(shape) < least_rank or 0 in shape or (is_square and shape[-1] != shape[-2]):
        wanted = "a square matrix" if is_square else "a matrix" if least_rank == 2 else "a vector or a matrix"
        t.refuse(f"{name} takes {wanted} with elements, or a stack of them, and this has the shape {shape}.")
    if view.kind.type.is_half:
        t.refuse(f"{name} does not take {view.kind}, as in NumPy. Convert it with .astype(np.float32).")
    # A rule reads its operands one by one, which compiles far faster from private memory if they are many.
    is_ready = view.kind.type.is_float and (isinstance(view.root, Made) or array_elements.is_unrolled(shape))
    return view if is_ready else array_elements.copy(t, view, view.kind if view.kind.type.is_float else Kind(F64))


def _stacked(t: Trace, function: Any, operands: list[tuple[View, int]], *options: Any) -> Any:
    """`function` of the last axes of each operand, which come with their number, in a loop over the others."""
    t.hints.writable.add(t.location)  # it fills arrays of zeros, which would else restart the trace
    batch = small_arrays.broadcast(t, [shape_of(t, view)[:-rank] for view, rank in operands])
    if not batch:
        return t.call(function, [*(view for view, _ in operands), *options])
    made: list[View] = []
    examples: list[Any] = []

    def part(view: View, rank: int, index: Index) -> View:
        own: Shape = shape_of(t, view)[: len(view.shape) - rank]
        chosen = [0 if extent == 1 else n for extent, n in zip(own, index[len(index) - len(own) :])]
        return arrays.restrict(t, view, [const(n) if type(n) is int else n for n in chosen] + [None] * rank)

    def put(index: Index) -> None:
        examples.append(result := t.call(function, [*(part(*operand, index) for operand in operands), *options]))
        members = [small_arrays.as_array(t, x) for x in (result if isinstance(result, tuple) else (result,))]
        made[:] = made or [
            arrays.allocate(t, array_elements.require_small(t, batch + shape_of(t, x)), x.kind) for x in members
        ]
        for whole, member in zip(made, members):
            small_arrays.assign(t, part(whole, len(member.shape), index), member)

    array_elements.for_each(t, batch, put, array_elements.MAX_UNROLLED_TERMS)
    return tuple.__new__(type(examples[0]), made) if isinstance(examples[0], tuple) else made[0]


def _of_square(name: str, function: Any, t: Trace, a: Any, *options: Any) -> Any:
    return _stacked(t, function, [(_operand(t, name, a, is_square=True), 2)], *options)


def _plain(name: str, function: Any) -> Callable[..., Any]:
    return lambda t, a: _of_square(f"np.linalg.{name}", function, t, a)


def _solve(t: Trace, a: Any, b: Any) -> Any:
    a, b = _operand(t, "np.linalg.solve", a, is_square=True), _operand(t, "np.linalg.solve", b, least_rank=1)
    shapes, rank, kind = (shape_of(t, a), shape_of(t, b)), min(len(b.shape), 2), kinds.promote(a.kind, b.kind)
    if shapes[0][-1] != shapes[1][-rank]:
        t.refuse(f"np.linalg.solve cannot take the shapes {shapes[0]} and {shapes[1]}. Give both as many rows.")
    a, b = (view if view.kind == kind else array_elements.copy(t, view, kind) for view in (a, b))
    return _stacked(t, elimination.solve, [(a, 2), (b, rank)])


def _cholesky(t: Trace, a: Any, /, *, upper: Any = False) -> Any:
    return _of_square("np.linalg.cholesky", cholesky.cholesky, t, a, flag_of(t, upper, "upper"))


def _qr(t: Trace, a: Any, mode: Any = "reduced") -> Any:
    if not isinstance(mode, str) or mode not in ("reduced", "complete", "r"):
        t.refuse("np.linalg.qr takes the mode 'reduced', 'complete' or 'r' in a kernel, as a compile-time string.")
    return _stacked(t, householder.qr, [(_operand(t, "np.linalg.qr", a), 2)], mode)


def _hermitian(name: str, function: Any, t: Trace, a: Any, UPLO: Any = "L") -> Any:
    if not isinstance(UPLO, str) or UPLO.upper() not in ("L", "U"):
        t.refuse(f"the UPLO of np.linalg.{name} must be 'L' or 'U', as a compile-time string.")
    return _of_square(f"np.linalg.{name}", function, t, a, UPLO.upper() == "U")


def _svdvals(t: Trace, x: Any, /) -> Any:
    return _stacked(t, singular_values.svdvals, [(_operand(t, "np.linalg.svdvals", x), 2)], False)


def _svd(t: Trace, a: Any, full_matrices: Any = True, compute_uv: Any = True, hermitian: Any = False) -> Any:
    is_hermitian, has_vectors = flag_of(t, hermitian, "hermitian"), flag_of(t, compute_uv, "compute_uv")
    if not (has_vectors or is_hermitian):
        return t.call(np.linalg.svdvals, [a])
    operands = [(_operand(t, "np.linalg.svd", a, is_square=is_hermitian), 2)]
    if not has_vectors:
        return _stacked(t, singular_values.svdvals, operands, True)
    return _stacked(t, singular_values.svd, operands, flag_of(t, full_matrices, "full_matrices"), is_hermitian)


def _polar(t: Trace, F: Any) -> Any:
    return _stacked(t, polar.polar, [(_operand(t, "ka.polar", F), 2)])


def _matrix_function(t: Trace, f: Any, A: Any) -> Any:
    return _of_square("ka.matrix_function", matrix_function.matrix_function, t, A, f)


_OWN: dict[Any, registry.Handler] = {matrices.polar: _polar, matrices.matrix_function: _matrix_function}


def _own_call(t: Trace, called: Any, function: Any, args: list[Any], keywords: Keywords) -> Any:
    return taking_choices(function, _OWN[function], False)(t, *args, **keywords) if function in _OWN else MISSING


offer("linalg.det", _plain("det", determinants.det))
offer("linalg.slogdet", _plain("slogdet", determinants.slogdet))
offer("linalg.inv", _plain("inv", elimination.inv))
offer("linalg.solve", _solve)
offer("linalg.cholesky", _cholesky)
offer("linalg.eigvalsh", partial(_hermitian, "eigvalsh", eigenvalues.eigvalsh))
offer("linalg.svdvals", _svdvals)
# NumPy does not answer for constants here, so that a matrix has the same vectors however it is given.
offer("linalg.qr", _qr, folds=False)
offer("linalg.eigh", partial(_hermitian, "eigh", eigenvalues.eigh), folds=False)
offer("linalg.svd", _svd, folds=False)
registry.decorators.append(_own_call)

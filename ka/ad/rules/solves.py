"""`ad.linear_solve`, which is differentiated implicitly: each derivative is one more solve."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ka import trees
from ka.ad.launches import raising_for_user
from ka.ad.rules import layouts
from ka.ad.rules.layouts import LeafForm
from ka.ad.rules.opaque import held, pull_back, push_forward, run_opaque
from ka.ad.rules.operators import UsersOperator, Vector, convert, probe, transposed, zeros_like
from ka.ad.rules.systems import LinearSystem, solved
from ka.array.operands import inexact
from ka.dtypes import category, result_type
from ka.errors import DifferentiationError
from ka.memory.arrays import Array
from ka.memory.backends import backend
from ka.program.primitives import Derivatives, Primitive, apply
from ka.tracebacks import calling_line


class _ImplicitSolve(LinearSystem, Primitive):
    """With `A x = b`, the tangent solves `A dx = db - dA x`."""

    __slots__ = ()

    is_static = False

    @property
    def is_collective(self) -> bool:  # type: ignore[override]
        return self.matvec.peers is not None

    def evaluate(self, operands: Sequence[Array]) -> list[Any]:
        return run_opaque(partial(solved, self), operands)

    def _product(self, arrays: Sequence[Array]) -> list[Array]:
        """`A x`, from `x` and the operands of `matvec`."""
        x, own, _ = self.parts(arrays)
        matvec = self.matvec.bound(own)
        return list(transposed(matvec, x) if self.is_transposed else matvec(x))

    def tangents(self, operands: Sequence[Array], results: Sequence[Any], tangents: Derivatives) -> Derivatives:
        (_, own, others), (db, varied, _) = self.parts(operands), self.parts(tangents)
        sides = [zero if each is None else each for each, zero in zip(db, zeros_like(results))]
        if self.is_collective or any(each is not None for each in varied):
            changes = push_forward(self._product, [*results, *own], [*[None] * len(results), *varied])[1]
            sides = [(side - change).astype(side.dtype, copy=False) for side, change in zip(sides, changes)]
        return apply(self, *sides, *own, *others)

    def kept(self, operands: Sequence[Array], results: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        _, own, others = self.parts(operands)
        return [*(results if self._needs_answer(wanted) else [None] * len(results)), *own, *others]

    def _needs_answer(self, wanted: Sequence[bool]) -> bool:
        return self.is_collective or any(self.parts(wanted)[1])

    def cotangents(self, kept: Sequence[Any], cotangents: Derivatives, wanted: Sequence[bool]) -> Derivatives:
        x, own, others = self.parts(kept)
        seeds = [each for each in cotangents if each is not None]
        sides = apply(_ImplicitSolve(*self._replace(is_transposed=not self.is_transposed)), *seeds, *own, *others)
        gradients: Derivatives = [None] * len(own)
        if self._needs_answer(wanted):
            varied = [*[False] * len(x), *self.parts(wanted)[1]]
            gradients = pull_back(self._product, [*x, *own], varied, [-each for each in sides])[len(x) :]
        return [*sides, *gradients, *[None] * len(others)]


def _unknowns(b: Any) -> tuple[Any, list[LeafForm], list[Array]]:
    """The layout of `b`, and its vector. A number or an array of integers within an object is no unknown."""
    loose = {*map(id, trees.loose_leaves(b))}
    home, forms, vector = layouts.home_of(trees.leaves(b)) or backend(), [], []

    def take(leaf: Any) -> Any:
        form = layouts.form_of(leaf)
        if form is None or (id(leaf) not in loose and form not in (LeafForm.ARRAY, LeafForm.NUMPY)):
            return leaf
        array = layouts.as_operand(leaf, home)
        if category(array.dtype) not in "fc" and id(leaf) not in loose:
            return leaf
        forms.append(form)
        vector.append(inexact(array))
        return LeafForm.ARRAY

    layout = trees.map_leaves(take, b)
    if not vector:
        raise DifferentiationError(f"b must be an array or a structure of arrays, not {b!r:.60}.")
    return layout, forms, vector


def _image(matvec: UsersOperator, like: Vector) -> list[Array]:
    return [each.copy() for each in matvec.bound(())(probe(like))]


def _converted(matvec: Any, layout: Any, b: list[Array]) -> tuple[UsersOperator, list[Array], list[Array]]:
    """With its operands, and `b` in the dtypes that it gives. An opaque one's operand shows later if it has changed."""
    while True:
        converted, operands, dtypes = convert("matvec", matvec, layout, zeros_like(b))
        if converted.transcript is None:
            operands = run_opaque(partial(_image, converted), b)
            dtypes = [each.dtype for each in operands]
        wider = [x.astype(result_type(x.dtype, dtype), copy=False) for x, dtype in zip(b, dtypes)]
        if all(map(operator.is_, wider, b)):
            return converted, operands, b
        b = wider


@raising_for_user
def linear_solve(
    matvec: Callable[[Any], Any],
    b: Any,
    solve: Callable[[Any, Any], Any] | None = None,
    transpose_solve: Callable[[Any, Any], Any] | None = None,
    symmetric: bool = False,
    tolerance: float = 1e-10,
    *,
    preconditioner: Callable[[Any], Any] | None = None,
    max_iterations: int | None = None,
) -> Any:
    """Solve `matvec(x) == b` for `x`. Each derivative is one more solve, so no iteration is taped.

    The answer is differentiable in `b`, and in the arrays and floats that `matvec` closes over.

    Args:
        matvec: a linear function that takes and returns a structure like `b`.
        b: the right-hand side, as an array or a structure of arrays.
        solve: a function `solve(matvec, b)` to use in place of ka's solvers.
        transpose_solve: the same for gradients, which give it the transposed `matvec`. The default is `solve` if
            `symmetric`, and otherwise ka's solvers.
        symmetric: True chooses conjugate gradients, and False BiCGSTAB. GMRES takes over if they stall.
        tolerance: the greatest norm of the residual, as a share of the norm of `b`. A larger one is a
            `DifferentiationError`, unless rounding explains it.
        preconditioner: a function from a residual to an estimate of its answer.
        max_iterations: a limit on the iterations. With none, the solver goes on for as long as the residual falls.
    """
    if not tolerance >= 0 or (max_iterations is not None and operator.index(max_iterations) < 1):
        raise DifferentiationError(
            f"tolerance must be >= 0 and max_iterations >= 1, not {tolerance} and {max_iterations}."
        )
    solve, transpose_solve = (
        solve and held(solve, "solve"),
        transpose_solve and held(transpose_solve, "transpose_solve"),
    )
    layout, forms, vector = _unknowns(b)
    converted, own, vector = _converted(matvec, layout, vector)
    eases, others = None, list[Array]()
    if preconditioner is not None:
        eases, others, _ = convert("preconditioner", preconditioner, layout, probe(vector))
    counts = range(len(vector)), range(len(vector), len(vector) + len(own))
    system = _ImplicitSolve(
        converted, eases, counts, solve, transpose_solve, bool(symmetric), tolerance, max_iterations, calling_line()
    )
    return layouts.fill(layout, map(layouts.in_form, forms, apply(system, *vector, *own, *others)))

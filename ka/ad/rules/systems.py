"""Solves one linear system on plain arrays, and checks the answer against the operator itself."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ka import array as xp
from ka.ad.rules import layouts
from ka.ad.rules.krylov import KrylovSolver, VectorSpace, added
from ka.ad.rules.operators import LinearOperator, UsersOperator, Vector, as_vector, probe, transposed, zeros_like
from ka.ad.tracing.tracer import sealing
from ka.dtypes import finfo
from ka.errors import DifferentiationError
from ka.location import Location
from ka.memory.arrays import Array

Method = Callable[[Vector, float], Vector]  # from a right-hand side and a target for the residual's norm


class LinearSystem(NamedTuple):
    """Its operands are `b`, those of `matvec`, and those of the preconditioner. See Note [Opaque functions]."""

    matvec: UsersOperator
    preconditioner: UsersOperator | None
    counts: tuple[range, range]  # the positions of the first two kinds
    solve: Any
    transpose_solve: Any
    is_symmetric: bool
    tolerance: float
    max_iterations: int | None
    place: Location | None
    is_transposed: bool = False

    def parts(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        first, second = (each.stop for each in self.counts)
        return list(operands[:first]), list(operands[first:second]), list(operands[second:])


def solved(system: LinearSystem, operands: Sequence[Array]) -> list[Array]:
    try:
        return [x.copy() for x in _Solution(system, operands).find()]
    except DifferentiationError as error:
        raise type(error)(error.message, error.location or system.place) from error.__cause__


def _unsealed(function: Callable[..., Any], *args: Any) -> Any:
    """Only the answer counts, so what finds it may use differentiated data."""
    with sealing(()):
        return function(*args)


class _Solution:
    def __init__(self, system: LinearSystem, operands: Sequence[Array]) -> None:
        self._system = system
        self._b, self._own, others = system.parts(operands)
        self._matvec = system.matvec.bound(self._own)
        eases = system.preconditioner
        self._eases = eases and (eases.bound(others) if eases.transcript else partial(_unsealed, eases.bound(())))
        self._space = VectorSpace(self._matvec, self._eases, system.matvec.find_peers(self._b))
        self._epsilon = max(float(finfo(x.dtype).eps) for x in self._b)

    def find(self) -> Vector:
        system, b = self._system, self._b
        image, self._gain = self._examine()
        largest = self._space.total(sum(float(xp.max(abs(x))) for x in b if x.size) + 0.0)
        if not largest:
            return zeros_like(b)
        if not largest < math.inf:
            raise DifferentiationError(
                f"{self._what} cannot converge: its right-hand side, and so its residual, is {largest}."
            )
        solve, is_turned = system.solve, system.is_transposed
        if is_turned and system.is_symmetric and self._is_symmetric(image):
            solve, is_turned = system.transpose_solve or solve, False
        elif is_turned:
            solve = system.transpose_solve
            eases = self._eases
            given = system.preconditioner
            if eases and given and given.transcript and not given.primitives:
                eases = partial(transposed, eases)
            matvec = partial(transposed, self._matvec) if system.matvec.transcript else _no_transpose
            self._space = self._space._replace(matvec=matvec, preconditioner=eases)
            if solve and matvec is _no_transpose:
                return self._checked_by_probe(self._by_user(solve, 1.0, b, 0.0), image)
        # Squares neither overflow nor underflow near 1, and a power of two changes no digit.
        exponent = min(max(math.frexp(largest)[1], -(limit := min(finfo(x.dtype).maxexp for x in b) - 2)), limit)
        scale = math.ldexp(1.0, exponent)
        krylov = KrylovSolver(self._space, b, partial(self._compiled, is_turned), system.max_iterations)
        methods: list[Method] = [partial(self._by_user, solve, scale)]
        if not solve:
            methods = [krylov.conjugate_gradients] * (system.is_symmetric and not is_turned)
            methods += [krylov.bicgstab] * (not methods) + [krylov.gmres]
        return [x * scale for x in self._refined([x / scale for x in b], methods, bool(solve), krylov)]

    @property
    def _what(self) -> str:
        return (
            "the transposed solve for the gradient of ad.linear_solve"
            if self._system.is_transposed
            else "ad.linear_solve"
        )

    def _compiled(self, is_turned: bool, step: Any) -> Any:
        """A step that calls the user's Python gains nothing from `ka.jit`."""
        operators = [each for each in (self._system.matvec, self._system.preconditioner) if each]
        transcripts = [each.transcript for each in operators if each.transcript and not each.primitives]
        if len(transcripts) < len(operators):
            return step
        return transcripts[0].jitted(step, is_turned, *transcripts[1:])

    def _examine(self) -> tuple[Vector, float]:
        """What `matvec` makes of the probe, and by how much that is longer."""
        space, start = self._space, probe(self._b)
        image = self._matvec(start)
        size = space.norm(image)
        excess = space.norm(added(self._matvec([-2 * x for x in start]), 2, image))
        if not size < math.inf:
            raise DifferentiationError(f"{self._what} cannot converge: matvec gives {size}, and so would the residual.")
        if excess > 100 * self._epsilon * size:
            raise DifferentiationError(
                "matvec is not linear: matvec(-2 * x) is not -2 * matvec(x). Move any part that does not depend on x, "
                "such as a boundary value, to b."
            )
        if self._system.matvec.transcript is None and self._own:
            if space.norm(added(image, -1, self._own)) > 100 * self._epsilon * size:
                raise DifferentiationError(
                    "matvec works on the host, so a derivative calls it again, but what it captures has changed since. "
                    "Give each solve a matvec with its own matrix, or write matvec with kernels and ka.array."
                )
        return image, size / (space.norm(start) or 1.0)

    def _is_symmetric(self, image: Vector) -> bool:
        """On its range, which leaves halos out. Taking the user's word could give a wrong gradient."""
        space, gain = self._space, self._gain or 1.0
        u = [x / gain for x in image]
        v = [x / gain for x in self._matvec(probe(u, 1000))]
        left, right = self._matvec(u), self._matvec(v)
        difference = float(space.dot([*map(xp.conj, left)], v) - space.dot([*map(xp.conj, u)], right))
        bound = space.norm(left) * space.norm(v) + space.norm(u) * space.norm(right)
        return abs(difference) <= max(10 * self._epsilon, min(self._system.tolerance, 1e-8)) * bound

    def _by_user(self, solve: Any, scale: float, b: Vector, target: float) -> Vector:
        layout, operator = self._system.matvec.layout, self._space.matvec
        given = layouts.fill(layout, [x * scale for x in b])
        found = _unsealed(solve, partial(_for_user, operator, layout, b), given)
        return [x / scale for x in as_vector("the result of solve", layout, b, found)]

    def _checked_by_probe(self, x: Vector, image: Vector) -> Vector:
        """With no transpose to multiply by, one component of the residual is all that can be had."""
        space, start = self._space, probe(self._b)
        residual = abs(float(space.dot([*map(xp.conj, x)], image) - space.dot([*map(xp.conj, self._b)], start)))
        size = space.norm(x) * space.norm(image) + space.norm(self._b) * space.norm(start)
        if not residual <= max(self._system.tolerance, self._epsilon ** (1 / 3)) * size:
            raise DifferentiationError(
                f"transpose_solve did not converge: its relative residual is at least {residual / size:.3g}. It must "
                "solve with the transpose of matvec."
            )
        return x

    def _refined(self, b: Vector, methods: Sequence[Method], is_users: bool, krylov: KrylovSolver) -> Vector:
        """Each method solves for the true residual again, for as long as that gains."""
        space, tolerance, epsilon = self._space, self._system.tolerance, self._epsilon
        x, r = zeros_like(b), b
        size = residual = space.norm(b)

        def is_rounding() -> bool:
            is_small = residual <= epsilon ** (1 / 3) * size and tolerance >= sys.float_info.epsilon
            return is_small and residual <= 4 * epsilon * self._gain * space.norm(x)

        for method in methods:
            gain = 0.0
            while gain < (0.9 if method == krylov.gmres else 0.5) and not krylov.is_spent:
                trial = added(x, 1, method(r, max(0.9 * tolerance * size, 4 * epsilon * residual)))
                left = added(b, -1, space.matvec(trial))
                gain = (norm := space.norm(left)) / residual
                if norm <= residual:
                    x, r, residual = trial, left, norm
                if residual <= tolerance * size or (tolerance < epsilon and is_rounding()):
                    return x
                # The user's solver of a singular system may leave out what no answer could match.
                if (
                    is_users
                    and gain <= 1
                    and space.norm(space.matvec(r)) <= max(tolerance, 4 * epsilon) * self._gain * size
                ):
                    return x
            if is_rounding():
                return x
        by = "with the given solver" if is_users else f"in {krylov.iterations} iterations"
        raise DifferentiationError(
            f"{self._what} did not converge {by}: the relative residual is {residual / size:.3g}, and the tolerance is "
            f"{tolerance:.3g}. Give a preconditioner or a larger tolerance. If the operator is singular, take its null "
            "space, such as the mean, out of both b and the answer."
        )


def _no_transpose(vector: Vector) -> Vector:
    raise DifferentiationError(
        "matvec works on the host, so ka cannot transpose it for a gradient. Make it with ad.linear, or give "
        "transpose_solve, or symmetric=True if it is."
    )


def _for_user(operator: LinearOperator, layout: Any, like: Vector, x: Any) -> Any:
    vector = [a.astype(b.dtype, copy=False) for a, b in zip(as_vector("the argument of matvec", layout, like, x), like)]
    return layouts.fill(layout, [each.copy() for each in operator(vector)])

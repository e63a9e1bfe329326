"""A second body for the interior of a row, where no index wraps or is clamped and no boundary test is true.

There `(i + 1) % n` is `i + 1`, so its loads are plain vectors, and `if i < n` needs no mask. The result's body is one
`versions` op: the interior's block, then the general one. Its `attr` lists the limits that the interior lies within.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ka.compiler.analysis.affine import Form
from ka.compiler.analysis.linear import ZERO
from ka.compiler.passes.dead_code import remove_dead_code
from ka.ir import BOOL, I64, Block, Kernel, Op, Param, Rewriter, Value, const
from ka_cpu.analysis.lanes import UNIT, Lanes, is_small, small_values

_FAR = 100  # a constant from here on is taken for the far end of a row


class InteriorLimit(NamedTuple):
    """`moving + margin <= fixed` if it is an upper one, else `moving - margin >= fixed`."""

    moving: Form
    fixed: Form
    margin: int
    is_upper: bool


def with_interior(kernel: Kernel, lanes: Lanes) -> Kernel:
    """Gives `kernel` itself if the interior is no simpler."""
    specialiser = _Specialiser(kernel, lanes)
    if not any(specialiser.guess(op) for op in kernel.body.walk()):
        return kernel
    interior = remove_dead_code(specialiser.run())
    body = Block()
    body.ops.append(Op("versions", (), attr=tuple(specialiser.limits), blocks=[interior.body, kernel.body]))
    return kernel.with_body(body)


class _Specialiser(Rewriter):
    def __init__(self, source: Kernel, lanes: Lanes) -> None:
        super().__init__(source)
        self.lanes = lanes
        self.small = small_values(source)
        self.limits: list[InteriorLimit] = []

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "if" and args[0] in (const(True, BOOL), const(False, BOOL)):
            return self.inline(op.blocks[args[0] is const(False, BOOL)])
        if not (guess := self.guess(op)):
            return self.copy(op, args)
        limits, outcome = guess
        self.limits += limits
        return [self.op("sub", *args) if outcome is None else self.new(outcome)]

    def _known_ahead(self, value: Value) -> Form | None:
        """Its form, if it can be computed before the body runs."""
        form = self.lanes.forms[value]
        is_simple = all(isinstance(term, Param) or (term.op and term in self.small) for term in form.terms)
        return form if is_simple else None

    def guess(self, op: Op) -> tuple[list[InteriorLimit], Value | None] | None:
        """Limits within which the op has a simple outcome, and that; None stands for the operands' difference."""
        if op.name not in ("mod", "min", "max", "lt", "le", "eq", "ne") or op.args[0].type is not I64:
            return None
        swapped = op.name != "mod" and self.lanes.is_uniform(op.args[0])
        value, bound = op.args[::-1] if swapped else op.args
        if self.lanes.stride(value) != UNIT or not self.lanes.is_uniform(bound):
            return None
        moving, fixed = self._known_ahead(value), self._known_ahead(bound)
        if not moving or not fixed or not all(isinstance(term, Param) for term in fixed.terms):
            return None
        if op.name == "mod":
            return self._guess_remainder(value, moving, fixed)
        if not is_small(moving, self.small):
            return None
        if op.name in ("min", "max"):
            return [InteriorLimit(moving, fixed, 0, op.name == "min")], value
        is_far = fixed.constant >= _FAR or any(factor > 0 for factor in fixed.terms.values())
        if op.name in ("eq", "ne"):
            return [InteriorLimit(moving, fixed, 1, is_far)], const(op.name == "ne", BOOL)
        holds = is_far != swapped
        return [InteriorLimit(moving, fixed, int(holds == (op.name == "lt")), is_far)], const(holds, BOOL)

    def _guess_remainder(
        self, value: Value, moving: Form, period: Form
    ) -> tuple[list[InteriorLimit], Value | None] | None:
        limits: list[InteriorLimit] = []
        outcome: Value | None = value
        if period.terms and period.terms.items() <= moving.terms.items():  # as in (i + n - 1) % n
            moving, outcome = moving - period, None
            limits.append(InteriorLimit(moving, -period + ((1 << 63) - 1), 0, True))
        if not is_small(moving, self.small) or not (period.terms or period.constant >= _FAR):
            return None
        return [*limits, InteriorLimit(moving, ZERO, 0, False), InteriorLimit(moving, period, 1, True)], outcome

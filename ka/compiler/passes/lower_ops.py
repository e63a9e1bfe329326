"""The last simplification: with derivatives done, markers go, halves are widened and branches may become selects."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ka.compiler.passes.convert_branches import convert_branch
from ka.compiler.passes.odd_rounding import round_to_odd
from ka.compiler.passes.ranges import RangeSimplifier
from ka.ir import BF16, BOOL, F32, Block, Const, Kernel, Memory, Op, Scope, Type, Value
from ka.ir.ops import ELEMENTWISE, GROUP_OPS, MARKERS


def lower_ops(kernel: Kernel) -> Kernel:
    return _Lowerer(kernel).run()


class _Lowerer(RangeSimplifier):
    def forwards(self, memory: Memory) -> bool:
        return super().forwards(memory) or (memory.scope is Scope.GLOBAL and not self.memory.has_collectives)

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if args and args[0].type.is_half and (op.name in GROUP_OPS or op.name == "assume_uniform"):
            self.memory.record(op)
            (wide,) = self.emit(op.name, [self.cast(args[0], F32), *args[1:]], [F32], attr=op.attr)
            return [self.cast(wide, args[0].type)]
        return super().rewrite(op, args)

    def compute(self, name: str, args: Sequence[Value], result: Type, attr: Any) -> Value:
        if name in MARKERS:
            return args[0]
        if name in ELEMENTWISE and args[0].type.is_half:
            wide = self.op(name, *[self.cast(arg, F32) for arg in args])
            return wide if result is BOOL else self.cast(wide, args[0].type)
        if name == "cast" and result is BF16 and args[0].type not in (F32, BF16):
            return self.cast(round_to_odd(self, args[0]), BF16)
        if name == "div" and isinstance(args[1], Const) and _has_exact_inverse(args[1]):
            return self.op("mul", args[0], 1 / args[1].value)
        return super().compute(name, args, result, attr)

    def finish_branch(self, condition: Value, then: Block, otherwise: Block) -> Sequence[Value]:
        emit_if = partial(super().finish_branch, condition, then, otherwise)
        return convert_branch(self, condition, then, otherwise, emit_if) if then.yields else emit_if()


def _has_exact_inverse(divisor: Const) -> bool:
    fraction, exponent = math.frexp(divisor.value)
    return abs(fraction) == 0.5 and abs(exponent) < 120

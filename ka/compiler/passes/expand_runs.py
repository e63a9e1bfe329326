"""Turns sums, extremes and scans over runs of items into broadcasts, so that every backend adds in one order.

Every item of the group takes part in each step. Inactive ones have been given the neutral value.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ka.ir import Builder, Const, Kernel, Op, Rewriter, Value
from ka.ir.hints import Within


def expand_runs(kernel: Kernel) -> Kernel:
    return kernel if kernel.body.op_names().isdisjoint(("run_reduce", "run_scan")) else _RunExpander(kernel).run()


def shuffled(builder: Builder, value: Value, source: Value, width: int) -> Value:
    """The value of the item `source`, which is in this item's run of `width` and needs no check."""
    return builder.emit("group_broadcast", (value, source), (value.type,), attr=Within(width, True))[0]


def run_width(op: Op) -> int:
    width = op.args[-1]
    assert isinstance(width, Const)
    return int(width.value)


class _RunExpander(Rewriter):
    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name not in ("run_reduce", "run_scan"):
            return self.copy(op, args)
        value = self.cast(args[0], args[0].type.computed)
        step = self._reduce_halves if op.name == "run_reduce" else self._scan_halves
        for level in range(run_width(op).bit_length() - 1):
            value = step(op.attr, value, self.linear_id("local_id"), 1 << level)
        return [self.cast(value, op.result.type)]

    def _reduce_halves(self, kind: str, value: Value, me: Value, half: int) -> Value:
        """All the items of each half hold its total."""
        items, partner = math.prod(self.kernel.workgroup or ()), self.op("xor", me, half)
        if items % (2 * half) == 0:
            return self.op(kind, value, shuffled(self, value, partner, 2 * half))
        other = shuffled(self, value, self.op("min", partner, items - 1), 2 * half)
        return self.select(self.op("lt", self.op("and", partner, -half), items), self.op(kind, value, other), value)

    def _scan_halves(self, kind: str, value: Value, me: Value, half: int) -> Value:
        """The upper half takes in the last value of the lower."""
        is_upper = self.op("ne", self.op("and", me, half), 0)
        source = self.select(is_upper, self.op("sub", self.op("and", me, -half), 1), me)
        return self.select(is_upper, self.op(kind, shuffled(self, value, source, 2 * half), value), value)

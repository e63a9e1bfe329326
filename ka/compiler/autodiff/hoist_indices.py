"""Moves integer arithmetic as far out as it can go, so that equal indices become one value."""

from __future__ import annotations

from collections.abc import Sequence

from ka.ir import Block, Kernel, Op, Rewriter, Value
from ka.ir.ops import PURE


def hoist_indices(kernel: Kernel) -> Kernel:
    return _IndexHoister(kernel).run()


class _IndexHoister(Rewriter):
    def __init__(self, source: Kernel) -> None:
        super().__init__(source)
        self.open: list[Block] = []
        self.depth: dict[Value, int] = {}

    def inline(self, block: Block, *params: Value) -> list[Value]:
        self.depth.update(dict.fromkeys(params, len(self.open)))
        self.open.append(self.block)
        yields = super().inline(block, *params)
        self.open.pop()
        return yields

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        depth = len(self.open) - 1
        if op.name in PURE and op.result.type.is_integer:
            depth = max((self.depth.get(arg, 0) for arg in args), default=0)
        with self.inside(self.open[depth]):
            results = self.copy(op, args)
        for result in results:
            self.depth.setdefault(result, depth if result.op else 0)
        return results

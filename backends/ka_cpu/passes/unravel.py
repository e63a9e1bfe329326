"""Speeds up kernels that split a flat id into indices, as `j, i = divmod(id, n)` does.

Most vectors lie within one row. There the quotient is the first lane's and the remainders are consecutive, so loads are
plain vectors. The result tests for that, and else runs the original body.
"""

from __future__ import annotations

from collections.abc import Sequence

from ka.ir import BOOL, I64, Const, Kernel, Op, Param, Rewriter, Value, const
from ka.ir.hints import FIRST_LANE, USUALLY
from ka.ir.ops import PURE
from ka_cpu.analysis.lanes import UNIT, Lanes

_SHORTEST_ROW = 32
_MAX_DIVISIONS = 8


def unravel(kernel: Kernel, axis: int) -> Kernel:
    """Gives `kernel` itself if it splits no id. The result is valid only where the body runs a vector at a time."""
    if "floordiv" not in kernel.body.op_names():
        return kernel
    return _Unraveller(kernel, axis).run()


class _Unraveller(Rewriter):
    def __init__(self, source: Kernel, axis: int) -> None:
        super().__init__(source)
        self.axis = axis
        self.ahead: dict[Value, Value] = {}  # the indices that are computed before the test
        self.firsts: dict[Value, Value] = {}
        self.within_row: Value = const(True, BOOL)
        self.divisions = {op.args for op in source.body.walk() if op.name == "floordiv"}
        self.tries = _MAX_DIVISIONS

    def run(self) -> Kernel:
        for op in self.source.body.walk():
            if op.name in PURE and op.result.type is I64:
                if all(arg in self.ahead or isinstance(arg, Const | Param) for arg in op.args):
                    args = [self.ahead.get(arg, arg) for arg in op.args]
                    self.ahead[op.result] = self._split(op, args) or self.copy(op, args)[0]
        if isinstance(self.within_row, Const):
            return self.source
        self.emit("if", [self.within_row], attr=USUALLY, blocks=[self.copy_block(self.source.body), self.source.body])
        return self.kernel

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        return [self.ahead[op.result]] if op.name in PURE and op.result in self.ahead else self.copy(op, args)

    def _split(self, op: Op, args: list[Value]) -> Value | None:
        if op.name not in ("floordiv", "mod") or op.args not in self.divisions or not self.tries:
            return None
        self.tries -= 1
        (flat, length), lanes = args, Lanes(self.kernel, self.axis, False)
        is_short = isinstance(length, Const) and length.value < _SHORTEST_ROW
        if is_short or lanes.stride(flat) != UNIT or not lanes.is_uniform(length):
            return None
        if flat not in self.firsts:
            (self.firsts[flat],) = self.emit("assume_uniform", [flat], [I64], attr=FIRST_LANE)
        row = self.op("floordiv", self.firsts[flat], length)
        column = self.op("sub", flat, self.op("mul", row, length))
        fits = self.op("and", self.op("lt", const(0), length), self.bounds([column], [length]))
        self.within_row = self.op("and", self.within_row, fits)
        return row if op.name == "floordiv" else column

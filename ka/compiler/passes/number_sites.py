"""Turns every check and print into a numbered record of int64 words, as `ka.abi.reports` reads them."""

from __future__ import annotations

from ka.abi.reports import MAX_PAYLOAD, LoweredSite, SiteTable
from ka.errors import CompileError
from ka.ir import I64, Block, Builder, Kernel, Op, Rewriter, Type, Value


def number_sites(kernel: Kernel) -> tuple[Kernel, SiteTable]:
    kernel = Rewriter(kernel).run()
    return kernel, number_in_place(kernel)


def number_in_place(kernel: Kernel) -> SiteTable:
    numberer = _Numberer(kernel)
    numberer.visit(kernel.body)
    return SiteTable(kernel.name, len(kernel.axes), tuple(numberer.sites))


class _Numberer(Builder):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.sites: dict[LoweredSite, int] = {}
        self.item: list[Value] = []
        if any(op.name == "check" for op in kernel.body.walk()):
            with self.inside(Block()) as start:
                self.item = [self.global_id(axis) for axis in range(len(kernel.axes))]
            kernel.body.ops[:0] = start.ops

    def visit(self, block: Block) -> None:
        ops, block.ops = block.ops, []
        for op in ops:
            for inner in op.blocks:
                self.visit(inner)
            if op.name in ("check", "print"):
                self.block, self.location = block, op.location
                self._number(op)
            block.ops.append(op)

    def _number(self, op: Op) -> None:
        is_check = op.name == "check"
        words = [self._word(value) for value in op.args[is_check:]] + self.item * is_check
        if len(words) > MAX_PAYLOAD:
            raise CompileError(f"this shows more than {MAX_PAYLOAD} numbers. Split it up.", op.location)
        op.args = (*op.args[:is_check], *words)
        op.attr = self.sites.setdefault(LoweredSite(op.attr, len(words)), len(self.sites))

    def _word(self, value: Value) -> Value:
        if value.type.is_float:
            value = self.bitcast(value, Type(f"uint{value.type.bits}"))
        return self.cast(value, I64)

"""Sums in a register what a counted loop adds atomically to one cell, as in `y[rows[i]] += x[i, j]` over `j`."""

from __future__ import annotations

from functools import partial

from ka.ir import Block, Builder, Kernel, Op, Scope, Value, const

_MAX_SUMS = 16  # for each loop, as each takes a register


def sink_adds(kernel: Kernel) -> None:
    """In place, after invariants have left the loops. Only for arrays that nothing reads, so no item can tell."""
    ops = list(kernel.body.walk())
    adds = {op for op in ops if op.name == "atomic" and op.attr == "add" and op.array.scope is Scope.GLOBAL}
    if adds:
        used = {*(arg for op in ops for arg in op.args), *(v for op in ops for b in op.blocks for v in b.yields)}
        others = {op.array for op in ops if op.memory and (op not in adds or op.result in used)}
        unseen = {op for op in adds if op.array.type.size >= 4 and others.isdisjoint(kernel.aliases(op.array))}
        _Sinker(kernel, unseen).visit(kernel.body)


class _Sinker(Builder):
    def __init__(self, kernel: Kernel, adds: set[Op]) -> None:
        super().__init__(kernel)
        self.adds = adds

    def visit(self, block: Block) -> None:
        ops, block.ops = block.ops, []
        for op in ops:
            for inner in op.blocks:
                self.visit(inner)
            block.ops.append(op)
            if op.name == "for":
                (body,) = op.blocks
                varying = {*body.params, *(result for inner in body.ops for result in inner.results)}
                fixed = [add for add in body.ops if add in self.adds and varying.isdisjoint(add.indices)]
                for add in fixed[:_MAX_SUMS]:
                    self.block, self.location = block, add.location
                    self._sink(add, op)

    def _sink(self, add: Op, loop: Op) -> None:
        (body,), type = loop.blocks, add.array.type
        loop.args += (const(-0.0 if type.is_float else 0, type),)
        loop.results += (Value(type, loop),)
        body.params.append(Value(type))
        body.ops.remove(add)
        with self.inside(body):
            body.yields.append(self.op("add", body.params[-1], add.args[-1]))
        # A loop with no trips has not checked the indices.
        self.when(self.op("lt", 0, loop.args[0]), partial(self.atomic, "add", add.array, add.indices, loop.results[-1]))

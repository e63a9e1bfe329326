"""Sums in a register what a counted loop adds atomically to one cell, as in `y[rows[i]] += x[i, j]` over `j`."""

from __future__ import annotations

from ka.ir import Builder, Kernel, Op, Scope, Value
from ka.ir.folding import neutral

_MAX_SUMS = 16  # for each loop, as each takes a register


def sink_adds(kernel: Kernel) -> bool:
    """In place, after invariants have left the loops. Only for arrays that nothing reads, so no item can tell."""
    ops = list(kernel.body.walk())
    adds = {op for op in ops if op.name == "atomic" and op.attr == "add" and op.array.scope is Scope.GLOBAL}
    if not adds:
        return False
    used, builder = kernel.body.used_values(), Builder(kernel)
    others = {op.array for op in ops if op.memory and (op not in adds or op.result in used)}
    unseen = {op for op in adds if op.array.type.size >= 4 and others.isdisjoint(kernel.aliases(op.array))}
    for loop in builder.edit(kernel.body, after=True):
        if loop.name == "for":
            (body,) = loop.blocks
            varying = {*body.params, *(result for op in body.ops for result in op.results)}
            for add in [op for op in body.ops if op in unseen and varying.isdisjoint(op.indices)][:_MAX_SUMS]:
                _sink(builder, add, loop)
    return bool(unseen)


def _sink(builder: Builder, add: Op, loop: Op) -> None:
    (body,), type, builder.location = loop.blocks, add.array.type, add.location
    loop.args += (neutral("add", type),)
    loop.results += (total := Value(type, loop),)
    body.params.append(Value(type))
    body.ops.remove(add)
    with builder.inside(body):
        body.yields.append(builder.op("add", body.params[-1], add.args[-1]))
    # A loop with no trips has not checked the indices.
    builder.when(builder.op("lt", 0, loop.args[0]), lambda: builder.atomic("add", add.array, add.indices, total))

"""Turns `((i + a) % n + b) % n` into `(i + a + b) % n`, so that a neighbour's neighbour is seen to be a neighbour.

The two differ if `i + a + b` wraps. So `i` must be an index that every item checks: if it is that large, the launch
faults anyway.
"""

from __future__ import annotations

from ka.compiler.analysis.affine import split
from ka.compiler.passes.algebra import operands
from ka.compiler.passes.merge_checks import NEAR, checked_pairs
from ka.ir import Block, Builder, Kernel, Value


def flatten_periodic_indices(kernel: Kernel) -> bool:
    """In place, after `simplify`. Returns whether any index changed."""
    indices = [split(index) for op in kernel.body.ops if op.name == "check" for index, _ in checked_pairs(op)]
    checked = {base for base, offset in indices if base and abs(offset) < NEAR}
    return _flatten(Builder(kernel), kernel.body, checked)


def _flatten(builder: Builder, block: Block, checked: set[Value]) -> bool:
    ops, block.ops, changed = block.ops, [], False
    for op in ops:
        for inner in op.blocks:
            changed |= _flatten(builder, inner, checked)
        if op.name == "mod":
            (wrapped, outer), period = split(op.args[0]), op.args[1]
            if wrapped and (first := operands(wrapped, "mod")) and first[1] is period:
                base, offset = split(first[0])
                if base and base in checked and abs(offset) + abs(outer) < NEAR:
                    builder.block, builder.location = block, op.location
                    op.args, changed = (builder.op("add", base, offset + outer), period), True
        block.ops.append(op)
    return changed

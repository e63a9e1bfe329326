"""Turns `((i + a) % n + b) % n` into `(i + a + b) % n`, so that a neighbour's neighbour is seen to be a neighbour.

The two differ if `i + a + b` wraps. So `i` must be an index that every item checks: if it is that large, the launch
faults anyway.
"""

from __future__ import annotations

from ka.compiler.analysis.affine import split
from ka.compiler.passes.algebra import NEAR, operands
from ka.ir import Builder, Kernel
from ka.ir.sites import checked_pairs


def flatten_periodic_indices(kernel: Kernel) -> bool:
    """In place, after `simplify`. Returns whether any index changed."""
    indices = [split(index) for op in kernel.body.ops if op.name == "check" for index, _ in checked_pairs(op)]
    checked = {base for base, offset in indices if base and abs(offset) < NEAR}
    builder, changed = Builder(kernel), False
    for op in builder.edit(kernel.body):
        if op.name == "mod":
            (wrapped, outer), period = split(op.args[0]), op.args[1]
            if wrapped and (first := operands(wrapped, "mod")) and first[1] is period:
                base, offset = split(first[0])
                if base and base in checked and abs(offset) + abs(outer) < NEAR:
                    op.args, changed = (builder.op("add", base, offset + outer), period), True
    return changed

"""Replaces repeats of a pure op by the first, which the passes that work in place do not do for themselves."""

from __future__ import annotations

from collections.abc import Hashable

from ka.ir import Block, Kernel, Value
from ka.ir.ops import PURE


def share_values(kernel: Kernel) -> None:
    """In place."""
    _share(kernel.body, {}, {})


def _share(block: Block, known: dict[Hashable, Value], replaced: dict[Value, Value]) -> None:
    outer, kept = len(known), []
    for op in block.ops:
        if not replaced.keys().isdisjoint(op.args):
            op.args = tuple([replaced.get(arg, arg) for arg in op.args])
        if op.name in PURE:
            (result,) = op.results
            first = known.setdefault((op.name, op.args, result.type, op.attr), result)
            if first is not result:
                replaced[result] = first
                continue
        for inner in op.blocks:
            _share(inner, known, replaced)
        kept.append(op)
    block.ops, block.yields = kept, [replaced.get(value, value) for value in block.yields]
    while len(known) > outer:
        known.popitem()

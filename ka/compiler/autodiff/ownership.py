"""Finds arrays in which no two items touch one cell, so that derivatives can update them without atomics."""

from __future__ import annotations

from ka.compiler.analysis.indices import Indices, Paths
from ka.compiler.analysis.ownership import is_owned
from ka.compiler.autodiff.flow import dependences, reachable
from ka.ir import Kernel, Memory, Op, Scope, const


def owned_arrays(kernel: Kernel) -> set[Memory]:
    indices = Indices(Paths(kernel), {})
    accesses = indices.paths.accesses
    return {memory for memory, ops in accesses.items() if len(kernel.aliases(memory)) == 1 and is_owned(indices, ops)}


def repeated_stores(kernel: Kernel) -> set[Op]:
    """The stores whose cell is the same along some axis of the range, so that only a guard keeps items apart."""
    ops = list(kernel.body.walk())
    edges, repeated = list(dependences(ops)), set()
    stores = [op for op in ops if op.name == "store"]
    for number, axis in enumerate(kernel.axes):
        by_item, by_group = (
            reachable(edges, [op.result for op in ops if op.name in ("position", name) and op.attr == number])
            for name in ("local_id", "group_id")
        )
        for op in stores:
            across_items = axis.workgroup is not const(1) and by_item.isdisjoint(op.indices)
            if across_items or (op.array.scope is Scope.GLOBAL and by_group.isdisjoint(op.indices)):
                repeated.add(op)
    return repeated

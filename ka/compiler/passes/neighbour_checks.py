"""Index checks for loads that an item repeats on behalf of another, whose faults must name that other."""

from __future__ import annotations

from collections.abc import Callable

from ka.ir import Builder, Kernel, Op, Value
from ka.ir.sites import IndexSite, Term, check_index, checked_pairs


class NeighbourChecks:
    def __init__(self, source: Kernel) -> None:
        checks = [op for op in reversed(source.body.ops) if op.name == "check"]
        self._first = {tuple(checked_pairs(op)): op for op in checks}

    def emit(self, builder: Builder, load: Op, theirs: Callable[[Value], Value], item: list[Value]) -> None:
        """Check `load` as the item with the global id `item` does. `theirs` gives that item's values."""
        array, start, builder.location = load.array, len(builder.block.ops), load.location
        indices, shape = load.indices[: array.ndim], array.shape[: array.ndim]
        if own := self._first.get(tuple(zip(indices, shape))):  # it knows the index as the user wrote it
            inside = builder.bounds([*map(theirs, indices)], shape)
            builder.emit("check", [inside, *map(theirs, own.args[1:])], attr=own.attr)
        else:
            check_index(builder, array.name, [*map(theirs, indices)], [*shape])
        for check in builder.block.ops[start:]:
            if check.name == "check":
                terms = tuple(Term(len(check.args) - 1 + axis) for axis in range(len(item)))
                check.attr = IndexSite(tuple(access._replace(item=terms) for access in check.attr.accesses))
                check.args += tuple(item)

"""Orders global accesses so that an item waits for memory once, not once for each array.

Loads move to the start of their stretch of straight-line code, since a C compiler moves none across the branches
inside a division. And a store to a cell that was just loaded is made to need the loaded value: issued while that
load is in flight, it seems to stall the whole multiprocessor. Taking a seed out of a shadow does just that.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ka.ir import I64, Block, Kernel, Memory, Op, Rewriter, Scope, Type, Value
from ka.ir.ops import PURE

_MAX_EARLY_LOADS = 12  # past this, registers run short and the C compiler knows better
_MAX_SEARCH = 100


def order_accesses(kernel: Kernel, unseen: set[Memory]) -> Kernel:
    """Loads also pass the adds to `unseen` arrays."""
    return _Orderer(kernel, unseen).run()


class _Orderer(Rewriter):
    def __init__(self, source: Kernel, unseen: set[Memory]) -> None:
        super().__init__(source)
        self.unseen = unseen
        self.loaded: dict[Hashable, Value] = {}  # by cell, in the current stretch

    def inline(self, block: Block, *params: Value) -> list[Value]:
        ordered = Block()
        ordered.params, ordered.yields = block.params, block.yields
        stretch: list[Op] = []
        for op in block.ops:
            if op.name in PURE or op.name in ("load", "store") or op.memory in self.unseen:
                stretch.append(op)
            else:
                ordered.ops += [*_loads_first(self.source, stretch), op]
                stretch = []
        ordered.ops += _loads_first(self.source, stretch)
        self.loaded = {}
        yields = super().inline(ordered, *params)
        self.loaded = {}
        return yields

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "store" and (old := self.loaded.pop((op.array, *args[:-1]), None)):
            if not _may_need(args[-1], old):
                args[-1] = self._after(args[-1], old)
        results = self.copy(op, args)
        if op.name == "load" and op.array.scope is Scope.GLOBAL and op.array.type.size >= 4:
            self.loaded[op.array, *args] = results[0]
        return results

    def _after(self, value: Value, other: Value) -> Value:
        """`value`, in a way that no compiler can compute before `other`."""
        bits = Type(f"uint{value.type.bits}")
        zero = self.cast(self.op("shr", self.emit("repeats", (), (I64,))[0], 30), bits)
        nothing = self.op("and", self.bitcast(other, bits), zero)
        return self.bitcast(self.op("or", self.bitcast(value, bits), nothing), value.type)


def _may_need(value: Value, other: Value) -> bool:
    pending, seen = [value], {value}
    while pending and len(seen) < _MAX_SEARCH and other not in seen:
        op = pending.pop().op
        if op and op.blocks:
            return True
        fresh = [arg for arg in op.args if arg not in seen] if op else []
        pending += fresh
        seen.update(fresh)
    return other in seen or bool(pending)


def _loads_first(kernel: Kernel, stretch: list[Op]) -> list[Op]:
    early: list[Op] = []
    late: list[Op] = []
    delayed: set[Value] = set()
    written: set[Memory] = set()
    for op in stretch:
        if op.name == "load":
            movable = op.array.scope is Scope.GLOBAL and op.array not in written
        else:
            movable = op.name in PURE and not op.result.type.is_float
        if movable and delayed.isdisjoint(op.args):
            early.append(op)
        else:
            late.append(op)
            delayed.update(op.results)
            if op.name == "store" and op.array not in written:
                written.update(kernel.aliases(op.array))
    return early + late if 0 < sum(op.name == "load" for op in early) <= _MAX_EARLY_LOADS else stretch

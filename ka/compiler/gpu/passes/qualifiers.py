"""What a C compiler may be told of each array: that it is constant, `restrict` or `volatile`."""

from __future__ import annotations

from ka.compiler.analysis.accesses import Accesses
from ka.ir import Scope
from ka.ir.ops import ORDERING


class Qualifiers:
    def __init__(self, accesses: Accesses) -> None:
        kernel = accesses.kernel
        arrays = {memory: kinds for memory, kinds in accesses.kinds.items() if memory.scope is not Scope.PRIVATE}
        self.read_only = accesses.read_only.intersection(arrays)
        self.tables = {m for m in self.read_only if m.scope is Scope.LOCAL and m.fill and len(m.fill) == m.size}

        # An item that reads an atomic's result may have taken a lock, and go on to read what another stored.
        signals = {memory for memory, kinds in arrays.items() if "atomic" in kinds}
        shared = {memory for memory, kinds in arrays.items() if "load" in kinds and len(kinds) > 1}
        locks = {memory for memory in signals for op in accesses.by_array[memory] if op.attr in ("cas", "exchange")}
        if not locks and all(memory.scope is Scope.LOCAL for memory in signals):
            signals = set()
        self.volatile = {memory for memory in shared if signals and (locks or memory.scope is Scope.GLOBAL)}
        self.fenced = signals if self.volatile else set()
        # C lets a compiler assume that pointers to different types never meet.
        self.volatile |= {memory for memory in arrays if len({alias.type for alias in kernel.aliases(memory)}) > 1}
        self.read_only -= self.volatile

        # A load may go ahead of an add to one of `unseen`, and one of `plain` ahead of a store to another cell.
        self.unseen = {memory for memory in arrays if accesses.reduction(memory) == "add" and not signals}
        plain = {memory for memory, kinds in arrays.items() if kinds == {"load", "store"}} - self.volatile
        self.plain = set(filter(accesses.is_alone, plain))

        # Compilers move accesses through a `restrict` pointer across barriers and fences.
        ordered = bool(signals) or not ORDERING.isdisjoint(kernel.body.op_names())
        alone = {memory for memory in arrays if accesses.is_alone(memory) and not ordered}
        self.restrict = self.read_only | alone

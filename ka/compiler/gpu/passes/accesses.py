"""What may be assumed of a kernel's memory accesses, and what they need."""

from __future__ import annotations

from collections import defaultdict

from ka.ir import Kernel, Memory, Op, Scope, Value


def used_values(kernel: Kernel) -> set[Value]:
    used: set[Value] = set()
    for op in kernel.body.walk():
        used.update(op.args)
        for block in op.blocks:
            used.update(block.yields)
    return used


def waiting_loops(kernel: Kernel, used: set[Value]) -> set[Op]:
    loops = [op for op in kernel.body.walk() if op.name == "loop"]
    return {loop for loop in loops if any(op.name == "atomic" and op.result in used for op in loop.walk())}


class Accesses:
    def __init__(self, kernel: Kernel) -> None:
        ops = list(kernel.body.walk())
        self.used = used_values(kernel)
        direct: dict[Memory, set[str]] = defaultdict(set)
        for op in ops:
            if op.memory and op.memory.scope is not Scope.PRIVATE:
                blind = op.name == "atomic" and op.result not in self.used
                direct[op.memory].add(op.attr if blind else op.name)
        groups = {memory: kernel.aliases(memory) for memory in direct}
        # "load", "store", "atomic", or the kind of an atomic whose result is unused; through any alias
        self.kinds = {memory: set().union(*[direct.get(m, ()) for m in groups[memory]]) for memory in direct}
        self.read_only = {memory for memory, kinds in self.kinds.items() if kinds == {"load"}}
        self.tables = {m for m in self.read_only if m.scope is Scope.LOCAL and m.fill and len(m.fill) == m.size}

        # An item that reads an atomic's result may have taken a lock, and go on to read what another stored.
        signals = {memory for memory, kinds in self.kinds.items() if "atomic" in kinds}
        shared = {memory for memory, kinds in self.kinds.items() if "load" in kinds and len(kinds) > 1}
        locks = {op.array for op in ops if op.name == "atomic" and op.attr in ("cas", "exchange")} & signals
        if not locks and all(memory.scope is Scope.LOCAL for memory in signals):
            signals = set()
        self.volatile = {memory for memory in shared if signals and (locks or memory.scope is Scope.GLOBAL)}
        self.fenced = signals if self.volatile else set()
        # C lets a compiler assume that pointers to different types never meet.
        self.volatile |= {memory for memory in direct if len({alias.type for alias in groups[memory]}) > 1}
        self.read_only -= self.volatile

        # Compilers move accesses through a `restrict` pointer across barriers and fences.
        ordered = bool(signals) or any(op.name in ("barrier", "fence") for op in ops)
        alone = {memory for memory in direct if len(groups[memory]) == 1 and not ordered}
        self.restrict = self.read_only | alone

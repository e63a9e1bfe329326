"""Removes what no effect depends on: ops, results of branches, and values carried round loops."""

from __future__ import annotations

from collections.abc import Sequence

from ka.compiler.analysis.slices import Slice
from ka.ir import Block, Kernel, Memory, Op, Rewriter, Scope, Value
from ka.ir.ops import EFFECTS


def _needed(kernel: Kernel) -> Slice:
    scratch_writes: dict[Memory, list[Op]] = {}

    def is_root(op: Op) -> bool:
        if op.name not in EFFECTS:
            return False
        if op.memory is None or op.memory.scope is Scope.GLOBAL:
            return True
        scratch_writes.setdefault(op.memory, []).append(op)
        return False

    live = Slice(kernel, is_root)
    while scratch_writes and (read := scratch_writes.keys() & {op.memory for op in live.ops}):
        live.add([op for memory in read if memory for op in scratch_writes.pop(memory)])
    return live


def remove_dead_code(kernel: Kernel) -> Kernel:
    """Stores to local and private arrays that nothing reads go too."""
    return keep_only(kernel, _needed(kernel))


def prune(kernel: Kernel) -> None:
    """`remove_dead_code` in place, for a kernel that the caller has just made."""
    live = _needed(kernel)
    blocks = [kernel.body]
    for block in blocks:
        block.ops = [op for op in block.ops if op in live.ops]
        for op in block.ops:
            if op.blocks:
                results, params, yields = _kept(op, live)
                op.results = tuple(op.results[n] for n in results)
                op.args = op.args if op.name == "if" else tuple(op.args[n] for n in params)
                for inner in op.blocks:
                    inner.params, inner.yields = [inner.params[n] for n in params], [inner.yields[n] for n in yields]
                blocks += op.blocks


def _kept(op: Op, live: Slice) -> tuple[list[int], list[int], list[int]]:
    """The positions of the results, parameters and yields that a control op keeps."""
    counted = op.name == "for"
    deciding = op.results if op.name == "if" else op.blocks[0].params[counted:]
    kept = [n for n, value in enumerate(deciding) if value in live.values]
    if op.name == "if":
        return kept, [], kept
    after_first = [0, *(n + 1 for n in kept)]
    return (kept, after_first, kept) if counted else (kept, kept, after_first)


def keep_only(kernel: Kernel, live: Slice) -> Kernel:
    return _Pruner(kernel, live).run()


class _Pruner(Rewriter):
    def __init__(self, source: Kernel, live: Slice) -> None:
        super().__init__(source)
        self.live = live

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op not in self.live.ops:
            return ()
        if not op.blocks:
            types = [result.type for result in op.results]
            return self.emit(op.name, args, types, attr=op.attr, memory=op.memory)
        kept, params, yields = _kept(op, self.live)
        args = args if op.name == "if" else [args[n] for n in params]
        blocks = [self._pruned(block, params, yields) for block in op.blocks]
        results = self.control(op.name, args, *blocks, attr=op.attr)
        self.renamed.update(zip([op.results[n] for n in kept], results))
        return ()

    def _pruned(self, block: Block, params: list[int], yields: list[int]) -> Block:
        with self.inside(Block([block.params[n].type for n in params])) as pruned:
            self.renamed.update(zip([block.params[n] for n in params], pruned.params))
            everything = self.inline(block)
            pruned.yields = [everything[n] for n in yields]
        return pruned

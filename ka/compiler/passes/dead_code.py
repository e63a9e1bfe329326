"""Removes what no effect depends on: ops, results of branches, and values carried round loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from ka.ir import Block, Kernel, Memory, Op, Rewriter, Scope, Value
from ka.ir.ops import EFFECTS


class Slice:
    """The ops and values that some `roots` need, through data and control but not through memory."""

    def __init__(self, kernel: Kernel, is_root: Callable[[Op], bool] = lambda op: False) -> None:
        self.ops: set[Op] = set()
        self.values: set[Value] = set()
        self._parent: dict[Op, Op] = {}
        self._sources: dict[Value, Sequence[Op | Value]] = {}  # of the results and parameters of control ops
        everything = list(kernel.body.walk())
        for op in everything:
            if op.blocks:
                self._index(op)
        self.add([op for op in everything if is_root(op)])

    def _index(self, op: Op) -> None:
        for block in op.blocks:
            self._parent.update(dict.fromkeys(block.ops, op))
        if op.name == "if":
            for result, a, b in zip(op.results, op.blocks[0].yields, op.blocks[1].yields):
                self._sources[result] = (op, a, b)
            return
        (body,) = op.blocks
        counted = op.name == "for"
        if counted:
            self._sources[body.params[0]] = (op,)
        for result, *sources in zip(op.results, body.params[counted:], op.args[counted:], body.yields[not counted :]):
            self._sources[result] = self._sources[sources[0]] = (op, *sources)

    def needs(self, op: Op) -> Sequence[Value]:
        """The values without which `op` cannot run."""
        if not op.blocks:
            return op.args
        return op.blocks[0].yields[:1] if op.name == "loop" else op.args[:1]

    def add(self, roots: Iterable[Op | Value]) -> None:
        ops, values, parent, sources = self.ops, self.values, self._parent, self._sources
        pending = list(roots)
        while pending:
            node = pending.pop()
            if isinstance(node, Op):
                op = node
            elif node in values:
                continue
            else:
                values.add(node)
                if node in sources:
                    pending += sources[node]
                if node.op is None:
                    continue
                op = node.op
            if op not in ops:
                ops.add(op)
                pending += self.needs(op)
                if op in parent:
                    pending.append(parent[op])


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

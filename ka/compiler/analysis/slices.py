"""Backward slices: the part of a kernel that some of its ops depend on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from ka.ir import Kernel, Op, Value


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

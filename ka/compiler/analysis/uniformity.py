"""Which values are the same for a whole launch, or for all items of a group that compute them."""

from __future__ import annotations

from enum import IntEnum

from ka.ir import Block, Kernel, Op, Scope, Value
from ka.ir.ops import PURE


class Level(IntEnum):
    LAUNCH = 0  # a pure function of the argument block
    GROUP = 1
    ITEM = 2


_FIXED = {
    **dict.fromkeys(("local_id", "atomic", "group_scan", "run_reduce", "run_scan", "run_previous"), Level.ITEM),
    **dict.fromkeys(("group_id", "group_reduce", "assume_uniform"), Level.GROUP),
}


class Uniformity:
    """`levels[value]` among the active items that compute it, and `control[op]` for whether an item reaches it.

    Items that have retired or faulted are ignored.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._levels: dict[Value, Level] = {}
        self.control: dict[Op, Level] = {}
        self._visit(kernel.body, Level.LAUNCH)

    def __getitem__(self, value: Value) -> Level:
        return self._levels.get(value, Level.LAUNCH)

    def _raise_to(self, value: Value, level: Level) -> bool:
        if level <= self[value]:
            return False
        self._levels[value] = level
        return True

    def _visit(self, block: Block, control: Level) -> None:
        for op in block.ops:
            self.control[op] = control
            if op.name == "if":
                decision = self[op.args[0]]
                for branch in op.blocks:
                    self._visit(branch, max(control, decision))
                for result, a, b in zip(op.results, op.blocks[0].yields, op.blocks[1].yields):
                    self._raise_to(result, max(Level.GROUP, decision, self[a], self[b]))
            elif op.blocks:
                self._visit_loop(op, control)
            elif op.results:
                self._raise_to(op.result, self._level(op))

    def _visit_loop(self, op: Op, control: Level) -> None:
        (body,) = op.blocks
        counted = op.name == "for"
        carried = body.params[counted:]
        decider = op.args[0] if counted else body.yields[0]
        for param in body.params:
            self._raise_to(param, Level.GROUP)
        for param, initial in zip(carried, op.args[counted:]):
            self._raise_to(param, self[initial])
        changed = True
        while changed:
            decision = self[decider]
            self._visit(body, max(control, decision))
            raised = [self._raise_to(param, self[last]) for param, last in zip(carried, body.yields[not counted :])]
            changed = any(raised) or self[decider] > decision
        for result, param in zip(op.results, carried):
            self._raise_to(result, max(self[param], self[decider]))

    def _level(self, op: Op) -> Level:
        if op.name in _FIXED:
            return _FIXED[op.name]
        if op.name == "position":
            workgroup = self._kernel.workgroup
            return Level.GROUP if workgroup and workgroup[op.attr] == 1 else Level.ITEM
        if op.name == "in_range":
            return Level.ITEM
        if op.name == "group_broadcast":
            return max(Level.GROUP, self[op.args[1]])
        level = max([self[arg] for arg in op.args], default=Level.LAUNCH)
        if op.name in PURE:
            return level
        return Level.ITEM if op.array.scope is Scope.PRIVATE else max(level, Level.GROUP)

"""Where each op and value sits among a kernel's blocks."""

from __future__ import annotations

from collections.abc import Iterable

from ka.ir import Block, Kernel, Op, Value


class Nesting:
    def __init__(self, kernel: Kernel) -> None:
        self.root = kernel.body
        self.block_of: dict[Op | Value, Block] = {}
        self.around: dict[Block, tuple[Op, ...]] = {}  # the control ops around a block, outermost first
        self.order: dict[Op, int] = {}
        self._visit(self.root, ())

    def _visit(self, block: Block, around: tuple[Op, ...]) -> None:
        self.around[block] = around
        for param in block.params:
            self.block_of[param] = block
        for op in block.ops:
            self.order[op] = len(self.order)
            self.block_of[op] = block
            for result in op.results:
                self.block_of[result] = block
            for inner in op.blocks:
                self._visit(inner, (*around, op))

    def depth(self, node: Op | Value) -> int:
        return len(self.around[self.block_of.get(node, self.root)])

    def path(self, op: Op) -> tuple[Op, ...]:
        """For each depth, the op at that depth which is or holds `op`."""
        return (*self.around[self.block_of[op]], op)

    def loops_around(self, op: Op) -> list[Op]:
        return [outer for outer in self.around[self.block_of[op]] if outer.name != "if"]

    def is_within(self, op: Op, control: Op) -> bool:
        return control in self.around[self.block_of[op]]

    def common_depth(self, ops: Iterable[Op]) -> int:
        """The depth of the innermost block that holds them all."""
        shared = 0
        for column in zip(*map(self.path, ops)):
            if len({self.block_of[op] for op in column}) > 1:
                break
            shared += 1
        return shared - 1

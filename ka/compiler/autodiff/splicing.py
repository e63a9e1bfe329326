"""Copies a block that was written apart from a kernel into it."""

from __future__ import annotations

from collections.abc import Sequence

from ka.ir import Block, Builder, Memory, Op, Rewriter, Scope, Value


def private_like(memory: Memory, name: str | None = None) -> Memory:
    return like(memory, Scope.PRIVATE, name)


def like(memory: Memory, scope: Scope, name: str | None = None) -> Memory:
    layout = memory.type, memory.shape, memory.strides
    return Memory(name or memory.name, scope, *layout, is_complex=memory.is_complex, location=memory.location)


class BlockSplicer(Rewriter):
    """Writes where `into` is. Each private array becomes a new one, and others what `memories` says, if anything."""

    def __init__(self, into: Builder, memories: dict[Memory, Memory] | None = None) -> None:
        super().__init__(into.kernel)
        self.block, self.location = into.block, into.location
        self.memories = dict(memories or {})

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.memory is None:
            return self.copy(op, args)
        if op.memory.scope is Scope.PRIVATE and op.memory not in self.memories:
            self.memories[op.memory] = private_like(op.memory)
        types = [result.type for result in op.results]
        return self.emit(op.name, args, types, attr=op.attr, memory=self.memories.get(op.memory, op.memory))


def splice(into: Builder, block: Block, args: Sequence[Value]) -> list[Value]:
    return BlockSplicer(into).inline(block, *args)

"""Turns private arrays whose indices are all constant into values, one an element."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from ka.ir import Block, Const, Kernel, Memory, Op, Rewriter, Scope, Value, const

MAX_ELEMENTS = 256  # each may be carried round every loop

_Element: TypeAlias = tuple[Memory, tuple[Value, ...]]


def is_small_private(memory: Memory) -> bool:
    """A larger one is never optimised away, so that whether a device refuses it does not depend on how it is used."""
    return memory.scope is Scope.PRIVATE and memory.size <= MAX_ELEMENTS


def promote_private(kernel: Kernel) -> Kernel:
    """Returns `kernel` itself if it has no such array."""
    accesses = [op for op in kernel.body.walk() if op.memory and op.memory.scope is Scope.PRIVATE]
    needed = {op.array for op in accesses if op.name == "atomic" or any(type(i) is not Const for i in op.indices)}
    promoted = set(filter(is_small_private, {op.array for op in accesses} - needed))
    return _Promoter(kernel, promoted).run() if promoted else kernel


class _Promoter(Rewriter):
    def __init__(self, source: Kernel, promoted: set[Memory]) -> None:
        super().__init__(source)
        self.promoted = promoted
        self.contents: dict[_Element, Value] = {}

    def _read(self, elements: Sequence[_Element]) -> list[Value]:
        return [self.contents.get(element) or const(0, element[0].type) for element in elements]

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.memory in self.promoted:
            element = (op.array, op.indices)
            if op.name == "load":
                return self._read([element])
            self.contents[element] = args[-1]
            return ()
        if not op.blocks:
            return self.copy(op, args)
        stores = (inner for inner in op.walk() if inner.name == "store" and inner.memory in self.promoted)
        changed = list({(store.array, store.indices): None for store in stores})
        before = self._read(changed)
        blocks = [self._block(block, changed, before, carries=op.name != "if") for block in op.blocks]
        results = self.control(op.name, args if op.name == "if" else args + before, *blocks)
        self.contents.update(zip(changed, results[len(op.results) :]))
        return results

    def _block(self, block: Block, changed: list[_Element], before: list[Value], carries: bool) -> Block:
        def body(*params: Value) -> list[Value]:
            self.contents.update(zip(changed, params[len(block.params) :] if carries else before))
            return self.inline(block, *params) + self._read(changed)

        return self.build([value.type for value in block.params + before * carries], body)

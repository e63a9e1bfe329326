"""An IR kernel as plain tuples over numbered slots, which pickle without deep recursion."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from ka.abi.block import layout
from ka.ir import Block, Const, Kernel, Memory, Op, Scope, Type, Value
from ka.ir.ops import COLLECTIVES, LOOPS
from ka.location import Location

Slots = tuple[int, ...]


class Instruction(NamedTuple):
    name: str
    args: Slots
    results: Slots
    type: Type | None  # of the first result
    attr: Any
    memory: int  # a position in `FlatKernel.memories`
    bodies: tuple[Body, ...]
    trip: int  # the slot in which a loop counts its trips
    trips: Slots  # those of the loops around it, which tell its executions apart
    waits: bool  # it is, or holds, a collective
    location: Location | None


class Body(NamedTuple):
    params: Slots
    instructions: tuple[Instruction, ...]
    yields: Slots


class Storage(NamedTuple):
    name: str
    scope: Scope
    type: Type
    shape: Slots
    strides: Slots
    address_word: int | None
    fill: tuple[Any, ...]


class FlatKernel(NamedTuple):
    name: str
    rank: int
    skips_padding: bool
    slots: tuple[Any, ...]  # constants in place, None elsewhere
    params: tuple[tuple[int, int, Type], ...]  # slot, word of the argument block, type
    memories: tuple[Storage, ...]
    written: frozenset[int]
    body: Body


def flatten(kernel: Kernel) -> FlatKernel:
    return _Flattener(kernel).flat()


class _Flattener:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.slots: dict[object, int] = {}
        self.memories: dict[Memory, int] = {}

    def flat(self) -> FlatKernel:
        kernel, words = self.kernel, layout(self.kernel)
        body = self._body(kernel.body, ())
        memories = tuple(
            Storage(
                m.name,
                m.scope,
                m.type,
                self._slots(m.shape),
                self._slots(m.strides),
                words.addresses.get(m),
                tuple(value.value for value in m.fill),
            )
            for m in self.memories
        )
        params = tuple((self.slots[p], word, p.type) for p, word in words.params.items() if p in self.slots)
        slots = tuple(v.type.dtype.type(v.value) if isinstance(v, Const) else None for v in self.slots)
        written = frozenset(self.memories[memory] for memory in kernel.written())
        return FlatKernel(kernel.name, len(kernel.axes), kernel.skips_padding, slots, params, memories, written, body)

    def _slots(self, values: Iterable[Value | Op]) -> Slots:
        return tuple([self.slots.setdefault(value, len(self.slots)) for value in values])

    def _body(self, block: Block, trips: Slots) -> Body:
        instructions = tuple([self._instruction(op, trips) for op in block.ops])
        return Body(self._slots(block.params), instructions, self._slots(block.yields))

    def _instruction(self, op: Op, trips: Slots) -> Instruction:
        own = self._slots([op]) if op.name in LOOPS else ()
        bodies = tuple([self._body(block, trips + own) for block in op.blocks])
        return Instruction(
            op.name,
            self._slots(op.args),
            self._slots(op.results),
            op.results[0].type if op.results else None,
            op.attr,
            self.memories.setdefault(op.memory, len(self.memories)) if op.memory else -1,
            bodies,
            own[0] if own else -1,
            trips,
            op.name in COLLECTIVES or any(inner.waits for body in bodies for inner in body.instructions),
            op.location,
        )

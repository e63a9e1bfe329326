"""Appends ops to blocks, folding constants on the way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, cast

from ka.ir import folding
from ka.ir.nodes import Block, Const, Kernel, Memory, Op, Value, const
from ka.ir.ops import ELEMENTWISE
from ka.ir.types import BOOL, I64, Type
from ka.location import Location

Operand: TypeAlias = Value | int | float
Yields: TypeAlias = Sequence[Value] | None


class Builder:
    """Writes at the end of `block`, and gives each op the current `location`."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.block = kernel.body
        self.location: Location | None = kernel.location

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    def edit(self, block: Block, after: bool = False) -> Iterator[Op]:
        """Each op, inner ones first, for a pass that works in place. New ops go just before it, or `after` it."""
        ops, block.ops = block.ops, []
        for op in ops:
            for inner in op.blocks:
                yield from self.edit(inner, after)
            self.block, self.location = block, op.location
            if after:
                block.ops.append(op)
            yield op
            if not after:
                block.ops.append(op)

    def emit(
        self,
        name: str,
        args: Sequence[Value] = (),
        result_types: Sequence[Type] = (),
        *,
        attr: Any = None,
        memory: Memory | None = None,
        blocks: Sequence[Block] = (),
    ) -> tuple[Value, ...]:
        """Append any op as it is."""
        op = Op(name, args, result_types, attr=attr, memory=memory, blocks=blocks, location=self.location)
        self.block.ops.append(op)
        return op.results

    def pure(self, name: str, args: Sequence[Value], result: Type, attr: Any = None) -> Value:
        if args:
            if type(args[0]) is Const:
                if all(type(arg) is Const for arg in args):
                    return folding.evaluate(name, cast("Sequence[Const]", args), result)
                if name in ELEMENTWISE and ELEMENTWISE[name].commutes:
                    args = args[::-1]
            if same := folding.identity(name, args, result):
                return same
        return self.emit(name, args, (result,), attr=attr)[0]

    def op(self, name: str, *operands: Operand) -> Value:
        """An op of `ELEMENTWISE`. Plain numbers take the type of the other operands."""
        shared = next(operand.type for operand in operands if isinstance(operand, Value))
        args = [operand if isinstance(operand, Value) else const(operand, shared) for operand in operands]
        return self.pure(name, args, BOOL if ELEMENTWISE[name].gives_bool else shared)

    def cast(self, value: Value, to: Type) -> Value:
        return self.pure("cast", (value,), to)

    def bitcast(self, value: Value, to: Type) -> Value:
        return self.pure("bitcast", (value,), to)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.pure("select", (condition, a, b), a.type)

    def bounds(self, indices: Sequence[Value], shape: Sequence[Value]) -> Value:
        pairs = [value for pair in zip(indices, shape) for value in pair]
        return self.pure("bounds", pairs, BOOL) if pairs else const(True, BOOL)

    def id(self, name: str, axis: int) -> Value:
        """`position`, `local_id` or `group_id`."""
        if name == "local_id" and self.kernel.axes[axis].workgroup is const(1):
            return const(0)
        return self.pure(name, (), I64, axis)

    def global_id(self, axis: int) -> Value:
        ids = self.kernel.axes[axis]
        return self.op("add", self.op("mul", self.id("position", axis), ids.step), ids.start)

    def linear_id(self, name: str) -> Value:
        """The C-order rank of `position`, `local_id` or `group_id`."""
        total: Value = const(0)
        for number, axis in enumerate(self.kernel.axes):
            extent = {"position": axis.size, "local_id": axis.workgroup, "group_id": axis.groups}[name]
            total = self.op("add", self.op("mul", total, extent), self.id(name, number))
        return total

    def load(self, memory: Memory, indices: Sequence[Value]) -> Value:
        return self.emit("load", indices, (memory.type,), memory=memory)[0]

    def store(self, memory: Memory, indices: Sequence[Value], value: Value) -> None:
        self.emit("store", (*indices, value), memory=memory)

    def atomic(self, kind: str, memory: Memory, indices: Sequence[Value], *operands: Value) -> Value:
        return self.emit("atomic", (*indices, *operands), (memory.type,), attr=kind, memory=memory)[0]

    def control(self, name: str, args: Sequence[Value], *blocks: Block, attr: Any = None) -> tuple[Value, ...]:
        """An `if`, `for` or `loop` from finished blocks."""
        results = blocks[0].yields[1:] if name == "loop" else blocks[0].yields
        return self.emit(name, args, [value.type for value in results], attr=attr, blocks=blocks)

    def build(self, param_types: Sequence[Type], body: Callable[..., Yields]) -> Block:
        """A block written by `body(*params)`, which returns what it yields."""
        with self.inside(Block(param_types)) as block:
            block.yields = list(body(*block.params) or ())
        return block

    def if_(
        self, condition: Value, then: Callable[[], Yields], otherwise: Callable[[], Yields], attr: Any = None
    ) -> Sequence[Value]:
        if isinstance(condition, Const):
            return (then if condition.value else otherwise)() or ()
        return self.control("if", (condition,), self.build((), then), self.build((), otherwise), attr=attr)

    def when(self, condition: Value, then: Callable[[], object], attr: Any = None) -> None:
        """An `if` for its effects alone."""

        def effects() -> None:
            then()

        self.if_(condition, effects, lambda: None, attr)

    def for_(self, count: Value, initial: Sequence[Value], body: Callable[..., Yields]) -> tuple[Value, ...]:
        """`body(i, *carried)` returns the next carried values."""
        return self.control("for", (count, *initial), self.build([I64, *(value.type for value in initial)], body))

    def loop(self, initial: Sequence[Value], body: Callable[..., Yields]) -> tuple[Value, ...]:
        """`body(*carried)` returns whether to go on, then the next carried values."""
        return self.control("loop", initial, self.build([value.type for value in initial], body))

"""A function that a kernel differentiates, taken out as a kernel of its own so that both modes can transform it."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from ka.compiler.autodiff.interface import Request
from ka.compiler.autodiff.reverse import check_accesses
from ka.compiler.autodiff.splicing import BlockSplicer, like, private_like
from ka.compiler.passes.dead_code import prune
from ka.compiler.passes.pipeline import tidy
from ka.compiler.passes.promote_private import is_small_private
from ka.ir import Block, Builder, Const, Kernel, Memory, Op, Param, Scope, Type, Value, const


class Outline:
    """Its inputs and the values that it captures are scalars of `kernel`, and what it reads and gives are arrays.

    It has no checks or prints, as the function itself has run before any derivative of it does.
    """

    def __init__(
        self,
        outer: Kernel,
        ops: Sequence[Op],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        outside: Container[Memory],
    ) -> None:
        """`outside` has the private arrays that the function did not make."""
        self.inputs, self.outputs = inputs, outputs
        self.bound: dict[Value, Value] = {}  # what each scalar of its own is in the outer kernel
        self.stand_ins: dict[Memory, Memory] = {}  # likewise for arrays
        self.snapshots: dict[Memory, Memory] = {}  # of outside arrays that it changes: to be filled before it runs
        self.kernel = kernel = outer.with_body(Block())
        kernel.overlaps, kernel.copies = (), []
        self.variables = [self.scalar(value.type, value) for value in inputs]
        self._positions = tuple(range(len(outer.scalars), len(kernel.scalars)))

        copier, block = _Outliner(self), Block()
        block.ops, block.yields = list(ops), list(outputs)
        copier.renamed.update(zip(inputs, self.variables))
        accesses = [op for op in block.walk() if op.memory]
        written = {op.array for op in accesses if op.name != "load"}
        for memory in {op.array: None for op in accesses if op.name == "load"}:
            if memory.scope is Scope.LOCAL or (memory in outside and memory not in written):
                copier.memories[memory] = self._stand_in(memory)
            elif memory in outside:
                self.snapshots[memory] = private_like(memory, f"a copy of {memory.name}")
                copier.memories[memory] = private_like(memory)
                copy_array(copier, copier.memories[memory], self._stand_in(self.snapshots[memory]))
        self.results = self.ports(copier, copier.inline(block))
        self.kernel = tidy(kernel)

    def scalar(self, type: Type, value: Value | None = None) -> Param:
        self.kernel.scalars.append(param := Param(type, "a value"))
        if value:
            self.bound[param] = value
        return param

    def _stand_in(self, memory: Memory) -> Memory:
        self.kernel.arrays.append(stand_in := like(memory, Scope.GLOBAL))
        self.stand_ins[stand_in] = memory
        return stand_in

    def ports(self, builder: Builder, values: Sequence[Value]) -> list[Memory]:
        """Store each value in an array of its own, by which `OutlineSplicer` finds it."""
        ports = [Memory("a result", Scope.GLOBAL, value.type, (), ()) for value in values]
        for port, value in zip(ports, values):
            builder.store(port, (), value)
        self.kernel.arrays += ports
        return ports

    def reads(self) -> set[Memory]:
        """The outer kernel's arrays that a derivative may read."""
        return {self.stand_ins.get(memory, memory) for memory in self.kernel.memories(Scope.GLOBAL)} - {*self.results}

    def request(self, width: int) -> Request:
        results = set(self.results)
        shadowed = [n for n, array in enumerate(self.kernel.arrays) if array in results]
        return Request(tuple([(n, "same") for n in shadowed]), self._positions, (), width, ())


def copy_array(builder: Builder, target: Memory, source: Memory, *indices: Value) -> None:
    if len(indices) == len(target.shape):
        builder.store(target, indices, builder.load(source, indices))
    elif is_small_private(target) and isinstance(extent := target.shape[len(indices)], Const):
        for index in range(extent.value):
            copy_array(builder, target, source, *indices, const(index))
    else:
        builder.for_(target.shape[len(indices)], (), lambda index: copy_array(builder, target, source, *indices, index))


class _Outliner(BlockSplicer):
    def __init__(self, outline: Outline) -> None:
        super().__init__(Builder(outline.kernel))
        self._outline = outline

    def all_new(self, values: Iterable[Value]) -> list[Value]:
        values = list(values)
        for value in values:
            if value not in self.renamed and not isinstance(value, Const | Param):
                self.renamed[value] = self._outline.scalar(value.type, value)
        return super().all_new(values)

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        return () if op.name in ("check", "print") else super().rewrite(op, args)


class OutlineSplicer(BlockSplicer):
    """Copies derivatives of an outline back into the outer kernel."""

    def __init__(self, into: Builder, outline: Outline, seeds: Iterable[tuple[Value, Value]]) -> None:
        super().__init__(into, outline.stand_ins)
        self._outline = outline
        self._seeds = dict(seeds)
        self.renamed.update(outline.bound | self._seeds)
        self._given: dict[Memory | None, Value | None] = {}

    def results(
        self, kernel: Kernel, ports: Sequence[Memory | None], tape: Iterable[Memory] = ()
    ) -> list[Value | None]:
        """What `kernel` stores in these ports. The arrays of the `tape` become private ones."""
        tape, unwanted = list(tape), set(self._outline.results)
        for slot in tape:
            self.memories.setdefault(slot, private_like(slot))
        kernel.body.ops = [op for op in kernel.body.ops if op.memory not in unwanted]
        prune(kernel)
        self._given = dict.fromkeys(filter(None, ports))
        self.inline(check_accesses(kernel, {*tape, *filter(None, ports)}).body)
        return [self._given.get(port) for port in ports]

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.memory in self._given:
            self._given[op.memory] = args[-1]
            return ()
        if op.name == "add" and op.result.type.is_float:  # most seeds of a Jacobian are zero
            for old, new, other in zip(op.args, args, args[::-1]):
                if isinstance(new, Const) and not new.value and old is not new:
                    return (other,)
        return super().rewrite(op, args)

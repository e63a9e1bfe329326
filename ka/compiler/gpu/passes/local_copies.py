"""Gives each group a copy in local memory of the small arrays that all groups add to, or take extremes in.

These are arrays whose cells the data choose, as in a histogram, and those that every group goes through alike, as with
the weights of a layer norm. Their atomics would otherwise queue on a few addresses. Only a launch knows whether the
arrays are small, so the kernel has both ways, and the launch asks for as much local memory as they take.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.analysis.slices import Slice
from ka.compiler.gpu.passes.coarsen import can_coarsen, can_repeat
from ka.ir import I64, U32, Block, Builder, Kernel, Memory, Op, Rewriter, Scope, Type, Value, const
from ka.ir.folding import neutral
from ka.ir.hints import COLLIDING_ADD, SLIDING_ADD

_MAX_OPS = 400  # that are written twice
_MAX_WATCHED = 4  # adds at which a warp looks whether its lanes have one cell, as they do in sorted data
_CELLS_AN_ITEM = 8  # past this, clearing and scanning the copies costs more than they save


class Copied(NamedTuple):
    kernel: Kernel
    before: Block  # as in `Accumulated`
    after: Block
    arrays: list[Memory]  # their copies follow each other in the kernel's one local array


def copy_small_arrays(kernel: Kernel, accesses: Accesses, room: int) -> Copied:
    """After `mark_joint_adds`. `room` is in bytes."""
    arrays = _shared_arrays(kernel, accesses) if room and can_repeat(accesses) else []
    ops = kernel.body.ops
    first = next((n for n, op in enumerate(ops) if any(inner.memory in arrays for inner in op.walk())), None)
    if first is None or sum(1 for op in ops[first:] for _ in op.walk()) > _MAX_OPS:
        return Copied(kernel, Block(), Block(), [])
    copier, head, tail = _LocalCopier(kernel, arrays, str(accesses.reduction(arrays[0])), room), Block(), Block()
    head.ops, tail.ops = ops[:first], ops[first:]
    copier.inline(head)
    copier.both_ways(tail)
    return Copied(copier.kernel, copier.build((), copier.clear), copier.build((), copier.add_back), arrays)


def _shared_arrays(kernel: Kernel, accesses: Accesses) -> list[Memory]:
    """Of one type, and with one kind of atomic."""
    found = []
    atomics = [op for op in kernel.body.walk() if op.name == "atomic" and op.array.scope is Scope.GLOBAL]
    for memory in dict.fromkeys(op.array for op in atomics if op.attr != COLLIDING_ADD):
        if memory.type.size >= 4 and accesses.reduction(memory) in ("add", "min", "max"):
            own = [op for op in atomics if op.memory is memory]
            if _is_alike_in_groups(own) or (can_coarsen(kernel) and _is_scattered(kernel, own)):
                found.append(memory)
    kinds = [(memory.type, accesses.reduction(memory)) for memory in found]
    return [memory for memory, kind in zip(found, kinds) if kind == kinds[0]]


def _is_scattered(kernel: Kernel, atomics: Sequence[Op]) -> bool:
    sources = Slice(kernel)
    sources.add([index for op in atomics for index in op.indices])
    is_irregular = any(op.attr not in (COLLIDING_ADD, SLIDING_ADD) for op in atomics)
    return is_irregular and any(op.name == "load" for op in sources.ops)


def _is_alike_in_groups(atomics: Sequence[Op]) -> bool:
    """Whether their cells seem to follow from local ids and loops alone. A wrong guess costs only time."""
    pending = list({index for op in atomics for index in op.indices})
    seen, names = set(pending), set()
    for op in (value.op for value in pending):
        if op:
            names.add(op.name)
            pending += [arg for arg in op.args if arg not in seen]
            seen.update(op.args)
    return "local_id" in names and names.isdisjoint(("position", "group_id", "load"))


class _LocalCopier(Rewriter):
    def __init__(self, source: Kernel, arrays: list[Memory], kind: str, room: int) -> None:
        super().__init__(source)
        self.arrays, self.kind, type = arrays, kind, arrays[0].type
        self.pool = Memory.scratch("copies", Scope.LOCAL, type, (room // type.size,))
        self.nothing = neutral(kind, type)
        atomics = [op for op in source.body.walk() if op.memory in arrays]
        is_watched = kind == "add" and len(atomics) <= _MAX_WATCHED and not _is_alike_in_groups(atomics)
        self.local_kind = COLLIDING_ADD if is_watched else kind
        self.starts: dict[Memory, Value] = {}  # while adds go to the copies

    def _places(self) -> tuple[list[Value], Value]:
        """Where each copy starts and the last one ends, and whether the launch uses them."""
        places: list[Value] = [const(0)]
        too_many = self.pool.size + 1
        for array in self.arrays:
            size: Value = const(1)
            for extent in array.shape:
                size = self.op("min", self.op("mul", size, self.op("min", extent, too_many)), too_many)
            places.append(self.op("add", places[-1], size))
        items = self.op("mul", self.emit("repeats", (), (I64,))[0], self._threads())
        return places, self.op("le", places[-1], self.op("min", self.op("mul", items, _CELLS_AN_ITEM), self.pool.size))

    def _threads(self) -> Value:
        threads: Value = const(1)
        for axis in self.kernel.axes:
            threads = self.op("mul", threads, axis.workgroup)
        return threads

    def both_ways(self, block: Block) -> None:
        places, are_used = self._places()

        def with_copies() -> None:
            self.starts = dict(zip(self.arrays, places))
            self.inline(block)
            self.starts = {}

        self.if_(are_used, with_copies, partial(self.inline, block))

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.memory is None or op.memory not in self.starts:
            return self.copy(op, args)
        rank: Value = const(0, U32)
        for index, extent in zip(args, op.memory.shape):
            rank = self.op("add", self.op("mul", rank, self.cast(extent, U32)), self.cast(index, U32))
        cell = self.op("add", self.cast(rank, I64), self.starts[op.memory])
        return (self.atomic(self.local_kind, self.pool, [cell], args[-1]),)

    def _share_out(self, cells: Value, body: Callable[[Value], object]) -> None:
        """Among the group's threads. `body` takes a uint32."""
        me, threads, cells = (self.cast(value, U32) for value in (self.linear_id("local_id"), self._threads(), cells))

        def trip(cell: Value) -> list[Value]:
            self.when(self.op("lt", cell, cells), partial(body, cell))
            following = self.op("add", cell, threads)
            return [self.op("lt", following, cells), following]

        self.loop([me], trip)

    def clear(self) -> None:
        places, are_used = self._places()
        cells = self.select(are_used, places[-1], const(0))
        self._share_out(cells, lambda cell: self.store(self.pool, [self.cast(cell, I64)], self.nothing))
        self.emit("barrier")

    def add_back(self) -> None:
        self.emit("barrier")
        places, are_used = self._places()
        for array, start, stop in zip(self.arrays, places, places[1:]):
            cells = self.select(are_used, self.op("sub", stop, start), const(0))
            self._share_out(cells, partial(_add_cell, self, self.kind, self.pool, array, start))


def _add_cell(builder: Builder, kind: str, pool: Memory, array: Memory, start: Value, rank: Value) -> None:
    total, bits = builder.load(pool, [builder.op("add", start, builder.cast(rank, I64))]), Type(f"uint{pool.type.bits}")

    def add() -> None:
        indices, rest = [], rank
        for extent in (builder.cast(extent, U32) for extent in array.shape[:0:-1]):
            indices.append(builder.op("mod", rest, extent))
            rest = builder.op("floordiv", rest, extent)
        builder.atomic(kind, array, [builder.cast(index, I64) for index in (rest, *reversed(indices))], total)

    nothing = builder.bitcast(neutral(kind, pool.type), bits)
    builder.when(builder.op("ne", builder.bitcast(total, bits), nothing), add)

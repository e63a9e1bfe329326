"""Writes the kernel that runs several bodies in turn for each item, with their common cells in registers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ka.compiler.fusion.bodies import FixedBody, Ints, axes_of_rank, inner_sizes
from ka.compiler.passes.promote_private import promote_private
from ka.compiler.passes.simplify import simplify
from ka.ir import I64, Builder, Kernel, Memory, Op, Param, Rewriter, Scope, Type, Value, const
from ka.ir.hints import ROUNDED

_MAX_NAMES = 6


class JointSlot(NamedTuple):
    """An array of the joined kernel. It is an argument only if it is loaded or stored."""

    strides: Ints  # in elements. A cell has one for each axis of the range, and its argument lacks those of zero
    is_cell: bool
    is_loaded: bool
    is_stored: bool
    in_register: bool


class Joint(NamedTuple):
    """All that decides a joined kernel. Offsets and scalars do not, so like launches share one."""

    shape: Ints  # which splits the axes of each body's
    bodies: tuple[tuple[FixedBody, Ints], ...]  # with the slot of each operand
    slots: tuple[JointSlot, ...]


def fused_name(names: Iterable[str]) -> str:
    """Such as `kick+drift`."""
    parts = list(dict.fromkeys(part for name in names for part in name.split("+")))
    return "+".join(parts if len(parts) <= _MAX_NAMES else [*parts[: _MAX_NAMES - 2], "more", parts[-1]])


def argument(like: Memory, strides: Ints, shape: Sequence[Value] | None = None) -> Memory:
    """An array argument with these strides, and `like`'s name and type."""
    extents = [Param(I64, f"{like.name}.shape[{axis}]") for axis in range(len(strides))] if shape is None else shape
    last = like.is_complex
    steps = [*map(const, strides), *[const(1)] * last]
    return Memory(like.name, Scope.GLOBAL, like.type, [*extents, *[const(2)] * last], steps, is_complex=last)


def rounded(builder: Builder, value: Value) -> Value:
    """A value as memory would have held it: a product is not fused into the addition that takes it.

    Otherwise `a * b - a * b` would not be zero, and two kernels that recompute a value could disagree.
    """
    op = value.op
    if op and value.type.is_float and op.name in ("mul", "mul_zero"):
        return builder.pure(op.name, op.args, value.type, ROUNDED)
    return builder.op("neg", rounded(builder, op.args[0])) if op and op.name == "neg" else value


def join(joint: Joint) -> tuple[Kernel, list[int]]:
    """The kernel, and the extents that follow all the bodies' scalars."""
    first = joint.bodies[0][0].kernel
    kernel = Kernel(fused_name(body.kernel.name for body, _ in joint.bodies), axes_of_rank(len(joint.shape)))
    kernel.location, kernel.boundscheck, kernel.fastmath = first.location, False, first.fastmath
    builder, extents = Builder(kernel), dict[int, Param]()
    positions = [builder.id("position", axis) for axis in range(len(joint.shape))]
    arrays: dict[int, _JointArray] = {}
    for body, slots in joint.bodies:
        for memory, n in zip(body.kernel.arrays, slots):
            if n not in arrays:
                arrays[n] = _JointArray(memory, joint.slots[n], positions)
                arrays[n].load(builder)
        own = {memory: arrays[n] for memory, n in zip(body.kernel.arrays, slots)}
        splicer = _BodyPlacer(body, own, _positions_in(builder, body.shape, joint.shape, positions))
        scalars = [Param(scalar.type, scalar.name) for scalar in body.kernel.scalars]
        kernel.scalars += scalars
        splicer.renamed.update(zip(body.kernel.scalars, scalars))
        for name, n in body.extents.items():
            splicer.renamed[name] = extents.setdefault(n, Param(I64, f"extent{len(extents)}"))
        kernel.body.ops += splicer.run().body.ops
    for _, array in sorted(arrays.items()):
        array.store(builder)
        kernel.arrays += [array.memory] * (array.slot.is_loaded or array.slot.is_stored)
    kernel.scalars += extents.values()
    return simplify(promote_private(kernel)), list(extents)


def _positions_in(builder: Builder, coarse: Ints, fine: Ints, positions: Sequence[Value]) -> list[Value]:
    found: list[Value] = []
    for extent, inner in zip(coarse, inner_sizes(coarse)):
        total: Value = const(0)
        for position, step in zip(positions, inner_sizes(fine)):
            if inner <= step < inner * extent:
                total = builder.op("add", total, builder.op("mul", position, step // inner))
        found.append(total)
    return found


class _JointArray:
    def __init__(self, like: Memory, slot: JointSlot, positions: Sequence[Value]) -> None:
        self.slot = slot
        self.memory = argument(like, tuple(filter(None, slot.strides)) if slot.is_cell else slot.strides)
        self.indices = [position for position, stride in zip(positions, slot.strides) if stride and slot.is_cell]
        self.register = _register(like.type) if slot.in_register else None

    def load(self, builder: Builder) -> None:
        if self.register and self.slot.is_loaded:
            builder.store(self.register, (), builder.load(self.memory, self.indices))

    def store(self, builder: Builder) -> None:
        if self.register and self.slot.is_stored:
            builder.store(self.memory, self.indices, builder.load(self.register, ()))


def _register(type: Type) -> Memory:
    return Memory.scratch("cell", Scope.PRIVATE, type, ())


class _BodyPlacer(Rewriter):
    def __init__(self, body: FixedBody, arrays: dict[Memory, _JointArray], positions: Sequence[Value]) -> None:
        super().__init__(body.kernel)
        self._arrays, self._positions = arrays, positions

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "position":
            return [self._positions[op.attr]]
        if op.memory is None:
            return self.copy(op, args)
        array, types = self._arrays[op.memory], [result.type for result in op.results]
        if op.name == "store" and array.slot.is_cell:
            args = [rounded(self, args[0])]
        if array.register:
            return self.emit(op.name, args, types, memory=array.register)
        return self.emit(op.name, [*array.indices, *args], types, attr=op.attr, memory=array.memory)

"""The values of one vector of items, and the pure ops on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ka.compiler.analysis.affine import Form
from ka.ir import BOOL, I32, I64, Const, Memory, Op, Param, Type, Value, const
from ka.ir.ops import IDS
from ka_cpu.analysis.lanes import UNIT, is_small
from ka_cpu.llvm import arithmetic
from ka_cpu.llvm.conversions import cast
from ka_cpu.llvm.masks import Mask, lanes_below
from ka_cpu.llvm.writer import Reg, constant, table

if TYPE_CHECKING:
    from ka_cpu.llvm.context import FunctionContext
    from ka_cpu.llvm.memory import LaneAddresses


def _is_carried(value: Value) -> bool:
    return type(value) is Value and value.op is None


class VectorFrame:
    """A uniform value is held as a scalar, one with a stride as its first lane, and the rest as vectors."""

    def __init__(
        self, context: FunctionContext, mask: Mask, local_ids: Sequence[Reg] = (), slot: Reg | None = None
    ) -> None:
        self.context = context
        self.w = context.writer
        self.lanes = context.lanes
        self.width = mask.lanes
        self.mask = mask
        self.local_ids = local_ids  # of the first lane
        self.slot = slot or constant(0)  # of the first lane's private arrays
        self.values = context.values
        self.queued: dict[tuple[Memory, str, str, bool], tuple[LaneAddresses, dict[int, Reg]]] = {}  # for `atomics`
        self.shared: dict[tuple[Memory, Type], list[tuple[LaneAddresses, Reg]]] = {}  # see `atomics.update_shared`

    def under(self, mask: Mask) -> VectorFrame:
        return VectorFrame(self.context, mask, self.local_ids, self.slot)

    def get(self, value: Value) -> Reg:
        """The value as it is held."""
        if reg := self.values.get(value):
            return reg
        if isinstance(value, Const):
            return constant(value.value, value.type)
        if isinstance(value, Param):
            return self.context.parameter(value)
        assert value.op
        return self.sum(self.lanes.forms[value]) if self.lanes.is_sum(value) else self.compute(value.op)

    def sum(self, form: Form) -> Reg:
        total = constant(form.constant)
        parts = [self.w.mul(part, factor) for term, factor in form.terms.items() for part in self.addends(term)]
        for part in sorted(parts, key=lambda reg: reg.depth):
            total = self.w.add(total, part)
        return total

    def addends(self, value: Value) -> list[Reg]:
        """Scalars whose sum is `get(value)`. Those that change least often can then be added first."""
        if value.op and value.op.name == "position":
            return [self.context.origin[value.op.attr], self.local_ids[value.op.attr]]
        return [self.get(value)]

    def vector(self, value: Value) -> Reg:
        held = self.w.splat(self.get(value), self.width)
        return self.w.add(held, self.ramp(self.stride(value))) if self.lanes.is_strided(value) else held

    def held_like(self, value: Value, model: Value) -> Reg:
        return self.vector(value) if self.lanes.is_varying(model) else self.get(value)

    def lane(self, value: Value, lane: Reg) -> Reg:
        if self.lanes.is_strided(value):
            return self.w.add(self.get(value), self.w.mul(lane, self.stride(value)))
        return self.w.extract(self.get(value), lane)

    def stride(self, value: Value) -> Reg:
        """From one lane of a value that is not varying to the next."""
        stride = self.lanes.stride(value)
        assert stride is not None
        total = constant(stride.constant)
        for term, number in stride.terms.items():
            part = constant(number)
            for factor in self.lanes.factors(term):
                part = self.w.mul(part, self.get(factor))
            total = self.w.add(total, part)
        return total

    def ramp(self, stride: Reg) -> Reg:
        """Each lane's number times `stride`, in the type of `stride`."""
        if stride.number is not None:
            return table([lane * stride.number for lane in range(self.width)], stride.type)
        return self.w.mul(table(range(self.width), stride.type), self.w.splat(stride, self.width))

    def is_lazy(self, op: Op) -> bool:
        """Whether `get` computes the op wherever it is wanted."""
        result = op.results[0]
        if op.name in IDS or (self.lanes.is_sum(result) and not self.lanes.is_varying(result)):
            return True
        return result not in self.context.needed

    def compute(self, op: Op) -> Reg:
        name, result, w = op.name, op.results[0], self.w
        if name in IDS:
            return self._id(op)
        if name == "assume_uniform" and self.lanes.is_uniform(result) and not self.lanes.is_uniform(op.args[0]):
            return self.lane(op.args[0], self.mask.first)
        is_varying = self.lanes.is_varying(result)
        if is_varying and (shortcut := self._without_int64_vectors(op)):
            return shortcut
        if name == "select":
            condition, a, b = op.args
            flags = self.get(condition)
            return w.select(flags, self.held_like(a, result), self.held_like(b, result))
        if name == "and" and is_varying and result.type is BOOL:
            return w.binary("and", *map(self._flags, op.args))
        args = [self.vector(arg) if is_varying else self.get(arg) for arg in op.args]
        if name == "cast" or (name == "bitcast" and BOOL in (result.type, args[0].type)):
            return cast(w, self.context.target, args[0], result.type)
        if name == "bitcast":
            return w.convert("bitcast", args[0], result.type)
        if name == "bounds":
            inside = [self.inside(index, extent) for index, extent in zip(op.args[::2], op.args[1::2])]
            return w.all_of([w.splat(flags, args[0].lanes) for flags in inside])
        if name == "assume_uniform":
            return args[0]
        if name == "add" and self.width == 1 and result.type.is_float and any(map(_is_carried, op.args)):
            return w.binary("fadd", *args)  # a lone running sum waits on each add, and a fused one takes longer
        return arithmetic.apply(w, name, args, self.mask if is_varying else None, op.attr)

    def _flags(self, value: Value) -> Reg:
        """Comparing a vector of like floats takes one instruction, and spreading a scalar's flag takes five."""
        op = value.op
        if op and op.name == "ne" and op.args[0].type.is_float and self.lanes.is_uniform(value):
            return arithmetic.apply(self.w, "ne", [self.vector(arg) for arg in op.args])
        return self.vector(value)

    def inside(self, index: Value, extent: Value) -> Reg:
        """`0 <= index < extent`"""
        w, is_uniform = self.w, self.lanes.is_uniform
        if is_uniform(index) and is_uniform(extent):
            return w.compare("ult", self.get(index), self.get(extent))
        if self._counts_up(index) and is_uniform(extent):
            first = self.get(index)
            return w.both(w.invert(self._below(first, const(0))), self._below(first, extent))
        if (narrow := self.get(index).narrow) and is_uniform(extent):
            limit = w.convert("trunc", w.intrinsic("umin", self.get(extent), constant(1 << 31)), I32)
            return w.compare("ult", narrow, w.splat(limit, self.width))
        return w.compare("ult", self.vector(index), self.vector(extent))

    def _id(self, op: Op) -> Reg:
        w, context = self.w, self.context
        if op.name == "group_id":
            return context.group[int(op.attr)]
        if op.name == "position":
            return w.add(context.origin[op.attr], self.local_ids[op.attr])
        if op.name == "local_id":
            return self.local_ids[int(op.attr)]
        inside = [constant(True, BOOL, self.width)]
        if context.runs_padding:
            for axis, dimension in enumerate(context.kernel.axes):
                position, size = w.add(context.origin[axis], self.local_ids[axis]), self.get(dimension.size)
                along = axis == context.axis and self.width > 1
                inside.append(self._below(position, dimension.size) if along else w.compare("slt", position, size))
        return w.all_of([w.splat(flags, self.width) for flags in inside])

    def _is_small(self, value: Value) -> bool:
        return is_small(self.lanes.forms[value], self.context.small_values)

    def _counts_up(self, value: Value) -> bool:
        """Whether the lanes are consecutive, and far from wrapping round."""
        return self.lanes.stride(value) == UNIT and self._is_small(value)

    def _distance(self, first: Reg, limit: Value) -> Reg:
        """In lanes, clamped to the vector."""
        w, end = self.w, self.get(limit)
        distance = w.sub(end, first) if self._is_small(limit) else w.intrinsic("ssub.sat", end, first)
        return w.intrinsic("smin", w.intrinsic("smax", distance, constant(-1)), constant(self.width))

    def _below(self, first: Reg, limit: Value, or_equal: bool = False) -> Reg:
        return lanes_below(self.w, self.width, self.w.add(self._distance(first, limit), int(or_equal)))

    def _without_int64_vectors(self, op: Op) -> Reg | None:
        """Ids are compared and narrowed often, and int64 lanes take twice the registers."""
        w, name, a, b = self.w, op.name, op.args[0], op.args[-1]
        if a.type is not I64:
            return None
        to = op.results[0].type
        if name == "cast" and to.is_integer and self.lanes.is_strided(a):
            step = self.stride(a)
            step = w.convert("trunc", step, to) if step.number is None else constant(step.number, to)
            return w.add(w.splat(w.convert("trunc", self.get(a), to), self.width), self.ramp(step))
        if name not in ("lt", "le", "eq", "ne"):
            return None
        swapped = self.lanes.is_uniform(a)
        moving, fixed = (b, a) if swapped else (a, b)
        if not self.lanes.is_uniform(fixed) or not self._counts_up(moving):
            return None
        first = self.get(moving)
        if name in ("eq", "ne"):
            lane = w.splat(w.convert("trunc", self._distance(first, fixed), I32), self.width)
            return w.compare(name, table(range(self.width), I32), lane)
        flags = self._below(first, fixed, or_equal=(name == "le") != swapped)
        return w.invert(flags) if swapped else flags

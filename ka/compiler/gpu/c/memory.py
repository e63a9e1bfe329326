"""Declares a plan's arrays, and spells the accesses to them."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from ka.compiler.gpu.c import atomics
from ka.compiler.gpu.c.dialect import STORED_TYPES, Dialect, unsigned
from ka.compiler.gpu.c.values import ValuePrinter
from ka.compiler.gpu.c.warp_adds import AddBatch, warp_adds
from ka.compiler.gpu.passes.batch_loads import VECTOR_BYTES
from ka.compiler.gpu.passes.narrow import split_index
from ka.compiler.gpu.passes.plan import VariantPlan
from ka.compiler.gpu.program import MAX_CHOSEN_ITEMS
from ka.errors import CompileError, LaunchError
from ka.ir import BOOL, I32, I64, U32, Const, Memory, Op, Scope, Type, Value
from ka.ir.hints import JOINT_ADDS, unwidened

_MAX_INLINED_ADDS = {False: 32, True: 512}  # by whether the variant is the fast one. Their shuffles compile slowly.
_MAX_INLINED_IN_A_BLOCK = 128


class MemoryPrinter(ValuePrinter):
    def __init__(self, plan: VariantPlan, dialect: Dialect, spills_block: bool) -> None:
        super().__init__(plan, dialect, spills_block)
        self.items = math.prod(plan.kernel.workgroup or (MAX_CHOSEN_ITEMS,))
        self.arrays: dict[Memory, str] = {}
        self.scratch: dict[Type, int] = {}  # the length of the local array that group ops on each type share
        self._global = dialect.spaces[Scope.GLOBAL]

    @cached_property
    def _calls_adds(self) -> bool:
        """A call takes more registers, so the fast variant inlines unless one block would outgrow the code cache."""
        adds, body = self.plan.joint_adds, self.plan.body
        if len(adds) > _MAX_INLINED_ADDS[self.plan.is_fast]:
            return True
        return any(sum(op in adds for op in block.ops) > _MAX_INLINED_IN_A_BLOCK for block in body.all_blocks())

    def declarations(self) -> tuple[list[str], int, bool]:
        """Of the local and private arrays. Also the bytes of local memory, and whether a launch must ask for them."""
        dialect, kernel, lines = self.dialect, self.plan.kernel, []
        local = {f"shared_{type}": (type, size) for type, size in self.scratch.items()}
        for memory, name in self.arrays.items():
            if memory.scope is Scope.LOCAL and memory not in self.plan.qualifiers.tables:
                local[name] = memory.type, memory.size
            elif memory.scope is Scope.PRIVATE:
                lines.append(f"  {STORED_TYPES[memory.type]} {name}[{max(memory.size, 1)}];")
        sizes = {name: max(-(-type.size * size // 16), 1) * 16 for name, (type, size) in local.items()}
        total, offset = sum(sizes.values()), 0
        if total > dialect.local_bytes:
            raise LaunchError(
                f"kernel {kernel.name} needs {total} bytes of local memory, with padding and room for group "
                f"operations, but {dialect.device} allows {dialect.local_bytes}. Use smaller local arrays, or pass a "
                "scratch array.",
                kernel.location,
            )
        is_dynamic = total > dialect.static_local_bytes or bool(self.plan.copied)
        for name, (type, _) in local.items():
            place = offset if is_dynamic else None
            lines.append(f"  {dialect.local_array(name, STORED_TYPES[type], sizes[name] // type.size, place)}")
            offset += sizes[name]
        return lines, total, is_dynamic

    def _array(self, memory: Memory) -> str:
        return self.arrays.setdefault(memory, f"a{len(self.arrays)}")

    def _address(self, op: Op) -> str:
        return self._array(op.array) + self._offset(op)

    def _offset_type(self, memory: Memory) -> Type:
        return I64 if memory.scope is Scope.GLOBAL and not self.plan.is_fast else I32

    def _offset(self, op: Op) -> str:
        """Terms to add. The access is in bounds, so they cannot overflow."""
        terms, shifts, fixed = self._offset_parts(op)
        offset = f" + ({' + '.join(terms + shifts)})" if terms or shifts else ""
        return offset + (f" + {fixed}" if fixed else "")

    def _offset_parts(self, op: Op) -> tuple[list[str], list[str], int]:
        """The terms that vary, those that are fixed for a launch, and a constant."""
        memory, type = op.array, self._offset_type(op.array)
        terms, shifts, fixed = [], [], 0
        for index, stride in zip(op.indices, memory.strides):
            variable, shift = split_index(index)
            if variable:
                scaled = "" if isinstance(stride, Const) and stride.value == 1 else f" * {self._as(stride, type)}"
                terms.append(self._as(variable, type) + scaled)
            if isinstance(stride, Const):
                fixed += shift * stride.value
            elif shift:
                shifts.append(f"{shift} * {self._as(stride, type)}")
        return terms, shifts, fixed

    def _cell(self, op: Op) -> str:
        memory = op.array
        if memory in self.plan.qualifiers.tables:
            return self._constant(memory, f"0{self._offset(op)}")
        if memory in self.plan.qualifiers.volatile:
            return f"*(volatile {self.dialect.spaces[memory.scope]}{STORED_TYPES[memory.type]} *)({self._address(op)})"
        if memory.scope is Scope.GLOBAL and memory in self.plan.qualifiers.read_only:
            return self.dialect.read_only(self._address(op))
        return f"*({self._address(op)})"

    def _load(self, op: Op) -> None:
        self._define(op.result, self._cell(op) + " != 0" * (op.result.type is BOOL))

    def _aligned(self, op: Op) -> None:
        self._define(op.result, f"(size_t)({self._address(op)}) % {VECTOR_BYTES} == 0")

    def _load_vector(self, op: Op) -> None:
        type, vector = op.array.type, self._name(Value(U32))
        self._line(
            f"const uint4 {vector} = {self.dialect.read_only(f'(const {self._global}uint4 *)({self._address(op)})')};"
        )
        parts = [f"{vector}.{lane}" for lane in "xyzw"]
        if type.size == 8:
            parts = [f"((u64){high} << 32 | {low})" for low, high in zip(parts[::2], parts[1::2])]
        for result, part in zip(op.results, parts):
            self._define(result, self.scalars.bitcast(part, unsigned(type), type))

    def _store(self, op: Op) -> None:
        self._line(f"{self._cell(op)} = {self._as(op.args[-1], op.array.type)};")

    def _atomic(self, op: Op) -> None:
        memory, used = op.array, op.result in self.plan.used
        operands = [self._as(value, memory.type) for value in op.operands]
        if memory.scope is Scope.PRIVATE:
            self._load(op)
            new = atomics.updated(self.scalars, op.attr, memory.type, self._name(op.result), *operands)
            self._line(f"{self._cell(op)} = {new};")
            return
        if memory.type.size == 8 and not self.dialect.has_atomics64:
            message = f"{self.dialect.device} has no 64-bit atomics. Use a 32-bit array, or another backend."
            raise CompileError(message, op.location)
        fenced = memory in self.plan.qualifiers.fenced
        if fenced:
            is_signal = used or memory in self.plan.qualifiers.volatile  # else no item learns of another's progress
            self._fence(op, is_signal and memory.scope is Scope.GLOBAL)
        if op in self.plan.joint_adds:
            self._joint_adds(self.plan.joint_adds[op])
            return
        kind = "add" if op.attr in JOINT_ADDS else op.attr
        function = atomics.atomic(self.scalars, kind, memory.type, memory.scope, used)
        call = f"{function}({self._address(op)}, {', '.join(operands)})"
        if used:
            self._define(op.result, call + " != 0" * (memory.type is BOOL))
        else:
            self._line(f"{call};")
        if fenced and used:
            self._line(self.dialect.fence)

    def _joint_adds(self, adds: list[Op]) -> None:
        if not adds:
            return
        memory, kind, parts = adds[0].array, adds[0].attr, {add: self._offset_parts(add) for add in adds}
        shifts = None
        if len({(add.array, *parts[add][1]) for add in adds}) == 1:
            adds = sorted(adds, key=lambda add: parts[add][2])
            shifts = tuple(parts[add][2] - parts[adds[0]][2] for add in adds)
        values = [unwidened(add.operands[0]) for add in adds]
        if len({value.type for value in values}) > 1:
            values = [add.operands[0] for add in adds]
        operands, share = [" + ".join(parts[adds[0]][0]) or "0"], values[0].type
        for add, value in zip(adds, values):
            operands.append(" + ".join([self._array(add.array), *parts[add][1], str(parts[add][2])]))
            operands.append(self._as(value, share))
        batch = AddBatch(kind, memory.type, share, memory.scope, self._offset_type(memory), len(adds), shifts)
        self._line(f"{warp_adds(self.scalars, batch, self._calls_adds)}({', '.join(operands)});")

    def _fence(self, op: Op, must_span_groups: bool = True) -> None:
        if must_span_groups and not self.dialect.fence_spans_groups:
            raise CompileError(
                f"{self.dialect.device} cannot order memory between workgroups, so an item that learns of this atomic "
                "might miss stores made before it. Split the kernel into two launches, or use another backend.",
                op.location,
            )
        self._line(self.dialect.fence)

    def _constant(self, memory: Memory, position: str) -> str:
        """An element of a local array's repeated fill, from a table of bits: not every float has a literal."""
        bits, name = unsigned(memory.type), f"ka_table_{self._array(memory)}"
        if name not in self.scalars.helpers:
            words = np.array([constant.value for constant in memory.fill], memory.type.dtype).view(bits.dtype)
            entries = ", ".join(self.scalars.literal(Const(bits, word)) for word in words.tolist())
            self.scalars.helpers[name] = f"{self.dialect.table} {bits} {name}[] = {{{entries}}};"
        if len(memory.fill) < memory.size:
            position = f"{position} % {len(memory.fill)}"
        return self.scalars.bitcast(f"{name}[{position}]", bits, memory.type)

    def _fill_local_arrays(self) -> None:
        local, tables = self.plan.kernel.memories(Scope.LOCAL), self.plan.qualifiers.tables
        filled = [memory for memory in local if memory.fill and memory not in tables]
        for memory in filled:
            value = self.scalars.literal(memory.fill[0]) if len(memory.fill) == 1 else self._constant(memory, "e")
            self._line(f"for (int e = me; e < {memory.size}; e += items) {self._array(memory)}[e] = {value};")
        if filled:
            self._line(self.dialect.barrier)

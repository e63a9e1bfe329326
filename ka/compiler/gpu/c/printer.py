"""Spells a plan's statements as C. It decides nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ka.abi import reports
from ka.abi.block import TAG_WORD, layout
from ka.compiler.gpu.c import atomics, groups
from ka.compiler.gpu.c.dialect import C_TYPES, STORED_TYPES, Dialect, unsigned
from ka.compiler.gpu.c.ids import Ids
from ka.compiler.gpu.c.scalars import OPERATORS, Scalars
from ka.compiler.gpu.passes.batch_loads import VECTOR_BYTES
from ka.compiler.gpu.passes.launch_test import INT32_MAX
from ka.compiler.gpu.passes.loop_bounds import opaque_bounds
from ka.compiler.gpu.passes.narrow import split_index
from ka.compiler.gpu.passes.plan import Plan
from ka.compiler.gpu.program import MAX_CHOSEN_ITEMS
from ka.errors import CompileError
from ka.ir import BOOL, F64, I32, I64, U32, U64, Block, Const, Memory, Op, Param, Scope, Type, Value
from ka.ir.ops import ELEMENTWISE, GROUP_OPS, IDS

_IN_32_BITS = frozenset("add sub mul neg min max floordiv mod and shr eq ne lt le".split())


class Printer:
    """After `statements`, the attributes say what they need declared."""

    def __init__(self, plan: Plan, dialect: Dialect, spills_block: bool) -> None:
        self.plan, self.dialect = plan, dialect
        self.scalars = Scalars(dialect)
        self.items = math.prod(plan.kernel.workgroup or (MAX_CHOSEN_ITEMS,))
        self.ids = Ids(plan, dialect, self._name)
        self.arrays: dict[Memory, str] = {}
        self.scratch: dict[Type, int] = {}  # the length of the local array that group ops on each type share
        self.reports = False
        self._spills = spills_block
        self._opaque = opaque_bounds(plan.kernel, plan.accesses.read_only) if dialect.ptx_version else {}
        self._words = layout(plan.kernel).params
        self._params: list[str] = []
        self._names: dict[Value, str] = {}
        self._lines: list[str] = []
        self._indent = "  "
        self._location = plan.kernel.location

    def statements(self) -> tuple[list[str], list[str]]:
        """What defines the parameters and ids, and the code."""
        ids = self.ids.definitions()
        self._fill_local_arrays()
        self._block(self.plan.before)
        self._nested("{", self.plan.body, [])
        self._line("} done:;")
        self._block(self.plan.after)
        return [f"  {line}" for line in self._params + ids], self._lines

    # Values

    def _held_as(self, value: Value) -> Type:
        if value.type is I64:
            small = abs(value.value) <= INT32_MAX if isinstance(value, Const) else value in self.plan.narrow.values
            return I32 if small else I64
        return value.type

    def _name(self, value: Value) -> str:
        """As it is held."""
        if isinstance(value, Const):
            return self.scalars.literal(Const(self._held_as(value), value.value))
        if value not in self._names:
            self._names[value] = f"v{len(self._names)}"
            if isinstance(value, Param):
                type = self._held_as(value)
                word = f"({unsigned(type)}){self.dialect.word(self._words[value], self._spills)}"
                initial = self.scalars.bitcast(word, unsigned(type), type)
                self._params.append(f"const {self._c_type(value)} {self._names[value]} = {initial};")
        return self._names[value]

    def _as(self, value: Value, type: Type) -> str:
        return self._name(value) if self._held_as(value) is type else f"({type}){self._name(value)}"

    def _operand(self, op: Op, value: Value, type: Type) -> str:
        if value not in self._opaque.get(op, ()):
            return self._as(value, type)
        hidden = Value(type)
        self._line(f"const {C_TYPES[type]} {self._name(hidden)} = {self.scalars.opaque(self._as(value, type), type)};")
        return self._name(hidden)

    def _c_type(self, value: Value) -> str:
        if value.type is F64 and not self.dialect.has_float64:
            location = value.op.location if value.op else self.plan.kernel.location
            raise CompileError(f"{self.dialect.device} has no float64. Use float32, or another backend.", location)
        return C_TYPES[self._held_as(value)]

    def _line(self, text: str) -> None:
        self._lines.append(self.dialect.located(self._indent + text, self._location))

    def _define(self, value: Value, expression: str) -> None:
        self._line(f"const {self._c_type(value)} {self._name(value)} = {expression};")

    # Control

    def _block(self, block: Block) -> None:
        enclosing = self._location
        for op in block.ops:
            self._location = op.location or enclosing
            if op.name in ELEMENTWISE:
                self._define(op.result, self._elementwise(op))
            elif op.name in IDS:
                self._define(op.result, self.ids.spell(op.name, op.attr, *map(self._name, op.args)))
            elif op.name in GROUP_OPS:
                self._group_op(op)
            else:
                getattr(self, f"_{op.name}")(op)
        self._location = enclosing

    def _nested(self, opening: str, block: Block, targets: Sequence[Value | str]) -> None:
        self._line(opening)
        self._indent += "  "
        self._block(block)
        for target, value in zip(targets, block.yields):
            self._line(f"{target if isinstance(target, str) else self._name(target)} = {self._name(value)};")
        self._indent = self._indent[:-2]

    def _if(self, op: Op) -> None:
        for result in op.results:
            self._line(f"{self._c_type(result)} {self._name(result)};")
        self._nested(f"if ({self._name(op.args[0])}) {{", op.blocks[0], op.results)
        if op.results or op.blocks[1].ops:
            self._nested("} else {", op.blocks[1], op.results)
        self._line("}")

    def _carry(self, op: Op, initial: Iterable[Value], params: Iterable[Value]) -> str:
        """Declares a loop's results. Each trip starts by copying them, so that it can assign them in any order."""
        copies = ""
        for result, value, param in zip(op.results, initial, params):
            self._line(f"{self._c_type(result)} {self._name(result)} = {self._name(value)};")
            copies += f" const {self._c_type(param)} {self._name(param)} = {self._name(result)};"
        return copies

    def _for(self, op: Op) -> None:
        (body,) = op.blocks
        copies = self._carry(op, op.args[1:], body.params[1:])
        i, count = self._name(body.params[0]), self._operand(op, op.args[0], self._held_as(op.args[0]))
        if op.attr == "rolled":
            self._line("#pragma unroll 1")
        header = f"for ({self._c_type(body.params[0])} {i} = 0; {i} < {count}; {i}++) {{"
        self._nested(header + copies, body, op.results)
        self._line("}")

    def _loop(self, op: Op) -> None:
        (body,) = op.blocks
        copies = self._carry(op, op.args, body.params)
        again = self._name(Value(BOOL))
        waits = op in self.plan.waiting_loops
        # Were the exit plain to see, a compiler could move a lock's release behind the lanes that wait for it.
        self._line(f"{'volatile ' * waits}bool {again};")
        self._nested("do {" + copies, body, [again, *op.results])
        if waits and self.plan.leaves_on_fault:  # the item that it waits for may have stopped
            peek = self.dialect.peek(U32, Scope.GLOBAL)
            faulted = self.scalars.helper("faulted", "bool", f"{self._global}u32 *p", f"return {peek} != 0;")
            self._line(f"  if ({again} && {faulted}({self._counter(reports.FAULT_CLAIM)})) goto done;")
        self._line(f"}} while ({again});")

    # Pure ops

    def _elementwise(self, op: Op) -> str:
        type = op.args[0].type
        if type is I64 and op.name in _IN_32_BITS and I64 not in map(self._held_as, (*op.args, op.result)):
            type = I32
            if op.name in OPERATORS:  # the launch test rules overflow out, and the compiler gains by knowing
                return f" {OPERATORS[op.name]} ".join(self._operand(op, arg, type) for arg in op.args)
        operands = [self._operand(op, arg, type) for arg in op.args]
        if type.is_integer and isinstance(op.args[-1], Const):
            if cheaper := self.scalars.by_constant(op.name, type, operands[0], op.args[-1].value):
                return cheaper
        return self.scalars.elementwise(op.name, type, *operands)

    def _cast(self, op: Op) -> None:
        if division := self.plan.narrow.divisions.get(op.result):
            operands = [self._as(arg, U32) for arg in division.args]
            self._define(op.result, self.scalars.elementwise(division.name, U32, *operands))
            return
        self._define(op.result, self.scalars.cast(self._name(op.args[0]), self._held_as(op.args[0]), op.result.type))

    def _bitcast(self, op: Op) -> None:
        source = op.args[0].type
        self._define(op.result, self.scalars.bitcast(self._as(op.args[0], source), source, op.result.type))

    def _select(self, op: Op) -> None:
        self._define(op.result, "{} ? {} : {}".format(*map(self._name, op.args)))

    def _bounds(self, op: Op) -> None:
        tests = []
        for pair in zip(op.args[::2], op.args[1::2]):
            type = U64 if I64 in map(self._held_as, pair) else U32
            tests.append(f"({self._as(pair[0], type)} < {self._as(pair[1], type)})")
        self._define(op.result, " & ".join(tests))

    def _assume_uniform(self, op: Op) -> None:
        self._define(op.result, self._name(op.args[0]))

    def _repeats(self, op: Op) -> None:
        self._define(op.result, "repeats")

    def _is_leader(self, op: Op) -> None:
        self._define(op.result, "me == 0")

    # Memory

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
        if memory in self.plan.accesses.tables:
            return self._constant(memory, f"0{self._offset(op)}")
        if memory in self.plan.accesses.volatile:
            return f"*(volatile {self.dialect.spaces[memory.scope]}{STORED_TYPES[memory.type]} *)({self._address(op)})"
        if memory.scope is Scope.GLOBAL and memory in self.plan.accesses.read_only:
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
        fenced = memory in self.plan.accesses.fenced
        if fenced:
            self._fence(op)
        if op in self.plan.joint_adds:
            self._joint_adds(self.plan.joint_adds[op])
            return
        function = atomics.atomic(self.scalars, op.attr, memory.type, memory.scope, used)
        call = f"{function}({self._address(op)}, {', '.join(operands)})"
        if used:
            self._define(op.result, call + " != 0" * (memory.type is BOOL))
        else:
            self._line(f"{call};")
        if fenced and used:
            self._fence(op)

    def _joint_adds(self, adds: list[Op]) -> None:
        if not adds:
            return
        memory, operands = adds[0].array, [" + ".join(self._offset_parts(adds[0])[0]) or "0"]
        for add in adds:
            _, shifts, fixed = self._offset_parts(add)
            operands.append(" + ".join([self._array(add.array), *shifts, str(fixed)]))
            operands.append(self._as(add.operands[0], memory.type))
        function = atomics.colliding_adds(self.scalars, memory.type, memory.scope, self._offset_type(memory), len(adds))
        self._line(f"{function}({', '.join(operands)});")

    def _fence(self, op: Op) -> None:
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
        local, tables = self.plan.kernel.memories(Scope.LOCAL), self.plan.accesses.tables
        filled = [memory for memory in local if memory.fill and memory not in tables]
        for memory in filled:
            value = self.scalars.literal(memory.fill[0]) if len(memory.fill) == 1 else self._constant(memory, "e")
            self._line(f"for (int e = me; e < {memory.size}; e += items) {self._array(memory)}[e] = {value};")
        if filled:
            self._line(self.dialect.barrier)

    # Collectives

    def _barrier(self, op: Op) -> None:
        self._line(self.dialect.barrier)

    def _group_op(self, op: Op) -> None:
        type = op.result.type
        self.scratch[type] = max(self.scratch.get(type, 0), groups.scratch_size(self.scalars, op, self.items))
        value, *source = (self._as(arg, arg.type) for arg in op.args)
        operands = ", ".join([value, f"shared_{type}", "me", "items", *source])
        self._define(op.result, f"{groups.group_op(self.scalars, op)}({operands})")

    # Reports

    @property
    def _global(self) -> str:
        return self.dialect.spaces[Scope.GLOBAL]

    def _counter(self, word: int) -> str:
        return f"({self._global}u32 *)(reports + {word})"

    def _record(self, op: Op, payload: Sequence[Value]) -> str:
        """A call that writes the op's record."""
        self.reports = True
        words = [f"{self.dialect.word(TAG_WORD, self._spills)} + {op.attr}", *map(self._name, payload)]
        if op.name == "print":
            add, peek = atomics.atomic(self.scalars, "add", U32, Scope.GLOBAL), self.dialect.peek(U32, Scope.GLOBAL)
            room = f"""{self._global}u32 *const p = {self._counter(reports.PRINT_USED)};
if ({peek} > {reports.PRINT_WORDS}) return;
const u32 at = {reports.PRINT_RECORDS} + {add}(p, {len(words)});
if (at + {len(words)} > {reports.REPORT_WORDS}) return;"""
        else:
            swap = atomics.atomic(self.scalars, "cas", U32, Scope.GLOBAL)
            room = f"""if ({swap}({self._counter(reports.FAULT_CLAIM)}, 0, 1) != 0) return;
const u32 at = {reports.FAULT_RECORD};"""
        stores = " ".join(f"reports[at + {n}] = x{n};" for n in range(len(words)))
        parameters = f"{self._global}i64 *reports" + "".join(f", i64 x{n}" for n in range(len(words)))
        name = f"{'print' if op.name == 'print' else 'fault'}{len(words)}"
        function = self.scalars.helper(name, "void", parameters, f"{room}\n{stores}\n{self.dialect.after_report}")
        return f"{function}(reports, {', '.join(words)});"

    def _check(self, op: Op) -> None:
        self._line(f"if (!{self._name(op.args[0])}) {{ {self._record(op, op.args[1:])} goto done; }}")

    def _report(self, op: Op) -> None:
        self._line(self._record(op, op.args))

    _print = _report

"""Names a plan's values, and spells the ops that only compute."""

from __future__ import annotations

from ka.abi.block import layout
from ka.compiler.gpu.c.dialect import C_TYPES, Dialect, unsigned
from ka.compiler.gpu.c.ids import GridIds
from ka.compiler.gpu.c.scalars import OPERATORS, Scalars
from ka.compiler.gpu.passes.launch_test import INT32_MAX
from ka.compiler.gpu.passes.loop_bounds import opaque_bounds
from ka.compiler.gpu.passes.plan import VariantPlan
from ka.errors import CompileError
from ka.ir import F64, I32, I64, U32, U64, Const, Op, Param, Type, Value
from ka.ir.hints import ROUNDED

_IN_32_BITS = frozenset("add sub mul neg min max floordiv mod and shr eq ne lt le".split())


class ValuePrinter:
    def __init__(self, plan: VariantPlan, dialect: Dialect, spills_block: bool) -> None:
        self.plan, self.dialect = plan, dialect
        self.scalars = Scalars(dialect)
        self.ids = GridIds(plan, dialect, self._name)
        self._spills = spills_block
        self._opaque = opaque_bounds(plan.kernel, plan.qualifiers.read_only) if dialect.ptx_version else {}
        self._words = layout(plan.kernel).params
        self._params: list[str] = []
        self._names: dict[Value, str] = {}
        self._lines: list[str] = []
        self._indent = "  "
        self._location = plan.kernel.location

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

    # Pure ops

    def _elementwise(self, op: Op) -> str:
        type = op.args[0].type
        if type is I64 and op.name in _IN_32_BITS and I64 not in map(self._held_as, (*op.args, op.result)):
            type = I32
            if op.name in OPERATORS:  # the launch test rules overflow out, and the compiler gains by knowing
                return f" {OPERATORS[op.name]} ".join(self._operand(op, arg, type) for arg in op.args)
        operands = [self._operand(op, arg, type) for arg in op.args]
        if op.attr == ROUNDED and op.name == "mul":
            return self.scalars.rounded_product(type, *operands)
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

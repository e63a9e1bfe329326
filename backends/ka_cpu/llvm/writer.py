"""Writes one LLVM function as text.

Pure instructions are shared and lifted out of loops as they are written, which spares LLVM's slowest passes.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from ka.ir import BOOL, F32, F64, I32, I64, TYPES, Type
from ka_cpu.llvm.long_blocks import cut_long_blocks

POINTER: Any = None  # in place of a `Type`
MAX_LANES = 64

# A half is held as its bits: LLVM would call run-time routines that the process may not have.
_SPELLING = {type: f"i{type.bits}" for type in TYPES} | {BOOL: "i1", F32: "float", F64: "double", POINTER: "ptr"}
_MANGLING = _SPELLING | {F32: "f32", F64: "f64", POINTER: "p0"}
_MAX_LIFTED = 1000  # out of one loop. More would only be spilled, in time that grows with their square.
_LIKELY = {None: "", True: ", !prof !0", False: ", !prof !1"}
_METADATA = """
!0 = !{!"branch_weights", i32 2000, i32 1}
!1 = !{!"branch_weights", i32 1, i32 2000}
!2 = !{}
!3 = !{i32 1}
"""
INVARIANT, NONTEMPORAL = ", !invariant.load !2", ", !nontemporal !3"


def spell(type: Type, lanes: int = 1) -> str:
    return _SPELLING[type] if lanes == 1 else f"<{lanes} x {_SPELLING[type]}>"


def mangle(type: Type, lanes: int = 1) -> str:
    return _MANGLING[type] if lanes == 1 else f"v{lanes}{_MANGLING[type]}"


class Reg:
    """An LLVM value: a scalar if it has one lane. `depth` counts the loops round its definition."""

    __slots__ = ("depth", "lanes", "narrow", "number", "text", "type")

    def __init__(self, text: str, type: Type, lanes: int = 1, depth: int = 0, number: Any = None) -> None:
        self.text = text
        self.type = type
        self.lanes = lanes
        self.depth = depth
        self.number = number  # of a constant, the same in every lane
        self.narrow: Reg | None = None  # the int32 that this int64 was extended from

    def __str__(self) -> str:
        return f"{spell(self.type, self.lanes)} {self.text}"

    def like(self, number: Any) -> Reg:
        return constant(number, self.type, self.lanes)


Operand: TypeAlias = Reg | int | float
Arm: TypeAlias = Callable[[], Sequence[Reg] | None]


def constant(number: Any, type: Type = I64, lanes: int = 1) -> Reg:
    if type is BOOL:
        text = "true" if number else "false"
    elif type in (F32, F64):
        text = "0x" + struct.pack(">d", type.dtype.type(number)).hex()
    elif type.is_float:
        text = str(type.dtype.type(number).view("i2"))
    else:
        number = type.wrap(int(number))
        text = str(number)
    return Reg(text if lanes == 1 else f"splat ({_SPELLING[type]} {text})", type, lanes, 0, number)


def table(numbers: Sequence[int], type: Type = I64) -> Reg:
    """A vector of integer or boolean constants."""
    parts = [constant(number, type) for number in numbers]
    return parts[0] if len(parts) == 1 else Reg(f"<{', '.join(map(str, parts))}>", type, len(parts))


class Module:
    def __init__(self, attributes: str = "") -> None:
        self.attributes = attributes
        self.functions: dict[str, str] = {}
        self._data: dict[object, str] = {}

    def text(self) -> str:
        return "\n".join(self.functions.values()) + f"\nattributes #0 = {{ nounwind {self.attributes} }}{_METADATA}"

    def data(self, key: object, values: Sequence[Reg]) -> Reg:
        """The address of an array of constants, defined once for each key."""
        if key not in self._data:
            name = self._data[key] = f"@data{len(self._data)}"
            kind = f"[{len(values)} x {spell(values[0].type)}]"
            self.functions[name] = f"{name} = private constant {kind} [{', '.join(map(str, values))}], align 64"
        return Reg(self._data[key], POINTER)

    def helper(self, name: str, types: Sequence[Type], body: Callable[..., Reg | None]) -> str:
        """Define, once, an internal function whose code is written by `body(writer, *parameters)`."""
        if name not in self.functions:
            writer = Writer(self, types)
            writer.finish(name, body(writer, *writer.parameters), "internal")
        return name


class Writer:
    def __init__(self, module: Module, parameter_types: Sequence[Type]) -> None:
        self.module = module
        self.parameters = [Reg(f"%p{n}", type) for n, type in enumerate(parameter_types)]
        self.label = "entry"
        self._allocas = ["entry:"]
        self._lines: list[str] = []
        self._chunks = [self._lines]
        self._count = 0
        self._known: dict[str, Reg] = {}
        self._scope: list[str] = []  # the keys of `_known` that go when the current arm or loop ends
        self._preheaders: list[tuple[list[str], list[str]]] = []  # the lines and scope before each open loop
        self._floor = 0  # nothing is lifted to a lower depth
        self._buffers: dict[int, Reg] = {}

    def finish(self, name: str, result: Reg | None, linkage: str = "") -> None:
        self.line(f"ret {result or 'void'}")
        returns = spell(result.type, result.lanes) if result else "void"
        head = f"define {linkage} {returns} @{name}({', '.join(map(str, self.parameters))}) #0 {{\n"
        body = cut_long_blocks([line for chunk in self._chunks for line in chunk])
        self.module.functions[name] = head + "\n".join([*self._allocas, *body]) + "\n}"

    # Instructions

    @property
    def depth(self) -> int:
        return len(self._preheaders)

    def line(self, text: str) -> None:
        self._lines.append(text)

    def _name(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def effect(self, type: Type, lanes: int, text: str) -> Reg:
        """An instruction that stays where it is."""
        name = self._name()
        self._lines.append(f"{name} = {text}")
        return Reg(name, type, lanes, len(self._preheaders))

    def pure(self, type: Type, lanes: int, text: str, *operands: Reg) -> Reg:
        """An instruction that cannot trap, and depends on nothing but `operands`."""
        known = self._known.get(text)
        if known is None or known.type is not type:
            depth = self._floor
            for operand in operands:
                if operand.depth > depth:
                    depth = operand.depth
            if depth < len(self._preheaders) and len(self._preheaders[depth][1]) > _MAX_LIFTED:
                depth = len(self._preheaders)
            lines, scope = self._preheaders[depth] if depth < len(self._preheaders) else (self._lines, self._scope)
            known = self._known[text] = Reg(self._name(), type, lanes, depth)
            lines.append(f"{known.text} = {text}")
            scope.append(text)
        return known

    def binary(self, opcode: str, a: Reg, b: Operand) -> Reg:
        b = b if isinstance(b, Reg) else a.like(b)
        return self.pure(a.type, a.lanes, f"{opcode} {a}, {b.text}", a, b)

    def _commuting(self, opcode: str, a: Reg, b: Operand, neutral: int, fold: Callable[[int, int], int]) -> Reg:
        b = b if isinstance(b, Reg) else a.like(b)
        if a.number is not None:
            if b.number is not None:
                return a.like(fold(a.number, b.number))
            a, b = b, a
        if b.number == neutral:
            return a
        return b if b.number == 0 else self.binary(opcode, a, b)

    def add(self, a: Reg, b: Operand) -> Reg:
        return self._commuting("add", a, b, 0, int.__add__)

    def mul(self, a: Reg, b: Operand) -> Reg:
        return self._commuting("mul", a, b, 1, int.__mul__)

    def sub(self, a: Reg, b: Reg) -> Reg:
        return self.binary("sub", a, b) if b.number is None else self.add(a, -b.number)

    def both(self, a: Reg, b: Reg) -> Reg:
        return self._commuting("and", a, b, True, int.__and__)

    def all_of(self, conditions: Sequence[Reg]) -> Reg:
        """Those from outer loops are joined first, so that their part is lifted."""
        total = constant(True, BOOL, conditions[0].lanes if conditions else 1)
        for condition in sorted(conditions, key=lambda reg: reg.depth):
            total = self.both(total, condition)
        return total

    def invert(self, a: Reg) -> Reg:
        return self.binary("xor", a, -1)

    def compare(self, predicate: str, a: Reg, b: Operand) -> Reg:
        b = b if isinstance(b, Reg) else a.like(b)
        return self.pure(BOOL, a.lanes, f"{'f' if a.type in (F32, F64) else 'i'}cmp {predicate} {a}, {b.text}", a, b)

    def select(self, condition: Reg, a: Reg, b: Operand) -> Reg:
        b = b if isinstance(b, Reg) else a.like(b)
        if condition.number is not None or a.text == b.text:
            return a if condition.number else b
        return self.pure(a.type, a.lanes, f"select {condition}, {a}, {b}", condition, a, b)

    def opaque(self, a: Reg) -> Reg:
        """`a`, hidden from LLVM's loop strength reduction, which spends long on nests and gains nothing."""
        for _ in range(2 if a.number is None else 0):  # LLVM takes one `freeze` off a counter
            a = self.pure(a.type, a.lanes, f"freeze {a}", a)
        return a

    def convert(self, opcode: str, a: Reg, to: Type) -> Reg:
        if spell(a.type) == spell(to):
            return Reg(a.text, to, a.lanes, a.depth)
        return self.pure(to, a.lanes, f"{opcode} {a} to {spell(to, a.lanes)}", a)

    def intrinsic(self, name: str, first: Reg, *others: Reg) -> Reg:
        """A pure intrinsic whose result is like its first operand."""
        result: Reg = self.call(f"llvm.{name}.{mangle(first.type, first.lanes)}", [first, *others], first, pure=True)
        return result

    def call(self, function: str, args: Sequence[Reg], like: Reg | None = None, pure: bool = False) -> Any:
        """The result has the type of `like`."""
        returns = spell(like.type, like.lanes) if like else "void"
        if function not in self.module.functions:
            types = ", ".join([spell(arg.type, arg.lanes) for arg in args])
            self.module.functions[function] = f"declare {returns} @{function}({types})"
        text = f"call {returns} @{function}({', '.join(map(str, args))})"
        if like is None:
            return self.line(text)
        return self.pure(like.type, like.lanes, text, *args) if pure else self.effect(like.type, like.lanes, text)

    # Vectors

    def splat(self, a: Reg, lanes: int) -> Reg:
        if a.lanes == lanes:
            return a
        if a.number is not None:
            return constant(a.number, a.type, lanes)
        kind = spell(a.type, lanes)
        one = self.pure(a.type, lanes, f"insertelement {kind} poison, {a}, i32 0", a)
        return self.pure(a.type, lanes, f"shufflevector {one}, {kind} poison, <{lanes} x i32> zeroinitializer", one)

    def extract(self, a: Reg, lane: Reg | int) -> Reg:
        lane = constant(lane) if isinstance(lane, int) else lane
        return a if a.lanes == 1 else self.pure(a.type, 1, f"extractelement {a}, {lane}", a, lane)

    def pack(self, scalars: Sequence[Reg]) -> Reg:
        type, lanes = scalars[0].type, len(scalars)
        vector = Reg("poison", type, lanes)
        for lane, scalar in enumerate(scalars):
            vector = self.pure(type, lanes, f"insertelement {vector}, {scalar}, i32 {lane}", vector, scalar)
        return vector

    def shuffle(self, a: Reg, order: Sequence[int], b: Reg | None = None) -> Reg:
        """Lanes of `a`, then of `b`, by number."""
        b = b or a
        if len(order) == 1:
            return self.extract(a if order[0] < a.lanes else b, order[0] % a.lanes)
        if list(order) == list(range(a.lanes)):
            return a
        return self.pure(a.type, len(order), f"shufflevector {a}, {b}, {table(order, I32)}", a, b)

    def bits(self, flags: Reg) -> Reg:
        """An int64 with a bit for each lane."""
        if flags.number is not None:
            return constant((1 << flags.lanes) - 1 if flags.number else 0)
        if flags.lanes == 1:
            return self.convert("zext", flags, I64)
        packed = self.pure(I64, 1, f"bitcast {flags} to i{flags.lanes}", flags)
        return packed if flags.lanes == 64 else self.pure(I64, 1, f"zext i{flags.lanes} {packed.text} to i64", packed)

    def any(self, flags: Reg) -> Reg:
        return flags if flags.lanes == 1 else self.compare("ne", self.bits(flags), 0)

    def lowest(self, bits: Reg) -> Reg:
        return self.intrinsic("cttz", bits, constant(True, BOOL))

    # Memory

    def alloca(self, nbytes: int) -> Reg:
        name = self._name()
        self._allocas.append(f"{name} = alloca [{nbytes} x i8], align 64")
        return Reg(name, POINTER)

    def variable(self, initial: Reg) -> Reg:
        """A place that holds the constant `initial` when the function starts."""
        name = self._name()
        self._allocas += (f"{name} = alloca {spell(initial.type, initial.lanes)}", f"store {initial}, ptr {name}")
        return Reg(name, POINTER)

    def buffer(self, number: int) -> Reg:
        """Stack space for a vector, which the next user of that number overwrites."""
        if number not in self._buffers:
            self._buffers[number] = self.alloca(8 * MAX_LANES)
        return self._buffers[number]

    def spill(self, vector: Reg, number: int) -> Reg:
        self.store(vector, self.buffer(number))
        return self.buffer(number)

    def offset(self, pointer: Reg, count: Reg | int, type: Type = I64) -> Reg:
        """`pointer` moved by `count` elements of `type`."""
        count = constant(count) if isinstance(count, int) else count
        if count.number == 0 and count.lanes <= pointer.lanes:
            return pointer
        text = f"getelementptr {'i8' if type is BOOL else spell(type)}, {pointer}, {count}"
        return self.pure(POINTER, max(pointer.lanes, count.lanes), text, pointer, count)

    def load(self, pointer: Reg, type: Type, lanes: int = 1) -> Reg:
        return self.effect(type, lanes, f"load {spell(type, lanes)}, {pointer}, align 1")

    def store(self, value: Reg, pointer: Reg) -> None:
        self._lines.append(f"store {value}, {pointer}, align 1")

    def word(self, pointer: Reg, index: Reg | int, type: Type = I64) -> Reg:
        """An 8-byte word's content, which stays the same for the whole call."""
        place = self.offset(pointer, index)
        return self.pure(type, 1, f"load {spell(type)}, {place}, align 8{INVARIANT}", place)

    # Control flow

    def new_label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def start(self, label: str) -> None:
        self.label = label
        self._lines.append(f"{label}:")

    def fork(self, condition: Reg, yes: str, no: str, likely: bool | None = None) -> None:
        self._lines.append(f"br {condition}, label %{yes}, label %{no}{_LIKELY[likely]}")

    @contextmanager
    def scope(self, cold: bool = False) -> Iterator[None]:
        """Code that does not dominate what follows. Nothing is lifted out of cold code."""
        outer, floor, self._scope = self._scope, self._floor, []
        if cold:
            self._floor = self.depth
        yield
        for key in self._scope:
            self._known.pop(key, None)
        self._scope, self._floor = outer, floor

    def branch(self, condition: Reg, then: Arm, otherwise: Arm = tuple, likely: bool | None = None) -> list[Reg]:
        """Gives what the arm that ran returns."""
        if condition.number is not None:
            return list((then if condition.number else otherwise)() or ())
        yes, no, end = self.new_label(), self.new_label(), self.new_label()
        self.fork(condition, yes, no, likely)
        arms = []
        for label, arm, cold in ((yes, then, likely is False), (no, otherwise, likely is True)):
            self.start(label)
            with self.scope(cold):
                arms.append((arm() or (), self.label))
            self.line(f"br label %{end}")
        self.start(end)
        (first, from_first), (second, from_second) = arms
        merged = []
        for a, b in zip(first, second, strict=True):
            text = f"phi {spell(a.type, a.lanes)} [{a.text}, %{from_first}], [{b.text}, %{from_second}]"
            merged.append(a if a.text == b.text else self.effect(a.type, a.lanes, text))
        return merged

    def leave_if(self, condition: Reg, result: Reg) -> None:
        """Rarely, return from the function."""
        leave, stay = self.new_label(), self.new_label()
        self.fork(condition, leave, stay, likely=False)
        self.start(leave)
        self.line(f"ret {result}")
        self.start(stay)

    def loop(self, initial: Sequence[Reg], body: Callable[..., Sequence[Reg]]) -> list[Reg]:
        """Run `body(*carried)`, which returns whether to go again and the next `carried`, at least once."""
        head, end, before = self.new_label(), self.new_label(), self.label
        self._preheaders.append((self._lines, self._scope))
        phis, self._lines = [f"br label %{head}", f"{head}:"], []
        self._chunks += (phis, self._lines)
        self.label = head
        carried = [Reg(self._name(), reg.type, reg.lanes, self.depth) for reg in initial]
        with self.scope():
            again, *last = body(*carried)
        for phi, first, later in zip(carried, initial, last, strict=True):
            sources = f"[{first.text}, %{before}], [{later.text}, %{self.label}]"
            phis.append(f"{phi.text} = phi {spell(phi.type, phi.lanes)} {sources}")
        self.fork(again, head, end)
        self._preheaders.pop()
        self.start(end)
        return [Reg(reg.text, reg.type, reg.lanes, min(reg.depth, self.depth), reg.number) for reg in last]

    def count(
        self, start: Reg, stop: Reg, body: Callable[..., Any], step: int = 1, initial: Sequence[Reg] = ()
    ) -> list[Reg]:
        """Run `body(i, *carried)`, which returns the next `carried`, for `i` in `range(start, stop, step)`."""

        def trip(i: Reg, *carried: Reg) -> list[Reg]:
            last = body(i, *carried) or ()
            following = self.binary("add nsw", i, step)
            return [self.compare("slt", following, stop), following, *last]

        if start.number is None or stop.number is None:
            runs = self.compare("slt", start, stop)
        elif start.number < stop.number <= start.number + step:
            return list(body(start, *initial) or ())
        else:
            runs = constant(start.number < stop.number, BOOL)
        return self.branch(runs, lambda: self.loop([start, *initial], trip)[1:], lambda: initial)

    def each_bit(self, bits: Reg, body: Callable[[Reg], object]) -> None:
        """Run `body(lane)` for each set bit, lowest first. There is at least one."""

        def trip(left: Reg) -> list[Reg]:
            body(self.lowest(left))
            rest = self.binary("and", left, self.add(left, -1))
            return [self.compare("ne", rest, 0), rest]

        self.loop([bits], trip)

"""The element-wise ops, on scalars and vectors alike. None traps or gives poison, whatever idle lanes hold."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from itertools import zip_longest

from ka.ir import BOOL, F32, F64, I32, I64, Type
from ka.ir.hints import FAST, ROUNDED
from ka.machine.system import ARCHITECTURE
from ka_cpu.llvm.masks import Mask
from ka_cpu.llvm.writer import Reg, Writer, constant, spell

_FLOAT_OPCODES = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_FLAGS: dict[str | None, str] = {FAST: "reassoc nsz arcp contract", ROUNDED: ""}
_FLOAT_INTRINSICS = {"abs": "fabs", **{n: n for n in ("sqrt", "floor", "ceil", "trunc", "rint", "fma", "copysign")}}
_PREDICATES = {
    "f": {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"},
    "i": {"eq": "eq", "ne": "ne", "lt": "slt", "le": "sle"},
    "u": {"eq": "eq", "ne": "ne", "lt": "ult", "le": "ule"},
}
_PREDICATES["b"] = _PREDICATES["u"]
_LONG_DOUBLE = {"x86_64": "x86_fp80", "aarch64": "fp128"}.get(ARCHITECTURE) if sys.platform == "linux" else None


def apply(w: Writer, name: str, args: Sequence[Reg], mask: Mask | None = None, hint: str | None = None) -> Reg:
    """Lanes outside `mask` may get any value. `hint` is the op's attribute."""
    a, b = args[0], args[-1]
    kind = a.type.kind
    if name in _PREDICATES[kind]:
        return w.compare(_PREDICATES[kind][name], a.narrow if a.narrow and b.narrow else a, a.narrow and b.narrow or b)
    if kind == "f":
        return _float_op(w, name, args, _FLOAT_FLAGS.get(hint, "contract"))
    if name in ("add", "sub", "mul"):
        return {"add": w.add, "sub": w.sub, "mul": w.mul}[name](a, b)
    if name in ("and", "or", "xor"):
        return w.binary(name, a, b)
    if name == "not":
        return w.invert(a)
    if name == "neg":
        return w.binary("sub", a.like(0), a)
    if name == "abs":
        return w.intrinsic("abs", a, constant(False, BOOL))
    if name in ("min", "max"):
        return w.intrinsic(("s" if kind == "i" else "u") + name, a, b)
    if name == "popcount":
        return w.intrinsic("ctpop", a)
    if name in ("shl", "shr"):
        return _shift(w, name, a, b)
    return _divide(w, name, a, b, mask or Mask.full(w, a.lanes))


def _float_op(w: Writer, name: str, args: Sequence[Reg], flags: str) -> Reg:
    a, b = args[0], args[-1]
    if name in _FLOAT_OPCODES:
        return w.binary(f"{_FLOAT_OPCODES[name]} {flags}", a, b)
    if name in _FLOAT_INTRINSICS:
        return w.intrinsic(_FLOAT_INTRINSICS[name], *args)
    if name == "neg":
        return w.pure(a.type, a.lanes, f"fneg {a}", a)
    if name in ("min", "max"):
        # One instruction on x86, which gives `a` if either is NaN.
        chosen = w.select(w.compare("olt" if name == "min" else "ogt", b, a), b, a)
        return chosen if b.number is not None and b.number == b.number else w.select(w.compare("uno", b, b), b, chosen)
    if name == "mul_zero":
        product = w.binary(f"fmul {flags}", a, b)
        if b.number and abs(b.number) < float("inf"):
            return product
        return w.select(w.both(w.compare("une", a, 0), w.compare("une", b, 0)), product, 0)
    function = "tgamma" if name == "gamma" else name
    if name in ("gamma", "lgamma") and _LONG_DOUBLE:
        return map_lanes(w, args, lambda x: _call_long_double(w, function + "l", x))
    return map_lanes(w, args, lambda *xs: w.call(function + "f" * (a.type is F32), xs, xs[0]))


def _call_long_double(w: Writer, function: str, x: Reg) -> Reg:
    """glibc's double forms of these two are off by more than 4 ULP."""
    w.module.functions[function] = f"declare {_LONG_DOUBLE} @{function}({_LONG_DOUBLE})"
    wide = w.effect(x.type, 1, f"fpext {x} to {_LONG_DOUBLE}")
    result = w.effect(x.type, 1, f"call {_LONG_DOUBLE} @{function}({_LONG_DOUBLE} {wide.text})")
    return w.effect(x.type, 1, f"fptrunc {_LONG_DOUBLE} {result.text} to {spell(x.type)}")


def map_lanes(w: Writer, args: Sequence[Reg], function: Callable[..., Reg]) -> Reg:
    """A function of scalars, run on each lane in a loop."""
    type, lanes = args[0].type, args[0].lanes
    if lanes == 1:
        return function(*args)
    buffers = [w.spill(arg, number) for number, arg in enumerate(args)]

    def one(lane: Reg) -> None:
        places = [w.offset(buffer, lane, type) for buffer in buffers]
        w.store(function(*[w.load(place, type) for place in places]), places[0])

    w.count(constant(0), constant(lanes), one)
    return w.load(buffers[0], type, lanes)


def _shift(w: Writer, name: str, a: Reg, count: Reg) -> Reg:
    top = a.type.bits - 1
    opcode = "shl" if name == "shl" else "ashr" if a.type.kind == "i" else "lshr"
    if count.number is not None and 0 <= count.number <= top:
        return w.binary(opcode, a, count)
    if opcode == "ashr":
        return w.binary(opcode, a, w.intrinsic("umin", count, count.like(top)))
    return w.select(w.compare("ule", count, top), w.binary(opcode, a, count), 0)


def _divide(w: Writer, name: str, a: Reg, b: Reg, mask: Mask) -> Reg:
    """`floordiv` or `mod`. No SIMD unit divides integers, so vectors go through float64 where that is exact."""
    divisor = b.number
    if divisor is not None and divisor > 0 and not divisor & (divisor - 1):
        if name == "mod":
            return w.binary("and", a, divisor - 1)
        return _shift(w, "shr", a, a.like(divisor.bit_length() - 1))
    if a.lanes == 1 or (divisor is not None and a.type.size < 8):
        return _divide_directly(w, name, a, b)
    if a.type.size < 8:
        return _divide_as_floats(w, name, a, b, a.type)

    def in_general() -> list[Reg]:
        large = mask.any_of(w.compare("ugt", w.binary("or", a, b), (1 << 31) - 1))
        return w.branch(
            large,
            lambda: [map_lanes(w, (a, b), lambda x, y: _divide_directly(w, name, x, y))],
            lambda: [_divide_as_floats(w, name, a, b, I32)],
        )

    if name != "mod" or a.type is not I64:
        return in_general()[0]
    # A periodic index is at most one period out. In unsigned order, the one of these three in [0, b) is the least.
    inside = w.select(w.compare("slt", a, 0), w.add(a, b), w.select(w.compare("slt", a, b), a, w.sub(a, b)))
    far = w.binary("or", w.compare("uge", inside, b), w.compare("slt", b, 0))
    return w.branch(mask.any_of(far), in_general, lambda: [inside])[0]


def _divide_directly(w: Writer, name: str, a: Reg, b: Reg) -> Reg:
    signed = a.type.kind == "i"
    if b.number is not None and b.number > 0:
        sign = w.binary("ashr", a, a.type.bits - 1) if signed else a.like(0)
        quotient = w.binary("xor", w.binary("udiv", w.binary("xor", a, sign), b), sign)
        return quotient if name == "floordiv" else w.sub(a, w.mul(quotient, b))

    def careful() -> list[Reg]:
        trivial = w.compare("ule", w.add(b, 1), 1) if signed else w.compare("eq", b, 0)  # 0, or -1
        safe = w.select(trivial, b.like(1), b)
        quotient, rest = (w.binary(("s" if signed else "u") + opcode, a, safe) for opcode in ("div", "rem"))
        if signed:
            overshot = w.both(w.compare("ne", rest, 0), w.compare("slt", w.binary("xor", rest, safe), 0))
            quotient = w.add(quotient, w.convert("sext", overshot, a.type))
            rest = w.add(rest, w.select(overshot, safe, 0))
        return [rest if name == "mod" else w.select(trivial, w.mul(a, b), quotient)]

    if name == "floordiv" or a.lanes > 1 or not signed:
        return careful()[0]
    return w.branch(w.both(w.compare("ult", a, b), w.compare("sgt", b, 0)), lambda: [a], careful)[0]


def _divide_as_floats(w: Writer, name: str, a: Reg, b: Reg, via: Type) -> Reg:
    """For operands that `via`, a type of 32 bits or fewer, can hold."""
    signed = via.kind == "i"
    trivial = w.compare("ule", w.add(b, 1), 1) if a.type.kind == "i" else w.compare("eq", b, 0)
    x, y = (w.convert("sitofp" if signed else "uitofp", w.convert("trunc", reg, via), F64) for reg in (a, b))
    whole = w.convert("fptosi" if signed else "fptoui", w.intrinsic("floor", w.binary("fdiv", x, y)), via)
    whole = w.opaque(whole)  # also ends the poison of a lane that divided by zero
    quotient = w.select(trivial, w.mul(a, b), w.convert("sext", whole, a.type))
    return quotient if name == "floordiv" else w.select(trivial, a.like(0), w.sub(a, w.mul(quotient, b)))


def identity(name: str, type: Type, lanes: int) -> Reg:
    """The neutral operand of add, min, max, and, or or xor."""
    if type.is_float:
        return constant({"add": -0.0, "min": float("inf"), "max": float("-inf")}[name], type, lanes)
    lowest = -(1 << (type.bits - 1)) if type.kind == "i" else 0
    return constant({"min": lowest - 1, "max": lowest, "and": -1}.get(name, 0), type, lanes)


def reduce_lanes(w: Writer, name: str, vector: Reg) -> Reg:
    """Combine all lanes, pairwise."""
    return fold_lanes(w, name, vector, 1)


def reduce_each(w: Writer, name: str, vectors: Sequence[Reg]) -> Reg:
    """Lane `n` combines all lanes of vector `n`, pairwise. There are no more vectors than lanes, a power of two.

    Each step makes one vector of two, whose lanes hold the partial results of the first and the second by turns.
    """
    lanes, distance = vectors[0].lanes, 1
    while len(vectors) > 1:
        sources = [n + lanes * bool(n & distance) for n in range(lanes)]
        orders = [n & ~distance for n in sources], [n | distance for n in sources]
        pairs = zip_longest(vectors[::2], vectors[1::2])
        vectors, distance = [apply(w, name, [w.shuffle(a, each, b) for each in orders]) for a, b in pairs], 2 * distance
    return fold_lanes(w, name, vectors[0], distance)


def fold_lanes(w: Writer, name: str, vector: Reg, most: int) -> Reg:
    """Combine the upper half with the lower until at most `most` lanes are left."""
    while vector.lanes > most:
        lanes = vector.lanes
        half = 1 << (lanes - 1).bit_length() - 1
        upper = w.shuffle(vector, [min(half + n, lanes) for n in range(half)], identity(name, vector.type, lanes))
        vector = apply(w, name, (w.shuffle(vector, range(half)), upper))
    return vector

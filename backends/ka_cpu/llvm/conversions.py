"""The `cast` op, on scalars and vectors alike."""

from __future__ import annotations

from ka.ir import BF16, BOOL, F16, F32, F64, I16, I32, I64, U32, Type
from ka_cpu.llvm.writer import Reg, Writer, constant
from ka_cpu.target import CpuTarget


def cast(w: Writer, target: CpuTarget, x: Reg, to: Type) -> Reg:
    source = x.type
    if source is to:
        return x
    if source is BF16:
        return cast(w, target, w.convert("bitcast", w.binary("shl", w.convert("zext", x, I32), 16), F32), to)
    if to is BF16:
        return _to_bfloat16(w, cast(w, target, x, F32))
    if source is F16:
        return cast(w, target, _from_half(w, target, x), to)
    if to is F16:
        if source is not F32:
            # Integers that a float64 cannot hold are far past the largest float16.
            x = _round_to_odd(w, cast(w, target, x, F64))
        return _to_half(w, target, x)
    if to is BOOL:
        return w.compare("une" if source.is_float else "ne", x, 0)
    if source.is_float:
        return w.convert("fpext" if to is F64 else "fptrunc", x, to) if to.is_float else _saturate(w, target, x, to)
    if to.is_float:
        return _to_float(w, target, x, to)
    if source is not BOOL and to.size <= source.size:
        return w.convert("trunc", x, to)
    wide = w.convert("sext" if source.kind == "i" else "zext", x, to)
    if to is I64 and x.lanes > 1 and source is not U32 and not wide.narrow:
        wide.narrow = cast(w, target, x, I32)
    return wide


def _to_float(w: Writer, target: CpuTarget, x: Reg, to: Type) -> Reg:
    x = x.narrow or x
    opcode = "sitofp" if x.type.kind == "i" else "uitofp"
    if x.type is not I64 or x.lanes == 1 or target.converts_int64:
        return w.convert(opcode, x, to)
    large = w.any(w.compare("ugt", w.add(x, 1 << 31), (1 << 32) - 1))
    return w.branch(
        large, lambda: [w.convert(opcode, x, to)], lambda: [w.convert(opcode, w.convert("trunc", x, I32), to)], False
    )[0]


def _saturate(w: Writer, target: CpuTarget, x: Reg, to: Type) -> Reg:
    signed = to.kind == "i"
    low, beyond = (-(1 << (to.bits - 1)), 1 << (to.bits - 1)) if signed else (0, 1 << to.bits)

    def exact() -> list[Reg]:
        inside = w.convert("fptosi" if signed else "fptoui", x, to)  # poison in just the lanes that are replaced
        below = w.select(w.compare("olt", x, 0), inside.like(low), 0)
        outside = w.select(w.compare("ogt", x, 0), inside.like(beyond - 1), below)
        fits = w.both(w.compare("oge", x, float(low)), w.compare("olt", x, float(beyond)))
        return [w.select(fits, inside, outside)]

    if to.size < 4 or not signed:
        return exact()[0]
    if to is I64 and (x.lanes == 1 or target.converts_int64):
        limit, via = 2.0**63, I64
    else:
        limit, via = 2.0**31, I32
    large = w.any(w.compare("uge", w.intrinsic("fabs", x), limit))
    return w.branch(large, exact, lambda: [w.convert("sext", w.convert("fptosi", x, via), to)], False)[0]


def _to_bfloat16(w: Writer, x: Reg) -> Reg:
    """Not by the processor's own instruction, which takes subnormal numbers for zero."""
    bits = w.convert("bitcast", x, I32)
    rounded = w.add(w.add(bits, 0x7FFF), w.binary("and", w.binary("lshr", bits, 16), 1))
    kept = w.select(w.compare("uno", x, x), w.binary("or", bits, 1 << 22), rounded)
    return w.convert("bitcast", w.convert("trunc", w.binary("lshr", kept, 16), I16), BF16)


def _half_type(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"


def _from_half(w: Writer, target: CpuTarget, x: Reg) -> Reg:
    if target.converts_float16:
        half = w.pure(F16, x.lanes, f"bitcast {x} to {_half_type(x.lanes)}", x)
        single = "float" if x.lanes == 1 else f"<{x.lanes} x float>"
        return w.pure(F32, x.lanes, f"fpext {_half_type(x.lanes)} {half.text} to {single}", half)
    bits = w.convert("zext", x, I32)
    magnitude = w.binary("and", bits, 0x7FFF)
    moved = w.binary("shl", magnitude, 13)
    normal = w.select(w.compare("sge", magnitude, 0x7C00), w.binary("or", moved, 0x7F800000), w.add(moved, 112 << 23))
    tiny = w.convert("bitcast", w.binary("fmul", w.convert("sitofp", magnitude, F32), 2.0**-24), I32)
    sign = w.binary("shl", w.binary("and", bits, 0x8000), 16)
    return w.convert("bitcast", w.binary("or", w.select(w.compare("slt", magnitude, 0x400), tiny, normal), sign), F32)


def _to_half(w: Writer, target: CpuTarget, x: Reg) -> Reg:
    if target.converts_float16:
        half = w.pure(F16, x.lanes, f"fptrunc {x} to {_half_type(x.lanes)}", x)
        bits = "i16" if x.lanes == 1 else f"<{x.lanes} x i16>"
        return w.pure(F16, x.lanes, f"bitcast {_half_type(x.lanes)} {half.text} to {bits}", half)
    size = w.intrinsic("fabs", x)
    magnitude = w.convert("bitcast", size, I32)
    odd = w.binary("and", w.binary("lshr", magnitude, 13), 1)
    normal = w.binary("lshr", w.add(w.add(magnitude, 0xFFF - (112 << 23)), odd), 13)
    # Next to 0.5 a float32 has the spacing of the smallest float16s, so the addition does the rounding.
    tiny = w.add(w.convert("bitcast", w.binary("fadd", size, 0.5), I32), -0x3F000000)
    result = w.select(w.compare("olt", size, 2.0**-14), tiny, normal)
    result = w.select(w.compare("oge", size, 65520.0), result.like(0x7C00), result)
    result = w.select(w.compare("uno", size, size), result.like(0x7E00), result)
    sign = w.binary("and", w.binary("lshr", w.convert("bitcast", x, I32), 16), 0x8000)
    return w.convert("bitcast", w.convert("trunc", w.binary("or", result, sign), I16), F16)


def _round_to_odd(w: Writer, x: Reg) -> Reg:
    """A float32 that rounds to the same float16 as the float64 `x`."""
    lost = (1 << 29) - 1
    bits = w.convert("bitcast", x, I64)
    sticky = w.select(w.compare("ne", w.binary("and", bits, lost), 0), constant(lost + 1, I64, x.lanes), 0)
    kept = w.binary("or", w.binary("and", bits, ~lost), sticky)
    return w.convert("fptrunc", w.convert("bitcast", kept, F64), F32)

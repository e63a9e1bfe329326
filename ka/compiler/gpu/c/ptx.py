"""Inline PTX, which both NVRTC and NVIDIA's OpenCL compiler take. Each function returns a C function's body."""

from __future__ import annotations

from ka.compiler.gpu.c.dialect import C_TYPES
from ka.ir import F32, F64, Type

ACTIVE_LANES = 'u32 r; asm volatile("activemask.b32 %0;" : "=r"(r)); return r;'
LANE = 'u32 r; asm("mov.u32 %0, %%laneid;" : "=r"(r)); return r;'
WIDEN_HALF = 'float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(a)); return r;'
ALL_LANES = (
    'u32 r; asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.all.pred p, p, -1; selp.u32 %0, 1, 0, p; }"'
    ' : "=r"(r) : "r"((u32)a)); return r != 0;'
)


def _register(type: Type) -> str:
    return {F32: "f", F64: "d"}.get(type, "l" if type.size == 8 else "r")


def _suffix(type: Type) -> str:
    return f"{type.kind.replace('i', 's')}{type.bits}"


def shuffle(mode: str) -> str:
    """Of the u32 `a` among `lanes`, from the lane that `b` and the mode give."""
    limit = 0 if mode == "up" else 31
    code = f"shfl.sync.{mode}.b32 %0, %1, %2, {limit}, %3;"
    return f'u32 r; asm volatile("{code}" : "=r"(r) : "r"(a), "r"(b), "r"(lanes)); return r;'


def extreme(name: str) -> str:
    """The float32 "min" or "max" of `a` and `b` that propagates NaN. Needs compute capability 8.0."""
    return f'float r; asm("{name}.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r;'


def rounded_product(type: Type) -> str:
    """`a * b`. With its rounding named, ptxas does not make it part of a fused multiply-add."""
    code, value = f"mul.rn.{_suffix(type)} %0, %1, %2;", _register(type)
    return f'{C_TYPES[type]} r; asm("{code}" : "={value}"(r) : "{value}"(a), "{value}"(b)); return r;'


def opaque(type: Type) -> str:
    """`a`, of 32 or 64 bits, through a permutation that moves no byte: ptxas folds plainer copies away."""
    code = "prmt.b32 %0, %1, 0, 0x3210;"
    if type.size == 8:
        code = "{ .reg .b32 l, h; mov.b64 {l, h}, %1; prmt.b32 h, h, 0, 0x3210; mov.b64 %0, {l, h}; }"
    return f'{C_TYPES[type]} r; asm("{code}" : "={_register(type)}"(r) : "{_register(type)}"(a)); return r;'


def saturate(source: Type, result: Type) -> str:
    """The instruction clamps, but what it makes of NaN depends on the types."""
    code = f"cvt.rzi.{_suffix(result)}.{_suffix(source)} %0, %1;"
    return f'{result} r; asm("{code}" : "={_register(result)}"(r) : "{_register(source)}"(a)); return a == a ? r : 0;'


def add_float(type: Type, space: str, used: bool) -> str:
    """Add `a` to `*p` atomically. `space` is "global" or "shared"."""
    value = _register(type)
    operands = f'"l"((u64)p), "{value}"(a) : "memory"'
    if not used:
        return f'asm volatile("red.{space}.add.{_suffix(type)} [%0], %1;" : : {operands}); return a;'
    code = f"atom.{space}.add.{_suffix(type)} %0, [%1], %2;"
    return f'{C_TYPES[type]} r; asm volatile("{code}" : "={value}"(r) : {operands}); return r;'


def round_to_half(source: Type) -> str:
    return f'u16 r; asm("cvt.rn.f16.{_suffix(source)} %0, %1;" : "=h"(r) : "{_register(source)}"(a)); return r;'

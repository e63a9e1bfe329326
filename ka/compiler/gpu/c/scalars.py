"""Spells constants, conversions and element-wise ops, with no undefined behaviour for any operands."""

from __future__ import annotations

import math

import numpy as np

from ka.compiler.gpu.c import ptx
from ka.compiler.gpu.c.dialect import C_TYPES, Dialect, unsigned
from ka.ir import BF16, BOOL, F16, F32, F64, I32, I64, U32, U64, Const, Type, const

OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=",
}  # fmt: skip
_C_NAMES = {"abs": "fabs", "gamma": "tgamma"}


class Scalars:
    """Operands are names, literals or casts of those. It also gathers the helper functions that a kernel calls."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.helpers: dict[str, str] = {}  # a helper's body is written before it is added, so callees come first

    def helper(self, name: str, result: str, parameters: str, body: str, is_called: bool = False) -> str:
        """One that `is_called` is not inlined, if the dialect can say so."""
        name = f"ka_{name}"
        if name not in self.helpers:
            indented = body.replace("\n", "\n  ")
            qualifiers = is_called and self.dialect.called_function or self.dialect.function
            self.helpers[name] = f"{qualifiers} {result} {name}({parameters}) {{\n  {indented}\n}}"
        return name

    def _call(self, name: str, type: Type, result: Type, body: str, *operands: str) -> str:
        parameters = ", ".join(f"{C_TYPES[type]} {letter}" for letter in "ab"[: len(operands)])
        return f"{self.helper(f'{name}_{type}', C_TYPES[result], parameters, body)}({', '.join(operands)})"

    def literal(self, constant: Const) -> str:
        type, value = constant.type, constant.value
        if type is BOOL:
            return "true" if value else "false"
        if type.is_float and (type.is_half or not math.isfinite(value)):
            bits = const(type.dtype.type(value).view(unsigned(type).dtype), unsigned(type))
            return self.bitcast(self.literal(bits), bits.type, type)
        if type.is_float:
            text = f"{np.format_float_scientific(np.float32(value), trim='0')}f" if type is F32 else repr(value)
        else:
            suffix = "U" * (type.kind == "u" and type.size >= 4) + self.dialect.long_suffix * (type.size == 8)
            lowest = type.kind == "i" and value == -(1 << (type.bits - 1))  # its magnitude has no literal
            text = f"{value + 1}{suffix} - 1" if lowest else f"{value}{suffix}"
        return f"({text})" if text[0] == "-" else text

    def bitcast(self, a: str, source: Type, result: Type) -> str:
        if source in (F32, F64):
            a = self.dialect.reinterpret(a, source, unsigned(source))
        if result in (F32, F64):
            return self.dialect.reinterpret(f"({unsigned(result)}){a}", unsigned(result), result)
        return f"({a} != 0)" if result is BOOL else f"({C_TYPES[result]}){a}"

    def cast(self, a: str, source: Type, result: Type) -> str:
        if source is result:
            return a
        if source is BF16:
            return self.cast(self.bitcast(f"((u32){a} << 16)", U32, F32), F32, result)
        if result is BF16:
            body = (
                f"const u32 bits = {self.bitcast('a', F32, U32)};\n"
                "return (u16)(a != a ? bits >> 16 | 0x40U : (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16);"
            )
            return self._call("bfloat16", F32, BF16, body, self.cast(a, source, F32))
        if source is F16:
            return self.cast(self._call("widen", F16, F32, self.dialect.widen_half(), a), F32, result)
        if result is F16:
            via = F64 if source is F64 else F32  # which holds exactly every integer that a float16 can
            return self._call("half", via, F16, self.dialect.round_to_half(via), self.cast(a, source, via))
        if result is BOOL:
            return f"({a} != 0)"
        if source.is_float and result.is_integer:
            return self._call(f"{result}_of", source, result, self._saturation(source, result), a)
        return f"({C_TYPES[result]}){a}"

    def opaque(self, a: str, type: Type) -> str:
        """`a`, with its origin hidden from NVIDIA's compilers."""
        held = type if type.size >= 4 else I32
        return self._call("opaque", held, held, ptx.opaque(held), a)

    def _saturation(self, source: Type, result: Type) -> str:
        if self.dialect.ptx_version and result.size >= 4:
            return ptx.saturate(source, result)
        limits = np.iinfo(result.dtype)
        low, high = (self.literal(const(end, result)) for end in (limits.min, limits.max))
        below, above = (self.literal(const(float(end), source)) for end in (limits.min, limits.max + 1))
        return f"return a != a ? 0 : a <= {below} ? {low} : a >= {above} ? {high} : ({result})a;"

    def elementwise(self, name: str, type: Type, *operands: str) -> str:
        if type.is_half:  # only atomics ask for this
            wide = self.elementwise(name, F32, *[self.cast(a, type, F32) for a in operands])
            return self.cast(f"({wide})", F32, type)
        if type.is_integer and name in ("add", "sub", "mul", "neg"):
            ring = U64 if type.size == 8 else U32  # where C wraps
            terms = [f"({ring}){a}" for a in operands]
            return f"({type})({f'0 - {terms[0]}' if name == 'neg' else f' {OPERATORS[name]} '.join(terms)})"
        if name in OPERATORS:
            return f" {OPERATORS[name]} ".join(operands)
        if name in ("neg", "not"):
            return f"{'-' if name == 'neg' else '!' if type is BOOL else '~'}{operands[0]}"
        if name == "popcount":
            return f"{self.dialect.popcount(type)}({operands[0]})"
        body = self._float_body(name, type) if type.is_float else self._integer_body(name, type)
        if body:
            return self._call(name, type, type, body, *operands)
        return f"{self.dialect.math(_C_NAMES.get(name, name), type)}({', '.join(operands)})"

    def by_constant(self, name: str, type: Type, a: str, number: int) -> str | None:
        """A cheaper integer op, for a second operand that needs no guard."""
        if name in ("floordiv", "mod") and number > 0 and number & (number - 1) == 0:
            mask = self.literal(const(number - 1, type))
            return f"{a} & {mask}" if name == "mod" else f"{a} >> {number.bit_length() - 1}"
        if name == "shr" and 0 <= number < type.bits:
            return f"{a} >> {number}"
        return None

    def rounded_product(self, type: Type, a: str, b: str) -> str:
        if not self.dialect.ptx_version:  # where C contracts only within one statement
            return self.elementwise("mul", type, a, b)
        return self._call("rounded_product", type, type, ptx.rounded_product(type), a, b)

    def _float_body(self, name: str, type: Type) -> str | None:
        if name == "mul_zero":
            return f"return (a == 0) | (b == 0) ? {self.literal(const(0, type))} : a * b;"
        if name == "hypot" and type is F64 and self.dialect.ptx_version:  # NVIDIA's overflows at the largest float
            return (
                "return fmin(fabs(a), fabs(b)) < 1e290 && fabs(a + b) > 1e300 ? fmax(fabs(a), fabs(b)) : hypot(a, b);"
            )
        if name not in ("min", "max"):
            return None
        if type is F32 and self.dialect.ptx_version >= 80:
            return ptx.extreme(name)
        return f"return (a {'<' if name == 'min' else '>'} b) | (a != a) ? a : b;"

    def _integer_body(self, name: str, type: Type) -> str:
        signed, ring = type.kind == "i", U64 if type.size == 8 else U32
        in_width, negated = f"({unsigned(type)})b < {type.bits}", self.elementwise("neg", type, "a")
        if name in ("floordiv", "mod") and signed:
            wide = I64 if type.size == 8 else I32
            rounded_up = "r != 0 && (r ^ b) < 0"
            if name == "mod":
                return (
                    "if (a >= 0 && a < b) return a;\n"  # as nearly always for a periodic index
                    f"if (b == 0 || b == -1) return 0;\nconst {wide} r = a % b;\nreturn {rounded_up} ? r + b : r;"
                )
            return (
                f"if (b == 0 || b == -1) return b == 0 ? 0 : {negated};\n"
                f"const {wide} q = a / b, r = a - q * b;\nreturn {rounded_up} ? q - 1 : q;"
            )
        results = {
            "floordiv": "b == 0 ? 0 : a / b",
            "mod": "b == 0 ? 0 : a % b",
            "abs": f"a < 0 ? {negated} : a",
            "min": "a < b ? a : b",
            "max": "a > b ? a : b",
            "shl": f"{in_width} ? ({type})(({ring})a << b) : 0",
            "shr": f"a >> ({in_width} ? b : {type.bits - 1})" if signed else f"{in_width} ? a >> b : 0",
        }
        return f"return {results[name]};"

"""IR values with Python's operators, so that formulas read as formulas."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from ka.ir import F32, I32, I64, U32, U64, Builder, Type, Value, const
from ka_cpu.passes.vector_math.coefficients import COEFFICIENTS

Operand: TypeAlias = "MathValue | float"
_LONGEST_CHAIN = 9  # longer polynomials are split in two, to halve their latency


def _operator(name: str, swapped: bool = False) -> Callable[[MathValue, Operand], MathValue]:
    def apply(self: MathValue, other: Operand) -> MathValue:
        return self.like(other).op(name, self) if swapped else self.op(name, other)

    return apply


class MathValue:
    """Plain operands take the type of the other one. The backend may fuse `a * b + c`; `fma` always does."""

    __slots__ = ("builder", "value")

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder = builder
        self.value = value

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    equals, differs = _operator("eq"), _operator("ne")

    def __neg__(self) -> MathValue:
        return self.op("neg")

    def __abs__(self) -> MathValue:
        return self.op("abs")

    def like(self, other: Operand) -> MathValue:
        return other if isinstance(other, MathValue) else MathValue(self.builder, const(other, self.value.type))

    def op(self, name: str, *others: Operand) -> MathValue:
        return MathValue(self.builder, self.builder.op(name, self.value, *(self.like(other).value for other in others)))

    def fma(self, factor: Operand, addend: Operand) -> MathValue:
        return self.op("fma", factor, addend)

    def cast(self, to: Type) -> MathValue:
        return MathValue(self.builder, self.builder.cast(self.value, to))

    def bitcast(self, to: Type) -> MathValue:
        return MathValue(self.builder, self.builder.bitcast(self.value, to))

    def unless(self, condition: MathValue, other: Operand) -> MathValue:
        """`other` where the condition holds."""
        return MathValue(self.builder, self.builder.select(condition.value, self.like(other).value, self.value))

    # The IR's own min and max cost several instructions on x86. These cost one, and keep a NaN too.
    def at_most(self, limit: Operand) -> MathValue:
        return self.unless(self > limit, limit)

    def at_least(self, limit: Operand) -> MathValue:
        return self.unless(self < limit, limit)

    def pick(self, narrow: float, wide: float) -> float:
        """The one for this width: 32 or 64 bits."""
        return narrow if self.value.type.bits == 32 else wide

    @property
    def fraction_bits(self) -> int:
        return int(self.pick(23, 52))

    @property
    def bias(self) -> int:
        return int(self.pick(127, 1023))

    @property
    def shifter(self) -> float:
        """Adding this rounds to an integer, and leaves that in the sum's low bits."""
        return 1.5 * 2.0**self.fraction_bits

    def bits(self) -> MathValue:
        return self.bitcast(U32 if self.value.type is F32 else U64)

    def signed_bits(self) -> MathValue:
        return self.bitcast(I32 if self.value.type is F32 else I64)

    def from_bits(self, bits: MathValue) -> MathValue:
        return bits.bitcast(self.value.type)

    def power_of_two(self, biased: MathValue) -> MathValue:
        """From an integer whose low bits are the biased exponent."""
        return self.from_bits(biased << self.fraction_bits)

    def negated_by(self, bits: MathValue) -> MathValue:
        """Negated where the top bit of `bits` is set."""
        return self.from_bits(self.bits() ^ (bits & 1 << self.value.type.bits - 1))

    def signed_as(self, other: MathValue) -> MathValue:
        return self.op("copysign", other)

    def is_infinite(self) -> MathValue:
        return abs(self).equals(math.inf)

    def split(self, high: float, low: float) -> tuple[float, float, float]:
        """The constant `high + low` as a sum of three numbers of this type."""
        first = const(high, self.value.type).value
        second = const(high - first + low, self.value.type).value
        return first, second, high - first - second + low

    def exact_product(self, other: Operand) -> tuple[MathValue, MathValue]:
        """The rounded product and its error. Written as an fma, the product cannot be fused into a later sum."""
        product = self.fma(other, 0.0)
        return product, self.fma(other, -product)

    def exact_sum(self, smaller: Operand) -> tuple[MathValue, MathValue]:
        total = self + smaller
        return total, (self - total) + smaller

    def polynomial(self, name: str, bits: int | None = None) -> MathValue:
        """The fitted polynomial of that name, with the accuracy of this type or of a narrower one."""
        terms = COEFFICIENTS[name, bits or self.value.type.bits]
        if len(terms) <= _LONGEST_CHAIN:
            return self._horner(terms)
        square = self * self  # the last two steps decide the rounding error, so they stay in order
        rest = square._horner(terms[3::2]).fma(self, square._horner(terms[2::2]))
        return rest.fma(self, terms[1]).fma(self, terms[0])

    def _horner(self, terms: tuple[float, ...]) -> MathValue:
        total = self.like(terms[-1])
        for term in terms[-2::-1]:
            total = total.fma(self, term)
        return total

    def odd_polynomial(self, name: str) -> MathValue:
        square = self * self
        return (square * self).fma(square.polynomial(name), self)

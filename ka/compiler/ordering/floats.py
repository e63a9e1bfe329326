"""Exponents and powers of two, in IR."""

from __future__ import annotations

import math

from ka.ir import F32, F64, I32, I64, Builder, Type, Value, const

BIAS = {F32: 127, F64: 1023}
_FRACTION_BITS = {F32: 23, F64: 52}
_BITS = {F32: I32, F64: I64}


def exponent_field(b: Builder, x: Value) -> Value:
    """An int32: 0 for zero and subnormal numbers, and `2 * BIAS + 1` for those that are not finite."""
    shifted = b.cast(b.op("shr", b.bitcast(x, _BITS[x.type]), _FRACTION_BITS[x.type]), I32)
    return b.op("and", shifted, 2 * BIAS[x.type] + 1)


def power_of_two(b: Builder, exponent: Value, type: Type) -> Value:
    """For an int32 exponent of a normal number."""
    field = b.cast(b.op("add", exponent, BIAS[type]), _BITS[type])
    return b.bitcast(b.op("shl", field, _FRACTION_BITS[type]), type)


def scaled(b: Builder, x: Value, exponent: Value) -> Value:
    """In two steps, so the exponent may be twice as large."""
    half = b.op("shr", exponent, 1)
    x = b.op("mul", x, power_of_two(b, half, x.type))
    return b.op("mul", x, power_of_two(b, b.op("sub", exponent, half), x.type))


def with_one_nan(b: Builder, x: Value) -> Value:
    """Which of several NaNs survives depends on their order."""
    return b.select(b.op("eq", x, x), x, const(math.nan, x.type))

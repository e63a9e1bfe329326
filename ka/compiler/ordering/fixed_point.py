"""Sums in 64-bit integers, scaled by each cell's largest share. See Note [Sums that ignore order].

With `2**L` adds in the launch, a float32 share is rounded `59 - L` bits below the largest's first. A float64 takes a
second word, which makes that `122 - 2 * L`. A cell with a share that is not finite has a bound past all exponents, and
counts its positive infinities instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ka.compiler.ordering.floats import BIAS, exponent_field, power_of_two, scaled
from ka.ir import F32, I32, I64, Builder, Type, Value, const

MAX_ADDS = 1 << 35  # which leaves both types all their digits
_LIMIT = 8.0  # of a share over its cell's scale: under 4, and as much again in case the rehearsal rounded otherwise


def words(precision: Type) -> int:
    return 1 if precision is F32 else 2


def bound(b: Builder, share: Value) -> Value:
    """Its exponent field, which is one more for minus infinity and two more for NaN."""
    extra = b.select(b.op("eq", share, share), b.cast(b.op("eq", share, -math.inf), I32), const(2, I32))
    return b.op("add", exponent_field(b, share), extra)


def _scale(b: Builder, field: Value, precision: Type) -> Value:
    return b.op("sub", b.op("min", b.op("max", field, 1), 2 * BIAS[precision] - 1), BIAS[precision])


def _digits(b: Builder, count: Value) -> tuple[Value, Value]:
    """After the point, in each word."""
    above = b.op("sub", exponent_field(b, b.cast(b.op("or", count, 1), F32)), BIAS[F32] - 1)
    return b.op("sub", 59, above), b.op("sub", 63, above)


def split(b: Builder, share: Value, field: Value, count: Value) -> tuple[list[Value], Value]:
    """What to add to each word, and whether the share is within the bound. `field` is the largest `bound`."""
    type, digits = share.type, _digits(b, count)
    is_finite = b.op("le", field, 2 * BIAS[type])
    relative = b.op("mul", share, power_of_two(b, b.op("neg", _scale(b, field, type)), type))
    fits = b.op("or", b.op("le", b.op("abs", relative), _LIMIT), b.op("not", is_finite))
    up = b.select(b.op("eq", share, math.inf), const(1, type), const(0, type))
    exact = b.select(is_finite, b.op("mul", relative, power_of_two(b, digits[0], type)), up)
    parts = [b.op("rint", exact)]
    if words(type) == 2:
        parts.append(b.op("rint", b.op("mul", b.op("sub", exact, parts[0]), power_of_two(b, digits[1], type))))
    return [b.cast(part, I64) for part in parts], fits


def total(b: Builder, sums: Sequence[Value], field: Value, count: Value, precision: Type, wide: Type) -> Value:
    digits, value = _digits(b, count), b.cast(sums[0], wide)
    if len(sums) == 2:
        lost = b.cast(b.op("sub", sums[0], b.cast(value, I64)), wide)
        low = b.op("mul", b.cast(sums[1], wide), power_of_two(b, b.op("neg", digits[1]), wide))
        value = b.op("add", value, b.op("add", lost, low))
    value = scaled(b, value, b.op("sub", _scale(b, field, precision), digits[0]))
    beyond = b.op("sub", field, 2 * BIAS[precision])
    is_down = b.op("and", b.op("eq", beyond, 2), b.op("eq", sums[0], 0))
    special = b.select(is_down, const(-math.inf, wide), const(math.nan, wide))
    return b.select(b.op("le", beyond, 0), value, b.select(b.op("eq", beyond, 1), const(math.inf, wide), special))

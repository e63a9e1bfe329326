"""Circular functions, their inverses, and hypot."""

from __future__ import annotations

import math

from ka_cpu.passes.vector_math.values import MathValue

_HALF_PI = (math.pi / 2, 6.123233995736766e-17)
_HALF_PI_THIRD = -1.4973849048591698e-33


def _quarter_turns(x: MathValue) -> tuple[MathValue, MathValue, MathValue]:
    """The nearest number of quarter turns to |x|, as bits that end in it and as a float, and a first, exact rest."""
    shifted = abs(x).fma(2 / math.pi, x.shifter)
    n = shifted - x.shifter
    return shifted.bits(), n, n.fma(-_HALF_PI[0], abs(x))


def _later_pieces(x: MathValue) -> tuple[float, float]:
    """What a quarter turn has beyond its rounded value."""
    _, second, third = x.split(*_HALF_PI)
    return second, x.pick(third, _HALF_PI_THIRD)


def _left_to_libm_if_huge(name: str, x: MathValue, y: MathValue) -> MathValue:
    """Three pieces of pi do not reduce such an argument."""
    is_huge = abs(x) > x.pick(2.0**17, 2.0**40)
    (result,) = x.builder.if_(is_huge.value, lambda: [x.op(name).value], lambda: [y.value])
    return MathValue(x.builder, result)


def _sine(x: MathValue, ahead: int) -> MathValue:
    """The sine of |x| plus `ahead` quarter turns."""
    (turns, n, rest), (second, third) = _quarter_turns(x), _later_pieces(x)
    turns, r = turns + ahead, n.fma(-third, n.fma(-second, rest))
    square = r * r
    y = r.odd_polynomial("sin").unless((turns & 1).differs(0), square.fma(square.polynomial("cos"), 1))
    return y.negated_by(turns << x.value.type.bits - 2)


def sin(x: MathValue) -> MathValue:
    return _left_to_libm_if_huge("sin", x, _sine(x, 0).negated_by(x.bits()))


def cos(x: MathValue) -> MathValue:
    return _left_to_libm_if_huge("cos", x, _sine(x, 1))


def tan(x: MathValue) -> MathValue:
    (turns, n, rest), (second, third) = _quarter_turns(x), _later_pieces(x)
    product, product_low = n.exact_product(-second)
    r, low = rest.exact_sum(product)  # the slope reaches 2, so the rest needs more digits than the sine's
    low = low + n.fma(-third, product_low)
    square = r * r
    y = r + (square * r).fma(square.polynomial("tan"), low.fma(square, low))
    return _left_to_libm_if_huge("tan", x, y.unless((turns & 1).differs(0), -1 / y).negated_by(x.bits()))


def _turns_minus(quarters: int, angle: MathValue) -> MathValue:
    high, low, _ = angle.split(*_HALF_PI)
    return (quarters * high - angle) + quarters * low


def _folded_asin(x: MathValue) -> tuple[MathValue, MathValue]:
    """Whether |x| is over a half. Then acos(|x|), else asin(|x|)."""
    size = abs(x)
    is_steep = size > 0.5
    square = (size * size).unless(is_steep, size.fma(-0.5, 0.5))
    root = size.unless(is_steep, 2 * square.op("sqrt"))
    return is_steep, (square * root).fma(square.polynomial("asin"), root)


def asin(x: MathValue) -> MathValue:
    is_steep, angle = _folded_asin(x)
    return angle.unless(is_steep, _turns_minus(1, angle)).signed_as(x)


def acos(x: MathValue) -> MathValue:
    is_steep, angle = _folded_asin(x)
    return _turns_minus(1, angle.signed_as(x)).unless(is_steep, angle.unless(x < 0, _turns_minus(2, angle)))


def _first_quadrant(y: MathValue, x: MathValue) -> MathValue:
    is_steep = y > x
    ratio = y.unless(is_steep, x) / x.unless(is_steep, y)
    ratio = ratio.unless(x.equals(y), x.like(1).unless(y.equals(0), 0))  # two zeros, or two infinities
    angle = ratio.odd_polynomial("atan")
    return angle.unless(is_steep, _turns_minus(1, angle))


def atan(x: MathValue) -> MathValue:
    return _first_quadrant(abs(x), x.like(1)).signed_as(x)


def atan2(y: MathValue, x: MathValue) -> MathValue:
    angle = _first_quadrant(abs(y), abs(x))
    return angle.unless(x.signed_bits() < 0, _turns_minus(2, angle)).signed_as(y)


def hypot(x: MathValue, y: MathValue) -> MathValue:
    """Scaled by a power of two where the squares would overflow or underflow."""
    larger, limit, step = abs(x).at_least(abs(y)), x.pick(2.0**50, 2.0**400), x.pick(2.0**100, 2.0**700)

    def factor(shrink: float) -> MathValue:
        return x.like(1).unless(larger > limit, shrink).unless(larger < 1 / limit, 1 / shrink)

    scale = factor(1 / step)
    a, b = x * scale, y * scale
    return (a.fma(a, b * b).op("sqrt") * factor(step)).unless(x.is_infinite() | y.is_infinite(), math.inf)

"""Functions built on exp(x) = 2**n * (1 + expm1(r)), where r = x - n ln 2 is at most half of ln 2."""

from __future__ import annotations

import math

from ka_cpu.passes.vector_math.values import MathValue

LN2 = (math.log(2), 2.3190468138462996e-17)
LOG2_E = 1 / math.log(2)


def _nearest(x: MathValue, factor: float, offset: int) -> tuple[MathValue, MathValue]:
    """The integer n nearest to `x * factor`: as a float, and as bits that end in `n + offset`."""
    shifted = x.fma(factor, x.shifter + offset)
    return shifted - (x.shifter + offset), shifted.bits()


def _remainder(x: MathValue, n: MathValue) -> MathValue:
    high, low, _ = x.split(*LN2)
    return n.fma(-low, n.fma(-high, x))


def _scaled(x: MathValue, twice_biased: MathValue) -> MathValue:
    """`x * 2**n` in two steps, which reaches denormals and infinity."""
    half = twice_biased >> 1
    return x * x.power_of_two(half) * x.power_of_two(twice_biased - half)


def _clamped(x: MathValue) -> MathValue:
    return x.at_least(x.pick(-110, -760)).at_most(x.pick(90, 712))


def _small_exp(r: MathValue, bits: int | None = None) -> MathValue:
    return r.polynomial("expm1", bits).fma(r, 1).fma(r, 1)


def _small_expm1(r: MathValue) -> MathValue:
    return (r * r).fma(r.polynomial("expm1"), r)


def exp(x: MathValue, doublings: int = 0, bits: int | None = None) -> MathValue:
    """`exp(x) * 2**doublings`, with the accuracy of a float of that many bits."""
    x = _clamped(x)
    n, exponent = _nearest(x, LOG2_E, 2 * x.bias + doublings)
    return _scaled(_small_exp(_remainder(x, n), bits), exponent)


def exp2(x: MathValue) -> MathValue:
    x = x.at_least(x.pick(-160, -1090)).at_most(x.pick(130, 1030))
    shifted = abs(x + (x.shifter + 2 * x.bias))  # abs stops fastmath from cancelling the shift
    n = shifted - (x.shifter + 2 * x.bias)
    return _scaled(_small_exp((x - n) * LN2[0]), shifted.bits())


def exp_of_sum(high: MathValue, low: MathValue, factor: MathValue | None = None) -> MathValue:
    """`exp(high + low) * factor`, with little more than the last rounding's error."""
    x = _clamped(high)
    n, exponent = _nearest(x, LOG2_E, 2 * x.bias)
    ln2_high, ln2_low, _ = x.split(*LN2)
    head, tail = n.fma(-ln2_high, x), n.fma(-ln2_low, low.unless(x.differs(high), 0))
    r = head + tail
    tail = (r * r).fma(r.polynomial("expm1"), tail)
    if factor:
        return _scaled(factor.fma(head + tail, factor), exponent)
    total, error = x.like(1).exact_sum(head)
    return _scaled(total + (error + tail), exponent)


def expm1(x: MathValue) -> MathValue:
    bounded = x.at_least(-40).at_most(x.pick(89, 710))
    n, exponent = _nearest(bounded, LOG2_E, x.bias - 1)
    half = x.power_of_two(exponent)  # 2**n itself may overflow where the result does not
    y = 2 * half.fma(_small_expm1(_remainder(bounded, n)), half - 0.5)
    return y.unless(abs(x) < 2.0**-60, x)


def _one_minus_decay(x: MathValue) -> MathValue:
    """`1 - exp(-x)` for x from 0 to 45. The error in n ln 2 grows with n, but is scaled by 2**-n."""
    n, exponent = _nearest(x, -LOG2_E, x.bias)
    scale = x.power_of_two(exponent)
    return (-scale).fma(_small_expm1(n.fma(-LN2[0], -x)), 1 - scale)


def sinh(x: MathValue) -> MathValue:
    size = abs(x)
    half = exp(size, doublings=-1)
    return (half - 0.25 / half).unless(size < 1, size.odd_polynomial("sinh")).signed_as(x)


def cosh(x: MathValue) -> MathValue:
    half = exp(abs(x), doublings=-1)
    return half + 0.25 / half


def tanh(x: MathValue) -> MathValue:
    rise = _one_minus_decay(2 * abs(x).at_most(20))
    return (rise / (2 - rise)).signed_as(x)


def erf(x: MathValue) -> MathValue:
    """The polynomial is `-log(erfc(x)) / x - 1`, which is smooth enough for one piece."""
    size = abs(x).at_most(x.pick(4, 6))
    return _one_minus_decay(size.fma(size.polynomial("erf"), size)).signed_as(x)


def erfc(x: MathValue) -> MathValue:
    """The polynomial is `(1 + 2x) exp(x**2) erfc(x) - 1`, which stays small, in `(x - 3) / (x + 3)`."""
    size = abs(x).at_most(x.pick(10.3, 27.4))
    excess = (size / (size + 3)).fma(2, -1).polynomial("erfc")
    inverse = 1 / size.fma(2, 1)
    rough = excess.fma(inverse, inverse)
    residual = (rough.fma(-2 * size, 1) - rough) + excess
    square, error = size.exact_product(-size)
    y = exp_of_sum(square, error, residual.fma(inverse, rough))
    return y.unless(x < 0, 2 - y)

"""Functions that split x into 2**e times a mantissa between sqrt(1/2) and sqrt(2)."""

from __future__ import annotations

import math

from ka.ir import F32, F64
from ka_cpu.passes.vector_math.exponentials import LN2, LOG2_E, exp, exp_of_sum
from ka_cpu.passes.vector_math.values import MathValue, Operand

_LOG10_2 = (math.log10(2), -2.8037281277851704e-18)
_LOG10_E = (0.4342944819032518, 1.098319650216765e-17)
_TWO_THIRDS = (2 / 3, 2.0**-53 / 3)


def _split_normal(x: MathValue) -> tuple[MathValue, MathValue]:
    """The mantissa and the integer exponent of a positive normal number."""
    exponent = (x.signed_bits() - x.like(math.sqrt(0.5)).signed_bits()) >> x.fraction_bits
    return x.from_bits(x.signed_bits() - (exponent << x.fraction_bits)), exponent


def _as_float(integer: MathValue, like: MathValue) -> MathValue:
    if like.value.type is F32:
        return integer.cast(F32)
    shifter = like.like(like.shifter)  # only AVX-512 converts vectors of int64
    return like.from_bits(integer + shifter.signed_bits()) - shifter


def _split(x: MathValue) -> tuple[MathValue, MathValue]:
    """The mantissa and the exponent, both as floats, of a positive number."""
    is_denormal = x < 2.0 ** (1 - x.bias)
    mantissa, exponent = _split_normal(x.unless(is_denormal, x * 2.0**60))
    return mantissa, _as_float(exponent.unless(is_denormal, exponent - 60), x)


def _small_log1p(f: MathValue, bits: int | None = None) -> MathValue:
    if f.value.type is F32:
        return (f * f).fma(f.polynomial("log1p"), f)
    # log(1 + f) = 2 atanh(s), and 2s = f - s f keeps the division's rounding out of the leading term.
    s = f / (2 + f)
    square = s * s
    return s.fma(square.fma(square.polynomial("log_ratio", bits), -f), f)


def _with_limits(y: MathValue, x: MathValue) -> MathValue:
    """`y`, or the logarithm's value where `x` is not positive and finite."""
    return x.unless(x < math.inf, y).unless(x < 0, math.nan).unless(x.equals(0), -math.inf)


def log(x: MathValue) -> MathValue:
    mantissa, exponent = _split(x)
    return _with_limits(exponent.fma(LN2[0], _small_log1p(mantissa - 1)), x)


def log2(x: MathValue) -> MathValue:
    mantissa, exponent = _split(x)
    return _with_limits(_small_log1p(mantissa - 1).fma(LOG2_E, exponent), x)


def log10(x: MathValue) -> MathValue:
    mantissa, exponent = _split(x)
    natural = _small_log1p(mantissa - 1)
    (two_high, two_low, _), (e_high, e_low, _) = x.split(*_LOG10_2), x.split(*_LOG10_E)
    return _with_limits(exponent.fma(two_high, natural.fma(e_high, exponent.fma(two_low, natural * e_low))), x)


def log1p(x: MathValue, doublings: Operand | None = None) -> MathValue:
    """`log((1 + x) * 2**doublings)`."""
    total = 1 + x
    mantissa, exponent = _split_normal(total)
    scale = x.power_of_two(x.bias - exponent)
    f = x.fma(scale, scale - 1).unless(x > 2.0**20, mantissa - 1)  # without the digits that `total` lost
    count = _as_float(exponent, x) if doublings is None else _as_float(exponent, x) + doublings
    return _with_limits(count.fma(LN2[0], _small_log1p(f)), total).unless(x.equals(0), x)


def _area(x: MathValue, excess: MathValue) -> MathValue:
    """`log1p(excess)`, which is `log(2x)` for an x so large that its square may overflow."""
    is_large = x > 2.0**60
    return log1p(excess.unless(is_large, x), x.like(0).unless(is_large, 1))


def asinh(x: MathValue) -> MathValue:
    size = abs(x)
    return _area(size, size.fma(size / (1 + size.fma(size, 1).op("sqrt")), size)).signed_as(x)


def acosh(x: MathValue) -> MathValue:
    above = x - 1
    return _area(x, above + above.fma(above, 2 * above).op("sqrt")).unless(x < 1, math.nan)


def atanh(x: MathValue) -> MathValue:
    size = abs(x)
    y = 0.5 * log1p((2 * size).fma(size / (1 - size), 2 * size))
    return y.unless(size > 1, math.nan).signed_as(x)


def cbrt(x: MathValue) -> MathValue:
    size = abs(x)
    mantissa, exponent = _split(size)
    shifted = exponent.fma(1 / 3, x.shifter + x.bias)
    spare = (shifted - (x.shifter + x.bias)).fma(-3, exponent)  # -1, 0 or 1
    cube = mantissa.unless(spare > 0, 2 * mantissa).unless(spare < 0, 0.5 * mantissa)
    root = mantissa.polynomial("cbrt") * x.like(1).unless(spare > 0, 2 ** (1 / 3)).unless(spare < 0, 2 ** (-1 / 3))
    for _ in range(int(x.pick(1, 2))):  # Newton's steps
        square = root * root
        root = (square.fma(root, -cube) / square).fma(-1 / 3, root)
    return x.unless((size > 0) & (size < math.inf), (root * x.power_of_two(shifted.bits())).signed_as(x))


def refined_cbrt(x: MathValue) -> MathValue:
    """For float64 without fused multiply-adds. glibc's own is 3 ULP out, and misses the roots of whole cubes."""
    rough = x.op("cbrt")
    short = x.from_bits(rough.bits() >> 27 << 27)  # so that its square is exact
    other = x / (short * short)
    root = short + short * ((other - short) / (2 * short + other))  # Halley's step
    return rough.unless((abs(x) > 0) & (abs(x) < math.inf), root)


def _long_log(x: MathValue) -> tuple[MathValue, MathValue]:
    """A float64's logarithm as a sum good to 63 bits: e ln 2 + 2s + 2/3 s**3 + s**5 P(s**2)."""
    mantissa, exponent = _split(x)
    f = mantissa - 1
    below, below_low = x.like(2).exact_sum(f)
    inverse = 1 / below
    s = f.fma(inverse, 0.0)
    s_low = (-s).fma(below_low, (-s).fma(below, f)) * inverse
    square, square_low = s.exact_product(s)
    cube, cube_low = square.exact_product(s)
    term, low = cube.exact_product(_TWO_THIRDS[0])
    low = square_low.fma(s, cube_low).fma(_TWO_THIRDS[0], low)
    low = s_low.fma(square.fma(square.fma(2, 2), 2), low)  # the slope of 2 atanh(s) carries s's error
    low = cube.fma(square.fma(square.polynomial("log_tail"), _TWO_THIRDS[1]), low)
    series, series_low = (2 * s).exact_sum(term)
    whole, whole_low = exponent.exact_product(LN2[0])
    high, high_low = whole.exact_sum(series)
    return high.exact_sum(exponent.fma(LN2[1], whole_low) + high_low + series_low + low)


def _positive_power(size: MathValue, y: MathValue) -> MathValue:
    if size.value.type is F32:  # float64 has the spare digits that the product needs
        mantissa, exponent = _split(size)
        logarithm = exponent.cast(F64).fma(LN2[0], _small_log1p((mantissa - 1).cast(F64), 32))
        return exp(_with_limits(logarithm, size.cast(F64)) * y.cast(F64), bits=32).cast(F32)
    high, low = _long_log(size)
    product, error = _with_limits(high, size).exact_product(y)
    return exp_of_sum(product, low.fma(y, error))


def power(x: MathValue, y: MathValue) -> MathValue:
    size = abs(x)
    result = _positive_power(size, y).unless(size.equals(1) & y.is_infinite(), 1)
    is_whole, half = y.op("trunc").equals(y), 0.5 * y
    result = result.unless(is_whole & half.op("trunc").differs(half), result.signed_as(x))
    result = result.unless((x < 0) & (size < math.inf) & is_whole.op("not"), math.nan)
    return result.unless(x.equals(1) | y.equals(0), 1)

"""Functions of complex numbers, written in the kernel language. They are compiled, never run.

Branch cuts are those of `cmath`, and the sign of a zero picks the side. Infinities and NaN follow Annex G of C, as
NumPy's do. These are also differentiated, so no ordinary point, such as one on an axis, may have a branch of its own.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ka.compiler.frontend import arithmetic, kinds, registry
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import parts_as
from ka.compiler.frontend.library.real_functions import nearest, signbit
from ka.compiler.frontend.values import Builtin, number
from ka.language import stop_gradient


def _pair(t: Trace, real: Any, imag: Any) -> Any:
    kind = kinds.promote(kinds.promote(arithmetic.kind(real), arithmetic.kind(imag)), kinds.WEAK_COMPLEX)
    return number(kind, *parts_as(t, real, kind.real), *parts_as(t, imag, kind.real))


pair: Any = Builtin(_pair)  # `complex`, keeping the precision of its parts


def _largest(t: Trace, z: Any) -> float:
    return float(np.finfo(t.storage(arithmetic.kind(z)).dtype).max)


largest: Any = Builtin(_largest)  # the largest finite part that `z` can have
_LOG_2 = math.log(2)
_LIFT = 2.0**60  # takes every subnormal number to a normal one


def _is_huge(z: Any) -> Any:
    """Whether the square of a part could overflow."""
    return abs(z.real) > math.sqrt(largest(z)) / 4 or abs(z.imag) > math.sqrt(largest(z)) / 4


def _is_tiny(z: Any) -> Any:
    return abs(z.real) < 16 / largest(z) and abs(z.imag) < 16 / largest(z)


def _is_moderate(x: Any, y: Any) -> Any:
    """Whether `exp(x)` and `cos(y)` are finite."""
    return x < math.log(largest(x)) - 1 and math.isfinite(y)


def _times_exp(factor: Any, x: Any, scale: Any = 1) -> Any:
    """`factor * exp(x) * scale`, which may be finite though `exp(x)` is not."""
    steady = stop_gradient(x)  # through x / 4, the derivative would be four times too large on the way
    if math.isfinite(x):
        factor *= math.exp(x - steady)
    root = math.exp(steady / 4)
    return factor if factor == 0 and not math.isfinite(root) else factor * root * (root * scale) * root * root


def _times_i(z: Any) -> Any:
    return pair(-z.imag, z.real)


def _over_i(z: Any) -> Any:
    return pair(z.imag, -z.real)


def divide(a: Any, b: Any) -> Any:
    """Smith's method, in which no square can overflow."""
    if abs(b.real) >= abs(b.imag):
        if b.real == 0:
            return a / abs(b.real)
        ratio = b.imag / b.real
        return pair(a.real + a.imag * ratio, a.imag - a.real * ratio) / (b.real + b.imag * ratio)
    ratio = b.real / b.imag
    return pair(a.real * ratio + a.imag, a.imag * ratio - a.real) / (b.real * ratio + b.imag)


def reciprocal(z: Any) -> Any:
    """As NumPy's, which differs from `1 / z` at zero and in the signs of zeros."""
    if abs(z.imag) <= abs(z.real):
        ratio = z.imag / z.real
        return pair(1, -ratio) / (z.real + z.imag * ratio)
    ratio = z.real / z.imag
    return pair(ratio, -1) / (z.real * ratio + z.imag)


def power(z: Any, w: Any) -> Any:
    if w == 0 and (z == 0 or not isfinite(z)):
        return type(z)(1)
    if z == 0:
        return (z if w == 1 else z * 0) + 0 if w.real > 0 else z * math.nan
    if not isfinite(z) and w.imag == 0 and abs(w.real) < 100 and w.real == math.floor(w.real):
        # NumPy multiplies for such exponents, and a longer product than these is all NaN.
        return z if w == 1 else z * z if w == 2 else z * (z * z) if w == 3 else z * math.nan
    logarithm = log(z)
    product = w * logarithm
    if math.isnan(product.real) and math.isnan(product.imag) and (isinf(w) or isinf(logarithm)):
        product = _direction(w) * _direction(logarithm) * math.inf  # an infinite factor gives an infinite product
    return exp(product)


def _direction(z: Any) -> Any:
    """A finite number that points where `z` does."""
    if isinf(z):
        return pair(*[math.copysign(1.0 * math.isinf(part), part) for part in (z.real, z.imag)])
    return pair(*[0.0 if math.isnan(part) else part for part in (z.real, z.imag)])


def rect(r: Any, phi: Any) -> Any:
    if not math.isfinite(phi) and (r == 0 or math.isinf(r)):
        return pair(abs(r), abs(r) * 0)
    if phi == 0 and not math.isfinite(r):
        return pair(r, -phi if r < 0 else phi)
    return pair(r * math.cos(phi), r * math.sin(phi))


def phase(z: Any) -> Any:
    return math.atan2(z.imag, z.real)


def polar(z: Any) -> Any:
    return abs(z), phase(z)


def exp(z: Any) -> Any:
    x, y, cosine, sine = z.real, z.imag, math.cos(z.imag), math.sin(z.imag)
    if _is_moderate(x, y):
        size = math.exp(x)
        return pair(size * cosine, size * sine)
    if math.isinf(x) and not math.isfinite(y):
        return pair(x, math.nan) if x > 0 else pair(0.0, math.copysign(0.0, y))
    return pair(_times_exp(cosine, x), _times_exp(sine, x))


def exp2(z: Any) -> Any:
    x, y = z.real * _LOG_2, z.imag * _LOG_2
    return pair(math.cos(y), math.sin(y)) * math.exp2(z.real) if _is_moderate(x, y) else exp(pair(x, y))


def expm1(z: Any) -> Any:
    x, y, whole = z.real, z.imag, exp(z)
    real = math.expm1(x) * math.cos(y) - 2 * math.sin(y / 2) ** 2 if _is_moderate(x, y) else whole.real - 1
    return pair(real, whole.imag)


def _log_abs(z: Any) -> Any:
    """Scaled where `abs(z)` would overflow, or be rounded as a subnormal number."""
    is_huge, is_tiny = _is_huge(z), _is_tiny(z)
    size = abs(z / 2 if is_huge else z * _LIFT if is_tiny else z)
    return math.log(size) + (_LOG_2 if is_huge else -math.log(_LIFT) if is_tiny else 0.0)


def log(z: Any) -> Any:
    x, y = (z.real, z.imag) if abs(z.real) >= abs(z.imag) else (z.imag, z.real)
    if 0.5 < x * x + y * y < 2.25:  # where the logarithm of the size would lose its digits
        return pair(math.log1p((x - 1) * (x + 1) + y * y) / 2, phase(z))
    return pair(_log_abs(z), phase(z))


def log1p(z: Any) -> Any:
    shifted = pair(z.real + 1, z.imag)
    if abs(z) < 0.5:
        return pair(math.log1p(z.real * (z.real + 2) + z.imag**2) / 2, phase(shifted))
    return log(shifted)


def log2(z: Any) -> Any:
    return log(z) / math.log(2)


def log10(z: Any) -> Any:
    return log(z) / math.log(10)


def sqrt(z: Any) -> Any:
    x, y = z.real, z.imag
    if math.isinf(y) or z == 0:
        return pair(abs(y), y)
    is_huge, is_tiny = _is_huge(z), _is_tiny(z)
    scaled = z / 4 if is_huge else z * _LIFT if is_tiny else z
    larger = math.sqrt((abs(scaled) + (scaled.real if x >= 0 else -scaled.real)) / 2)
    larger = larger * 2 if is_huge else larger / math.sqrt(_LIFT) if is_tiny else larger
    smaller = y / (2 * larger)
    if x >= 0:
        return pair(larger, smaller)
    return pair(-smaller, -larger) if signbit(y) else pair(smaller, larger)


def sinh(z: Any) -> Any:
    x, y, cosine, sine = z.real, z.imag, math.cos(z.imag), math.sin(z.imag)
    if _is_moderate(abs(x), y):
        return pair(math.sinh(x) * cosine, math.cosh(x) * sine)
    if not math.isfinite(y):
        return pair(x if x == 0 else math.inf if math.isinf(x) else math.nan, sine)
    return pair(_times_exp(-cosine if x < 0 else cosine, abs(x), 0.5), _times_exp(sine, abs(x), 0.5))


def cosh(z: Any) -> Any:
    x, y, cosine, sine = z.real, z.imag, math.cos(z.imag), math.sin(z.imag)
    if _is_moderate(abs(x), y):
        return pair(math.cosh(x) * cosine, math.sinh(x) * sine)
    if not math.isfinite(y):
        return pair(abs(x) if math.isinf(x) else cosine, 0.0 if x == 0 else sine)
    return pair(_times_exp(cosine, abs(x), 0.5), _times_exp(-sine if x < 0 else sine, abs(x), 0.5))


def tanh(z: Any) -> Any:
    if math.isinf(z.real) and not math.isfinite(z.imag):
        return pair(math.copysign(1.0, z.real), math.copysign(0.0, z.imag))
    if not isfinite(z) and not math.isinf(z.real):
        return pair(z.real if z.real == 0 else math.nan, z.imag if z.imag == 0 else math.nan)
    along, across, inverse = math.tanh(z.real), math.tan(z.imag), 1 / math.cosh(z.real)
    below = 1 + (along * across) ** 2
    return pair(along * (1 + across * across) / below, across / below * inverse * inverse)


def sin(z: Any) -> Any:
    result = _over_i(sinh(_times_i(z)))
    return pair(result.real, abs(result.imag)) if math.isnan(result.real) else result  # C leaves that sign open


def cos(z: Any) -> Any:
    return cosh(_times_i(z))


def tan(z: Any) -> Any:
    return _over_i(tanh(_times_i(z)))


def _roots(z: Any) -> Any:
    """Kahan's pair, from which the inverse sine and cosine follow without cancellation."""
    return sqrt(pair(1 - z.real, -z.imag)), sqrt(pair(1 + z.real, z.imag))


def asin(z: Any) -> Any:
    if _is_huge(z):
        return pair(math.atan2(z.real, abs(z.imag)), math.copysign(_log_abs(z) + _LOG_2, z.imag))
    a, b = _roots(z)
    real = z.real if z.real == 0 and math.isnan(z.imag) else math.atan2(z.real, (a * b).real)
    return pair(real, math.asinh((a.conjugate() * b).imag))


def acos(z: Any) -> Any:
    if _is_huge(z):
        return pair(math.atan2(abs(z.imag), z.real), -math.copysign(_log_abs(z) + _LOG_2, z.imag))
    a, b = _roots(z)
    real = math.pi / 2 if z.real == 0 and math.isnan(z.imag) else 2 * math.atan2(a.real, b.real)
    return pair(real, math.asinh((b.conjugate() * a).imag))


def asinh(z: Any) -> Any:
    return _over_i(asin(_times_i(z)))


def acosh(z: Any) -> Any:
    if _is_huge(z):
        return pair(_log_abs(z) + _LOG_2, phase(z))
    a, b = sqrt(pair(z.real - 1, z.imag)), sqrt(pair(z.real + 1, z.imag))
    imag = math.pi / 2 if z.real == 0 and math.isnan(z.imag) else 2 * math.atan2(a.imag, b.real)
    return pair(math.asinh((a.conjugate() * b).real), imag)


def atanh(z: Any) -> Any:
    side = -1 if signbit(z.real) else 1
    x, y = side * z.real, z.imag
    if _is_huge(z):
        half = abs(z / 2)
        real = 0.0 if isinf(z) else x / 4 / half / half
        imag = math.nan if isnan(z) and not math.isinf(y) else math.copysign(math.pi / 2, y)
        return pair(math.copysign(real, z.real), imag)
    if x == 1 and abs(y) < 1e-9:  # at a pole, where the square below would underflow
        real = (_LOG_2 - math.log(abs(y))) / 2
    else:
        real = x if x == 0 and math.isnan(y) else math.log1p(4 * x / ((1 - x) * (1 - x) + y * y)) / 4
    return pair(side * real, math.atan2(2 * y, (1 - x) * (1 + x) - y * y) / 2)


def atan(z: Any) -> Any:
    result = _over_i(atanh(_times_i(z)))
    return pair(result.real, abs(result.imag)) if math.isnan(z.imag) else result  # a GPU drops the sign of a NaN


def isnan(z: Any) -> Any:
    return math.isnan(z.real) or math.isnan(z.imag)


def isinf(z: Any) -> Any:
    return math.isinf(z.real) or math.isinf(z.imag)


def isfinite(z: Any) -> Any:
    return math.isfinite(z.real) and math.isfinite(z.imag)


def sign(z: Any) -> Any:
    if isinf(z):
        return z * math.nan if math.isinf(z.real) and math.isinf(z.imag) else _direction(z) + 0
    scaled = z / 2 if _is_huge(z) else z * _LIFT if _is_tiny(z) else z
    return type(z)(0) if z == 0 else scaled / abs(scaled)


def rint(z: Any) -> Any:
    return pair(nearest(z.real), nearest(z.imag))


registry.define(globals(), "complex.")

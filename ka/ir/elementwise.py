"""The ops whose operands all have one type: their values and partial derivatives.

All are pure and total: none traps or is undefined for any operands, so they can be moved and run speculatively.
The front end emits a `check` wherever Python would raise.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Elementwise(NamedTuple):
    """An op whose operands all have one type."""

    arity: int
    kinds: str  # the NumPy kinds that it accepts
    value: Callable[..., Any]  # on NumPy scalars
    # (m, y, *operands) -> one slope an operand, None for zero. `y` is the result and `m.name(...)` builds an op.
    # A tuple is a product, applied factor by factor, so that operands can share the first.
    partials: Callable[..., tuple[Any, ...]] | None = None
    gives_bool: bool = False
    commutes: bool = False


def _via_math(function: Callable[[float], float], at_error: Callable[[float], float]) -> Callable[[Any], float]:
    def value(x: Any) -> float:
        try:
            return function(float(x))
        except (OverflowError, ValueError):
            return at_error(float(x))

    return value


def _gamma_limit(x: float) -> float:
    return math.nan if x <= -1 else math.copysign(math.inf, x)


def _fused(a: Any, b: Any, c: Any) -> Any:
    from fractions import Fraction

    if not (np.isfinite(a) and np.isfinite(b)):
        return a * b + c
    if not np.isfinite(c):
        return c
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    if not exact:
        return a * b + c
    try:
        nearest = float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
    if a.itemsize < 8 and nearest != exact and not np.float64(nearest).view(np.int64) & 1:
        return math.nextafter(nearest, math.inf if exact > nearest else -math.inf)  # an odd one rounds right again
    return nearest


def _tie(m: Any, wins: Any, a: Any, b: Any) -> tuple[Any, Any]:
    share = m.select(m.eq(a, b), a.like(0.5), m.select(wins, a.like(1), a.like(0)))
    return share, 1 - share


def _pow_partials(m: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    return m.mul_zero(b, m.pow(a, b - 1)), m.mul_zero(y, m.log(a))


def _atan2_partials(m: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    inverse = 1 / m.hypot(a, b)
    return m.mul_zero(m.mul_zero(b, inverse), inverse), -m.mul_zero(m.mul_zero(a, inverse), inverse)


def _function(value: Callable[..., Any], slope: Callable[[Any, Any, Any], Any] | None = None) -> Elementwise:
    return Elementwise(1, "f", value, (lambda m, y, x: (slope(m, y, x),)) if slope else None)


def _comparison(value: Callable[..., Any], commutes: bool = False) -> Elementwise:
    return Elementwise(2, "biuf", value, gives_bool=True, commutes=commutes)


_LN2, _LN10, _ERF_SLOPE = math.log(2), math.log(10), 2 / math.sqrt(math.pi)

ELEMENTWISE: dict[str, Elementwise] = {
    "add": Elementwise(2, "iuf", np.add, lambda m, y, a, b: (1, 1), commutes=True),
    "sub": Elementwise(2, "iuf", np.subtract, lambda m, y, a, b: (1, -1)),
    "mul": Elementwise(2, "iuf", np.multiply, lambda m, y, a, b: (b, a), commutes=True),
    # A chain-rule product: zero if either factor is, even when the other is infinite or NaN.
    "mul_zero": Elementwise(2, "f", lambda a, b: a * b if a and b else 0, lambda m, y, a, b: (b, a), commutes=True),
    "div": Elementwise(2, "f", np.divide, lambda m, y, a, b: (1 / b, (1 / b, -y))),
    # These floor as Python does. Dividing by zero gives 0, and the smallest integer over -1 wraps.
    "floordiv": Elementwise(2, "iu", np.floor_divide),
    "mod": Elementwise(2, "iu", np.remainder),
    "fmod": Elementwise(2, "f", np.fmod, lambda m, y, a, b: (1, -m.rint((a - y) / b))),
    "neg": Elementwise(1, "iuf", np.negative, lambda m, y, x: (-1,)),
    "abs": Elementwise(1, "if", np.abs, lambda m, y, x: (m.sign(x),)),
    # NaN propagates. Which zero comes of a tie between 0.0 and -0.0 is not fixed.
    "min": Elementwise(2, "iuf", np.minimum, lambda m, y, a, b: _tie(m, m.lt(a, b), a, b), commutes=True),
    "max": Elementwise(2, "iuf", np.maximum, lambda m, y, a, b: _tie(m, m.lt(b, a), a, b), commutes=True),
    "and": Elementwise(2, "biu", np.bitwise_and, commutes=True),
    "or": Elementwise(2, "biu", np.bitwise_or, commutes=True),
    "xor": Elementwise(2, "biu", np.bitwise_xor, commutes=True),
    "not": Elementwise(1, "biu", np.invert),
    # A count that is negative, or not below the width, shifts every bit out. `shr` keeps a signed type's sign.
    "shl": Elementwise(2, "iu", np.left_shift),
    "shr": Elementwise(2, "iu", np.right_shift),
    "popcount": Elementwise(1, "u", np.bitwise_count),
    "eq": _comparison(np.equal, commutes=True),
    "ne": _comparison(np.not_equal, commutes=True),
    "lt": _comparison(np.less),
    "le": _comparison(np.less_equal),
    "fma": Elementwise(3, "f", _fused, lambda m, y, a, b, c: (b, a, 1)),
    "copysign": Elementwise(2, "f", np.copysign, lambda m, y, a, b: (m.sign(a) * m.copysign(a.like(1), b), None)),
    "pow": Elementwise(2, "f", operator.pow, _pow_partials),
    "atan2": Elementwise(2, "f", np.arctan2, _atan2_partials),
    "hypot": Elementwise(2, "f", np.hypot, lambda m, y, a, b: (m.mul_zero(a, 1 / y), m.mul_zero(b, 1 / y))),
    "floor": _function(np.floor),
    "ceil": _function(np.ceil),
    "trunc": _function(np.trunc),
    "rint": _function(np.rint),
    "sqrt": _function(np.sqrt, lambda m, y, x: 0.5 / y),
    "cbrt": _function(np.cbrt, lambda m, y, x: (1 / 3) / (y * y)),
    "exp": _function(np.exp, lambda m, y, x: y),
    "exp2": _function(np.exp2, lambda m, y, x: _LN2 * y),
    "expm1": _function(np.expm1, lambda m, y, x: m.exp(x)),
    "log": _function(np.log, lambda m, y, x: 1 / x),
    "log2": _function(np.log2, lambda m, y, x: (1 / _LN2) / x),
    "log10": _function(np.log10, lambda m, y, x: (1 / _LN10) / x),
    "log1p": _function(np.log1p, lambda m, y, x: 1 / (1 + x)),
    "sin": _function(np.sin, lambda m, y, x: m.cos(x)),
    "cos": _function(np.cos, lambda m, y, x: -m.sin(x)),
    "tan": _function(np.tan, lambda m, y, x: 1 + y * y),
    "asin": _function(np.arcsin, lambda m, y, x: 1 / m.sqrt((1 - x) * (1 + x))),
    "acos": _function(np.arccos, lambda m, y, x: -1 / m.sqrt((1 - x) * (1 + x))),
    "atan": _function(np.arctan, lambda m, y, x: 1 / (1 + x * x)),
    "sinh": _function(np.sinh, lambda m, y, x: m.cosh(x)),
    "cosh": _function(np.cosh, lambda m, y, x: m.sinh(x)),
    "tanh": _function(np.tanh, lambda m, y, x: m.sech_squared(x)),  # 1 - y * y loses all its digits in the tails
    "asinh": _function(np.arcsinh, lambda m, y, x: 1 / m.hypot(x, x.like(1))),
    "acosh": _function(np.arccosh, lambda m, y, x: 1 / (m.sqrt(x - 1) * m.sqrt(x + 1))),
    "atanh": _function(np.arctanh, lambda m, y, x: 1 / ((1 - x) * (1 + x))),
    "erf": _function(math.erf, lambda m, y, x: _ERF_SLOPE * m.exp(-(x * x))),
    "erfc": _function(math.erfc, lambda m, y, x: -_ERF_SLOPE * m.exp(-(x * x))),
    "gamma": _function(_via_math(math.gamma, _gamma_limit), lambda m, y, x: y * m.digamma(x)),
    "lgamma": _function(_via_math(math.lgamma, lambda x: math.inf), lambda m, y, x: m.digamma(x)),
}

"""The error functions, the normal distribution and the logistic pair of scipy.special, in the kernel language.

They are compiled, never run. Each works out its value and two derivatives, by formulas that do not cancel.
"""

from __future__ import annotations

import math
from typing import Any

from ka.compiler.frontend import registry
from ka.compiler.frontend.library.special_support import fused, polynomial, with_derivatives
from ka.language import stop_gradient

_ROOT_PI, _ROOT_TWO, _ROOT_HALF = math.sqrt(math.pi), math.sqrt(2), math.sqrt(0.5)
_ROOT_HALF_REST = -4.833646656726457e-17  # what float64 loses of it
_NEGLIGIBLE = 40.0  # the bell curve has underflowed by here


def expit(x: Any) -> Any:
    at = stop_gradient(x)
    small = math.exp(-abs(at))
    upper = 1 / (1 + small)
    slope = small * upper * upper
    return with_derivatives(x, (upper if at >= 0 else small * upper, slope, -slope * math.tanh(0.5 * at)))


def logit(p: Any) -> Any:
    at = stop_gradient(p)
    near = min(at, 1 - at)
    size = -math.log(near) if 0 <= near < 1e-30 else math.log1p(abs(2 * at - 1) / near)
    slope = 1 / (at * (1 - at))
    value = math.copysign(size, at - 0.5) if near >= 0 else math.nan
    return with_derivatives(p, (value, slope, (2 * at - 1) * slope * slope))


def _exp_square(x: Any, factor: Any) -> Any:
    """exp(factor * x * x) for a power of two, without the error of rounding the square."""
    square = x * x
    return math.exp(factor * square) * (1 + factor * fused(x, x, -square))


def _erfcx_of_positive(a: Any) -> Any:
    t = 1 - 8 / (a + 4)
    return (
        1.0 if a == 0 else polynomial("erfcx0", t) / (a + 0.5),
        polynomial("erfcx1", t) / (a + 0.75) / (a + 0.75),
        polynomial("erfcx2", t) / (a + 1) / (a + 1) / (a + 1),
    )


def erfcx(x: Any) -> Any:
    at = stop_gradient(x)
    value, slope, curvature = _erfcx_of_positive(abs(at))
    if at < 0:
        value = 2 * _exp_square(max(at, -_NEGLIGIBLE), 1) - value
        slope = 2 * at * value - 2 / _ROOT_PI
        curvature = 2 * (value + at * slope)
    return with_derivatives(x, (value, slope, curvature))


def ndtr(x: Any) -> Any:
    at = min(max(stop_gradient(x), -_NEGLIGIBLE), _NEGLIGIBLE)
    density = _exp_square(at, -0.5) / (_ROOT_TWO * _ROOT_PI)
    rounded = type(at)(_ROOT_HALF)
    z = at * rounded
    lost = fused(at, rounded, -z) + at * (_ROOT_HALF - float(rounded) + _ROOT_HALF_REST)  # the tail magnifies this
    return with_derivatives(x, (0.5 * math.erfc(-z) + _ROOT_TWO * density * lost, density, -at * density))


def _erfinv(x: Any, rest: Any) -> Any:
    """`rest` is 1 - abs(x), with all its digits."""
    w = -math.log(rest * (2 - rest))
    if w < 6.25:
        value = x * polynomial("erfinv_centre", w)
    else:
        v = math.log(w)
        ratio = polynomial("erfinv_tail", v) if v < 3.5 else polynomial("erfinv_far", v)
        value = math.copysign(math.inf if rest == 0 else math.sqrt(w) * ratio, x)
    slope = math.inf if rest == 0 else _ROOT_PI / 2 * _erfcx_of_positive(abs(value))[0] / rest
    return value, slope, 2 * value * slope * slope


def erfinv(x: Any) -> Any:
    at = stop_gradient(x)
    return with_derivatives(x, _erfinv(at + 0.0, 1 - abs(at)))


def erfcinv(y: Any) -> Any:
    at = stop_gradient(y)
    value, slope, curvature = _erfinv(at - 1, min(at, 2 - at))
    return with_derivatives(y, (-value, -slope, -curvature))


def ndtri(p: Any) -> Any:
    twice = 2 * stop_gradient(p)
    value, slope, curvature = _erfinv(twice - 1, min(twice, 2 - twice))
    return with_derivatives(p, (_ROOT_TWO * value, 2 * _ROOT_TWO * slope, 4 * _ROOT_TWO * curvature))


registry.define(globals(), "special.")

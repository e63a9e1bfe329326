"""The Bessel functions of scipy.special, in the kernel language. They are compiled, never run.

The derivatives come from the recurrences, with the quotients by x fitted directly near 0, where they would cancel.
"""

from __future__ import annotations

import math
from typing import Any

from ka.compiler.frontend import registry
from ka.compiler.frontend.library.special_support import polynomial, with_derivatives
from ka.language import stop_gradient


def _first_kind(x: Any) -> Any:
    """J0, J1, J1 / x and J2 / x."""
    a = abs(x)
    if a < 5:
        z = x * x
        quotient = polynomial("j1", z)
        return 1 + z * polynomial("j0", z), x * quotient, quotient, x * polynomial("j2", z)
    # Sums of a sine and a cosine shift the phase by pi / 4 without rounding it.
    u, root, sine, cosine = 1 / a, math.sqrt(a), math.sin(a), math.cos(a)
    zeroth = (polynomial("p0", u) * (sine + cosine) - polynomial("q0", u) * (sine - cosine)) / root
    first = (polynomial("p1", u) * (sine - cosine) + polynomial("q1", u) * (sine + cosine)) / root
    return zeroth, first if x > 0 else -first, first * u, (2 * first * u - zeroth) / x


def j0(x: Any) -> Any:
    zeroth, first, quotient, _ = _first_kind(stop_gradient(x))
    return with_derivatives(x, (zeroth, -first, quotient - zeroth))


def j1(x: Any) -> Any:
    zeroth, first, quotient, second_quotient = _first_kind(stop_gradient(x))
    return with_derivatives(x, (first, zeroth - quotient, second_quotient - first))


def _modified(x: Any) -> Any:
    """A factor whose square has been taken out of the rest, so that none overflows early; I0, I1, I1 / x and I2 / x."""
    a = abs(x)
    if a < 8:
        z = x * x
        quotient = polynomial("i1", z)
        return 1.0, polynomial("i0", z), x * quotient, quotient, x * polynomial("i2", z)
    u, root = 1 / a, math.sqrt(a)
    zeroth, first = polynomial("i0_far", u) / root, polynomial("i1_far", u) / root
    return math.exp(0.5 * a), zeroth, math.copysign(first, x), first * u, (zeroth - 2 * first * u) / x


def i0(x: Any) -> Any:
    half, zeroth, first, quotient, _ = _modified(stop_gradient(x))
    return with_derivatives(x, (half * zeroth * half, half * first * half, half * (zeroth - quotient) * half))


def i1(x: Any) -> Any:
    half, zeroth, first, quotient, second_quotient = _modified(stop_gradient(x))
    slope, curvature = half * (zeroth - quotient) * half, half * (first - second_quotient) * half
    return with_derivatives(x, (half * first * half + 0.0, slope, curvature))


registry.define(globals(), "special.")

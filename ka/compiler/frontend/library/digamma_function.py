"""scipy.special's digamma, whose own name is psi, in the kernel language. It is compiled, never run."""

from __future__ import annotations

import math
from typing import Any

from ka.compiler.frontend import registry
from ka.compiler.frontend.library.real_functions import nearest
from ka.compiler.frontend.library.special_support import polynomial, with_derivatives
from ka.language import stop_gradient

_ROOT, _ROOT_REST = (
    0.46163214496836236,
    -1.5522348162858677e-17,
)  # the positive zero, less one, and what float64 loses of that


def _of_positive(x: Any) -> Any:
    u = 1 / x
    if x >= 2:
        far = polynomial("digamma_far0", u), polynomial("digamma_far1", u), polynomial("digamma_far2", u)
        return math.log(x) + u * far[0], u * far[1], u * u * far[2]
    t, pole = (x, u) if x < 1 else (x - 1, 0.0)
    rounded = type(x)(_ROOT)
    from_root = t - rounded - (_ROOT - float(rounded) + _ROOT_REST)
    return (
        from_root * polynomial("digamma_near0", t) - pole,
        polynomial("digamma_near1", t) + pole * pole,
        polynomial("digamma_near2", t) - 2 * pole * pole * pole,
    )


def psi(x: Any) -> Any:
    at = stop_gradient(x)
    value, slope, curvature = _of_positive(1 - at if at < 0 else at)
    if at < 0:  # by reflection
        turn = at - nearest(at)
        cotangent = math.nan if turn == 0 else math.pi / math.tan(math.pi * turn)
        if abs(turn) > 0.25:  # where the rounding of the angle would count
            cotangent = math.pi * math.tan(math.pi * (math.copysign(0.5, turn) - turn))
        rise = math.pi**2 + cotangent * cotangent
        value, slope, curvature = value - cotangent, rise - slope, curvature - 2 * cotangent * rise
    return with_derivatives(x, (value, slope, curvature))


registry.define(globals(), "special.")

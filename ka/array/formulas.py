"""Functions of numbers, in the kernel language, where NumPy's arrays differ from its scalars in a kernel."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ka.language import stop_gradient


def integer_quotient(a: Any, b: Any) -> Any:
    return b if b == 0 else a // b


def integer_remainder(a: Any, b: Any) -> Any:
    return b if b == 0 else a % b


def integer_fmod(a: Any, b: Any) -> Any:
    return b if b == 0 else np.fmod(a, b)


def integer_reciprocal(x: Any) -> Any:
    return x if x == 0 else np.reciprocal(x)


def is_nan(x: Any) -> Any:
    return x != x


def less(a: Any, b: Any) -> Any:
    """Complex numbers are ordered by their real parts, then by their imaginary ones."""
    if np.iscomplexobj(a):
        return (a.real < b.real and a.imag == a.imag and b.imag == b.imag) or (a.real == b.real and a.imag < b.imag)
    return a < b


def less_equal(a: Any, b: Any) -> Any:
    return less(a, b) or a == b


def greater(a: Any, b: Any) -> Any:
    return less(b, a)


def greater_equal(a: Any, b: Any) -> Any:
    return less_equal(b, a)


def is_new_minimum(new: Any, old: Any) -> Any:
    """A NaN wins, and a tie does not."""
    if np.iscomplexobj(new):
        return not is_nan(old) and (is_nan(new) or less(new, old))
    return (not new >= old) & (old == old)


def is_new_maximum(new: Any, old: Any) -> Any:
    if np.iscomplexobj(new):
        return not is_nan(old) and (is_nan(new) or less(old, new))
    return (not new <= old) & (old == old)


def minimum(a: Any, b: Any) -> Any:
    if np.iscomplexobj(a):
        return b if is_new_minimum(b, a) else a
    return np.minimum(a, b)


def maximum(a: Any, b: Any) -> Any:
    if np.iscomplexobj(a):
        return b if is_new_maximum(b, a) else a
    return np.maximum(a, b)


def complex_fmin(a: Any, b: Any) -> Any:
    return a if is_nan(b) or less_equal(a, b) else b


def complex_fmax(a: Any, b: Any) -> Any:
    return a if is_nan(b) or less_equal(b, a) else b


def choose(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b)


def clamp(x: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(x, low), high)


def real_part(z: Any) -> Any:
    return z.real


def imaginary_part(z: Any) -> Any:
    return z.imag


def rounded(x: Any, scale: Any) -> Any:
    """To a multiple of `1 / scale`, or of `-scale` if that is negative."""
    return np.rint(x * scale) / scale if scale.real > 0 else np.rint(x / -scale) * -scale


def squared_size(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if np.iscomplexobj(x) else x * x


def is_nonzero(x: Any) -> Any:
    return x != 0


def finite(x: Any, nan: Any, highest: Any, lowest: Any) -> Any:
    if np.iscomplexobj(x):
        return complex(_finite_part(x.real, nan, highest, lowest), _finite_part(x.imag, nan, highest, lowest))
    return _finite_part(x, nan, highest, lowest)


def _finite_part(x: Any, nan: Any, highest: Any, lowest: Any) -> Any:
    kind = type(x)
    return kind(nan) if x != x else kind(highest) if x == math.inf else kind(lowest) if x == -math.inf else x


def sinc(y: Any) -> Any:
    """`sin(y) / y`. Near zero the derivative of that quotient would cancel."""
    square = y * y
    if abs(y) < 0.1:
        return 1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72)))
    return np.sin(y) / y


def detached(x: Any) -> Any:
    return stop_gradient(x)


def is_close(a: Any, b: Any, rtol: Any, atol: Any, equal_nan: Any) -> Any:
    near = abs(a - b) <= atol.real + rtol.real * abs(b) and math.isfinite(abs(b))
    return near or a == b or (equal_nan and is_nan(a) and is_nan(b))


def _nan_class(z: Any) -> Any:
    return 2 * int(is_nan(z.real)) + int(is_nan(z.imag))


def ascending(a: Any, b: Any) -> Any:
    """Whether `a` is sorted before `b`. NaN comes last."""
    if np.iscomplexobj(a):
        if _nan_class(a) != _nan_class(b):
            return _nan_class(a) < _nan_class(b)
        return a.real < b.real or (not a.real > b.real and a.imag < b.imag)
    return (not a >= b) & (a == a)


def descending(a: Any, b: Any) -> Any:
    """NaN comes last here too."""
    if np.iscomplexobj(a):
        return ascending(-a, -b)
    return (not a <= b) & (a == a)

"""np.searchsorted and np.interp for one number, in the kernel language. They are compiled, never run.

A sequence comes as its length and a function of a position, which is never out of range.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ka.compiler.frontend import registry


def _sorts_before(a: Any, b: Any) -> Any:
    return (a < b) | ((b != b) & (a == a))  # NaN goes last


def insertion_point(count: Any, member: Any, value: Any, is_right: Any) -> Any:
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        found = member(middle)
        if not _sorts_before(value, found) if is_right else _sorts_before(found, value):
            low = middle + 1
        else:
            high = middle
    return np.int64(low)


def _on_line(x: Any, x0: Any, y0: Any, x1: Any, y1: Any) -> Any:
    """Exact at both ends, where it still has the line's slope. Infinite values give what they do in NumPy."""
    slope = (y1 - y0) / (x1 - x0)
    if x == x1:
        x0, y0, x1, y1 = x1, y1, x0, y0
    y = slope * (x - x0) + y0
    if y != y:
        y = y0 if x == x0 or y0 == y1 else slope * (x - x1) + y1
    return y


def interpolated(x: Any, count: Any, point: Any, value: Any, left: Any, right: Any) -> Any:
    if x < point(0):
        return value(0) if left is None else left
    if x > point(count - 1):
        return value(count - 1) if right is None else right
    if count == 1:
        return value(0)
    if x != x:
        return x
    upper = min(max(int(insertion_point(count, point, x, True)), 1), count - 1)
    return _on_line(x, point(upper - 1), value(upper - 1), point(upper), value(upper))


def interpolated_periodically(x: Any, count: Any, point: Any, value: Any, period: Any) -> Any:
    """The points need not be in order, so this looks at each."""
    assert period != 0, "the period of np.interp must not be zero"
    period = abs(period)
    x = x % period
    below, above, x0, x1 = 0, 0, -math.inf, math.inf
    for n in range(count):
        own = point(n) % period
        before, after = (own, own + period) if own <= x else (own - period, own)
        if before >= x0:
            below, x0 = n, before
        if after < x1:
            above, x1 = n, after
    return _on_line(x, x0, value(below), x1, value(above)) if x == x else x


registry.define(globals())

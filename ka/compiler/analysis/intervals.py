"""The least and greatest result of an integer op, from those of its operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from ka.ir import BOOL, Type

Interval: TypeAlias = tuple[int, int]  # both ends included

LIMITS: dict[Type, Interval] = {
    type: (-(1 << type.bits - 1), (1 << type.bits - 1) - 1) if type.kind == "i" else (0, (1 << type.bits) - 1)
    for type in Type
    if type.is_integer
} | {BOOL: (0, 1)}


def of_result(name: str, operands: Sequence[Interval], result: Type) -> Interval | None:
    """None if nothing is known, or if the op may wrap."""
    if len(operands) == 1:
        found = _unary(name, *operands[0], result)
    else:
        found = _binary(name, operands[-2], operands[-1], result)
    least, greatest = LIMITS[result]
    return found if found and least <= found[0] and found[1] <= greatest else None


def _unary(name: str, low: int, high: int, result: Type) -> Interval | None:
    if name in ("cast", "bitcast"):
        return low, high
    if name == "neg":
        return -high, -low
    if name == "abs":
        return max(low, -high, 0), max(-low, high)
    return (0, result.bits) if name == "popcount" else None


def _binary(name: str, left: Interval, right: Interval, result: Type) -> Interval | None:
    (a, b), (c, d) = left, right
    if a > b or c > d:  # only in code that never runs
        return None
    if name == "add":
        return a + c, b + d
    if name == "sub":
        return a - d, b - c
    if name == "mul":
        return _hull(a * c, a * d, b * c, b * d)
    if name == "min":
        return min(a, c), min(b, d)
    if name == "max":
        return max(a, c), max(b, d)
    if name == "select":
        return min(a, c), max(b, d)
    if name == "and" and (a >= 0 or c >= 0):
        return 0, min(high for low, high in (left, right) if low >= 0)
    if name in ("or", "xor") and a >= 0 and c >= 0:
        return 0, (1 << max(b, d).bit_length()) - 1
    if name == "mod" and c >= 0:
        return 0, max(min(b, d - 1) if a >= 0 else d - 1, 0)
    if name == "floordiv" and c >= 0:
        return _hull(a // c, a // d, b // c, b // d) if c else _hull(a, b, 0)
    if name == "shr" and 0 <= c and d < result.bits:
        return _hull(a >> c, a >> d, b >> c, b >> d)
    if name == "shl" and 0 <= c and d < result.bits:
        return _hull(a << c, a << d, b << c, b << d)
    return None


def _hull(*numbers: int) -> Interval:
    return min(numbers), max(numbers)

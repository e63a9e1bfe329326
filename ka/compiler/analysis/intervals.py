"""The least and greatest result of an integer op, from those of its operands.

The ends may be integers, or numbers that are known only at a launch. `unwrapped` works in exact arithmetic, and
leaves it to its caller to see that the op does not wrap. `of_result` holds in wrapping arithmetic.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, Protocol, Self, TypeAlias, TypeVar

from ka.ir import BOOL, Type

Interval: TypeAlias = tuple[int, int]  # both ends included

LIMITS: dict[Type, Interval] = {
    type: (-(1 << type.bits - 1), (1 << type.bits - 1) - 1) if type.kind == "i" else (0, (1 << type.bits) - 1)
    for type in Type
    if type.is_integer
} | {BOOL: (0, 1)}


class _End(Protocol):
    def __add__(self, other: Any, /) -> Self: ...
    def __sub__(self, other: Any, /) -> Self: ...
    def __neg__(self) -> Self: ...


E = TypeVar("E", bound=_End)


class EndArithmetic(Protocol[E]):
    """What the rules need of the ends, besides sums."""

    def number(self, value: int, /) -> E: ...
    def known(self, end: E, /) -> int | None: ...
    def never_negative(self, end: E, /) -> bool: ...
    def least(self, a: E, b: E, /) -> E: ...
    def greatest(self, a: E, b: E, /) -> E: ...
    def product(self, a: E, b: E, /) -> E: ...
    def quotient_range(self, low: E, high: E, least_divisor: E, greatest_divisor: E, /) -> tuple[E, E]: ...


class _Integers:
    number = known = staticmethod(int)
    least, greatest, product = staticmethod(min), staticmethod(max), staticmethod(operator.mul)

    def never_negative(self, end: int) -> bool:
        return end >= 0

    def quotient_range(self, a: int, b: int, c: int, d: int) -> Interval:
        found = (a // c, a // d, b // c, b // d) if c > 0 else (a, b, 0) if c == 0 else (a, b, -a, -b, 0)
        return min(found), max(found)


INTEGERS: EndArithmetic[int] = _Integers()


def of_result(name: str, operands: Sequence[Interval], result: Type) -> Interval | None:
    """None if nothing is known, or if the op may wrap."""
    if len(operands) > 1 and any(low > high for low, high in operands[-2:]):  # only in code that never runs
        return None
    found, (least, greatest) = unwrapped(name, operands, result, INTEGERS), LIMITS[result]
    return found if found and least <= found[0] and found[1] <= greatest else None


def unwrapped(name: str, operands: Sequence[tuple[E, E]], result: Type, ends: EndArithmetic[E]) -> tuple[E, E] | None:
    """None if nothing is known."""
    if len(operands) > 1:
        return _binary(name, operands[-2], operands[-1], result, ends)
    ((low, high),), zero = operands, ends.number(0)
    if name in ("cast", "bitcast"):
        return low, high
    if name == "neg":
        return -high, -low
    if name == "abs":
        return reduce(ends.greatest, (low, -high, zero)), ends.greatest(-low, high)
    return (zero, ends.number(result.bits)) if name == "popcount" else None


def _binary(name: str, left: tuple[E, E], right: tuple[E, E], type: Type, ends: EndArithmetic[E]) -> tuple[E, E] | None:
    (a, b), (c, d), zero = left, right, ends.number(0)
    least, greatest, is_natural = ends.least, ends.greatest, ends.never_negative
    if name == "add":
        return a + c, b + d
    if name == "sub":
        return a - d, b - c
    if name in ("min", "max", "select"):
        return (greatest if name == "max" else least)(a, c), (least if name == "min" else greatest)(b, d)
    if name in ("shl", "shr"):
        fewest, most = ends.known(c), ends.known(d)
        if fewest is None or most is None or not 0 <= fewest <= most < type.bits:
            return None
        name, c, d = "mul" if name == "shl" else "floordiv", ends.number(1 << fewest), ends.number(1 << most)
    if name == "mul":
        corners = [ends.product(x, y) for x in (a, b) for y in (c, d)]
        return reduce(least, corners), reduce(greatest, corners)
    if name == "floordiv":
        return ends.quotient_range(a, b, c, d)
    if name == "mod":
        return least(c + 1, zero), greatest(least(b, d - 1) if is_natural(a) and is_natural(c) else d - 1, zero)
    if name == "and" and (highs := [high for low, high in (left, right) if is_natural(low)]):
        return zero, reduce(least, highs)
    if name in ("or", "xor") and is_natural(a) and is_natural(c) and (most := ends.known(greatest(b, d))) is not None:
        return zero, ends.number((1 << most.bit_length()) - 1)
    return None

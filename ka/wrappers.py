"""Wrappers that say how a kernel takes an argument."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from ka.errors import LaunchError


class Static:
    """A kernel argument that is a compile-time constant: each value gets its own code."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value: Any = value.value if isinstance(value, Static) else value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and type(self.value) is type(other.value) and bool(self.value == other.value)

    def __hash__(self) -> int:
        return hash(self.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Static, (self.value,)

    def __repr__(self) -> str:
        return f"ka.Static({self.value!r})"


class Offset:
    """What `ka.offset` returns."""

    __slots__ = ("array", "origin")

    def __init__(self, array: Any, origin: tuple[int, ...]) -> None:
        self.array = array
        self.origin = origin

    def __reduce__(self) -> tuple[Any, ...]:
        return Offset, (self.array, self.origin)

    def __repr__(self) -> str:
        return f"ka.offset({self.array!r}, {self.origin})"


def without_origin(value: Any) -> Any:
    return value.array if isinstance(value, Offset) else value


def offset(array: Any, origin: int | Sequence[int]) -> Offset:
    """`array` as a kernel argument whose indices start at `origin` and never wrap. One int stands for every axis."""
    from ka.memory.interop.foreign import as_array

    array = without_origin(array)
    wrapped = as_array(array)
    if wrapped is None:
        raise LaunchError(f"ka.offset takes an array, not a {type(array).__name__}.")
    given: Any = origin if hasattr(origin, "__len__") else (origin,) * wrapped.ndim
    try:
        starts = tuple([operator.index(start) for start in given])
    except TypeError:
        raise LaunchError(f"the origin of ka.offset must be an int or a tuple of ints, not {origin!r}.") from None
    if len(starts) != wrapped.ndim:
        raise LaunchError(f"the origin {starts} does not suit an array of shape {wrapped.shape}. Give one int an axis.")
    if any(abs(start) >= 1 << 62 for start in starts):
        raise LaunchError(f"the origin {starts} is too far from 0 for 64-bit indices.")
    return Offset(array, starts)

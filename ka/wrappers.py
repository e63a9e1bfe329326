"""Wrappers that say how a kernel takes an argument."""

from __future__ import annotations

from typing import Any


class Static:
    """A kernel argument that is a compile-time constant: each value gets its own code.

    Args:
        value: the constant, which must be hashable. The kernel sees it without the wrapper.
    """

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

"""Numbers that carry a derivative, or that `ka.jit` follows, as the layers below those see them.

Note [Run-time numbers]
`concrete` is always right: it ties the recording of `ka.jit` to the value that it gives. `example` ties nothing, so
it is only for a number's type, and for work that the recorder has seen. `primal` keeps a number a run-time one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Tracked:
    """Stands for a number. A launch takes its type from `example`, and keeps the object among its scalars."""

    __slots__ = ()

    @property
    def concrete(self) -> Any:
        raise NotImplementedError

    @property
    def example(self) -> Any:
        raise NotImplementedError

    @property
    def primal(self) -> Any:
        return self


class RuntimeNumber(Tracked):
    """One that may differ at each call of a jitted function. `isinstance` also takes it for its value's type."""

    __slots__ = ()

    @staticmethod
    def applied(function: Callable[..., Any], *operands: Any) -> Any:
        raise NotImplementedError


def concrete(value: Any) -> Any:
    return value.concrete if isinstance(value, Tracked) else value


def example(value: Any) -> Any:
    return value.example if isinstance(value, Tracked) else value


def primal(value: Any) -> Any:
    """Without its derivatives."""
    return value.primal if isinstance(value, Tracked) else value


def tied(value: Any) -> Any:
    """The value of a run-time number. Anything else, a differentiated float too, stays as it is."""
    return value.concrete if issubclass(type(value), RuntimeNumber) else value


def tied_within(value: Any) -> Any:
    """As `tied`, and for the members of a tuple too."""
    if not issubclass(type(value), tuple):
        return tied(value)
    members = [tied_within(member) for member in tuple.__iter__(value)]
    is_same = all(new is old for new, old in zip(members, tuple.__iter__(value)))
    return value if is_same else tuple.__new__(type(value), members)


def at_run_time(function: Callable[..., Any], *operands: Any) -> Any:
    """A pure function from plain numbers to a number, which each replay calls if an operand is a run-time number."""
    for operand in operands:
        if isinstance(operand, RuntimeNumber):
            return operand.applied(function, *operands)
    return function(*operands)

"""Expressions over a recording's input numbers, and the guards on their values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ka.location import Location
from ka.tracebacks import calling_line

# Not bool, as `flag is True` cannot be followed. Nor subclasses, which may have members and methods of their own.
INPUT_TYPES = frozenset({int, float, complex, *[np.dtype(code).type for code in "?bBhHiIlLqQefdFD"]})
RESULT_TYPES = INPUT_TYPES | {bool}


class Expression:
    """`function(*operands)`, or else an input. An operand is an expression or a constant."""

    __slots__ = ("digest", "function", "computation", "is_tied", "location", "operands", "stage", "value")

    def __init__(
        self,
        computation: Computation,
        value: Any,
        function: Callable[..., Any] | None,
        operands: Sequence[Any],
        stage: int,
    ) -> None:
        self.computation, self.function, self.operands = computation, function, operands
        self.value = value  # in the call that was recorded
        self.stage = stage  # the first that can compute it
        self.is_tied = False
        self.location = calling_line() if function else None
        self.digest: int = hash((function, *[x.digest if type(x) is Expression else constant_key(x) for x in operands]))

    @property
    def is_variable(self) -> bool:
        return self.computation.is_open and not self.is_tied

    def tie(self) -> Any:
        if self.is_variable:
            self.is_tied = True
            self.computation.steps.append(Guard(self, calling_line()))
        return self.value


class Guard(NamedTuple):
    """The recording stands only while the expression has the value that it had."""

    expression: Expression
    location: Location | None


class Computation:
    """One recording's expressions and guards, in the order in which Python met them."""

    def __init__(self) -> None:
        self.is_open = True
        self.inputs: list[list[Expression]] = [[]]  # of each stage
        self.steps: list[Expression | Guard] = []
        self._known: dict[Hashable, Expression] = {}
        self._errors = np.geterr()

    def add_input(self, value: Any) -> Expression:
        stage = len(self.inputs) - 1
        made = Expression(self, value, None, (stage, len(self.inputs[stage])), stage)
        self.inputs[stage].append(made)
        return made

    def add(self, value: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Expression:
        if isinstance(value, np.generic) and (errors := np.geterr()) != self._errors:
            function = _with_errors(function, tuple(errors.items()))
        key = (function, *[x if type(x) is Expression else constant_key(x) for x in operands])
        found = self._known.get(key)
        if found is None:
            stage = max(x.stage for x in operands if type(x) is Expression)
            found = self._known[key] = Expression(self, value, function, operands, stage)
            self.steps.append(found)
        return found

    def close(self) -> None:
        self.is_open = False
        self._known = {}


def constant_key(value: Any) -> tuple[Any, ...]:
    """Equal only for constants that compute alike: 1 is not like 1.0, nor 0.0 like -0.0."""
    if type(value) is np.ndarray:
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, np.generic):
        return type(value), value.tobytes()
    return type(value), hex(value) if type(value) is int else repr(value)  # `repr` refuses a long int


@cache
def _with_errors(function: Callable[..., Any], errors: tuple[tuple[str, Any], ...]) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        with np.errstate(**dict(errors)):
            return function(*operands)

    return call

"""Integers of a launch that a trace took as constants, and so are part of its signature."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ka.ir import Const, Type, const, folding
from ka.location import Location
from ka.tracked import concrete


class LaunchNumber(NamedTuple):
    """An extent or a stride of one of a launch's arrays, or one of its scalars."""

    field: str  # "shape", "strides" or "scalar"
    position: int
    axis: int = 0
    unit: int = 1  # of a stride, in bytes

    def read(self, arrays: Sequence[Any], scalars: Sequence[Any]) -> int:
        if self.field == "scalar":
            return int(concrete(scalars[self.position]))
        return int(getattr(arrays[self.position], self.field)[self.axis]) // self.unit


class PinStep(NamedTuple):
    """A pure op on earlier steps, or with no `name`, a constant or a number of the launch."""

    name: str | None
    type: Type
    operands: Any


class Pin:
    """A formula in the numbers of a launch, and the value that it must have."""

    def __init__(
        self, name: str, steps: Sequence[PinStep], arrays: Sequence[Any], scalars: Sequence[Any], at: Location | None
    ) -> None:
        self.name = name
        self.location = at
        self.steps = tuple(steps)
        self.numbers = [step.operands for step in steps if isinstance(step.operands, LaunchNumber)]
        self._example = [number.read(arrays, scalars) for number in self.numbers]
        self.value = self._evaluate(self._example)

    def holds(self, arrays: Sequence[Any], scalars: Sequence[Any]) -> bool:
        return self.holds_for([number.read(arrays, scalars) for number in self.numbers])

    def holds_for(self, given: list[int]) -> bool:
        return given == self._example or (len(self.steps) > 1 and self._evaluate(given) is self.value)

    def _evaluate(self, given: list[int]) -> Const:
        values, rest = list[Const](), iter(given)
        for name, type, operands in self.steps:
            if name:
                values.append(folding.evaluate(name, [values[n] for n in operands], type))
            else:
                values.append(operands if isinstance(operands, Const) else const(next(rest), type))
        return values[-1]

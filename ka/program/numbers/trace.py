"""The numbers of one recording."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

from ka.location import Location
from ka.program.numbers.evaluation import Stage, compile_stages
from ka.program.numbers.expressions import INPUT_TYPES, Computation, Expression, Guard, constant_key
from ka.program.numbers.traced import expression_of, traced
from ka.tracked import concrete, primal

_MAY_RAISE = operator.truediv, operator.floordiv, operator.mod, operator.pow


def is_traceable(value: Any) -> bool:
    return type(value) in INPUT_TYPES


def fingerprint(number: Any) -> Hashable:
    """Equal for numbers of two recordings that are computed alike from their inputs, and for like constants."""
    number = primal(number)
    expression = expression_of(number)
    return constant_key(number) if expression is None else expression.digest


class NumberTrace:
    """A stage takes numbers: the first those of the arguments, and each later one those that a host step gave."""

    def __init__(self) -> None:
        self._computation = Computation()

    def add(self, value: Any) -> Any:
        """The next input of this stage, traced. One that cannot be is given back, and tied."""
        value = concrete(value)
        expression = self._computation.add_input(value)
        if not is_traceable(value):
            expression.tie()
        return traced(expression)

    def next_stage(self) -> None:
        self._computation.inputs.append([])

    def close(self) -> None:
        """From now on its numbers act as their values."""
        self._computation.close()

    def varies(self, number: Any) -> bool:
        """Whether a replay may have another value for it. It may be a differentiated float, or not traced at all."""
        return type(self._term(number)) is Expression

    def _term(self, number: Any) -> Any:
        number = primal(number)
        expression = expression_of(number)
        if expression is None:
            return number
        return (
            expression if expression.computation is self._computation and not expression.is_tied else expression.tie()
        )

    def compile(self, *wanted: Sequence[Any], keeps_derivatives: bool = False) -> list[Stage]:
        """A function for each stage, given the numbers, traced or not, that each is to return.

        A guard is tested in the first stage that can, so those on the arguments alone precede all the work.
        With `keeps_derivatives` the inputs may be differentiated floats, whose plain values no guard may need.
        """
        terms = [list(map(self._term, numbers)) for numbers in wanted]
        return compile_stages(self._computation, terms, keeps_derivatives)

    @property
    def guards(self) -> list[Guard]:
        return [step for step in self._computation.steps if isinstance(step, Guard)]

    def unsure_stages(self) -> set[int]:
        """The later stages whose arithmetic may well raise, or that take an int, which may be a float next time."""
        steps, inputs = self._computation.steps, self._computation.inputs
        found = {n for n, stage in enumerate(inputs) if any(type(each.value) is int for each in stage)}
        for step in steps:
            if type(step) is Expression and step.function in _MAY_RAISE:
                operands = step.operands if step.function is operator.pow else step.operands[1:]
                found.update(each.stage for each in operands if type(each) is Expression)
        return found - {0}

    def takes_like(self, other: NumberTrace) -> bool:
        """Whether the stages that both have take numbers of the same types."""
        pairs = zip(self._computation.inputs, other._computation.inputs)
        return all(type(a.value) is type(b.value) for ours, theirs in pairs for a, b in zip(ours, theirs))

    def parting_line(self, other: NumberTrace) -> Location | None:
        """The user's line that first needed a value which was different in `other`."""
        values = {guard.expression.digest: constant_key(guard.expression.value) for guard in other.guards}
        for expression, location in self.guards:
            if values.get(expression.digest) not in (None, constant_key(expression.value)):
                return location
        return None

    def novel_line(self, other: NumberTrace) -> Location | None:
        """The user's line that first computed something which `other` did not."""
        known = {step.digest for step in other._computation.steps if isinstance(step, Expression)}
        steps = (step for step in self._computation.steps if isinstance(step, Expression) and step.digest not in known)
        return next((step.location for step in steps), None)

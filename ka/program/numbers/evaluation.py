"""Turns a recording's expressions and guards into straight-line Python."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Protocol

from ka.program.numbers.expressions import Computation, Expression, Guard, constant_key
from ka.tracked import Tracked, example

# The types of these operators' results follow from those of their operands. That of `2 ** n` does not.
_SYMBOLS: dict[Any, str] = {
    getattr(operator, name): symbol
    for name, symbol in zip(
        "add sub mul truediv floordiv mod and_ or_ xor lshift rshift lt le gt ge eq ne".split(),
        "+ - * / // % & | ^ << >> < <= > >= == !=".split(),
    )
}


class Stage(Protocol):
    def __call__(self, inputs: Sequence[Any], kept: dict[str, Any] | None = None, /) -> tuple[Any, ...] | None:
        """The wanted values, or None if the recording does not stand for these inputs.

        If there are several stages, those of one call share a new dict as `kept`.
        """


def compile_stages(computation: Computation, wanted: Sequence[Sequence[Any]], keeps_derivatives: bool) -> list[Stage]:
    """Each expression is computed even if nothing uses it, as it may raise. Then the function itself must run."""
    namespace: dict[str, Any] = {"key": constant_key, "example": example, "Tracked": Tracked}
    names: dict[Expression, str] = {}
    bodies: list[list[str]] = [[] for _ in wanted]
    kept: set[Expression] = set()

    def constant(value: Any) -> str:
        namespace[name := f"c{id(value)}"] = value
        return name

    def term(value: Any, stage: int) -> str:
        if type(value) is not Expression:
            return constant(value)
        assert value.stage <= stage
        if value.stage == stage:
            return names[value]
        kept.add(value)
        return f"kept[{names[value]!r}]"

    def check_type(expression: Expression) -> None:
        test = f"type({names[expression]}) is not {constant(type(expression.value))}"
        if keeps_derivatives:
            test += f" and type(example({names[expression]})) is not {constant(type(expression.value))}"
        bodies[expression.stage].append(f"if {test}: return None")

    for body, inputs in zip(bodies, computation.inputs, strict=True):
        names.update({expression: f"x{len(names) + n}" for n, expression in enumerate(inputs)})
        body.append(f"[{', '.join(names[expression] for expression in inputs)}] = inputs")
        for expression in inputs:
            check_type(expression)
    for step in computation.steps:
        if isinstance(step, Guard):
            name, value = names[step.expression], step.expression.value
            if isinstance(value, int) or (isinstance(value, float) and value and value == value):
                test = f"{name} != {constant(value)}"
            else:
                test = f"key({name}) != {constant(constant_key(value))}"
            if keeps_derivatives:
                test = f"isinstance({name}, Tracked) or {test}"
            bodies[step.expression.stage].append(f"if {test}: return None")
            continue
        name = names[step] = f"x{len(names)}"
        operands = [term(operand, step.stage) for operand in step.operands]
        if symbol := _SYMBOLS.get(step.function):
            bodies[step.stage].append(f"{name} = {operands[0]} {symbol} {operands[1]}")
        else:
            bodies[step.stage].append(f"{name} = {constant(step.function)}({', '.join(operands)})")
            if step.function is not bool:
                check_type(step)
    results = ["".join(f"{term(value, stage)}, " for value in values) for stage, values in enumerate(wanted)]
    for expression in kept:
        bodies[expression.stage].append(f"kept[{names[expression]!r}] = {names[expression]}")
    stages = []
    for body, result in zip(bodies, results):
        lines = "".join(f"  {line}\n" for line in body)
        source = f"def stage(inputs, kept=None):\n try:\n{lines} except Exception: return None\n return ({result})"
        exec(compile(source, "<ka.jit numbers>", "exec"), namespace)
        stages.append(namespace.pop("stage"))
    return stages

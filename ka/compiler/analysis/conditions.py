"""Takes a condition apart."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ka.compiler.analysis.affine import Form
from ka.ir import BOOL, I64, Const, Op, Value

_MAX_PARTS = 64


def implied(condition: Value, truth: bool, whole: bool = False) -> Iterator[tuple[Value, bool]]:
    """Simple conditions, each with the truth that it must have if `condition` has `truth`.

    With `whole`, the compound conditions that they are part of come too.
    """
    pending, budget = [(condition, truth)], _MAX_PARTS
    while pending:
        value, truth = pending.pop()
        parts = _parts(value, truth) if budget > 0 else None
        budget -= 1
        pending += parts or ()
        if (whole or parts is None) and not isinstance(value, Const):
            yield value, truth


def _parts(value: Value, truth: bool) -> list[tuple[Value, bool]] | None:
    op = value.op
    if op is None or value.type is not BOOL:
        return None
    if op.name == "not":
        return [(op.args[0], not truth)]
    if op.name in ("assume_uniform", "and" if truth else "or"):
        return [(arg, truth) for arg in op.args]
    if choice := choices(value):
        decider, a, b = choice
        for taken, outcome, other in ((True, a, b), (False, b, a)):
            if (other.value if isinstance(other, Const) else (not taken) if other is decider else truth) != truth:
                return [(decider, taken), (outcome, truth)]
    return None


def choices(value: Value) -> tuple[Value, Value, Value] | None:
    """The condition and the two outcomes of a `select`, or of one result of an `if`."""
    op = value.op
    if op and op.name == "select":
        return op.args[0], op.args[1], op.args[2]
    if op and op.name == "if":
        position = op.results.index(value)
        return op.args[0], op.blocks[0].yields[position], op.blocks[1].yields[position]
    return None


def inequalities(op: Op, truth: bool, form_of: Callable[[Value], Form]) -> list[Form]:
    """Forms that are at least zero if a test of int64s has `truth`, and those are exact."""
    if op.name not in ("bounds", "lt", "le", "eq", "ne") or op.args[0].type is not I64:
        return []
    forms = [form_of(arg) for arg in op.args]
    if op.name == "bounds":
        return [fact for i, n in zip(forms[::2], forms[1::2]) for fact in (i, n - i - 1)] if truth else []
    a, b = forms
    if op.name in ("eq", "ne"):
        return [a - b, b - a] if truth == (op.name == "eq") else []
    return [b - a - (op.name == "lt")] if truth else [a - b - (op.name == "le")]

"""Replaces branches by selects where that is faster. Only for after differentiation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from ka.compiler.analysis.costs import cost
from ka.ir import Block, Builder, Const, Op, Value
from ka.ir.ops import PURE

CHEAP = 12  # both sides together may cost this much and still run unconditionally
WORTHWHILE = 4

_Pair: TypeAlias = tuple[Value, Value]


def convert_branch(
    builder: Builder, condition: Value, then: Block, otherwise: Block, emit_if: Callable[[], Sequence[Value]]
) -> Sequence[Value]:
    """Emit a new `if`, whose blocks this may change, and return its results. `emit_if` emits it as a branch.

    Where both sides end with the same ops on different operands, the operands are chosen and the ops run once.
    """
    wanted = chosen = list(zip(then.yields, otherwise.yields))
    left = _needed(then, then.yields) + _needed(otherwise, otherwise.yields)
    twins, leaves = _match(then, otherwise)
    if twins:
        fewer = _needed(then, [a for a, _ in leaves]) + _needed(otherwise, [b for _, b in leaves])
        if _total(fewer) + _total(twins) + len(leaves) + WORTHWHILE <= _total(left) + len(wanted):
            left, chosen = fewer, leaves
        else:
            twins = {}

    shared = [(op, twins[op]) for op in then.ops if op in twins]
    if _total(left) <= CHEAP and all(op.name in PURE for op in left):
        moved: dict[Value, Value] = {}
        for op in left:
            moved[op.result] = _again(builder, op, [moved.get(arg, arg) for arg in op.args])
        values = {(a, b): builder.select(condition, moved.get(a, a), moved.get(b, b)) for a, b in chosen}
    else:
        then.yields, otherwise.yields = [a for a, _ in chosen], [b for _, b in chosen]
        values = dict(zip(chosen, emit_if()))
    for op, twin in shared:
        args = [a if a is b else values[a, b] for a, b in zip(op.args, twin.args)]
        values[op.result, twin.result] = _again(builder, op, args)
    return [a if a is b else values[a, b] for a, b in wanted]


def _again(builder: Builder, op: Op, args: Sequence[Value]) -> Value:
    return builder.pure(op.name, args, op.result.type, op.attr)


def _total(ops: Iterable[Op]) -> int:
    return sum(map(cost, ops))


def _needed(block: Block, values: Iterable[Value]) -> list[Op]:
    """The block's ops, less the pure ones that neither `values` nor the others use."""
    used, kept = set(values), []
    for op in reversed(block.ops):
        if op.name not in PURE or op.results[0] in used:
            kept.append(op)
            for inner in op.walk() if op.blocks else (op,):
                used.update(inner.args, *(nested.yields for nested in inner.blocks))
    return kept[::-1]


def _match(then: Block, otherwise: Block) -> tuple[dict[Op, Op], list[_Pair]]:
    """Ops of one side paired with their like on the other, working back from the yields, and where pairing ends."""
    unpaired = {op for block in (then, otherwise) for op in block.ops if op.name in PURE}
    twins: dict[Op, Op] = {}
    leaves: list[_Pair] = []
    seen: set[_Pair] = set()
    pending = list(zip(then.yields, otherwise.yields))
    for pair in pending:
        a, b = pair
        if a is b or pair in seen:
            continue
        seen.add(pair)
        if a.op and b.op and a.op in unpaired and b.op in unpaired and _alike(a.op, b.op):
            unpaired -= {a.op, b.op}
            twins[a.op] = b.op
            pending += zip(a.op.args, b.op.args)
        else:
            leaves.append(pair)
    return twins, leaves


def _alike(a: Op, b: Op) -> bool:
    if (a.name, a.attr, [arg.type for arg in a.args]) != (b.name, b.attr, [arg.type for arg in b.args]):
        return False
    # A constant divisor or exponent is worth more than the sharing.
    return cost(a) == 1 or not any(x is not y and Const in (type(x), type(y)) for x, y in zip(a.args, b.args))

"""Facts about a loop that spare its carried values from the tape."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from typing import TypeAlias

from ka.compiler.analysis.conditions import implied
from ka.compiler.autodiff.activity import Carrier, derivative_edges
from ka.compiler.autodiff.flow import Carried, carried
from ka.ir import Block, Kernel, Op, Value

_Edges: TypeAlias = dict[Carrier, list[tuple[Op, Carrier]]]  # by one end: the op, and the other end
Counters: TypeAlias = dict[Carried, list[tuple[str, Value]]]


def defined_in(block: Block) -> set[Value]:
    """Its parameters, and the results of all the ops inside it."""
    return {*block.params, *(result for op in block.walk() for result in op.results)}


def induction_steps(loop: Op, value: Carried, inside: Container[Value]) -> list[tuple[str, Value]] | None:
    """The invariants that every trip but the last adds to or takes from an integer, if that is all it does."""
    known = dict(implied(loop.blocks[0].yields[0], True, whole=True)) if loop.name == "loop" else {}
    steps: list[tuple[str, Value]] = []
    current = value.next
    while current is not value.param:
        op = current.op
        if op is None or current not in inside:
            return None
        if op.name == "if" and op.args[0] in known:
            current = op.blocks[not known[op.args[0]]].yields[op.results.index(current)]
        elif op.name == "select" and op.args[0] in known:
            current = op.args[1 if known[op.args[0]] else 2]
        elif op.name in ("add", "sub") and current.type.is_integer:
            a, b = op.args[:: -1 if op.name == "add" and op.args[1] in inside else 1]
            if b in inside:
                return None
            steps.append((op.name, b))
            current = a
        else:
            return None
    return steps


def counters(loop: Op) -> Counters:
    """The carried values that follow from a trip's number, with their steps."""
    inside = defined_in(loop.blocks[0])
    return {value: steps for value in carried(loop) if (steps := induction_steps(loop, value, inside)) is not None}


def is_order_free(kernel: Kernel, loop: Op, active: Container[Carrier]) -> bool:
    """Whether the trips' adjoints are independent, so that they can run forwards and recompute what is carried."""
    ops = list(loop.blocks[0].walk())
    accesses = [op for op in ops if op.memory in active]
    written = {alias for op in accesses if op.name != "load" for alias in kernel.aliases(op.array)}
    for op in accesses:
        if op.array in written and (op.attr != "add" or op.result in active):
            return False
    leaving: _Edges = defaultdict(list)
    entering: _Edges = defaultdict(list)
    for op in (*ops, loop):
        for source, target in derivative_edges(op):
            if target in active:
                leaving[source].append((op, target))
                entering[target].append((op, source))
    sums = [value for value in carried(loop) if value.param in active or value.result in active]
    return all(_is_sum(loop, value, leaving, entering) for value in sums)


def _is_sum(loop: Op, value: Carried, leaving: _Edges, entering: _Edges) -> bool:
    """Whether each trip only adds to `value`, on every path, and no other derivative depends on it."""
    running: set[Carrier] = {value.param}
    pending: list[Carrier] = [value.param]
    while pending:
        for op, target in leaving[pending.pop()]:
            if op is loop:
                if target not in (value.param, value.result):
                    return False
            elif not op.blocks and op.name not in ("add", "sub"):
                return False
            elif target not in running:
                running.add(target)
                pending.append(target)
    for target in running:
        from_sum = [source in running for op, source in entering[target] if op is not loop]
        op_name = target.op.name if isinstance(target, Value) and target.op else ""
        allowed = {"add": ([True, False], [False, True]), "sub": ([True, False],)}.get(op_name)
        if not (from_sum in allowed if allowed else all(from_sum)):
            return False
    return value.next in running

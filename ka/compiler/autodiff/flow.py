"""The graph of which value feeds which, that activity and recomputation are decided on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from ka.ir import Kernel, Op, Value
from ka.ir.ops import ELEMENTWISE

Node = TypeVar("Node", bound=Hashable)
_ROUNDING = ELEMENTWISE.keys() - {"neg", "abs", "min", "max", "floor", "ceil", "trunc", "rint", "copysign"}


class Carried(NamedTuple):
    """One value that goes round a `for` or `loop`."""

    initial: Value
    param: Value
    next: Value
    result: Value


def carried(op: Op) -> list[Carried]:
    (body,) = op.blocks
    counted = op.name == "for"
    columns = op.args[counted:], body.params[counted:], body.yields[not counted :], op.results
    return [Carried(*row) for row in zip(*columns)]


def decider(op: Op) -> Value:
    """The condition of an `if` or `loop`, or the count of a `for`."""
    return op.blocks[0].yields[0] if op.name == "loop" else op.args[0]


def merges(op: Op) -> Iterator[tuple[Value, Value]]:
    """The (source, target) pairs by which a control op passes values on unchanged."""
    if op.name == "if":
        for block in op.blocks:
            yield from zip(block.yields, op.results)
        return
    for value in carried(op):
        yield from ((value.initial, value.param), (value.next, value.param), (value.next, value.result))
        if op.name == "for":
            yield value.initial, value.result


def dependences(ops: Iterable[Op]) -> Iterator[tuple[Value, Value]]:
    """Every (source, target) pair of data or control, but none through memory."""
    for op in ops:
        if op.blocks:
            yield from merges(op)
        for source in (decider(op),) if op.blocks else op.args:
            for result in op.results:
                yield source, result


def reachable(edges: Iterable[tuple[Node, Node]], seeds: Iterable[Node]) -> set[Node]:
    targets = defaultdict(list)
    for source, target in edges:
        targets[source].append(target)
    found = set(seeds)
    pending = list(found)
    while pending:
        for target in targets.get(pending.pop(), ()):
            if target not in found:
                found.add(target)
                pending.append(target)
    return found


def rounded_values(kernel: Kernel) -> set[Value]:
    """Those that the host or another kernel could compute otherwise, by fusing other multiply-adds, say."""
    ops = list(kernel.body.walk())
    return reachable(dependences(ops), [op.result for op in ops if op.name in _ROUNDING and op.result.type.is_float])

"""Refills tiles whose last trips write fewer cells, as under `if start + me < n`.

Note: ragged tiles. A cell that a trip skips keeps what an earlier trip wrote, and the kernel may read that. So an
item first repeats its stores of the trips back to the last in which it wrote as much as in the first. That restores
every cell, given that no trip writes a cell that the one before did not, and that each cell has one writer.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence

from ka.compiler.autodiff.flow import decider
from ka.compiler.autodiff.nesting import Nesting
from ka.ir import BOOL, I64, Block, Const, Memory, Op, Rewriter, Scope, Value, const

_MAX_FACTOR = 1 << 20  # so that no product wraps within a loop that ends
_MAX_DEPTH = 16
_SIGNS = {  # how a result moves when each operand rises
    **dict.fromkeys(("add", "min", "max"), (1, 1)),
    **dict.fromkeys(("lt", "le"), (-1, 1)),
    "sub": (1, -1),
    "neg": (-1,),
}
_LOGIC_SIGNS = {"and": (1, 1), "or": (1, 1), "not": (-1,)}


def shrinks(store: Op, loop: Op, nesting: Nesting, varying: Container[Value]) -> bool:
    """Whether each trip of a counted loop makes the store only where the trip before did."""
    counter = loop.blocks[0].params[0]

    def never_moves(value: Value, way: int, depth: int = 0) -> bool:
        """Upwards if `way` is 1, and downwards if it is -1. True counts as more than False."""
        op = value.op
        if value not in varying or value is counter:
            return value is not counter or way < 0
        if op is None or depth == _MAX_DEPTH:
            return False
        return (moves := _moves(value, op, varying)) is not None and all(
            never_moves(source, way * sign, depth + 1) for source, sign in moves
        )

    path = nesting.path(store)[nesting.depth(loop) + 1 :]
    for op, inner in zip(path, path[1:]):
        is_otherwise = nesting.block_of[inner] is not op.blocks[0]
        if decider(op) in varying and (op.name == "loop" or not never_moves(decider(op), -1 if is_otherwise else 1)):
            return False
    return True


def _moves(value: Value, op: Op, varying: Container[Value]) -> Iterable[tuple[Value, int]] | None:
    """The values that `value` rises with (1) or falls with (-1), if it is monotonic in all."""
    if op.name in ("if", "select") and op.args[0] not in varying:
        arms = [block.yields[op.results.index(value)] for block in op.blocks] or op.args[1:]
        return [(arm, 1) for arm in arms]
    types = {arg.type for arg in op.args}
    signs = _SIGNS.get(op.name) if types == {I64} else _LOGIC_SIGNS.get(op.name) if types == {BOOL} else None
    if signs:
        return zip(op.args, signs)
    if op.name in ("mul", "floordiv") and types == {I64} and isinstance(factor := op.args[1], Const):
        return [(op.args[0], 1 if factor.value > 0 else -1)] if 0 < abs(factor.value) <= _MAX_FACTOR else None
    return None


def catch_up(into: Rewriter, body: Block, stores: Mapping[Op, bool], needed: Container[Value]) -> None:
    """Repeat what earlier trips left in ragged tiles. `stores` says which may stop, and they need only `needed`."""
    trip, zero = into.new(body.params[0]), const(0)
    tally = Memory.scratch("stores in a trip", Scope.PRIVATE, I64, (1,))
    stopping = {store for store, stops in stores.items() if stops}

    def count(number: Value) -> Value:
        into.store(tally, [zero], zero)
        _EarlierTrip(into, stopping, needed, tally).inline(body, number)
        return into.load(tally, [zero])

    def step_back(after: Value) -> list[Value]:
        number = into.op("sub", after, 1)
        return [into.op("and", into.op("lt", 0, number), into.op("lt", count(number), most)), number]

    def repeat(done: Value) -> None:
        _EarlierTrip(into, stores, needed, None).inline(body, into.op("add", first, done))

    most = count(zero)
    (first,) = into.loop([into.op("add", trip, 1)], step_back)
    into.for_(into.op("sub", trip, first), (), repeat)


class _EarlierTrip(Rewriter):
    """Writes where `into` is. It makes some stores, or only counts them in `tally`."""

    def __init__(self, into: Rewriter, stores: Container[Op], needed: Container[Value], tally: Memory | None) -> None:
        super().__init__(into.kernel)
        self.block, self.location, self.renamed = into.block, into.location, dict(into.renamed)
        self._stores, self._needed, self._tally = stores, needed, tally

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op in self._stores and self._tally:
            self.store(self._tally, [const(0)], self.op("add", self.load(self._tally, [const(0)]), 1))
            return ()
        if any(inner in self._stores for inner in op.walk()) or any(result in self._needed for result in op.results):
            return self.copy(op, args)
        return [const(0, result.type) for result in op.results]

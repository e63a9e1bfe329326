"""Decides which loops `simplify` unrolls: those with a few trips, known at compile time, and a small body."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ka.compiler.analysis.costs import cost
from ka.ir import Block, Const, Op, Scope, Value, folding
from ka.ir.ops import PURE

MAX_TRIPS = 16
MAX_OPS = 1500  # that one nest of loops may grow to
MAX_PLAIN_OPS = 200  # if the counter is unused, as nothing then folds
SMALL_ARRAY = 64  # a loop over a private array up to this size may be as long, since the array then becomes values


class Unrolling:
    def __init__(self) -> None:
        self._sizes: dict[Op, int] = {}

    def trips(self, op: Op, args: Sequence[Value], new: Callable[[Value], Value], copies: int) -> int | None:
        """How often to repeat the body of a loop that is itself copied `copies` times, or None to keep it."""
        if op.name == "for":
            trips = max(args[0].value, 0) if isinstance(args[0], Const) else None
        else:
            trips = _simulate(op.blocks[0], args, new)
        if trips is None or trips <= 1:
            return trips
        return trips if self._fits(op, trips, copies) else None

    def _fits(self, loop: Op, trips: int, copies: int) -> bool:
        (body,) = loop.blocks
        if trips > MAX_TRIPS and not (trips <= SMALL_ARRAY and _indexes_small_array(body, trips)):
            return False
        size = copies * trips * self._block_size(body)
        return size <= MAX_PLAIN_OPS or (size <= MAX_OPS and _uses_counter(loop))

    def _block_size(self, block: Block) -> int:
        return sum([self._size(op) if op.blocks else cost(op) for op in block.ops])

    def _size(self, op: Op) -> int:
        """With inner loops unrolled, as they have the first claim."""
        if op not in self._sizes:
            size = 1 + sum([self._block_size(block) for block in op.blocks])
            if op.name == "for" and isinstance(count := op.args[0], Const) and self._fits(op, count.value, 1):
                size *= max(count.value, 1)
            self._sizes[op] = size
        return self._sizes[op]


def _uses_counter(loop: Op) -> bool:
    (body,) = loop.blocks
    return loop.name == "loop" or any(body.params[0] in op.args for op in body.walk())


def _indexes_small_array(body: Block, trips: int) -> bool:
    return any(
        op.memory and op.memory.scope is Scope.PRIVATE and trips <= op.memory.size <= SMALL_ARRAY for op in body.walk()
    )


def _simulate(body: Block, initial: Sequence[Value], new: Callable[[Value], Value]) -> int | None:
    """The trips of a `loop`, if constants alone decide them."""
    inside = {*body.params, *(result for op in body.walk() for result in op.results)}
    values: dict[Value, Value] = {}

    def read(olds: Sequence[Value]) -> list[Value]:
        return [values.get(old, old) if old in inside else new(old) for old in olds]

    def run(block: Block) -> list[Value]:
        for op in block.ops:
            args = read(op.args)
            constants = [arg for arg in args if isinstance(arg, Const)]
            if args and len(constants) == len(args):
                if op.name in PURE:
                    values[op.result] = folding.evaluate(op.name, constants, op.result.type)
                elif op.name == "if":
                    values.update(zip(op.results, run(op.blocks[not constants[0].value])))
        return read(block.yields)

    carried = list(initial)
    for trip in range(1, MAX_TRIPS + 1):
        values.clear()
        values.update(zip(body.params, carried))
        again, *carried = run(body)
        if not isinstance(again, Const):
            return None
        if not again.value:
            return trip
    return None

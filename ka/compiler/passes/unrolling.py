"""Decides which loops `simplify` unrolls: those with a few trips, known at compile time, and a small body."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from ka.compiler.analysis.costs import cost
from ka.ir import Block, Const, Kernel, Memory, Op, Param, Scope, Value, const, folding
from ka.ir.ops import IDS, PURE

MAX_TRIPS = 16
MAX_OPS = 1500  # that one nest of loops may grow to
MAX_TRIANGLE_OPS = 8000  # if inner counts follow outer counters. Most of these are indices and checks, which fold.
MAX_PLAIN_OPS = 200  # if the counter is unused, as nothing then folds
SMALL_ARRAY = 64  # a loop over a private array up to this size may be as long, since the array then becomes values


class Unrolling:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._sizes: dict[Op, int] = {}
        self._triangles: dict[Op, int] = {}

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
        if trips > MAX_TRIPS and not (trips <= SMALL_ARRAY and self._frees_small_array(body, trips)):
            return False
        size = copies * trips * self._block_size(body)
        is_small = size <= MAX_PLAIN_OPS or (size <= MAX_OPS and _uses_counter(loop))
        return is_small and self._triangle(loop) <= MAX_TRIANGLE_OPS

    def _triangle(self, loop: Op) -> int:
        """Its size once the loops within it whose counts its counter decides are unrolled too, or 0 if it has none."""
        if loop not in self._triangles:
            inner = [op for op in loop.blocks[0].walk() if op.name == "for" and not isinstance(op.args[0], Const)]
            first = dict.fromkeys(loop.blocks[0].params[: loop.name == "for"], const(0))
            has_some = any(_folded(op.args[0], first) for op in inner)
            self._triangles[loop] = _unrolled_size(loop, {}) if has_some else 0
        return self._triangles[loop]

    def _frees_small_array(self, body: Block, trips: int) -> bool:
        arrays = {op.memory for op in body.walk() if op.memory and op.memory.scope is Scope.PRIVATE}
        return any(trips <= memory.size <= SMALL_ARRAY and memory not in self._indexed for memory in arrays)

    @cached_property
    def _indexed(self) -> set[Memory]:
        """The private arrays that no unrolling will turn into values, as they take an index that stays unknown."""
        unknown: set[Value] = set()
        found = set()

        def is_unknown(value: Value) -> bool:
            return value in unknown or isinstance(value, Param)

        for op in self._kernel.body.walk():
            if op.name == "for":
                count = op.args[0]
                is_long = isinstance(count, Const) and count.value > SMALL_ARRAY
                if is_long or is_unknown(count) or self._triangle(op) > MAX_TRIANGLE_OPS:
                    unknown.add(op.blocks[0].params[0])
            elif op.memory and op.memory.scope is Scope.PRIVATE:
                if any(map(is_unknown, op.indices)):
                    found.add(op.memory)
            elif not op.blocks and (op.memory or op.name in IDS or any(map(is_unknown, op.args))):
                unknown.update(op.results)
        return found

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


def _folded(value: Value, counters: Mapping[Value, Const], depth: int = 8) -> Const | None:
    if isinstance(value, Const):
        return value
    if not value.op or not depth or value.op.name not in PURE or not value.op.args:
        return counters.get(value)
    args = [found for arg in value.op.args if (found := _folded(arg, counters, depth - 1))]
    return folding.evaluate(value.op.name, args, value.type) if len(args) == len(value.op.args) else None


def _unrolled_size(op: Op, counters: Mapping[Value, Const]) -> int:
    """It stops counting once that is over the limit."""
    count = _folded(op.args[0], counters) if op.name == "for" else None
    if count is None or count.value > SMALL_ARRAY:
        return 1 + sum([_unrolled_size(inner, counters) for block in op.blocks for inner in block.ops])
    (body,), size = op.blocks, 0
    controls = [inner for inner in body.ops if inner.blocks]
    for trip in range(count.value):
        known = {**counters, body.params[0]: const(trip)}
        size += len(body.ops) - len(controls) + sum([_unrolled_size(inner, known) for inner in controls])
        if size > MAX_TRIANGLE_OPS:
            break
    return size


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

"""Spells out ops that stop an item (`retire`, or a failed `check`) as branches on an `alive` flag.

Here a stopped item simply skips everything. `inactive_items` is for kernels in which it must go on to barriers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ka.compiler.passes.algebra import FALSE, TRUE
from ka.ir import BOOL, Block, Kernel, Op, Rewriter, Value, const

MAX_NESTING = 8  # after this many stops, what follows goes beside the branches and not inside them


class Stopper(Rewriter):
    def __init__(self, source: Kernel, is_stop: Callable[[Op], bool]) -> None:
        super().__init__(source)
        self.stops: set[Op] = set()  # and the control ops around them
        self.order: dict[Op | Block, int] = {}  # an op's start and a block's end, in program order
        self._last_use: dict[Value, int] = {}
        self._survey(source.body, is_stop)

    def _survey(self, block: Block, is_stop: Callable[[Op], bool]) -> bool:
        found = False
        for op in block.ops:
            self.order[op] = len(self.order)
            self._last_use.update(dict.fromkeys(op.args, self.order[op]))
            if any([self._survey(inner, is_stop) for inner in op.blocks]) or is_stop(op):  # noqa: C419
                self.stops.add(op)
                found = True
        self.order[block] = len(self.order)
        self._last_use.update(dict.fromkeys(block.yields, self.order[block]))
        return found

    def run(self) -> Kernel:
        self._live_block(self.source.body)
        return self.kernel

    def guarded(self, ops: Sequence[Op], alive: Value, before: Op | Block) -> Value:
        """Emit ops for live items, and return who lives on. Results used from `before` on are zero for the rest."""
        start = stops = 0
        for at, op in enumerate(ops):
            if stops == MAX_NESTING:
                alive = self._nested(ops[start:at], alive, self.order[op])
                start, stops = at, 0
            stops += op in self.stops
        return self._nested(ops[start:], alive, self.order[before])

    def _nested(self, ops: Sequence[Op], alive: Value, end: int) -> Value:
        if not ops:
            return alive
        wanted = [result for op in ops for result in op.results if self._last_use.get(result, -1) >= end]

        def live() -> list[Value]:
            for at, op in enumerate(ops):
                self.location = op.location
                if op in self.stops:
                    return [self._nested(ops[at + 1 :], self._stop(op), end), *self.all_new(wanted)]
                self.renamed.update(zip(op.results, self.copy(op, self.all_new(op.args))))
            return [TRUE, *self.all_new(wanted)]

        after, *values = self.if_(alive, live, lambda: [FALSE, *(const(0, value.type) for value in wanted)])
        self.renamed.update(zip(wanted, values))
        return alive if self.stops.isdisjoint(ops) else after

    def _live_block(self, block: Block, *params: Value) -> list[Value]:
        """Whether an item that enters the block leaves it alive, then what the block yields."""
        self.renamed.update(zip(block.params, params))
        location = self.location
        alive = self.guarded(block.ops, TRUE, block)
        self.location = location
        return [alive, *self.all_new(block.yields)]

    def _stop(self, op: Op) -> Value:
        """Emit an op that may stop a live item, and return whether it lives on."""
        args = self.all_new(op.args)
        if op.name == "retire":
            return FALSE
        if op.name == "check":
            self.when(self.op("not", args[0]), lambda: self.emit("report", args[1:], attr=op.attr))
            return args[0]
        first = op.blocks[0]

        def trip(_: Value, *carried: Value) -> list[Value]:
            alive, again, *carried_on = self._live_block(first, *carried)
            return [self.op("and", alive, again), alive, *carried_on]

        if op.name == "if":
            alive, *results = self.if_(args[0], lambda: self._live_block(first), lambda: self._live_block(op.blocks[1]))
        elif op.name == "loop":
            alive, *results = self.loop([TRUE, *args], trip)
        else:
            alive, *results = self.until_stopped(
                args[0], [TRUE, *args[1:]], lambda i, _, *carried: self._live_block(first, i, *carried), lambda a: a
            )
        self.renamed.update(zip(op.results, results))
        return alive

    def until_stopped(
        self,
        count: Value,
        initial: list[Value],
        body: Callable[..., Sequence[Value]],
        goes_on: Callable[[Value], Value],
    ) -> Sequence[Value]:
        """A `for` that also ends unless `goes_on(alive)`, where `alive` is the first value that it carries."""
        assert initial[0].type is BOOL

        def trip(counter: Value, *carried: Value) -> list[Value]:
            carried_on = body(counter, *carried)
            following = self.op("add", counter, 1)
            return [self.op("and", self.op("lt", following, count), goes_on(carried_on[0])), following, *carried_on]

        return self.if_(self.op("lt", 0, count), lambda: self.loop([const(0), *initial], trip)[1:], lambda: initial)

"""Leaves no collective under a branch, and none in a loop that can be skipped.

PoCL turns the code between barriers into loops over the items. It copies all that follows a conditional barrier,
and crashes or hangs when a stretch has several exits. So here the group runs every collective of both branches,
and at least one trip of each loop, while a flag guards all else. Barriers enclose each loop's body.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import groupby

from ka.compiler.passes.dead_code import remove_dead_code
from ka.ir import BOOL, Block, Kernel, Op, Rewriter, Value, const
from ka.ir.ops import COLLECTIVES


def isolate_regions(kernel: Kernel) -> Kernel:
    if not any(op.blocks and _is_collective(op) for op in kernel.body.ops):
        return kernel
    isolator = _Isolator(kernel)
    isolator.flatten(kernel.body, const(True, BOOL))
    return remove_dead_code(isolator.kernel)


def _is_collective(op: Op) -> bool:
    return any(inner.name in COLLECTIVES for inner in op.walk())


class _Isolator(Rewriter):
    def flatten(self, block: Block, taken: Value, *params: Value) -> list[Value]:
        """As `inline`. What it yields means nothing unless the block is `taken`."""
        self.renamed.update(zip(block.params, params))
        for is_collective, ops in groupby(block.ops, _is_collective):
            if is_collective:
                for op in ops:
                    self.renamed.update(zip(op.results, self._collective(op, self.all_new(op.args), taken)))
                continue
            stretch = Block()
            stretch.ops = list(ops)
            stretch.yields = [result for op in stretch.ops for result in op.results]
            zeros = [const(0, value.type) for value in stretch.yields]
            self.renamed.update(zip(stretch.yields, self.if_(taken, partial(self.inline, stretch), zeros.copy)))
        return self.all_new(block.yields)

    def _collective(self, op: Op, args: list[Value], taken: Value) -> Sequence[Value]:
        if op.name == "barrier":
            self._barrier()
            return ()
        if not op.blocks:
            return self.copy(op, args)
        if op.name == "if":
            then = self.flatten(op.blocks[0], self.op("and", taken, args[0]))
            otherwise = self.flatten(op.blocks[1], self.op("and", taken, self.op("not", args[0])))
            return [self.select(args[0], a, b) for a, b in zip(then, otherwise)]

        def counted_trip(i: Value, *carried: Value) -> list[Value]:
            runs, following = self.op("and", taken, self.op("lt", i, args[0])), self.op("add", i, 1)
            kept = [self.select(runs, new, old) for new, old in zip(trip(runs, i, *carried), carried)]
            return [self.op("and", taken, self.op("lt", following, args[0])), following, *kept]

        def open_trip(*carried: Value) -> list[Value]:
            again, *kept = trip(taken, *carried)
            return [self.op("and", taken, again), *kept]

        def trip(runs: Value, *params: Value) -> list[Value]:
            self._barrier()
            yields = self.flatten(op.blocks[0], runs, *params)
            self._barrier()
            return yields

        self._barrier()
        results = self.loop([const(0), *args[1:]], counted_trip)[1:] if op.name == "for" else self.loop(args, open_trip)
        self._barrier()
        return results

    def _barrier(self) -> None:
        if not self.block.ops or self.block.ops[-1].name != "barrier":
            self.emit("barrier")

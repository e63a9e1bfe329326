"""Runs loops that march across rows breadth first: one trip for many items, then the next.

A loop over `k` that reads `a[k, i]` would otherwise take a cache line or two from each row in turn. That defeats the
prefetcher and the TLB, and rows a power of two apart evict each other. A barrier in the loop's body changes the order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ka.ir import BOOL, I64, Block, Kernel, Op, Rewriter, Scope, Value, const
from ka.ir.hints import LEAST, USUALLY
from ka.ir.ops import PURE
from ka_cpu.analysis.lanes import UNIT, Lanes, hot_blocks

_FAR = 32  # elements from one trip to the next
_CARRIED_PER_ACCESS = 4  # each carried value costs a load and a store a trip


def interchange(kernel: Kernel, lanes: Lanes, is_uniform: Callable[[Value], bool]) -> Kernel:
    """Gives `kernel` itself if no loop gains. `is_uniform` speaks of the items that will run together."""
    chosen: set[Op] = set()

    def visit(block: Block) -> None:
        for op in block.ops:
            before = len(chosen)
            if op.name == "for" and 0 < _CARRIED_PER_ACCESS * _marching_accesses(op, lanes) >= len(op.results):
                chosen.add(op)
            if op.name in ("if", "for") and (is_uniform(op.args[0]) or op.attr == USUALLY):
                for inner in hot_blocks(op):
                    visit(inner)
                if len(chosen) > before and not is_uniform(op.args[0]):
                    chosen.add(op)

    visit(kernel.body)
    return _Barriers(kernel, chosen, is_uniform).run() if chosen else kernel


def _marching_accesses(loop: Op, lanes: Lanes) -> int:
    (body,) = loop.blocks
    counter = body.params[0]
    moving, count = set(body.params), 0
    for op in body.walk():
        if op.name in PURE and not moving.isdisjoint(op.args):
            moving.add(op.result)
        elif op.memory and op.memory.scope is Scope.GLOBAL and op.indices and lanes.access_stride(op) == UNIT:
            is_transposed = op.memory.strides[0] is const(1)
            *outer, inner = op.indices[::-1] if is_transposed else op.indices
            terms = lanes.forms[inner].terms
            jumps = any(term in moving and (term is not counter or abs(n) >= _FAR) for term, n in terms.items())
            count += jumps or not moving.isdisjoint(outer)
    return count


class _Barriers(Rewriter):
    def __init__(self, source: Kernel, chosen: set[Op], is_uniform: Callable[[Value], bool]) -> None:
        super().__init__(source)
        self.chosen = chosen
        self.is_uniform = is_uniform

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op not in self.chosen:
            return self.copy(op, args)
        if op.name == "if":  # if one item must take the second arm, all do
            (unsafe,) = self.emit("group_reduce", [self.op("not", args[0])], [BOOL], attr="or")
            return self.copy(op, [self.op("not", unsafe)])
        (body,), (count, *initial) = op.blocks, args

        def trip(*params: Value) -> list[Value]:
            last = self.inline(body, *params)
            self.emit("barrier")
            return last

        if self.is_uniform(op.args[0]):
            return self.for_(count, initial, trip)
        # As in a grid-stride loop: the trips that all items make, then each item's last few.
        count = self.op("max", count, 0)
        (common,) = self.emit("group_reduce", [count], [I64], attr=LEAST)
        carried = self.for_(common, initial, trip)
        return self.for_(
            self.op("sub", count, common), carried, lambda i, *rest: self.inline(body, self.op("add", i, common), *rest)
        )

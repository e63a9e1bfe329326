"""Makes the guards of chain-rule products cheaper. Only the sign of a zero can differ, so these are for backends."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial, reduce

from ka.ir import Kernel, Op, Rewriter, Value, const
from ka.ir.hints import GUARD, USUALLY

_MAX_FACTORS = 4  # each keeps a mask in a register


def assume_finite_factors(kernel: Kernel) -> Kernel:
    """If `a` is finite, `mul_zero(a, b)` need not look at `b`. So a loop whose products take one of a few factors from
    outside, as they take a seed, gets a second version for finite ones.
    """
    loops = {op: factors for op in kernel.body.ops if op.name == "for" and (factors := _outer_factors(op))}
    return _Versioner(kernel, loops).run() if loops else kernel


def _outer_factors(loop: Op) -> list[Value]:
    ops = list(loop.walk())
    inner = {value for op in ops for values in (op.results, *(b.params for b in op.blocks)) for value in values}
    products = [op for op in ops if op.name == "mul_zero"]
    uses = Counter(arg for op in products for arg in op.args if arg not in inner).most_common(_MAX_FACTORS)
    return [factor for factor, _ in uses] if 2 * sum(count for _, count in uses) > len(products) else []


class _Versioner(Rewriter):
    def __init__(self, source: Kernel, loops: dict[Op, list[Value]]) -> None:
        super().__init__(source)
        self.loops = loops
        self.nonzero: dict[Value, Value] = {}  # for each factor that is finite here

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "mul_zero" and (tests := [self.nonzero[arg] for arg in args if arg in self.nonzero]):
            product = self.op("mul", *args)
            return (self.pure("select", (tests[0], product, const(0, product.type)), product.type, GUARD),)
        if op not in self.loops:
            return self.copy(op, args)
        factors = self.all_new(self.loops[op])

        def with_finite_factors() -> Sequence[Value]:
            self.nonzero = {factor: self.op("ne", factor, 0) for factor in factors}
            results, self.nonzero = self.copy(op, args), {}
            return results

        are_finite = reduce(partial(self.op, "and"), [self.op("lt", self.op("abs", a), math.inf) for a in factors])
        return self.if_(are_finite, with_finite_factors, partial(self.copy, op, args), USUALLY)


def fuse_guarded_sums(kernel: Kernel) -> Kernel:
    """A sum with a guarded product becomes a multiply-add that may be skipped, which is one masked instruction."""
    ops = list(kernel.body.walk())
    if not any(op.name == "mul_zero" for op in ops):
        return kernel
    uses = Counter(value for op in ops for values in (op.args, *(b.yields for b in op.blocks)) for value in values)
    sums: dict[Op, int] = {}  # which operand of each is a product that nothing else uses
    for block in kernel.body.all_blocks():
        near = {op.result for op in block.ops if (op.name == "mul_zero" or op.attr == GUARD) and uses[op.result] == 1}
        sums |= {op: n for op in block.ops if op.name == "add" for n in (0, 1) if op.args[n] in near}
    return _Fuser(kernel, sums).run() if sums else kernel


class _Fuser(Rewriter):
    def __init__(self, source: Kernel, sums: dict[Op, int]) -> None:
        super().__init__(source)
        self.sums = sums
        self.fused = {op.args[n].op for op, n in sums.items()}

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op in self.fused:
            return ()
        if op not in self.sums:
            return self.copy(op, args)
        guarded, total = op.args[self.sums[op]].op, args[1 - self.sums[op]]
        assert guarded
        a, b, *_ = self.all_new(guarded.args)
        if guarded.name == "mul_zero":
            a, b = self.op("and", self.op("ne", a, 0), self.op("ne", b, 0)), self.op("mul", a, b)
        return (self.select(a, self.pure("add", (total, b), total.type, op.attr), total),)

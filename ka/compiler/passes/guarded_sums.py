"""Turns `x + mul_zero(a, b)` into a multiply-add that is skipped when a factor is zero.

That is one masked instruction in place of a product, a choice and a sum. Only the sign of a zero can differ.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ka.ir import Kernel, Op, Rewriter, Value


def fuse_guarded_sums(kernel: Kernel) -> Kernel:
    """For a backend, as a lowered kernel keeps its exact value."""
    ops = list(kernel.body.walk())
    if not any(op.name == "mul_zero" for op in ops):
        return kernel
    uses = Counter(value for op in ops for values in (op.args, *(b.yields for b in op.blocks)) for value in values)
    products: dict[Op, int] = {}  # which operand of a sum is a product that nothing else uses
    for block in (kernel.body, *(block for op in ops for block in op.blocks)):
        near = {op.result for op in block.ops if op.name == "mul_zero" and uses[op.result] == 1}
        products |= {op: n for op in block.ops if op.name == "add" for n in (0, 1) if op.args[n] in near}
    return _Fuser(kernel, products).run() if products else kernel


class _Fuser(Rewriter):
    def __init__(self, source: Kernel, products: dict[Op, int]) -> None:
        super().__init__(source)
        self.products = products
        self.fused = {op.args[n].op for op, n in products.items()}

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op in self.fused:
            return ()
        if op not in self.products:
            return self.copy(op, args)
        product, total = op.args[self.products[op]].op, args[1 - self.products[op]]
        assert product
        a, b = self.all_new(product.args)
        counts = self.op("and", self.op("ne", a, 0), self.op("ne", b, 0))
        return (self.select(counts, self.op("add", total, self.op("mul", a, b)), total),)

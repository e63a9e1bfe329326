"""Writes the kernel that runs independent kernels side by side, whatever their ranges."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from ka.compiler.fusion.bodies import Ints, axes_of_rank, inner_sizes
from ka.compiler.fusion.joining import fused_name
from ka.compiler.passes.simplify import simplify
from ka.ir import Builder, Kernel, Op, Rewriter, Value


def batch(parts: Sequence[tuple[Kernel, Ints]]) -> Kernel:
    """Of kernels that `join` wrote, each with its range. It takes all their arrays and scalars, in order.

    Item `n` does the work of each part's item `n`, so the range is as long as the largest.
    """
    first = parts[0][0]
    kernel = Kernel(fused_name(part.name for part, _ in parts), axes_of_rank(1))
    kernel.location, kernel.boundscheck, kernel.fastmath = first.location, False, first.fastmath
    builder = Builder(kernel)
    item = builder.id("position", 0)

    def run(part: Kernel, shape: Ints) -> list[Value]:
        positions = [builder.op("floordiv", item, inner) for inner in inner_sizes(shape)]
        positions[1:] = [builder.op("mod", position, extent) for position, extent in zip(positions[1:], shape[1:])]
        builder.block.ops += _Placer(part, positions).run().body.ops
        return []

    for part, shape in parts:
        kernel.arrays += part.arrays
        kernel.scalars += part.scalars
        builder.if_(builder.op("lt", item, math.prod(shape)), partial(run, part, shape), list)
    return simplify(kernel)


class _Placer(Rewriter):
    def __init__(self, source: Kernel, positions: Sequence[Value]) -> None:
        super().__init__(source)
        self._positions = positions

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        return [self._positions[op.attr]] if op.name == "position" else self.copy(op, args)

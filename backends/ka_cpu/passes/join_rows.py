"""Lets every fourth row do the work of the next three as well, if their loops touch the same cells."""

from __future__ import annotations

from functools import partial

from ka.compiler.passes.jam_rows import ROWS, RowCopier, jammed
from ka.ir import Block, Kernel

_MANY_ITEMS = 1 << 15  # a smaller launch keeps its items in order, and so reports the first of several faults


def join_rows(kernel: Kernel) -> Kernel:
    """For a kernel that cannot see its groups. Gives `kernel` itself if it would gain little."""
    together = jammed(kernel, lambda builder: builder.id("position", builder.axis))
    if together is None:
        return kernel
    copier = RowCopier(kernel)
    row = copier.row = copier.id("position", copier.axis)
    whole_rows = copier.op("and", kernel.axes[copier.axis].size, -ROWS)
    is_joined = copier.op("and", copier.has_items(_MANY_ITEMS), copier.op("lt", row, whole_rows))

    def joined() -> None:
        is_first = copier.op("eq", copier.op("and", row, ROWS - 1), 0)
        copier.control("if", (is_first,), together, Block())

    copier.if_(is_joined, joined, partial(copier.inline, kernel.body))
    return copier.kernel

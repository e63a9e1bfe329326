"""Gives a thread several adjacent rows, if they share their accesses. That leaves fewer threads, so only a launch of
`MANY_ITEMS` is run in this way.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from ka.compiler.gpu.program import MANY_ITEMS
from ka.compiler.passes.jam_rows import ROWS, RowCopier, jammed
from ka.ir import I64, Kernel, Value, const
from ka.ir.hints import ROLLED


class RowThreads(NamedTuple):
    kernel: Kernel  # in which `position` on the coarse axis counts threads
    rows: int


def give_rows_to_threads(kernel: Kernel) -> RowThreads:
    together = jammed(kernel, lambda builder: builder.op("mul", builder.id("position", builder.axis), ROWS))
    if together is None:
        return RowThreads(kernel, 1)
    copier = RowCopier(kernel)
    is_large, size = copier.has_items(MANY_ITEMS), kernel.axes[copier.axis].size
    rows = copier.select(is_large, const(ROWS), const(1))
    first = copier.op("mul", copier.id("position", copier.axis), rows)

    def alone(number: Value) -> None:
        copier.row = copier.op("add", first, number)
        copier.when(copier.op("lt", copier.row, size), partial(copier.inline, kernel.body))

    def in_turn() -> None:
        copier.emit("for", (rows,), attr=ROLLED, blocks=[copier.build([I64], alone)])

    is_whole = copier.op("and", is_large, copier.op("le", copier.op("add", first, ROWS), size))
    copier.control("if", (is_whole,), together, copier.build((), in_turn))
    return RowThreads(copier.kernel, ROWS)

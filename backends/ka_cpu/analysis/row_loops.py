"""Finds loops whose trips can be the lanes, in a kernel that runs one item at a time because each walks its own row."""

from __future__ import annotations

from ka.ir import Kernel, Memory, Op, Scope, Value
from ka.ir.ops import PURE
from ka_cpu.analysis.lanes import UNIFORM, UNIT, Lanes

_MAX_OPS = 200
_ALLOWED = (PURE - {"in_range"}) | {"load", "store", "if"}  # with no check, no fault can come out of turn


def trips_as_lanes(kernel: Kernel, loop: Op, lanes: Lanes) -> Lanes | None:
    """None unless the trips are independent, and all their accesses consecutive."""
    if loop.name != "for" or loop.results:
        return None
    ops = list(loop.blocks[0].walk())
    if len(ops) > _MAX_OPS or any(op.name not in _ALLOWED for op in ops):
        return None
    along, accesses = lanes.along(loop), [op for op in ops if op.memory]
    cells: dict[Memory, tuple[Value, ...]] = {op.array: op.indices for op in accesses if op.name == "store"}
    for op in accesses:
        stride = along.access_stride(op)
        if op.array.scope is not Scope.GLOBAL or stride not in (UNIT, UNIFORM):
            return None
        if op.array in cells and (stride != UNIT or op.indices != cells[op.array] or len(kernel.aliases(op.array)) > 1):
            return None
    return along if cells else None

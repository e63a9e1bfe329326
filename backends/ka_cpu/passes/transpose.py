"""Finds kernels that read memory in order when the first id changes fastest, as on Fortran-order arrays."""

from __future__ import annotations

import copy
from typing import NamedTuple

from ka.ir import Block, Const, Kernel, Memory, Rewriter, Scope, Value, const
from ka_cpu.analysis.lanes import UNIFORM, UNIT, Lanes, hot_blocks

_TRIPS = 8  # what a loop multiplies its accesses by


class Transposed(NamedTuple):
    kernel: Kernel  # to be run with its lanes along the first axis
    unit_strides: list[Value]  # of the original kernel, which this one takes to be 1


def transpose(kernel: Kernel) -> Transposed | None:
    """None unless that at least halves the accesses that go lane by lane."""
    arrays = kernel.memories(Scope.GLOBAL)
    if all(array.ndim < 2 for array in arrays):
        return None
    before = _scattered(kernel.body, Lanes(kernel, len(kernel.axes) - 1, False))
    if not before:
        return None
    used = kernel.body.used_values()
    turned = {
        array: _in_fortran_order(array)
        for array in arrays
        if array.ndim > 1 and not isinstance(array.strides[-1], Const) and array.strides[0] not in used
        if array.stride_bytes == array.type.size
    }
    other = Rewriter(kernel).run()
    other.arrays = [turned.get(array, array) for array in kernel.arrays]
    for op in other.body.walk():
        op.memory = op.memory and turned.get(op.memory, op.memory)
    if 2 * _scattered(other.body, Lanes(other, 0, False)) > before:
        return None
    return Transposed(other, [array.strides[0] for array in turned])


def _in_fortran_order(array: Memory) -> Memory:
    turned = copy.copy(array)
    turned.strides = (const(1), *array.strides[1:])
    return turned


def _scattered(block: Block, lanes: Lanes) -> int:
    count = 0
    for op in block.ops:
        if op.memory and op.memory.scope is Scope.GLOBAL:
            count += lanes.access_stride(op) not in (UNIT, UNIFORM) and not lanes.is_mostly_unit(op)
        count += sum(_scattered(inner, lanes) for inner in hot_blocks(op)) * (1 if op.name == "if" else _TRIPS)
    return count

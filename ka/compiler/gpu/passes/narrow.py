"""Which int64 values the fast variant holds in 32 bits."""

from __future__ import annotations

from typing import NamedTuple

from ka.compiler.gpu.passes.launch_test import INT32_MAX, LaunchTest, number
from ka.compiler.gpu.passes.value_ranges import ValueRanges
from ka.compiler.gpu.program import MAX_REPEATS
from ka.ir import I64, Const, Kernel, Memory, Op, Scope, Value

_MAX_SHIFT = 4096
_GAINS = frozenset({"bounds", "lt", "le", "eq", "ne", "floordiv", "mod"})


class Narrow(NamedTuple):
    values: set[Value]
    divisions: dict[Value, Op]  # results of 64-bit unsigned divisions whose operands are natural and narrow


def split_index(index: Value) -> tuple[Value | None, int]:
    """An index as a value plus a small constant, so that a stencil's accesses share their address arithmetic."""
    shift = 0
    while index.op and index.op.name in ("add", "sub") and isinstance(step := index.op.args[1], Const):
        moved = shift + (step.value if index.op.name == "add" else -step.value)
        if abs(moved) > _MAX_SHIFT:
            break
        index, shift = index.op.args[0], moved
    if isinstance(index, Const) and abs(index.value + shift) <= _MAX_SHIFT:
        return None, index.value + shift
    return index, shift


def narrow_values(kernel: Kernel, test: LaunchTest, interleaved: int) -> Narrow:
    """Also requires that ids and offsets into arrays fit: an access is in bounds, so its own index need not."""
    ranges = ValueRanges(kernel, test)
    shifts: dict[Memory, int] = {}
    for op in kernel.body.walk():
        if op.memory:
            ranges.trust(*op.indices)
            if op.memory.scope is Scope.GLOBAL:
                shifts[op.memory] = max([shifts.get(op.memory, 0), *[abs(split_index(i)[1]) for i in op.indices]])
        elif op.name == "for":
            ranges.trust(op.blocks[0].params[0])
            if op.args[0] not in ranges.narrow:  # the counter ends at the count
                ranges.narrow.discard(op.blocks[0].params[0])
        elif op.name in _GAINS and op.args[0].type is I64 and all(map(ranges.is_small, op.args)):
            ranges.trust(*op.args, *op.results)
        elif op.name == "cast" and op.result in ranges.divisions:
            ranges.trust(op.result)
        elif op.name == "cast" and op.args[0].type is I64 and op.result.type.is_float and ranges.is_small(op.args[0]):
            ranges.trust(op.args[0])
    for array, shift in shifts.items():
        reach = number(0)
        for extent, stride in zip(array.shape, array.strides):
            reach += test.product(test.word(extent) + shift, test.magnitude(test.word(stride)))
        test.require(number(INT32_MAX) - reach)
    folded = number(1)
    for axis in kernel.axes[:-2]:
        folded = test.product(folded, test.word(axis.groups))
    test.require(number(INT32_MAX) - folded)
    for axis in kernel.axes:
        padded = test.product(test.word(axis.groups) + interleaved * MAX_REPEATS, test.word(axis.workgroup))
        test.require(number(INT32_MAX) - padded)
    return Narrow(ranges.narrow, {value: op for value, op in ranges.divisions.items() if value in ranges.narrow})

"""Large fills, copies and merges, as kernels: one core cannot use all of the memory's bandwidth.

The caller holds the scheduler's lock.
"""

from __future__ import annotations

from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from ka.abi.block import BlockFormat, axis_word
from ka.abi.contract import Device
from ka.abi.packed import PackedCommand
from ka.cache import fetch_uncounted

TARGET_WORD = axis_word(1)


def _compile(device: Device, operation: Any, dtype: np.dtype[Any]) -> tuple[Any, BlockFormat]:
    from ka.ir import Axis, Builder, Kernel, Memory, Param, Type, Value, const

    kernel = Kernel("bulk", [Axis.make(0, True, None)])
    target, rows = kernel.arrays = [Memory.argument("to", dtype, 1, True), Memory.argument("from", dtype, 2, True)]
    kernel.scalars = [Param(Type.of(dtype), "value")]
    b = Builder(kernel)
    i = b.id("position", 0)
    value: Value = kernel.scalars[0]
    if operation == "copy":
        value = b.load(rows, [const(0), i])
    elif operation != "fill":
        first = b.load(target, [i])
        (value,) = b.for_(rows.shape[0], [first], lambda n, old: [b.op(operation, old, b.load(rows, [n, i]))])
    b.store(target, [i], value)
    return device.compile(kernel), BlockFormat.of(kernel)


@cache
def _load(device: Device, operation: str, dtype: np.dtype[Any]) -> tuple[Any, BlockFormat]:
    key = f"bulk {operation} {dtype} {device.cache_key()}"
    (binary, block_format), _ = fetch_uncounted(key, lambda: _compile(device, operation, dtype), "ka_cpu")
    return device.load(binary), block_format


def pack(
    device: Device, operation: str, to: int, count: int, rows: tuple[int, int, int], value: np.generic
) -> PackedCommand:
    """`rows` are an address, how many there are, and the bytes from one to the next."""
    (executable, block_format), (source, height, pitch) = _load(device, operation, value.dtype), rows
    target = SimpleNamespace(shape=(count,), strides=(value.itemsize,))
    arrays = target, SimpleNamespace(shape=(height, count), strides=(pitch, value.itemsize))
    block, groups = block_format.pack(0, [range(count)], [count], (to, source), arrays, [value.item()])
    return PackedCommand(executable, block, (), (), groups, (count,))


def _run(device: Device, operation: str, to: int, count: int, rows: tuple[int, int, int], value: np.generic) -> None:
    command: Any = pack(device, operation, to, count, rows, value)
    command.code.launch_with_lock(command.block, command.groups, command.workgroup)


def fill(device: Device, to: int, count: int, value: np.generic) -> None:
    _run(device, "fill", to, count, (0, 0, 0), value)


def copy(device: Device, to: int, source: int, count: int, dtype: np.dtype[Any]) -> None:
    _run(device, "copy", to, count, (source, 1, 0), dtype.type(0))


def merge(device: Device, name: str, to: int, rows: np.ndarray[Any, Any]) -> None:
    """Combine each of `rows` into the contiguous array at `to`, by the op `name`."""
    _run(device, name, to, rows.shape[1], (rows.ctypes.data, len(rows), rows.strides[0]), rows.dtype.type(0))

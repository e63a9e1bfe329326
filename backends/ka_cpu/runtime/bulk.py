"""Large fills, copies and merges, as kernels: one core cannot use all of the memory's bandwidth.

The caller holds the team's turn.
"""

from __future__ import annotations

import struct
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ka_cpu.program import Program
from ka_cpu.runtime.team import cached

if TYPE_CHECKING:
    from ka_cpu.device import CpuDevice
    from ka_cpu.runtime.executable import CpuExecutable


def _compile(device: CpuDevice, job: str, dtype: np.dtype[Any]) -> Program:
    from ka.ir import Axis, Builder, Kernel, Memory, Param, Type, Value, const

    kernel = Kernel("bulk", [Axis.make(0, True, None)])
    target, rows = kernel.arrays = [Memory.argument("to", dtype, 1, True), Memory.argument("from", dtype, 2, True)]
    kernel.scalars = [Param(Type.of(dtype), "value")]
    b = Builder(kernel)
    i = b.id("position", 0)
    value: Value = kernel.scalars[0]
    if job == "copy":
        value = b.load(rows, [const(0), i])
    elif job != "fill":
        (value,) = b.for_(rows.shape[0], [b.load(target, [i])], lambda n, old: [b.op(job, old, b.load(rows, [n, i]))])
    b.store(target, [i], value)
    return device.compile(kernel)


@cache
def _executable(device: CpuDevice, job: str, dtype: np.dtype[Any]) -> CpuExecutable:
    return device.load(cached(f"bulk {job} {dtype} {device.cache_key()}", lambda: _compile(device, job, dtype)))


def _run(device: CpuDevice, job: str, to: int, count: int, rows: tuple[int, int, int], value: np.generic) -> None:
    source, height, pitch = rows
    words = (0, count, 0, 1, count, 1, to, count, 1, source, height, count, pitch, 1)
    block = struct.pack("<14q8s", *words, value.tobytes())
    _executable(device, job, value.dtype).launch_in_turn(block, (1,), (count,))


def fill(device: CpuDevice, to: int, count: int, value: np.generic) -> None:
    _run(device, "fill", to, count, (0, 0, 0), value)


def copy(device: CpuDevice, to: int, source: int, count: int, dtype: np.dtype[Any]) -> None:
    _run(device, "copy", to, count, (source, 1, 0), dtype.type(0))


def merge(device: CpuDevice, name: str, to: int, rows: np.ndarray[Any, Any]) -> None:
    """Combine each of `rows` into the contiguous array at `to`, by the op `name`."""
    geometry = rows.ctypes.data, len(rows), rows.strides[0] // rows.itemsize
    _run(device, name, to, rows.shape[1], geometry, rows.dtype.type(0))

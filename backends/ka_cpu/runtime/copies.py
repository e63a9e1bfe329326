"""Each thread's own copy of an array that a kernel only accumulates into."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ka.abi.contract import Device
from ka.abi.packed import PackedCommand
from ka.dtypes import category
from ka_cpu.binary import ArrayArgument, AtomicArray
from ka_cpu.runtime import bulk
from ka_cpu.runtime.allocator import HostBuffer

_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_BULK_BYTES = 1 << 20
_APART = 128  # bytes between copies, so that they share no cache line


def geometry(array: ArrayArgument, words: Sequence[int]) -> tuple[list[int], list[int]]:
    """The shape and the strides, in scalars, that an argument block gives."""
    shape, strides = ([words[word] for word in numbers] for numbers in (array.extent_words, array.stride_words))
    return shape + [2] * array.is_complex, strides + [1] * array.is_complex


def overlaps_itself(array: ArrayArgument, words: Sequence[int]) -> bool:
    """Whether two indices may name one element, as in a broadcast view."""
    covered = 1
    for extent, stride in sorted(zip(*geometry(array, words)), key=lambda pair: abs(pair[1])):
        if extent > 1 and abs(stride) < covered:
            return True
        covered += abs(stride) * (extent - 1)
    return False


def _identity(kind: str, dtype: np.dtype[Any]) -> Any:
    if category(dtype) == "f":
        return {"add": -0.0, "min": np.inf, "max": -np.inf}[kind]
    if dtype.kind == "b":
        return kind in ("min", "and")
    limits = np.iinfo(dtype)
    return {"min": limits.max, "max": limits.min, "and": ~dtype.type(0)}.get(kind, 0)


class Copies:
    """The first thread works on the array itself."""

    def __init__(self, device: Device, update: AtomicArray, blocks: np.ndarray[Any, Any]) -> None:
        """Point all but the first of `blocks`, a row of words for each thread, at a new copy."""
        assert update.reduction
        array, dtype = update.array, np.dtype(update.array.dtype)
        words = blocks[0].tolist()
        shape, strides = geometry(array, words)
        size, gap = math.prod(shape), _APART // dtype.itemsize
        self._device, self._kind = device, update.reduction
        self._target = _view(words[array.word], dtype, shape, strides)
        rows, pitch = len(blocks) - 1, size + 2 * gap
        self._allocation = device.allocate(rows * pitch * dtype.itemsize)
        storage = _view(self._allocation.address, dtype, [rows, pitch], [pitch, 1])
        self._copies = storage[:, gap:-gap]
        self._is_bulky = storage.nbytes >= _BULK_BYTES and dtype.itemsize >= 4
        neutral = dtype.type(_identity(update.reduction, dtype))
        if self._is_bulky:
            bulk.fill(device, self._allocation.address, storage.size, neutral)
        else:
            storage.fill(neutral)
        blocks[1:, array.word] = self._copies.ctypes.data + storage.strides[0] * np.arange(len(blocks) - 1)
        blocks[1:, array.stride_words] = [math.prod(shape[n + 1 :]) for n in range(array.ndim)]

    def merge(self) -> None:
        target, ufunc = self._target, _UFUNCS[self._kind]
        if self._is_bulky and target.flags.c_contiguous:
            return bulk.merge(self._device, self._kind, target.ctypes.data, self._copies)
        with np.errstate(all="ignore"):
            ufunc(target, ufunc.reduce(self._copies, dtype=target.dtype).reshape(target.shape), out=target)


class PackedCopies(NamedTuple):
    """Copies for a replay, which makes and merges them in machine code."""

    commands: list[PackedCommand]  # a fill for each array, then a merge for each
    places: dict[int, range]  # by the word of an array's address: those of its copies
    nbytes: int  # for each thread


def pack_copies(
    device: Device, command: PackedCommand, updates: Sequence[AtomicArray], memory: HostBuffer, threads: int
) -> PackedCopies | None:
    """None unless the arrays are contiguous, and all their copies fit in `memory`."""
    words, start = memoryview(command.block).cast("q"), memory.address
    fills, merges, places = [], [], {}
    for update in updates:
        assert update.reduction
        array, dtype = update.array, np.dtype(update.array.dtype)
        shape, strides = geometry(array, words)
        size = math.prod(shape)
        pitch = (size * dtype.itemsize // _APART + 2) * _APART
        stop = start + pitch * (threads - 1)
        has_gaps = any(shape[n] > 1 and stride != math.prod(shape[n + 1 :]) for n, stride in enumerate(strides))
        if has_gaps or not size or dtype.itemsize < 4 or stop > memory.address + memory.nbytes:
            return None
        neutral, rows = dtype.type(_identity(update.reduction, dtype)), (start, threads - 1, pitch)
        fills.append(bulk.pack(device, "fill", start, (stop - start) // dtype.itemsize, (0, 0, 0), neutral))
        merge = bulk.pack(device, update.reduction, words[array.word] % (1 << 64), size, rows, neutral)
        merges.append(merge._replace(patches=[(bulk.TARGET_WORD, n) for at, n in command.patches if at == array.word]))
        places[array.word], start = range(start, stop, pitch), stop
    return PackedCopies(fills + merges, places, (start - memory.address) // (threads - 1))


def _view(address: int, dtype: np.dtype[Any], shape: list[int], strides: list[int]) -> np.ndarray[Any, Any]:
    first = np.ctypeslib.as_array((ctypes.c_uint8 * dtype.itemsize).from_address(address)).view(dtype)
    return np.lib.stride_tricks.as_strided(first, shape, [stride * dtype.itemsize for stride in strides])

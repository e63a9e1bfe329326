"""Matrix products by NumPy's OpenBLAS, in tiles on ka's own threads. See Note [Two pools of threads]."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence

import numpy as np

from ka.abi.contract import Allocation, Stream
from ka.abi.routines import BLAS_PREFIXES, RoutineCall, RoutineExecutable, as_columns
from ka.device.openblas import OpenBlas
from ka.machine.helpers import load_helper
from ka_cpu.binary import RECORD_BYTES
from ka_cpu.runtime import numba_pool, product_tiles
from ka_cpu.runtime.executable import Survey
from ka_cpu.runtime.scheduler import scheduler
from ka_cpu.runtime.structs import KernelWords
from ka_cpu.runtime.tiling import Tiling

_WORD = ctypes.c_int64
_BYTES_PER_SECOND = 160e9  # the terms that one thread sums, times the size of one
_LOAD_TERMS = 8  # that take as long as loading one number
_LEAST_TILE_SECONDS, _SHARED_SECONDS = 5e-6, 30e-6
_WIDE = 1024  # a tile that is longer on both sides loses nothing by being halved
_GRAIN = 8
_SHARES_PER_THREAD = 4


def _tile(rows: int, columns: int, wanted: int, threads: int) -> tuple[int, int]:
    """As square as can be, since BLAS packs both factors again for each tile."""
    splits = [(n, wanted // n) for n in range(1, wanted + 1) if wanted % n == 0]
    down, across = min(splits, key=lambda split: rows / split[0] + columns / split[1])
    while threads > 1 and min(rows // down, columns // across) > _WIDE and down * across < _SHARES_PER_THREAD * threads:
        down, across = (2 * down, across) if rows * across >= columns * down else (down, 2 * across)
    return math.ceil(rows / down / _GRAIN) * _GRAIN, math.ceil(columns / across / _GRAIN) * _GRAIN


class TiledProduct(RoutineExecutable):
    """A replay takes it as it takes a kernel."""

    fits_replay = True
    tiled_words: frozenset[int] = frozenset()

    def __init__(self, call: RoutineCall, blas: OpenBlas, threads: int) -> None:
        super().__init__(call)
        a, b, ((count, rows, columns), _, dtype) = call.operands
        terms = (rows * columns + _LOAD_TERMS * (rows + columns)) * a.shape[2]
        seconds = terms * dtype.itemsize * (1 + (dtype.kind == "c")) / _BYTES_PER_SECOND
        wanted = max(min(-(-threads // count), int(seconds / _LEAST_TILE_SECONDS)), 1)
        height, width = _tile(rows, columns, wanted, threads)
        self.blas, self._seconds, self._tiles = blas, count * seconds, count * -(-rows // height) * -(-columns // width)
        self._numbers = np.array([1, 0], dtype)
        function = blas.function(BLAS_PREFIXES[dtype.char] + ("gemv_" if 1 in (rows, columns) else "gemm_"))
        words = [
            ctypes.cast(function, ctypes.c_void_p).value or 0,
            self._numbers.ctypes.data,
            self._numbers[1:].ctypes.data,
            dtype.itemsize,
        ]
        words += rows, columns, a.shape[2], height, width
        for factor, axis in (a, 1), (b, 2):
            is_turned, lead, _ = as_columns(factor)
            words += product_tiles.TURNS[is_turned], lead, factor.strides[0], factor.strides[axis]
        self._table = (_WORD * len(words))(*words)
        self._kernel = (_WORD * KernelWords.WORDS)()
        self._kernel[KernelWords.RUN] = load_helper(product_tiles, "multiply_tiles")["multiply_tiles"]
        self._kernel[KernelWords.RANK] = 1

    def pack(self, addresses: Sequence[int]) -> bytes:
        return struct.pack("<4Q", *addresses, ctypes.addressof(self._table))

    def _phase(self, threads: int) -> list[int]:
        length = -(-self._tiles // (_SHARES_PER_THREAD * threads))
        return [count := -(-self._tiles // length), 0, length, length, count, self._tiles]

    def run(self, addresses: Sequence[int], allocations: Sequence[Allocation], stream: Stream) -> None:
        with scheduler, self.blas:
            is_shared = self._seconds > _SHARED_SECONDS and self._tiles > 1 and scheduler.request_threads(self._seconds)
            phase = self._phase(threads := numba_pool.thread_count() if is_shared else 1)
            scheduler.reserve(threads, RECORD_BYTES)
            scheduler.driver.run_phase(self._kernel, (_WORD * 6)(*phase), self.pack(addresses), 0, phase[0], threads, 0)

    def replay_key(self, block: bytes) -> tuple[int, ...]:
        return ()

    def survey(self, block: bytes, groups: tuple[int, ...], workgroup: tuple[int, ...], threads: int) -> Survey:
        tiling = Tiling([self._phase(threads)], 0, ()) if min(threads, self._tiles) > 1 else None
        return Survey(ctypes.addressof(self._kernel), [self._tiles], 0, self._seconds, True, tiling)

"""Launches a kernel of deterministic mode, whose sums must not depend on the clock, nor on the number of threads.

The tiles depend on the launch alone. Each tile, not each thread, adds to a copy of its own, and the copies are merged
in order. So it does not matter which thread runs which tile, or when.
"""

from __future__ import annotations

import ctypes
import time
from typing import Any

import numpy as np

from ka.abi.contract import Device
from ka_cpu.binary import CpuBinary, Traits
from ka_cpu.runtime import numba_pool, tiling
from ka_cpu.runtime.congestion import Congestion
from ka_cpu.runtime.copies import Copies
from ka_cpu.runtime.executable import CYCLES_PER_SECOND, GUESSED_TRIPS, CpuExecutable
from ka_cpu.runtime.scheduler import scheduler
from ka_cpu.runtime.structs import KernelWords, PhaseWords

_PARTS = (32, 16, 8, 4, 2)  # the first whose copies are worth their cost
_LEAST_CYCLES = 600_000  # that are worth making copies for
_congestion = Congestion()


class FixedOrderExecutable(CpuExecutable):
    fits_replay = False

    def __init__(self, binary: CpuBinary, device: Device) -> None:
        super().__init__(binary, device)
        self._ordered = binary.ordered

    @property
    def native_entry(self) -> None:
        return None

    def _tile(self, traits: Traits, extents: Any, units: Any, threads: int, footprints: Any) -> tiling.Tiling | None:
        must_not_race = sum({update.flag for update in traits.updates if update.array.word in self._ordered})
        # The other choice is fewer threads and not a lock, so a copy is weighed against all of an item's work.
        weighed = [
            each._replace(elements=int(each.elements * min(16 * update.per_item / _cycles(traits), 4)))
            for update, each in zip(traits.updates, footprints)
        ]
        tilings = (tiling.cut(traits, extents, units, parts, weighed, is_coarse=True) for parts in _PARTS)
        return next((each for each in tilings if not each.flags & must_not_race), None)

    def _run_large(self, block: bytes, items: int, extents: tuple[int, ...], workgroup: tuple[int, ...]) -> None:
        words = memoryview(block).cast("q")
        cycles, flags = items * _cycles(self._traits.of_launch(words)), self._stream_flag(words)
        cut = self._cut(words, extents, workgroup, _PARTS[0]) if cycles > _LEAST_CYCLES else None
        if cut is None:
            return self._run_inline(block, extents, flags)
        threads = numba_pool.thread_count()
        schedule = self._schedules.find(words, threads)
        alone = schedule.alone or cycles / CYCLES_PER_SECOND
        if threads > 1 and not (
            _congestion.allows_threads(time.perf_counter(), alone) and scheduler.request_threads(alone)
        ):
            threads = 1
        scheduler.reserve(threads, self._traits.scratch_bytes)
        self._words[KernelWords.FLAGS] = flags | cut.flags
        tiles = max(phase[PhaseWords.TILES] for phase in cut.phases)
        blocks = np.frombuffer(bytearray(block * tiles), np.int64).reshape(tiles, -1)
        copies = [Copies(self._device, update, blocks) for update in cut.copied]
        began = time.perf_counter()
        for phase in cut.phases:
            table, count = (ctypes.c_int64 * len(phase))(*phase), phase[PhaseWords.TILES]
            scheduler.driver.run_phase(self._words, table, blocks.ctypes.data, 0, count, threads, -len(block))
        now = time.perf_counter()
        schedule.alone = now - began if threads == 1 else _congestion.note(now, alone, now - began)
        for copy in copies:
            copy.merge()


def _cycles(traits: Traits) -> float:
    return traits.cycles * (1 if traits.is_bounded else GUESSED_TRIPS)

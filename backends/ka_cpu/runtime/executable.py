"""Launches a loaded kernel: on the calling thread if it is short, else in tiles on all threads."""

from __future__ import annotations

import ctypes
import math
import struct
import time
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ka.abi.block import AXIS_WORDS, SIZE, WORKGROUP, axis_word
from ka.abi.contract import DECLINED, Allocation, Device, Executable, Stream
from ka.machine.image import LoadedImage
from ka_cpu.binary import STREAM_FLAG, CpuBinary, Traits
from ka_cpu.runtime import numba_pool
from ka_cpu.runtime.congestion import Congestion
from ka_cpu.runtime.scheduler import scheduler
from ka_cpu.runtime.schedules import TileSchedules
from ka_cpu.runtime.structs import KernelWords, PhaseWords

if TYPE_CHECKING:
    from ka_cpu.runtime.tiling import Tiling

_POINTER, _WORD = ctypes.c_void_p, ctypes.c_int64
_RUN = ctypes.CFUNCTYPE(ctypes.c_int32, _POINTER, _POINTER, _POINTER, _POINTER, _WORD)
CYCLES_PER_SECOND = 3e9
GUESSED_TRIPS = 100  # of a loop whose length is not known
_INLINE_SECONDS = 8e-6  # for less work than this, waking threads costs more than it saves
_PROBED_SECONDS = 25e-6  # the same, for work whose length is found by timing it
_COPYING_SECONDS = 200e-6  # the same, if each thread needs a copy of an array, which Python makes and merges
_BRIEF_SECONDS = 0.2  # a longer launch goes through Python, so that Ctrl-C can stop it
_CALL_SECONDS = 5e-6  # that a first call through ctypes takes
_STREAM_BYTES = 32 << 20  # outputs this large would leave the cache before anything read them
_PATIENCE = 3  # launches through Python, before the native entry is worth loading
_MAX_ROW, _WANTED_GROUPS = 2048, 256
_congestion = Congestion()


class Survey(NamedTuple):
    """What a replay needs to know of a launch."""

    kernel: int  # the address of its `KernelWords`
    extents: Sequence[int]
    flags: int
    seconds: float  # on one thread
    is_bounded: bool  # else `seconds` is a guess
    tiling: Tiling | None


class CpuExecutable(Executable):
    def __init__(self, binary: CpuBinary, device: Device) -> None:
        self._device = device
        traits = self._traits = binary.traits
        self._image = LoadedImage(binary.image)
        self._run = _RUN(self._image.addresses["run"])
        self._box = struct.Struct("8xq" * traits.rank).pack
        self._sizes = struct.Struct(f"{8 * axis_word(0)}x" + f"q{8 * AXIS_WORDS - 8}x" * traits.rank).unpack_from
        self._inline_items = int(_INLINE_SECONDS * CYCLES_PER_SECOND / traits.cycles) if traits.is_bounded else 1
        self._brief_items = _BRIEF_SECONDS * CYCLES_PER_SECOND / traits.cycles if traits.is_bounded else 0
        words = self._words = (_WORD * KernelWords.WORDS)()
        words[KernelWords.RUN], words[KernelWords.RANK] = self._image.addresses["run"], traits.rank
        words[KernelWords.COUNTS_GROUPS], words[KernelWords.RUNS_PADDING] = traits.sees_groups, traits.runs_padding
        words[KernelWords.INLINE_ITEMS] = self._inline_items
        key = [axis_word(axis, field) for axis in range(traits.rank) for field in (SIZE, WORKGROUP)]
        for update in traits.updates:
            key += [*update.array.extent_words, *update.array.stride_words]
        key += [ring.word for update in traits.updates for ring in update.rings if ring.word]
        self._schedules = TileSchedules(words, (*key, *traits.length_words, *traits.unit_words))
        self._native_context = 0  # once the native entry may be used
        self._python_launches = 0

    @property
    def native_entry(self) -> tuple[int, int] | None:
        with scheduler:
            scheduler.reserve(1, self._traits.scratch_bytes)
            entry = scheduler.open_to_native_launches()
        self._native_context = ctypes.addressof(self._words)
        return entry, self._native_context

    def choose_workgroup(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Whole rows, or equal pieces where rows are long or too few to share out."""
        row, lanes = shape[-1], self._traits.lanes[0]
        pieces = max(-(-row // _MAX_ROW), min(_WANTED_GROUPS // math.prod(shape[:-1]), row // max(lanes, 32)))
        length = -(-row // pieces)
        return (*[1] * (len(shape) - 1), min(length + -length % lanes, row))

    def launch(
        self,
        block: bytes,
        groups: tuple[int, ...],
        workgroup: tuple[int, ...],
        allocations: Sequence[Allocation],
        stream: Stream,
    ) -> None:
        may_be_long = math.prod(groups) * math.prod(workgroup) > self._brief_items
        if may_be_long:
            from ka_cpu.runtime.interrupts import enter_interruptibly, interruptibly
        if self._native_context or (self._python_launches >= _PATIENCE and self.native_entry):
            enter = enter_interruptibly if may_be_long else scheduler.driver.entry
            if enter(self._native_context, block) != DECLINED:
                return
        self._python_launches += 1
        with scheduler:
            try:
                if may_be_long:
                    interruptibly(lambda: self.launch_with_lock(block, groups, workgroup))
                else:
                    self.launch_with_lock(block, groups, workgroup)
            finally:
                scheduler.keep_reports()

    def launch_with_lock(self, block: bytes, groups: tuple[int, ...], workgroup: tuple[int, ...]) -> None:
        """For a caller that holds the scheduler's lock."""
        traits = self._traits
        shape = tuple(map(int.__mul__, groups, workgroup)) if traits.runs_padding else self._sizes(block)
        extents, items = groups if traits.sees_groups else shape, math.prod(shape)
        scheduler.reserve(1, traits.scratch_bytes)
        if items <= self._inline_items:
            self._run_inline(block, extents, 0)
        else:
            self._run_large(block, items, extents, workgroup)

    def _run_inline(self, block: bytes, extents: Sequence[int], flags: int) -> None:
        self._run(block, self._box(*extents), scheduler.scratch_address, scheduler.reports_address, flags)

    def _run_large(self, block: bytes, items: int, extents: tuple[int, ...], workgroup: tuple[int, ...]) -> None:
        words = memoryview(block).cast("q")
        traits = self._traits.of_launch(words)
        flags, threads = self._stream_flag(words), numba_pool.thread_count()
        schedule = self._schedules.find(words, threads)
        waited, estimate = schedule.suspend(), items * traits.cycles / CYCLES_PER_SECOND
        if schedule.alone is None and traits.is_bounded:
            schedule.alone = estimate
        wants_threads = threads > 1 and (
            scheduler.request_threads(estimate, waited) if traits.is_bounded else schedule.is_long is not False
        )
        if threads == 1 and numba_pool.is_started():
            scheduler.request_threads(0.0)  # so that the native entry sees the count change
        if schedule.alone and not _congestion.allows_threads(time.perf_counter(), schedule.alone):
            wants_threads = False
        if wants_threads and schedule.threads != threads:
            schedule.use(self._cut(words, extents, workgroup, threads), threads)
        tiling, left = schedule.tiling if wants_threads else None, []
        if tiling and tiling.copied and schedule.alone and schedule.alone < _COPYING_SECONDS:
            tiling = None
        self._words[KernelWords.FLAGS], began = flags, time.perf_counter()
        if tiling is None:
            self._run_inline(block, extents, flags)
            schedule.alone = time.perf_counter() - began
        elif traits.is_bounded or (schedule.is_long and scheduler.has_threads):
            left = [(phase, 0) for phase in schedule.phases]
        else:
            left, schedule.alone = self._probe(block, schedule.phases, waited)
        alone = schedule.alone or 0.0
        schedule.is_long = alone > _PROBED_SECONDS
        if tiling and left:
            flags = self._words[KernelWords.FLAGS] = flags | tiling.flags
            began = time.perf_counter()
            busy = self._run_threaded(block, left, threads, tiling)
            now = time.perf_counter()
            schedule.alone = _congestion.note(now, alone, now - began)
            if tiling.copied:  # or one slow timing, as of a cold run, would keep a short launch on copies for good
                schedule.alone = min(schedule.alone, busy * threads)
            schedule.is_long = 2 * (now - began) > _PROBED_SECONDS
        if not (tiling and left and tiling.copied) and (taken := time.perf_counter() - began) < _BRIEF_SECONDS:
            # There is little to think over while threads gain, or there are none, and Python is slow when it is cold.
            is_settled = (left and taken < alone) or (threads == 1 and scheduler.has_threads)
            schedule.allow_repeats(threads, flags, bool(left), min(1.5 * taken, _BRIEF_SECONDS) if is_settled else 0.0)

    def replay_key(self, block: bytes) -> tuple[int, ...]:
        """Launches with the same key may share a `survey`."""
        return self._schedules.key(memoryview(block).cast("q"))

    @cached_property
    def tiled_words(self) -> frozenset[int]:
        """Those of a block's scalars on which it depends whether a tiling is right."""
        both = [traits for traits in (self._traits, self._traits.transposed) if traits]
        return frozenset(ring.word for traits in both for update in traits.updates for ring in update.rings)

    def survey(self, block: bytes, groups: tuple[int, ...], workgroup: tuple[int, ...], threads: int) -> Survey:
        """For a caller that holds the scheduler's lock."""
        words = memoryview(block).cast("q")
        own, traits = self._traits, self._traits.of_launch(words)
        shape = tuple(map(int.__mul__, groups, workgroup)) if own.runs_padding else self._sizes(block)
        extents, items = groups if own.sees_groups else shape, math.prod(shape)
        may_share = threads > 1 and items > max(self._inline_items // 8, 1)
        tiling = self._cut(words, extents, workgroup, threads) if may_share else None
        scheduler.reserve(threads, own.scratch_bytes)  # any thread may lead
        seconds, kernel = items * traits.cycles / CYCLES_PER_SECOND, ctypes.addressof(self._words)
        return Survey(kernel, extents, self._stream_flag(words), seconds, traits.is_bounded, tiling)

    def _stream_flag(self, words: Any) -> int:
        nbytes = 0
        for array in self._traits.of_launch(words).streamable:
            nbytes += math.prod([words[word] for word in array.extent_words]) * np.dtype(array.dtype).itemsize
        return STREAM_FLAG if nbytes >= _STREAM_BYTES else 0

    def _cut(self, words: Any, extents: tuple[int, ...], workgroup: tuple[int, ...], threads: int) -> Tiling | None:
        """None if the launch must keep to one thread."""
        from ka_cpu.runtime import copies, tiling

        traits, footprints = self._traits.of_launch(words), []
        units = workgroup if traits.sees_groups else [1] * traits.rank
        for update in traits.updates:
            rings = {
                axis: reach
                for axis, reach, period, word in update.rings
                if extents[axis] * units[axis] <= (words[word] if word else period)
            }
            if (update.reduction or update.reach or rings) and copies.overlaps_itself(update.array, words):
                return None
            size = math.prod(copies.geometry(update.array, words)[0])
            footprints.append(tiling.Footprint(size, size * np.dtype(update.array.dtype).itemsize, rings))
        made = self._tile(traits, extents, units, threads, footprints)
        return made if made and made.phases[0][PhaseWords.TILES] > 1 else None

    def _tile(self, traits: Traits, extents: Any, units: Any, threads: int, footprints: Any) -> Tiling | None:
        from ka_cpu.runtime import tiling

        return tiling.cut(traits, extents, units, threads, footprints)

    def _probe(self, block: bytes, phases: list[Any], waited: float) -> tuple[list[tuple[Any, int]], float]:
        """Run tiles until the rest looks long. Gives the phases left, with their first tiles, and one thread's time."""
        run_phase, total = scheduler.driver.run_phase, sum(phase[PhaseWords.TILES] for phase in phases)
        done, spent = 0, 0.0
        for number, phase in enumerate(phases):
            first = 0
            while first < phase[PhaseWords.TILES] and not scheduler.has_faulted:
                rest = max(spent - _CALL_SECONDS, 0) * (total - done) / max(done, 1)
                if rest > _PROBED_SECONDS and scheduler.request_threads(rest, waited):
                    return [(phase, first), *[(later, 0) for later in phases[number + 1 :]]], spent + rest
                stop = min(first + 1 + min(3 * done, total // 8), phase[PhaseWords.TILES])
                began = time.perf_counter()
                run_phase(self._words, phase, block, first, stop, 1, 0)
                spent += time.perf_counter() - began
                done, first, waited = done + stop - first, stop, 0.0 if rest > _PROBED_SECONDS else waited
        return [], spent

    def _run_threaded(self, block: bytes, phases: list[tuple[Any, int]], threads: int, tiling: Tiling) -> float:
        """Gives the seconds spent in tiles, without those of making and merging copies."""
        scheduler.reserve(threads, self._traits.scratch_bytes)
        private, pitch = [], 0
        start: bytes | int = block
        if tiling.copied:
            from ka_cpu.runtime.copies import Copies

            blocks = np.frombuffer(bytearray(block * threads), np.int64).reshape(threads, -1)
            private = [Copies(self._device, update, blocks) for update in tiling.copied]
            start, pitch = blocks.ctypes.data, len(block)
        began = time.perf_counter()
        for phase, first in phases:
            scheduler.driver.run_phase(self._words, phase, start, first, phase[PhaseWords.TILES], threads, pitch)
        busy = time.perf_counter() - began
        for copy in private:
            copy.merge()
        return busy

"""Lays packed commands out for `replay_driver`."""

from __future__ import annotations

import ctypes
import itertools
from array import array
from collections.abc import Hashable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Any

from ka.abi.contract import Device
from ka.abi.packed import NBYTES, PackedCommand
from ka.machine.helpers import load_helper
from ka_cpu.binary import RECORD_BYTES
from ka_cpu.runtime import driver, numba_pool, replay_driver
from ka_cpu.runtime.allocator import HostBuffer, new_buffer
from ka_cpu.runtime.copies import PackedCopies, pack_copies
from ka_cpu.runtime.executable import GUESSED_TRIPS, CpuExecutable, Survey
from ka_cpu.runtime.interrupts import call_interruptibly
from ka_cpu.runtime.products import TiledProduct
from ka_cpu.runtime.scheduler import scheduler
from ka_cpu.runtime.structs import KernelWords, PlanWords, ReplayWords
from ka_cpu.runtime.tiling import Tiling

_WORD, _POINTER = ctypes.c_int64, ctypes.c_void_p
_ENTRY = ctypes.CFUNCTYPE(_WORD, _POINTER, ctypes.c_char_p, _WORD, _POINTER)
_BYTES_PER_SECOND = 20e9  # that one thread copies or clears
_TILE_BYTES, _TILES_PER_THREAD = 1 << 20, 16
_COPY_BYTES = 1 << 20  # for each thread. Larger copies of arrays are left to Python
_BRIEF_SECONDS = 0.05  # a longer replay lets Ctrl-C stop it
_SHARED_SECONDS = replay_driver.SHARED_TIME * 1e-9
_MAX_NANOSECONDS = 1 << 50


class _ReplayDriver:
    def __init__(self) -> None:
        native = scheduler.driver
        shared = {name: native.addresses[name] for name in driver.SHARED}
        shared.update(ka_scheduler=native.state_address, lock_scheduler=native.addresses["lock"])
        addresses = load_helper(replay_driver, *replay_driver.EXPORTS, **shared)
        self.replay, self.replay_with_lock = _ENTRY(addresses["replay"]), _ENTRY(addresses["replay_with_lock"])
        self.mover = (_WORD * KernelWords.WORDS)()
        self.mover[KernelWords.RUN], self.mover[KernelWords.RANK] = addresses["move_bytes"], 1
        scheduler.open_to_native_launches()


_load_driver = cache(_ReplayDriver)


class CpuReplay:
    """As `Device.make_replay` describes. The scheduler's lock guards its blocks, which are patched in place."""

    def __init__(self, device: Device, commands: Sequence[PackedCommand]) -> None:
        with scheduler:
            self._driver = _load_driver()
        self._device, self._commands = device, commands
        self._table = (_WORD * ReplayWords.WORDS)()
        self._address = ctypes.addressof(self._table)
        self._memory: list[Any] = []  # that the table points into
        self._may_be_long = False
        self._blas = next((each.code.blas for each in commands if isinstance(each.code, TiledProduct)), None)

    def run(self, values: bytes, first: int) -> int:
        if self._blas is None:
            return self._run(values, first)
        with self._blas:
            return self._run(values, first)

    def _run(self, values: bytes, first: int) -> int:
        if not self._table[ReplayWords.THREADS]:
            done = ReplayWords.THREADS_CHANGED
        elif self._may_be_long:
            done = call_interruptibly(self._driver.replay, self._address, values, first)
        else:
            done = self._driver.replay(self._address, values, first, 0)
        if done < 0:
            done = self._run_with_lock(values, first)
        if not scheduler.has_threads and (tiled := self._table[ReplayWords.TILED_TIME]) > replay_driver.TEAM_TIME:
            with scheduler:
                scheduler.request_threads(tiled * 1e-9)
        return done

    def _run_with_lock(self, values: bytes, first: int) -> int:
        with scheduler:
            done = ReplayWords.THREADS_CHANGED
            while done == ReplayWords.THREADS_CHANGED:
                if (threads := numba_pool.thread_count()) != self._table[ReplayWords.THREADS]:
                    self._lay_out(values, threads)
                try:
                    done = call_interruptibly(self._driver.replay_with_lock, self._address, values, first)
                finally:
                    scheduler.keep_reports()
            return done

    def _lay_out(self, values: bytes, threads: int) -> None:
        layout = _Layout(self._device, values, threads)
        address = layout.rows(self._commands)
        scheduler.reserve(threads, RECORD_BYTES)
        if layout.tiled_seconds or numba_pool.is_started():  # the second so that machine code sees the count change
            scheduler.request_threads(layout.tiled_seconds)
        self._may_be_long = layout.seconds > _BRIEF_SECONDS or not layout.is_bounded
        self._memory += layout.memory  # Ctrl-C must not leave the table pointing into freed memory
        self._table[:] = [address, len(self._commands), threads, *[0] * (ReplayWords.WORDS - ReplayWords.TILED_TIME)]
        self._memory = layout.memory


class _Layout:
    """The rows for one count of threads. Making them needs the scheduler's lock."""

    def __init__(self, device: Device, values: bytes, threads: int) -> None:
        self.memory: list[Any] = []
        self.seconds = self.tiled_seconds = 0.0
        self.is_bounded = True
        self._device, self._values, self._threads = device, values, threads
        self._surveys: dict[Hashable, Survey] = {}
        self._plans: dict[Hashable, int] = {}

    def _keep(self, words: Iterable[int]) -> int:
        kept = array("q", words)
        self.memory.append(kept)
        return kept.buffer_info()[0]

    def rows(self, commands: Sequence[PackedCommand]) -> int:
        return self._keep([word for command in commands for word in self._row(command)])

    def _row(self, command: PackedCommand) -> list[int]:
        """As `RowWords`."""
        code, words = command.code, command.patched(self._values)
        assert code is None or isinstance(code, CpuExecutable | TiledProduct)
        block, bases = words.tobytes(), memoryview(command.block).cast("q")
        key = (code, code.replay_key(block)) if code else words[NBYTES]
        if key not in self._surveys:
            self._surveys[key] = (
                code.survey(block, command.groups, command.workgroup, self._threads)
                if code
                else _survey_move(words[NBYTES], self._threads)
            )
        survey, copies = self._surveys[key], None
        fixed = code.tiled_words if code and survey.tiling else ()
        patches = [(word, n, bases[word], word in fixed) for word, n in command.patches]
        if survey.tiling and survey.tiling.copied:
            self.memory.append(memory := _copy_memory(self._threads))
            copies = pack_copies(self._device, command, survey.tiling.copied, memory, self._threads)
        copying = [0, 0, 0]
        if copies:
            size, words = len(words), words * self._threads
            for word, addresses in copies.places.items():
                words[size + word :: size] = array("q", addresses)
            shared = [patch for patch in patches if patch[0] not in copies.places]
            patches += [(start + patch[0], *patch[1:]) for start in range(size, len(words), size) for patch in shared]
            copying = [self.rows(copies.commands), len(copies.places), len(block)]
        if key not in self._plans:
            self._plans[key] = self._plan(survey, copies)
        self.seconds += survey.seconds
        self.is_bounded &= survey.is_bounded
        self.tiled_seconds += _guess(survey) if survey.tiling and _guess(survey) > _SHARED_SECONDS else 0.0
        patch_list = self._keep(itertools.chain.from_iterable(patches))
        return [survey.kernel, self._keep(words), self._plans[key], patch_list, len(patches), *copying]

    def _plan(self, survey: Survey, copies: PackedCopies | None) -> int:
        """As `PlanWords`."""
        phases, flags, copied = survey.tiling or ([], 0, ())
        copying = replay_driver.SHARED_TIME + copies.nbytes // 4 if copies else PlanWords.BY_PYTHON if copied else 0
        alone = min(int(1e9 * (survey.seconds if copying < 0 else _guess(survey))), _MAX_NANOSECONDS)
        box, tiles = [end for extent in survey.extents for end in (0, extent)], self._keep(map(self._keep, phases))
        return self._keep([alone, survey.flags, survey.flags | flags, tiles, len(phases), copying, *box])


@lru_cache(maxsize=1)
def _copy_memory(threads: int) -> HostBuffer:
    """All replays share it, as one runs at a time."""
    return new_buffer(_COPY_BYTES * (threads - 1))


def _survey_move(nbytes: int, threads: int) -> Survey:
    tiling, seconds = None, nbytes / _BYTES_PER_SECOND
    if threads > 1 and seconds > _SHARED_SECONDS / 4:
        length = -(-nbytes // (threads * min(nbytes // (threads * _TILE_BYTES) + 1, _TILES_PER_THREAD)))
        length += -length % 64
        count = -(-nbytes // length)
        tiling = Tiling([[count, 0, length, length, count, nbytes]], 0, ())
    return Survey(ctypes.addressof(_load_driver().mover), [nbytes], 0, seconds, True, tiling)


def _guess(survey: Survey) -> float:
    return survey.seconds * (1 if survey.is_bounded else GUESSED_TRIPS)

"""Lays packed commands out for `replay_driver`."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache

from ka.abi.packed import NBYTES, PackedCommand
from ka.machine.helpers import load_helper
from ka_cpu.binary import RECORD_BYTES
from ka_cpu.runtime import driver, numba_pool, replay_driver
from ka_cpu.runtime.executable import CpuExecutable, Survey
from ka_cpu.runtime.interrupts import call_interruptibly
from ka_cpu.runtime.scheduler import scheduler
from ka_cpu.runtime.structs import KernelWords, ReplayWords
from ka_cpu.runtime.tiling import Tiling

_WORD, _POINTER = ctypes.c_int64, ctypes.c_void_p
_ENTRY = ctypes.CFUNCTYPE(_WORD, _POINTER, ctypes.c_char_p, _WORD, _POINTER)
_BYTES_PER_SECOND = 20e9  # that one thread copies or clears
_TILE_BYTES, _TILES_PER_THREAD = 1 << 20, 16
_BRIEF_SECONDS = 0.05  # a longer replay lets Ctrl-C stop it
_GUESSED_TRIPS = 100  # of a loop whose length is not known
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

    def __init__(self, commands: Sequence[PackedCommand]) -> None:
        with scheduler:
            self._driver = _load_driver()
        self._commands = commands
        self._table = (_WORD * ReplayWords.WORDS)()
        self._address = ctypes.addressof(self._table)
        self._memory: list[array[int]] = []  # that the table points into
        self._may_be_long = False

    def run(self, values: bytes, first: int) -> int:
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
        memory: list[array[int]] = []

        def keep(words: Iterable[int]) -> int:
            memory.append(array("q", words))
            return memory[-1].buffer_info()[0]

        plans: dict[Hashable, tuple[Survey, int]] = {}
        rows: list[int] = []
        seconds = tiled_seconds = 0.0
        is_bounded = True
        for command in self._commands:
            code, words = command.code, command.patched(values)
            assert code is None or isinstance(code, CpuExecutable)
            block, bases = words.tobytes(), memoryview(command.block).cast("q")
            key = (code, code.replay_key(block)) if code else words[NBYTES]
            if key not in plans:
                if code:
                    survey = code.survey(block, command.groups, command.workgroup, threads)
                else:
                    survey = self._survey_move(words[NBYTES], threads)
                plans[key] = survey, keep(_plan_words(survey, keep))
            survey, plan = plans[key]
            fixed = code.tiled_words if code and survey.tiling else ()
            patches = [part for word, n in command.patches for part in (word, n, bases[word], word in fixed)]
            rows += (survey.kernel, keep(words), plan, keep(patches), len(command.patches))
            seconds, is_bounded = seconds + survey.seconds, is_bounded and survey.is_bounded
            tiled_seconds += _guess(survey) if survey.tiling and _guess(survey) > _SHARED_SECONDS else 0.0
        scheduler.reserve(threads, RECORD_BYTES)
        if tiled_seconds or numba_pool.is_started():  # the second so that machine code sees the count change
            scheduler.request_threads(tiled_seconds)
        self._may_be_long = seconds > _BRIEF_SECONDS or not is_bounded
        address = keep(rows)
        self._memory += memory  # Ctrl-C must not leave the table pointing into freed memory
        self._table[:] = [address, len(self._commands), threads, *[0] * (ReplayWords.WORDS - ReplayWords.TILED_TIME)]
        self._memory = memory

    def _survey_move(self, nbytes: int, threads: int) -> Survey:
        tiling, seconds = None, nbytes / _BYTES_PER_SECOND
        if threads > 1 and seconds > _SHARED_SECONDS / 4:
            length = -(-nbytes // (threads * min(nbytes // (threads * _TILE_BYTES) + 1, _TILES_PER_THREAD)))
            length += -length % 64
            count = -(-nbytes // length)
            tiling = Tiling([[count, 0, length, length, count, nbytes]], 0, ())
        return Survey(ctypes.addressof(self._driver.mover), [nbytes], 0, seconds, True, tiling)


def _guess(survey: Survey) -> float:
    return survey.seconds * (1 if survey.is_bounded else _GUESSED_TRIPS)


def _plan_words(survey: Survey, keep: Callable[[Iterable[int]], int]) -> list[int]:
    """As `PlanWords`."""
    phases, flags, copied = survey.tiling or ([], 0, ())
    alone = min(int(1e9 * (survey.seconds if copied else _guess(survey))), _MAX_NANOSECONDS)
    box = [end for extent in survey.extents for end in (0, extent)]
    return [alone, survey.flags, survey.flags | flags, keep(map(keep, phases)), len(phases), bool(copied), *box]

"""How launches of one kernel and size were last run, in a form that the native entry can repeat."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

from ka_cpu.runtime.structs import KernelWords, ScheduleWords

if TYPE_CHECKING:
    from ka_cpu.runtime.tiling import Tiling

BUDGET_SECONDS = 0.005  # of native launches, after which Python looks at the schedule again
_MAX_SCHEDULES = 16
_WORD = ctypes.c_int64


class TileSchedule:
    def __init__(self, key: tuple[int, ...]) -> None:
        self.words = (_WORD * (ScheduleWords.KEY + len(key)))(*[0] * ScheduleWords.KEY, *key)
        self.is_long: bool | None = None  # by the clock, for a kernel whose length cannot be told from its code
        self.alone: float | None = None  # the seconds that one thread takes, as last estimated or measured
        self.threads = 0  # that the tiling is for
        self.tiling: Tiling | None = None
        self.phases: list[Any] = []
        self._addresses: Any = None

    def use(self, tiling: Tiling | None, threads: int) -> None:
        self.tiling, self.threads = tiling, threads
        self.phases = [(_WORD * len(phase))(*phase) for phase in tiling.phases] if tiling else []
        self._addresses = (_WORD * len(self.phases))(*map(ctypes.addressof, self.phases))

    def suspend(self) -> float:
        """Stop native repeats. Gives the seconds that they took, if they used up their budget."""
        left, self.words[ScheduleWords.BUDGET] = self.words[ScheduleWords.BUDGET], 0
        return BUDGET_SECONDS - left * 1e-9 if left < 0 else 0.0

    def allow_repeats(self, threads: int, flags: int, in_tiles: bool, usual_seconds: float) -> None:
        """Whenever Numba's thread count is `threads`."""
        words = self.words
        words[ScheduleWords.THREADS], words[ScheduleWords.FLAGS] = threads, flags
        words[ScheduleWords.PHASES] = ctypes.addressof(self._addresses or words)
        words[ScheduleWords.PHASE_COUNT] = len(self.phases) if in_tiles else 0
        words[ScheduleWords.USUAL] = int(usual_seconds * 1e9)
        words[ScheduleWords.BUDGET] = int(BUDGET_SECONDS * 1e9)


class TileSchedules:
    """By the thread count, and the words of the argument block that they depend on."""

    def __init__(self, kernel: Any, key_words: tuple[int, ...]) -> None:
        self._kernel = kernel
        self._key_words = (_WORD * len(key_words))(*key_words)
        self._addresses = (_WORD * _MAX_SCHEDULES)()
        self._schedules: dict[tuple[int, tuple[int, ...]], TileSchedule] = {}
        kernel[KernelWords.KEY_WORDS] = ctypes.addressof(self._key_words)
        kernel[KernelWords.KEY_LENGTH] = len(key_words)
        kernel[KernelWords.SCHEDULES] = ctypes.addressof(self._addresses)

    def key(self, block: Any) -> tuple[int, ...]:
        return tuple([block[word] for word in self._key_words])

    def find(self, block: Any, threads: int) -> TileSchedule:
        key = threads, self.key(block)
        if key not in self._schedules:
            if len(self._schedules) == _MAX_SCHEDULES:
                self._kernel[KernelWords.SCHEDULE_COUNT] = 0
                self._schedules.clear()
            schedule = TileSchedule(key[1])
            self._addresses[len(self._schedules)] = ctypes.addressof(schedule.words)
            self._schedules[key] = schedule
            self._kernel[KernelWords.SCHEDULE_COUNT] = len(self._schedules)
        return self._schedules[key]

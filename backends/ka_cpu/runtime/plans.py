"""How launches of one kernel and size were last run, in a form that the native entry can repeat."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

from ka_cpu.runtime import words

if TYPE_CHECKING:
    from ka_cpu.runtime.tiling import Tiling

BUDGET_SECONDS = 0.005  # of native launches, after which Python looks at the plan again
_MAX_PLANS = 16
_WORD = ctypes.c_int64


class Plan:
    def __init__(self, key: tuple[int, ...]) -> None:
        self.words = (_WORD * (words.Plan.KEY + len(key)))(*[0] * words.Plan.KEY, *key)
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
        left, self.words[words.Plan.BUDGET] = self.words[words.Plan.BUDGET], 0
        return BUDGET_SECONDS - left * 1e-9 if left < 0 else 0.0

    def allow_repeats(self, threads: int, flags: int, in_tiles: bool) -> None:
        """For as long as Numba's thread count stays at `threads`."""
        plan = words.Plan
        self.words[plan.THREADS], self.words[plan.FLAGS] = threads, flags
        self.words[plan.PHASES], self.words[plan.PHASE_COUNT] = ctypes.addressof(self._addresses or self.words), 0
        if in_tiles:
            self.words[plan.PHASE_COUNT] = len(self.phases)
        self.words[plan.BUDGET] = int(BUDGET_SECONDS * 1e9)


class Plans:
    """By the words of the argument block that they depend on."""

    def __init__(self, routine: Any, key_words: tuple[int, ...]) -> None:
        self._routine = routine
        self._key_words = (_WORD * len(key_words))(*key_words)
        self._addresses = (_WORD * _MAX_PLANS)()
        self._plans: dict[tuple[int, ...], Plan] = {}
        routine[words.LoadedKernel.KEY_WORDS] = ctypes.addressof(self._key_words)
        routine[words.LoadedKernel.KEY_LENGTH] = len(key_words)
        routine[words.LoadedKernel.PLANS] = ctypes.addressof(self._addresses)

    def find(self, block: Any) -> Plan:
        key = tuple([block[word] for word in self._key_words])
        if key not in self._plans:
            if len(self._plans) == _MAX_PLANS:
                self._routine[words.LoadedKernel.PLAN_COUNT] = 0
                self._plans.clear()
            plan = Plan(key)
            self._addresses[len(self._plans)] = ctypes.addressof(plan.words)
            self._plans[key] = plan
            self._routine[words.LoadedKernel.PLAN_COUNT] = len(self._plans)
        return self._plans[key]

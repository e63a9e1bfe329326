"""On a busy machine, joining a thread that has lost its core takes milliseconds. Short launches then run alone."""

from __future__ import annotations

_SHORT_SECONDS = 5e-3  # for one thread
_STALL_SECONDS = (1.5e-3, 0.1)  # a longer delay is no lost time slice: the work has grown
_PAUSE_SECONDS = 0.2


class Congestion:
    def __init__(self) -> None:
        self._stalls = 0  # in a row
        self._until = 0.0

    def allows_threads(self, now: float, alone: float) -> bool:
        """For a launch that takes one thread `alone` seconds."""
        return now >= self._until or alone >= _SHORT_SECONDS

    def note(self, now: float, alone: float, taken: float) -> float:
        """Record a launch on threads. Gives the new estimate of `alone`."""
        delay = taken - 2 * alone
        if delay > _STALL_SECONDS[1]:
            return taken
        if alone < _SHORT_SECONDS:
            self._stalls = self._stalls + 1 if delay > _STALL_SECONDS[0] else 0
            if self._stalls >= 2:
                self._until = now + _PAUSE_SECONDS
        return alone

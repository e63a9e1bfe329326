"""Recorded launches whose fault the function caught. What such a launch wrote has no derivative."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from threading import get_ident

from ka.device.queues import Queue
from ka.errors import DifferentiationError, Error
from ka.launch.overloads import Overload
from ka.memory.arrays import Array
from ka.memory.views import peek


class Outcome:
    """How one recorded launch ended."""

    fault: Error | None = None
    is_certain = True

    def __init__(self, overload: Overload | None) -> None:
        self.overload = overload  # None for all the launches of a jitted call

    def undo(self, seeds: Iterable[Array], backward: Callable[[], Queue]) -> None:
        """The reverse pass of a launch that has a fault. It is not needed if nothing used what the launch wrote."""
        assert self.fault and self.overload
        if not any(peek(seed).any() for seed in seeds):
            return
        if not self.is_certain:
            try:
                backward().synchronize()
                return
            except type(self.fault):
                pass
        raise DifferentiationError(
            f"the result depends on what kernel {self.overload.name} wrote in a launch that failed, which has no "
            "derivative. After catching its error, write those arrays afresh or leave them unused. "
            f"It was: {self.fault.message}",
            self.fault.location,
        )


def _reporter(queue: Queue) -> tuple[Queue, int]:
    """The host tells each thread only of its own launches."""
    return queue, get_ident() if queue.owner.device.is_host else 0


class Outcomes:
    """The launches whose streams have not reported yet."""

    def __init__(self) -> None:
        self._pending: dict[tuple[Queue, int], list[Outcome]] = {}

    def expect(self, queue: Queue, overload: Overload | None) -> Outcome:
        self._pending.setdefault(_reporter(queue), []).append(outcome := Outcome(overload))
        return outcome

    def reported(self, queue: Queue, fault: Error | None) -> None:
        """A device tells which kernel failed, but not in which of its launches."""
        pending = self._pending.pop(_reporter(queue), ())
        if fault:
            message = fault.message
            suspects = [each for each in pending if not each.overload or f"kernel {each.overload.name}" in message]
            for outcome in suspects:
                outcome.fault, outcome.is_certain = fault, len(suspects) == 1

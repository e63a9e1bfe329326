"""Lets program-level differentiation see every launch, every other change to an array, and every read by the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from ka.device import recording
from ka.launch.native import switch
from ka.tracked import Tracked as Tracked
from ka.tracked import concrete as concrete

if TYPE_CHECKING:
    from ka.device.queues import Queue
    from ka.errors import Error
    from ka.launch.calls import Call
    from ka.memory.arrays import Array


class Observer(Protocol):
    def launch(self, call: Call) -> bool:
        """Make the launch and return True, or leave it to the runtime."""

    def assign(self, target: Array, value: Any) -> bool:
        """Do `target[...] = value` and return True, or leave it to the runtime."""

    def expose(self, array: Array) -> None:
        """The host or another library is about to get these values. Raises if that would lose a derivative."""


class _Recorders:
    """Passes an observer's calls to the thread's recorders."""

    def launch(self, call: Call) -> bool:
        recording.check_use(call.arrays, call.scalars, [call.arrays[n] for n in call.overload.written])
        return recording.thread.recorder is not None and recording.thread.recorder.launch(call)

    assign, expose = staticmethod(recording.assign), staticmethod(recording.expose)


RECORDERS = _Recorders()
observer: Observer | None = None  # for all threads; read it as `interception.observer`
# Likewise. It is told when a stream's work so far has ended, and of the fault that is about to be raised.
on_report: Callable[[Queue, Error | None], None] | None = None
profiler: Any = None  # likewise, while a `ka.profile` is open


def observe(new: Observer | None) -> None:
    """Set or clear the observer. While there is one, no launch takes the native path, which would pass it by."""
    global observer
    observer = new
    switch.bypass("observer", new is not None)

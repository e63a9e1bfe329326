"""`ka.Event`."""

from __future__ import annotations

from ka.abi.contract import Marker
from ka.device.queues import Queue, refuse_in_capture
from ka.device.recording import deferred_on, refuse_in_jit, thread
from ka.errors import LaunchError


class Event:
    """A point in a stream's work, from `stream.record()`."""

    __module__ = "ka"
    __slots__ = ("_queue", "_marker")

    def __init__(self, queue: Queue, marker: Marker | None) -> None:
        self._queue, self._marker = queue, marker

    def _recorded(self) -> Marker:
        if self._marker is None:
            raise LaunchError(
                "this event was recorded while a graph was captured, so it only orders that graph's work. Record "
                "events before and after graph.launch()."
            )
        return self._marker

    def query(self) -> bool:
        """Whether it has happened."""
        refuse_in_jit("asking whether an event has happened")
        return self._recorded().is_done()

    def synchronize(self) -> None:
        """Wait until it happens. A fault of its stream is raised if that needs no further wait to find out."""
        queue = self._queue
        refuse_in_capture(queue.owner, "event.synchronize", "Wait after graph.launch() instead.")
        if thread.recorder:
            thread.recorder.waited(queue)
        self._recorded().wait()
        if queue.inner.shows_reports():
            queue.synchronize()

    def seconds_since(self, start: Event) -> float:
        """Wait for both events, and give the device's time from `start` to this one.

        Args:
            start: an earlier event of the same backend.
        """
        if not isinstance(start, Event) or start._queue.owner is not self._queue.owner:
            raise ValueError(f"time is measured between two events of one backend, here {self._queue.owner.name}.")
        refuse_in_jit("the timing of events")
        start.synchronize()
        self.synchronize()
        return self._recorded().seconds_since(start._recorded())

    def __repr__(self) -> str:
        return f"<ka.Event of {self._queue.owner.name}>"


def record(queue: Queue) -> Event:
    is_captured = (captured := deferred_on()) and captured.device is queue.owner.device
    return Event(queue, None if is_captured else queue.mark(timed=True))


def wait(queue: Queue, event: Event) -> None:
    """Hold the queue's later work back until the event happens."""
    if event._marker is None and deferred_on():
        return  # a graph keeps the order in which its work was given
    refuse_in_capture(queue.owner, "waiting for an event from outside", "Wait for it before graph.launch().")
    if event._queue.owner is queue.owner:
        queue.follow(event._recorded())
    else:
        if thread.recorder:
            thread.recorder.waited(event._queue)
        event._recorded().wait()

"""Events, and the order between command queues."""

from __future__ import annotations

from typing import Any

from ka.abi import waiting
from ka.abi.contract import Marker, Timeline
from ka_opencl.driver import cl, driver_call, guard, is_gpu

_COMPLETE = cl.command_execution_status.COMPLETE  # a failure is below it
_SPIN_SECONDS = {True: 0.02, False: 2e-4}  # by whether the device is a GPU: on a CPU, polling takes a core from it


class OpenCLMarker(Marker):
    def __init__(self, event: Any, spin_seconds: float, moment: str = "end") -> None:
        self.event, self._spin_seconds, self._moment = event, spin_seconds, moment

    def is_done(self) -> bool:
        return guard.forked or self.event.command_execution_status <= _COMPLETE

    def wait(self) -> None:
        with driver_call("finish its work"):
            waiting.wait(self.is_done, self.event.wait, self._spin_seconds)
            self.event.wait()  # raises if it failed

    def seconds_since(self, start: Marker) -> float:
        assert isinstance(start, OpenCLMarker)
        with driver_call("time two events"):
            return (self._nanoseconds() - start._nanoseconds()) / 1e9

    def _nanoseconds(self) -> int:
        return int(getattr(self.event.profile, self._moment))


class OpenCLTimeline(Timeline):
    """Any command queue of the context."""

    def __init__(self, queue: Any) -> None:
        self.queue = queue
        self.last: Any = None  # the event of the latest command that did not block, markers aside
        self._spin_seconds = _SPIN_SECONDS[is_gpu(queue.device)]

    def mark(self, timed: bool = False) -> Marker:
        with driver_call("order its queues"):
            event = cl.enqueue_marker(self.queue)
            self.queue.flush()  # or another queue could wait for it for ever
        return OpenCLMarker(event, self._spin_seconds)

    def follow(self, mark: Marker) -> None:
        assert isinstance(mark, OpenCLMarker)
        self._follow([mark.event])

    def _follow(self, events: list[Any]) -> None:
        with driver_call("order its queues"):
            self.last = cl.enqueue_barrier(self.queue, wait_for=events)

    def is_idle(self) -> bool:
        with driver_call("report on its work"):
            self.queue.flush()
            return self.last is None or self.last.command_execution_status <= _COMPLETE

    def wait(self) -> None:
        """For what ka has queued."""
        if not self.is_idle():
            OpenCLMarker(self.last, self._spin_seconds).wait()


class ArrayTimeline(OpenCLTimeline):
    """The work on one pyopencl array, which lists its events since any queue may use it."""

    def __init__(self, array: Any, queue: Any) -> None:
        super().__init__(queue)
        self._array = array

    def mark(self, timed: bool = False) -> Marker:
        if events := list(self._array.events):
            for event in events:
                if queue := event.command_queue:
                    queue.flush()
            self._follow(events)
        return super().mark()

    def follow(self, mark: Marker) -> None:
        assert isinstance(mark, OpenCLMarker)
        super().follow(mark)
        self._array.events[:] = [event for event in self._array.events if event.command_execution_status > _COMPLETE]
        self._array.events.append(mark.event)

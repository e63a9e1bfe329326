"""`ka.Graph`: work that is recorded once and replayed often."""

from __future__ import annotations

import ctypes
import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from ka.abi.contract import DECLINED
from ka.device import interception, recording
from ka.device.queues import Queue, Step, thread
from ka.errors import DifferentiationError, Error, LaunchError
from ka.launch import options
from ka.launch.native import switch
from ka.memory.views import current_queue
from ka.tracebacks import for_user

if TYPE_CHECKING:
    from ka.abi.contract import Allocation, Device, Stream
    from ka.memory.backends import Backend

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32)  # declaring its parameters would slow each call
_UNREADY = {
    "new": "has captured nothing yet. Write `with backend.capture() as graph:` round the work",
    "capturing": "is still capturing. Launch it after its `with` block",
    "failed": "was left by an exception, so it holds only part of its work. Capture it again",
}


class Graph:
    """`with backend.capture() as graph:` records this thread's launches, copies and fills without running them.

    The graph keeps their arrays and code, and the values that their scalars had.
    """

    __module__ = "ka"

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._steps: list[Step] = []
        self._allocations: Sequence[Allocation] = ()
        self._replays: dict[Queue, Step] = {}  # a device's graph reports to one stream's buffer
        self._state = "new"
        self._scope = ExitStack()

    def __enter__(self) -> Self:
        if thread.graph:
            raise for_user(LaunchError("captures cannot be nested. Capture the inner graph first, and launch it here."))
        if self._state != "new":
            raise for_user(LaunchError("a graph captures only once. Call backend.capture() for another."))
        self._scope.enter_context(switch.bypassed())
        self._scope.callback(recording.remove, capture := _Capture(self))
        recording.put_at_bottom(capture)
        thread.graph, self._state = self, "capturing"
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        thread.graph, self._state = None, "failed"
        self._scope.close()
        if kind:
            self._steps = []
            return
        self._allocations = list(dict.fromkeys(each for step in self._steps for each in step.allocations))
        self._replay_on(current_queue(self.backend))
        self._state = "ready"

    def _add(self, backend: Backend, step: Step) -> None:
        if backend is not self.backend:
            what = f"kernel {step.kernel}" if step.kernel else "a copy or fill"
            raise LaunchError(
                f"{what} on {backend.name} cannot be captured in a graph of {self.backend.name}. Move its arrays "
                f"there first, with ka.adapt({self.backend.name!r}, ...)."
            )
        self._steps.append(step)

    def launch(self, stream: Any = None) -> None:
        """Replay the work, on `stream` or else the current one. A fault is raised as a launch's is."""
        try:
            if self._state != "ready":
                raise LaunchError(f"this graph {_UNREADY[self._state]}.")
            if recording.is_differentiating():
                raise DifferentiationError(
                    "a graph cannot be launched inside a function that is being differentiated, as its work is not "
                    "followed. Launch its kernels directly."
                )
            queue = current_queue(self.backend) if stream is None else options.queue_of(stream, self.backend)
            if thread.graph:
                for step in self._steps:
                    queue.submit(step)
            elif interception.profiler:  # one at a time, so that each kernel has its own time
                for step in self._steps:
                    queue.submit(step)
                    queue.settle()
            else:
                queue.submit(self._replays.get(queue) or self._replay_on(queue))
        except Error as error:
            raise for_user(error) from error.__cause__

    def _replay_on(self, queue: Queue) -> Step:
        device, steps = self.backend.device, self._steps
        work = _HostReplay(steps) if device.is_host else _device_replay(steps, device, queue.inner)
        host = [step.host for step in steps if step.host is not None] or None
        return self._replays.setdefault(queue, Step(work, self._allocations, code=(work, steps), host=host))

    def __len__(self) -> int:
        """The number of launches, copies and fills."""
        return len(self._steps)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<ka.Graph of {len(self)} steps on {self.backend.name}>"


class _Capture(recording.Recorder):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    @property
    def deferred_on(self) -> Backend:
        return self._graph.backend

    def command(self, queue: Queue, step: Step) -> bool:
        self._graph._add(queue.backend, step)
        return True


def _device_replay(steps: Sequence[Step], device: Device, stream: Stream) -> Callable[[Stream], Any]:
    parts: list[Callable[[Stream], Any]] = []
    for fits, run in itertools.groupby(steps, lambda step: step.fits_graph):
        works = [step.work for step in run]
        fused = device.make_graph(works, stream) if fits else None
        parts += [fused] if fused else works
    return lambda stream: [part(stream) for part in parts]


class _HostReplay:
    """Stops at the first fault. Launches go through their native entries, as warm ones do."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._process = 0
        self._parts: list[tuple[Callable[[], int], Callable[[Stream], Any]]] = []

    def __call__(self, stream: Stream) -> None:
        if self._process != os.getpid():  # a forked child has entries of its own
            self._parts, self._process = [(_native_call(step), step.work) for step in self._steps], os.getpid()
        for native, work in self._parts:
            if outcome := native():
                if outcome == DECLINED:
                    work(stream)
                stream.synchronize()


def _native_call(step: Step) -> Callable[[], int]:
    entry = step.block and switch.is_allowed() and step.code.native_entry
    if not entry:
        return lambda: DECLINED
    return partial(_ENTRY(entry[0]), ctypes.c_void_p(entry[1]), ctypes.c_char_p(step.block))

"""`ka.Graph`: a program record with its buffers fixed, made once and replayed often."""

from __future__ import annotations

from typing import Any, Self

from ka.abi.contract import Allocation
from ka.device import determinism, recording
from ka.device.commands import Clear, Command, Copy, Download
from ka.device.queues import Queue, open_profiles
from ka.errors import DifferentiationError, Error, LaunchError
from ka.launch import options
from ka.launch.record import Launch
from ka.memory.backends import Backend
from ka.memory.views import allocation_of, current_queue
from ka.program import replay
from ka.program.record import Buffers, CopyEntry, Entry, FillEntry, HostEntry, LaunchEntry, ProgramBuffer
from ka.tracebacks import for_user
from ka.tracked import concrete

_UNREADY = {
    "new": "has captured nothing yet. Write `with backend.capture() as graph:` round the work",
    "capturing": "is still capturing. Launch it after its `with` block",
    "failed": "was left by an exception, so it holds only part of its work. Capture it again",
}


class Capture(recording.Recorder):
    """Records one backend's work instead of running it, and keeps the memory that it uses."""

    def __init__(self, backend: Backend) -> None:
        self.entries: list[Entry] = []
        self.bindings: dict[ProgramBuffer, Allocation] = {}
        self.deferred_on = backend
        self._buffers = Buffers()

    def launch(self, launch: Launch) -> bool:
        overload, queue, ranges, arrays, scalars, workgroup = launch
        if all(ranges):
            self._check_backend(queue, overload.loaded().name)
            views = [self._buffer(allocation_of(array)).view(array) for array in arrays]
            self.entries.append(LaunchEntry(overload, ranges, views, list(map(concrete, scalars)), workgroup))
        return True

    def command(self, queue: Queue, command: Command) -> bool:
        self._check_backend(queue, command.kernel)
        buffers = list(map(self._buffer, command.allocations))
        if isinstance(command, Copy):
            target, source = buffers
            size = command.nbytes
            self.entries.append(CopyEntry(target.bytes_at(command.to, size), source.bytes_at(command.at, size)))
        elif isinstance(command, Clear):
            self.entries.append(FillEntry(buffers[0].bytes_at(command.address, command.nbytes)))
        else:
            self.entries.append(HostEntry(command, [each.bytes_at(each.address, each.nbytes) for each in buffers]))
        return True

    def _buffer(self, allocation: Allocation) -> ProgramBuffer:
        buffer = self._buffers.of(self.deferred_on, allocation)
        self.bindings[buffer] = allocation
        return buffer

    def _check_backend(self, queue: Queue, kernel: str | None) -> None:
        if queue.owner.device is not self.deferred_on.device:
            what, name = f"kernel {kernel}" if kernel else "a copy or fill", self.deferred_on.name
            raise LaunchError(
                f"{what} on {queue.owner.name} cannot be captured in a graph of {name}. Move its arrays there first, "
                f"with ka.adapt({name!r}, ...)."
            )


class Graph:
    """`with backend.capture() as graph:` records this thread's launches, copies and fills without running them.

    The graph keeps their arrays and code, and the values that their scalars had.
    """

    __module__ = "ka"

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._capture = Capture(backend)
        self._commands: list[Command] = []
        self._replays: dict[Queue, Command] = {}
        self._state, self._is_ordered = "new", False

    def __enter__(self) -> Self:
        recording.refuse_in_jit("the capture of a graph")
        if recording.deferred_on():
            raise for_user(LaunchError("captures cannot be nested. Capture the inner graph first, and launch it here."))
        if self._state != "new":
            raise for_user(LaunchError("a graph captures only once. Call backend.capture() for another."))
        self._state = "capturing"
        recording.put_at_bottom(self._capture)
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._state = "failed"
        recording.remove(self._capture)
        if kind:
            self._capture = Capture(self.backend)
            return
        queue = current_queue(self.backend)
        self._commands = replay.lower(self._capture.entries, self._capture.bindings, queue)
        self._replay_on(queue)
        self._is_ordered = determinism.is_on()
        self._state = "ready"

    def launch(self, stream: Any = None) -> None:
        """Replay the recorded work. A fault is raised as a launch's is.

        Args:
            stream: the stream to run on. The default is the current one.
        """
        try:
            if self._state != "ready":
                raise LaunchError(f"this graph {_UNREADY[self._state]}.")
            recorder = recording.thread.recorder
            if recorder and recorder.differentiates:
                raise DifferentiationError(
                    "a graph cannot be launched inside a function that is being differentiated, as its work is not "
                    "followed. Launch its kernels directly."
                )
            queue = current_queue(self.backend) if stream is None else options.queue_of(stream, self.backend)
            if len(recording.watching) > recording.thread.watching:
                self._check_writes()
            is_unfit = determinism.is_on() and not self._is_ordered
            if is_unfit or (recorder and (recording.deferred_on() or recording.is_compiling())):
                replay.submit_all(self._capture.entries, self._capture.bindings, queue)
                if is_unfit:
                    queue.settle()
            elif open_profiles:  # one at a time, so that each kernel has its own time
                for command in self._commands:
                    queue.submit(command)
                    queue.settle()
            else:
                queue.submit(self._replays.get(queue) or self._replay_on(queue))
        except Error as error:
            raise for_user(error) from error.__cause__

    def _check_writes(self) -> None:
        """Tell those who watch its memory, such as a checkpointed loop that asks whether its step wrote the state."""
        entries, bindings = self._capture.entries, self._capture.bindings
        if any(map(recording.is_watched, bindings.values())):
            writers = [each for each in entries if not isinstance(getattr(each, "command", None), Download)]
            written = [view.bound(bindings) for entry in writers for view in entry.writes]
            recording.check_use(written, [], written)

    def _replay_on(self, queue: Queue) -> Command:
        return self._replays.setdefault(queue, replay.combine(self._commands, self.backend.device, queue))

    def __len__(self) -> int:
        """The number of launches, copies and fills."""
        return len(self._capture.entries)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<ka.Graph of {len(self)} steps on {self.backend.name}>"

"""`ka.Stream`."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self

from ka.device import events, recording
from ka.device.commands import Download, Upload
from ka.device.events import Event
from ka.device.queues import Queue, refuse_in_capture
from ka.errors import LaunchError
from ka.memory.arrays import Array
from ka.memory.interop.foreign import as_array
from ka.memory.interop.tensors import mark_written
from ka.memory.transfers import check_writable

if TYPE_CHECKING:
    from ka.memory.backends import Backend


class _EnteredStreams(threading.local):
    def __init__(self) -> None:
        self.entered: list[tuple[Stream, AbstractContextManager[None]]] = []


_thread = _EnteredStreams()


class Stream:
    """A queue of work that runs in order, from `backend.stream()`. `with stream:` sends this thread's work to it.

    The default stream is ordered with every other. Two others run at the same time, unless one waits for the other.
    """

    __module__ = "ka"
    __slots__ = ("__weakref__", "_backend", "_queue")

    def __init__(self, backend: Backend, queue: Queue | None = None) -> None:
        self._backend = backend
        self._queue = queue or backend._open.side_queue(self)

    @property
    def backend(self) -> Backend:
        """The backend whose work it runs."""
        return self._backend

    @property
    def handle(self) -> Any:
        """The platform's own stream: an int on CUDA, a `pyopencl.CommandQueue` on OpenCL, and None on the host."""
        return self._queue.inner.native

    def synchronize(self) -> None:
        """Wait for the work so far, write what it printed, and raise its first fault."""
        self._queue.synchronize()

    def query(self) -> bool:
        """Whether the work so far has ended."""
        refuse_in_capture(self.backend, "asking whether a stream is idle", "Ask after graph.launch() instead.")
        recording.refuse_in_jit("asking whether a stream is idle")
        return self._queue.inner.is_idle()

    def record(self) -> Event:
        """An event that happens when the work so far has ended."""
        return events.record(self._queue)

    def wait(self, other: Event | Stream) -> None:
        """Hold later work back until an event happens, or until another stream's work so far has ended.

        Args:
            other: a `ka.Event` or a `ka.Stream`.
        """
        if not isinstance(other, Event | Stream):
            raise TypeError(f"a stream waits for a ka.Event or a ka.Stream, not for a {type(other).__name__}.")
        events.wait(self._queue, other.record() if isinstance(other, Stream) else other)

    def copy(self, target: Any, source: Any) -> None:
        """Start `target[...] = source`, for arrays of one shape and dtype.

        One of them may be a C-contiguous host array, which must then be left alone until this stream has been waited
        for. The call returns before the copy ends if that array is from `backend.pinned`.

        Args:
            target: the array to write.
            source: the array to read.
        """
        backend, (to, given) = self.backend, map(as_array, (target, source))
        if to is None or given is None:
            raise TypeError("stream.copy takes two arrays: the target, then the source.")
        if (to.shape, to.dtype) != (given.shape, given.dtype):
            raise ValueError(
                f"the target is {to.dtype} of shape {to.shape}, but the source is {given.dtype} of shape "
                f"{given.shape}. To broadcast or convert, write target[...] = source."
            )
        away = [array for array in (to, given) if not backend._reaches(array)]
        if len(away) == 2 or not all(array.backend.device.is_host for array in away):
            raise LaunchError(
                f"a stream of {backend.name} cannot copy from {given.backend.name} to {to.backend.name}. Use a stream "
                "of the device that one array is on, with the other there too or on the host."
            )
        if away and not away[0]._is_contiguous():
            raise ValueError("the host array must be C-contiguous. Use backend.pinned, or write target[...] = source.")
        mark_written([target])
        is_watched = recording.is_watched(to._allocation) or recording.is_watched(given._allocation)
        with self._queue.current():
            if not away or is_watched or recording.is_differentiating() or recording.is_compiling():
                to._assign(given)
            else:
                _start_transfer(backend, to, given)

    def __enter__(self) -> Self:
        scope = self._queue.current()
        scope.__enter__()
        _thread.entered.append((self, scope))
        return self

    def __exit__(self, *exception: object) -> None:
        _thread.entered.pop()[1].__exit__(None, None, None)

    def __repr__(self) -> str:
        return f"<{'default ' * (self is self.backend.default_stream)}ka.Stream of {self.backend.name}>"


def _start_transfer(backend: Backend, target: Array, source: Array) -> None:
    check_writable(target)
    is_upload = target.backend is backend
    array, host = (target, source._as_numpy()) if is_upload else (source, target._as_numpy())
    if not array.size:
        return
    dense = array if array._is_contiguous() else backend.empty(array.shape, array.dtype)
    if dense is not array and not is_upload:
        dense._assign(array)
    backend._queue.submit((Upload if is_upload else Download)(dense._allocation, dense._address, host, waits=False))
    if dense is not array and is_upload:
        array._assign(dense)


def current_stream(backend: Backend) -> Stream:
    entered = (stream for stream, _ in reversed(_thread.entered) if stream.backend is backend)
    return next(entered, backend.default_stream)

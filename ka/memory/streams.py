"""`ka.Stream` and `ka.Event`."""

from __future__ import annotations

import math
import threading
import weakref
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ka.device import interception, queues
from ka.device.queues import Queue, Step, refuse_in_capture
from ka.errors import LaunchError
from ka.memory import geometry
from ka.memory.arrays import Array, HostArray, as_dtype

if TYPE_CHECKING:
    from ka.abi.contract import Marker
    from ka.memory.backends import Backend


class _Thread(threading.local):
    def __init__(self) -> None:
        self.entered: list[tuple[Stream, AbstractContextManager[None]]] = []


_thread = _Thread()


class Stream:
    """Runs its work in order. `with stream:` makes it the one that this thread uses on its backend.

    The default stream is ordered with every other. Two others run at the same time, unless one waits for the other.
    """

    __module__ = "ka"
    __slots__ = ("__weakref__", "_queue")

    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    @property
    def backend(self) -> Backend:
        """The backend whose work it runs."""
        return self._queue.backend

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
        return self._queue.inner.is_idle()

    def record(self) -> Event:
        """An event that happens when the work so far has ended."""
        graph = queues.thread.graph
        is_captured = graph is not None and graph.backend is self.backend
        return Event(self._queue, None if is_captured else self._queue.mark(timed=True))

    def wait(self, other: Event | Stream) -> None:
        """Hold later work back until an event happens, or until another stream's work so far has ended."""
        if not isinstance(other, Event | Stream):
            raise TypeError(f"a stream waits for a ka.Event or a ka.Stream, not for a {type(other).__name__}.")
        event = other.record() if isinstance(other, Stream) else other
        if event._mark is None and queues.thread.graph:
            return  # a graph keeps the order in which its work was given
        refuse_in_capture(self.backend, "waiting for an event from outside", "Wait for it before graph.launch().")
        if event._queue.backend is self.backend:
            self._queue.follow(event._recorded())
        else:
            event._recorded().wait()

    def copy(self, target: Any, source: Any) -> None:
        """Start `target[...] = source`, for arrays of one shape and dtype.

        One of them may be a C-contiguous host array, which must then be left alone until this stream has been waited
        for. The call returns before the copy ends if that array is from `backend.pinned`.
        """
        from ka.memory.interop.foreign import as_array
        from ka.memory.interop.tensors import mark_written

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
        with self._queue.current():
            if not away or interception.observer:
                to._assign(given)
            else:
                _start_transfer(self._queue, to, given)

    def __enter__(self) -> Self:
        scope = self._queue.current()
        scope.__enter__()
        _thread.entered.append((self, scope))
        return self

    def __exit__(self, *exception: object) -> None:
        _thread.entered.pop()[1].__exit__(None, None, None)

    def __repr__(self) -> str:
        return f"<{'default ' * (self is self.backend.default_stream)}ka.Stream of {self.backend.name}>"


def _start_transfer(queue: Queue, target: Array, source: Array) -> None:
    from ka.memory.transfers import check_writable

    check_writable(target)
    is_upload = target.backend is queue.backend
    array, host = (target, source._as_numpy()) if is_upload else (source, target._as_numpy())
    if not array.size:
        return
    dense = array if array._is_contiguous() else queue.backend.empty(array.shape, array.dtype)
    where = dense._allocation, dense._address
    step = Step(
        lambda stream: stream.start_upload(*where, host) if is_upload else stream.start_download(host, *where),
        where[:1],
        fits_graph=False,
        host=host,
    )
    if dense is not array and not is_upload:
        dense._assign(array)
    queue.submit(step)
    if dense is not array and is_upload:
        array._assign(dense)


class Event:
    """A point in a stream's work, from `stream.record()`."""

    __module__ = "ka"
    __slots__ = ("_queue", "_mark")

    def __init__(self, queue: Queue, mark: Marker | None) -> None:
        self._queue, self._mark = queue, mark

    def _recorded(self) -> Marker:
        if self._mark is None:
            raise LaunchError(
                "this event was recorded while a graph was captured, so it only orders that graph's work. Record "
                "events before and after graph.launch()."
            )
        return self._mark

    def query(self) -> bool:
        """Whether it has happened."""
        return self._recorded().is_done()

    def synchronize(self) -> None:
        """Wait until it happens. A fault of its stream is raised if that needs no further wait to find out."""
        queue = self._queue
        refuse_in_capture(queue.backend, "event.synchronize", "Wait after graph.launch() instead.")
        self._recorded().wait()
        if queue.inner.shows_reports():
            queue.synchronize()

    def seconds_since(self, start: Event) -> float:
        """Wait for both events, and give the device's time from `start` to this one."""
        if not isinstance(start, Event) or start._queue.backend is not self._queue.backend:
            raise ValueError(f"time is measured between two events of one backend, here {self._queue.backend.name}.")
        start.synchronize()
        self.synchronize()
        return self._recorded().seconds_since(start._recorded())

    def __repr__(self) -> str:
        return f"<ka.Event of {self._queue.backend.name}>"


def new_stream(backend: Backend) -> Stream:
    """A queue lasts for good, with its report buffer, and passes to a new user once nothing of its last is left."""
    with backend._lock:
        queue = next((side for side in backend._sides if side.user() is None and not side.is_busy), None)
        if queue is None:
            inner = backend.device.new_stream()
            if inner is None:
                return Stream(backend._default)
            queue = Queue(backend, inner, is_side=True)
            backend._sides += (queue,)
        stream = Stream(queue)
        queue.user = weakref.ref(stream)
        return stream


def current_stream(backend: Backend) -> Stream:
    entered = (stream for stream, _ in reversed(_thread.entered) if stream.backend is backend)
    return next(entered, backend.default_stream)


def pinned(backend: Backend, shape: Any, dtype: Any) -> HostArray:
    shape, dtype = geometry.as_shape(shape), as_dtype(dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    return np.ndarray(shape, dtype, np.asarray(backend.device.allocate_pinned(max(nbytes, 1))))

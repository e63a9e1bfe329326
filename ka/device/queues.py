"""The runtime's side of a stream. All of a device's work passes through a `Queue`, native launches aside.

Note [Order and lifetime]
The default queue is ordered with every side queue in both directions, as CUDA's legacy stream is with blocking streams.
So a device's pool needs to know only the default stream: memory that is freed may be reused at once by any queue,
provided that no side queue's work on it is pending. So a side queue holds what it uses until that work has ended.
Another library's allocator knows none of ka's streams, so a `Loan` is held past its last use on the default queue too.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from threading import local
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ka.abi.contract import Allocation, Device, Marker, Stream
from ka.device import recording
from ka.device.commands import Clear, Command, Copy, Download, HostArray, HostCall, Order, Upload
from ka.errors import LaunchError
from ka.locks import Lock

if TYPE_CHECKING:
    from ka.abi.reports import Reports
    from ka.device.devices import OpenDevice

_COMMANDS_AHEAD = 4  # the host may always be this far ahead of the device, however much memory that holds
_HELD_SHARE = 8  # past that, a queue holds at most an eighth of the device's memory
_MAX_KEPT, _MAX_KEPT_BYTES = 64, 16 << 20  # that native launches have used, before a marker is worth its time
_NO_CHANGE = nullcontext()
_is_shared = attrgetter("shared")


class HasDevice(Protocol):
    """An `OpenDevice`, or its `ka.Backend`."""

    name: str
    device: Device


class _CurrentQueues(local):
    def __init__(self) -> None:
        self.queues: dict[OpenDevice, Queue] = {}


thread = _CurrentQueues()
open_profiles: list[Any] = []  # each `ka.Profile` whose block has not ended, on any thread


def refuse_in_capture(backend: HasDevice, what: str, remedy: str) -> None:
    captured = recording.deferred_on()
    if captured and (captured.device is backend.device or (captured.device.is_host and backend.device.is_host)):
        from ka.tracebacks import calling_line

        raise LaunchError(f"{what} cannot be captured in a graph. {remedy}", calling_line())


class Loan(Allocation):
    """Another library's device memory. `owner` keeps it, and `source` tells the device whose streams to follow."""

    __slots__ = ("_default", "owner", "source")

    def __init__(self, default: Queue, address: int, nbytes: int, handle: Any, owner: Any, source: Any) -> None:
        super().__init__(address, nbytes, handle, True)
        self._default, self.owner, self.source = default, owner, source

    def __del__(self) -> None:
        if self._default in self.queues:
            self._default.orphans.append((self.address, self.nbytes, self.owner))


class _Held(NamedTuple):
    until: Marker
    serial: int
    nbytes: int
    thing: Any


class Queue(Stream):
    def __init__(self, owner: OpenDevice, inner: Stream, is_side: bool) -> None:
        self.owner, self.inner, self.is_side = owner, inner, is_side
        self.orphans: deque[tuple[int, int, Any]] = deque()  # from finalisers, which must take no lock
        self.serial = 0  # counts the commands of a side queue, and of any queue that holds something
        self.user: Callable[[], Any] = lambda: None  # a weak reference to its `ka.Stream`
        self._device = owner.device
        self._collected = self._joined = 0  # serials that the host, and the default queue, have waited for
        self._held: dict[Hashable, _Held] = {}  # the oldest first
        self._held_bytes = 0
        self._kept: set[int] = set()  # the `id` of each orphan from `keep`
        self._kept_bytes = 0
        self._lock = Lock()

    @property
    def is_busy(self) -> bool:
        """Whether a side queue has been given work since its reports were collected."""
        return self._collected != self.serial

    def submit(self, command: Command) -> None:
        if (recorder := recording.thread.recorder) and recorder.command(self, command):
            return
        if self._device.is_host or not self._has_ties(command):
            self._issue(command)
        else:
            with self._lock:
                self._submit_tied(command)

    def _issue(self, command: Command) -> Any:
        if not open_profiles or command.kernel is None:
            return command(self.inner)
        if self._device.is_host:  # its stream's markers would take the reports
            start, scratch, end = Marker(), command(self.inner), Marker()
        else:
            scratch, start, end = self.inner.timed(command)
        for profile in dict.fromkeys(open_profiles):
            profile._add_launch((command.kernel, self.owner.name), start, end)
        return scratch

    def _has_ties(self, command: Command) -> bool:
        if self.owner.sides or self.orphans or self._held or command.host is not None:
            return True
        return any(map(_is_shared, command.allocations))

    def _submit_tied(self, command: Command) -> None:
        inner = self.inner
        shared = [allocation for allocation in command.allocations if allocation.shared]
        others = self._device.foreign_streams(shared, inner) if shared else ()  # first, as it may refuse
        self._join()
        self._tidy()
        for other in others:
            inner.wait_for(other)
        for allocation in command.allocations if self.is_side else shared:
            if self not in allocation.queues:
                allocation.queues += (self,)
        scratch = self._issue(command)
        self.serial += 1
        if others or self.is_side or command.host is not None:
            end = inner.mark()
            for other in others:
                other.follow(end)
            for thing in (scratch, command.code, command.host):
                if thing is not None:
                    self._hold(id(thing), end, 0, thing)
            for allocation in command.allocations if self.is_side else ():
                self._hold((allocation.address, allocation.nbytes), end, allocation.nbytes, allocation)

    def _join(self) -> None:
        """Keep the order between the default queue and the others."""
        default = self.owner.default
        if self.is_side and recording.watching:
            # Shadows and saved copies are shared in ways that the user cannot see.
            default._order_after_sides()
            self.inner.wait_for(default.inner)
        elif not self._device.orders_streams:
            if self.is_side:
                self.inner.wait_for(default.inner)
            else:
                self._order_after_sides()

    def _order_after_sides(self) -> None:
        for side in () if self._device.orders_streams else self.owner.sides:
            if side._joined != (serial := side.serial):
                self.inner.wait_for(side.inner)
                side._joined = serial

    def _hold(self, key: Hashable, until: Marker, nbytes: int, thing: Any) -> None:
        self._release(key)
        self._held[key] = _Held(until, self.serial, nbytes, thing)
        self._held_bytes += nbytes

    def _release(self, key: Hashable) -> None:
        if held := self._held.pop(key, None):
            self._held_bytes -= held.nbytes

    def _tidy(self) -> None:
        """Let go of what finished work used, and wait if the host has run so far ahead that memory would run out."""
        if orphans := self._take_orphans():
            end = self.inner.mark()
            for address, nbytes, owner in orphans:
                self._hold((address, nbytes), end, nbytes, owner)
        done = None
        while self._held:
            key, held = next(iter(self._held.items()))
            if held.until is not done and not held.until.is_done():
                is_light = self._held_bytes <= self._device.limits.memory_bytes // _HELD_SHARE
                if is_light or held.serial + _COMMANDS_AHEAD > self.serial:
                    return
                held.until.wait()
            done = held.until
            self._release(key)

    def _take_orphans(self) -> list[tuple[int, int, Any]]:
        self._kept, self._kept_bytes = set(), 0
        return [self.orphans.popleft() for _ in range(len(self.orphans))]

    def drain(self) -> None:
        """Wait, and free what was held. Any reports stay where they are."""
        with self._lock:
            if self.orphans:
                self._tidy()
            if not self.inner.is_idle():  # a marker would put an idle side queue behind the default one's work
                self.inner.mark().wait()
            for held in self._held.values():
                held.until.wait()
            self._tidy()

    def keep(self, things: Sequence[Any], nbytes: Callable[[Any], int]) -> None:
        """Hold what a native launch has just used. It waits among the orphans, as a marker costs more than a launch."""
        self.serial += 1
        if self._kept.issuperset(map(id, things)):
            return
        with self._lock:
            for thing in things:
                if id(thing) not in self._kept:
                    if isinstance(thing, Allocation) and self not in thing.queues:
                        thing.queues += (self,)
                    self.orphans.append((id(thing), size := nbytes(thing), thing))
                    self._kept.add(id(thing))
                    self._kept_bytes += size
            if len(self._kept) > _MAX_KEPT or self._kept_bytes > _MAX_KEPT_BYTES:
                self._tidy()

    def has_no_foreign_streams(self) -> bool:
        """Whether a native launch on this, the default queue, may use tensors without waiting for their stream."""
        return not self._device.foreign_streams((), self.inner)

    def may_skip(self, allocation: Allocation) -> bool:
        """Whether a native launch on this, the default queue, may use shared memory."""
        if self not in allocation.queues:
            allocation.queues += (self,)
        return not (self.orphans or self._device.foreign_streams([allocation], self.inner))

    def collect(self) -> Reports | None:
        if recorder := recording.thread.recorder:
            refuse_in_capture(self.owner, "synchronize", "Wait after graph.launch() instead.")
            recorder.waited(self)
        serial = self.serial
        if not (self._held or self.orphans):
            reports = self.inner.collect()
        else:
            with self._lock:
                orphans = self._take_orphans()
            try:
                reports = self.inner.collect()
            except BaseException:
                self.orphans.extend(orphans)
                raise
            with self._lock:
                for key in [key for key, held in self._held.items() if held.serial < serial or held.until.is_done()]:
                    self._release(key)
        self._collected = serial
        if recording.watching:
            recording.report(self, reports.fault if reports else None)
        return reports

    def settle(self) -> None:
        """A host backend raises its faults at once."""
        if self._device.is_host and not (recording.thread.recorder and recording.deferred_on()):
            (self if recording.watching else self.inner).synchronize()

    def check_faults(self) -> None:
        """Raise any fault before going on. Unlike `synchronize`, this can be captured."""
        if recording.deferred_on():
            self.submit(HostCall(Stream.synchronize, fits_graph=False))
        else:
            self.synchronize()

    def mark(self, timed: bool = False) -> Marker:
        markers: list[Marker] = []
        self.submit(Order(lambda stream: markers.append(stream.mark(timed))))
        return markers[0]

    def follow(self, mark: Marker) -> None:
        self.submit(Order(lambda stream: stream.follow(mark)))

    def after(self, other: Queue) -> None:
        if self.is_side and other.is_side and other is not self and not recording.deferred_on():
            self.follow(other.mark())

    def upload(self, target: Allocation, address: int, source: HostArray) -> None:
        if not recording.deferred_on():
            self.submit(Upload(target, address, source))
        elif source.nbytes:
            constant = self.owner.allocate(source.nbytes)
            self._device.default_stream.upload(constant, constant.address, source)
            self.copy(target, address, constant, constant.address, source.nbytes)

    def download(self, target: HostArray, source: Allocation, address: int) -> None:
        self.submit(Download(source, address, target))

    def copy(self, target: Allocation, to: int, source: Allocation, at: int, nbytes: int) -> None:
        self.submit(Copy(target, to, source, at, nbytes))

    def clear(self, target: Allocation, address: int, nbytes: int) -> None:
        self.submit(Clear(target, address, nbytes))

    def current(self) -> AbstractContextManager[None]:
        """Make this the thread's queue for its device."""
        return _NO_CHANGE if self.owner.current is self else self._made_current()

    @contextmanager
    def _made_current(self) -> Iterator[None]:
        queues = thread.queues
        outer = queues.get(self.owner)
        queues[self.owner] = self
        try:
            yield
        finally:
            if outer:
                queues[self.owner] = outer
            else:
                queues.pop(self.owner, None)

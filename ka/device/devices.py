"""The devices that this process has opened, each with its queues, and which of them is the default."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ka.abi import waiting
from ka.abi.contract import Allocation, Device
from ka.device import recording, registry
from ka.device.queues import Queue, refuse_in_capture, thread
from ka.errors import BackendError, Error
from ka.locks import Lock


class OpenDevice:
    """All that ka keeps for one device, whatever its platform."""

    def __init__(self, name: str, device: Device) -> None:
        self.name = name
        self.device = device
        self.face: Any = None  # its `ka.Backend`, once there is one
        self.default = Queue(self, device.default_stream, is_side=False)
        self.sides: tuple[Queue, ...] = ()
        self._process = os.getpid()
        self._lock = Lock()

    @property
    def current(self) -> Queue:
        """Where this thread's work goes."""
        return thread.queues.get(self, self.default)

    def side_queue(self, user: object) -> Queue:
        """A queue lasts for good, with its report buffer, and passes to a new user once nothing of its last is left."""
        with self._lock:
            queue = next((side for side in self.sides if side.user() is None and not side.is_busy), None)
            if queue is None:
                inner = self.device.new_stream()
                if inner is None:
                    return self.default
                queue = Queue(self, inner, is_side=True)
                self.sides += (queue,)
            queue.user = weakref.ref(user)
            return queue

    def allocate(self, nbytes: int) -> Allocation:
        try:
            allocation = self.device.allocate(nbytes)
        except BackendError:
            if not self.sides:
                raise
            for queue in self.sides:  # they may hold arrays that the user has dropped
                queue.drain()
            allocation = self.device.allocate(nbytes)
        if recording.opened and (recorder := recording.thread.recorder):
            recorder.allocated(allocation)
        return allocation

    def synchronize(self) -> None:
        if self.sides and self._process == os.getpid():
            refuse_in_capture(self, "synchronize", "Wait after graph.launch() instead.")
            busy = [queue for queue in self.sides if queue.is_busy]
            for queue in (*busy, self.default) if busy else ():  # all have ended, whichever raises
                queue.drain()
            for queue in busy:
                queue.synchronize()
        self.default.synchronize()

    def wait_for(self, allocation: Allocation) -> None:
        """Synchronize the queues that may be using it. Shared bytes have other allocations too."""
        for queue in self.sides if allocation.shared else allocation.queues:
            if queue.is_side and queue.is_busy:
                queue.synchronize()
        self.default.synchronize()

    def enter(self) -> None:
        """Make this the thread's default until `leave`."""
        _defaults.entered.append(self)

    def leave(self) -> None:
        entered = _defaults.entered
        del entered[~entered[::-1].index(self)]  # not always the last: a generator may have left its block open


class _Defaults(threading.local):
    def __init__(self) -> None:
        self.entered: list[OpenDevice] = []


_defaults = _Defaults()
_by_name: dict[str | None, OpenDevice] = {}  # under every spelling so far; None is the best device
_lock = Lock()


def chosen() -> OpenDevice | str | None:
    """What the user has made the default, if anything."""
    return _defaults.entered[-1] if _defaults.entered else os.environ.get("KA_BACKEND") or None


def find(name: OpenDevice | str | None = None) -> OpenDevice:
    """The device of that name. With none: the chosen one, a GPU, or else the CPU."""
    if name is None:
        name = chosen()
    if isinstance(name, OpenDevice):
        return name
    if not isinstance(name, str | None):
        raise BackendError(f"a backend is given by a name such as 'cpu' or 'cuda:1', not by {name!r}.")
    found = _by_name.get(name)
    if found is None:
        with _lock:
            found = _by_name[name] = _by_name.get(name) or (_best() if name is None else _open(name))
    return found


def _open(name: str) -> OpenDevice:
    platform, colon, number = name.partition(":")
    if colon and not (number.isascii() and number.isdigit()):
        raise BackendError(f"{name!r} is not a backend's name. Write {platform!r}, or '{platform}:1' for a device.")
    index = int(number or 0)
    canonical = f"{platform}:{index}" if index else platform
    if canonical not in _by_name:
        count = registry.device_count(platform)
        if index >= count:
            raise BackendError(
                f"there is no {name!r}: {platform} has {count} device{'s' * (count != 1)} here. "
                "`python -m ka` lists those that work."
            )
        _by_name[canonical] = OpenDevice(canonical, registry.open_device(platform, index))
    return _by_name[canonical]


def working(platform: str) -> Iterator[OpenDevice]:
    count = 0
    with suppress(BackendError):
        count = registry.device_count(platform)
    for index in range(count):
        with suppress(BackendError):
            yield find(f"{platform}:{index}")


def _may_have_gpu() -> bool:
    """Asking OpenCL takes longer than the rest of a warm start. On a Linux PC, every GPU's driver has a device file."""
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        return True
    return any(os.path.exists(f"/dev/{name}") for name in ("nvidiactl", "dri", "kfd", "dxg"))


def _best() -> OpenDevice:
    def platforms() -> Iterator[str]:
        if _may_have_gpu():
            yield from ("cuda", "opencl")
        yield from registry.platforms()[len(registry.BUILT_IN) :]

    gpus = (found for platform in platforms() for found in working(platform) if found.device.is_gpu)
    return next(gpus, None) or find("cpu")


def opened() -> list[OpenDevice]:
    """The devices that this process has used."""
    return list(dict.fromkeys(list(_by_name.values())))


@atexit.register
def _report_pending_faults() -> None:
    for used in opened():
        if used._process == os.getpid():  # a forked child must leave its parent's devices alone
            for queue in (*used.sides, used.default):
                try:
                    if not waiting.was_interrupted() or queue.inner.is_idle():
                        queue.synchronize()
                except Error as error:
                    kind = type(error).__name__
                    print(f"ka: at exit, {used.name} had an unreported {kind}: {error}", file=sys.stderr)

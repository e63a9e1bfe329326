"""`ka.Backend`, the public face of one device, and the functions that find one."""

from __future__ import annotations

import atexit
import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ka.abi import waiting
from ka.containers import contents
from ka.device import interception, queues, registry
from ka.device.interception import Tracked, concrete
from ka.errors import BackendError, Error, LaunchError
from ka.locks import Lock
from ka.memory import geometry
from ka.memory.arrays import DTYPES, Array, as_dtype
from ka.memory.copies import duplicate
from ka.memory.interop.conversion import require_plain

if TYPE_CHECKING:
    from ka.abi.contract import Allocation, Device, Limits
    from ka.memory.arrays import HostArray
    from ka.memory.streams import Stream
    from ka.program.graphs import Graph


class Backend:
    """One device. There is one object for each, which `ka.backend` returns. `with backend:` makes it the default."""

    __module__ = "ka"

    def __init__(self, name: str, device: Device) -> None:
        self.name = name
        self.device = device
        self._process = os.getpid()
        self._lock = Lock()
        self._default = queues.Queue(self, device.default_stream, is_side=False)
        self._sides: tuple[queues.Queue, ...] = ()

    @property
    def _queue(self) -> queues.Queue:
        """Where this thread's work goes."""
        return queues.thread.queues.get(self, self._default)

    @property
    def limits(self) -> Limits:
        """What the device allows, such as the items in a workgroup and the bytes of local memory."""
        return self.device.limits

    def synchronize(self) -> None:
        """Wait for all streams, write what their kernels printed, and raise a fault if any of them has one."""
        if self._sides and self._process == os.getpid():
            queues.refuse_in_capture(self, "synchronize", "Wait after graph.launch() instead.")
            busy = [queue for queue in self._sides if queue.is_busy]
            for queue in (*busy, self._default) if busy else ():  # all have ended, whichever raises
                queue.drain()
            for queue in busy:
                queue.synchronize()
        self._default.synchronize()

    def stream(self) -> Stream:
        """A new stream."""
        from ka.memory.streams import new_stream

        return new_stream(self)

    @cached_property
    def default_stream(self) -> Stream:
        from ka.memory.streams import Stream

        return Stream(self._default)

    @property
    def current_stream(self) -> Stream:
        """That of this thread's innermost `with stream:`, else the default one."""
        from ka.memory.streams import current_stream

        return current_stream(self)

    def capture(self) -> Graph:
        """`with backend.capture() as graph:` records work without running it, and `graph.launch()` runs it."""
        from ka.program.graphs import Graph

        return Graph(self)

    def pinned(self, shape: Any, dtype: Any = np.float64) -> HostArray:
        """A NumPy array, not filled, that this backend's streams copy to and from without waiting."""
        from ka.memory.streams import pinned

        return pinned(self, shape, dtype)

    def _allocate(self, nbytes: int) -> Allocation:
        try:
            return self.device.allocate(nbytes)
        except BackendError:
            if not self._sides:
                raise
        for queue in self._sides:  # they may hold arrays that the user has dropped
            queue.drain()
        return self.device.allocate(nbytes)

    def empty(self, shape: Any, dtype: Any = np.float64) -> Array:
        """A C-contiguous array that is not filled."""
        shape, dtype = geometry.as_shape(shape), as_dtype(dtype)
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > self.limits.allocation_bytes:
            raise BackendError(
                f"an array of shape {shape} and dtype {dtype} takes {nbytes} bytes, but the largest that "
                f"{self.name} can allocate takes {self.limits.allocation_bytes}. Use a smaller array."
            )
        allocation = self._allocate(max(nbytes, 1))
        return Array._at(self, allocation, allocation.address, shape, geometry.c_strides(shape, dtype.itemsize), dtype)

    def zeros(self, shape: Any, dtype: Any = np.float64) -> Array:
        """A C-contiguous array of zeros."""
        return self.full(shape, 0, np.dtype(dtype))

    def ones(self, shape: Any, dtype: Any = np.float64) -> Array:
        """A C-contiguous array of ones."""
        return self.full(shape, 1, np.dtype(dtype))

    def full(self, shape: Any, value: Any, dtype: Any = None) -> Array:
        """An array filled with `value`, whose dtype it takes if none is given."""
        if dtype is None:
            require_plain(value)
            dtype = value.dtype if isinstance(value, Array) else np.asarray(concrete(value)).dtype
        array = self.empty(shape, dtype)
        array._assign(value)
        return array

    def asarray(self, values: Any, dtype: Any = None, *, copy: bool | None = None) -> Array:
        """`values` on this backend: the same memory if it is here already, else a copy."""
        from ka.memory.interop.foreign import Borrowed, Irregular, as_array, borrow

        if isinstance(values, Tracked):
            return self.full((), values, dtype)
        values = contents(values)
        needs_conversion = type(values) is np.ndarray and values.dtype not in DTYPES
        source = None if needs_conversion else as_array(values)
        if source is None:
            if copy is False:
                raise ValueError(f"a {type(values).__name__} cannot become an array without a copy.")
            require_plain(values)
            made = np.array(values, dtype)
            as_dtype(made.dtype)
            source, copy = borrow(made), True if queues.thread.graph else None  # each replay starts from these values
            source._allocation.shared = False
        dtype = as_dtype(source.dtype if dtype is None else dtype)
        if not copy and self._reaches(source) and dtype == source.dtype and not isinstance(source, Irregular):
            if source.backend is self and not isinstance(source, Borrowed):
                return source
            where = source._allocation, source._address, source.shape, source.strides
            return Array._at(self, *where, dtype, source._writable)
        if copy is False:
            raise ValueError(f"this array cannot become one of {dtype} on {self.name} without a copy.")
        if (
            source._backend is self
            and dtype == source._dtype
            and type(source) is Borrowed
            and not interception.observer
        ):
            return duplicate(source)
        result = self.empty(source.shape, dtype)
        result._assign(source)
        return result

    def _reaches(self, array: Array) -> bool:
        """Whether this device can work on the array's memory in place."""
        return array._backend is self or (self.device.is_host and array._backend.device.is_host)

    def __enter__(self) -> Self:
        _thread.entered.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        entered = _thread.entered
        del entered[~entered[::-1].index(self)]  # not always the last: a generator may have left its block open

    def __reduce__(self) -> tuple[Any, ...]:
        return backend, (self.name,)

    def __repr__(self) -> str:
        return f"ka.backend({self.name!r})"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.entered: list[Backend] = []


_thread = _Thread()
_by_name: dict[str | None, Backend] = {}  # under every spelling so far; None is the best device
_lock = Lock()


def chosen() -> Backend | str | None:
    """What the user has made the default, if anything."""
    return _thread.entered[-1] if _thread.entered else os.environ.get("KA_BACKEND") or None


def backend(name: str | Backend | None = None) -> Backend:
    """The backend of that name. With none: this thread's `with backend:`, `$KA_BACKEND`, a GPU, or else the CPU."""
    if type(name) is str and name in _by_name:
        return _by_name[name]
    if name is None:
        name = chosen()
    if isinstance(name, Backend):
        return name
    if not isinstance(name, str | None):
        raise BackendError(f"a backend is given by a name such as 'cpu' or 'cuda:1', not by {name!r}.")
    found = _by_name.get(name)
    if found is None:
        with _lock:
            found = _by_name[name] = _by_name.get(name) or (_best() if name is None else _open(name))
    return found


def _open(name: str) -> Backend:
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
        _by_name[canonical] = Backend(canonical, registry.open_device(platform, index))
    return _by_name[canonical]


def _working(platform: str) -> Iterator[Backend]:
    count = 0
    with suppress(BackendError):
        count = registry.device_count(platform)
    for index in range(count):
        with suppress(BackendError):
            yield backend(f"{platform}:{index}")


def _may_have_gpu() -> bool:
    """Asking OpenCL takes longer than the rest of a warm start. On a Linux PC, every GPU's driver has a device file."""
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        return True
    return any(os.path.exists(f"/dev/{name}") for name in ("nvidiactl", "dri", "kfd", "dxg"))


def _best() -> Backend:
    def platforms() -> Iterator[str]:
        if _may_have_gpu():
            yield from ("cuda", "opencl")
        yield from registry.platforms()[len(registry.BUILT_IN) :]

    gpus = (found for platform in platforms() for found in _working(platform) if found.device.is_gpu)
    return next(gpus, None) or backend("cpu")


def backends() -> list[Backend]:
    """The backends that work on this machine, "debug" aside."""
    return [found for platform in registry.platforms() if platform != "debug" for found in _working(platform)]


def opened() -> list[Backend]:
    """The backends that this process has used."""
    return list(dict.fromkeys(list(_by_name.values())))


def get_backend(array: Any) -> Backend:
    """Where an array lives. NumPy arrays live on "cpu"."""
    from ka.memory.interop.foreign import as_array
    from ka.wrappers import without_origin

    found = as_array(without_origin(array))
    if found is None:
        raise LaunchError(f"ka.get_backend takes an array, not a {type(array).__name__}.")
    return found.backend


def adapt(backend: str | Backend | None, tree: Any) -> Any:
    """The same nested structure with every array on `backend`. Arrays that overlap still do."""
    from ka.memory.staging import adapt_tree

    return adapt_tree(_named(backend), tree)


_named = backend  # `adapt` has a parameter of that name


@atexit.register
def _report_pending_faults() -> None:
    for used in opened():
        if used._process == os.getpid():  # a forked child must leave its parent's devices alone
            for queue in (*used._sides, used._default):
                try:
                    if not waiting.was_interrupted() or queue.inner.is_idle():
                        queue.synchronize()
                except Error as error:
                    kind = type(error).__name__
                    print(f"ka: at exit, {used.name} had an unreported {kind}: {error}", file=sys.stderr)

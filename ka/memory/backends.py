"""`ka.Backend`, the public face of one device, and the functions that find one."""

from __future__ import annotations

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ka.containers import contents
from ka.device import devices, queues, recording, registry
from ka.device.devices import OpenDevice
from ka.locks import Lock
from ka.memory import geometry, structured
from ka.memory.arrays import Array, as_dtype, blank, can_hold
from ka.memory.interop.conversion import require_plain
from ka.tracked import Tracked, example

if TYPE_CHECKING:
    from ka.abi.contract import Device, Limits
    from ka.memory.arrays import HostArray
    from ka.memory.streams import Stream
    from ka.program.graphs import Graph


class Backend:
    """One device. There is one object for each, which `ka.backend` returns. `with backend:` makes it the default."""

    __module__ = "ka"

    def __init__(self, name: str, device: Device, opened: OpenDevice | None = None) -> None:
        self.name = name
        self.device = device
        self._open = opened or OpenDevice(name, device)
        self._default = self._open.default
        self._open.face = self

    @property
    def _queue(self) -> queues.Queue:
        """Where this thread's work goes."""
        return queues.thread.queues.get(self._open, self._default)

    @property
    def limits(self) -> Limits:
        """What the device allows, such as the items in a workgroup and the bytes of local memory."""
        return self.device.limits

    def synchronize(self) -> None:
        """Wait for all streams, write what their kernels printed, and raise a fault if any of them has one."""
        self._open.synchronize()

    def stream(self) -> Stream:
        """A new stream, whose work may overlap that of other streams."""
        from ka.memory.streams import Stream

        return Stream(self)

    @cached_property
    def default_stream(self) -> Stream:
        """The stream that gets this backend's work when no other is chosen."""
        from ka.memory.streams import Stream

        return Stream(self, self._default)

    @property
    def current_stream(self) -> Stream:
        """The stream of this thread's innermost `with stream:` block, or else the default one."""
        from ka.memory.streams import current_stream

        return current_stream(self)

    def capture(self) -> Graph:
        """`with backend.capture() as graph:` records work without running it, and `graph.launch()` runs it."""
        from ka.program.graphs import Graph

        return Graph(self)

    def pinned(self, shape: Any, dtype: Any = np.float64) -> HostArray:
        """A NumPy array, not filled, that this backend's streams copy to and from without waiting.

        Args:
            shape: an int or a tuple of ints.
            dtype: a NumPy dtype.
        """
        shape, dtype = geometry.as_shape(shape), as_dtype(dtype)
        nbytes = math.prod(shape) * dtype.itemsize
        return np.ndarray(shape, dtype, np.asarray(self.device.allocate_pinned(max(nbytes, 1))))

    def empty(self, shape: Any, dtype: Any = np.float64) -> Array:
        """A C-contiguous array that is not filled.

        Args:
            shape: an int or a tuple of ints.
            dtype: a NumPy dtype.
        """
        return blank(self, geometry.as_shape(shape), as_dtype(dtype))()

    def zeros(self, shape: Any, dtype: Any = np.float64) -> Array:
        """A C-contiguous array of zeros.

        Args:
            shape: an int or a tuple of ints.
            dtype: a NumPy dtype.
        """
        if not (dtype := np.dtype(dtype)).names:
            return self.full(shape, 0, dtype)
        records = self.empty(shape, dtype)
        structured.as_bytes(records)._assign(0)
        return records

    def ones(self, shape: Any, dtype: Any = np.float64) -> Array:
        """A C-contiguous array of ones.

        Args:
            shape: an int or a tuple of ints.
            dtype: a NumPy dtype.
        """
        return self.full(shape, 1, np.dtype(dtype))

    def full(self, shape: Any, value: Any, dtype: Any = None) -> Array:
        """A C-contiguous array that is filled with `value`.

        Args:
            shape: an int or a tuple of ints.
            value: a number, or an array that broadcasts to `shape`.
            dtype: a NumPy dtype. The default is that of `value`.
        """
        if dtype is None:
            require_plain(value)
            dtype = value.dtype if isinstance(value, Array) else np.asarray(example(value)).dtype
        array = self.empty(shape, dtype)
        array._assign(value)
        return array

    def asarray(self, values: Any, dtype: Any = None, *, copy: bool | None = None) -> Array:
        """`values` on this backend: the same memory if it is here already, else a copy.

        Args:
            values: an array of any library, a number, or nested lists of numbers.
            dtype: a NumPy dtype to convert to. The default is that of `values`.
            copy: True always copies, and False raises `ValueError` if a copy is needed.
        """
        from ka.memory.interop import foreign

        if isinstance(values, Tracked):
            return self.full((), values, dtype)
        values = contents(values)
        needs_conversion = type(values) is np.ndarray and not can_hold(values.dtype)
        source = None if needs_conversion else foreign.as_array(values)
        if source is None:
            if copy is False:
                raise ValueError(f"a {type(values).__name__} cannot become an array without a copy.")
            require_plain(values)
            made = np.array(values, dtype)
            as_dtype(made.dtype)
            source = foreign.borrow(made)
            copy = (
                True if recording.deferred_on() or recording.is_compiling() else None
            )  # each replay starts from these values
            source._allocation.shared = False
        dtype = as_dtype(source.dtype if dtype is None else dtype)
        if not copy and self._reaches(source) and dtype == source.dtype and not source._is_irregular:
            if source.backend is self and not source._is_borrowed:
                return source
            where = source._allocation, source._address, source.shape, source.strides
            return Array._at(self, *where, dtype, source._writable)
        if copy is False:
            raise ValueError(f"this array cannot become one of {dtype} on {self.name} without a copy.")
        if source._backend is self and dtype == source._dtype:
            return Array.copy(source)
        result = self.empty(source.shape, dtype)
        result._assign(source)
        return result

    def _reaches(self, array: Array) -> bool:
        """Whether this device can work on the array's memory in place."""
        return array._backend is self or (self.device.is_host and array._backend.device.is_host)

    def __enter__(self) -> Self:
        self._open.enter()
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.leave()

    def __reduce__(self) -> tuple[Any, ...]:
        return backend, (self.name,)

    def __repr__(self) -> str:
        return f"ka.backend({self.name!r})"


_by_name: dict[str, Backend] = {}  # spares each borrowed array two calls
_lock = Lock()


def _face(opened: OpenDevice) -> Backend:
    found: Backend | None = opened.face
    if found is None:
        with _lock:
            return opened.face or Backend(opened.name, opened.device, opened)
    return found


def chosen() -> Backend | str | None:
    """What the user has made the default, if anything."""
    found = devices.chosen()
    return _face(found) if isinstance(found, OpenDevice) else found


def backend(name: str | Backend | None = None) -> Backend:
    """The backend of that name, or the default one. A backend that does not work here raises `ka.BackendError`.

    The default is that of this thread's `with backend:` block, else the one that `$KA_BACKEND` names, else a GPU that
    works, else the CPU.

    Args:
        name: "cpu", "cuda", "opencl" or "debug", perhaps with a device number as in "cuda:1". A `Backend` is returned
            as it is.
    """
    if type(name) is str:
        return _by_name.get(name) or _by_name.setdefault(name, _face(devices.find(name)))
    return name if isinstance(name, Backend) else _face(devices.find(name))


def backends() -> list[Backend]:
    """The backends that work on this machine, "debug" aside."""
    platforms = [platform for platform in registry.platforms() if platform != "debug"]
    return [_face(found) for platform in platforms for found in devices.working(platform)]


def opened() -> list[Backend]:
    """The backends that this process has used."""
    return list(map(_face, devices.opened()))

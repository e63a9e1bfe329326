"""pyopencl's arrays in ka's context, and ka's buffers as pyopencl's."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from ka.abi.contract import Allocation, Timeline
from ka.errors import LaunchError
from ka_opencl.driver import cl, driver_call
from ka_opencl.memory import OFFSET_BITS
from ka_opencl.ordering import ArrayTimeline, OpenCLTimeline
from ka_opencl.stream import OpenCLStream

_FOREIGN_NUMBERS = range(1 << 62 - OFFSET_BITS, 1 << 63 - OFFSET_BITS)  # the pool counts up from 1


class PyOpenCLArrays:
    """One buffer has one address however often it is passed, so that ka sees when arguments overlap."""

    def __init__(self, default: OpenCLStream) -> None:
        self._default = default
        self._known: WeakValueDictionary[int, Allocation] = WeakValueDictionary()  # by `cl_mem`
        self._in_use: WeakValueDictionary[int, Allocation] = WeakValueDictionary()  # by number
        self._count = itertools.count()
        self._lock = threading.Lock()

    def adopt(self, array: Any) -> tuple[int, Allocation, Any] | None:
        context = self._default.queue.context
        if array.context != context:
            return None
        buffer, offset = array.base_data, array.offset
        if buffer is None:  # it is empty
            buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, 64)
        if not isinstance(buffer, cl.MemoryObjectHolder):
            raise LaunchError("this pyopencl array is in shared virtual memory. Allocate it in a buffer.")
        if parent := buffer.associated_memobject:
            buffer, offset = parent, offset + buffer.offset
        with self._lock:
            whole = self._known.get(buffer.int_ptr)
            if whole is None:
                numbers = (_FOREIGN_NUMBERS[n % len(_FOREIGN_NUMBERS)] for n in self._count)
                number = next(number for number in numbers if number not in self._in_use)
                whole = Allocation(number << OFFSET_BITS, buffer.size, buffer, True)
                self._known[buffer.int_ptr] = self._in_use[number] = whole
        return whole.address + offset, whole, (array, whole)

    def export(self, allocation: Allocation, address: int, shape: Any, strides: Any, dtype: Any) -> Any:
        """The driver counts the references to a buffer, and the pool never reuses one that was shared."""
        from pyopencl.array import Array

        with self._lock:
            self._known.setdefault(allocation.handle.int_ptr, allocation)
        place = {"data": allocation.handle, "offset": address - allocation.address, "strides": strides}
        with driver_call("share an array"):
            return Array(self._default.queue, shape, dtype, **place)

    def foreign_streams(self, allocations: Sequence[Allocation], own: OpenCLStream) -> list[Timeline]:
        arrays = {id(array): array for array in (getattr(allocation, "source", None) for allocation in allocations)}
        found: list[Timeline] = [
            ArrayTimeline(array, array.queue or own.queue) for array in arrays.values() if array is not None
        ]
        if id(None) in arrays and own is not self._default:  # what ka exports is on the default queue
            found.append(OpenCLTimeline(self._default.queue))
        return found

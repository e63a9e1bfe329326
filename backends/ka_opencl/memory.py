"""Buffers, and the pool that reuses them.

OpenCL hides pointers, so an address is a buffer's number above an offset. A kernel masks the offset out of the
address itself, and the argument block reaches it unchanged.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from typing import Any

from ka.abi.contract import Allocation, Limits
from ka.errors import BackendError
from ka_opencl.driver import cl, guard

OFFSET_BITS = 40
OFFSET_MASK = (1 << OFFSET_BITS) - 1


class OpenCLBuffer(Allocation):
    __slots__ = ("_pool",)

    def __init__(self, address: int, nbytes: int, handle: Any, pool: OpenCLPool) -> None:
        super().__init__(address, nbytes, handle)
        self._pool = pool

    def __del__(self) -> None:
        self._pool.returned.append((self.address, self.nbytes, None if self.shared else self.handle))
        self._pool.tidy()


class OpenCLPool:
    """A buffer can be reused at once: its next user's work is queued behind its last user's."""

    def __init__(self, queue: Any, limits: Limits, idle_bytes: int) -> None:
        self.returned: deque[tuple[int, int, Any]] = deque()  # a finaliser may run while the lock is held
        self._queue, self._limits, self._idle_limit = queue, limits, idle_bytes
        self._idle: dict[int, list[tuple[int, Any]]] = {}  # by capacity, the least recently returned first
        self._idle_bytes = self._live_bytes = 0
        self._fresh = itertools.count(1 << OFFSET_BITS, 1 << OFFSET_BITS)
        self._vacant: list[int] = []
        self._lock = threading.Lock()
        self._guard = guard  # module globals are gone when the last finalisers run

    def allocate(self, nbytes: int) -> OpenCLBuffer:
        guard.check()
        limits, capacity = self._limits, self._capacity(nbytes)
        with self._lock:
            self._take_back()
            if nbytes > limits.allocation_bytes or self._live_bytes + capacity > limits.memory_bytes:
                raise self._refusal(nbytes, f"one array can have {limits.allocation_bytes}")
            address, handle = self._reuse(capacity) if capacity in self._idle else self._create(capacity, nbytes)
            self._live_bytes += capacity
        return OpenCLBuffer(address, nbytes, handle, self)

    def tidy(self) -> None:
        if not self._guard.forked and self._lock.acquire(blocking=False):
            try:
                self._take_back()
            finally:
                self._lock.release()

    def _capacity(self, nbytes: int) -> int:
        step = max(64, 1 << max(nbytes.bit_length() - 5, 0))
        return min(-(-max(nbytes, 1) // step) * step, self._limits.allocation_bytes)

    def _take_back(self) -> None:
        while self.returned:
            address, nbytes, handle = self.returned.popleft()
            capacity = self._capacity(nbytes)
            if handle is None:  # pyopencl may still have it
                self._live_bytes -= capacity
                self._vacant.append(address)
                continue
            self._idle[capacity] = same_size = self._idle.pop(capacity, [])
            same_size.append((address, handle))
            self._live_bytes -= capacity
            self._idle_bytes += capacity
        self._trim(self._idle_limit)

    def _trim(self, allowed: int) -> None:
        """The driver keeps a released buffer until the work on it has ended."""
        while self._idle_bytes > allowed:
            self._vacant.append(self._reuse(next(iter(self._idle)))[0])

    def _reuse(self, capacity: int) -> tuple[int, Any]:
        found = self._idle[capacity].pop()
        if not self._idle[capacity]:
            del self._idle[capacity]
        self._idle_bytes -= capacity
        return found

    def _create(self, capacity: int, nbytes: int) -> tuple[int, Any]:
        self._trim(self._limits.memory_bytes - self._live_bytes - capacity)
        try:
            handle = self._committed(capacity)
        except cl.Error:
            self._trim(0)
            try:
                self._queue.finish()
                handle = self._committed(capacity)
            except cl.Error as error:
                raise self._refusal(nbytes, str(error)) from None
        return self._vacant.pop() if self._vacant else next(self._fresh), handle

    def _committed(self, capacity: int) -> Any:
        """Drivers put allocation off until first use, and would report a failure there."""
        handle = cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, capacity)
        if capacity > 1 << 20:
            cl.enqueue_fill_buffer(self._queue, handle, b"\0\0\0\0", 0, 4)
        return handle

    def _refusal(self, nbytes: int, reason: str) -> BackendError:
        return BackendError(
            f"cannot allocate {nbytes} bytes on {self._limits.device}: {self._live_bytes} of its "
            f"{self._limits.memory_bytes} bytes of memory are in use, and {reason}. Use fewer or smaller arrays."
        )

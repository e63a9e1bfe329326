"""Device memory from a pool whose allocations and frees are ordered with the work on a stream."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

from ka.abi.contract import Allocation, Limits
from ka.errors import BackendError
from ka_cuda.driver import OUT_OF_MEMORY, PrimaryContext, checked, cu
from ka_cuda.ordering import CudaTimeline, EveryStream

_GRAIN = 256  # an atomic on a byte updates the whole word round it
_MAX_IDLE_BITS = 23
# How many blocks of each size class to keep. A gradient saves small arrays by the hundred, and frees them together.
_MAX_IDLE_BLOCKS = [max(16, min(1024, 8 << 20 >> bits)) for bits in range(_MAX_IDLE_BITS + 1)]


def _size_class(nbytes: int) -> int:
    return (max(nbytes, _GRAIN) - 1).bit_length()


class DeviceMemory(Allocation):
    __slots__ = ()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            if self.shared:
                self.handle.lent.append((self.address, self.nbytes))
            else:
                self.handle.give_back(self.address, self.nbytes)


class CudaPool:
    def __init__(self, context: PrimaryContext, index: int, limits: Limits, stream: Any, is_ordered: bool) -> None:
        """A device that has no pools is not `is_ordered`, and waits for its work at each free."""
        self._context, self._limits, self._stream = context, limits, stream
        self._pool = None
        self.lent: list[tuple[int, int]] = []  # dropped, but another library's streams may still be using them
        # Small blocks are reused without a call to the driver. Lists are safe in threads and finalisers.
        self._idle: list[list[int]] = [[] for _ in range(_MAX_IDLE_BITS + 1)]
        if is_ordered:
            properties = cu.CUmemPoolProps()
            properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            properties.location.id = index
            self._pool = checked(cu.cuMemPoolCreate(properties), "create a memory pool")
            # By default a pool gives all its idle memory back at each wait. Half is left for other libraries.
            threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            kept = cu.cuuint64_t(limits.memory_bytes // 2)
            checked(cu.cuMemPoolSetAttribute(self._pool, threshold, kept), "set up a memory pool")

    def allocate(self, nbytes: int) -> Allocation:
        if nbytes > self._limits.allocation_bytes:
            raise self._refusal(nbytes)
        if self.lent:
            self._recall()
        if (bits := _size_class(nbytes)) <= _MAX_IDLE_BITS:
            self._context.guard.check()
            try:
                return DeviceMemory(self._idle[bits].pop(), nbytes, self)
            except IndexError:
                pass
        size = 1 << bits if bits <= _MAX_IDLE_BITS else -(-nbytes // _GRAIN) * _GRAIN
        with self._context:
            answer = self._request(size)
            if answer[0] == OUT_OF_MEMORY:
                self.trim()
                answer = self._request(size)
        if answer[0] == OUT_OF_MEMORY:
            raise self._refusal(nbytes)
        return DeviceMemory(int(checked(answer, f"allocate {nbytes} bytes")), nbytes, self)

    def _recall(self) -> None:
        blocks = []
        with suppress(IndexError):
            while True:
                blocks.append(self.lent.pop())
        CudaTimeline(self._context, self._stream).follow(EveryStream(self._context).mark())
        for block in blocks:
            self.give_back(*block)

    def _request(self, size: int) -> Any:
        if self._pool is None:
            return cu.cuMemAlloc(size)
        return cu.cuMemAllocFromPoolAsync(size, self._pool, self._stream)

    def trim(self) -> None:
        """Give all idle memory back to the driver."""
        for addresses in self._idle:
            with suppress(IndexError):
                while True:
                    self._free(addresses.pop())
        with self._context:
            cu.cuStreamSynchronize(self._stream)
            if self._pool is not None:
                cu.cuMemPoolTrimTo(self._pool, 0)

    def give_back(self, address: int, nbytes: int) -> None:
        """Runs in a finaliser, so it takes no lock."""
        bits = _size_class(nbytes)
        if bits <= _MAX_IDLE_BITS and len(self._idle[bits]) < _MAX_IDLE_BLOCKS[bits]:
            self._idle[bits].append(address)
        else:
            self._free(address)

    def _free(self, address: int) -> None:
        """A failure will show in the next call that can raise."""
        if self._context.guard.forked or cu.cuCtxPushCurrent(self._context.handle)[0]:
            return
        if self._pool is None:
            cu.cuStreamSynchronize(self._stream)
            cu.cuMemFree(address)
        else:
            cu.cuMemFreeAsync(address, self._stream)
        cu.cuCtxPopCurrent()

    def _refusal(self, nbytes: int) -> BackendError:
        with self._context:
            _, free, total = cu.cuMemGetInfo()
        return BackendError(
            f"cannot allocate {nbytes} bytes on {self._limits.device}: {free} of its {total} bytes of memory are "
            "free. Use fewer or smaller arrays."
        )

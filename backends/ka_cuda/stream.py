"""A CUDA stream and its report buffer."""

from __future__ import annotations

import copy
import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ka.abi import reports
from ka.abi.contract import Allocation, Marker, Stream
from ka_cuda.driver import PrimaryContext, checked, cu
from ka_cuda.native import NativeStream
from ka_cuda.ordering import CudaMarker, CudaTimeline

_NON_BLOCKING = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)


class CudaStream(CudaTimeline, Stream):
    """An item that reports also raises a flag in host memory, so a wait that finds it down copies nothing.

    The flag's address is kept in one more word, after the report buffer.
    """

    def __init__(self, context: PrimaryContext, handle: Any) -> None:
        super().__init__(context, handle)
        self.lock = threading.RLock()  # no launch may come between reading the reports and zeroing them
        self.timer: tuple[Any, Any] | None = None  # events for a launch to record round its kernel
        action = "allocate a stream's report buffer"
        with context:
            host = int(checked(cu.cuMemHostAlloc(8, cu.CU_MEMHOSTALLOC_DEVICEMAP), action))
            mapped = int(checked(cu.cuMemHostGetDevicePointer(host, 0), action))
            self.reports = int(checked(cu.cuMemAlloc(8 * reports.REPORT_WORDS + 8), action))
            # On a stream that CUDA orders with the legacy one, reading would wait for that one's later kernels.
            self._reader = checked(cu.cuStreamCreate(_NON_BLOCKING), action) if int(handle) else handle
        self.for_entries = NativeStream(int(handle), self.reports)  # its gate does what the lock does
        self.entry_word = self.for_entries.address
        self._flag = ctypes.c_uint32.from_address(host)
        self._flag.value = 0
        self._buffer = Allocation(self.reports, 8 * reports.REPORT_WORDS + 8, None)
        self.clear(self._buffer, self.reports, 8 * reports.REPORT_WORDS)
        self.upload(self._buffer, self.reports + 8 * reports.REPORT_WORDS, np.array([mapped], np.uint64))

    @property
    def native(self) -> int:
        return int(self.handle)

    def timed(self, launch: Callable[[Stream], Any]) -> tuple[Any, Marker, Marker]:
        with self._context:
            start, end = CudaMarker(self._context, timed=True), CudaMarker(self._context, timed=True)
        timing = copy.copy(self)
        timing.timer, timing.entry_word = (start.handle, end.handle), 0
        return launch(timing), start, end

    def shows_reports(self) -> bool:
        return bool(self._flag.value)

    def collect(self) -> reports.Reports | None:
        if self._context.guard.forked:  # whatever is pending is the parent's
            return None
        self.wait()
        if not self._flag.value:
            return None
        with self.lock, self.for_entries.gate:
            self.wait()  # another thread may have launched meanwhile
            words = self._read_reports(reports.PRINT_RECORDS)
            if used := int(words[reports.PRINT_USED]):
                words = self._read_reports(reports.PRINT_RECORDS + min(used, reports.PRINT_WORDS))
            self._flag.value = 0
            self.clear(self._buffer, self.reports, words.nbytes)
        return reports.decode(words) if words[: reports.FAULT_RECORD].any() else None

    def _read_reports(self, count: int) -> np.ndarray[Any, Any]:
        words = np.empty(count, np.int64)
        self._fetch(words, self.reports, self._reader)
        return words

    def upload(self, target: Allocation, address: int, source: np.ndarray[Any, Any]) -> None:
        """The driver has read pageable memory when it returns, but pinned memory only when the stream gets there."""
        with self._context:
            host, action = source.ctypes.data, "copy to the device"
            if source.nbytes:
                checked(cu.cuMemcpyHtoDAsync(address, host, source.nbytes, self.handle), action)
                is_pageable = cu.cuMemHostGetFlags(host)[0]
                if not is_pageable:
                    checked(cu.cuStreamSynchronize(self.handle), action)

    def download(self, target: np.ndarray[Any, Any], source: Allocation, address: int) -> None:
        self._fetch(target, address, self.handle)

    def _fetch(self, target: np.ndarray[Any, Any], address: int, handle: Any) -> None:
        with self._context:
            action = "copy from the device"
            if target.nbytes:
                checked(cu.cuMemcpyDtoHAsync(target.ctypes.data, address, target.nbytes, handle), action)
            checked(cu.cuStreamSynchronize(handle), action)

    def start_upload(self, target: Allocation, address: int, source: np.ndarray[Any, Any]) -> None:
        with self._context:
            checked(cu.cuMemcpyHtoDAsync(address, source.ctypes.data, source.nbytes, self.handle), "copy to the device")

    def start_download(self, target: np.ndarray[Any, Any], source: Allocation, address: int) -> None:
        with self._context:
            answer = cu.cuMemcpyDtoHAsync(target.ctypes.data, address, target.nbytes, self.handle)
        checked(answer, "copy from the device")

    def copy(self, target: Allocation, to: int, source: Allocation, at: int, nbytes: int) -> None:
        with self._context:
            if nbytes:
                checked(cu.cuMemcpyDtoDAsync(to, at, nbytes, self.handle), "copy on the device")

    def clear(self, target: Allocation, address: int, nbytes: int) -> None:
        with self._context:
            if nbytes:
                checked(cu.cuMemsetD8Async(address, 0, nbytes, self.handle), "clear memory")

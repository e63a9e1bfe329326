"""An in-order command queue and its report buffer."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ka.abi import reports
from ka.abi.contract import Allocation, Marker, Stream
from ka_opencl.driver import cl, driver_call, guard
from ka_opencl.ordering import OpenCLMarker, OpenCLTimeline


class OpenCLStream(OpenCLTimeline, Stream):
    def __init__(self, context: Any) -> None:
        super().__init__(cl.CommandQueue(context))
        self._clock: Any = None  # a queue that times its commands, which slows them
        self.kernels: list[Any] | None = None  # the events of a launch that is being timed
        self.lock = threading.RLock()  # held over calls that nothing may come between
        self.may_have_reports = False
        self.reports = cl.Buffer(context, cl.mem_flags.READ_WRITE, 8 * reports.REPORT_WORDS)
        self._zero(self.reports, 0, 8 * reports.PRINT_RECORDS)
        self._prints_are_zeroed = False

    @property
    def native(self) -> Any:
        return self.queue

    def mark(self, timed: bool = False) -> Marker:
        if not timed:
            return super().mark()
        with self.lock:
            work = self.last
            with self._on_the_clock() as timing:
                mark = timing.mark()
            self.last = work  # what orders the two queues may end after the event has happened
        return mark

    def timed(self, launch: Callable[[Stream], Any]) -> tuple[Any, Marker, Marker]:
        with self._on_the_clock() as timing:
            kernels = timing.kernels = []
            scratch = launch(timing)
        return (
            scratch,
            OpenCLMarker(kernels[0], self._spin_seconds, "start"),
            OpenCLMarker(kernels[-1], self._spin_seconds),
        )

    @contextmanager
    def _on_the_clock(self) -> Iterator[OpenCLStream]:
        """This stream with the other queue, whose commands take their place in its order."""
        with self.lock, driver_call("time its work"):
            properties = cl.command_queue_properties.PROFILING_ENABLE
            self._clock = self._clock or cl.CommandQueue(self.queue.context, properties=properties)
            timing = copy.copy(self)
            timing.queue = self._clock
            timing.follow(self.mark())
            try:
                yield timing
            finally:
                self.follow(timing.mark())
                self.queue.flush()
                self.may_have_reports, self._prints_are_zeroed = timing.may_have_reports, timing._prints_are_zeroed

    def shows_reports(self) -> bool:
        return self.may_have_reports and self.is_idle()

    def expect_reports(self, prints: bool) -> None:
        """Call with the lock held, before a launch that may report."""
        self.may_have_reports = True
        if prints and not self._prints_are_zeroed:
            self._zero(self.reports, 8 * reports.PRINT_RECORDS, 8 * reports.PRINT_WORDS)
            self._prints_are_zeroed = True

    def collect(self) -> reports.Reports | None:
        if guard.forked:  # whatever is pending is the parent's
            return None
        self.wait()
        with driver_call("finish its work"), self.lock:
            if not self.may_have_reports:
                self.queue.finish()
                return None
            words = self._read_reports(reports.FAULT_RECORD)
            if words.any():
                words = self._read_reports(min(reports.PRINT_RECORDS + words[reports.PRINT_USED], reports.REPORT_WORDS))
                self._zero(self.reports, 0, words.nbytes)
            self.may_have_reports = False
        return reports.decode(words) if words.any() else None

    def _read_reports(self, count: int) -> np.ndarray[Any, Any]:
        words = np.empty(count, np.int64)
        cl.enqueue_copy(self.queue, words, self.reports)
        return words

    def upload(self, target: Allocation, address: int, source: np.ndarray[Any, Any]) -> None:
        self.wait()
        with driver_call("copy to the device"):
            if source.nbytes:
                cl.enqueue_copy(self.queue, target.handle, _buffer(source), dst_offset=address - target.address)

    def download(self, target: np.ndarray[Any, Any], source: Allocation, address: int) -> None:
        with driver_call("copy from the device"):
            if target.nbytes:
                cl.enqueue_copy(self.queue, _buffer(target), source.handle, src_offset=address - source.address)

    def start_upload(self, target: Allocation, address: int, source: np.ndarray[Any, Any]) -> Any:
        """pyopencl waits for a copy when its event is dropped, so the runtime is given that to keep."""
        with driver_call("copy to the device"):
            offset = address - target.address
            source = _buffer(source)
            self.last = cl.enqueue_copy(self.queue, target.handle, source, dst_offset=offset, is_blocking=False)
            return self.last

    def start_download(self, target: np.ndarray[Any, Any], source: Allocation, address: int) -> Any:
        with driver_call("copy from the device"):
            offset = address - source.address
            target = _buffer(target)
            self.last = cl.enqueue_copy(self.queue, target, source.handle, src_offset=offset, is_blocking=False)
            return self.last

    def copy(self, target: Allocation, to: int, source: Allocation, at: int, nbytes: int) -> None:
        with driver_call("copy on the device"):
            if nbytes:
                offsets = {"dst_offset": to - target.address, "src_offset": at - source.address}
                self.last = cl.enqueue_copy(self.queue, target.handle, source.handle, byte_count=nbytes, **offsets)

    def clear(self, target: Allocation, address: int, nbytes: int) -> None:
        with driver_call("clear memory"):
            if nbytes:
                self._zero(target.handle, address - target.address, nbytes)

    def _zero(self, buffer: Any, offset: int, nbytes: int) -> None:
        width = next(width for width in (16, 8, 4, 2, 1) if not (offset | nbytes) % width)
        self.last = cl.enqueue_fill_buffer(self.queue, buffer, bytes(width), offset, nbytes)


def _buffer(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Python's buffer protocol has no bfloat16, alone or in records."""
    return array.reshape(-1).view(np.uint8) if array.dtype.kind == "V" else array

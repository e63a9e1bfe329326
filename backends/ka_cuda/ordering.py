"""Events, and the order between ka's streams and other libraries'."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from ka.abi import waiting
from ka.abi.contract import Allocation, Marker, Stream, Timeline
from ka.errors import LaunchError
from ka.tracebacks import calling_line
from ka_cuda.driver import PrimaryContext, checked, cu

_SPIN_SECONDS = 0.02  # the driver's own wait spins too
_NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY
_UNTIMED = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
_EVERY = -1
_UNNAMED = frozenset({None, 0, 1})  # no stream, or the legacy one
_ACTION = "order its streams"


def _is_done(context: PrimaryContext, query: Callable[[Any], Any], handle: Any) -> bool:
    with context.if_needed():
        answer = query(handle)
    if answer[0] and answer[0] != _NOT_READY:
        checked(answer, "finish its work")
    return not answer[0]


def _wait(context: PrimaryContext, query: Callable[[Any], Any], block: Callable[[Any], Any], handle: Any) -> None:
    def blocking() -> None:
        with context:
            checked(block(handle), "finish its work")

    with context.if_needed():
        waiting.wait(lambda: not query(handle)[0], blocking, _SPIN_SECONDS)  # a failure shows in `blocking`


class CudaMarker(Marker):
    """Make it with the context current."""

    def __init__(self, context: PrimaryContext, timed: bool = False) -> None:
        self._context, self.handle = context, None
        self.handle = checked(cu.cuEventCreate(0 if timed else _UNTIMED), "create an event")

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing() and self.handle is not None and not self._context.guard.forked:
            cu.cuEventDestroy(self.handle)

    def is_done(self) -> bool:
        return self._context.guard.forked or _is_done(self._context, cu.cuEventQuery, self.handle)

    def wait(self) -> None:
        self._context.guard.check()
        _wait(self._context, cu.cuEventQuery, cu.cuEventSynchronize, self.handle)

    def seconds_since(self, start: Marker) -> float:
        assert isinstance(start, CudaMarker)
        with self._context:
            return float(checked(cu.cuEventElapsedTime(start.handle, self.handle), "time two events")) / 1e3


class CudaTimeline(Timeline):
    """Any CUDA stream of the context."""

    def __init__(self, context: PrimaryContext, handle: Any) -> None:
        self._context, self.handle = context, handle

    def mark(self, timed: bool = False) -> Marker:
        with self._context:
            mark = CudaMarker(self._context, timed)
            checked(cu.cuEventRecord(mark.handle, self.handle), _ACTION)
        return mark

    def follow(self, mark: Marker) -> None:
        assert isinstance(mark, CudaMarker)
        with self._context:
            checked(cu.cuStreamWaitEvent(self.handle, mark.handle, 0), _ACTION)

    def wait_for(self, other: Timeline) -> None:
        """A stream waits for what an event stood for at the call, so each thread needs only one."""
        if not isinstance(other, CudaTimeline):
            return super().wait_for(other)
        kept = self._context.per_thread
        with self._context:
            if not hasattr(kept, "marker"):
                kept.marker = CudaMarker(self._context)
            checked(cu.cuEventRecord(kept.marker.handle, other.handle), _ACTION)
            checked(cu.cuStreamWaitEvent(self.handle, kept.marker.handle, 0), _ACTION)

    def is_idle(self) -> bool:
        self._context.guard.check()
        return _is_done(self._context, cu.cuStreamQuery, self.handle)

    def wait(self) -> None:
        _wait(self._context, cu.cuStreamQuery, cu.cuStreamSynchronize, self.handle)


class EveryStream(Timeline):
    """All streams of the context. Before CUDA 12.5, only the host can wait for them or make them wait."""

    def __init__(self, context: PrimaryContext) -> None:
        self._context = context

    def _succeeds(self, function: str, mark: CudaMarker) -> bool:
        try:
            return not getattr(cu, function)(self._context.handle, mark.handle)[0]
        except (AttributeError, RuntimeError):  # the bindings, or the driver, lack it
            return False

    def mark(self, timed: bool = False) -> Marker:
        with self._context, self._context.capture_lock:
            mark = CudaMarker(self._context)  # it counts as done until it is recorded
            if not self._succeeds("cuCtxRecordEvent", mark):
                checked(cu.cuCtxSynchronize(), _ACTION)
        return mark

    def follow(self, mark: Marker) -> None:
        assert isinstance(mark, CudaMarker)
        with self._context, self._context.capture_lock:
            if not self._succeeds("cuCtxWaitEvent", mark):
                mark.wait()


def _current_streams(index: int) -> set[Any]:
    """Of the libraries that have one for each thread."""
    handles = set()
    if (torch := sys.modules.get("torch")) and hasattr(torch, "cuda") and torch.cuda.is_initialized():
        quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        handles.add(quick(index) if quick else torch.cuda.current_stream(index).cuda_stream)
    if (cupy := sys.modules.get("cupy")) and hasattr(cupy, "cuda"):
        handles.add(cupy.cuda.get_current_stream(index).ptr)
    return handles


def _refuse_capturing(context: PrimaryContext, handle: int) -> None:
    """Ordering a stream with ka's, or even asking whether an event has happened, would ruin its capture."""
    with context.if_needed():
        status, capture = cu.cuStreamIsCapturing(handle)
    if not status and int(capture):
        raise LaunchError(
            "another library is capturing a CUDA graph, which cannot hold ka's work. Launch between its graphs, or "
            "record ka's launches with backend.capture().",
            calling_line(),
        )


def foreign_streams(
    context: PrimaryContext, index: int, allocations: Sequence[Allocation], own: Stream
) -> list[Timeline]:
    """The legacy stream is left out, as CUDA orders it with all of ka's."""
    handles = _current_streams(index)
    for allocation in allocations:
        handles.add(getattr(allocation, "source", None))
    if handles <= _UNNAMED:  # as for nearly every launch on tensors
        return []
    named = handles - _UNNAMED - {_EVERY}
    for handle in named:
        _refuse_capturing(context, handle)
    if _EVERY in handles:
        return [EveryStream(context)]
    return [CudaTimeline(context, cu.CUstream(handle)) for handle in named if handle != own.native]

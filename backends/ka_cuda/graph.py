"""CUDA graphs. The runtime has the whole list of work first, so the driver's capture never spans user code."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ka.abi.contract import Stream
from ka_cuda.driver import PrimaryContext, checked, cu
from ka_cuda.stream import CudaStream

_ACTION = "build a graph"


class CudaGraph:
    def __init__(self, context: PrimaryContext, works: Sequence[Callable[[Stream], Any]], stream: CudaStream) -> None:
        self._context, self._handle = context, None
        with context:
            graph = capture(context, works, stream)
            try:
                self._handle = checked(cu.cuGraphInstantiate(graph, 0), _ACTION)
            finally:
                cu.cuGraphDestroy(graph)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing() and self._handle is not None and not self._context.guard.forked:
            cu.cuGraphExecDestroy(self._handle)  # the driver lets a replay in flight end first

    def __call__(self, stream: Stream) -> None:
        assert isinstance(stream, CudaStream)
        self._context.guard.check()
        with self._context.if_needed(), stream.lock:
            checked(cu.cuGraphLaunch(self._handle, stream.handle), "launch a graph")


def capture(context: PrimaryContext, works: Sequence[Callable[[Stream], Any]], stream: CudaStream) -> Any:
    """A graph of the works, which the caller must destroy."""
    with context, stream.lock, context.capture_lock:  # a replay already has the stream's lock
        return _capture(works, stream)


def _capture(works: Sequence[Callable[[Stream], Any]], stream: CudaStream) -> Any:
    """A stream that is not ordered with the legacy one, captured in relaxed mode, leaves other threads free."""
    stand_in = copy.copy(stream)  # with the same report buffer
    stand_in.entry_word = 0
    stand_in.handle = checked(cu.cuStreamCreate(int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)), _ACTION)
    try:
        checked(
            cu.cuStreamBeginCapture(stand_in.handle, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED), _ACTION
        )
        try:
            for work in works:
                work(stand_in)
        except BaseException:
            status, graph = cu.cuStreamEndCapture(stand_in.handle)
            if not status:
                cu.cuGraphDestroy(graph)
            raise
        return checked(cu.cuStreamEndCapture(stand_in.handle), _ACTION)
    finally:
        cu.cuStreamDestroy(stand_in.handle)

"""Hands what the runtime is about to do to the tracers of the thread that asks for it."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ka.ad.running import Job, run, stand_ins, thread, under
from ka.ad.stages import stage_of
from ka.ad.tracing import witness
from ka.ad.tracing.floats import Float, settled
from ka.ad.tracing.tracer import chain, move, open_tracers
from ka.custom_rules import warn_if_ruled
from ka.errors import DifferentiationError
from ka.launch.calls import Call
from ka.memory import geometry, overlap, transfers
from ka.memory.arrays import Array
from ka.memory.interop.foreign import as_array
from ka.memory.staging import Staged
from ka.memory.views import allocation_of, reaches, view_of
from ka.tracebacks import calling_line


def is_differentiated(array: Array) -> bool:
    return any(tracer.regions.find(array) for tracer in chain())


def _refuse_other_threads(arrays: Sequence[Array], scalars: Sequence[Any], written: Sequence[Array] = ()) -> None:
    for tracer in list(open_tracers):
        if tracer.owner not in (None, threading.get_ident()) and (
            any(map(tracer.regions.find, arrays)) or any(map(tracer.owns, scalars)) or any(map(tracer.needs, written))
        ):
            raise DifferentiationError(
                "this data is being differentiated on another thread, which cannot follow it here. Launch from the "
                "thread that called ad.grad.",
                calling_line(),
            )


def _assign_by(elementwise: Any, arrays: list[Array], *scalars: Any) -> None:
    outer, thread.assigning = thread.assigning, True
    try:
        transfers.launch_elementwise(elementwise, arrays, *scalars)
    finally:
        thread.assigning = outer


class _Observer:
    def launch(self, call: Call) -> bool:
        _refuse_other_threads(call.arrays, call.scalars, [call.arrays[n] for n in call.overload.written])
        if thread.tracer is None:
            return False
        warn_if_ruled(call.dispatcher.function)
        staged = Staged(call.arrays, call.backend, call.stream)
        job = Job(call.backend, call.stream, call.ranges, stand_ins(staged, call.arrays), call.scalars)
        run(stage_of(call.overload, call.backend.device), job)
        job.settle()
        staged.write_back(call.overload.written)
        if copied_back := [call.arrays[n] for n in call.overload.written if job.arrays[n] is not call.arrays[n]]:
            for tracer in chain():
                tracer.arguments.accessed([], copied_back)
        return True

    def assign(self, target: Array, value: Any) -> bool:
        value = settled(value)
        source = None if isinstance(value, Float | int | float) else as_array(value)
        sources = [] if source is None else [source]
        _refuse_other_threads([target, *sources], [value], [target])
        if watching := witness.current.witness:
            watching.assigned(target, source, value)
            return watching.during(partial(self.assign, target, value), is_watching=False)
        if thread.tracer is None:
            return False
        if isinstance(value, Float):
            if target.size:
                _assign_by(transfers.fill_kernel, [target], value)
            return True
        if not any(map(is_differentiated, [target, *sources])):
            for tracer in chain():
                with under(tracer.below):
                    tracer.before_access(sources, [target])
            return False
        backend = target.backend
        if source is None:
            plain = np.empty(np.shape(value), target.dtype)
            plain[...] = value
            source = backend.asarray(plain)
        elif not reaches(backend, source):
            source = move(source, backend)
        elif overlap.shares(target, source):
            source = source.copy()
        if source.dtype.kind == "c" and target.dtype.kind == "f":
            source = view_of(source, 0, source.shape, source.strides, np.dtype(f"f{source.itemsize // 2}"))
        source = view_of(
            source, 0, target.shape, geometry.broadcast_strides(source.shape, source.strides, target.shape)
        )
        if target.size:
            _assign_by(transfers.copy_kernel, [target, source])
        return True

    def expose(self, array: Array) -> None:
        _refuse_other_threads([array], [])
        if array.dtype.kind in "fc" and is_differentiated(array):
            raise DifferentiationError(
                "reading differentiated data on the host (by .numpy(), .item(), float(), np.asarray or another "
                "library) would lose its derivative. Keep it in ka.Arrays and use ka.array's functions, or read "
                "ad.stop_gradient(array).",
                calling_line(),
            )
        for tracer in chain():
            tracer.arguments.accessed([array], [])
        if array.backend.device.is_host or allocation_of(array).shared:  # what is handed out can be written through
            elsewhere = [tracer for tracer in open_tracers if tracer.owner not in (None, threading.get_ident())]
            for tracer in chain():
                with under(tracer.below):
                    tracer.before_exposure(array)
            for tracer in elsewhere:
                with under(None):
                    tracer.before_exposure(array)

    def replay(self) -> None:
        if thread.tracer:
            raise DifferentiationError(
                "a graph cannot be launched inside a function that is being differentiated, as its work is not "
                "followed. Launch its kernels directly."
            )


OBSERVER = _Observer()

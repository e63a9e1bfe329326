"""The routines of `ka.abi.routines` by NumPy's BLAS and LAPACK and SciPy's FFT."""

from __future__ import annotations

import ctypes
import math
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from ka.abi.contract import Allocation, Device, Stream
from ka.abi.routines import RoutineCall, RoutineExecutable
from ka.device.host_linalg import decomposition

TRANSFORMS = ("c2c", "r2c", "c2r", "dct", "dst")
_BASE = 16  # NumPy takes a null pointer to mean "allocate"
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize // 2)).from_address(_BASE))  # any view of it costs half a µs
_ELEMENTS_PER_WORKER = 1 << 16
_NORMS = {True: ("backward", "ortho", "forward"), False: ("forward", "ortho", "backward")}  # by direction and power


def host_threads(device: Device) -> int:
    """The most threads that a host device will use."""
    cores = device.limits.compute_units
    return min(cores, int(os.environ.get("NUMBA_NUM_THREADS") or cores))


@cache
def _scipy() -> Any:
    try:
        import scipy.fft
    except ImportError:
        return None
    return scipy.fft


def _extension() -> Any:
    """SciPy's own extension can write where it is told, which its public functions cannot."""
    return getattr(getattr(_scipy(), "_pocketfft", None), "pypocketfft", None)


def has_routine(name: str) -> bool:
    return name not in ("dct", "dst") or _scipy() is not None


def _in_place_transform(call: RoutineCall, workers: int) -> Callable[..., Any] | None:
    if not (extension := _extension()):
        return None
    function = getattr(extension, call.name)
    match call.name, call.options:
        case "c2c", (axes, is_forward, power):
            before = axes, is_forward, power
        case "r2c", (axes, power):
            before = axes, True, power
        case "c2r", (axes, power):
            length = call.operands[1].shape[axes[-1]]
            return lambda x, out: function(x, axes, length, False, power, out, workers)
        case _, (kind, axis, power):
            before = kind, (axis,), power
    return lambda x, out: function(x, *before, out, workers)


def _copying_transform(call: RoutineCall, workers: int) -> Callable[..., Any]:
    library, more = (scipy, {"workers": workers}) if (scipy := _scipy()) else (np.fft, {})
    match call.name, call.options:
        case "c2c", (axes, is_forward, power):
            function = partial(library.fftn if is_forward else library.ifftn, axes=axes, norm=_NORMS[is_forward][power])
        case "r2c", (axes, power):
            function = partial(library.rfftn, axes=axes, norm=_NORMS[True][power])
        case "c2r", (axes, power):
            lengths = [call.operands[1].shape[axis] for axis in axes]
            function = partial(library.irfftn, s=lengths, axes=axes, norm=_NORMS[False][power])
        case name, (kind, axis, power):
            function = partial(getattr(library, name), type=kind, axis=axis, norm=_NORMS[True][power])
    return np.errstate(all="ignore")(lambda x, out: np.copyto(out, function(x, **more)))


def transform_function(call: RoutineCall, workers: int) -> Callable[..., Any]:
    """Of the input and the output. They may be cut along the axes that it does not transform."""
    return _in_place_transform(call, workers) or _copying_transform(call, workers)


def views_at(call: RoutineCall, addresses: Sequence[int]) -> list[Any]:
    places = zip(call.operands, addresses)
    return [np.ndarray(shape, dtype, _MEMORY, at - _BASE, steps) for (shape, steps, dtype), at in places]


def _function(call: RoutineCall, device: Device) -> Callable[..., Any]:
    """Of the operands as NumPy's arrays."""
    if call.name == "gemm":
        return np.errstate(all="ignore")(np.matmul)
    if call.name not in TRANSFORMS:
        return decomposition(call)
    workers = min(host_threads(device), math.prod(call.operands[0].shape) // _ELEMENTS_PER_WORKER)
    return transform_function(call, max(workers, 1))


class HostRoutine(RoutineExecutable):
    fits_graph = False

    def __init__(self, call: RoutineCall, device: Device) -> None:
        super().__init__(call)
        self._function, self._is_host = _function(call, device), device.is_host

    def run(self, addresses: Sequence[int], allocations: Sequence[Allocation], stream: Stream) -> None:
        if self._is_host:
            self._function(*views_at(self.call, addresses))
        else:
            self._run_on_copies(list(zip(allocations, addresses)), stream)

    def _run_on_copies(self, places: Sequence[tuple[Allocation, int]], stream: Stream) -> None:
        """Of operands in C order."""
        copies, inputs = [np.empty(shape, dtype) for shape, _, dtype in self.call.operands], self.call.inputs
        for copy, place in zip(copies[:inputs], places):
            stream.download(copy, *place)
        self._function(*copies)
        for copy, place in zip(copies[inputs:], places[inputs:]):
            stream.upload(*place, copy)

"""Large Fourier and cosine transforms by SciPy, in slabs on ka's own threads, whose spinning would hold up SciPy's."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ka.abi.contract import Allocation, Stream
from ka.abi.routines import RoutineCall, RoutineExecutable
from ka.device.host_routines import TRANSFORMS, transform_function, views_at
from ka_cpu.binary import RECORD_BYTES
from ka_cpu.runtime import numba_pool
from ka_cpu.runtime.scheduler import scheduler
from ka_cpu.runtime.structs import KernelWords

_WORD = ctypes.c_int64
_RUN = ctypes.CFUNCTYPE(None, _WORD, ctypes.POINTER(_WORD), _WORD, _WORD, _WORD)
_SLAB_ELEMENTS = 1 << 16  # fewer are not worth a turn with the GIL
_SECONDS_PER_ELEMENT = 4e-9


def load(call: RoutineCall, threads: int) -> RoutineExecutable | None:
    shape = call.operands[0].shape
    slabs = min(threads, math.prod(shape) // _SLAB_ELEMENTS)
    if call.name not in TRANSFORMS or slabs < 2 or sum(extent > 1 for extent in shape) < 2:
        return None
    return _SlabTransform(call, slabs)


class _SlabTransform(RoutineExecutable):
    """If it has no other axis to cut, the first of its own is transformed apart from the rest."""

    fits_graph = False

    def __init__(self, call: RoutineCall, slabs: int) -> None:
        super().__init__(call)
        name, options, shape = call.name, call.options, call.operands[0].shape
        axes = options[1:2] if name in ("dct", "dst") else options[0]
        parts = [(name, options, axes)]
        if len(axes) > 1 and all(extent < slabs for axis, extent in enumerate(shape) if axis not in axes):
            is_forward = options[1] if name == "c2c" else name == "r2c"
            parts = [(name, (axes[1:], *options[1:]), axes[1:]), ("c2c", (axes[:1], is_forward, options[-1]), axes[:1])]
        self._slabs, self._passes = slabs, list[tuple[Callable[..., Any], int]]()
        for part, own, transformed in parts[::-1] if name == "c2r" else parts:
            free = [axis for axis in range(len(shape)) if axis not in transformed]
            cut = max(free, key=lambda axis: min(shape[axis], 4 * slabs))
            self._passes.append((transform_function(call._replace(name=part, options=own), 1), cut))

    def run(self, addresses: Sequence[int], allocations: Sequence[Allocation], stream: Stream) -> None:
        source, target = views_at(self.call, addresses)
        between = [
            np.empty(source.shape, source.dtype) if self.call.name == "c2r" else target for _ in self._passes[1:]
        ]
        for (function, axis), x, out in zip(self._passes, [source, *between], [*between, target]):
            count = min(self._slabs, x.shape[axis])
            ends = [x.shape[axis] * n // count for n in range(count + 1)]
            slabs = [(*[slice(None)] * axis, slice(*pair)) for pair in zip(ends, ends[1:])]
            _share([partial(function, x[slab], out[slab]) for slab in slabs], x.size * _SECONDS_PER_ELEMENT)


def _share(works: Sequence[Callable[[], Any]], seconds: float) -> None:
    """Each work must let go of the GIL."""
    outcomes: list[BaseException | None] = []

    def run(_block: int, box: Any, *_: int) -> None:
        try:
            works[box[0]]()
            outcomes.append(None)
        except BaseException as error:
            outcomes.append(error)

    kernel, entry, count = (_WORD * KernelWords.WORDS)(), _RUN(run), len(works)
    kernel[KernelWords.RUN], kernel[KernelWords.RANK] = ctypes.cast(entry, ctypes.c_void_p).value or 0, 1
    with scheduler:
        threads = numba_pool.thread_count() if scheduler.request_threads(seconds) else 1
        scheduler.reserve(threads, RECORD_BYTES)
        scheduler.driver.run_phase(kernel, (_WORD * 6)(count, 0, 1, 1, count, count), 0, 0, count, threads, 0)
    for error in filter(None, outcomes):
        raise error
    if len(outcomes) < count:  # it came as a thread entered `run`, where ctypes drops it
        raise KeyboardInterrupt

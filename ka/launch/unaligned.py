"""Launches on numbers that do not lie on multiples of their size, as the fields of packed records do not.

No device has atomics on those, and a GPU cannot even load them. So the kernel runs on aligned stand-ins, which are
filled and emptied on the device itself. This happens beneath every recorder, so that derivatives need not know of it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ka.device.commands import HostCall
from ka.device.queues import Queue
from ka.errors import LaunchError
from ka.fields import alignment
from ka.language import global_id, unroll
from ka.launch.dispatch import kernel, resolve_call
from ka.launch.record import Launch, enqueue
from ka.memory import geometry, overlap
from ka.memory.arrays import Array
from ka.memory.backends import Backend
from ka.memory.views import address_of, allocation_of, array_at, as_numpy, is_unaligned, span_of, view_of


@kernel(boundscheck=False)
def realign(target: Any, source: Any) -> None:
    index: Any = ()
    rest = global_id()
    for extent in unroll(target.shape[:0:-1]):
        index = (rest % extent, *index)
        rest //= extent
    target[(rest, *index)] = source[(rest, *index)]


def enqueue_aligned(launch: Launch) -> None:
    overload, backend, arrays = launch.overload, launch.backend, list(launch.arrays)
    used = sorted({*overload.reads, *overload.writes})
    sets = [[used[n] for n in members] for members in overlap.find([arrays[n] for n in used], range(len(used)))]
    moved = []
    for members in sets + [[n] for n in sorted(set(used).difference(*sets))]:
        if any(is_unaligned(arrays[n]) for n in members):
            names = [overload.kernel.arrays[n].name for n in members]
            for n, stand_in in zip(members, _stand_ins(backend, [arrays[n] for n in members], names)):
                _copy(launch.queue, stand_in, arrays[n])
                arrays[n] = stand_in
            moved += members
    for n in set(range(len(arrays))).difference(used):  # only their shapes are read
        if is_unaligned(array := arrays[n]):
            shift = -address_of(array) % alignment(array.dtype)
            arrays[n] = view_of(array, shift, array.shape, geometry.c_strides(array.shape, array.itemsize))
    enqueue(launch._replace(arrays=arrays))
    for n in moved:
        if n in overload.writes:
            _copy(launch.queue, launch.arrays[n], arrays[n])


def _distinct(array: Array) -> geometry.Ints:
    return tuple([extent if stride else min(extent, 1) for extent, stride in zip(array.shape, array.strides)])


def _stand_ins(backend: Backend, arrays: Sequence[Array], names: Sequence[str]) -> list[Array]:
    """Aligned arrays that overlap as these do. Axes that were contiguous stay so."""
    first = arrays[0]
    is_one = len({(address_of(array), array.shape, array.strides, array.dtype) for array in arrays}) == 1
    if is_one and not overlap.overlaps_itself(view_of(first, 0, _distinct(first), first.strides)):
        dense = backend.empty(_distinct(first), first.dtype)
        strides = tuple([new if old else 0 for new, old in zip(dense.strides, first.strides)])
        return [view_of(dense, 0, first.shape, strides)] * len(arrays)
    low, high = min(span_of(array)[0] for array in arrays), max(span_of(array)[1] for array in arrays)
    steps = sorted({abs(s) for array in arrays for n, s in zip(array.shape, array.strides) if n > 1 and s})
    for period in [*[math.gcd(*steps[n:]) for n in range(len(steps))], high - low]:
        if all(_keeps_within(array, low, period) for array in arrays):
            padded = -(-period // 8) * 8 if any(period % alignment(array.dtype) for array in arrays) else period
            buffer = backend.empty(((high - low) // period + 1) * padded, np.uint8)
            return [_stretched(array, buffer, low, period, padded) for array in arrays]
    raise LaunchError(
        f"{' and '.join(names)} are not aligned, and overlap in a way that an aligned copy cannot keep. Pass copies "
        "of them, or make the dtype with align=True."
    )


def _keeps_within(array: Array, low: int, period: int) -> bool:
    """Whether it is aligned within each stretch of `period` bytes from `low`, and no element lies across two."""
    inner = [(n, s) for n, s in zip(array.shape, array.strides) if n > 1 and s % period]
    phase = (address_of(array) - low) % period
    start, end = geometry.span(phase, tuple(n for n, _ in inner), tuple(s for _, s in inner), array.itemsize)
    return start >= 0 and end <= period and not math.gcd(phase, *[s for _, s in inner]) % alignment(array.dtype)


def _stretched(array: Array, buffer: Array, low: int, period: int, padded: int) -> Array:
    count, phase = divmod(address_of(array) - low, period)
    strides = tuple([stride if stride % period else stride // period * padded for stride in array.strides])
    return view_of(buffer, count * padded + phase, array.shape, strides, array.dtype)


def _copy(queue: Queue, target: Array, source: Array) -> None:
    backend, shape, size = target.backend, _distinct(source), source.itemsize
    if not source.size:
        return
    if overlap.overlaps_itself(view_of(source, 0, shape, source.strides)) and not backend.device.is_host:
        axis = next(n for n, extent in enumerate(shape) if extent > 1)  # no launch may write windows that overlap
        for n in range(shape[axis]):
            key = (*[slice(None)] * axis, slice(n, n + 1))
            _copy(queue, target[key], source[key])
        return
    if backend.device.is_host:
        to, at = (as_numpy(view_of(array, 0, shape, array.strides)) for array in (target, source))
        queue.submit(HostCall(lambda stream: _copy_on_host(to, at), [allocation_of(target), allocation_of(source)]))
        return
    shape, layouts = geometry.merge_axes(shape, [target.strides, source.strides])
    word = math.gcd(size, 4, address_of(target), address_of(source), *layouts[0], *layouts[1])
    shape, layouts = geometry.merge_axes((*shape, size // word), [(*strides, word) for strides in layouts])
    words = [
        array_at(backend, allocation_of(array), address_of(array), shape, strides, np.dtype(f"u{word}"))
        for array, strides in zip((target, source), layouts)
    ]
    enqueue(resolve_call(realign, tuple(words), {"ndrange": math.prod(shape)}).launch._replace(queue=queue))


def _copy_on_host(target: Any, source: Any) -> None:
    """NumPy is slow along a short last axis, so contiguous ones go into the element."""
    while target.ndim > 1 and target.strides[-1] == source.strides[-1] == target.itemsize:
        whole = np.dtype((np.void, target.itemsize * target.shape[-1]))
        target, source = target.view(whole)[..., 0], source.view(whole)[..., 0]
    target[...] = source

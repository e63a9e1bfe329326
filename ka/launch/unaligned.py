"""Launches on numbers that do not lie on multiples of their size, as the fields of packed records do not.

Another form of the kernel takes them: with strides in bytes on the CPU, and as smaller words on a GPU. An atomic needs
an aligned number, so an array with atomics gets a stand-in, which is filled and emptied on the device itself. All this
happens beneath every recorder, so that derivatives need not know of it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ka import cache
from ka.device.commands import HostCall
from ka.device.queues import Queue
from ka.errors import LaunchError
from ka.fields import alignment
from ka.language import global_id, unroll
from ka.launch.dispatch import kernel, resolve_call
from ka.launch.overloads import Overload
from ka.launch.record import Launch, enqueue
from ka.memory import geometry, overlap
from ka.memory.arrays import Array
from ka.memory.backends import Backend
from ka.memory.views import address_of, allocation_of, array_at, as_numpy, is_unaligned, span_of, view_of

if TYPE_CHECKING:
    from ka.ir import Kernel

_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4)}


@kernel(boundscheck=False)
def realign(target: Any, source: Any) -> None:
    index: Any = ()
    rest = global_id()
    for extent in unroll(target.shape[:0:-1]):
        index = (rest % extent, *index)
        rest //= extent
    target[(rest, *index)] = source[(rest, *index)]


def enqueue_aligned(launch: Launch) -> None:
    overload, arrays = launch.overload, list(launch.arrays)
    used, atomic = overload.remembered("atomic arrays", partial(_accessed, overload))
    unaligned = [n for n, array in enumerate(arrays) if is_unaligned(array)]
    moved = [] if atomic.isdisjoint(unaligned) else _move(launch, arrays, used, atomic.intersection(unaligned))
    if rest := [n for n in unaligned if n not in moved]:
        in_bytes = overload.backend.device.takes_unaligned
        sizes = {n: 1 if in_bytes else _word_size(arrays[n]) for n in rest}
        overload = _form(overload, sizes)
        for n, size in sizes.items():
            shape, strides = arrays[n].shape, arrays[n].strides
            layout = (shape, strides) if in_bytes else ((*shape, arrays[n].itemsize // size), (*strides, size))
            arrays[n] = view_of(arrays[n], 0, *layout, _UNSIGNED[size])
    enqueue(launch._replace(overload=overload, arrays=arrays))
    for n in moved:
        if n in overload.writes:
            _copy(launch.queue, launch.arrays[n], arrays[n])


def direct_form(launch: Launch) -> Overload | None:
    """The code that takes these arrays just as they are, if there is any."""
    overload, unaligned = launch.overload, [n for n, array in enumerate(launch.arrays) if is_unaligned(array)]
    _, atomic = overload.remembered("atomic arrays", partial(_accessed, overload))
    is_possible = overload.backend.device.takes_unaligned and atomic.isdisjoint(unaligned)
    return _form(overload, dict.fromkeys(unaligned, 1)) if is_possible else None


def _accessed(overload: Overload) -> tuple[list[int], set[int]]:
    """The positions of the arrays that it uses, and of those that it has atomics on."""
    prepared = overload.prepared()
    atomic = {op.memory for op in prepared.body.walk() if op.name == "atomic"}
    return sorted({*overload.reads, *overload.writes}), {n for n, each in enumerate(prepared.arrays) if each in atomic}


def _word_size(array: Array) -> int:
    return math.gcd(array.itemsize, address_of(array), *[s for n, s in zip(array.shape, array.strides) if n > 1])


def _form(overload: Overload, sizes: dict[int, int]) -> Overload:
    """`sizes` has the bytes in a word of each array that is not aligned."""

    def make_kernel() -> Kernel:
        from ka.compiler.passes.unaligned import split_words, with_byte_strides

        if overload.backend.device.takes_unaligned:
            return with_byte_strides(overload.prepared(), list(sizes))
        return split_words(overload.prepared(), sizes)

    def make() -> Overload:
        digest = cache.digest(overload.digest, f"unaligned {sizes}")
        made = _PreparedOverload(overload.backend, digest, make_kernel, overload.writes, overload.root)
        made.is_ordered = True  # as it comes after that step
        return made

    return overload.remembered(("unaligned", *sizes.items()), make)


class _PreparedOverload(Overload):
    def prepared(self) -> Kernel:
        return self.kernel


def _move(launch: Launch, arrays: list[Array], used: list[int], wanted: set[int]) -> list[int]:
    """Put stand-ins in `arrays` for those `wanted` and all that overlap them, and say which those are."""
    sets = [[used[n] for n in members] for members in overlap.find([arrays[n] for n in used], range(len(used)))]
    moved = []
    for members in sets + [[n] for n in sorted(wanted.difference(*sets))]:
        if not wanted.isdisjoint(members):
            names = [launch.overload.kernel.arrays[n].name for n in members]
            for n, stand_in in zip(members, _stand_ins(launch.backend, [arrays[n] for n in members], names)):
                _copy(launch.queue, stand_in, arrays[n])
                arrays[n] = stand_in
            moved += members
    return moved


def _stand_ins(backend: Backend, arrays: Sequence[Array], names: Sequence[str]) -> list[Array]:
    """Aligned arrays that overlap as these do. Axes that were contiguous stay so."""
    first = arrays[0]
    is_one = len({(address_of(array), array.shape, array.strides, array.dtype) for array in arrays}) == 1
    distinct = geometry.distinct(first.shape, first.strides)
    if is_one and not overlap.overlaps_itself(view_of(first, 0, distinct, first.strides)):
        dense = backend.empty(distinct, first.dtype)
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
    backend, shape, size = target.backend, geometry.distinct(source.shape, source.strides), source.itemsize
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
        array_at(backend, allocation_of(array), address_of(array), shape, strides, _UNSIGNED[word])
        for array, strides in zip((target, source), layouts)
    ]
    enqueue(resolve_call(realign, tuple(words), {"ndrange": math.prod(shape)}).launch._replace(queue=queue))


def _copy_on_host(target: Any, source: Any) -> None:
    """NumPy is slow along a short last axis, so contiguous ones go into the element."""
    while target.ndim > 1 and target.strides[-1] == source.strides[-1] == target.itemsize:
        whole = np.dtype((np.void, target.itemsize * target.shape[-1]))
        target, source = target.view(whole)[..., 0], source.view(whole)[..., 0]
    target[...] = source

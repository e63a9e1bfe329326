"""Temporaries share one allocation, in which those that are never live together take the same bytes."""

from __future__ import annotations

from bisect import bisect
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

from ka.abi.contract import Allocation
from ka.device.queues import Queue
from ka.program.record import BufferView, Entry, LaunchEntry, ProgramBuffer, Record

ALIGNMENT = 256  # no less than any backend gives an array
_KEPT_SHARE = 32  # of a device's memory
_KEPT_HOST_BYTES = 1 << 20


def views_of(entry: Entry) -> Sequence[BufferView]:
    """With those that a launch is given and never touches."""
    return entry.views if isinstance(entry, LaunchEntry) else (*entry.reads, *entry.writes)


class Lifetimes(NamedTuple):
    """By the position of an entry: the temporaries that it is the first to use, and the last."""

    starts: dict[int, list[ProgramBuffer]]
    ends: dict[int, list[ProgramBuffer]]


def lifetimes(record: Record) -> Lifetimes:
    found, seen = Lifetimes({}, {}), {*record.inputs, *record.outputs}
    last: dict[ProgramBuffer, int] = {}
    for position, entry in enumerate(record.entries):
        for view in views_of(entry):
            if view.buffer not in seen:
                if view.buffer not in last:
                    found.starts.setdefault(position, []).append(view.buffer)
                last[view.buffer] = position
    for buffer, position in last.items():
        found.ends.setdefault(position, []).append(buffer)
    return found


def assign_offsets(lives: Lifetimes) -> tuple[dict[ProgramBuffer, int], int]:
    """Each temporary's offset, and the arena's size. Each takes the smallest hole that it fits."""
    offsets: dict[ProgramBuffer, int] = {}
    holes: list[tuple[int, int]] = []  # the start and the stop of each, in order
    top = 0
    for position in sorted({*lives.starts, *lives.ends}):
        for buffer in sorted(lives.starts.get(position, ()), key=_size, reverse=True):
            size = _size(buffer)
            fitting = [(stop - start, n) for n, (start, stop) in enumerate(holes) if stop - start >= size]
            if fitting:
                n = min(fitting)[1]
                start, stop = holes[n]
                holes[n : n + 1] = [(start + size, stop)] if start + size < stop else []
            else:
                start = holes.pop()[0] if holes and holes[-1][1] == top else top
                top = start + size
            offsets[buffer] = start
        for buffer in lives.ends.get(position, ()):
            start, stop = offsets[buffer], offsets[buffer] + _size(buffer)
            n = bisect(holes, (start, stop))
            if n < len(holes) and holes[n][0] == stop:
                stop = holes.pop(n)[1]
            if n and holes[n - 1][1] == start:
                n -= 1
                start = holes.pop(n)[0]
            holes.insert(n, (start, stop))
    return offsets, top


def _size(buffer: ProgramBuffer) -> int:
    return -(-max(buffer.nbytes, 1) // ALIGNMENT) * ALIGNMENT


class ArenaPool:
    """One queue's idle arena. All replays on the queue share it, as they run in order, and it goes with the last.

    An arena that stays put spares a GPU's graph its updates. A large one is left to the device's own pool.
    """

    def __init__(self, queue: Queue) -> None:
        device = queue.owner.device
        self._allocate = queue.owner.allocate
        self._kept_bytes = _KEPT_HOST_BYTES if device.is_host else device.limits.memory_bytes // _KEPT_SHARE
        self._idle: deque[Allocation] = deque(maxlen=1)

    def take(self, nbytes: int) -> Allocation:
        """No other thread gets it until it is given back."""
        try:
            if nbytes <= self._kept_bytes and (arena := self._idle.pop()).nbytes >= nbytes:
                return arena
            arena = None  # type: ignore[assignment]  # its memory may serve the larger one
        except IndexError:
            pass
        return self._allocate(nbytes)

    def give_back(self, arena: Allocation) -> None:
        """Once all work on it is in the queue."""
        if arena.nbytes <= self._kept_bytes:
            self._idle.append(arena)


_pools: WeakValueDictionary[Queue, ArenaPool] = WeakValueDictionary()


def pool_of(queue: Queue) -> ArenaPool:
    return _pools.setdefault(queue, ArenaPool(queue))

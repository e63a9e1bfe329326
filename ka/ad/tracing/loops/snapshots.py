"""What a loop's buffers held before some of its steps. A buffer is copied when it is first about to be overwritten.

Note [Open snapshots]
Nothing says what later steps will read. So a snapshot starts with every buffer, and drops those that are overwritten
in full before they are read. When it has no more steps to serve it is closed, and drops those that were never read.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np

from ka.abi.contract import Allocation
from ka.ad.tracing.regions import ActiveRegion
from ka.ad.tracing.saving import compact_copy
from ka.dtypes import BYTE, category
from ka.memory.arrays import Array
from ka.memory.backends import Backend
from ka.memory.views import allocation_of, array_at


def steps_to_next_snapshot(steps: int, snapshots: int) -> int:
    """Griewank's binomial rule: the fewest recomputations to reverse `steps` with `snapshots`, the current included."""
    repeats = 1
    while math.comb(snapshots + repeats, snapshots) < steps:
        repeats += 1
    before = math.comb(snapshots + repeats - 1, snapshots)
    return max(1, min(before, steps - math.comb(snapshots + repeats - 2, snapshots - 1)))


def schedule(start: int, last: int, free: int) -> Iterator[int]:
    """The steps before which to take up to `free` snapshots, on the way from one at `start` to step `last`."""
    for left in range(free, 0, -1):
        start += steps_to_next_snapshot(last + 1 - start, left + 1)
        if start >= last:
            return
        yield start


def default_room(steps: int) -> int:
    return math.isqrt(2 * steps) + 1


def copy_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """As which memory of this type is copied. Only floats need to be known as such."""
    return dtype if category(dtype) == "f" else np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else BYTE


def whole(backend: Backend, allocation: Allocation, dtype: np.dtype[Any]) -> Array:
    dtype = BYTE if allocation.nbytes % dtype.itemsize or allocation.address % dtype.itemsize else dtype
    size = dtype.itemsize
    return array_at(backend, allocation, allocation.address, (allocation.nbytes // size,), (size,), dtype)


class SavedContents:
    """A buffer's at one time, for all the snapshots from step `since` until it changed."""

    __slots__ = ("__weakref__", "allocation", "is_private", "since")

    def __init__(self, allocation: Allocation, since: int, is_private: bool = False) -> None:
        self.allocation, self.since, self.is_private = allocation, since, is_private

    def replace(self, copy: Array) -> None:
        self.allocation, self.is_private = allocation_of(copy), True


class Snapshot:
    def __init__(self, step: int, contents: dict[int, SavedContents]) -> None:
        self.step, self.contents = step, contents
        self.needed: set[int] = set()

    def close(self) -> None:
        self.contents = {number: each for number, each in self.contents.items() if number in self.needed}
        self.needed = set()


class LoopBuffer:
    """Memory that is there between two steps."""

    __slots__ = ("backend", "dtype", "number", "uncopied", "undecided")

    def __init__(self, number: int, backend: Backend, dtype: np.dtype[Any]) -> None:
        self.number, self.backend, self.dtype = number, backend, dtype
        self.uncopied: ref[SavedContents] | None = None
        self.undecided: list[Snapshot] = []

    def contents(self) -> SavedContents | None:
        """Those that still lie in the buffer itself."""
        return self.uncopied() if self.uncopied else None

    def hold(self, allocation: Allocation, snapshot: Snapshot) -> None:
        contents = self.contents() or SavedContents(allocation, snapshot.step)
        snapshot.contents[self.number], self.uncopied = contents, ref(contents)
        self.undecided.append(snapshot)

    def decide(self, is_needed: bool) -> None:
        for snapshot in self.undecided:
            if not is_needed:
                snapshot.contents.pop(self.number, None)
            elif self.number in snapshot.contents:
                snapshot.needed.add(self.number)
        self.undecided = []

    def save(self) -> None:
        if contents := self.contents():
            contents.replace(compact_copy(whole(self.backend, contents.allocation, self.dtype)))
        self.uncopied = None


class Snapshots:
    """Those of the first run. The first one serves the whole loop, as a pullback may be called again."""

    def __init__(self, steps: int | None, room: int | None) -> None:
        """Without `steps`, they are evenly spaced, and every other one goes when they fill half the room."""
        self.taken = [Snapshot(0, {})]
        self.buffers: WeakKeyDictionary[Allocation, LoopBuffer] = WeakKeyDictionary()
        self.last_reads = array("q")  # the step, by buffer
        self.regions: dict[int, ActiveRegion] = {}  # of the buffers that have a derivative before or after the loop
        self._open = self.taken[:]
        self._room, self._spacing = room, 1
        self._due = None if steps is None else set(schedule(0, steps - 1, (room or default_room(steps)) - 1))

    def add(self, allocation: Allocation, backend: Backend, dtype: np.dtype[Any], is_new: bool) -> LoopBuffer:
        self.last_reads.append(-1)
        buffer = self.buffers[allocation] = LoopBuffer(len(self.last_reads) - 1, backend, dtype)
        for snapshot in () if is_new else self._open:
            buffer.hold(allocation, snapshot)
        return buffer

    def before_step(self, step: int) -> None:
        if self._due is not None:
            if step in self._due:
                for snapshot in self._open[1:]:
                    snapshot.close()
                self._open[1:] = [self._take(step)]
        elif step and step % self._spacing == 0:
            if len(self.taken) >= max(1, (self._room or default_room(step)) // 2):
                for snapshot in self.taken[1::2]:
                    snapshot.contents = {}
                del self.taken[1::2]
                self._spacing *= 2
            if step % self._spacing == 0 and self._room != 1:
                self._take(step)
            self._open = self.taken[:]

    def _take(self, step: int) -> Snapshot:
        self.taken.append(snapshot := Snapshot(step, {}))
        for allocation, buffer in list(self.buffers.items()):
            buffer.undecided = [each for each in buffer.undecided if buffer.number in each.contents]
            buffer.hold(allocation, snapshot)
        return snapshot

    def close(self) -> None:
        for snapshot in self._open:
            snapshot.close()
        self._open = []

"""The launch record, and the one way by which every launch reaches a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ka.device import determinism, recording

if TYPE_CHECKING:
    from ka.device.queues import Queue
    from ka.launch.overloads import Overload
    from ka.memory.arrays import Array
    from ka.memory.backends import Backend


class Launch(NamedTuple):
    """A launch that has passed every check. The overload says which arrays it reads and writes."""

    overload: Overload
    queue: Queue
    ranges: tuple[range, ...]
    arrays: Sequence[Array]
    scalars: Sequence[Any]
    workgroup: tuple[int, ...] = ()  # empty: the overload's own choice

    @property
    def backend(self) -> Backend:
        return self.overload.backend

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.ranges))

    @property
    def groups(self) -> tuple[int, ...]:
        return tuple(-(-extent // width) for extent, width in zip(self.shape, self.workgroup))


def submit(launch: Launch) -> None:
    """Hand a launch to this thread's recorder, or else queue it. Its arrays must be on its backend."""
    if recording.watching and len(recording.watching) > recording.thread.watching:
        check_use(launch)
    recorder = recording.thread.recorder
    if recorder is None or not recorder.launch(launch):
        enqueue(launch)


def check_use(launch: Launch) -> None:
    """Raise if another thread is recording this data."""
    recording.check_use(launch.arrays, launch.scalars, [launch.arrays[n] for n in launch.overload.writes])


def enqueue(launch: Launch) -> None:
    """Queue a launch that no recorder is to see. It never waits and never raises a fault: `queue.settle()` does."""
    if determinism.is_on():
        from ka.launch.ordering import enqueue_ordered

        if enqueue_ordered(launch):
            return
    overload, queue, ranges, arrays, scalars, workgroup = launch
    if not overload.loaded().launch(ranges, workgroup, arrays, scalars, queue):
        from ka.launch.unaligned import enqueue_aligned

        enqueue_aligned(launch)

"""Launches of stages. Each passes through the program-level tracers that are open on this thread, innermost first."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

from ka.device import recording
from ka.device.interception import concrete
from ka.memory.interop.foreign import Borrowed
from ka.memory.views import address_of, allocation_of

if TYPE_CHECKING:
    from ka.ad.stages import Stage
    from ka.device.queues import Queue
    from ka.memory.arrays import Array
    from ka.memory.backends import Backend
    from ka.memory.staging import Staged


class Job(NamedTuple):
    """All of a launch but the kernel. The arrays are on `backend`."""

    backend: Backend
    stream: Queue
    ranges: tuple[range, ...]
    arrays: Sequence[Array]
    scalars: Sequence[Any]
    workgroup: tuple[int, ...] = ()  # empty: the stage's own choice

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.ranges))

    @property
    def groups(self) -> tuple[int, ...]:
        return tuple(-(-extent // width) for extent, width in zip(self.shape, self.workgroup))

    def settle(self) -> None:
        """A host backend raises its faults at once, as after a plain launch."""
        self.stream.settle()


class _Thread(threading.local):
    assigning = False  # the launches that are being made stand for an assignment

    @property
    def tracer(self) -> Any:
        return recording.thread.recorder if recording.is_differentiating() else None


thread = _Thread()


def run(stage: Stage, job: Job) -> None:
    if thread.tracer:
        thread.tracer.launch_stage(stage, job)
        return
    routine = stage.routine()
    workgroup = job.workgroup or routine.workgroup_for(job.shape)
    routine.launch(job.ranges, workgroup, job.arrays, [concrete(scalar) for scalar in job.scalars], job.stream)


def stand_ins(staged: Staged, originals: Sequence[Array]) -> list[Array]:
    """The staged arrays, marked so that tracers know those whose results go back to another library."""
    return [
        a if a is original else Borrowed._at(a.backend, allocation_of(a), address_of(a), a.shape, a.strides, a.dtype)
        for a, original in zip(staged.arrays, originals)
    ]


def array_work(job: Job) -> AbstractContextManager[None]:
    """Sends copies and fills to the job's stream."""
    return job.stream.current()


def zeros(job: Job, shape: tuple[int, ...], dtype: Any) -> Array:
    array = job.backend.empty(shape, dtype)
    if array.size:
        job.stream.clear(allocation_of(array), address_of(array), array.nbytes)
    return array

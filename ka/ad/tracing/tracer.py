"""What forward and reverse tracers share: finding what a launch differentiates, and passing it on to the next one out.

Note: nesting. A tracer turns a launch into launches of derivative stages, which it runs under the tracer that was
open before it. That one differentiates them in turn, so second derivatives need no code of their own.
"""

from __future__ import annotations

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from ka import custom_rules
from ka.ad.running import Job, array_work, run, thread, under
from ka.ad.stages import Stage
from ka.ad.tracing import witness
from ka.ad.tracing.aliases import SharedMemory
from ka.ad.tracing.argument_copies import ArgumentCopies
from ka.ad.tracing.faults import Outcomes
from ka.ad.tracing.floats import Float, settled
from ka.ad.tracing.regions import Region, Regions
from ka.device import interception
from ka.device.queues import Queue
from ka.errors import DifferentiationError, Error
from ka.location import Location
from ka.memory.arrays import Array, HostArray
from ka.memory.backends import Backend
from ka.memory.interop.foreign import Borrowed
from ka.memory.views import allocation_of, peek

if TYPE_CHECKING:
    from ka.ad.tracing.external import Peers

_T = TypeVar("_T")

_levels = itertools.count()
_lock = threading.Lock()
open_tracers: list[Tracer] = []  # of all threads


class Differentiated(NamedTuple):
    """The part of a launch that one tracer differentiates, by position."""

    regions: dict[int, Region]
    floats: dict[int, Float]
    born: list[Region]  # had no derivative before


class Tracer(ABC):
    def __init__(self) -> None:
        self.level = next(_levels)
        self.regions = Regions()
        self.below: Tracer | None = None
        self.owner: int | None = None  # the thread on which it is open
        self.peers: Peers | None = None  # the processes that its function has communicated with
        self.arguments = ArgumentCopies()
        self.shared = SharedMemory()
        self.outcomes = Outcomes()
        self.uses = 0  # counts the launches and comparisons that took its data

    @property
    def is_open(self) -> bool:
        return self.owner is not None

    def follow(self, work: Callable[[], _T]) -> _T:
        """`work()`, with this tracer open."""
        self.below = thread.tracer
        close = partial(self._switch, None, self.below, thread.assigning, self in open_tracers)  # as when paused
        try:
            try:
                self._switch(threading.get_ident(), self, thread.assigning, True)
                return work()
            finally:
                close()
        except BaseException:
            close()  # Ctrl-C may have come in the middle of the first
            raise

    def _switch(self, owner: int | None, innermost: Tracer | None, assigning: bool, is_listed: bool) -> None:
        from ka.ad.tracing import host_rules
        from ka.ad.tracing.observer import OBSERVER

        self.owner, thread.tracer, thread.assigning = owner, innermost, assigning
        with _lock:
            open_tracers[:] = [tracer for tracer in open_tracers if tracer is not self] + [self] * is_listed
            interception.observe(OBSERVER if open_tracers else None)
            interception.on_report = _pass_on_report if open_tracers else None
            custom_rules.divert_calls(host_rules.call if open_tracers else None)

    def pause_for(self, work: Callable[[], None]) -> None:
        """`work()`, with this tracer closed and those below it still open."""
        below, owner = self.below, self.owner
        try:
            self.owner = None
            with under(below):
                work()
        finally:
            self.below, self.owner = below, owner

    def owns(self, number: Any) -> bool:
        return isinstance(number, Float) and number.tracer is self

    def needs(self, array: Array) -> bool:
        """Whether it will read these contents again, and has no copy yet."""
        return False

    def launch(self, stage: Stage, job: Job) -> None:
        if not all(job.shape):
            return
        if (watching := witness.current.witness) and watching.tracer is self:
            watching.launched(stage, job)
            watching.during(partial(self.launch, stage, job), is_watching=False)
            return
        scalars = [settled(scalar) for scalar in job.scalars]
        floats = {n: scalar for n, scalar in enumerate(scalars) if self.owns(scalar)}
        job = job._replace(scalars=[floats[n].value if n in floats else s for n, s in enumerate(scalars)])
        interface = stage.interface
        accessed = [n for n in sorted({*interface.read, *interface.written}) if job.arrays[n].dtype.kind in "fc"]
        regions = {n: region for n in accessed if (region := self.regions.find(job.arrays[n]))}
        born = []
        for n, location in _varied_outputs(stage, tuple(regions), tuple(floats)).items():
            if n not in regions:
                region = self.regions.find(job.arrays[n])
                if region is None:
                    _check_can_carry(job.arrays[n], stage, n, location)
                    born.append(region := self.regions.add(job.arrays[n]))
                regions[n] = region
        part = Differentiated(regions, floats, born)
        self.uses += bool(floats or not regions.keys().isdisjoint(interface.read))
        written = [job.arrays[n] for n in interface.written if n in regions]
        with under(self.below):
            self.before_launch(stage, job, part)
            try:
                if written:
                    self.differentiate(stage, job, part)
                else:
                    run(stage, job)
            finally:
                for array in written:
                    if allocation_of(array).shared:
                        with array_work(job):
                            self.shared.note(array)

    def before_launch(self, stage: Stage, job: Job, part: Differentiated) -> None:
        self.before_access(
            [job.arrays[n] for n in stage.interface.read], [job.arrays[n] for n in stage.interface.written]
        )

    def before_access(self, read: Sequence[Array], written: Sequence[Array]) -> None:
        """Called under `below`, whether or not the arrays are differentiated."""
        self.arguments.accessed(read, written)
        self.shared.check((*read, *written))

    def before_exposure(self, array: Array) -> None:  # noqa: B027
        """NumPy may change this memory unseen from now on. Called under `below`."""

    @abstractmethod
    def differentiate(self, stage: Stage, job: Job, part: Differentiated) -> None:
        """Make a launch that writes differentiated memory. Called under `below`."""

    @abstractmethod
    def derive(self, value: Any, slopes: Sequence[tuple[Float, Any]]) -> Float:
        """A float with these slopes in this tracer's other floats."""

    @abstractmethod
    def after_move(self, target: Array, source: Array, region: Region) -> None:
        """`target` is a new copy, on another device, of differentiated data. Called under `below`."""

    @abstractmethod
    def lift(self, array: Array, region: Region, values: HostArray) -> Sequence[Float]:
        """Floats for the elements of differentiated data, in C order. Called under `below`."""


def _pass_on_report(queue: Queue, fault: Error | None) -> None:
    for tracer in list(open_tracers):
        tracer.outcomes.reported(queue, fault)


def chain() -> Iterator[Tracer]:
    """This thread's tracers, innermost first."""
    tracer = thread.tracer
    while tracer:
        yield tracer
        tracer = tracer.below


def numbers(array: Array) -> HostArray:
    """The values of a real array on the host: an array of objects if they are differentiated."""
    tracer = thread.tracer
    if tracer is None:
        return np.array(peek(array))
    with under(tracer.below):
        values = numbers(array)
        region = tracer.regions.find(array)
        if region is None:
            return values
        floats = np.empty(array.size, object)
        for n, number in enumerate(tracer.lift(array, region, values)):
            floats[n] = number
        return floats.reshape(array.shape)


def move(source: Array, backend: Backend) -> Array:
    """A copy on another device, which keeps its derivatives."""
    tracer = thread.tracer
    if tracer is None:
        return backend.asarray(np.array(peek(source)), copy=True)
    with under(tracer.below):
        tracer.before_access([source], [])
        target = move(source, backend)
        if region := tracer.regions.find(source):
            tracer.after_move(target, source, region)
    return target


def _varied_outputs(stage: Stage, arrays: tuple[int, ...], scalars: tuple[int, ...]) -> dict[int, Location | None]:
    def analyse() -> dict[int, Location | None]:
        from ka.compiler.autodiff.activity import find_varied

        kernel = stage.outline()
        varied = find_varied(kernel, arrays, scalars)
        writes = {op.memory: op.location for op in kernel.body.walk() if op.memory and varied.intersection(op.operands)}
        return {n: writes.get(array) for n, array in enumerate(kernel.arrays) if array in writes}

    return stage.remembered(("varied", arrays, scalars), analyse) if arrays or scalars else {}


def _check_can_carry(array: Array, stage: Stage, position: int, location: Location | None) -> None:
    if isinstance(array, Borrowed):
        name = stage.outline().arrays[position].name
        raise DifferentiationError(
            f"a differentiated value is stored in {name}, which is not a ka.Array, so its derivative would be lost. "
            f"Allocate {name} with a backend's zeros or asarray, or store ka.stop_gradient of the value.",
            location,
        )

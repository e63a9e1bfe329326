"""What forward and reverse tracers share: finding what a launch differentiates, and passing it on to the next one out.

Note: nesting. A tracer turns a launch into launches of its derivatives, and submits them to the recorder below.
If that is a tracer it differentiates them in turn, so second derivatives need no code of their own.
"""

from __future__ import annotations

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ka import custom_rules, language, trees
from ka.ad.elementwise import copy_kernel, fill_kernel, launch_elementwise, stop_kernel
from ka.ad.results import read_sums
from ka.ad.tracing.activity import LaunchActivity, inexact_positions
from ka.ad.tracing.aliases import SharedMemory
from ka.ad.tracing.argument_copies import ArgumentCopies, array_or_none
from ka.ad.tracing.faults import Outcomes
from ka.ad.tracing.floats import Float, settled
from ka.ad.tracing.regions import ActiveRegion, Regions
from ka.custom_rules import Detour, warn_if_ruled
from ka.device import recording
from ka.device.queues import Queue
from ka.device.recording import Recorder, Watchlist, beneath_tracers, under, untraced
from ka.dtypes import category
from ka.errors import DifferentiationError, Error
from ka.fields import has_floats
from ka.launch.overloads import Overload
from ka.launch.record import Launch, submit
from ka.location import Location
from ka.memory import geometry, overlap
from ka.memory.arrays import Array, HostArray
from ka.memory.backends import Backend
from ka.memory.interop.foreign import Borrowed, as_array
from ka.memory.structured import field_parts
from ka.memory.views import allocation_of, peek, place_of, reaches, view_of
from ka.tracebacks import calling_line, is_own_file
from ka.tracked import RuntimeNumber, Tracked, at_run_time, primal

if TYPE_CHECKING:
    from ka.ad.tracing.external import Finish, LinearMap, Peers
    from ka.ad.tracing.loops.recorder import StepRecorder
    from ka.ad.tracing.provenance import Provenance
    from ka.program.primitives import Primitive

_T = TypeVar("_T")

_stamp_of, _is_shared, _differentiates = map(attrgetter, ("stamp", "shared", "differentiates"))
_levels = itertools.count()
_lock = threading.Lock()
_ON_ANOTHER_THREAD = (
    "this data is being differentiated on another thread, which cannot follow it here. Launch from the thread that "
    "called ad.grad."
)
_CAPTURED = (
    "ka cannot see into this function, so it must not use differentiated data that it captures, nor write an array "
    "that the derivative needs. Pass that data as an argument, or use ad.stop_gradient of it."
)


class _TracingState(threading.local):
    provenance: Provenance | None = None  # which is following this thread's work
    provisional: Tracer | None = None  # for the jitted function that is about to be recorded
    sealed: Sequence[Tracer] = ()  # those whose data the running function must not use, as they cannot see into it


thread = _TracingState()


class Differentiated:
    """The part of a launch that one tracer differentiates."""

    activity: LaunchActivity
    regions: list[ActiveRegion | None]  # by position. Only those that `activity` lists take part
    may_overlap: bool
    is_shared: bool
    floats: Sequence[Float] = ()
    born: Sequence[ActiveRegion] = ()  # had no derivative before
    key: Hashable = None  # by which `Regions.repeats` would know this launch again
    prepared: Any = None  # what the tracer worked out for it the first time

    def by_position(self) -> dict[int, ActiveRegion]:
        return {n: region for n in self.activity.arrays if (region := self.regions[n])}


class Tracer(Recorder, ABC):
    differentiates = True
    is_provisional = False  # it stands for the tracers that a recording will be replayed under

    def __init__(self) -> None:
        self.level = next(_levels)
        self.watchlist = Watchlist(self)
        self.regions = Regions(self.watchlist)
        self.owner: int | None = None  # the thread on which it is open
        self.peers: Peers | None = None  # the processes that its function has communicated with
        self.arguments = ArgumentCopies()
        self.shared = SharedMemory()
        self.outcomes = Outcomes()
        self.logs: list[StepRecorder] = []  # of the checkpointed loops whose steps are running
        self.uses = 0  # counts the launches and comparisons that took its data

    @property
    def is_open(self) -> bool:
        return self.owner is not None

    def follow(self, work: Callable[[], _T]) -> _T:
        """`work()`, with this tracer open."""
        self.below = recording.thread.recorder
        close = partial(self._switch, None, self.below, self in recording.watching)  # as when paused
        try:
            try:
                self._switch(threading.get_ident(), self, True)
                return work()
            finally:
                close()
        except BaseException:
            close()  # Ctrl-C may have come in the middle of the first
            raise

    def _switch(self, owner: int | None, innermost: Recorder | None, is_listed: bool) -> None:
        from ka.ad.tracing import host_rules

        self.owner, recording.thread.recorder = owner, innermost
        recording.enrol(self, recording.opened, is_listed)
        recording.thread.watching = 0  # too few is safe, should Ctrl-C come now
        recording.enrol(self, recording.watching, is_listed)
        recording.thread.watching = len(list(chain())) + recording.is_compiling()
        if is_listed:
            self.regions.watch()
        else:
            recording.enrol(self, recording.watching_shared, False)
            self.watchlist.clear()
            self.regions.repeats.clear()
        with _lock:
            custom_rules.divert_calls(host_rules.call if any(map(_differentiates, recording.watching)) else None)

    def owns(self, number: Any) -> bool:
        return isinstance(number, Float) and number.tracer is self

    def follows(self, array: Array) -> bool:
        return self.regions.find(array) is not None

    def before_loop(self) -> None:
        """`ad.checkpointed` is about to run."""

    def before_rule(self) -> None:
        """A function with a rule from `ad.custom_rule` is about to get data that this follows."""

    def call_primitive(self, primitive: Primitive, operands: Sequence[Array]) -> list[Any]:
        from ka.ad.tracing.primitives import call

        return call(self, primitive, operands)

    def start_linear_map(self, operation: LinearMap, source: Array, modes: str, activity: int) -> Finish:
        """`external.start`, for a tracer that makes no derivative."""
        raise NotImplementedError

    def before_eager(self, given: Sequence[Any]) -> None:
        arrays = [each for each in given if isinstance(each, Array)]
        if any(map(self.owns, given)) or any(map(self.follows, arrays)):
            raise DifferentiationError(
                "this ka.eager function can reach data that is differentiated inside a jitted function, where its "
                "derivative could not be replayed. Give it ad.stop_gradient of that data, or differentiate outside "
                "ka.jit.",
                calling_line(),
            )
        with under(self.below):
            self.before_access(arrays, arrays)
        super().before_eager(given)

    def call_ruled(self, detour: Detour, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function that has a rule, on arguments that no tracer follows."""
        return detour.body(*args, **kwargs)

    def call_jitted(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _jitted_caller()(self, jitted, args, kwargs)

    def needs(self, array: Array) -> bool:
        """Whether it will read these contents again, and has no copy yet."""
        return False

    def used_elsewhere(self, arrays: Sequence[Any], scalars: Sequence[Any], written: Sequence[Array]) -> None:
        is_sealed = self in thread.sealed
        if self.owner in (threading.get_ident(), None) and not is_sealed:
            return
        found = [array for value in arrays if (array := array_or_none(value)) is not None]
        if any(map(self.regions.find, found)) or any(map(self.owns, scalars)) or any(map(self.needs, written)):
            raise DifferentiationError(_CAPTURED if is_sealed else _ON_ANOTHER_THREAD, calling_line())

    def exposed_elsewhere(self, array: Array) -> None:
        self.used_elsewhere([array], [], [])
        if self.owner not in (None, threading.get_ident()) and _is_handed_out(array):
            with untraced():
                self.before_exposure(array)

    def copied_back(self, arrays: Sequence[Array]) -> None:
        self.arguments.accessed([], arrays)
        super().copied_back(arrays)

    def reported(self, queue: Queue, fault: Error | None) -> None:
        self.outcomes.reported(queue, fault)

    def expose(self, array: Array) -> None:
        if has_floats(array.dtype) and self.regions.find(array):
            raise DifferentiationError(
                "reading differentiated data on the host (by .numpy(), .item(), float(), np.asarray or another "
                "library) would lose its derivative. Keep it in ka.Arrays and use ka.array's functions, or read "
                "ad.stop_gradient(array). In place of np.array([a, b]) write np.stack([a, b]), and to store it in an "
                "array, make that with np.zeros_like of a ka.Array or with ka.array.zeros.",
                calling_line(),
            )
        self.arguments.accessed([array], [])
        super().expose(array)
        if _is_handed_out(array):
            with under(self.below):
                self.before_exposure(array)

    def assign(self, target: Array, value: Any) -> bool:
        """For all the thread's tracers at once: if any of them follows it, it becomes a launch."""
        value = settled(value)
        source = None if isinstance(value, Tracked | int | float) else as_array(value)
        sources = [] if source is None else [source]
        if provenance := thread.provenance:
            provenance.assigned(target, value)
            return provenance.during(partial(self.assign, target, value), is_watching=False)
        is_run_time = isinstance(value, RuntimeNumber) and is_differentiated(target)
        if isinstance(value, Float) or is_run_time:
            if target.size:
                launch_elementwise(fill_kernel, [target], value)
            return True
        if not any(map(is_differentiated, [target, *sources])):
            for tracer in chain():
                with under(tracer.below):
                    tracer.before_access(sources, [target])
            return (beneath := beneath_tracers()) is not None and beneath.assign(target, value)
        backend = target.backend
        if source is None:
            plain = np.empty(np.shape(value), target.dtype)
            plain[...] = value
            source = backend.asarray(plain)
        elif not reaches(backend, source):
            source = move(source, backend)
        elif overlap.shares(target, source):
            source = source.copy()
        if source.dtype.kind == "c" and category(target.dtype) == "f":
            source = view_of(source, 0, source.shape, source.strides, np.dtype(f"f{source.itemsize // 2}"))
        source = view_of(
            source, 0, target.shape, geometry.broadcast_strides(source.shape, source.strides, target.shape)
        )
        if target.size:
            launch_elementwise(copy_kernel, [target, source])
        return True

    def launch(self, launch: Launch) -> bool:
        overload, queue, ranges, arrays, scalars, workgroup = launch
        if not all(ranges):
            return True
        for log in self.logs:
            if log.is_listening:
                return log.launched(launch, self)
        if (provenance := thread.provenance) and provenance.tracer is self:
            provenance.launched(launch)
            return provenance.during(partial(self.launch, launch), is_watching=False)
        if overload.function and vars(overload.function):  # where a rule would be
            warn_if_ruled(overload.function)
        if Float in map(type, scalars):
            scalars = [settled(scalar) for scalar in scalars]
            positions = tuple([n for n, scalar in enumerate(scalars) if self.owns(scalar)])
            part = self._differentiated(overload, arrays, positions)
            part.floats = [scalars[n] for n in positions]
            scalars = [scalar.value if n in positions else scalar for n, scalar in enumerate(scalars)]
            launch = Launch(overload, queue, ranges, arrays, scalars, workgroup)
        elif repeat := self.regions.repeats.get(key := (overload, ranges, workgroup, *map(place_of, arrays))):
            part = repeat
        else:
            part = self._differentiated(overload, arrays, ())
            part.key = key
        self.uses += part.activity.is_use
        stack = recording.thread
        outer = stack.recorder
        try:
            stack.recorder = self.below  # as `under` does, at less cost
            if queue.owner.current is queue:
                self._run(launch, part)
            else:
                with queue.current():
                    self._run(launch, part)
        finally:
            stack.recorder = outer
        return True

    def _differentiated(self, overload: Overload, arrays: Sequence[Array], floats: tuple[int, ...]) -> Differentiated:
        """Gives a region to each array that is about to get its first derivative."""
        part = Differentiated()
        allocations = [*map(allocation_of, arrays)]
        regions = part.regions = [*map(self.regions.by_stamp.get, map(_stamp_of, allocations))]
        part.is_shared = True in map(_is_shared, allocations)
        if part.is_shared:
            for n in inexact_positions(overload, arrays):
                regions[n] = self.regions.find(arrays[n])
        part.may_overlap = part.is_shared or len(set(allocations)) < len(allocations)
        key = floats, *map(bool, regions)
        activity = overload.derived.get(key)
        if activity is None:
            given = [n for n in inexact_positions(overload, arrays) if regions[n]]
            activity = overload.remembered(key, partial(LaunchActivity, overload, given, floats))
        part.activity = activity
        if activity.gaining:
            part.born = born = []
            for n, location in activity.gaining.items():
                region = self.regions.find(arrays[n])  # another view of it may just have got one
                if region is None:
                    _check_can_carry(arrays[n], overload, n, location)
                    born.append(region := self.regions.add(arrays[n]))
                regions[n] = region
        return part

    def _run(self, launch: Launch, part: Differentiated) -> None:
        overload, array_at = launch.overload, launch.arrays.__getitem__
        self.before_access([*map(array_at, overload.reads)], [*map(array_at, overload.writes)])
        if not part.activity.written:
            submit(launch)
            return
        try:
            self.differentiate(launch, part)
        finally:
            for n in part.activity.written if part.is_shared else ():
                self.shared.note(array_at(n))

    def before_access(self, read: Sequence[Array], written: Sequence[Array]) -> None:
        """Called under `below`, whether or not the arrays are differentiated."""
        self.arguments.accessed(read, written)
        if self.shared.copies:
            self.shared.check((*read, *written))

    def before_exposure(self, array: Array) -> None:
        """NumPy may change this memory unseen from now on. Called under `below`."""

    @abstractmethod
    def differentiate(self, launch: Launch, part: Differentiated) -> None:
        """Make a launch that writes differentiated memory. Called under `below`."""

    @abstractmethod
    def derive(self, value: Any, slopes: Sequence[tuple[Float, Any]]) -> Float:
        """A float with these slopes in this tracer's other floats."""

    @abstractmethod
    def after_move(self, target: Array, source: Array, region: ActiveRegion) -> None:
        """`target` is a new copy, on another device, of differentiated data. Called under `below`."""

    @abstractmethod
    def lift(self, array: Array, region: ActiveRegion, values: HostArray) -> Sequence[Float]:
        """Floats for the elements of differentiated data, in C order. Called under `below`."""


@cache
def _jitted_caller() -> Callable[..., Any]:
    from ka.ad.tracing.jitted import call

    return call


def _is_handed_out(array: Array) -> bool:
    """Whether the host gets the memory itself, and can write through it."""
    return array.backend.device.is_host or allocation_of(array).shared


def innermost() -> Tracer | None:
    recorder = recording.thread.recorder
    return recorder if isinstance(recorder, Tracer) else None


def chain() -> Iterator[Tracer]:
    """This thread's tracers, innermost first."""
    recorder = recording.thread.recorder
    while isinstance(recorder, Tracer):
        yield recorder
        recorder = recorder.below


def is_differentiated(array: Array) -> bool:
    return any(tracer.follows(array) for tracer in chain())


def open_tracers() -> list[Tracer]:
    """This thread's, whether or not they are in its chain."""
    own = threading.get_ident()
    return [each for each in recording.watching if isinstance(each, Tracer) and each.owner == own]


class sealing:
    """These tracers treat this thread as they would another: they refuse it their data. See Note [Watched memory]."""

    def __init__(self, tracers: Sequence[Tracer]) -> None:
        self._tracers = tracers

    def __enter__(self) -> None:
        self._outer = thread.sealed, recording.thread.watching
        thread.sealed, recording.thread.watching = self._tracers, 0

    def __exit__(self, *exception: object) -> None:
        thread.sealed, recording.thread.watching = self._outer


def stop_gradient(tree: Any) -> Any:
    """Copies of differentiated values without their derivatives, which the host is free to read.

    Args:
        tree: a float, an array, or a structure of them.
    """
    is_kept = any(tracer.is_provisional for tracer in chain())
    with untraced(), sealing(()):
        return trees.map_leaves(_stopped if is_kept else _plain_copy, tree)


def _plain_copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, Array) else primal(leaf)


def _stopped(leaf: Any) -> Any:
    """By work that stops the derivatives of whichever tracers it is replayed under."""
    if not isinstance(leaf, Array):
        return at_run_time(primal, primal(leaf))
    copy = leaf.backend.empty(leaf.shape, leaf.dtype)
    for parts in zip(field_parts(copy), field_parts(leaf)):
        if parts[0].size:
            launch_elementwise(partial(stop_kernel, backend=leaf.backend), list(parts))
    return copy


language.on_stop_gradient = lambda tree: stop_gradient(tree) if innermost() or thread.sealed else tree


def numbers(array: Array) -> HostArray:
    """The values of a real array on the host: an array of objects if they are differentiated."""
    tracer = innermost()
    if tracer is None and recording.is_compiling():
        return _objects(recording.on_host(_elements, array), array.shape)
    if tracer is None:
        return np.array(peek(array))
    with under(tracer.below):
        values = numbers(array)
        region = tracer.regions.find(array)
        if region is None:
            return values
        return _objects(tracer.lift(array, region, values), array.shape)


def _elements(array: Array) -> Any:
    return peek(array).ravel().tolist()


def _objects(members: Sequence[Any], shape: tuple[int, ...]) -> HostArray:
    objects = np.empty(len(members), object)
    for n, member in enumerate(members):
        objects[n] = member
    return objects.reshape(shape)


def summed(totals: Sequence[Array]) -> list[list[list[Any]]]:
    """The sum of each over its first axis. A jitted function reads them all in one step."""
    if innermost():
        return [numbers(each).sum(axis=0).tolist() for each in totals]
    return recording.on_host(read_sums, *totals) if totals else []


def call_whole(function: Callable[..., Sequence[Array]], arrays: Sequence[Array], *scalars: Any) -> Sequence[Array]:
    """`function(*arrays, *scalars)`, which a checkpointed step keeps as one operation. See `StepRecorder.call`."""
    if tracer := innermost():
        for log in tracer.logs:
            if log.is_listening:
                return log.call(tracer, function, arrays, *scalars)
    return function(*arrays, *scalars)


def move(source: Array, backend: Backend) -> Array:
    """A copy on another device, which keeps its derivatives."""
    tracer = innermost()
    if tracer is None:
        return backend.asarray(source if recording.is_compiling() else np.array(peek(source)), copy=True)
    if any(log.is_listening for log in tracer.logs):
        return call_whole(_moved, [source], backend)[0]
    with under(tracer.below):
        tracer.before_access([source], [])
        target = move(source, backend)
        if region := tracer.regions.find(source):
            tracer.after_move(target, source, region)
    return target


def _moved(source: Array, backend: Backend) -> list[Array]:
    return [move(source, backend)]


def _check_can_carry(array: Array, overload: Overload, position: int, location: Location | None) -> None:
    if isinstance(array, Borrowed):
        name = overload.kernel.arrays[position].name
        if location and is_own_file(location.file):  # an array operation, whose parameters mean nothing to the user
            name, location = "the target array", calling_line()
        raise DifferentiationError(
            f"a differentiated value is stored in {name}, which is not a ka.Array, so its derivative would be lost. "
            f"Allocate {name} with a backend's zeros or asarray, or store ka.stop_gradient of the value.",
            location,
        )

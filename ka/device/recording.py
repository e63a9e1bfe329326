"""The one hook by which graphs and derivatives see a program: each thread's stack of recorders.

Note [Recorders nest]
The runtime offers its work to the innermost recorder of the thread. That one does any work of its own `under` the
recorder below it, which sees that work in turn, as JAX's interpreters do. Recorders that differentiate lie above any
that defers work, in whichever order they were opened, so a graph holds the launches that derivatives make.

Note [Watched memory]
A recorder cannot follow another thread, so it must refuse that thread its data. It counts itself among the `watchers`
of each allocation concerned. A fast path declines if its thread has a recorder or if `is_watched` holds for an array.
All other paths call the functions below. So a thread that is idle under a recorder slows no other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import local
from typing import Any
from weakref import WeakSet, ref

from ka.abi.contract import Allocation
from ka.device.commands import Command
from ka.errors import Error
from ka.locks import Lock

_counts_lock = Lock()  # without the GIL, `+=` can lose a count


class Recorder:
    """Passes everything on. Launch records, arrays and queues come from higher layers, so they have no types here."""

    below: Recorder | None = None
    differentiates = False
    compiles = False  # it keeps the work of a jitted function, as that runs
    began = 0  # tells such a recorder from any other
    deferred_on: Any = None  # the backend whose work it keeps instead of running

    def follows(self, array: Any) -> bool:
        """Whether it has a derivative for this array."""
        return False

    def owns(self, number: Any) -> bool:
        """Likewise for a number."""
        return False

    def launch(self, launch: Any) -> bool:
        """Deal with a launch record and return True, or leave it to the runtime."""
        return self.below is not None and self.below.launch(launch)

    def assign(self, target: Any, value: Any) -> bool:
        """Likewise for `target[...] = value`."""
        return self.below is not None and self.below.assign(target, value)

    def sum(self, source: Any, axes: Sequence[int], divisor: Any, work: Callable[[], Any]) -> Any:
        """`work()`, which launches kernels to give a new array: the sum along `axes`, over any `divisor`."""
        return work()

    def product(self, a: Any, b: Any, work: Callable[[], Any]) -> Any:
        """Likewise for the product of two stacks of matrices."""
        return work()

    def command(self, queue: Any, command: Command) -> bool:
        """Likewise for a command on its way to a queue: a copy, a fill, a transfer, a host call or a lowered launch."""
        return self.below is not None and self.below.command(queue, command)

    def allocated(self, allocation: Allocation) -> None:
        """This memory is new, and has no contents yet."""
        if self.below:
            self.below.allocated(allocation)

    def expose(self, array: Any) -> None:
        """The host or another library is about to get these values. Raises if they may not."""
        if self.below:
            self.below.expose(array)

    def read(self, array: Any) -> None:
        """The host is about to look at these values, in a way that loses no derivative. Raises if it may not."""
        if self.below:
            self.below.read(array)

    def waited(self, queue: Any) -> None:
        """The host is about to wait for this queue."""
        if self.below:
            self.below.waited(queue)

    def before_eager(self, given: Sequence[Any]) -> None:
        """A function marked with `ka.eager` is about to get these arrays and numbers. No recorder sees what it does."""
        if self.below:
            self.below.before_eager(given)

    def before_host_step(self) -> None:
        """A jitted function that is being recorded is about to call `on_host`."""
        if self.below:
            self.below.before_host_step()

    def between_steps(self) -> None:
        """A loop's step has ended, or is about to start. No result may depend on this hint."""
        if self.below:
            self.below.between_steps()

    def on_host(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """This and the next three are asked only of one that `compiles`."""
        raise NotImplementedError

    def on_host_early(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """For a function of no arrays, which a replay may call before the launches that came earlier."""
        raise NotImplementedError

    def is_constant(self, array: Any) -> bool:
        """Whether this host array has the same contents at every replay, so that it may be read now."""
        raise NotImplementedError

    def refuse(self, what: str) -> None:
        raise NotImplementedError

    def copied_back(self, arrays: Sequence[Any]) -> None:
        """A launch wrote stand-ins for these, whose contents they now have."""
        if self.below:
            self.below.copied_back(arrays)

    def used_elsewhere(self, arrays: Sequence[Any], scalars: Sequence[Any], written: Sequence[Any]) -> None:
        """Some thread is about to use these. Raises if it is not this recorder's own, and may not."""

    def exposed_elsewhere(self, array: Any) -> None:
        """Likewise, for values that the host is about to get."""

    def reported(self, queue: Any, fault: Error | None) -> None:
        """On some thread, a queue's work so far has ended, with the fault that is about to be raised."""


class _RecorderStack(local):
    recorder: Recorder | None = None  # the innermost
    watching = 0  # how many of those that are `watching` are this thread's own


thread = _RecorderStack()
opened: list[Recorder] = []  # of all threads, so that a launch need not look at its own while there are none
watching: list[Recorder] = []  # those that watch memory and hear of faults
watching_shared: list[Recorder] = []  # those that watch another library's memory, whose wrappers carry no count


class under:
    """Not a generator: one that Ctrl-C left suspended would put its recorder back when it is collected."""

    __slots__ = ("_outer", "_recorder")

    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder

    def __enter__(self) -> None:
        self._outer, thread.recorder = thread.recorder, self._recorder

    def __exit__(self, *exception: object) -> None:
        thread.recorder = self._outer


def enrol(recorder: Recorder, among: list[Recorder], is_member: bool) -> None:
    """Only a recorder's own thread calls this, so it needs no lock."""
    if is_member and recorder not in among:
        among.append(recorder)
    elif not is_member and recorder in among:
        among.remove(recorder)


def put_at_bottom(recorder: Recorder) -> None:
    """Open a recorder that defers work."""
    enrol(recorder, opened, True)
    _relink(None, recorder)


def remove(recorder: Recorder) -> None:
    _relink(recorder, recorder.below)
    enrol(recorder, opened, False)


def _relink(old: Recorder | None, new: Recorder | None) -> None:
    above = thread.recorder
    if above is old:
        thread.recorder = new
        return
    while above and above.below is not old:
        above = above.below
    if above:
        above.below = new


class Watchlist:
    """The allocations that one recorder watches. Ctrl-C can leave a count too high, which only costs time."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = ref(recorder)
        self._allocations: WeakSet[Allocation] = WeakSet()

    def add(self, allocation: Allocation) -> None:
        if allocation not in self._allocations:
            with _counts_lock:
                allocation.watchers += 1
            self._allocations.add(allocation)
        if allocation.shared and (recorder := self._recorder()) and recorder in watching:
            enrol(recorder, watching_shared, True)

    def clear(self) -> None:
        while self._allocations:
            with suppress(KeyError), _counts_lock:  # the last one may have just been freed
                self._allocations.pop().watchers -= 1


def beneath_tracers() -> Recorder | None:
    """The innermost recorder that does not differentiate. Work `under` it has no derivative, but is still captured."""
    recorder = thread.recorder
    while recorder and recorder.differentiates:
        recorder = recorder.below
    return recorder


def untraced() -> under:
    return under(beneath_tracers())


def is_differentiating() -> bool:
    recorder = thread.recorder
    return recorder is not None and recorder.differentiates


def deferred_on() -> Any:
    """The backend whose work this thread is capturing, or None."""
    recorder = thread.recorder
    while recorder and recorder.deferred_on is None:
        recorder = recorder.below
    return recorder and recorder.deferred_on


def compiler() -> Recorder | None:
    """The recorder of the jitted function that this thread is running."""
    recorder = thread.recorder
    while recorder and not recorder.compiles:
        recorder = recorder.below
    return recorder


def is_compiling() -> bool:
    return compiler() is not None


def on_host(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`. Each replay of a jitted function calls it again, with its own arrays and numbers in `args`.

    No recorder sees inside it then. It returns like arrays and numbers each time, in tuples, lists and dicts.
    """
    recorder = compiler()
    return function(*args) if recorder is None else recorder.on_host(function, args)


def between_steps() -> None:
    if thread.recorder:
        thread.recorder.between_steps()


def refuse_in_jit(what: str) -> None:
    if recorder := compiler():
        recorder.refuse(what)


def is_watched(allocation: Allocation) -> bool:
    return bool(allocation.watchers or (watching_shared and allocation.shared))


def check_use(arrays: Sequence[Any], scalars: Sequence[Any], written: Sequence[Any]) -> None:
    """Before a launch. Worth calling only if `len(watching) > thread.watching`."""
    for recorder in watching[:]:
        recorder.used_elsewhere(arrays, scalars, written)


def assign(target: Any, value: Any) -> bool:
    """Offer `target[...] = value` to the recorders. True if one of them has dealt with it."""
    if watching:
        check_use([target, value], [value], [target])
    recorder = thread.recorder
    return recorder is not None and recorder.assign(target, value)


def expose(array: Any) -> None:
    """Before the host or another library gets an array's values."""
    for recorder in watching[:]:
        recorder.exposed_elsewhere(array)
    if thread.recorder:
        thread.recorder.expose(array)


def report(queue: Any, fault: Error | None) -> None:
    for recorder in watching[:]:
        recorder.reported(queue, fault)

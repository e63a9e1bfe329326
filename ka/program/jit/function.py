"""`ka.jit`, and the objects that it makes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn, cast

from ka.device import determinism, devices, queues, recording
from ka.errors import Error
from ka.memory import backends
from ka.memory.interop.tensors import mark_written, uncompiled
from ka.memory.overlap import overlaps_itself
from ka.memory.views import assign_to, is_writable
from ka.program.branches import CatchUp
from ka.program.jit import holders
from ka.program.jit.eager import Wrapper
from ka.program.jit.effects import watched_members
from ka.program.jit.matching import Matcher, matcher
from ka.program.jit.recordings import CallRecording, turns, warn_of_branch
from ka.program.jit.snapshot import CallSnapshot, NodeKind
from ka.program.segments import Diverged, Program, RunState
from ka.reads import MISSING
from ka.tracebacks import calling_line, for_user

_WARNED_AT = 32
_MAX_CATCH_UPS = 24  # for each case. After those, its branches are taken to have no end of ways.
_MAX_CASES, _MAX_RECORDINGS = 128, 256  # the latter for each case. The oldest are dropped.


class _CallPattern:
    """The recordings of calls that differ only in their arrays and numbers."""

    def __init__(self, setting: Hashable) -> None:
        self.setting = setting
        self.match: Matcher
        self.catch_ups = 0
        self.firsts: list[CallRecording] = []  # those that wait for a second call to confirm them
        self.recordings: tuple[CallRecording, ...] = ()  # none, once it has a matcher, if the function itself must run


def is_on() -> bool:
    return os.environ.get("KA_JIT") != "0"


def current_setting() -> Hashable:
    """What decides, beside the arguments, where a launch goes and how it sums."""
    return devices.chosen(), determinism.is_on(), *queues.thread.queues.values()


class Jitted(Wrapper):
    """A function whose work is recorded, optimised and replayed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cases: dict[Hashable, _CallPattern] = {}
        self._ready: tuple[
            _CallPattern, ...
        ] = ()  # those with recordings, the latest first. Threads read it with no lock.
        self._varying: set[str] = set()
        self._count = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return uncompiled(Jitted._call)(self, args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = self.function
        if recorder := recording.thread.recorder:  # that of a derivative, a graph or another jitted function
            hook = getattr(recorder, "call_jitted", None)
            return hook(self, args, kwargs) if hook else function(*args, **kwargs)
        setting, ready = current_setting(), self._ready
        for case in ready:
            if case.setting == setting and (matched := case.match(function, args, kwargs)):
                known, arrays, numbers = matched
                if not case.recordings:
                    return function(*args, **kwargs)
                for recorded in case.recordings:
                    if recorded.tensors and recorded.program.holds(numbers):  # first, as a fault may follow writes
                        mark_written([known[position] for position in recorded.tensors])
                    if recorded.program.branches:
                        if recorded.program.holds(numbers) and (
                            found := self._branch(case, recorded, matched, args, kwargs)
                        ):
                            return found[0]
                        continue
                    try:
                        values = recorded.program.run(arrays, numbers, known)
                    except Exception as error:
                        _fail(recorded, error, known)
                    if values is not None:
                        return recorded.update.apply(known, values)
        if not is_on():  # asked last, as it takes a tenth of a replay's time
            return function(*args, **kwargs)
        with turns.taken() as is_taken:
            if is_taken and ready is self._ready:
                snapshot = CallSnapshot(function, args, kwargs, self._varying)
                if not runs_python(snapshot):
                    return self._record(snapshot, setting)
        return function(*args, **kwargs) if ready is self._ready else self._call(args, kwargs)

    def recordings_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[CallRecording, Any]]:
        """Those that a call would try, each with what the matcher makes of that call."""
        setting = current_setting()
        for case in self._ready:
            if case.setting == setting and (matched := case.match(self.function, args, kwargs)):
                for recorded in case.recordings:
                    yield recorded, matched

    def _branch(self, case: _CallPattern, recorded: CallRecording, matched: Any, args: Any, kwargs: Any) -> list[Any]:
        """A replay that may diverge. The result in a list, or none if it could not start. See Note [Catching up]."""
        known, arrays, numbers = matched
        before = [(known[n], names, watched_members(known[n], names)) for n, names in recorded.mutable]
        others, diverged = iter(case.recordings), None
        while True:
            try:
                if diverged is None:
                    if (values := recorded.program.run(arrays, numbers, known)) is None:
                        return []
                elif (places := recorded.takeovers.places(*diverged)) is None:
                    values = None
                else:
                    values = recorded.program.take_over(arrays, diverged[1], places, known)
            except Diverged as divergence:
                others, diverged, values = iter(case.recordings), (recorded.program, divergence.state), None
            except Exception as error:
                _fail(recorded, error, known)
            if values is not None:
                return [recorded.update.apply(known, values)]
            assert diverged
            if not (other := next((each for each in others if each.program is not diverged[0]), None)):
                break
            recorded = other
        for holder, names, members in before:
            if names is None:
                holders.restore(holder, members)
            else:
                for key in members | watched_members(holder, names):
                    holders.put(holder, key, members.get(key, MISSING))
        return [self._catch_up(case, *diverged, args, kwargs)]

    def _catch_up(self, case: _CallPattern, program: Program, state: RunState, args: Any, kwargs: Any) -> Any:
        with turns.taken():
            snapshot = CallSnapshot(self.function, args, kwargs, self._varying)
            result = self._record(snapshot, case.setting, CatchUp(program, state))
        case.catch_ups += 1
        if case.catch_ups == _MAX_CATCH_UPS:
            case.recordings, case.firsts = (), []
            warn_of_branch(program.branches[len(state.results)])
        return result

    def _record(self, snapshot: CallSnapshot, setting: Hashable, catch_up: CatchUp | None = None) -> Any:
        recorded = CallRecording(may_branch=True)
        result = recorded.make(snapshot, catch_up)
        self._varying |= recorded.varying
        key, latest = (setting, snapshot.overlap, snapshot.signature), next(reversed(self._cases), None)
        case = self._cases[key] = self._cases.pop(key, _CallPattern(setting))
        if len(self._cases) > _MAX_CASES:
            oldest = self._cases.pop(next(iter(self._cases)))
            self._ready = tuple([each for each in self._ready if each is not oldest])
        first = next((each for each in case.firsts if recorded.takes_the_way_of(each)), None)
        if first and first.is_trial and not recorded.is_like(first):
            case.firsts.remove(first)
            first = None
        if recorded.is_repeatable and not recorded.is_trial and (first or not recorded.program.is_replayable):
            if first:
                recorded.check_like(first, self.function)
                case.firsts.remove(first)
            if not case.recordings:
                case.match = matcher(snapshot)
            case.recordings = (recorded, *case.recordings[:_MAX_RECORDINGS]) if recorded.program.is_replayable else ()
            self._ready = (case, *[each for each in self._ready if each is not case])
            return result
        others = [*case.firsts, *case.recordings]
        case.firsts = [recorded] * (recorded.is_repeatable and recorded.program.is_replayable) + case.firsts[
            :_MAX_RECORDINGS
        ]
        self._count += 1
        if not case.recordings and len(case.firsts) >= _MAX_CATCH_UPS:
            place = recorded.trace.parting_line(case.firsts[-1].trace)
            if any(guard.expression.stage and guard.location == place for guard in recorded.trace.guards):
                case.match, case.firsts = matcher(snapshot), []
                self._ready = (case, *[each for each in self._ready if each is not case])
                warn_of_branch(place)
        if self._count == _WARNED_AT:
            self._warn(recorded, others, snapshot, latest)
        return result

    def _warn(self, recorded: CallRecording, others: list[CallRecording], snapshot: CallSnapshot, latest: Any) -> None:
        if place := others and recorded.trace.parting_line(others[0].trace):
            reason = "this line needs the value of a number. Use NumPy's functions on it, or a kernel, or ka.eager"
        else:
            place, pairs = calling_line(), zip(snapshot.nodes, snapshot.signature, latest[2])
            name = next(
                (snapshot.path(node) for node, now, old in pairs if now != old),
                "the stream, the overlap, or what a ka.eager function sets",
            )
            reason = f"{name} keeps changing. Keep shapes and structures fixed, and pass changing numbers as arguments"
        message = f"ka.jit has recorded {self.__name__} {_WARNED_AT} times, so it gains little: {reason}."
        if place:
            warnings.warn_explicit(f"{message}\n{place.describe()}", UserWarning, place.file, place.line)
        else:
            warnings.warn(message, stacklevel=1)

    def inspect(self, /, *args: Any, **kwargs: Any) -> str:
        """The launches and buffers of this call after optimisation. Arrays and objects are left as they are."""
        from ka.program.passes.listing import show

        with turns.taken(), recording.under(None):
            snapshot = CallSnapshot(self.function, args, kwargs, self._varying)
            if runs_python(snapshot):
                return f"{self.__name__} is not compiled: the debug backend just runs it."
            case = self._cases.get((current_setting(), snapshot.overlap, snapshot.signature))
            numbers = [node.value for node in snapshot.number_nodes]
            found = [each for each in case.recordings if each.program.holds(numbers)] if case else []
            recorded = found[0] if found else _tried(snapshot)
        return "\n\nhost step\n\n".join(map(show, recorded.program.records))

    def _bound(self, instance: Any) -> Any:
        return holders.BoundMethod(self, instance)

    def _recipe(self) -> tuple[Callable[[Any, Any], Jitted], Any, None]:
        return _define, self.function, None

    def __repr__(self) -> str:
        return f"<ka.jit {self.__name__}>"


def _fail(recorded: CallRecording, error: Exception, known: list[Any]) -> NoReturn:
    recorded.stop_at(error, known)
    if isinstance(error, Error):
        raise for_user(error) from error.__cause__
    raise error


def runs_python(snapshot: CallSnapshot) -> bool:
    used = {array.backend for array in snapshot.arrays}
    used.update(node.value for node in snapshot.nodes if type(node.value) is backends.Backend)
    return (
        any(each.device.runs_python for each in used) or getattr(chosen := devices.chosen(), "name", chosen) == "debug"
    )


def _tried(snapshot: CallSnapshot) -> CallRecording:
    """A recording whose changes to arrays and objects are then undone."""
    arrays = [(array, array.copy()) for array in snapshot.arrays if is_writable(array) and not overlaps_itself(array)]
    mutable = [
        node
        for node in snapshot.nodes
        if node.kind in (NodeKind.HOLDER, NodeKind.LOG) or type(node.value) is holders.Variable
    ]
    states = [(node.value, holders.members(node.value)) for node in mutable if not holders.is_immutable(node.value)]
    try:
        (recorded := CallRecording(may_branch=True)).make(snapshot)
    finally:
        for array, copy in arrays:
            assign_to(array, copy)
        for holder, members in states:
            holders.restore(holder, members)
    return recorded


def _define(function: Callable[..., Any], options: None) -> Jitted:
    return Jitted(function)


def jit(function: Callable[..., Any], /) -> Jitted:
    """Compile a function that allocates arrays, launches kernels and uses `ka.array`. Only its speed changes.

    Its Python runs on the first two calls with like arguments. Later calls replay their work, optimised as a whole. The
    result's `inspect(*args)` lists that work.

    Args:
        function: a function, a method or any other callable, such as the result of `ad.grad`. Whatever reads an array
            on the host must be in a function marked with `ka.eager`.
    """
    inside = getattr(function, "__ka_jit__", None)  # of a framework's operation, which that framework must see
    if inside and getattr(inside, "__self__", None) is function:
        return cast(Jitted, inside(jit))
    if isinstance(function, classmethod):
        return cast(Jitted, classmethod(Jitted(function.__func__)))
    return Jitted(function)

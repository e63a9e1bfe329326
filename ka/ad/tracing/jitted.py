"""Calls of a jitted function from code that is being differentiated.

Note [One recording for all derivatives]
Which arrays have a derivative may change from call to call, and the function's Python must not run again for that. So
it is recorded with the tracers hidden, as if everything were differentiated, and what it did is undone. Every call,
the first too, then replays that recording under the real tracers.

Printing and steps on the host, such as `ka.eager`, cannot be undone, and `ad.checkpointed` would lose its meaning in a
list of launches. A function that has any of those runs its Python at each differentiated call.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ka.ad.tracing import host_rules
from ka.ad.tracing.aliases import is_replayed
from ka.ad.tracing.saving import unshared
from ka.ad.tracing.segments import DifferentiableSegment
from ka.ad.tracing.tracer import Differentiated, Tracer, thread
from ka.custom_rules import Detour
from ka.device import determinism, recording
from ka.device.recording import under
from ka.dtypes import category
from ka.errors import LaunchError
from ka.launch.record import Launch, submit
from ka.location import Location
from ka.memory.arrays import Array
from ka.memory.interop.foreign import Borrowed
from ka.memory.overlap import overlaps_itself
from ka.memory.views import allocation_of, assign_to, is_writable, place_of
from ka.program.jit import holders
from ka.program.jit.eager import Eager
from ka.program.jit.function import Jitted, current_setting, is_on, runs_python
from ka.program.jit.matching import Matcher, matcher
from ka.program.jit.recordings import CallRecording, turns
from ka.program.jit.snapshot import CallSnapshot, NodeKind
from ka.program.numbers import Stage
from ka.program.primitives import Primitive, apply
from ka.program.record import Record
from ka.program.segments import ArrayRecipe, HostStep, Program
from ka.tracebacks import calling_line
from ka.tracked import Tracked

_WARNED_AT, _MAX_RECORDINGS = 32, 256


class _MustRun(BaseException):
    """The function has met something that only its Python can do. It must not catch this."""


class _ProvisionalTracer(Tracer):
    """Makes each assignment to floats a launch, and keeps what the function overwrites."""

    is_provisional = True

    def __init__(self) -> None:
        super().__init__()
        self.overwritten: dict[Hashable, tuple[Array, Array]] = {}
        self.ruled_calls = 0

    def follows(self, array: Array) -> bool:
        return category(array.dtype) in "fc"

    def launch(self, launch: Launch) -> bool:
        if launch.overload.prints:
            raise _MustRun
        self.before_access([], [launch.arrays[n] for n in launch.overload.writes])
        with under(self.below):
            submit(launch)
        return True

    def before_access(self, read: Sequence[Array], written: Sequence[Array]) -> None:
        assert self.below
        for array in written:
            if isinstance(array, Borrowed) or overlaps_itself(array):
                raise _MustRun
            if allocation_of(array).stamp < self.below.began and place_of(array) not in self.overwritten:
                with under(None):
                    self.overwritten[place_of(array)] = array, array.copy()

    def call_ruled(self, detour: Detour, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Each replay makes this call, for the real tracers to apply the rule."""
        given = (*args, *kwargs.values())
        if any(getattr(each, "__closure__", None) for each in (detour.function, detour.rule)):
            raise _MustRun  # which may hold this call's arrays
        if not all(isinstance(each, Array | Tracked | int | float | np.generic | str | None) for each in given):
            raise _MustRun
        self.before_access([], [each for each in given if type(each) is Array and is_writable(each)])
        self.ruled_calls += 1
        with under(self.below):
            return recording.on_host(partial(host_rules.call, detour), args, kwargs)

    def call_primitive(self, primitive: Primitive, operands: Sequence[Array]) -> list[Any]:
        """Likewise. One that is not static may hold this call's arrays, which `ka.eager` brings up to date."""
        self.ruled_calls += 1
        operands = unshared(operands)
        with under(self.below):
            if primitive.is_static:
                return list(recording.on_host(partial(apply, primitive), *operands))
            return list(Eager(apply)(primitive, *operands))

    def _give_way(self, *args: Any, **kwargs: Any) -> Any:
        raise _MustRun

    before_loop = before_eager = before_host_step = derive = after_move = lift = start_linear_map = _give_way

    def differentiate(self, launch: Launch, part: Differentiated) -> None:
        raise AssertionError


def _followed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    assert thread.provisional
    return thread.provisional.follow(partial(function, *args, **kwargs))


class _DifferentiableProgram(Program):
    is_confirmed = False  # by a second call. Until then it runs once, and is not worth compiling.

    def segment(self, record: Record) -> Any:
        return DifferentiableSegment(record, self.is_confirmed)

    def stages(self, wanted: list[list[Any]]) -> list[Stage]:
        return self.work.trace.compile(*wanted, keeps_derivatives=True)


class _TracedPattern:
    def __init__(self, snapshot: CallSnapshot) -> None:
        self.setting = current_setting()
        self.match: Matcher = matcher(snapshot)
        self.must_run = False
        self.firsts: list[CallRecording] = []  # those that wait for a second call to confirm them
        self.recordings: tuple[tuple[CallRecording, Program], ...] = ()


class _TracedPatterns:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.followed = partial(_followed, function)
        self.by_key: dict[Hashable, _TracedPattern] = {}
        self.latest: tuple[_TracedPattern, ...] = ()
        self.varying: set[str] = set()
        self.count = 0


def call(tracer: Tracer, jitted: Jitted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    function = jitted.function
    if (tracer.below and is_replayed()) or determinism.is_on():  # a record's adjoint sums in another order
        return function(*args, **kwargs)
    own = vars(jitted)
    cases: _TracedPatterns = own.get("differentiated") or own.setdefault("differentiated", _TracedPatterns(function))
    now = current_setting()
    for case in cases.latest:
        if case.setting == now and (matched := case.match(cases.followed, args, kwargs)):
            if case.must_run:
                return function(*args, **kwargs)
            known, arrays, numbers = matched
            for recorded, program in case.recordings:
                if (values := program.run(arrays, numbers, known)) is not None:
                    return recorded.update.apply(known, values)
    if not is_on():  # asked last, as it takes a thirtieth of a replay's time
        return function(*args, **kwargs)
    with turns.taken() as is_taken:
        made = _record(cases, function, args, kwargs) if is_taken else None
    if made and (matched := made[0].match(cases.followed, args, kwargs)):
        (case, recorded, program), (known, arrays, numbers) = made, matched
        if (values := program.run(arrays, numbers, known)) is not None:
            return recorded.update.apply(known, values)
        case.must_run = True  # it needs the plain value of a differentiated float
    return function(*args, **kwargs)


def recordings_for(jitted: Jitted, args: Any, kwargs: Any) -> Iterator[tuple[CallRecording, Any]]:
    """As `Jitted.recordings_for`, for a call that is differentiated."""
    cases, now = vars(jitted).get("differentiated"), current_setting()
    if cases is None:
        return
    for case in cases.latest:
        if case.setting == now and not case.must_run and (matched := case.match(cases.followed, args, kwargs)):
            for recorded, _ in case.recordings:
                yield recorded, matched


def _record(
    cases: _TracedPatterns, function: Any, args: Any, kwargs: Any
) -> tuple[_TracedPattern, CallRecording, Program] | None:
    with under(None):
        snapshot = CallSnapshot(cases.followed, args, kwargs, cases.varying)
        key = current_setting(), snapshot.overlap, snapshot.signature
        case = cases.by_key[key] = cases.by_key.pop(key) if key in cases.by_key else _TracedPattern(snapshot)
        if len(cases.by_key) > _MAX_RECORDINGS:
            del cases.by_key[next(iter(cases.by_key))]
        cases.latest = tuple(reversed(cases.by_key.values()))
        try:
            recorded = _rehearsed(snapshot)
        except _MustRun:
            case.must_run = True
            return None
        except LaunchError:
            raise
        except Exception:  # the function itself raises it, and leaves things as it should
            return None
    if recorded.varying - cases.varying:  # the next snapshot differs from this one
        cases.varying |= recorded.varying
        del cases.by_key[key]
        cases.latest = cases.latest[1:]
    program = _DifferentiableProgram(recorded.program.work, recorded.program.written, False, True)
    if first := next((each for each in case.firsts if not recorded.trace.parting_line(each.trace)), None):
        recorded.check_like(first, function)
        case.firsts.remove(first)
        program.is_confirmed = True
        case.recordings = ((recorded, program), *case.recordings[:_MAX_RECORDINGS])
    else:
        case.firsts = [recorded, *case.firsts[:_MAX_RECORDINGS]]
        cases.count += 1
        if cases.count == _WARNED_AT:
            others = [*case.firsts[1:], *[each for each, _ in case.recordings]]
            _warn(function, (recorded.trace.parting_line(others[0].trace) if others else None) or calling_line())
    return case, recorded, program


def _warn(function: Any, place: Location | None) -> None:
    message = (
        f"ka.jit has recorded {getattr(function, '__name__', 'a function')} {_WARNED_AT} times, so it gains little. "
        "Keep shapes and structures fixed, and use NumPy's functions or a kernel on numbers that change."
    )
    warnings.warn_explicit(message, UserWarning, *((place.file, place.line) if place else ("", 0)))


def _rehearsed(snapshot: CallSnapshot) -> CallRecording:
    """A recording whose changes to arrays and objects are then undone."""
    if runs_python(snapshot):
        raise _MustRun
    kinds = (NodeKind.HOLDER, NodeKind.LOG)
    mutable = [node.value for node in snapshot.nodes if node.kind in kinds or type(node.value) is holders.Variable]
    states = [(holder, holders.members(holder)) for holder in mutable if not holders.is_immutable(holder)]
    outer, tracer, recorded = (thread.provisional, thread.provenance), _ProvisionalTracer(), CallRecording()
    try:
        thread.provisional, thread.provenance = tracer, None
        recorded.make(snapshot)
    finally:
        thread.provisional, thread.provenance = outer
        for array, contents in reversed(tracer.overwritten.values()):
            assign_to(array, contents)
        for holder, members in states:
            holders.restore(holder, members)
    work = recorded.program.work
    steps = [entry for entry in work.entries if isinstance(entry, HostStep) and not entry.is_wait]
    gives_numpy = any(type(each) is ArrayRecipe and each.convert for each in work.seen)
    is_replayable = recorded.program.is_replayable and recorded.is_repeatable
    if len(steps) != tracer.ruled_calls or gives_numpy or not is_replayable:
        raise _MustRun
    return recorded

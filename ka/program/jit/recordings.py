"""One call of a function under the recorder, and all that is needed to repeat it."""

from __future__ import annotations

import inspect
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import CellType
from typing import Any, NamedTuple, cast

from ka import trees
from ka.errors import LaunchError
from ka.location import Location
from ka.locks import after_fork
from ka.memory.interop.foreign import as_array
from ka.memory.interop.tensors import is_tensor
from ka.program.branches import CatchUp, Takeovers, other_work
from ka.program.comparison import check_same
from ka.program.jit import eager, holders
from ka.program.jit.constants import constant_key, contents_key
from ka.program.jit.draws import HostDraws
from ka.program.jit.effects import EffectTracker, Update, is_array, is_number, is_same, watched_members
from ka.program.jit.holders import Key, Members
from ka.program.jit.matching import known_nodes
from ka.program.jit.progress import Progress, ProgressRecorder
from ka.program.jit.snapshot import CallSnapshot, NodeKind
from ka.program.jit.tensors import TensorStandIn, refusal
from ka.program.numbers import NumberTrace
from ka.program.replay import take_stop
from ka.program.segments import HostStep, StepResults, take_state
from ka.reads import MISSING
from ka.tracebacks import calling_line, line_of
from ka.tracked import primal

_PATIENCE_SECONDS = 10.0


class _Turns:
    """Threads record one at a time, as they may share the objects that hold substitutes."""

    def __init__(self) -> None:
        self._renew()
        after_fork(self._renew)

    def _renew(self) -> None:
        self._lock = threading.RLock()

    @contextmanager
    def taken(self) -> Iterator[bool]:
        """False if it did not come: the function that is being recorded may be waiting for this thread."""
        lock = self._lock
        is_taken = lock.acquire(timeout=_PATIENCE_SECONDS)
        try:
            yield is_taken
        finally:
            if is_taken and lock._is_owned():  # type: ignore[attr-defined]
                lock.release()

    @contextmanager
    def given_up(self) -> Iterator[None]:
        lock = self._lock
        if is_owned := lock._is_owned():  # type: ignore[attr-defined]
            lock.release()
        try:
            yield
        finally:
            if is_owned:
                lock.acquire(timeout=_PATIENCE_SECONDS)


turns = _Turns()


def definition_line(function: Any) -> Location | None:
    while not hasattr(function := inspect.unwrap(function), "__code__") and hasattr(function, "func"):
        function = function.func
    code = getattr(function, "__code__", None)
    return line_of(code.co_filename, code.co_firstlineno, code.co_name) if code else calling_line()


def warn_of_branch(place: Location | None) -> None:
    warnings.warn_explicit(
        "Python needs the value of a number that came from ka.eager or from a device, in a way that makes ka.jit run "
        "this function's Python at every call. Move this line into the function marked with ka.eager.",
        RuntimeWarning,
        *((place.file, place.line) if place else ("", 0)),
    )


def _is_data(value: Any) -> bool:
    return is_number(value) or is_array(value) or (not holders.is_holder(value) and as_array(value) is not None)


def _split(result: Any) -> tuple[list[Any], Hashable]:
    """The numbers and arrays in it, and all the rest."""
    if result is None or _is_data(result):
        return [result] * (result is not None), result is None
    leaves = list(trees.named_leaves("", result))
    rest = tuple([(path, _is_data(leaf) or constant_key(leaf)) for path, leaf in leaves])
    return [leaf for _, leaf in leaves if _is_data(leaf)], rest


class _EagerOutcome(NamedTuple):
    result: Any
    replaced: dict[tuple[int, Key], Any]  # members, by their holders' positions and their keys
    added: dict[int, Members]
    appended: dict[int, list[Any]] | None = None  # to logs, by the replay just before


class EagerCall:
    """A call of a `ka.eager` function in a replay. The members that it rebinds count among its results."""

    def __init__(self, update: Update, watched: dict[int, frozenset[str] | None]) -> None:
        self.update, self.watched = update, watched
        self.location = calling_line()
        self.logs: list[int] = []  # the positions of those that `update` appends to
        self.rebound: list[tuple[int, Key]] = []
        self.rest: Hashable = None
        self.first: Callable[[list[Any]], list[Any]] | None = None  # makes the call that is recorded

    def run(self, known: list[Any], function: Any, args: Any, kwargs: Any) -> _EagerOutcome:
        before = [watched_members(known[position], names) for position, names in self.watched.items()]
        result, replaced, grown = function(*args, **dict(kwargs)), {}, {}
        for position, old in zip(self.watched, before):
            new: Members = watched_members(known[position], self.watched[position])
            if len(new) > len(old):
                grown[position] = {key: value for key, value in new.items() if key not in old}
            for key, value in old.items():
                if (now := new.get(key, MISSING)) is not value and not is_same(value, now):
                    replaced[position, key] = now
        return _EagerOutcome(result, replaced, grown)

    def __call__(self, values: list[Any], known: list[Any] | None) -> list[Any]:
        if known is None:
            assert self.first
            return self.first(values)
        lengths = [len(known[position]) for position in self.logs]
        call = self.update.apply(known, values)
        appended = {position: known[position][length:] for position, length in zip(self.logs, lengths)}
        result, replaced, added, _ = self.run(known, *call)
        for position in self.update.arrays:  # or a loop would keep those of every step
            known[position] = None
        leaves, rest = _split(result)
        if rest != self.rest:
            raise LaunchError(
                "this ka.eager function returned something else than when it was recorded. Return None, or numbers "
                "and arrays of the same shapes each time.",
                self.location,
            )
        for position, key in replaced.keys() - self.rebound:
            name = getattr(known[position], "name", None) if type(known[position]) is holders.Variable else key[1]
            raise LaunchError(
                f"this ka.eager function changed {'a closure value' if name == 'cell_contents' else repr(name)}, which "
                "the jitted function uses too, in a way that was not recorded. Return the new value, and assign it in "
                "the jitted function.",
                self.location,
            )
        replaced = {(position, key): holders.members(known[position]).get(key) for position, key in self.rebound}
        results = StepResults([*leaves, *replaced.values()])
        results.rest = _EagerOutcome(result, replaced, added, appended)
        return results


class CallRecording:
    """It holds none of the call's arrays. `varying` has the paths of what should have been traced and was not."""

    def __init__(self, may_branch: bool = False) -> None:
        self._may_branch = may_branch  # on a host step's numbers, as its caller will catch up with a replay
        self.trace = NumberTrace()
        self.varying: set[str] = set()
        self.is_repeatable = True
        self._progress = Progress(self.trace)
        self.is_trial = False  # see Note [Scratch from NumPy]
        self._calls: list[EagerCall] = []
        self._eager_stages: set[int] = set()

    def make(self, snapshot: CallSnapshot, catch_up: CatchUp | None = None) -> Any:
        """Call the function, and return its result."""
        self._effects = effects = EffectTracker(snapshot)
        tables = {node: contents_key(node.value) for node in snapshot.nodes if node.kind is NodeKind.TABLE}
        self._draws, self._stored = HostDraws(snapshot), dict[Hashable, set[str]]()
        outer, result = eager.thread.current, None
        try:
            try:
                eager.thread.current = self
                function, args, kwargs = effects.substitute(self.trace)
                self._recorder = ProgressRecorder(effects, self.trace, self._progress, catch_up)
                result = self._recorder.run(lambda: function(*args, **kwargs))
                self._draws.note()
                self._advanced = [snapshot.path(node) for node, each in effects.iterators.items() if each.is_advanced]
                self.is_trial = self._recorder.scratch.is_trial
                if self._recorder.catch_up:
                    raise other_work(definition_line(function))
            finally:
                eager.thread.current = outer
                self.update, seen = effects.update(result)  # which also finds the new holders
                effects.convert(effects.plain, effects.log_lengths())
            if any(isinstance(each, TensorStandIn) for each in seen):
                raise refusal("returning or storing a view")
            self.program = self._recorder.finish(seen)
        finally:
            self.trace.close()
            self._effects = self._recorder = cast(Any, None)  # which hold the arguments
        if catch_up:
            catch_up.finish()
        steps = [entry for entry in self.program.work.entries if isinstance(entry, HostStep)]
        for stage, place in self.program.branches.items():
            if self.program.is_replayable and not (self._may_branch and steps[stage - 1].live is not None):
                self.program.is_replayable = False
                warn_of_branch(place)
        for stage in self.trace.unsure_stages() if self._may_branch else ():
            if (step := steps[stage - 1]).live is not None and stage in self._eager_stages:
                self.program.branches.setdefault(stage, step.location)
        written = [snapshot.array_nodes[position] for position in self.program.written]
        changed = [node for node, contents in tables.items() if node in written or contents_key(node.value) != contents]
        for node in changed:
            if node.array is None:
                raise LaunchError(
                    f"ka.jit cannot repeat the change to {snapshot.path(node)}. Make it in a ka.eager function.",
                    definition_line(function),
                )
        self.is_repeatable &= not changed
        self.varying = set(map(snapshot.path, [*changed, *effects.changed_numbers()]))
        self.mutable = [  # what a replay may change, but for logs
            (position, node.watched)
            for position, node in enumerate(known_nodes(snapshot))
            if self.program.branches and (node.kind is NodeKind.HOLDER or type(node.value) is holders.Variable)
        ]
        self.tensors = [n for n, node in enumerate(known_nodes(snapshot)) if node in written and is_tensor(node.value)]
        return holders.converted(result, effects.plain)

    def call_eager(self, *call: Any) -> Any:
        """`call` is the function, its args and the items of its kwargs."""
        effects = self._effects
        lengths = effects.log_lengths()
        logs = {id(effects.known[position]) for position in lengths}  # whose items the function never looks at
        update, given = effects.update(call)
        step = EagerCall(update, {position: effects.watched.get(position) for position in effects.states})
        step.logs = [position for position, length in lengths.items() if len(effects.known[position]) > length]

        def first(values: list[Any]) -> list[Any]:
            # A differentiated float stays as it is, so that a custom rule which uses one is refused.
            others = {id(leaf): value for leaf, value in zip(given, values) if is_number(leaf) and primal(leaf) is leaf}

            def plain(value: Any) -> Any:
                return others[id(value)] if id(value) in others else effects.plain(value)

            self._draws.note()
            changes = effects.convert(plain, effects.log_lengths())
            try:
                with turns.given_up():
                    result, replaced, added, _ = step.run(effects.known, *holders.converted(call, plain))
                replaced = self._may_replace(step, *holders.converted(call, plain)) | replaced
            finally:
                for holder, key, old, new in changes:
                    if id(holder) not in logs and holders.members(holder).get(key) is new:
                        holders.put(holder, key, old)
            self._draws.note(is_own=False)
            found = StepResults([*_split(result)[0], *filter(_is_data, replaced.values())])
            found.rest = _EagerOutcome(result, replaced, added)
            return found

        step.first, is_repeated = first, bool(self._recorder.catch_up)
        try:
            taken = self._recorder.host_step(step, given, is_eager=True)
        finally:
            step.first = None
        results, (result, replaced, added, appended) = iter(taken), taken.rest
        step.rest, step.rebound = _split(result)[1], [place for place, value in replaced.items() if _is_data(value)]
        self.is_repeatable &= len(step.rebound) == len(replaced)  # no replay could follow any other change
        if is_repeated:
            for position in step.logs:  # the replay has appended the like, but the function may yet change its own
                log, length = effects.known[position], lengths[position]
                pairs = zip(appended[position], log[length:])
                own = {id(old): holders.converted(new, effects.plain) for old, new in pairs if not is_number(old)}
                log[:] = [own.get(id(item), item) for item in log[:length]]
            for position, members in added.items():
                holders.add_members(effects.known[position], members)
        result = trees.map_leaves(lambda leaf: next(results) if _is_data(leaf) else leaf, result)
        for (position, key), value in zip(step.rebound, results):
            holders.put(effects.known[position], key, value)
        effects.forget(update.arrays)
        effects.rebase()
        self._recorder.rebase()
        self._calls.append(step)
        self._eager_stages.add(len(self._progress.at_steps))
        return result

    def _may_replace(self, step: EagerCall, function: Any, args: Any, kwargs: Any) -> dict[tuple[int, Key], Any]:
        """The numbers and arrays that a `ka.eager` function has code to rebind, as it may do so only in some calls."""
        function = function.function if type(function) is eager.Eager else function
        key = getattr(function, "__code__", None) or id(function), *map(type, args)
        if key not in self._stored:
            names = CallSnapshot(function, args, kwargs).names
            self._stored[key] = names.stored | names.keys
        found, known, stored = {}, self._effects.known, self._stored[key]
        variables = {n: node.name for n, node in enumerate(known_nodes(self._effects.snapshot))} if stored else {}
        for position, watched in step.watched.items() if stored else ():
            is_variable = type(known[position]) in (holders.Variable, CellType)
            for member, value in watched_members(known[position], watched).items():
                if (variables.get(position) if is_variable else member[1]) in stored and _is_data(value):
                    found[position, member] = value
        return found

    def takes_the_way_of(self, other: CallRecording) -> bool:
        return self.trace.takes_like(other.trace) and not self.trace.parting_line(other.trace)

    def is_like(self, first: CallRecording) -> bool:
        try:
            self.check_like(first, None)
        except LaunchError:
            return False
        return True

    @cached_property
    def takeovers(self) -> Takeovers:
        return Takeovers(self.program)

    def stop_at(self, error: BaseException, known: list[Any]) -> None:
        """Leave the members as the function would, after a replay has raised this."""
        stop, state = take_stop(error), take_state(error)
        if state:
            self._progress.repeat(error, stop and stop.entry, state, known)

    def check_like(self, first: CallRecording, function: Any) -> None:
        """Raise unless this does what `first` did, which was given the like."""
        if self._advanced:
            raise LaunchError(
                f"this jitted function takes items from the iterator {self._advanced[0]}, which a replay would not do. "
                "Pass the items as arguments, or take them in a function marked with ka.eager.",
                definition_line(function),
            )
        try:
            check_same(first.program, self.program)
        except LaunchError as error:
            raise LaunchError(error.message, error.location or definition_line(function)) from None
        for call, other in zip(self._calls, first._calls):
            _check_updates(call.update, other.update, "gives this ka.eager function, or stores,", call.location)
        line = self.trace.novel_line(first.trace) or definition_line(function)
        _check_updates(self.update, first.update, "returns or stores", line)
        if self._draws.ends and first._draws.ends and self._draws.ends != first._draws.ends:
            raise LaunchError(
                "this jitted function draws random numbers on the host, which a replay would not draw again. Pass "
                "them as arguments, draw them with ka.array.random, or get them from a function marked with ka.eager.",
                definition_line(function),
            )


def _check_updates(update: Update, first: Update, verb: str, location: Location | None) -> None:
    if update.source.lines != first.source.lines:
        what = "other things"
    elif others := [a for a, b in zip(update.data, first.data) if constant_key(a) != constant_key(b)]:
        what = f"another {type(others[0]).__name__}"
    elif any(a[0] == b[0] and a != b for a, b in zip(update.numbers, first.numbers)):
        what = "another number"
    else:
        return
    raise LaunchError(
        f"the jitted function {verb} {what} at each call, for no reason that ka.jit can see in its arguments. Keep "
        "to arrays, numbers and ordinary objects that follow from those, and get the rest from a ka.eager function.",
        location,
    )


Recording = CallRecording

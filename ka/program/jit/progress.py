"""The members that a function had changed at each launch, so that a replay which faults can leave them as it would."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, repeat
from operator import is_
from types import CellType, FunctionType
from typing import Any, NamedTuple

from ka.launch.record import Launch
from ka.memory.arrays import Array
from ka.memory.views import is_writable
from ka.program.branches import CatchUp
from ka.program.jit import holders
from ka.program.jit.effects import EffectTracker, is_array, is_number
from ka.program.jit.holders import ITEM, Key, Variable
from ka.program.jit.matching import known_nodes
from ka.program.numbers import NumberTrace
from ka.program.record import Entry
from ka.program.recorder import ProgramRecorder
from ka.program.segments import ArrayRecipe, HostStep, Places, RunState, StepResults
from ka.program.stand_ins import numpy_form
from ka.reads import MISSING
from ka.tracked import primal

_APPEND, _ALL_ITEMS = ("append", None), ("items", None)
_MAX_DEPTH = 4


class _Replayed(NamedTuple):
    known: list[Any]
    numbers: dict[int, Any]  # by the address of the traced number
    places: Places


_Recipe = Callable[[_Replayed], Any]  # raises KeyError for what a replay does not have


class _MemberChange(NamedTuple):
    position: int  # of the holder among the known objects
    key: Key
    recipe: _Recipe
    numbers: list[Any]


class _Ranges(tuple[range, ...]):
    """A launch's, with the changes before it. Passes hand ranges on as they are."""

    changes: range


class Progress:
    """A `ka.eager` call makes all the changes before it, so only those since then are due at a fault."""

    def __init__(self, trace: NumberTrace) -> None:
        self._trace = trace
        self.changes: list[_MemberChange] = []
        self.at_steps: list[range] = []
        self.unreplayed: set[int] = set()  # the positions of logs

    def repeat(self, error: BaseException, entry: Entry | None, state: RunState, known: list[Any]) -> None:
        """Make the changes that came before a host backend's faulty entry, or else before the current host step."""
        stage = len(state.inputs) - 1
        at_step = self.at_steps[stage] if entry is None and stage < len(self.at_steps) else ()
        changes = [self.changes[n] for n in getattr(getattr(entry, "ranges", None), "changes", at_step)]
        changes = [change for change in changes if change.position not in self.unreplayed]
        if not changes:
            return
        traced, kept = [number for change in changes for number in change.numbers], dict[str, Any]()
        stages = self._trace.compile(*[traced if n == stage else () for n in range(len(self.at_steps) + 1)])
        values = [evaluate(inputs, kept) for evaluate, inputs in zip(stages, state.inputs)][-1]
        call, lost = _Replayed(known, dict(zip(map(id, traced), values or ())), state.places), {}
        for position, key, recipe, _ in changes:
            try:
                _apply(known[position], key, recipe(call))
            except KeyError:
                lost[position, key] = repr(key[1]) if type(key[1]) is str else "an item"
            else:
                lost.pop((position, key), None)
        if lost:
            names = ", ".join(dict.fromkeys(lost.values()))
            error.add_note(f"ka.jit had not kept the latest value of {names}. With KA_JIT=0 you can look at it.")


def _apply(holder: Any, key: Key, value: Any) -> None:
    if key is _APPEND:
        holder.append(value)
    elif key is _ALL_ITEMS:
        holders.refill(holder, value)
    else:
        with suppress(KeyError):  # a member is deleted that was never stored
            holders.put(holder, key, value)


class ProgressRecorder(ProgramRecorder):
    def __init__(
        self, effects: EffectTracker, trace: NumberTrace, progress: Progress, catch_up: CatchUp | None = None
    ) -> None:
        super().__init__(effects.snapshot.arrays, trace, catch_up)
        self._effects, self._progress = effects, progress
        progress.unreplayed = effects.unreplayed
        stored = effects.snapshot.names.stored
        self._followed = [
            (position, node.value)
            for position, node in enumerate(known_nodes(effects.snapshot))
            if position in effects.states
            and (node.name in stored if type(node.value) in (Variable, CellType) else _may_change(node.value))
        ]
        variables = [holder for _, holder in self._followed if type(holder) is Variable]
        classes = {id(each.owner): each.scope for each in variables if each.scope is not each.owner}
        dicts = [holder for _, holder in self._followed if type(holder) is dict]
        self._views = [each.values() for each in (*dicts, *classes.values())]  # these follow their dicts
        variables = [each for each in variables if each.scope is each.owner]
        self._modules, self._names = [each.owner for each in variables], [each.name for each in variables]
        self._others = [holder for _, holder in self._followed if type(holder) not in (dict, Variable)]
        self._logs = [effects.known[position] for position in effects.log_lengths()]
        self.rebase()

    def rebase(self) -> None:
        """A replay has made the changes so far."""
        self._start, self._given = len(self._progress.changes), len(self._effects.known)
        self._states = {position: holders.members(holder) for position, holder in self._followed}
        self._lengths = self._effects.log_lengths()
        self._last = self._values()

    def _values(self) -> tuple[list[Any], int]:
        others = [each if type(each) is list else holders.members(each).values() for each in self._others]
        variables = map(dict.get, self._modules, self._names, repeat(MISSING))  # at every launch, so all in C
        return [*chain(*self._views, variables, *others)], sum(map(len, self._logs))

    def _due(self) -> range:
        (values, length), (last, last_length) = self._values(), self._last
        if length != last_length or len(values) != len(last) or not all(map(is_, values, last)):
            self._last = values, length
            self._note_changes()
        return range(self._start, len(self._progress.changes))

    def host_step(self, function: Any, given: Sequence[Any], is_eager: bool = True) -> StepResults:
        self._start = -1
        return super().host_step(function, given, is_eager)

    def _add_step(self, step: HostStep) -> None:
        self._progress.at_steps.append(range(0) if self._start < 0 else self._due())
        super()._add_step(step)

    def launch(self, launch: Launch) -> bool:
        if self._start >= 0 and launch.backend.device.is_host and (due := self._due()):
            launch = launch._replace(ranges=(ranges := _Ranges(launch.ranges)))
            ranges.changes = due
        return super().launch(launch)

    def _note(self, position: int, key: Key, value: Any) -> None:
        numbers: list[Any] = []
        self._progress.changes.append(_MemberChange(position, key, self._recipe_of(value, numbers, 0), numbers))

    def _note_changes(self) -> None:
        for position, length in self._lengths.items():
            for item in (log := self._effects.known[position])[length:]:
                self._note(position, _APPEND, item)
            self._lengths[position] = len(log)
        for position, holder in self._followed:
            old, new = self._states[position], holders.members(holder)
            self._states[position] = new
            if not isinstance(holder, dict) and old.keys() != new.keys():
                items = [value for key, value in new.items() if key[0] == ITEM]
                if type(holder) is list and len(new) == len(old) + 1 and all(map(is_, old.values(), items)):
                    self._note(position, _APPEND, items[-1])
                else:
                    self._note(position, _ALL_ITEMS, items)
                continue
            for key in old | new:
                value = new.get(key, MISSING)
                is_plain = key[0] != ITEM or key in old or type(key[1]) in (str, int)
                if value is not old.get(key, MISSING) and is_plain:
                    self._note(position, key, value)

    def _recipe_of(self, value: Any, numbers: list[Any], depth: int) -> _Recipe:
        """It must not keep an array."""
        if is_number(value):
            numbers.append(number := primal(value))
            return lambda call: call.numbers[id(number)]
        if (position := self._effects.positions.get(id(value), self._given)) < self._given:
            return lambda call: call.known[position]
        if isinstance(value, Array) and (buffer := self._memory.find(value)):
            array = ArrayRecipe(buffer.view(value), is_writable(value), numpy_form(value))
            return lambda call: array.make(call.places)
        if (cls := type(value)) in (tuple, list) and depth < _MAX_DEPTH:
            parts = [self._recipe_of(each, numbers, depth + 1) for each in value]
            return lambda call: cls([part(call) for part in parts])
        if is_array(value) or holders.is_holder(value):
            return _lost
        constant = value
        return lambda call: constant


def _lost(call: _Replayed) -> Any:
    raise KeyError


def _may_change(holder: Any) -> bool:
    """An ordinary object's members are in its dict, which is a holder of its own."""
    cls = holders.class_of(holder)
    if cls is FunctionType or issubclass(cls, set):
        return False
    return bool(holders.container_base(cls)) or holders.attribute_names(cls) != ("__dict__",)

"""The members that a function had changed at each launch, so that a replay which faults can leave them as it would."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from operator import is_
from types import CellType, FunctionType
from typing import Any

from ka.errors import Error
from ka.launch.record import Launch
from ka.program.jit import holders
from ka.program.jit.effects import EffectTracker, is_array, is_number
from ka.program.jit.holders import ITEM, Key, Variable
from ka.program.jit.matching import known_nodes
from ka.program.numbers import NumberTrace
from ka.program.recorder import ProgramRecorder
from ka.program.replay import stop_of
from ka.reads import MISSING
from ka.tracked import primal

_Recipe = Callable[[list[Any], Sequence[Any]], Any]  # of the known objects and the numbers


class _Ranges(tuple[range, ...]):
    """A launch's, with the count of changes before it. Passes hand ranges on as they are."""

    changes = 0


class Progress:
    """Follows only numbers, constants and what the call was given: a fault leaves no new array to store."""

    def __init__(self) -> None:
        self.changes: list[tuple[int, Key, _Recipe]] = []  # each with its holder's position among the known objects
        self.numbers: list[Any] = []

    def repeat(self, error: Error, known: list[Any], evaluate: Callable[[list[Any]], Any]) -> None:
        """Make the changes that came before a host backend's fault. A device's comes later, after them all."""
        stop = stop_of(error)
        if count := getattr(getattr(stop and stop.entry, "ranges", None), "changes", 0):
            values = evaluate(self.numbers)
            for position, key, recipe in self.changes[:count]:
                with suppress(KeyError):  # a member is deleted that was never stored
                    holders.put(known[position], key, recipe(known, values))


class ProgressRecorder(ProgramRecorder):
    """Stops following at the first host step, whose numbers a fault leaves unknown."""

    def __init__(self, effects: EffectTracker, trace: NumberTrace, progress: Progress) -> None:
        super().__init__(effects.snapshot.arrays, trace)
        self.is_following = True
        self._effects, self._progress = effects, progress
        stored = effects.snapshot.names.stored
        self._followed = [
            (position, node.value)
            for position, node in enumerate(known_nodes(effects.snapshot))
            if position in effects.states
            and (node.name in stored if type(node.value) in (Variable, CellType) else _may_change(node.value))
        ]
        self._given = len(effects.known)
        self._dicts = [holder for _, holder in self._followed if type(holder) is dict]
        self._others = [holder for _, holder in self._followed if type(holder) is not dict]
        self._states = {position: holders.members(holder) for position, holder in self._followed}
        self._last = self._values()

    def _values(self) -> list[Any]:
        others = [each if type(each) is list else holders.members(each).values() for each in self._others]
        return [*chain(*map(dict.values, self._dicts), *others)]

    def on_host(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        self.is_following = False
        return super().on_host(function, args)

    def launch(self, launch: Launch) -> bool:
        if self.is_following and launch.backend.device.is_host:
            values = self._values()
            if len(values) != len(self._last) or not all(map(is_, values, self._last)):
                self._last = values
                self._note_changes()
            if self._progress.changes:
                launch = launch._replace(ranges=(ranges := _Ranges(launch.ranges)))
                ranges.changes = len(self._progress.changes)
        return super().launch(launch)

    def _note_changes(self) -> None:
        for position, holder in self._followed:
            old, new = self._states[position], holders.members(holder)
            if not isinstance(holder, dict) and old.keys() != new.keys():
                continue
            self._states[position] = new
            for key in old | new:
                value = new.get(key, MISSING)
                is_plain = key[0] != ITEM or key in old or type(key[1]) in (str, int)
                if value is not old.get(key, MISSING) and is_plain and (recipe := self._recipe_of(value)):
                    self._progress.changes.append((position, key, recipe))

    def _recipe_of(self, value: Any) -> _Recipe | None:
        if is_number(value):
            n = len(self._progress.numbers)
            self._progress.numbers.append(primal(value))
            return lambda known, numbers: numbers[n]
        if (position := self._effects.positions.get(id(value), self._given)) < self._given:
            return lambda known, numbers: known[position]
        if type(value) is tuple and all(parts := list(map(self._recipe_of, value))):
            return lambda known, numbers: tuple([part(known, numbers) for part in parts if part])
        return None if is_array(value) or holders.is_holder(value) else lambda known, numbers: value


def _may_change(holder: Any) -> bool:
    """An ordinary object's members are in its dict, which is a holder of its own."""
    cls = holders.class_of(holder)
    if cls is FunctionType or issubclass(cls, set):
        return False
    return bool(holders.container_base(cls)) or holders.attribute_names(cls) != ("__dict__",)

"""What a function does to the objects that it reaches, as generated code that does the same again.

Note [Substitutes]
A function must change its caller's own objects, so those are not copied. While it is recorded, they hold traced
numbers and stand-ins for other libraries' arrays. These are taken out when it ends, and for each `ka.eager` call.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from types import BuiltinMethodType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ka.memory.arrays import Array, can_hold
from ka.program.jit import holders
from ka.program.jit.constants import constant_key
from ka.program.jit.draws import IteratorStandIn, is_iterator
from ka.program.jit.holders import ATTRIBUTE, ITEM, OWN_DICT, Key, Members, Variable, class_of
from ka.program.jit.matching import known_nodes
from ka.program.jit.snapshot import LINK, CallSnapshot, NodeKind, ValueNode
from ka.program.jit.source import FunctionText
from ka.program.jit.tensors import tensor_stand_in
from ka.program.numbers import NumberTrace, TracedNumber, fingerprint, is_traceable
from ka.program.stand_ins import NumPyStandIn, plain, stand_in
from ka.reads import MISSING
from ka.tracked import Tracked, example, primal


def is_number(value: Any) -> bool:
    return is_traceable(value) or issubclass(type(value), bool | Tracked)


def is_array(value: Any) -> bool:
    return issubclass(type(value), Array | NumPyStandIn) or (type(value) is np.ndarray and can_hold(value.dtype))


def is_message(value: Any) -> bool:
    """Whether it holds nothing that a call computes."""
    return all(map(is_message, value)) if type(value) is tuple else type(value) in (type(None), bool, int, float, str)


def is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if holders.is_immutable(old) and holders.is_holder(old):
        before, after = holders.members(old), holders.members(new)
        return len(before) == len(after) and all(map(is_same, before.values(), after.values()))
    return not issubclass(type(old), Tracked) and constant_key(old) == constant_key(new)


def watched_members(holder: Any, names: frozenset[str] | None) -> Members:
    found = holders.members(holder)
    return found if names is None else {key: value for key, value in found.items() if key[1] in names}


class Update:
    """`apply(known, values)` makes some changes and returns a value. What it makes is added to `known`."""

    def __init__(self) -> None:
        self.source = FunctionText()
        self.data: list[Any] = []  # the constants that came from the user, as opposed to helpers
        self.numbers: list[tuple[bool, Hashable]] = []  # whether each is traced, and how it is computed
        self.arrays: list[int] = []  # the positions in `known` of those that it adds
        self.is_pure = True  # it changes nothing that was there before

    @cached_property
    def apply(self) -> Callable[[list[Any], Any], Any]:
        function: Callable[[list[Any], Any], Any] = self.source.function("known, values")
        return function


class EffectTracker:
    """Follows the holders of a snapshot, and those that the function makes and leaves in them."""

    def __init__(self, snapshot: CallSnapshot) -> None:
        self.snapshot = snapshot
        self.known: list[Any] = []  # as the function sees them, in the order that a replay has them
        self.states: dict[int, Members] = {}  # by position in `known`, what each mutable holder held when last seen
        self.watched: dict[int, frozenset[str] | None] = {}
        self._lengths: dict[int, int] = {}  # likewise of each log
        # Logs outside the arguments that get only messages. Like a print, they show when the Python runs.
        self.unreplayed: set[int] = set()
        self.positions: dict[int, int] = {}  # by address
        self.iterators: dict[ValueNode, IteratorStandIn] = {}
        self._originals: dict[int, tuple[Any, Any]] = {}  # by the address of a substitute: it, and what it stands for
        self._constants = {id(node.value) for node in snapshot.nodes if node.kind is NodeKind.CONSTANT}

    def substitute(self, trace: NumberTrace) -> list[Any]:
        """See Note [Substitutes]. Returns the function, args and kwargs to call."""
        made: dict[ValueNode, Any] = {node: trace.add(node.value) for node in self.snapshot.number_nodes}
        for node in self.snapshot.array_nodes:
            if node.kind is NodeKind.ARRAY and node.array is not None and not issubclass(type(node.value), Array):
                made[node] = (
                    stand_in(node.value)
                    if isinstance(node.value, np.ndarray | np.void)
                    else tensor_stand_in(node.array)
                )
        self.iterators = {
            n: IteratorStandIn(n.value) for n in self.snapshot.nodes if n.is_argument and is_iterator(n.value)
        }
        made.update(self.iterators)
        for node in reversed(self.snapshot.nodes):
            if node.kind is NodeKind.HOLDER and holders.is_immutable(node.value):
                members = [member for key, member in node.members.items() if key[0] != LINK]
                if any(member in made for member in members):
                    made[node] = holders.made(type(node.value), *[made.get(each, each.value) for each in members])
        self._originals = {id(value): (value, node.value) for node, value in made.items()}
        for node in known_nodes(self.snapshot):
            position = self._add(made.get(node, node.value))
            if node.kind is NodeKind.LOG:
                self._lengths[position] = len(node.value)
                if not node.is_argument:
                    self.unreplayed.add(position)
            elif node.kind is NodeKind.HOLDER or type(node.value) is Variable:
                self.states[position], self.watched[position] = {}, node.watched
                for key, member in node.members.items():
                    if member in made and key[0] != LINK:
                        holders.put(node.value, key, made[member])
        self.rebase()
        return [made.get(node, node.value) for node in self.snapshot.nodes[0].members.values()]

    def _add(self, value: Any) -> int:
        self.positions[id(value)] = len(self.known)
        self.known.append(value)
        return len(self.known) - 1

    def forget(self, positions: list[int]) -> None:
        for position in positions:
            del self.positions[id(self.known[position])]
            self.known[position] = None

    def current(self, position: int) -> Members:
        return watched_members(self.known[position], self.watched.get(position))

    def rebase(self) -> None:
        """The changes so far are not the function's."""
        self.states = {position: self.current(position) for position in self.states}
        self._lengths = {position: len(self.known[position]) for position in self._lengths}

    def plain(self, value: Any) -> Any:
        """What the caller is to get for a value of the function's."""
        if id(value) in self._originals:
            return self._originals[id(value)][1]
        return example(value) if issubclass(type(value), TracedNumber) else plain(value)

    def convert(self, function: Callable[[Any], Any], starts: dict[int, int]) -> list[tuple[Any, Key, Any, Any]]:
        """Apply it to every member, in place. Returns the holder, key, old and new value of each that it changes."""
        changes = []
        for position in (*self.states, *self._lengths):
            holder = self.known[position]
            members = list(holders.members(holder).items())[starts.get(position, 0) :]
            others = {key: holders.converted(value, function) for key, value in members}
            if issubclass(type(holder), set):
                if any(others[key] is not value for key, value in members):
                    holders.refill(holder, [value for key, value in others.items() if key[0] == ITEM])
                continue
            for key, value in members:
                if others[key] is not value:
                    holders.put(holder, key, others[key])
                    changes.append((holder, key, value, others[key]))
            if issubclass(type(holder), dict):
                names = [name for kind, name in others if kind == ITEM]
                keys = [holders.converted(name, function) for name in names]
                if any(key is not name for key, name in zip(keys, names)):
                    holders.refill(holder, zip(keys, others.values()))
        return changes

    def update(self, value: Any) -> tuple[Update, list[Any]]:
        """The changes since the last update, then `value`. Also the numbers and arrays that it must be given."""
        writer, count = _UpdateWriter(self), len(self.known)
        lines = writer.update.source.lines
        result = writer.expression(value)
        for position, length in self._lengths.items():
            for item in self.known[position][length:]:
                if not is_message(item):
                    self.unreplayed.discard(position)
                writer.append(position, item)
                writer.update.is_pure &= position in self.unreplayed
        done = 0
        while done < len(self.states):  # which grows on the way
            for position in list(self.states)[done:]:
                length = len(lines)
                writer.changes(position, self.states[position], self.current(position))
                writer.update.is_pure &= position >= count or len(lines) == length
                done += 1
        writer.add(f"return {result}")
        return writer.update, writer.leaves

    def log_lengths(self) -> dict[int, int]:
        return dict(self._lengths)

    def changed_numbers(self) -> Iterator[ValueNode]:
        """The watched numbers that were not traced, and that have other values now."""
        for node in self.snapshot.nodes[1:]:
            if node.kind is NodeKind.HOLDER or type(node.value) is Variable:
                numbers = {
                    k: n for k, n in node.members.items() if n.kind is NodeKind.CONSTANT and is_traceable(n.value)
                }
                now = holders.members(node.value) if numbers else {}
                yield from (
                    n for key, n in numbers.items() if is_number(now.get(key)) and not is_same(n.value, now[key])
                )


class _UpdateWriter:
    def __init__(self, effects: EffectTracker) -> None:
        self._effects = effects
        self.update = Update()
        self.leaves: list[Any] = []
        self.add, self._helper = self.update.source.add, self.update.source.constant

    def _constant(self, value: Any) -> str:
        self.update.data.append(value)
        return self.update.source.new_constant(value)

    def _made(self, value: Any, expression: str) -> str:
        self.add(f"known.append({expression})")
        return f"known[{self._effects._add(value)}]"

    def _leaf(self, value: Any) -> str:
        self.leaves.append(value)
        return f"values[{len(self.leaves) - 1}]"

    def expression(self, value: Any) -> str:
        effects, cls = self._effects, class_of(value)
        if is_number(value):
            self.update.numbers.append((issubclass(type(primal(value)), TracedNumber), fingerprint(value)))
            return self._leaf(value)
        if id(value) in effects.positions:
            return f"known[{effects.positions[id(value)]}]"
        if is_array(value):
            self.update.arrays.append(len(effects.known))
            return self._made(value, self._leaf(value))
        if cls is IteratorStandIn:
            return self._constant(value.source)
        if cls is BuiltinMethodType and not issubclass(type(value.__self__), ModuleType | type | type(None)):
            return f"{self.expression(value.__self__)}.{value.__name__}"
        if id(value) in effects._constants or not holders.is_holder(value):
            return self._constant(value)
        if cls is FunctionType:
            if "<" not in value.__code__.co_qualname:
                return self._constant(value)
            parts = [self._constant(holders.code_of(value)), self._constant(value.__globals__)]
            parts += map(self.expression, holders.members(value).values())
            return self._made(value, f"{self._helper(holders.function_like)}({', '.join(parts)})")
        if holders.is_immutable(value):
            items = "".join(f"{self.expression(member)}, " for member in holders.members(value).values())
            return f"({items})" if cls is tuple else f"{self._helper(holders.made)}({self._constant(cls)}, {items})"
        return self._new_holder(value)

    def _new_holder(self, value: Any) -> str:
        """Empty for now, as it may be part of a cycle."""
        effects, cls = self._effects, class_of(value)
        maxlen = value.maxlen if issubclass(cls, deque) else None
        made = {list: "[]", dict: "{}"}.get(cls) or f"{self._helper(holders.blank)}({self._constant(cls)}, {maxlen})"
        name, position = self._made(value, made), len(effects.known) - 1
        state: Members = {(ATTRIBUTE, "maxlen"): maxlen} if issubclass(cls, deque) else {}
        effects.states[position] = state
        if (
            OWN_DICT[1] in holders.attribute_names(cls)
            and id(own := holders.attribute(value, "__dict__")) not in effects.positions
        ):
            self._made(own, f"{self._helper(holders.attribute)}({name}, '__dict__')")
            effects.states[position + 1], state[OWN_DICT] = {}, own
        return name

    def append(self, position: int, item: Any) -> None:
        line = f"known[{position}].append({self.expression(item)})"
        if position in self._effects.unreplayed:  # which a later part of the call may yet change
            line = f"if {position} not in {self._helper(self._effects.unreplayed)}: {line}"
        self.add(line)

    def changes(self, position: int, old: Members, new: Members) -> None:
        holder, name = self._effects.known[position], f"known[{position}]"
        cls = type(holder)
        changed = [key for key, value in new.items() if not is_same(old.get(key, MISSING), value)]
        removed = [key for key in old if key not in new]
        before, after = ([key for key in members if key[0] == ITEM] for members in (old, new))
        if issubclass(cls, dict):
            kept = [key for key in before if key in new]
            if kept != after[: len(kept)]:  # an item is put last by taking it out first
                removed, changed = before, [*after, *[key for key in changed if key[0] != ITEM]]
        elif len(before) != len(after) or (issubclass(cls, set) and any(key[0] == ITEM for key in changed)):
            items = ", ".join(self.expression(new[key]) for key in after)
            self.add(f"{self._helper(holders.refill)}({name}, [{items}])")
            removed, changed = [], [key for key in changed if key[0] != ITEM]
        for key, value in [*[(key, MISSING) for key in removed], *[(key, new[key]) for key in changed]]:
            index = (
                self._constant(key[1]) if key in old or type(key[1]) is str or cls is list else self.expression(key[1])
            )
            if cls in (dict, list) and value is not MISSING:
                self.add(f"{name}[{index}] = {self.expression(value)}")
            else:
                self.add(f"{self._helper(holders.put)}({name}, ({key[0]!r}, {index}), {self.expression(value)})")

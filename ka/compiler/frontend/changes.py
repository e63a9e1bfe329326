"""Stores into lists, dicts and objects from a run-time branch or loop, which joins them as it does variables."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.values import Instance, List, Mutable, ages


class MemberSlot(NamedTuple):
    """One member of a list, or one field of a record."""

    holder: List | Instance
    key: Any

    @property
    def container(self) -> Any:
        return self.holder.members if isinstance(self.holder, List) else self.holder.fields

    def get(self) -> Any:
        return self.container[self.key]


class Changes:
    """What one side of a branch, or one trip of a loop, stores into values that were made before it."""

    def __init__(self) -> None:
        self.age = next(ages)
        self.values: dict[MemberSlot, Any] = {}  # while applied, those that were replaced

    def _swap(self) -> None:
        for slot, value in self.values.items():
            self.values[slot], slot.container[slot.key] = slot.get(), value

    @contextmanager
    def applied(self, t: Trace) -> Iterator[None]:
        outer, t.changes = t.changes, self
        self._swap()
        try:
            yield
        finally:
            self._swap()
            t.changes = outer


def store(t: Trace, slot: MemberSlot, value: Any) -> None:
    """A store that the user wrote. Only an existing slot can change at run time."""
    holder = slot.holder
    if holder.owner is None or (isinstance(holder, Instance) and slot.key not in holder.fields):
        t.require_changeable(holder, name_of(holder))
    settle(t, slot, value)


def settle(t: Trace, slot: MemberSlot, value: Any) -> None:
    if t.changes and slot.holder.age < t.changes.age:
        t.changes.values.setdefault(slot, slot.get())
    slot.container[slot.key] = value


def name_of(holder: Mutable) -> str:
    return holder.cls.__name__ if isinstance(holder, Instance) else "list"

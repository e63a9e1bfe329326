"""`holder[index] += operand` and its relatives. A sum into an argument's element is one step, as when compiled."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ka_debug.views import CheckedArray, has_index_array

if TYPE_CHECKING:
    from ka_debug.hooks import Hooks

Combine: TypeAlias = Callable[[Any, Any], Any]
Write: TypeAlias = Callable[[Combine, Any, Any], None]  # ends an update, given its operator, old value and operand

SUMS = ("Add", "Sub")


class UpdateTarget:
    """Subscripting this reads an element, and keeps the place for `Hooks.update`."""

    def __init__(self, hooks: Hooks, holder: Any, name: str) -> None:
        self._hooks, self._holder, self._is_sum = hooks, holder, name in SUMS

    def __getitem__(self, index: Any) -> tuple[Any, Write]:
        holder = self._holder
        if type(holder) is not CheckedArray and self._is_sum:
            return Forwarder(self._hooks).place(holder, index)
        if type(holder) is CheckedArray and holder.names_element(index):
            return holder.place(index, self._is_sum)

        if type(holder) is CheckedArray and has_index_array(index):
            return None, lambda combine, old, operand: holder.update(combine, operand, self._is_sum, index)

        def write(combine: Combine, old: Any, operand: Any) -> None:
            new = combine(old, operand)
            if type(holder) is not CheckedArray:  # whose part has been changed in place
                holder[index] = new

        return holder[index], write


class _HeldRead(NamedTuple):
    view: CheckedArray
    key: Any
    value: Any
    write: Write


class Forwarder:
    """Follows a sum through an object whose `__getitem__` gives an argument's element, and whose `__setitem__` stores
    what it is given back there. Reads are held back until it is known which one that is.
    """

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._reads: list[_HeldRead] = []
        self._sum: tuple[Any, Combine, Any, Any] | None = None  # the new value, and how it was made

    def place(self, holder: Any, index: Any) -> tuple[Any, Write]:
        def write(combine: Combine, old: Any, operand: Any) -> None:
            self._sum = combine(old, operand), combine, old, operand
            with self._as(self):
                holder[index] = self._sum[0]
            self._record_reads(but=None)

        with self._as(self):
            old = holder[index]
        self._record_reads(but=old)
        return old, write

    def read(self, view: CheckedArray, index: Any) -> Any:
        self._reads.append(_HeldRead(view, index, *view.place(index, True)))
        return self._reads[-1].value

    def write(self, view: CheckedArray, index: Any, value: Any) -> None:
        if self._sum and value is self._sum[0]:
            for n, read in enumerate(self._reads):
                if read.value is self._sum[2] and read.view.address(read.key) == view.address(index):
                    return self._reads.pop(n).write(*self._sum[1:])
        with self._as(None):
            view[index] = value

    def _record_reads(self, but: Any) -> None:
        for read in self._reads:
            if read.value is not but:
                read.view[read.key]
        self._reads = [read for read in self._reads if read.value is but]

    @contextmanager
    def _as(self, forwarder: Forwarder | None) -> Iterator[None]:
        outer, self._hooks.forwarder = self._hooks.forwarder, forwarder
        try:
            yield
        finally:
            self._hooks.forwarder = outer

"""Finds conflicting accesses that nothing orders.

Two accesses to the same bytes conflict if different items make them, unless both are reads or both are atomic,
as `+=` and `-=` on an argument are. Only a barrier orders them, and only within its group. The verdict does not
depend on the order in which the items ran, provided that groups run one after another.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ka.errors import RaceError
from ka.location import Location
from ka_debug.items import Item

READ, WRITE, ATOMIC, ADD = range(4)
_VERBS = ("reads", "writes", "atomically updates", "adds to")
_CONFLICTS = ((WRITE, ATOMIC, ADD), (WRITE, READ, ATOMIC, ADD), (WRITE, READ), (WRITE, READ))


class MemoryAccess(NamedTuple):
    item: Item
    phase: int  # how many barriers the launch had passed
    kind: int
    array: str
    indices: tuple[Any, ...]
    place: Any  # `Races.locate` turns it into a line, and only when there is a race
    view: str = ""  # the subscripts between the array and `indices`


class Races:
    """The history of one address space, in cells of `granule` bytes."""

    def __init__(self, granule: int, locate: Callable[[Any], Location | None] = lambda place: place) -> None:
        self.granule = granule
        self.locate = locate
        # For each kind and cell: the first access of all, then those of up to two items in the latest phase.
        self._seen: tuple[dict[int, list[MemoryAccess]], ...] = ({}, {}, {}, {})
        self.last_writer: dict[int, Item] = {}  # by address

    def record(self, address: int, nbytes: int, access: MemoryAccess) -> None:
        item, phase = access.item, access.phase
        if access.kind != READ:
            self.last_writer[address] = item
        for cell in range(address, address + nbytes, self.granule):
            for kind in _CONFLICTS[access.kind]:
                for other in self._seen[kind].get(cell, ()):
                    if other.item is not item and (other.phase == phase or other.item.group != item.group):
                        raise self._error(other, access)
            history = self._seen[access.kind].get(cell)
            if history is None:
                self._seen[access.kind][cell] = [access]
            elif history[-1].phase != phase:
                history[1:] = [access]
            elif len(history) < 3 and history[-1].item is not item:
                history.append(access)

    def _error(self, first: MemoryAccess, second: MemoryAccess) -> RaceError:
        if first.item.group == second.item.group:
            cause = "with no barrier between them"
            remedy = "Put a ka.barrier() between the accesses, use atomics for both, or give each item its own element."
        else:
            cause = "in different workgroups, which nothing orders"
            remedy = "Use atomics for both, give each item its own element, or split the kernel into two launches."
        if first.array != second.array:
            cause += f" ({first.array} and {second.array} overlap)"
        lines = [
            f"race in kernel {first.item.grid.kernel}: {_told(first)} and {_told(second)}, {cause}. {remedy}",
            f"{_told(first)}:",
            *([earlier.describe()] if (earlier := self.locate(first.place)) else []),
            f"{_told(second)}:",
        ]
        return RaceError("\n".join(lines), self.locate(second.place))


def _told(access: MemoryAccess) -> str:
    return f"{access.item.name} {_VERBS[access.kind]} {access.array}{access.view}{subscript(access.indices)}"


def subscript(parts: Iterable[Any]) -> str:
    def spelt(part: Any) -> str:
        if not isinstance(part, slice):
            return str(int(part))
        return ":".join("" if end is None else spelt(end) for end in (part.start, part.stop, part.step)).removesuffix(
            ":"
        )

    return f"[{', '.join(map(spelt, parts)) or '()'}]"


def address_of(array: np.ndarray[Any, Any]) -> int:
    return int(array.__array_interface__["data"][0])


def granule_of(arrays: Iterable[np.ndarray[Any, Any]]) -> int:
    """The largest cell that no element of these arrays covers only in part."""
    return math.gcd(*(n for a in arrays if a.size for n in (address_of(a), a.itemsize, *a.strides))) or 1

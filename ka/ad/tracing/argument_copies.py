"""A function gets a copy of each differentiated array. This refuses one that could tell the copy from the original.

That takes a second name for the same memory, be it another argument or a captured array, and a write under one name
that is then read under the other.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from ka import trees
from ka.abi.contract import Allocation
from ka.ad.tracing.aliases import is_replayed, same_bits
from ka.errors import DifferentiationError, LaunchError
from ka.memory import overlap
from ka.memory.arrays import Array
from ka.memory.interop.foreign import as_array, borrow
from ka.memory.interop.tensors import is_tensor
from ka.memory.views import allocation_of, is_writable, peek
from ka.tracebacks import calling_line
from ka.tracked import Tracked

_MAX_VISITED = 256  # objects that are searched for a second name that ka cannot see in use


def array_or_none(leaf: Any) -> Array | None:
    """An object may hold arrays that ka refuses, which then count as anything else does."""
    try:
        return None if isinstance(leaf, Tracked | float | int) else as_array(leaf)
    except LaunchError:
        return None


class _ArgumentCopy:
    def __init__(self, original: Array, copy: Array, name: Callable[[], str]) -> None:
        self.original, self.copy, self.name = original, copy, name
        self.is_written = self.is_stale = False
        self.contents: Array | None = None  # of the original, if the function can change it unseen


class ArgumentCopies:
    def __init__(self) -> None:
        self._by_copy: dict[Allocation, _ArgumentCopy] = {}
        self._by_original: dict[Allocation, list[_ArgumentCopy]] = {}
        self._shared: list[_ArgumentCopy] = []
        self._others: Sequence[Any] = ()

    def add(self, original: Array, copy: Array, name: Callable[[], str]) -> None:
        if is_writable(original):  # else only a copy could be updated, and was meant
            self._by_copy[allocation_of(copy)] = entry = _ArgumentCopy(original, copy, name)
            self._by_original.setdefault(allocation_of(original), []).append(entry)
            if allocation_of(original).shared:
                self._shared.append(entry)

    def watch(self, f: Any, others: Sequence[Any]) -> None:
        """`f` is about to run, with `others` as its arguments that are not differentiated."""
        self._others = others
        for array in _foreign_arrays([*others, f]) if self._shared and not is_replayed() else ():
            for entry in self._originals_in(array):
                if entry.contents is None and entry.original.backend.device.is_host:
                    entry.contents = borrow(np.array(peek(entry.original)))

    def forget(self) -> None:
        self._by_copy, self._by_original, self._shared, self._others = {}, {}, [], ()

    @cached_property
    def _passed_too(self) -> list[_ArgumentCopy]:
        """Those that the function also has as another library's array, whose reads ka does not see."""
        arrays = _foreign_arrays(self._others) if self._shared else ()
        return [entry for array in arrays for entry in self._originals_in(array)]

    def _originals_in(self, array: Array) -> list[_ArgumentCopy]:
        allocation = allocation_of(array)
        entries = self._by_copy.values() if allocation.shared else self._by_original.get(allocation, ())
        return [entry for entry in entries if overlap.shares(entry.original, array)] if entries else []

    def lie_in(self, allocations: Sequence[Allocation]) -> bool:
        """Whether a copy or an original does. Another library's memory may hold one all the same."""
        return not (self._by_copy.keys().isdisjoint(allocations) and self._by_original.keys().isdisjoint(allocations))

    def accessed(self, read: Sequence[Array], written: Sequence[Array]) -> None:
        by_copy, by_original = self._by_copy, self._by_original
        for array in read:
            allocation = allocation_of(array)
            if entry := by_copy.get(allocation):
                if entry.is_stale or (entry.contents is not None and not same_bits(entry.original, entry.contents)):
                    raise _refusal(entry, "this reads the argument after its memory was changed under another name")
            for entry in self._originals_in(array) if allocation.shared or allocation in by_original else ():
                if entry.is_written:
                    raise _refusal(entry, "this reads its memory under another name, after the argument was updated")
        for array in written:
            allocation = allocation_of(array)
            if (entry := by_copy.get(allocation)) and not entry.is_written:
                if entry in self._passed_too:
                    raise _refusal(entry, "this updates it, and another argument has the same memory")
                entry.is_written = True
                for twin in self._originals_in(entry.original):
                    twin.is_stale |= twin is not entry
            for entry in self._originals_in(array) if allocation.shared or allocation in by_original else ():
                entry.is_stale = True


def _refusal(entry: _ArgumentCopy, problem: str) -> DifferentiationError:
    return DifferentiationError(
        f"the function has a copy of the differentiated {entry.name()}, so it would not do what a plain call does: "
        f"{problem}. Pass a .copy() of the array if the two are meant to be apart, or else take one from the other "
        "inside the function.",
        calling_line(),
    )


@lru_cache(maxsize=256)
def _names(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*[_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)])


def _foreign_arrays(roots: Sequence[Any]) -> Iterator[Array]:
    """Other libraries' arrays that these values hold, or these functions name, nearest first."""
    pending, seen = deque(roots), dict[int, Any]()
    while pending and len(seen) < _MAX_VISITED:
        value = pending.popleft()
        if id(value) in seen or isinstance(value, int | float | str):
            continue
        seen[id(value)] = value
        if isinstance(value, np.ndarray) or is_tensor(value):
            if (array := array_or_none(value)) is not None:
                yield array
        elif isinstance(value, MethodType):
            pending += [value.__self__, value.__func__]
        elif isinstance(value, partial):
            pending += [value.func, value.args, value.keywords]
        elif isinstance(value, FunctionType):
            pending += [value.__defaults__, *_captured(value)]
        elif record := trees.members(value):
            pending += record[1][:_MAX_VISITED]


def _captured(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue
    if not str(function.__globals__.get("__name__")).startswith("ka."):
        yield from map(function.__globals__.get, _names(function.__code__))

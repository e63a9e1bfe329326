"""Anything that can be iterated over, seen as an `IndexedIterator`."""

from __future__ import annotations

from collections.abc import Sequence
from enum import EnumMeta
from functools import partial
from inspect import isgeneratorfunction
from typing import Any, cast

import numpy as np

from ka.compiler.frontend import arguments, arrays, extents, mappings
from ka.compiler.frontend.branches import each_option, pick
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import index_value, present, without
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.mappings import is_mapping
from ka.compiler.frontend.ranges import Range
from ka.compiler.frontend.special_methods import call_special, special_method
from ka.compiler.frontend.values import (
    Abstract,
    Choice,
    DictView,
    GeneratorObject,
    IndexedIterator,
    LazyObject,
    List,
    kind_of,
)
from ka.ir import Const, Value

MAX_UNROLLED = 10_000


def iterator_of(t: Trace, value: Any) -> IndexedIterator:
    found = iterator_or_generator(t, value)
    return cast(IndexedIterator, found.iterate(t)) if isinstance(found, GeneratorObject) else found


def iterator_or_generator(t: Trace, value: Any) -> IndexedIterator | GeneratorObject:
    value = present(t, value)
    if isinstance(value, Choice) and (numbers := list(filter(kind_of, value.options))):  # as a sum of arrays starts
        value = without(t, value, numbers[0], "this is a number, which cannot be iterated over. Start from np.zeros")
    if isinstance(value, GeneratorObject):
        return value
    if isinstance(value, range):
        value = Range.of(value)
    elif isinstance(value, np.ndarray):
        value = arrays.captured(t, value, "this array")
    if isinstance(value, Abstract) and (iterator := value.iterate(t)):
        return iterator
    if isinstance(value, Choice):
        count = each_option(t, value, lambda option: iterator_of(t, option).count)
        return IndexedIterator(
            count, lambda n: each_option(t, value, lambda option: iterator_of(t, option).member(n)), False
        )
    if special_method(t, value, "__iter__") and (isinstance(value, Abstract | tuple) or listed(t, value) is None):
        compiled = partial(call_special, t, value, "__iter__")
        if not isinstance(value, LazyObject):
            return iterator_or_generator(t, compiled())
        ways = [compiled, partial(arguments.iterated, t, value)]
        if isgeneratorfunction(value.cls.__iter__):  # where Python can run it, it may do what a kernel cannot
            ways.reverse()
        return iterator_or_generator(t, arguments.compiled_or_read(t, *ways))
    if isinstance(value, List | DictView) and not isinstance(value, LazyObject):
        return IndexedIterator(count := len(value.members), lambda n: _current_member(t, value, count, n), True)
    found = listed(t, value)
    if found is None:
        if isinstance(value, LazyObject) and hasattr(value.cls, "__iter__"):
            return iterator_of(t, arguments.iterated(t, value))
        t.refuse(f"{describe(value)} cannot be iterated over or unpacked. Use a range, a tuple or an array.")
    return of_members(t, found)


def _current_member(t: Trace, holder: List | DictView, length: int, position: Any) -> Any:
    """A loop over a list or dict sees what earlier trips stored in it."""
    require_length(t, holder, length)
    return of_members(t, holder.members).member(position)


def require_length(t: Trace, holder: List | DictView, length: int) -> None:
    if len(holder.members) != length:
        t.refuse("this changed its length while it was being iterated over. Iterate over a copy.")


def of_members(t: Trace, found: Sequence[Any]) -> IndexedIterator:
    return IndexedIterator(
        len(found), lambda n: found[n] if isinstance(n, int) else pick(t, index_value(t, n), found), True
    )


def unfiltered(t: Trace, value: Any) -> IndexedIterator:
    """An iterator with no filter left to apply."""
    iterator = iterator_of(t, value)
    return of_members(t, _all_members(t, iterator)) if iterator.filtered else iterator


def reusable(t: Trace, value: Any) -> IndexedIterator | GeneratorObject:
    """As `iterator_or_generator`, for a caller that will hand it on to a loop."""
    found = iterator_or_generator(t, value)
    if isinstance(found, IndexedIterator):
        found.consumed = False
    return found


def listed(t: Trace, value: Any) -> Sequence[Any] | None:
    """The members of a container that the compiler holds."""
    if isinstance(value, tuple):
        return value if type(value) is tuple else tuple(tuple.__iter__(value))
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, List | DictView):
        return tuple(value.members)
    if is_mapping(value):
        return arguments.keys(t, value) if isinstance(value, LazyObject) else list(mappings.entries(t, value))
    if isinstance(value, list | set | frozenset | EnumMeta):
        found: Sequence[Any] = t.guards.contents(value) if isinstance(value, list | set) else tuple(value)
        if isinstance(value, set | frozenset) and not all(map(kind_of, found)):
            return sorted(found, key=repr)  # its own order differs between processes
        return found
    return None


def unrolled_count(t: Trace, iterator: IndexedIterator) -> int:
    if not isinstance(iterator.count, int):
        t.prefer_constant(iterator.count)
        count = index_value(t, iterator.count)
        if (t.pins_lengths or extents.follows_from_rows(t, count)) and (found := extents.pin(t, count)):
            iterator.count = found.value
    if not isinstance(iterator.count, int):
        t.try_constant_loops(index_value(t, iterator.count))
        t.refuse(
            "the length of this must be known at compile time. Loop over it with a plain `for`, "
            "or take the length from a literal, a global or an argument wrapped in ka.Static."
        )
    if iterator.count > MAX_UNROLLED:
        t.refuse(
            f"this would unroll {iterator.count:,} times, and the limit is {MAX_UNROLLED:,}. Use a plain `for` loop."
        )
    return iterator.count


def members(t: Trace, value: Any, expected: int | None = None) -> list[Any]:
    """All the members. A run-time length is checked to be `expected`, where that is given."""
    if type(value) is tuple:
        return list(value)
    iterator = iterator_of(t, value)
    if expected is not None and not isinstance(iterator.count, int):
        if t.kernel.boundscheck:
            fits = t.op("eq", index_value(t, iterator.count), expected)
            t.check(fits, "KernelIndexError", [f"this must have exactly {expected} elements"])
        iterator.count = expected
    return _all_members(t, iterator)


def _all_members(t: Trace, iterator: IndexedIterator) -> list[Any]:
    found = []
    for position in range(unrolled_count(t, iterator)):
        member = iterator.member(position)
        if not iterator.filtered:
            found.append(member)
        elif constant_filter(t, member[0]):
            found.append(member[1]())
    return found


def constant_filter(t: Trace, kept: Value) -> bool:
    if not isinstance(kept, Const):
        t.refuse(
            "this comprehension's `if` depends on run-time values, so its length is not known at compile time. "
            "Pass it straight to sum(), any(), all() or a `for`, or use a conditional expression."
        )
    return bool(kept.value)

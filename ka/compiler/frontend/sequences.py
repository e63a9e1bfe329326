"""Anything that can be iterated over, seen as a `Series`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import EnumMeta
from functools import partial
from typing import Any

import numpy as np

from ka.compiler.frontend import arguments, arithmetic, arrays, attributes
from ka.compiler.frontend.branches import each_option, pick
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import index_value, present
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.values import (
    Abstract,
    Argument,
    Choice,
    DictView,
    List,
    Range,
    Record,
    Series,
    View,
    integer,
    kind_of,
)
from ka.ir import Const, Value

MAX_UNROLLED = 10_000


def series_of(t: Trace, value: Any) -> Series:
    value = present(t, value)
    if isinstance(value, Series):
        if value.consumed:
            t.refuse("this iterator has been used already, and is empty. Make it again, or make a tuple of it.")
        value.consumed = True
        return value
    if isinstance(value, range):
        value = Range(value.start, value.step, max(0, -((value.start - value.stop) // value.step)))
    if isinstance(value, Range):
        return Series(value.count, lambda n: range_member(t, value, n), unrolled=False)
    if isinstance(value, np.ndarray):
        value = arrays.captured(t, value, "this array")
    if isinstance(value, View) and value.shape:
        return Series(integer(value.shape[0]), lambda n: arrays.row(t, value, index_value(t, n)), unrolled=False)
    if isinstance(value, Choice):
        count = each_option(t, value, lambda option: series_of(t, option).count)
        return Series(count, lambda n: each_option(t, value, lambda option: series_of(t, option).member(n)), False)
    if isinstance(value, Abstract | tuple) and attributes.special_method(t, value, "__iter__"):
        compiled = partial(attributes.call_special, t, value, "__iter__")
        if not isinstance(value, Argument):
            return series_of(t, compiled())
        return series_of(t, arguments.compiled_or_read(t, compiled, partial(arguments.iterated, t, value)))
    if isinstance(value, List | DictView) and not isinstance(value, Argument):
        return Series(count := len(value.members), lambda n: _current_member(t, value, count, n), True)
    found = listed(t, value)
    if found is None:
        if attributes.special_method(t, value, "__iter__"):
            return series_of(t, attributes.call_special(t, value, "__iter__"))
        if isinstance(value, Argument) and hasattr(value.cls, "__iter__"):
            return series_of(t, arguments.iterated(t, value))
        t.refuse(f"{describe(value)} cannot be iterated over or unpacked. Use a range, a tuple or an array.")
    return of_members(t, found)


def _current_member(t: Trace, holder: List | DictView, length: int, position: Any) -> Any:
    """A loop over a list or dict sees what earlier trips stored in it."""
    require_length(t, holder, length)
    return of_members(t, holder.members).member(position)


def require_length(t: Trace, holder: List | DictView, length: int) -> None:
    if len(holder.members) != length:
        t.refuse("this changed its length while it was being iterated over. Iterate over a copy.")


def of_members(t: Trace, found: Sequence[Any]) -> Series:
    return Series(len(found), lambda n: found[n] if isinstance(n, int) else pick(t, index_value(t, n), found), True)


def plain_series(t: Trace, value: Any) -> Series:
    """A series with no filter left to apply."""
    series = series_of(t, value)
    return of_members(t, _all_members(t, series)) if series.filtered else series


def range_member(t: Trace, span: Range, position: Any) -> Any:
    return arithmetic.binary(t, "add", arithmetic.binary(t, "mul", position, span.step), span.start)


def listed(t: Trace, value: Any) -> Sequence[Any] | None:
    """The members of a container that the compiler holds."""
    if isinstance(value, tuple):
        return value if type(value) is tuple else tuple(tuple.__iter__(value))
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, List | DictView):
        return tuple(value.members)
    if is_mapping(value):
        return arguments.keys(t, value) if isinstance(value, Argument) else list(entries(t, value))
    if isinstance(value, list | set | frozenset | EnumMeta):
        found: Sequence[Any] = t.guards.contents(value) if isinstance(value, list | set) else tuple(value)
        if isinstance(value, set | frozenset) and not all(map(kind_of, found)):
            return sorted(found, key=repr)  # its own order differs between processes
        return found
    return None


def is_mapping(value: Any) -> bool:
    return issubclass(value.cls, dict) if isinstance(value, Record) else isinstance(value, Mapping)


def entries(t: Trace, value: Any) -> dict[Any, Any]:
    if not is_mapping(value):
        t.refuse(f"a dict is needed here, not {describe(value)}.")
    return value.fields if isinstance(value, Record) else dict(t.guards.contents(value))


def unrolled_count(t: Trace, series: Series) -> int:
    if not isinstance(series.count, int):
        t.prefer_constant(series.count)
        t.try_constant_loops(index_value(t, series.count))
        t.refuse(
            "the length of this must be known at compile time. Loop over it with a plain `for`, "
            "or take the length from a literal, a global or an argument wrapped in ka.Static."
        )
    if series.count > MAX_UNROLLED:
        t.refuse(
            f"this would unroll {series.count:,} times, and the limit is {MAX_UNROLLED:,}. Use a plain `for` loop."
        )
    return series.count


def members(t: Trace, value: Any, expected: int | None = None) -> list[Any]:
    """All the members. A run-time length is checked to be `expected`, where that is given."""
    if type(value) is tuple:
        return list(value)
    series = series_of(t, value)
    if expected is not None and not isinstance(series.count, int):
        if t.kernel.boundscheck:
            fits = t.op("eq", index_value(t, series.count), expected)
            t.check(fits, "KernelIndexError", [f"this must have exactly {expected} elements"])
        series.count = expected
    return _all_members(t, series)


def _all_members(t: Trace, series: Series) -> list[Any]:
    found = []
    for position in range(unrolled_count(t, series)):
        member = series.member(position)
        if not series.filtered:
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

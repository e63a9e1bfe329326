"""np.searchsorted, np.interp and np.select: their arguments and types. `lookup_functions` does the work."""

from __future__ import annotations

from functools import reduce
from typing import Any

from ka.compiler.frontend import kinds, operators, sequences, subscripts
from ka.compiler.frontend import small_arrays as small
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import convert, index_value, numeric, parts_as
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.registry import Handler, from_library
from ka.compiler.frontend.values import Builtin, IndexedIterator, number
from ka.ir import BOOL, F64


def _member(t: Trace, source: IndexedIterator, position: Any) -> Any:
    value, kind = numeric(t, source.member(position), "a member of a sequence of one axis")
    return convert(t, value, kind.strong)


def _real(t: Trace, value: Any, name: str) -> Any:
    if numeric(t, value)[1].is_complex:
        t.refuse(f"np.{name} needs real numbers here, as complex ones have no order. Use abs() or .real.")
    return value


def _double(t: Trace, value: Any) -> Any:
    value, kind = numeric(t, value)
    return convert(t, value, kinds.promote(kind, Kind(F64)))


def _searchsorted(t: Trace, a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    if not isinstance(side, str) or side not in ("left", "right"):
        t.refuse(f'the side of np.searchsorted must be "left" or "right", not {describe(side)}.')
    source = sequences.unfiltered(t, a if sorter is None else sorter)
    if sorter is not None:
        _require_same_length(t, source, sequences.unfiltered(t, a), "the array and its sorter")
        order = source
        source = IndexedIterator(order.count, lambda n: subscripts.get(t, a, order.member(n)), False)
    member = Builtin(lambda t, n: _real(t, _member(t, source, n), "searchsorted"))

    def search(value: Any) -> Any:
        value, kind = numeric(t, _real(t, value, "searchsorted"))
        return from_library(t, "insertion_point", source.count, member, convert(t, value, kind.strong), side == "right")

    return small.elementwise(t, search, v)


def _require_same_length(t: Trace, first: IndexedIterator, second: IndexedIterator, which: str) -> None:
    is_same = t.op("eq", index_value(t, first.count), index_value(t, second.count))
    t.check(is_same, "KernelAssertionError", [f"{which} differ in length"])


def _interp(t: Trace, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    points, values = sequences.unfiltered(t, xp), sequences.unfiltered(t, fp)
    if 0 in (points.count, values.count):
        t.refuse("np.interp needs at least one point.")
    if isinstance(points.count, int) and isinstance(values.count, int) and points.count != values.count:
        t.refuse(f"np.interp has {points.count} points and {values.count} values. Give one value for each point.")
    _require_same_length(t, points, values, "the points and the values of np.interp")
    t.check(t.op("lt", 0, index_value(t, points.count)), "KernelAssertionError", ["np.interp needs at least one point"])
    point = Builtin(lambda t, n: _double(t, _real(t, _member(t, points, n), "interp")))
    value = Builtin(lambda t, n: _double(t, _member(t, values, n)))
    if period is None:
        name, rest = "interpolated", [end if end is None else _double(t, end) for end in (left, right)]
    else:
        name, rest = "interpolated_periodically", [_double(t, period)]

    def interpolate(at: Any) -> Any:
        return from_library(t, name, _double(t, _real(t, at, "interp")), points.count, point, value, *rest)

    return small.elementwise(t, interpolate, x)


def _select(t: Trace, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    def kind_of(value: Any) -> Kind:
        return value.kind if isinstance(value, View) else numeric(t, value, "a condition or choice of np.select")[1]

    def operands(values: Any) -> tuple[Any, ...]:
        return tuple(small.as_array(t, x) if small.is_array_like(x) else x for x in sequences.members(t, values))

    conditions, choices = operands(condlist), operands(choicelist)
    (default,) = operands((default,))
    if len(conditions) != len(choices) or not conditions:
        t.refuse(f"np.select has {len(conditions)} conditions and {len(choices)} choices. Give one or more of each.")
    if any(kind_of(condition).type is not BOOL for condition in conditions):
        t.refuse("the conditions of np.select must be bools. Compare the number with 0.")
    common = reduce(kinds.promote, map(kind_of, (*choices, default))).strong

    def first_true(result: Any, *rest: Any) -> Any:
        parts = parts_as(t, result, common)
        for condition, choice in reversed(list(zip(rest, rest[len(conditions) :]))):
            holds = operators.truth(t, condition)
            parts = tuple(t.select(holds, *pair) for pair in zip(parts_as(t, choice, common), parts))
        return number(common, *parts)

    return small.elementwise(t, first_true, default, *conditions, *choices)


HANDLERS: dict[str, Handler] = {"searchsorted": _searchsorted, "interp": _interp, "select": _select}

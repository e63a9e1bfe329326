"""The group operations of `ka.language`. With a `width` they act on each run of that many items."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ka.compiler.frontend import registry
from ka.compiler.frontend import small_arrays as small
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import constant_int, index_value, numeric, parts_as, present
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.library import structures
from ka.compiler.frontend.registry import from_library
from ka.compiler.frontend.structured import StructuredView
from ka.compiler.frontend.values import Builtin, Choice, Instance, List, integer, kind_of, number
from ka.ir import BOOL, I32, I64, U8, Const, Value, const
from ka.ir.hints import Within
from ka.ir.sites import Field


def _items(t: Trace) -> int:
    return math.prod(t.space.workgroup)


def _run_width(t: Trace, width: Any) -> int:
    """A power of two, and no larger than the one that holds the whole group."""
    t.observe_groups()
    whole = 1 << (_items(t) - 1).bit_length()
    if width is None:
        return whole
    found = constant_int(t, width, "the width")
    if found < 1 or found & (found - 1) or isinstance(width, bool):
        t.refuse(f"the width must be a power of two, such as 32, and is {width}. Leave it out for the whole group.")
    if found > _items(t) and not t.space.workgroup_given:
        t.refuse(f"the width {found} is over this backend's default of {_items(t)} items a group. Pass a `workgroup`.")
    return min(found, whole)


def _each_number(t: Trace, x: Any, change: Callable[[Any, Kind], Any]) -> Any:
    if isinstance(x := present(t, x), tuple | List | Instance | StructuredView):
        return structures.map_members(t, x, lambda member: _each_number(t, member, change))
    if isinstance(x := small.without_number(t, x), Choice):
        x = small.as_array(t, x)
    return small.elementwise(t, lambda value: change(*numeric(t, value, "the argument of a group operation")), x)


def _combined(t: Trace, action: str, how: str, x: Any, width: Any) -> Any:
    """`action` is "reduce" or "scan", and `how` is the op that combines two values."""
    run = _run_width(t, width)

    def of_part(part: Value) -> Value:
        if width is not None:
            return t.emit(f"run_{action}", (part, const(run)), (part.type,), attr=how)[0]
        return t.emit(f"group_{action}", (part,), (part.type,), attr=how if action == "reduce" else None)[0]

    def of_number(value: Any, kind: Kind) -> Any:
        if kind.is_complex and how != "add":
            t.refuse("complex numbers have no order. Use abs() or .real.")
        if kind.type is BOOL and how == "add":  # a count, as in np.sum
            kind = Kind(I64, kind.weak)
        parts = [t.cast(part, U8) if part.type is BOOL else part for part in parts_as(t, value, kind)]
        return number(kind, *[t.cast(of_part(part), t.storage(kind)) for part in parts])

    return _each_number(t, x, of_number)


def _moved(t: Trace, x: Any, source: Value, within: Within | None) -> Any:
    if within and not within.is_checked:  # this stays only as a check of the source, which serves all the members
        t.emit("group_broadcast", (const(0, I32), source), (I32,), attr=within)
        within = Within(within.width, True)

    def of_part(part: Value) -> Value:
        return t.emit("group_broadcast", (part, source), (part.type,), attr=within)[0]

    return _each_number(t, x, lambda value, kind: number(kind, *map(of_part, parts_as(t, value, kind))))


def _run_start(t: Trace, width: int) -> Value:
    return const(0) if width >= _items(t) else t.op("and", t.linear_id("local_id"), -width)


def _broadcast(t: Trace, x: Any, lane: Any = None, width: Any = None, *, item: Any = None) -> Any:
    if (lane is None) == (item is None):
        t.refuse("ka.group_broadcast takes a value and the lane to take it from, as in ka.group_broadcast(x, 0).")
    run, position = _run_width(t, width), index_value(t, item if lane is None else lane, "the lane")
    if width is None:
        return _moved(t, x, position, None)
    problem = f", but the width is {width}. Count from 0 within the run"
    if isinstance(position, Const) and not 0 <= position.value < width:
        t.refuse(f"ka.group_broadcast from lane {position.value}{problem}.")
    pieces = ("ka.group_broadcast from lane ", Field(0, "int64"), problem)
    t.check(t.bounds([position], [const(min(int(width), 2**62))]), "KernelIndexError", pieces, [position])
    return _moved(t, x, t.op("add", _run_start(t, run), position), Within(run, False))


def _scanned_by(t: Trace, name: str, op: Any, x: Any, run: int) -> Any:
    if kind_of(op) or op is None:
        t.refuse("`op` must be a function of two values, as in ka.group_reduce(max, x) and ka.group_scan(x, max).")
    (previous,) = t.emit("run_previous", (const(run),), (I32,), attr=name)
    shuffle = Builtin(lambda t, x, source, width: _moved(t, x, index_value(t, source), Within(width, True)))
    start = Builtin(lambda t, width: integer(_run_start(t, width)))
    x = _each_number(t, x, lambda value, kind: value)  # a copy, in case `op` changes its operands
    return from_library(t, "scan_run", op, x, number(Kind(I32), previous), run, start, shuffle)


def _scan(t: Trace, x: Any, op: Any = None, width: Any = None) -> Any:
    if op is None:
        return _combined(t, "scan", "add", x, width)
    return _scanned_by(t, "group_scan", op, x, _run_width(t, width))


def _reduce(t: Trace, op: Any, x: Any, width: Any = None) -> Any:
    run = _run_width(t, width)
    scanned = _scanned_by(t, "group_reduce", op, x, run)
    me = number(Kind(I32), t.cast(t.linear_id("local_id"), I32))
    last = _combined(t, "reduce", "max", me, run if run < _items(t) else None)
    return _moved(t, scanned, index_value(t, last), Within(run, True))


def _reduce_by(how: str, t: Trace, x: Any, width: Any = None) -> Any:
    return _combined(t, "reduce", how, x, width)


registry.register(
    "ka",
    {
        "group_sum": partial(_reduce_by, "add"),
        "group_min": partial(_reduce_by, "min"),
        "group_max": partial(_reduce_by, "max"),
        "group_reduce": _reduce,
        "group_scan": _scan,
        "group_broadcast": _broadcast,
    },
)

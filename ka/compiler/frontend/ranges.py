"""Ranges, and the arithmetic of positions that slices and sequences share with them."""

from __future__ import annotations

from functools import partial
from typing import Any

from ka.compiler.frontend import arithmetic
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import index_value
from ka.compiler.frontend.values import Abstract, IndexedIterator, Parts, boolean, integer
from ka.ir import I64, Const, Value, const
from ka.ir.sites import check_index


class Range(Abstract):
    description = "a range of run-time length"
    cls = range

    def __init__(self, start: Any, step: Any, count: Any) -> None:
        self.start = start
        self.step = step
        self.count = count

    @staticmethod
    def of(value: range) -> Range:
        return Range(value.start, value.step, max(0, -((value.start - value.stop) // value.step)))

    def member(self, t: Trace, position: Any) -> Any:
        return arithmetic.binary(t, "add", arithmetic.binary(t, "mul", position, self.step), self.start)

    def truth(self, t: Trace) -> Any:
        return self.count

    def iterate(self, t: Trace) -> IndexedIterator:
        return IndexedIterator(self.count, partial(self.member, t), unrolled=False)

    def contains(self, t: Trace, member: Any) -> Any:
        start, step = index_value(t, self.start), index_value(t, self.step)
        offset = t.op("sub", index_value(t, member, "what is looked for in a range"), start)
        inside = t.bounds([t.op("floordiv", offset, step)], [index_value(t, self.count)])
        return boolean(t.op("and", inside, t.op("eq", t.op("mod", offset, step), 0)))

    def get_item(self, t: Trace, key: Any) -> Any:
        return self.member(t, integer(checked_position(t, key, index_value(t, self.count), "this range")))

    def take_apart(self) -> Parts:
        return Range, (self.start, self.step, self.count)

    def put_together(self, members: list[Any]) -> Range:
        return Range(*members)


def checked_position(t: Trace, key: Any, length: Value, name: str) -> Value:
    """A checked index into a sequence, where a negative one counts from the end, as in Python."""
    index = index_value(t, key)
    wraps = t.op("and", t.op("lt", index, 0), t.op("le", t.op("neg", length), index))
    index = t.op("add", index, t.op("mul", t.cast(wraps, I64), length))
    if t.kernel.boundscheck:
        check_index(t, name, [index], [length])
    return index


def clamped_slice(t: Trace, key: slice, extent: Value, origin: Value | None) -> tuple[Value, Value, Value] | None:
    """A slice's start, step and length, clamped as Python does; None for the whole axis."""
    if key.start is None and key.stop is None and key.step is None:
        return None
    step = const(1) if key.step is None else index_value(t, key.step, "a slice's step")
    require_step(t, step, "a slice")
    backwards = t.op("lt", step, 0)
    shift = t.op("neg", t.cast(backwards, I64))
    lowest, highest = shift, t.op("add", extent, shift)

    def bound(written: Any, absent: Value) -> Value:
        if written is None:
            return absent
        index = index_value(t, written, "a slice's bound")
        index = (
            t.op("sub", index, origin) if origin else t.select(t.op("lt", index, 0), t.op("add", index, extent), index)
        )
        return t.op("min", t.op("max", index, lowest), highest)

    start = bound(key.start, t.select(backwards, highest, lowest))
    stop = bound(key.stop, t.select(backwards, lowest, highest))
    length = trip_count(t, start, stop, step)
    if key.start is not None and key.stop is not None and not isinstance(length, Const):
        ends = [t.op("sub", index_value(t, end), origin or 0) for end in (key.start, key.stop)]
        t.slices[length] = (start, *ends, step, extent)
    return start, step, length


def require_step(t: Trace, step: Value, owner: str) -> None:
    if step is const(0):
        t.refuse(f"the step of {owner} cannot be zero.")
    t.check(t.op("ne", step, 0), "KernelZeroDivisionError", [f"the step of {owner} is zero"])


def trip_count(t: Trace, start: Value, stop: Value, step: Value) -> Value:
    """`len(range(start, stop, step))`."""
    (first, ahead), (last, behind) = _without_offset(start), _without_offset(stop)
    if first is last and max(abs(ahead), abs(behind)) < 2**31:  # as in range(i - 1, i + 2)
        start, stop = const(ahead), const(behind)
    if step is const(1) or step is const(-1):
        return t.op("max", t.op("sub", *((stop, start) if step is const(1) else (start, stop))), 0)
    return t.op("max", t.op("neg", t.op("floordiv", t.op("sub", start, stop), step)), 0)


def _without_offset(value: Value) -> tuple[Value, int]:
    """`value` as another plus a constant."""
    offset = 0
    while (op := value.op) and op.name in ("add", "sub"):
        a, b = op.args
        if isinstance(b, Const):
            value, offset = a, offset + (b.value if op.name == "add" else -b.value)
        elif isinstance(a, Const) and op.name == "add":
            value, offset = b, offset + a.value
        else:
            break
    return value, offset

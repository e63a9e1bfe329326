"""Run-time indexing of values that the compiler holds: tuples, and captured read-only arrays."""

from __future__ import annotations

from collections.abc import Sequence

from ka.compiler.frontend.context import Trace
from ka.ir import I64, Const, Memory, Scope, Value

MAX_SELECTED = 32  # longer tables of constants go in local memory
MAX_TABLE = 4096


def require_small(t: Trace, length: int) -> None:
    if length > MAX_TABLE:
        t.refuse(
            f"a constant table that is indexed at run time can have {MAX_TABLE} entries, and this has {length}. "
            "Pass it as an array argument."
        )


def look_up(t: Trace, index: Value, entries: Sequence[Value]) -> Value:
    """`entries[index]`, for an index that is in range."""
    if isinstance(index, Const):
        return entries[index.value if 0 <= index.value < len(entries) else 0]
    require_small(t, len(entries))
    constants = tuple(entry for entry in entries if isinstance(entry, Const))
    if len(entries) > MAX_SELECTED and len(constants) == len(entries):
        if constants not in t.tables:
            t.tables[constants] = Memory.scratch(
                "table", Scope.LOCAL, entries[0].type, [len(entries)], fill=constants, location=t.location
            )
        # Clamped, since `boundscheck=False` makes no promise about tuples.
        return t.load(t.tables[constants], [t.op("min", t.op("max", index, 0), len(entries) - 1)])
    return _bisect(t, t.cast(index, I64), entries, 0, len(entries))


def _bisect(t: Trace, index: Value, entries: Sequence[Value], start: int, stop: int) -> Value:
    if stop - start == 1:
        return entries[start]
    middle = (start + stop) // 2
    low, high = _bisect(t, index, entries, start, middle), _bisect(t, index, entries, middle, stop)
    return low if low is high else t.select(t.op("lt", index, middle), low, high)

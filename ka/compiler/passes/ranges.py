"""A simplifier that knows how large integers can be, and so decides comparisons and drops bounds checks."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ka.compiler.analysis import intervals
from ka.compiler.analysis.affine import split
from ka.compiler.analysis.intervals import LIMITS, Interval
from ka.compiler.passes.algebra import FALSE, TRUE, operands
from ka.compiler.passes.simplify import Simplifier
from ka.ir import BOOL, U32, U64, Const, Kernel, Op, Type, Value, const

MAX_EXTENT = 1 << 62
MAX_POSITION = 1 << 56  # no launch that gets this far along an axis can ever end
MAX_WORKGROUP = 1 << 31


class RangeSimplifier(Simplifier):
    """All that it knows is about new values, and holds in the current scope."""

    def __init__(self, source: Kernel) -> None:
        super().__init__(source)
        self._intervals: dict[Value, Interval] = {}
        self._gaps: dict[tuple[Value, Value], int] = {}  # a - b is at most this, without wrapping
        self._undo: list[tuple[dict[Any, Any], Hashable, Any]] = []
        for array in source.arrays:
            self._intervals.update(dict.fromkeys(array.shape, (0, MAX_EXTENT)))
        for axis in source.axes:
            self._intervals.update({axis.size: (1, MAX_EXTENT), axis.groups: (1, MAX_EXTENT)})
            self._intervals[axis.workgroup] = (1, MAX_WORKGROUP)

    @contextmanager
    def scope(self) -> Iterator[None]:
        size = len(self._undo)
        with super().scope():
            yield
        while len(self._undo) > size:
            table, key, old = self._undo.pop()
            if old is None:
                del table[key]
            else:
                table[key] = old

    def _set(self, table: dict[Any, Any], key: Hashable, entry: Any) -> None:
        self._undo.append((table, key, table.get(key)))
        table[key] = entry

    def interval(self, value: Value) -> Interval:
        if type(value) is Const:
            return value.value, value.value
        low, high = self._intervals.get(value) or LIMITS[value.type]
        base, offset = self._exactly(value)
        if offset:  # more may have been learnt of the base since
            base_low, base_high = self._intervals.get(base) or LIMITS[value.type]
            return max(low, base_low + offset), min(high, base_high + offset)
        return low, high

    def _exactly(self, value: Value) -> tuple[Value, int]:
        """`value` as a base and an offset whose sum does not wrap."""
        base, offset = split(value)
        if base and offset:
            least, greatest = LIMITS[value.type]
            low, high = self._intervals.get(base) or (least, greatest)
            if least <= low + offset and high + offset <= greatest:
                return base, offset
        return value, 0

    def _narrow(self, value: Value, low: int, high: int) -> None:
        old = self.interval(value)
        if (low <= old[0] and old[1] <= high) or type(value) is Const:
            return
        low, high = max(low, old[0]), min(high, old[1])
        self._set(self._intervals, value, (low, high))
        base, offset = split(value)
        least, greatest = LIMITS[value.type]
        if base and offset and least <= low - offset and high - offset <= greatest:
            self._narrow(base, low - offset, high - offset)

    def at_most(self, a: Value, b: Value, gap: int) -> bool:
        """Whether `a - b <= gap` is certain."""
        if self._gaps.get((a, b), gap + 1) <= gap:
            return True
        (first, plus), (second, minus) = self._exactly(a), self._exactly(b)
        known = 0 if first is second else self._gaps.get((first, second))
        if known is not None and known + plus - minus <= gap:
            return True
        return self.interval(a)[1] - self.interval(b)[0] <= gap

    def _relate(self, a: Value, b: Value, gap: int, depth: int = 2) -> None:
        """Learn that `a - b <= gap`."""
        (low, _), (_, high) = self.interval(a), self.interval(b)
        self._narrow(a, low, high + gap)
        self._narrow(b, low - gap, high)
        (first, plus), (second, minus) = self._exactly(a), self._exactly(b)
        for pair, most in (((a, b), gap), ((first, second), gap - plus + minus)):
            if most < self._gaps.get(pair, most + 1):
                self._set(self._gaps, pair, most)
        if depth:
            limits = operands(b, "min")
            if (larger := operands(b, "max")) and self.interval(larger[1])[1] < low - gap:
                limits = larger[:1]
            for limit in limits:
                self._relate(a, limit, gap, depth - 1)

    def enter_loop(self, counter: Value, count: Value) -> None:
        self._within(counter, count)

    def _within(self, index: Value, extent: Value) -> None:
        self._narrow(index, 0, LIMITS[index.type][1])
        self._relate(index, extent, -1)

    def learn(self, op: Op, truth: bool) -> None:
        if op.name == "bounds" and truth:
            for index, extent in zip(op.args[::2], op.args[1::2]):
                self._within(index, extent)
        elif op.name in ("lt", "le", "eq", "ne") and op.args[0].type.is_integer:
            a, b = op.args
            if op.name in ("lt", "le"):
                self._relate(*((a, b) if truth else (b, a)), -((op.name == "lt") == truth))
                return
            for x, y in ((a, b), (b, a)):
                if (op.name == "eq") == truth:
                    self._relate(x, y, 0)
                elif self.at_most(x, y, 0):
                    self._relate(x, y, -1)

    def compute(self, name: str, args: Sequence[Value], result: Type, attr: Any) -> Value:
        if not args:
            value = super().compute(name, args, result, attr)
            if name != "in_range":
                last = self.interval(self.kernel.axes[attr].workgroup)[1] - 1 if name == "local_id" else MAX_POSITION
                self._narrow(value, 0, last)
            return value
        if result.is_float or not all(arg.type in LIMITS for arg in args):
            return super().compute(name, args, result, attr)
        if name == "bounds":
            return self._bounds(args)
        if result is BOOL:
            return self._decided(name, args) or super().compute(name, args, result, attr)
        found = intervals.of_result(name, [self.interval(arg) for arg in args], result)
        if found and found[0] == found[1]:
            return const(found[0], result)
        value = self._cheaper(name, args) or super().compute(name, args, result, attr)
        if found:
            self._narrow(value, *found)
        if name == "min":
            for arg in args:
                self._relate(value, arg, 0)
        elif name == "mod" and self.interval(args[1])[0] > 0:
            self._relate(value, args[1], -1)
        return value

    def _bounds(self, args: Sequence[Value]) -> Value:
        doubtful = [
            value
            for index, extent in dict.fromkeys(zip(args[::2], args[1::2]))
            if not (self.interval(index)[0] >= 0 and self.at_most(index, extent, -1))
            for value in (index, extent)
        ]
        return super().compute("bounds", doubtful, BOOL, None) if doubtful else TRUE

    def _decided(self, name: str, args: Sequence[Value]) -> Value | None:
        if not args[0].type.is_integer or len(args) != 2:
            return None
        a, b = args
        if name in ("lt", "le"):
            strict = name == "lt"
            return TRUE if self.at_most(a, b, -strict) else FALSE if self.at_most(b, a, strict - 1) else None
        return const(name == "ne", BOOL) if self.at_most(a, b, -1) or self.at_most(b, a, -1) else None

    def _cheaper(self, name: str, args: Sequence[Value]) -> Value | None:
        if name in ("min", "max"):
            for small, large in (args, args[::-1]):
                if self.at_most(small, large, 0):
                    return small if name == "min" else large
        elif name == "abs" and self.interval(args[0])[0] >= 0:
            return args[0]
        elif name in ("floordiv", "mod"):
            return self._division(name, *args)
        return None

    def _division(self, name: str, a: Value, b: Value) -> Value | None:
        (a_low, a_high), (b_low, b_high) = self.interval(a), self.interval(b)
        if a_low >= 0 and self.at_most(a, b, -1):
            return a if name == "mod" else const(0, a.type)
        if b_low == b_high and b_low > 0 and b_low.bit_count() == 1:  # these floor too, whatever the sign
            return self.op("and", a, b_low - 1) if name == "mod" else self.op("shr", a, b_low.bit_length() - 1)
        unsigned = U32 if max(a_high, b_high) < 1 << 32 else U64
        if a_low < 0 or b_low < 0 or (a.type.kind == "u" and a.type.size <= unsigned.size):
            return None
        return self.cast(self.op(name, self.cast(a, unsigned), self.cast(b, unsigned)), a.type)

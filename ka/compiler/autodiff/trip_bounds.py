"""The most trips that each loop can make, as far as constants tell."""

from __future__ import annotations

from ka.compiler.analysis import intervals
from ka.compiler.analysis.affine import split
from ka.compiler.analysis.conditions import implied
from ka.compiler.analysis.intervals import LIMITS, Interval
from ka.compiler.autodiff.flow import carried, decider
from ka.compiler.autodiff.loops import defined_in, induction_steps
from ka.ir import I64, Const, Kernel, Op, Value, const
from ka.ir.ops import ELEMENTWISE, LOOPS

_MAX_DEPTH = 12  # of the arithmetic that is followed


def most_trips(kernel: Kernel) -> dict[Op, int]:
    bounds = _Bounds()
    return {op: bounds.most_trips(op) for op in kernel.body.walk() if op.name in LOOPS}


class _Bounds:
    def __init__(self) -> None:
        self._bounds: dict[Value, Interval] = {}

    def most_trips(self, loop: Op) -> int:
        """Ask for outer loops first."""
        (body,) = loop.blocks
        if loop.name == "for":
            most = self._interval(loop.args[0])[1]
            self._bounds[body.params[0]] = 0, most - 1
            return most
        # A `for` that may break, or a `while` that counts its trips.
        inside = defined_in(body)
        tests = [test.op for test, truth in implied(decider(loop), True) if truth and test.op]
        for value in carried(loop):
            for test in tests:
                if test.name in ("lt", "le") and value.param.type is I64 and test.args[1] not in inside:
                    steps = induction_steps(loop, value, inside)
                    if steps == [("add", const(1))] and split(test.args[0]) == (value.param, 1):
                        first, last = self._interval(value.initial)[0], self._interval(test.args[1])[1]
                        return last - first + (test.name == "le")
        return LIMITS[I64][1]

    def _interval(self, value: Value, depth: int = 0) -> Interval:
        if isinstance(value, Const):
            return value.value, value.value
        op, found = value.op, self._bounds.get(value)
        if not found and op and depth < _MAX_DEPTH and (op.name in ELEMENTWISE or op.name in ("select", "cast")):
            if all(arg.type in LIMITS for arg in op.args):
                found = intervals.of_result(op.name, [self._interval(arg, depth + 1) for arg in op.args], value.type)
        return self._bounds.setdefault(value, found or LIMITS[value.type])

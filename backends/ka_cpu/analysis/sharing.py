"""Finds what the scheduler needs to spare an array's atomics their locks."""

from __future__ import annotations

from ka.ir import Const, Kernel, Memory, Op, Param, Scope, Value, const
from ka_cpu.analysis.lanes import Lanes

REDUCTIONS = frozenset({"add", "min", "max", "and", "or", "xor"})
_MAX_REACH = 1 << 20


def _unwrapped(index: Value) -> tuple[Value, Value | None]:
    """`i` and `n` of `i % n`, where `n` is known at the launch."""
    op = index.op
    if op and op.name == "mod" and isinstance(op.args[1], Const | Param):
        return op.args[0], op.args[1]
    if op and op.name == "and" and isinstance(mask := op.args[1], Const) and not mask.value & (mask.value + 1):
        return op.args[0], const(mask.value + 1)
    return index, None


class Sharing:
    def __init__(self, kernel: Kernel, lanes: Lanes, used: set[Value]) -> None:
        self._kernel = kernel
        self._lanes = lanes
        self._trips: dict[Value, int] = {}
        self.accesses: dict[Memory, list[Op]] = {}
        for op in kernel.body.walk():
            if op.memory:
                self.accesses.setdefault(op.memory, []).append(op)
            elif op.name == "for" and isinstance(op.args[0], Const):
                self._trips[op.blocks[0].params[0]] = op.args[0].value
        self.updated: list[Memory] = []  # the arguments that have atomics
        self.accumulated: dict[Memory, str] = {}  # those touched only by atomics of one kind, with results unused
        self.reach: dict[Memory, dict[int, int]] = {}  # by axis: items further apart than this never meet in the array
        # By axis: a period, and the reach that holds round a ring of that length.
        self.rings: dict[Memory, dict[int, tuple[Value, int]]] = {}
        self.write_only: list[Memory] = []
        for memory, ops in self.accesses.items():
            if memory.scope is not Scope.GLOBAL:
                continue
            alone = len(kernel.aliases(memory)) == 1
            atomics = [op for op in ops if op.name == "atomic"]
            if atomics:
                self.updated.append(memory)
            if atomics and alone and not any(op.result in used for op in atomics):
                self.reach[memory], self.rings[memory] = self._find_reach(ops)
                if atomics[0].attr in REDUCTIONS and all(op.attr == atomics[0].attr for op in ops):
                    self.accumulated[memory] = atomics[0].attr
            if alone and all(op.name == "store" for op in ops):
                self.write_only.append(memory)

    def _find_reach(self, ops: list[Op]) -> tuple[dict[int, int], dict[int, tuple[Value, int]]]:
        reach: dict[int, int] = {}
        rings: dict[int, tuple[Value, int]] = {}
        for column in zip(*(op.indices for op in ops)):
            indices, moduli = zip(*map(_unwrapped, column))
            periods = {period for period in moduli if period}
            spans = [span for index in indices if (span := self._span(index))]
            if len(spans) == len(indices) and all(span[:2] == spans[0][:2] for span in spans):
                (axis, terms, _, _), width = spans[0], max(span[3] for span in spans) - min(span[2] for span in spans)
                if width >= reach.get(axis, _MAX_REACH):
                    continue
                if not periods:
                    reach[axis] = width
                elif len(periods) == 1 and terms == {("position", axis): 1, self._kernel.axes[axis].start: 1}:
                    rings[axis] = periods.pop(), width
        return reach, {axis: ring for axis, ring in rings.items() if axis not in reach}

    def _span(self, index: Value) -> tuple[int, dict[object, int], int, int] | None:
        """If `index` is a multiple of one position, plus arguments, plus a number in a known interval: those."""
        terms, low = self._lanes.linear(index)
        high, axes = low, []
        fixed: dict[object, int] = {}
        for term, factor in terms.items():
            if abs(factor) > _MAX_REACH:
                return None
            if term in self._trips:
                far = factor * max(self._trips[term] - 1, 0)
                low, high = low + min(far, 0), high + max(far, 0)
            elif isinstance(term, Param):
                fixed[term] = factor
            elif (axis := self._axis_of(term)) is not None:
                axes.append(axis)
                fixed[term.op and term.op.name, axis] = factor
            else:
                return None
        return (axes[0], fixed, low, high) if len(axes) == 1 else None

    def _axis_of(self, term: Value) -> int | None:
        """The axis, if the term is a position, or a position times its range's step."""
        op = term.op
        if op and op.name == "mul" and (inner := op.args[0].op) and inner.name == "position":
            return inner.attr if op.args[1] is self._kernel.axes[inner.attr].step else None
        return op.attr if op and op.name == "position" else None

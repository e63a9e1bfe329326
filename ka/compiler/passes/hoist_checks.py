"""Takes index checks out of counted loops, by testing the lowest and highest index once beforehand.

That test may fail when no access is bad, so it only decides whether to look closely. If nothing else in a nest
of loops can fault or print, looking closely is running its checks alone, which finds the very access that
would have failed first. Otherwise it is running the loop as it was written.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial

from ka.compiler.analysis.affine import Form, Polynomials
from ka.compiler.analysis.linear import ZERO
from ka.compiler.analysis.uniformity import Level, Uniformity
from ka.compiler.passes.algebra import TRUE
from ka.ir import Block, Builder, Const, Kernel, Op, Rewriter, Value, const
from ka.ir.hints import RESCAN, VERSIONED
from ka.ir.ops import COLLECTIVES, EFFECTS, LOOPS, OBSERVABLE, PURE
from ka.ir.sites import checked_pairs

_MAX_VERSIONED = 100  # ops in a loop that is kept in two versions
_MAX_REACH = 1 << 58  # of one counter's share of an index, so that a sum of `_MAX_DEPTH` of them cannot wrap
_MAX_DEPTH = 16
_MAX_STEP = 1 << 27


def hoist_checks(kernel: Kernel) -> bool:
    """In place, after `hoist_invariants`. Returns whether any moved; dead code is then left to remove."""
    if not {"for", "check"} <= kernel.body.op_names():
        return False
    return _visit(kernel, kernel.body, Uniformity(kernel))


def _visit(kernel: Kernel, block: Block, levels: Uniformity) -> bool:
    ops, block.ops, changed = block.ops, [], False
    for op in ops:
        if op.name == "for" and (replacement := _Nest(kernel, op).hoisted(levels)):
            block.ops += replacement
            changed = True
        else:
            for inner in op.blocks:
                changed |= _visit(kernel, inner, levels)
            block.ops.append(op)
    return changed


def _may_version(loop: Op, levels: Uniformity) -> bool:
    """Items may take different versions, so there must be no collective, and no uniform result."""
    inside = [op.name for op in loop.blocks[0].walk()]
    simple = len(inside) <= _MAX_VERSIONED and (COLLECTIVES | LOOPS).isdisjoint(inside)
    return simple and all(levels[result] is Level.ITEM for result in loop.results)


class _Nest(Builder):
    """Analyses a loop, writing what could go before it into a block of its own."""

    def __init__(self, kernel: Kernel, loop: Op) -> None:
        super().__init__(kernel)
        self.block, self.location = Block(), loop.location
        self.outermost = loop
        inner = self.inner = set[Value]()  # the values that it defines
        self.forms = Polynomials(2 * _MAX_DEPTH, is_atom=lambda value: value not in inner)
        self.from_counters: set[Value] = set()  # those that need no memory and nothing carried
        self.counts: dict[Value, Value] = {}
        self.checks: set[Op] = set()
        self.tests: dict[Value, dict[tuple[Value, Value], None]] = {}  # indices and extents, by their guard
        self.others_observable = False
        self._read_op(loop, TRUE)

    def _predictable(self, values: Sequence[Value]) -> bool:
        return all(value in self.from_counters or value not in self.inner for value in values)

    def _read_op(self, op: Op, guard: Value) -> None:
        self.inner.update(op.results)
        if op.name in PURE:
            if self._predictable(op.args):
                self.from_counters.add(op.result)
        elif op.name in ("for", "if") and op.args[0] not in self.inner and len(self.counts) < _MAX_DEPTH:
            for block in op.blocks:
                self.inner.update(block.params)
                inner_guard = guard
                if op.name == "for":
                    self.counts[block.params[0]] = op.args[0]
                    self.from_counters.add(block.params[0])
                else:
                    taken = op.args[0] if block is op.blocks[0] else self.op("not", op.args[0])
                    inner_guard = self.op("and", guard, taken)
                for inner in block.ops:
                    self._read_op(inner, inner_guard)
        elif (pairs := checked_pairs(op)) and self._is_linear(op, pairs):
            self.checks.add(op)
            self.tests.setdefault(guard, {}).update(dict.fromkeys(pairs))
        else:
            self.others_observable |= any(inner.name in OBSERVABLE for inner in op.walk())

    def _is_linear(self, check: Op, pairs: list[tuple[Value, Value]]) -> bool:
        return self._predictable(check.args) and all(self._split(i) and n not in self.inner for i, n in pairs)

    def _split(self, index: Value) -> tuple[Form, dict[Value, Form]] | None:
        """An index as `start + sum(step * counter)`, if the start and the steps are known before the nest."""
        forms = self.forms
        start = form = forms[index]
        steps = {atom: forms.coefficient(form, atom) for atom in forms.atoms(form) if atom in self.inner}
        for counter, step in steps.items():
            if counter not in self.counts or not self.inner.isdisjoint(forms.atoms(step)):
                return None
            start = forms.replaced(start, counter, ZERO)
        return start, steps

    def _all_inside(self, pairs: Sequence[tuple[Value, Value]]) -> Value:
        """True only if every index is within its extent on every trip."""
        tests: dict[tuple[Value, Value], None] = {}
        lasts = {counter: self.op("add", count, -1) for counter, count in self.counts.items()}
        ends: dict[Value, tuple[Value, Value]] = {}
        emit = cache(partial(self.forms.emit, self))
        for index, extent in pairs:
            if index not in ends:
                split = self._split(index)
                assert split
                low = high = emit(split[0])
                steps = {counter: emit(step) for counter, step in split[1].items()}
                for counter, step in steps.items():
                    reach = self.op("mul", lasts[counter], step)
                    if isinstance(step, Const) and step.value < 0:
                        low = self.op("add", low, reach)
                    else:
                        high = self.op("add", high, reach)
                    if not isinstance(step, Const):
                        tests[step, const(_MAX_STEP)] = tests[lasts[counter], const(_MAX_REACH // _MAX_STEP)] = None
                    elif abs(step.value) > 1 or len(steps) > 1:
                        tests[lasts[counter], const(_MAX_REACH // max(abs(step.value), 1))] = None
                ends[index] = low, high
            tests.update({(end, extent): None for end in ends[index]})
        doubtful = [(i, n) for i, n in tests if not (type(i) is Const and type(n) is Const and 0 <= i.value < n.value)]
        return self.bounds([index for index, _ in doubtful], [extent for _, extent in doubtful])

    def hoisted(self, levels: Uniformity) -> list[Op] | None:
        """What replaces the loop, or None to leave it."""
        loop = self.outermost
        if not self.checks or (self.others_observable and not _may_version(loop, levels)):
            return None
        safe: Value = TRUE
        for guard, pairs in self.tests.items():
            safe = self.op("and", safe, self.op("or", self.op("not", guard), self._all_inside(list(pairs))))

        def unchecked() -> Sequence[Value]:
            return self._copy(lambda op: op in self.checks)

        if self.others_observable:
            results = self.if_(safe, unchecked, lambda: self._copy(lambda op: False), VERSIONED)
        else:
            unsafe = self.op("not", safe)
            self.when(unsafe, lambda: self._copy(lambda op: op.name in EFFECTS and op.name != "check"), RESCAN)
            results = unchecked()
        if results:
            last = self.block.ops[-1]
            last.results = loop.results  # which later ops use
            for result in last.results:
                result.op = last
        return self.block.ops

    def _copy(self, leave_out: Callable[[Op], bool]) -> Sequence[Value]:
        copier = _Without(self.kernel, leave_out)
        copier.block, copier.location = self.block, self.location
        return copier.copy(self.outermost, self.outermost.args)


class _Without(Rewriter):
    def __init__(self, source: Kernel, leave_out: Callable[[Op], bool]) -> None:
        super().__init__(source)
        self.leave_out = leave_out

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        return [const(0, result.type) for result in op.results] if self.leave_out(op) else self.copy(op, args)

"""Moves checks from the items to the launch test.

One requirement that fails sends the whole launch to the general variant. So a check moves only if its failing
the test all but means a real fault; one that a loose range or a guard not understood may excuse stays.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from ka.compiler.analysis.affine import Form
from ka.compiler.analysis.conditions import implied, inequalities
from ka.compiler.gpu.passes.launch_test import LaunchTest
from ka.compiler.gpu.passes.value_ranges import LOOSE, ValueRanges
from ka.compiler.passes.dead_code import remove_dead_code
from ka.ir import BOOL, I64, Block, Const, Kernel, Op, Rewriter, Value, const
from ka.ir.hints import RESCAN, VERSIONED

_MAX_FACTS, _MAX_CANDIDATES = 24, 12
_HOPELESS = -(1 << 20)  # a typical margin below this is no matter of halos


def prove_checks(kernel: Kernel, test: LaunchTest) -> Kernel:
    if "check" not in kernel.body.op_names():
        return kernel
    return remove_dead_code(_Prover(kernel, test).run())


class _Prover(Rewriter):
    def __init__(self, source: Kernel, test: LaunchTest) -> None:
        super().__init__(source)
        self.test = test
        self.ranges = ValueRanges(source, test)
        self.facts: list[Form] = []  # none is negative here
        self.guarded: frozenset[Hashable] = frozenset()  # roots that guards restrict in unknown ways; LOOSE: any
        self.is_trial = False
        if source.skips_padding:
            self.facts += self._in_range()

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "check":
            left = self._unproven(op.args[0])
            return () if left is const(True, BOOL) else self.copy(op, [left, *args[1:]])
        if op.attr == RESCAN:
            return self.copy(op, args)  # its condition tells nothing, and it is dead once its checks are proven
        if op.attr == VERSIONED and self._prove_whole(op.args[0]):
            return self.inline(op.blocks[0])
        if op.name not in ("if", "for"):
            return self.copy(op, args)
        blocks: list[Block] = []
        for block, truth in zip(op.blocks, (True, False)):
            with self._scope():
                if op.name == "if":
                    self._assume(op.args[0], truth)
                else:
                    self._assume_counting(block.params[0], op.args[0])
                blocks.append(self.copy_block(block))
        return self.emit(op.name, args, [result.type for result in op.results], attr=op.attr, blocks=blocks)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        known, guarded = len(self.facts), self.guarded
        yield
        del self.facts[known:]
        self.guarded = guarded

    def _in_range(self) -> list[Form]:
        facts, ranges = [], self.ranges
        for n, axis in enumerate(self.source.axes):
            last = ranges.form(axis.size) - 1
            if not self.source.skips_padding:
                facts.append(last - ranges.id("position", n))
            if isinstance(axis.workgroup, Const) and axis.workgroup.value > 1:
                facts.append(last - ranges.id("group_id", n) * axis.workgroup.value - ranges.id("local_id", n))
        return facts

    def _assume_counting(self, counter: Value, count: Value) -> None:
        self.ranges.trust(counter)
        if count.op and count.op.name == "max" and count.op.args[1] is const(0):
            count = count.op.args[0]
        form = self.ranges.form
        self.facts.append(form(count) - form(counter) - 1)
        # A stepped range counts `-(x // step)` trips.
        quotient = count.op.args[0].op if count.op and count.op.name == "neg" else None
        if quotient and quotient.name in ("shr", "floordiv") and isinstance(divisor := quotient.args[1], Const):
            step = 1 << divisor.value % 64 if quotient.name == "shr" else divisor.value
            if 0 < divisor.value and step < 1 << 31 and self.ranges.is_small(count):
                for trip in (form(counter), form(count) - 1):  # an adjoint counts back from the last
                    self.facts.append(-form(quotient.args[0]) - trip * step - 1)

    def _assume(self, condition: Value, truth: bool) -> None:
        for value, holds in implied(condition, truth):
            op = value.op
            if op and op.name == "in_range" and holds:
                self.facts += self._in_range()
            elif op and (facts := inequalities(op, holds, self.ranges.form)):
                self.ranges.trust(*op.args)
                self.facts += facts
                atoms = [self.ranges.atoms[atom] for fact in facts for atom in fact.terms]
                self.guarded = self.guarded.union(*[atom.roots for atom in atoms if not atom.is_root])
            elif op and op.args and op.args[0].type is I64:
                self.guarded |= self.ranges.roots(*op.args) or {LOOSE}
            elif not (op and op.args and op.args[0].type.is_float):  # a test of floats rarely guards an index
                self.guarded |= {LOOSE}

    def _prove_whole(self, condition: Value) -> bool:
        """Proving a part would gain nothing, so then nothing is required."""
        self.is_trial = True
        left = self._unproven(condition)
        self.is_trial = False
        return left is const(True, BOOL) and self._unproven(condition) is left

    def _unproven(self, condition: Value) -> Value:
        """What is left of a condition for the item to check."""
        op = condition.op
        if op and op.name == "and":
            return self.op("and", self._unproven(op.args[0]), self._unproven(op.args[1]))
        if op and op.name == "or":
            with self._scope():
                self._assume(op.args[0], False)
                return self.op("or", self.new(op.args[0]), self._unproven(op.args[1]))
        if op and op.name == "bounds":
            form = self.ranges.form
            pairs = zip(op.args[::2], op.args[1::2])
            left = [(i, n) for i, n in pairs if not self._prove((i, n), form(i), form(n) - form(i) - 1)]
            return self.bounds([self.new(i) for i, _ in left], [self.new(n) for _, n in left])
        if op and op.name == "ne" and op.args[1] is const(0):  # a divisor
            goals = [self.ranges.form(op.args[0]) - 1]
        else:
            goals = inequalities(op, True, self.ranges.form) if op else []
        return const(True, BOOL) if op and goals and self._prove(op.args, *goals) else self.new(condition)

    def _prove(self, values: Sequence[Value], *goals: Form) -> bool:
        """Require at launch that no goal is negative here, if that is likely to hold."""
        test, ranges = self.test, self.ranges
        margins = []
        for goal in goals:
            lows = [(ranges.low(form), self._is_tight(form)) for form in self._candidates(goal)]
            likely = [low for low, tight in lows if tight and low.terms and test.typical(low) > _HOPELESS]
            if not any(test.never_negative(low) for low, _ in lows):
                if not likely:
                    return False
                margins.append(likely)
        if self.is_trial:
            return True
        ranges.trust(*values)
        never_reached = [ranges.low(-fact) - 1 for fact in self.facts[-_MAX_FACTS:]] if margins else []
        for alternatives in margins:
            test.require(*alternatives, unless=[low for low in never_reached if low.terms])
        return True

    def _candidates(self, goal: Form) -> list[Form]:
        """Forms that are at most `goal` here, with some varying atoms traded for their guards' limits."""
        candidates = [goal]
        for fact in reversed(self.facts[-_MAX_FACTS:]):
            for form in candidates[:_MAX_CANDIDATES]:
                for atom, factor in fact.terms.items():
                    scale, rest = divmod(form.terms.get(atom, 0), factor)
                    if scale > 0 and not rest and self.ranges.atoms[atom].roots:
                        candidates.append(form - fact * scale)
                        break
        return candidates

    def _is_tight(self, form: Form) -> bool:
        """Whether some item probably gets here with the form at the low end of its range."""
        seen = {LOOSE, *self.guarded}
        for atom, factor in form.terms.items():
            roots = self.ranges.atoms[atom].roots
            if factor > 0 and self.ranges.atoms[atom].is_root and atom in roots:
                continue  # a counter starts at zero, whatever its count
            if roots and (LOOSE in self.guarded or not seen.isdisjoint(roots)):
                return False
            seen |= roots
        return True

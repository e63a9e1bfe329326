"""Folds constants, shares equal values and loads, tidies branches, unrolls short loops and drops dead code.

No float result changes, and no float computation leaves its branch, so it is safe before differentiation.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ka.compiler.analysis.memory_state import MemoryState
from ka.compiler.passes.algebra import FALSE, RULES, TRUE, operands
from ka.compiler.passes.dead_code import prune
from ka.compiler.passes.promote_private import is_small_private
from ka.compiler.passes.unrolling import Unrolling
from ka.ir import BOOL, I64, Block, Const, Kernel, Memory, Op, Rewriter, Type, Value, const
from ka.ir.ops import ELEMENTWISE, PURE

_COMMUTING = frozenset(name for name, definition in ELEMENTWISE.items() if definition.commutes)
_MERGE_REACH = 16  # pure ops that may lie between two branches that are merged
_MERGE_RESULTS = 64


def simplify(kernel: Kernel) -> Kernel:
    return Simplifier(kernel).run()


class Simplifier(Rewriter):
    def __init__(self, source: Kernel) -> None:
        super().__init__(source)
        # Entries are only ever appended to these two, so leaving a scope pops its own.
        self.known: dict[Hashable, Value] = {}
        self.facts: dict[Value, Value] = {}  # what a new value equals in the current branch
        self.memory = MemoryState(source)
        self._unrolling = Unrolling(source)
        self._copies = 1
        if source.skips_padding or source.whole_groups:
            self.known["in_range", BOOL, None] = TRUE

    def run(self) -> Kernel:
        prune(super().run())
        return self.kernel

    @contextmanager
    def scope(self) -> Iterator[None]:
        sizes = len(self.known), len(self.facts)
        yield
        for _ in range(len(self.known) - sizes[0]):
            self.known.popitem()
        for _ in range(len(self.facts) - sizes[1]):
            self.facts.popitem()

    def all_new(self, values: Iterable[Value]) -> list[Value]:
        renamed, facts = self.renamed, self.facts
        news = [renamed.get(value, value) for value in values]
        while facts and not facts.keys().isdisjoint(news):
            news = [facts.get(value, value) for value in news]
        return news

    def pure(self, name: str, args: Sequence[Value], result: Type, attr: Any = None) -> Value:
        key = (name, *args, result, attr)
        value = self.known.get(key)
        if value is None:
            value = self.known[key] = self.compute(name, args, result, attr)
            if name in _COMMUTING:
                self.known.setdefault((name, args[1], args[0], result, attr), value)
        return value

    def compute(self, name: str, args: Sequence[Value], result: Type, attr: Any) -> Value:
        """A pure op that has not been seen yet."""
        if name in RULES and (value := RULES[name](self, args, result)):
            return value
        return super().pure(name, args, result, attr)

    def assume(self, condition: Value, truth: bool) -> None:
        """`condition` is `truth` for the rest of the scope."""
        pending = [(condition, truth)]
        while pending:
            condition, truth = pending.pop()
            if isinstance(condition, Const) or condition in self.facts:
                continue
            self.facts[condition] = TRUE if truth else FALSE
            if op := condition.op:
                if op.name in ("not", "and" if truth else "or"):
                    pending += [(arg, truth != (op.name == "not")) for arg in op.args]
                else:
                    self.learn(op, truth)

    def learn(self, op: Op, truth: bool) -> None:
        """For subclasses: the result of a new op is `truth` for the rest of the scope."""

    def enter_loop(self, counter: Value, count: Value) -> None:
        """For subclasses: the body of a `for` begins."""

    def forwards(self, memory: Memory) -> bool:
        """Whether a load may be replaced by the value that was stored.

        Differentiation must see which arguments are read, and a shared element is uniform where a value may not be.
        """
        return is_small_private(memory)

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        name = op.name
        if name in PURE:
            return (self.pure(name, args, op.results[0].type, op.attr),)
        if name == "load":
            key = self.memory.key(op.array, args)
            if key not in self.known:
                self.known[key] = self.load(op.array, args)
            return (self.known[key],)
        if op.blocks:
            return self._branch(op, args[0]) if name == "if" else self._loop(op, args)
        if name == "check" and args[0] is TRUE:
            return ()
        if name == "assume_uniform" and isinstance(args[0], Const):
            return args
        results = self.copy(op, args)
        self.memory.record(op)
        if name == "check":
            self.assume(args[0], True)
        elif name == "store" and self.forwards(op.array):
            self.known[self.memory.key(op.array, args[:-1])] = args[-1]
        return results

    def _branch(self, op: Op, condition: Value) -> Sequence[Value]:
        sources = op.blocks
        if isinstance(condition, Const):
            return self.inline(sources[not condition.value])
        if inner := operands(condition, "not"):
            condition, sources = inner[0], sources[::-1]
        earlier = self._reopen(condition)
        blocks = earlier.blocks if earlier else (Block(), Block())
        entry, exits = self.memory.versions, []
        for truth, source, block in zip((True, False), sources, blocks):
            self.memory.versions = dict(entry)
            with self.scope(), self.inside(block):
                self.assume(condition, truth)
                if earlier:
                    self.facts.update(zip(earlier.results, block.yields))
                block.yields += self.inline(source)
            exits.append(self.memory.versions)
        self.memory.join(exits[0])
        if not earlier:
            return self.finish_branch(condition, *blocks)
        results = tuple(Value(result.type, earlier) for result in op.results)
        earlier.results += results
        self.block.ops.append(earlier)
        return results

    def _reopen(self, condition: Value) -> Op | None:
        """Take back an `if` on this condition that only independent pure ops follow."""
        ops = self.block.ops
        for at in range(len(ops) - 1, max(len(ops) - _MERGE_REACH, 0) - 1, -1):
            op = ops[at]
            if op.name not in PURE:
                if op.name != "if" or op.args[0] is not condition or len(op.results) > _MERGE_RESULTS:
                    return None
                return None if any(arg.op is op for later in ops[at + 1 :] for arg in later.args) else ops.pop(at)
        return None

    def finish_branch(self, condition: Value, then: Block, otherwise: Block) -> Sequence[Value]:
        """Emit a new `if`. A result that neither block computes needs no branch, unless it could have a derivative."""
        pairs = list(zip(then.yields, otherwise.yields))
        inside = {*then.ops, *otherwise.ops}
        kept = [
            (a, b)
            for a, b in dict.fromkeys(pairs)
            if a is not b and (a.type.is_float or a.op in inside or b.op in inside)
        ]
        then.yields, otherwise.yields = [a for a, _ in kept], [b for _, b in kept]
        results = dict(zip(kept, self.control("if", (condition,), then, otherwise))) if kept or inside else {}
        return [results.get(pair) or self.select(condition, *pair) for pair in pairs]

    def _loop(self, op: Op, args: list[Value]) -> Sequence[Value]:
        (source,) = op.blocks
        counted = op.name == "for"
        carried = args[counted:]
        trips = self._unrolling.trips(op, args, self.new, self._copies)
        if trips is not None:
            outer, self._copies = self._copies, self._copies * trips
            for trip in range(trips):
                carried = self.inline(source, *[const(trip)] * counted, *carried)[not counted :]
            self._copies = outer
            return carried

        olds = zip(op.args[counted:], source.params[counted:], source.yields[not counted :])
        changing = [n for n, (first, param, last) in enumerate(olds) if last is not param and last is not first]
        initial = [carried[n] for n in changing]
        for inner in source.walk():
            self.memory.record(inner)
        with self.scope(), self.inside(Block([I64] * counted + [value.type for value in initial])) as body:
            for n, param in zip(changing, body.params[counted:]):
                carried[n] = param
            if counted:
                self.enter_loop(body.params[0], args[0])
            yields = self.inline(source, *body.params[:counted], *carried)
            body.yields = yields[: not counted] + [yields[n + (not counted)] for n in changing]
        for n, result in zip(changing, self.control(op.name, args[:counted] + initial, body)):
            carried[n] = result
        return carried

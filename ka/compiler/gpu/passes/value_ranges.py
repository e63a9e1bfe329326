"""The range of every int64 value, in terms of numbers that the host knows at launch.

A value is a linear form over *atoms*: ids, parameters, loop counters and results of non-linear ops. Forms and
ranges are in exact arithmetic, so they hold only if nothing wrapped on the way. `trust` makes the launch test
see to that, and must be called on every value whose form or range is relied on.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ka.compiler.analysis.affine import Form, combination, summands
from ka.compiler.analysis.conditions import choices, implied
from ka.compiler.analysis.intervals import LIMITS, unwrapped
from ka.compiler.analysis.linear import LinearForm
from ka.compiler.gpu.passes.launch_test import INT32_MAX, LaunchTest, Number, number
from ka.compiler.gpu.program import MAX_REPEATS
from ka.ir import I64, U32, U64, Block, Const, Kernel, Op, Param, Value, const
from ka.ir.ops import IDS

LOOSE = "loose"  # among an atom's roots: a launch may well never reach the ends of its range
_MAX_TERMS = 8
_CLAMPS = frozenset({"min", "max", "mod", "and"})  # the program has chosen their ends itself
_FOLLOWED = _CLAMPS | {"mul", "floordiv", "shr"}


class AtomRange(NamedTuple):
    low: Number
    high: Number
    roots: frozenset[Hashable]  # the ids and counters that it varies with: none, if it is fixed for the launch
    is_root: bool = False


_ANY = AtomRange(number(-(1 << 63)), number((1 << 63) - 1), frozenset({LOOSE}))


class ValueRanges:
    def __init__(self, kernel: Kernel, test: LaunchTest) -> None:
        self.kernel = kernel
        self.test = test
        self.atoms: dict[Value, AtomRange] = {}
        self.narrow: set[Value] = set()  # trusted values that the test requires to fit 32 bits
        self.divisions: dict[Value, Op] = {}  # as `unsigned_division` gives them; when trusted, of natural numbers
        self._forms: dict[Value, Form] = {}
        self._sources: dict[Value, Iterable[Value]] = {}  # whose ranges a value's range comes from
        self._trusted: set[Value] = set()
        self._ids: dict[tuple[str, int], Value] = {}
        self._visit(kernel.body)

    def form(self, value: Value) -> Form:
        if isinstance(value, Const):
            return LinearForm({}, value.value)
        if value not in self._forms:
            self._set_atom(value, AtomRange(*self.test.ends(value), frozenset()) if isinstance(value, Param) else _ANY)
        return self._forms[value]

    def low(self, form: Form) -> Number:
        total = number(form.constant)
        for value, factor in form.terms.items():
            total += (self.atoms[value].low if factor > 0 else self.atoms[value].high) * factor
        return total

    def high(self, form: Form) -> Number:
        return -self.low(-form)

    def is_small(self, value: Value) -> bool:
        """Whether it fits 32 bits in a typical launch."""
        low, high = map(self.test.typical, self._ends(value))
        return ~INT32_MAX <= low and high <= INT32_MAX

    def trust(self, *values: Value) -> None:
        pending = list(values)
        while pending:
            value = pending.pop()
            if value not in self._trusted and value.type is I64:
                self._trusted.add(value)
                pending += self._sources.get(value, ())
                for operand in self.divisions[value].args if value in self.divisions else ():
                    self.test.require(self._ends(operand)[0])
                if self.is_small(value):
                    self.narrow.add(value)
                    self.test.require_int32(*self._ends(value))

    def id(self, name: str, axis: int) -> Form:
        """`position`, `local_id` or `group_id`."""
        if (name, axis) not in self._ids:
            self._ids[name, axis] = value = Value(I64)
            size, _, _, width, groups = map(self.test.word, self.kernel.axes[axis])
            padded = size if self.kernel.skips_padding else self.test.product(groups, width)
            count = {"position": padded, "local_id": width, "group_id": groups}[name]
            roots = {("local_id", axis), ("group_id", axis)} if name == "position" else {(name, axis)}
            self._set_atom(value, AtomRange(number(0), count - 1, frozenset(roots), is_root=True))
        return self._forms[self._ids[name, axis]]

    def roots(self, *values: Value) -> frozenset[Hashable]:
        return frozenset().union(*[self.atoms[atom].roots for value in values for atom in self.form(value).terms])

    def _set_atom(self, value: Value, atom: AtomRange) -> None:
        self.atoms[value] = atom
        self._forms[value] = LinearForm({value: 1})

    def _ends(self, value: Value) -> tuple[Number, Number]:
        return self.low(self.form(value)), self.high(self.form(value))

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if op.name == "for":
                count, counter = op.args[0], op.blocks[0].params[0]
                roots = self.roots(count) | {counter}
                self._set_atom(counter, AtomRange(number(0), self._ends(count)[1] - 1, roots, is_root=True))
                self._sources[counter] = (count,)
            elif op.name == "loop":
                self._bound_counters(op)
            for inner in op.blocks:
                self._visit(inner)
            for result in op.results:
                if result.type is I64:
                    self._define(result, op)

    def _bound_counters(self, loop: Op) -> None:
        """Give a range to each carried value that rises by a constant, and only while it is below a fixed limit."""
        (body,) = loop.blocks
        tests = [(value.op, truth) for value, truth in implied(body.yields[0], True) if value.op]
        for counter, first, following in zip(body.params, loop.args, body.yields[1:]):
            following = _when_going_on(following, body.yields[0])
            step = following.op.args[1] if following.op and following.op.name == "add" else None
            if counter.type is not I64 or not isinstance(step, Const) or step.value < 0:
                continue
            assert following.op
            for test, truth in tests:
                if test.name in ("lt", "le") and following.op.args[0] is counter:
                    lesser, limit = test.args if truth else test.args[::-1]
                    known = isinstance(limit, Const | Param) or limit in self._forms
                    if _when_going_on(lesser, body.yields[0]) is following and known and self.is_small(limit):
                        low, high = self._ends(first)
                        last = self._ends(limit)[1] - ((test.name == "lt") == truth)
                        roots = self.roots(first, limit) | {counter, LOOSE}
                        self._set_atom(counter, AtomRange(low, self.test.greatest(high, last), roots))
                        self._sources[counter] = (first, limit, following)
                        if not self.is_small(counter) or step.value > INT32_MAX // 2:
                            self._set_atom(counter, _ANY)
                        break

    def _define(self, value: Value, op: Op) -> None:
        if choice := choices(value):
            ends = unwrapped("select", [*map(self._ends, choice[1:])], I64, self.test)
            assert ends
            self._set_atom(value, AtomRange(*ends, self.roots(*choice[1:]) | {LOOSE}))
            self._sources[value] = choice[1:]
            return
        if (division := unsigned_division(op)) and all(map(self._is_natural, division.args)):
            self.divisions[value] = op = division
        found = self._linear(op) or self._atom(op)
        if found is None:
            return
        if isinstance(found, AtomRange):
            self._set_atom(value, found)
        elif len(found.terms) > _MAX_TERMS:
            self._set_atom(value, AtomRange(self.low(found), self.high(found), self.roots(*op.args) | {LOOSE}))
        else:
            self._forms[value] = found
        if op.name in ("min", "max", "mod", "cast") or self.is_small(value):  # these four cannot wrap
            self._sources[value] = op.args
        else:
            self._set_atom(value, _ANY)

    def _is_natural(self, value: Value) -> bool:
        return self.is_small(value) and self.test.typical(self._ends(value)[0]) >= 0

    def _linear(self, op: Op) -> Form | None:
        if op.name in IDS:
            # With an operand it is the id of one of a thread's several items. Only its range is asked for then.
            return self.id(op.name, op.attr)
        if op.name == "assume_uniform":
            return self.form(op.args[0])
        return combination(parts, self.form) if op.results and (parts := summands(op.results[0])) else None

    def _atom(self, op: Op) -> AtomRange | None:
        name, args = op.name, op.args
        if name == "repeats":
            return AtomRange(number(1), number(MAX_REPEATS), _ANY.roots)
        if name == "cast" and not args[0].type.is_float and args[0].type.size < 8:
            low, high = LIMITS[args[0].type]
            return AtomRange(number(low), number(high), _ANY.roots)
        if name not in _FOLLOWED:
            return None
        # The left operand's range would turn a constant end into one known only at launch, or pass for a mask's.
        left = (_ANY.low, _ANY.high) if name in ("mod", "and") else self._ends(args[0])
        if not (ends := unwrapped(name, [left, self._ends(args[1])], I64, self.test)):
            return None
        roots = self.roots(*args)
        if name == "mul" and self.roots(args[0]) & self.roots(args[1]):
            roots |= {LOOSE}
        elif name in _CLAMPS and roots:
            roots = roots - {LOOSE} | {op}
        return AtomRange(*ends, roots)


def unsigned_division(cast: Op) -> Op | None:
    """If this casts back an unsigned division of int64s, as the simplifier writes it, the signed division."""
    division = cast.args[0].op if cast.name == "cast" and cast.args[0].type in (U32, U64) else None
    if division is None or division.name not in ("floordiv", "mod"):
        return None
    operands: list[Value] = []
    for arg in division.args:
        if isinstance(arg, Const):
            operands.append(const(arg.value))
        elif arg.op and arg.op.name == "cast" and arg.op.args[0].type is I64:
            operands.append(arg.op.args[0])
    return Op(division.name, operands) if len(operands) == 2 else None


def _when_going_on(value: Value, again: Value) -> Value:
    """What a value is on a trip that is not the loop's last."""
    decided = dict(implied(again, True))
    while choice := choices(value):
        parts = {truth: list(implied(choice[0], truth)) for truth in (True, False)}
        taken = [truth for truth in parts if len(parts[truth]) == 1 and parts[truth][0] in decided.items()]
        if not taken:
            break
        value = choice[1] if taken[0] else choice[2]
    return value

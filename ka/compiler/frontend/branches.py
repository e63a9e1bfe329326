"""Run-time branches: tracing both sides, and joining what they leave."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from ka.compiler.frontend import tables
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.changes import Changes, MemberSlot, name_of, settle
from ka.compiler.frontend.context import (
    NO_EXIT,
    RESULT,
    RETURN,
    RUNNING,
    STOPPED,
    Environment,
    Trace,
    Unreachable,
    is_everywhere,
)
from ka.compiler.frontend.layouts import JoinLayout, Mismatch, has_buffer, layout_of, or_zero, unify
from ka.compiler.frontend.values import Choice, Mutable, Poison, integer
from ka.errors import CompileError
from ka.ir import BOOL, Block, Const, Value, const
from ka.ir.ops import PURE
from ka.reads import MISSING

_VALUE = "<value>"
MAX_NESTED = 32  # tests of a chain that each go inside the one before; compilers recurse as deep as they nest
_MAX_DEFERRED = 16
_MAX_SPECULATED = 12  # ops of `a and b` that are cheaper to run than to branch round


class _Side:
    def __init__(self, state: Environment) -> None:
        self.block = Block()
        self.state = state
        self.changes = Changes()

    def run(self, t: Trace, body: Callable[[], Any]) -> None:
        frame, outer = t.frame, t.block
        frame.state, t.block = self.state, self.block
        try:
            with self.changes.applied(t):
                value = body()
            self.state = frame.state
            self.state.variables[_VALUE] = value
        except Unreachable:
            self.state = Environment({}, {})
        except CompileError as error:
            if t.deferred is None or len(t.deferred) >= _MAX_DEFERRED:
                raise
            t.deferred.append(error)
            self.state = Environment({}, {})
        finally:
            t.block = outer


def branch(t: Trace, condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any], rest: Any = None) -> Any:
    """The value of whichever side is taken.

    If just one side can go on, the statements in `rest` are taken into it, and so need no flag.
    """
    if isinstance(condition, Const):
        return (then if condition.value else otherwise)()
    location, entry = t.location, t.frame.state
    sides = _Side(entry.copy()), _Side(entry)
    sides[0].run(t, then)
    sides[1].run(t, otherwise)
    running = [side for side in sides if RUNNING in side.state.paths]
    if rest and len(running) == 1 and all(side.state.paths for side in sides):
        running[0].run(t, rest)
    t.location = location
    alive = [side for side in sides if side.state.paths]
    if len(alive) == 2:
        t.frame.state = _join(t, condition, *sides)
    else:
        # What survives goes after the branch, where a barrier is still legal.
        t.control("if", (condition,), *(Block() if side in alive else side.block for side in sides))
        if not alive:
            raise Unreachable
        t.block.ops += alive[0].block.ops
        t.frame.state = alive[0].state
        for slot, stored in alive[0].changes.values.items():
            settle(t, slot, stored)
    value = t.frame.state.variables.pop(_VALUE)
    if isinstance(value, Poison):
        t.refuse(f"this expression {value.reason}.")
    return value


def first_true(t: Trace, arms: Sequence[tuple[Callable[[], Value], Callable[[], Any]]], otherwise: Any) -> Any:
    """The value of the first arm whose test holds, without a level of nesting for each. No test may bind a name.

    The tests run in a row until one has set a selector, and then a bisection leads to its arm.
    """
    location, undecided = t.location, len(arms)
    possible: list[tuple[int, Callable[[], Any]]] = []
    selector: Value = const(undecided)

    def test(number: int) -> Any:
        nonlocal otherwise
        holds, body = arms[number][0](), arms[number][1]
        if not isinstance(holds, Const) or holds.value:
            possible.append((number, body))
        if isinstance(holds, Const) and holds.value:
            otherwise = None
        return integer(t.select(holds, const(number), const(undecided)))

    for number in range(undecided):
        found = branch(t, t.op("eq", selector, undecided), partial(test, number), partial(integer, selector))
        selector = const(found) if isinstance(found, int) else found.parts[0]
        if otherwise is None:
            break
    else:
        possible.append((undecided, otherwise))

    t.location = location
    return _bisect(t, selector, possible)


def _bisect(t: Trace, selector: Value, bodies: Sequence[tuple[int, Callable[[], Any]]]) -> Any:
    """The value of the body whose number is `selector`. They are in order."""
    location = t.location

    def among(some: Sequence[tuple[int, Callable[[], Any]]]) -> Any:
        t.location, half = location, len(some) // 2
        if not half:
            return some[0][1]()
        return branch(t, t.op("lt", selector, some[half][0]), lambda: among(some[:half]), lambda: among(some[half:]))

    return among(bodies)


def _join(t: Trace, condition: Value, first: _Side, second: _Side) -> Environment:
    mine, theirs = first.state.variables, second.state.variables
    joined = Environment(mine | theirs, first.state.paths.copy())
    for way, bound in second.state.paths.items():
        joined.add_path(way, bound)
    changed = [name for name, value in mine.items() if theirs.get(name, MISSING) is not value]
    pending: list[tuple[str | MemberSlot, JoinLayout, list[tuple[Value, Value]]]] = []
    fresh: dict[str | MemberSlot, list[Mutable]] = {}  # lists and records that the two sides made
    for name in changed + sorted(theirs.keys() - mine.keys()):
        values = [mine.get(name, MISSING), theirs.get(name, MISSING)]
        del joined.variables[name]
        if name[0] != "<" and not t.frame.has_closures:
            values = [MISSING if [*s.state.paths] == [RETURN] else v for s, v in zip((first, second), values)]
            if values[0] is values[1]:
                continue
        if name[0] != "<" and not any(name in bound for bound in joined.paths.values()):
            joined.variables[name] = None  # never read, as it may be unbound
            continue
        given = [value for value in values if value is not MISSING]
        if all(isinstance(value, Mutable) and value.owner and value.age > first.changes.age for value in given):
            fresh[name] = given
        try:
            pending.append((name, *_paired_leaves(t, (first, second), values)))
        except Mismatch as mismatch:
            joined.variables[name] = Poison(str(mismatch))
        except CompileError as error:
            joined.variables[name] = Poison(f"takes one type after a branch, and {error.message.rstrip('.')}")
    for slot in first.changes.values | second.changes.values:
        values = [side.changes.values.get(slot, slot.get()) for side in (first, second)]
        try:
            pending.append((slot, *_paired_leaves(t, (first, second), values)))
        except Mismatch as mismatch:
            t.refuse(f"a member of a {name_of(slot.holder)} {mismatch}.")
    differing = list({pair: None for _, _, pairs in pending for pair in pairs if pair[0] is not pair[1]})
    results = dict(zip(differing, _emit(t, condition, first.block, second.block, differing)))
    for place, layout, pairs in pending:
        value = layout.build(results.get(pair, pair[0]) for pair in pairs)
        if isinstance(value, Mutable) and place in fresh and all(made.copies == 1 for made in fresh[place]):
            value.owner = t.block  # nothing else leads to what it copies, so it can change
        if isinstance(place, MemberSlot):
            settle(t, place, value)
        else:
            joined.variables[place] = value
    return joined


def _paired_leaves(t: Trace, sides: Sequence[_Side], values: list[Any]) -> tuple[JoinLayout, list[tuple[Value, Value]]]:
    layouts = []
    for side, value in zip(sides, values):
        with side.changes.applied(t):
            layouts += [] if value is MISSING else [layout_of(value)]
    layout = reduce(unify, layouts)
    types = layout.types(t)
    leaves = []
    for side, value in zip(sides, values):
        with t.inside(side.block), side.changes.applied(t):
            leaves.append([None] * len(types) if value is MISSING else layout.split(t, value))

    def filled(leaf: Value | None, other: Value | None) -> Value | None:
        return leaf or (other if other and is_everywhere(other) else None)

    first, second = (or_zero(list(map(filled, *order)), types) for order in (leaves, leaves[::-1]))
    return layout, list(zip(first, second))


def _emit(t: Trace, condition: Value, first: Block, second: Block, pairs: list[tuple[Value, Value]]) -> list[Value]:
    ops = first.ops + second.ops
    only_logic = len(ops) <= _MAX_SPECULATED and all(a.type is BOOL for a, _ in pairs)
    if not ops or (only_logic and all(op.name in PURE for op in ops)):
        t.block.ops += ops
        return [t.select(condition, a, b) for a, b in pairs]
    flags = [(a, b) for a, b in pairs if a.type is BOOL and isinstance(a, Const) and isinstance(b, Const)]
    carried = [pair for pair in pairs if pair not in flags]
    first.yields, second.yields = [a for a, _ in carried], [b for _, b in carried]
    results = dict(zip(carried, t.control("if", (condition,), first, second)))
    return [results.get(pair) or t.select(condition, *pair) for pair in pairs]


def flag(t: Trace, name: str) -> Value:
    """One of the hidden variables that say how the item got here."""
    value = t.frame.state.variables[name]
    return const(value, BOOL) if isinstance(value, bool) else value.parts[0]


def when_running(t: Trace, body: Callable[[], Any], stopped: Callable[[], Any] = lambda: None) -> Any:
    """Trace `body` for the items that have met no `break`, `continue` or `return`."""
    paths = t.frame.state.paths
    if RUNNING not in paths:
        return stopped()
    if len(paths) == 1:
        return body()

    def skip() -> Any:
        state = t.frame.state
        del state.paths[RUNNING]
        state.variables[STOPPED] = True
        return stopped()

    def run() -> Any:
        state = t.frame.state
        state.paths = {RUNNING: state.paths[RUNNING]}
        state.variables.update(NO_EXIT)
        state.variables.pop(RESULT, None)
        return body()

    return branch(t, flag(t, STOPPED), skip, run)


def each_option(t: Trace, choice: Choice, action: Callable[[Any], Any], first: int = 0) -> Any:
    """The result of `action` on whichever option is chosen."""
    if len(choice.options) > MAX_NESTED:
        return _bisect(t, choice.selector, [(n, partial(action, option)) for n, option in enumerate(choice.options)])
    if first == len(choice.options) - 1:
        return action(choice.options[first])
    chosen = t.op("eq", choice.selector, first)
    return branch(t, chosen, lambda: action(choice.options[first]), lambda: each_option(t, choice, action, first + 1))


def pick(t: Trace, index: Value, values: Sequence[Any]) -> Any:
    """`values[index]`, for an index that is in range."""
    if not values:
        raise Unreachable
    if len(values) > MAX_NESTED and all(type(value) is View for value in values):
        roots = {id(value.root) for value in values if not layout_of(value).types(t)}
        if len(roots) == len(values):  # as a join would find, in a time that grows as the square of their number
            return Choice(index, tuple(values))
    try:
        layout = reduce(unify, map(layout_of, values))
    except Mismatch as mismatch:
        t.refuse(f"this member {mismatch}, or index with a constant.")
    if has_buffer(layout):
        return each_option(t, Choice(index, tuple(values)), lambda value: value)
    types = layout.types(t)
    rows = [or_zero(layout.split(t, value), types) for value in values]
    return layout.build(tables.look_up(t, index, column) for column in zip(*rows))

"""`for` and `while`: unrolled at compile time, or traced until the types that they carry settle."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ka.compiler.frontend import expressions, generators, operators, sequences, statements
from ka.compiler.frontend.branches import branch, flag, when_running
from ka.compiler.frontend.changes import Changes, MemberSlot, name_of, settle
from ka.compiler.frontend.context import (
    BREAK,
    CONTINUE,
    LEAVING,
    RESULT,
    RETURN,
    RETURNED,
    RUNNING,
    STOPPED,
    UNASSIGNED,
    Environment,
    Trace,
    Unreachable,
    Unroll,
)
from ka.compiler.frontend.conversions import index_value
from ka.compiler.frontend.layouts import (
    Composite,
    Fixed,
    JoinLayout,
    Mismatch,
    Scalar,
    changes_form,
    layout_of,
    memories,
    note_loop,
    or_zero,
    outliving,
    unify,
)
from ka.compiler.frontend.syntax import assigned_names, has_yield
from ka.compiler.frontend.values import GeneratorObject, IndexedIterator, List, Poison, ages, boolean, integer
from ka.errors import CompileError
from ka.ir import BOOL, I64, Block, Const, Value, const

MAX_UNROLLED_ON_DEMAND = 64
MAX_WIDENINGS = 10  # of one variable
_TRUE, _FALSE = const(True, BOOL), const(False, BOOL)


def run_for(t: Trace, node: ast.For) -> None:
    iterable = expressions.evaluate(t, node.iter)
    t.at(node.iter)
    iterator = sequences.iterator_or_generator(t, iterable)
    if isinstance(iterator, GeneratorObject):
        generators.consume(t, node, iterator)
        _finish(t, node)
        return

    def visit(member: Any) -> None:
        statements.assign(t, node.target, member)
        statements.run(t, node.body)

    def trip(position: Any) -> None:
        t.at(node.iter)
        if iterator.filtered:
            kept, make = iterator.member(position)
            branch(t, kept, lambda: visit(make()), lambda: None)
        else:
            visit(iterator.member(position))
        t.frame.state.resume(CONTINUE)

    is_short = isinstance(iterator.count, int) and iterator.count <= MAX_UNROLLED_ON_DEMAND
    is_needed = (t.path, node) in t.unrolled_on_demand or node in t.hints.unrolled
    if iterator.unrolled or iterator.count == 0 or (is_short and is_needed):
        _unroll(t, node, iterator, trip)
    else:
        entry, counters = t.frame.state.copy(), len(t.short_loops)
        loop = _RuntimeLoop(t, node, index_value(t, iterator.count), is_short)
        try:
            loop.run(lambda: trip(integer(loop.block.params[0])))
        except Unroll as request:
            if request.counter is not loop.block.params[0]:
                raise
            del t.short_loops[counters:]
            t.frame.state = entry
            t.unrolled_on_demand.add((t.path, node))
            _unroll(t, node, iterator, trip)
    if isinstance(iterable, List) and RUNNING in t.frame.state.paths:
        t.at(node.iter)
        sequences.require_length(t, iterable, iterator.count)
    _finish(t, node)


def _unroll(t: Trace, node: ast.For, iterator: IndexedIterator, trip: Callable[[Any], None]) -> None:
    outer, count, before = t.path, sequences.unrolled_count(t, iterator), t.statements
    try:
        for position in range(count):
            if RUNNING not in t.frame.state.paths:
                break
            t.path = (*outer, (node, position if iterator.unrolled else ~position))
            when_running(t, partial(trip, position))
            if position == 1:  # refuse a runaway now, with room for later trips being shorter
                statements.limit_work(t, node, (t.statements - before) * count // 8)
    finally:
        t.path = outer


def run_while(t: Trace, node: ast.While) -> None:
    def test() -> Any:
        return boolean(expressions.condition(t, node.test))

    def trip(loop: _RuntimeLoop) -> Value:
        statements.run(t, node.body)
        t.frame.state.resume(CONTINUE)
        stays = [True]

        def test_again() -> Any:
            stays[0] = test()
            return stays[0]

        again = when_running(t, test_again, lambda: False)
        loop.endless = stays[0] is True
        return operators.truth(t, again)

    def at_run_time(entered: Value) -> None:
        if entered is not _FALSE:
            loop = _RuntimeLoop(t, node, entered, False)
            loop.run(partial(trip, loop))

    outer = t.path
    for position in range(MAX_UNROLLED_ON_DEMAND + 1):
        if [*t.frame.state.paths] != [RUNNING]:
            when_running(t, lambda: at_run_time(operators.truth(t, test())))
            break
        entered = operators.truth(t, test())
        if entered is not _TRUE or node not in t.hints.unrolled or position == MAX_UNROLLED_ON_DEMAND:
            at_run_time(entered)
            break
        t.path = (*outer, (node, ~position))
        try:
            statements.run(t, node.body)
        finally:
            t.path = outer
        t.frame.state.resume(CONTINUE)
    _finish(t, node)


def _finish(t: Trace, node: ast.For | ast.While) -> None:
    """Run the `else` clause, and let items that met a `break` go on."""

    def resume() -> None:
        t.frame.state.resume(BREAK)

    if node.orelse:
        when_running(t, lambda: statements.run(t, node.orelse), resume)
    else:
        resume()


class _RuntimeLoop:
    """A run-time loop. `extent` is the count of a `for`, or whether a `while` is entered."""

    def __init__(self, t: Trace, node: ast.For | ast.While, extent: Value, is_short: bool) -> None:
        self.t = t
        self.node = node
        self.extent = extent
        self.is_short = is_short
        self.counted = isinstance(node, ast.For)
        self.endless = False  # only `break` or `return` ends it
        self.entry = t.frame.state
        self.assigned = assigned_names(node) + t.frame.lent * has_yield(node)
        self.block = Block()
        self.age = next(ages)
        self.uses: list[Any] = []  # of arrays, by one trip
        self.layouts: dict[str, JoinLayout] = {}  # of the variables that one trip hands to the next
        self.params: dict[str, list[Value]] = {}
        self.widenings: dict[str, int] = {}
        self.slots: dict[MemberSlot, str] = {}  # that a trip stores into, each carried as a hidden variable

    def run(self, trip: Callable[[], Value | None]) -> None:
        t, location, narrowed_at = self.t, self.t.location, self.t.narrowed_at
        # Starting from the last trace's types keeps the work on nested loops from doubling with each level.
        settled = t.settled.setdefault((t.path, self.node), {})
        for name in self.assigned:
            if name in self.entry.paths[RUNNING]:
                layout = self.layouts[name] = _layout_or_poison(self.entry.variables[name], varying=True)
                if name in settled and _is_numbers(wider := unify(layout, settled[name])):
                    self.layouts[name] = wider
        while True:
            t.narrowed_at, older_arrays, slots = narrowed_at, len(t.private_arrays), len(self.slots)
            end, again, errors = self._trace_deferring(trip)
            t.location = location
            if not self._widen(end, t.private_arrays[older_arrays:]) and slots == len(self.slots):
                break
        if errors:
            raise errors[0]
        settled.update({name: layout for name, layout in self.layouts.items() if _is_numbers(layout)})
        self._emit(end, again)
        if self.is_short or self.extent is _TRUE:
            t.constant_loops[next(op for op in reversed(t.block.ops) if self.block in op.blocks)] = self.node
        for slot, name in self.slots.items():
            value = t.frame.state.variables.pop(name)
            if isinstance(value, Poison):
                t.refuse(f"a member of a {name_of(slot.holder)} {value.reason}.")
            settle(t, slot, value)

    def _trace_deferring(
        self, trip: Callable[[], Value | None]
    ) -> tuple[Environment, Value | None, list[CompileError]]:
        """A branch may use a variable that only earlier trips assign, so its errors wait until the types settle."""
        outer, errors = self.t.deferred, list[CompileError]()
        values = [layout.value for layout in self.layouts.values() if isinstance(layout, Fixed)]
        if any(value is None or value is UNASSIGNED for value in values):
            self.t.deferred = errors
        try:
            return *self._trace(trip), errors
        finally:
            self.t.deferred = outer

    def _trace(self, trip: Callable[[], Value | None]) -> tuple[Environment, Value | None]:
        t, frame = self.t, self.t.frame
        self.block, self.uses = Block([I64] * self.counted), []
        frame.state = self.entry.copy()
        for name in self.assigned:
            frame.state.variables.setdefault(name, None)  # so that reading it says it may be unbound
        for name, layout in self.layouts.items():
            self.params[name] = [Value(type) for type in layout.types(t)]
            with self._in_body():
                frame.state.variables[name] = layout.build(iter(self.params[name]))
        changes = Changes()
        changes.values = {slot: frame.state.variables.pop(name) for slot, name in self.slots.items()}
        counters, entered = len(t.short_loops), len(t.entered_loops)
        t.entered_loops += [self.node] * (self.extent is _TRUE)
        t.short_loops += self.block.params[: self.is_short]
        t.loop_depth += 1
        try:
            with self._in_body(), changes.applied(t):
                again = trip()
            for slot, value in changes.values.items():
                frame.state.variables[self._carry(slot)] = value
            return frame.state, again
        except Unreachable:
            return Environment({}, {}), _FALSE
        finally:
            del t.short_loops[counters:], t.entered_loops[entered:]
            t.loop_depth -= 1

    @contextmanager
    def _in_body(self) -> Iterator[None]:
        t = self.t
        outer, t.uses = t.uses, self.uses
        try:
            with t.inside(self.block):
                yield
        finally:
            t.uses = outer

    def _carry(self, slot: MemberSlot) -> str:
        if slot not in self.slots:
            name = self.slots[slot] = f"<member {len(self.slots)}>"
            self.entry.variables[name] = slot.get()
            self.layouts[name] = _layout_or_poison(slot.get(), varying=True)
        return self.slots[slot]

    def _widen(self, end: Environment, new_arrays: list[Any]) -> bool:
        """Make room for what a trip leaves, and say whether that changed anything."""
        before = dict(self.layouts)
        going_on = [bound for way, bound in end.paths.items() if way != RETURN]
        for name, layout in before.items():
            is_slot = name[0] == "<"  # which outlives a `return`
            is_poison = isinstance(layout, Fixed) and isinstance(layout.value, Poison)
            if is_poison or not (end.paths if is_slot else going_on):
                continue
            try:
                if not is_slot and any(name not in bound for bound in going_on):
                    raise Mismatch("is deleted inside a loop. Do not delete it there")
                last = outliving(layout_of(end.variables[name]), self.age)
                if any(memory in new_arrays for memory in memories(last)):
                    raise Mismatch(
                        "keeps a private array from one trip of a loop to the next, which reuses its memory. "
                        "Make the arrays before the loop, and swap them"
                    )
                self.layouts[name] = unify(layout, last)
                if self.is_short and self.layouts[name] is not layout and changes_form(self.layouts[name]):
                    raise Unroll(self.block.params[0])  # as in `total = 0`, then `total = total + vector`
                self.widenings[name] = self.widenings.get(name, 0) + (self.layouts[name] is not layout)
                if self.widenings[name] > MAX_WIDENINGS:
                    raise Mismatch("changes its length or structure on each trip of a loop. Use ka.private_array")
            except Mismatch as mismatch:
                if self.is_short:
                    raise Unroll(self.block.params[0]) from None
                self.layouts[name] = Fixed(Poison(str(mismatch)))
        return self.layouts != before

    def _emit(self, end: Environment, again: Value | None) -> None:
        t, block = self.t, self.block
        entered = t.op("lt", 0, self.extent) if self.counted else self.extent
        after = Environment(self.entry.variables, dict(end.paths))
        if self.endless:
            after.paths.pop(RUNNING, None)
        if entered is not _TRUE:
            after.add_path(RUNNING, self.entry.paths[RUNNING])
        initial: list[Value] = []
        outputs = self._outputs(end, after)
        for name, layout in outputs.items():
            note_loop(layout, self.node)
            types = layout.types(t)
            params = self.params[name] if name in self.layouts else [Value(type) for type in types]
            known = name in self.layouts or name in (LEAVING, RETURNED)
            initial += (
                self._leaves(name, self.entry.variables[name], layout) if known else or_zero([None] * len(types), types)
            )
            block.params += params
            with self._in_body():
                kept = name in end.variables and (name[0] == "<" or [*end.paths] != [RETURN])
                block.yields += self._leaves(name, end.variables[name], layout) if kept else params
        t.uses.append(self.uses)
        for slot in self.slots:
            if slot.holder.owner is None:  # a copy of it is carried, and would miss the next trip's stores
                t.refuse(
                    f"this loop both changes a {name_of(slot.holder)} and keeps it in a variable that it assigns. "
                    "Keep a copy, or use ka.private_array."
                )
        unchanged = [last is param for last, param in zip(block.yields, block.params[self.counted :])]
        if self.counted and not (BREAK in end.paths or RETURN in end.paths):
            results = t.control("for", (self.extent, *initial), block)
        else:
            results = self._emit_with_exit(entered, initial, end, again)
        if not after.paths:
            raise Unreachable
        leaves = (first if same else result for first, result, same in zip(initial, results, unchanged))
        for name in self.assigned:
            after.variables.setdefault(name, None)
        after.variables.update({name: layout.build(leaves) for name, layout in outputs.items()})
        after.variables[STOPPED] = after.variables[LEAVING]
        t.frame.state = after

    def _outputs(self, end: Environment, after: Environment) -> dict[str, JoinLayout]:
        """The carried variables, and those that only the code after the loop reads."""
        outputs = dict(self.layouts)
        ways = [bound for way, bound in after.paths.items() if way != RETURN or self.t.frame.has_closures]
        born = [name for name in self.assigned if name not in outputs and any(name in bound for bound in ways)]
        born += [LEAVING] * (BREAK in end.paths or RETURN in end.paths) + [RETURNED, RESULT] * (RETURN in end.paths)
        for name in filter(end.variables.__contains__, born):  # a generator returns with no result
            outputs[name] = _layout_or_poison(end.variables[name], varying=name in (LEAVING, RETURNED))
        return outputs

    def _leaves(self, name: str, value: Any, layout: JoinLayout) -> list[Value]:
        try:
            return or_zero(layout.split(self.t, value), layout.types(self.t))
        except CompileError as error:
            self.t.refuse(f"'{name}' takes one type in this loop, and {error.message}")

    def _emit_with_exit(self, entered: Value, initial: list[Value], end: Environment, again: Value | None) -> Any:
        t, block = self.t, self.block
        if self.counted:
            with t.inside(block):
                t.frame.state = end
                following = t.op("add", block.params[0], 1)
                again = t.op("and", t.op("not", flag(t, LEAVING)), t.op("lt", following, self.extent))
            block.yields.insert(0, following)
        assert again is not None
        block.yields.insert(0, again)
        counter: list[Value] = [const(0)] * self.counted

        def loop() -> tuple[Value, ...]:
            return t.control("loop", (*counter, *initial), block)[self.counted :]

        return loop() if isinstance(entered, Const) else t.if_(entered, loop, lambda: initial)


def _layout_or_poison(value: Any, varying: bool) -> JoinLayout:
    try:
        return layout_of(value, varying)
    except Mismatch as mismatch:
        return Fixed(Poison(str(mismatch)))


def _is_numbers(layout: JoinLayout) -> bool:
    return all(isinstance(part, Scalar | Composite) for part in layout.walk())

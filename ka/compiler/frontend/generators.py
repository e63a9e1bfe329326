"""Generators. A `for` loop runs the generator's body in place, and its own body at each `yield`.

Note: lending. The generator's branches and loops join only its own frame's variables. So those that the consuming
loop assigns move there under hidden names, and come back for each run of the loop's body. A `break` or `return` in
that body makes the generator return, with the consumer's result as its own.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ka.compiler.frontend import expressions, loops, sequences, statements
from ka.compiler.frontend.branches import branch, flag
from ka.compiler.frontend.context import (
    BREAK,
    CONTINUE,
    LEAVING,
    NO_EXIT,
    RESULT,
    RETURN,
    RETURNED,
    RUNNING,
    STOPPED,
    UNASSIGNED,
    CallFrame,
    Environment,
    Trace,
)
from ka.compiler.frontend.registry import from_library
from ka.compiler.frontend.syntax import assigned_names, has_yield
from ka.compiler.frontend.values import GeneratorObject, IndexedIterator, Lent, Poison


class GeneratorCall(GeneratorObject):
    """The call of a generator function, whose arguments are bound in `frame` and whose body has not run."""

    def __init__(self, t: Trace, frame: CallFrame, node: ast.FunctionDef) -> None:
        self.frame = frame
        self.node = node
        self.location = t.location
        self.loop_depth = t.loop_depth
        self.consumed = False

    def run(self, t: Trace, consumer: Callable[[Any], None], lent: dict[str, Any]) -> Environment:
        if self.consumed or t.loop_depth > self.loop_depth:
            t.refuse(
                "a kernel can go through a generator only once, and not in a loop that it was made outside. "
                "Call the generator function here."
            )
        self.consumed = True
        frame = self.frame
        frame.node, frame.consumer, frame.lent = self.node, consumer, tuple(lent)
        for name, value in (dict.fromkeys(t.hints.tracked.get(self.node, ()), UNASSIGNED) | lent).items():
            frame.state.assign(name, value)
        t.calls.append((self.node, self.location))
        try:
            with t.entering(frame, ((self.node, self.location), 0)):
                statements.run(t, self.node.body)
        finally:
            t.calls.pop()
        frame.is_exhaustible |= RUNNING in frame.state.paths
        frame.state.resume(RETURN)
        frame.finished = True
        return frame.state

    def contains(self, t: Trace, member: Any) -> Any:
        return from_library(t, "yields", self, member)

    def iterate(self, t: Trace) -> IndexedIterator:
        """All the members at once, for what needs their number."""
        members: list[Any] = []
        block, location, counters = t.block, t.location, len(t.short_loops)

        def keep(member: Any) -> None:
            if t.block is not block:
                if len(t.short_loops) > counters:
                    t.try_unrolling()
                t.try_constant_loops()
                t.location = location
                t.refuse(
                    "what this generator yields is decided at run time, and here its length must be known at compile "
                    "time. Pass it straight to a `for`, or to sum(), min(), max(), any() or all()."
                )
            members.append(member)

        self.run(t, keep, {})
        return sequences.of_members(t, members)


def run_yield(t: Trace, node: ast.Yield | ast.YieldFrom) -> None:
    if isinstance(node, ast.YieldFrom):
        loops.run_for(t, _delegation(node))
        return
    value = expressions.evaluate(t, node.value) if node.value else None
    t.at(node)
    assert t.frame.consumer is not None
    t.frame.consumer(value)


@lru_cache(maxsize=256)
def _delegation(node: ast.YieldFrom) -> ast.For:
    name = f".member {node.lineno} {node.col_offset}"
    body: list[ast.stmt] = [ast.Expr(ast.Yield(ast.Name(name, ast.Load())))]
    return ast.fix_missing_locations(
        ast.copy_location(ast.For(ast.Name(name, ast.Store()), node.value, body, []), node)
    )


def _hidden(name: str) -> str:
    return f"<{name}"


def consume(t: Trace, node: ast.For, generator: GeneratorObject) -> None:
    """All of a `for` loop but its `else`."""
    assert isinstance(generator, GeneratorCall)
    frame, entry, path, inner = t.frame, t.frame.state, t.path, generator.frame
    assigned = assigned_names(node) + frame.lent * has_yield(node)
    names = [name for name in assigned if name in entry.paths[RUNNING]]
    for name in assigned:
        entry.variables.setdefault(name, None)  # so that reading it says it may be unbound
    exits: set[str] = set()

    def taken_back() -> Environment:
        state = entry.copy()
        state.variables.update({name: inner.state.variables[_hidden(name)] for name in names})
        return state

    def visit(member: Any) -> None:
        frame.state, outer, location = taken_back(), t.path, t.location
        t.frame, t.path = frame, (*path, (outer, -1))
        try:
            statements.assign(t, node.target, member)
            statements.run(t, node.body)
            end = frame.state
            end.resume(CONTINUE)
            leaves = flag(t, LEAVING) if RUNNING in end.paths else None
        finally:
            t.frame, t.path, frame.state = inner, outer, waiting
        t.location = location
        for name in (*names, LEAVING, RETURNED):
            if name in names and any(name not in bound for way, bound in end.paths.items() if way != RETURN):
                inner.state.assign(_hidden(name), Poison("is deleted inside a loop. Do not delete it there"))
            elif name in end.variables:
                inner.state.assign(_hidden(name), end.variables[name])
        exits.update(end.paths.keys() - {RUNNING})

        def close() -> None:
            if RETURN in end.paths and RESULT in end.variables:
                inner.state.variables[RESULT] = end.variables[RESULT]
            statements.stop(t, RETURN, STOPPED, LEAVING, RETURNED)

        if leaves is None:
            close()
        elif len(end.paths) > 1:
            branch(t, leaves, close, lambda: None)

    waiting = frame.state = entry.copy()
    waiting.variables.update({name: Lent(inner, _hidden(name)) for name in names})
    try:
        last = generator.run(t, visit, {_hidden(name): entry.variables[name] for name in (*names, LEAVING, RETURNED)})
    finally:
        frame.state = entry
    frame.state = state = taken_back()
    ways = [RUNNING] * inner.is_exhaustible + [way for way in (BREAK, RETURN) if way in exits]
    state.paths = {way: set(entry.paths[RUNNING]) for way in ways}
    state.variables.update(NO_EXIT)
    if exits:
        leaving = last.variables[_hidden(LEAVING)] if inner.is_exhaustible else True
        state.variables.update({STOPPED: leaving, LEAVING: leaving})
    if RETURN in exits:
        state.variables[RETURNED] = last.variables[_hidden(RETURNED)] if len(ways) > 1 else True
        if RESULT in last.variables:
            state.variables[RESULT] = last.variables[RESULT]


@lru_cache(maxsize=256)
def function_of(node: ast.GeneratorExp | ast.ListComp | ast.DictComp) -> ast.FunctionDef:
    """The generator function that a comprehension stands for. It takes the first iterable."""
    element = ast.Tuple([node.key, node.value], ast.Load()) if isinstance(node, ast.DictComp) else node.elt
    body: ast.stmt = ast.Expr(ast.Yield(element))
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            body = ast.If(test, [body], [])
        iterable = ast.Name("iterable.", ast.Load()) if clause is node.generators[0] else clause.iter
        body = ast.For(clause.target, iterable, [body], [])
    function: Any = ast.parse("def _(): pass").body[0]
    function.name, function.body, function.args.args = "<genexpr>", [body], [ast.arg("iterable.")]
    return ast.fix_missing_locations(ast.copy_location(function, node))  # type: ignore[no-any-return]

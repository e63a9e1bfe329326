"""Running a function's body in place of its call."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from ka.compiler.frontend import generators, source, statements, syntax
from ka.compiler.frontend.binding import bind, parameters_of
from ka.compiler.frontend.branches import when_running
from ka.compiler.frontend.context import RESULT, RETURN, RUNNING, UNASSIGNED, CallFrame, Ending, Keywords, Trace
from ka.compiler.frontend.guards import Guards
from ka.compiler.frontend.registry import hidden_modules
from ka.compiler.frontend.values import Function, Parts, Poison
from ka.errors import CompileError

MAX_RECURSION = 32
_SUSPENDS = 0x80 | 0x200  # the code flags of coroutines and asynchronous generators


class Closure(Function):
    """A function defined inside a kernel."""

    cls = FunctionType

    def __init__(self, node: ast.FunctionDef | ast.Lambda, frame: CallFrame, defaults: dict[str, Any]) -> None:
        self.node = node
        self.frame = frame
        self.defaults = defaults

    def call(self, t: Trace, args: list[Any], keywords: Keywords, ending: Ending | None) -> Any:
        node, outer = self.node, self.frame
        name = getattr(node, "name", "<lambda>")
        variables = bind(t, name, parameters_of(node), lambda: self.defaults, args, keywords)
        frame = CallFrame(outer.function, outer.source, name, variables, t.location, outer, syntax.assigned_names(node))
        return run_body(t, frame, node, ending)

    def take_apart(self) -> Parts:
        live, captured = self._captured()
        return (self.node, live, *captured), [*self.defaults.values(), *captured.values()]

    def put_together(self, members: list[Any]) -> Closure:
        rest, frame = iter(members), self.frame
        defaults = {name: next(rest) for name in self.defaults}
        if frame.finished:
            live, captured = self._captured()
            frame = CallFrame(frame.function, frame.source, frame.name, dict(zip(captured, rest)), frame.caller, live)
            frame.finished = True
        return Closure(self.node, frame, defaults)

    def _captured(self) -> tuple[CallFrame | None, dict[str, Any]]:
        """The nearest enclosing call that has not returned, and what the closure uses of those that have."""
        captured: dict[str, Any] = {}
        frame: CallFrame | None = self.frame
        while frame and frame.finished:
            for name in syntax.mentioned_names(self.node):
                if name in frame.state.paths.get(RUNNING, ()):
                    captured.setdefault(name, frame.state.variables[name])
            frame = frame.parent
        return frame, captured


def source_of(t: Trace, function: FunctionType) -> source.Source:
    code = function.__code__
    if code.co_flags & _SUSPENDS:
        t.refuse(f"{function.__name__} uses `async`, which kernels do not support. Use a plain `def`.")
    try:
        found = source.find(function)
    except source.NoSource as problem:
        message = str(problem)
    else:
        if not source.is_library(function.__globals__.get("__name__")):
            t.guards.attribute(function, "__code__")
        return found
    t.refuse(message)


def bind_function(t: Trace, function: FunctionType, args: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    parameters = parameters_of(source_of(t, function).node)

    def defaults() -> dict[str, Any]:
        guards = Guards() if function.__module__ in hidden_modules else t.guards
        last = guards.attribute(function, "__defaults__") or ()
        by_name = guards.attribute(function, "__kwdefaults__") if parameters.keyword_only else None
        named = guards.contents(by_name) if by_name else ()
        return dict([*zip(parameters.positional[::-1], last[::-1]), *named])

    return bind(t, function.__name__, parameters, defaults, args, keywords)


def frame_for(t: Trace, function: FunctionType, variables: dict[str, Any], caller: Any) -> CallFrame:
    code = function.__code__
    found = source_of(t, function)
    local_names = {*code.co_varnames, *code.co_cellvars}
    if doubtful := local_names.intersection(code.co_names + code.co_freevars):  # perhaps only a comprehension's
        local_names -= doubtful.difference(syntax.assigned_names(found.node))
    return CallFrame(function, found, code.co_name, variables, caller, None, local_names)


def inline(
    t: Trace, function: FunctionType, args: list[Any], keywords: dict[str, Any], ending: Ending | None = None
) -> Any:
    frame = frame_for(t, function, bind_function(t, function, args, keywords), t.location)
    return run_body(t, frame, frame.source.node, ending)


def run_body(t: Trace, frame: CallFrame, node: ast.FunctionDef | ast.Lambda, ending: Ending | None) -> Any:
    _limit_recursion(t, frame, node)
    if isinstance(node, ast.FunctionDef) and syntax.has_yield(node):
        if frame.caller is None:
            t.refuse("a kernel itself cannot use `yield`. Store the values in an array argument.")
        return generators.GeneratorCall(t, frame, node)
    body = [ast.copy_location(ast.Return(node.body), node.body)] if isinstance(node, ast.Lambda) else node.body
    if ending and not frame.hidden:
        frame.ends_kernel, frame.last_calls = True, syntax.last_calls(body)
        frame.may_return_value = ending.may_return_value or isinstance(node, ast.Lambda)
    frame.node = node
    for name in t.hints.tracked.get(node, ()):
        frame.state.assign(name, UNASSIGNED)
    t.calls.append((node, t.location))
    try:
        with t.entering(frame, ((node, t.location), 0)):
            statements.run(t, body)
            if RETURN in frame.state.paths:
                when_running(t, lambda: statements.leave(t, None))
                frame.state.paths[RUNNING] = frame.state.paths.pop(RETURN)
    finally:
        t.calls.pop()
    frame.finished = True
    result = frame.state.variables.get(RESULT)
    if isinstance(result, Poison):
        t.refuse(f"the result of {frame.name}() {result.reason}.")
    return result


def _limit_recursion(t: Trace, frame: CallFrame, node: ast.AST) -> None:
    entries = [location for active, location in t.calls if active is node]
    if len(entries) >= MAX_RECURSION:
        raise CompileError(
            f"{frame.name}() is recursive. Calls are inlined, so recursion must end at compile time, within "
            f"{MAX_RECURSION} levels. Write it as a loop.",
            entries[1],
        )

"""Statements, and assignment to every kind of target."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from ka.compiler.frontend import (
    array_indexing,
    arrays,
    assertions,
    attributes,
    calls,
    expressions,
    generators,
    loops,
    operators,
    patterns,
    sequences,
    subscripts,
)
from ka.compiler.frontend.array_elements import sized
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.branches import MAX_NESTED, branch, first_true, when_running
from ka.compiler.frontend.context import (
    BREAK,
    CONTINUE,
    LEAVING,
    RESULT,
    RETURN,
    RETURNED,
    RUNNING,
    STOPPED,
    Trace,
    Unreachable,
)
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.small_arrays import is_array
from ka.compiler.frontend.syntax import OPERATORS, assigned_names, else_chain, mangled
from ka.compiler.frontend.values import List

MAX_STATEMENTS = 100_000
_MAX_NESTED_EXITS = 12


def run(t: Trace, body: Sequence[ast.stmt], start: int = 0, nesting: int = 0) -> None:
    """What follows an early exit goes inside a branch, or after many exits, each statement in its own."""
    frame = t.frame
    position = start

    def rest() -> None:
        nonlocal position
        following, position = position, len(body)
        if nesting < _MAX_NESTED_EXITS:
            when_running(t, lambda: run(t, body, following, nesting + 1))
        else:
            for node in body[following:]:
                when_running(t, partial(run, t, [node]))

    while position < len(body):
        node = body[position]
        position += 1
        count_work(t, node)
        if type(node) is ast.If:
            _if(t, node, rest if position < len(body) else None)
        else:
            _HANDLERS.get(type(node), _unsupported)(t, node)
        paths = frame.state.paths
        if position < len(body) and (len(paths) > 1 or RUNNING not in paths):
            rest()


def count_work(t: Trace, node: ast.AST) -> None:
    t.statements += 1
    limit_work(t, node, t.statements)


def limit_work(t: Trace, node: ast.AST, statements: int) -> None:
    if statements > MAX_STATEMENTS:
        t.at(node)
        t.refuse(
            f"the kernel is over {MAX_STATEMENTS:,} statements long once its loops are unrolled and its calls "
            "inlined. Use a plain `for` over a range in place of ka.unroll, a tuple or recursion."
        )


def _if(t: Trace, node: ast.If, rest: Callable[[], None] | None) -> None:
    if len(links := else_chain(node)) > MAX_NESTED:
        arms = [(partial(expressions.condition, t, link.test), partial(run, t, link.body)) for link in links]
        first_true(t, arms, partial(run, t, links[-1].orelse))
        return
    condition = expressions.condition(t, node.test)
    branch(t, condition, lambda: run(t, node.body), lambda: run(t, node.orelse), rest)


def _unsupported(t: Trace, node: ast.stmt) -> None:
    t.at(node)
    t.refuse(_REFUSALS.get(type(node), "this statement is not supported in a kernel. Move it to the host code."))


_REFUSALS: dict[type, str] = {
    ast.Try: "`try` is not supported in a kernel. Test for the condition with `if`.",
    ast.With: "`with` is not supported in a kernel. Move it to the host code.",
    ast.Nonlocal: "`nonlocal` is not supported in a kernel. Return the new value, and assign it in the caller.",
    ast.ClassDef: "a class cannot be defined in a kernel. Define it outside.",
}


def assign(t: Trace, target: ast.expr, value: Any) -> None:
    if type(target) is ast.Name:
        if type(value) is View and value.name == arrays.UNNAMED and not t.frame.hidden:
            value.name = target.id
        t.frame.state.assign(target.id, value)
    elif isinstance(target, ast.Tuple | ast.List):
        t.at(target)
        for inner, member in zip(target.elts, unpack(t, target.elts, _members_for(t, target.elts, value))):
            assign(t, inner.value if isinstance(inner, ast.Starred) else inner, member)
    else:
        _place(t, target)[1](value)


def _members_for(t: Trace, targets: Sequence[ast.AST], value: Any) -> list[Any]:
    if not any(isinstance(target, ast.Starred) for target in targets):
        return sequences.members(t, value, len(targets))
    return sequences.members(t, sized(t, value, [0]) if is_array(value) else value)


def unpack(t: Trace, targets: Sequence[ast.AST], members: list[Any]) -> list[Any]:
    """One value for each target, a starred one taking a list."""
    star = next((n for n, target in enumerate(targets) if isinstance(target, ast.Starred | ast.MatchStar)), None)
    needed = len(targets) - (star is not None)
    if len(members) < needed or (star is None and len(members) > needed):
        t.refuse(f"{len(members)} values cannot be unpacked into {needed} names. Make the numbers agree.")
    if star is None:
        return members
    stop = len(members) - (needed - star)
    return [*members[:star], List(members[star:stop], t.block), *members[stop:]]


def _place(t: Trace, target: Any) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """Functions to read and to write a target, whose parts are evaluated once."""
    if isinstance(target, ast.Name):
        return lambda: expressions.evaluate(t, target), lambda value: assign(t, target, value)
    holder = expressions.evaluate(t, target.value)
    key: Any
    if isinstance(target, ast.Attribute):
        key = mangled(target.attr, t.frame.source.owner)
        get: Any = attributes.get
        put: Any = attributes.put
    else:
        key, get, put = expressions.evaluate_key(t, target), subscripts.get, subscripts.put
        t.at(target)
        holder, key = array_indexing.target(t, holder, key)

    def read() -> Any:
        t.at(target)
        return get(t, holder, key)

    def write(value: Any) -> None:
        t.at(target)
        put(t, holder, key, value)

    return read, write


def _assign(t: Trace, node: ast.Assign) -> None:
    value = expressions.evaluate(t, node.value)
    for target in node.targets:
        assign(t, target, value)


def _annotated(t: Trace, node: ast.AnnAssign) -> None:
    if node.value:
        assign(t, node.target, expressions.evaluate(t, node.value))


@contextmanager
def _noting_adds(t: Trace, operator: ast.operator) -> Iterator[None]:
    """Around the end of an augmented assignment. `ka.compiler.passes.updates` decides what becomes of its stores."""
    ops, first = t.block.ops, len(t.block.ops)
    yield
    if isinstance(operator, ast.Add | ast.Sub):
        t.kernel.adds.update(inner for op in ops[first:] for inner in op.walk() if inner.name == "store")


def _augmented(t: Trace, node: ast.AugAssign) -> None:
    read, write = _place(t, node.target)
    old = read()
    operand = expressions.evaluate(t, node.value)
    t.at(node)
    with _noting_adds(t, node.op):
        write(operators.in_place(t, OPERATORS[type(node.op)], old, operand))


def _expression(t: Trace, node: ast.Expr) -> None:
    if isinstance(node.value, ast.Call):
        expressions.evaluate_call(t, node.value, discarded=True)
    elif isinstance(node.value, ast.Yield | ast.YieldFrom):
        generators.run_yield(t, node.value)
    else:
        expressions.evaluate(t, node.value)


def stop(t: Trace, way: str, *flags: str) -> None:
    state = t.frame.state
    state.paths = {way: state.paths[RUNNING]}
    state.variables.update(dict.fromkeys(flags, True))


def _return(t: Trace, node: ast.Return) -> None:
    value = expressions.evaluate(t, node.value) if node.value else None
    t.at(node)
    leave(t, value)


def leave(t: Trace, value: Any) -> None:
    """Return from the function being inlined."""
    frame = t.frame
    if value is not None and not frame.may_return_value:
        t.refuse(f"a kernel cannot return a value, and this returns {describe(value)}. Store it in an array argument.")
    if frame.ends_kernel:
        t.emit("retire")
        raise Unreachable
    if frame.consumer:
        frame.is_exhaustible = True
    else:
        frame.state.variables[RESULT] = value
    stop(t, RETURN, STOPPED, LEAVING, RETURNED)


def _define(t: Trace, node: ast.FunctionDef) -> None:
    decorators = [expressions.evaluate(t, decorator) for decorator in node.decorator_list]
    function = expressions.closure(t, node)
    for decorator in reversed(decorators):
        t.at(node)
        function = calls.call(t, decorator, [function])
    t.frame.state.assign(node.name, function)


def _delete(t: Trace, node: ast.Delete) -> None:
    for target in node.targets:
        expressions.evaluate(t, target)
        if not isinstance(target, ast.Name):
            t.refuse("only variables can be deleted in a kernel.")
        t.frame.state.paths[RUNNING].discard(target.id)


def _global(t: Trace, node: ast.Global) -> None:
    if written := [name for name in node.names if name in assigned_names(t.frame.source.node)]:
        t.at(node)
        t.refuse(f"a kernel cannot assign to the global '{written[0]}'. Store the value in an array argument.")


def _import(t: Trace, node: ast.Import | ast.ImportFrom) -> None:
    t.at(node)
    scope = t.frame.function.__globals__
    for alias in node.names:
        try:
            if isinstance(node, ast.ImportFrom):
                module = __import__(node.module or "", scope, None, [alias.name], node.level)
                value = attributes.get(t, module, alias.name)
            else:
                value = __import__(alias.name, scope, None, ["__name__"] if alias.asname else [])
        except ImportError as error:
            t.refuse(f"this import failed: {error}.")
        t.frame.state.assign(alias.asname or alias.name.partition(".")[0], value)


_HANDLERS: dict[type, Callable[[Trace, Any], None]] = {
    ast.Assign: _assign,
    ast.AnnAssign: _annotated,
    ast.AugAssign: _augmented,
    ast.Expr: _expression,
    ast.Return: _return,
    ast.Break: lambda t, node: stop(t, BREAK, STOPPED, LEAVING),
    ast.Continue: lambda t, node: stop(t, CONTINUE, STOPPED),
    ast.Pass: lambda t, node: None,
    ast.For: lambda t, node: loops.run_for(t, node),
    ast.While: lambda t, node: loops.run_while(t, node),
    ast.Match: lambda t, node: patterns.run_match(t, node),
    ast.Assert: lambda t, node: assertions.run_assert(t, node),
    ast.Raise: lambda t, node: assertions.run_raise(t, node),
    ast.FunctionDef: _define,
    ast.Delete: _delete,
    ast.Global: _global,
    ast.Import: _import,
    ast.ImportFrom: _import,
}

"""Expressions, and the look-up of names."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NoReturn, cast

import numpy as np

from ka.compiler.frontend import (
    arrays,
    attributes,
    calls,
    comprehensions,
    inlining,
    mappings,
    operators,
    sequences,
    structured,
    subscripts,
    syntax,
    text,
)
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.branches import MAX_NESTED, branch, first_true
from ka.compiler.frontend.captures import require_bare
from ka.compiler.frontend.context import RUNNING, UNASSIGNED, CallFrame, Ending, Restart, Trace
from ka.compiler.frontend.conversions import without
from ka.compiler.frontend.diagnostics import suggestion
from ka.compiler.frontend.mappings import dict_key
from ka.compiler.frontend.registry import package_of
from ka.compiler.frontend.values import (
    Abstract,
    Choice,
    Instance,
    Lent,
    List,
    Number,
    Poison,
    Refused,
    boolean,
    kind_of,
)
from ka.errors import DifferentiationError
from ka.ir import BOOL, Const, Value
from ka.reads import MISSING
from ka.tracked import Tracked, tied

_PLAIN = frozenset({Number, View, int, float, tuple, ModuleType, FunctionType})


def evaluate(t: Trace, node: ast.expr) -> Any:
    return _HANDLERS.get(type(node), _unsupported)(t, node)


def condition(t: Trace, node: ast.expr) -> Value:
    """Whether `node` is true. Only the truth of the operands of `and` and `or` is joined, so any types will do."""
    if isinstance(node, ast.BoolOp):
        value = _short_circuit(t, node, node.values, lambda operand: boolean(condition(t, operand)))
    else:
        value = evaluate(t, node)
    t.at(node)
    return operators.truth(t, value)


def _unsupported(t: Trace, node: ast.expr) -> None:
    t.at(node)
    if isinstance(node, ast.Yield | ast.YieldFrom):
        t.refuse("`yield` gives no value in a kernel. Write it as a statement of its own, in a `def`.")
    t.refuse("this expression is not supported in a kernel. Use a tuple, or move it to the host code.")


def _admitted(t: Trace, value: Any, node: ast.expr) -> Any:
    """A value that may have come from outside the kernel, where an array must be a constant table."""
    if type(value) is Refused:
        t.at(node)
        value.report(t.location)
    value = tied(value)
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        require_bare(t, value, node)
        t.at(node)
        return structured.captured(t, np.asarray(value), ast.unparse(node))
    if type(value) in _PLAIN or isinstance(value, Abstract | type | np.generic):
        return value
    require_bare(t, value, node)
    if any(hasattr(type(value), protocol) for protocol in _ARRAY_PROTOCOLS):
        t.at(node)
        return arrays.captured(t, value, ast.unparse(node))
    if isinstance(value, Tracked):
        t.at(node)
        raise DifferentiationError(
            f"the kernel captures the differentiated float '{ast.unparse(node)}' as a constant, which would lose its "
            "derivative. Pass it as an argument, or capture ad.stop_gradient of it.",
            t.location,
        )
    return value


_ARRAY_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array_interface__")


def _name(t: Trace, node: ast.Name) -> Any:
    name = node.id
    frame: CallFrame | None = t.frame
    while frame:
        state = frame.state
        if name in state.variables:
            if name not in state.paths.get(RUNNING, ()):
                _perhaps_unassigned(t, frame, node)
            value = state.variables[name]
            return value if type(value) in _PLAIN else _admitted(t, _usable(t, value, node), node)
        if name in frame.local_names:
            return _usable(t, UNASSIGNED, node)
        frame = frame.parent
    return _admitted(t, _outer_name(t, node), node)


def _perhaps_unassigned(t: Trace, frame: CallFrame, node: ast.Name) -> NoReturn:
    """Whether a branch or loop has assigned a variable is left to a run-time check, as in Python."""
    if frame.node is None or syntax.is_loop_variable(frame.node, node.id):
        t.try_unrolling()
    if frame.node and not syntax.is_parameter(frame.node, node.id):
        tracked = t.hints.tracked.setdefault(frame.node, [])
        if node.id not in tracked:
            tracked.append(node.id)
            raise Restart
    t.at(node)
    t.refuse(f"'{node.id}' may have no value here: not every path assigns it. Assign it before the branch or loop.")


def _usable(t: Trace, value: Any, node: ast.Name) -> Any:
    t.at(node)
    while isinstance(value, Lent):
        value = value.frame.state.variables[value.name]
    if isinstance(value, Poison):
        t.refuse(f"'{node.id}' {value.reason}.")
    if value is UNASSIGNED:
        t.refuse(f"'{node.id}' is used before it is assigned. Assign it first.")
    if isinstance(value, Choice):
        return without(t, value, UNASSIGNED, f"'{node.id}' has no value here. Assign it before the branch or loop")
    return value


def _outer_name(t: Trace, node: ast.Name) -> Any:
    function, name = t.frame.function, syntax.mangled(node.id, t.frame.source.owner)
    free, scope = function.__code__.co_freevars, function.__globals__
    provided = cast(Any, function).__builtins__  # mypy knows the attribute only without its cache
    if function.__closure__ and name in free:
        value = t.guards.cell(function.__closure__[free.index(name)])
    elif t.frame.hidden:
        value = scope.get(name, provided.get(name))
    else:
        value = t.guards.item(scope, name)
        if value is MISSING:
            value = provided.get(name, MISSING)
            if getattr(value, "__module__", None) != "builtins":
                value = t.guards.item(provided, name)
    if value is MISSING:
        t.at(node)
        known = [*t.frame.state.variables, *free, *scope, *vars(builtins)]
        t.refuse(f"name '{name}' is not defined.{suggestion(name, set(known) - {name})}")
    return value


def _attribute(t: Trace, node: ast.Attribute) -> Any:
    holder = evaluate(t, node.value)
    t.at(node)
    return _admitted(t, attributes.get(t, holder, syntax.mangled(node.attr, t.frame.source.owner)), node)


def _subscript(t: Trace, node: ast.Subscript) -> Any:
    holder = evaluate(t, node.value)
    key = evaluate_key(t, node)
    t.at(node)
    return _admitted(t, subscripts.get(t, holder, key), node)


def evaluate_key(t: Trace, node: ast.Subscript) -> Any:
    def part(element: ast.expr) -> list[Any]:
        values = spread(t, [element])
        return [arrays.FromEnd(values[0])] if syntax.is_negative_literal(element) and type(values[0]) is int else values

    if isinstance(node.slice, ast.Tuple):
        return tuple([value for element in node.slice.elts for value in part(element)])
    return part(node.slice)[0]


def _binary(t: Trace, node: ast.BinOp) -> Any:
    chain = [node]  # a long sum leans left, and recursion would run out of stack
    while type(chain[-1].left) is ast.BinOp:
        chain.append(chain[-1].left)
    value = evaluate(t, chain[-1].left)
    for link in reversed(chain):
        right = evaluate(t, link.right)
        t.at(link)
        value = operators.binary(t, syntax.OPERATORS[type(link.op)], value, right)
    return value


def _unary(t: Trace, node: ast.UnaryOp) -> Any:
    if isinstance(node.op, ast.Not):
        return boolean(t.op("not", condition(t, node.operand)))
    operand = evaluate(t, node.operand)
    t.at(node)
    return operators.unary(t, syntax.OPERATORS[type(node.op)], operand)


def _short_circuit(t: Trace, node: ast.BoolOp, operands: Sequence[ast.expr], value_of: Callable[[Any], Any]) -> Any:
    first = value_of(operands[0])
    if len(operands) == 1:
        return first
    t.at(node)
    truth, is_and = operators.truth(t, first), isinstance(node.op, ast.And)
    kind = kind_of(first)
    if kind and kind.type is BOOL and not isinstance(truth, Const):
        first = kind.python_type(not is_and)  # all that it can be where it decides
    sides = [lambda: _short_circuit(t, node, operands[1:], value_of), lambda: first]
    return branch(t, truth, *(sides if is_and else sides[::-1]))


def _compare(t: Trace, node: ast.Compare) -> Any:
    def chain(left: Any, position: int) -> Any:
        right = evaluate(t, node.comparators[position])
        t.at(node)
        result = operators.compare(t, syntax.OPERATORS[type(node.ops[position])], left, right)
        if position == len(node.ops) - 1:
            return result
        kind = kind_of(result)
        failed = kind.python_type(False) if kind and kind.type is BOOL else result
        return branch(t, operators.truth(t, result), lambda: chain(right, position + 1), lambda: failed)

    return chain(evaluate(t, node.left), 0)


def _conditional(t: Trace, node: ast.IfExp) -> Any:
    if len(links := syntax.else_chain(node)) > MAX_NESTED:
        arms = [(partial(condition, t, link.test), partial(evaluate, t, link.body)) for link in links]
        t.at(node)
        return first_true(t, arms, partial(evaluate, t, links[-1].orelse))
    truth = condition(t, node.test)
    t.at(node)
    return branch(t, truth, lambda: evaluate(t, node.body), lambda: evaluate(t, node.orelse))


def spread(t: Trace, nodes: Sequence[ast.expr], total: int | None = None) -> list[Any]:
    """The values of a list of expressions. A known `total` lets a starred one have a run-time length."""
    values = []
    expected = total - len(nodes) + 1 if total and total >= len(nodes) else None
    for node in nodes:
        if isinstance(node, ast.Starred):
            iterable = evaluate(t, node.value)
            t.at(node)
            values += sequences.members(t, iterable, expected)
        else:
            values.append(evaluate(t, node))
    return values


def _dict(t: Trace, node: ast.Dict) -> Instance:
    fields = {}
    for key, value in zip(node.keys, node.values):
        t.at(key or value)
        if key is None:
            fields.update(mappings.entries(t, evaluate(t, value)))
        else:
            name = dict_key(t, evaluate(t, key))
            fields[name] = evaluate(t, value)
    return Instance(dict, fields, t.block)


def _set(t: Trace, node: ast.Set) -> frozenset[Any]:
    t.at(node)
    return frozenset(dict_key(t, member) for member in spread(t, node.elts))


def _walrus(t: Trace, node: ast.NamedExpr) -> Any:
    value = evaluate(t, node.value)
    if t.frame.local_names is comprehensions.NO_WALRUS:
        t.at(node)
        t.refuse("`:=` inside a comprehension is not supported in a kernel. Use a `for` statement.")
    t.frame.state.assign(node.target.id, value)
    return value


def closure(t: Trace, node: ast.FunctionDef | ast.Lambda) -> inlining.Closure:
    spec = node.args
    positional = [*spec.posonlyargs, *spec.args]
    given = [*zip(positional[len(positional) - len(spec.defaults) :], spec.defaults)]
    given += [(arg, default) for arg, default in zip(spec.kwonlyargs, spec.kw_defaults) if default]
    frame: CallFrame | None = t.frame
    while frame:
        frame.has_closures, frame = True, frame.parent
    return inlining.Closure(node, t.frame, {arg.arg: evaluate(t, default) for arg, default in given})


def _takes_lists(node: ast.Call, function: Any) -> bool:
    """Whether it makes an array of comprehensions, whose lengths then join the signature."""
    has_list = any(isinstance(arg, ast.ListComp | ast.List) for arg in node.args)
    return has_list and not isinstance(function, Abstract) and package_of(function) == "numpy"


def evaluate_call(t: Trace, node: ast.Call, discarded: bool = False) -> Any:
    function = evaluate(t, node.func)
    if len(node.args) == 1 and isinstance(node.args[0], ast.ListComp) and any(function is f for f in (sum, min, max)):
        args = [comprehensions.generator(t, node.args[0])]  # which may have a run-time length
    else:
        has_one_star = sum(type(arg) is ast.Starred for arg in node.args) == 1 and not node.keywords
        pinned, t.pins_lengths = t.pins_lengths, _takes_lists(node, function)
        try:
            args = spread(t, node.args, calls.arity(function) if has_one_star else None)
        finally:
            t.pins_lengths = pinned
    keywords: dict[str, Any] = {}
    for keyword in node.keywords:
        value = evaluate(t, keyword.value)
        t.at(keyword)
        for name, member in ({keyword.arg: value} if keyword.arg else mappings.entries(t, value)).items():
            if name in keywords:
                t.refuse(f"the argument '{name}' is given twice.")
            keywords[name] = member
    t.at(node)
    outer, t.path = t.path, (*t.path, (node, 0))
    try:
        if node in t.frame.last_calls:
            return calls.call(t, function, args, keywords, Ending(discarded or t.frame.may_return_value))
        result = calls.call(t, function, args, keywords)
        return result.report(t.location) if type(result) is Refused else result
    finally:
        t.path = outer


def _formatted_string(t: Trace, node: ast.JoinedStr) -> Any:
    pieces = []
    for part in node.values:
        if isinstance(part, ast.FormattedValue):
            value = evaluate(t, part.value)
            spec = evaluate(t, part.format_spec) if part.format_spec else ""
            t.at(node)
            shown = text.formatted(t, value, spec, part.conversion in (ord("r"), ord("a")))
        else:
            shown = evaluate(t, part)
        pieces += text.pieces_of(t, shown, False)
    return text.joined(pieces)


def _slice(t: Trace, node: ast.Slice) -> slice:
    return slice(*[evaluate(t, part) if part else None for part in (node.lower, node.upper, node.step)])


_HANDLERS: dict[type, Callable[[Trace, Any], Any]] = {
    ast.Constant: lambda t, node: node.value,
    ast.Name: _name,
    ast.Attribute: _attribute,
    ast.Subscript: _subscript,
    ast.Slice: _slice,
    ast.BinOp: _binary,
    ast.UnaryOp: _unary,
    ast.BoolOp: lambda t, node: _short_circuit(t, node, node.values, lambda operand: evaluate(t, operand)),
    ast.Compare: _compare,
    ast.IfExp: _conditional,
    ast.Tuple: lambda t, node: tuple(spread(t, node.elts)),
    ast.List: lambda t, node: List(spread(t, node.elts), t.block),
    ast.Dict: _dict,
    ast.Set: _set,
    ast.NamedExpr: _walrus,
    ast.Lambda: closure,
    ast.Call: evaluate_call,
    ast.JoinedStr: _formatted_string,
    ast.GeneratorExp: lambda t, node: comprehensions.generator(t, node),
    ast.ListComp: lambda t, node: List(sequences.members(t, comprehensions.generator(t, node)), t.block),
    ast.DictComp: lambda t, node: comprehensions.dictionary(t, node),
}

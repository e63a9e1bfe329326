"""Calls of functions that have a rule from `ad.custom_rule`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

from ka.compiler.frontend import calls, inlining, registry
from ka.compiler.frontend.binding import parameters_of
from ka.compiler.frontend.changes import Changes
from ka.compiler.frontend.context import Keywords, Trace, Unreachable
from ka.compiler.frontend.conversions import numeric, parts_as
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.source import is_library
from ka.compiler.frontend.values import List, Number, Record, kind_of, number
from ka.custom_rules import RULE_ATTRIBUTE, detour_of
from ka.errors import CompileError
from ka.ir import Block, Const, Op, Value, const
from ka.reads import MISSING

MAX_NESTING = 2  # a rule that calls its own function is good for this many derivatives


def _rule_of(t: Trace, function: Any, plain: FunctionType) -> Any:
    if detour := detour_of(plain):
        return t.guards.item(vars(detour), "rule")
    for holder in (function, plain):
        own = getattr(holder, "__dict__", None)
        if own is not None and not is_library(plain.__globals__.get("__name__")):
            if (rule := t.guards.item(own, RULE_ATTRIBUTE)) is not MISSING:
                return rule
    return None


def _call_with_rule(t: Trace, called: Any, function: FunctionType, args: list[Any], keywords: Keywords) -> Any:
    if not (rule := _rule_of(t, called, function)):
        return MISSING
    if detour := detour_of(function):
        function = t.guards.attribute(detour, "body")
    start = len(t.block.ops)
    result = t.inline(function, args, keywords)
    body = [inner for op in t.block.ops[start:] for inner in op.walk()]
    parameters = parameters_of(inlining.source_of(t, function).node)
    bound = inlining.bind_function(t, function, args, keywords)
    ordered = [*(bound[name] for name in parameters.positional), *args[len(parameters.positional) :]]
    named = {name: value for name, value in keywords.items() if name not in parameters.positional}
    inputs = [part for value in _floats((*ordered, *named.values())) for part in value.parts]
    location, name = t.location, function.__name__
    if hidden := _hidden_inputs(t, body, inputs):
        problem = (
            f"{name} has a custom rule, which covers only its float arguments, but it also reads differentiated data "
            "from an array or an enclosing function. Pass those values as arguments."
        )
        terms = [value for part in hidden for value in (part, const(0, part.type))]
        hidden = [t.emit("custom", (hidden[0], *terms), (hidden[0].type,), attr=problem)[0]]
    elif not inputs:
        return result
    inputs += hidden
    kind = kind_of(result)
    if kind is None or any(_floats(tuple(named.values()))):
        problem = f"the custom rule of {name} needs a function of positional arguments that returns one number."
    elif not kind.type.is_float:
        return result
    elif t.rules.count(function) >= MAX_NESTING:
        problem = f"the custom rule of {name} calls {name}, and so gives only {MAX_NESTING} orders of derivative."
    else:
        t.rules.append(function)
        deferred, t.deferred = t.deferred, None
        try:
            with t.inside(Block()) as block, Changes().applied(t):
                ruled = _terms(t, rule, ordered, named, len(args), kind)
            t.block.ops += block.ops
            unruled = [value for part in hidden for value in (part, const(0, t.storage(kind)))]
            parts = zip(parts_as(t, result, kind), ruled)
            return number(kind, *[t.pure("custom", (part, *own, *unruled), part.type) for part, own in parts])
        except CompileError as error:  # a launch that needs no derivative must still work
            problem, location = f"in the custom rule of {name}: {error.message}", error.location
        except Unreachable:
            problem = f"the custom rule of {name} always raises."
        finally:
            t.rules.pop()
            t.deferred = deferred
    outer, t.location = t.location, location
    terms = [value for part in inputs for value in (part, const(0, part.type))]
    result = _map_floats(t, result, lambda part: t.emit("custom", (part, *terms), (part.type,), attr=problem)[0])
    t.location = outer
    return result


def _hidden_inputs(t: Trace, body: list[Op], inputs: list[Value]) -> list[Value]:
    """The other floats that a call used. A load that is never run stands for each array that it only read."""
    known = {*inputs, *(value for op in body for value in (*op.results, *(p for b in op.blocks for p in b.params)))}
    used = [value for op in body for value in (*op.args, *(last for block in op.blocks for last in block.yields))]
    hidden = [v for v in dict.fromkeys(used) if v.type.is_float and v not in known and not isinstance(v, Const)]
    written = {op.memory for op in body if op.name != "load"}
    read = dict.fromkeys(op.memory for op in body if op.memory and op.memory.type.is_float and op.memory not in written)
    return hidden + [t.load(memory, [const(0)] * len(memory.shape)) for memory in read]


def _terms(
    t: Trace, rule: Any, args: list[Any], keywords: dict[str, Any], written: int, kind: Kind
) -> list[list[Value]]:
    """For each part of the result: each run-time float among the arguments, followed by its partial derivative."""
    plain = calls.python_function(rule)
    if plain and not plain.__code__.co_flags & 0x04:  # without *args, it may leave out parameters with defaults
        if not any(_floats(tuple(args[(count := max(written, plain.__code__.co_argcount)) :]))):
            args = args[:count]
    partials = t.call(rule, args, keywords)
    if isinstance(partials, List):
        partials = tuple(partials.members)
    if not isinstance(partials, tuple) or not written <= len(partials) <= len(args):
        t.refuse(
            f"it must return a tuple of {len(args)} partial derivatives, one an argument, not {describe(partials)}."
        )
    terms: list[list[Value]] = [[] for _ in range(1 + kind.is_complex)]
    for value, partial in _paired(t, tuple(args), partials + (MISSING,) * (len(args) - len(partials))):
        if value.kind.is_complex and not kind.is_complex:
            t.refuse("a real function of a complex argument has no one derivative. Pass the real and imaginary parts.")
        slope = parts_as(t, numeric(t, partial, "a partial derivative")[0], kind)
        # The function is holomorphic, so its slope along the imaginary axis is i times that along the real one.
        slopes = [slope, (t.op("neg", slope[1]), slope[0])] if value.kind.is_complex else [slope]
        for part, along in zip(value.parts, slopes):
            for own, component in zip(terms, along):
                own += [t.cast(part, t.storage(kind)), component]
    return terms


def _members(value: Any) -> Sequence[Any] | None:
    if isinstance(value, Record | List):
        return value.take_apart()[1]
    return list(value) if isinstance(value, tuple) else None


def _floats(value: Any) -> Iterator[Number]:
    if isinstance(value, Number) and value.kind.type.is_float:
        yield value
    for member in _members(value) or ():
        yield from _floats(member)


def _paired(t: Trace, value: Any, partial: Any) -> Iterator[tuple[Number, Any]]:
    if partial is None or not any(_floats(value)):
        return
    if partial is MISSING:
        t.refuse("it must return one partial derivative for each argument.")
    members, partials = _members(value), _members(partial)
    if members is None:
        yield value, partial
    elif partials is None or len(partials) != len(members):
        t.refuse(f"the partial derivative for {describe(value)} must have its structure, and is {describe(partial)}.")
    else:
        for pair in zip(members, partials):
            yield from _paired(t, *pair)


def _map_floats(t: Trace, value: Any, change: Callable[[Value], Value]) -> Any:
    if kind := kind_of(value):
        return number(kind, *map(change, parts_as(t, value, kind))) if kind.type.is_float else value
    return map_members(t, value, lambda member: _map_floats(t, member, change))


def map_members(t: Trace, value: Any, change: Callable[[Any], Any]) -> Any:
    """A tuple, list or record with each member changed; anything else as it is."""
    members = [change(member) for member in _members(value) or ()]
    if isinstance(value, Record):
        return Record(value.cls, dict(zip(value.fields, members)), t.block)
    if isinstance(value, List):
        return List(members, t.block)
    return tuple.__new__(type(value), members) if isinstance(value, tuple) else value


registry.decorators.append(_call_with_rule)

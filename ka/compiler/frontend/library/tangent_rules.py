"""Derivatives of library functions, stated as linear maps in the kernel language. See `autodiff.rules`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ka.compiler.frontend import small_arrays as small
from ka.compiler.frontend.changes import Changes
from ka.compiler.frontend.context import Ending, Keywords, Trace
from ka.compiler.frontend.conversions import numeric, parts_as
from ka.compiler.frontend.kinds import WEAK_BOOL
from ka.compiler.frontend.library.structures import Structure, float_parts, has_floats, has_numbers
from ka.compiler.frontend.values import Builtin, Function, Number
from ka.ir import Block, Const, Memory, Op, Rewriter, Scope, Value, const
from ka.ir.ops import COLLECTIVES, ORDERING
from ka.ir.rules import TangentRule
from ka.ir.sites import TextSite

MAX_NESTING = 3  # a rule that calls its function in ever new ways is good for this many derivatives

# From the results, the arguments and the parts of their floats' tangents, to the parts of the float results' tangents.
TangentMap = Callable[[Any, Any, list[Value]], Sequence[Value]]


@dataclass
class OpenRule:
    """An entry of `Trace.rules`: a rule that is being traced, to which calls that are alike may refer."""

    function: Any
    key: Hashable = None
    rule: TangentRule | None = None
    covered: frozenset[int] = frozenset()  # see `custom_rules`
    is_reused: bool = False


@contextmanager
def apart(t: Trace, block: Block, entry: OpenRule) -> Iterator[Block]:
    """Trace into a block that changes nothing of the kernel's."""
    t.rules.append(entry)
    deferred, location, t.deferred = t.deferred, t.location, None
    try:
        with t.inside(block), Changes().applied(t):
            yield block
    finally:
        t.rules.pop()
        t.deferred, t.location = deferred, location


def require_depth(t: Trace, function: Any) -> None:
    if sum(entry.function is function for entry in t.rules) >= MAX_NESTING:
        t.refuse(f"it calls {function.__name__} in ever new ways, and gives only {MAX_NESTING} orders of derivative.")


def is_operand(value: Any) -> bool:
    """Whether a rule gets it at run time. Integer constants stay constants."""
    return has_floats(value) or (type(value) is Number and not value.classes)


def attach(t: Trace, entry: OpenRule, results: Structure, args: Structure, tangents: TangentMap) -> list[Value] | None:
    """The parts of `results` with that derivative. None if the map needs memory of the kernel's."""
    floats = float_parts(results.leaves)
    given = [*floats, *[part for part in results.parts if not part.type.is_float], *args.parts]
    entry.key = entry.function, results.key(), args.key()
    if same := next((other for other in t.rules if other.key == entry.key), None):
        same.is_reused, rule = True, same.rule
    else:
        require_depth(t, entry.function)
        rule = entry.rule = TangentRule(entry.function.__name__)
        rule.moving = tuple([n for n in range(len(results.parts), len(given)) if given[n].type.is_float])
        outside = {*t.private_arrays, *t.small_memories}
        with apart(t, Block([value.type for value in (*given, *[given[n] for n in rule.moving])]), entry) as block:
            own, rest = iter(block.params), iter(block.params[len(floats) :])
            result = results.build(t, [next(own if part.type.is_float else rest) for part in results.parts])
            block.yields = list(tangents(result, args.build(t, rest), block.params[len(given) :]))
        captured = _free_values(list(block.walk()), block.yields, block.params)
        if (captured and entry.is_reused) or not _is_self_contained(t, block, outside):
            return None
        rule.body = _closed(t, block, len(given), captured)
        given += captured
    (token,) = t.emit("rule", given, (floats[0].type,), attr=rule)
    ruled = (t.emit("ruled", (part, token), (part.type,), attr=n)[0] for n, part in enumerate(floats))
    return [next(ruled) if part.type.is_float else part for part in results.parts]


def _free_values(ops: Sequence[Op], yields: Iterable[Value], known: Iterable[Value]) -> list[Value]:
    known = {*known, *(value for op in ops for value in (*op.results, *(p for b in op.blocks for p in b.params)))}
    used = [value for op in ops for value in (*op.args, *(last for block in op.blocks for last in block.yields))]
    return [value for value in dict.fromkeys([*used, *yields]) if value not in known and not isinstance(value, Const)]


def _is_self_contained(t: Trace, block: Block, outside: set[Memory]) -> bool:
    own = {op.array for op in block.walk() if op.name == "store" and op.array.scope is Scope.PRIVATE} - outside
    allowed = {None, *own, *t.tables.values()}
    return all(op.memory in allowed and op.name not in COLLECTIVES | ORDERING for op in block.walk())


def _closed(t: Trace, block: Block, position: int, captured: list[Value]) -> Block:
    """A copy that takes the captured values as parameters from that position on."""
    read = {None, *(op.memory for op in block.walk() if op.name == "load")}
    for each in block.all_blocks():
        each.ops = [op for op in each.ops if op.memory in read]
    block.params[position:position] = captured
    return Rewriter(t.kernel).copy_block(block) if captured else block


def hidden_inputs(t: Trace, ops: Sequence[Op], outputs: Iterable[Value], inputs: Iterable[Value]) -> list[Value]:
    """The other floats that a call used. Loads that are never run stand for each array that it did not fill."""
    body = [inner for op in ops for inner in op.walk()]
    hidden = [value for value in _free_values(body, outputs, inputs) if value.type.is_float]
    first = {op.memory: op.name for op in reversed(body)} | dict.fromkeys(t.tables.values())
    loads = [op for op in body if op.name == "load" == first[op.memory] and op.array.type.is_float]
    cells = {(op.array, tuple([i if _is_promotable(op, i) else const(0) for i in op.indices])): None for op in loads}
    return hidden + [t.load(memory, indices) for memory, indices in cells]


def _is_promotable(load: Op, index: Value) -> bool:
    return load.array.scope is Scope.PRIVATE and isinstance(index, Const)


def failing(t: Trace, parts: Sequence[Value], inputs: Sequence[Value], problem: str) -> list[Value]:
    """The same values, whose derivative is that error if one of `inputs` has any."""
    if not inputs:
        return list(parts)
    terms = [term for value in inputs for term in (value, const(0, value.type))]
    (alarm,) = t.emit("custom", (const(0, inputs[0].type), *terms), (inputs[0].type,), attr=problem)

    def marked(part: Value) -> Value:
        return t.emit("custom", (part, part, const(1, part.type), alarm, const(0, part.type)), (part.type,))[0]

    return [marked(part) if part.type.is_float else part for part in parts]


class _RuledFunction(Function):
    def __init__(self, function: Callable[..., Any], tangent: Callable[..., Any]) -> None:
        self._function, self._tangent = function, tangent

    def call(self, t: Trace, args: list[Any], keywords: Keywords, ending: Ending | None) -> Any:
        assert not keywords
        name = self._function.__name__.lstrip("_")
        given = Structure(t, tuple(args), lambda value: is_operand(value) or small.is_array(value))
        inputs = [t.pure("stop_gradient", (x,), x.type) if x.type.is_float else x for x in given.parts]
        start = len(t.block.ops)
        result = t.call(self._function, list(given.build(t, inputs)))
        results, floats = Structure(t, result, has_numbers), Structure(t, result, has_floats)
        if not floats.parts:
            return result
        hidden = hidden_inputs(t, t.block.ops[start:], floats.parts, inputs)

        def tangents(result: Any, args: Any, seeds: list[Value]) -> Sequence[Value]:
            moved = Structure(t, args, has_floats).build(t, seeds, keeps_others=False)
            return floats.seeds(t, t.call(self._tangent, [args, result, moved]), f"the tangent of {name}")

        parts = attach(t, OpenRule(self._function), results, given, tangents)
        if parts is None:
            parts, hidden = results.parts, hidden + float_parts(given.leaves)
        problem = (
            "this call cannot be differentiated when a function that it is given reads an array, or differentiated "
            "data from an enclosing function. Read the numbers into variables first, or use ka.stop_gradient on them."
        )
        return results.build(t, failing(t, parts, hidden, problem))


def with_tangent(function: Callable[..., Any], tangent: Callable[..., Any]) -> Any:
    """`function`, whose derivative of any order follows from the linear `tangent(args, result, tangents)`."""
    return _RuledFunction(function, tangent)


def _differentiable_if(t: Trace, x: Any, ok: Any, message: str, error: str = "DifferentiationError") -> Any:
    """`x`, whose derivative is a fault unless `ok`."""
    (holds,) = parts_as(t, numeric(t, ok, "a condition")[0], WEAK_BOOL)
    found, site = Structure(t, x, has_floats), TextSite(error, (message,), t.location)
    return found.build(t, [t.pure("guarded", (part, holds), part.type, site) for part in found.parts])


differentiable_if: Any = Builtin(_differentiable_if)

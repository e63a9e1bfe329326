"""Writes the derivatives that a kernel takes itself, with `ad.grad` and its relatives, as ordinary code.

Note: inner derivatives. The function runs once where it was called, which gives its value, its faults and its prints.
Each derivative is then a transformed copy of it that has no effects. The innermost come first, so an enclosing
derivative, or that of the whole kernel, sees only ordinary code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TypeAlias

from ka.compiler.autodiff.forward import forward
from ka.compiler.autodiff.interface import Extra
from ka.compiler.autodiff.nesting import Nesting
from ka.compiler.autodiff.outlining import Outline, OutlineSplicer, copy_array
from ka.compiler.autodiff.private_tape import pull_back
from ka.compiler.autodiff.slopes import chain
from ka.errors import DifferentiationError
from ka.ir import Block, Builder, Kernel, Memory, Op, Rewriter, Scope, Value, const
from ka.ir.ops import ORDERING, WRITES
from ka.ir.pipeline import Pipeline
from ka.ir.rules import TangentRule, rules_in

Rows: TypeAlias = Sequence[Sequence[Value]]

_MAX_WIDTH = 12  # directions that one sweep takes
_LOOP_WIDTH = 4  # those of each trip of a loop of sweeps


def expand_derivatives(kernel: Kernel) -> Kernel:
    """Of a traced kernel. The bodies of its rules are changed in place."""
    seen: set[TangentRule] = set()

    def expand_rules(block: Block) -> None:
        for rule in [op.attr for op in block.walk() if op.name == "rule"]:
            if rule not in seen:
                seen.add(rule)
                expand_rules(rule.body)
                _expand_rule(kernel, rule)

    expand_rules(kernel.body)
    passes = Pipeline(kernel, "traced")
    if "enter" in kernel.body.op_names():
        passes.log("expand_derivatives", _DerivativeExpander(kernel).run())
    return passes.kernel


def _expand_rule(kernel: Kernel, rule: TangentRule) -> None:
    if "enter" not in rule.body.op_names():
        return
    waiting = [other for other in (rule, *rules_in(rule.body)) if "enter" in other.body.op_names()]
    for other in waiting:
        other.problem = f"the rule of {other.name} takes a derivative of {other.name}, which needs that very rule."
    try:
        expander = _DerivativeExpander(kernel.with_body(rule.body))
        expander.block.params, expander.block.yields = rule.body.params, expander.inline(rule.body)
        rule.body, rule.problem = expander.block, None
    except DifferentiationError as error:  # a launch that needs no derivative must still work
        rule.body, rule.problem = Block(), error.message


class _DerivativeExpander(Rewriter):
    def __init__(self, source: Kernel) -> None:
        super().__init__(source)
        self.kernel.adds = set()
        self._nesting = Nesting(source)
        self._ops = list(self._nesting.order)
        self._private: dict[Memory, None] = {}  # those met so far
        self._entered: dict[Value, tuple[int, list[Value], set[Memory]]] = {}
        self._outlines: dict[Value, Outline] = {}
        self._jacobians: dict[Value, Rows] = {}

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "enter":  # a cast that is not folded tells an input from the same value among the captured
            inputs = [self.emit("cast", (value,), (value.type,))[0] for value in args]
            self._entered[op.results[0]] = len(self.block.ops), inputs, {*op.attr, *self._private}
            return [op.results[0], *inputs]
        if op.name == "leave":
            self._leave(op, args[1:])
            return op.results
        if op.name == "derive":
            return self._derive(op.attr, args[0], args[1:])
        results = self.copy(op, args)
        if op.memory and op.memory.scope is Scope.PRIVATE:
            self._private[op.memory] = None
        if op in self.source.adds:
            self.kernel.adds.add(self.block.ops[-1])
        return results

    def _leave(self, op: Op, outputs: list[Value]) -> None:
        start, inputs, outside = self._entered.pop(op.args[0])
        outline = self._outlines[op.result] = Outline(self.kernel, self.block.ops[start:], inputs, outputs, outside)
        with self.inside(Block()) as before:
            for memory, snapshot in outline.snapshots.items():
                copy_array(self, snapshot, memory)
                self._private[snapshot] = None
        self.block.ops[start:start] = before.ops
        if self._may_change(outline.reads(), op):
            self._jacobians[op.result] = jacobian(self, outline)

    def _may_change(self, memories: set[Memory], leave: Op) -> bool:
        """Whether arrays may change between a function and its last derivative, as that of `ad.vjp` comes later."""
        nesting, uses = self._nesting, [op for op in self._ops if op.name == "derive" and op.args[0] is leave.result]
        if not uses:
            return False
        *_, last = nesting.path(uses[-1])[nesting.depth(leave)].walk()
        between = self._ops[nesting.order[leave] : nesting.order[last] + 1]
        written = {op.array for op in between if op.name in WRITES}
        scopes = {memory.scope for memory in memories} - {Scope.PRIVATE}  # any two arguments may overlap
        waits = bool(scopes) and any(op.name in ORDERING for op in between)
        return waits or any(memory in memories or memory.scope in scopes for memory in written)

    def _derive(self, mode: str, token: Value, seeds: list[Value]) -> Sequence[Value]:
        outline, known = self._outlines[token], self._jacobians.get(token)
        if mode == "jacobian":
            return [entry for row in known or jacobian(self, outline) for entry in row]
        if mode == "forward":
            return _push_forward(self, outline, [seeds])[0]
        if known:
            return [_dot(self, seeds, column, x) for x, column in zip(outline.inputs, zip(*known))]
        if rows := pull_back(self, outline, [seeds]):
            return rows[0]
        widest = max(outline.inputs, key=lambda value: value.type.size)
        columns = _sweep(self, outline, lambda tangents: [_dot(self, seeds, tangents, widest)])
        return [self.cast(total, x.type) for x, (total,) in zip(outline.inputs, columns)]


def _dot(builder: Builder, a: Sequence[Value], b: Sequence[Value], like: Value) -> Value:
    terms = [builder.cast(chain(builder, x, builder.cast(y, x.type)), like.type) for x, y in zip(a, b)]
    return reduce(partial(builder.op, "add"), terms)


def jacobian(into: Builder, outline: Outline) -> Rows:
    """A row for each output, in its type."""
    outputs = outline.outputs
    if len(outputs) <= _MAX_WIDTH and 2 * len(outputs) <= len(outline.inputs):
        if rows := pull_back(into, outline, _identity(outputs)):
            return [[into.cast(entry, y.type) for entry in row] for y, row in zip(outputs, rows)]
    return list(zip(*_sweep(into, outline, list)))


def _identity(values: Sequence[Value]) -> Rows:
    return [[const(n == own, value.type) for n, value in enumerate(values)] for own in range(len(values))]


def _push_forward(into: Builder, outline: Outline, seeds: Rows) -> Rows:
    """The outputs' tangents for each row of seeds."""
    request = outline.request(len(seeds))
    kernel, interface = forward(outline.kernel, request)
    shadows = dict(zip(interface.extras, kernel.arrays[interface.first_extra :]))
    ports = [shadows.get(Extra("shadow", n, row)) for row in range(len(seeds)) for n, _ in request.shadowed]
    params = kernel.scalars[len(outline.kernel.scalars) :]
    splicer = OutlineSplicer(into, outline, zip(params, [seed for column in zip(*seeds) for seed in column]))
    found = iter(splicer.results(kernel, ports))
    return [[next(found) or const(0, y.type) for y in outline.outputs] for _ in seeds]


def _sweep(into: Builder, outline: Outline, keep: Callable[[Sequence[Value]], Sequence[Value]]) -> Rows:
    """For each input, what `keep` makes of the outputs' derivatives in it. Forward mode needs no tape."""
    inputs = outline.inputs
    if len(inputs) <= _MAX_WIDTH:
        return list(map(keep, _push_forward(into, outline, _identity(inputs))))
    trips, tables = -(-len(inputs) // _LOOP_WIDTH), list[Memory]()

    def trip(number: Value) -> None:
        def seed(position: int, lane: int) -> Value:
            turn, own = divmod(position, _LOOP_WIDTH)
            return into.cast(into.op("eq", number, turn) if own == lane else const(0), inputs[position].type)

        seeds = [[seed(position, lane) for position in range(len(inputs))] for lane in range(_LOOP_WIDTH)]
        for lane, kept in enumerate(map(keep, _push_forward(into, outline, seeds))):
            if not lane:
                tables.extend(Memory.scratch("a derivative", Scope.PRIVATE, y.type, (trips, _LOOP_WIDTH)) for y in kept)
            for table, value in zip(tables, kept):
                into.store(table, (number, const(lane)), value)

    into.for_(const(trips), (), trip)
    places = [[const(index) for index in divmod(position, _LOOP_WIDTH)] for position in range(len(inputs))]
    return [[into.load(table, place) for table in tables] for place in places]

"""Forward mode: every active value gets its tangents, computed beside it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.autodiff.activity import Carrier, swaps_of_loaded_values
from ka.compiler.autodiff.extras import Derivative, Extras
from ka.compiler.autodiff.flow import carried
from ka.compiler.autodiff.interface import LOCKS, Extra, Request
from ka.compiler.autodiff.rules import apply_rules, drop_used_rules
from ka.compiler.autodiff.slopes import chain, linearize, replaced, winner_share
from ka.compiler.passes.simplify import simplify
from ka.ir import BOOL, I32, Block, Kernel, Memory, Op, Param, Rewriter, Scope, Value, const
from ka.ir.folding import neutral
from ka.ir.ops import GROUP_OPS
from ka.ir.pipeline import Pipeline
from ka.ir.sites import TextSite

_STALE = (
    "another item changed the derivative of this cell of {name} but not its value, so the compare-and-swap would "
    "lose that change. Use ka.atomic_add, ka.atomic_min or ka.atomic_max, or ka.array.reduce"
)


def forward(kernel: Kernel, request: Request) -> Derivative:
    """The result takes, after the kernel's scalars, `width` tangents for each of `request.scalars`."""
    passes = Pipeline(kernel, "prepared")
    transform = _Forward(*passes.run(apply_rules, request), request)
    passes.log("forward", transform.extras.attach(transform.run()).kernel)
    passes.run(drop_used_rules)
    return transform.extras.attach(passes.run(simplify))


class _Forward(Rewriter):
    def __init__(self, source: Kernel, active: set[Carrier], request: Request) -> None:
        super().__init__(source)
        self.width = request.width
        self.active = active
        self.extras = Extras(source, request)
        self.tangents: dict[Value, Sequence[Value]] = {}
        for position in request.scalars:
            scalar = source.scalars[position]
            tangents = [Param(scalar.type, f"tangent({scalar.name})") for _ in range(self.width)]
            self.kernel.scalars += tangents
            self.tangents[scalar] = tangents
        # Sums commute, so tangents may be added in any order. Other atomics must be paired with theirs.
        order_matters = {
            alias
            for op in source.body.walk()
            if op.name == "atomic" and op.array in self.active and (op.attr != "add" or op.result in self.active)
            for alias in source.aliases(op.array)
        }
        self.chained = swaps_of_loaded_values(source, self.active)
        accesses = Accesses(source)
        self.locked = {memory for memory in order_matters if not accesses.is_owned(memory)}
        self.swapped = {op.array for op in self.chained} & self.locked  # loads of these race with the swaps

    def tangents_of(self, value: Value) -> Sequence[Value]:
        return self.tangents.get(value) or [const(0, value.type)] * self.width

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.blocks:
            return self._branch(op, args) if op.name == "if" else self._loop(op, args)
        if op.name == "atomic" and op.array in self.active:
            return self._atomic(op, args)
        if op.name == "load" and op.array in self.swapped and op.result in self.active:
            value, *self.tangents[op.result] = self._under_lock(op, args, partial(self._peek, op.array, args))
            return (value,)
        results = self.copy(op, args)
        if op.name == "store" and op.array in self.active:
            for shadow, tangent in zip(self.extras.shadows(op.array), self.tangents_of(op.args[-1])):
                self.store(shadow, args[:-1], tangent)
        elif results and op.result in self.active:
            self.tangents[op.result] = self._tangents(op, args, results[0])
        return results

    def _tangents(self, op: Op, args: list[Value], result: Value) -> list[Value]:
        if op.name == "load":
            return [self.load(shadow, args) for shadow in self.extras.shadows(op.array)]
        if op.name == "guarded":  # a tangent of zero may only mean that the rule gave up
            self.emit("check", args[1:], attr=op.attr)
            return list(self.tangents_of(op.args[0]))
        if op.name in GROUP_OPS:
            tangents, attr = self.tangents_of(op.args[0]), op.attr
            if attr in ("min", "max"):
                share = winner_share(self, args[0], result, *args[1:])
                tangents, attr = [chain(self, tangent, share) for tangent in tangents], "add"
            return [self.emit(op.name, (tangent, *args[1:]), (result.type,), attr=attr)[0] for tangent in tangents]
        terms = [
            [self.cast(times_slope(tangent), result.type) for tangent in self.tangents[operand]]
            for operand, times_slope in linearize(self, op, args, result)
            if operand in self.tangents
        ]
        return [reduce(lambda a, b: self.op("add", a, b), column) for column in zip(*terms)]

    def _with_tangents(self, old: Sequence[Value], chosen: list[int]) -> list[Value]:
        return [*self.all_new(old), *(tangent for n in chosen for tangent in self.tangents_of(old[n]))]

    def _split(self, old: Sequence[Value], chosen: list[int], new: Sequence[Value]) -> Sequence[Value]:
        """The inverse of `_with_tangents`: note the tangents, and return the rest."""
        for rank, n in enumerate(chosen):
            self.tangents[old[n]] = new[len(old) + rank * self.width :][: self.width]
        return new[: len(old)]

    def _branch(self, op: Op, args: list[Value]) -> Sequence[Value]:
        chosen = [n for n, result in enumerate(op.results) if result in self.active]

        def branch(block: Block) -> Block:
            with self.inside(Block()) as new:
                self.inline(block)
                new.yields = self._with_tangents(block.yields, chosen)
            return new

        return self._split(op.results, chosen, self.control("if", args, *map(branch, op.blocks)))

    def _loop(self, op: Op, args: list[Value]) -> Sequence[Value]:
        values, (block,), counted = carried(op), op.blocks, op.name == "for"
        chosen = [n for n, value in enumerate(values) if value.param in self.active or value.result in self.active]

        def body(*params: Value) -> list[Value]:
            own = self._split([value.param for value in values], chosen, params[counted:])
            again = self.inline(block, *params[:counted], *own)[: not counted]
            return again + self._with_tangents([value.next for value in values], chosen)

        initial = self._with_tangents([value.initial for value in values], chosen)
        results = self.for_(args[0], initial, body) if counted else self.loop(initial, body)
        return self._split(op.results, chosen, results)

    def _atomic(self, op: Op, args: list[Value]) -> Sequence[Value]:
        memory, kind, zero = op.array, op.attr, const(0, op.array.type)
        indices, operands = args[: len(memory.shape)], args[len(memory.shape) :]
        pairs = list(zip(self.extras.shadows(memory), self.tangents_of(op.args[-1])))

        def update() -> list[Value]:
            (old,) = self.copy(op, args)
            if kind == "add":
                return [old, *(self.atomic("add", shadow, indices, tangent) for shadow, tangent in pairs)]
            old_tangents = self.if_(
                replaced(self, kind, old, operands),
                lambda: [self.atomic("exchange", shadow, indices, tangent) for shadow, tangent in pairs],
                lambda: [self.atomic("add", shadow, indices, zero) for shadow, _ in pairs],
            )
            return [old, *old_tangents]

        old, *self.tangents[op.result] = self._under_lock(op, args, update) if memory in self.locked else update()
        if op in self.chained:
            lost = self.op("not", replaced(self, kind, old, operands))
            site = TextSite("DifferentiationError", (_STALE.format(name=memory.name),), self.location)
            for found, expected in zip(self.tangents[op.result], self.tangents_of(op.operands[0])):
                self.emit("check", (self.op("or", lost, replaced(self, kind, found, [expected])),), attr=site)
        return (old,)

    def _peek(self, memory: Memory, indices: list[Value]) -> list[Value]:
        """A cell and its tangents, read past any cache."""
        zero = const(0, memory.type)
        return [self.atomic("cas", array, indices, zero, zero) for array in (memory, *self.extras.shadows(memory))]

    def _under_lock(self, op: Op, args: list[Value], update: Callable[[], list[Value]]) -> Sequence[Value]:
        memory = op.array
        indices, locks = args[: len(memory.shape)], self.extras.table(Extra("locks"), I32, 1)
        slot: Value = const(0)
        if len(self.source.aliases(memory)) == 1:  # else one cell has several indices, and one lock serves all
            for index in indices if memory.scope is Scope.GLOBAL else (*indices, self.linear_id("group_id")):
                slot = self.op("add", self.op("mul", slot, 31), index)
        cell = [self.op("and", slot, LOCKS - 1)]
        nothing = [const(0, memory.type)] * self.width

        def critical() -> list[Value]:
            self.emit("fence")
            results = update()
            self.emit("fence")
            self.atomic("exchange", locks, cell, const(0, I32))
            return [const(False, BOOL), *results]

        # The holder releases inside the loop's body, so items in lockstep with it cannot starve it.
        def try_lock() -> Sequence[Value]:
            free = self.op("eq", self.atomic("cas", locks, cell, const(0, I32), const(1, I32)), 0)
            return self.if_(free, critical, lambda: [const(True, BOOL), nothing[0], *nothing])

        def attempt(*_: Value) -> Sequence[Value]:
            if op.attr not in ("min", "max") or op.result in self.active:
                return try_lock()
            # Nearly all contenders lose, and a loser needs no lock.
            now = self.atomic(op.attr, memory, indices, neutral(op.attr, memory.type))
            loses = self.op("le", *((now, args[-1]) if op.attr == "min" else (args[-1], now)))
            return self.if_(loses, lambda: [const(False, BOOL), now, *nothing], try_lock)

        return self.loop([nothing[0], *nothing], attempt)

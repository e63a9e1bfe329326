"""The backward half of reverse mode: each block is replayed, then its ops give back their adjoints, last first."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ka.compiler.autodiff.activity import Carrier, derivative_edges
from ka.compiler.autodiff.cells import LoadedCell, find_cells
from ka.compiler.autodiff.checkpoint_loops import CheckpointedLoop, CheckpointPlan
from ka.compiler.autodiff.extras import Extras
from ka.compiler.autodiff.flow import Carried, carried
from ka.compiler.autodiff.group_adjoints import group_adjoint
from ka.compiler.autodiff.interface import FEW, Extra
from ka.compiler.autodiff.loops import counters, is_order_free
from ka.compiler.autodiff.replay import Replayer
from ka.compiler.autodiff.shadow_memory import ShadowMemory
from ka.compiler.autodiff.slopes import adjoint_type, linearize
from ka.compiler.autodiff.sums import LoopSums, add_in_memory, summed
from ka.ir import BOOL, F32, I64, Block, Const, Kernel, Op, Type, Value, const
from ka.ir.hints import SHARD
from ka.ir.ops import GROUP_OPS, ORDERING


class _WasLoaded(NamedTuple):
    """Whether this item has loaded a cell. It is gathered as the cell's adjoint is, with `or` for the sum."""

    cell: LoadedCell


AdjointKey: TypeAlias = Value | LoadedCell | _WasLoaded
Adjoints: TypeAlias = dict[AdjointKey, Sequence[Value]]  # one value a direction; a missing entry is zero


class AdjointWriter(Replayer):
    def __init__(
        self,
        source: Kernel,
        active: set[Carrier],
        extras: Extras,
        pinned: Container[Op],
        sum_type: Type,
        checkpoints: Mapping[Op, CheckpointPlan],
    ) -> None:
        """Long sums are made in `sum_type`, and compensated if that is float32."""
        super().__init__(source, extras, pinned)
        self.sum_type = sum_type
        self.active = active
        self.checkpoints = checkpoints
        self.width = extras.request.width
        self.shadows = ShadowMemory(self, self.accesses, active, extras)
        loads = [op for op in self.nesting.order if op.memory in self.stable and op.result in active]
        self.cell_of, self.complete_after = find_cells(loads, self.nesting, self.uniformity)
        self.adjoints: Adjoints = {}

    def differentiate(self, fused: bool, shards: int) -> Kernel:
        """Scalars' gradients are spread over `shards` cells to spare the atomics."""
        body = self.source.body
        if fused:
            self.run_for_real()
        else:
            self.replay(body)
        self.shadows.clear_private()
        self._reverse(body)
        self.location = self.source.location
        shard = self.pure("and", (self.linear_id("group_id"), const(shards - 1)), I64, SHARD)
        for row, position in enumerate(self.extras.request.scalars):
            for direction, share in enumerate(self.adjoints.get(self.source.scalars[position], ())):
                totals, residues = (self.extras.table(Extra("gradients", n), self.sum_type, 3) for n in (0, 1))
                cell, share = [shard, const(row), const(direction)], self.cast(share, self.sum_type)
                if self.sum_type is F32:
                    add_in_memory(self, totals, residues, cell, share, self.atomic)
                else:
                    self.atomic("add", totals, cell, share)
        return self.kernel

    def _zeros(self, target: AdjointKey) -> list[Value]:
        if isinstance(target, _WasLoaded):
            return [const(False, BOOL)] * self.width
        return [
            const(0, adjoint_type(target.memory.type if isinstance(target, LoadedCell) else target.type))
        ] * self.width

    def _add(self, target: AdjointKey, shares: Sequence[Value] | None) -> None:
        if shares is not None and (not isinstance(target, Value) or target in self.active):
            before = self.adjoints.get(target)
            self.adjoints[target] = [summed(self, a, b) for a, b in zip(before, shares)] if before else shares

    def _reverse(self, block: Block) -> None:
        for op in reversed(block.ops):
            self.location = op.location
            if op.blocks:
                if self._matters(op):
                    (self._branch if op.name == "if" else self._loop)(op)
            elif op.name in ORDERING:
                self.emit(op.name)
            else:
                self._op(op, self.adjoints.pop(op.result, None) if op.results else None)
            for cell in self.complete_after.get(op, ()):
                if shares := self.adjoints.pop(cell, None):
                    self._flush(cell, shares)

    def _matters(self, control: Op) -> bool:
        return any(result in self.adjoints for result in control.results) or any(
            op.name == "barrier" or (op.memory in self.active and op.name != "load") for op in control.walk()
        )

    def _op(self, op: Op, seeds: Sequence[Value] | None) -> None:
        args = self.all_new(op.args)
        if op in self.cell_of:
            self._add(cell := self.cell_of[op], seeds)
            if seeds and self._must_be_loaded(cell):
                self._add(_WasLoaded(cell), [const(True, BOOL)] * self.width)
        elif op.memory in self.active:
            old = self.new(op.result) if op.results else None
            if op.name != "load":
                self._add(op.args[-1], self.shadows.undo_write(op, args, old))
            if seeds and old:
                self.shadows.undo_read(op.array, args[: len(op.indices)], old, seeds)
        elif seeds:
            result, *args = [self.cast(value, adjoint_type(value.type)) for value in (self.new(op.result), *args)]
            if op.name in GROUP_OPS:
                self._add(op.args[0], [group_adjoint(self, op, args, result, seed, self.sum_type) for seed in seeds])
                return
            for operand, times_slope in linearize(self, op, args, result):
                if operand in self.active:
                    self._add(operand, [self.cast(times_slope(seed), adjoint_type(operand.type)) for seed in seeds])

    def _must_be_loaded(self, cell: LoadedCell) -> bool:
        """Whether items that skipped the loads must skip the add. A whole group adds to a uniform cell faster, but the
        others' zeros would race with an owner's add (see the note on ownership).
        """
        return not cell.always_loaded and (not cell.uniform or cell.memory in self.shadows.owned)

    def _flush(self, cell: LoadedCell, shares: Sequence[Value]) -> None:
        indices = self.all_new(cell.indices)
        if cell.always_loaded:
            self.shadows.add(cell.memory, indices, shares)
            return
        # A share of zero does not tell that there was no load, and its own derivative may not be zero.
        loaded = self.adjoints.pop(_WasLoaded(cell), None)
        safe = loaded[0] if loaded else self.bounds(indices, cell.memory.shape)
        self.when(safe, lambda: self.shadows.add(cell.memory, indices, shares))

    def _within(self, block: Block, seeds: Iterable[tuple[Value, Sequence[Value] | None]]) -> Adjoints:
        """Replay and reverse an inner block. Returns what it adds to its parameters and to outer values."""
        outer, self.adjoints = self.adjoints, {}
        for value, seed in seeds:
            self._add(value, seed)
        self.replay(block)
        self._reverse(block)
        self.restored -= self.completed_in(block)
        inner, self.adjoints = self.adjoints, outer
        return inner

    def _branch(self, op: Op) -> None:
        condition = self.decision(op)
        seeds = [self.adjoints.pop(result, None) for result in op.results]
        blocks, found = [Block(), Block()], []
        for old, new in zip(op.blocks, blocks):
            with self.inside(new):
                found.append(self._within(old, zip(old.yields, seeds)))
        targets = list({**found[0], **found[1]})
        for new, shares in zip(blocks, found):
            new.yields = [share for target in targets for share in shares.get(target) or self._zeros(target)]
        self.location = op.location
        self._add_all(targets, self.control("if", (condition,), *blocks))

    def _add_all(self, targets: Sequence[AdjointKey], shares: Sequence[Value]) -> None:
        for target, part in zip(targets, self._split(shares)):
            self._add(target, part)

    def _split(self, values: Sequence[Value]) -> list[Sequence[Value]]:
        return [values[start : start + self.width] for start in range(0, len(values), self.width)]

    def _outer_targets(self, loop: Op) -> list[AdjointKey]:
        """The values and cells from outside a loop to which its trips add."""
        depth, body = self.nesting.depth(loop), loop.blocks[0]
        ops = list(body.walk())
        used = [source for op in ops for source, target in derivative_edges(op) if target in self.active]
        values = [v for v in (*used, *body.yields) if isinstance(v, Value) and v in self.active]
        cells = [self.cell_of[op] for op in ops if op in self.cell_of and self.cell_of[op].depth <= depth]
        outer: list[AdjointKey] = [value for value in values if self.nesting.depth(value) <= depth]
        return list(dict.fromkeys([*outer, *cells, *map(_WasLoaded, filter(self._must_be_loaded, cells))]))

    def _loop(self, op: Op) -> None:
        (body,), values = op.blocks, carried(op)
        count, outer_place = self.decision(op), self.place
        moving = [value for value in values if value.param in self.active or value.result in self.active]
        targets = self._outer_targets(op)
        forwards = is_order_free(self.source, op, self.active)
        lost = self.lost_in(op) if forwards else set()
        recomputed = [value for value in values if forwards and value.param not in lost]
        zeros = [zero for target in targets for zero in self._zeros(target)]
        sums = LoopSums(self, zeros, self._sum_type_for(count))
        place_of, stepping = self.places(op), counters(op)

        def trip(number: Value, known: Mapping[Carried, Value], params: Sequence[Value]) -> list[Value]:
            self.place = place_of(number)
            given = {**known, **dict(zip(recomputed, params))}
            self.enter_trip(op, number, stepping)
            for value in values:
                if value not in stepping:
                    self.renamed[value.param] = given.get(value) or self.taped_value(value.param, op)
            groups = self._split(params[len(recomputed) :])
            shares = self._within(body, zip([value.next for value in moving], groups))
            yields = [self.new(value.next) for value in recomputed]
            for value in moving:
                yields += shares.get(value.param) or self._zeros(value.param)
            nothing: Sequence[Value | None] = [None] * self.width
            added = [share for target in targets for share in shares.get(target, nothing)]
            return yields + sums.add(params[len(yields) :], added)

        initial = [self.new(value.initial) for value in recomputed]
        for value in moving:
            initial += self.adjoints.pop(value.result, self._zeros(value.result))

        def plain_trip(done: Value, *params: Value) -> list[Value]:
            return trip(done if forwards else self.op("sub", self.op("sub", count, 1), done), {}, params)

        if op in self.checkpoints:
            loop = CheckpointedLoop(self, op, self.checkpoints[op], stepping)
            results = loop.backwards(count, [*initial, *sums.initial], trip)
        else:
            results = self.for_(count, [*initial, *sums.initial], plain_trip)
        self.place, self.location = outer_place, op.location
        self._add_all([value.initial for value in moving], results[len(recomputed) : len(initial)])
        self._add_all(targets, sums.finish(results[len(initial) :]))

    def _sum_type_for(self, trips: Value) -> Type | None:
        return None if isinstance(trips, Const) and trips.value <= FEW else self.sum_type

    def taped_results(self, loop: Op) -> Container[Value]:
        """A loop that has a tape anyway need not run again for its results."""
        plan = self.checkpoints.get(loop)
        return set(loop.results) if plan and plan.is_taped else super().taped_results(loop)

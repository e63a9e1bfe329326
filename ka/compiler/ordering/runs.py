"""Writes the kernels that stand for one launch: its rehearsals, its real run, and those that round the sums."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from ka.compiler.ordering import bins, fixed_point
from ka.compiler.ordering.floats import with_one_nan
from ka.compiler.ordering.survey import AddSurvey
from ka.compiler.passes.pipeline import tidy
from ka.ir import BOOL, I32, I64, Axis, Builder, Kernel, Memory, Op, Param, Rewriter, Scope, Type, Value, const
from ka.ir.hints import SHARD
from ka.ir.ops import WRITES
from ka.ir.sites import TextSite

_STRAYED = (
    "deterministic mode runs a kernel twice, and the second run added other numbers to {} than the first. Look for a "
    "race with the debug backend."
)
_TOO_MANY = "deterministic mode takes 2**35 adds to {} in one launch. Sum some in a variable, or split the launch."


class RunStage(Enum):
    """In the order in which they run. All but the last are rehearsals."""

    BEST = "best"
    WINNERS = "winners"
    BOUNDS = "bounds"
    REAL = "real"


class SumTable(NamedTuple):
    """An array that goes with the argument at position `number`.

    The "bounds" are int32. The "best" are a copy of the argument. "count" and "strayed" have one cell, and "slots" a
    leading axis. All others have an int64 for each of its scalars. All but "best" start as zeros.
    """

    kind: str
    number: int
    word: int = 0


def table_type(table: SumTable, of: Type) -> Type:
    return {"bounds": I32, "best": of}.get(table.kind, I64)


def stages(survey: AddSurvey) -> list[RunStage]:
    return (
        [RunStage.BEST, RunStage.WINNERS] * bool(survey.elected)
        + [RunStage.BOUNDS] * bool(survey.fixed)
        + [RunStage.REAL]
    )


def run_kernel(survey: AddSurvey, stage: RunStage, wide: Type) -> tuple[Kernel, list[SumTable]]:
    """It takes the kernel's arrays and then these tables. A rehearsal takes one more scalar, which is zero."""
    writer = _RunWriter(survey, stage, wide)
    return tidy(writer.run()), list(writer.tables)


class _RunWriter(Rewriter):
    def __init__(self, survey: AddSurvey, stage: RunStage, wide: Type) -> None:
        super().__init__(survey.kernel)
        self._survey, self._stage, self._wide = survey, stage, wide
        self.tables: dict[SumTable, Memory] = {}
        self._local_slots: dict[Memory, Memory] = {}
        self._copied = {survey.kernel.arrays[n] for members in survey.reread() for n in members}
        self._tallies = {
            memory: Memory.scratch("tally", Scope.PRIVATE, I64 if stage is RunStage.BOUNDS else BOOL, ())
            for memory in (survey.fixed if stage in (RunStage.BOUNDS, RunStage.REAL) else ())
        }
        self._counts: dict[Memory, Value] = {}
        self.kernel.fastmath = False
        self.kernel.ordered = tuple(map(self.source.arrays.index, survey.ordered))
        self._never = Param(I64, "is_real")
        if stage is not RunStage.REAL:
            self.kernel.name += f".{stage.value}"
            self.kernel.scalars.append(self._never)

    def run(self) -> Kernel:
        for memory, tally in self._tallies.items():
            self.store(tally, (), const(0, tally.type))
            if self._stage is RunStage.REAL:
                self._counts[memory] = self.load(self._table("count", memory), [const(0)])
        super().run()
        for memory, tally in self._tallies.items():
            cell = self._table("strayed" if self._stage is RunStage.REAL else "count", memory)
            self.atomic("add", cell, [const(0)], self.cast(self.load(tally, ()), I64))
        return self.kernel

    def _table(self, kind: str, memory: Memory, word: int = 0) -> Memory:
        table = SumTable(kind, self.source.arrays.index(memory), word)
        if table not in self.tables:
            is_cell = kind in ("count", "strayed")
            ndim = 1 if is_cell else len(memory.shape) + (kind == "slots")
            is_unit = is_cell or memory.strides[-1:] == (const(1),)
            dtype = table_type(table, memory.type).dtype
            self.tables[table] = Memory.argument(f"the {kind} of {memory.name}", dtype, ndim, is_unit)
            self.kernel.arrays.append(self.tables[table])
            if not is_cell and self.source.aliases(memory).count(memory) > 1:
                self.kernel.overlaps += ((len(self.kernel.arrays) - 1,) * 2,)
        return self.tables[table]

    def _slots(self, memory: Memory) -> Memory:
        if memory.scope is Scope.GLOBAL:
            return self._table("slots", memory)
        if memory not in self._local_slots:
            extents: Any = memory.shape
            shape = [bins.slot_count(self._survey.binned[memory]), *[extent.value for extent in extents]]
            name = f"deterministic sums of {memory.name}"
            made = Memory.scratch(name, Scope.LOCAL, I64, shape, fill=[const(0)], location=memory.location)
            self._local_slots[memory] = made
        return self._local_slots[memory]

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.attr == SHARD:  # a backend could choose another shard for a sum than for its bound
            return [const(0, op.result.type)]
        if op.memory in self._survey.elected:
            return [self._contend(op, args[:-1], args[-1])]
        if self._survey.is_deferred(op):
            self._add_fixed(op.array, args[:-1], self.cast(args[-1], self._survey.fixed[op.array]))
        elif self._stage is not RunStage.REAL and self._is_seen_outside(op):
            # It stays, so that compilers fuse the same multiply-adds as in the real run.
            self.when(self.op("ne", self._never, 0), partial(self.copy, op, args))
        else:
            return self._access(op, args) if op.memory else self.copy(op, args)
        return [const(0, result.type) for result in op.results]

    def _is_seen_outside(self, op: Op) -> bool:
        is_write = op.name in WRITES and op.array.scope is Scope.GLOBAL and op.array not in self._copied
        return is_write or op.name == "print"

    def _access(self, op: Op, args: list[Value]) -> Sequence[Value]:
        memory, indices = op.array, args[: len(op.indices)]
        if memory in self._survey.binned:
            return self._access_binned(op, indices, args)
        if op.name == "atomic" and memory.type.is_float:
            if op.attr == "add" and memory in self._survey.owned:  # else a backend may sum some shares apart
                old = self.load(memory, indices)
                self.store(memory, indices, self.op("add", old, args[-1]))
                return [old]
            if op.attr in ("min", "max") and not self._survey.is_used(op):
                return self.copy(op, [*indices, self._without_ties(args[-1])])
        return self.copy(op, args)

    def _without_ties(self, x: Value) -> Value:
        """Zeros of both signs are equal, so the first to arrive would stay."""
        return with_one_nan(self, self.select(self.op("eq", x, 0), const(0, x.type), x))

    def _access_binned(self, op: Op, indices: list[Value], args: list[Value]) -> Sequence[Value]:
        memory, slots, precision = op.array, self._slots(op.array), self._survey.binned[op.array]
        if op.attr == "add":
            bins.add(self, memory, slots, indices, self.cast(args[-1], precision))
            return [const(0, memory.type)]
        cells = [[const(n), *indices] for n in range(bins.slot_count(precision))]
        base = self.copy(op, args)
        if op.name == "store":
            for cell in cells:
                self.store(slots, cell, const(0))
            return ()
        read = self.load if op.name == "load" else lambda slots, cell: self.atomic("exchange", slots, cell, const(0))
        return [bins.total(self, base[0], [read(slots, cell) for cell in cells], precision, self._wide)]

    def _add_fixed(self, memory: Memory, indices: list[Value], share: Value) -> None:
        if memory not in self._tallies:
            return
        bounds, tally = self._table("bounds", memory), self._tallies[memory]
        if self._stage is RunStage.BOUNDS:
            self.atomic("max", bounds, indices, fixed_point.bound(self, share))
            self.store(tally, (), self.op("add", self.load(tally, ()), 1))
            return
        parts, fits = fixed_point.split(self, share, self.load(bounds, indices), self._counts[memory])
        for word, part in enumerate(parts):
            self.atomic("add", self._table("sums", memory, word), indices, part)
        self.store(tally, (), self.op("or", self.load(tally, ()), self.op("not", fits)))

    def _contend(self, op: Op, indices: list[Value], operand: Value) -> Value:
        """The old value is that of an order in which the winning item goes first, and then all others."""
        memory, best = op.array, self._table("best", op.array)
        if self._stage is RunStage.BEST:
            self.atomic(op.attr, best, indices, operand)
            return operand
        final, winners = self.load(best, indices), self._table("winners", memory)
        ticket = self.op("sub", (1 << 63) - 1, self.linear_id("position"))
        if self._stage is RunStage.WINNERS:
            is_best = self.op("or", self.op("eq", operand, final), self.op("ne", operand, operand))
            self.when(is_best, lambda: self.atomic("max", winners, indices, ticket))
            return operand
        if self._stage is not RunStage.REAL:
            return operand
        winner = self.load(winners, indices)
        beats = self.op("lt", *((operand, final) if op.attr == "min" else (final, operand)))
        site = TextSite("LaunchError", (_STRAYED.format(memory.name),), self.location)
        self.emit("check", [self.op("not", beats)], attr=site)
        wins = self.op("or", self.op("eq", winner, ticket), self.op("eq", winner, 0))  # or none beats the cell
        return self.if_(wins, lambda: [self.atomic(op.attr, memory, indices, operand)], lambda: [final])[0]


def rounding_kernel(
    survey: AddSurvey, number: int, ndim: int, is_dense: bool, wide: Type
) -> tuple[Kernel, list[SumTable]]:
    """Adds the sums to an argument, seen as real and with `ndim` axes. It takes that, and then flat tables."""
    memory = survey.kernel.arrays[number]
    kernel = Kernel(f"{survey.kernel.name}.round", [Axis.make(0, True, None)], survey.first_atomic(memory).location)
    b, target = Builder(kernel), Memory.argument(memory.name, memory.type.dtype, ndim, is_dense)
    kernel.arrays.append(target)
    tables: list[SumTable] = []
    position = b.id("position", 0)

    def read(kind: str, word: int = 0, at: Value = position) -> Value:
        tables.append(SumTable(kind, number, word))
        kernel.arrays.append(Memory.argument(kind, table_type(tables[-1], memory.type).dtype, 1, True))
        return b.load(kernel.arrays[-1], [at])

    indices, rest = [], position
    for extent in target.shape[:0:-1]:
        indices.append(b.op("mod", rest, extent))
        rest = b.op("floordiv", rest, extent)
    indices = [rest, *indices[::-1]]
    if precision := survey.binned.get(memory):
        slots = [read("slot", n) for n in range(bins.slot_count(precision))]
        is_changed = b.op("ne", b.op("or", b.op("or", slots[0], slots[1]), slots[-1]), 0)
        old = b.load(target, indices)
        is_changed, new = b.op("or", is_changed, b.op("ne", old, old)), bins.total(b, old, slots, precision, wide)
    else:
        precision, count, field = survey.fixed[memory], read("count", at=const(0)), read("bounds")
        tests = b.op("le", count, fixed_point.MAX_ADDS), b.op("eq", read("strayed", at=const(0)), 0)
        for test, message in zip(tests, (_TOO_MANY, _STRAYED)):
            b.emit("check", [test], attr=TextSite("LaunchError", (message.format(memory.name),), kernel.location))
        sums = [read("sums", n) for n in range(fixed_point.words(precision))]
        is_changed = b.op("or", b.op("ne", b.op("or", sums[0], sums[-1]), 0), b.op("ne", field, 0))
        total = fixed_point.total(b, sums, field, count, precision, wide)
        new = b.cast(b.op("add", b.cast(b.load(target, indices), wide), total), memory.type)
    b.when(is_changed, lambda: b.store(target, indices, new))  # what lies between its elements is not ka's
    return tidy(kernel), tables

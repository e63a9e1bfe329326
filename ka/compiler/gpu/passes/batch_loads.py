"""Issues the loads of several trips of a counted loop together, 16 bytes at once where it walks along a row.

A C compiler moves no load above a check or a division's branch, and cannot know that a row is aligned. So the loop
is split into one that takes several trips at a time, and the loop as it was for the rest, which is all of it if
the rows are not aligned. A warp also sums the colliding adds of those trips together.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from ka.compiler.analysis.affine import Affine
from ka.compiler.gpu.passes.qualifiers import Qualifiers
from ka.compiler.passes.algebra import RULES
from ka.ir import BOOL, I64, Block, Const, Kernel, Memory, Op, Param, Rewriter, Scope, Type, Value, const
from ka.ir.hints import COLLIDING_ADD
from ka.ir.ops import COLLECTIVES, LOOPS, PURE, REPORTING

VECTOR_BYTES = 16
_MAX_TRIPS = 16
_MAX_ADDING_TRIPS = 8
_MAX_OPS = 400  # in the copies of the loop's body
_MAX_BYTES = 128  # loaded ahead, into registers; twice that for vectors
_MAX_STEP = 1 << 32  # of an index in one trip, so that it cannot wrap round to the same cell
_SHORT = 16  # trips, which the C compiler unrolls better
_BARRED = COLLECTIVES | LOOPS | REPORTING - {"check"}
_HOLDS_LOADS_BACK = frozenset({"check", "if", "div", "sqrt"})


class _Batch(NamedTuple):
    trips: int
    addressing: list[Op]  # the body's pure ops that need nothing but the counter
    loads: list[Op]
    rows: dict[Op, Value]  # the loads that go as vectors, each with its last index on the first trip
    collides: bool


def batch_loads(kernel: Kernel, qualifiers: Qualifiers, vectors: bool) -> Kernel:
    loops = [op for op in kernel.body.walk() if op.name == "for"]
    has_phases = not COLLECTIVES.isdisjoint(kernel.body.op_names())  # then few warps hide each other's waits
    batches = {loop: batch for loop in loops if (batch := _choose(kernel, loop, qualifiers, vectors, has_phases))}
    return _Batcher(kernel, batches).run() if batches else kernel


def _choose(kernel: Kernel, loop: Op, qualifiers: Qualifiers, vectors: bool, has_phases: bool) -> _Batch | None:
    (body,), count = loop.blocks, loop.args[0]
    ops, names = list(body.walk()), body.op_names()
    if names & _BARRED or (isinstance(count, Const) and count.value <= _SHORT):
        return None
    if "check" in names and not kernel.boundscheck:  # an assert may be all that guards the next trip's load
        return None
    inside = {*body.params, *(result for op in ops for result in op.results)}
    unknown, addressing, loads = inside - {body.params[0]}, [], []
    has_adds = any(op.name == "atomic" and op.array in qualifiers.unseen for op in ops)  # which hold all loads back
    loads_ahead = (has_adds or has_phases) and "fence" not in names
    updated = _updated_once(loop, qualifiers.plain, inside) if loads_ahead else set()
    for op in body.ops:
        if op.name == "store":
            updated.discard(op.array)
        if any(inner.name == "check" for inner in op.walk()):  # a load before it is safe on every trip
            break
        if op.name in PURE and unknown.isdisjoint(op.args):
            addressing.append(op)
            unknown.remove(op.result)
        elif op.name == "load" and op.array.scope is Scope.GLOBAL and unknown.isdisjoint(op.args):
            loads += [op] * (op.array in qualifiers.read_only or op.array in updated)
    unchanging = [op for op in loads if op.array in qualifiers.read_only]
    rows = _row_walks(unchanging, body.params[0], inside) if vectors else {}
    collides = "check" not in names and any(op.attr == COLLIDING_ADD for op in body.ops)
    trips = _MAX_ADDING_TRIPS if collides or (has_phases and not rows) else _MAX_TRIPS
    size = sum(load.array.type.size for load in loads)
    while trips * len(ops) > _MAX_OPS or trips * size > _MAX_BYTES * (2 if rows else 1):
        trips //= 2
    rows = {load: start for load, start in rows.items() if trips * load.array.type.size >= VECTOR_BYTES}
    would_wait = has_phases or loads != unchanging or names & _HOLDS_LOADS_BACK
    pays = trips > 1 and (collides or (loads and (rows or would_wait)))
    return _Batch(trips, addressing, loads, rows, collides) if pays else None


def _updated_once(loop: Op, arrays: set[Memory], inside: set[Value]) -> set[Memory]:
    """Those of which each trip touches one cell, a new one, and outside any branch."""
    (body,), forms = loop.blocks, Affine()
    nested = {inner.memory for op in body.ops if op.blocks for inner in op.walk()}
    cells: dict[Memory, set[tuple[Value, ...]]] = {}
    for op in body.ops:
        if op.memory in arrays and op.memory not in nested:
            cells.setdefault(op.array, set()).add(op.indices)

    def moves(index: Value) -> bool:
        terms = forms[index].terms
        return inside & terms.keys() == {body.params[0]} and abs(terms[body.params[0]]) < _MAX_STEP

    return {array for array, (cell, *others) in cells.items() if not others and any(map(moves, cell))}


def _row_walks(loads: list[Op], counter: Value, inside: set[Value]) -> dict[Op, Value]:
    """Only rows whose alignment is the same for the whole launch: else a warp would run both loops."""
    walks = {}
    for op in loads:
        if op.array.type.size >= 4 and op.array.strides[-1:] == (const(1),) and inside.isdisjoint(op.indices[:-1]):
            last = op.indices[-1]
            terms = last.op.args if last.op and last.op.name == "add" else (last, const(0))
            starts = [term for term in terms if isinstance(term, Const | Param)]
            if counter in terms and starts:
                walks[op] = starts[0]
    rows = [(op.array, *op.indices[:-1]) for op in walks]  # loads a constant apart are never all aligned
    return {op: start for (op, start), row in zip(walks.items(), rows) if rows.count(row) == 1}


class _Batcher(Rewriter):
    def __init__(self, source: Kernel, batches: dict[Op, _Batch]) -> None:
        super().__init__(source)
        self.batches = batches
        self.loaded: dict[Op, Value] = {}
        self.indices: dict[Block, dict[Hashable, Value]] = {}  # of the blocks whose adds must be seen to be neighbours

    def pure(self, name: str, args: Sequence[Value], result: Type, attr: Any = None) -> Value:
        known, key = self.indices.get(self.block), (name, attr, *args)
        if known is None or result is not I64:
            return super().pure(name, args, result, attr)
        if key not in known:
            known[key] = name in RULES and RULES[name](self, args, result) or super().pure(name, args, result, attr)
        return known[key]

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op in self.loaded:
            return (self.loaded[op],)
        if op not in self.batches:
            return self.copy(op, args)
        (body,), batch = op.blocks, self.batches[op]

        def several(number: Value, *carried: Value) -> Sequence[Value]:
            if batch.collides:
                self.indices[self.block] = {}
            first = self.op("mul", number, batch.trips)
            counters = [self.op("add", first, n) for n in range(batch.trips)]
            elements = self._load_ahead(batch, body.params[0], counters)
            for n, counter in enumerate(counters):
                self.loaded = {load: values[n] for load, values in elements.items()}
                carried = tuple(self.inline(body, counter, *carried))
            self.loaded = {}
            return carried

        count = self.op("shr", self.op("max", args[0], 0), batch.trips.bit_length() - 1)
        count = self.select(self._are_aligned(batch.rows), count, const(0))
        results, done = self.for_(count, args[1:], several), self.op("mul", count, batch.trips)
        left = self.op("sub", self.op("max", args[0], 0), done)
        return self.for_(left, results, lambda i, *carried: self.inline(body, self.op("add", done, i), *carried))

    def _load_ahead(self, batch: _Batch, counter: Value, counters: list[Value]) -> dict[Op, list[Value]]:
        elements: dict[Op, list[Value]] = {load: [] for load in batch.loads}
        for n, trip in enumerate(counters):
            self.renamed[counter] = trip
            for op in batch.addressing:
                self.renamed.update(zip(op.results, self.copy(op, self.all_new(op.args))))
            for load, values in elements.items():
                if len(values) == n:
                    type = load.array.type
                    name, width = ("load_vector", VECTOR_BYTES // type.size) if load in batch.rows else ("load", 1)
                    values += self.emit(name, self.all_new(load.args), [type] * width, memory=load.array)
        return elements

    def _are_aligned(self, rows: dict[Op, Value]) -> Value:
        tests: list[Value] = [const(True, BOOL)]
        for load, start in rows.items():
            *strides, _ = load.array.strides
            tests += self.emit("aligned", [*[const(0)] * len(strides), start], (BOOL,), memory=load.array)
            mask = VECTOR_BYTES // load.array.type.size - 1
            tests += [self.op("eq", self.op("and", stride, mask), 0) for stride in strides]
        return reduce(partial(self.op, "and"), tests)

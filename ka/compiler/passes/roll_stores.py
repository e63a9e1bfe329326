"""Turns a long run of like stores to a private array back into a loop.

Derivative rules take a matrix element by element, and a backend needs seconds for a thousand such loads and stores.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import TypeAlias

from ka.compiler.passes.dead_code import prune
from ka.ir import Block, Builder, Const, Kernel, Memory, Op, Scope, Value, const

_MIN_RUN = 100
_Cell: TypeAlias = tuple[Memory | None, int | None]  # with no index, it may be any element


def roll_stores(kernel: Kernel) -> bool:
    """In place."""
    changed = False
    for block in [kernel.body, *[block for op in kernel.body.walk() for block in op.blocks]]:
        while len(block.ops) >= _MIN_RUN and _roll_one(kernel, block):
            changed = True
    return changed


def _position(op: Op) -> int | None:
    """Of a load or store of a fixed element of a flat private array."""
    is_flat = op.name in ("load", "store") and op.array.scope is Scope.PRIVATE and len(op.indices) == 1
    return int(op.indices[0].value) if is_flat and isinstance(op.indices[0], Const) else None


def _terms(value: Value) -> tuple[Value, ...]:
    return value.op.args if value.op and value.op.name == "add" else (value,)


def _pattern(store: Op, position: int, order: dict[Op, int]) -> Hashable:
    """What is stored: constants and elements at that position in this block, one or the sum of two. Else None."""
    parts: list[Hashable] = []
    for term in _terms(store.args[-1]):
        if isinstance(term, Const):
            parts.append(term)
        elif term.op and term.op in order and _position(term.op) == position:
            parts.append(term.op.array)
        else:
            return None
    return store.array, *parts


def _roll_one(kernel: Kernel, block: Block) -> bool:
    stores = [(op, position) for op in block.ops if op.name == "store" and (position := _position(op)) is not None]
    if len(stores) < _MIN_RUN:
        return False
    order, runs = {op: n for n, op in enumerate(block.ops)}, defaultdict[Hashable, list[Op]](list)
    for store, position in stores:
        if pattern := _pattern(store, position, order):
            runs[pattern].append(store)
    for run in runs.values():
        if len(run) >= _MIN_RUN and sorted(_position(store) or 0 for store in run) == list(range(len(run))):
            loads = [term.op for store in run for term in _terms(store.args[-1]) if term.op]
            first = min(map(order.__getitem__, run + loads))
            if _can_run_first(kernel, block.ops[first:], run, loads):
                _replace(kernel, block, first, run)
                return True
    return False


def _can_run_first(kernel: Kernel, ops: list[Op], run: list[Op], loads: list[Op]) -> bool:
    """Whether the stores, and the loads that they need, may all move to the start of `ops`."""
    stores, needed, touched, written = set(run), set(loads), set[_Cell](), set[_Cell]()
    if own := [load for load in loads if load.array is run[0].array]:  # nothing else may want the old values
        everything = list(kernel.body.walk())
        uses = Counter(arg for op in everything for arg in op.args)
        uses.update(value for op in everything for block in op.blocks for value in block.yields)
        if any(uses[op.result] > 1 for op in own) or any(uses[store.args[-1]] > 1 for store in run):
            return False
    for op in (inner for outer in ops for inner in outer.walk() if inner.memory):
        cells = (op.memory, _position(op)), (op.memory, None)
        if op in stores or op in needed:
            if not (touched if op in stores else written).isdisjoint(cells):
                return False
        else:
            touched.add(cells[0])
        if op.name != "load":
            written.add(cells[0])
    return True


def _replace(kernel: Kernel, block: Block, first: int, run: list[Op]) -> None:
    builder, example, gone = Builder(kernel), run[0], set(run)
    builder.location = example.location

    def trip(position: Value) -> tuple[Value, ...]:
        terms = [builder.load(term.op.array, [position]) if term.op else term for term in _terms(example.args[-1])]
        builder.store(example.array, [position], builder.op("add", *terms) if len(terms) == 2 else terms[0])
        return ()

    with builder.inside(Block()) as loop:
        builder.for_(const(len(run)), (), trip)
    block.ops[first:] = loop.ops + [op for op in block.ops[first:] if op not in gone]
    prune(kernel)

"""Finds two items that certainly update one cell, by running a sample of a launch's items on its integers alone.

Whatever depends on memory or on floats is unknown, and nothing that it guards counts. So what is found is real.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ka.compiler.analysis.indices import Indices
from ka.compiler.analysis.slices import Slice
from ka.ir import Block, Const, Op, Scope, Value, const
from ka.ir.ops import COLLECTIVES, ELEMENTWISE, IDS, PURE

Column: TypeAlias = np.ndarray[Any, Any]  # one entry for each item of the sample

_MAX_ITEMS = 1024  # a smaller launch is run whole
_MAX_LINE = 128  # the first items along each axis of a larger one
_MAX_TRIPS = 4
_MAX_OPS = 5000  # after this many, loops run one trip


class Collision(NamedTuple):
    store: Op
    cell: tuple[int, ...]
    items: tuple[tuple[int, ...], ...]  # the global ids of two items


class Collisions:
    """`updates` gives, for each store, the loads of its array that it builds on."""

    def __init__(self, indices: Indices, updates: Mapping[Op, list[Op]], used: set[Value]) -> None:
        self.kernel = kernel = indices.kernel
        self.updates = updates
        self.same_cell = {(load, op) for op, loads in updates.items() for load in loads if indices.same_cell(load, op)}
        self.loads = {load for loads in updates.values() for load in loads}
        ops, written = list(kernel.body.walk()), kernel.written()

        def may_see_others(op: Op) -> bool:
            return (
                op.memory in written and bool(op.results) and op.result in used and op.array.scope is not Scope.PRIVATE
            )

        # A loop that waits for other items may be a lock, and an item that may have returned is not certain to go on.
        self.doubts = {op for op in ops if op.name == "retire"}
        for op in ops:
            kinds = {"for": ("atomic",), "loop": ("atomic", "load")}.get(op.name)
            if kinds and any(inner.name in kinds and may_see_others(inner) for inner in op.walk()):
                self.doubts.add(op)
        self.slice = _Skeleton(kernel)
        self.slice.add([*updates, *self.loads, *self.doubts, *(op for op in ops if op.name in COLLECTIVES)])

    def find(self, given: Mapping[Value, int]) -> Collision | None:
        with np.errstate(all="ignore"):
            return _Sample(self, given).collision()


class _Skeleton(Slice):
    def needs(self, op: Op) -> Sequence[Value]:
        if op.name in ("load", "store"):
            return op.indices
        return super().needs(op) if op.blocks or (op.name in PURE and not op.result.type.is_float) else ()


class _SampledLoad(NamedTuple):
    items: Column  # a mask
    cells: list[Any]
    phase: int


class _SampledStore(NamedTuple):
    store: Op
    items: Column
    cells: list[Column]
    phase: int | None  # None if the group met between the load and the store, so all its items may store one value


class _Sample:
    def __init__(self, search: Collisions, given: Mapping[Value, int]) -> None:
        self.search, self.kernel = search, search.kernel
        self.values: dict[Value, Any] = {v: v.type.dtype.type(const(n, v.type).value) for v, n in given.items()}
        self.sizes = [given[axis.size] for axis in self.kernel.axes]
        self.widths = self.kernel.workgroup or (1,) * len(self.sizes)
        self.positions = self._choose([*given.values(), *self.widths])
        self.phase = self.work = 0
        self.reads: dict[Op, list[_SampledLoad]] = {load: [] for load in search.loads}
        self.writes: list[_SampledStore] = []

    def _choose(self, numbers: list[int]) -> Column:
        """A row of positions for each axis. Items begin to share cells near the numbers that the kernel mentions."""
        extents = self.sizes
        if not self.kernel.skips_padding:
            extents = [-(-size // width) * width for size, width in zip(extents, self.widths)]
        if math.prod(extents) <= _MAX_ITEMS:
            return np.indices(extents).reshape(len(extents), -1)
        numbers += [v.value for v in self.search.slice.values if isinstance(v, Const) and v.type.is_integer]
        items = set(itertools.islice(itertools.product(*[range(min(n, 3)) for n in extents]), _MAX_ITEMS))
        for axis, extent in enumerate(extents):
            line = {*range(_MAX_LINE), *(n + step for n in {*numbers, extent - 2} for step in (-1, 0, 1))}
            for base in {(0,) * len(extents), tuple(n // 2 for n in extents)}:
                items.update((*base[:axis], n, *base[axis + 1 :]) for n in line if 0 <= n < extent)
        return np.array(sorted(items)).T

    def _value(self, value: Value) -> Any:
        return value.type.dtype.type(value.value) if isinstance(value, Const) else self.values.get(value)

    def collision(self) -> Collision | None:
        self._run(self.kernel.body, np.ones(self.positions.shape[1], bool))
        groups = np.zeros_like(self.positions[0])
        for position, size, width in zip(self.positions, self.sizes, self.widths):
            groups = groups * -(-size // width) + position // width
        for memory in dict.fromkeys(write.store.array for write in self.writes):
            writes = [write for write in self.writes if write.store.array is memory]
            for phase in dict.fromkeys(write.phase for write in writes if write.phase is not None):
                if found := self._shared([w for w in writes if w.phase == phase], groups, np.arange(len(groups))):
                    return found
            if memory.scope is Scope.GLOBAL and (found := self._shared(writes, np.zeros_like(groups), groups)):
                return found
        return None

    def _shared(self, writes: list[_SampledStore], same: Column, different: Column) -> Collision | None:
        """A cell that two items write, which agree in `same` and not in `different`."""
        items = np.concatenate([write.items for write in writes])
        keys = np.concatenate([[same[write.items], *write.cells] for write in writes], axis=1)
        order = np.lexsort([items, *keys])
        items, keys = items[order], keys[:, order]
        meets = (keys[:, 1:] == keys[:, :-1]).all(axis=0) & (different[items[1:]] != different[items[:-1]])
        if not meets.any():
            return None
        at = int(meets.argmax())
        store = writes[np.searchsorted(np.cumsum([len(write.items) for write in writes]), order[at + 1], "right")].store
        ids = [
            tuple(int(self._value(axis.start) + n * self._value(axis.step)) for axis, n in zip(self.kernel.axes, place))
            for place in self.positions[:, items[at : at + 2]].T
        ]
        return Collision(store, tuple(map(int, keys[1 : 1 + store.array.ndim, at])), tuple(ids))

    def _run(self, block: Block, sure: Column) -> Column:
        """`sure` is the items that certainly get here. Returns those that certainly get to the end."""
        for op in block.ops:
            if op not in self.search.slice.ops:
                continue
            if not sure.any():
                break
            self.work += 1
            if op.blocks:
                results, sure = self._branch(op, sure) if op.name == "if" else self._loop(op, sure)
                self.values.update(zip(op.results, results))
            elif op.name in PURE:
                self.values[op.result] = self._compute(op, [self._value(arg) for arg in op.args])
            elif op.name == "retire":
                sure = np.zeros_like(sure)
            elif op.name in COLLECTIVES:
                self.phase += 1
            elif op in self.search.loads:
                self.reads[op].append(_SampledLoad(sure, [self._value(index) for index in op.indices], self.phase))
            elif op in self.search.updates:
                self._note(op, sure)
        return sure

    def _compute(self, op: Op, args: list[Any]) -> Any:
        if op.name == "in_range":
            return (self.positions < np.array(self.sizes)[:, None]).all(axis=0)
        if op.name in IDS:
            position, width = self.positions[op.attr], self.widths[op.attr]
            return (
                position if op.name == "position" else position % width if op.name == "local_id" else position // width
            )
        if any(value.type.is_float for value in (op.result, *op.args)) or any(arg is None for arg in args):
            return None
        if op.name in ELEMENTWISE:
            return ELEMENTWISE[op.name].value(*args).astype(op.result.type.dtype)
        if op.name == "select":
            return np.where(*args)
        if op.name == "bounds":
            return _inside(args[::2], args[1::2])
        return args[0].astype(op.result.type.dtype) if op.name == "cast" else None

    def _note(self, store: Op, sure: Column) -> None:
        cells, shape = ([self._value(value) for value in values] for values in (store.indices, store.array.shape))
        if any(cell is None for cell in cells):
            return
        now = earlier = np.zeros_like(sure)  # the items that read this cell in this phase, and in another
        for load in self.search.updates[store]:
            for read in self.reads[load]:
                found = read.items
                for a, b in () if (load, store) in self.search.same_cell else zip(read.cells, cells):
                    found = found & (a is not None and a == b)
                now, earlier = (now | found, earlier) if read.phase == self.phase else (now, earlier | found)
        sure = sure & _inside(cells, shape)  # the others fault
        for mask, phase in ((sure & now, self.phase), (sure & earlier & ~now, None)):
            if len(items := np.flatnonzero(mask)):
                self.writes.append(
                    _SampledStore(store, items, [np.broadcast_to(n, sure.shape)[items] for n in cells], phase)
                )

    def _skip(self, op: Op, sure: Column) -> tuple[list[Any], Column]:
        """Nothing is known of how often, or by whom, the inside of `op` is run."""
        inside = list(op.walk())
        for load in self.search.loads.intersection(inside):
            self.reads[load].append(_SampledLoad(sure, [None] * len(load.indices), self.phase))
        self.phase += any(inner.name in COLLECTIVES for inner in inside)
        return [None] * len(op.results), sure & self.search.doubts.isdisjoint(inside)

    def _branch(self, op: Op, sure: Column) -> tuple[list[Any], Column]:
        condition = self._value(op.args[0])
        if condition is None:
            return self._skip(op, sure)
        then, otherwise = (self._run(block, sure & way) for block, way in zip(op.blocks, (condition, ~condition)))
        pairs = zip(*[map(self._value, block.yields) for block in op.blocks])
        return [_merged(then, a, otherwise, b) for a, b in pairs], then | otherwise

    def _loop(self, op: Op, sure: Column) -> tuple[list[Any], Column]:
        (body,), counted = op.blocks, op.name == "for"
        count, carried = self._value(op.args[0]) if counted else None, [self._value(arg) for arg in op.args[counted:]]
        going, done = sure, np.zeros_like(sure)
        for trip in itertools.count():
            again = (None if count is None else trip < count) if counted else not trip or self._value(body.yields[0])
            if again is not None:
                going, done = going & again, done | (going & np.logical_not(again))
            if not going.any():
                break
            if again is None or trip == _MAX_TRIPS or (trip and self.work > _MAX_OPS):
                return self._skip(op, going | done)
            self.values.update(zip(body.params, [np.int64(trip)] * counted + carried))
            going = self._run(body, going)
            carried = [
                _merged(going, self._value(new), done, old) for new, old in zip(body.yields[not counted :], carried)
            ]
        return carried, done


def _merged(these: Column, a: Any, those: Column, b: Any) -> Any:
    if not (these.any() and those.any()):
        return a if these.any() else b
    return None if a is None or b is None else np.where(these, a, b)


def _inside(indices: Iterable[Any], extents: Iterable[Any]) -> Any:
    inside = np.True_
    for index, extent in zip(indices, extents):
        inside = inside & (index >= 0) & (index < extent)
    return inside

"""Splits a kernel at its collectives into loops over the group's items.

The result's body runs once a group, on scalars. It holds the control flow round the collectives, and the ops `items`,
`fold` and `scan`. A value that a later `items` needs is computed again if that is cheap, and else kept in memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ka.ir import BOOL, Block, Const, Kernel, Memory, Op, Param, Rewriter, Scope, Value, const
from ka.ir.hints import LEAST, USUALLY
from ka.ir.ops import COLLECTIVES, IDS, PURE

TRUE = const(True, BOOL)
_CHEAP = IDS | {"add", "sub", "mul", "neg", "shl", "shr", "and", "or", "not", "eq", "ne", "lt", "le", "bounds", "cast"}
_MAX_RECOMPUTED = 40


def split_at_collectives(kernel: Kernel, is_uniform: Callable[[Value], bool]) -> Kernel:
    return _Splitter(kernel, is_uniform).split()


class _ItemsBody:
    """The block of one `items`, and what the old values are called there."""

    def __init__(self) -> None:
        self.block = Block()
        self.renamed: dict[Value, Value] = {}
        self.has_work = False


class _Splitter(Rewriter):
    def __init__(self, source: Kernel, is_uniform: Callable[[Value], bool]) -> None:
        super().__init__(source)
        self._is_uniform = is_uniform
        self.region = _ItemsBody()
        self.after_barrier = False
        self.shared: dict[Value, Value] = {}  # defined outside every `items`
        self.cost: dict[Value, int] = {}  # of the values that are computed wherever they are needed
        self.home: dict[Value, _ItemsBody] = {}
        self.kept: dict[Value, Memory] = {}

    def split(self) -> Kernel:
        self._split_block(self.source.body, ())
        return self.kernel

    def _split_block(self, block: Block, slots: Sequence[Memory | None]) -> list[Value]:
        for op in block.ops:
            if op.name == "barrier":
                self.after_barrier = True
            elif op.name in COLLECTIVES:
                self._group_op(op)
            elif op.blocks and any(COLLECTIVES & inner.op_names() for inner in op.blocks):
                self._control(op)
            elif op.name not in PURE or not self._defer(op):
                self._add_to_region(op)
        return self._close(block.yields, slots)

    def _outside(self, value: Value) -> Value | None:
        return value if isinstance(value, Const | Param) else self.shared.get(value)

    def _defer(self, op: Op) -> bool:
        """Keep a pure op out of the region, if it is the same for the group or cheap."""
        args = [outside for arg in op.args if (outside := self._outside(arg))]
        if len(args) == len(op.args) and (args or op.name == "group_id"):
            self.shared[op.result] = self.pure(op.name, args, op.result.type, op.attr)
            return True
        if op.name not in _CHEAP or op.result.type.is_float:
            return False
        cost = 1 + sum(self.cost.get(arg, 0 if self._is_uniform(arg) else _MAX_RECOMPUTED) for arg in op.args)
        if cost <= _MAX_RECOMPUTED:
            self.cost[op.result] = cost
        return op.result in self.cost

    def _begin_work(self) -> None:
        if self.after_barrier:
            self._close()
        self.region.has_work = True

    def _add_to_region(self, op: Op) -> None:
        if op.name in PURE:  # may stay before a barrier, which often spares a loop over the items
            self.region.has_work = True
        else:
            self._begin_work()
        for inner in op.walk():
            for value in (*inner.args, *(value for block in inner.blocks for value in block.yields)):
                self._fetch(value)
        self.renamed, self.location = self.region.renamed, op.location
        with self.inside(self.region.block):
            self.renamed.update(zip(op.results, self.copy(op, self.all_new(op.args))))
        self.home.update(dict.fromkeys(op.results, self.region))

    def _fetch(self, value: Value) -> Value:
        """What an old value is called in the current region. Those inside the op being added stay as they are."""
        renamed = self.region.renamed
        if value in renamed:
            return renamed[value]
        with self.inside(self.region.block):
            if outside := self._outside(value):
                renamed[value] = outside
            elif value in self.cost and (op := value.op):
                renamed[value] = self.pure(op.name, [self._fetch(arg) for arg in op.args], value.type, op.attr)
            elif value in self.kept or value in self.home:
                memory = self._keep(value)
                renamed[value] = self.load(memory, [self.linear_id("local_id")] if memory.shape else [])
        return renamed.get(value, value)

    def _keep(self, value: Value) -> Memory:
        if value not in self.kept:
            home = self.home[value]
            self.kept[value] = _cell(value, Scope.LOCAL if self._is_uniform(value) else Scope.PRIVATE)
            with self.inside(home.block):
                self.store(self.kept[value], (), home.renamed[value])
        return self.kept[value]

    def _close(self, values: Sequence[Value] = (), slots: Sequence[Memory | None] = ()) -> list[Value]:
        """End the region. Each of `values` goes to its slot; those without one are returned, as scalars."""
        targets = [
            slot or (None if self._outside(value) else _cell(value, Scope.LOCAL)) for value, slot in zip(values, slots)
        ]
        moves = [
            (to, self._fetch(value)) for to, value in zip(targets, values) if to and self.kept.get(value) is not to
        ]
        with self.inside(self.region.block):
            for target, value in moves:
                self.store(target, (), value)
        if moves or self.region.has_work:
            self.emit("items", blocks=[self.region.block])
        self.region, self.after_barrier = _ItemsBody(), False
        return [
            self.load(target, ()) if target else self.shared.get(value, value)
            for value, slot, target in zip(values, slots, targets)
            if not slot
        ]

    def _control(self, op: Op) -> None:
        slots = [None if self._is_uniform(result) else _cell(result, Scope.PRIVATE) for result in op.results]
        passed = slots if op.name == "loop" else [None, *slots]  # a condition or a count comes first
        args = self._close(op.args, passed)
        blocks, types = [], [result.type for result, slot in zip(op.results, slots) if not slot]
        for block in op.blocks:
            with self.inside(Block([param.type for param, slot in zip(block.params, passed) if not slot])) as new:
                self._bind(block.params, passed, new.params)
                new.yields = self._split_block(block, [None, *slots] if op.name == "loop" else slots)
            blocks.append(new)
        results = self.emit(op.name, args, types, attr=op.attr, blocks=blocks)
        self._bind(op.results, slots, results)

    def _bind(self, values: Sequence[Value], slots: Sequence[Memory | None], scalars: Sequence[Value]) -> None:
        self.kept.update({value: slot for value, slot in zip(values, slots) if slot})
        self.shared.update(zip([value for value, slot in zip(values, slots) if not slot], scalars))

    def _group_op(self, op: Op) -> None:
        if op.attr == "or" and op.result.type is BOOL:
            return self._any(op)
        if op.attr == LEAST:
            return self._least(op)
        assert self.kernel.workgroup
        result, size = op.result, math.prod(self.kernel.workgroup)
        shares = Memory.scratch(op.name, Scope.LOCAL, result.type, [size])
        self.region.has_work = True
        with self.inside(self.region.block):
            self.store(shares, [self.linear_id("local_id")], self._fetch(op.args[0]))
        self._close()
        if op.name == "group_reduce":
            (self.shared[result],) = self.emit("fold", (), [result.type], attr=op.attr, memory=shares)
        elif op.name == "group_scan":
            self.emit("scan", memory=shares)
            self.kept[result] = shares
        else:
            self.region.has_work = True
            with self.inside(self.region.block):
                item = self.op("min", self.op("max", self._fetch(op.args[1]), 0), size - 1)
                self.region.renamed[result] = self.load(shares, [item])
            self.home[result] = self.region

    def _least(self, op: Op) -> None:
        least = _cell(op.result, Scope.LOCAL)
        self.store(least, (), const((1 << 63) - 1))
        self.region.has_work = True
        with self.inside(self.region.block):
            self.atomic("min", least, (), self._fetch(op.args[0]))
        self._close()
        self.shared[op.result] = self.load(least, ())

    def _any(self, op: Op) -> None:
        found = _cell(op.result, Scope.LOCAL)
        self.store(found, (), const(False, BOOL))
        self.region.has_work = True
        with self.inside(self.region.block):
            is_clear = self.op("not", self._fetch(op.args[0]))
            record = self.build((), lambda: self.when(self.op("not", is_clear), lambda: self.store(found, (), TRUE)))
            self.emit("if", [is_clear], attr=USUALLY, blocks=[Block(), record])
        self._close()
        self.shared[op.result] = self.load(found, ())


def _cell(value: Value, scope: Scope) -> Memory:
    return Memory.scratch("kept", scope, value.type, ())

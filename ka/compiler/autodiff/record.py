"""The forward half of reverse mode: the kernel, writing down what its reverse pass turned out to need."""

from __future__ import annotations

from collections.abc import Container, Sequence

from ka.compiler.autodiff.extras import Extras
from ka.compiler.autodiff.interface import Extra
from ka.compiler.autodiff.tape_layout import SEGMENT, SEGMENT_BITS, Key, SegmentStart, TapeLayout, TapePlace
from ka.ir import BOOL, I64, Block, Kernel, Memory, Op, Rewriter, Scope, Value, const
from ka.ir.ops import LOOPS
from ka.ir.sites import TextSite

_CONTENDED = (
    "the value that this atomic finds is differentiated, but several items update that cell of {name}, and "
    "reverse mode cannot retrace their order. Use ka.stop_gradient on that value, a group operation, or "
    "forward mode"
)


def record(
    kernel: Kernel, layout: TapeLayout, taped: Container[Key], exclusive: Container[Memory], extras: Extras
) -> Kernel:
    """`exclusive` arrays are those in which one item alone may update each cell atomically."""
    return _TapeWriter(kernel, layout, taped, exclusive, extras).run()


class _TapeWriter(Rewriter):
    def __init__(
        self, source: Kernel, layout: TapeLayout, taped: Container[Key], exclusive: Container[Memory], extras: Extras
    ) -> None:
        super().__init__(source)
        self.layout = layout
        self.taped = taped
        self.exclusive = exclusive
        self.extras = extras
        self.place = TapePlace()
        self.fits: Value = const(True, BOOL)
        self.cursors = {
            loop: Memory.scratch("tape cursor", Scope.PRIVATE, I64, (1,))
            for loop in layout.dynamic
            if ("start", loop) in taped
        }
        self.spacing: dict[Op, tuple[Value, Value]] = {}

    def _per_item(self, kind: str, loop: Op) -> Memory:
        return self.extras.table(Extra(kind, self.layout.dynamic[loop]), I64, 2)

    def run(self) -> Kernel:
        item = TapePlace().indices(self)
        for loop, cursor in self.cursors.items():
            self.store(cursor, [const(0)], self.load(self._per_item("base", loop), item))
            self.spacing[loop] = self.layout.stride(self, loop), self.load(self._per_item("limit", loop), item)
        super().run()
        for loop, cursor in self.cursors.items():
            self.store(self._per_item("end", loop), item, self.load(cursor, [const(0)]))
        return self.kernel

    def _write(self, key: Key, value: Value) -> None:
        if key in self.taped:
            memory = self.extras.arrays[Extra("slot", self.layout.slots[key][0])]
            self.when(self.fits, lambda: self.store(memory, self.layout.indices(self, self.place), value))

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name in ("if", "for"):
            self._write(("decision", op), args[0])
        if op.name == "atomic" and op.array in self.exclusive:
            self._claim(op.array, args[: len(op.indices)])
        results = self._loop(op, args) if op.name in LOOPS else self.copy(op, args)
        for old, new in zip(op.results, results):
            self._write(old, new)
        return results

    def _claim(self, memory: Memory, indices: list[Value]) -> None:
        me = self.linear_id("local_id")
        if memory.scope is Scope.GLOBAL:
            size: Value = const(1)
            for axis in self.kernel.axes:
                size = self.op("mul", size, axis.workgroup)
            me = self.op("add", self.op("mul", self.linear_id("group_id"), size), me)
        me = self.op("add", me, 1)
        before = self.atomic("exchange", self.extras.companion("claims", memory, type=I64), indices, me)
        site = TextSite("DifferentiationError", (_CONTENDED.format(name=memory.name),), self.location)
        self.emit("check", (self.op("or", self.op("eq", before, 0), self.op("eq", before, me)),), attr=site)

    def _loop(self, op: Op, args: list[Value]) -> Sequence[Value]:
        (block,) = op.blocks
        if op in self.cursors:
            self._write(("start", op), self.load(self.cursors[op], [const(0)]))
        if op.name == "for":
            return self.for_(args[0], args[1:], lambda *params: self._trip(op, block, params[0], params))

        def counting(trips: Value, *params: Value) -> list[Value]:
            again, *values = self._trip(op, block, trips, params)
            return [again, self.op("add", trips, 1), *values]

        trips, *results = self.loop([const(0), *args], counting)
        self._write(("decision", op), trips)
        return results

    def _trip(self, op: Op, block: Block, number: Value, params: Sequence[Value]) -> list[Value]:
        outer = self.place, self.fits
        if op in self.cursors:
            stride, limit = self.spacing[op]
            here = self.load(self.cursors[op], [const(0)])
            self.store(self.cursors[op], [const(0)], self.op("add", here, stride))
            self.place, self.fits = TapePlace(here), self.op("lt", here, limit)
        elif op not in self.layout.dynamic:
            self.place = TapePlace(self.place.record, (*self.place.trips, number))
        for old, new in zip(block.params, params):
            self._write(old, new)
        if starts := [(key, new) for old, new in zip(block.params, params) if (key := SegmentStart(old)) in self.taped]:
            self.when(self.op("eq", self.op("and", number, SEGMENT - 1), 0), lambda: self._start_segment(starts))
        yields = self.inline(block, *params)
        self.place, self.fits = outer
        return yields

    def _start_segment(self, values: Sequence[tuple[Key, Value]]) -> None:
        place = self.place
        self.place = TapePlace(place.record, (*place.trips[:-1], self.op("shr", place.trips[-1], SEGMENT_BITS)))
        for key, value in values:
            self._write(key, value)
        self.place = place

"""Reverse mode for a function inside a kernel, with a tape in private memory where it needs one."""

from __future__ import annotations

from collections.abc import Container, Sequence

from ka.compiler.autodiff.activity import Carrier
from ka.compiler.autodiff.adjoint import AdjointWriter
from ka.compiler.autodiff.extras import Extras
from ka.compiler.autodiff.interface import Extra
from ka.compiler.autodiff.outlining import Outline, OutlineSplicer
from ka.compiler.autodiff.record import record
from ka.compiler.autodiff.reverse import needed_tape, normalised
from ka.compiler.autodiff.rules import apply_rules, drop_used_rules
from ka.compiler.autodiff.slopes import adjoint_type
from ka.compiler.autodiff.tape_layout import Key, TapeFrame, TapeLayout, TapePlace
from ka.compiler.autodiff.trip_bounds import most_trips
from ka.compiler.passes.simplify import simplify
from ka.ir import F64, Block, Builder, Const, Kernel, Memory, Op, Param, Scope, Type, Value, const
from ka.location import Location

MAX_TAPE_BYTES = 32 * 1024  # for each item


def pull_back(into: Builder, outline: Outline, seeds: Sequence[Sequence[Value]]) -> list[list[Value]] | None:
    """The inputs' adjoints for each row of seeds. None if that needs a tape with no bound, or too large a one."""
    request = outline.request(len(seeds))
    kernel, active = apply_rules(normalised(outline.kernel), request)
    params = {port: [Param(adjoint_type(port.type), "a seed") for _ in seeds] for port in outline.results}
    pinned: set[Op] = set()
    while True:
        adjoint = _PrivateAdjoint(kernel, active, Extras(kernel, request), pinned, params)
        ports = adjoint.pull_back(outline)
        backward = simplify(drop_used_rules(adjoint.kernel))
        taped, unsure = needed_tape(adjoint, backward)
        tape = [adjoint.extras.arrays[Extra("slot", number)] for number in taped.values()]
        if not all(map(adjoint.tape.is_bounded, taped)) or sum(m.size * m.type.size for m in tape) > MAX_TAPE_BYTES:
            return None
        if not unsure:
            break
        pinned |= unsure

    pairs = [pair for n, own in enumerate(params.values()) for pair in zip(own, [row[n] for row in seeds])]
    splicer = OutlineSplicer(into, outline, [(param, into.cast(seed, param.type)) for param, seed in pairs])
    if taped:
        splicer.results(simplify(drop_used_rules(record(kernel, adjoint.tape, taped, (), adjoint.extras))), (), tape)
    found = iter(splicer.results(backward, ports, tape))
    return [[next(found) or const(0, value.type) for value in outline.inputs] for _ in seeds]


class _PrivateAdjoint(AdjointWriter):
    def __init__(
        self,
        source: Kernel,
        active: set[Carrier],
        extras: Extras,
        pinned: Container[Op],
        seeds: dict[Memory, list[Param]],
    ) -> None:
        super().__init__(source, active, extras, pinned, F64, {})
        self.layout = self.tape = _PrivateLayout(source, self.uniformity, extras)
        self._seeds = seeds

    def pull_back(self, outline: Outline) -> list[Memory]:
        """The ports of the inputs' adjoints, direction by direction."""
        self.replay(self.source.body)
        self.shadows.clear_private()
        self._reverse(self.source.body)
        found = {x: self.adjoints.get(x) or self._zeros(x) for x in outline.variables}
        return outline.ports(self, [self.cast(own[n], x.type) for n in range(self.width) for x, own in found.items()])

    def _op(self, op: Op, seeds: Sequence[Value] | None) -> None:
        if op.memory in self._seeds:
            self._add(op.args[-1], self._seeds[op.memory])
        else:
            super()._op(op, seeds)

    def _sum_type_for(self, trips: Value) -> Type | None:
        return None  # as precise as the function's own sums


class _PrivateLayout(TapeLayout):
    """A slot has an axis for each loop around it, as long as the most trips that the loop can make."""

    def _visit(self, block: Block, frame: TapeFrame, conditions: tuple[tuple[Value, bool], ...], spare: int) -> None:
        self._most_trips = most_trips(self._kernel)
        self._bound_loops(block, frame)

    def _bound_loops(self, block: Block, frame: TapeFrame) -> None:
        self._frames[block] = frame
        for op in block.ops:
            inner = frame
            if op.blocks and op.name != "if":
                if (trips := self._most_trips[op]) > MAX_TAPE_BYTES:
                    self.dynamic[op], inner = len(self.dynamic), TapeFrame(op, ())
                else:
                    inner = TapeFrame(frame.loop, (*frame.counts, (const(max(trips, 1)), ())))
            for each in op.blocks:
                self._bound_loops(each, inner)

    def is_bounded(self, key: Key) -> bool:
        return self._frames[self.slots[key][1]].loop is None

    def memory(self, key: Key, type: Type, block: Block, location: Location | None) -> Memory:
        """Global for now, so that no pass takes the recording's stores for dead ones."""
        frame = self._frames[block]
        if frame.loop:
            return super().memory(key, type, block, location)
        extra = Extra("slot", self.slots.setdefault(key, (len(self.slots), block, location))[0])
        shape = [count.value for count, _ in frame.counts if isinstance(count, Const)] or [1]
        slot = Memory.scratch("the tape of a derivative", Scope.GLOBAL, type, shape, location=location)
        return self._extras.arrays.setdefault(extra, slot)

    def indices(self, builder: Builder, place: TapePlace) -> list[Value]:
        return place.indices(builder) if place.record else list(place.trips) or [const(0)]

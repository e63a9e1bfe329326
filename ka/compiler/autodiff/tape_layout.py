"""Where each taped value goes.

Note: frames. A value is taped once for each trip of the loops around it. Loops whose trip counts the host can
work out exactly from the arguments are *static*: each adds an axis to the value's slot, which is
`[group][trip...][item]`. Any other loop is *dynamic*: each of its trips takes the item's next record, and slots
within it are `[trip...][record]`. The host places records group by group, after a run that only counts them.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from ka.compiler.analysis.uniformity import Level, Uniformity
from ka.compiler.autodiff.extras import Extras
from ka.compiler.autodiff.flow import rounded_values
from ka.compiler.autodiff.interface import Extra, FormulaStep, Slot
from ka.ir import I64, Block, Builder, Const, Kernel, Memory, Op, Type, Value
from ka.location import Location


class SegmentStart(NamedTuple):
    """A carried value, at every `SEGMENT`th trip of its static loop."""

    param: Value


# A pair is a control op's "decision" (its condition or trip count), or a dynamic loop's "start" record.
Key: TypeAlias = Value | SegmentStart | tuple[str, Op]
SEGMENT_BITS = 5
SEGMENT = 1 << SEGMENT_BITS
_ALWAYS_STATIC = 64  # trips; room for so few costs little, even in a branch that is seldom taken


class TapeFrame(NamedTuple):
    loop: Op | None  # the innermost dynamic loop
    counts: tuple[tuple[Value, tuple[tuple[Value, bool], ...]], ...]  # static loops within it: (count, conditions)


class TapePlace(NamedTuple):
    """The run-time side of a frame."""

    record: Value | None = None
    trips: tuple[Value, ...] = ()

    def indices(self, builder: Builder) -> list[Value]:
        if self.record:
            return [*self.trips, self.record]
        return [builder.linear_id("group_id"), *self.trips, builder.linear_id("local_id")]


class TapeLayout:
    def __init__(self, kernel: Kernel, uniformity: Uniformity, extras: Extras) -> None:
        self._kernel = kernel
        self._uniformity = uniformity
        self._extras = extras
        self.rounded = rounded_values(kernel)
        self._frames: dict[Block, TapeFrame] = {}
        self.dynamic: dict[Op, int] = {}
        self.slots: dict[Key, tuple[int, Block, Location | None]] = {}
        self._visit(kernel.body, TapeFrame(None, ()), (), 1)

    def _visit(self, block: Block, frame: TapeFrame, conditions: tuple[tuple[Value, bool], ...], spare: int) -> None:
        """`spare` multiplies the trip counts of the static loops that only some items enter."""
        self._frames[block] = frame
        known = tuple(entry for entry in conditions if self._host_knows(entry[0]))
        for op in block.ops:
            if op.name == "if":
                for branch, taken in zip(op.blocks, (True, False)):
                    self._visit(branch, frame, (*conditions, (op.args[0], taken)), spare)
            elif op.blocks:
                count = op.args[0] if op.name == "for" else None
                trips = spare
                if len(known) < len(conditions):
                    trips *= count.value if isinstance(count, Const) else _ALWAYS_STATIC + 1
                if count and self._host_knows(count) and trips <= _ALWAYS_STATIC:
                    self._visit(op.blocks[0], TapeFrame(frame.loop, (*frame.counts, (count, known))), conditions, trips)
                else:
                    self.dynamic[op] = len(self.dynamic)
                    self._visit(op.blocks[0], TapeFrame(op, ()), (), 1)

    def _host_knows(self, value: Value) -> bool:
        return self._uniformity[value] is Level.LAUNCH and value not in self.rounded

    def memory(self, key: Key, type: Type, block: Block, location: Location | None) -> Memory:
        """The slot for a value that is known in `block`."""
        number, _, _ = self.slots.setdefault(key, (len(self.slots), block, location))
        frame = self._frames[block]
        return self._extras.table(Extra("slot", number), type, len(frame.counts) + (1 if frame.loop else 2))

    def indices(self, builder: Builder, place: TapePlace) -> list[Value]:
        """Where in a slot."""
        return place.indices(builder)

    def stride(self, builder: Builder, loop: Op) -> Value:
        """How far apart an item's records are."""
        strides = self._extras.table(Extra("stride", self.dynamic[loop]), I64, 1)
        return builder.load(strides, [builder.linear_id("group_id")])

    def describe(self, key: Key, reason: str) -> Slot:
        number, block, location = self.slots[key]
        frame = self._frames[block]
        dtype = self._extras.arrays[Extra("slot", number)].type.value
        counts = tuple(self._formula(count, conditions) for count, conditions in frame.counts)
        loop = self.dynamic[frame.loop] if frame.loop else None
        return Slot(dtype, loop, counts, location, reason, SEGMENT if isinstance(key, SegmentStart) else 1)

    def _formula(self, count: Value, conditions: tuple[tuple[Value, bool], ...]) -> tuple[FormulaStep, ...]:
        """`count`, or 0 unless all the conditions hold, as steps that the host can follow."""
        sources: dict[Value, tuple[str, tuple[object, ...]]] = {}
        for n, axis in enumerate(self._kernel.axes):
            sources.update({value: ("axis", (n, field)) for field, value in enumerate(axis)})
        for n, array in enumerate(self._kernel.arrays):
            sources.update({value: ("stride", (n, axis, array.type.size)) for axis, value in enumerate(array.strides)})
            sources.update({value: ("shape", (n, axis)) for axis, value in enumerate(array.shape)})
        sources.update({value: ("scalar", (n,)) for n, value in enumerate(self._kernel.scalars)})
        steps = [FormulaStep("const", "int64", (0,))]
        numbers: dict[Value, int] = {}

        def follow(value: Value) -> int:
            name: str
            if value not in numbers:
                if value.op:
                    name, operands = value.op.name, tuple[object, ...](map(follow, value.op.args))
                else:
                    name, operands = ("const", (value.value,)) if isinstance(value, Const) else sources[value]
                numbers[value] = len(steps)
                steps.append(FormulaStep(name, value.type.value, operands))
            return numbers[value]

        last = follow(count)
        for condition, taken in conditions:
            steps.append(FormulaStep("select", "int64", (follow(condition), *((last, 0) if taken else (0, last)))))
            last = len(steps) - 1
        return tuple(steps)

"""The record of a loop. Like steps share one body, and each keeps only the values in which it differs from the first.

Note [Values of a step]
A body says which work is done on which of its numbered slots. All else is in a flat list of values: for each operation
the offsets of its views and then its scalars, and at the end the number of the loop's buffer in each lasting slot.
"""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from ka.memory.backends import Backend
from ka.memory.geometry import Ints

UNTRACED = -1  # below the level of any tracer


class WorkKind(Enum):
    LAUNCH = auto()  # its detail is the overload, the ranges and the workgroup
    ASSIGN = auto()  # to the first view, of the second or of a scalar
    CALL = auto()  # of the function in its detail, which makes the written views. See `StepRecorder.call`
    LIFT = auto()  # the host read the view as these differentiated floats
    SEND = auto()  # starts a linear map between processes
    RECEIVE = auto()  # finishes the one at the position in its detail, which makes the view


class SlotView(NamedTuple):
    slot: int
    shape: Ints
    strides: Ints
    dtype: np.dtype[Any]
    backend: Backend


class StepOperation(NamedTuple):
    kind: WorkKind
    level: int  # of the innermost tracer that saw it
    operands: tuple[SlotView, ...]
    written: tuple[int, ...]  # positions among the operands
    start: int  # of its values
    stop: int
    detail: Any


class StepSlot(NamedTuple):
    backend: Backend
    nbytes: int
    dtype: np.dtype[Any]  # as which it is copied, so that outer tracers can follow
    is_new: bool
    lasts: bool  # beyond the step
    is_active: bool  # it has a derivative when the step begins
    is_written: bool
    is_covered: bool  # all of it is written before any is read


class InnerLoop(NamedTuple):
    """A checkpointed loop within a step."""

    bounds: tuple[int, ...]  # the position of the first operation of each step, and the end
    room: int | None


class StepBody:
    def __init__(
        self,
        operations: Sequence[StepOperation],
        slots: Sequence[StepSlot],
        loops: Sequence[InnerLoop],
        values: Sequence[Any],
    ) -> None:
        self.operations, self.slots, self.loops = operations, slots, loops
        self.values = values  # of its first step
        self.count = 0
        self.varying: set[int] = set()  # positions among the values
        self.lasting = [n for n, slot in enumerate(slots) if slot.lasts]
        self.ends: dict[int, list[int]] = {}  # the temporaries that each operation is the last to use
        last = {operand.slot: n for n, operation in enumerate(operations) for operand in operation.operands}
        for slot, position in last.items():
            if not slots[slot].lasts:
                self.ends.setdefault(position, []).append(slot)


class RecordedStep(NamedTuple):
    body: StepBody
    values: Sequence[Any]

    @property
    def buffers(self) -> dict[int, int]:
        """The loop's buffer in each lasting slot."""
        lasting = self.body.lasting
        return dict(zip(lasting, self.values[len(self.values) - len(lasting) :]))


class _StepPacking(NamedTuple):
    """How some steps of a body keep their own values. Any that is no plain number is a position among the objects."""

    body: StepBody
    positions: tuple[int, ...]
    codes: str


def _code(value: Any) -> str:
    if type(value) is int and -(1 << 63) <= value < 1 << 63:
        return "i" if -(1 << 31) <= value < 1 << 31 else "q"
    return "d" if type(value) is float else "I"


def _is_same(a: Any, b: Any) -> bool:
    is_plain = type(a) is type(b) and type(a) in (int, float, np.float32, np.float64)
    return bool(is_plain and a == b and (a or math.copysign(1, a) == math.copysign(1, b)))


class LoopRecord:
    def __init__(self) -> None:
        self._bodies: dict[Any, StepBody] = {}
        self._numbers: dict[_StepPacking, int] = {}
        self._packings: list[_StepPacking] = []
        self._chosen, self._starts = array("I"), array("Q")  # by step
        self._packed = bytearray()
        self._objects: list[Any] = []

    def append(
        self,
        operations: Sequence[StepOperation],
        slots: Sequence[StepSlot],
        loops: Sequence[InnerLoop],
        values: Sequence[Any],
    ) -> None:
        key = tuple(operations), tuple(slots), tuple(loops)
        body = self._bodies.get(key) or self._bodies.setdefault(key, StepBody(*key, values))
        own = {n: a for n, (a, b) in enumerate(zip(values, body.values)) if a is not b and not _is_same(a, b)}
        packing = _StepPacking(body, tuple(own), "".join(map(_code, own.values())))
        if packing not in self._numbers:
            self._packings.append(packing)
            self._numbers[packing] = len(self._packings) - 1
            body.varying.update(own)
        for position, code in zip(packing.positions, packing.codes):
            if code == "I":
                self._objects.append(own[position])
                own[position] = len(self._objects) - 1
        body.count += 1
        self._starts.append(len(self._packed))
        self._packed += struct.pack("=" + packing.codes, *own.values())
        self._chosen.append(self._numbers[packing])

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, number: int) -> RecordedStep:
        body, positions, codes = self._packings[self._chosen[number]]
        values = list(body.values)
        own = struct.unpack_from("=" + codes, self._packed, self._starts[number])
        for position, code, value in zip(positions, codes, own):
            values[position] = self._objects[value] if code == "I" else value
        return RecordedStep(body, values)

"""Sizes and allocates tapes. `ka.compiler.autodiff.tape_layout` explains their frames."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ka.compiler.autodiff.interface import Extra, FormulaStep, Slot
from ka.errors import BackendError, DifferentiationError
from ka.launch.record import Launch
from ka.tracked import concrete

if TYPE_CHECKING:
    from ka.memory.arrays import Array

Counts: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]
_PADDING_ITEMS_ALLOWED = 1.25
_PADDING_ALLOWED = 1.1  # for the sake of neighbouring items writing neighbouring records


def trimmed(workgroup: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """As many groups, but smaller if padding items, which take room in a tape too, would be many."""
    groups = [-(-extent // width) for extent, width in zip(shape, workgroup)]
    if math.prod(groups) * math.prod(workgroup) <= _PADDING_ITEMS_ALLOWED * math.prod(shape):
        return workgroup
    return tuple(-(-extent // count) for extent, count in zip(shape, groups))


def static_trips(slot: Slot, launch: Launch) -> list[int]:
    """The extents of a slot's axes for the static loops around it."""
    trips = [max(_evaluate(formula, launch), 0) for formula in slot.counts]
    return [*trips[:-1], -(-trips[-1] // slot.spacing)] if trips else []


def allocate_slots(launch: Launch, slots: Mapping[int, Slot], records: Mapping[int, int]) -> dict[Extra, Array]:
    """`records` gives the capacity of each dynamic loop."""
    shapes = {}
    for number, slot in slots.items():
        trips = static_trips(slot, launch)
        if slot.loop is None:
            shapes[number] = (math.prod(launch.groups), *trips, math.prod(launch.workgroup))
        else:
            shapes[number] = (*trips, records[slot.loop])
    sizes = {number: math.prod(shape) * np.dtype(slots[number].dtype).itemsize for number, shape in shapes.items()}
    limits = launch.backend.device.limits
    if sum(sizes.values()) <= limits.memory_bytes and max(sizes.values(), default=0) <= limits.allocation_bytes:
        try:
            return {Extra("slot", n): launch.backend.empty(shape, slots[n].dtype) for n, shape in shapes.items()}
        except (BackendError, MemoryError):
            pass
    total, largest = sum(sizes.values()), max(sizes, key=sizes.__getitem__)
    raise DifferentiationError(
        f"the tape needs {total} bytes ({total / 2**30:,.1f} GiB), {sizes[largest]} of them for the line below, and "
        f"that does not fit on {limits.device} ({limits.memory_bytes / 2**30:.1f} GiB in all). Launch a smaller "
        "range, split the loop over launches under ad.checkpointed, or give it an ad.custom_rule.",
        slots[largest].location,
    )


def place_records(needs: Counts) -> tuple[Counts, Counts, Counts, int]:
    """From the records that each (group, item) needs: each item's base and limit, each group's stride, and the total.

    A group whose items need about the same is laid out [record][item]. In any other, each item has a run of its own.
    """
    items = needs.shape[1]
    packed, padded = needs.sum(axis=1), needs.max(axis=1) * items
    interleaved = padded <= _PADDING_ALLOWED * packed
    sizes = np.where(interleaved, padded, packed)
    within = np.where(interleaved[:, None], np.arange(items), np.cumsum(needs, axis=1) - needs)
    base = (np.cumsum(sizes) - sizes)[:, None] + within
    stride = np.where(interleaved, items, 1)
    return base, base + needs * stride[:, None], stride, int(sizes.sum())


def _evaluate(formula: tuple[FormulaStep, ...], launch: Launch) -> int:
    from ka.ir import Const, Type, const, folding

    values: list[Const] = []
    for name, dtype, operands in formula:
        source = SOURCES.get(name)
        if source:
            values.append(const(source(launch, *operands), Type(dtype)))
        else:
            values.append(folding.evaluate(name, [values[n] for n in operands], Type(dtype)))
    return int(values[-1].value)


def _axis(launch: Launch, axis: int, field: int) -> int:
    ids = launch.ranges[axis]
    if field < 3:  # the workgroup may not be chosen yet
        return (len(ids), ids.start, ids.step)[field]
    return (launch.workgroup, launch.groups)[field - 3][axis]


SOURCES: dict[str, Any] = {
    "const": lambda launch, value: value,
    "axis": _axis,
    "shape": lambda launch, array, axis: launch.arrays[array].shape[axis],
    "stride": lambda launch, array, axis, size: launch.arrays[array].strides[axis] // size,
    "scalar": lambda launch, n: concrete(launch.scalars[n]),
}

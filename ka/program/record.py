"""A program as data: a list of entries over numbered buffers.

Entries hold no memory. Whoever runs them says which allocation stands for each buffer, so a record keeps nothing
alive, and may run on other arrays than it was made with.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from ka.abi.contract import Allocation
from ka.device.commands import Command
from ka.dtypes import BYTE
from ka.launch.overloads import Overload
from ka.memory import geometry
from ka.memory.arrays import Array
from ka.memory.backends import Backend
from ka.memory.views import address_of, allocation_of, array_at, layout_of

Bindings: TypeAlias = Mapping["ProgramBuffer", Allocation]


class ProgramBuffer:
    """Stands for one allocation. `address` is where that lay, from which views get their offsets."""

    __slots__ = ("__weakref__", "address", "backend", "nbytes", "number")

    def __init__(self, number: int, backend: Backend, allocation: Allocation) -> None:
        self.number, self.backend = number, backend
        self.address, self.nbytes = allocation.address, allocation.nbytes

    def view(self, array: Array) -> BufferView:
        shape, strides, dtype, _ = layout_of(array)
        return _new_view((self, address_of(array) - self.address, shape, strides, dtype))

    def bytes_at(self, address: int, nbytes: int) -> BufferView:
        return BufferView(self, address - self.address, (nbytes,), (1,), BYTE)


class BufferView(NamedTuple):
    """An array in a record. The offset and strides are in bytes."""

    buffer: ProgramBuffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    def place(self, bindings: Bindings) -> tuple[Allocation, int]:
        allocation = bindings[self.buffer]
        return allocation, allocation.address + self.offset

    @property
    def is_unaligned(self) -> bool:
        return geometry.is_unaligned(self.buffer.address + self.offset, self.shape, self.strides, self.dtype)

    def bound(self, bindings: Bindings) -> Array:
        return array_at(self.buffer.backend, *self.place(bindings), self.shape, self.strides, self.dtype)


_new_view = partial(tuple.__new__, BufferView)  # spares a Python call for each array of each launch


class Buffers:
    """Numbers allocations as they are met, without keeping them."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._by_allocation: WeakKeyDictionary[Allocation, ProgramBuffer] = WeakKeyDictionary()

    def of(self, backend: Backend, allocation: Allocation) -> ProgramBuffer:
        buffer = self._by_allocation.get(allocation)
        if buffer is None:
            buffer = self._by_allocation[allocation] = ProgramBuffer(next(self._numbers), backend, allocation)
        return buffer

    def view(self, array: Array) -> BufferView:
        return self.of(array.backend, allocation_of(array)).view(array)


class Entry:
    """One step of a program. A write may leave any part of its view as it was."""

    starts_step = False  # a hint that a loop's step starts here, or that the last has ended

    @property
    def reads(self) -> Sequence[BufferView]:
        return ()

    @property
    def writes(self) -> Sequence[BufferView]:
        return ()


@dataclass(eq=False)
class LaunchEntry(Entry):
    """A `Launch` with views for its arrays, and no queue."""

    overload: Overload
    ranges: tuple[range, ...]
    views: Sequence[BufferView]
    scalars: Sequence[Any]
    workgroup: tuple[int, ...]

    @property
    def reads(self) -> Sequence[BufferView]:
        return [self.views[n] for n in self.overload.reads]

    @property
    def writes(self) -> Sequence[BufferView]:
        return [self.views[n] for n in self.overload.writes]


@dataclass(eq=False)
class CopyEntry(Entry):
    """Between views of one shape and dtype that do not overlap. Within a device, they are rows of bytes."""

    target: BufferView
    source: BufferView

    @property
    def reads(self) -> Sequence[BufferView]:
        return [self.source]

    @property
    def writes(self) -> Sequence[BufferView]:
        return [self.target]


@dataclass(eq=False)
class FillEntry(Entry):
    """Zeros for a row of bytes. Any other fill is a launch."""

    target: BufferView

    @property
    def writes(self) -> Sequence[BufferView]:
        return [self.target]


@dataclass(eq=False)
class HostEntry(Entry):
    """A transfer or a Python function. It holds its own memory, so it cannot be bound to other, nor moved."""

    command: Command
    views: Sequence[BufferView]

    @property
    def reads(self) -> Sequence[BufferView]:
        return self.views

    writes = reads


class Parameter(NamedTuple):
    """Among a launch's scalars: the number at this position of those that each replay is given."""

    position: int


@dataclass(eq=False)
class Record:
    """One backend's work, with no Python between its entries.

    Inputs share no bytes with each other, and their contents are seen before and after. Outputs are allocated anew by
    each replay, and seen after it. Any other buffer is a temporary, which starts without contents and is never seen.
    """

    backend: Backend
    entries: list[Entry]
    inputs: list[ProgramBuffer]
    outputs: list[ProgramBuffer]


def has_unaligned(record: Record) -> bool:
    """Whether a launch takes a field of packed records. No pass or packing allows for one, but `submit` does."""
    launches = [entry for entry in record.entries if isinstance(entry, LaunchEntry)]
    places = {(view[0].address % 16, view[1:]): view for entry in launches for view in entry.views}
    return any(view.is_unaligned for view in places.values())

"""Watches the steps of `ad.checkpointed`, to learn what they touch besides their state and whether they repeat."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import numpy as np

from ka.abi.contract import Allocation
from ka.ad.tracing.floats import Float, serials
from ka.ad.tracing.regions import ActiveRegion
from ka.ad.tracing.tracer import thread
from ka.launch.record import Launch
from ka.memory import overlap
from ka.memory.arrays import Array
from ka.memory.backends import Backend
from ka.memory.interop.foreign import Borrowed
from ka.memory.views import address_of, allocation_of, array_at, as_numpy, span_of
from ka.tracked import concrete


class OutsideMemory:
    """Memory that a step uses and that is not state. It holds no reference to that memory, so temporaries can go."""

    def __init__(self, array: Array, read_first: bool) -> None:
        self.backend: Backend = array.backend
        self.dtype = array.dtype
        self.read_first = read_first  # so what it held before the loop matters
        self.read = self.written = False

    def whole(self, allocation: Allocation) -> Array:
        size = self.dtype.itemsize
        return array_at(self.backend, allocation, allocation.address, (allocation.nbytes // size,), (size,), self.dtype)


class StepLog:
    def __init__(self, state: Sequence[Array], carry: Callable[[Array], None]) -> None:
        """`carry` is given, before its first change, other memory that one step leaves for the next."""
        self._state: dict[Allocation, list[Array]] = {}
        for array in state:
            self._state.setdefault(allocation_of(array), []).append(array)
        self._all_state = state
        self._carry = carry
        self._began = next(serials)
        self.learning = True
        self.reads_foreign = False  # another library's memory, which may hold other values next time
        self.outside: WeakKeyDictionary[Allocation, OutsideMemory] = WeakKeyDictionary()
        self.hosts: WeakValueDictionary[int, Any] = WeakValueDictionary()  # NumPy arrays, which change unseen
        self.born: WeakSet[ActiveRegion] = WeakSet()
        self.rewritten: WeakSet[ActiveRegion] = WeakSet()
        self._launches: list[Hashable] = []

    def fingerprint(self) -> int:
        """Of the launches since the last call."""
        launches, self._launches = self._launches, []
        return hash(tuple(launches))

    def launched(self, launch: Launch) -> None:
        if thread.assigning:  # a launch only once its data is differentiated, as it may be when a step is repeated
            return
        # The rest follows from the overload: a derivative's own launches are seen only by outer tracers.
        places = [address_of(array) if allocation_of(array) in self._state else array.shape for array in launch.arrays]
        self._launches.append(
            (launch.overload.digest, launch.ranges, *places, *[repr(concrete(x)) for x in launch.scalars])
        )

    def drew_on(self, inputs: list[ActiveRegion | Float]) -> None:
        """Note where derivatives come from, since equal values may have different origins."""
        seen = set(inputs)
        for source in inputs:
            serial = source.serial if isinstance(source, Float) else source.number
            if serial < self._began:
                self._launches.append(serial)
            elif isinstance(source, Float):
                operands = dict.fromkeys(operand for operand, _ in source.derivative if operand not in seen)
                seen.update(operands)
                inputs += operands

    def differentiated(self, written: Sequence[ActiveRegion], born: Sequence[ActiveRegion]) -> None:
        if self.learning:
            self.born.update(born)
        else:
            self.rewritten.update(written)

    def accessed(self, read: Sequence[Array], written: Sequence[Array]) -> None:
        if not self.learning:
            return
        for array in read:
            if known := self._outside(array, True):
                known.read = True
        for array in written:
            known = self._outside(array, False)
            if known and not known.written:
                known.written = True
                if known.read_first:
                    self._carry(known.whole(allocation_of(array)))

    def _outside(self, array: Array, reading: bool) -> OutsideMemory | None:
        allocation = allocation_of(array)
        if any(_covers(member, array) for member in self._state.get(allocation, ())):
            return None
        host = allocation.handle
        self.reads_foreign |= reading and (allocation.shared or isinstance(array, Borrowed))
        if allocation.shared and isinstance(host, np.ndarray):
            if any(overlap.shares(member, array) and _covers(member, array) for member in self._all_state):
                return None
            base = host.base if isinstance(host.base, np.ndarray) else host
            self.hosts[id(base)] = base
        return self.outside.get(allocation) or self.outside.setdefault(allocation, OutsideMemory(array, reading))

    def scratch(self) -> list[Array]:
        """The memory that steps write and then read, and so seem not to need from the step before."""
        return [
            known.whole(allocation)
            for allocation, known in list(self.outside.items())
            if known.read and known.written and not known.read_first
        ]

    def host_checksums(self) -> dict[int, int]:
        written = [known.whole(allocation) for allocation, known in self.outside.items() if known.written]
        changing = [as_numpy(array) for array in written if array.backend.device.is_host]
        return {
            key: zlib.crc32(np.ravel(host, "K").view(np.uint8).data)
            for key, host in self.hosts.items()
            if not any(np.may_share_memory(host, other) for other in changing)
        }


def _covers(member: Array, array: Array) -> bool:
    """Whether copying `member` is sure to save all of `array`."""
    (low, high), (start, end) = span_of(member), span_of(array)
    same = (address_of(member), member.shape, member.strides) == (address_of(array), array.shape, array.strides)
    return same or (high - low == member.nbytes and low <= start and end <= high)

"""Tells whether two runs of a function computed the same thing from their arguments.

Each array gets a SHA-256 digest of how it was made: the kernels, ranges and numbers of the launches that wrote it, and
the digests of what they read. Memory that the run did not write goes in by its bytes. So the results' digests change
with whatever they depend on, however the function got it, and not with the order of atomics or with unrelated work.

A function may also write memory that it captures. What that held before may be left-overs or may matter, so results
that come from it are compared by value too.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from ka.abi.contract import Allocation, allocation_stamps
from ka.ad.tracing.aliases import same_bits
from ka.ad.tracing.argument_copies import array_or_none
from ka.ad.tracing.tracer import Tracer, thread
from ka.device.recording import Recorder
from ka.launch.record import Launch
from ka.memory import overlap
from ka.memory.arrays import Array, HostArray
from ka.memory.interop.foreign import Borrowed, borrow
from ka.memory.views import address_of, allocation_of, is_contiguous, peek, view_of
from ka.tracked import concrete

_T = TypeVar("_T")


class Origin(NamedTuple):
    digest: bytes
    is_doubtful: bool = False  # it may depend on earlier contents that the digest leaves out


def _combined(facts: Any, origins: Sequence[Origin]) -> Origin:
    digest = hashlib.sha256(b"".join([repr(facts).encode(), *[origin.digest for origin in origins]])).digest()
    return Origin(digest, any(origin.is_doubtful for origin in origins))


def _of_values(values: HostArray) -> Origin:
    digest = hashlib.sha256(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data).digest()
    return _combined((values.shape, values.dtype.name), [Origin(digest)])


def _place(array: Array) -> Hashable:
    strides = [stride for stride, extent in zip(array.strides, array.shape) if extent > 1]
    return address_of(array) - allocation_of(array).address, array.shape, *strides, array.dtype.name


def is_whole(array: Array) -> bool:
    return is_contiguous(array) and array.nbytes == allocation_of(array).nbytes


class Provenance(Recorder):
    """`tracer` shows it launches and assignments. It lies beneath the tracers, to see assignments that pass them by."""

    def __init__(self, tracer: Tracer, arguments: Sequence[Array]) -> None:
        self.tracer = tracer
        self.begin()
        self._arguments = {allocation_of(array) for array in arguments}
        self._origins: WeakKeyDictionary[Allocation, Origin] = WeakKeyDictionary()
        self._origins.update({allocation_of(array): _combined(n, ()) for n, array in enumerate(arguments)})
        self._unwritten: WeakKeyDictionary[Allocation, dict[Hashable, Origin]] = WeakKeyDictionary()
        self._shared: dict[Hashable, tuple[Array, Origin]] = {}  # as they were when last read
        self._shared_written: dict[Hashable, tuple[Array, Origin]] = {}
        self._reused: WeakSet[Allocation] = WeakSet()

    def begin(self) -> None:
        """Arrays made from now on are the run's own."""
        self._began = next(allocation_stamps)

    def during(self, work: Callable[[], _T], is_watching: bool = True) -> _T:
        outer = thread.provenance
        try:
            thread.provenance = self if is_watching else None
            return work()
        finally:
            thread.provenance = outer

    def origin(self, array: Array) -> Origin:
        allocation = allocation_of(array)
        if not array.size:
            return Origin(b"")
        if allocation.shared and allocation not in self._arguments:
            return self._origin_of_shared(array)
        if known := self._origins.get(allocation):
            if allocation.stamp > self._began:
                self._reused.add(allocation)
            return known if is_whole(array) else _combined(_place(array), [known])
        views, place = self._unwritten.setdefault(allocation, {}), _place(array)
        return views.get(place) or views.setdefault(place, _of_values(peek(array)))

    def _origin_of_shared(self, array: Array) -> Origin:
        """Another library may have changed it since it was last read or written."""
        origins = [origin for other, origin in self._shared_written.values() if overlap.shares(other, array)]
        if known := self._origins.get(allocation_of(array)):
            origins.append(known)
        if origins:
            return _combined(array.shape, origins)._replace(is_doubtful=True)
        key, values = (address_of(array), array.shape, array.strides, array.dtype), peek(array)
        if key not in self._shared or not same_bits(self._shared[key][0], borrow(values)):
            self._shared[key] = borrow(np.array(values)), _of_values(values)
        return self._shared[key][1]

    def _earlier(self, array: Array) -> Origin:
        """Of what a write may leave in place."""
        allocation = allocation_of(array)
        if allocation.shared and allocation not in self._arguments:
            return self._shared_written.get((address_of(array), array.nbytes), (array, Origin(b"", True)))[1]
        if known := self._origins.get(allocation):
            return known
        is_new = allocation.stamp > self._began and not isinstance(array, Borrowed)  # a stand-in is as its original
        if is_new and not allocation.was_blank:
            whole = view_of(
                array, allocation.address - address_of(array), (allocation.nbytes,), (1,), np.dtype(np.uint8)
            )
            return _of_values(peek(whole))
        return Origin(b"", not is_new or allocation in self._unwritten)

    def _write(self, array: Array, origin: Origin) -> None:
        if allocation_of(array).shared and allocation_of(array) not in self._arguments:
            self._shared_written[address_of(array), array.nbytes] = array, origin
        else:
            self._origins[allocation_of(array)] = origin

    def launched(self, launch: Launch) -> None:
        overload, arrays, written = launch.overload, launch.arrays, launch.overload.writes
        origins = [self.origin(arrays[n]) for n in overload.reads if n not in written]
        origins += [self._earlier(arrays[n]) for n in written]
        numbers = [np.asarray(concrete(scalar)).tobytes() for scalar in launch.scalars]
        made = _combined((overload.digest, launch.ranges, numbers, [array.shape for array in arrays]), origins)
        for n in written:
            self._write(arrays[n], _combined((n, 0 if is_whole(arrays[n]) else _place(arrays[n])), [made]))

    def called(self, operands: Sequence[Array], results: Sequence[Array]) -> None:
        """A primitive has run. It may have read more than its operands."""
        made = _combined([array.shape for array in results], [*map(self.origin, operands)])
        for n, array in enumerate(results):
            self._write(array, _combined(n, [made])._replace(is_doubtful=True))

    def assign(self, target: Array, value: Any) -> bool:
        if thread.provenance is self:
            self.assigned(target, value)
        return super().assign(target, value)

    def assigned(self, target: Array, value: Any) -> None:
        source = array_or_none(value)
        origin = _of_values(np.asarray(concrete(value), target.dtype)) if source is None else self.origin(source)
        if not is_whole(target):
            origin = _combined(_place(target), [origin, self._earlier(target)])
        elif source is None or (source.shape, source.dtype) != (target.shape, target.dtype):
            origin = _combined(_place(target), [origin])
        self._write(target, origin)  # a plain copy is as good as its source

    def of_results(self, results: Sequence[Array]) -> Origin:
        return _combined([array.shape for array in results], list(map(self.origin, results)))

    def has_left_behind(self, results: Sequence[Array]) -> bool:
        """Whether the run made an array that it used and kept, which a later run may find ready."""
        return bool(set(self._reused) - {allocation_of(array) for array in results})

"""Which buffer of a recording an array lies in.

Note [Memory that a recording meets]
- The arguments, and the results of host steps, are bound anew at each replay. Those whose spans overlap share a buffer.
- What the function allocates is allocated again.
- A host array that it made is a constant: its contents are copied when they are used, as NumPy may change them unseen.
- Any other memory, such as a cached table, is fixed: the recording keeps it, and every replay uses it.
"""

from __future__ import annotations

import hashlib
import itertools
import weakref
from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ka.abi.contract import Allocation, allocation_stamps
from ka.device import recording
from ka.device.commands import HostArray
from ka.dtypes import BYTE
from ka.errors import LaunchError
from ka.location import Location
from ka.memory import backends
from ka.memory.arrays import Array
from ka.memory.backends import Backend
from ka.memory.interop.foreign import Borrowed, borrow
from ka.memory.views import address_of, allocation_of, array_at, as_numpy, default_queue, layout_of, place_of, span_of
from ka.program.record import BufferView, CopyEntry, Entry, FillEntry, ProgramBuffer
from ka.tracebacks import calling_line

_low = itemgetter(0)


def space_of(backend: Backend) -> Hashable:
    """Addresses can be compared only within one space."""
    return None if backend.device.is_host else backend


def _spans(arrays: Sequence[Array]) -> list[tuple[int, int, list[int]]]:
    """Each stretch of memory that is covered by overlapping spans, with the positions of its arrays."""
    found: list[list[Any]] = []
    last = None
    for space, (low, high), n in sorted([(id(space_of(a.backend)), span_of(a), n) for n, a in enumerate(arrays)]):
        if low == high:
            continue
        if space == last and low < found[-1][1]:
            found[-1][1] = max(found[-1][1], high)
            found[-1][2].append(n)
        else:
            found.append([low, high, [n]])
        last = space
    return sorted([(low, high, sorted(members)) for low, high, members in found], key=itemgetter(2))


def groups(arrays: Sequence[Array]) -> Hashable:
    """Equal for lists of like arrays that overlap in the same way."""
    return tuple(
        tuple([(n, address_of(arrays[n]) - low) for n in members])
        for low, _, members in _spans(arrays)
        if len(members) > 1
    )


def bytes_of(backend: Backend, allocation: Allocation, address: int, nbytes: int) -> Array:
    return array_at(backend, allocation, address, (nbytes,), (1,), BYTE)


class BufferSource(NamedTuple):
    """A buffer begins `lead` bytes before the first element of the array at `position`."""

    buffer: ProgramBuffer
    position: int
    lead: int


class Table(NamedTuple):
    """Host memory that became a constant, and its contents then."""

    owner: Callable[[], Any]
    address: int
    contents: HostArray

    def is_unchanged(self) -> bool:
        """Only while its owner lives."""
        now = bytes_of(backends.backend("cpu"), Allocation(self.address, 0, None), self.address, self.contents.size)
        return np.array_equal(as_numpy(now), self.contents)


class Adopted(NamedTuple):
    """Host memory that was written, on the understanding that the function made it."""

    owner: Callable[[], Any]
    location: Location | None


def owner_of(array: Array) -> Any:
    """The NumPy array that owns these bytes, as far as can be told."""
    owner = allocation_of(array).handle
    while isinstance(getattr(owner, "base", None), np.ndarray):
        owner = owner.base
    return owner


def _forever() -> bool:
    return True


class MemoryMap:
    """Holds none of the memory that the function allocates. See Note [Memory that a recording meets]."""

    def __init__(self, emit: Callable[[Entry], None], is_scratch: Callable[[Any], bool]) -> None:
        self.began = self.ended = next(allocation_stamps)
        self.own: dict[int, ProgramBuffer | None] = {}  # by the allocation's stamp
        self.fixed: dict[ProgramBuffer, Allocation] = {}  # constants too
        self.digests: dict[ProgramBuffer, bytes] = {}  # of the constants
        self.tables: dict[Hashable, Table] = {}
        self.adopted: list[Adopted] = []
        self.outlines: dict[Hashable, BufferView] = {}  # of one segment, as they overrun their buffers
        self._views: dict[Hashable, BufferView] = {}
        self._constants: dict[tuple[Backend, bytes], ProgramBuffer] = {}
        self._regions: dict[Hashable, list[tuple[int, int, ProgramBuffer, Callable[[], Any]]]] = {}
        self._numbers = itertools.count()
        self._emit: Callable[[Entry], None] | None = emit
        self._is_scratch: Callable[[Any], bool] | None = is_scratch  # asked of a NumPy array that is to be written

    def close(self) -> None:
        self.ended, self._views = next(allocation_stamps), {}
        self._emit = self._is_scratch = None  # which would keep the recorder, and so the arguments

    def _buffer(self, backend: Backend, low: int, high: int) -> ProgramBuffer:
        return ProgramBuffer(next(self._numbers), backend, Allocation(low, high - low, None))

    def _near(self, backend: Backend, low: int, high: int) -> list[ProgramBuffer]:
        """The buffers that have any of these bytes. Memory that has been freed is forgotten here."""
        regions, found = self._regions.setdefault(space_of(backend), []), []
        n = bisect_right(regions, high - 1, key=_low) - 1
        while n >= 0 and regions[n][1] > low:
            if regions[n][3]() is None:
                del regions[n]
            else:
                found.append(regions[n][2])
            n -= 1
        return found

    def _add_region(self, backend: Backend, low: int, high: int, is_alive: Callable[[], Any]) -> ProgramBuffer:
        if self._near(backend, low, high):
            raise _straddling()
        buffer, regions = self._buffer(backend, low, high), self._regions[space_of(backend)]
        regions.insert(bisect_right(regions, low, key=_low), (low, high, buffer, is_alive))
        return buffer

    def bind(self, arrays: Sequence[Array], is_kept: bool) -> list[BufferSource]:
        """Buffers for arrays that each replay is given. Unless they are kept, their addresses may be used again."""
        sources = []
        for low, high, (n, *_) in _spans(arrays):
            is_alive = _forever if is_kept else weakref.ref(allocation_of(arrays[n]))
            buffer = self._add_region(arrays[n].backend, low, high, is_alive)
            sources.append(BufferSource(buffer, n, address_of(arrays[n]) - low))
        return sources

    def find(self, array: Array) -> ProgramBuffer | None:
        """Its buffer, if it has one already or the function allocated it."""
        allocation = allocation_of(array)
        if allocation.stamp in self.own:
            buffer = self.own[allocation.stamp]
            if buffer is None:
                buffer = self.own[allocation.stamp] = ProgramBuffer(next(self._numbers), array.backend, allocation)
            return buffer
        low, high = span_of(array)
        if low == high or not (near := self._near(array.backend, low, high)):
            return None
        if low < near[0].address or high > near[0].address + near[0].nbytes:
            raise _straddling()
        return near[0]

    def _is_foreign(self, array: Array) -> bool:
        allocation = allocation_of(array)
        return isinstance(array, Borrowed) or (allocation.stamp > self.began and not allocation.was_blank)

    def is_constant(self, array: Array) -> bool:
        return array.backend.device.is_host and self._is_foreign(array) and self.find(array) is None

    def view(self, array: Array, is_written: bool = False) -> BufferView:
        place = place_of(array), array.dtype
        if found := self._views.get(place):
            return found
        if buffer := self.find(array):
            return self._views.setdefault(place, buffer.view(array))
        backend, allocation = array.backend, allocation_of(array)
        if not array.size:
            return self.outline(array)
        low, high = allocation.address, allocation.address + allocation.nbytes
        if not self._is_foreign(array):
            self.fixed[buffer := self._add_region(backend, low, high, _forever)] = allocation
            return buffer.view(array)
        if not backend.device.is_host:
            raise LaunchError(
                "ka.jit cannot tell how another library made this array, so it could not make it again. Pass it as "
                "an argument, or make it with ka.array or in a function marked with ka.eager.",
                calling_line(),
            )
        if not is_written:
            low, high = span_of(array)
            return self._snapshot(array, low, high).view(array)._replace(offset=address_of(array) - low)
        self.check_writable(array)
        return self.view(array) if self.find(array) else self.adopt(array)

    def outline(self, array: Array) -> BufferView:
        """For an array whose elements are never touched, and may have been freed."""
        layout = layout_of(array)
        if layout not in self.outlines:
            self.outlines[layout] = BufferView(self._buffer(array.backend, 0, 1), 0, *layout[:3])
        return self.outlines[layout]

    def adopt(self, array: Array, is_alive: Callable[[], Any] | None = None) -> BufferView:
        """Give a constant a buffer of its own, which starts each replay with its contents."""
        allocation = allocation_of(array)
        low, high = allocation.address, allocation.address + allocation.nbytes
        is_zero = not as_numpy(bytes_of(array.backend, allocation, low, high - low)).any()
        if is_zero:
            self.note_table(array)
        contents = None if is_zero else self._snapshot(array, low, high)
        buffer = self._add_region(array.backend, low, high, is_alive or weakref.ref(allocation))
        if isinstance(owner := owner_of(array), np.ndarray):
            self.adopted.append(Adopted(weakref.ref(owner), calling_line()))
        assert self._emit
        whole = buffer.bytes_at(low, high - low)
        self._emit(CopyEntry(whole, contents.bytes_at(contents.address, high - low)) if contents else FillEntry(whole))
        return buffer.view(array)

    def check_writable(self, array: Array) -> None:
        if isinstance(array, Borrowed) and array.size and self.find(array) is None:
            if self._is_scratch and self._is_scratch(owner := owner_of(array)):
                self.adopt(borrow(owner), weakref.ref(owner))
                return
            raise LaunchError(
                "this writes a host array that NumPy computed, and ka.jit cannot follow what NumPy does with it. Make "
                "it with ka.array, np.zeros, np.empty or np.array, or pass it as an argument.",
                calling_line(),
            )

    def _snapshot(self, array: Array, low: int, high: int) -> ProgramBuffer:
        buffer = self.constant(array.backend, as_numpy(bytes_of(array.backend, allocation_of(array), low, high - low)))
        self.note_table(array)
        return buffer

    def note_table(self, array: Array) -> None:
        """If its owner outlives the call, the user may change it before the next."""
        owner, (low, high) = owner_of(array), span_of(array)
        known = self.tables.get((low, high))
        if isinstance(owner, np.ndarray) and not (known and known.owner() is owner):
            contents = as_numpy(bytes_of(array.backend, allocation_of(array), low, high - low)).copy()
            self.tables[low, high] = Table(weakref.ref(owner), low, contents)

    def constant(self, backend: Backend, values: HostArray) -> ProgramBuffer:
        """A fixed buffer with the bytes of a contiguous host array."""
        raw = values.reshape(-1).view(BYTE)
        key = backend, hashlib.sha256(raw.data).digest()
        if key not in self._constants:
            with recording.under(None):
                allocation = allocation_of(backend.empty(raw.size, BYTE))
                default_queue(backend).upload(allocation, allocation.address, raw)
            buffer = self._constants[key] = ProgramBuffer(next(self._numbers), backend, allocation)
            self.fixed[buffer], self.digests[buffer] = allocation, key[1]
        return self._constants[key]


def _straddling() -> LaunchError:
    return LaunchError(
        "this uses memory that lies partly in an argument of the jitted function, or in a result of ka.eager, and "
        "partly outside it. Pass the whole array, and slice it inside.",
        calling_line(),
    )

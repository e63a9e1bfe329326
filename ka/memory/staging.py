"""Stand-ins on a device for arrays that it cannot use in place. Arrays that overlap get stand-ins that overlap."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ka import trees
from ka.abi.contract import Stream
from ka.device import recording
from ka.device.queues import refuse_in_capture
from ka.errors import LaunchError
from ka.memory import backends, geometry, overlap
from ka.memory.arrays import DTYPES, Array, HostArray
from ka.memory.backends import Backend
from ka.memory.geometry import Ints
from ka.memory.interop.foreign import Irregular, as_array

_ALIGNMENT = 16  # the largest element


class _Packing(NamedTuple):
    """How arrays that overlap go into one buffer: `source`'s elements in C order, after `lead` spare bytes."""

    source: Array
    lead: int
    places: dict[int, tuple[int, Ints]]  # for each array's position, its offset and strides in the buffer

    def allocate(self, backend: Backend) -> Array:
        return backend.empty(self.lead + self.source.nbytes, np.uint8)

    def stand_ins(self, buffer: Array, arrays: Sequence[Array]) -> dict[int, Array]:
        return {
            position: buffer._view(offset, arrays[position].shape, strides, DTYPES[arrays[position].dtype])
            for position, (offset, strides) in self.places.items()
        }


def _packings(arrays: Sequence[Array], positions: Sequence[int]) -> list[_Packing]:
    chosen = [arrays[position] for position in positions]
    sets = overlap.find(chosen, range(len(chosen)))
    alone = sorted(set(range(len(chosen))).difference(*sets))
    return [_pack({positions[n]: chosen[n] for n in members}) for members in (*sets, *[(n,) for n in alone])]


def _pack(arrays: dict[int, Array]) -> _Packing:
    first = next(iter(arrays.values()))
    spans = [array._span() for array in arrays.values()]
    low, high = min(start for start, _ in spans), max(end for _, end in spans)
    irregular = any(isinstance(array, Irregular) for array in arrays.values())
    if len({(array._address, array.shape, array.strides, array.dtype) for array in arrays.values()}) == 1:
        shape = geometry.distinct(first.shape, first.strides)
        distinct = first._view(0, shape, first.strides)
        if not first.size or ((irregular or distinct.nbytes < high - low) and not overlap.overlaps_itself(distinct)):
            dense = geometry.c_strides(shape, first.itemsize)
            strides = tuple([new if old else 0 for new, old in zip(dense, first.strides)])
            return _Packing(distinct, 0, dict.fromkeys(arrays, (0, strides)))
    if irregular:
        return _pack_lattice(arrays, low, high)
    lead = low % _ALIGNMENT
    source = first._view(low - first._address, (high - low,), (1,), np.dtype(np.uint8))
    return _Packing(source, lead, {n: (lead + array._address - low, array.strides) for n, array in arrays.items()})


def _pack_lattice(arrays: dict[int, Array], low: int, high: int) -> _Packing:
    """Irregular arrays that overlap: all their elements must lie on one evenly spaced row."""
    first = next(iter(arrays.values()))
    size = first.itemsize
    steps = [stride for array in arrays.values() for extent, stride in zip(array.shape, array.strides) if extent > 1]
    step = math.gcd(*steps, *[array._address - low for array in arrays.values()]) or size
    if step < size or any(array.dtype != first.dtype for array in arrays.values()):
        raise LaunchError(
            "unaligned or byte-swapped arrays overlap in a way that a copy cannot keep. Pass copies of them, "
            "or views of one aligned array in the machine's byte order."
        )
    places = {
        position: ((array._address - low) // step * size, tuple([stride // step * size for stride in array.strides]))
        for position, array in arrays.items()
    }
    return _Packing(first._view(low - first._address, ((high - size - low) // step + 1,), (step,)), 0, places)


def _upload(packing: _Packing, backend: Backend, stream: Stream) -> Array:
    buffer = packing.allocate(backend)
    source, compiler = packing.source, recording.compiler()
    if source.size and compiler and not compiler.is_constant(source):
        recording.on_host(send_staged, buffer, packing.lead, source)
    elif source.size:
        send_staged(buffer, packing.lead, source, stream)
    return buffer


def send_staged(buffer: Array, lead: int, source: Array, stream: Stream | None = None) -> None:
    values = np.ascontiguousarray(source._read(), DTYPES[source.dtype])
    (stream or buffer._backend._default).upload(buffer._allocation, buffer._address + lead, values)


def _out_of_reach(arrays: Sequence[Array], backend: Backend) -> list[int]:
    """The positions of the arrays that need a stand-in: on the host, irregular ones and all that overlap them."""
    positions = [n for n, array in enumerate(arrays) if array._is_irregular or not backend._reaches(array)]
    if positions and backend.device.is_host:
        sets = overlap.find(arrays, range(len(arrays)))
        return sorted(set(positions).union(*[members for members in sets if not set(members).isdisjoint(positions)]))
    return positions


class Staged:
    """`arrays` holds the given arrays on `backend`: themselves if they are there already, else copies."""

    def __init__(self, arrays: Sequence[Array], backend: Backend, stream: Stream) -> None:
        self.arrays = list(arrays)
        self._originals = arrays
        self._stream = stream
        self._buffers: list[tuple[_Packing, Array]] = []
        if positions := _out_of_reach(arrays, backend):
            refuse_in_capture(
                backend,
                "staging a NumPy or other host array",
                f"Move it first, with ka.adapt({backend.name!r}, ...), and capture work on the result.",
            )
            for packing in _packings(arrays, positions):
                buffer = _upload(packing, backend, stream)
                self._buffers.append((packing, buffer))
                for position, stand_in in packing.stand_ins(buffer, arrays).items():
                    self.arrays[position] = stand_in

    def write_back(self, positions: Iterable[int]) -> None:
        """Wait, and copy these arrays' elements, and no other bytes, to the host arrays that they stand in for."""
        if not self._buffers:
            return
        wanted = set(positions)
        if recording.is_compiling():
            pairs = [(self._originals[n], self.arrays[n]) for n in wanted if self._originals[n] is not self.arrays[n]]
            recording.on_host(_receive, self._buffers[0][1].backend, pairs)
            return
        self._stream.synchronize()
        for packing, buffer in self._buffers:
            written = [n for n in packing.places if n in wanted and self._originals[n].size]
            if written:
                self._download(packing, buffer, written)

    def _download(self, packing: _Packing, buffer: Array, written: Collection[int]) -> None:
        raw: HostArray | None = None
        for position in written:
            target, stand_in = self._originals[position], self.arrays[position]
            host = target._as_numpy()
            if target._is_contiguous() and stand_in._is_contiguous() and not target._is_irregular:
                self._stream.download(host, buffer._allocation, stand_in._address)
                continue
            if raw is None:
                raw = np.empty(buffer.size, np.uint8)
                self._stream.download(raw, buffer._allocation, buffer._address)
            offset, strides = packing.places[position]
            host[...] = np.ndarray(target.shape, stand_in.dtype, raw.data, offset, strides)


def _receive(backend: Backend, pairs: Sequence[tuple[Array, Array]]) -> None:
    backend.synchronize()
    for target, stand_in in pairs:
        target._as_numpy()[...] = stand_in._peek()


def mirror(arrays: Sequence[Array], backend: Backend, stream: Stream) -> list[Array]:
    """Zeroed arrays on `backend` with the same shapes, dtypes and overlap. A contiguous last axis stays so."""
    mirrors: dict[int, Array] = {}
    for packing in _packings(arrays, range(len(arrays))):
        buffer = packing.allocate(backend)
        if buffer.size:
            stream.clear(buffer._allocation, buffer._address, buffer.size)
        mirrors |= packing.stand_ins(buffer, arrays)
    return [mirrors[position] for position in range(len(arrays))]


def arrays_in(tree: Any) -> dict[int, tuple[Any, Array]]:
    """Each leaf that is an array, and a view of it, by the leaf's `id`. An object may hold arrays that ka refuses."""
    found: dict[int, tuple[Any, Array]] = {}
    for leaf in trees.leaves(tree):
        try:
            if id(leaf) not in found and (array := as_array(leaf)) is not None:
                found[id(leaf)] = leaf, array
        except LaunchError:
            if any(leaf is loose for loose in trees.loose_leaves(tree)):
                raise
    return found


def adapt(backend: str | Backend | None, tree: Any) -> Any:
    """The same nested structure, with every array on `backend`. Arrays that overlapped still do.

    Args:
        backend: a backend or its name.
        tree: an array, or tuples, lists, dicts and ordinary objects that hold arrays.
    """
    backend, leaves = backends.backend(backend), arrays_in(tree)
    moved = {key: array for key, (_, array) in leaves.items()}
    stream = backend._queue
    if recording.watching:  # derivatives follow assignments, and only those
        away = [key for key, array in moved.items() if type(array) is Array and not backend._reaches(array)]
        away = [key for key in away if not overlap.overlaps_itself(moved[key])]
        for key, stand_in in zip(away, mirror([moved[key] for key in away], backend, stream)):
            stand_in._assign(moved[key])
            moved[key] = stand_in
    moved = dict(zip(moved, Staged(list(moved.values()), backend, stream).arrays))
    adapted = {key: backend.asarray(array) for key, array in moved.items()}
    return trees.map_leaves(lambda leaf: adapted.get(id(leaf), leaf), tree, rekey=True)

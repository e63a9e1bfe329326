"""Which arrays share bytes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ka.memory import geometry

if TYPE_CHECKING:
    from ka.memory.arrays import Array

Overlaps: TypeAlias = tuple[tuple[int, ...], ...]

_MAX_WORK = 10_000  # the exact question is NP-hard; past this, the answer is yes
_MAX_LISTED = 1 << 20


def shares(a: Array, b: Array) -> bool:
    """Whether two arrays may have a byte in common. Interleaved views, such as two columns, have none."""
    if not a._backend._reaches(b):
        return False
    (low_a, high_a), (low_b, high_b) = a._span(), b._span()
    if max(low_a, low_b) >= min(high_a, high_b):
        return False
    if a._address == b._address:
        return True
    if geometry.are_interleaved(b._address - a._address, *[(x._shape, x._strides, x._dtype.itemsize) for x in (a, b)]):
        return False
    try:
        return bool(np.shares_memory(a._as_numpy(), b._as_numpy(), max_work=_MAX_WORK))  # type: ignore[call-arg, arg-type, unused-ignore]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def find(arrays: Sequence[Array], written: Collection[int]) -> Overlaps:
    """The sets of positions that are linked by shared bytes, where one array of each linked pair is written."""
    blocks = sorted([(array._allocation.address, array._allocation.nbytes, n) for n, array in enumerate(arrays)])
    sets: dict[int, frozenset[int]] = {}
    near: list[int] = []
    reach = 0
    for start, nbytes, position in blocks:
        if start >= reach:
            near = []
        for other in near:
            linked = other in sets.get(position, ())
            if not linked and (position in written or other in written) and shares(arrays[position], arrays[other]):
                joined = frozenset({position, other, *sets.get(position, ()), *sets.get(other, ())})
                sets.update(dict.fromkeys(joined, joined))
        near.append(position)
        if start + nbytes > reach:
            reach = start + nbytes
    return tuple(sorted({tuple(sorted(members)) for members in sets.values()})) if sets else ()


def overlaps_itself(array: Array) -> bool:
    """Whether two elements may share bytes, as those of a broadcast array or of sliding windows do."""
    shape, strides, itemsize = array._shape, array._strides, array._dtype.itemsize
    if geometry.is_nested(shape, strides, itemsize):
        return False
    if array.size > _MAX_LISTED:
        return True
    offsets = sum(np.ix_(*[np.arange(extent) * stride for extent, stride in zip(shape, strides)]))
    return bool(np.diff(np.sort(offsets, axis=None)).min() < itemsize)

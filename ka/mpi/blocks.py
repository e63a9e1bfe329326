"""The geometry of a decomposition: who owns which cells, and whose halo they fall in. Positions count from 0."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ka.memory.arrays import HostArray

Box: TypeAlias = tuple[range, ...]


class SplitAxis(NamedTuple):
    cuts: tuple[int, ...]  # part n owns the positions from cuts[n] to cuts[n + 1]
    halo: int
    periodic: bool

    @property
    def parts(self) -> int:
        return len(self.cuts) - 1

    def owned(self, part: int) -> range:
        return range(self.cuts[part], self.cuts[part + 1])

    def sources(self, part: int) -> Iterator[tuple[int, range, range]]:
        """For each stretch of the part's padded block: its owner, and where it is there and here, halos counted."""
        extent, mine = self.cuts[-1], self.owned(part)
        low, high = mine.start - self.halo, mine.stop + self.halo
        for lap in range(low // extent, (high - 1) // extent + 1) if self.periodic else (0,):
            for owner in range(self.parts):
                theirs = self.owned(owner)
                start, stop = max(low, theirs.start + lap * extent), min(high, theirs.stop + lap * extent)
                if start < stop:
                    there = theirs.start + lap * extent - self.halo
                    yield owner, range(start - there, stop - there), range(start - low, stop - low)

    def inner(self, part: int) -> range:
        """The owned positions that are more than a halo's width from any other part."""
        mine, wraps = self.owned(part), self.periodic and self.parts > 1
        start = min(mine.start + self.halo * (wraps or part > 0), mine.stop)
        return range(start, max(start, mine.stop - self.halo * (wraps or part < self.parts - 1)))


def cut(extent: int, parts: int, group: int) -> tuple[int, ...]:
    """As evenly as can be, between whole workgroups if there are enough."""
    grain = group if -(-extent // group) >= parts else 1
    share, extra = divmod(-(-extent // grain), parts)
    return tuple(min(extent, grain * (n * share + min(n, extra))) for n in range(parts + 1))


def choose_parts(size: int, shape: Sequence[int], halo: Sequence[int], fixed: Sequence[int]) -> tuple[int, ...] | None:
    """The split with the smallest padded block; among equals, the one that cuts the slow axes. 0 in `fixed` is free."""

    def splits(ranks: int, axis: int) -> Iterator[tuple[int, ...]]:
        if axis == len(shape):
            yield from [()] * (ranks == 1)
            return
        for count in [fixed[axis]] if fixed[axis] else range(min(ranks, shape[axis]), 0, -1):
            if ranks % count == 0 and count <= shape[axis]:
                yield from ((count, *rest) for rest in splits(ranks // count, axis + 1))

    def cells(parts: tuple[int, ...]) -> int:
        return math.prod(-(-n // count) + 2 * width * (count > 1) for n, count, width in zip(shape, parts, halo))

    return min(splits(size, 0), key=cells, default=None)


def rank_at(axes: Sequence[SplitAxis], coords: Sequence[int]) -> int:
    return int(np.ravel_multi_index(coords, [axis.parts for axis in axes]))


def halo_pieces(axes: Sequence[SplitAxis], coords: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Box, Box]]:
    """The boxes that make up a block's halo: the owner's coordinates, and the box there and here."""
    owned = tuple(range(axis.halo, axis.halo + len(axis.owned(part))) for axis, part in zip(axes, coords))
    for stretches in itertools.product(*[list(axis.sources(part)) for axis, part in zip(axes, coords)]):
        owner, there, here = zip(*stretches)
        if here != owned:
            yield owner, there, here


def cells_of(boxes: Sequence[Box], ndim: int) -> HostArray:
    """A row of indices for each axis, box after box in C order."""
    rows = [np.indices([len(r) for r in box]).reshape(ndim, -1) + [[r.start] for r in box] for box in boxes]
    return np.concatenate([np.empty((ndim, 0), np.int64), *rows], axis=1)


def around(outer: Box, inner: Box) -> list[Box]:
    """Boxes that cover `outer` but for `inner`, each cell once."""
    if not all(inner):
        return [outer]
    slabs = [
        (*inner[:n], side, *outer[n + 1 :])
        for n, (whole, middle) in enumerate(zip(outer, inner))
        for side in (range(whole.start, middle.start), range(middle.stop, whole.stop))
    ]
    return [slab for slab in slabs if all(slab)]

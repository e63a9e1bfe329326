"""Sets of a buffer's bytes, as strided views have them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple


class Region(NamedTuple):
    """Runs of `run` bytes, the first at `start`. Views of the same bytes in another order have the same region."""

    start: int
    stop: int
    run: int
    axes: tuple[tuple[int, int], ...] = ()  # a stride and a count, the longest stride first


def row(start: int, stop: int) -> Region:
    return Region(start, stop, stop - start)


@functools.lru_cache(4096)
def region_of(offset: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Region:
    if 0 in shape:
        return row(offset, offset)
    start = offset + sum((count - 1) * stride for count, stride in zip(shape, strides) if stride < 0)
    axes = [(1, itemsize)]
    for stride, count in sorted((abs(stride), count) for count, stride in zip(shape, strides) if stride and count > 1):
        inner, inner_count = axes[-1]
        if stride == inner * inner_count:
            axes[-1] = inner, inner_count * count
        else:
            axes.append((stride, count))
    return _strided(start, axes[0][1], axes[:0:-1])


def _strided(start: int, run: int, axes: Sequence[tuple[int, int]]) -> Region:
    return Region(start, start + run + sum(stride * (count - 1) for stride, count in axes), run, tuple(axes))


def _folded(region: Region, period: int, start: int) -> Region:
    """Without the axes that step by whole periods."""
    return _strided(start, region.run, [axis for axis in region.axes if axis[0] % period])


def meets(a: Region, b: Region) -> bool:
    """Whether they may share a byte. A halo's sides are found to miss its interior."""
    if a.stop <= b.start or b.stop <= a.start or not (a.run and b.run):
        return False
    return not (a.axes or b.axes) or _interleaved_meet(a, b)


@functools.lru_cache(4096)
def _interleaved_meet(a: Region, b: Region) -> bool:
    for period, _ in a.axes + b.axes:
        gap = (b.start - a.start) % period
        if _folded(a, period, 0).stop <= gap and _folded(b, period, gap).stop <= period:
            return False
    return True


def contains(a: Region, b: Region) -> bool:
    """Whether every byte of `b` is certainly in `a`."""
    if b.start < a.start or a.stop < b.stop:
        return False
    return not a.axes or a == b or _strided_contains(a, b)


@functools.lru_cache(4096)
def _strided_contains(a: Region, b: Region) -> bool:
    (period, count), *inner = a.axes
    first, start = divmod(b.start - a.start, period)
    last = first + sum(stride // period * (n - 1) for stride, n in b.axes if stride % period == 0)
    return last < count and contains(_strided(0, a.run, inner), _folded(b, period, start))

"""Cuts a launch into tiles for threads, so that as few atomics as possible need a lock."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ka_cpu.binary import AtomicArray, Traits

_TILE_CYCLES = 10_000  # the least work that is worth a tile
_TILES_PER_THREAD = {True: 16, False: 64}  # by whether all items take about as long
_LONG_ROW = 4096  # items. In shorter pieces of rows, the processor cannot fetch ahead
_COPY_BYTES = 64 << 20  # of one array's copies, for all threads


class Footprint(NamedTuple):
    """Of an array that has atomics."""

    elements: int
    nbytes: int
    rings: dict[int, int] = {}  # by axis: a reach that also joins the axis's two ends


class Tiling(NamedTuple):
    phases: list[list[int]]  # each as `structs.PhaseWords`; they run one after another
    flags: int  # of the arrays whose atomics race
    copied: tuple[AtomicArray, ...]  # each thread gets its own


def cut(
    traits: Traits,
    extents: Sequence[int],
    units: Sequence[int],
    threads: int,
    footprints: Sequence[Footprint],
    is_coarse: bool = False,
) -> Tiling:
    """`extents` count what a box counts, and `units` say how many items each of those is.

    A coarse tiling has about one tile for each thread.
    """
    items = math.prod(extents) * math.prod(units)
    wanted = threads if is_coarse else threads * _TILES_PER_THREAD[traits.is_bounded]
    if traits.is_bounded:
        wanted = min(wanted, threads * math.ceil(items * traits.cycles / _TILE_CYCLES / threads))
    order = -1 if traits.lane_axis == 0 and not traits.sees_groups else 1
    reach = dict.fromkeys(range(traits.rank)[::order], 0)  # of the axes that may be cut, outermost first
    for update in traits.updates:
        if not update.flag:
            reach = _joined(reach, update.reach)
    rings = {axis for footprint in footprints for axis in footprint.rings}
    lengths = _lengths(traits, extents, units, reach, rings, wanted, threads)
    flags, copied = 0, []
    for update, footprint in zip(traits.updates, footprints):
        if not update.flag:
            continue
        narrower = _joined(reach, update.reach | footprint.rings)
        tried = _lengths(traits, extents, units, narrower, rings, wanted, threads)
        enough = min(2 * threads, _at_once(extents, lengths, reach))
        # A copy costs about a cycle an element to clear and to merge; a lock, about twenty an update.
        cost = footprint.elements * threads / max(items * update.per_item, 1)
        may_copy = update.reduction and footprint.nbytes * threads <= _COPY_BYTES
        row = traits.lane_axis
        has_short_rows = not traits.sees_groups and tried[row] < min(lengths[row], _LONG_ROW)
        is_cheap = may_copy and cost < (0.1 if has_short_rows else 0.001)
        if _at_once(extents, tried, narrower) >= enough and narrower and not is_cheap:
            reach, lengths = narrower, tried
        elif may_copy and cost < 4:
            copied.append(update)
        else:
            flags |= update.flag
    colours = [
        _colours(extent, length, reach.get(axis, 0)) for axis, (extent, length) in enumerate(zip(extents, lengths))
    ]
    phases = [
        [math.prod(axis[3] for axis in axes), *itertools.chain.from_iterable(axes)]
        for axes in itertools.product(*colours)
    ]
    return Tiling(phases, flags, tuple(copied))


def _joined(reach: dict[int, int], other: dict[int, int]) -> dict[int, int]:
    return {axis: max(distance, other[axis]) for axis, distance in reach.items() if axis in other}


def _colours(extent: int, length: int, reach: int) -> list[list[int]]:
    """Where neighbouring tiles touch the same elements, the even ones run first and the odd ones after."""
    count = -(-extent // length)
    if not reach or count == 1:
        return [[0, length, length, count, extent]]
    return [[odd * length, 2 * length, length, (count + 1 - odd) // 2, extent] for odd in (0, 1)]


def _at_once(extents: Sequence[int], lengths: Sequence[int], reach: dict[int, int]) -> int:
    return math.prod(_colours(extents[axis], lengths[axis], reach[axis])[-1][3] for axis in reach)


def _lengths(
    traits: Traits,
    extents: Sequence[int],
    units: Sequence[int],
    reach: dict[int, int],
    rings: set[int],
    wanted: int,
    threads: int,
) -> list[int]:
    """A tile's length on each axis. Outer axes are cut first, so that rows stay long."""
    lengths, tiles = list(extents), 1
    for axis, distance in reach.items():
        extent, is_row = extents[axis], axis == traits.lane_axis and not traits.sees_groups
        if tiles >= (min(wanted, 4 * threads) if distance or is_row else wanted):
            continue
        pieces = -(-min(wanted, 4 * threads) * 2 // tiles) if distance else -(-wanted // tiles)
        least = -(-distance // units[axis])
        lanes = traits.lanes[extent * tiles < traits.lanes[0] * threads] if is_row else 1
        for count in range(pieces, 0, -1):
            length = max(-(-extent // count), least)
            length = lengths[axis] = min(length + -length % lanes, extent)
            earlier, last = divmod(extent - 1, length)
            # On a ring the last tile touches the first, so it must be odd, and keep the one before it away.
            if not (distance and axis in rings) or (earlier % 2 and last + 1 >= least):
                break
        tiles *= _colours(extent, lengths[axis], distance)[-1][3]
    return lengths

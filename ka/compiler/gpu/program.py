"""A printed kernel, and how a launch maps onto a device's grid. A warm start imports nothing else of this package.

Every kernel is printed twice. The *fast* variant indexes in 32 bits and lacks the checks that `GpuProgram.test`
decides for a whole launch. The *general* variant assumes nothing, and runs when that test fails.

The range's last axis is the grid's x, the one before it y, and all the others share z. A grid too large for
the device is launched in pieces, each told its first group. A constant workgroup is flat on the device, so
no limit on its y or z applies.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, Generic, NamedTuple, TypeVar

from ka.errors import LaunchError
from ka.location import Location

MAX_CHOSEN_ITEMS = 256  # every kernel without a constant workgroup can run this many items a group
MAX_REPEATS = 64
MANY_ITEMS = 1 << 19  # with padding; a quarter of these still fill a large GPU
MAX_GRID_YZ = 65535
MAX_ITEMS_X = 1 << 31
MAX_WORKGROUP_Z = 64
PIECE = struct.Struct("<3qq")  # a piece's first group on x, y and z, and how often each thread repeats
_WAVES = 4  # of resident groups: enough to hide the last, partly filled one
_RESIDENT_GROUPS, _UNIT_LOCAL_BYTES = 8, 224 << 10
_MAX_REPEATS_IN_A_GRID = 4  # groups that run far apart no longer share their halos in the cache
_REMEMBERED = 64

Triple = tuple[int, int, int]
T = TypeVar("T")


class LocalCopies(NamedTuple):
    """Of the arrays that a group adds to in local memory, if they fit. They come last there."""

    arrays: tuple[tuple[int, tuple[int, ...]], ...]  # each one's bytes are a number times the extents in some words
    room: int
    repeats_anyway: bool


class Variant(NamedTuple):
    source: str
    entry: str
    local_bytes: int
    dynamic_local_bytes: int  # the part that the launch must ask for
    interleaved: int  # groups along `coarse_axis` that one group of threads runs at once
    repeats: bool  # it can then go on to further groups, which share the cost of its final reductions
    reports: bool  # it may fault or print
    rows: int = 1  # along `coarse_axis` that a thread takes, in a launch of `MANY_ITEMS`
    copies: LocalCopies | None = None


class ArrayUse(NamedTuple):
    position: int  # in `Kernel.arrays`
    word: int  # of its address
    written: bool


class GpuProgram(NamedTuple):
    name: str
    location: Location | None
    fast: Variant
    general: Variant
    test: str  # these three are as `LaunchTest.source` gives them
    tested_words: tuple[int, ...]  # with all of the axes' words
    tested_scalars: int
    words: int
    workgroup: tuple[int, ...] | None
    arrays: tuple[ArrayUse, ...]
    private_bytes: int
    fastmath: bool
    prints: bool
    spills_block: bool  # the block is too large for a parameter, and goes through a buffer
    shares_buffer: bool  # there are too many arrays for a handle each
    has_collectives: bool = False  # besides the final reductions that passes add

    def variant(self, is_fast: bool) -> Variant:
        return self.fast if is_fast else self.general


class Piece(NamedTuple):
    grid: Triple
    threads: Triple
    arguments: bytes  # as `PIECE`


def with_copies(variant: Variant, block: bytes) -> Variant:
    """As one launch needs it: without the local memory that its copies leave unused."""
    if variant.copies is None:
        return variant
    (arrays, room, repeats_anyway), words = variant.copies, memoryview(block).cast("q")
    needed = sum(size * math.prod(words[word] for word in extents) for size, extents in arrays)
    fits = needed <= room
    nbytes = variant.dynamic_local_bytes - room + needed * fits
    return variant._replace(dynamic_local_bytes=nbytes, repeats=fits or repeats_anyway)


def coarse_axis(rank: int) -> int:
    return max(rank - 2, 0)


def pieces(
    program: GpuProgram, variant: Variant, groups: tuple[int, ...], workgroup: tuple[int, ...], units: int
) -> Iterator[Piece]:
    threads = _folded(workgroup) if program.workgroup is None else (math.prod(workgroup), 1, 1)
    if program.workgroup is None and (math.prod(threads) > MAX_CHOSEN_ITEMS or threads[2] > MAX_WORKGROUP_Z):
        raise LaunchError(f"kernel {program.name} was not compiled for workgroup {workgroup}.", program.location)
    counts, axis = list(groups), coarse_axis(len(groups))
    rows = variant.rows if math.prod(groups) * math.prod(workgroup) >= MANY_ITEMS else 1
    counts[axis] = -(-counts[axis] // (variant.interleaved * rows))
    repeats = 1
    if variant.repeats:
        limit = MAX_REPEATS if len(groups) == 1 else _MAX_REPEATS_IN_A_GRID
        resident = min(_UNIT_LOCAL_BYTES // max(variant.dynamic_local_bytes, 1), _RESIDENT_GROUPS) or 1
        most = max(1, min(math.prod(counts) // (_WAVES * resident * units), limit))
        blocks = -(-counts[axis] // most)
        repeats, counts[axis] = -(-counts[axis] // blocks), blocks
    whole, steps = _folded(tuple(counts)), ((MAX_ITEMS_X - 1) // threads[0], MAX_GRID_YZ, MAX_GRID_YZ)
    for first in product(*(range(0, count, step) for count, step in zip(whole, steps))):
        x, y, z = (min(step, count - start) for count, step, start in zip(whole, steps, first))
        yield Piece((x, y, z), threads, PIECE.pack(*first, repeats))


def _folded(extents: tuple[int, ...]) -> Triple:
    return extents[-1], math.prod(extents[-2:-1]), math.prod(extents[:-2])


def shape_workgroup(shape: tuple[int, ...], items: int, units: int) -> tuple[int, ...]:
    """At most `items` items, in rows long enough to coalesce; fewer if the device would be left idle."""
    while items > 64 and math.prod(shape) < 4 * units * items:
        items //= 2
    *leading, last = shape
    width = last if last <= 64 else 64 if -last % 64 <= -last % 32 + last // 16 else 32
    width = min(width, items)
    sizes: list[int] = []
    room = items // width
    for extent in reversed(leading):
        if len(sizes) == 1:
            room = min(room, MAX_WORKGROUP_Z)
        sizes.insert(0, min(extent, room))
        room //= sizes[0]
    while width < last and 2 * width * math.prod(sizes) <= items:
        width *= 2
    return (*sizes, width)


def default_workgroup(rank: int, items: int = 256) -> tuple[int, ...]:
    items = min(items, 256)
    width = min(items, 32)
    return (items,) if rank == 1 else (*[1] * (rank - 2), items // width, width)


class VariantChooser(Generic[T]):
    """Decides between the variants, and remembers what `prepare(is_fast, groups, workgroup)` made of the answer."""

    def __init__(self, program: GpuProgram) -> None:
        tested = set(program.tested_words)
        self._key = struct.Struct("<" + "".join("q" if word in tested else "8x" for word in range(program.words)))
        self._first_scalar = len(tested) - program.tested_scalars
        self._known: dict[tuple[int, ...], T] = {}
        namespace: dict[str, Any] = {"quotients": quotients}
        exec(program.test, namespace)  # written by `LaunchTest`, from word numbers and integers alone
        self._fits = namespace["fits"]

    def is_fast(self, block: bytes) -> bool:
        key = self._key.unpack(block)
        return bool(self._fits(*key, *key[self._first_scalar :]))

    def neighbours(self, block: bytes) -> tuple[list[int], list[int]]:
        """The least and greatest tested words of blocks that can be launched as this one is."""
        lows, highs = list(self._key.unpack(block)), list(self._key.unpack(block))
        scalars = range(self._first_scalar, len(lows)) if self.is_fast(block) else ()
        for n, (ends, sign) in product(scalars, ((highs, 1), (lows, -1))):
            value, bits = ends[n], 0
            if abs(value) < 1 << 62:
                for more in (16, 8, 4, 2, 1):
                    ends[n] = value + sign * ((1 << bits + more) - 1)
                    bits += more * self._fits(*lows, *highs[self._first_scalar :])
                ends[n] = value + sign * ((1 << bits) - 1)
        return lows, highs

    def find(
        self,
        block: bytes,
        groups: tuple[int, ...],
        workgroup: tuple[int, ...],
        prepare: Callable[[bool, tuple[int, ...], tuple[int, ...]], T],
    ) -> T:
        key = self._key.unpack(block)
        found = self._known.get(key)
        if found is None:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            found = self._known[key] = prepare(self.is_fast(block), groups, workgroup)
        return found


def quotients(low: int, high: int, least_divisor: int, greatest_divisor: int) -> tuple[int, ...]:
    """Numbers whose range holds every floored quotient of two ranges."""
    if least_divisor < 1:
        return low, high, -low, -high, 0
    return low // least_divisor, low // greatest_divisor, high // least_divisor, high // greatest_divisor

"""What `compile` returns: machine code, and all that scheduling it needs.

The code is one function, `int32_t run(block, box, scratch, reports, int64_t flags)`. It runs the part of the range
that `box` gives as a start and a stop for each axis, which count groups if `sees_groups`, else items. `scratch` is
the thread's own memory. On a fault it leaves a record at the start of `scratch` and returns 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ka.abi.block import extent_word, stride_word
from ka.abi.reports import MAX_PAYLOAD
from ka.machine.image import Image

RECORD_BYTES = -(-8 * (1 + MAX_PAYLOAD) // 64) * 64
STREAM_FLAG = 1  # write-only arrays bypass the cache


class ArrayArgument(NamedTuple):
    word: int  # of its address in the block
    ndim: int
    dtype: str  # of its scalars
    is_complex: bool

    @property
    def extent_words(self) -> list[int]:
        return [extent_word(self.word, axis) for axis in range(self.ndim)]

    @property
    def stride_words(self) -> list[int]:
        return [stride_word(self.word, self.ndim, axis) for axis in range(self.ndim)]


class Ring(NamedTuple):
    """Of indices `(id + constant) % period`. If the axis fits in one period, `reach` holds, and its ends meet too."""

    axis: int
    reach: int
    period: int  # 0 if it is in the block
    word: int


class AtomicArray(NamedTuple):
    """An argument that has atomics. They are plain arithmetic unless its `flag` is set."""

    array: ArrayArgument
    flag: int  # 0 if they are always plain
    reduction: str | None  # the kind of every access, if threads may work on copies
    reach: dict[int, int]  # by axis: items further apart than this never touch the same element
    per_item: float  # roughly how many atomics an item does
    rings: tuple[Ring, ...] = ()  # of axes that are not in `reach`


class Traits(NamedTuple):
    rank: int
    sees_groups: bool
    runs_padding: bool
    lane_axis: int
    lanes: tuple[int, int]  # of the widest and the narrowest loop
    cycles: float  # for one item, roughly
    is_bounded: bool  # else loops make `cycles` a guess
    length_words: tuple[int, ...]  # of the block, that the lengths of loops depend on
    scratch_bytes: int
    updates: tuple[AtomicArray, ...]
    streamable: tuple[ArrayArgument, ...]
    unit_words: tuple[int, ...] = ()  # of the block: strides, which choose the transposed code if all are 1
    transposed: Any = None  # the `Traits` of that code

    def of_launch(self, words: Sequence[int]) -> Traits:
        is_transposed = self.transposed and all(words[word] == 1 for word in self.unit_words)
        return self.transposed if is_transposed else self


class CpuBinary(NamedTuple):
    image: Image
    traits: Traits
    ordered: tuple[int, ...] = ()  # the words of the addresses of `Kernel.ordered`

"""The argument block: all that a launch passes to the device, as 8-byte words.

    the loaded kernel's tag
    for each axis:    size, start, step, workgroup, groups
    for each array:   the address of its first element, its `ndim` extents, its `ndim` strides
    for each scalar:  its bytes, at the start of a word

Strides count elements of `Memory.type`. A word is there even if the kernel knows its value.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ka.ir import Kernel, Memory, Value

WORD_BYTES = 8
TAG_WORD = 0  # reports carry this word plus the number of their site
FIRST_AXIS_WORD = 1
SIZE, START, STEP, WORKGROUP, GROUPS, AXIS_WORDS = range(6)  # within an axis, as in `ka.ir.Axis`

_SCALAR_FORMATS = {"uint64": "Q", "float16": "e6x", "float32": "f4x", "float64": "d"}  # the others fit an int64


def axis_word(axis: int, field: int = SIZE) -> int:
    return FIRST_AXIS_WORD + AXIS_WORDS * axis + field


def extent_word(address_word: int, axis: int = 0) -> int:
    return address_word + 1 + axis


def stride_word(address_word: int, ndim: int, axis: int = 0) -> int:
    return extent_word(address_word, ndim + axis)


def array_words(rank: int, ndims: Iterable[int]) -> list[int]:
    """The word of each array's address, and last that of the first scalar."""
    return list(accumulate(ndims, lambda word, ndim: stride_word(word, ndim, ndim), initial=axis_word(rank)))


class BlockLayout(NamedTuple):
    params: dict[Value, int]  # the word of each `Param`
    addresses: dict[Memory, int]
    words: int


def layout(kernel: Kernel) -> BlockLayout:
    from ka.ir import Param

    contents: list[Value | Memory | None] = [None, *(value for axis in kernel.axes for value in axis)]
    for array in kernel.arrays:
        contents += [array, *array.shape[: array.ndim], *array.strides[: array.ndim]]
    contents += kernel.scalars
    words = {content: word for word, content in reversed(list(enumerate(contents)))}
    params: dict[Value, int] = {content: words[content] for content in contents if isinstance(content, Param)}
    return BlockLayout(params, {array: words[array] for array in kernel.arrays}, len(contents))


class BlockFormat(NamedTuple):
    """What packing a kernel's blocks needs, without its IR."""

    struct_format: str
    element_sizes: tuple[int, ...]  # each array's `Memory.stride_bytes`
    scalar_format: str  # of the scalars alone

    @staticmethod
    def of(kernel: Kernel) -> BlockFormat:
        arrays = "".join(f"Q{2 * array.ndim}q" for array in kernel.arrays)
        scalars = "".join(_SCALAR_FORMATS.get(scalar.type.value, "q") for scalar in kernel.scalars)
        sizes = tuple(array.stride_bytes for array in kernel.arrays)
        return BlockFormat(f"<{axis_word(len(kernel.axes))}q{arrays}{scalars}", sizes, f"<{scalars}")

    def pack(
        self,
        tag: int,
        ranges: Sequence[range],
        workgroup: Sequence[int],
        addresses: Iterable[int],
        arrays: Iterable[Any],
        scalars: Iterable[Any],
    ) -> tuple[bytes, tuple[int, ...]]:
        """A block, and its groups on each axis. Each of `arrays` has a `shape`, and `strides` in bytes."""
        words, groups = [tag], []
        for ids, width in zip(ranges, workgroup):
            size = len(ids)
            groups.append(-(-size // width))
            words += (size, ids.start, ids.step, width, groups[-1])
        for address, array, size in zip(addresses, arrays, self.element_sizes):
            words += (address, *array.shape, *[stride // size for stride in array.strides])
        return struct.pack(self.struct_format, *words, *scalars), tuple(groups)

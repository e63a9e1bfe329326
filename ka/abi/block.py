"""The argument block: all that a launch passes to the device, as 8-byte words.

    the routine's tag
    for each axis:    size, start, step, workgroup, groups
    for each array:   the address of its first element, its `ndim` extents, its `ndim` strides
    for each scalar:  its bytes, at the start of a word

Strides count elements of `Memory.type`. A word is there even if the kernel knows its value.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ka.ir import Kernel, Memory, Value

TAG_WORD = 0  # reports carry this word plus the number of their site


class Layout(NamedTuple):
    params: dict[Value, int]  # the word of each `Param`
    addresses: dict[Memory, int]
    words: int


def layout(kernel: Kernel) -> Layout:
    from ka.ir import Param

    contents: list[Value | Memory | None] = [None, *(value for axis in kernel.axes for value in axis)]
    for array in kernel.arrays:
        contents += [array, *array.shape[: array.ndim], *array.strides[: array.ndim]]
    contents += kernel.scalars
    words = {content: word for word, content in reversed(list(enumerate(contents)))}
    params: dict[Value, int] = {content: words[content] for content in contents if isinstance(content, Param)}
    return Layout(params, {array: words[array] for array in kernel.arrays}, len(contents))

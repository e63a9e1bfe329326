"""Work that is packed once and replayed often. Each replay brings `values`: a row of words, which are added to blocks.

A value is the address of a buffer, or a scalar as a block holds it. The buffers come first.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ka.abi.contract import Allocation, Executable, Stream

TARGET, SOURCE, NBYTES = range(3)  # the words of a copy's block. A clear's source is 0


class PackedCommand(NamedTuple):
    """A launch, or else a copy or a clear."""

    code: Executable | None
    block: bytes
    patches: Sequence[tuple[int, int]]  # a word of the block, and the number of the value that is added to it
    buffers: Sequence[int]  # the number of each array's buffer; for a copy, the target's and the source's
    groups: tuple[int, ...] = ()
    workgroup: tuple[int, ...] = ()

    def patched(self, values: bytes) -> array[int]:
        words, given = array("q", self.block), memoryview(values).cast("q")
        for word, number in self.patches:
            words[word] += given[number]
        return words

    def run(self, values: bytes, allocations: Sequence[Allocation], stream: Stream) -> Any:
        """Returns any scratch memory, as `Executable.launch` does."""
        words, used = self.patched(values), [allocations[number] for number in self.buffers]
        if self.code:
            return self.code.launch(words.tobytes(), self.groups, self.workgroup, used, stream)
        if len(used) == 2:
            return stream.copy(used[0], words[TARGET], used[1], words[SOURCE], words[NBYTES])
        return stream.clear(used[0], words[TARGET], words[NBYTES])


def copy_block(to: int, at: int, nbytes: int) -> bytes:
    return array("q", (to, at, nbytes)).tobytes()

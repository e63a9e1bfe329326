"""Plans for launch records. These have passed every check, so the launcher has only to pack and launch them."""

from __future__ import annotations

from collections.abc import Sequence
from operator import not_
from typing import TYPE_CHECKING

from ka.abi import block
from ka.launch.native import offsets
from ka.launch.native import tables as at
from ka.launch.native.nodes import CallPlan, PlanWriter

if TYPE_CHECKING:
    from ka.launch.loading import LoadedKernel


def plan_records(loaded: LoadedKernel, rank: int, ndims: Sequence[int], scalars: int) -> list[CallPlan]:
    """For calls with the workgroup, the ranges, the arrays, the scalars' bytes and a stream's `entry_word`."""
    entry = loaded.native_entry()
    *addresses, first_scalar = block.array_words(rank, ndims)
    words, start = first_scalar + scalars, offsets.of_contents(bytes)

    def plan(entry: tuple[int, int], widths: int) -> CallPlan:
        writer = PlanWriter(rank, words)
        writer.launch_by(loaded, entry, chooses_workgroup=not widths)
        never = 0 if loaded.device.is_host else writer.pin(not_)  # the queue must order work on shared memory
        fields = {at.UNIT_STRIDE: at.EITHER, at.MAY_SHARE: never}
        arrays = [
            {at.NDIM: ndim, at.STRIDE_SHIFT: size.bit_length() - 1, at.DESTINATION: word, at.NUMBER: n}
            | {at.ALIGNMENT: size - 1}
            for n, (ndim, size, word) in enumerate(zip(ndims, loaded.compiled.block.element_sizes, addresses))
        ]
        writer.lists[at.ARGUMENTS] = [
            writer.members([writer.node(at.INTEGER, int, block.axis_word(n, block.WORKGROUP)) for n in range(widths)]),
            writer.members([writer.node(at.RANGE, range, block.axis_word(n), at.EITHER) for n in range(rank)]),
            writer.members([writer.array_node(at.DEVICE, None, fields | own) for own in arrays]),
            writer.bits(bytes, [(first_scalar + n, start + block.WORD_BYTES * n, 0, 0, -1) for n in range(scalars)]),
            writer.node(at.INTEGER, int, words),
        ]
        writer.header[at.POSITIONAL] = len(writer.lists[at.ARGUMENTS])
        return writer.finish()

    return [plan(entry, widths) for widths in (0, rank)] if entry else []

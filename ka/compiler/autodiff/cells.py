"""Gathers the loads of one unchanging cell, so that its adjoint is summed in a register and added to memory once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ka.compiler.analysis.uniformity import Level, Uniformity
from ka.compiler.autodiff.nesting import Nesting
from ka.ir import Memory, Op, Value


class LoadedCell(NamedTuple):
    memory: Memory
    indices: tuple[Value, ...]
    depth: int  # of the block that adds it to memory
    always_loaded: bool  # else its indices may be out of bounds there
    uniform: bool


def find_cells(
    loads: Iterable[Op], nesting: Nesting, uniformity: Uniformity
) -> tuple[dict[Op, LoadedCell], dict[Op, list[LoadedCell]]]:
    """The cell of each load, and the cells that are complete once an op has been reversed."""
    by_address = defaultdict(list)
    for load in loads:
        by_address[load.array, load.args].append(load)
    cell_of, complete_after = {}, defaultdict(list)
    for (memory, indices), group in by_address.items():
        path = nesting.path(group[0])
        known_at = max(map(nesting.depth, indices), default=0)
        uniform = all(uniformity[index] <= Level.GROUP for index in indices)
        # Leave every loop that the address outlasts. A uniform address leaves branches too, for backends can
        # sum a group's shares before the atomic only where the whole group goes.
        depth = nesting.common_depth(group)
        depth = next((n for n in range(known_at, depth) if uniform or path[n].name != "if"), depth)
        cell = LoadedCell(memory, indices, depth, any(nesting.depth(load) == depth for load in group), uniform)
        cell_of.update(dict.fromkeys(group, cell))
        complete_after[path[depth]].append(cell)
    return cell_of, complete_after

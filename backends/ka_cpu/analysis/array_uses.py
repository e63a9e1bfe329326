"""How a kernel uses its arrays, as far as that spares atomics their locks and stores the cache."""

from __future__ import annotations

from ka.compiler.analysis.accesses import Accesses, Reach
from ka.ir import Kernel, Memory, Scope


def group_arrays(kernel: Kernel) -> list[Memory]:
    """The local arrays, but for tables of constants."""
    written = kernel.written()
    return [array for array in kernel.memories(Scope.LOCAL) if array in written or len(array.fill) != array.size]


class ArgumentUses:
    def __init__(self, accesses: Accesses) -> None:
        self.reach: dict[Memory, dict[int, Reach]] = {}  # of each argument that has atomics, by axis
        self.accumulated: dict[Memory, str] = {}  # those touched only by atomics of one kind, with results unused
        self.write_only: list[Memory] = []
        for memory, ops in accesses.by_array.items():
            if memory.scope is not Scope.GLOBAL:
                continue
            kinds, is_alone = accesses.kinds[memory], accesses.is_alone(memory)
            if any(op.name == "atomic" for op in ops):
                self.reach[memory] = {} if "atomic" in kinds else accesses.reach(memory)
            if is_alone and (kind := accesses.reduction(memory)):
                self.accumulated[memory] = kind
            if is_alone and kinds == {"store"}:
                self.write_only.append(memory)

    def distances(self, memory: Memory) -> dict[int, int]:
        """By axis: items further apart than this never meet in the array, whatever the range."""
        return {axis: reach.distance for axis, reach in self.reach[memory].items() if reach.period is None}

"""The work-items of a launch, group by group."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Grid(NamedTuple):
    kernel: str
    ranges: tuple[range, ...]
    workgroup: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(ids) for ids in self.ranges)

    @property
    def groups(self) -> tuple[int, ...]:
        return tuple(-(-size // width) for size, width in zip(self.shape, self.workgroup))

    def items_by_group(self, with_padding: bool) -> Iterator[list[Item]]:
        """The items of each group, in `local_linear_id` order."""
        shape = self.shape
        for group in _indices(self.groups):
            items = []
            for rank, local in enumerate(_indices(self.workgroup)):
                position = tuple([g * width + i for g, width, i in zip(group, self.workgroup, local)])
                in_range = all(p < size for p, size in zip(position, shape))
                if in_range or with_padding:
                    items.append(Item(self, group, local, position, rank, in_range))
            yield items


class Item(NamedTuple):
    grid: Grid
    group: tuple[int, ...]
    local: tuple[int, ...]
    position: tuple[int, ...]
    rank: int  # its `local_linear_id`
    in_range: bool

    @property
    def global_id(self) -> tuple[int, ...]:
        return tuple([ids.start + p * ids.step for ids, p in zip(self.grid.ranges, self.position)])

    @property
    def name(self) -> str:
        return f"work-item {shown(self.global_id)}"

    @property
    def where(self) -> str:
        return f"{self.name} of kernel {self.grid.kernel}"


def shown(numbers: Sequence[int]) -> str:
    return str(int(numbers[0]) if len(numbers) == 1 else tuple(map(int, numbers)))


def _indices(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, shape))

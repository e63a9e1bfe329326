"""An iteration space cut into workgroups."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from ndrange.axes import RangeLike, WorkgroupLike, as_ranges, as_workgroup


class NDRange:
    """A range of indices on each axis, covered by equal workgroups. The last axis is the fastest.

    Args:
        ndrange: an int, a `range`, or a tuple with one of those for each axis.
        workgroup: a group's extents, as an int or a tuple, which is padded with 1 on the left.
    """

    __slots__ = ("_ranges", "_workgroup")

    def __init__(self, ndrange: RangeLike | NDRange, workgroup: WorkgroupLike) -> None:
        self._ranges: tuple[range, ...] = ndrange.ranges if isinstance(ndrange, NDRange) else as_ranges(ndrange)
        self._workgroup = as_workgroup(workgroup, len(self._ranges))

    @property
    def ranges(self) -> tuple[range, ...]:
        """The indices on each axis."""
        return self._ranges

    @property
    def workgroup(self) -> tuple[int, ...]:
        """A group's extent on each axis."""
        return self._workgroup

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of indices on each axis, without padding."""
        return tuple(map(len, self._ranges))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._ranges)

    @property
    def size(self) -> int:
        """The number of items, without padding."""
        return math.prod(self.shape)

    @property
    def groups(self) -> tuple[int, ...]:
        """The number of groups on each axis."""
        return tuple(-(-extent // width) for extent, width in zip(self.shape, self._workgroup))

    @property
    def is_partial(self) -> bool:
        """Whether some group has padding items."""
        return self.size > 0 and any(extent % width for extent, width in zip(self.shape, self._workgroup))

    def expand(self, group: int | Sequence[int], local: int | Sequence[int]) -> Any:
        """The global index of an item of a group, or None if that item is padding.

        The index is a tuple, unless the range has one axis and both arguments are ints.

        Args:
            group: the group's index on each axis, or its position in C order.
            local: the item's index within the group, in either form.
        """
        places = zip(_coordinates("group", group, self.groups), _coordinates("item", local, self._workgroup))
        positions = [g * width + item for (g, item), width in zip(places, self._workgroup)]
        if any(position >= extent for position, extent in zip(positions, self.shape)):
            return None
        index = tuple(span[position] for span, position in zip(self._ranges, positions))
        return index if self.ndim > 1 or isinstance(group, Sequence) or isinstance(local, Sequence) else index[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NDRange) and (self._ranges, self._workgroup) == (other._ranges, other._workgroup)

    def __hash__(self) -> int:
        return hash((self._ranges, self._workgroup))

    def __reduce__(self) -> tuple[Any, ...]:
        return NDRange, (self._ranges, self._workgroup)

    def __repr__(self) -> str:
        axes = tuple(len(span) if (span.start, span.step) == (0, 1) else span for span in self._ranges)
        return f"NDRange({axes}, {self._workgroup})"


def _coordinates(what: str, place: int | Sequence[int], extents: tuple[int, ...]) -> list[int]:
    if isinstance(place, Sequence):
        coordinates = [operator.index(coordinate) for coordinate in place]
        if len(place) == len(extents) and all(0 <= c < extent for c, extent in zip(coordinates, extents)):
            return coordinates
    elif 0 <= (rest := operator.index(place)) < math.prod(extents):
        coordinates = []
        for extent in reversed(extents):
            rest, coordinate = divmod(rest, extent)
            coordinates.append(coordinate)
        return coordinates[::-1]
    raise IndexError(f"there is no {what} {place} among {extents}.")

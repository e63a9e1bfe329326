"""From the short ways to write a range or a workgroup to one entry an axis."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

RangeLike: TypeAlias = SupportsIndex | range | Sequence[SupportsIndex | range]
"""The ways to write a range: an int, a `range`, or one of those for each axis."""
WorkgroupLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
"""The ways to write a workgroup: an int, or one for each axis."""

MAX_RANK = 8
"""The most axes that a range may have."""
_LIMIT = 1 << 63


def as_ranges(ndrange: RangeLike) -> tuple[range, ...]:
    """One `range` for each axis. Every index, and the number of items, must fit a signed 64-bit integer.

    Args:
        ndrange: an int, a `range`, or a tuple with one of those for each axis.
    """
    if type(ndrange) is int and 0 <= ndrange < _LIMIT:
        return (range(ndrange),)
    axes = ndrange if isinstance(ndrange, tuple | list) else (ndrange,)
    if not 1 <= len(axes) <= MAX_RANK:
        raise ValueError(f"ndrange has {len(axes)} axes, but must have 1 to {MAX_RANK}.")
    ranges = tuple([_axis(axis) for axis in axes])
    total = 1
    for span in ranges:
        total *= len(span)
    if total >= _LIMIT:
        raise ValueError(f"ndrange has {total} items, which is more than a 64-bit integer can count.")
    return ranges


def _axis(axis: Any) -> range:
    if type(axis) is not range:
        extent = _integer(axis, "ndrange must be an int, a range or a tuple of these")
        if extent < 0:
            raise ValueError(f"ndrange has the negative extent {extent}. Use 0 for an empty range.")
        axis = range(extent)
    span: range = axis
    fits = -_LIMIT <= span.start < _LIMIT and -_LIMIT <= span.step < _LIMIT
    if not fits or (span and not (-_LIMIT <= span[-1] < _LIMIT and (span[-1] - span.start) // span.step < _LIMIT - 1)):
        raise ValueError(f"the ndrange axis {span} does not fit 64-bit integers.")
    return span


def as_workgroup(workgroup: WorkgroupLike, rank: int | None = None) -> tuple[int, ...]:
    """A workgroup as a tuple of positive ints.

    Args:
        workgroup: an int or a tuple of ints.
        rank: the number of axes, to which the tuple is padded with 1 on the left.
    """
    given = workgroup if isinstance(workgroup, tuple | list) else (workgroup,)
    sizes = tuple([_integer(size, "workgroup must be an int or a tuple of ints") for size in given])
    if not sizes or min(sizes) < 1:
        raise ValueError(f"workgroup {workgroup} must have at least one item on every axis.")
    if rank is None:
        return sizes
    if len(sizes) > rank:
        raise ValueError(f"workgroup {sizes} has {len(sizes)} axes, but the range has only {rank}.")
    return (1,) * (rank - len(sizes)) + sizes


def _integer(value: Any, rule: str) -> int:
    if type(value) is not bool:
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{rule}, but has the {type(value).__name__} {value!r}.")

"""The distinct values of an array, in ascending order. As in the Array API, every NaN is distinct."""

from __future__ import annotations

from typing import Any, NamedTuple

from ka.array import cumulative, elementwise, manipulation, selection, sorting
from ka.array.operands import BOOL, INDEX, array_of
from ka.memory.arrays import Array


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def _firsts(ordered: Array) -> Array:
    """Marks the first of each run of equal elements."""
    is_first = ordered.backend.ones(ordered.shape, BOOL)
    elementwise.not_equal(ordered[1:], ordered[:-1], out=is_first[1:])
    return is_first


def unique_values(x: Any, /) -> Array:
    """The distinct values."""
    ordered: Array = sorting.sort(x, None)
    return ordered[_firsts(ordered)]


def unique_all(x: Any, /) -> UniqueAll:
    """The distinct values, where each first occurs, which of them each element is, and how often each occurs."""
    x = array_of(x)
    order = sorting.argsort(x, None)
    ordered = selection.flat(x)[order]
    is_first = _firsts(ordered)
    starts, inverse = selection.flatnonzero(is_first), x.backend.empty(x.size, INDEX)
    inverse[order] = cumulative.cumulative_sum(is_first) - 1
    counts = manipulation.diff(starts, append=x.size)
    return UniqueAll(ordered[starts], order[starts], inverse.reshape(x.shape), counts)


def unique_counts(x: Any, /) -> UniqueCounts:
    """The distinct values, and how often each occurs."""
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Any, /) -> UniqueInverse:
    """The distinct values, and which of them each element is."""
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)

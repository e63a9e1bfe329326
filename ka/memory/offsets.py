"""`ka.offset`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from ka.errors import LaunchError
from ka.memory.interop.foreign import as_argument
from ka.wrappers import Offset, without_origin


def offset(array: Any, origin: int | Sequence[int]) -> Offset:
    """An array as a kernel argument whose indices start at `origin`, as for a field with halos.

    Nothing is copied. A negative index is an ordinary position in such an array, and never counts from the end.

    Args:
        array: any array that a kernel takes.
        origin: the index of its first element, as one int for each axis or one for all.
    """
    array = without_origin(array)
    wrapped = as_argument(array)
    if wrapped is None:
        raise LaunchError(f"ka.offset takes an array, not a {type(array).__name__}.")
    given: Any = origin if hasattr(origin, "__len__") else (origin,) * wrapped.ndim
    try:
        starts = tuple([operator.index(start) for start in given])
    except TypeError:
        raise LaunchError(f"the origin of ka.offset must be an int or a tuple of ints, not {origin!r}.") from None
    if len(starts) != wrapped.ndim:
        raise LaunchError(f"the origin {starts} does not suit an array of shape {wrapped.shape}. Give one int an axis.")
    if any(abs(start) >= 1 << 62 for start in starts):
        raise LaunchError(f"the origin {starts} is too far from 0 for 64-bit indices.")
    return Offset(array, starts)

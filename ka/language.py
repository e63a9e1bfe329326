"""The functions that mean something only inside a kernel.

The compiler recognises them and never calls them. Under the debug backend they run, and hand over to the
work-item that the thread is running.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from ka.errors import Error

_T = TypeVar("_T")
running = threading.local()  # the debug backend sets `item`, which has a method for each function here
on_stop_gradient: Callable[[Any], Any] | None = None  # set by `ka.ad`, without which nothing has a derivative


def _ask(name: str, *args: Any) -> Any:
    item = getattr(running, "item", None)
    if item is None:
        raise Error(f"ka.{name} works only inside a kernel. Decorate the function with @ka.kernel and launch it.")
    return getattr(item, name)(*args)


def global_id(axis: int | None = None) -> Any:
    """The item's index, with the range's offset and step: an int in a 1-D range or for one `axis`, else a tuple."""
    return _ask("global_id", axis)


def local_id(axis: int | None = None) -> Any:
    """The item's index within its workgroup, shaped like `global_id`."""
    return _ask("local_id", axis)


def group_id(axis: int | None = None) -> Any:
    """The workgroup's index, shaped like `global_id`."""
    return _ask("group_id", axis)


def global_size(axis: int | None = None) -> Any:
    """The range's extents, without padding, shaped like `global_id`."""
    return _ask("global_size", axis)


def group_size(axis: int | None = None) -> Any:
    """The workgroup's extents, shaped like `global_id`: compile-time constants."""
    return _ask("group_size", axis)


def num_groups(axis: int | None = None) -> Any:
    """The number of workgroups, shaped like `global_id`."""
    return _ask("num_groups", axis)


def global_linear_id() -> Any:
    """The item's C-order position in the range, from 0 and ignoring padding."""
    return _ask("global_linear_id")


def local_linear_id() -> Any:
    """The item's C-order position in its workgroup."""
    return _ask("local_linear_id")


def group_linear_id() -> Any:
    """The workgroup's C-order position."""
    return _ask("group_linear_id")


def in_range() -> Any:
    """False for a padding item of a partial workgroup."""
    return _ask("in_range")


def local_array(shape: Any, dtype: Any, fill: Any = 0) -> Any:
    """An array that the workgroup shares, filled once when the group starts unless `fill` is None."""
    return _ask("local_array", shape, dtype, fill)


def private_array(shape: Any, dtype: Any, fill: Any = 0) -> Any:
    """An array of the item's own, filled here unless `fill` is None."""
    return _ask("private_array", shape, dtype, fill)


def barrier() -> None:
    """Wait for the whole workgroup, and see what it has written."""
    _ask("barrier")


def group_sum(x: Any, width: int | None = None) -> Any:
    """The sum of `x` over the active items of the workgroup, or of this item's run of `width` items."""
    return _ask("group_sum", x, width)


def group_min(x: Any, width: int | None = None) -> Any:
    """The least of `x` over the active items of the workgroup, or of this item's run of `width` items."""
    return _ask("group_min", x, width)


def group_max(x: Any, width: int | None = None) -> Any:
    """The greatest of `x` over the active items of the workgroup, or of this item's run of `width` items."""
    return _ask("group_max", x, width)


def group_reduce(op: Callable[[Any, Any], Any], x: Any, width: int | None = None) -> Any:
    """The `x` of the active items of the workgroup or the run, combined in order by the associative `op`."""
    return _ask("group_reduce", op, x, width)


def group_scan(x: Any, op: Callable[[Any, Any], Any] | None = None, width: int | None = None) -> Any:
    """The sum of `x`, or its combination by `op`, over the active items up to and including this one.

    The order is that of `local_linear_id`. With a `width`, each run of that many items starts afresh.
    """
    return _ask("group_scan", x, op, width)


def group_broadcast(x: Any, lane: Any = None, width: int | None = None, *, item: Any = None) -> Any:
    """The `x` of the item at position `lane` of the workgroup, or of this item's run of `width` items.

    `item` is another name for `lane`.
    """
    return _ask("group_broadcast", x, item if lane is None else lane, width)


def atomic_add(a: Any, index: Any, v: Any) -> Any:
    """Add `v` to `a[index]` in one step, and return the old value."""
    return _ask("atomic_add", a, index, v)


def atomic_sub(a: Any, index: Any, v: Any) -> Any:
    """Subtract `v` from `a[index]` in one step, and return the old value."""
    return _ask("atomic_sub", a, index, v)


def atomic_min(a: Any, index: Any, v: Any) -> Any:
    """Lower `a[index]` to `v` in one step, and return the old value."""
    return _ask("atomic_min", a, index, v)


def atomic_max(a: Any, index: Any, v: Any) -> Any:
    """Raise `a[index]` to `v` in one step, and return the old value."""
    return _ask("atomic_max", a, index, v)


def atomic_and(a: Any, index: Any, v: Any) -> Any:
    """Do `a[index] &= v` in one step, and return the old value."""
    return _ask("atomic_and", a, index, v)


def atomic_or(a: Any, index: Any, v: Any) -> Any:
    """Do `a[index] |= v` in one step, and return the old value."""
    return _ask("atomic_or", a, index, v)


def atomic_xor(a: Any, index: Any, v: Any) -> Any:
    """Do `a[index] ^= v` in one step, and return the old value."""
    return _ask("atomic_xor", a, index, v)


def atomic_exchange(a: Any, index: Any, v: Any) -> Any:
    """Store `v` in `a[index]` in one step, and return the old value."""
    return _ask("atomic_exchange", a, index, v)


def atomic_cas(a: Any, index: Any, expected: Any, v: Any) -> Any:
    """Store `v` in `a[index]` if it holds the bits of `expected`, in one step, and return the old value."""
    return _ask("atomic_cas", a, index, expected, v)


def unroll(sequence: Iterable[_T]) -> Iterable[_T]:
    """Mark a loop to be unrolled at compile time, which makes its counter a constant."""
    return sequence


def stop_gradient(x: _T) -> _T:
    """`x`, with no derivative. On the host, a differentiated array or float gives a plain copy."""
    return cast("_T", on_stop_gradient(x)) if on_stop_gradient else x

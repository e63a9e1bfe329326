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
    """The item's index in the launch's range, with the range's offset and step.

    It is an int if the range has one axis or `axis` is given, and otherwise a tuple with one int for each axis.

    Args:
        axis: the one axis that is wanted, as a constant.
    """
    return _ask("global_id", axis)


def local_id(axis: int | None = None) -> Any:
    """The item's index within its workgroup, shaped like `global_id`.

    Args:
        axis: the one axis that is wanted, as a constant.
    """
    return _ask("local_id", axis)


def group_id(axis: int | None = None) -> Any:
    """The workgroup's index, shaped like `global_id`.

    Args:
        axis: the one axis that is wanted, as a constant.
    """
    return _ask("group_id", axis)


def global_size(axis: int | None = None) -> Any:
    """The range's extents, without padding, shaped like `global_id`.

    Args:
        axis: the one axis that is wanted, as a constant.
    """
    return _ask("global_size", axis)


def group_size(axis: int | None = None) -> Any:
    """The workgroup's extents, shaped like `global_id`: compile-time constants.

    Args:
        axis: the one axis that is wanted, as a constant.
    """
    return _ask("group_size", axis)


def num_groups(axis: int | None = None) -> Any:
    """The number of workgroups, shaped like `global_id`.

    Args:
        axis: the one axis that is wanted, as a constant.
    """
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
    """An array that all the items of a workgroup share. CUDA calls it shared memory.

    Call `ka.barrier()` between one item's write and another's read.

    Args:
        shape: an int or a tuple of ints. Another shape compiles the kernel again.
        dtype: a NumPy dtype, such as an argument's `x.dtype`.
        fill: what each element holds when the group starts. None leaves the array unfilled.
    """
    return _ask("local_array", shape, dtype, fill)


def private_array(shape: Any, dtype: Any, fill: Any = 0) -> Any:
    """A scratch array that only this item sees.

    Args:
        shape: an int or a tuple of ints. Another shape compiles the kernel again.
        dtype: a NumPy dtype, such as an argument's `x.dtype`.
        fill: what each element is set to whenever this line runs. None leaves the array unfilled.
    """
    return _ask("private_array", shape, dtype, fill)


def barrier() -> None:
    """Wait until every item of the workgroup is here, and then see what they have written.

    The whole group must reach the same call, so it cannot stand under a condition that differs between items.
    """
    _ask("barrier")


def group_sum(x: Any, width: int | None = None) -> Any:
    """The sum of `x` over the workgroup's active items. The whole group must call it, and each item gets the sum.

    Args:
        x: this item's number or small array, or a tuple or record of them.
        width: a constant power of two. With it, each run of that many items is treated apart from the others.
    """
    return _ask("group_sum", x, width)


def group_min(x: Any, width: int | None = None) -> Any:
    """The least `x` of the workgroup's active items. The whole group must call it, and each item gets the result.

    Args:
        x: this item's number or small array, or a tuple or record of them.
        width: a constant power of two. With it, each run of that many items is treated apart from the others.
    """
    return _ask("group_min", x, width)


def group_max(x: Any, width: int | None = None) -> Any:
    """The greatest `x` of the workgroup's active items. The whole group must call it, and each item gets the result.

    Args:
        x: this item's number or small array, or a tuple or record of them.
        width: a constant power of two. With it, each run of that many items is treated apart from the others.
    """
    return _ask("group_max", x, width)


def group_reduce(op: Callable[[Any, Any], Any], x: Any, width: int | None = None) -> Any:
    """The `x` of the workgroup's active items, combined in the order of `local_linear_id`.

    Args:
        op: a function `op(earlier, later)`. It must be associative, but need not commute.
        x: this item's number or small array, or a tuple or record of them.
        width: a constant power of two. With it, each run of that many items is treated apart from the others.
    """
    return _ask("group_reduce", op, x, width)


def group_scan(x: Any, op: Callable[[Any, Any], Any] | None = None, width: int | None = None) -> Any:
    """The running sum of `x` over the active items up to and including this one, in `local_linear_id` order.

    Args:
        x: this item's number or small array, or a tuple or record of them.
        op: an associative function `op(earlier, later)` to use in place of the sum.
        width: a constant power of two. With it, each run of that many items is treated apart from the others.
    """
    return _ask("group_scan", x, op, width)


def group_broadcast(x: Any, lane: Any = None, width: int | None = None, *, item: Any = None) -> Any:
    """The `x` of another item of the workgroup. The whole group must call it.

    Args:
        x: this item's number or small array, or a tuple or record of them.
        lane: the position of the item to read, which must be active. It may differ between items.
        width: a constant power of two. With it, `lane` counts from the start of this item's run of that many items.
        item: another name for `lane`.
    """
    return _ask("group_broadcast", x, item if lane is None else lane, width)


def atomic_add(a: Any, index: Any, v: Any) -> Any:
    """Add `v` to `a[index]` in one step, and return the old value.

    Args:
        a: an array argument or a local array.
        index: an int, or a tuple with one for each axis.
        v: a number, or a small array that acts on each element in turn.
    """
    return _ask("atomic_add", a, index, v)


def atomic_sub(a: Any, index: Any, v: Any) -> Any:
    """Subtract `v` from `a[index]` in one step, and return the old value.

    Args:
        a: an array argument or a local array.
        index: an int, or a tuple with one for each axis.
        v: a number, or a small array that acts on each element in turn.
    """
    return _ask("atomic_sub", a, index, v)


def atomic_min(a: Any, index: Any, v: Any) -> Any:
    """Lower `a[index]` to `v` in one step, and return the old value.

    Args:
        a: an array argument or a local array.
        index: an int, or a tuple with one for each axis.
        v: a number, or a small array that acts on each element in turn.
    """
    return _ask("atomic_min", a, index, v)


def atomic_max(a: Any, index: Any, v: Any) -> Any:
    """Raise `a[index]` to `v` in one step, and return the old value.

    Args:
        a: an array argument or a local array.
        index: an int, or a tuple with one for each axis.
        v: a number, or a small array that acts on each element in turn.
    """
    return _ask("atomic_max", a, index, v)


def atomic_and(a: Any, index: Any, v: Any) -> Any:
    """Do `a[index] &= v` in one step, and return the old value.

    Args:
        a: an array argument or a local array.
        index: an int, or a tuple with one for each axis.
        v: a number, or a small array that acts on each element in turn.
    """
    return _ask("atomic_and", a, index, v)


def atomic_or(a: Any, index: Any, v: Any) -> Any:
    """Do `a[index] |= v` in one step, and return the old value.

    Args:
        a: an array argument or a local array.
        index: an int, or a tuple with one for each axis.
        v: a number, or a small array that acts on each element in turn.
    """
    return _ask("atomic_or", a, index, v)


def atomic_xor(a: Any, index: Any, v: Any) -> Any:
    """Do `a[index] ^= v` in one step, and return the old value.

    Args:
        a: an array argument or a local array.
        index: an int, or a tuple with one for each axis.
        v: a number, or a small array that acts on each element in turn.
    """
    return _ask("atomic_xor", a, index, v)


def atomic_exchange(a: Any, index: Any, v: Any) -> Any:
    """Store `v` in `a[index]` in one step, and return the old value.

    Args:
        a: an array argument or a local array.
        index: an int, or a tuple with one for each axis.
        v: a number, or a small array that acts on each element in turn.
    """
    return _ask("atomic_exchange", a, index, v)


def atomic_cas(a: Any, index: Any, expected: Any, v: Any) -> Any:
    """Store `v` in `a[index]` if it holds the bits of `expected`, in one step, and return the old value.

    Args:
        a: an array argument or a local array.
        index: an int, or a tuple with one for each axis.
        expected: the value that the element must hold for the store to happen.
        v: the new value.
    """
    return _ask("atomic_cas", a, index, expected, v)


def unroll(sequence: Iterable[_T]) -> Iterable[_T]:
    """Mark a loop to be unrolled at compile time, which makes its counter a constant.

    Args:
        sequence: what the loop runs over, such as `range(3)`. Its length must be known at compile time.
    """
    return sequence


def stop_gradient(x: _T) -> _T:
    """`x`, with no derivative. On the host, a differentiated array or float gives a plain copy.

    Args:
        x: a number, an array, or a tuple or record of them.
    """
    return cast("_T", on_stop_gradient(x)) if on_stop_gradient else x

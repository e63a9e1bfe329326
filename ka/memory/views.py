"""What the layers above may ask of arrays and backends, and users may not."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from ka.abi.contract import Allocation
from ka.device.queues import Queue
from ka.memory import geometry
from ka.memory.arrays import Array
from ka.memory.backends import Backend
from ka.memory.geometry import Ints
from ka.memory.interop.foreign import Borrowed

if TYPE_CHECKING:
    from ka.memory.streams import Stream

address_of: Callable[[Array], int] = attrgetter("_address")
allocation_of: Callable[[Array], Allocation] = attrgetter("_allocation")
is_writable: Callable[[Array], bool] = attrgetter("_writable")
layout_of: Callable[[Array], tuple[Ints, Ints, np.dtype[Any], Backend]]
layout_of = attrgetter("_shape", "_strides", "_dtype", "_backend")
backend_of: Callable[[Queue], Backend] = attrgetter("owner.face")
queue_behind: Callable[[Stream], Queue] = attrgetter("_queue")
place_of: Callable[[Array], tuple[Any, ...]]  # equal for the same view of the same memory, which it does not hold
place_of = attrgetter("_allocation.stamp", "_allocation.shared", "_address", "_shape", "_strides")
default_queue: Callable[[Backend], Queue] = attrgetter("_default")
current_queue: Callable[[Backend], Queue] = attrgetter("_queue")

array_at = Array._at
borrowed_at = Borrowed._at
view_of = Array._view
span_of = Array._span
is_contiguous = Array._is_contiguous
as_numpy = Array._as_numpy
assign_to = Array._assign
peek = Array._peek
reaches = Backend._reaches


def is_unaligned(array: Array) -> bool:
    return geometry.is_unaligned(array._address, array._shape, array._strides, array._dtype)


def make_read_only(array: Array) -> None:
    array._writable = False

"""What the layers above may ask of arrays and backends, and users may not."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter

from ka.abi.contract import Allocation
from ka.device.queues import Queue
from ka.memory.arrays import Array
from ka.memory.backends import Backend

address_of: Callable[[Array], int] = attrgetter("_address")
allocation_of: Callable[[Array], Allocation] = attrgetter("_allocation")
is_writable: Callable[[Array], bool] = attrgetter("_writable")
default_queue: Callable[[Backend], Queue] = attrgetter("_default")
current_queue: Callable[[Backend], Queue] = attrgetter("_queue")

array_at = Array._at
view_of = Array._view
span_of = Array._span
is_contiguous = Array._is_contiguous
as_numpy = Array._as_numpy
assign_to = Array._assign
peek = Array._peek
reaches = Backend._reaches

"""Memory that a derivative needs beside the user's."""

from __future__ import annotations

from typing import Any

from ka.device.queues import Queue
from ka.memory.arrays import Array
from ka.memory.views import address_of, allocation_of, backend_of


def zeros(queue: Queue, shape: tuple[int, ...], dtype: Any) -> Array:
    array = backend_of(queue).empty(shape, dtype)
    if array.size:
        queue.clear(allocation_of(array), address_of(array), array.nbytes)
    return array

"""Arrays as text, in NumPy's form."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ka.device import recording
from ka.memory import transfers

if TYPE_CHECKING:
    from ka.memory.arrays import Array, HostArray

_READ_WHOLE_BYTES = 1 << 20


def as_str(array: Array) -> str:
    return _values(array) if array.shape else str(transfers.read(array))


def as_repr(array: Array) -> str:
    """Debuggers and error messages call this at any time, so no recorder may refuse it or learn of it."""
    if recording.deferred_on() or (recording.is_compiling() and not array.backend.device.runs_python):
        values = "<being recorded>"
    else:
        with recording.under(None):
            values = _values(array, separator=", ", prefix="ka.Array(")
    return f"ka.Array({values}, shape={array.shape}, dtype={array.dtype}, backend={array.backend.name!r})"


def _values(array: Array, **style: Any) -> str:
    options = np.get_printoptions()
    if array.backend.device.is_host or array.nbytes <= _READ_WHOLE_BYTES or array.size <= options["threshold"]:
        return np.array2string(transfers.read(array), **style)
    return np.array2string(_corners(array, options["edgeitems"]), threshold=0, **style)


def _corners(array: Array, edge: int) -> HostArray:
    """The elements that NumPy's summary shows, with one more on each long axis for it to leave out."""
    for axis, extent in enumerate(array.shape):
        if extent > 2 * edge + 1:
            ends = (array[(*[slice(None)] * axis, end)] for end in (slice(edge + 1), slice(extent - edge, None)))
            return np.concatenate([_corners(end, edge) for end in ends], axis)
    return transfers.read(array)

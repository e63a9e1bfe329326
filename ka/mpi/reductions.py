"""All-reduce. The sum is the one linear operation, and its own transpose; the rest are built on it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from ka.ad.launches import raising_for_user
from ka.ad.tracing import external
from ka.ad.tracing.tracer import is_differentiated, numbers
from ka.device.recording import is_compiling, on_host
from ka.dtypes import NumPyNumber, is_half
from ka.errors import LaunchError
from ka.memory.arrays import Array
from ka.memory.backends import backend
from ka.memory.interop.foreign import as_array
from ka.memory.views import peek
from ka.mpi.channel import Channel, channel_of, wait
from ka.program.stand_ins import NumPyStandIn, as_numpy_result
from ka.tracked import RuntimeNumber, at_run_time, example

_PIECE = 1 << 26  # elements. Open MPI counts them, and at times their bytes, in 32 bits


class _Sum(NamedTuple):
    peers: Channel

    @property
    def transposed(self) -> _Sum:
        return self

    def start(self, source: Array, modes: str, activity: int) -> external.Finish:
        comm = self.peers.comm
        values = np.array(peek(source), np.float32 if is_half(source.dtype) else None, order="C")
        self.peers.post(f"summing {source.dtype} of shape {source.shape}", modes, 0, {}, {})()
        union = np.array(activity)
        pieces = [values.reshape(-1)[start : start + _PIECE] for start in range(0, values.size, _PIECE)]
        requests = [comm.Iallreduce(MPI.IN_PLACE, piece, MPI.SUM) for piece in pieces]
        wait([*requests, comm.Iallreduce(MPI.IN_PLACE, union, MPI.BOR)] if modes else requests)
        result = external.Received(source.backend.asarray(values, source.dtype, copy=True), int(union))
        return lambda: result


def _as_array(value: Any) -> Array:
    if isinstance(example(value), int | float | complex | NumPyNumber | np.bool_):
        return backend("cpu").asarray(value)
    array = as_array(value)
    if array is None:
        raise LaunchError(f"all_reduce takes a number or an array, not a {type(value).__name__}.")
    return array.backend.asarray(array)


def _in_form_of(value: Any, result: Array) -> Any:
    if isinstance(value, np.ndarray | NumPyStandIn) and not is_differentiated(result):
        return as_numpy_result(result) if is_compiling() else result.numpy()
    if as_array(value) is not None or (result.dtype.kind == "c" and is_differentiated(result)):
        return result
    number = numbers(result)[()]
    is_numpy = isinstance(example(value), np.generic)
    if isinstance(number, RuntimeNumber):
        return at_run_time(result.dtype.type, number) if is_numpy else number
    return number.item() if isinstance(number, np.generic) and not is_numpy else number


def summed(channel: Channel, value: Any) -> Any:
    array = _as_array(value)
    counted = array.astype(np.int64) if array.dtype.kind == "b" else array
    return _in_form_of(value, external.start(_Sum(channel), counted)().array)


@raising_for_user
def all_reduce(value: Any, op: str = "sum", comm: Any = None) -> Any:
    """Combine a number, or each element of an array, over the ranks. It is differentiable.

    A number or a NumPy array comes back as such, and another array as a `ka.Array`. A Python int is summed as an int64.

    Args:
        value: this rank's number or array. Every rank must give the same shape and dtype.
        op: "sum", "min" or "max".
        comm: the mpi4py communicator. The default has all the ranks.
    """
    if op not in ("sum", "min", "max"):
        raise LaunchError(f"op must be 'sum', 'min' or 'max', not {op!r}.")
    channel = channel_of(comm)
    if op == "sum":
        return summed(channel, value)
    array = _as_array(value)
    on_host(lambda: channel.post(f"taking a {op}", "", 0, {}, {})())
    rows = array.backend.zeros((channel.size, *array.shape), array.dtype)
    rows[channel.rank] = array
    from ka.array import reductions

    extreme = getattr(reductions, op)(summed(channel, rows), axis=0)
    return _in_form_of(value, extreme.astype(array.dtype, copy=False))

"""The launch options: their forms, and what they are when left out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ka.device.queues import Queue
from ka.errors import LaunchError
from ka.memory import backends
from ka.memory.arrays import Array
from ka.memory.backends import Backend
from ka.memory.interop.foreign import Borrowed, SingleRecord
from ka.memory.views import backend_of, current_queue, queue_behind, reaches
from ndrange import NDRange, as_ranges, as_workgroup


def normalized(name: str, value: Any) -> Any:
    """An option in a form that is checked, cannot change, and compares by meaning."""
    if name == "backend":
        return backends.backend(value)
    try:
        if name == "ndrange":
            return value if isinstance(value, NDRange) else as_ranges(value)
        return as_workgroup(value) if name == "workgroup" else value
    except (TypeError, ValueError) as error:
        raise LaunchError(str(error)) from None


def iteration_space(ndrange: Any, workgroup: Any) -> tuple[tuple[range, ...], tuple[int, ...] | None]:
    """A range for each axis, and the workgroup if one was given."""
    if ndrange is None:
        raise LaunchError("a launch needs a range. Pass ndrange=..., or fix one with kernel.forall(n).")
    try:
        if not isinstance(ndrange, NDRange):
            ranges = as_ranges(ndrange)
            return ranges, None if workgroup is None else as_workgroup(workgroup, len(ranges))
        if workgroup is not None and as_workgroup(workgroup, ndrange.ndim) != ndrange.workgroup:
            raise ValueError(f"workgroup {workgroup} differs from that of {ndrange}. Give only one of them.")
    except (TypeError, ValueError) as error:
        raise LaunchError(str(error)) from None
    return ndrange.ranges, ndrange.workgroup


def place(
    named: Any, stream: Any, arrays: Sequence[Array], array_names: Callable[[], Sequence[str]]
) -> tuple[Backend, Queue]:
    """Where a launch runs. Other libraries' host arrays follow a backend or stream that is named; no others move."""
    chosen = None if named is None else backends.backend(named)
    queue = None if stream is None else queue_of(stream, chosen)
    if queue:
        chosen = backend_of(queue)
    if chosen is None:
        chosen = _where(arrays, array_names) if arrays else backends.backend()
    else:
        for position, array in enumerate(arrays):
            if array.backend is not chosen and not isinstance(array, Borrowed) and not reaches(chosen, array):
                raise LaunchError(
                    f"argument {array_names()[position]} is on {array.backend.name}, but the launch is on "
                    f"{chosen.name}. Move it with ka.adapt({chosen.name!r}, ...)."
                )
    return chosen, queue or current_queue(chosen)


def _where(arrays: Sequence[Array], array_names: Callable[[], Sequence[str]]) -> Backend:
    first = next((n for n, array in enumerate(arrays) if type(array) is not SingleRecord), 0)
    chosen = arrays[first].backend
    for position, array in enumerate(arrays):
        if array.backend is not chosen and type(array) is not SingleRecord:
            if not reaches(chosen, array):
                names = array_names()
                raise LaunchError(
                    f"argument {names[first]} is on {arrays[first].backend.name}, but {names[position]} is on "
                    f"{array.backend.name}. Move them to one backend with ka.adapt, or pass backend=... to have "
                    "NumPy arrays copied for the launch."
                )
            if chosen.name == "cpu":  # any host backend can use the CPU's arrays
                chosen = array.backend
    return chosen


def queue_of(stream: Any, backend: Backend | None) -> Queue:
    from ka.memory.streams import Stream

    if not isinstance(stream, Stream):
        raise LaunchError(f"stream must be a ka.Stream, such as backend.stream() gives, not {stream!r}.")
    if backend not in (None, stream.backend):
        raise LaunchError(
            f"the stream belongs to {stream.backend.name}, not to {backend}. Use a stream of that backend."
        )
    return queue_behind(stream)

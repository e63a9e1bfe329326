"""The Python that finishes a call which fits a plan, when that is more than calling a native entry."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import methodcaller
from typing import Any, TypeAlias

from ka.device.queues import Queue
from ka.errors import Error
from ka.launch.overloads import Overload
from ka.launch.record import Launch
from ka.memory.interop.tensors import TensorDescription, mark_written
from ka.tracebacks import for_user

Key: TypeAlias = tuple[int, ...]  # the size, start and step of each axis, then any other words that the plan lists
Conversions: TypeAlias = Sequence[tuple[int, Callable[[Any], Any]]]  # by position
_MAX_RANGES = 64
_storage_bytes = methodcaller("nbytes")


def make_handover(
    overload: Overload,
    rank: int,
    of_arrays: Conversions,
    of_scalars: Conversions,
    written_tensors: Sequence[int],
    run: Callable[[Key, Launch], Any],
) -> Callable[[Key, Queue, list[Any], list[Any]], Any]:
    """From the objects that the launcher found to a launch record, for `run`."""

    @lru_cache(_MAX_RANGES)
    def ranges_of(key: Key) -> tuple[range, ...]:
        axes = [key[3 * axis : 3 * axis + 3] for axis in range(rank)]
        return tuple([range(start, start + size * step, step) for size, start, step in axes])

    def hand_over(key: Key, queue: Queue, arrays: list[Any], scalars: list[Any]) -> Any:
        try:
            written = written_tensors and [arrays[n] for n in written_tensors]
            for n, convert in of_arrays:
                arrays[n] = convert(arrays[n])
            for n, convert in of_scalars:
                scalars[n] = convert(scalars[n])
            if written:
                mark_written(written)
            return run(key, Launch(overload, queue, ranges_of(key), arrays, scalars))
        except Error as error:
            raise for_user(error) from error.__cause__

    return hand_over


def after_tensors(written: Sequence[int], is_host: bool) -> Callable[[Queue, list[TensorDescription]], None]:
    """What a direct launch owes torch."""

    def after(queue: Queue, descriptions: list[TensorDescription]) -> None:
        if not is_host:  # where the work has ended
            queue.keep([description[3] for description in descriptions], _storage_bytes)
        mark_written([descriptions[n][4] for n in written])

    return after

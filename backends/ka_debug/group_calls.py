"""The group operations of `ka.language`, for an item that runs the user's own Python."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ka import fields
from ka.errors import KernelIndexError
from ka.ir.hints import WARP
from ka_debug import shared_ops
from ka_debug.arithmetic import WEAK, Fault, is_number, promote, strong
from ka_debug.structured import CheckedRecords
from ka_debug.views import CheckedArray, number

_WHOLE_GROUP = 2**62


def answers(name: str, ranks: Sequence[int], requests: Sequence[tuple[Any, ...]]) -> Sequence[Any]:
    """For the items at `ranks`, each of which gave a number and then a width or a source."""
    values = promote([request[0] for request in requests])
    if name == "group_broadcast":
        offered = dict(zip(ranks, values))
        return [offered.get(request[1]) for request in requests]
    if name == "group_reduce":
        return [ranks] * len(ranks)
    is_weak, width = type(values[0]) in WEAK, requests[0][1]
    values = [strong(value) for value in values]
    if name in ("group_sum", "group_scan") and values[0].dtype.kind == "b":
        values = [np.int64(value) for value in values]
    kind = name.removeprefix("group_").replace("sum", "add")
    if width is not None:
        results = shared_ops.over_runs("add" if kind == "scan" else kind, kind == "scan", ranks, values, width)
    else:
        results = shared_ops.scanned(values) if kind == "scan" else shared_ops.reduced(kind, values)
    return [result.item() for result in results] if is_weak else results


def _each_number(x: Any, change: Callable[[Any], Any]) -> Any:
    if is_number(x := number(x)):
        return change(x)
    if isinstance(x, np.ndarray | CheckedArray):
        return np.reshape([change(element) for element in np.array(x).flat], x.shape)
    if isinstance(x, CheckedRecords):
        records = x.copy()
        for field in fields.numeric_fields(x.dtype):
            holder = reduce(operator.getitem, field.path[:-1], records)
            holder[field.path[-1]] = _each_number(holder[field.path[-1]], change)
        return records
    if isinstance(x, tuple):
        return tuple.__new__(type(x), [_each_number(member, change) for member in x])
    if isinstance(x, list):
        return [_each_number(member, change) for member in x]
    if isinstance(x, dict):
        return {key: _each_number(member, change) for key, member in x.items()}
    made = copy.copy(x)
    slots = [name for cls in type(x).__mro__ for name in vars(cls).get("__slots__", ()) if not name.startswith("__")]
    for name in (*getattr(x, "__dict__", ()), *slots):
        object.__setattr__(made, name, _each_number(getattr(x, name), change))
    return made


def _combining(name: str) -> Callable[..., Any]:
    return lambda self, x, width: _each_number(x, lambda value: self._wait(name, value, width))


class GroupCalls:
    def _wait(self, name: str, *args: Any) -> Any:
        raise NotImplementedError

    def _callee(self, function: Any) -> Any:
        raise NotImplementedError

    def local_linear_id(self) -> int:
        raise NotImplementedError

    group_sum, group_min, group_max, _running_sum = map(
        _combining, ("group_sum", "group_min", "group_max", "group_scan")
    )

    def group_broadcast(self, x: Any, lane: Any, width: int | None) -> Any:
        source = int(lane)
        if width is not None:
            if not 0 <= source < width:
                raise Fault(KernelIndexError, f"ka.group_broadcast from lane {source}, but the width is {width}")
            source += self.local_linear_id() // int(width) * int(width)

        def moved(value: Any) -> Any:
            if (answer := self._wait("group_broadcast", value, source)) is None:
                problem = f"ka.group_broadcast from item {source}, which is inactive or outside the group"
                raise Fault(KernelIndexError, problem)
            return answer

        return _each_number(x, moved)

    def group_scan(self, x: Any, op: Any, width: int | None) -> Any:
        return self._running_sum(x, width) if op is None else self._scanned(op, x, width)[0]

    def group_reduce(self, op: Any, x: Any, width: int | None) -> Any:
        return self.group_broadcast(*self._scanned(op, x, width), None)

    def _scanned(self, op: Any, x: Any, width: int | None) -> tuple[Any, int]:
        """The scan, bracketed as on the other backends so that floats round alike, and the run's last active item."""
        me, width = self.local_linear_id(), int(width or _WHOLE_GROUP)
        active = self._wait("group_reduce", 0)
        run = [rank for rank in active if rank // width == me // width]
        in_warp = [rank for rank in run if rank // WARP == me // WARP and rank < me]
        warp_ends = [*{rank // WARP: rank for rank in run if rank // WARP < me // WARP}.values()]
        most = min(width, active[-1] + 1)
        x = _each_number(x, lambda value: value)
        for earlier, count in ((in_warp, min(most, WARP)), (warp_ends, -(-most // WARP))):
            for level in range((count - 1).bit_length()):
                joins = 2**level <= len(earlier)
                other = self.group_broadcast(x, earlier[-(2**level)] if joins else me, None)
                x = self._callee(op)(other, x) if joins else x
        return x, run[-1]

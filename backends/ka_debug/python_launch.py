"""Runs the user's own function for each work-item, and answers what it asks of `ka.language`."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple

import numpy as np

from ka import language
from ka.abi.python_arguments import PythonArguments
from ka.errors import CompileError, Error, KernelAssertionError, KernelIndexError
from ka.fields import RecordField
from ka.introspection import signature
from ka.location import Location
from ka.signature import Options
from ka_debug.arithmetic import Fault, convert
from ka_debug.group_calls import GroupCalls, answers
from ka_debug.hooks import Hooks
from ka_debug.items import Grid, Item
from ka_debug.races import Races, granule_of
from ka_debug.scheduler import Abandoned, GroupScheduler
from ka_debug.structured import CheckedRecords, of_fields
from ka_debug.views import Array, CheckedArray, WatchedMemory, number

Stack = tuple[tuple[CodeType, int], ...]  # the user's running calls and their instructions, innermost first


class _GroupRequest(NamedTuple):
    name: str
    stack: Stack
    args: tuple[Any, ...]


class PythonLaunch:
    running: RunningItem
    scheduler: GroupScheduler[RunningItem]

    def __init__(self, function: Callable[..., Any], arguments: PythonArguments, grid: Grid) -> None:
        self.grid = grid
        self.phase = 0
        self.hooks = Hooks(self)
        self.local_arrays: dict[Any, Any] = {}
        self._arrays: list[Array] = []
        self._races = Races(1, self.locate)
        watched, self.looked_up = arguments.watched(self._watch, CheckedRecords)
        self._races.granule = granule_of(self._arrays)
        bound = inspect.BoundArguments(signature(function, follow_wrapped=False), watched)
        self._call = functools.partial(self.hooks.callee(function), *bound.args, **bound.kwargs)

    @property
    def item(self) -> Item:
        return self.running.item

    def _watch(self, name: str, array: Array, origin: tuple[int, ...]) -> CheckedArray:
        self._arrays.append(array)
        return CheckedArray(array, WatchedMemory(self, name, self._races), origin)

    def run(self, with_padding: bool) -> None:
        for items in self.grid.items_by_group(with_padding):
            self.phase += 1
            self.local_arrays = {}
            self.scheduler = GroupScheduler([RunningItem(self, item) for item in items], self._run_item, self._meet)
            self.scheduler.run()

    def _run_item(self, member: RunningItem) -> None:
        outer = getattr(language.running, "item", None)
        self.running = language.running.item = member
        try:
            with np.errstate(all="ignore"):
                self._call()
        except (Fault, ValueError, OverflowError, TypeError, AttributeError, NameError) as error:
            fault = _as_fault(error)
            if fault is None:
                raise
            location = self.locate(self._stack_of(error.__traceback__))
            raise fault.kind(f"{fault.text} (in {member.item.where})", location) from None
        finally:
            language.running.item = outer

    def _meet(self, members: list[RunningItem], requests: list[_GroupRequest]) -> Sequence[Any]:
        name, stack, _ = requests[0]
        for member, request in zip(members, requests):
            if (request.name, request.stack) != (name, stack):
                raise self._divergence(members[0], requests[0], member, request)
        if name == "barrier":
            self.phase += 1
            return [None] * len(members)
        return answers(name, [member.item.rank for member in members], [request.args for request in requests])

    def _divergence(self, first: RunningItem, here: _GroupRequest, second: RunningItem, there: _GroupRequest) -> Error:
        """The compiler refuses these beforehand. This keeps the reference right should it ever miss one."""
        other = self.locate(there.stack)
        return CompileError(
            f"divergent barrier: {first.item.where} waits at ka.{here.name}, but {second.item.name} waits at line "
            f"{other and other.line}. The whole group must get there together: move it out of the condition or loop.",
            self.locate(here.stack),
        )

    # Lines

    def stack(self) -> Stack:
        """Empty if the caller is an expression typed into a debugger."""
        if self.scheduler.abandoned:
            raise Abandoned
        lines, found = self.hooks.lines, []
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_code is not PythonLaunch._run_item.__code__:
            if id(frame.f_code) in lines:
                found.append((frame.f_code, frame.f_lasti))
            elif frame.f_code.co_name == "trace_dispatch":
                return ()
            frame = frame.f_back
        return tuple(found)

    def _stack_of(self, traceback: TracebackType | None) -> Stack:
        calls = [(entry.tb_frame.f_code, entry.tb_lasti) for entry in _entries(traceback)]
        return tuple(call for call in reversed(calls) if id(call[0]) in self.hooks.lines)

    def here(self) -> Location | None:
        return self.locate(self.stack())

    def locate(self, stack: Stack) -> Location | None:
        location = None
        for code, instruction in reversed(stack):
            line, end_line, start, end = next(itertools.islice(code.co_positions(), instruction // 2, None))
            line = line or code.co_firstlineno
            text = "".join(self.hooks.lines[id(code)][line - 1 : line]).rstrip("\r\n")
            offsets = start or 0, end if end_line == line else None  # in bytes
            column, end_column = (len(text.encode()[:offset].decode(errors="ignore")) for offset in offsets)
            location = Location(code.co_filename, line, code.co_name, text, column, end_column, location)
        return location


def _as_fault(error: Exception) -> Fault | None:
    """The kernel has passed the type check, so Python can object only to values, as compiled code would."""
    if isinstance(error, Fault):
        return error
    if isinstance(error, ValueError | OverflowError | NameError):
        return Fault(KernelIndexError if "to unpack" in str(error) else KernelAssertionError, str(error))
    return (
        Fault(KernelAssertionError, "this value is None. Test it with `is None`") if "NoneType" in str(error) else None
    )


def _entries(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback:
        yield traceback
        traceback = traceback.tb_next


def _linear(index: Sequence[int], shape: Sequence[int]) -> int:
    return sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(index))


def _per_axis(values: Callable[[Item], tuple[int, ...]]) -> Callable[[RunningItem, int | None], Any]:
    def method(self: RunningItem, axis: int | None) -> Any:
        found = values(self.item)
        return found[axis or 0] if axis is not None or len(found) == 1 else found

    return method


def _atomic(kind: str) -> Callable[..., Any]:
    return lambda self, array, index, *operands: array.atomic(kind, index, *map(number, operands))


class RunningItem(GroupCalls):
    """One work-item. It has a method for each function of `ka.language`."""

    def __init__(self, launch: PythonLaunch, item: Item) -> None:
        self.launch = launch
        self.item = item
        self.trips: dict[object, int] = {}  # of the unrolled loops that it is in

    global_id = _per_axis(lambda item: item.global_id)
    local_id = _per_axis(lambda item: item.local)
    group_id = _per_axis(lambda item: item.group)
    global_size = _per_axis(lambda item: item.grid.shape)
    group_size = _per_axis(lambda item: item.grid.workgroup)
    num_groups = _per_axis(lambda item: item.grid.groups)

    def global_linear_id(self) -> int:
        return _linear(self.item.position, self.item.grid.shape)

    def local_linear_id(self) -> int:
        return self.item.rank

    def group_linear_id(self) -> int:
        return _linear(self.item.group, self.item.grid.groups)

    def in_range(self) -> bool:
        return self.item.in_range

    def local_array(self, shape: Any, dtype: Any, fill: Any) -> Any:
        arrays, key = self.launch.local_arrays, (self.launch.stack(), tuple(self.trips.values()), repr(shape))
        if key not in arrays:
            arrays[key] = self._scratch(shape, dtype, fill, Races(np.dtype(dtype).itemsize, self.launch.locate))
        return arrays[key]

    def private_array(self, shape: Any, dtype: Any, fill: Any) -> Any:
        return self._scratch(shape, dtype, fill, None)

    def _scratch(self, shape: Any, dtype: Any, fill: Any, races: Races | None) -> Any:
        if (dtype := np.dtype(dtype)).names:
            extents = np.empty(shape, "V0").shape

            def part(field: RecordField) -> Any:
                own = races and Races(field.dtype.itemsize, self.launch.locate)
                return self._scratch(extents + field.shape, field.dtype, fill, own)

            return of_fields("an array of records", dtype, part)
        array = np.full(shape, convert(0 if fill is None else number(fill), np.dtype(dtype)))
        name = "a local array" if races else "a private array"
        return CheckedArray(
            array, WatchedMemory(self.launch, name, races, set() if fill is None else None, is_named=False)
        )

    atomic_add, atomic_sub, atomic_min, atomic_max = map(_atomic, ("add", "sub", "min", "max"))
    atomic_and, atomic_or, atomic_xor = map(_atomic, ("and", "or", "xor"))
    atomic_exchange, atomic_cas = map(_atomic, ("exchange", "cas"))

    def barrier(self) -> None:
        self._wait("barrier")

    def _callee(self, function: Any) -> Any:
        return self.launch.hooks.callee(function)

    def _wait(self, name: str, *args: Any) -> Any:
        answer = self.launch.scheduler.wait(_GroupRequest(name, self.launch.stack(), tuple(map(number, args))))
        self.launch.running = self
        return answer


def run_items(
    function: Callable[..., Any],
    arguments: PythonArguments,
    ranges: tuple[range, ...],
    workgroup: tuple[int, ...],
    options: Options,
) -> None:
    launch = PythonLaunch(function, arguments, Grid(function.__name__, ranges, workgroup))
    try:
        launch.run(with_padding=options.masked is False)
    finally:
        launch.hooks.release()

"""Runs a record: entry by entry, or lowered once to a device's graph or to native calls."""

from __future__ import annotations

import ctypes
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ka.abi.contract import DECLINED, Allocation, Device, Stream
from ka.device import recording
from ka.device.commands import Command, HostCall, Run
from ka.device.queues import Queue
from ka.errors import Error
from ka.launch.native import switch
from ka.launch.record import Launch, submit
from ka.program.record import (
    Bindings,
    BufferView,
    CopyEntry,
    Entry,
    FillEntry,
    HostEntry,
    LaunchEntry,
    Parameter,
    ProgramBuffer,
    Record,
)

_NATIVE_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32)  # declaring its parameters would slow each call


class Stop(NamedTuple):
    """Where a host backend's replay met a fault, and its outputs as they then were."""

    entry: Entry
    outputs: list[Allocation]


def stop_of(error: BaseException) -> Stop | None:
    return vars(error).get("_stop")


class Replay:
    """Runs one record again and again, on any thread and any queue of its backend."""

    def __init__(self, record: Record) -> None:
        self.record = record

    def run(
        self, inputs: Sequence[Allocation], parameters: Sequence[Any], queue: Queue, addresses: Sequence[int] = ()
    ) -> list[Allocation]:
        """Returns the outputs. Views' offsets count from `addresses`, or else from each input's own address.

        A host backend raises its first fault here: see `stop_of`. A recorder of this thread sees each entry.
        """
        record = self.record
        bindings = dict(zip(record.inputs, inputs))
        shifts = {buffer: at - bindings[buffer].address for buffer, at in zip(record.inputs, addresses)}
        outputs = [queue.owner.allocate(buffer.nbytes) for buffer in record.outputs]
        bindings.update(zip(record.outputs, outputs))
        for entry in record.entries:
            for view in entry.views if isinstance(entry, LaunchEntry) else (*entry.reads, *entry.writes):
                if view.buffer not in bindings:
                    bindings[view.buffer] = queue.owner.allocate(view.buffer.nbytes)
            try:
                submit_all([entry], bindings, queue, parameters, shifts)
                queue.settle()
            except Error as error:
                vars(error)["_stop"] = Stop(entry, outputs)
                raise
        return outputs


def submit_all(
    entries: Iterable[Entry],
    bindings: Bindings,
    queue: Queue,
    parameters: Sequence[Any] = (),
    shifts: Mapping[ProgramBuffer, int] | None = None,
) -> None:
    """Give the work afresh, so that this thread's recorders see it."""

    def moved(view: BufferView) -> BufferView:
        return view._replace(offset=view.offset + shifts[view.buffer]) if shifts and view.buffer in shifts else view

    for entry in entries:
        match entry:
            case LaunchEntry(overload, ranges, views, scalars, workgroup):
                numbers = [parameters[each.position] if type(each) is Parameter else each for each in scalars]
                arrays = [moved(view).bound(bindings) for view in views]
                submit(Launch(overload, queue, ranges, arrays, numbers, workgroup))
            case CopyEntry(target, source):
                queue.copy(*moved(target).place(bindings), *moved(source).place(bindings), *target.shape)
            case FillEntry(target):
                queue.clear(*moved(target).place(bindings), *target.shape)
            case HostEntry(command):
                queue.submit(command)
            case _:
                raise AssertionError(f"a {type(entry).__name__} cannot be replayed")


class _Lowering(recording.Recorder):
    def __init__(self) -> None:
        self.commands: list[Command] = []

    def command(self, queue: Queue, command: Command) -> bool:
        self.commands.append(command)
        return True


def lower(entries: Iterable[Entry], bindings: Bindings, queue: Queue) -> list[Command]:
    """The commands that the entries come to. They serve any queue of the device."""
    lowering = _Lowering()
    with recording.under(lowering):
        submit_all(entries, bindings, queue)
    return lowering.commands


def combine(commands: Sequence[Command], device: Device, queue: Queue) -> Command:
    """One command for them all, on this queue alone: a device's graph reports to one stream's buffer."""
    work = _HostReplay(commands) if device.is_host else _device_replay(commands, device, queue.inner)
    allocations = list(dict.fromkeys(each for command in commands for each in command.allocations))
    host = [command.host for command in commands if command.host is not None] or None
    return HostCall(work, allocations, code=(work, commands), host=host)


def _device_replay(commands: Sequence[Command], device: Device, stream: Stream) -> Callable[[Stream], Any]:
    parts: list[Callable[[Stream], Any]] = []
    for fits, stretch in itertools.groupby(commands, lambda command: command.fits_graph):
        works = list(stretch)
        fused = device.make_graph(works, stream) if fits else None
        parts += [fused] if fused else works
    return lambda stream: [part(stream) for part in parts]


class _HostReplay:
    """Stops at the first fault. Launches go through their native entries, as warm ones do."""

    def __init__(self, commands: Sequence[Command]) -> None:
        self._commands = commands
        self._process = 0
        self._parts: list[tuple[Callable[[], int], Command]] = []

    def __call__(self, stream: Stream) -> None:
        if self._process != os.getpid():  # a forked child has entries of its own
            self._parts, self._process = [(_native_call(each), each) for each in self._commands], os.getpid()
        for native, command in self._parts:
            if outcome := native():
                if outcome == DECLINED:
                    command(stream)
                stream.synchronize()


def _native_call(command: Command) -> Callable[[], int]:
    if isinstance(command, Run) and switch.is_allowed() and (entry := command.code.native_entry):
        return partial(_NATIVE_ENTRY(entry[0]), ctypes.c_void_p(entry[1]), ctypes.c_char_p(command.block))
    return lambda: DECLINED

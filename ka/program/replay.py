"""Runs a record: entry by entry, or lowered once to a device's graph or to native calls."""

from __future__ import annotations

import ctypes
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from ka.abi.contract import DECLINED, Device, Stream
from ka.device import recording
from ka.device.commands import Command, HostCall, Run
from ka.device.queues import Queue
from ka.launch.native import switch
from ka.launch.record import Launch, submit
from ka.program.record import Bindings, CopyEntry, Entry, FillEntry, HostEntry, LaunchEntry

_NATIVE_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32)  # declaring its parameters would slow each call


def submit_all(entries: Iterable[Entry], bindings: Bindings, queue: Queue) -> None:
    """Give the work afresh, so that this thread's recorders see it."""
    for entry in entries:
        match entry:
            case LaunchEntry(overload, ranges, views, scalars, workgroup):
                submit(Launch(overload, queue, ranges, [view.bound(bindings) for view in views], scalars, workgroup))
            case CopyEntry(target, source):
                queue.copy(*target.place(bindings), *source.place(bindings), *target.shape)
            case FillEntry(target):
                queue.clear(*target.place(bindings), *target.shape)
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

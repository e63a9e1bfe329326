"""Runs a record: entry by entry where that must be seen, and otherwise packed, with no Python between launches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

from ka.abi.contract import Allocation, Device, Stream
from ka.device import determinism, recording
from ka.device.commands import Command, HostCall
from ka.device.queues import Queue, open_profiles
from ka.errors import Error
from ka.launch.record import Launch, submit
from ka.program.arena import ArenaPool, Lifetimes, lifetimes, pool_of
from ka.program.packing import CommandRunner, PackedRecord, pack_command
from ka.program.pinning import pin_buffers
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
    has_unaligned,
)

_address = attrgetter("address")


class Stop(NamedTuple):
    """Where a host backend's replay met a fault, and its outputs as they then were."""

    entry: Entry
    outputs: list[Allocation]


def stop_of(error: BaseException) -> Stop | None:
    return vars(error).get("_stop")


def take_stop(error: BaseException) -> Stop | None:
    """So that an outer replay does not take it for its own."""
    stop: Stop | None = vars(error).pop("_stop", None)
    return stop


class Replay:
    """Runs one record again and again, on any thread and any queue of its backend."""

    def __init__(self, record: Record, origins: Mapping[Entry, Entry] | None = None) -> None:
        """A record that is already ordered for deterministic mode has the entries that its own come from."""
        self.record, self._origins = record, origins
        self._device = record.backend.device
        self._output_sizes = [buffer.nbytes for buffer in record.outputs]
        self._has_unaligned = has_unaligned(record)
        self._runners: dict[Queue, tuple[CommandRunner, ArenaPool]] = {}
        commands = [entry.command for entry in record.entries if isinstance(entry, HostEntry)]
        self._host_allocations = [allocation for command in commands for allocation in command.allocations]
        self._host_memory = _host_memory(commands)

    @cached_property
    def _packed(self) -> PackedRecord:
        has_graphs = self._device.is_gpu and type(self._device).make_replay is not Device.make_replay
        return PackedRecord(pin_buffers(self.record) if has_graphs else self.record)

    @cached_property
    def _ordered(self) -> Replay:
        from ka.program.ordering import ordered

        return Replay(*ordered(self.record))

    @cached_property
    def _lifetimes(self) -> Lifetimes:
        return lifetimes(self.record)

    def run(
        self, inputs: Sequence[Allocation], parameters: Sequence[Any], queue: Queue, addresses: Sequence[int] = ()
    ) -> list[Allocation]:
        """Returns the outputs. Views' offsets count from `addresses`, or else from each input's own address.

        A host backend raises its first fault here: see `stop_of`. A recorder of this thread sees each entry.
        """
        others_watch = recording.watching and len(recording.watching) > recording.thread.watching
        if (others_watch and any(map(recording.is_watched, inputs))) or open_profiles or recording.thread.recorder:
            return self._run_entries(inputs, parameters, queue, addresses)
        if self._has_unaligned:
            return self._run_entries(inputs, parameters, queue, addresses)
        if determinism.is_on() and self._origins is None:
            return self._ordered.run(inputs, parameters, queue, addresses)
        packed, device = self._packed, self._device
        if packed.arena_bytes > device.limits.allocation_bytes:
            return self._run_entries(inputs, parameters, queue, addresses)
        runner, pool = self._runners.get(queue) or self._start_runner(queue)
        arenas = [pool.take(packed.arena_bytes)] if packed.arena_bytes else []
        outputs = list(map(queue.owner.allocate, self._output_sizes))
        made = outputs + arenas
        values = packed.pack_values(
            *(addresses or map(_address, inputs)), *map(_address, made), *map(parameters.__getitem__, packed.positions)
        )
        allocations = [*inputs, *made]
        if device.is_host:
            runner.run(values, allocations, queue.inner, lambda error, n: self._stop(error, packed.entries[n], outputs))
        else:
            work = partial(runner.run, values, allocations)
            queue.submit(HostCall(work, allocations + self._host_allocations, None, runner, True, self._host_memory))
        if arenas:
            pool.give_back(arenas[0])
        return outputs

    def _start_runner(self, queue: Queue) -> tuple[CommandRunner, ArenaPool]:
        runner = CommandRunner(self._packed.commands, self._device, queue.inner)
        return self._runners.setdefault(queue, (runner, pool_of(queue)))

    def _run_entries(
        self, inputs: Sequence[Allocation], parameters: Sequence[Any], queue: Queue, addresses: Sequence[int]
    ) -> list[Allocation]:
        record, allocate, (starts, ends) = self.record, queue.owner.allocate, self._lifetimes
        bindings = dict(zip(record.inputs, inputs))
        shifts = {buffer: at - bindings[buffer].address for buffer, at in zip(record.inputs, addresses)}
        outputs = list(map(allocate, self._output_sizes))
        bindings.update(zip(record.outputs, outputs))
        for position, entry in enumerate(record.entries):
            for buffer in starts.get(position, ()):
                bindings[buffer] = allocate(buffer.nbytes)
            try:
                submit_all([entry], bindings, queue, parameters, shifts)
                queue.settle()
            except Error as error:
                self._stop(error, entry, outputs)
                raise
            for buffer in ends.get(position, ()):
                del bindings[buffer]
        return outputs

    def _stop(self, error: Error, entry: Entry, outputs: list[Allocation]) -> None:
        vars(error)["_stop"] = Stop((self._origins or {}).get(entry, entry), outputs)


def _host_memory(commands: Sequence[Command]) -> list[Any] | None:
    return [command.host for command in commands if command.host is not None] or None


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
    allocations = list(dict.fromkeys(each for command in commands for each in command.allocations))
    numbers = {allocation: number for number, allocation in enumerate(allocations)}
    parts: list[Callable[[Stream], Any]] = []
    for fits, stretch in itertools.groupby(commands, lambda command: device.is_host or command.fits_graph):
        works = list(stretch)
        runner = CommandRunner([pack_command(work, numbers) for work in works], device, queue.inner)
        graph = device.make_graph(works, queue.inner) if fits and not (runner.is_native or device.is_host) else None
        parts.append(graph or partial(runner.run, b"", allocations))
    work = parts[0] if len(parts) == 1 else lambda stream: [part(stream) for part in parts]
    return HostCall(work, allocations, code=(work, commands), host=_host_memory(commands))

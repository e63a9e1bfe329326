"""Turns entries and commands into `PackedCommand`s, and runs those in the fastest way that the device has."""

from __future__ import annotations

import itertools
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

from ka.abi.block import array_words
from ka.abi.contract import Allocation, Device, Stream
from ka.abi.packed import SOURCE, TARGET, PackedCommand, copy_block
from ka.device.commands import Clear, Command, Copy, Run
from ka.errors import Error
from ka.launch.native import switch
from ka.launch.routines import RoutineOverload
from ka.program.arena import assign_offsets, lifetimes
from ka.program.record import BufferView, CopyEntry, Entry, FillEntry, HostEntry, LaunchEntry, Parameter, Record
from ka.tracked import concrete

_ONE_SCALAR = re.compile(r"[a-zA-Z](?:\dx)?")  # in a `struct` format
_WORD_MASK = (1 << 64) - 1


class PackedRecord:
    """Its values are the addresses of the inputs, the outputs and the arena, then parameters."""

    def __init__(self, record: Record) -> None:
        seen = [*record.inputs, *record.outputs]
        offsets, self.arena_bytes = assign_offsets(lifetimes(record))
        self._places = {buffer: (len(seen), offset) for buffer, offset in offsets.items()}
        self._places.update({buffer: (number, 0) for number, buffer in enumerate(seen)})
        self._buffer_count = len(seen) + bool(self.arena_bytes)
        self._scalars: dict[tuple[int, str], int] = {}  # the number of each value, by its parameter and its format
        self.entries = [each for each in record.entries if not isinstance(each, LaunchEntry) or all(each.ranges)]
        self.commands = list(map(self._pack, self.entries))
        self.positions = [position for position, _ in self._scalars]  # of the parameters among the values
        self.pack_values = struct.Struct(f"<{self._buffer_count}Q{''.join(form for _, form in self._scalars)}").pack

    def _place(self, view: BufferView) -> tuple[int, int]:
        number, offset = self._places[view.buffer]
        return number, offset + view.offset

    def _pack(self, entry: Entry) -> PackedCommand | Command:
        match entry:
            case LaunchEntry(RoutineOverload(executable=code), _, views):
                buffers, offsets = zip(*map(self._place, views))
                block = code.pack([offset & _WORD_MASK for offset in offsets])
                return PackedCommand(code, block, list(enumerate(buffers)), buffers)
            case LaunchEntry():
                return self._pack_launch(entry)
            case CopyEntry(target, source):
                (written, to), (read, at) = self._place(target), self._place(source)
                patches = [(TARGET, written), (SOURCE, read)]
                return PackedCommand(None, copy_block(to, at, *target.shape), patches, (written, read))
            case FillEntry(target):
                written, to = self._place(target)
                return PackedCommand(None, copy_block(to, 0, *target.shape), [(TARGET, written)], (written,))
            case HostEntry(command):
                return command
        raise AssertionError(f"a {type(entry).__name__} cannot be replayed")

    def _pack_launch(self, entry: LaunchEntry) -> PackedCommand:
        loaded, views = entry.overload.loaded(), entry.views
        block_format, places = loaded.compiled.block, list(map(self._place, views))
        *address_words, first_scalar = array_words(len(entry.ranges), [len(view.shape) for view in views])
        buffers = [number for number, _ in places]
        patches, scalars = list(zip(address_words, buffers)), list(map(concrete, entry.scalars))
        for n, scalar in enumerate(scalars):
            if type(scalar) is Parameter:
                key = scalar.position, _ONE_SCALAR.findall(block_format.scalar_format)[n]
                number = self._scalars.setdefault(key, self._buffer_count + len(self._scalars))
                patches.append((first_scalar + n, number))
                scalars[n] = 0
        workgroup = entry.workgroup or loaded.workgroup_for(tuple(map(len, entry.ranges)))
        offsets = [offset & _WORD_MASK for _, offset in places]
        block, groups = block_format.pack(loaded.tag, entry.ranges, workgroup, offsets, views, scalars)
        return PackedCommand(loaded.executable, block, patches, buffers, groups, workgroup)


def pack_command(command: Command, numbers: dict[Allocation, int]) -> PackedCommand | Command:
    """With its addresses as they are. `numbers` gives each allocation's."""
    buffers = [numbers[allocation] for allocation in command.allocations]
    if isinstance(command, Run):
        return PackedCommand(command.code, command.block, (), buffers, command.groups, command.workgroup)
    if isinstance(command, Copy):
        return PackedCommand(None, copy_block(command.to, command.at, command.nbytes), (), buffers)
    if isinstance(command, Clear):
        return PackedCommand(None, copy_block(command.address, 0, command.nbytes), (), buffers)
    return command


def _fits_replay(command: PackedCommand | Command) -> bool:
    if not isinstance(command, PackedCommand):
        return False
    return command.code is None or (command.code.fits_graph and command.code.fits_replay)


class CommandRunner:
    """Runs commands on one stream: in stretches where the device can, and the rest one by one from Python."""

    def __init__(self, commands: Sequence[PackedCommand | Command], device: Device, stream: Stream) -> None:
        self._is_host = device.is_host
        self._stretches: list[tuple[int, list[Any], Callable[[bytes, int], int] | None]] = []
        start = 0
        for fits, group in itertools.groupby(commands, _fits_replay):
            stretch: list[Any] = list(group)
            replay = device.make_replay(stretch, stream) if fits and switch.is_allowed() else None
            self._stretches.append((start, stretch, replay))
            start += len(stretch)
        self.is_native = all(replay for _, _, replay in self._stretches)

    def run(
        self,
        values: bytes,
        allocations: Sequence[Allocation],
        stream: Stream,
        on_fault: Callable[[Error, int], None] | None = None,
    ) -> list[Any] | None:
        """A host stops at its first fault, and tells `on_fault` the command's position. Returns scratch memory."""
        scratch = []
        for start, stretch, replay in self._stretches:
            done = 0
            while done < len(stretch):
                try:
                    if replay and (reached := replay(values, done)) > done:
                        done = reached
                    else:
                        command, done = stretch[done], done + 1
                        is_packed = isinstance(command, PackedCommand)
                        kept = command.run(values, allocations, stream) if is_packed else command(stream)
                        if kept is not None:
                            scratch.append(kept)
                    if self._is_host:
                        stream.synchronize()
                except Error as error:
                    if on_fault:
                        on_fault(error, start + done - 1)
                    raise
        return scratch or None

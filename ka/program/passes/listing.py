"""A record as text."""

from __future__ import annotations

import math
from collections import Counter

from ka.program.record import BufferView, CopyEntry, Entry, FillEntry, LaunchEntry, Parameter, ProgramBuffer, Record


def show(record: Record) -> str:
    """A line for each entry, in order, and then one for each buffer."""
    listing = _Listing(record)
    lines = [listing.entry(entry) for entry in record.entries]
    lines += [f"buffer {name}: {buffer.nbytes} bytes" for buffer, name in listing.names.items()]
    return "\n".join(lines)


class _Listing:
    def __init__(self, record: Record) -> None:
        self._roles = dict.fromkeys(record.inputs, "input") | dict.fromkeys(record.outputs, "output")
        self._counts: Counter[str] = Counter()
        self.names: dict[ProgramBuffer, str] = {}
        for buffer in self._roles:
            self._name(buffer)

    def entry(self, entry: Entry) -> str:
        match entry:
            case LaunchEntry(overload, ranges, views, scalars):
                numbers = [f"number{each.position}" if type(each) is Parameter else str(each) for each in scalars]
                space = ", ".join(str(len(ids) if ids == range(len(ids)) else ids) for ids in ranges)
                return f"launch {overload.kernel.name}({', '.join([*map(self._view, views), *numbers])}) over [{space}]"
            case CopyEntry(target, source):
                return f"copy {self._view(source)} to {self._view(target)}"
            case FillEntry(target):
                return f"clear {self._view(target)}"
        return f"host({', '.join(map(self._view, dict.fromkeys([*entry.reads, *entry.writes])))})"

    def _view(self, view: BufferView) -> str:
        name = self._name(view.buffer)
        if math.prod(view.shape) * view.dtype.itemsize == view.buffer.nbytes:
            return name
        return f"{name}+{view.offset} {view.dtype}{list(view.shape)}"

    def _name(self, buffer: ProgramBuffer) -> str:
        if buffer not in self.names:
            role = self._roles.get(buffer, "temporary")
            self.names[buffer] = f"{role}{self._counts[role]}"
            self._counts[role] += 1
        return self.names[buffer]

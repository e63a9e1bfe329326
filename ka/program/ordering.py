"""A record for deterministic mode, with the steps of `ka.launch.ordering` in place of launches with float atomics."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ka.launch.ordering import LaunchStep, OrderedForm, Place, ordered_form
from ka.program.passes.buffers import temporary_like
from ka.program.record import BufferView, CopyEntry, Entry, FillEntry, LaunchEntry, Record


def ordered(record: Record) -> tuple[Record, dict[Entry, Entry]]:
    """Also the entry that each of the new record's comes from."""
    origins: dict[Entry, Entry] = {}
    entries = []
    for entry in record.entries:
        steps = [entry]
        if isinstance(entry, LaunchEntry) and all(entry.ranges) and entry.views:
            steps = list(_entries(entry, form)) if (form := ordered_form(entry.overload)) else steps
        origins.update(dict.fromkeys(steps, entry))
        entries += steps
    return replace(record, entries=entries), origins


def _entries(entry: LaunchEntry, form: OrderedForm) -> Iterator[Entry]:
    views = entry.views
    nbytes, steps = form.steps(views, lambda view: view.buffer.address + view.offset)
    workgroup = form.workgroup(entry.workgroup, entry.ranges)
    scratch = temporary_like(views[0].buffer, nbytes)
    scratch.address = 0

    def view(place: Place | int) -> BufferView:
        if isinstance(place, int):
            return views[place]
        buffer, start = (scratch, 0) if place.number is None else views[place.number][:2]
        return BufferView(buffer, start + place.offset, place.shape, place.strides, place.dtype)

    for step in steps:
        if isinstance(step, LaunchStep):
            own = list(map(view, step.places))
            if step.ranges:
                yield LaunchEntry(step.overload, step.ranges, own, (), ())
            else:
                yield LaunchEntry(step.overload, entry.ranges, own, [*entry.scalars, *step.scalars], workgroup)
        elif step.source:
            buffer, start = views[step.source[0]][:2]
            source = buffer.bytes_at(buffer.address + start + step.source[1], step.nbytes)
            yield CopyEntry(scratch.bytes_at(step.offset, step.nbytes), source)
        else:
            yield FillEntry(scratch.bytes_at(step.offset, step.nbytes))

"""Gives each entry what it reads from where that came: zeros, a scalar, or the source of a copy.

So "clear, then add" becomes a store, and clears and copies are left for `dead_work` to drop. A temporary that has been
copied gets a new buffer when it is next overwritten, which leaves the old one to stand for the copy.
"""

from __future__ import annotations

from dataclasses import replace

from ka.program.effects import Effects, Use, bytes_of, effects
from ka.program.passes.arguments import trim_arguments
from ka.program.passes.buffers import is_editable, moved, seen, temporary_like, with_homes
from ka.program.passes.contents import Known, clashes, copy_in, is_distinct
from ka.program.passes.editing import ZEROS, Contents, with_contents
from ka.program.record import BufferView, CopyEntry, Entry, FillEntry, LaunchEntry, ProgramBuffer, Record
from ka.program.regions import Region, contains, meets, row


def forward_contents(record: Record) -> Record:
    forwarding = _Forwarding(record)
    return replace(record, entries=[new for entry in record.entries if (new := forwarding.visit(entry))])


class _Forwarding:
    def __init__(self, record: Record) -> None:
        self._seen = seen(record)
        self._known = Known(self._seen)
        self._successors: dict[ProgramBuffer, tuple[ProgramBuffer, int]] = {}  # the latest of the record's buffers
        self._originals: dict[ProgramBuffer, ProgramBuffer] = {}

    def visit(self, entry: Entry) -> Entry | None:
        if not is_editable(entry):
            self._known.forget_seen()
            return entry
        entry = with_homes(entry, self._successors)
        if isinstance(entry, LaunchEntry):
            entry = trim_arguments(entry)
        done = effects(entry)
        if isinstance(entry, LaunchEntry) and (busy := _rewritten(done)):
            entry = with_contents(entry, done.uses, {n: entry.views[n] for n in busy})
            done = effects(entry)
        if (pair := copy_in(entry, done)) and (found := self._known.find(pair[1])) and found[0] == pair[0].view:
            return None  # it copies back what is there
        new = self._launch(entry, done) if isinstance(entry, LaunchEntry) else self._copy_or_fill(entry, done)
        self._known.follow(new, effects(new))
        return new

    def _renewed(self, view: BufferView, overwritten: Region | None) -> BufferView:
        buffer = view.buffer
        if overwritten != row(0, buffer.nbytes) or buffer in self._seen or not self._known.is_copied(buffer):
            return view
        successor = temporary_like(buffer, buffer.nbytes)
        original = self._originals[successor] = self._originals.get(buffer, buffer)
        self._successors[original] = successor, 0
        return moved(view, successor)

    def _copy_or_fill(self, entry: Entry, done: Effects) -> Entry:
        target, *sources = done.uses
        view = self._renewed(target.view, target.covers)
        if not sources:
            return FillEntry(view)
        source, _ = self._known.find(sources[0]) or (None, None)
        if source is ZEROS:
            return FillEntry(view)
        if isinstance(source, BufferView) and source.buffer is not view.buffer and source.strides == view.strides:
            return CopyEntry(view, source)
        return CopyEntry(view, sources[0].view)

    def _launch(self, entry: LaunchEntry, done: Effects) -> LaunchEntry:
        uses, views = done.uses, list(entry.views)
        if not self._known.bears_on([view.buffer for view in views]):
            return entry
        contents: dict[int, Contents] = {}
        owned = _owned(done)
        for n in owned:
            use = uses[n]
            views[n] = self._renewed(use.view, use.region if _visits_all(use) else None)
            if views[n] is not use.view and use.reads:
                contents[n] = use.view
        written = [(views[n].buffer, use.whole) for n, use in enumerate(uses) if use.writes]

        def is_written(view: BufferView) -> bool:
            return any(buffer is view.buffer and meets(region, bytes_of(view)) for buffer, region in written)

        for n, use in enumerate(uses):
            if use.reads and (n in owned or not (use.writes or is_written(use.view))):
                source, region = self._known.find(use) or (None, use.region)
                if isinstance(source, BufferView):
                    # An update of a part would leave the copy needed.
                    if not is_written(source) and (
                        not use.writes or (_visits_all(use) and contains(use.region, region))
                    ):
                        contents[n] = source
                elif source:
                    contents[n] = source
        if not contents and views == entry.views:
            return entry
        return with_contents(replace(entry, views=views), uses, contents)


def _owned(done: Effects) -> list[int]:
    uses, reports = done
    return [n for n, use in enumerate(uses) if use.writes and not reports and _is_owned(use, uses)]


def _rewritten(done: Effects) -> list[int]:
    busy = [n for n, use in enumerate(done.uses) if use.writes and _is_rewritten(use)]
    return busy and [n for n in _owned(done) if n in busy]


def _is_owned(use: Use, uses: tuple[Use, ...]) -> bool:
    """Whether each item may keep its cells of the view in registers."""
    cells = use.footprint.cells
    return (
        bool(cells)
        and all(op.attr in (None, "add", "exchange") for cell in cells for op in cell)
        and is_distinct(use.view)
        and not any(other is not use and clashes(other, use) for other in uses)
    )


def _visits_all(use: Use) -> bool:
    visited = use.footprint.visited
    return visited is not None and visited[len(use.view.shape) :] in ((), ((0, 2),))  # both parts of a complex number


def _is_rewritten(use: Use) -> bool:
    """Whether it has needless atomics, or comes back to a cell, as when an adjoint takes its seed and puts it back."""
    return any(cell[-1].name == "atomic" or any(op.name != "load" for op in cell[:-1]) for cell in use.footprint.cells)

"""Gives each entry what it reads from where that came: zeros, a scalar, or the source of a copy.

So "clear, then add" becomes a store, and clears and copies are left for `dead_work` to drop. A temporary that has been
copied gets a new buffer when it is next overwritten (see `renewal`), which leaves the old one to stand for the copy.
"""

from __future__ import annotations

from dataclasses import replace

from ka.program.effects import Effects, Use, bytes_of, effects
from ka.program.passes.arguments import trim_arguments
from ka.program.passes.buffers import is_editable, seen
from ka.program.passes.contents import Known, clashes, copy_in, is_distinct
from ka.program.passes.editing import ZEROS, Contents, with_contents
from ka.program.passes.renewal import Renewals, Stretch
from ka.program.record import BufferView, CopyEntry, Entry, FillEntry, LaunchEntry, Record
from ka.program.regions import contains, meets


def forward_contents(record: Record) -> Record:
    forwarding = _Forwarding(record)
    return replace(record, entries=[new for entry in record.entries for new in forwarding.visit(entry)])


class _Forwarding:
    def __init__(self, record: Record) -> None:
        visible = seen(record)
        self._known, self._renewals, self._stretch = Known(visible), Renewals(visible), Stretch()

    def visit(self, entry: Entry) -> list[Entry]:
        if not is_editable(entry):
            self._known.forget_seen()
            return [entry]
        entry = self._renewals.renamed(entry)
        if isinstance(entry, LaunchEntry):
            entry = trim_arguments(entry)
            if busy := _rewritten(effects(entry)):
                entry = with_contents(entry, effects(entry).uses, {n: entry.views[n] for n in busy})
        done = effects(entry)
        if (pair := copy_in(entry, done)) and (found := self._known.find(pair[1])) and found[0] == pair[0].view:
            return []  # it copies back what is there
        if isinstance(entry, LaunchEntry):
            self._stretch.extend(entry, done)
            entry = self._launch(entry, done)
            self._stretch.note_writes(effects(entry))
        else:
            entry = self._copy_or_fill(done)
        entries, self._renewals.halo_copies = [entry, *self._renewals.halo_copies], []
        for each in entries:
            self._known.follow(each, effects(each))
        return entries

    def _copy_or_fill(self, done: Effects) -> Entry:
        target, *sources = done.uses
        view = target.view
        if self._known.is_copied(view.buffer) and view.shape == (view.buffer.nbytes,):
            view = self._renewals.renewed(view, target.region)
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
        contents: dict[int, Contents] = {}
        owned = _owned(done)
        for n in owned:
            use = uses[n]
            if _visits_all(use) and (self._known.is_copied(use.view.buffer) or self._stretch.is_broken_by(use)):
                views[n] = self._renewals.renewed(use.view, use.region)
                if views[n] is not use.view and use.reads:
                    contents[n] = use.view
        written = [(views[n].buffer, use.whole) for n, use in enumerate(uses) if use.writes]

        def is_written(view: BufferView) -> bool:
            return any(buffer is view.buffer and meets(region, bytes_of(view)) for buffer, region in written)

        for n, use in enumerate(uses):
            found = use.reads and self._known.find(use)
            if found and (n in owned or not (use.writes or is_written(use.view))):
                source, region = found
                if isinstance(source, BufferView):
                    # An update of a part would leave the copy needed.
                    if not is_written(source) and (
                        not use.writes or (_visits_all(use) and contains(use.region, region))
                    ):
                        contents[n] = source
                else:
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

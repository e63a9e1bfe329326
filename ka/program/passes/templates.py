"""Optimises work that recurs in a program once, and copies the result to each place where it does.

Note [Templates]
A long record is cut where the steps of its loops start, and each excerpt is optimised as a record of its own. Any cuts
are right, but nothing is gained across one, so only long steps that recur are cut out. A temporary that one excerpt
hands to the next is copied in and out, which leaves the passes as free with it as with any other. `coalesce` then drops
those copies. Excerpts are taken last first, so that each knows what the later ones read.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any, NamedTuple

from ka.program.arena import views_of
from ka.program.passes.buffers import is_editable, temporary_like
from ka.program.passes.coalescing import coalesce
from ka.program.record import BufferView, CopyEntry, Entry, FillEntry, LaunchEntry, Parameter, ProgramBuffer, Record

_LEAST_STEP = 64  # entries. Shorter steps gain too much from being optimised with their neighbours
_LONG_RECORD = 10_000  # entries. Optimising takes seconds, so even short steps are cut out, several at a time
_LEAST_SAVING = 1000  # entries that need not be optimised


class _Role(Enum):
    """Of a buffer in one excerpt."""

    LOCAL = auto()
    INPUT = auto()
    OUTPUT = auto()
    COPIED_IN = auto()
    COPIED_OUT = auto()
    COPIED_IN_AND_OUT = auto()


_COPIED = {
    (True, False): _Role.COPIED_IN,
    (False, True): _Role.COPIED_OUT,
    (True, True): _Role.COPIED_IN_AND_OUT,
}


class _Excerpt:
    """Excerpts of one `form` differ only in their buffers and scalars."""

    def __init__(self, entries: list[Entry], forms: dict[Hashable, int]) -> None:
        numbers: dict[ProgramBuffer, int] = {}
        form: list[Any] = []
        self.entries, self.scalars = entries, list[Any]()
        for entry in entries:
            form += [(numbers.setdefault(view[0], len(numbers)), view[1:]) for view in views_of(entry)]
            if type(entry) is LaunchEntry:
                form.append((entry.overload, entry.ranges, entry.workgroup))
                self.scalars += entry.scalars
            else:
                form.append(type(entry))
        self.buffers = list(numbers)
        form += [(buffer.nbytes, buffer.backend) for buffer in numbers]
        form += [each for each in self.scalars if isinstance(each, int)]  # these decide which cells a launch touches
        self.form = forms.setdefault(tuple(form), len(forms))


class _TemplateRanges(tuple[range, ...]):
    """A launch's in a template. A copy gets those of its own excerpt, which say how far the function had got."""

    position: int


class _Template(NamedTuple):
    entries: list[Entry]
    before: dict[ProgramBuffer, int]  # stands for the excerpt's buffer at this position, as the excerpt finds it
    after: dict[ProgramBuffer, int]  # and as it leaves it
    temporaries: list[ProgramBuffer]


class Templates:
    """Those of one program."""

    def __init__(self, optimise: Callable[[Record], Record]) -> None:
        self._optimise = optimise
        self._forms: dict[Hashable, int] = {}
        self._templates: dict[Hashable, _Template] = {}
        self._rewritten: dict[int, set[int]] = {}  # by form

    def optimised(self, record: Record) -> Record:
        if not all(map(is_editable, record.entries)):
            return self._optimise(record)
        excerpts, inputs, outputs = self._cut(record.entries), set(record.inputs), set(record.outputs)
        firsts = {buffer: excerpt for excerpt in reversed(excerpts) for buffer in excerpt.buffers}
        varying, parts = _varying_scalars(excerpts), []
        live = {buffer: buffer for buffer in inputs | outputs}  # each with the buffer from which later excerpts read it
        for excerpt in reversed(excerpts):
            roles, rewritten = [], self._mostly_written(excerpt)
            for n, buffer in enumerate(excerpt.buffers):
                is_old = firsts[buffer] is not excerpt
                if buffer in inputs or buffer in outputs:
                    roles.append(_Role.INPUT if is_old or buffer in inputs else _Role.OUTPUT)
                elif is_old or buffer in live:
                    roles.append(_COPIED[is_old, buffer in live] if n in rewritten else _Role.INPUT)
                else:
                    roles.append(_Role.LOCAL)
            parts.append(self._placed(record, excerpt, tuple(roles), varying[excerpt.form], live))
        result = replace(record, entries=[entry for part in reversed(parts) for entry in part])
        return coalesce(result) if len(excerpts) > 1 else result

    def _cut(self, entries: list[Entry]) -> list[_Excerpt]:
        starts = [0, *[n for n, entry in enumerate(entries) if n and entry.starts_step], len(entries)]
        if len(entries) >= _LONG_RECORD:
            starts = _grouped(starts)
        steps = {a: _Excerpt(entries[a:b], self._forms) for a, b in zip(starts, starts[1:]) if b - a >= _LEAST_STEP}
        counts = Counter(step.form for step in steps.values())
        steps = {start: step for start, step in steps.items() if counts[step.form] > 1}
        lengths = {step.form: len(step.entries) for step in steps.values()}
        if sum(length * (counts[form] - 1) for form, length in lengths.items()) < _LEAST_SAVING:
            steps = {}
        cuts = sorted({0, len(entries), *steps, *[start + len(step.entries) for start, step in steps.items()]})
        return [steps.get(a) or _Excerpt(entries[a:b], self._forms) for a, b in zip(cuts, cuts[1:])]

    def _mostly_written(self, excerpt: _Excerpt) -> set[int]:
        """The positions of the buffers whose copies, should they stay, cost little beside the excerpt's writes."""
        if excerpt.form not in self._rewritten:
            views = [view for entry in excerpt.entries for view in entry.writes]
            large = {v.buffer for v in views if 4 * math.prod(v.shape) * v.dtype.itemsize >= v.buffer.nbytes > 0}
            self._rewritten[excerpt.form] = {n for n, buffer in enumerate(excerpt.buffers) if buffer in large}
        return self._rewritten[excerpt.form]

    def _placed(
        self,
        record: Record,
        excerpt: _Excerpt,
        roles: tuple[_Role, ...],
        varying: set[int],
        live: dict[ProgramBuffer, ProgramBuffer],
    ) -> list[Entry]:
        """The excerpt's optimised entries. It updates `live` to the excerpt's start."""
        parameters: dict[Hashable, tuple[Parameter, Any]] = {}
        scalars = [
            parameters.setdefault(_identity(each), (Parameter(len(parameters)), each))[0]
            if type(each) is Parameter or n in varying
            else each
            for n, each in enumerate(excerpt.scalars)
        ]
        key = excerpt.form, roles, *map(_identity, scalars)
        if key not in self._templates:
            self._templates[key] = self._template(record, excerpt, roles, scalars)
        template, buffers = self._templates[key], excerpt.buffers
        homes = {each: temporary_like(each, each.nbytes) for each in template.temporaries}
        for each, n in template.after.items():
            homes[each] = live.pop(buffers[n])
        for each, n in template.before.items():
            homes[each] = live.setdefault(buffers[n], temporary_like(buffers[n], each.nbytes))
        values = [value for _, value in parameters.values()]
        return [_copied(entry, excerpt, homes, values) for entry in template.entries]

    def _template(self, record: Record, excerpt: _Excerpt, roles: Sequence[_Role], scalars: Sequence[Any]) -> _Template:
        before, after = dict[ProgramBuffer, int](), dict[ProgramBuffer, int]()
        inputs, outputs = list[ProgramBuffer](), list[ProgramBuffer]()
        entries, copies_out = list[Entry](), list[Entry]()
        for n, (buffer, role) in enumerate(zip(excerpt.buffers, roles)):
            if role in (_Role.INPUT, _Role.OUTPUT):
                (inputs if role is _Role.INPUT else outputs).append(buffer)
                before[buffer] = n
            if role in (_Role.COPIED_IN, _Role.COPIED_IN_AND_OUT):
                inputs.append(old := temporary_like(buffer, buffer.nbytes))
                entries.append(CopyEntry(_all_of(buffer), _all_of(old)))
                before[old] = n
            if role in (_Role.COPIED_OUT, _Role.COPIED_IN_AND_OUT):
                outputs.append(new := temporary_like(buffer, buffer.nbytes))
                copies_out.append(CopyEntry(_all_of(new), _all_of(buffer)))
                after[new] = n
        rest = iter(scalars)
        for position, entry in enumerate(excerpt.entries):
            if type(entry) is LaunchEntry:
                ranges = _TemplateRanges(entry.ranges)
                ranges.position = position
                entry = replace(entry, ranges=ranges, scalars=[next(rest) for _ in entry.scalars])
            entries.append(entry)
        entries = self._optimise(Record(record.backend, entries + copies_out, inputs, outputs)).entries
        used = dict.fromkeys(view.buffer for entry in entries for view in views_of(entry))
        temporaries = [buffer for buffer in used if buffer not in before and buffer not in after]
        return _Template(entries, {buffer: n for buffer, n in before.items() if buffer in used}, after, temporaries)


def _grouped(starts: Sequence[int]) -> list[int]:
    """Without those that lie between short steps, until these make up a long one."""
    kept = [starts[0]]
    for start, following in zip(starts[1:], [*starts[2:], math.inf]):
        if start - kept[-1] >= _LEAST_STEP or following - start >= _LEAST_STEP:
            kept.append(start)
    return kept


def _all_of(buffer: ProgramBuffer) -> BufferView:
    return buffer.bytes_at(buffer.address, buffer.nbytes)


def _identity(scalar: Any) -> tuple[Any, Any]:
    return type(scalar), scalar or str(scalar)  # -0.0 is not 0.0


def _varying_scalars(excerpts: Sequence[_Excerpt]) -> dict[int, set[int]]:
    """By form, the positions of those that differ between its excerpts, as a time does."""
    varying, firsts = defaultdict[int, set[int]](set), dict[int, list[Any]]()
    for excerpt in excerpts:
        scalars = list(map(_identity, excerpt.scalars))
        if scalars != (first := firsts.setdefault(excerpt.form, scalars)):
            varying[excerpt.form].update(n for n, (a, b) in enumerate(zip(scalars, first)) if a != b)
    return varying


def _copied(entry: Entry, excerpt: _Excerpt, homes: dict[ProgramBuffer, ProgramBuffer], values: Sequence[Any]) -> Entry:
    views = [BufferView(homes[view.buffer], *view[1:]) for view in views_of(entry)]
    if type(entry) is not LaunchEntry:
        return FillEntry(*views) if type(entry) is FillEntry else CopyEntry(views[1], views[0])
    ranges = entry.ranges
    if type(ranges) is _TemplateRanges and type(own := excerpt.entries[ranges.position]) is LaunchEntry:
        ranges = own.ranges
    scalars = [values[each.position] if type(each) is Parameter else each for each in entry.scalars]
    return LaunchEntry(entry.overload, ranges, views, scalars, entry.workgroup)

"""Leaves a launch with one argument for each view that it accesses, and no others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ka.compiler.passes.simplify import simplify
from ka.ir import Kernel, Memory, Op, Param, Rewriter, Value
from ka.launch.overloads import Overload
from ka.program.fusion.derived import derive
from ka.program.record import LaunchEntry


class _Trimmed(NamedTuple):
    overload: Overload
    kept: list[int]
    # The extents and strides that it uses of the arrays that went, which are scalars now: an array, an axis, and the
    # size of an element if it is a stride.
    words: list[tuple[int, int, int]]


def trim_arguments(entry: LaunchEntry) -> LaunchEntry:
    overload, views = entry.overload, entry.views
    if overload.routine:
        return entry
    accessed = overload.remembered("accessed", lambda: _accessed(overload.prepared()))
    if len({views[n] for n in accessed}) == len(views):
        return entry
    firsts = {views[n]: n for n in reversed(accessed)}
    merged = tuple([(n, firsts[views[n]]) for n in accessed])
    trimmed, kept, words = overload.remembered(("trimmed", merged), lambda: _trimmed(overload, dict(merged)))
    numbers = [views[n].strides[axis] // size if size else views[n].shape[axis] for n, axis, size in words]
    return LaunchEntry(trimmed, entry.ranges, [views[n] for n in kept], [*entry.scalars, *numbers], entry.workgroup)


def _accessed(kernel: Kernel) -> list[int]:
    memories = {op.memory for op in kernel.body.walk()}
    return [n for n, array in enumerate(kernel.arrays) if array in memories]


def _trimmed(overload: Overload, firsts: dict[int, int]) -> _Trimmed:
    """`firsts` gives, for each array that is accessed, the first one with the same view."""
    source, kept = overload.prepared(), sorted(set(firsts.values()))
    kernel = source.with_body(source.body)
    kernel.arrays = [source.arrays[n] for n in kept]
    written = {firsts[n] for n in overload.writes if n in firsts}
    kernel.overlaps = tuple(tuple(map(kept.index, each)) for each in _overlaps(source.overlaps, firsts, written))
    given = {value for array in kernel.arrays for value in array.shape + array.strides}
    redirecting = _Redirecting(kernel, {source.arrays[n]: source.arrays[first] for n, first in firsts.items()})
    for n, first in firsts.items():
        pairs = zip(source.arrays[n].shape, source.arrays[first].shape)
        redirecting.renamed |= {old: new for old, new in pairs if old not in given}
    kernel = simplify(redirecting.run())
    words, missing = [], kernel.body.used_values() - given
    for n, array in enumerate(source.arrays):
        for values, size in ((array.shape, 0), (array.strides, array.type.size)):
            for axis, value in enumerate(values):
                if isinstance(value, Param) and value in missing:
                    missing.remove(value)
                    kernel.scalars.append(value)
                    words.append((n, axis, size))
    return _Trimmed(derive(kernel, overload), kept, words)


def _overlaps(old: Sequence[Sequence[int]], firsts: dict[int, int], written: set[int]) -> list[list[int]]:
    sets: list[set[int]] = []
    for members in old:
        joined = {firsts[n] for n in members if n in firsts}
        sets = [each for each in sets if not each & joined] + [joined.union(*[each for each in sets if each & joined])]
    folded = {firsts[n] for members in old for n in members if n in firsts and members.count(n) > 1}
    found = [sorted(each) if len(each) > 1 else [*each & folded] * 2 for each in sets if each & written]
    return [members for members in found if members]


class _Redirecting(Rewriter):
    def __init__(self, source: Kernel, arrays: dict[Memory, Memory]) -> None:
        super().__init__(source)
        self._arrays = arrays

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.memory not in self._arrays:
            return self.copy(op, args)
        types = [result.type for result in op.results]
        return self.emit(op.name, args, types, attr=op.attr, memory=self._arrays[op.array])

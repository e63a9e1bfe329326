"""Merges each run of index checks into one, placed where the first was.

What a faulting launch wrote is unspecified, so a check may move above loads, stores and barriers. It may not
pass a print, another kind of fault or a loop that might never end, and nothing moves above it but pure ops.
"""

from __future__ import annotations

from collections.abc import Iterable

from ka.compiler.analysis.affine import split
from ka.compiler.passes.algebra import NEAR
from ka.ir import Block, Builder, Kernel, Op, Value, const
from ka.ir.ops import OBSERVABLE, PURE
from ka.ir.sites import Access, IndexSite, Subscript, Term, checked_pairs

MAX_WORDS = 64  # in a merged payload: all are in registers at once, and it must stay well below MAX_PAYLOAD


def merge_checks(kernel: Kernel) -> None:
    """In place."""
    _merge_block(Builder(kernel), kernel.body)


def _merge_block(builder: Builder, block: Block) -> bool:
    """Returns whether a check may not move past the block."""
    ops, block.ops = block.ops, []
    run, blocks_checks = _CheckRun(builder, block), False
    for position, op in enumerate(ops):
        observable = any([_merge_block(builder, inner) for inner in op.blocks]) or op.name in OBSERVABLE  # noqa: C419
        blocks_checks |= observable
        if observable and (pairs := checked_pairs(op)):
            if not run.admits(op):
                run = run.finish()
            run.add(op, pairs)
        elif run.accesses and not observable:
            run.later[op] = position
        else:
            run = run.finish() if run.accesses else run
            block.ops.append(op)
    run.finish()
    return blocks_checks


def _near(value: Value) -> tuple[Value | None, int]:
    base, offset = split(value)
    return (base, offset) if base is None or abs(offset) < NEAR else (value, 0)


class _CheckRun:
    """Checks being gathered at the end of `block`. The `later` ops, with their positions, will follow them."""

    def __init__(self, builder: Builder, block: Block) -> None:
        self.builder = builder
        self.block = block
        self.later: dict[Op, int] = {}
        self.accesses: list[Access] = []
        self.payload: dict[Value, int] = {}
        self.offsets: dict[Value | None, dict[Value, set[int]]] = {}  # by base, then extent

    def admits(self, check: Op) -> bool:
        """If so, what the check needs has been moved up."""
        if len(self.payload) + len(check.args) > MAX_WORDS:
            return False
        needed = self._needed(check.args)
        if needed is None:
            return False
        self.block.ops += sorted(needed, key=self.later.pop)
        return True

    def _needed(self, values: Iterable[Value]) -> set[Op] | None:
        needed, pending = set(), list(values)
        while pending:
            op = pending.pop().op
            if op and op in self.later and op not in needed:
                if op.name not in PURE:
                    return None
                needed.add(op)
                pending += op.args
        return needed

    def add(self, check: Op, pairs: list[tuple[Value, Value]]) -> None:
        terms = []
        for value in check.args[1:]:
            base, offset = _near(value)
            terms.append(Term(self.payload.setdefault(base, len(self.payload)) if base else None, offset))

        def moved(term: Term) -> Term:
            if term.slot is None:
                return term
            new = terms[term.slot]
            return Term(new.slot, new.offset + term.offset) if term.offset else new

        for array, subscripts, item, location in check.attr.accesses:
            axes = [Subscript(moved(at), moved(extent), moved(origin), end) for at, extent, origin, end in subscripts]
            self.accesses.append(Access(array, tuple(axes), tuple(map(moved, item)), location))
        for index, extent in pairs:
            base, offset = _near(index)
            self.offsets.setdefault(base, {}).setdefault(extent, set()).add(offset)

    def finish(self) -> _CheckRun:
        """Emit the check, and return an empty run."""
        if self.accesses:
            builder = self.builder
            builder.block, builder.location = self.block, self.accesses[0].location
            indices, extents = [], []
            for base, by_extent in self.offsets.items():
                for offset, extent in _extremes(by_extent, base is None):
                    indices.append(builder.op("add", base, offset) if base else const(offset))
                    extents.append(extent)
            builder.emit("check", (builder.bounds(indices, extents), *self.payload), attr=IndexSite((*self.accesses,)))
            self.block.ops += self.later
        return _CheckRun(self.builder, self.block)


def _extremes(by_extent: dict[Value, set[int]], constant: bool) -> Iterable[tuple[int, Value]]:
    """The highest offset against each extent, and the lowest of all, which shows that none is negative."""
    tests = [(max(offsets), extent) for extent, offsets in by_extent.items()]
    lowest = min(((min(offsets), extent) for extent, offsets in by_extent.items()), key=lambda test: test[0])
    implied = any(offset == lowest[0] for offset, _ in tests) or (constant and lowest[0] >= 0)
    return tests if implied else [lowest, *tests]

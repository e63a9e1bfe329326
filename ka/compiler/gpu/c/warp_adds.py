"""Spells a batch of adds that a warp makes together. `ka.compiler.gpu.passes.joint_adds` chooses them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ka.compiler.gpu.c import ptx
from ka.compiler.gpu.c.atomics import atomic
from ka.compiler.gpu.c.dialect import STORED_TYPES
from ka.compiler.gpu.c.groups import shuffle
from ka.compiler.gpu.c.scalars import Scalars
from ka.ir import Scope, Type
from ka.ir.folding import neutral
from ka.ir.hints import COLLIDING_ADD, SCATTERED_ADD, SLIDING_ADD, WARP


class AddBatch(NamedTuple):
    kind: str  # one of `JOINT_ADDS`
    type: Type  # of the cells
    share: Type  # of the values, which may be narrower
    scope: Scope
    offset: Type  # of `at`
    adds: int
    shifts: tuple[int, ...] | None  # of each pointer from the first, ascending, if those are constants


def warp_adds(scalars: Scalars, batch: AddBatch, is_called: bool = False) -> str:
    """The name of a function of `at`, then of each add's pointer and value, which adds the value at `pointer + at`.

    Nothing promises that a warp is together here, or in the same trip of a loop, so it looks.
    """
    spelling = _WarpSpelling(scalars, batch)
    lines = [f"{spelling.add}({f'p0 + {n}' if spelling.is_run else f'p{n}'} + at, a{n});" for n in range(batch.adds)]
    if scalars.dialect.ptx_version:
        ways = {COLLIDING_ADD: spelling.deal, SLIDING_ADD: spelling.slide, SCATTERED_ADD: spelling.transpose}
        lines = [
            f"const u32 lane = {scalars.helper('lane', 'u32', 'void', ptx.LANE)}();",
            f"if ({spelling.condition()}) {{",
            *(f"  {line}" for line in ways[batch.kind]()),
            "  return;",
            "}",
            *lines,
        ]
    pointer, share = f"{scalars.dialect.spaces[batch.scope]}{spelling.cell} *", spelling.share
    parameters = f"{batch.offset} at" + "".join(f", {pointer}p{n}, {share} a{n}" for n in range(batch.adds))
    layout = "_".join(map(str, batch.shifts or ())) if batch.kind == SLIDING_ADD else "run" * spelling.is_run
    name = f"{batch.kind}s{batch.adds}_{batch.offset}_{batch.scope.value}_{batch.type}_{batch.share}_{layout}"
    return scalars.helper(name.rstrip("_"), "void", parameters, "\n".join(lines), is_called)


class _WarpSpelling:
    def __init__(self, scalars: Scalars, batch: AddBatch) -> None:
        self.scalars, self.batch = scalars, batch
        self.cell, self.share = STORED_TYPES[batch.type], STORED_TYPES[batch.share]
        self.add = atomic(scalars, "add", batch.type, batch.scope, used=False)
        self.is_run = batch.shifts == tuple(range(batch.adds))

    def _move(self, mode: str, type: Type, value: str, lane: str | int) -> str:
        return f"{shuffle(self.scalars, mode, type)}(~0U, {value}, {lane})"

    def _sum(self, type: Type, a: str, b: str) -> str:
        return self.scalars.elementwise("add", type, a, b)

    def condition(self) -> str:
        whole = f"{self.scalars.helper('active_lanes', 'u32', 'void', ptx.ACTIVE_LANES)}() == ~0U"
        if self.batch.kind == SCATTERED_ADD:
            return whole
        agree, offset = self.scalars.helper("all_lanes", "bool", "bool a", ptx.ALL_LANES), self.batch.offset
        distance = self.scalars.elementwise("sub", offset, "at", self._move("idx", offset, "at", 0))
        return f"{whole} && {agree}({distance} == {f'({offset})lane' if self.batch.kind == SLIDING_ADD else 0})"

    def _pointer(self) -> Iterator[str]:
        """Leaves in `p0` the pointer whose number is `slot`."""
        if self.is_run:
            yield "p0 += slot;"
            return
        for bit in range((self.batch.adds - 1).bit_length()):
            for n in range(0, self.batch.adds - (1 << bit), 2 << bit):
                yield f"p{n} = slot & {1 << bit} ? p{n + (1 << bit)} : p{n};"

    def deal(self) -> Iterator[str]:
        """All lanes have the same cells. At each step two lanes share out their values, and each goes on with the sums
        of its half, until a lane holds at most one cell's total.
        """
        type, count = self.batch.share, self.batch.adds
        yield f"int slot = 0, held = {count}; bool up; {self.share} kept, taken;"
        for distance in (16, 8, 4, 2, 1):
            half = (count + 1) // 2
            yield f"up = (lane & {distance}) != 0;"
            yield f"slot += up ? {half} : 0; held = up ? held - {half} : held < {half} ? held : {half};"
            for n in range(half):
                if (other := n + half) < count:
                    yield f"kept = up ? a{other} : a{n};"
                    yield f"taken = {self._move('bfly', type, f'up ? a{n} : a{other}', distance)};"
                else:
                    yield f"kept = a{n}; taken = {self._move('bfly', type, f'a{n}', distance)};"
                yield f"a{n} = {self._sum(type, 'kept', 'taken')};"
            count = half
        yield from self._pointer()
        yield f"if (held > 0) {self.add}(p0 + at, a0);"

    def slide(self) -> Iterator[str]:
        """Each lane's cells are one on from the last's. A lane sums what falls on its first, or on the one that lies a
        warp beyond that.
        """
        type, shifts = self.batch.type, self.batch.shifts
        assert shifts
        yield f"{self.cell} own = a0, beyond = {self.scalars.literal(neutral('add', type))}, taken;"
        for n, shift in list(enumerate(shifts))[1:]:
            yield f"taken = {self._move('idx', self.batch.share, f'a{n}', f'(lane - {shift}) & {WARP - 1}')};"
            yield f"if (lane + 1 > {shift}) own = {self._sum(type, 'own', 'taken')};"
            yield f"else beyond = {self._sum(type, 'beyond', 'taken')};"
        yield f"{self.add}(p0 + at, own);"
        yield f"if (lane < {shifts[-1]}) {self.add}(p0 + at + {WARP}, beyond);"

    def transpose(self) -> Iterator[str]:
        """Each lane has a few neighbouring cells of its own. A run of lanes swaps values until each has one slot of all
        their batches, so that one atomic covers an item's cells. Successive items with the same cells are summed.
        """
        type, share, offset, count = self.batch.type, self.batch.share, self.batch.offset, self.batch.adds
        width = 1 << (count - 1).bit_length()
        yield f"const int slot = lane & {width - 1}; bool up;"
        yield f"{self.share} taken{''.join(f', a{n} = 0' for n in range(count, width))};"
        for distance in (1 << bit for bit in range(width.bit_length() - 1)):
            yield f"up = (lane & {distance}) != 0;"
            for n, other in ((n, n + distance) for n in range(width) if not n & distance):
                yield f"taken = {self._move('bfly', share, f'up ? a{n} : a{other}', distance)};"
                yield f"a{n} = up ? taken : a{n}; a{other} = up ? a{other} : taken;"
        yield from self._pointer()
        for n in range(width):
            yield f"const {offset} at{n} = {self._move('idx', offset, 'at', f'lane - slot + {n}')};"
        yield f"if (slot >= {count}) return;"
        yield f"{self.cell} total = a0;"
        for n, following in pairwise(range(width)):
            yield f"if (at{n} != at{following}) {self.add}(p0 + at{n}, total);"
            more = self._sum(type, "total", f"a{following}")
            yield f"total = at{n} != at{following} ? a{following} : {more};"
        yield f"{self.add}(p0 + at{width - 1}, total);"

"""Bounds how many shares one launch adds to a cell of each shadow, and so chooses the type that they are added in.

Note: crowding. A load runs once for each value of its *variables*: the item's position, and the trips of the loops
around it. Its indices and the conditions that guard it are *clues*, which leave few of those values for any one cell.
An array is *crowded* unless they prove that it gets at most `FEW`. Whatever is not understood gives no clue, so a
weakness here costs time, not accuracy. The bound depends on the launch: `i % n` is a stencil or a broadcast.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from ka.abi.contract import Limits
from ka.ad.tape_storage import SOURCES
from ka.compiler.autodiff.interface import FEW, FormulaStep, LoadPattern, LoadSummary, Widening
from ka.device.recording import deferred_on, is_compiling
from ka.dtypes import HALVES, is_half, named
from ka.launch.record import Launch
from ka.memory import geometry, overlap
from ka.memory.arrays import Array
from ka.memory.overlap import Overlaps
from ka.memory.views import view_of
from ka.tracked import at_run_time, concrete, example, primal

TOLERABLE = 512  # to within 1e-5, where widening has a price: in a convolution's image, or between launches
_LARGE = 1 << 15
_SPARSE = 64  # elements for each share, past which hashing the shares costs less than clearing and rounding them all
_ENDLESS = 1 << 36  # stands for the trips of a loop that nothing bounds
_SOURCES = SOURCES | {"scalar": lambda launch, n: primal(launch.scalars[n])}
_ROOM = 7 / 8  # of local and private memory; backends need some for group operations


class Shares(NamedTuple):
    """Bounds for one array in one launch."""

    of_a_cell: int
    in_all: int


def sum_dtype(limits: Limits) -> str:
    """Of long sums. Those in float32 are compensated."""
    return "float64" if limits.has_float64 else "float32"


class ShareCounter:
    """For one kernel, with one pattern of overlap."""

    def __init__(self, reads: LoadSummary) -> None:
        self._reads = reads
        self._sources = [(_SOURCES[step.name], step.operands) for step in reads.steps if step.name in SOURCES]
        self._count = lru_cache(maxsize=256)(self._count_afresh)
        found: dict[tuple[Shares, ...], int] = {}
        self._number = lambda *given: found.setdefault((*self._count(*map(int, given)).values(),), len(found))

    def _count_afresh(self, *arguments: int) -> dict[int, Shares]:
        values = _StepValues(self._reads.steps, arguments)
        most = cache(values.most_on_one_cell)
        return {
            number: Shares(
                max(sum(alike * most(read) for read, alike in part) for part in parts),
                sum(alike * (values.runs(read) if read.variables else _ENDLESS) for read, alike in chain(*parts)),
            )
            for number, parts in self._reads.by_array.items()
        }

    def shares(self, launch: Launch) -> Mapping[int, Shares]:
        given = [source(launch, *operands) for source, operands in self._sources]
        if is_compiling() or deferred_on():  # a recording stands for all the integers that give these bounds
            concrete(at_run_time(self._number, *given))
        return self._count(*[int(example(each)) for each in given])

    def widening(
        self, launch: Launch, shadows: Mapping[int, Sequence[Array]], overlaps: Overlaps, width: int, in_program: bool
    ) -> Widening:
        """A program gives float32 shadows for float16 arrays, and shares a wide shadow among its launches."""
        written = launch.overload.writes
        shares, overlapping = self.shares(launch), {n for members in overlaps for n in members}
        counts = {n: bounds.of_a_cell for n, bounds in shares.items()}
        for n in overlapping & counts.keys():
            counts[n] *= repeats(shadows.get(n, launch.arrays[n : n + 1]))
        for members in overlaps:
            counts.update(dict.fromkeys(members, sum(counts.get(n, 0) for n in set(members))))
        limits = launch.backend.device.limits
        sizes = {}  # of a widened cell, in bytes
        for n in sorted({*shadows, *written, *overlapping}):
            code, count = _code(launch.arrays[n]), counts.get(n, 0)
            if code in "efF" and count > FEW and (count > TOLERABLE or distinct(launch.arrays[n]).size < _LARGE):
                sizes[n] = 8
            elif code == "e" and (in_program or count > 1):
                sizes[n] = 4
        for members in overlaps:  # their shadows share bytes
            if any(sizes.get(n) == 8 for n in members):
                sizes.update({n: 8 for n in members if _code(launch.arrays[n]) in "efF"})
        if self._reads.scratch:
            sizes |= self._scratch_sizes(counts, limits, width)
        widest = sum_dtype(limits)
        types = tuple([(n, widest if size == 8 else "float32") for n, size in sizes.items()])
        if widest == "float32":
            return Widening(types, compensated=tuple([n for n, size in sizes.items() if size == 8]))
        alone = () if in_program else [n for n in sizes if n in shadows and n not in written and n not in overlapping]
        sparse = [n for n in alone if launch.arrays[n].size > _LARGE + _SPARSE * shares[n].in_all]
        return Widening(types, sparse=tuple(sparse))

    def _scratch_sizes(self, counts: Mapping[int, int], limits: Limits, width: int) -> dict[int, int]:
        """As wide as there is room for: float16 to float32 first, and then eight bytes for the most crowded."""
        sizes = {each: named(each.dtype).itemsize for each in self._reads.scratch}
        room = {True: limits.local_bytes * _ROOM, False: limits.private_bytes * _ROOM}
        for each, size in sizes.items():
            room[each.is_local] -= each.size * size * (1 + width * ("float" in each.dtype))
        narrow = [each for each in sizes if each.dtype in (*HALVES, "float32")]
        narrow.sort(key=lambda each: -counts.get(each.number, 0))
        wishes = [(each, 4) for each in narrow if each.dtype in HALVES]
        wishes += [(each, 8) for each in narrow if counts.get(each.number, 0) > FEW]
        granted = {}
        for each, size in wishes:
            if (more := each.size * width * (size - sizes[each])) <= room[each.is_local]:
                room[each.is_local] -= more
                granted[each.number] = sizes[each] = size
        return granted


def _code(array: Array) -> str:
    return "e" if is_half(array.dtype) else array.dtype.char


def repeats(arrays: Iterable[Array]) -> int:
    """At most how many elements of one of the arrays are one cell."""
    most = 1
    for array in filter(overlap.overlaps_itself, arrays):
        rest = distinct(array)
        most = max(most, array.size // (max(rest.shape, default=1) if overlap.overlaps_itself(rest) else rest.size))
    return most


def distinct(array: Array) -> Array:
    """Without its broadcast repeats."""
    shape = geometry.distinct(array.shape, array.strides)
    return view_of(array, 0, shape, array.strides)


class _BoundedSum(NamedTuple):
    """A sum of multiples of variables, each of which counts from zero, plus anything from `low` to `high`."""

    terms: dict[int, int]
    low: int
    high: int

    @property
    def constant(self) -> int | None:
        return self.low if self.low == self.high and not self.terms else None


def _sum(*parts: tuple[_BoundedSum, int]) -> _BoundedSum:
    terms: dict[int, int] = {}
    low = high = 0
    for value, scale in parts:
        for variable, factor in value.terms.items():
            terms[variable] = terms.get(variable, 0) + scale * factor
        ends = scale * value.low, scale * value.high
        low, high = low + min(ends), high + max(ends)
    return _BoundedSum({variable: factor for variable, factor in terms.items() if factor}, low, high)


def _anything(dtype: str) -> _BoundedSum:
    limits = np.iinfo(dtype)
    return _BoundedSum({}, limits.min, limits.max)


class _StepValues:
    """The steps in one launch. Quotients and remainders are variables of their own."""

    def __init__(self, steps: Sequence[FormulaStep], arguments: Sequence[int]) -> None:
        self.extents: dict[int, int] = {}
        self.values: list[_BoundedSum] = []
        self.zeros: list[tuple[set[int], _BoundedSum]] = []  # each quotient and remainder, and the sum that ties them
        self._divisions: dict[tuple[int, int], tuple[_BoundedSum, _BoundedSum]] = {}
        given = iter(arguments)
        for step in steps:
            value = _BoundedSum({}, (number := next(given)), number) if step.name in SOURCES else self._compute(step)
            if step.dtype:
                (low, high), whole = self._ends(value), _anything(step.dtype)
                value = value if whole.low <= low and high <= whole.high else whole  # it may have wrapped
            self.values.append(value)

    def _ends(self, value: _BoundedSum) -> tuple[int, int]:
        reaches = [factor * (self.extents[variable] - 1) for variable, factor in value.terms.items()]
        return value.low + sum(min(n, 0) for n in reaches), value.high + sum(max(n, 0) for n in reaches)

    def _variable(self, number: int, extent: int, first: int = 0) -> _BoundedSum:
        self.extents[number] = extent
        return _BoundedSum({number: 1} if extent > 1 else {}, first, first)

    def _compute(self, step: FormulaStep) -> _BoundedSum:
        name, dtype, operands = step
        if name == "variable":
            count, multiple = self._ends(self.values[operands[0]])[1], operands[1]
            return self._variable(len(self.values), max(1, min(count + -count % multiple, _ENDLESS)))
        if name == "sum":
            return _sum(*[(self.values[n], factor) for n, factor in operands])
        if name == "unknown":
            return _anything(dtype)
        a, b = self.values[operands[0]], self.values[operands[-1]]
        if name in ("cast", "neg"):
            return a if name == "cast" else _sum((a, -1))
        if name in ("add", "sub"):
            return _sum((a, 1), (b, 1 if name == "add" else -1))
        if name in ("min", "max", "select"):
            return self._either(name, a, b)
        if name == "mul":
            for value, factor in ((a, b.constant), (b, a.constant)):
                if factor is not None:
                    return _sum((value, factor))
            products = [x * y for x in self._ends(a) for y in self._ends(b)]
            return _BoundedSum({}, min(products), max(products))
        number = b.constant
        if number is not None and name in ("shl", "shr") and 0 <= number < 64:
            if name == "shl":
                return _sum((a, 1 << number))
            name, number = "floordiv", 1 << number
        elif number is not None and name == "and" and not number & (number + 1):
            name, number = "mod", number + 1
        if number is None or number <= 0 or name not in ("floordiv", "mod"):
            return _anything(dtype)
        return self._divided(operands[0], number)[name == "mod"]

    def _divided(self, step: int, divisor: int) -> tuple[_BoundedSum, _BoundedSum]:
        if (step, divisor) not in self._divisions:
            whole, here = self.values[step], len(self.values)
            low, high = (end // divisor for end in self._ends(whole))
            quotient = self._variable(here, high - low + 1, low)
            remainder = _sum((whole, 1), (quotient, -divisor))
            if low < high:
                exact, remainder = remainder, self._variable(~here, divisor)
                self.zeros.append(({here, ~here}, _sum((exact, 1), (remainder, -1))))
            self._divisions[step, divisor] = quotient, remainder
        return self._divisions[step, divisor]

    def _either(self, name: str, a: _BoundedSum, b: _BoundedSum) -> _BoundedSum:
        """One of the two, as whichever has more terms plus how far from that it can be."""
        if name == "select" and a.terms == b.terms:
            return _BoundedSum(a.terms, min(a.low, b.low), max(a.high, b.high))
        if name == "select" or not (a.terms or b.terms):
            lows, highs = zip(self._ends(a), self._ends(b))
            return _BoundedSum({}, (max if name == "max" else min)(lows), (min if name == "min" else max)(highs))
        a, b = (a, b) if len(a.terms) >= len(b.terms) else (b, a)
        low, high = map(min if name == "min" else max, self._ends(_sum((b, 1), (a, -1))), (0, 0))
        return _BoundedSum(a.terms, a.low + low, a.high + high)

    def runs(self, read: LoadPattern) -> int:
        return math.prod(self.extents[variable] for variable in read.variables)

    def most_on_one_cell(self, read: LoadPattern) -> int:
        """Takes the clues one at a time, the most telling first. Any order would give a true bound."""
        clues = []  # each is a sum of terms, and the width of a range that holds it
        for step, most in read.clues:
            value = self.values[step]
            clues.append((value.terms, value.high - value.low if most is None else most - self._ends(value)[0]))
        for parts, zero in reversed(self.zeros):
            if any(parts & terms.keys() for terms, _ in clues):
                clues.append((zero.terms, zero.high - zero.low))
        settled: set[int] = set()
        ways, best = 1, self.runs(read)
        while clues := [(terms, width) for terms, width in clues if not settled.issuperset(terms)]:
            count, n = min((self._solutions(terms, width, settled), n) for n, (terms, width) in enumerate(clues))
            ways *= count
            settled.update(clues[n][0])
            best = min(best, ways * math.prod(self.extents[v] for v in read.variables if v not in settled))
        return best

    def _solutions(self, terms: Mapping[int, int], width: int, settled: Collection[int]) -> int:
        """A variable has only as many values as the finer ones and the width can make up for."""
        count, slack = 1, max(width, 0)
        for factor, extent in sorted((abs(n), self.extents[v]) for v, n in terms.items() if v not in settled):
            count *= min(extent, slack // factor + 1)
            slack += factor * (extent - 1)
        return count

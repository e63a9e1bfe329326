"""What one launch of a prepared kernel does to each array, given its ranges, shapes and some of its integers.

Every answer is certain. Cells are told apart by their indices, so whoever asks must see to overlap between arrays.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from ka.compiler.analysis import intervals
from ka.compiler.analysis.affine import Form, combination, summands
from ka.compiler.analysis.conditions import implied, inequalities
from ka.compiler.analysis.intervals import LIMITS, Interval
from ka.compiler.analysis.linear import LinearForm
from ka.compiler.analysis.slices import Slice
from ka.ir import BOOL, I64, Block, Const, Kernel, Memory, Op, Scope, Value
from ka.ir.ops import PURE, WRITES

Box: TypeAlias = tuple[tuple[int, int], ...]  # on each axis, the first index and one past the last

_MAX_CELLS = 64  # of one array, that an item is found to own
_MAX_DEPTH = 8  # of the `and`, `or` and `not` that are followed
_MAX_FACTS = 64


class ShiftedAdd(NamedTuple):
    """Each item adds once, to the cell `origin + (position + turn) % size` on each axis of the range."""

    op: Op  # an atomic, or the store of the cell's old value and the shares
    shares: tuple[tuple[Value, bool], ...]  # and whether each is subtracted
    origin: tuple[int, ...]
    turn: tuple[int, ...]


class Wrap(NamedTuple):
    """An index `x % n` that is `x - laps * n`, or at one end of its range that plus or minus `n`."""

    op: Op
    laps: int
    is_below: bool  # that end is the low one


class ArrayFootprint(NamedTuple):
    reads: bool = False  # the contents from before the launch may matter
    writes: bool = False
    box: Box | None = None  # holds all that may be touched
    covered: Box | None = None  # all of it is stored
    only_adds: bool = False  # by atomics whose results are unused
    rereads: bool = False  # what it writes may be read within the launch
    # The accesses to each of an item's cells, if no two items share one. The first of each is in no loop, and the rest
    # lie within its block. `visited` is all of those cells, if every item gets to every first access.
    cells: tuple[tuple[Op, ...], ...] = ()
    visited: Box | None = None
    stored: Value | None = None  # by its only write, which covers `box`
    copied: Memory | None = None  # `stored` is a load from this, at the same indices
    adds: tuple[ShiftedAdd, ...] = ()  # if those are all that is done to it
    wraps: tuple[Wrap, ...] = ()  # among its indices


class _Touch(NamedTuple):
    op: Op
    indices: tuple[Form, ...]
    box: Box
    blocks: tuple[Block, ...]  # that it lies in, the outermost first
    is_certain: bool  # it is made by every item, on every trip
    is_repeated: bool


class Footprints:
    """What does not depend on the launch. Of the scalars, only those at `decisive` bear on the answers."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        ops = list(kernel.body.walk())
        self.used = Counter(
            value for op in ops for values in (op.args, *(b.yields for b in op.blocks)) for value in values
        )
        needed = Slice(kernel)
        for op in ops:
            needed.add(op.indices if op.memory else op.args[:1] if op.name in ("check", "if", "for") else ())
        self.needed = {op for op in needed.ops if op.name in PURE and not op.result.type.is_float}
        self.decisive = [n for n, each in enumerate(kernel.scalars) if each in needed.values and not each.type.is_float]

    def at(
        self, ranges: Sequence[range], shapes: Sequence[Sequence[int]], scalars: Sequence[int | None]
    ) -> tuple[list[ArrayFootprint], bool]:
        """One for each array, and whether the launch may fault or print. `scalars` are the decisive ones, if known."""
        kernel = self.kernel
        given: dict[Value, int] = {}
        for axis, ids in zip(kernel.axes, ranges):
            given |= {axis.size: len(ids), axis.start: ids.start, axis.step: ids.step}
            if isinstance(axis.workgroup, Const):
                given[axis.groups] = -(-len(ids) // axis.workgroup.value)
        for array, shape in zip(kernel.arrays, shapes):
            given.update(zip(array.shape, shape))
        given |= {kernel.scalars[n]: number for n, number in zip(self.decisive, scalars) if number is not None}
        walk = _Walk(self, ranges, given)
        return [walk.footprint(array) for array in kernel.arrays], walk.reports


class _Walk:
    """Follows each integer as an exact linear form, over atoms whose intervals are known."""

    def __init__(self, owner: Footprints, ranges: Sequence[range], given: Mapping[Value, int]) -> None:
        self.reports = False
        self._kernel, self._needed, self._used = owner.kernel, owner.needed, owner.used
        self._forms: dict[Value, Form] = {value: LinearForm({}, number) for value, number in given.items()}
        self._limits: dict[Value, Interval] = {}  # of atoms
        self._least: dict[Hashable, int] = {}  # of some sums of terms, in the current branch
        self._accesses: dict[Memory, list[_Touch]] = {}
        self._ids: dict[tuple[str, int], Form] = {}
        self._positions: set[Value] = set()
        self._is_padded = False
        self._wraps: dict[Value, Wrap] = {}
        self._sizes = list(map(len, ranges))
        self._remainders: dict[Form, tuple[Form, int]] = {}
        self._loops: dict[Block, tuple[Form, Form] | None] = {}  # by body: the counter and the count of a `for`
        for number, ids in enumerate(ranges):
            self._add_axis(number, len(ids))
        self._counters = set(self._positions)  # atoms that take every value of their intervals
        self._visit(self._kernel.body, (), is_certain=True, is_repeated=False)

    def _add_axis(self, number: int, size: int) -> None:
        workgroup = self._kernel.axes[number].workgroup
        width = workgroup.value if isinstance(workgroup, Const) else None
        if not self._kernel.skips_padding and (width is None or size % width):
            self._is_padded, size = True, -(-size // width) * width if width else 1 << 62
        position = self._ids["position", number] = self._atom((0, size - 1))
        self._positions.update(position.terms)
        self._ids["local_id", number] = self._atom((0, min(width or size, size) - 1))
        self._ids["group_id", number] = position if width == 1 else self._atom((0, (size - 1) // (width or 1)))

    # Integers

    def _atom(self, limits: Interval) -> Form:
        if limits[0] == limits[1]:
            return LinearForm({}, limits[0])
        atom = Value(I64)
        self._limits[atom] = limits
        return LinearForm({atom: 1})

    def _form(self, value: Value) -> Form:
        if isinstance(value, Const):
            return LinearForm({}, int(value.value))
        if value not in self._forms:
            self._forms[value] = self._atom(LIMITS[value.type])
        return self._forms[value]

    def _lowest(self, form: Form) -> int:
        total = 0
        for atom, n in form.terms.items():
            end = self._limits[atom][0] if n > 0 else -self._limits[atom][1]
            total += abs(n) * max(end, self._least.get(frozenset([(atom, 1 if n > 0 else -1)]), end))
        return max(total, self._least.get(frozenset(form.terms.items()), total)) + form.constant

    def _interval(self, form: Form) -> Interval:
        return self._lowest(form), -self._lowest(-form)

    def _learn(self, form: Form) -> None:
        """It is at least zero."""
        if form.terms and len(self._least) < _MAX_FACTS:
            key = frozenset(form.terms.items())
            self._least[key] = max(-form.constant, self._least.get(key, -form.constant))

    @contextmanager
    def _scope(self, condition: Value | None = None, truth: bool = True) -> Iterator[None]:
        outer, self._least = self._least, dict(self._least)
        for part, holds in implied(condition, truth) if condition else ():
            if part.op and part.op.args:
                for fact in inequalities(part.op, holds, self._form):
                    self._learn(fact)
        yield
        self._least = outer

    def _truth(self, condition: Value, depth: int = _MAX_DEPTH) -> bool | None:
        op = condition.op
        if op is None or op.name not in ("not", "and", "or", "bounds", "lt", "le", "eq", "ne") or not depth:
            low, high = self._interval(self._form(condition))
            return bool(low) if low == high else None
        if op.name in ("not", "and", "or"):
            parts = [self._truth(arg, depth - 1) for arg in op.args]
            if op.name == "not":
                return None if parts[0] is None else not parts[0]
            decisive = op.name == "or"
            return decisive if decisive in parts else None if None in parts else not decisive
        if op.args[0].type.is_float:
            return None
        forms = [self._form(arg) for arg in op.args]
        a, b = forms[:2]
        if op.name == "bounds":
            facts = [fact for i, n in zip(forms[::2], forms[1::2]) for fact in (i, n - i - 1)]
        else:
            facts = [a - b, b - a] if op.name in ("eq", "ne") else [b - a - (op.name == "lt")]
        if all(self._lowest(fact) >= 0 for fact in facts):
            return op.name != "ne"
        return op.name == "ne" if any(self._lowest(-fact) > 0 for fact in facts) else None

    def _compute(self, op: Op) -> Form:
        value = op.result
        least, greatest = LIMITS[value.type]
        if op.name == "in_range":
            return self._atom((int(not self._is_padded), 1))
        if not op.args:
            return self._ids[op.name, op.attr]
        if any(arg.type.is_float for arg in op.args):
            return self._atom((least, greatest))
        if op.name == "select":
            return self._choice(*op.args)
        if value.type is BOOL:
            truth = self._truth(value, 1) if op.name in ("bounds", "lt", "le", "eq", "ne") else None
            return self._atom((0, 1) if truth is None else (int(truth), int(truth)))
        forms = [self._form(arg) for arg in op.args]
        found = None
        if parts := summands(value):
            found = combination(parts, self._form)
        elif op.name == "cast":
            found = forms[0]
        elif op.name == "mul" and not (forms[0].terms and forms[1].terms):
            found = forms[0] * forms[1].constant if forms[0].terms else forms[1] * forms[0].constant
        elif op.name == "mod" and not forms[1].terms and forms[1].constant > 0:
            low, high = (end // forms[1].constant for end in self._interval(forms[0]))
            if low != high:
                remainder = self._atom((0, forms[1].constant - 1))
                self._remainders[remainder] = forms[0], forms[1].constant
                laps = sum(self._interval(forms[0])) // 2 // forms[1].constant
                if high == low + 1 and laps in (0, 1):
                    self._wraps[value] = Wrap(op, laps, laps == high)
                return remainder
            found = forms[0] - low * forms[1].constant
        if found is None:
            limits = intervals.of_result(op.name, [self._interval(form) for form in forms], value.type)
            return self._atom(limits or (least, greatest))
        low, high = self._interval(found)
        if low < least or high > greatest:
            return self._atom((least, greatest))
        return found if len(found.terms) <= _MAX_DEPTH else self._atom((low, high))

    def _choice(self, condition: Value, *outcomes: Value) -> Form:
        if (truth := self._truth(condition)) is not None:
            return self._form(outcomes[not truth])
        ends: list[int] = []
        for way, outcome in zip((True, False), outcomes):
            with self._scope(condition, way):
                ends += self._interval(self._form(outcome))
        return self._atom((min(ends), max(ends)))

    # Control

    def _visit(self, block: Block, outer: tuple[Block, ...], is_certain: bool, is_repeated: bool) -> None:
        blocks = (*outer, block)
        for op in block.ops:
            if op in self._needed:
                self._forms[op.result] = self._compute(op)
            elif op.memory:
                if op.memory.scope is Scope.GLOBAL:
                    self._access(op, blocks, is_certain, is_repeated)
            elif op.name == "print" or (op.name == "check" and not self._truth(op.args[0])):
                self.reports = True
            elif op.name == "if":
                truth = self._truth(op.args[0])
                for way, inner in zip((True, False), op.blocks):
                    if truth in (way, None):
                        with self._scope(op.args[0], way):
                            self._visit(inner, blocks, is_certain and truth is way, is_repeated)
                for result, *outcomes in zip(op.results, *[inner.yields for inner in op.blocks]):
                    if not result.type.is_float:
                        self._forms[result] = self._choice(op.args[0], *outcomes)
            elif op.name == "for":
                self._count(op, blocks, is_certain)
            elif op.blocks:
                self._loops[op.blocks[0]] = None
                self._visit(op.blocks[0], blocks, is_certain=False, is_repeated=True)

    def _count(self, op: Op, blocks: tuple[Block, ...], is_certain: bool) -> None:
        count = self._form(op.args[0])
        fewest, most = self._interval(count)
        if most > 0:
            counter = self._forms[op.blocks[0].params[0]] = self._atom((0, most - 1))
            self._counters.update(counter.terms)
            self._loops[op.blocks[0]] = counter, count
            with self._scope():
                self._learn(count - counter - 1)
                self._visit(op.blocks[0], blocks, is_certain and fewest == most, is_repeated=True)

    def _access(self, op: Op, blocks: tuple[Block, ...], is_certain: bool, is_repeated: bool) -> None:
        indices, box = tuple(map(self._form, op.indices)), []
        for index, extent in zip(indices, op.array.shape):
            low, high = self._interval(index)
            box.append((max(low, 0), min(high + 1, self._form(extent).constant)))
        if all(low < high for low, high in box):  # else a check stops whoever gets here
            access = _Touch(op, indices, tuple(box), blocks, is_certain, is_repeated)
            self._accesses.setdefault(op.array, []).append(access)

    # Arrays

    def footprint(self, array: Memory) -> ArrayFootprint:
        accesses = self._accesses.get(array)
        if not accesses:
            return ArrayFootprint()
        cells = self._cells(accesses)
        writes = [each for each in accesses if each.op.name in WRITES]
        seen = {each.op for each in accesses if any(map(self._used.get, each.op.results))}
        reads = any(each.op.name != "store" for each in ([cell[0] for cell in cells] or accesses))
        rereads = bool(writes and seen)
        if cells and not any(each.is_repeated for each in accesses):
            rereads = any(a.op.name in WRITES and b.op in seen for c in cells for a, b in itertools.combinations(c, 2))
        elif rereads and self._come_once(accesses):
            rereads = any(a.op.name in WRITES and b.op in seen for a, b in itertools.combinations(accesses, 2))
        rereads |= any(each.op in seen for each in writes)
        box = _hull([each.box for each in accesses])
        covered = _tiled([each.box for each in writes if each.op.name == "store" and self._fills(each)])
        stored = writes[0].op.args[-1] if len(writes) == 1 and covered == box else None
        return ArrayFootprint(
            reads,
            bool(writes),
            box,
            covered,
            only_adds=not seen and all(each.op.attr == "add" for each in accesses),
            rereads=rereads,
            cells=tuple(tuple(each.op for each in cell) for cell in cells),
            visited=box if _tiled([cell[0].box for cell in cells if self._fills(cell[0])]) == box else None,
            stored=stored,
            copied=self._origin(stored, writes[0].indices) if stored else None,
            adds=self._adds(accesses, cells),
            wraps=tuple({self._wraps[i]: None for each in accesses for i in each.op.indices if i in self._wraps}),
        )

    def _come_once(self, accesses: list[_Touch]) -> bool:
        """Whether they are in one block and at one cell, to which no other item or trip comes, as in a strided loop."""
        first = accesses[0]
        if any((each.indices, each.blocks) != (first.indices, first.blocks) for each in accesses):
            return False
        indices, needed = list(first.indices), set[Value]()
        for loop in [self._loops[block] for block in reversed(first.blocks) if block in self._loops]:
            if loop is None:
                return False
            counter, count = loop
            for atom in counter.terms:
                needed.add(atom)
                for n, index in enumerate(indices):
                    if (step := index.terms.get(atom, 0)) < 0:  # a reverse pass takes the same trips, from the last
                        indices[n] = index + (count - counter * 2 - 1) * step
        atoms = [atom for index in indices for atom in index.terms]
        for axis in range(len(self._sizes)):
            position, group, local = (set(self._ids[name, axis].terms) for name in ("position", "group_id", "local_id"))
            needed |= position if position.issubset(atoms) else group | local
        return Counter(atoms) == Counter(needed) and all(map(self._is_one_to_one, indices))

    def _is_one_to_one(self, index: Form) -> bool:
        reach = 0
        for step, (low, high) in sorted((abs(n), self._limits[atom]) for atom, n in index.terms.items()):
            if step <= reach:
                return False
            reach += step * (high - low)
        return True

    def _adds(self, accesses: list[_Touch], cells: list[list[_Touch]]) -> tuple[ShiftedAdd, ...]:
        if self._is_padded or any(len(each.blocks) > 1 or len(each.indices) != len(self._sizes) for each in accesses):
            return ()
        found: list[tuple[_Touch, list[tuple[Value, bool]] | None]] = []
        if all(each.op.attr == "add" and not self._used[each.op.result] for each in accesses):
            found = [(each, [(each.op.args[-1], False)]) for each in accesses]
        elif all([each.op.name for each in cell] == ["load", "store"] for cell in cells):
            found = [(store, self._shares(store.op.args[-1], load.op.result)) for load, store in cells]
        adds = []
        for access, shares in found:
            places = [place for axis, index in enumerate(access.indices) if (place := self._place(axis, index))]
            if not shares or len(places) < len(self._sizes):
                return ()
            adds.append(ShiftedAdd(access.op, tuple(shares), *zip(*places)))
        return tuple(adds)

    def _shares(self, total: Value, old: Value, depth: int = _MAX_DEPTH) -> list[tuple[Value, bool]] | None:
        """What is added to `old` to make `total`, if nothing else sees either."""
        op = total.op
        if self._used[total] != 1 or op is None or not depth:
            return None
        if total is old:
            return []
        for rest, share in {"add": (op.args, op.args[::-1]), "sub": (op.args,)}.get(op.name, ()):
            if (shares := self._shares(rest, old, depth - 1)) is not None:
                return [*shares, (share, op.name == "sub")]
        return None

    def _place(self, axis: int, index: Form) -> tuple[int, int] | None:
        """The origin and the turn."""
        position, size = self._ids["position", axis], self._sizes[axis]
        if index.terms == position.terms:
            return index.constant, 0
        inner, modulus = self._remainders.get(index - index.constant, (index, 0))
        return (index.constant, inner.constant % size) if modulus == size and inner.terms == position.terms else None

    def _origin(self, value: Value, indices: tuple[Form, ...]) -> Memory | None:
        load = value.op
        if load and load.name == "load" and load.array.scope is Scope.GLOBAL:
            return load.array if tuple(map(self._form, load.indices)) == indices else None
        return None

    def _fills(self, access: _Touch) -> bool:
        """Whether it reaches every cell of its box."""
        terms = [term for index in access.indices for term in index.terms.items()]
        return (
            access.is_certain
            and not self.reports
            and all(len(index.terms) <= 1 for index in access.indices)
            and len({atom for atom, n in terms if abs(n) == 1 and atom in self._counters}) == len(terms)
        )

    def _cells(self, accesses: list[_Touch]) -> list[list[_Touch]]:
        by_indices: dict[tuple[Form, ...], list[_Touch]] = {}
        for access in accesses:
            by_indices.setdefault(access.indices, []).append(access)
        cells = list(by_indices.values())
        if len(cells) > _MAX_CELLS or self._is_padded:
            return []
        for first, *others in cells:
            if first.is_repeated or any(len(index.terms) > 1 for index in first.indices):
                return []
            if {atom for index in first.indices for atom in index.terms} != self._positions:
                return []
            if any(first.blocks[-1] not in other.blocks for other in others):
                return []
        return cells if _are_apart([_hull([each.box for each in cell]) for cell in cells]) else []


def _hull(boxes: Sequence[Box]) -> Box:
    return tuple((min(low for low, _ in axis), max(high for _, high in axis)) for axis in zip(*boxes))


def _volume(box: Box) -> int:
    return math.prod(high - low for low, high in box)


def _are_apart(boxes: Sequence[Box]) -> bool:
    pairs = itertools.combinations(boxes, 2)
    return all(any(b <= c or d <= a for (a, b), (c, d) in zip(*pair)) for pair in pairs)


def _tiled(boxes: Sequence[Box]) -> Box | None:
    """The one box that they make up, or else the largest."""
    boxes = list(dict.fromkeys(boxes))
    if 1 < len(boxes) <= _MAX_CELLS and sum(map(_volume, boxes)) == _volume(_hull(boxes)) and _are_apart(boxes):
        return _hull(boxes)
    return max(boxes, key=_volume, default=None)

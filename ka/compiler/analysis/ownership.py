"""Proves that no two items touch one cell, so that updates and derivatives need no atomics.

Suppose that two accesses meet in a cell. Each axis of the array then gives an equation, as does an `==` that guards
them all. An atom is *settled* if the equations force it to have one value at both, as one reads a digit off a number.
If that settles the ids, one item made both accesses.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations

from ka.compiler.analysis.affine import Form
from ka.compiler.analysis.indices import Indices
from ka.compiler.analysis.linear import ONE, ZERO, LinearForm
from ka.ir import I64, Op, Scope, Value

_MAX_MODULI = 16
Row = Sequence[Form]  # one form for each access, which are equal where two accesses meet


def is_owned(indices: Indices, accesses: Sequence[Op]) -> bool:
    """Whether each cell that these accesses of one array touch is certainly touched by one item alone.

    They must be in program order.
    """
    return accesses[0].array.scope is Scope.PRIVATE or _Meeting(indices, accesses).is_one_item()


class _Meeting:
    def __init__(self, indices: Indices, accesses: Sequence[Op]) -> None:
        self.indices, self.accesses = indices, accesses
        self.axes: list[Row] = list(zip(*[map(indices.index, op.indices) for op in accesses]))
        self.rows = list(self.axes)
        self.settled: set[Value] = set()
        for axis, ids in zip(indices.kernel.axes, indices.ids):
            if accesses[0].array.scope is Scope.LOCAL:
                self.settled.add(ids.group_id)
                if indices[axis.workgroup] == ONE:
                    self.settled.add(ids.position)

    def is_one_item(self) -> bool:
        if self._solve():
            return True
        # Guards cost more to read, and most kernels are settled by now.
        facts, paths = self.indices.facts, [self.indices.paths[op] for op in self.accesses]
        self.rows += [self._for_all(f) for f in facts(paths[0]).zero if all(f in facts(path).zero for path in paths)]
        for atom in {atom for ids in self.indices.ids for atom in ids} - self.settled:
            if self._is_narrow(self._for_all(LinearForm({atom: 1})), ONE):
                self.settled.add(atom)
        self.rows += [row for pair in combinations(self.axes, 2) for row in self._sorted(*pair)]
        return self._solve()

    def _sorted(self, first: Row, second: Row) -> list[Row]:
        """The lesser and the greater index of each access on two axes, if some are mirrored as `a[i, j]` and
        `a[j, i]` are, and the guards tell which is which.
        """
        if first[0] not in second or first[0] == second[0]:
            return []
        pairs = []
        for a, b, op in zip(first, second, self.accesses):
            ordered = [(low, high) for low, high in ((a, b), (b, a)) if self.indices.is_natural_at(high - low, op)]
            if not ordered:
                return []
            pairs.append(ordered[0])
        return list(zip(*pairs))

    def _for_all(self, form: Form) -> Row:
        return [form] * len(self.accesses)

    def _solve(self) -> bool:
        indices, settled = self.indices, self.settled
        while True:
            for ids in indices.ids:
                if ids.position in settled or {ids.local_id, ids.group_id} <= settled:
                    settled.update(ids)
            if all(ids.position in settled for ids in indices.ids):
                return True
            before = len(settled)
            for row in (*self.rows, *self._operands()):
                done = {term: n for term, n in row[0].terms.items() if self._is_settled(term)}
                row = [form - LinearForm(done) for form in row]
                settled.update([atom for atom in indices.varying(row[0]) if self._settles(row, atom)])
            if len(settled) == before:
                return False

    def _is_settled(self, term: Value) -> bool:
        return all(atom in self.settled or not self.indices.varies(atom) for atom in self.indices.factors(term))

    def _operands(self) -> Iterator[Row]:
        """What can be worked out backwards from the settled atoms."""
        indices = self.indices
        known = [indices.definitions[atom] for atom in self.settled if atom in indices.definitions and atom.type is I64]
        for name, args in known:
            if name == "xor":
                yield from (self._for_all(a) for a, b in (args, args[::-1]) if not indices.varying(b))
            elif name in ("mod", "wrap") and not indices.varying(args[1]):
                if ("floordiv", args) in known or self._is_narrow(self._for_all(args[0]), args[1]):
                    yield self._for_all(args[0])

    def _is_narrow(self, row: Row, width: Form) -> bool:
        """Whether any two of these values are less than `width` apart."""
        spreads = self.indices.spreads(row, self.accesses)
        return any(self.indices.is_natural(width - spread - 1) for spread in spreads)

    def _settles(self, row: Row, atom: Value) -> bool:
        """Whether `atom` is a digit: what is below stays within its stride, and what is above never reaches down."""
        indices = self.indices
        stride = indices.coefficient(row[0], atom)
        if indices.varying(stride) or any(indices.coefficient(form, atom) != stride for form in row):
            return False
        if _is_negative(stride):
            row, stride = [-form for form in row], -stride
        digit = indices.product(stride, LinearForm({atom: 1}))
        lowest = min(form.constant for form in row)
        rest = [form - digit - lowest for form in row]
        if all(form == ZERO for form in rest) and self._is_nonzero(stride) or self._is_narrow(rest, stride):
            return True
        for modulus in self._moduli(rest):
            below = [self._remainder(form, modulus) for form in rest]
            if self._is_narrow(below, stride) and self._is_narrow([form + digit for form in below], modulus):
                return True
        return False

    def _is_nonzero(self, stride: Form) -> bool:
        steps = {axis.step for axis in self.indices.kernel.axes}
        return not stride.terms or (not stride.constant and len(stride.terms) == 1 and stride.terms.keys() <= steps)

    def _moduli(self, row: Row) -> list[Form]:
        """The strides that a higher digit may have: a loop's, or the distance between the trips of an unrolled one."""
        indices = self.indices
        found = [indices.coefficient(form, atom) for form in row for atom in indices.varying(form)]
        found += [form - row[0] for form in row]
        strides = [-form if _is_negative(form) else form for form in found if not indices.varying(form)]
        distinct = {form: None for form in strides if form.terms or form.constant > 1}
        return sorted(distinct, key=lambda form: (len(form.terms), form.constant))[:_MAX_MODULI]

    def _remainder(self, form: Form, modulus: Form) -> Form:
        """`form`, less multiples of `modulus`."""
        indices = self.indices
        if not modulus.terms:
            kept = {term: n for term, n in form.terms.items() if n % modulus.constant}
            return LinearForm(kept, form.constant % modulus.constant)
        leading, unit = next(iter(modulus.terms.items()))
        times = form
        for atom in indices.factors(leading):
            times = indices.coefficient(times, atom)
        times = LinearForm({term: n // unit for term, n in times.terms.items() if not n % unit}, times.constant // unit)
        return form - indices.product(times, modulus)


def _is_negative(form: Form) -> bool:
    return next(iter(form.terms.values()), form.constant) < 0

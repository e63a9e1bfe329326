"""The integers of a kernel as linear forms over *atoms*, the values that are not taken apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ka.compiler.analysis.linear import ZERO, LinearForm
from ka.ir import I64, Builder, Const, Value, const

Form: TypeAlias = LinearForm[Value]
_MAX_FACTORS = 32


def split(value: Value) -> tuple[Value | None, int]:
    """`(base, offset)` of an integer; a constant has no base. Neighbours share a base after `simplify`."""
    if type(value) is Const:
        return None, value.value
    op = value.op
    if op is not None and op.name == "add" and type(last := op.args[1]) is Const:
        return op.args[0], last.value
    return value, 0


def summands(value: Value) -> list[tuple[Value, int]]:
    """The operands and their coefficients, if `value` is a sum or a constant multiple. Otherwise there are none."""
    op = value.op
    if op is None or not value.type.is_integer:
        return []
    if op.name in ("add", "sub"):
        return [(op.args[0], 1), (op.args[1], 1 if op.name == "add" else -1)]
    if op.name == "neg":
        return [(op.args[0], -1)]
    if op.name in ("mul", "shl") and isinstance(factor := op.args[1], Const):
        if op.name == "mul":
            return [(op.args[0], factor.value)]
        if 0 <= factor.value < value.type.bits:
            return [(op.args[0], 1 << factor.value)]
    return []


def combination(parts: Sequence[tuple[Value, int]], form_of: Callable[[Value], Form]) -> Form:
    """The form of some `summands`, in exact arithmetic."""
    total: Form = ZERO
    for part, scale in parts:
        total = total.plus(form_of(part), scale)
    return total


class Affine:
    """`forms[value]`, worked out on demand, in wrapping arithmetic: it equals the value modulo the type's range.

    A sum of more than `max_terms` is an atom, which keeps the analysis linear. So is any value for which `is_atom`.
    """

    def __init__(self, max_terms: int = 16, is_atom: Callable[[Value], bool] | None = None) -> None:
        self._forms: dict[Value, Form] = {}
        self._max_terms, self._is_atom = max_terms, is_atom

    def __getitem__(self, value: Value) -> Form:
        forms, pending = self._forms, [value]
        while value not in forms:
            last = pending[-1]
            if isinstance(last, Const):
                forms[pending.pop()] = LinearForm({}, last.value)
            elif self._is_atom and self._is_atom(last):
                forms[pending.pop()] = LinearForm({last: 1})
            elif missing := [part for part in self._inputs(last) if part not in forms]:
                pending += missing
            else:
                forms[pending.pop()] = self._form(last)
        return forms[value]

    def distance(self, a: Value, b: Value) -> int | None:
        """`a - b`, if that is a constant."""
        first, second = self[a], self[b]
        return a.type.wrap(first.constant - second.constant) if first.terms == second.terms else None

    def factors(self, term: Value) -> tuple[Value, ...]:
        """The atoms whose product is `term`."""
        return (term,)

    def emit(self, builder: Builder, form: Form) -> Value:
        """The form of an int64 as ops. Its atoms must be in scope."""
        total: Value = const(0)
        for term, coefficient in form.terms.items():
            product, *others = self.factors(term)
            for factor in (*others, *[const(coefficient)] * (coefficient != 1)):
                product = builder.op("mul", product, factor)
            total = product if total is const(0) else builder.op("add", total, product)
        if not form.terms:
            return const(form.constant)
        return builder.op("add", total, form.constant) if form.constant else total

    def _inputs(self, value: Value) -> Sequence[Value]:
        return [part for part, _ in summands(value)]

    def _form(self, value: Value) -> Form:
        total = combination(parts := summands(value), self._forms.__getitem__)
        return total.wrapped(value.type) if parts and len(total.terms) <= self._max_terms else LinearForm({value: 1})


class Polynomials(Affine):
    """Forms in which a product of atoms is a term too."""

    def __init__(self, max_terms: int = 16, is_atom: Callable[[Value], bool] | None = None) -> None:
        super().__init__(max_terms, is_atom)
        self._products: dict[tuple[int, ...], Value] = {}
        self._factors: dict[Value, tuple[Value, ...]] = {}

    def factors(self, term: Value) -> tuple[Value, ...]:
        return self._factors.get(term, (term,))

    def atoms(self, form: Form) -> list[Value]:
        return list({atom: None for term in form.terms for atom in self.factors(term)})

    def monomial(self, factors: Sequence[Value], coefficient: int = 1) -> Form:
        if len(factors) < 2:
            return LinearForm({factors[0]: coefficient}) if factors else LinearForm({}, coefficient)
        term = self._products.setdefault(tuple(sorted(map(id, factors))), Value(I64))
        self._factors.setdefault(term, tuple(factors))  # in the order first met, which is the same in every process
        return LinearForm({term: coefficient})

    def product(self, a: Form, b: Form) -> Form:
        total = (b * a.constant).plus(a - a.constant, b.constant)
        for first, m in a.terms.items():
            for second, n in b.terms.items():
                total += self.monomial(self.factors(first) + self.factors(second), m * n)
        return total

    def coefficient(self, form: Form, atom: Value) -> Form:
        """What multiplies `atom` in `form`."""
        total: Form = ZERO
        for term, n in form.terms.items():
            if atom in (factors := self.factors(term)):
                at = factors.index(atom)
                total += self.monomial(factors[:at] + factors[at + 1 :], n)
        return total

    def replaced(self, form: Form, atom: Value, by: Form) -> Form:
        """`form`, which must be linear in `atom`, with `by` in its place."""
        return form + self.product(self.coefficient(form, atom), by - LinearForm({atom: 1}))

    def _inputs(self, value: Value) -> Sequence[Value]:
        op = value.op
        return op.args if op and op.name == "mul" and value.type.is_integer else super()._inputs(value)

    def _form(self, value: Value) -> Form:
        if value.op and value.op.name == "mul" and value.type.is_integer:
            total = self.product(*[self._forms[arg] for arg in value.op.args])
            is_short = sum(len(self.factors(term)) for term in total.terms) <= _MAX_FACTORS
            return total if is_short and total == total.wrapped(I64) else LinearForm({value: 1})
        return super()._form(value)

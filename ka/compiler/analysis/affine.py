"""Integers as linear forms. All equalities hold modulo the type's range, as the arithmetic wraps."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from ka.ir import I64, Builder, Const, Op, Value, const, folding
from ka.ir.ops import PURE

_MAX_TERMS = 16  # a longer sum is an atom, which keeps the analysis linear
_MAX_FACTORS = 32


def split(value: Value) -> tuple[Value | None, int]:
    """`(base, offset)` of an integer; a constant has no base. Neighbours share a base after `simplify`."""
    if type(value) is Const:
        return None, value.value
    op = value.op
    if op is not None and op.name == "add" and type(last := op.args[1]) is Const:
        return op.args[0], last.value
    return value, 0


class Form(NamedTuple):
    """`constant + sum(coefficient * atom)`. No coefficient is zero. Do not change `terms`: forms are shared."""

    terms: dict[Value, int]
    constant: int

    def plus(self, other: Form, scale: int = 1) -> Form:
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            terms[atom] = terms.get(atom, 0) + scale * coefficient
        return Form({atom: n for atom, n in terms.items() if n}, self.constant + scale * other.constant)

    def shifted(self, offset: int) -> Form:
        return Form(self.terms, self.constant + offset)

    def scaled(self, scale: int) -> Form:
        return ZERO.plus(self, scale)

    @property
    def key(self) -> Hashable:
        return frozenset(self.terms.items()), self.constant

    def emit(self, builder: Builder) -> Value:
        """The form of an int64 as ops. Its atoms must be in scope."""
        total: Value = const(0)
        for atom, coefficient in self.terms.items():
            total = builder.op("add", total, builder.op("mul", atom, coefficient))
        return builder.op("add", total, self.constant)


ZERO = Form({}, 0)


class Affine:
    """`forms[value]`, worked out on demand. Whatever is not a sum or a constant multiple is an atom."""

    def __init__(self) -> None:
        self._forms: dict[Value, Form] = {}

    def __getitem__(self, value: Value) -> Form:
        forms, pending = self._forms, [value]
        while value not in forms:
            if missing := [part for part in self._inputs(pending[-1]) if part not in forms]:
                pending += missing
            else:
                done = pending.pop()
                forms[done] = self._form(done)
        return forms[value]

    def distance(self, a: Value, b: Value) -> int | None:
        """`a - b`, if that is a constant."""
        first, second = self[a], self[b]
        return a.type.wrap(first.constant - second.constant) if first.terms == second.terms else None

    def _inputs(self, value: Value) -> Sequence[Value]:
        return [part for part, _ in _parts(value)]

    def _form(self, value: Value) -> Form:
        if isinstance(value, Const):
            return Form({}, value.value)
        total, parts = ZERO, _parts(value)
        for part, scale in parts:
            total = total.plus(self._forms[part], scale)
        if not parts or len(total.terms) > _MAX_TERMS:
            return Form({value: 1}, 0)
        wrap = value.type.wrap
        return Form({atom: wrap(n) for atom, n in total.terms.items() if wrap(n)}, wrap(total.constant))


class Polynomials(Affine):
    """Forms in which a product of atoms is a term too. Atoms that are computed alike are one, so the kernel
    need not be simplified first. The values in `given` count as constants.
    """

    def __init__(self, given: Mapping[Value, int]) -> None:
        super().__init__()
        self._forms.update({value: Form({}, const(number, value.type).value) for value, number in given.items()})
        self.definitions: dict[Value, tuple[str, list[Form]]] = {}  # of the atoms that pure ops give
        self._atoms: dict[Hashable, Value] = {}
        self._factors: dict[Value, tuple[Value, ...]] = {}

    def factors(self, term: Value) -> tuple[Value, ...]:
        return self._factors.get(term, (term,))

    def monomial(self, factors: Sequence[Value], coefficient: int = 1) -> Form:
        if len(factors) < 2:
            return Form({factors[0]: coefficient}, 0) if factors else Form({}, coefficient)
        ordered = tuple(sorted(factors, key=id))
        term = self._atoms.setdefault(ordered, Value(I64))
        self._factors[term] = ordered
        return Form({term: coefficient}, 0)

    def product(self, a: Form, b: Form) -> Form:
        total = b.scaled(a.constant).plus(Form(a.terms, 0), b.constant)
        for first, m in a.terms.items():
            for second, n in b.terms.items():
                total = total.plus(self.monomial(self.factors(first) + self.factors(second), m * n))
        return total

    def coefficient(self, form: Form, atom: Value) -> Form:
        """What multiplies `atom` in `form`."""
        total = ZERO
        for term, n in form.terms.items():
            if atom in (factors := self.factors(term)):
                at = factors.index(atom)
                total = total.plus(self.monomial(factors[:at] + factors[at + 1 :], n))
        return total

    def replaced(self, form: Form, atom: Value, by: Form) -> Form:
        return form.plus(self.product(self.coefficient(form, atom), by.plus(Form({atom: 1}, 0), -1)))

    def _inputs(self, value: Value) -> Sequence[Value]:
        op = value.op
        is_followed = op and (op.name in PURE or op.name == "assume_uniform")
        return op.args if op and is_followed and not any(arg.type.is_float for arg in (value, *op.args)) else ()

    def _form(self, value: Value) -> Form:
        op, inputs = value.op, self._inputs(value)
        if op is None or not inputs:
            return Form({}, value.value) if isinstance(value, Const) else Form({value: 1}, 0)
        forms = [self._forms[arg] for arg in inputs]
        if op.name == "assume_uniform":
            return forms[0]
        if not any(form.terms for form in forms):
            numbers = [const(form.constant, arg.type) for form, arg in zip(forms, inputs)]
            return Form({}, folding.evaluate(op.name, numbers, value.type).value)
        if op.name == "select" and not forms[0].terms:
            return forms[2 - forms[0].constant]
        if op.name == "cast" and value.type.is_integer and value.type.size < inputs[0].type.size:
            return forms[0]
        if op.name == "mul":
            total = self.product(*forms)
            if sum(len(self.factors(term)) for term in total.terms) <= _MAX_FACTORS and _is_exact(total):
                return total
        elif _parts(value):
            return super()._form(value)
        return self._atom(op, forms)

    def _atom(self, op: Op, forms: list[Form]) -> Form:
        name, last = op.name, forms[-1]
        if op.result.type is I64 and not last.terms:  # as the simplifier and users spell a power of two
            if name == "shr" and 0 <= last.constant < 63:
                name, forms = "floordiv", [forms[0], Form({}, 1 << last.constant)]
            elif name == "and" and last.constant > 0 and (last.constant + 1).bit_count() == 1:
                name, forms = "mod", [forms[0], last.shifted(1)]
        if name == "cast" and (source := op.args[0].type).is_integer and source.size < op.result.type.size:
            name, forms = "wrap", [last, Form({}, 1 << source.bits)]  # as "mod", but it may be negative
        types = [value.type for value in (op.result, *op.args)]
        atom = self._atoms.setdefault((name, *types, *[form.key for form in forms]), op.result)
        self.definitions[atom] = name, forms
        return Form({atom: 1}, 0)


def _is_exact(form: Form) -> bool:
    return all(I64.wrap(n) == n for n in (form.constant, *form.terms.values()))


def _parts(value: Value) -> list[tuple[Value, int]]:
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

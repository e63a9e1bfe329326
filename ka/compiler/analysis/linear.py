"""Linear forms: sums of integer multiples of unknowns."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from ka.ir import Type

K = TypeVar("K", bound=Hashable)


class LinearForm(Generic[K]):
    """`constant + sum(coefficient * term)`, which never changes. No coefficient is zero.

    Its arithmetic is exact. A user that follows the machine's arithmetic says so with `wrapped`.
    """

    __slots__ = ("constant", "terms")

    def __init__(self, terms: dict[K, int], constant: int = 0) -> None:
        self.terms = terms
        self.constant = constant

    def plus(self, other: LinearForm[K], scale: int) -> LinearForm[K]:
        """`self + other * scale`, in one step."""
        terms = dict(self.terms) if other.terms else self.terms
        for term, coefficient in other.terms.items():
            terms[term] = terms.get(term, 0) + scale * coefficient
            if not terms[term]:
                del terms[term]
        return LinearForm(terms, self.constant + scale * other.constant)

    def __add__(self, other: LinearForm[K] | int) -> LinearForm[K]:
        return LinearForm(self.terms, self.constant + other) if isinstance(other, int) else self.plus(other, 1)

    def __sub__(self, other: LinearForm[K] | int) -> LinearForm[K]:
        return LinearForm(self.terms, self.constant - other) if isinstance(other, int) else self.plus(other, -1)

    def __mul__(self, scale: int) -> LinearForm[K]:
        return self if scale == 1 else ZERO.plus(self, scale)

    def __neg__(self) -> LinearForm[K]:
        return self * -1

    def wrapped(self, type: Type) -> LinearForm[K]:
        """The same modulo the type's range, with every number inside that range."""
        terms = {term: number for term, n in self.terms.items() if (number := type.wrap(n))}
        return LinearForm(terms, type.wrap(self.constant))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LinearForm) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))

    def __repr__(self) -> str:
        """A Python expression, if the terms are names."""
        parts = [f"{term}" if n == 1 else f"{n}*{term}" for term, n in self.terms.items()]
        return " + ".join([*parts, str(self.constant)] if self.constant or not parts else parts)


ZERO: LinearForm[Any] = LinearForm({})
ONE: LinearForm[Any] = LinearForm({}, 1)

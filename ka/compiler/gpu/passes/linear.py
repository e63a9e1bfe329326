"""Sums of integer multiples of unknowns, in exact arithmetic."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Linear(Generic[K]):
    __slots__ = ("constant", "terms")

    def __init__(self, terms: dict[K, int], constant: int = 0) -> None:
        self.terms = terms  # never changed, and no factor is zero
        self.constant = constant

    def __add__(self, other: Linear[K] | int) -> Linear[K]:
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other)
        if not other.terms:
            return Linear(self.terms, self.constant + other.constant)
        terms = dict(self.terms)
        for unknown, factor in other.terms.items():
            terms[unknown] = terms.get(unknown, 0) + factor
            if not terms[unknown]:
                del terms[unknown]
        return Linear(terms, self.constant + other.constant)

    def __mul__(self, scale: int) -> Linear[K]:
        if scale == 1:
            return self
        terms = {unknown: factor * scale for unknown, factor in self.terms.items()} if scale else {}
        return Linear(terms, self.constant * scale)

    def __sub__(self, other: Linear[K] | int) -> Linear[K]:
        return self + other * -1

    def __str__(self) -> str:
        parts = [f"{unknown}" if factor == 1 else f"{factor}*{unknown}" for unknown, factor in self.terms.items()]
        return " + ".join([*parts, str(self.constant)] if self.constant or not parts else parts)

"""Finds where an annotated structure stores what a kernel read from it, and what its shadows hold there."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from ka import references, trees
from ka.ad.annotations import is_inexact
from ka.dtypes import NumPyInexact
from ka.errors import DifferentiationError
from ka.tracked import at_run_time, example, primal
from ka.wrappers import Offset, without_origin


def mismatch(name: str, found: str, wanted: str) -> DifferentiationError:
    return DifferentiationError(f"the shadow of {name} {found}, but {name} {wanted}. Make one with ad.make_zero.")


class Members:
    """The leaves of one differentiated argument, which may be a leaf itself."""

    def __init__(self, name: str, value: Any, shadows: Sequence[Any], stored: Container[int]) -> None:
        self.value = value
        self._stored = stored  # the addresses of the leaves that it had before the launch, which may cache more
        self._shadows = shadows
        self._leaves = list(trees.routed_leaves(name, value))
        self._positions = {path: position for position, (path, _, _) in enumerate(self._leaves)}
        self._opened: dict[int, dict[Any, Any]] = {}
        self._name = name

    def has_floats(self) -> bool:
        return any(is_inexact(leaf) for _, leaf, _ in self._leaves)

    @cached_property
    def referred_to(self) -> set[int]:
        """The addresses of its structures that are reached from its own closures and weak references."""
        targets = [target for _, leaf, _ in self._leaves for target in references.referents(leaf)]
        if not targets:
            return set()
        own = {id(holder) for _, _, way in self._leaves for holder, _ in way}
        reached = trees.routed_leaves("", [target for target in targets if id(target) in own])
        return own & {id(holder) for _, _, way in reached for holder, _ in way}

    @cached_property
    def probe(self) -> Any:
        """A copy in which no two members are the same float object, so that identity tells them apart."""

        def fresh(leaf: Any) -> Any:
            return leaf * 1 if type(leaf) in (float, complex) or isinstance(leaf, NumPyInexact) else leaf

        with np.errstate(all="ignore"):
            return trees.map_leaves(fresh, self.value)

    @cached_property
    def _in_probe(self) -> dict[int, int]:
        return {id(leaf): position for position, leaf in reversed(list(enumerate(trees.leaves(self.probe))))}

    def find(self, path: str, value: Any, in_probe: Callable[[], Any]) -> int | None:
        """The position among the leaves of what was read as `path`, perhaps by way of a cycle or `__getattr__`."""
        position = self._positions.get(path)
        if position is None or self._leaves[position][1] is not without_origin(value):
            position = self._in_probe.get(id(without_origin(in_probe())))
        return position if position is not None and id(self._leaves[position][1]) in self._stored else None

    def shadows_at(self, position: int) -> list[Any]:
        found = list(self._shadows)
        name = self._name
        for holder, key in self._leaves[position][2]:
            found = [self._member(name, holder, shadow, key) for shadow in found]
            name = trees.path(name, type(holder), [key], 0)
        return found

    def _member(self, name: str, holder: Any, shadow: Any, key: Any) -> Any:
        if type(shadow) is not type(holder):
            raise mismatch(name, f"is a {type(shadow).__name__}", f"is a {type(holder).__name__}")
        own, members = self._by_key(holder), self._by_key(shadow)
        if key not in members or (isinstance(holder, tuple | list | dict) and len(members) != len(own)):
            is_plain = type(holder) in (tuple, list)
            shown = [len(side) if is_plain else tuple(side) for side in (members, own)]
            raise mismatch(name, f"has the members {shown[0]}", f"has {shown[1]}")
        return members[key]

    def _by_key(self, structure: Any) -> dict[Any, Any]:
        if id(structure) not in self._opened:
            names, members = trees.members(structure) or ((), ())
            self._opened[id(structure)] = dict(zip(names or count(), members))
        return self._opened[id(structure)]

    def gradient(self, found: dict[int, Any]) -> Any:
        """The structure with these gradients, zero for its other floats, and None for the rest."""
        positions = count()

        def of_leaf(leaf: Any) -> Any:
            total, number = found.get(next(positions), 0.0), example(leaf)
            if not is_inexact(number) or total is not primal(total):
                return total if is_inexact(number) else None
            if isinstance(number, NumPyInexact):
                return at_run_time(number.dtype.type, total)
            return at_run_time(complex, total) if isinstance(number, complex) else total

        return trees.map_leaves(of_leaf, self.value, lambda value: type(value) is Offset)

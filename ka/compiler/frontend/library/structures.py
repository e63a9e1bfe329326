"""The numbers and small arrays in tuples, lists and records, as derivatives take them apart and put them together."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ka import fields
from ka.compiler.frontend import attributes, mappings, sequences
from ka.compiler.frontend import small_arrays as small
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import numeric, parts_as
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.storage import MAX_ELEMENTS
from ka.compiler.frontend.structured import StructuredView
from ka.compiler.frontend.values import Abstract, Instance, List, as_number, class_of, kind_of, number
from ka.dtypes import category
from ka.ir import Const, Value, const

_MAX_DEPTH = 32


class NumberLeaf:
    """A number, or the numbers of a small array as they were when it was taken apart."""

    def __init__(self, t: Trace, value: Any) -> None:
        self.source = value
        self.shape: tuple[int, ...] = ()
        if kind := kind_of(value):
            self.kind, self.numbers = kind, [value]
        else:
            array = small.as_array(t, value)
            self.kind, self.shape, self.numbers = array.kind, small.shape_of(t, array), small.elements(t, array)
        self.parts = self.parts_as(t, self.kind)

    def parts_as(self, t: Trace, kind: Kind) -> list[Value]:
        return [part for each in self.numbers for part in parts_as(t, each, kind)]

    def like(self, t: Trace, parts: Iterator[Value]) -> Any:
        """One of the same type and shape, from the next parts."""
        made = [number(self.kind, *[next(parts) for _ in range(1 + self.kind.is_complex)]) for _ in self.numbers]
        return small.from_elements(t, self.shape, self.kind, made) if self.shape else made[0]


@dataclasses.dataclass
class _Container:
    example: Any
    members: dict[Any, Any]


class Structure:
    """A value, taken apart into those of its numbers and arrays that are `wanted`, which are its leaves."""

    def __init__(self, t: Trace, value: Any, wanted: Callable[[Any], bool]) -> None:
        self.leaves: list[NumberLeaf] = []
        self.others: list[Any] = []

        def visit(value: Any, depth: int) -> Any:
            if depth > _MAX_DEPTH:
                t.refuse(f"{describe(value)} is nested too deeply, or holds itself. Pass just the numbers.")
            if (members := members_of(t, value)) is not None:
                return _Container(value, {key: visit(member, depth + 1) for key, member in members.items()})
            if not wanted(value):
                self.others.append(value)
                return value
            self.leaves.append(leaf := NumberLeaf(t, as_number(t, value)))
            return leaf

        self._root = visit(value, 0)
        self.parts = [part for leaf in self.leaves for part in leaf.parts]

    @property
    def is_leaf(self) -> bool:
        return isinstance(self._root, NumberLeaf)

    def map(self, t: Trace, make: Callable[[NumberLeaf], Any], keeps_others: bool = True) -> Any:
        """A new value with what `make` gives for each leaf. What is no leaf stays, or else becomes None."""

        def visit(node: Any) -> Any:
            if isinstance(node, _Container):
                return rebuilt(t, node.example, {key: visit(member) for key, member in node.members.items()})
            return make(node) if isinstance(node, NumberLeaf) else node if keeps_others else None

        return visit(self._root)

    def build(self, t: Trace, parts: Iterable[Value], keeps_others: bool = True) -> Any:
        remaining = iter(parts)
        return self.map(t, lambda leaf: leaf.like(t, remaining), keeps_others)

    def paired(self, t: Trace, partner: Any, role: str) -> Iterator[tuple[Any, Any]]:
        """Each leaf and each other member, with what stands in its place in `partner`."""

        def visit(node: Any, partner: Any) -> Iterator[tuple[Any, Any]]:
            if not isinstance(node, _Container):
                yield node, partner
                return
            given = dict.fromkeys(node.members) if partner is None else members_of(t, partner)
            if given is None and small.is_array(partner):
                given = dict(enumerate(sequences.members(t, partner, len(node.members))))
            if type(partner) is tuple and len(partner) == len(node.members):
                given = dict(zip(node.members, partner))
            if given is None or given.keys() != node.members.keys():
                if not _has_leaves(node):
                    return
                t.refuse(f"{role} must have the structure of {describe(node.example)}, and is {describe(partner)}.")
            for key, member in node.members.items():
                yield from visit(member, given[key])

        return visit(self._root, partner)

    def seeds(self, t: Trace, partner: Any, role: str) -> list[Value]:
        """The parts of a tangent or cotangent of this value, in its types. None stands for zeros."""
        parts: list[Value] = []
        for leaf, given in self.paired(t, partner, role):
            if not isinstance(leaf, NumberLeaf):
                continue
            if given is None:
                parts += [const(0, part.type) for part in leaf.parts]
                continue
            seed = leaf_of(t, given, role)
            if seed.shape != leaf.shape:
                t.refuse(f"{role} has the shape {seed.shape}, but goes with {leaf.shape}. Give it that shape.")
            parts += seed.parts_as(t, leaf.kind)
        return parts

    def key(self) -> Hashable:
        """Equal for two structures that differ only in the numbers of their leaves."""

        def visit(node: Any) -> Any:
            if isinstance(node, _Container):
                return class_of(node.example), *[(key, visit(member)) for key, member in node.members.items()]
            if isinstance(node, NumberLeaf):
                return node.kind, node.shape
            return (type(node), repr(node)) if isinstance(node, int | str | np.integer) else id(node)

        return (visit(self._root),)


def _has_leaves(node: Any) -> bool:
    return (
        any(map(_has_leaves, node.members.values())) if isinstance(node, _Container) else isinstance(node, NumberLeaf)
    )


def leaf_of(t: Trace, value: Any, role: str) -> NumberLeaf:
    """Of a number or an array, which may be written as nested tuples or lists."""
    is_array = small.is_array(value) or isinstance(value, tuple | list | List | np.ndarray)
    return NumberLeaf(t, value if is_array else numeric(t, value, role)[0])


def has_numbers(value: Any) -> bool:
    return bool(kind_of(value)) or isinstance(value, View | np.ndarray)


def has_floats(value: Any) -> bool:
    """Whether it is a number or an array, of floats or complex numbers."""
    if isinstance(value, np.ndarray):
        return category(value.dtype) in "fc"
    kind = value.kind if isinstance(value, View) else kind_of(value)
    return kind is not None and kind.type.is_float


def has_fixed_size(value: Any) -> bool:
    """Whether it is a number, or an array that is small whatever the launch."""
    if not isinstance(value, View):
        return bool(kind_of(value))
    return math.prod(n.value if isinstance(n, Const) else math.inf for n in value.shape) <= MAX_ELEMENTS


def members_of(t: Trace, value: Any) -> dict[Any, Any] | None:
    """By position or name. None for what has no members."""
    if isinstance(value, tuple | List | list):
        return dict(enumerate(sequences.listed(t, value) or ()))
    if isinstance(value, Instance):
        return value.fields
    if isinstance(value, StructuredView):
        return {name: value.field(t, name) for name in _field_names(value)}
    if type(value) is dict:
        return mappings.entries(t, value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Abstract):
        return {field.name: attributes.get(t, value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuilt(t: Trace, example: Any, members: dict[Any, Any]) -> Any:
    if isinstance(example, tuple):
        return tuple.__new__(type(example), members.values())
    if isinstance(example, List | list):
        return List(list(members.values()), t.block)
    if isinstance(example, StructuredView):
        return _records(t, example, members) or Instance(dict, members, t.block)
    return Instance(class_of(example), members, t.block)


def _field_names(records: StructuredView) -> list[str]:
    return list(dict.fromkeys(field.path[0] for field in fields.numeric_fields(records.dtype)))


def _records(t: Trace, example: StructuredView, members: dict[Any, Any]) -> StructuredView | None:
    """With zeros for None. None if the members have other shapes than the fields, as those of a Jacobian may."""
    leaves: list[Any] = []
    for name, member in members.items():
        old = example.field(t, name)
        if isinstance(old, StructuredView):
            if not isinstance(member, StructuredView):
                return None
            leaves += member.leaves
        elif member is old and (has_floats(old) or not has_fixed_size(old)):
            leaves.append(old)
        elif member is None:
            shape = small.shape_of(t, old := small.as_array(t, old))
            leaves.append(small.from_elements(t, shape, old.kind, [False] * math.prod(shape)))
        elif has_numbers(member) and (new := NumberLeaf(t, member)).shape == small.shape_of(t, old):
            leaves.append(small.from_elements(t, new.shape, old.kind, new.numbers))
        else:
            return None
    return example.put_together(leaves)


def map_members(t: Trace, value: Any, change: Callable[[Any], Any]) -> Any:
    """A tuple, list or record with each member changed; anything else as it is."""
    members = members_of(t, value)
    return value if members is None else rebuilt(t, value, {key: change(each) for key, each in members.items()})


def float_parts(leaves: Sequence[NumberLeaf]) -> list[Value]:
    return [part for leaf in leaves for part in leaf.parts if part.type.is_float]

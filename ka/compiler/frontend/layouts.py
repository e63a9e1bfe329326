"""How a value crosses a join of paths: what all paths agree on, and the scalars that carry the rest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain, islice
from typing import Any, TypeAlias

from ka.compiler.frontend import array_elements, arrays, kinds
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.context import Trace, is_everywhere
from ka.compiler.frontend.conversions import parts_as
from ka.compiler.frontend.guards import same_constant
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.storage import AliasEvent, Copying, Made
from ka.compiler.frontend.values import (
    Abstract,
    Choice,
    LazyObject,
    Mutable,
    Number,
    Parts,
    Poison,
    class_of,
    kind_of,
    number,
    subclasses_of,
)
from ka.ir import I64, Memory, Scope, Type, Value, const

Leaves: TypeAlias = list[Value | None]  # None where any value will do

MAX_OPTIONS = 32
MAX_NESTING = 16


class Mismatch(Exception):
    """The message completes "the variable ..."."""


class JoinLayout:
    members: Sequence[JoinLayout] = ()

    def types(self, t: Trace) -> list[Type]:
        return [type for member in self.members for type in member.types(t)]

    def split(self, t: Trace, value: Any) -> Leaves:
        raise NotImplementedError

    def build(self, leaves: Iterator[Value]) -> Any:
        raise NotImplementedError

    def walk(self) -> Iterator[JoinLayout]:
        yield self
        for member in self.members:
            yield from member.walk()


class Fixed(JoinLayout):
    """The same on every path, and in scope everywhere."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def split(self, t: Trace, value: Any) -> Leaves:
        return []

    def build(self, leaves: Iterator[Value]) -> Any:
        return self.value


class Scalar(JoinLayout):
    def __init__(self, kind: Kind, classes: frozenset[type]) -> None:
        self.kind = kind
        self.classes = classes  # as a `Number`'s

    def types(self, t: Trace) -> list[Type]:
        return [t.storage(self.kind)] * (1 + self.kind.is_complex)

    def split(self, t: Trace, value: Any) -> Leaves:
        return list(parts_as(t, value, self.kind))

    def build(self, leaves: Iterator[Value]) -> Any:
        parts = tuple([next(leaves) for _ in range(1 + self.kind.is_complex)])
        return Number(self.kind, parts, self.classes) if self.classes else number(self.kind, *parts)


class Composite(JoinLayout):
    """Joined member by member with values that have the same `key`."""

    def __init__(self, key: Any, example: Any, members: Sequence[JoinLayout]) -> None:
        self.key = key
        self.example = example
        self.members = members

    def split(self, t: Trace, value: Any) -> Leaves:
        if isinstance(value, Mutable):
            value.owner = None  # the joined value is a copy, which would miss a later change
            value.copies += 1
        members = _take_apart(value)
        assert members is not None
        return [leaf for layout, member in zip(self.members, members[1]) for leaf in layout.split(t, member)]

    def build(self, leaves: Iterator[Value]) -> Any:
        example, members = self.example, [member.build(leaves) for member in self.members]
        return tuple.__new__(type(example), members) if isinstance(example, tuple) else example.put_together(members)


class Elements(JoinLayout):
    """Small arrays of one shape and dtype, which cross by their elements. See Note [Small arrays].

    Many elements cross in a buffer, so `split` must then run only for the value that is chosen.
    """

    def __init__(self, t: Trace, shape: tuple[int, ...], kind: Kind, is_last_resort: bool) -> None:
        self.trace, self.shape, self.kind = t, shape, kind
        self.is_last_resort = is_last_resort  # for the arrays that one trip of a loop makes for the next
        self.buffer = None if array_elements.is_unrolled(shape) else arrays.allocate(t, shape, kind)
        self.sources: list[View] = []
        self.copying = Copying(
            "this array may share its elements with one that a run-time loop made in an earlier trip, and one of the "
            "two is written. Use .copy() where they get their second name, or update one array in place."
        )

    def types(self, t: Trace) -> list[Type]:
        return [] if self.buffer else [self.kind.type] * (math.prod(self.shape) * (1 + self.kind.is_complex))

    def split(self, t: Trace, value: Any) -> Leaves:
        if isinstance(value, Choice):
            leaves: Leaves = [None] * len(self.types(t))
            for n, option in enumerate(value.options):
                leaves = _split_if(t, t.op("eq", value.selector, n), self, option, leaves)
            return leaves
        self.sources.append(value)
        with array_elements.copied(t, value, self.copying):
            if self.buffer:
                array_elements.transfer(t, self.buffer, value)
                return []
            return [part for found in array_elements.elements(t, value) for part in parts_as(t, found, self.kind)]

    def build(self, leaves: Iterator[Value]) -> Any:
        t, count = self.trace, 1 + self.kind.is_complex
        # A loop's first trip comes before any split.
        is_dense = self.sources and all(map(array_elements.is_dense, self.sources))
        follows = array_elements.layout_evidence(self.sources) if is_dense else None
        if self.buffer:
            array_elements.transfer(t, made := arrays.allocate(t, self.shape, self.kind, follows), self.buffer)
        else:
            found = [number(self.kind, *islice(leaves, count)) for _ in range(math.prod(self.shape))]
            made = array_elements.filled(t, self.shape, self.kind, found, follows)
        t.uses.append(AliasEvent("give", made.root, self.copying))
        return made


class Alternatives(JoinLayout):
    """A selector, then room for each option."""

    def __init__(self, members: Sequence[JoinLayout]) -> None:
        self.members = members

    def types(self, t: Trace) -> list[Type]:
        return [I64, *super().types(t)]

    def split(self, t: Trace, value: Any) -> Leaves:
        options = value.options if isinstance(value, Choice) else (value,)
        rooms: list[Leaves] = [[None] * len(member.types(t)) for member in self.members]
        positions: list[int] = []
        for option in options:
            layout = layout_of(option)
            itself = (n for n, member in enumerate(self.members) if option is not None and _argument(member) is option)
            alike = (n for n, member in enumerate(self.members) if _holds(member, layout))
            copying = (n for n, member in enumerate(self.members) if _takes(member, layout))
            position = next(chain(itself, alike, copying))
            room = self.members[position]
            if len(options) > 1 and (position in positions or _has_elements(room)):
                rooms[position] = _split_if(
                    t, t.op("eq", value.selector, len(positions)), room, option, rooms[position]
                )
            else:
                rooms[position] = room.split(t, option)
            positions.append(position)
        selector: Value = const(positions[0])
        if len(positions) > 1 and positions == list(range(len(positions))):
            selector = value.selector
        else:
            for n, position in enumerate(positions[1:], 1):
                selector = t.select(t.op("eq", value.selector, n), const(position), selector)
        return [selector, *(leaf for room in rooms for leaf in room)]

    def build(self, leaves: Iterator[Value]) -> Any:
        return Choice(next(leaves), tuple([member.build(leaves) for member in self.members]))


def _has_elements(layout: JoinLayout) -> bool:
    return any(isinstance(part, Elements) for part in layout.walk())


def has_buffer(layout: JoinLayout) -> bool:
    return any(isinstance(part, Elements) and part.buffer for part in layout.walk())


def note_loop(layout: JoinLayout, node: Any) -> None:
    """Unrolling that loop would do without the layout's copies."""
    for part in layout.walk():
        if isinstance(part, Elements):
            part.copying.loop = node


def changes_form(layout: JoinLayout) -> bool:
    """Whether a small array is one option beside a number, or beside an array of another shape or dtype."""
    for part in layout.walk():
        options = part.members if isinstance(part, Alternatives) else ()
        if copy := next((option for option in options if isinstance(option, Elements)), None):
            forms = {_form(option, copy.trace) for option in options}
            if any(map(_kind, options)) or len(forms - {None}) > 1:
                return True
    return False


def _split_if(t: Trace, chosen: Value, layout: JoinLayout, value: Any, otherwise: Leaves) -> Leaves:
    """An option that was not chosen has no elements to read."""
    types = layout.types(t)
    return list(t.if_(chosen, lambda: or_zero(layout.split(t, value), types), lambda: or_zero(otherwise, types)))


def layout_of(value: Any, varying: bool = False, depth: int = 0) -> JoinLayout:
    """With `varying`, numbers are expected to differ between paths."""
    if kind := kind_of(value):
        steady = type(value) is not Number or all(map(is_everywhere, value.parts))
        return Fixed(value) if steady and not varying else Scalar(kind, subclasses_of(value))
    if isinstance(value, LazyObject):
        return Fixed(value)
    if isinstance(value, Poison):
        raise Mismatch(value.reason)
    if isinstance(value, Abstract) and not value.can_join:
        raise Mismatch(f"holds {value.description}, which cannot leave a run-time branch or loop. Use it in there")
    if depth > MAX_NESTING:
        raise Mismatch("is nested deeper on each trip of a loop. Use ka.private_array")
    if isinstance(value, Choice):
        return Alternatives([layout_of(option, varying, depth + 1) for option in value.options])
    if apart := _take_apart(value):
        varying = varying and not isinstance(value, View)
        return Composite(apart[0], value, [layout_of(member, varying, depth + 1) for member in apart[1]])
    return Fixed(value)


def unify(a: JoinLayout, b: JoinLayout) -> JoinLayout:
    """A layout for the values of both: `a` itself if that will do."""
    if merged := _merged(a, b):
        return merged
    options = list(a.members) if isinstance(a, Alternatives) else [a]
    for new in b.members if isinstance(b, Alternatives) else [b]:
        for n, option in enumerate(options):
            if merged := _merged(option, new):
                options[n] = merged
                break
        else:
            options.append(new)
    if len(options) > MAX_OPTIONS and sum(not _is_given(option) for option in options) > MAX_OPTIONS:
        raise Mismatch(f"can hold over {MAX_OPTIONS} different kinds of value. Keep its length and structure fixed")
    return a if isinstance(a, Alternatives) and options == a.members else Alternatives(options)


def _merged(a: JoinLayout, b: JoinLayout) -> JoinLayout | None:
    """A common layout that needs no selector of its own."""
    if isinstance(a, Fixed) and isinstance(b, Fixed) and _same(a.value, b.value):
        return a
    if _argument(a) or _argument(b):
        if not _are_copied(a, b):
            return None
        a, b = _opened(a), _opened(b)
    if isinstance(a, Composite) and isinstance(b, Composite) and a.key == b.key:
        members = [unify(mine, theirs) for mine, theirs in zip(a.members, b.members)]
        return a if members == a.members else Composite(a.key, a.example, members)
    if elements := _by_elements(a, b):
        return elements
    first, second = _kind(a), _kind(b)
    if first and second:
        kind = kinds.promote(first, second)
        classes = _classes(a) | _classes(b)
        if classes:
            classes |= {own.python_type for side, own in ((a, first), (b, second)) if not _classes(side)}
        return a if isinstance(a, Scalar) and (kind, classes) == (first, a.classes) else Scalar(kind, classes)
    return None


def _view(layout: JoinLayout) -> View | None:
    return layout.example if isinstance(layout, Composite) and isinstance(layout.example, View) else None


def _form(layout: JoinLayout, t: Trace) -> tuple[tuple[int, ...], Kind] | None:
    """The shape and dtype of an array, if they are known and it has no origin."""
    if isinstance(layout, Elements):
        return layout.shape, layout.kind
    view = _view(layout)
    if view is None or any(view.origin):
        return None
    members = layout.members[len(layout.members) - len(view.shape) :]
    if not all(isinstance(member, Fixed) for member in members):
        return None
    shape = array_elements.known_shape(t, view)
    return None if shape is None else (shape, view.kind)


def _by_elements(a: JoinLayout, b: JoinLayout) -> Elements | None:
    """For two arrays, of which the kernel made at least one."""
    copied = [side for side in (a, b) if isinstance(side, Elements)]
    roots = [view.root for view in map(_view, (a, b)) if view]
    made = [root for root in roots if isinstance(root, Made)]
    if len(copied) + len(roots) < 2 or not (copied or made) or any(root.keeps_identity for root in made):
        return None
    t = copied[0].trace if copied else made[0].made_in
    form = _form(a, t)
    if form is None or form != _form(b, t) or (roots and any(side.is_last_resort for side in copied)):
        return None
    return copied[0] if copied else Elements(t, *form, False)


def outliving(layout: JoinLayout, age: int) -> JoinLayout:
    """For a value that the next trip of a loop gets. That reuses the memory of small arrays younger than `age`."""
    if (view := _view(layout)) and isinstance(view.root, Made) and view.root.age > age:
        if (form := _form(layout, view.root.made_in)) is None:
            raise Mismatch("keeps a part of an array whose length varies for the next trip. Give it a fixed length")
        return Elements(view.root.made_in, *form, view.root.keeps_identity)
    members = [outliving(member, age) for member in layout.members]
    if members == list(layout.members):
        return layout
    return Composite(layout.key, layout.example, members) if isinstance(layout, Composite) else reduce(unify, members)


def _holds(room: JoinLayout, layout: JoinLayout) -> bool:
    if _argument(room) or (merged := _merged(room, layout)) is None:
        return False
    return merged is room or not _has_elements(merged)


def _takes(room: JoinLayout, layout: JoinLayout) -> bool:
    """Whether it has room for the value once the arrays that the kernel made are copied."""
    if isinstance(room, Alternatives):
        options = layout.members if isinstance(layout, Alternatives) else [layout]
        return all(any(_takes(member, option) for member in room.members) for option in options)
    if isinstance(layout, Alternatives):
        return all(_takes(room, option) for option in layout.members)
    if isinstance(room, Elements):
        return _form(layout, room.trace) == (room.shape, room.kind)
    if isinstance(room, Composite) and isinstance(layout, Composite):
        return room.key == layout.key and all(map(_takes, room.members, layout.members))
    return _holds(room, layout)


def _is_given(layout: JoinLayout) -> bool:
    """Whether it is an object or an array of the launch, of which there are only so many."""
    return bool(_argument(layout)) or any(memory.scope is Scope.GLOBAL for memory in memories(layout))


def _argument(layout: JoinLayout) -> LazyObject | None:
    return layout.value if isinstance(layout, Fixed) and isinstance(layout.value, LazyObject) else None


def _are_copied(a: JoinLayout, b: JoinLayout) -> bool:
    """Whether arguments are joined member by member, as values. Otherwise they stay themselves, as options."""
    sides = [_argument(side) or (side.example if isinstance(side, Composite) else None) for side in (a, b)]
    cls = class_of(sides[0])
    if cls is not class_of(sides[1]):
        return False
    if _argument(a) and _argument(b) and not (cls in (dict, list) or hasattr(cls, "__dataclass_fields__")):
        return False
    return all(side.is_plain() for side in map(_argument, (a, b)) if side)


def _opened(layout: JoinLayout) -> JoinLayout:
    value = _argument(layout)
    apart = value and _take_apart(value)
    return Composite(apart[0], value, list(map(layout_of, apart[1]))) if apart else layout


def _classes(layout: JoinLayout) -> frozenset[type]:
    return layout.classes if isinstance(layout, Scalar) else subclasses_of(layout.value)  # type: ignore[attr-defined]


def _kind(layout: JoinLayout) -> Kind | None:
    if isinstance(layout, Fixed):
        return kind_of(layout.value)
    return layout.kind if isinstance(layout, Scalar) else None


def _same(a: Any, b: Any) -> bool:
    if type(a) is Number and type(b) is Number:
        return (a.kind, a.parts, a.classes) == (b.kind, b.parts, b.classes)
    return same_constant(a, b)


def memories(layout: JoinLayout) -> list[Memory]:
    examples = [part.example for part in layout.walk() if isinstance(part, Composite)]
    return [view.root for view in examples if isinstance(view, View) and isinstance(view.root, Memory)]


def or_zero(leaves: Leaves, types: Sequence[Type]) -> list[Value]:
    return [leaf or const(0, type) for leaf, type in zip(leaves, types)]


def _take_apart(value: Any) -> Parts | None:
    if isinstance(value, tuple):
        members = tuple(tuple.__iter__(value))
        return (type(value), len(members)), members
    return value.take_apart() if isinstance(value, Abstract) else None

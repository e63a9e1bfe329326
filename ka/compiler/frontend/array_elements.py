"""A small array element by element: its shape, reading it, and making one. See Note [Small arrays]."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import pairwise, product
from typing import Any, TypeAlias

import numpy as np

from ka.compiler.frontend import arithmetic, arrays, extents
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.context import Restart, Trace
from ka.compiler.frontend.conversions import convert, parts_as
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.storage import MAX_ELEMENTS, MAX_UNROLLED, AliasEvent, Copying, Made
from ka.compiler.frontend.values import Number, integer, number
from ka.ir import Block, Const, Memory, Value, const

Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = tuple[Any, ...]  # an int or an int64 `Value` for each axis
Follows: TypeAlias = tuple[View, ...] | None  # as `Made.follows`

MAX_UNROLLED_TERMS = 256  # of all the sums that make one array


def sized(t: Trace, view: View, axes: Iterable[int] | None = None) -> View:
    """The view with constants for these extents, or for all. They join the signature where they must."""
    each, starts = view.each_axis(), list(view.starts)
    for n in range(len(each)) if axes is None else axes:
        along, step, extent, origin = each[n]
        if isinstance(extent, Const):
            continue
        if found := extents.window(t, extent, view.name.removeprefix("a view of ")):
            length, clamped, start = found
            starts[along] = start if starts[along] is clamped else starts[along]
        else:
            _retry_if_hidden(t, view, extent)
            length = extents.pinned_int(t, integer(extent), f"the length of {view.name}, as a small array,")
        each[n] = along, step, const(length), origin
    return view if each == view.each_axis() else view.with_axes(each, starts)


def _retry_if_hidden(t: Trace, view: View, extent: Value) -> None:
    """Views that have constant lengths from the start keep them through joins and further slices."""
    if isinstance(view.root, Memory) and view.root.name not in t.hints.sized_views and extents.is_hidden(t, extent):
        t.hints.sized_views.add(view.root.name)
        raise Restart


def sized_if_hinted(t: Trace, view: View) -> View:
    """A new view, with constants for the lengths that can be and that a join might hide."""
    if not (isinstance(view.root, Memory) and view.root.name in t.hints.sized_views):
        return view
    return sized(t, view, [n for n, extent in enumerate(view.shape) if extents.can_be_fixed(t, extent)])


def shape_of(t: Trace, view: View) -> Shape:
    return require_small(t, [extent.value for extent in sized(t, view).shape], view.name)  # type: ignore[attr-defined]


def known_shape(t: Trace, view: View) -> Shape | None:
    """Its shape, if that adds nothing to the signature and is small."""
    found = [extents.known(t, extent) for extent in view.shape]
    shape = tuple([extent.value for extent in found if isinstance(extent, Const)])
    return shape if len(shape) == len(found) and math.prod(shape) <= MAX_ELEMENTS else None


def require_small(t: Trace, shape: Sequence[int], name: str = "this array") -> Shape:
    if math.prod(n or 1 for n in shape) > MAX_ELEMENTS:
        t.refuse(
            f"{name} has the shape {tuple(shape)}, and one value in a kernel can have {MAX_ELEMENTS:,} elements. "
            "Write a loop over the elements or rows, or index it to take this item's part."
        )
    return tuple(shape)


def at(t: Trace, view: View, index: Index) -> View:
    """One element, at an index that is in range."""
    return arrays.restrict(t, view, [const(part) if type(part) is int else part for part in index])


def element(t: Trace, view: View, index: Index) -> Any:
    return arrays.load(t, at(t, view, index))


def reader(t: Trace, view: View) -> Callable[[Index], Any]:
    """`element`, for an operation that writes nothing. It broadcasts: the index may be of a larger shape."""
    view, seen = sized(t, view), dict[Any, Any]()
    rank, is_single = len(view.shape), [extent is const(1) for extent in view.shape]

    def read(index: Index) -> Any:
        own = tuple([0 if single else part for single, part in zip(is_single, index[len(index) - rank :])])
        if (found := seen.get((t.block, own))) is None:
            found = seen[t.block, own] = element(t, view, own)
        return found

    return read


def indices(shape: Sequence[int]) -> Iterator[Shape]:
    return product(*map(range, shape))


def elements(t: Trace, view: View) -> list[Any]:
    """In C order."""
    view = sized(t, view)
    return [element(t, view, index) for index in indices(shape_of(t, view))]


def for_each(t: Trace, shape: Sequence[int | Value], action: Callable[[Index], object], cost: int = 1) -> None:
    """Call `action` for each index: in a row if they are few, and else in loops. Each call makes `cost` terms."""
    lengths = [extent.value if isinstance(extent, Const) else extent for extent in shape]
    if is_unrolled(lengths, cost):
        for index in indices(lengths):  # type: ignore[arg-type]
            action(index)
        return

    def nest(*index: Value) -> None:
        if len(index) == len(lengths):
            action(index)
        else:
            count = lengths[len(index)]
            t.for_(count if isinstance(count, Value) else const(count), (), lambda n: nest(*index, n))

    nest()


def is_unrolled(shape: Sequence[Any], cost: int = 1) -> bool:
    if not all(type(extent) is int for extent in shape):
        return False
    return bool((size := math.prod(shape)) <= MAX_UNROLLED and size * cost <= MAX_UNROLLED_TERMS)


def fold(
    t: Trace, shape: Shape, term: Callable[[Index], Any], combine: Callable[[Any, Any], Any], unrolled: bool
) -> Any:
    """The terms of a shape that is not empty, combined in C order. Each is a number or a tuple of them."""
    if unrolled or not shape:
        return reduce(combine, map(term, indices(shape)))

    def inner(position: Any) -> Any:
        return fold(t, shape[1:], lambda rest: term((position, *rest)), combine, False)

    first = inner(0)
    kinds = [arithmetic.kind(value) for value in (first if type(first) is tuple else (first,))]

    def split(value: Any) -> list[Value]:
        members = value if type(first) is tuple else (value,)
        return [part for member, kind in zip(members, kinds) for part in parts_as(t, member, kind)]

    def join(parts: Sequence[Value]) -> Any:
        rest = iter(parts)
        members = tuple([number(kind, *[next(rest) for _ in range(1 + kind.is_complex)]) for kind in kinds])
        return members if type(first) is tuple else members[0]

    def trip(n: Value, *carried: Value) -> list[Value]:
        return split(combine(join(carried), inner(t.op("add", n, 1))))

    return join(t.for_(const(shape[0] - 1), split(first), trip))


def filled(t: Trace, shape: Shape, kind: Kind, numbers: Iterable[Any], follows: Follows = ()) -> View:
    """A new array in memory."""
    made = arrays.allocate(t, require_small(t, shape), kind, follows)
    for position, value in enumerate(numbers):
        arrays.store(t, made.with_axes((), [const(position)]), value)
    return made


def from_elements(t: Trace, shape: Sequence[int], kind: Kind, numbers: Iterable[Any], follows: Follows = ()) -> View:
    """A new array, of numbers in C order."""
    numbers = [convert(t, value, kind) for value in numbers]
    if Number in map(type, numbers):
        return filled(t, tuple(shape), kind, numbers, follows)
    return arrays.made_table(t, np.array(numbers, kind.dtype).reshape(shape), arrays.UNNAMED, follows)


def build(
    t: Trace,
    shape: Sequence[int],
    kind: Kind | None,
    make: Callable[[Index], Any],
    cost: int = 1,
    follows: Follows = (),
) -> Any:
    """The array of `make(index)`: a number if it has no axes, and several arrays if `make` gives a tuple."""
    shape = require_small(t, shape)
    if not shape:
        return make(()) if kind is None else convert(t, make(()), kind)
    made: list[View] = []
    is_tuple = False

    def members(value: Any) -> tuple[Any, ...]:
        nonlocal is_tuple
        is_tuple = type(value) is tuple
        return value if is_tuple else (value,)

    def put(index: Index) -> None:
        values = members(make(index))
        made[:] = made or [arrays.allocate(t, shape, kind or arithmetic.kind(v).strong, follows) for v in values]
        for array, value in zip(made, values):
            arrays.store(t, at(t, array, index), value)

    if 0 in shape:
        with t.inside(Block()):  # only to learn the dtypes
            samples = members(0 if kind else make((0,) * len(shape)))
        made += [from_elements(t, shape, kind or arithmetic.kind(sample).strong, ()) for sample in samples]
    elif is_unrolled(shape, cost):
        for column in zip(*[members(make(index)) for index in indices(shape)]):
            made.append(from_elements(t, shape, kind or arithmetic.kind(column[0]).strong, column, follows))
    else:
        for_each(t, shape, put, cost)
    return tuple(made) if is_tuple else made[0]


def copy(t: Trace, view: View, kind: Kind | None = None, follows: Follows = ()) -> View:
    view, kind = sized(t, view), kind or view.kind
    if not view.shape:
        return from_elements(t, (), kind, [arrays.load(t, view)])
    made: View = build(t, shape_of(t, view), kind, reader(t, view), follows=follows)
    return made


def transfer(t: Trace, target: View, source: View) -> None:
    """Between two arrays of one shape that share nothing."""
    read = reader(t, source)
    for_each(t, target.shape, lambda index: arrays.store(t, at(t, target, index), read(index)))


def is_dense(view: View) -> bool:
    """Whether it is a stretch of an array that the kernel made, in C order, and NumPy's would be too."""
    if not isinstance(view.root, Made) or view.root.follows is None or (view.root.follows and len(view.shape) < 2):
        return False
    lengths = [extent.value for extent in view.shape if isinstance(extent, Const)]
    return view.steps == arrays.flat(view.root, view.name, view.kind, lengths).steps


@contextmanager
def copied(t: Trace, source: View, copying: Copying) -> Iterator[None]:
    """Around the reads by which ka copies an array that NumPy may share."""
    uses, t.uses, t.has_copies = t.uses, [], True
    try:
        yield
    finally:
        t.uses = uses
    uses.append(AliasEvent("take", source.root, copying, t.location))


def stand_in(t: Trace, source: View, shape: Shape, kind: Kind, numbers: Callable[[], list[Any]], problem: str) -> View:
    """A copy in place of what may be a view of `source`. `problem` is the error if the kernel could tell."""
    copying = Copying(problem)
    with copied(t, source, copying):
        found = numbers()
    made = filled(t, shape, kind, found, follows=None)
    t.uses.append(AliasEvent("give", made.root, copying))
    return made


def layout_evidence(operands: Iterable[Any]) -> Follows:
    """`Made.follows` for a result that NumPy lays out as these are."""
    found: dict[Any, View] = {}
    for view in operands:
        steps = [s for s, n in zip(view.steps, view.shape) if n is not const(1)] if isinstance(view, View) else []
        if len(steps) < 2:
            continue
        if not isinstance(view.root, Made):
            found[id(view.root), view.axes, view.steps] = view
            continue
        sizes = [abs(step.value) for step in steps if isinstance(step, Const)]
        if view.root.follows is None or len(sizes) < len(steps) or any(a < b for a, b in pairwise(sizes)):
            return None
        found |= {(id(other.root), other.axes, other.steps): other for other in view.root.follows}
    return tuple(found.values())

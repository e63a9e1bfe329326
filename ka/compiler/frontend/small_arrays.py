"""NumPy's broadcasting: operands as arrays, functions of their elements, and assignment. See Note [Small arrays]."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeGuard

import numpy as np

from ka.compiler.frontend import arithmetic, array_elements, arrays, extents, kinds, sequences
from ka.compiler.frontend.array_elements import Index, Shape, at, for_each, known_shape, layout_evidence, reader, sized
from ka.compiler.frontend.array_elements import build as build
from ka.compiler.frontend.array_elements import element as element
from ka.compiler.frontend.array_elements import elements as elements
from ka.compiler.frontend.array_elements import from_elements as from_elements
from ka.compiler.frontend.array_elements import shape_of as shape_of
from ka.compiler.frontend.arrays import Combine, View
from ka.compiler.frontend.branches import each_option
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import numeric, present, without
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.ranges import Range
from ka.compiler.frontend.storage import MAX_UNROLLED, Made
from ka.compiler.frontend.values import Choice, List, as_number, kind_of
from ka.dtypes import can_cast
from ka.ir import Memory, Param, Scope, const


def is_array(value: Any) -> TypeGuard[View]:
    return isinstance(value, View) and bool(value.shape)


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list | List | range | Range)


def is_array_like(value: Any) -> bool:
    """Whether NumPy would give it axes."""
    return is_array(value) or is_sequence(value) or (isinstance(value, np.ndarray) and value.ndim > 0)


def without_number(t: Trace, value: Any) -> Any:
    """For a use that needs an array. A sum of arrays that starts from 0 is still that number if its loop never ran."""
    if isinstance(value, Choice) and any(map(is_array, value.options)):
        if found := [option for option in value.options if kind_of(option)]:
            return without(t, value, found[0], "this is a number, where an array is needed. Start from np.zeros")
    return value


def is_long_table(view: View) -> bool:
    return isinstance(view.root, np.ndarray) and view.root.size > MAX_UNROLLED


def as_array(t: Trace, value: Any, kind: Kind | None = None) -> View:
    """As `np.asarray`. `kind` is only for what is not an array yet."""
    value = present(t, value)
    if isinstance(value, np.ndarray):
        value = arrays.captured(t, value, "this array")
    if isinstance(value, View):
        return value
    shape, numbers, found = _nested(t, value)
    return from_elements(t, shape, kind or reduce(kinds.promote, found or [kinds.WEAK_FLOAT.strong]), numbers)


def _nested(t: Trace, value: Any) -> tuple[Shape, list[Any], list[Kind]]:
    """The shape, the numbers and their kinds."""
    value = present(t, value)
    if isinstance(value, Choice):
        return _chosen(t, value)
    if isinstance(value, View | np.ndarray):
        view = sized(t, as_array(t, value))
        return shape_of(t, view), elements(t, view), [view.kind]
    if not is_sequence(value):
        value, kind = numeric(t, value, "an element of an array")
        return (), [value], [kind.strong]
    if isinstance(value, Range):
        count = extents.pinned_int(t, value.count, "the length of this range")
        members = [value.member(t, n) for n in range(*array_elements.require_small(t, [count]))]
    else:
        members = sequences.members(t, value)
    rows = [_nested(t, member) for member in members]
    shapes = list(dict.fromkeys(shape for shape, _, _ in rows)) or [()]
    if len(shapes) > 1:
        t.refuse(f"an array cannot be made of parts with the shapes {shapes[0]} and {shapes[1]}. Make them agree.")
    shape = array_elements.require_small(t, (len(rows), *shapes[0]))
    return shape, [n for _, numbers, _ in rows for n in numbers], list({k: 0 for _, _, own in rows for k in own})


def _chosen(t: Trace, choice: Choice) -> tuple[Shape, list[Any], list[Kind]]:
    shapes, found = list[Shape](), list[Kind]()

    def numbers(option: Any) -> tuple[Any, ...]:
        shape, members, own = _nested(t, option)
        shapes.append(shape)
        found.extend(own)
        if shape != shapes[0]:
            t.refuse(f"this has the shape {shapes[0]} or {shape}, chosen at run time. Give it one shape on every path.")
        return tuple(members)

    members = each_option(t, choice, numbers)
    return shapes[0], list(members), found


def broadcast(t: Trace, shapes: Sequence[Shape]) -> Shape:
    if len(distinct := set(shapes)) == 1:
        return distinct.pop()
    try:
        return tuple(np.broadcast_shapes(*shapes))
    except ValueError:
        shown = " and ".join(map(str, shapes))
    t.refuse(f"the shapes {shown} cannot be broadcast together. Make them agree, or add an axis with None.")


def elementwise(t: Trace, function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of the operands' elements, broadcast. What has no axes is passed as it is, and so stays weak."""
    given = [sized(t, as_array(t, x)) if is_array_like(x) else as_number(t, x) for x in operands]
    readers = [reader(t, x) if is_array(x) else None for x in given]
    shape = broadcast(t, [shape_of(t, x) for x in given if is_array(x)] or [()])

    def make(index: Index) -> Any:
        return function(*[read(index) if read else x for read, x in zip(readers, given)])

    return build(t, shape, None, make, follows=layout_evidence(given))


def each_element(t: Trace, view: View, action: Callable[..., Any], *operands: Any) -> Any:
    """The results of `action(element, *numbers)`, which may write, with the operands broadcast to the view."""
    given = [array_elements.copy(t, as_array(t, x)) if is_array_like(x) else x for x in operands]
    shape = shape_of(t, view := sized(t, view))
    for own in (shape_of(t, x) for x in given if is_array(x)):
        if broadcast(t, [shape, own]) != shape:
            t.refuse(f"an array of shape {own} cannot update {view.name}, of shape {shape}. Make the shapes agree.")
    readers = [reader(t, x) if is_array(x) else None for x in given]

    def make(index: Index) -> Any:
        return action(at(t, view, index), *[read(index) if read else x for read, x in zip(readers, given)])

    return build(t, shape, view.kind, make)


def operate(t: Trace, function: Callable[..., Any], *operands: Any) -> Any:
    """An operator, if an operand is an array and NumPy would take the others. Else NotImplemented."""
    if not all(kind_of(x) or is_array_like(x) for x in operands):
        return NotImplemented
    has_array = any(isinstance(x, View | np.ndarray) for x in operands)
    return elementwise(t, function, *operands) if has_array else NotImplemented


def assign(t: Trace, view: View, value: Any, combine: Combine = None) -> None:
    """`view[...] = value`. All of `value` is read before anything is stored."""
    if isinstance(value := present(t, value), Choice):
        each_option(t, value, lambda option: assign(t, view, option, combine))
        return
    arrays.memory_of(t, view)
    if combine is None and isinstance(value, View) and _are_same(view, value):  # as `a[i, :] += 1` ends
        return
    if not is_array_like(value):
        value = numeric(t, value, "what is stored in an array element")[0]
        if isinstance(view.root, Made):
            for_each(t, view.shape, lambda index: _put(t, at(t, view, index), value, combine))
        else:
            arrays.fill(t, view, value, combine)
    elif _needs_no_shapes(t, view, value):
        arrays.fill(t, view, value, combine)
    else:
        _assign_array(t, view, sized(t, as_array(t, value, None if combine else view.kind)), combine)


def _put(t: Trace, target: View, value: Any, combine: Combine) -> None:
    arrays.store(t, target, combine(arrays.load(t, target), value) if combine else value)


def _are_same(a: View, b: View) -> bool:
    return a.root is b.root and (a.starts, a.each_axis(), a.folded) == (b.starts, b.each_axis(), b.folded)


def _needs_no_shapes(t: Trace, view: View, source: Any) -> bool:
    """Whether loops of any length will do, with the shapes compared at run time."""
    if not view.shape or _is_small(t, view):
        return False
    if not isinstance(source, View):
        return _is_numbers(source, len(view.shape))
    if _is_small(t, source) or len(source.shape) != len(view.shape):
        return False
    if (source.root is view.root and not arrays.are_parallel(view, source)) or (
        known_shape(t, view) and known_shape(t, source)
    ):
        return False
    for extent, other in zip(view.shape, source.shape):
        if extent is not other and (other is const(1) or isinstance(other, Param)):
            repeats = t.op("eq", other, 1)
            if isinstance(extent, Param):
                repeats = t.op("and", repeats, t.op("ne", extent, 1))
            if (found := extents.pin(t, repeats)) and found.value:
                return False
    return True


def _is_small(t: Trace, view: View) -> bool:
    """Whether the kernel made it, and it is not a stretch of run-time length such as `a[:n]`."""
    return isinstance(view.root, Made) and (len(view.shape) > 1 or known_shape(t, view) is not None)


def _is_numbers(value: Any, depth: int) -> bool:
    """Whether it is nested that deep, with no axis that broadcasts."""
    members = value.members if isinstance(value, List) else value
    if not depth or not isinstance(value, tuple | List):
        return not depth and kind_of(value) is not None
    return len(members) > 1 and all(_is_numbers(member, depth - 1) for member in members)


def _assign_array(t: Trace, view: View, source: View, combine: Combine) -> None:
    shape, rank = shape_of(t, source), len(view.shape)
    extra = max(len(shape) - rank, 0)
    matched = [(rank - len(shape) + axis, n) for axis, n in enumerate(shape) if n != 1]
    view = sized(t, view, [axis for axis, _ in matched if axis >= 0])
    if (extra and (combine or not rank)) or any(axis < 0 or view.shape[axis] is not const(n) for axis, n in matched):
        own = tuple([getattr(extents.pin(t, extent), "value", "?") for extent in view.shape])
        remedy = "Make the shapes agree." if rank else "Index it, or reduce it with .sum()."
        place = f"{view.name}, of shape {own}" if rank else "one element"
        t.refuse(f"an array of shape {shape} cannot be stored in {place}. {remedy}")
    source = arrays.restrict(t, source, [const(0)] * extra + [None] * (len(shape) - extra))
    lengths: list[Any] = [getattr(found := extents.known(t, extent), "value", found) for extent in view.shape]
    if array_elements.is_unrolled(lengths):
        read = reader(t, source)
        for index, value in [(index, read(index)) for index in array_elements.indices(lengths)]:
            _put(t, at(t, view, index), value, combine)
        return
    read = reader(t, array_elements.copy(t, source) if may_overlap(view, source) else source)
    for_each(t, lengths, lambda index: _put(t, at(t, view, index), read(index), combine))


def may_overlap(a: View, b: View) -> bool:
    return a.root is b.root or all(isinstance(v.root, Memory) and v.root.scope is Scope.GLOBAL for v in (a, b))


def in_place(t: Trace, kind: Kind, apply: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """An operator whose results go back into an array of `kind`."""

    def combine(old: Any, operand: Any) -> Any:
        new = apply(old, operand)
        require_castable(t, arithmetic.kind(new), kind)
        return new

    return combine


def require_castable(t: Trace, given: Kind, wanted: Kind) -> None:
    """NumPy never rounds a result to a lesser kind of number."""
    if given != wanted and not can_cast(given.dtype, wanted.dtype, "same_kind"):
        t.refuse(f"this would store {given.dtype} results in an array of {wanted.dtype}. Convert the operand.")


def update(t: Trace, view: View, name: str, operand: Any, apply: Callable[[Any, Any], Any]) -> View:
    """An operator in place. `apply` is its plain form."""
    if name != "matmul":
        assign(t, view, operand, in_place(t, view.kind, apply))
        return view
    product = apply(view, operand)
    if not is_array(product) or shape_of(t, product) != shape_of(t, view):
        t.refuse(f"`@=` cannot store {describe(product)} in {describe(sized(t, view))}. Use `=` and `@`.")
    require_castable(t, product.kind, view.kind)
    assign(t, view, product)
    return view

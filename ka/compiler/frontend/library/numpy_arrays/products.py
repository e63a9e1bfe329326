"""Sums of products: `@`, `np.dot`, `np.einsum` and their relatives, and the cross product."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from ka.compiler.frontend import arithmetic, array_elements, kinds, sequences
from ka.compiler.frontend.array_elements import Index, build, fold, known_shape, reader, shape_of, sized
from ka.compiler.frontend.arrays import NEW_AXIS, View
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import convert
from ka.compiler.frontend.extents import pinned_int
from ka.compiler.frontend.kinds import Kind, accumulating
from ka.compiler.frontend.library.numpy_arrays import views
from ka.compiler.frontend.library.numpy_arrays.offering import (
    axes_of,
    axis_of,
    by_numpy,
    into,
    kind_or,
    offer,
    offer_method,
)
from ka.compiler.frontend.registry import from_library
from ka.compiler.frontend.small_arrays import as_array, broadcast, elementwise, is_array_like
from ka.compiler.frontend.source import without_warnings
from ka.compiler.frontend.storage import Made

_Labels = Sequence[Hashable]  # one for each axis. Those that are ints broadcast.


def _contract(
    t: Trace, name: str, given: Sequence[View], labels: Sequence[_Labels], kept: _Labels, kind: Kind | None = None
) -> Any:
    """The product of the operands, summed over each label that is not `kept`."""
    operands = [sized(t, view) for view in given]
    shapes, lengths = [shape_of(t, view) for view in operands], dict[Hashable, int]()
    for label, length in (pair for own in zip(labels, shapes) for pair in zip(*own)):
        other = lengths.setdefault(label, length)
        if other != length and not (type(label) is int and 1 in (other, length)):
            t.refuse(
                f"{name} cannot take the shapes {' and '.join(map(str, shapes))}: an axis of {other} meets one of "
                f"{length}. Make them agree, or transpose one."
            )
        lengths[label] = length if other == 1 else other
    summed = [label for label in lengths if label not in kept]
    shape, inner = tuple([lengths[label] for label in kept]), tuple([lengths[label] for label in summed])
    kind = kind or reduce(kinds.promote, [view.kind for view in operands])
    working, readers = accumulating(kind), [reader(t, view) for view in operands]
    places = [[[*kept, *summed].index(label) for label in own] for own in labels]
    unrolled = array_elements.is_unrolled(shape, math.prod(inner))

    def term(index: Index) -> Any:
        factors = [convert(t, read(tuple([index[n] for n in own])), working) for read, own in zip(readers, places)]
        return reduce(partial(arithmetic.binary, t, "mul"), factors)

    def make(index: Index) -> Any:
        add = partial(arithmetic.binary, t, "add")
        return 0 if 0 in inner else fold(t, inner, lambda rest: term((*index, *rest)), add, unrolled)

    # NumPy lays out the product of two matrices in C order, and other results as it sees fit.
    follows = () if len(shape) < 2 or (len(shape) == 2 and name != "np.einsum") else None
    return build(t, shape, kind, make, math.prod(inner), follows)


def _has_any_length(t: Trace, a: Any, b: Any) -> bool:
    """Two vectors that a loop can multiply, with nothing added to the signature."""
    given = [x for x in (a, b) if isinstance(x, View)]
    if any(len(view.shape) != 1 or (isinstance(view.root, Made) and known_shape(t, view)) for view in given):
        return False
    if any(not isinstance(x, View) and any(map(is_array_like, sequences.members(t, x))) for x in (a, b)):
        return False
    return len(given) < 2 or not all(known_shape(t, view) for view in given)


def _looped_dot(t: Trace, a: Any, b: Any) -> Any:
    kind = kinds.promote(as_array(t, a).kind, as_array(t, b).kind)
    return convert(t, from_library(t, "numpy_dot", a, b, accumulating(kind).python_type), kind)


def _batch(view: View, core: int) -> list[Hashable]:
    return list(range(core - len(view.shape), 0))


def _matmul(t: Trace, a: Any, b: Any, /, out: Any = None) -> Any:
    if not (is_array_like(a) and is_array_like(b)):
        t.refuse("`@` needs two arrays that have axes. Use `*` to multiply by a number.")
    if isinstance(a, View) and isinstance(b, View) and _has_any_length(t, a, b):
        return into(t, out, _looped_dot(t, a, b))
    a, b = as_array(t, a), as_array(t, b)
    rows, columns = ["i"] * (len(a.shape) > 1), ["j"] * (len(b.shape) > 1)
    first, second = _batch(a, 2), _batch(b, 2)
    labels = [*first, *rows, "k"], [*second, "k", *columns]
    return into(t, out, _contract(t, "`@`", (a, b), labels, [*max(first, second, key=len), *rows, *columns]))


def _summed_over(t: Trace, name: str, a: View, b: View, pairs: Sequence[tuple[int, int]]) -> Any:
    first = [("a", n) for n in range(len(a.shape))]
    shared = {theirs: first[mine] for mine, theirs in pairs}
    second = [shared.get(n, ("b", n)) for n in range(len(b.shape))]
    return _contract(t, name, (a, b), (first, second), [n for n in first + second if n not in shared.values()])


def _dot(t: Trace, a: Any, b: Any, out: Any = None) -> Any:
    if is_array_like(a) and is_array_like(b) and _has_any_length(t, a, b):
        return into(t, out, _looped_dot(t, a, b))
    a, b = as_array(t, a), as_array(t, b)
    pairs = [(len(a.shape) - 1, max(len(b.shape) - 2, 0))] * bool(a.shape and b.shape)
    return into(t, out, _summed_over(t, "np.dot", a, b, pairs))


def _inner(t: Trace, a: Any, b: Any, /) -> Any:
    a, b = as_array(t, a), as_array(t, b)
    return _summed_over(t, "np.inner", a, b, [(len(a.shape) - 1, len(b.shape) - 1)] * bool(a.shape and b.shape))


def _vector(t: Trace, a: Any) -> View:
    view = as_array(t, a)
    return view if len(view.shape) == 1 else views.flatten(t, view)


def _outer(t: Trace, a: Any, b: Any, out: Any = None) -> Any:
    return into(t, out, _summed_over(t, "np.outer", _vector(t, a), _vector(t, b), ()))


def _conjugated(t: Trace, view: View) -> Any:
    return elementwise(t, partial(arithmetic.conjugate, t), view) if view.kind.is_complex else view


def _vdot(t: Trace, a: Any, b: Any, /) -> Any:
    return _summed_over(t, "np.vdot", _conjugated(t, _vector(t, a)), _vector(t, b), [(0, 0)])


def _batched(name: str, first: str, second: str, kept: str, t: Trace, a: Any, b: Any, /) -> Any:
    a, b = as_array(t, a), as_array(t, b)
    if len(a.shape) < len(first) or len(b.shape) < len(second):
        t.refuse(
            f"np.{name} needs {len(first)} and {len(second)} axes, and these have {len(a.shape)} and {len(b.shape)}."
        )
    batches = _batch(a, len(first)), _batch(b, len(second))
    a = _conjugated(t, a) if len(first) == 1 else a
    return _contract(
        t, f"np.{name}", (a, b), ([*batches[0], *first], [*batches[1], *second]), [*max(batches, key=len), *kept]
    )


def _tensordot(t: Trace, a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_array(t, a), as_array(t, b)
    if is_array_like(axes):
        given = sequences.members(t, axes)
    else:
        count = pinned_int(t, axes, "the number of axes")
        given = [tuple(range(-count, 0)), tuple(range(count))]
    chosen = [axes_of(t, own, len(view.shape)) for own, view in zip(given, (a, b))]
    if len(given) != 2 or len(chosen[0]) != len(chosen[1]):
        t.refuse("np.tensordot needs as many axes of one array as of the other.")
    return _summed_over(t, "np.tensordot", a, b, list(zip(*chosen)))


def _kron(t: Trace, a: Any, b: Any) -> Any:
    a, b = sized(t, as_array(t, a)), sized(t, as_array(t, b))
    rank = max(len(a.shape), len(b.shape))
    a, b = (view.with_axes([NEW_AXIS] * (rank - len(view.shape)) + view.each_axis()) for view in (a, b))
    labels = [[(side, n) for n in range(rank)] for side in "ab"]
    blocks = _contract(t, "np.kron", (a, b), labels, [label for pair in zip(*labels) for label in pair])
    shape = [m * n for m, n in zip(shape_of(t, a), shape_of(t, b))]
    return (
        array_elements.from_elements(t, shape, blocks.kind, array_elements.elements(t, blocks), None)
        if rank
        else blocks
    )


def _einsum(t: Trace, subscripts: Any, *given: Any, dtype: Any = None, optimize: Any = False, out: Any = None) -> Any:
    term = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
    if not isinstance(subscripts, str) or not re.fullmatch(f"{term}(,{term})*(->{term})?", subscripts.replace(" ", "")):
        t.refuse("np.einsum takes a compile-time string of subscripts first, such as 'ij,j->i'.")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    operands, terms = [as_array(t, operand) for operand in given], inputs.split(",")
    if len(terms) != len(operands):
        t.refuse(f"the subscripts '{subscripts}' are for {len(terms)} arrays, and this gives {len(operands)}.")
    spare = [len(view.shape) - len(term.replace("...", "")) for view, term in zip(operands, terms)]
    for view, own, count in zip(operands, terms, spare):
        if count < 0 or (count and "..." not in own):
            t.refuse(f"the subscripts '{own}' do not suit the shape {shape_of(t, view)}. Give a letter for each axis.")

    def labelled(text: str, count: int) -> list[Hashable]:
        before, dots, after = text.partition("...")
        return [*map(ord, before), *range(-count * bool(dots), 0), *map(ord, after)]

    letters = Counter(filter(str.isalpha, inputs))
    if not arrow:
        output = "..." + "".join(sorted(letter for letter, count in letters.items() if count == 1))
    labels, kept = list(map(labelled, terms, spare)), labelled(output, max(spare))
    if len(set(kept)) < len(kept) or not set(output) <= {*letters, "."} or (max(spare) and "..." not in output):
        t.refuse(f"the output of '{subscripts}' must name axes of the inputs, each once.")
    for view, names in zip(operands, labels):
        if len({*zip(names, shape_of(t, view))}) != len(set(names)):
            t.refuse(f"the subscripts '{subscripts}' take a diagonal of the shape {shape_of(t, view)}, which has none.")
    if len(operands) == 1 and kept and set(kept) == set(labels[0]) and dtype is None and out is None:
        return _einsum_view(t, operands[0], labels[0], kept)
    common = reduce(kinds.promote, [view.kind for view in (*operands, out) if isinstance(view, View)])
    return into(t, out, _contract(t, "np.einsum", operands, labels, kept, kind_or(t, dtype, common)))


def _einsum_view(t: Trace, view: View, labels: list[Hashable], kept: _Labels) -> View:
    """With nothing to sum, NumPy gives a view."""
    while repeated := [n for n, label in enumerate(labels) if label in labels[:n]]:
        pair = labels.index(labels[repeated[0]]), repeated[0]
        view = views.diagonal(t, view, 0, *pair)
        labels = [label for n, label in enumerate(labels) if n not in pair] + [labels[pair[0]]]
    return view.with_axes([view.each_axis()[labels.index(label)] for label in kept])


def _trace(t: Trace, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Any:
    return t.call(np.sum, [views.diagonal(t, a, offset, axis1, axis2)], {"axis": -1, "dtype": dtype})


def _cross(t: Trace, a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    operands = [sized(t, t.call(np.moveaxis, [as_array(t, x), n, -1])) for x, n in ((a, axisa), (b, axisb))]
    shapes = [shape_of(t, view) for view in operands]
    if not all(shape[-1] in (2, 3) for shape in shapes):
        t.refuse(f"np.cross needs vectors of 3 or 2, and these have the shapes {shapes[0]} and {shapes[1]}.")
    with without_warnings():  # later versions of NumPy take no vectors of 2
        by_numpy(t, "cross", shapes, lambda: np.cross(np.zeros(shapes[0][-1]), np.zeros(shapes[1][-1])))
    batch, kind = broadcast(t, [shape[:-1] for shape in shapes]), kinds.promote(*[view.kind for view in operands])
    readers, has_third = [reader(t, view) for view in operands], 3 in (shapes[0][-1], shapes[1][-1])

    def component(index: Index, n: int) -> Any:
        def product(i: int, j: int) -> Any:
            if i >= shapes[0][-1] or j >= shapes[1][-1]:
                return 0
            return arithmetic.binary(t, "mul", readers[0]((*index, i)), readers[1]((*index, j)))

        i, j = (n + 1) % 3, (n + 2) % 3
        return convert(t, arithmetic.binary(t, "sub", product(i, j), product(j, i)), kind)

    if not has_third:
        return build(t, batch, kind, lambda index: component(index, 2))
    parts = build(t, batch, None, lambda index: tuple([component(index, n) for n in range(3)]))
    return t.call(np.stack, [parts, axis_of(t, axisc, len(batch) + 1)]) if batch else as_array(t, parts)


def _matrix_power(t: Trace, a: Any, n: Any) -> Any:
    view, count = as_array(t, a), pinned_int(t, n, "the power of a matrix")
    if len(shape := shape_of(t, view)) != 2 or shape[0] != shape[1]:
        t.refuse(f"np.linalg.matrix_power takes a square matrix in a kernel, and this has the shape {shape}.")
    if count < 0:
        return _matrix_power(t, t.call(np.linalg.inv, [view]), -count)
    if count < 2:
        return view if count else t.call(np.eye, [shape[0]], {"dtype": view.kind.dtype})
    half = _matrix_power(t, view, count // 2)
    return _matmul(t, _matmul(t, half, half), view) if count % 2 else _matmul(t, half, half)


_vecdot = partial(_batched, "vecdot", "k", "k", "")
_FUNCTIONS: dict[str, Any] = {
    "matmul": _matmul,
    "dot": _dot,
    "inner": _inner,
    "outer": _outer,
    "vdot": _vdot,
    "vecdot": _vecdot,
    "matvec": partial(_batched, "matvec", "ik", "k", "i"),
    "vecmat": partial(_batched, "vecmat", "k", "kj", "j"),
    "tensordot": _tensordot,
    "kron": _kron,
    "trace": _trace,
    "cross": _cross,
    "linalg.matmul": _matmul,
    "linalg.outer": _outer,
    "linalg.vecdot": _vecdot,
    "linalg.tensordot": _tensordot,
    "linalg.cross": _cross,
    "linalg.trace": lambda t, x, *, offset=0, dtype=None: _trace(t, x, offset, -2, -1, dtype),
    "linalg.matrix_power": _matrix_power,
    "linalg.multi_dot": lambda t, arrays: reduce(partial(_dot, t), sequences.members(t, arrays)),
}
for _name, _handler in _FUNCTIONS.items():
    offer(_name, _handler)
offer("einsum", _einsum, folds=False)
offer_method("dot", _dot)
offer_method("trace", _trace)

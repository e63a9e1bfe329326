"""Reductions and running totals along axes, norms, differences and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ka.compiler.frontend import arithmetic, array_elements, arrays, kinds, operators, small_arrays
from ka.compiler.frontend.array_elements import Index, at, build, fold, known_shape, reader, shape_of, sized
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import convert, numeric, parts_as
from ka.compiler.frontend.extents import pinned_int
from ka.compiler.frontend.kinds import Kind, accumulating
from ka.compiler.frontend.library.numpy_arrays import views
from ka.compiler.frontend.library.numpy_arrays.offering import (
    axes_of,
    axis_of,
    flag_of,
    kind_or,
    of_numbers,
    offer,
    offer_method,
)
from ka.compiler.frontend.small_arrays import as_array, elementwise, is_array_like
from ka.compiler.frontend.storage import MAX_UNROLLED
from ka.compiler.frontend.values import Builtin, boolean, is_constant, kind_of, number
from ka.ir import BOOL, I64, Value, const

_Pairwise = Callable[[Any, Any], Any]
_TRUTH, _INDEX, _FLOAT = Kind(BOOL), Kind(I64), kinds.WEAK_FLOAT.strong
MAX_SORTED = 64


def _along(t: Trace, view: View, axis: Any, keepdims: Any, kind: Kind, finish: Callable[..., Any]) -> Any:
    """`finish(shape, term, unrolled)` reduces the elements that `term` gives over the shape of those axes."""
    view = sized(t, view)
    shape, axes, read = shape_of(t, view), sorted(axes_of(t, axis, len(view.shape))), reader(t, view)
    inner, keeps = tuple([shape[n] for n in axes]), flag_of(t, keepdims, "keepdims")
    outer = [1 if n in axes else length for n, length in enumerate(shape) if keeps or n not in axes]
    unrolled = array_elements.is_unrolled(outer, math.prod(inner)) and math.prod(inner) <= MAX_UNROLLED

    def make(index: Index) -> Any:
        def term(rest: Index) -> Any:
            own = iter(rest), iter([part for n, part in enumerate(index) if not (keeps and n in axes)])
            return read(tuple([next(own[n not in axes]) for n in range(len(shape))]))

        return finish(inner, term, unrolled)

    follows = array_elements.layout_evidence([view]) if len(outer) > 1 else ()
    return build(t, outer, kind, make, math.prod(inner), follows)


def reduced(
    t: Trace,
    view: View,
    axis: Any,
    keepdims: Any,
    kind: Kind,
    combine: _Pairwise,
    empty: Any = None,
    initial: Any = None,
) -> Any:
    working = accumulating(kind)

    def finish(shape: Any, term: Any, unrolled: bool) -> Any:
        start = None if initial is None else convert(t, numeric(t, initial, "`initial`")[0], working)
        if 0 in shape:
            if start is None and empty is None:
                t.refuse("this reduces an empty axis, which has no result. Give `initial`.")
            return empty if start is None else start
        total = fold(t, shape, lambda index: convert(t, term(index), working), combine, unrolled)
        return total if start is None else combine(start, total)

    return _along(t, view, axis, keepdims, kind, finish)


def _summed_kind(kind: Kind) -> Kind:
    found = kinds.of_dtype(np.zeros(0, kind.dtype).sum().dtype)
    assert found
    return found


def _total(
    op: str, t: Trace, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, initial: Any = None
) -> Any:
    view = as_array(t, a)
    kind = kind_or(t, dtype, _summed_kind(view.kind))
    return reduced(t, view, axis, keepdims, kind, partial(arithmetic.binary, t, op), int(op == "mul"), initial)


def _extreme(name: str, t: Trace, a: Any, axis: Any = None, *, keepdims: Any = False, initial: Any = None) -> Any:
    view, better = as_array(t, a), partial(arithmetic.extreme, t, name)
    if initial is not None or 0 in shape_of(t, view):
        return reduced(t, view, axis, keepdims, view.kind, better, None, initial)

    def finish(shape: Any, term: Any, unrolled: bool) -> Any:
        best = fold(t, shape, term, better, unrolled)
        return arithmetic.with_even_ties(t, best, tuple(map(term, array_elements.indices(shape)))) if unrolled else best

    return _along(t, view, axis, keepdims, view.kind, finish)


def _truth(op: str, t: Trace, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return reduced(t, as_array(t, a), axis, keepdims, _TRUTH, partial(arithmetic.binary, t, op), op == "and")


def _ptp(t: Trace, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return operators.binary(t, "sub", *[_extreme(end, t, a, axis, keepdims=keepdims) for end in ("max", "min")])


def _count_nonzero(t: Trace, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _total("add", t, operators.compare(t, "ne", as_array(t, a), 0), axis, keepdims=keepdims)


def _count(t: Trace, view: View, axis: Any) -> int:
    return math.prod(shape_of(t, view)[n] for n in axes_of(t, axis, len(view.shape)))


def _inexact(kind: Kind) -> Kind:
    return kind if kind.type.is_float else _FLOAT


def _mean(t: Trace, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    view = as_array(t, a)
    kind, count = kind_or(t, dtype, _inexact(view.kind)), _count(t, view, axis)
    total = _total("add", t, view, axis, accumulating(kind).dtype, keepdims=keepdims)
    return elementwise(t, lambda x: convert(t, arithmetic.binary(t, "truediv", x, float(count)), kind), total)


def _squared(t: Trace, x: Any) -> Any:
    """Of its magnitude."""
    kind = _inexact(arithmetic.kind(x))
    parts = [t.op("mul", part, part) for part in parts_as(t, x, kind)]
    return number(kind.real, t.op("add", *parts) if kind.is_complex else parts[0])


def _var(t: Trace, a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    view = as_array(t, a)
    if not kind_or(t, dtype, _FLOAT).type.is_float:
        t.refuse("the dtype of a variance must be a float in a kernel. Convert the result instead.")
    mean = _mean(t, view, axis, dtype, keepdims=True)
    squares = elementwise(t, lambda x, m: _squared(t, arithmetic.binary(t, "sub", x, m)), view, mean)
    count = float(max(_count(t, view, axis) - pinned_int(t, ddof, "`ddof`"), 0))
    return operators.binary(t, "truediv", _total("add", t, squares, axis, dtype, keepdims=keepdims), count)


def _position(name: str, t: Trace, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    """The first of the best, where a NaN beats all."""

    def better(old: Any, new: Any) -> Any:
        holds = operators.truth(t, arithmetic.compare(t, "le" if name == "min" else "ge", old[0], new[0]))
        stays = t.op("or", holds, operators.truth(t, arithmetic.compare(t, "ne", old[0], old[0])))
        return tuple(map(partial(_choose, t, stays), old, new))

    def finish(shape: Any, term: Any, unrolled: bool) -> Any:
        if 0 in shape:
            t.refuse(f"arg{name} of an empty axis has no result.")

        def numbered(index: Index) -> tuple[Any, Any]:
            position: Value = const(0)
            for part, length in zip(index, shape):
                position = t.op("add", t.op("mul", position, length), part)
            return term(index), number(_INDEX, position)

        return fold(t, shape, numbered, better, unrolled)[1]

    view = as_array(t, a)
    return _along(t, view, None if axis is None else axis_of(t, axis, len(view.shape)), keepdims, _INDEX, finish)


def _choose(t: Trace, condition: Value, a: Any, b: Any) -> Any:
    kind = arithmetic.kind(a)
    return number(kind, *[t.select(condition, *pair) for pair in zip(parts_as(t, a, kind), parts_as(t, b, kind))])


def _by_lines(t: Trace, a: Any, axis: Any, kind: Kind | None, change: Callable[[View, int], None]) -> View:
    """A copy, each of whose lines along the axis has been changed in place."""
    view = sized(t, views.flatten(t, a) if axis is None else as_array(t, a))
    axis, shape = axis_of(t, 0 if axis is None else axis, len(view.shape)), shape_of(t, view)
    made = arrays.allocate(t, shape, kind or view.kind, array_elements.layout_evidence([view]))
    small_arrays.assign(t, made, view)

    def visit(index: Index) -> None:
        change(at(t, made, (*index[:axis], None, *index[axis:])), shape[axis])

    array_elements.for_each(t, shape[:axis] + shape[axis + 1 :], visit, shape[axis])
    return made


def accumulated(t: Trace, a: Any, axis: Any, kind: Kind, combine: _Pairwise) -> View:
    def change(line: View, length: int) -> None:
        def step(index: Index) -> None:
            following = at(t, line, (index[0] + 1 if type(index[0]) is int else t.op("add", index[0], 1),))
            arrays.store(t, following, combine(array_elements.element(t, line, index), arrays.load(t, following)))

        array_elements.for_each(t, [max(length - 1, 0)], step)

    return _by_lines(t, a, axis, kind, change)


def _running(op: str, t: Trace, a: Any, axis: Any = None, dtype: Any = None) -> View:
    view = as_array(t, a)
    return accumulated(t, view, axis, kind_or(t, dtype, _summed_kind(view.kind)), partial(arithmetic.binary, t, op))


def _sorted(gives_positions: bool, t: Trace, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> View:
    """By stable exchanges of neighbours, with NaNs last."""
    source = as_array(t, a)

    def change(line: View, length: int) -> None:
        if length > MAX_SORTED:
            t.refuse(f"a kernel sorts up to {MAX_SORTED} elements, and this has {length}. Use ka.array.sort.")
        order = array_elements.filled(t, (length,), _INDEX, range(length))

        def exchange(index: Index) -> None:
            n = index[-1]
            places = (n,), (n + 1 if type(n) is int else t.op("add", n, 1),)
            x, y = (array_elements.element(t, line, place) for place in places)
            holds = operators.truth(t, arithmetic.compare(t, "le", x, y))
            stays = t.op("or", holds, operators.truth(t, arithmetic.compare(t, "ne", y, y)))
            for array in (line, order)[: 1 + gives_positions]:
                pair = [array_elements.element(t, array, place) for place in places]
                for place, (own, other) in zip(places, (pair, pair[::-1])):
                    arrays.store(t, at(t, array, place), _choose(t, stays, own, other))

        if length <= 8:
            for end in range(length - 1, 0, -1):
                array_elements.for_each(t, [end], exchange)
        else:
            array_elements.for_each(t, [length - 1] * 2, exchange, cost=length)
        if gives_positions:
            small_arrays.assign(t, line, order)

    # A line holds the values, and then their positions, which every dtype but bool can hold exactly.
    made = _by_lines(t, source, axis, _INDEX if gives_positions and source.kind.type is BOOL else None, change)
    return array_elements.copy(t, made, _INDEX, array_elements.layout_evidence([made])) if gives_positions else made


def _diff(t: Trace, a: Any, n: Any = 1, axis: Any = -1) -> Any:
    view = sized(t, as_array(t, a))
    before = [slice(None)] * axis_of(t, axis, len(view.shape))
    if (count := pinned_int(t, n, "the order of np.diff")) < 0:
        t.refuse("the order of np.diff cannot be negative.")
    for _ in range(min(count, shape_of(t, view)[len(before)])):
        later, earlier = (arrays.select(t, view, (*before, part)) for part in (slice(1, None), slice(None, -1)))
        view = operators.binary(t, "xor" if view.kind.type is BOOL else "sub", later, earlier)
    return view


def _norm(t: Trace, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False, is_vector: bool = False) -> Any:
    view = as_array(t, x)
    axes = axes_of(t, axis, len(view.shape))
    rank = 1 if is_vector else len(axes)  # a vector may lie along any number of axes
    if not is_constant(ord):
        ord = pinned_int(t, ord, "the order of a norm")
    if rank not in (1, 2) and (ord is not None or axis is not None):
        t.refuse(f"np.linalg.norm takes one or two axes, and this has the shape {shape_of(t, view)}. Give `axis`.")
    total = partial(_total, "add", t, axis=axes, keepdims=keepdims)
    if ord is None or ord == ("fro" if rank == 2 else 2):
        return t.call(np.sqrt, [total(elementwise(t, partial(_squared, t), view))])
    sizes = elementwise(t, lambda v: arithmetic.unary(t, "abs", convert(t, v, _inexact(view.kind))), view)
    if rank == 1 and not isinstance(ord, str):
        if math.isinf(ord):
            return _extreme("max" if ord > 0 else "min", t, sizes, axes, keepdims=keepdims)
        if ord == 0:
            return total(operators.compare(t, "ne", sizes, 0), dtype=sizes.kind.dtype)
        return operators.binary(t, "pow", total(operators.binary(t, "pow", sizes, float(ord))), 1 / float(ord))
    if rank == 2 and ord in (1, -1, math.inf, -math.inf):
        sums = _total("add", t, sizes, axes[math.isinf(ord)], keepdims=True)
        return _extreme("max" if ord > 0 else "min", t, sums, axes, keepdims=keepdims)
    if rank != 2 or len(view.shape) != 2 or ord not in (2, -2, "nuc"):
        t.refuse(f"np.linalg.norm has no order {ord!r} for the shape {shape_of(t, view)} in a kernel.")
    values = t.call(np.linalg.svd, [view], {"compute_uv": False})
    found = t.call({2: np.max, -2: np.min, "nuc": np.sum}[ord], [values])
    return as_array(t, ((found,),)) if flag_of(t, keepdims, "keepdims") else found


def _average(t: Trace, a: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return _mean(t, a, axis)
    view, weights = as_array(t, a), as_array(t, weights)
    if shape_of(t, view) != shape_of(t, weights):
        along = None if axis is None else axis_of(t, axis, len(view.shape))
        if along is None or shape_of(t, weights) != (shape_of(t, view)[along],):
            t.refuse(
                f"weights of shape {shape_of(t, weights)} do not suit the shape {shape_of(t, view)} and this axis."
            )
        weights = weights.with_axes(
            [weights.each_axis()[0] if n == along else arrays.NEW_AXIS for n in range(len(view.shape))]
        )
    kind = kinds.promote(_inexact(view.kind), weights.kind)
    products = elementwise(t, lambda x, w: arithmetic.binary(t, "mul", convert(t, x, kind), w), view, weights)
    return operators.binary(t, "truediv", _total("add", t, products, axis), _total("add", t, weights, axis, kind.dtype))


def _array_equal(t: Trace, a: Any, b: Any) -> Any:
    a, b = as_array(t, a), as_array(t, b)
    return shape_of(t, a) == shape_of(t, b) and _python_bool(t, operators.compare(t, "eq", a, b))


def _python_bool(t: Trace, conditions: Any) -> Any:
    return boolean(operators.truth(t, _truth("and", t, conditions)))


def _or_by_loop(function: Any, handler: Any, most_axes: int = 64) -> Any:
    """A whole array whose shape is not known yet is reduced by a loop, which adds nothing to the signature."""

    def call(t: Trace, a: Any, /, *args: Any, **keywords: Any) -> Any:
        if not (args or keywords):
            if isinstance(a, View):
                is_looped = known_shape(t, a) is None and len(a.shape) <= most_axes
            else:
                is_looped = not (is_array_like(a) or kind_of(a))
            if is_looped:
                return of_numbers(function)(t, a)
        return t.call(Builtin(handler), [a, *args], keywords)

    return call


_METHODS: dict[str, Any] = {
    "sum": _or_by_loop(np.sum, partial(_total, "add")),
    "prod": _or_by_loop(np.prod, partial(_total, "mul")),
    "min": _or_by_loop(np.min, partial(_extreme, "min")),
    "max": _or_by_loop(np.max, partial(_extreme, "max")),
    "mean": _or_by_loop(np.mean, _mean),
    "argmin": _or_by_loop(np.argmin, partial(_position, "min"), 1),
    "argmax": _or_by_loop(np.argmax, partial(_position, "max"), 1),
    "any": partial(_truth, "or"),
    "all": partial(_truth, "and"),
    "var": _var,
    "std": lambda t, *args, **keywords: t.call(np.sqrt, [t.call(Builtin(_var), list(args), keywords)]),
    "cumsum": partial(_running, "add"),
    "cumprod": partial(_running, "mul"),
    "argsort": partial(_sorted, True),
}
_FUNCTIONS: dict[str, Any] = {
    "amin": _METHODS["min"],
    "amax": _METHODS["max"],
    "ptp": _ptp,
    "count_nonzero": _count_nonzero,
    "average": _average,
    "sort": partial(_sorted, False),
    "diff": _diff,
    "array_equal": _array_equal,
    "allclose": lambda t, *args, **keywords: _python_bool(t, t.call(np.isclose, list(args), keywords)),
    "linalg.norm": _or_by_loop(np.linalg.norm, _norm, 1),
    "linalg.matrix_norm": lambda t, x, /, *, keepdims=False, ord="fro": _norm(t, x, ord, (-2, -1), keepdims),
    "linalg.vector_norm": lambda t, x, /, *, axis=None, keepdims=False, ord=2: _norm(t, x, ord, axis, keepdims, True),
}
for _name, _handler in (_METHODS | _FUNCTIONS).items():
    offer(_name, _handler)
for _name, _handler in _METHODS.items():
    offer_method(_name, _handler)
offer_method("sort", lambda t, a, axis=-1: small_arrays.assign(t, a, _sorted(False, t, a, axis)))

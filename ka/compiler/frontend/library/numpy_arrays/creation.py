"""New arrays: `np.array`, `np.zeros` and their relatives, copies and conversions."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ka.compiler.frontend import arithmetic, array_elements, arrays, constant_calls, extents, kinds, small_arrays
from ka.compiler.frontend.array_elements import Follows, Shape, build, known_shape, layout_evidence, shape_of, sized
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import convert, dtype_kind, numeric
from ka.compiler.frontend.extents import pinned_int
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.library.numpy_arrays import views
from ka.compiler.frontend.library.numpy_arrays.offering import (
    by_numpy,
    flag_of,
    integers,
    into,
    kind_or,
    offer,
    offer_method,
    require_c_order,
)
from ka.compiler.frontend.small_arrays import as_array
from ka.compiler.frontend.storage import MAX_ELEMENTS
from ka.compiler.frontend.values import List, Number, integer, is_constant, kind_of

_FLOAT = kinds.WEAK_FLOAT.strong


def _converted(t: Trace, view: View, kind: Kind, order: Any = "K") -> View:
    """A copy."""
    require_c_order(t, order, "CK")
    if known_shape(t, view) is None and (table := arrays.as_constant(view)) is not None:
        return arrays.made_table(t, table.astype(kind.dtype), view.name)
    view = sized(t, view)
    return array_elements.copy(t, view, kind, () if order == "C" else layout_evidence([view]))


def _array(t: Trace, object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: Any = 0) -> Any:
    kind = None if dtype is None else dtype_kind(t, dtype)
    if copy is not None and not isinstance(copy, int | np.bool_):
        t.refuse("`copy` must be True, False or None, at compile time.")
    if isinstance(object, View | np.ndarray):
        view = as_array(t, object)
        must_copy = (kind or view.kind) != view.kind or (order == "C" and not views.is_contiguous(t, view))
        if must_copy and copy is False:
            t.refuse("this needs a copy, which copy=False forbids.")
        view = _converted(t, view, kind or view.kind, order or "K") if copy or must_copy else view
    elif is_constant(object) and not kind_of(object) and not isinstance(object, tuple):  # perhaps a long table
        view = as_array(t, constant_calls.call(t, np.array, [object, dtype], {}))
    elif _is_long_table(t, object):
        view = constant_calls.call(t, np.array, [object, dtype], {})
    else:
        view = as_array(t, object, kind)
    require_c_order(t, order, "CK")
    missing = pinned_int(t, ndmin, "ndmin") - len(view.shape)
    view = view.with_axes([arrays.NEW_AXIS] * missing + view.each_axis()) if missing > 0 else view
    return arrays.load(t, view) if kind_of(object) and not view.shape else view


def _is_long_table(t: Trace, value: Any) -> bool:
    def count(part: Any) -> float:
        if isinstance(part, tuple | List):
            return sum(map(count, part.members if isinstance(part, List) else part))
        return float(np.size(part)) if is_constant(part) else -np.inf

    return count(value) > MAX_ELEMENTS


def _asarray(t: Trace, a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return _array(t, a, dtype, copy=copy, order=order)


def _astype(t: Trace, a: Any, dtype: Any, order: Any = "K", *, copy: Any = True) -> Any:
    if kind_of(a) or (isinstance(a, View) and not a.shape):
        return convert(t, numeric(t, a)[0], dtype_kind(t, dtype))
    return _array(t, a, dtype_kind(t, dtype).dtype, copy=flag_of(t, copy, "copy") or None, order=order)


def _shape(t: Trace, shape: Any) -> Shape:
    found = integers(t, shape, "the shape of an array")
    if min(found, default=0) < 0:
        t.refuse(f"an array cannot have the shape {found}. Use a non-negative one.")
    return found


def _filled(t: Trace, shape: Shape, kind: Kind, value: Any, follows: Follows = ()) -> View:
    made = arrays.allocate(t, array_elements.require_small(t, shape), kind, follows)
    small_arrays.assign(t, made, value)
    return made


def _full(t: Trace, shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> View:
    require_c_order(t, order)
    own = kind_of(fill_value) or as_array(t, fill_value).kind
    return _filled(t, _shape(t, shape), kind_or(t, dtype, own.strong), fill_value)


def _uniform(value: int, t: Trace, shape: Any, dtype: Any = None, order: Any = "C") -> View:
    return _full(t, shape, value, kind_or(t, dtype, _FLOAT).dtype, order)


def _full_like(t: Trace, a: Any, fill_value: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None) -> Any:
    require_c_order(t, order, "CK")
    view = as_array(t, a)
    kind = kind_or(t, dtype, view.kind)
    if shape is None and not view.shape:
        return convert(t, numeric(t, fill_value)[0], kind)
    follows = () if order == "C" else layout_evidence([view])
    return _filled(t, shape_of(t, view) if shape is None else _shape(t, shape), kind, fill_value, follows)


def _uniform_like(value: int, t: Trace, a: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None) -> Any:
    return _full_like(t, a, value, dtype, order, shape=shape)


def _pattern(name: str, t: Trace, N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> View:
    """`np.eye` or `np.tri`."""
    shape = array_elements.require_small(t, _shape(t, (N, N if M is None else M)))
    table = getattr(np, name)(*shape, pinned_int(t, k, "the diagonal"), kind_or(t, dtype, _FLOAT).dtype)
    return arrays.made_table(t, table, arrays.UNNAMED)


def _arange(t: Trace, start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    given = [numeric(t, bound, "an argument of np.arange") for bound in (start, stop, step)]
    if any(own.type.is_float for _, own in given):
        t.refuse("the length of this np.arange depends on run-time floats. Use start + step * np.arange(n).")
    (start, _), (stop, _), (step, _) = given
    span, stride = extents.span(t, start, stop), pinned_int(t, step, "the step of np.arange")
    count = by_numpy(t, "arange", (), lambda: len(range(0, span, stride)))
    first = convert(t, start, kinds.WEAK_INT)

    def make(index: Any) -> Any:
        return arithmetic.binary(t, "add", first, arithmetic.binary(t, "mul", _number(index[0]), stride))

    return build(t, (count,), kind_or(t, dtype, kinds.WEAK_INT.strong), make)


def _number(position: Any) -> Any:
    return position if type(position) is int else integer(position)


def _linspace(t: Trace, start: Any, stop: Any, num: Any = 50, endpoint: Any = True, *, dtype: Any = None) -> Any:
    count = _shape(t, num)[0]
    (start, first), (stop, second) = numeric(t, start, "the start"), numeric(t, stop, "the stop")
    kind = kinds.promote(kinds.promote(first, second), kinds.WEAK_FLOAT).strong
    start, stop, steps = convert(t, start, kind), convert(t, stop, kind), max(count - bool(endpoint), 1)
    if not kind_or(t, dtype, kind).type.is_float or type(endpoint) is Number:
        t.refuse("np.linspace makes floats in a kernel, and its `endpoint` is a constant.")
    step = arithmetic.binary(t, "truediv", arithmetic.binary(t, "sub", stop, start), steps)
    numbers = [
        arithmetic.binary(t, "add", arithmetic.binary(t, "mul", step, n), start)
        for n in range(min(count, MAX_ELEMENTS + 1))
    ]
    numbers[steps:] = [stop][: count - steps]
    return array_elements.from_elements(t, array_elements.require_small(t, (count,)), kind_or(t, dtype, kind), numbers)


def _tolist(t: Trace, view: View) -> Any:
    if not view.shape:
        return convert(t, arrays.load(t, view), kinds.WEAK[type(view.kind.dtype.type(0).item())])
    view, rest = sized(t, view), (None,) * (len(view.shape) - 1)
    return List([_tolist(t, array_elements.at(t, view, (n, *rest))) for n in range(shape_of(t, view)[0])], t.block)


offer("array", _array, folds=False)
offer("asarray", _asarray, folds=False)
offer("asanyarray", _asarray, folds=False)
offer("ascontiguousarray", lambda t, a, dtype=None: _array(t, a, dtype, copy=None, order="C", ndmin=1), folds=False)
offer("copy", lambda t, a, order="K": _array(t, a, order=order), folds=False)
offer("astype", _astype, folds=False)
offer("zeros", partial(_uniform, 0), folds=False)
offer("empty", partial(_uniform, 0), folds=False)
offer("ones", partial(_uniform, 1))
offer("full", _full)
offer("zeros_like", partial(_uniform_like, 0), folds=False)
offer("empty_like", partial(_uniform_like, 0), folds=False)
offer("ones_like", partial(_uniform_like, 1))
offer("full_like", _full_like)
offer("eye", partial(_pattern, "eye"))
offer("tri", partial(_pattern, "tri"))
offer("identity", lambda t, n, dtype=None: _pattern("eye", t, n, dtype=dtype))
offer("arange", _arange)
offer("linspace", _linspace)
offer("copyto", lambda t, dst, src: into(t, dst, src) and None, folds=False)
offer_method("copy", lambda t, a, order="C": _converted(t, a, a.kind, order))
offer_method("astype", _astype)
offer_method("tolist", _tolist)
offer_method("fill", lambda t, a, value: small_arrays.assign(t, a, value))

"""Functions of numbers, applied to each element: the ufuncs and their methods, `np.where`, `np.clip` and the like."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from ka.compiler.frontend import arithmetic, array_elements, array_indexing, registry, small_arrays
from ka.compiler.frontend.array_elements import elements, shape_of
from ka.compiler.frontend.arrays import NEW_AXIS, FromEnd, View
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import convert, dtype_kind
from ka.compiler.frontend.diagnostics import describe, name_of
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.library import mathematics, methods
from ka.compiler.frontend.library.numpy_arrays import reductions
from ka.compiler.frontend.library.numpy_arrays.offering import (
    axes_of,
    axis_of,
    into,
    kind_or,
    of_numbers,
    offer,
    offer_method,
    taking_choices,
)
from ka.compiler.frontend.registry import Handler, run_handler
from ka.compiler.frontend.small_arrays import as_array, elementwise, is_array_like
from ka.compiler.frontend.values import Choice, kind_of
from ka.dtypes import NumPyNumber


def _broadcasting(function: Any, t: Trace, /, *args: Any, out: Any = None, **keywords: Any) -> Any:
    def apply(*numbers: Any) -> Any:
        given, named = list(numbers[: len(args)]), dict(zip(keywords, numbers[len(args) :]))
        return run_handler(t, scalar, name_of(function), given, named)

    scalar = of_numbers(function)
    return into(t, out, elementwise(t, apply, *args, *keywords.values()))


def _ufunc(ufunc: np.ufunc, t: Trace, /, *args: Any, out: Any = None, dtype: Any = None) -> Any:
    if len(args) == ufunc.nin + 1 and out is None and small_arrays.is_array(args[-1]):
        args, out = args[:-1], args[-1]
    if type(out) is tuple and len(out) == 1:
        (out,) = out
    if out is not None and ufunc.nout > 1:
        t.refuse(f"np.{ufunc.__name__} takes no `out` in a kernel. Assign its results.")
    if dtype is not None and len(args) == ufunc.nin:  # it is the result's, which need not be the operands'
        given = [kind_of(arg) or as_array(t, arg).kind for arg in args]
        loop = mathematics.loop_kinds(t, ufunc, given, dtype_kind(t, dtype).dtype)
        args = tuple([elementwise(t, partial(convert, t, kind=kind), arg) for arg, kind in zip(args, loop)])
    return _broadcasting(ufunc, t, *args, out=out)


def _pairwise(ufunc: np.ufunc, t: Trace, view: View, dtype: Any, rank: int = 1) -> tuple[Kind, Any]:
    """The dtype that it reduces `rank` axes in, and the function of two numbers."""
    try:
        own = dtype_kind(t, ufunc.reduce(np.ones((1,) * rank, view.kind.dtype), None).dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        t.refuse(f"np.{ufunc.__name__} cannot reduce {view.kind}: {error}")
    return kind_or(t, dtype, own), partial(of_numbers(ufunc), t)


def _reduce(ufunc: np.ufunc, t: Trace, array: Any, axis: Any = 0, dtype: Any = None, *, keepdims: Any = False) -> Any:
    view = as_array(t, array)
    lengths = [shape_of(t, view)[n] for n in axes_of(t, axis, len(view.shape))]
    kind, combine = _pairwise(ufunc, t, view, dtype, max(len(lengths), 1))
    identity = None if ufunc.identity is None else np.array(ufunc.identity).astype(kind.dtype)[()]
    initial = identity if math.prod(lengths) == 1 else None  # which makes a lone hypot or gcd positive
    return reductions.reduced(t, view, axis, keepdims, kind, combine, identity, initial)


def _accumulate(ufunc: np.ufunc, t: Trace, array: Any, axis: Any = 0, dtype: Any = None) -> Any:
    view = as_array(t, array)
    return reductions.accumulated(t, view, axis, *_pairwise(ufunc, t, view, dtype))


def _outer(ufunc: np.ufunc, t: Trace, a: Any, b: Any, /) -> Any:
    a, b = as_array(t, a), as_array(t, b)
    return _ufunc(ufunc, t, a.with_axes(a.each_axis() + [NEW_AXIS] * len(b.shape)), b)


def _at(ufunc: np.ufunc, t: Trace, a: Any, indices: Any, b: Any, /) -> None:
    if not isinstance(a, View):
        t.refuse(f"np.{ufunc.__name__}.at updates an array, not {describe(a)}.")
    ops, first = t.block.ops, len(t.block.ops)
    array_indexing.update_at(t, a, indices, b, partial(of_numbers(ufunc), t))
    if ufunc in (np.add, np.subtract):  # as for `+=`, every item's share counts
        t.kernel.adds.update(inner for op in ops[first:] for inner in op.walk() if inner.name == "store")


_METHODS: dict[str, Handler] = {"reduce": _reduce, "accumulate": _accumulate, "outer": _outer, "at": _at}


def _family(function: Any) -> Handler | None:
    if isinstance(function, np.ufunc):
        return None if function.signature else _with_arrays(function, partial(_ufunc, function))
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc) and function.__name__ in _METHODS:
        return taking_choices(function, partial(_METHODS[function.__name__], owner), False)
    if isinstance(function, type) and issubclass(function, NumPyNumber | np.bool_):
        return _with_arrays(function, lambda t, x: t.call(np.asarray, [x, function]), folds=False)
    return None


def _with_arrays(function: Any, handler: Handler, folds: bool = True) -> Handler:
    """Numbers alone are left to the rest of the library."""

    def call(t: Trace, /, *args: Any, **keywords: Any) -> Any:
        given = [x for arg in (*args, *keywords.values()) for x in (arg.options if isinstance(arg, Choice) else [arg])]
        has_array = any(map(is_array_like, given)) or "dtype" in keywords
        chosen = taking_choices(function, handler, folds) if has_array else of_numbers(function)
        return run_handler(t, chosen, name_of(function), list(args), keywords)

    return call


def _nan_to_num(t: Trace, x: Any, copy: Any = True, *args: Any, **keywords: Any) -> Any:
    return _broadcasting(np.nan_to_num, t, x, True, *args, out=None if copy else x, **keywords)


def _part(name: str, t: Trace, val: Any) -> Any:
    """`.real` or `.imag`."""
    take = partial(getattr(methods, name), t)
    view = as_array(t, val)
    if not view.shape:
        return take(view)
    if not view.kind.is_complex:
        return view if name == "real" else t.call(np.zeros_like, [view])
    problem = f"a kernel copies .{name} of an array, and one of the two is then written. Assign whole complex numbers."
    shape = shape_of(t, view)
    return array_elements.stand_in(t, view, shape, view.kind.real, lambda: list(map(take, elements(t, view))), problem)


def _conjugate(t: Trace, a: View) -> Any:
    return elementwise(t, partial(arithmetic.conjugate, t), a) if a.kind.is_complex else a.as_number(t)


def _item(t: Trace, a: View, *index: Any) -> Any:
    if index:
        parts = index[0] if len(index) == 1 and isinstance(index[0], tuple) else index
        key = tuple([FromEnd(part) if type(part) is int and part < 0 else part for part in parts])
        flat = len(index) == 1 and len(a.shape) != 1 and not isinstance(index[0], tuple)
        a = array_indexing.get(t, t.call(np.ravel, [a]) if flat else a, key)
    elif a.shape:
        if set(shape_of(t, a)) != {1}:
            t.refuse(f".item() needs one element, and this has the shape {shape_of(t, a)}. Index it.")
        a = elements(t, a)[0]
    return methods.item(t, a)


def _of_scalar(function: Any, t: Trace, *args: Any, **keywords: Any) -> Any:
    return t.call(function, list(args), keywords)


def _dimension(name: str, t: Trace, a: Any, axis: Any = None) -> Any:
    view = as_array(t, a)
    found = registry.attributes[View][name if axis is None else "shape"](t, view)
    return found if axis is None else found[axis_of(t, axis, len(view.shape))]


registry.families.insert(1, _family)
for _name in "where clip round around angle sinc isclose fix isposinf isneginf".split():
    offer(_name, _with_arrays(getattr(np, _name), partial(_broadcasting, getattr(np, _name))), folds=False)
offer("nan_to_num", _with_arrays(np.nan_to_num, _nan_to_num), folds=False)
for _name in ("real", "imag"):
    offer(_name, _with_arrays(getattr(np, _name), partial(_part, _name), folds=False), folds=False)
    registry.attributes[View][_name] = partial(_part, _name)
for _name in ("shape", "ndim", "size"):
    offer(_name, _with_arrays(getattr(np, _name), partial(_dimension, _name)), folds=False)
offer_method("clip", lambda t, a, min=None, max=None, out=None: _broadcasting(np.clip, t, a, min, max, out=out))
offer_method("round", partial(_broadcasting, np.round))
offer_method("conj", _conjugate)
offer_method("conjugate", _conjugate)
offer_method("item", _item)
# A NumPy scalar has an array's methods too.
for _name in "sum prod min max mean any all clip round copy".split():
    registry.attributes[np.generic][_name] = methods.method(partial(_of_scalar, getattr(np, _name)))

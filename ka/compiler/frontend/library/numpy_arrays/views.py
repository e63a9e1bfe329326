"""Functions that give a view of their argument: transposes, new axes, reshapes and diagonals."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ka.compiler.frontend import array_elements, arrays, extents, registry
from ka.compiler.frontend.array_elements import Shape, elements, known_shape, shape_of, sized
from ka.compiler.frontend.arrays import NEW_AXIS, View, ViewAxis
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.library.numpy_arrays.offering import (
    axes_of,
    axis_of,
    by_numpy,
    integers,
    offer,
    offer_method,
    require_c_order,
)
from ka.compiler.frontend.small_arrays import as_array, broadcast, is_array_like
from ka.compiler.frontend.storage import Made
from ka.compiler.frontend.values import List
from ka.ir import BOOL, Const, Memory, Value, const

_ONE = const(1)
_DOUBT = (
    "whether NumPy's reshape or ravel gives a view here depends on how it lays the array out, and one of the two is "
    "written. Call .copy() on the array before you reshape it."
)


def _permuted(view: View, order: Any) -> View:
    each = view.each_axis()
    return view.with_axes([each[axis] for axis in order])


def _transpose(t: Trace, a: Any, axes: Any = None) -> Any:
    view = as_array(t, a)
    order = range(len(view.shape))[::-1] if axes is None else axes_of(t, axes, len(view.shape))
    if len(order) != len(view.shape):
        t.refuse(f"the axes {tuple(order)} do not suit an array with {len(view.shape)}. Name each axis once.")
    return _permuted(view, order).as_number(t)


def _swapaxes(t: Trace, a: Any, axis1: Any, axis2: Any) -> View:
    view = as_array(t, a)
    first, second = (axis_of(t, axis, len(view.shape)) for axis in (axis1, axis2))
    return _permuted(view, [{first: second, second: first}.get(n, n) for n in range(len(view.shape))])


def _moveaxis(t: Trace, a: Any, source: Any, destination: Any) -> View:
    view = as_array(t, a)
    ends = [axes_of(t, axes, len(view.shape)) for axes in (source, destination)]
    labelled = as_strided(np.empty(0), range(len(view.shape)), (0,) * len(view.shape))  # each extent names its axis
    return _permuted(view, by_numpy(t, "moveaxis", (), lambda: np.moveaxis(labelled, *ends).shape))


def _expand_dims(t: Trace, a: Any, axis: Any) -> View:
    view, given = as_array(t, a), integers(t, axis, "an axis")
    rank, old = len(view.shape) + len(given), iter(view.each_axis())
    new = axes_of(t, given, rank)
    return view.with_axes([NEW_AXIS if n in new else next(old) for n in range(rank)])


def _squeeze(t: Trace, a: Any, axis: Any = None) -> Any:
    view = as_array(t, a)
    axes = axes_of(t, axis, len(view.shape))
    view = sized(t, view, axes)
    if axis is not None and any(view.shape[n] is not _ONE for n in axes):
        t.refuse(f"np.squeeze cannot drop the axes {axes} of the shape {shape_of(t, view)}, as they are not all 1.")
    picks = [const(0) if n in axes and extent is _ONE else None for n, extent in enumerate(view.shape)]
    return arrays.restrict(t, view, picks).as_number(t)


def _at_least(rank: int, t: Trace, a: Any) -> View:
    view = as_array(t, a)
    return view.with_axes([NEW_AXIS] * (rank - len(view.shape)) + view.each_axis())


def _flip(t: Trace, m: Any, axis: Any = None) -> View:
    view = as_array(t, m)
    axes = axes_of(t, axis, len(view.shape))
    return arrays.select(t, view, tuple([slice(None, None, -1 if n in axes else None) for n in range(len(view.shape))]))


def _broadcast_to(t: Trace, array: Any, shape: Any) -> View:
    view, wanted = sized(t, as_array(t, array)), integers(t, shape, "the shape of an array")
    if broadcast(t, [shape_of(t, view), wanted]) != wanted:
        t.refuse(f"an array of shape {shape_of(t, view)} cannot be broadcast to {wanted}.")
    each = [NEW_AXIS] * (len(wanted) - len(view.shape)) + view.each_axis()
    return view.with_axes(
        [own if own[2] is const(n) else (0, const(0), const(n), None) for own, n in zip(each, wanted)]
    )


def _split(name: str, t: Trace, ary: Any, indices_or_sections: Any, axis: Any = 0) -> List:
    view = as_array(t, ary)
    axis = axis_of(t, axis, len(view.shape))
    view, cuts = sized(t, view, [axis]), integers(t, indices_or_sections, "where to split")
    length = shape_of(t, view.with_axes([view.each_axis()[axis]]))[0]
    how = cuts if is_array_like(indices_or_sections) else cuts[0]
    parts = by_numpy(t, name, [(length,)], lambda: getattr(np, name)(np.arange(length), how))
    keys = [slice(int(part[0]), int(part[-1]) + 1) if len(part) else slice(0, 0) for part in parts]
    return List([arrays.select(t, view, (*[slice(None)] * axis, key)) for key in keys], t.block)


def _strides(t: Trace, view: View) -> list[tuple[Value, Value]]:
    """The distance in memory along each axis that is not of extent one, in elements, and that extent."""
    root, found = view.root, []
    for axis, step, extent, _ in view.each_axis():
        if extents.known(t, extent) is _ONE:
            continue
        if step is const(0):
            stride: Value = step
        elif axis >= root.ndim:  # folded
            axis, inner, _ = view.folded[-1]
            stride = t.op("mul", _root_stride(t, view, axis), inner)
        else:
            stride = _root_stride(t, view, axis)
        found.append((t.op("mul", stride, step), extent))
    return found


def _root_stride(t: Trace, view: View, axis: int) -> Value:
    if isinstance(view.root, Memory):
        return t.op("floordiv", view.root.strides[axis], 1 + view.root.is_complex)
    return const(view.root.strides[axis] // view.root.itemsize)


def _all_hold(t: Trace, conditions: list[Value]) -> bool:
    """Whether they do at this launch, which then joins the signature. False if only run time can tell."""
    found = extents.pin(t, reduce(partial(t.op, "and"), [const(True, BOOL), *conditions]))
    return found is not None and found.value


def _has_known_layout(t: Trace, view: View) -> bool:
    """Whether NumPy would lay the root out as ka does."""
    follows = view.root.follows if isinstance(view.root, Made) else ()
    if follows is None:
        return False
    pairs = [pair for other in follows for pair in pairwise(t.op("abs", stride) for stride, _ in _strides(t, other))]
    return _all_hold(t, [t.op("le", inner, outer) for outer, inner in pairs])


def _evenly_spaced(t: Trace, view: View) -> list[Value]:
    return [t.op("eq", a, t.op("mul", b, n)) for (a, _), (b, n) in pairwise(_strides(t, view))]


def is_contiguous(t: Trace, view: View) -> bool:
    """Refuses if it cannot tell."""
    last = [t.op("eq", stride, 1) for stride, _ in _strides(t, view)[-1:]]
    if not _has_known_layout(t, view):
        t.refuse("whether this array is contiguous depends on how NumPy lays it out. Use .copy().")
    return _all_hold(t, _evenly_spaced(t, view) + last)


def _on_one_axis(t: Trace, view: View) -> View | None:
    """The same elements, with all axes along one of the root's or a folded one. None if no steps describe them."""
    long = [axis for axis in view.each_axis() if axis[2] is not _ONE and axis[1] is not const(0)]
    if not all(isinstance(step, Const) for _, step, _, _ in long):
        return None
    if len({along for along, *_ in long}) <= 1:
        return view
    if view.folded or len(long) < sum(extent is not _ONE for extent in view.shape):
        return None
    folded: Any = tuple([(along, step.value, extent.value) for along, step, extent, _ in long])  # type: ignore[attr-defined]
    shape, counter = shape_of(t, view), len(view.starts)
    made = view.with_axes(_c_axes(counter, _ONE, shape), [*view.starts, const(0)])
    made.folded = folded
    return made


def _c_axes(along: int, step: Value, shape: Shape) -> list[ViewAxis]:
    return [(along, const(step.value * math.prod(shape[n + 1 :])), const(e), None) for n, e in enumerate(shape)]  # type: ignore[attr-defined]


def _restrided(t: Trace, view: View, function: Callable[[Any], Any]) -> View | None:
    """What NumPy makes of an array with the steps of one from `_on_one_axis`, if that is a view."""
    long = [axis for axis in view.each_axis() if axis[2] is not _ONE and axis[1] is not const(0)]
    along, shape = long[0][0] if long else 0, shape_of(t, view)
    steps = [0 if n == 1 else step.value for step, n in zip(view.steps, shape)]  # type: ignore[attr-defined]
    reach = sum(abs(step) * n for step, n in zip(steps, shape))
    if reach > 2**24:
        return None
    memory = np.empty(2 * reach + 1, np.uint8)
    model = as_strided(memory[reach:], shape, steps)
    result = function(model)
    if not np.may_share_memory(result, memory):
        return None
    starts = list(view.starts)
    if offset := result.ctypes.data - model.ctypes.data:
        starts[along] = t.op("add", starts[along], offset)
    axes = [(along, const(step * (n > 1)), const(n), None) for step, n in zip(result.strides, result.shape)]
    return view.with_axes(axes, starts) if axes else arrays.restrict(t, view, [const(0)] * len(shape))


def _reshape(t: Trace, a: Any, shape: Any, order: Any = "C") -> Any:
    require_c_order(t, order)
    view, wanted = as_array(t, a), integers(t, shape, "the shape of an array")
    if len(view.shape) == 1 and known_shape(t, view) is None and -1 in wanted and min(wanted) == -1:
        if wanted.count(-1) == 1 and 0 not in wanted and view.shape[0] not in t.slices:
            return _split_axis(t, view, wanted)
    view = sized(t, view)
    own = shape_of(t, view)
    wanted = by_numpy(t, "reshape", [own], lambda: np.empty(own, np.uint8).reshape(wanted).shape)
    long = [axis for axis in view.each_axis() if axis[2] is not _ONE]
    if wanted and [extent for _, _, extent, _ in long] == [const(n) for n in wanted if n != 1]:
        rest = iter(long)
        return view.with_axes([NEW_AXIS if n == 1 else (*next(rest)[:3], None) for n in wanted])
    lined = _on_one_axis(t, view) if len(long) < 2 or _has_known_layout(t, view) else None
    if lined is view and (found := _restrided(t, view, lambda model: model.reshape(wanted))):
        return found.as_number(t)
    if lined is view and 0 not in own and len(long) > 1 and isinstance(view.root, Made):  # NumPy copies too
        return array_elements.from_elements(t, wanted, view.kind, elements(t, view))
    if lined and lined is not view:
        if _all_hold(t, _evenly_spaced(t, view)):
            return lined.with_axes(_c_axes(len(view.starts), _ONE, wanted))
        if sum(n > 1 for n in wanted) == 1:
            return array_elements.from_elements(t, wanted, view.kind, elements(t, view))
    return array_elements.stand_in(t, view, wanted, view.kind, partial(elements, t, view), _DOUBT)


def _split_axis(t: Trace, view: View, wanted: Shape) -> View:
    """A vector of any length as rows, which needs nothing in the signature."""
    ((along, step, length, _),), row = view.each_axis(), -math.prod(wanted)
    if t.kernel.boundscheck:
        problem = f"the length of {view.name} does not suit the shape {wanted}"
        t.check(t.op("eq", t.op("mod", length, row), 0), "KernelIndexError", [problem])
    axes: list[ViewAxis] = []
    for n in reversed(wanted):
        axes.append((along, step, t.op("floordiv", length, row) if n == -1 else const(n), None))
        step = t.op("mul", step, axes[-1][2])
    return view.with_axes(axes[::-1])


def _ravel(t: Trace, a: Any, order: Any = "C") -> Any:
    require_c_order(t, order)
    view = as_array(t, a)
    if len(view.shape) != 1:
        view = sized(t, view)
    if not _has_known_layout(t, view) or not all(isinstance(step, Const) for step in view.steps):
        shape = (math.prod(shape_of(t, view)),)
        return array_elements.stand_in(t, view, shape, view.kind, partial(elements, t, view), _DOUBT)
    if not is_contiguous(t, view):
        return flatten(t, view)
    return view if len(view.shape) == 1 else _reshape(t, view, -1)


def flatten(t: Trace, a: Any, order: Any = "C") -> View:
    require_c_order(t, order)
    made = array_elements.copy(t, as_array(t, a))
    return arrays.flat(made.root, made.name, made.kind, [math.prod(shape_of(t, made))])


def diagonal(t: Trace, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> View:
    view = as_array(t, a)
    first, second = axes_of(t, (axis1, axis2), len(view.shape))
    view, shift = sized(t, view, (first, second)), extents.pinned_int(t, offset, "the diagonal")
    each = view.each_axis()
    rows, columns = (each[axis][2].value for axis in (first, second))  # type: ignore[attr-defined]
    length = max(min(rows + min(shift, 0), columns - max(shift, 0)), 0)
    starts = {first: const(max(-shift, 0) * bool(length)), second: const(max(shift, 0) * bool(length))}
    square = arrays.restrict(
        t, view, [(starts[n], _ONE, const(length)) if n in starts else None for n in range(len(each))]
    )
    each = square.each_axis()
    others = [axis for n, axis in enumerate(each) if n not in starts]
    if each[first][0] == each[second][0] or length < 2:
        step = t.op("add", each[first][1], each[second][1]) if length > 1 else const(0)
        return square.with_axes([*others, (each[first][0], step, const(length), None)])
    if lined := _on_one_axis(t, square.with_axes([each[first], each[second]])):
        return lined.with_axes([*others, (len(view.starts), const(length + 1), const(length), None)])
    square = sized(t, square.with_axes([*others, each[first], each[second]]))
    shape = shape_of(t, square)[:-1]

    def numbers() -> list[Any]:
        return [array_elements.element(t, square, (*index, index[-1])) for index in array_elements.indices(shape)]

    problem = "this diagonal is read after its array is written. Call .copy() on it."
    return array_elements.stand_in(t, view, shape, view.kind, numbers, problem)


def _shape_method(handler: Any) -> Any:
    """For a method that takes a tuple or its members."""
    return lambda t, a, *given, **rest: handler(t, a, *([given] if len(given) > 1 else given), **rest)


def _matrix_transpose(t: Trace, x: Any) -> View:
    return _swapaxes(t, x, -1, -2)


_FUNCTIONS: dict[str, Any] = {
    "transpose": _transpose,
    "matrix_transpose": _matrix_transpose,
    "linalg.matrix_transpose": _matrix_transpose,
    "swapaxes": _swapaxes,
    "moveaxis": _moveaxis,
    "expand_dims": _expand_dims,
    "squeeze": _squeeze,
    "atleast_1d": partial(_at_least, 1),
    "atleast_2d": partial(_at_least, 2),
    "flip": _flip,
    "flipud": lambda t, m: _flip(t, m, 0),
    "fliplr": lambda t, m: _flip(t, m, 1),
    "broadcast_to": _broadcast_to,
    "split": partial(_split, "split"),
    "array_split": partial(_split, "array_split"),
    "reshape": _reshape,
    "ravel": _ravel,
    "diagonal": diagonal,
    "linalg.diagonal": lambda t, x, *, offset=0: diagonal(t, x, offset, -2, -1),
}
for _name, _handler in _FUNCTIONS.items():
    offer(_name, _handler, folds=False)
for _name in ("swapaxes", "squeeze", "ravel", "diagonal"):
    offer_method(_name, _FUNCTIONS[_name])
offer_method("transpose", _shape_method(_transpose))
offer_method("reshape", _shape_method(_reshape))
offer_method("flatten", flatten)
registry.attributes[View]["mT"] = _matrix_transpose

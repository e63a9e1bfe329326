"""Functions that copy elements to new places: joining, repeating, rolling, padding and triangles.

NumPy itself runs each on arrays that number the elements, and the result says which element goes where.
"""

from __future__ import annotations

import inspect
import math
from functools import partial, reduce
from typing import Any

import numpy as np

from ka.compiler.frontend import (
    array_elements,
    array_indexing,
    arrays,
    constant_calls,
    kinds,
    registry,
    sequences,
    small_arrays,
)
from ka.compiler.frontend.array_elements import Follows, Index, elements, layout_evidence, shape_of, sized
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import index_value, numeric
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.library.numpy_arrays import views
from ka.compiler.frontend.library.numpy_arrays.offering import axis_of, by_numpy, integers, kind_or, offer, offer_method
from ka.compiler.frontend.small_arrays import as_array, is_array_like
from ka.compiler.frontend.storage import MAX_ELEMENTS
from ka.compiler.frontend.values import List, is_constant, kind_of
from ka.ir import BOOL, const

_MAX_WRITTEN_OUT = 256  # elements; more are moved by a loop, which looks up each one's source
_COPYING_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


class _Numbering:
    """Numbers the elements of the operands in turn, from 1. Position 0 stands for `fill`."""

    def __init__(self, t: Trace) -> None:
        self.trace = t
        self.fill: Any = False
        self.count = 1
        self.operands: list[View] = []

    def of(self, value: Any) -> Any:
        t, first = self.trace, self.count
        self.operands.append(view := sized(t, as_array(t, value)))
        self.count += math.prod(shape := shape_of(t, view))
        return np.arange(first, self.count).reshape(shape)

    def nested(self, value: Any) -> Any:
        is_list = isinstance(value, List | list)
        return list(map(self.nested, sequences.members(self.trace, value))) if is_list else self.of(value)

    def result(self, name: str, work: Any, dtype: Any = None, like_first: bool = False) -> Any:
        t = self.trace
        positions = by_numpy(t, name, [shape_of(t, view) for view in self.operands], work)
        common = reduce(kinds.promote, [view.kind for view in self.operands[: 1 if like_first else None]])
        shape = array_elements.require_small(t, positions.shape)
        follows = layout_evidence(self.operands) if positions.flags.c_contiguous else None
        kind = kind_or(t, dtype, common)
        if positions.size > _MAX_WRITTEN_OUT:
            return self._by_table(positions, kind, follows)
        numbers = [self.fill, *(found for view in self.operands for found in elements(t, view))]
        return array_elements.from_elements(t, shape, kind, [numbers[n] for n in positions.flat], follows).as_number(t)

    def _by_table(self, positions: Any, kind: Kind, follows: Follows) -> Any:
        t, first = self.trace, 1
        pool = arrays.allocate(t, [self.count], kind)
        arrays.store(t, array_elements.at(t, pool, (0,)), self.fill)
        for view in self.operands:
            part = arrays.flat(pool.root, pool.name, kind, shape := shape_of(t, view))
            array_elements.transfer(t, part.with_axes(part.each_axis(), [const(first)]), view)
            first += math.prod(shape)
        position = array_elements.reader(t, arrays.table(t, positions.astype(np.int32), "the positions"))

        def make(index: Index) -> Any:
            return array_elements.element(t, pool, (index_value(t, position(index)),))

        return array_elements.build(t, positions.shape, kind, make, follows=follows)


def _setting(t: Trace, value: Any) -> Any:
    """An argument that says how to arrange the elements."""
    if is_constant(value) and not is_array_like(value):
        found = value
    elif isinstance(value, tuple | List):
        return tuple([_setting(t, member) for member in sequences.members(t, value)])
    elif constant_calls.is_known(value):  # perhaps a mask, or a table of widths
        found = constant_calls.to_python(t, value)
    else:
        found = integers(t, value, "this argument")
        found = found if is_array_like(value) else found[0]
    return found


def _counts(t: Trace, value: Any) -> Any:
    """A setting that NumPy would allocate by, so it is refused first if it is far too large."""
    found = _setting(t, value)
    if by_numpy(t, "tile", (), lambda: np.max(found, initial=0) > MAX_ELEMENTS or np.sum(found) > 4 * MAX_ELEMENTS):
        array_elements.require_small(t, [int(np.sum(found))], "this count")
    return found


def _join(name: str, t: Trace, arrays: Any, *axis: Any, dtype: Any = None, **keywords: Any) -> Any:
    numbering = _Numbering(t)
    if not is_array_like(arrays):
        t.refuse(f"np.{name} takes a tuple or list of arrays, not {describe(arrays)}.")
    members = sequences.members(t, sized(t, arrays) if isinstance(arrays, View) else arrays)
    parts = [numbering.of(member) for member in members]
    if name == "concatenate" and dtype is None and members:  # the others make arrays of Python's numbers first
        dtype = reduce(kinds.promote, [kind_of(x) or view.kind for x, view in zip(members, numbering.operands)]).dtype
    if keywords.keys() - {"axis"} or len(axis) > 1:
        t.refuse(f"np.{name} takes only `axis` and `dtype` in a kernel. Assign its result in place of `out`.")
    settings = [_setting(t, value) for value in (*axis, *keywords.values())]
    return numbering.result(name, lambda: getattr(np, name)(parts, *settings), dtype)


def _block(t: Trace, arrays: Any) -> Any:
    numbering = _Numbering(t)
    parts = numbering.nested(arrays)
    return numbering.result("block", lambda: np.block(parts))


def _arrange(name: str, t: Trace, a: Any, *args: Any, **keywords: Any) -> Any:
    function, numbering = getattr(np, name), _Numbering(t)
    given = by_numpy(t, name, (), lambda: inspect.signature(function).bind(a, *args, **keywords).arguments)
    settings: dict[str, Any] = {}
    for n, (key, value) in enumerate(given.items()):
        if n == 0 or key == "values":
            settings[key] = numbering.of(value)
        else:
            settings[key] = (_counts if key in ("reps", "repeats", "k") else _setting)(t, value)
    if name == "tile":
        array_elements.require_small(t, np.ravel(settings["reps"]).tolist(), "this tiling")
    return numbering.result(name, lambda: function(**settings), like_first=name == "insert")


def _pad(t: Trace, array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in _COPYING_MODES or is_array_like(constant_values):
        t.refuse(f"np.pad has the modes {', '.join(_COPYING_MODES)} in a kernel, and one number as `constant_values`.")
    numbering, widths = _Numbering(t), _counts(t, pad_width)
    positions, numbering.fill = numbering.of(array), numeric(t, constant_values, "`constant_values`")[0]
    return numbering.result("pad", lambda: np.pad(positions, widths, mode))


def _diag(t: Trace, v: Any, k: Any = 0) -> Any:
    view = as_array(t, v)
    return views.diagonal(t, view, k) if len(view.shape) == 2 else _arrange("diag", t, view, k)


def _take(t: Trace, a: Any, indices: Any, axis: Any = None) -> Any:
    view = as_array(t, a)
    if axis is None and len(view.shape) != 1:
        view = views.flatten(t, view)
    before = [slice(None)] * (0 if axis is None else axis_of(t, axis, len(view.shape)))
    positions = as_array(t, indices if is_array_like(indices) else (indices,))
    if positions.kind.type is BOOL:  # which are positions here, and no mask
        positions = array_elements.copy(t, positions, kinds.WEAK_INT.strong)
    found = array_indexing.get(t, view, (*before, positions))
    return found if is_array_like(indices) else array_indexing.get(t, found, (*before, 0))


def _fill_diagonal(t: Trace, a: Any, val: Any) -> None:
    if not isinstance(a, View) or len(a.shape) != 2:
        t.refuse(f"np.fill_diagonal takes a matrix in a kernel, not {describe(a)}.")
    values = elements(t, as_array(t, val, a.kind))
    for n in range(min(shape_of(t, a)) * bool(values)):
        small_arrays.assign(t, array_elements.at(t, a, (n, n)), values[n % len(values)])


def _ix(t: Trace, *args: Any) -> tuple[View, ...]:
    lines = [as_array(t, arg) for arg in args]
    if any(len(line.shape) != 1 or line.kind.type.kind not in "iu" for line in lines):
        t.refuse("np.ix_ takes vectors of integers in a kernel.")
    return tuple(
        line.with_axes([line.each_axis()[0] if axis == n else arrays.NEW_AXIS for axis in range(len(lines))])
        for n, line in enumerate(lines)
    )


def _listed(name: str, t: Trace, key: Any) -> Any:
    """`np.r_[...]` or `np.c_[...]`, in which Python's numbers stay weak."""
    parts = key if type(key) is tuple else (key,)
    if not parts or any(isinstance(part, str | slice) for part in parts):
        t.refuse(f"np.{name} takes numbers and arrays in a kernel. Use np.arange for a slice.")
    common = reduce(kinds.promote, [kind_of(part) or as_array(t, part).kind for part in parts])
    numbering = _Numbering(t)
    given = tuple([numbering.of(as_array(t, part, common.strong)) for part in parts])
    return numbering.result(name, lambda: getattr(np, name)[given], common.dtype)


registry.subscripts.update({type(np.r_): partial(_listed, "r_"), type(np.c_): partial(_listed, "c_")})
offer("ix_", _ix, folds=False)
for _name in ("stack", "concatenate", "hstack", "vstack", "dstack", "column_stack"):
    offer(_name, partial(_join, _name))
for _name in ("tile", "repeat", "roll", "triu", "tril", "diagflat", "delete", "append", "insert"):
    offer(_name, partial(_arrange, _name))
offer("block", _block)
offer("pad", _pad)
offer("diag", _diag, folds=False)
offer("take", _take)
offer("fill_diagonal", _fill_diagonal, folds=False)
offer_method("repeat", partial(_arrange, "repeat"))
offer_method("take", _take)

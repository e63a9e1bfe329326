"""Subscripts of arrays, among them those that hold index arrays or a mask."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from ka.compiler.frontend import array_elements, arrays, small_arrays
from ka.compiler.frontend.array_elements import Index, at, build, for_each, indices, reader, shape_of, sized
from ka.compiler.frontend.arrays import Combine, View
from ka.compiler.frontend.branches import each_option
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import index_value, numeric, parts_as, present
from ka.compiler.frontend.small_arrays import as_array, is_array_like
from ka.compiler.frontend.storage import MAX_UNROLLED
from ka.compiler.frontend.values import Abstract, Choice, integer, kind_of
from ka.ir import BOOL, Value, const

_WHOLE = slice(None)
_TRUE = const(True, BOOL)


def get(t: Trace, view: View, key: Any) -> Any:
    if _has_choice(key):
        return _each_key(t, key, partial(get, t, view))
    found = place(t, view, key)
    return array_elements.sized_if_hinted(t, found).as_number(t) if isinstance(found, View) else found.read(t)


def put(t: Trace, view: View, key: Any, value: Any) -> None:
    arrays.memory_of(t, view)
    if _has_choice(key):
        _each_key(t, key, lambda chosen: put(t, view, chosen, value))
    elif isinstance(found := place(t, view, key), View):
        small_arrays.assign(t, found, value)
    else:
        found.set_item(t, (), value)


def place(t: Trace, view: View, key: Any) -> View | Selection:
    """What the subscript names, with nothing read yet."""
    parts = list(key) if isinstance(key, tuple) else [key]
    if not any(map(_is_index_array, parts)):
        return arrays.select(t, view, key)
    given: list[Any] = []
    for part in parts:
        array = sized(t, as_array(t, part)) if _is_index_array(part) else None
        if array is None or array.kind.type is not BOOL:
            given.append(array or part)
            continue
        if (mask := arrays.as_constant(array)) is None:
            if len(parts) > 1:
                t.refuse("a mask that is known only at run time must be the only index. Use np.where.")
            return _Masked(t, view, array)
        after = parts[len(parts) - 1 - [other is part for other in parts[::-1]].index(True) + 1 :]
        if any(other is Ellipsis for other in given):
            first = len(view.shape) - mask.ndim - sum(_axes_taken(t, other) for other in after)
        else:
            first = sum(other is not None for other in given)
        _require_fit(t, view, first, mask.shape)
        given += [arrays.table(t, positions, "the mask") for positions in np.nonzero(mask)]
    return _Gathered(t, view, given)


def _axes_taken(t: Trace, part: Any) -> int:
    array = as_array(t, part) if _is_index_array(part) else None
    return len(array.shape) if array and array.kind.type is BOOL else int(part is not None)


def _require_fit(t: Trace, view: View, first: int, shape: tuple[int, ...]) -> View:
    axes = range(max(first, 0), min(first + len(shape), len(view.shape)))
    view = sized(t, view, axes)
    if (own := tuple([view.shape[axis].value for axis in axes])) != shape:  # type: ignore[attr-defined]
        t.refuse(f"a mask of shape {shape} cannot index axes of shape {own}. Make the shapes agree.")
    return view


def _is_index_array(part: Any) -> bool:
    return isinstance(part, Choice) and any(map(is_array_like, part.options)) or is_array_like(part)


def _has_choice(key: Any) -> bool:
    return any(isinstance(part, Choice) and _is_index_array(part) for part in (key if type(key) is tuple else (key,)))


def _each_key(t: Trace, key: Any, action: Callable[[Any], Any]) -> Any:
    if isinstance(key, Choice):
        return each_option(t, key, action)
    n = next(n for n, part in enumerate(key) if _has_choice(part))
    return each_option(t, key[n], lambda option: action((*key[:n], option, *key[n + 1 :])))


class Selection(Abstract):
    """Elements that no view describes. It exists only as the target of an assignment."""

    def __init__(self, t: Trace, view: View) -> None:
        self.view = view
        self._since = t.block, len(t.block.ops)

    def read(self, t: Trace) -> Any:
        raise NotImplementedError

    def write(self, t: Trace, value: Any, combine: Combine) -> None:
        raise NotImplementedError

    def get_item(self, t: Trace, key: Any) -> Selection:
        return self

    def set_item(self, t: Trace, key: Any, value: Any) -> None:
        if value is not self:
            self._store(t, value, None)

    def update(self, t: Trace, name: str, operand: Any, apply: Callable[[Any, Any], Any]) -> Selection:
        block, first = self._since
        later = [inner for op in block.ops[first:] for inner in op.walk()]
        if name == "matmul" or any(op.memory is self.view.root and op.name != "load" for op in later):
            t.refuse("these indexed elements cannot be updated in one step. Work out the new values, then assign them.")
        self._store(t, operand, small_arrays.in_place(t, self.view.kind, apply))
        return self

    def _store(self, t: Trace, value: Any, combine: Combine) -> None:
        if isinstance(value := present(t, value), Choice):
            each_option(t, value, lambda option: self._store(t, option, combine))
        else:
            self.write(t, value, combine)


class _Chosen(Abstract):
    """The target of an assignment in one of several arrays, each of which is updated in a branch of its own."""

    def __init__(self, choice: Choice, key: Any) -> None:
        self.choice, self.key = choice, key

    def get_item(self, t: Trace, key: Any) -> _Chosen:
        return self

    def set_item(self, t: Trace, key: Any, value: Any) -> None:
        if value is not self:
            self._each(t, lambda found: found.set_item(t, (), value))

    def update(self, t: Trace, name: str, operand: Any, apply: Callable[[Any, Any], Any]) -> _Chosen:
        self._each(t, lambda found: _update(t, found, name, operand, apply))
        return self

    def _each(self, t: Trace, action: Callable[[Any], Any]) -> None:
        def visit(key: Any, view: View) -> None:
            if _has_choice(key):
                _each_key(t, key, lambda chosen: visit(chosen, view))
            else:
                action(place(t, view, key))

        each_option(t, self.choice, partial(visit, self.key))


def _update(t: Trace, found: View | Selection, *how: Any) -> Any:
    return small_arrays.update(t, found, *how) if isinstance(found, View) else found.update(t, *how)


def target(t: Trace, holder: Any, key: Any) -> tuple[Any, Any]:
    """A holder and key for an assignment to `holder[key]`, such that its read and its write share one check."""
    if isinstance(holder, View) and not _has_choice(key):
        return place(t, holder, key), ()
    choice = Choice(const(0), (holder,)) if isinstance(holder, View) else holder
    if isinstance(choice, Choice) and all(isinstance(option, View) for option in choice.options):
        parts = key if isinstance(key, tuple) else (key,)
        is_basic = all(kind_of(part) or (isinstance(part, View) and not part.shape) for part in parts)
        if not is_basic or any(len(option.shape) > len(parts) for option in choice.options):
            return _Chosen(choice, key), ()
    return holder, key


class _Masked(Selection):
    def __init__(self, t: Trace, view: View, mask: View) -> None:
        super().__init__(t, _require_fit(t, view, 0, shape_of(t, mask)))
        self.mask = mask

    def read(self, t: Trace) -> Any:
        t.refuse("the length of this depends on a mask that is known only at run time. Use np.where(mask, a, b).")

    def write(self, t: Trace, value: Any, combine: Combine) -> None:
        rest = [None] * (len(self.view.shape) - len(self.mask.shape))
        if is_array_like(value):
            if len((value := array_elements.copy(t, as_array(t, value))).shape) > len(rest):
                self.read(t)
        else:
            value = numeric(t, value, "what is stored in an array element")[0]
        is_chosen = reader(t, array_elements.copy(t, self.mask))

        def visit(index: Index) -> None:
            part = at(t, self.view, (*index, *rest))
            chosen = parts_as(t, is_chosen(index), self.mask.kind)[0]
            t.when(chosen, lambda: small_arrays.assign(t, part, value, combine))

        for_each(t, shape_of(t, self.mask), visit)


class _Gathered(Selection):
    def __init__(self, t: Trace, view: View, key: list[Any]) -> None:
        is_pick = [not (isinstance(part, slice | None) or part is Ellipsis) for part in key]
        are_adjacent = sum(a and not b for a, b in zip(is_pick, [False, *is_pick])) == 1
        written = arrays.one_per_axis(t, view, tuple(key))
        picks = {n: part for n, part in enumerate(written) if not isinstance(part, slice | None)}
        sliced = arrays.select(t, view, tuple([_WHOLE if n in picks else part for n, part in enumerate(written)]))
        others = [n for n in range(len(written)) if n not in picks]
        super().__init__(t, sized(t, sliced, others))
        self.view.name = self.view.name.removeprefix("a view of ") if self.view is not view else view.name
        lists = {n: part for n, part in picks.items() if small_arrays.is_array(part)}
        if any(part.kind.type.is_float and 0 not in shape_of(t, part) for part in lists.values()):
            t.refuse("an array of indices must hold integers. Convert it with .astype(int).")
        self.picks, self.lists = picks, lists
        self.picked = small_arrays.broadcast(t, [shape_of(t, part) for part in lists.values()])
        rest = [self.view.shape[n].value for n in others]  # type: ignore[attr-defined]
        self.first = min(picks) if are_adjacent else 0
        self.shape = array_elements.require_small(t, (*rest[: self.first], *self.picked, *rest[self.first :]))

    def _positions(self, t: Trace) -> Callable[[Index], dict[int, Value]]:
        """Reads the indices now. As in NumPy, the negative ones count from the end."""
        readers = {n: reader(t, array_elements.copy(t, part)) for n, part in self.lists.items()}

        def position(n: int, index: Index) -> Value:
            found = index_value(t, readers[n](index))
            wrapped = t.select(t.op("lt", found, 0), t.op("add", found, self.view.shape[n]), found)
            return found if self.view.origin[n] else wrapped

        return lambda index: {n: position(n, index) for n in readers}

    def _part(self, t: Trace, positions: dict[int, Value]) -> View:
        key = self.picks | {n: integer(position) for n, position in positions.items()}
        return arrays.select(t, self.view, tuple([key.get(n, _WHOLE) for n in range(len(self.view.shape))]))

    def read(self, t: Trace) -> Any:
        positions, last = self._positions(t), self.first + len(self.picked)

        def make(index: Index) -> Any:
            part = self._part(t, positions(index[self.first : last]))
            return array_elements.element(t, part, (*index[: self.first], *index[last:]))

        return build(t, self.shape, self.view.kind, make, follows=None if len(self.shape) > 1 else ())

    def write(self, t: Trace, value: Any, combine: Combine, repeats: bool = False) -> None:
        """An update counts a repeated index once, by its last value, unless `repeats`."""
        if is_array_like(value):
            source = array_elements.copy(t, as_array(t, value, None if combine else self.view.kind))
            if small_arrays.broadcast(t, [self.shape, shape_of(t, source)]) != self.shape:
                t.refuse(f"an array of shape {shape_of(t, source)} cannot be stored in one of shape {self.shape}.")
            read = reader(t, source)
        else:
            value = numeric(t, value, "what is stored in an array element")[0]
        positions, first = self._positions(t), self.first

        def visit(pick: Index) -> None:
            part = self._part(t, positions(pick))

            def put(index: Index) -> None:
                new = read((*index[:first], *pick, *index[first:])) if is_array_like(value) else value
                small_arrays.assign(t, at(t, part, index), new, combine)

            for_each(t, part.shape, put, cost=len(self.picked) and int(np.prod(self.picked)))

        if repeats or not combine:
            for_each(t, self.picked, visit)
            return
        if not array_elements.is_unrolled(self.picked):
            t.refuse(f"an update in place takes {MAX_UNROLLED} indices. Use np.add.at, or a loop.")
        picks = [(pick, positions(pick)) for pick in indices(self.picked)]
        for n, (pick, own) in enumerate(picks):
            differs = [[t.op("ne", own[axis], later[axis]) for axis in own] for _, later in picks[n + 1 :]]
            is_last = reduce(partial(t.op, "and"), [_TRUE, *[reduce(partial(t.op, "or"), d) for d in differs]])
            t.when(is_last, partial(visit, pick))


def update_at(t: Trace, view: View, key: Any, value: Any, combine: Combine) -> None:
    """As `ufunc.at`, where a repeated index counts each time."""
    found = place(t, view, key)
    if isinstance(found, View):
        small_arrays.assign(t, found, value, combine)
    elif isinstance(found, _Gathered):
        found.write(t, value, combine, repeats=True)
    else:
        found.write(t, value, combine)

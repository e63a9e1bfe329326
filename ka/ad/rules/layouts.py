"""A structure as a list of arrays, which is all that a primitive takes, and a layout that says how to put it back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from ka import trees
from ka.ad.annotations import is_inexact
from ka.ad.tracing.argument_copies import array_or_none
from ka.ad.tracing.tracer import is_differentiated, numbers
from ka.ad.tracing.transformations import matching
from ka.device.recording import is_compiling
from ka.dtypes import result_type
from ka.errors import DifferentiationError
from ka.fields import has_floats
from ka.memory.arrays import Array
from ka.memory.backends import Backend, backend
from ka.memory.interop.foreign import Borrowed
from ka.program.stand_ins import NumPyStandIn, as_numpy_result
from ka.tracked import RuntimeNumber, Tracked, at_run_time, example


class LeafForm(Enum):
    """What stood in its place in a layout."""

    ARRAY = auto()
    NUMPY = auto()
    NUMBER = auto()
    SCALAR = auto()  # NumPy's


def form_of(leaf: Any) -> LeafForm | None:
    if is_inexact(leaf):
        return LeafForm.SCALAR if isinstance(example(leaf), np.generic) else LeafForm.NUMBER
    if isinstance(leaf, np.generic) or array_or_none(leaf) is None:
        return None
    return LeafForm.NUMPY if isinstance(leaf, np.ndarray | NumPyStandIn) else LeafForm.ARRAY


def home_of(leaves: Iterable[Any]) -> Backend | None:
    """The backend of the first `ka.Array`."""
    return next((x.backend for x in leaves if isinstance(x, Array) and not isinstance(x, Borrowed)), None)


def as_operand(leaf: Any, home: Backend | None = None) -> Array:
    """With no `home`, it stays where it is."""
    array = array_or_none(leaf)
    if array is None:
        return (home or backend("cpu")).full((), leaf, result_type(example(leaf)))
    return (home or array.backend).asarray(array)


def _is_sparse(value: Any) -> bool:
    """SciPy puts a matrix's arrays in order in place, so one that has no derivative stays the user's own."""
    return type(value).__module__.startswith("scipy.sparse") and type(getattr(value, "data", None)) is np.ndarray


def flatten(tree: Any) -> tuple[Any, list[Array]]:
    """The layout, and the arrays and floats."""
    arrays = []

    def take(leaf: Any) -> Any:
        if (form := form_of(leaf)) is None:
            return leaf
        arrays.append(as_operand(leaf))
        return form

    return trees.map_leaves(take, tree, _is_sparse), arrays


def forms_in(layout: Any) -> list[LeafForm]:
    return [leaf for leaf in trees.leaves(layout) if type(leaf) is LeafForm]


def fill(layout: Any, leaves: Iterable[Any]) -> Any:
    remaining = iter(leaves)
    return trees.map_leaves(lambda leaf: next(remaining) if type(leaf) is LeafForm else leaf, layout)


def in_form(form: LeafForm, array: Array) -> Any:
    """NumPy cannot carry a derivative, so a differentiated array stays ka's."""
    if form is LeafForm.ARRAY or (is_differentiated(array) and (form is LeafForm.NUMPY or array.dtype.kind == "c")):
        return array
    if form is LeafForm.NUMPY:
        return as_numpy_result(array) if is_compiling() else array.numpy()
    number = numbers(array)[()]
    if isinstance(number, Tracked) and not isinstance(number, RuntimeNumber):
        return number
    return at_run_time(
        array.dtype.type if form is LeafForm.SCALAR else complex if array.dtype.kind == "c" else float, number
    )


def unflatten(layout: Any, arrays: Sequence[Array]) -> Any:
    return fill(layout, map(in_form, forms_in(layout), arrays))


def matched(layout: Any, likes: Sequence[Any], given: Any, name: str, partner: str) -> list[Array | None]:
    """What `given` has for each array of a layout, with its shape and on its backend. None may stand for any part."""
    remaining, found = iter(likes), list[Array | None]()
    marked = trees.map_leaves(lambda leaf: 0.0 if type(leaf) is LeafForm else None, layout)
    for leaf, (path, value) in zip(trees.leaves(marked), matching(marked, given, name, may_lack=True)):
        if leaf is not None:
            like = next(remaining)
            found.append(_like(like, value, path, partner) if value is not None and has_floats(like.dtype) else None)
    return found


def _like(like: Any, value: Any, path: str, partner: str) -> Array:
    if not (form_of(value) or isinstance(example(value), int | np.integer)):
        raise DifferentiationError(
            f"{path} is a {type(value).__name__}, but {partner} is one array or number there. Give it that structure."
        )
    array = as_operand(value, like.backend)
    if array.shape != like.shape:
        raise DifferentiationError(
            f"{path} has the shape {array.shape}, but {partner} has {like.shape} there. Give it that shape."
        )
    return array

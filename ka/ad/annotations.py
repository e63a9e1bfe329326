"""The wrappers that say which arguments of a launch are differentiated, and shadows to put in them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ka import trees
from ka.dtypes import NumPyInexact
from ka.errors import DifferentiationError
from ka.launch.arguments import AnnotationBase
from ka.memory import overlap
from ka.memory.arrays import Array
from ka.memory.interop.foreign import as_records_like
from ka.memory.interop.tensors import mark_written
from ka.memory.staging import arrays_in, mirror
from ka.memory.structured import float_parts
from ka.memory.views import as_numpy, current_queue
from ka.tracebacks import calling_line
from ka.tracked import example


class Annotation(AnnotationBase):
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def _inspect_launch(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any], stage: str) -> str:
        from ka.ad.launches import inspect_in_mode

        return inspect_in_mode(kernel, args, kwargs, "reverse", stage)

    def __repr__(self) -> str:
        return f"ad.{type(self).__name__}({self.value!r})"


class Const(Annotation):
    """An argument with no derivative. Unlike a bare array, it may be given a value whose derivative is then dropped.

    Args:
        value: any kernel argument.
    """

    __slots__ = ()


class Active(Annotation):
    """A number whose gradient `ad.reverse` is to return.

    Args:
        value: a float, or a structure with floats. An array needs `Duplicated` instead.
    """

    __slots__ = ()

    def __init__(self, value: Any) -> None:
        if not any(map(is_inexact, leaves_of(value))):
            remedy = (
                "An array needs a shadow: use ad.Duplicated."
                if arrays_in(value)
                else "Write an integer as a float, such as 2.0."
            )
            raise DifferentiationError(
                f"ad.Active takes a float or a structure with floats, not this {type(value).__name__}. {remedy}",
                calling_line(),
            )
        super().__init__(value)


class Duplicated(Annotation):
    """An argument and its shadow, which holds tangents in forward mode and adjoints in reverse mode.

    Args:
        value: an array, a float, or a structure of them.
        shadow: the same structure, with the same shapes, dtypes and device, as `ad.make_zero(value)` gives.
    """

    __slots__ = ("shadow",)

    def __init__(self, value: Any, shadow: Any) -> None:
        super().__init__(value)
        self.shadow = shadow


class BatchDuplicated(Annotation):
    """An argument and several shadows, to differentiate in several directions in one pass.

    Args:
        value: an array, a float, or a structure of them.
        shadows: a tuple with one shadow for each direction. All the arguments of a launch must have equally many.
    """

    __slots__ = ("shadows",)

    def __init__(self, value: Any, shadows: Sequence[Any]) -> None:
        if not isinstance(shadows, tuple | list) or not shadows:
            raise DifferentiationError(
                "ad.BatchDuplicated takes a tuple of one or more shadows, as in BatchDuplicated(x, (dx1, dx2)).",
                calling_line(),
            )
        super().__init__(value)
        self.shadows = tuple(shadows)


def leaves_of(tree: Any) -> list[Any]:
    return trees.leaves(tree)


def is_inexact(value: Any) -> bool:
    return isinstance(example(value), float | complex | NumPyInexact)


def make_zero(tree: Any) -> Any:
    """A shadow of zeros, whose arrays overlap as those of `tree` do. Members other than floats and arrays are kept.

    Args:
        tree: an array, a float, or a structure of them.
    """
    found = arrays_in(tree)

    def zero(leaf: Any) -> Any:
        if id(leaf) in found:
            shadow = shadows[id(leaf)]
            return as_records_like(leaf, as_numpy(shadow)) if isinstance(leaf, np.ndarray | np.void) else shadow
        if not is_inexact(leaf):
            return leaf
        number = example(leaf)
        return number.dtype.type(0) if isinstance(number, NumPyInexact) else 0j if isinstance(number, complex) else 0.0

    shadows = dict(zip(found, zeros_like_all([array for _, array in found.values()])))
    return trees.map_leaves(zero, tree)


def zeros_like_all(arrays: Sequence[Array]) -> list[Array]:
    """Zeroed arrays that are contiguous, unless they must overlap as these do."""
    shadows: dict[int, Array] = {}
    for members in overlap.find(arrays, range(len(arrays))):
        backend = arrays[members[0]].backend
        shadows.update(zip(members, mirror([arrays[n] for n in members], backend, current_queue(backend))))
    return [shadows[n] if n in shadows else a.backend.zeros(a.shape, a.dtype) for n, a in enumerate(arrays)]


def remake_zero(tree: Any) -> Any:
    """Zero the arrays of a shadow in place, and return it.

    Args:
        tree: the shadow.
    """
    for leaf, array in arrays_in(tree).values():
        mark_written([leaf])
        for part in float_parts(array) if array.dtype.names else [array]:
            part.fill(0)
    return tree

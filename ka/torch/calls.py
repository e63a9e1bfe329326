"""One call of a user's function, as a map from its tensors to its results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ka import trees
from ka.ad.annotations import leaves_of
from ka.ad.tracing import operations, reruns
from ka.memory import backends
from ka.memory.arrays import Array
from ka.torch.tensors import PLAIN_TENSORS, has_derivative, unshared

_HOLE = object()
_FLAT = frozenset({*PLAIN_TENSORS, int, float, bool, str, type(None)})


def flatten(result: Any) -> tuple[list[Any], Any]:
    """Its leaves other than None, and a layout for `filled`."""
    leaves = [leaf for leaf in leaves_of(result) if leaf is not None]
    return leaves, trees.map_leaves(lambda leaf: None if leaf is None else _HOLE, result)


def filled(layout: Any, leaves: Sequence[Any]) -> Any:
    if layout is _HOLE:
        return leaves[0]
    remaining = iter(leaves)
    return trees.map_leaves(lambda leaf: next(remaining) if leaf is _HOLE else leaf, layout)


def _copied(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, Array | np.ndarray) else leaf


@contextmanager
def seeing_derivatives() -> Iterator[None]:
    """Autograd turns both modes off inside an operation, which would hide a captured tensor's derivative from ka."""
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        yield


class TensorCall:
    """It holds none of the tensors."""

    layout: Any = None  # of the results
    check: Callable[[Any, Sequence[Array], int], object] | None = None  # of them against `out_shapes`
    _saved: Any = None
    _has_run = False

    def __init__(self, function: Callable[..., Any], copy: bool, arguments: Any, is_flat: bool) -> None:
        self.function, self.copy, self._arguments, self._is_flat = function, copy, arguments, is_flat
        self._default = backends.chosen()  # autograd may run the function again later, on a thread of its own

    @classmethod
    def of(cls, function: Any, copy: bool, args: Any, kwargs: Any) -> tuple[TensorCall, list[torch.Tensor]]:
        if not kwargs and _FLAT.issuperset(map(type, args)):
            holes = [_HOLE if type(each) in PLAIN_TENSORS else each for each in args]
            return cls(function, copy, holes, True), [each for each in args if type(each) in PLAIN_TENSORS]
        tensors = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        arguments = trees.map_leaves(lambda leaf: _HOLE if isinstance(leaf, torch.Tensor) else leaf, (args, kwargs))
        call = cls(function, copy, arguments, False)
        if copy and any(map(has_derivative, tensors)):
            # A derivative may run the function again, when it or the caller has changed the arrays among these.
            call._saved = trees.map_leaves(_copied, arguments)
        return call, tensors

    def arranged(self, inputs: Sequence[Array]) -> Any:
        """The args and kwargs."""
        if not self._is_flat:
            return filled(self._arguments, inputs)
        remaining = iter(inputs)
        return tuple([next(remaining) if each is _HOLE else each for each in self._arguments]), {}

    def note_run(self, layout: Any) -> None:
        self.layout, self._has_run = layout, True

    def __call__(self, inputs: Sequence[Array], lead: int = 0) -> list[Array]:
        is_restored = self._saved and self._has_run
        saved = reruns.as_found(lambda: trees.map_leaves(_copied, self._saved)) if is_restored else None
        arrays = list(map(operations.own, inputs)) if self.copy else inputs
        given, named = filled(saved, arrays) if saved else self.arranged(arrays)
        with self._default if isinstance(self._default, backends.Backend) else nullcontext(), seeing_derivatives():
            result = self.function(*given, **named)
        if self.check:
            self.check(result, inputs, lead)
        leaves, layout = flatten(result)
        self.note_run(layout)
        outputs = [operations.as_result(leaf, inputs) for leaf in leaves]
        del result, leaves, given, named, arrays
        return unshared(outputs)

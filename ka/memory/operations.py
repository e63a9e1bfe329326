"""The one import that goes up the layers: what arrays need of `ka.array`, which has the kernels."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from types import ModuleType

    import numpy as np

    from ka.memory.arrays import Array

    class Operations(Protocol):
        namespace: ModuleType  # `ka.array` itself
        BY_UFUNC: dict[np.ufunc, Callable[..., Any]]

        def call_function(self, function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
            """A NumPy function's result, or `NotImplemented`."""

        def call_ufunc(self, ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
            """Likewise, for what `__array_ufunc__` is given."""

        def get(self, x: Array, key: Any) -> Array:
            """`x[key]`, for a subscript with a mask or an array of indices."""

        def put(self, x: Array, key: Any, value: Any) -> None:
            """`x[key] = value`, likewise."""

        def store(self, target: Array, source: Any) -> None:
            """Launch `target[...] = source`, for a NumPy scalar or an array of that backend with no overlap."""


@cache
def operations() -> Operations:
    """Imported at first use, so that a program of plain kernels does not pay for it."""
    from ka.array import methods

    return methods

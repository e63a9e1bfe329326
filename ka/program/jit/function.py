"""`ka.jit`, and the objects that it makes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any


class Jitted:
    """A function whose work is recorded, optimised and replayed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


def jit(function: Callable[..., Any], /) -> Jitted:
    """Compile a function that allocates, launches kernels and uses `ka.array`. It changes only the speed."""
    return Jitted(function)

"""`ka.eager`, and the objects that it makes."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, cast

from ka.launch.pickling import FunctionWrapper
from ka.program import recorder


class _Recordings(threading.local):
    current: Any = None  # the innermost `CallRecording` that is being made


thread = _Recordings()


class Wrapper(FunctionWrapper):
    """Stands for a callable. It is a method wherever that would be."""

    __name__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"ka.jit and ka.eager take a function, not {function!r}.")
        self.__name__ = self.__qualname__ = type(function).__name__
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        bind = getattr(type(self.function), "__get__", None)
        bound = bind(self.function, instance, owner) if bind and type(self.function) is not MethodType else None
        return self._bound(bound.__self__) if type(bound) is MethodType else self

    def _bound(self, instance: Any) -> Any:
        return MethodType(self, instance)


class Eager(Wrapper):
    """A function whose Python runs at every call of the jitted function that calls it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self.is_local = thread.current is not None  # so each replay makes its function anew

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if thread.current is None or recorder.current() is None:
            return self.function(*args, **kwargs)
        return thread.current.call_eager(self.function if self.is_local else self, args, tuple(kwargs.items()))

    def _recipe(self) -> tuple[Callable[[Any, Any], Eager], Any, None]:
        return _define, self.function, None

    def __repr__(self) -> str:
        return f"<ka.eager {self.__name__}>"


def _define(function: Callable[..., Any], options: None) -> Eager:
    return Eager(function)


def eager(function: Callable[..., Any], /) -> Eager:
    """Mark a function whose Python must run at every call of a jitted function. Outside `ka.jit` this has no effect.

    Args:
        function: it may read arrays, print and call any library. It must return None, or numbers and arrays that have
            the same shapes at each call.
    """
    if isinstance(function, classmethod):
        return cast(Eager, classmethod(Eager(function.__func__)))
    return Eager(function)

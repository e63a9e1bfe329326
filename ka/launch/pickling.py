"""How kernels and other wrappers of a function are pickled: as the pickler at hand would treat that function.

`pickle` stores a function's name. `cloudpickle` stores the whole of one that is defined in a script or a notebook, but
not its source, which the compiler needs. Pickles hold the names `_carrier`, `_unpack`, `_rebuild` and `_load`.
"""

from __future__ import annotations

import io
import os
import pickle
import sys
from collections.abc import Callable
from functools import cached_property
from types import FunctionType
from typing import Any, Self, SupportsIndex

from ka.custom_rules import RULE_ATTRIBUTE

_Make = Callable[[Any, Any], Any]


class FunctionWrapper:
    """An object that `make(function, options)` gave, and that a decorator may have put in the function's place."""

    __slots__ = ()

    def _recipe(self) -> tuple[_Make, Any, Any]:
        """`make`, `function` and `options`."""
        raise NotImplementedError

    @cached_property
    def _carrier(self: Any) -> Callable[[], Any]:
        """A real function that is found wherever `self` is, so that the pickler chooses between name and value."""
        parcel = _Parcel(self)

        def carrier() -> Any:
            return parcel

        carrier.__module__, carrier.__qualname__ = self.__module__, f"{self.__qualname__}._carrier"
        return carrier

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if _is_found_by_name(self):
            # Older protocols reach a dotted name through its parent, which would be `self` again.
            return (_unpack, (self._carrier,)) if int(protocol) >= 4 else str(self.__qualname__)
        make, function, options = self._recipe()
        return _rebuild, (make, picklable(function), options, *_belongings(function))

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def _is_found_by_name(named: Any) -> bool:
    holder = sys.modules.get(getattr(named, "__module__", ""))
    for name in getattr(named, "__qualname__", "").split("."):
        holder = getattr(holder, name, None)
    return holder is named


def picklable(function: Any) -> Any:
    return _ByValue(function) if isinstance(function, FunctionType) and not _is_found_by_name(function) else function


class _Parcel:
    """Arrives as a copy of `wrapper`, if it is pickled at all."""

    def __init__(self, wrapper: FunctionWrapper) -> None:
        self.wrapper = wrapper

    def __reduce__(self) -> tuple[Any, ...]:
        make, function, options = self.wrapper._recipe()
        return _rebuild, (make, function, options, *_belongings(function))


def _unpack(carrier: Callable[[], Any]) -> Any:
    carried = carrier()
    return carried.wrapper if isinstance(carried, _Parcel) else carried


def _belongings(function: Any) -> tuple[Any, ...]:
    """What no pickler sends along: source text, and the rules that a script has given to imported functions."""
    from ka.compiler.frontend import source

    scope = getattr(function, "__globals__", {})
    reached = source.functions_reached([function])
    # A helper may yet come as an argument, or as a method of one.
    others = source.functions_reached(list(scope.values())) if scope.get("__name__") == "__main__" else []
    own = [each for each in (*reached, *others) if each.__globals__ is scope or each.__module__ == "__main__"]
    rules = [
        (each, picklable(rule))
        for each in reached
        if getattr(rule := vars(each).get(RULE_ATTRIBUTE), "__module__", None) == "__main__" != each.__module__
        and _is_found_by_name(each)
    ]
    return source.definitions_of(own), rules, os.getpid()


def _rebuild(make: _Make, function: Any, options: Any, texts: Any, rules: Any, sender: int) -> Any:
    from ka.compiler.frontend import source

    source.receive(texts)
    for imported, rule in rules if sender != os.getpid() else ():
        setattr(imported, RULE_ATTRIBUTE, rule)
    return make(function, options)


class _ByValue:
    """Arrives as a copy of a function that has no name to be found by, whatever the pickler."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        from numba import cloudpickle

        classes: list[type] = []

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: Any) -> int | None:
                """The script's classes are left to the outer pickler: a second copy would fail `isinstance`."""
                if isinstance(value, type) and value.__module__ == "__main__" and _is_found_by_name(value):
                    classes.append(value)
                    return len(classes) - 1
                return None

        Pickler(stream := io.BytesIO()).dump(self.function)
        return _load, (stream.getvalue(), classes)


def _load(pickled: bytes, classes: list[type]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> type:
            return classes[position]

    return Unpickler(io.BytesIO(pickled)).load()

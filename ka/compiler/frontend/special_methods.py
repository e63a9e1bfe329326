"""What the user's own classes define, such as `__add__`."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from ka import reads
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.source import is_library
from ka.compiler.frontend.values import Number, class_of


def class_attribute(t: Trace, cls: type, name: str) -> Any:
    """A class's attribute, before it is bound."""
    return reads.in_class(cls, name) if is_library(cls.__module__) else t.guards.in_class(cls, name)


def is_users(found: Any) -> bool:
    """Whether it is a function of the user's own."""
    return isinstance(found, FunctionType) and not is_library(found.__module__) and not is_generated(found)


def is_generated(function: FunctionType) -> bool:
    """Whether `dataclasses` or `namedtuple` wrote it."""
    name = function.__code__.co_qualname
    return name.startswith("__create_fn__") or (name == "<lambda>" and function.__name__ == "__new__")


def special_method(t: Trace, value: Any, name: str) -> Callable[..., Any] | None:
    """The user's own definition of a method such as `__add__`."""
    if type(value) is Number and len(value.classes) > 1:
        if any(is_users(class_attribute(t, cls, name)) for cls in value.classes):
            t.refuse(f"the class of this number is chosen at run time, and may define {name}. Convert it first.")
        return None
    cls = class_of(value)
    if cls is tuple or is_library(cls.__module__):
        return None
    found = t.guards.in_class(cls, name)
    return found if is_users(found) else None


def call_special(t: Trace, value: Any, name: str, *args: Any) -> Any:
    """NotImplemented if the method is absent."""
    method = special_method(t, value, name)
    return t.call(method, [value, *args]) if method else NotImplemented

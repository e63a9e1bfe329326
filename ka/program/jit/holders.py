"""Reads and changes the objects that hold others, without running any of the user's code.

Unlike a tree's structures, these include functions, cells and sets, and an instance's dict is a holder of its own.
"""

from __future__ import annotations

import gc
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from types import CellType, FunctionType, MappingProxyType, MethodType
from typing import Any, TypeAlias

import numpy as np

from ka import references, trees
from ka.custom_rules import detour_of
from ka.launch.arguments import AnnotationBase
from ka.program.names import is_users
from ka.reads import MISSING
from ka.wrappers import Offset, Static

ITEM, ATTRIBUTE = "item", "attribute"
Key: TypeAlias = tuple[str, Any]
Members: TypeAlias = dict[Key, Any]
OWN_DICT: Key = ATTRIBUTE, "__dict__"
TARGET: Key = ATTRIBUTE, "<target>"

_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    CellType: ("cell_contents",),
    FunctionType: ("__defaults__", "__kwdefaults__", "__closure__", "__dict__"),
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
class_of: Callable[[Any], Any] = type  # which type checkers then take to be hashable
_IMMUTABLE = (tuple, frozenset, MethodType, partial, property, staticmethod, classmethod)
_WEAK_CONTAINERS = (weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))


class Variable:
    """A name in a module or class. Its one member is `value`, which is MISSING while the name is unbound."""

    __slots__ = ("name", "owner", "scope")

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.scope: Mapping[str, Any] = owner if isinstance(owner, dict) else vars(owner)

    @property
    def value(self) -> Any:
        return self.scope.get(self.name, MISSING)

    @value.setter
    def value(self, value: Any) -> None:
        owner, name = self.owner, self.name
        if isinstance(owner, dict):
            put(owner, (ITEM, name), value)
        elif value is MISSING:
            type.__delattr__(owner, name)
        else:
            type.__setattr__(owner, name, value)


@lru_cache(maxsize=1024)
def container_base(cls: type) -> Any:
    """The built-in class whose methods reach its items, or None."""
    return next(
        (base for base in (OrderedDict, dict, list, tuple, deque, set, frozenset) if issubclass(cls, base)), None
    )


@lru_cache(maxsize=1024)
def attribute_names(cls: type) -> tuple[str, ...]:
    if cls is Variable:
        return ("value",)
    if cls in _ATTRIBUTES:
        return _ATTRIBUTES[cls]
    return (
        *trees.slots(cls),
        *["maxlen"] * issubclass(cls, deque),
        *["default_factory"] * issubclass(cls, defaultdict),
        *["__dict__"] * bool(cls.__dictoffset__),
    )


def is_holder(value: Any) -> bool:
    cls = type(value)
    if cls is FunctionType:  # a library's function leads to the user's only if it wraps one
        return is_users(value.__globals__) or "__wrapped__" in vars(value)
    if cls in _ATTRIBUTES or cls in (tuple, list, dict, Offset, Static, *_WEAK_CONTAINERS):
        return True
    if issubclass(cls, deque | set | frozenset):
        return not issubclass(cls, Enum)
    if trees.is_structure(cls):
        return trees.members(value) is not None
    return issubclass(cls, AnnotationBase)


def target_of(value: Any) -> Any:
    """The holder behind a weak reference or a dict's view, or those in an array of objects. Otherwise None."""
    cls, target = type(value), references.referent(value)
    if issubclass(cls, weakref.ref):
        target = (weakref.WeakMethod if issubclass(cls, weakref.WeakMethod) else weakref.ref).__call__(value)
    elif issubclass(cls, _VIEWS):
        target = gc.get_referents(value)[0]
    elif cls is np.ndarray and references.may_refer(value):
        target = tuple(filter(is_holder, value.flat))
    return target if target is not value and is_holder(target) else None


def is_immutable(value: Any) -> bool:
    return issubclass(type(value), _IMMUTABLE)


def code_of(function: FunctionType) -> Any:
    """As it was written, whether or not its calls are being diverted to a custom rule."""
    return (detour_of(function) or function).__code__


def attribute(holder: Any, name: str) -> Any:
    try:
        return object.__getattribute__(holder, name)
    except (AttributeError, ValueError):  # the latter from an empty cell
        return MISSING


def members(holder: Any) -> Members:
    cls: type = type(holder)
    found: Members = {}
    if base := container_base(cls):
        items = base.items(holder) if issubclass(base, dict) else enumerate(base.__iter__(holder))
        found = {(ITEM, key): value for key, value in items}
    for name in attribute_names(cls):
        found[ATTRIBUTE, name] = attribute(holder, name)
    return found


def put(holder: Any, key: Key, value: Any) -> None:
    """MISSING deletes the member."""
    kind, name = key
    if kind == ITEM:
        base = container_base(class_of(holder))
        base.__delitem__(holder, name) if value is MISSING else base.__setitem__(holder, name, value)
    elif value is not MISSING or type(holder) is Variable:
        object.__setattr__(holder, name, value)
    else:
        with suppress(AttributeError):
            object.__delattr__(holder, name)


def refill(holder: Any, items: Iterable[Any]) -> None:
    """Replace all the items. Those of a dict are pairs."""
    base = container_base(class_of(holder))
    base.clear(holder)
    if issubclass(base, dict):
        for key, value in items:
            base.__setitem__(holder, key, value)
    else:
        (base.update if base is set else base.extend)(holder, items)


def add_members(holder: Any, added: Members) -> None:
    base = container_base(class_of(holder))
    for key, value in added.items():
        if key[0] == ITEM and not issubclass(base, dict):
            (base.add if base is set else base.append)(holder, value)
        else:
            put(holder, key, value)


def blank(cls: type, maxlen: int | None = None) -> Any:
    """A mutable holder with no members."""
    holder = trees.native_base(cls).__new__(cls)  # type: ignore[call-overload]
    if maxlen is not None:
        deque.__init__(holder, (), maxlen)
    return holder


def made(cls: Any, *values: Any) -> Any:
    """An immutable holder, from the values of its `members`."""
    if issubclass(cls, partial):
        function: Any = cls(values[0])
        function.__setstate__((*values, None))  # which shares the dict of keywords
        return function
    if not (base := container_base(cls)):
        return cls(*values)
    items = values[: len(values) - len(attribute_names(cls))]
    holder = base.__new__(cls, items) if trees.native_base(cls) is base else cls(items)
    for name, value in zip(attribute_names(cls), values[len(items) :]):
        put(holder, (ATTRIBUTE, name), value)
    return holder


def function_like(code: Any, scope: Any, defaults: Any, keywords: Any, closure: Any, own: Any) -> FunctionType:
    function = FunctionType(code, scope, None, defaults, closure)
    function.__kwdefaults__, function.__dict__ = keywords, own
    return function


def converted(value: Any, convert: Callable[[Any], Any]) -> Any:
    """`convert(value)`, which is applied within immutable holders too."""
    if (other := convert(value)) is not value or not is_immutable(value) or not is_holder(value):
        return other
    old = list(members(value).values())
    new = [converted(member, convert) for member in old]
    return value if all(a is b for a, b in zip(old, new)) else made(type(value), *new)


def restore(holder: Any, earlier: Members) -> None:
    """Give it the members that it had."""
    now = members(holder)
    if list(now) == list(earlier) and all(now[key] is value for key, value in earlier.items()):
        return
    if base := container_base(class_of(holder)):
        items = {name: value for (kind, name), value in earlier.items() if kind == ITEM}
        refill(holder, items.items() if issubclass(base, dict) else items.values())
    for key, value in earlier.items():
        if key[0] == ATTRIBUTE and now[key] is not value:
            put(holder, key, value)


class BoundMethod(partial):  # type: ignore[type-arg]
    """A jitted method of an instance. Python's own bound methods would not give that instance to `inspect`."""

    __slots__ = ()

    __self__ = property(lambda self: self.args[0])
    __func__ = property(lambda self: self.func)

    def inspect(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__.inspect(self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)

    def __eq__(self, other: object) -> bool:
        return type(other) is BoundMethod and self.func is other.func and self.__self__ is other.__self__

    def __hash__(self) -> int:
        return hash((self.func, id(self.__self__)))


_ATTRIBUTES[BoundMethod] = _ATTRIBUTES[partial]

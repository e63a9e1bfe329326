"""The leaves that may refer back to the structure that holds them, such as closures, weak references and sets."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

_CLASSES = frozenset({FunctionType, partial, set, frozenset, weakref.ref, *weakref.ProxyTypes})


def may_refer(value: Any) -> bool:
    return type(value) in _CLASSES or (type(value) is np.ndarray and value.dtype.kind == "O")


def by_identity(keys: Iterable[Any]) -> list[Any]:
    """Those that are hashed by their address, so that a copy can be a key before it has its members."""
    return [key for key in keys if getattr(type(key), "__hash__", None) is object.__hash__]


def referent(value: Any) -> Any:
    """What a live weak proxy stands for, or else `value`."""
    if type(value) in weakref.ProxyTypes:
        with suppress(ReferenceError, AttributeError):
            return value.__init__.__self__
    return value


def redirected(value: Any, replace: Callable[[Any], Any], enclosing: tuple[int, ...] = ()) -> Any:
    """`value` with `replace` applied to each object that it refers to. It is itself if that changes none."""
    cls = type(value)
    if id(value) in enclosing:
        return value
    if (parts := _parts(value)) is None:
        return replace(value)
    others = [redirected(part, replace, (*enclosing, id(value))) for part in parts]
    if all(other is part for other, part in zip(others, parts)):
        return value
    if cls is FunctionType:
        made: Any = FunctionType(value.__code__, value.__globals__, value.__name__, others[0], others[1])
        made.__kwdefaults__ = value.__kwdefaults__ and dict(zip(value.__kwdefaults__, others[2:]))
    elif cls is partial:
        made = partial(others[0], *others[1], **dict(zip(value.keywords, others[2:])))
    elif cls is np.ndarray:
        return np.fromiter(others, object).reshape(value.shape)
    elif cls in (set, frozenset):
        return value.difference(parts).union(others)
    else:
        return tuple(others) if cls is tuple else (weakref.proxy if cls in weakref.ProxyTypes else cls)(*others)
    vars(made).update(vars(value))
    return made


def _parts(value: Any) -> tuple[Any, ...] | None:
    cls = type(value)
    if cls is FunctionType:
        return value.__defaults__, value.__closure__, *(value.__kwdefaults__ or {}).values()
    if cls is partial:
        return value.func, value.args, *value.keywords.values()
    if cls is MethodType:
        return value.__func__, value.__self__
    if cls in (set, frozenset):
        return tuple(by_identity(value))
    if cls is CellType:
        with suppress(ValueError):
            return (value.cell_contents,)
    if cls is np.ndarray and may_refer(value):
        return tuple(value.flat)
    if cls in _CLASSES:
        return (value() if cls is weakref.ref else referent(value),)
    return value if cls is tuple else None


def referents(value: Any) -> list[Any]:
    """The objects that `redirected` would offer to replace."""
    found: list[Any] = []

    def note(part: Any) -> Any:
        found.append(part)
        return part

    if may_refer(value):
        redirected(value, note)
    return found

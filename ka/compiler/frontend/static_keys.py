"""Keys for compile-time arguments: equal only for values that compile alike."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from ka.reads import Pinned
from ka.tracked import tied

_BY_VALUE = frozenset({type(None), bool, int, str, bytes})


def static_key(value: Any) -> Hashable:
    """Functions go by code, closure values and defaults, so a lambda that is made again compiles nothing."""
    key: Hashable = _key(value, ())
    return key


def _key(value: Any, enclosing: tuple[int, ...]) -> Any:
    value = tied(value)
    cls = type(value)
    if cls in _BY_VALUE or isinstance(value, np.dtype):
        return cls, value
    if cls in (float, complex, range):
        return cls, repr(value)
    if isinstance(value, np.generic):
        return cls, value.tobytes()
    if id(value) in enclosing:
        return enclosing.index(id(value))
    parts = _parts(value)
    if parts is None:
        return Pinned(value)
    enclosing += (id(value),)
    keys = tuple([_key(part, enclosing) for part in parts])
    if cls is FunctionType:
        return Pinned(value.__code__), Pinned(value.__globals__), keys
    return cls, keys


def _parts(value: Any) -> tuple[Any, ...] | None:
    """All that a value is made of, or None if only its identity tells."""
    cls = type(value)
    if cls is FunctionType:
        return value.__defaults__, value.__kwdefaults__, value.__dict__ or None, *(value.__closure__ or ())
    if cls is CellType:
        try:
            return (value.cell_contents,)
        except ValueError:
            return ()
    if cls is MethodType:
        return value.__func__, value.__self__
    if cls is partial:
        return value.func, value.args, value.keywords
    if cls is dict:
        return tuple(value.items())
    if cls in (list, frozenset) or (isinstance(value, tuple) and not getattr(value, "__dict__", None)):
        return tuple(value)
    if hasattr(cls, "__dataclass_params__") and cls.__dataclass_params__.frozen:
        fields = [getattr(value, name, None) for name in cls.__dataclass_fields__]
        return *fields, getattr(value, "__dict__", None)
    return None

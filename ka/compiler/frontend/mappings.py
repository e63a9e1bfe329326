"""Dicts: those that a kernel makes, those among its arguments, and those that it captures."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ka.compiler.frontend import arguments
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.values import Instance, LazyObject, is_constant
from ka.reads import MISSING


def is_mapping(value: Any) -> bool:
    return issubclass(value.cls, dict) if isinstance(value, Instance) else isinstance(value, Mapping)


def entries(t: Trace, value: Any) -> dict[Any, Any]:
    if not is_mapping(value):
        t.refuse(f"a dict is needed here, not {describe(value)}.")
    return value.fields if isinstance(value, Instance) else dict(t.guards.contents(value))


def dict_key(t: Trace, key: Any) -> Any:
    t.prefer_constant(key)
    if not is_constant(key) or getattr(key, "__hash__", None) is None:
        t.refuse(f"a key must be a compile-time constant, and this is {describe(key)}. Use a tuple or an array.")
    return key


def entry(t: Trace, mapping: Any, key: Any) -> Any:
    """A dict's value, or MISSING."""
    key = dict_key(t, key)
    if isinstance(mapping, LazyObject):
        return arguments.entry(t, mapping, key)
    return t.guards.item(mapping, key) if type(mapping) is dict else entries(t, mapping).get(key, MISSING)

"""Calls of pure library functions on compile-time values, which Python makes while the kernel compiles."""

from __future__ import annotations

from collections.abc import Iterator
from enum import EnumMeta
from itertools import islice
from types import BuiltinMethodType, ModuleType
from typing import Any

import numpy as np

from ka.compiler.frontend import arrays, mappings, sequences
from ka.compiler.frontend.array_elements import require_small
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.diagnostics import describe, name_of
from ka.compiler.frontend.mappings import is_mapping
from ka.compiler.frontend.source import without_warnings
from ka.compiler.frontend.values import IndexedIterator, Instance, List, is_constant
from ka.dtypes import finfo, result_type

_PURE_MODULES = ("numpy", "ml_dtypes", "math", "cmath", "operator", "itertools", "fractions", "statistics")
_PURE_BUILTINS = ("bin", "chr", "frozenset", "hex", "issubclass", "oct", "ord", "set", "slice")
_IMPURE_NUMPY = ("load", "save", "from", "set", "gen", "memmap", "empty", "copyto", "put", "place", "fill")
_IMMUTABLE = (str, bytes, int, float, complex, tuple, range, frozenset, np.generic, np.dtype)


class NotConstant(Exception):
    pass


def to_python(t: Trace, value: Any) -> Any:
    """The Python object that a compile-time value stands for."""
    if isinstance(value, np.ndarray):
        value = arrays.captured(t, value, "this array")
    if isinstance(value, View):
        if (array := arrays.as_constant(value)) is None:
            raise NotConstant
        if isinstance(array, np.ndarray):
            array.setflags(write=False)  # it is a copy, so a write to it would be lost
        return array
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [to_python(t, member) for member in value])
    if isinstance(value, List | list | IndexedIterator):
        return [to_python(t, member) for member in sequences.members(t, value)]
    if is_mapping(value):
        return {key: to_python(t, member) for key, member in mappings.entries(t, value).items()}
    if not is_constant(value):
        t.prefer_constant(value)
        raise NotConstant
    return t.guards.whole(value)


def is_known(value: Any) -> bool:
    """Whether `to_python` would succeed, without using anything up."""
    if isinstance(value, View):
        return arrays.as_constant(value) is not None
    if isinstance(value, tuple | List):
        return all(map(is_known, value.members if isinstance(value, List) else value))
    return is_constant(value)


def _from_python(t: Trace, value: Any, name: str, given: list[Any]) -> Any:
    if isinstance(value, np.ndarray):
        if not value.ndim:
            return value[()]
        if t.hints.pinned:  # its size may follow from an argument, as no table's does
            require_small(t, value.shape, f"the result of {name}")
        is_view = any(np.may_share_memory(value, other) for other in given if isinstance(other, np.ndarray))
        return (arrays.table if is_view else arrays.made_table)(t, value, f"the result of {name}")
    if isinstance(value, Iterator):
        return sequences.of_members(t, list(islice(value, sequences.MAX_UNROLLED + 1)))
    if isinstance(value, list):
        return List([_from_python(t, member, name, given) for member in value], t.block)
    if type(value) is tuple:
        return tuple([_from_python(t, member, name, given) for member in value])
    return Instance(dict, value, t.block) if isinstance(value, dict) else value


def _is_pure(function: Any) -> bool:
    if isinstance(function, EnumMeta | np.ufunc) or function in (finfo, result_type):
        return True
    if isinstance(function, BuiltinMethodType) and not isinstance(function.__self__, ModuleType | None):
        return isinstance(function.__self__, _IMMUTABLE) and is_constant(function.__self__)
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if module.startswith("numpy") and ("random" in module or name.startswith(_IMPURE_NUMPY)):
        return False
    return module.lstrip("_").partition(".")[0] in _PURE_MODULES or (module == "builtins" and name in _PURE_BUILTINS)


def call(t: Trace, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
    name = name_of(function)
    if not _is_pure(function):
        owner = type(getattr(function, "__self__", None)).__module__
        if "random" in f"{owner} {getattr(function, '__module__', '')}":
            t.refuse(f"{name} cannot run in a kernel. Use ka.random_uniform, ka.random_normal or ka.random_bits.")
        remedy = "Call it on the host, and pass the result as an argument."
        t.refuse(f"{name} cannot be called in a kernel. {remedy}")
    try:
        plain_args = [to_python(t, arg) for arg in args]
        plain_keywords = {keyword: to_python(t, value) for keyword, value in keywords.items()}
    except NotConstant:
        given = " and ".join(describe(arg) for arg in args if not is_known(arg)) or "a run-time keyword"
        t.refuse(
            f"{name} works in a kernel only on compile-time constants, and this gives it {given}. Write it with "
            "loops, or with the functions that the language reference lists."
        )
    try:
        with np.errstate(all="ignore"), without_warnings():
            result = function(*plain_args, **plain_keywords)
    except Exception as error:
        if "read-only" in str(error):
            t.refuse(f"{name} cannot write to its argument in a kernel. Assign its result instead.")
        t.refuse(f"{name} raised {type(error).__name__}: {error}")
    return _from_python(t, result, name, [*plain_args, *plain_keywords.values()])

"""Calls: finding what a callable means."""

from __future__ import annotations

from enum import EnumMeta
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from ka.bases import KernelBase
from ka.compiler.frontend import constant_calls, inlining, records, registry, source
from ka.compiler.frontend.branches import each_option
from ka.compiler.frontend.context import Ending, Trace
from ka.compiler.frontend.conversions import present
from ka.compiler.frontend.diagnostics import describe, name_of
from ka.compiler.frontend.registry import hidden_modules, run_handler
from ka.compiler.frontend.special_methods import special_method
from ka.compiler.frontend.values import Abstract, Choice, Function, Partial, class_of
from ka.reads import MISSING

_VARIADIC = 0x04


def call(
    t: Trace, function: Any, args: list[Any], keywords: dict[str, Any] | None = None, ending: Ending | None = None
) -> Any:
    keywords = keywords or {}
    function = present(t, function)
    if isinstance(function, MethodType):
        function = Partial(function.__func__, (function.__self__,))
    elif isinstance(function, partial):
        function = Partial(function.func, function.args, dict(t.guards.contents(function.keywords)))
    if isinstance(function, Function):
        return function.call(t, args, keywords, ending)
    if isinstance(function, Choice):
        return each_option(t, function, lambda option: call(t, option, args, keywords, ending))
    if args and source.is_single_dispatch(function):
        if isinstance(args[0], Choice):
            return each_option(t, args[0], lambda first: call(t, function, [first, *args[1:]], keywords, ending))
        t.guards.contents(function.registry)
        return call(t, function.dispatch(class_of(args[0])), args, keywords, ending)
    if isinstance(function, FunctionType):  # one of ka.array's element-wise functions means NumPy's
        function = function.__dict__.get("_ka_for_numbers", function)
    if plain := python_function(function):
        for decorator in registry.decorators:
            if (result := decorator(t, function, plain, args, keywords)) is not MISSING:
                return result
        return inlining.inline(t, plain, args, keywords, ending)
    if not isinstance(function, Abstract) and (handler := registry.handler_of(function)):
        return run_handler(t, handler, name_of(function), args, keywords)
    if isinstance(function, type) and not (source.is_library(function.__module__) or isinstance(function, EnumMeta)):
        return records.construct(t, function, args, keywords)
    if method := special_method(t, function, "__call__"):
        return call(t, method, [function, *args], keywords, ending)
    if isinstance(function, Abstract) or not callable(function):
        t.refuse(f"{describe(function)} cannot be called.")
    return constant_calls.call(t, function, args, keywords)


def python_function(function: Any) -> FunctionType | None:
    """The function to compile for a plain one, a kernel, or one under numba.njit or functools.cache."""
    while not isinstance(function, FunctionType):
        is_wrapper = isinstance(function, KernelBase) or source.is_library(type(function).__module__)
        if isinstance(function, Abstract | type) or not is_wrapper:
            return None
        function = getattr(function, "py_func", None) or getattr(function, "__wrapped__", None)
        if function is None:
            return None
    module = function.__globals__.get("__name__", "")
    return function if module in hidden_modules or not source.is_library(module) else None


def arity(function: Any) -> int | None:
    """The number of arguments, if a function or record takes just one number of them."""
    if isinstance(function, type):
        if hasattr(function, "_fields"):
            return None if getattr(function, "_field_defaults", None) else len(function._fields)
        function = Partial(function.__init__, (None,))  # type: ignore[misc]
    if isinstance(function, Partial):
        whole = None if function.keywords else arity(function.function)
        return whole and whole - len(function.args)
    plain = python_function(function)
    if plain is None or plain.__defaults__ or plain.__code__.co_flags & _VARIADIC:
        return None
    return plain.__code__.co_argcount

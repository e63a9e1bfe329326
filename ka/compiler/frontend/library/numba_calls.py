"""Numba's scalar types, and the conversions that a signature given to `numba.njit` asks for."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import numpy as np

from ka.compiler.frontend import inlining, kinds, registry
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.context import Keywords, Trace
from ka.compiler.frontend.conversions import convert, numeric
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.registry import Handler
from ka.compiler.frontend.values import kind_of
from ka.reads import MISSING


def scalar_kind(numba_type: Any) -> Kind | None:
    """The kind that a type such as `numba.float32` names."""
    cls = type(numba_type)
    if cls.__module__.startswith("numba.") and cls.__name__ in ("Boolean", "Integer", "Float", "Complex"):
        return kinds.of_dtype(np.dtype(numba_type.name))
    return None


def fixed_signatures(function: Any) -> list[Any]:
    """Those that the decorator was given. Without any, the function means what it does in Python."""
    is_fixed = type(function).__module__.startswith("numba.") and getattr(function, "_can_compile", True) is False
    return list(function.nopython_signatures) if is_fixed else []


def choose(signatures: list[Any], given: list[np.dtype[Any] | None]) -> Any:
    """The first signature that needs the fewest lossy conversions, and then the fewest of any kind."""

    def cost(signature: Any) -> tuple[int, int]:
        wanted = [scalar_kind(getattr(declared, "dtype", declared)) for declared in signature.args]
        pairs = [(own, kind.dtype) for own, kind in zip(given, wanted) if kind and own is not None]
        return sum(not np.can_cast(*pair) for pair in pairs), sum(own != other for own, other in pairs)

    return min(signatures, key=cost)


def _call_converting(t: Trace, function: Any, plain: FunctionType, args: list[Any], keywords: Keywords) -> Any:
    if plain is function or not (signatures := fixed_signatures(function)):
        return MISSING
    bound, code = inlining.bind_function(t, plain, args, keywords), plain.__code__
    args = [bound[name] for name in code.co_varnames[: code.co_argcount]]
    given = [arg.kind if isinstance(arg, View) else kind_of(arg) for arg in args]
    signature = choose(signatures, [kind.dtype if kind else None for kind in given])
    converted = [_converted(t, arg, declared) for arg, declared in zip(args, signature.args)]
    return _converted(t, t.inline(plain, converted + args[len(converted) :], {}), signature.return_type)


def _converted(t: Trace, value: Any, declared: Any) -> Any:
    if isinstance(value, tuple) and hasattr(declared, "types"):
        return tuple.__new__(type(value), [_converted(t, *pair) for pair in zip(value, declared.types)])
    kind = scalar_kind(declared)
    return convert(t, numeric(t, value)[0], kind) if kind else value


def _conversion(function: Any) -> Handler | None:
    kind = scalar_kind(function)
    return registry.handler_of(kind.dtype.type) if kind else None


registry.families.append(_conversion)
registry.decorators.append(_call_converting)

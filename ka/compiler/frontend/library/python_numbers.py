"""Python's built-in functions of numbers, and the `operator` module."""

from __future__ import annotations

from typing import Any

import numpy as np

from ka.compiler.frontend import arithmetic, kinds, operators, registry, small_arrays, subscripts
from ka.compiler.frontend.branches import each_option
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import convert, index_value, numeric, parts_as, present
from ka.compiler.frontend.registry import Handler, from_library, run_handler
from ka.compiler.frontend.special_methods import call_special, special_method
from ka.compiler.frontend.values import Choice, integer, is_constant, kind_of, number


def overridable(name: str, default: Handler) -> Handler:
    """A function that defers to a record's own `__name__` method."""

    def call(t: Trace, *args: Any, **keywords: Any) -> Any:
        if args and isinstance(first := present(t, args[0]), Choice):
            return each_option(t, first, lambda option: call(t, option, *args[1:], **keywords))
        if args and special_method(t, first, f"__{name}__"):
            return call_special(t, first, f"__{name}__", *args[1:])
        return run_handler(t, default, name, [first, *args[1:]] if args else [], keywords)

    return call


def _parsed(t: Trace, cls: Any, *args: Any) -> Any:
    try:
        return cls(*args)
    except (ValueError, TypeError) as error:
        t.refuse(f"{cls.__name__}() raised {type(error).__name__}: {error}")


def _int(t: Trace, value: Any = 0, *base: Any) -> Any:
    return _parsed(t, int, value, *base) if isinstance(value, str) else arithmetic.to_int(t, "trunc", value)


def _float(t: Trace, value: Any = 0.0) -> Any:
    if is_constant(value) and not kind_of(value):
        return _parsed(t, float, value)
    return convert(t, numeric(t, value)[0], kinds.WEAK_FLOAT)


def _complex(t: Trace, real: Any = 0, imag: Any = None) -> Any:
    if isinstance(real, str):
        return _parsed(t, complex, real)
    if imag is None:
        return convert(t, numeric(t, real)[0], kinds.WEAK_COMPLEX)
    return number(kinds.WEAK_COMPLEX, *[parts_as(t, numeric(t, x)[0], kinds.WEAK_FLOAT)[0] for x in (real, imag)])


def _round(t: Trace, number: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return arithmetic.to_int(t, "rint", number)
    value, digits = numeric(t, number)[0], integer(index_value(t, ndigits, "the number of digits"))
    return round(value, digits) if is_constant((value, digits)) else from_library(t, "round_to", value, digits)


def _pow(t: Trace, base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return operators.binary(t, "pow", base, exp)
    if is_constant((base, exp, mod)):
        return _parsed(t, pow, base, exp, mod)
    return from_library(t, "modular_power", *[integer(index_value(t, x, "this")) for x in (base, exp, mod)])


def _abs(t: Trace, x: Any) -> Any:
    if small_arrays.is_array(x):
        return t.call(np.absolute, [x])
    return arithmetic.unary(t, "abs", numeric(t, x, "the argument of abs")[0])


_BUILTINS: dict[str, Handler] = {
    "abs": overridable("abs", _abs),
    "bool": lambda t, value=False: operators.to_bool(t, value),
    "complex": overridable("complex", _complex),
    "divmod": lambda t, a, b: (operators.binary(t, "floordiv", a, b), operators.binary(t, "mod", a, b)),
    "float": overridable("float", _float),
    "int": overridable("int", _int),
    "pow": _pow,
    "round": overridable("round", _round),
}
_OPERATORS: dict[str, Handler] = {
    **{name: lambda t, a, b, name=name: operators.binary(t, name, a, b) for name in operators.BINARY},
    **{name: lambda t, a, b, name=name: operators.compare(t, name, a, b) for name in operators.COMPARISONS},
    **{name: lambda t, a, name=name: operators.unary(t, name, a) for name in operators.UNARY},
    "abs": _BUILTINS["abs"],
    "not_": lambda t, a: operators.compare(t, "eq", operators.to_bool(t, a), False),
    "index": lambda t, a: integer(index_value(t, a)),
    "getitem": subscripts.get,
    "setitem": subscripts.put,
}
registry.register("builtins", _BUILTINS)
registry.register("operator", _OPERATORS | {"and_": _OPERATORS["and"], "or_": _OPERATORS["or"]})

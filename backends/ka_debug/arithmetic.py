"""The kernel language's operators and conversions, on Python numbers (weak) and NumPy scalars (strong).

Everything here runs with NumPy's floating-point errors ignored.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ka.dtypes import BFloat16, result_type
from ka.errors import Error, KernelAssertionError, KernelZeroDivisionError
from ka.ir import I64
from ka_debug.pure_ops import converted

WEAK: dict[type, Any] = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}

# By the name of the class in `ast`: the operator, and the stem of its special methods.
OPERATORS: dict[str, tuple[Callable[..., Any], str]] = {
    name: (getattr(operator, f"__{stem}__"), stem)
    for name, stem in {
        "Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv", "Mod": "mod",
        "Pow": "pow", "LShift": "lshift", "RShift": "rshift", "BitAnd": "and", "BitOr": "or", "BitXor": "xor",
        "MatMult": "matmul", "USub": "neg", "UAdd": "pos", "Invert": "invert",
    }.items()
}  # fmt: skip
_NEED_HIGH_BITS = ("FloorDiv", "Mod", "Pow", "LShift", "RShift")
_UNBOUNDED = ("Pow", "LShift", "RShift")  # Python would raise, change type or fill the memory


class Fault(Exception):
    """An item's error, before the item and the line are added to its text."""

    def __init__(self, kind: type[Error], text: str) -> None:
        self.kind, self.text = kind, text


def is_number(x: Any) -> bool:
    return type(x) in WEAK or isinstance(x, np.generic)


def is_whole(x: Any) -> bool:
    return isinstance(x, int | np.integer | np.bool_)


def _fits(x: Any) -> bool:
    """False for an integer that only a compile-time constant can hold."""
    return type(x) is not int or -(2**63) <= x < 2**63


def wrapped(x: Any) -> Any:
    return x if _fits(x) else I64.wrap(x)


def strong(x: Any) -> Any:
    return WEAK[type(x)](x) if type(x) in WEAK else x


def convert(x: Any, dtype: np.dtype[Any]) -> Any:
    """As a store or `np.float32(x)` converts."""
    if type(x) is dtype.type:
        return x
    if not _fits(x):
        x = np.uint64(x % 2**64) if dtype.kind in "iu" else float(x)
    return converted(strong(x) if is_number(x) else np.asarray(x)[()], dtype)


def promote(values: Sequence[Any]) -> list[Any]:
    """The values in the one type that NumPy 2 gives them together, weak if all are."""
    kinds = {type(value) for value in values}
    if len(kinds) == 1:
        return list(values)
    dtype = result_type(*values)
    results = [convert(value, dtype) for value in values]
    return [result.item() for result in results] if kinds <= WEAK.keys() else results


def binary(name: str, a: Any, b: Any, exact: bool = False) -> Any:
    """`exact` says that both are compile-time constants, whose integers do not wrap."""
    function = OPERATORS[name][0]
    whole, weak = is_whole(a) and is_whole(b), type(a) in WEAK and type(b) in WEAK
    if whole and not weak and name != "Div":
        if name in _NEED_HIGH_BITS and int in (type(a), type(b)):
            return _with_python_int(name, a, b)
        a, b = promote((a, b))  # wraps a Python int, and makes floats of a uint64 and a signed integer
        whole = is_whole(a)
    if whole:
        _check_integers(name, a, b, weak)
    if weak:
        if whole and (exact or not (_fits(a) and _fits(b)) or (name == "Pow" and b < 0)):
            return function(a, b)
        if name not in _UNBOUNDED:
            with suppress(ZeroDivisionError):
                return wrapped(function(a, b))
        a, b = promote([int(x) if type(x) is bool else x for x in (a, b)])
        return function(strong(a), strong(b)).item()
    if type(a) is complex or isinstance(a, BFloat16) or isinstance(b, BFloat16):
        a, b = promote((a, b))  # else Python would take a float64 for its own float, or ml_dtypes might widen
    return function(a, b)


def _with_python_int(name: str, a: Any, b: Any) -> Any:
    """A NumPy integer with a Python int that may not fit its type: only the result wraps."""
    dtype = result_type(a, b)
    if name == "Pow":
        _check_integers(name, a, b, weak=False)
        return convert(pow(int(a), int(b), 2**64), dtype)
    if dtype == np.uint64 and min(int(a), int(b)) < 0:
        raise Fault(KernelAssertionError, "a negative int does not fit uint64")
    wide = dtype if dtype == np.uint64 else I64.dtype
    return convert(binary(name, convert(a, wide), convert(b, wide)), dtype)


def _check_integers(name: str, a: Any, b: Any, weak: bool) -> None:
    divides = name in ("FloorDiv", "Mod") or (weak and name == "Div")
    inverts = name == "Pow" and b < 0
    if (divides and not b) or (inverts and weak and not a):
        raise Fault(KernelZeroDivisionError, "integer division or modulo by zero")
    if inverts and not weak:
        raise Fault(KernelAssertionError, "an integer is raised to a negative integer power. Make the base a float")
    if weak and name in ("LShift", "RShift") and b < 0:
        raise Fault(KernelAssertionError, "a shift count is negative")


def unary(name: str, x: Any) -> Any:
    result = OPERATORS[name][0](x)
    return wrapped(result) if _fits(x) else result

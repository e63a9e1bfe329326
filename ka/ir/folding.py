"""Values of pure ops on constants, and identities that hold for every operand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ka.ir.nodes import Const, Value, const
from ka.ir.ops import ELEMENTWISE, MARKERS
from ka.ir.types import BOOL, Type


def evaluate(name: str, args: Sequence[Const], result: Type) -> Const:
    """The value of a pure op other than an id."""
    first = args[0]
    if name == "cast":
        return const(_converted(first, result), result)
    if name == "bitcast":
        return const(first.type.dtype.type(first.value).view(result.dtype), result)
    if name == "select":
        return args[1] if first.value else args[2]
    if name == "bounds":
        return const(all(0 <= index.value < size.value for index, size in zip(args[::2], args[1::2])), BOOL)
    if name in MARKERS:
        return first
    with np.errstate(all="ignore"):
        return const(ELEMENTWISE[name].value(*[arg.type.dtype.type(arg.value) for arg in args]), result)


def _converted(source: Const, result: Type) -> Any:
    if source.type.is_float and result.is_integer:
        limits = np.iinfo(result.dtype)
        return 0 if math.isnan(source.value) else int(min(max(source.value, limits.min), limits.max))
    return source.type.dtype.type(source.value) if result.is_float else source.value


def neutral(kind: str, type: Type) -> Const:
    """What changes nothing in a reduction by "add", "or", "min" or "max"."""
    if kind not in ("min", "max"):
        return const(-0.0 if type.is_float else 0, type)
    if type.is_integer:
        limits = np.iinfo(type.dtype)
        return const(limits.max if kind == "min" else limits.min, type)
    return const(kind == "min", BOOL) if type is BOOL else const(math.inf if kind == "min" else -math.inf, type)


def identity(name: str, args: Sequence[Value], result: Type) -> Value | None:
    """An existing value or a constant that equals the op exactly. A commuting op has its constant last."""
    if name == "select":
        condition, a, b = args
        if isinstance(condition, Const):
            return a if condition.value else b
        if a is b:
            return a
        return condition if result is BOOL and (a, b) == (const(True, BOOL), const(False, BOOL)) else None
    if name in ("not", "neg"):
        inner = args[0].op
        return inner.args[0] if inner and inner.name == name else None
    if name in ("cast", "bitcast"):
        return args[0] if args[0].type is result else None
    if len(args) != 2 or name not in ELEMENTWISE:
        return None
    a, b = args
    if isinstance(b, Const):
        return _with_constant(name, a, b)
    if a is b and name in ("and", "or"):
        return a
    if a is b and not a.type.is_float and name in _WITH_ITSELF:
        return const(_WITH_ITSELF[name], result)
    return None


_WITH_ITSELF = {"sub": 0, "xor": 0, "eq": 1, "le": 1, "ne": 0, "lt": 0}


def _with_constant(name: str, a: Value, b: Const) -> Value | None:
    number = b.value
    if number == 1 and name in ("mul", "mul_zero", "div", "floordiv", "pow"):
        return a
    if b.type.is_float:
        if number == 0 and name == "mul_zero":
            return b
        # x + 0.0 is not x when x is -0.0
        neutral = name == ("add" if math.copysign(1, number) < 0 else "sub")
        return a if number == 0 and neutral else None
    if number == 0:
        if name in ("add", "sub", "or", "xor", "shl", "shr"):
            return a
        return b if name in ("mul", "and") else None
    if b.type is BOOL:
        return {"and": a, "or": b, "eq": a}.get(name)
    return const(0, b.type) if (name, number) == ("mod", 1) else None

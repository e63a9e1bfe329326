"""Exact rewrites of pure ops. Integer constants move outwards, so that an index becomes `base + constant`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ka.compiler.analysis.affine import split
from ka.ir import BF16, BOOL, F32, Builder, Const, Type, Value, const

TRUE, FALSE = const(True, BOOL), const(False, BOOL)
NEAR = 1 << 32  # offsets this small cannot wrap from one side of an array to the other


def operands(value: Value, name: str) -> tuple[Value, ...]:
    """The operands of the op that gives `value` if it is a `name`, else nothing."""
    op = value.op
    return op.args if op is not None and op.name == name else ()


def _add(builder: Builder, args: Sequence[Value], result: Type) -> Value | None:
    if result.is_float:
        return None
    (a, first), (b, second) = split(args[0]), split(args[1])
    if a is None or b is None:
        base = a or b
        return builder.op("add", base, first + second) if base and first and second else None
    if first or second:
        return builder.op("add", builder.op("add", a, b), first + second)
    for difference, other in ((a, b), (b, a)):
        if (inner := operands(difference, "sub")) and inner[1] is other:
            return inner[0]
        if inner := operands(difference, "neg"):
            return builder.op("sub", other, inner[0])
    return None


def _sub(builder: Builder, args: Sequence[Value], result: Type) -> Value | None:
    if result.is_float:
        return None
    (a, first), (b, second) = split(args[0]), split(args[1])
    if b is None:
        return builder.op("add", args[0], -second)
    if a is None or first or second:
        return builder.op("add", builder.op("sub", a, b) if a else builder.op("neg", b), first - second)
    if b in (inner := operands(a, "add")):
        return inner[inner[0] is b]
    return None


def _neg(builder: Builder, args: Sequence[Value], result: Type) -> Value | None:
    if result.is_float:
        return None
    base, offset = split(args[0])
    return builder.op("add", builder.op("neg", base), -offset) if base and offset else None


def _mul(builder: Builder, args: Sequence[Value], result: Type) -> Value | None:
    a, factor = args[::-1] if type(args[0]) is Const else args
    if result.is_float or type(factor) is not Const:
        return None
    base, offset = split(a)
    if base and offset:
        return builder.op("add", builder.op("mul", base, factor), offset * factor.value)
    if (inner := operands(a, "mul")) and isinstance(inner[1], Const):
        return builder.op("mul", inner[0], inner[1].value * factor.value)
    return builder.op("neg", a) if factor.value == -1 else None


def _select(builder: Builder, args: Sequence[Value], result: Type) -> Value | None:
    condition, a, b = args
    if inner := operands(condition, "not"):
        return builder.select(inner[0], b, a)
    if result is not BOOL or a is b:
        return None
    if b is FALSE or a is TRUE:
        return builder.op("and", condition, a) if b is FALSE else builder.op("or", condition, b)
    if a is FALSE or b is TRUE:
        opposite = builder.op("not", condition)
        return builder.op("and", opposite, b) if a is FALSE else builder.op("or", opposite, a)
    return None


def _cast(builder: Builder, args: Sequence[Value], result: Type) -> Value | None:
    if result is BF16 and args[0].type is F32:
        return None  # `lower_ops` makes every conversion to bfloat16 this one
    inner = operands(args[0], "cast")
    return builder.cast(inner[0], result) if inner and _holds(args[0].type, inner[0].type) else None


def _holds(wide: Type, narrow: Type) -> bool:
    if wide.kind == narrow.kind or (wide.kind, narrow.kind) == ("i", "u"):
        return wide.size > narrow.size
    return narrow is BOOL


RULES: dict[str, Callable[[Builder, Sequence[Value], Type], Value | None]] = {
    "add": _add,
    "sub": _sub,
    "neg": _neg,
    "mul": _mul,
    "select": _select,
    "cast": _cast,
}

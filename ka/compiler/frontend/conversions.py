"""From abstract values to IR values of a given type."""

from __future__ import annotations

from typing import Any

import numpy as np

from ka.compiler.frontend import kinds
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.values import Abstract, Choice, Number, as_number, kind_of, number
from ka.ir import BOOL, F64, I64, U64, Const, Type, Value, const

_MAX_CHOICE_DEPTH = 40


def present(t: Trace, value: Any) -> Any:
    """`value`, where None would be an error: that case becomes a run-time fault."""
    return without(t, value, None, "this value is None. Test it with `is None`") if type(value) is Choice else value


def without(t: Trace, choice: Choice, option: Any, problem: str) -> Any:
    """What is left of a choice after a check that it is not `option`."""
    absent = next((n for n, other in enumerate(choice.options) if other is option), None)
    if absent is None:
        return choice
    t.check(t.op("ne", choice.selector, absent), "KernelAssertionError", [problem])
    others = choice.options[:absent] + choice.options[absent + 1 :]
    if len(others) == 1:
        return others[0]
    return Choice(t.op("sub", choice.selector, t.cast(t.op("lt", absent, choice.selector), I64)), others)


def numeric(t: Trace, value: Any, role: str = "this") -> tuple[Any, Kind]:
    """A value that must be a number, and its kind."""
    if kind := kind_of(value):
        return value, kind
    value = as_number(t, present(t, value))
    if kind := kind_of(value):
        return value, kind
    has_elements = isinstance(value, tuple) or (isinstance(value, Abstract) and value.cls is np.ndarray)
    remedy = " Kernels work on one element at a time: index it." if has_elements else ""
    t.refuse(f"{role} must be a number, not {describe(value)}.{remedy}")


def parts_as(t: Trace, value: Any, kind: Kind) -> tuple[Value, ...]:
    """The IR values of a number converted to `kind`. A Python constant must fit."""
    to = t.storage(kind)
    source = kind_of(value)
    assert source is not None
    if source.is_complex and not kind.is_complex:
        if to is not BOOL:
            t.refuse(f"a complex number cannot become {kind}. Take its .real, .imag or abs().")
        return (t.op("or", *(t.cast(part, BOOL) for part in parts_as(t, value, source))),)
    if type(value) is Number:
        parts = [_cast(t, part, to) for part in value.parts]
    elif source.is_complex:
        parts = [const(value.real, to), const(value.imag, to)]
    elif not source.weak:
        parts = [t.cast(const(value, source.type), to)]
    else:
        parts = [_python_constant(t, value, kind, to)]
    return (parts[0], const(0, to)) if len(parts) <= kind.is_complex else tuple(parts)


def _python_constant(t: Trace, value: Any, kind: Kind, to: Type) -> Const:
    try:
        if not to.is_integer or kind.holds(int(value)):
            return const(value, to)
    except (OverflowError, ValueError):
        pass
    shown = value if abs(value) < 10**40 or isinstance(value, float) else f"of {value.bit_length()} bits"
    name = "a 64-bit int" if kind is kinds.WEAK_INT else kind.dtype.name
    t.refuse(f"the constant {shown} does not fit {name}. Convert the other operand to a type that holds it.")


def _cast(t: Trace, value: Value, to: Type) -> Value:
    if value.type is F64 and to.is_float and to is not F64:
        op = value.op
        if op and op.name == "cast":
            return t.cast(op.args[0], to)
        if narrow := _narrowed(t, value, to):
            return narrow
    return t.cast(value, to)


def _narrowed(t: Trace, value: Value, to: Type, depth: int = 0) -> Value | None:
    """A choice among float64 constants, made again among narrower ones, so that float32 code has no float64."""
    if isinstance(value, Const):
        return const(value.value, to)
    op = value.op
    if op is None or op.name not in ("select", "if", "neg") or depth > _MAX_CHOICE_DEPTH:
        return None
    key = (value, to, None if op.blocks else t.block)  # a branch's new result is in scope wherever its old one is
    if key not in t.narrowed:
        sides = []
        for block in op.blocks:
            with t.inside(block):
                sides.append(_narrowed(t, block.yields[op.results.index(value)], to, depth + 1))
        sides = sides or [_narrowed(t, arg, to, depth + 1) for arg in op.args[op.name == "select" :]]
        found = [side for side in sides if side]
        if len(found) < len(sides):
            t.narrowed[key] = None
        elif op.blocks:
            for block, side in zip(op.blocks, found):
                block.yields.append(side)
            op.results += (Value(to, op),)
            t.narrowed[key] = op.results[-1]
        else:
            t.narrowed[key] = t.select(op.args[0], *found) if op.name == "select" else t.op("neg", *found)
    return t.narrowed[key]


def convert(t: Trace, value: Any, kind: Kind) -> Any:
    is_already = type(value) is Number and value.kind == kind and not value.classes
    return value if is_already else number(kind, *parts_as(t, value, kind))


def index_value(t: Trace, value: Any, role: str = "an index") -> Value:
    """Any integer as an int64. A uint64 too large for that becomes the largest, which is out of every bound."""
    value, kind = numeric(t, value, role)
    if not kind.type.is_integer and kind != kinds.WEAK_BOOL:
        remedy = "Use // for division, or convert it with int()." if kind.type.is_float else "Convert it with int()."
        t.refuse(f"{role} must be an integer, not {describe(value)}. {remedy}")
    if kind.type is U64:
        return t.cast(t.op("min", parts_as(t, value, kind)[0], 2**63 - 1), I64)
    return parts_as(t, value, kinds.WEAK_INT)[0]


def constant_int(t: Trace, value: Any, role: str) -> int:
    t.prefer_constant(value)
    found = index_value(t, value, role)
    if not isinstance(found, Const):
        t.try_constant_loops(found)
        t.refuse(
            f"{role} must be a compile-time constant. Use a literal, a global, ka.group_size() "
            "or an argument wrapped in ka.Static."
        )
    return int(found.value)


def dtype_kind(t: Trace, dtype: Any) -> Kind:
    try:
        kind = None if dtype is None or kind_of(dtype) else kinds.of_dtype(np.dtype(dtype))
    except (TypeError, ValueError):
        kind = None
    if kind is None:
        shown = dtype if isinstance(dtype, np.dtype | str) else describe(dtype)
        t.refuse(f"{shown} is not a dtype that kernels have. Use one such as np.float32, or an array's .dtype.")
    return kind

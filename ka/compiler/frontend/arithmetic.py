"""Operators on numbers, with the meanings that Python and NumPy's scalars give them."""

from __future__ import annotations

import operator
from functools import partial, reduce
from typing import Any

import numpy as np

from ka.compiler.frontend import kinds
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import convert, numeric, parts_as
from ka.compiler.frontend.kinds import WEAK_BOOL, WEAK_FLOAT, WEAK_INT, Kind
from ka.compiler.frontend.registry import from_complex_library, from_library
from ka.compiler.frontend.values import Number, kind_of, number
from ka.ir import BOOL, F64, I8, I64, U8, U64, Type, Value, const

MAX_MULTIPLIED_POWER = 16
_MAX_CONSTANT_BITS = 100_000
_BITWISE = {"and": "and", "or": "or", "xor": "xor", "lshift": "shl", "rshift": "shr"}


def kind(value: Any) -> Kind:
    found = kind_of(value)
    assert found is not None
    return found


def _is_python_constant(value: Any) -> bool:
    return type(value) is not Number and kind(value).weak


def binary(t: Trace, name: str, a: Any, b: Any) -> Any:
    """`name` is as in Python's `operator` module."""
    if _is_python_constant(a) and _is_python_constant(b) and (folded := _fold(t, name, a, b)) is not None:
        return folded
    common = kinds.promote(kind(a), kind(b))
    if common.type is BOOL:
        if name in ("and", "or", "xor") or (not common.weak and name in ("add", "mul")):
            return apply(t, {"add": "or", "mul": "and"}.get(name, name), common, a, b)
        if name == "sub" and not common.weak:
            t.refuse("NumPy does not subtract bools. Use ^, or convert one with int().")
        common = WEAK_INT if common.weak else Kind(I8)
    if common.type.is_integer:
        return _on_integers(t, name, common, a, b)
    if name in _BITWISE:
        remedy = " NumPy promotes int64 with uint64 to float64." if {kind(a).type, kind(b).type} == {I64, U64} else ""
        t.refuse(f"a bitwise operator needs integers, and this has {kind(a)} and {kind(b)}.{remedy} Convert one.")
    if name == "pow":
        return _float_power(t, common, a, b)
    if common.is_complex:
        return _on_complex(t, name, common, a, b)
    if name in ("floordiv", "mod"):
        return from_library(t, f"float_{name}", convert(t, a, common), convert(t, b, common))
    result = apply(t, "div" if name == "truediv" else name, common, a, b)
    if name == "mul" and type(a) is type(b) is Number and a.parts == b.parts:
        return _without_kink(t, result, a.parts[0])
    return result


def _without_kink(t: Trace, square: Any, length: Value) -> Any:
    """A length has a kink at zero, where the chain rule would lose the second derivative of its square."""
    op, (value,) = length.op, square.parts
    if op is None or value.type is not length.type:
        return square
    if op.name in ("abs", "hypot"):
        terms = [term for side in op.args for term in (side, t.op("add", side, side))]
    elif op.name == "sqrt" and _is_sum_of_squares(op.args[0]):
        terms = [op.args[0], const(1, value.type)]
    else:
        return square
    return number(square.kind, t.emit("custom", (value, *terms), (value.type,))[0])


def _is_sum_of_squares(value: Value) -> bool:
    pending, seen = [value], set()
    while pending:
        if (term := pending.pop()) in seen or term is const(0, term.type):
            continue
        seen.add(term)
        if term.op and term.op.name == "add":
            pending += term.op.args
        elif not (term.op and term.op.name == "mul" and term.op.args[0] is term.op.args[1]):
            return False
    return True


def apply(t: Trace, op: str, common: Kind, *operands: Any) -> Any:
    """An IR op on real operands, converted to `common`."""
    result = t.op(op, *[parts_as(t, operand, common)[0] for operand in operands])
    if result.op:
        t.note_arithmetic(common)
    return number(common, result)


def _fold(t: Trace, name: str, a: Any, b: Any) -> Any:
    """Python's own answer, or None where it raises or leaves the reals: run-time rules then decide."""
    if isinstance(a, int) and isinstance(b, int):
        bits = {"pow": (abs(a).bit_length() - 1) * b, "lshift": b, "mul": a.bit_length() + b.bit_length()}.get(name, 0)
        if bits > _MAX_CONSTANT_BITS:
            t.refuse("this constant is far too large for a 64-bit int. Use a float.")
    try:
        result = getattr(operator, f"__{name}__")(a, b)
    except (ArithmeticError, ValueError, TypeError):
        return None
    return None if isinstance(result, complex) and not (kind(a).is_complex or kind(b).is_complex) else result


def _on_integers(t: Trace, name: str, common: Kind, a: Any, b: Any) -> Any:
    if name == "truediv":
        if common.weak:
            _require_divisor(t, b, common)
        return apply(t, "div", WEAK_FLOAT if common.weak else Kind(F64), a, b)
    unfit = [side for side in (a, b) if type(side) is Number and side.kind == WEAK_INT and common.type is not I64]
    if unfit and name in ("floordiv", "mod", "lshift", "rshift"):
        # Wrapping a Python int first would change more than the result's high bits.
        if common.type is not U64:
            return convert(t, _on_integers(t, name, Kind(I64), a, b), common)
        _require_natural(t, unfit[0], "a negative int does not fit uint64")
    if name == "pow":
        return _integer_power(t, common, a, b)
    if name in ("floordiv", "mod"):
        _require_divisor(t, b, common)
    elif name in ("lshift", "rshift") and common.weak:
        _require_natural(t, b, "a shift count is negative")
    return apply(t, _BITWISE.get(name, name), common, a, b)


def _require_divisor(t: Trace, divisor: Any, common: Kind) -> None:
    nonzero = t.op("ne", parts_as(t, divisor, common)[0], 0)
    t.check(nonzero, "KernelZeroDivisionError", ["integer division or modulo by zero"])


def _require_natural(t: Trace, value: Any, problem: str) -> None:
    if type(value) is not Number:
        if value < 0:
            t.refuse(f"{problem}.")
    elif value.kind.type.kind == "i":
        t.check(t.op("le", 0, value.parts[0]), "KernelAssertionError", [problem])


def _integer_power(t: Trace, common: Kind, base: Any, exponent: Any) -> Any:
    if common.weak and type(exponent) is not Number and exponent < 0:
        _require_divisor(t, base, common)
        return _float_power(t, WEAK_FLOAT, base, exponent)
    _require_natural(t, exponent, "an integer is raised to a negative integer power. Make the base a float")
    base = convert(t, base, common)
    if type(exponent) is not Number:
        return _multiplied(t, common, base, int(convert(t, exponent, common)))
    if type(base) is not Number and base == 2:
        return convert(t, apply(t, "shl", Kind(I64), 1, exponent), common)
    return from_library(t, "integer_power", base, convert(t, exponent, Kind(U64)), convert(t, 1, common))


def _multiplied(t: Trace, common: Kind, base: Any, exponent: int) -> Any:
    if exponent < 2:
        return base if exponent else convert(t, 1, common)
    half = _multiplied(t, common, base, exponent // 2)
    square = binary(t, "mul", half, half)
    return binary(t, "mul", square, base) if exponent % 2 else square


def _float_power(t: Trace, common: Kind, base: Any, exponent: Any) -> Any:
    base = convert(t, base, common)
    if type(exponent) is not Number and not kind(exponent).is_complex and (type(base) is Number or common.is_complex):
        limit = 2 if common.type.is_half else MAX_MULTIPLIED_POWER
        if float(exponent).is_integer() and abs(exponent) <= limit:
            product = _multiplied(t, common, base, abs(int(exponent)))
            return binary(t, "truediv", 1, product) if exponent < 0 else product
        if exponent == 0.5 and not common.is_complex:
            return from_library(t, "half_power", base)
    if common.is_complex:
        return from_complex_library(t, "power", base, convert(t, exponent, common))
    return apply(t, "pow", common, base, exponent)


def _on_complex(t: Trace, name: str, common: Kind, a: Any, b: Any) -> Any:
    if name in ("floordiv", "mod"):
        t.refuse("complex numbers have no // or %. Use .real or abs() first.")
    t.note_arithmetic(common)
    if name == "mul" and not kind(a).is_complex:
        a, b = b, a
    (p, q), (r, s) = parts_as(t, a, common), parts_as(t, b, common)
    if name in ("add", "sub"):
        return number(common, t.op(name, p, r), t.op(name, q, s))
    if not kind(b).is_complex:
        op = "mul" if name == "mul" else "div"
        return number(common, t.op(op, p, r), t.op(op, q, r))
    if name == "truediv":
        return from_complex_library(t, "divide", number(common, p, q), number(common, r, s))
    real = t.op("sub", t.op("mul", p, r), t.op("mul", q, s))
    return number(common, real, t.op("add", t.op("mul", p, s), t.op("mul", q, r)))


def unary(t: Trace, name: str, value: Any) -> Any:
    """`name` is "neg", "pos", "invert" or "abs"."""
    own = kind(value)
    if name == "invert" and own.type.is_float:
        t.refuse(f"`~` needs an integer or a bool, and this is {own}. For a condition use `not`.")
    if _is_python_constant(value):
        return getattr(operator, name)(int(value) if own is WEAK_BOOL else value)
    if own == WEAK_BOOL:
        own = WEAK_INT
    elif own.type is BOOL and name in ("neg", "pos"):
        t.refuse("NumPy does not negate bools. Use `not` or ~, or convert it with int().")
    parts = parts_as(t, value, own)
    if name == "abs" and own.is_complex:
        return number(own.real, t.op("hypot", *parts))
    if name == "pos" or (name == "abs" and own.type.kind in "bu"):
        return number(own, *parts)
    return number(own, *[t.op("not" if name == "invert" else name, part) for part in parts])


def conjugate(t: Trace, value: Any) -> Any:
    own = kind(value)
    if not own.is_complex:
        return value
    real, imag = parts_as(t, value, own)
    return number(own, real, t.op("neg", imag))


def compare(t: Trace, name: str, a: Any, b: Any) -> Any:
    """`name` is "eq", "ne", "lt", "le", "gt" or "ge". Integers compare exactly, whatever their types."""
    if name in ("gt", "ge"):
        name, a, b = "l" + name[1], b, a
    first, second = kind(a), kind(b)
    common = kinds.promote(first, second)
    if common.is_complex and name in ("lt", "le"):
        t.refuse("complex numbers have no order. Compare abs() or .real.")
    if _is_python_constant(a) and _is_python_constant(b):
        return getattr(operator, name)(a, b)
    if not (first.type.is_float or second.type.is_float) and common.type is not BOOL:
        a, b = (convert(t, side, Kind(U8)) if kind(side).type is BOOL else side for side in (a, b))
        result = _compare_integers(t, name, a, b)
    else:
        results = [t.op(name, *pair) for pair in zip(parts_as(t, a, common), parts_as(t, b, common))]
        result = t.op("and" if name == "eq" else "or", results[0], results[-1])
    return number(Kind(BOOL, common.weak), result)


def _compare_integers(t: Trace, name: str, a: Any, b: Any) -> Value:
    if type(a) is not Number or type(b) is not Number:
        variable, constant = (a, b) if type(a) is Number else (b, a)
        own = kind(variable).strong if type(variable) is Number else None
        if own is None or not own.holds(int(constant)):
            return const(getattr(operator, name)(*[0 if type(side) is Number else int(side) for side in (a, b)]), BOOL)
        return t.op(name, *[side.parts[0] if side is variable else const(side, own.type) for side in (a, b)])
    common = kinds.promote(a.kind.strong, b.kind.strong)
    if common.type.is_integer:
        return t.op(name, parts_as(t, a, common)[0], parts_as(t, b, common)[0])
    signed = b if a.kind.type is U64 else a
    if_negative = getattr(operator, name)(*[-1 if side is signed else 0 for side in (a, b)])
    as_unsigned = t.op(name, t.cast(a.parts[0], U64), t.cast(b.parts[0], U64))
    return t.select(t.op("lt", signed.parts[0], 0), const(if_negative, BOOL), as_unsigned)


def extreme(t: Trace, name: str, a: Any, b: Any) -> Any:
    """The "min" or "max" of two numbers."""
    first, second = kind(a), kind(b)
    common = kinds.promote(first, second)
    if common.is_complex:
        t.refuse("complex numbers have no order. Compare abs() or .real.")
    if common == WEAK_INT and type(a) is not Number and type(b) is not Number:
        return int(min(a, b) if name == "min" else max(a, b))
    if common.type is BOOL:
        return apply(t, "and" if name == "min" else "or", common, a, b)
    if common.type.is_integer and common.type is not I64 and any(type(x) is Number and x.kind.weak for x in (a, b)):
        # The weak one may not fit the other's type, and must not wrap before it has lost.
        takes_a = compare(t, "le" if name == "min" else "ge", a, b)
        choices = [parts_as(t, side, common)[0] for side in (a, b)]
        return number(common, t.select(parts_as(t, takes_a, WEAK_BOOL)[0], *choices))
    return apply(t, name, common, a, b)


def with_even_ties(t: Trace, best: Any, contenders: tuple[Any, ...]) -> Any:
    """The extreme of three or more floats, whose tied winners share its derivative evenly, not pair by pair."""
    if len(contenders) < 3 or type(best) is not Number or not best.kind.type.is_float:
        return best
    (winner,) = best.parts
    values = [parts_as(t, numeric(t, contender)[0], best.kind)[0] for contender in contenders]
    wins = [t.cast(t.op("eq", value, winner), winner.type) for value in values]
    winners = t.op("max", reduce(partial(t.op, "add"), wins), 1)
    terms = [term for value, won in zip(values, wins) for term in (value, t.op("div", won, winners))]
    return number(best.kind, t.pure("custom", (winner, *terms), winner.type))


def to_int(t: Trace, rounding: str, value: Any) -> Any:
    """`rounding` is "floor", "ceil", "trunc" or "rint"."""
    value, own = numeric(t, value)
    if own.is_complex:
        t.refuse("a complex number cannot become an int. Take its .real, .imag or abs().")
    if own.type.is_float and rounding != "trunc":
        value = apply(t, rounding, own, value)
    if type(value) is Number:
        return convert(t, value, WEAK_INT)
    if not np.isfinite(float(value) if own.type.is_float else 0):
        t.refuse(f"{value} cannot become an int. Use np.iinfo(dtype).max for the largest integer.")
    return int(value)


def bit_count(t: Trace, value: Any) -> Any:
    own = kind(value)
    if own.type.is_float:
        t.refuse(f"only an integer has a bit count, and this is {own}.")
    unsigned = Kind(Type(f"uint{own.type.bits}"))
    return number(unsigned, t.op("popcount", t.cast(parts_as(t, unary(t, "abs", value), own)[0], unsigned.type)))

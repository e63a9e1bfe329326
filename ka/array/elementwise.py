"""The element-wise functions. NumPy's ufunc of each decides the types."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Protocol, TypeVar

import numpy as np

from ka.array import formulas, mapping
from ka.array.mapping import Formula, TypedLoop, apply
from ka.array.operands import BOOL, array_of, home, is_scalar, placed, promotable
from ka.device.recording import on_host
from ka.dtypes import category, finfo, loop_types, result_type
from ka.memory.arrays import Array
from ka.tracked import example

_FOR_INTEGERS: dict[np.ufunc, Any] = {
    np.floor_divide: formulas.integer_quotient,
    np.remainder: formulas.integer_remainder,
    np.fmod: formulas.integer_fmod,
    np.reciprocal: formulas.integer_reciprocal,
}
_FOR_COMPLEX: dict[np.ufunc, Any] = {
    np.less: formulas.less,
    np.less_equal: formulas.less_equal,
    np.greater: formulas.greater,
    np.greater_equal: formulas.greater_equal,
    np.minimum: formulas.minimum,
    np.maximum: formulas.maximum,
    np.fmin: formulas.complex_fmin,
    np.fmax: formulas.complex_fmax,
}

_F = TypeVar("_F", bound=Callable[..., Any])

BY_UFUNC: dict[np.ufunc, Callable[..., Any]] = {}


class Unary(Protocol):
    def __call__(self, x: Any, /, *, out: Any = None) -> Array: ...


class Binary(Protocol):
    def __call__(self, x1: Any, x2: Any, /, *, out: Any = None) -> Array: ...


@cache
def rule_of(ufunc: np.ufunc) -> mapping.Rule:
    def rule(types: tuple[Any, ...]) -> TypedLoop:
        *inputs, result = loop_types(ufunc, types)
        special = _FOR_COMPLEX if inputs[0].kind == "c" else _FOR_INTEGERS if inputs[0].kind in "iu" else {}
        return TypedLoop(special.get(ufunc, ufunc), tuple(inputs), result)

    return rule


def _in_kernels(meaning: Any) -> Callable[[_F], _F]:
    """The front end compiles a call of the decorated function as one of `meaning`."""

    def decorate(function: _F) -> _F:
        function.__dict__["_ka_for_numbers"] = meaning
        return function

    return decorate


def _named(function: Any, ufunc: np.ufunc) -> Any:
    function.__name__ = function.__qualname__ = ufunc.__name__
    function.__doc__ = f"`np.{ufunc.__name__}` of each element."
    BY_UFUNC[ufunc] = _in_kernels(ufunc)(function)
    return function


def _unary(ufunc: np.ufunc) -> Unary:
    rule = rule_of(ufunc)
    function: Unary = _named(lambda x, /, *, out=None: apply(rule, (x,), out), ufunc)
    return function


def _binary(ufunc: np.ufunc) -> Binary:
    function: Binary = _named(mapping.binary(rule_of(ufunc)), ufunc)
    return function


def _comparison(ufunc: np.ufunc) -> Binary:
    rule = rule_of(ufunc)

    def compare(x1: Any, x2: Any, /, *, out: Any = None) -> Any:
        try:
            return apply(rule, (x1, x2), out)
        except OverflowError:  # a Python int beyond the other operand's type, which is beyond every element
            far = [np.float32(math.inf if x > 0 else -math.inf) if type(example(x)) is int else x for x in (x1, x2)]
            return apply(rule, far, out)

    function: Binary = _named(compare, ufunc)
    return function


abs = _unary(np.absolute)
acos = _unary(np.arccos)
acosh = _unary(np.arccosh)
asin = _unary(np.arcsin)
asinh = _unary(np.arcsinh)
atan = _unary(np.arctan)
atanh = _unary(np.arctanh)
bitwise_invert = _unary(np.invert)
cbrt = _unary(np.cbrt)
ceil = _unary(np.ceil)
conj = _unary(np.conjugate)
cos = _unary(np.cos)
cosh = _unary(np.cosh)
exp = _unary(np.exp)
exp2 = _unary(np.exp2)
expm1 = _unary(np.expm1)
floor = _unary(np.floor)
isfinite = _unary(np.isfinite)
isinf = _unary(np.isinf)
isnan = _unary(np.isnan)
log = _unary(np.log)
log1p = _unary(np.log1p)
log2 = _unary(np.log2)
log10 = _unary(np.log10)
logical_not = _unary(np.logical_not)
negative = _unary(np.negative)
positive = _unary(np.positive)
reciprocal = _unary(np.reciprocal)
rint = _unary(np.rint)
sign = _unary(np.sign)
signbit = _unary(np.signbit)
sin = _unary(np.sin)
sinh = _unary(np.sinh)
sqrt = _unary(np.sqrt)
square = _unary(np.square)
tan = _unary(np.tan)
tanh = _unary(np.tanh)
trunc = _unary(np.trunc)

add = _binary(np.add)
atan2 = _binary(np.arctan2)
bitwise_and = _binary(np.bitwise_and)
bitwise_left_shift = _binary(np.left_shift)
bitwise_or = _binary(np.bitwise_or)
bitwise_right_shift = _binary(np.right_shift)
bitwise_xor = _binary(np.bitwise_xor)
copysign = _binary(np.copysign)
divide = _binary(np.divide)
floor_divide = _binary(np.floor_divide)
fmax = _binary(np.fmax)
fmin = _binary(np.fmin)
fmod = _binary(np.fmod)
hypot = _binary(np.hypot)
logaddexp = _binary(np.logaddexp)
logical_and = _binary(np.logical_and)
logical_or = _binary(np.logical_or)
logical_xor = _binary(np.logical_xor)
maximum = _binary(np.maximum)
minimum = _binary(np.minimum)
multiply = _binary(np.multiply)
nextafter = _binary(np.nextafter)
remainder = _binary(np.remainder)
subtract = _binary(np.subtract)

equal = _comparison(np.equal)
not_equal = _comparison(np.not_equal)
less = _comparison(np.less)
less_equal = _comparison(np.less_equal)
greater = _comparison(np.greater)
greater_equal = _comparison(np.greater_equal)

_POWER = rule_of(np.power)
_SHORT_POWERS = {2: square, 0.5: sqrt, -1: reciprocal}


@_in_kernels(np.power)
def pow(x1: Any, x2: Any, /, *, out: Any = None) -> Any:
    """`np.power` of each element."""
    if type(x1) is Array and type(x2) in (int, float) and category(x1.dtype) in "fc" and x2 in _SHORT_POWERS:
        return _SHORT_POWERS[x2](x1, out=out)
    x1, x2 = mapping.normalized((x1, x2), out)
    if result_type(promotable(x1), promotable(x2)).kind == "i":
        if type(x2) is Array:
            on_host(_check_exponent, x2)
        else:
            _check_exponent(x2)
    return apply(_POWER, (x1, x2), out)


def _check_exponent(x: Any) -> None:
    from ka.array import reductions

    if x.dtype.kind == "i" and reductions.any(less(x, 0)) if type(x) is Array else x < 0:
        raise ValueError("integers to negative integer powers are not allowed. Make the base a float.")


BY_UFUNC[np.power] = pow


def _common(types: tuple[Any, ...]) -> Any:
    return result_type(*[each(0) if isinstance(each, type) else each for each in types])


def _part(function: Callable[[Any], Any]) -> mapping.Rule:
    return lambda types: TypedLoop(function, types, np.empty(0, types[0]).real.dtype)


_REAL, _IMAGINARY = _part(formulas.real_part), _part(formulas.imaginary_part)


@_in_kernels(np.real)
def real(x: Any, /, *, out: Any = None) -> Any:
    """The real parts, as a new array."""
    return apply(_REAL, (array_of(x),), out)


@_in_kernels(np.imag)
def imag(x: Any, /, *, out: Any = None) -> Any:
    """The imaginary parts, as a new array."""
    return apply(_IMAGINARY, (array_of(x),), out)


def _rounding(types: tuple[Any, ...]) -> TypedLoop:
    working = types[0] if category(types[0]) in "fc" else np.dtype(np.float64)
    return TypedLoop(formulas.rounded, (working, finfo(working).dtype), types[0])


@_in_kernels(np.round)
def round(x: Any, /, decimals: int = 0, *, out: Any = None) -> Any:
    """Halves go to the even neighbour. Integers keep their type."""
    x = array_of(x)
    if x.dtype.kind in "iu" and decimals >= 0:
        return mapping.copy(x, out)
    if not decimals:
        return rint(x, out=out)
    return apply(_rounding, (x, 10.0**decimals if decimals > 0 else -(10.0**-decimals)), out)


def _choosing(types: tuple[Any, ...]) -> TypedLoop:
    common = _common(types[1:])
    return TypedLoop(formulas.choose, (BOOL, common, common), common)


@_in_kernels(np.where)
def where(condition: Any, x1: Any, x2: Any, /, *, out: Any = None) -> Any:
    """`x1` where `condition` holds, else `x2`."""
    if type(condition) is not Array:
        condition = placed(condition, home((condition, x1, x2)))
    return apply(_choosing, (condition, x1, x2), out)


def _clamping(types: tuple[Any, ...]) -> TypedLoop:
    return TypedLoop(formulas.clamp, (_common(types),) * 3, _common(types))


@_in_kernels(np.clip)
def clip(x: Any, /, min: Any = None, max: Any = None, *, out: Any = None) -> Any:
    """`minimum(maximum(x, min), max)`. A limit may be None."""
    if type(x) is not Array:
        x = placed(x, home((x, min, max)))
    if x.dtype.kind in "iu":  # a Python int that no element can pass is no limit
        limits = np.iinfo(x.dtype)
        min = None if type(example(min)) is int and min <= limits.min else min
        max = None if type(example(max)) is int and max >= limits.max else max
    if min is None:
        return mapping.copy(x, out) if max is None else minimum(x, max, out=out)
    return maximum(x, min, out=out) if max is None else apply(_clamping, (x, min, max), out)


def _closeness(types: tuple[Any, ...]) -> TypedLoop:
    common = _common((*types[:2], float))
    return TypedLoop(formulas.is_close, (common,) * 4 + (BOOL,), BOOL)


@_in_kernels(np.isclose)
def isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Any:
    """`np.isclose` of each pair."""
    return apply(_closeness, (a, b, rtol, atol, equal_nan))


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    """For each element, the choice of the first condition that holds."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError(f"select needs a choice for each condition, not {len(choicelist)} for {len(condlist)}.")
    backend = home((*condlist, *choicelist, default))
    choices = [x if is_scalar(x) else placed(x, backend) for x in (*choicelist, default)]
    result = backend.asarray(choices.pop(), result_type(*map(promotable, (*choices, default))))
    for condition, choice in reversed([*zip(condlist, choices)]):
        result = where(placed(condition, backend), choice, result)
    return result


_FINITE = Formula(formulas.finite)


def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    """A copy with these numbers for NaN and the infinities, which are the largest finite ones unless given."""
    x = array_of(x)
    if category(x.dtype) not in "fc":
        return mapping.copy(x)
    limits = finfo(x.dtype)
    return apply(_FINITE, (x, nan, limits.max if posinf is None else posinf, limits.min if neginf is None else neginf))


def angle(z: Any, deg: bool = False) -> Any:
    """The argument of each complex number."""
    z = array_of(z)
    radians = atan2(imag(z), real(z)) if z.dtype.kind == "c" else atan2(0, z)
    return radians * (180 / math.pi) if deg else radians


_SINC = Formula(formulas.sinc)


def sinc(x: Any) -> Any:
    """`sin(pi * x) / (pi * x)`, and 1 at zero."""
    return apply(_SINC, (multiply(x, math.pi),))


_DETACHED = Formula(formulas.detached)


@_in_kernels(formulas.detached)
def stop_gradient(x: Any, /) -> Any:
    """A copy that has no derivative.

    Args:
        x: the array.
    """
    return apply(_DETACHED, (array_of(x),))

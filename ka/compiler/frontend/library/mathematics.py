"""The functions of `math`, `cmath` and NumPy: their types, and which op or library function computes each."""

from __future__ import annotations

import sys
from functools import partial, reduce
from typing import Any

import numpy as np

from ka.compiler.frontend import arithmetic, attributes, constant_calls, kinds, operators, registry
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import convert, dtype_kind, numeric, parts_as
from ka.compiler.frontend.diagnostics import name_of
from ka.compiler.frontend.kinds import WEAK_BOOL, WEAK_COMPLEX, WEAK_FLOAT, WEAK_INT, Kind
from ka.compiler.frontend.library import lookups, methods
from ka.compiler.frontend.registry import Handler, from_complex_library, from_library, library_handler, run_handler
from ka.compiler.frontend.values import IndexedIterator, Number, is_constant, kind_of, number
from ka.dtypes import finfo, loop_types, result_type
from ka.ir import BOOL, F32
from ka.ir.ops import ELEMENTWISE

_OPS = frozenset(
    "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh "
    "erf erfc gamma lgamma floor ceil trunc rint atan2 hypot copysign fmod fma pow".split()
)
_COMPOSED = {  # in `library`, with their numbers of arguments
    **dict.fromkeys(
        "isnan isinf isfinite signbit sign degrees radians modf frexp spacing ulp reciprocal square".split(), 1
    ),
    **dict.fromkeys("ldexp nextafter remainder fmin fmax heaviside logaddexp logaddexp2 gcd lcm".split(), 2),
}
_SPECIAL = frozenset("erfinv erfcinv erfcx ndtr ndtri expit logit psi j0 j1 i0 i1".split())  # of scipy.special
_ON_BITS = ("ldexp", "frexp", "nextafter", "spacing", "ulp")  # these need a NumPy type
_NUMPY_NAMES = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "rad2deg": "degrees", "deg2rad": "radians",
}  # fmt: skip
_NUMPY_OPERATORS = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "floor_divide": "floordiv",
    "remainder": "mod", "power": "pow", "float_power": "pow", "bitwise_and": "and", "bitwise_or": "or",
    "bitwise_xor": "xor", "left_shift": "lshift", "right_shift": "rshift",
}  # fmt: skip
_NUMPY_COMPARISONS = {
    "equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
}  # fmt: skip
_NUMPY_UNARY = {"negative": "neg", "positive": "pos", "invert": "invert", "absolute": "abs", "fabs": "abs"}


def _compute(t: Trace, name: str, args: list[Any]) -> Any:
    """A function of `_OPS` or `_COMPOSED`, on arguments that have been converted."""
    own = arithmetic.kind(args[0])
    if own.is_complex and name != "square":
        return from_complex_library(t, name, *args)
    if name in _OPS:
        if own.type.is_float:
            return arithmetic.apply(t, name, own, *args)
        return from_library(t, "integer_fmod", *args) if name == "fmod" else args[0]  # rounding an integer
    if name in _ON_BITS:
        working = Kind(F32 if own.type.is_half and name in ("ldexp", "frexp") else t.storage(own))
        args = [convert(t, arg, WEAK_INT if name == "ldexp" and n else working) for n, arg in enumerate(args)]
        result = from_library(t, name, *args)
        return (convert(t, result[0], own), result[1]) if name == "frexp" else convert(t, result, own)
    return from_library(t, name, *args)


def _handler(function: Any) -> Handler | None:
    if isinstance(function, np.ufunc):
        return _ufunc_handler(function)
    package = registry.package_of(function)
    if package not in ("math", "cmath", "numpy"):
        return None
    name = getattr(function, "__name__", "")
    if package == "numpy":
        if isinstance(function, type):
            return partial(_numpy_scalar, function) if issubclass(function, np.generic) else None
        return _unless_constant(function, _NUMPY[name]) if name in _NUMPY else None
    special = (_MATH if package == "math" else _CMATH).get(name)
    if special is None and name not in _OPS and name not in _COMPOSED:
        return None

    def call(t: Trace, *args: Any, **keywords: Any) -> Any:
        if is_constant((*args, *keywords.values())) and all(type(arg) in kinds.WEAK for arg in args):
            try:
                return function(*args, **keywords)
            except (ArithmeticError, ValueError, TypeError):
                pass  # IEEE gives an infinity or NaN instead
        if special:
            return run_handler(t, special, name_of(function), list(args), keywords)
        if keywords or len(args) != (ELEMENTWISE[name].arity if name in _OPS else _COMPOSED[name]):
            t.refuse(f"{name_of(function)} cannot be called with these {len(args) + len(keywords)} arguments.")
        return _math(t, name, *args, as_complex=package == "cmath")

    return call


def _floats(t: Trace, args: tuple[Any, ...], as_complex: bool = False) -> list[Any]:
    """Arguments of `math` or `cmath` in their common type. An integer counts as a Python float."""
    found = [numeric(t, arg, "the argument") for arg in args]
    least = WEAK_COMPLEX if as_complex else WEAK_FLOAT
    common = reduce(kinds.promote, [own for _, own in found if own.type.is_float], least)
    if common.is_complex and not as_complex:
        t.refuse("the functions of math take real numbers. Use cmath or NumPy.")
    return [convert(t, value, common) for value, _ in found]


def _math(t: Trace, name: str, *args: Any, as_complex: bool = False) -> Any:
    if name == "ldexp":
        return _compute(t, name, [*_floats(t, args[:1]), _integers(t, args[1:])[0]])
    result = _compute(t, name, _floats(t, args, as_complex))
    return convert(t, result, WEAK_BOOL) if name.startswith("is") else result


def _integers(t: Trace, args: tuple[Any, ...]) -> list[Any]:
    found = [numeric(t, arg, "the argument") for arg in args]
    if any(own.type.is_float for _, own in found):
        t.refuse("this function takes an integer here. Convert the argument with int().")
    return [convert(t, value, WEAK_INT) for value, _ in found]


def _log(t: Trace, x: Any, base: Any = None, *, as_complex: bool = False) -> Any:
    logs = [_compute(t, "log", [value]) for value in _floats(t, (x,) if base is None else (x, base), as_complex)]
    return logs[0] if base is None else arithmetic.binary(t, "truediv", *logs)


def _hypot(t: Trace, *args: Any) -> Any:
    values = _floats(t, args)
    return reduce(partial(_math, t, "hypot"), values) if len(values) > 1 else arithmetic.unary(t, "abs", values[0])


def _on_integers(name: str, *initial: Any) -> Handler:
    return lambda t, *args: reduce(partial(from_library, t, name), _integers(t, (*initial, *args)))


_MATH: dict[str, Handler] = {
    "floor": lambda t, x: arithmetic.to_int(t, "floor", x),
    "ceil": lambda t, x: arithmetic.to_int(t, "ceil", x),
    "trunc": lambda t, x: arithmetic.to_int(t, "trunc", x),
    "fabs": lambda t, x: arithmetic.unary(t, "abs", *_floats(t, (x,))),
    "pow": lambda t, x, y: arithmetic.binary(t, "pow", *_floats(t, (x, y))),
    "log": _log,
    "hypot": _hypot,
    "gcd": _on_integers("gcd", 0),
    "lcm": _on_integers("lcm", 1),
    **{
        name: lambda t, *args, name=name: from_library(t, name, *_integers(t, args))
        for name in ("isqrt", "factorial", "comb", "perm")
    },
    **{name: library_handler(name) for name in ("isclose", "dist", "prod", "sumprod")},
}
_CMATH: dict[str, Handler] = {
    "log": partial(_log, as_complex=True),
    "phase": lambda t, z: _math(t, "phase", z, as_complex=True),
    "polar": lambda t, z: _math(t, "polar", z, as_complex=True),
    "rect": lambda t, r, phi: from_complex_library(t, "rect", *_floats(t, (r, phi))),
    "isclose": _MATH["isclose"],
}


def _numpy_scalar(cls: Any, t: Trace, value: Any = 0, imag: Any = None, /) -> Any:
    to = dtype_kind(t, cls)
    if isinstance(value, str):
        return constant_calls.call(t, cls, [value], {})
    if imag is None:
        return convert(t, numeric(t, value, f"the argument of np.{cls.__name__}")[0], to)
    if not to.is_complex:
        t.refuse(f"np.{cls.__name__} takes one argument.")
    return number(to, *[parts_as(t, numeric(t, part)[0], to.real)[0] for part in (value, imag)])


def strong(t: Trace, value: Any) -> Any:
    value, own = numeric(t, value)
    return convert(t, value, own.strong)


def _unless_constant(function: Any, at_run_time: Handler) -> Handler:
    """NumPy itself answers for constants, which may then be whole tables."""

    def call(t: Trace, *args: Any, **keywords: Any) -> Any:
        given = (*args, *keywords.values())
        try:
            if any(isinstance(arg, Number | IndexedIterator) for arg in given):
                raise constant_calls.NotConstant
            constant_calls.to_python(t, given)
        except constant_calls.NotConstant:
            return run_handler(t, at_run_time, name_of(function), list(args), keywords)
        return constant_calls.call(t, function, list(args), keywords)

    return call


def _ufunc_handler(ufunc: np.ufunc) -> Handler:
    def call(t: Trace, *args: Any) -> Any:
        if not any(
            getattr(sys.modules.get(home), ufunc.__name__, None) is ufunc for home in ("numpy", "scipy.special")
        ):
            t.refuse(f"the ufunc {ufunc.__name__} cannot be compiled. Call the Python function that it was made from.")
        if len(args) != ufunc.nin:
            t.refuse(f"np.{ufunc.__name__} takes {ufunc.nin} numbers in a kernel. Assign its result in place of `out`.")
        return _ufunc(t, ufunc, [numeric(t, arg, f"the argument of {ufunc.__name__}")[0] for arg in args])

    return _unless_constant(ufunc, call)


def loop_kinds(t: Trace, ufunc: np.ufunc, given: list[Kind], dtype: np.dtype[Any] | None = None) -> list[Kind]:
    """What NumPy converts the operands to, and then the results' kinds."""
    types = [own.python_type if own.weak and own != WEAK_BOOL else own.dtype for own in given]
    try:
        return [dtype_kind(t, found) for found in loop_types(ufunc, types, dtype)]
    except TypeError:
        asked = "" if dtype is None else f" with dtype={dtype}"
        t.refuse(f"np.{ufunc.__name__} does not take {' and '.join(map(str, given))}{asked}. Convert the argument.")


def _ufunc(t: Trace, ufunc: np.ufunc, args: list[Any]) -> Any:
    name = ufunc.__name__
    if name in _NUMPY_COMPARISONS:
        return strong(t, arithmetic.compare(t, _NUMPY_COMPARISONS[name], *args))
    if name.startswith("logical_"):
        return number(Kind(BOOL), t.op(name.removeprefix("logical_"), *[operators.truth(t, arg) for arg in args]))
    given = [arithmetic.kind(arg) for arg in args]
    loop = loop_kinds(t, ufunc, given)
    if name == "power" and type(args[1]) is not Number and not given[1].is_complex:
        loop[1] = loop[1].real  # a constant real exponent may become multiplications
    result = _ufunc_result(t, ufunc, [convert(t, arg, own) for arg, own in zip(args, loop)])
    if ufunc.nout == 1:
        return convert(t, result, loop[-1])
    return tuple(convert(t, value, own) for value, own in zip(result, loop[ufunc.nin :]))


def _ufunc_result(t: Trace, ufunc: np.ufunc, args: list[Any]) -> Any:
    name = _NUMPY_NAMES.get(ufunc.__name__, ufunc.__name__)
    if name in _NUMPY_OPERATORS:
        return arithmetic.binary(t, _NUMPY_OPERATORS[name], *args)
    if name in _NUMPY_UNARY:
        return arithmetic.unary(t, _NUMPY_UNARY[name], *args)
    if name in ("minimum", "maximum"):
        return arithmetic.extreme(t, name[:3], *args)
    if name == "divmod":
        return arithmetic.binary(t, "floordiv", *args), arithmetic.binary(t, "mod", *args)
    if name in ("conjugate", "bitwise_count"):
        return (arithmetic.conjugate if name == "conjugate" else arithmetic.bit_count)(t, *args)
    name = {"gammaln": "lgamma"}.get(name, name)  # scipy.special's
    if name in _SPECIAL:
        is_complex = arithmetic.kind(args[0]).is_complex
        return from_complex_library(t, name, *args) if is_complex else from_library(t, f"special.{name}", *args)
    if name not in _OPS and name not in _COMPOSED:
        t.refuse(f"{name} works in a kernel only on compile-time constants. Write it with the functions of math.")
    return _compute(t, name, args)


def _where(t: Trace, condition: Any, a: Any, b: Any) -> Any:
    (a, first), (b, second) = numeric(t, a), numeric(t, b)
    common, chosen = kinds.promote(first, second).strong, operators.truth(t, condition)
    return number(common, *[t.select(chosen, *pair) for pair in zip(parts_as(t, a, common), parts_as(t, b, common))])


def _clip(t: Trace, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    value = strong(t, a)
    for name, limit in (("max", a_min), ("max", min), ("min", a_max), ("min", max)):
        if limit is None:
            continue
        own = arithmetic.kind(value)
        if type(limit) is int and own.type.is_integer and not own.holds(limit) and (limit < 0) == (name == "max"):
            continue  # no value of this type reaches it
        value = arithmetic.extreme(t, name, value, numeric(t, limit)[0])
    return value


def _reduction(name: str) -> Handler:
    return lambda t, a: strong(t, from_library(t, f"array_{name}", a))


def _dimensions(name: str, of_number: Any) -> Handler:
    return lambda t, a: attributes.attributes_of(a)[name](t, a) if isinstance(a, View) else numeric(t, a) and of_number


def _result_type(t: Trace, *args: Any) -> Any:
    examples = [arg.kind.python_type(0) if isinstance(arg, Number | View) else arg for arg in args]
    return constant_calls.call(t, result_type, examples, {})


def _finfo(t: Trace, dtype: Any) -> Any:
    return constant_calls.call(t, finfo, [dtype], {})


_NUMPY: dict[str, Handler] = {
    "where": _where,
    "clip": _clip,
    **lookups.HANDLERS,
    "real": methods.real,
    "imag": methods.imag,
    "result_type": _result_type,
    "iscomplexobj": lambda t, x: (x.kind if isinstance(x, View) else numeric(t, x)[1]).is_complex,
    "isscalar": lambda t, x: kind_of(x) is not None,
    "shape": _dimensions("shape", ()),
    "ndim": _dimensions("ndim", 0),
    "size": _dimensions("size", 1),
    **{name: _reduction(name) for name in ("sum", "prod", "min", "max", "mean")},
    **{name: library_handler(f"array_{name}") for name in ("argmin", "argmax")},
    **{
        name: library_handler(f"numpy_{name}")
        for name in "round angle sinc isclose nan_to_num fix isposinf isneginf polyval norm unravel_index".split()
    },
}
_NUMPY |= {"around": _NUMPY["round"], "amin": _NUMPY["min"], "amax": _NUMPY["max"]}


registry.families.append(_handler)
for _package in ("numpy", "ka"):
    registry.register(_package, {"finfo": _finfo})

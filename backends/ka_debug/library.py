"""The built-ins and the functions of `math`, `operator` and NumPy whose meaning in a kernel differs from Python's."""

from __future__ import annotations

import cmath
import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np

from ka import language
from ka.bases import includes_arrays
from ka.compiler.frontend.library import numba_calls
from ka.errors import KernelZeroDivisionError
from ka.ir.ops import ELEMENTWISE
from ka_debug import arithmetic, small_arrays
from ka_debug.arithmetic import OPERATORS, WEAK, Fault, convert, is_number, is_whole, promote, strong
from ka_debug.structured import CheckedRecords
from ka_debug.views import CheckedArray, contents, number

if TYPE_CHECKING:
    from ka_debug.hooks import Hooks

Function = Callable[..., Any]
_TRUSTED = frozenset({"numpy", "ml_dtypes", "ka_debug"}) | sys.stdlib_module_names
_INT = np.dtype(np.int64)
_UFUNC_OPERATORS: dict[Any, str] = {
    np.matmul: "MatMult", np.floor_divide: "FloorDiv", np.remainder: "Mod", np.power: "Pow"
}  # fmt: skip


def runs_as_it_is(function: FunctionType) -> bool:
    module = str(function.__globals__.get("__name__"))
    return module == language.__name__ or module.partition(".")[0] in _TRUSTED


def of_ufunc(ufunc: Any) -> Function:
    compute = small_arrays.with_bfloat16(ufunc)

    def call(*args: Any, **keywords: Any) -> Any:
        out = args[ufunc.nin] if len(args) > ufunc.nin else keywords.pop("out", None)
        if out is not None:
            return small_arrays.into(out, call(*args[: ufunc.nin], **keywords))
        operands = [contents(arg) for arg in args]
        if keywords:
            return ufunc(*operands, **keywords)
        if ufunc in _UFUNC_OPERATORS and not all(map(is_number, operands)):
            return small_arrays.binary(_UFUNC_OPERATORS[ufunc], *operands)
        if ufunc in _UFUNC_OPERATORS:
            return strong(arithmetic.binary(_UFUNC_OPERATORS[ufunc], *operands))
        try:
            return compute(*operands)
        except OverflowError:
            return ufunc(*promote(operands))

    return call


def of_scalar_type(cls: Any) -> Function:
    def call(*args: Any) -> Any:
        if len(args) == 1 and np.ndim(args[0]):
            return small_arrays.astype(np.asarray(args[0]), cls, copy=False)
        is_conversion = len(args) == 1 and not isinstance(args[0], str)
        return convert(number(args[0]), np.dtype(cls)) if is_conversion else cls(*args)

    return call


def _keeping_type(value: Function, least: Any = 0.0) -> Function:
    """A function of `math` or `cmath` that follows IEEE, and keeps a float operand's type."""

    def call(*args: Any) -> Any:
        *operands, _ = promote([*(float(x) if is_whole(x) else x for x in map(number, args)), least])

        def typed(result: Any) -> Any:
            if isinstance(result, np.integer):
                return int(result)
            result = result if isinstance(result, np.generic) else strong(operands[0]).dtype.type(result)
            return result.item() if type(operands[0]) in WEAK else result

        results = value(*map(strong, operands))
        return tuple(map(typed, results)) if isinstance(results, tuple) else typed(results)

    return call


def _to_int(x: Any = 0) -> Any:
    x = number(x)
    return x if type(x) is int else int(convert(x, _INT) if is_number(x) else x)


def _rounding(ufunc: Function) -> Function:
    return lambda x: _to_int(x if is_whole(x) else ufunc(number(x)))


def _round(x: Any, digits: int | None = None) -> Any:
    if digits is None:
        return _rounding(np.rint)(x)
    x = int(x) if type(x) is bool else number(x)
    result = np.round(strong(x), digits)
    return result.item() if type(x) in WEAK else result


def _extreme(hooks: Hooks, builtin: Function, ufunc: Function) -> Function:
    def call(*args: Any, **options: Any) -> Any:
        values = [number(x) for x in (args[0] if len(args) == 1 else args)]
        if options.get("key"):
            options["key"] = hooks.callee(options["key"])
        elif values and all(map(is_whole, values)) and int in map(type, values):
            return promote([builtin(values), *values])[0]  # a weak one must not wrap before it has lost
        elif values and all(map(is_number, values)):
            values = promote(values)
            result = functools.reduce(ufunc, values)
            return result.item() if type(values[0]) in WEAK else result
        return builtin(values, **options)

    return call


def _isinstance(value: Any, classes: Any) -> bool:
    if type(value) is CheckedRecords:
        return includes_arrays(classes) if value.shape else issubclass(np.void, classes)
    return includes_arrays(classes) if type(value) is CheckedArray else isinstance(value, classes)


def _range(*args: Any) -> range:
    if len(args) == 3 and not args[2]:
        raise Fault(KernelZeroDivisionError, "the step of a range is zero")
    return range(*args)


def _math() -> dict[Any, Function]:
    same = {name: op.value for name, op in ELEMENTWISE.items() if op.kinds == "f" and hasattr(math, name)}
    functions: dict[str, Function] = same | {
        "fabs": np.abs,
        "modf": np.modf,
        "frexp": np.frexp,
        "nextafter": np.nextafter,
        "remainder": lambda x, y: math.remainder(x, y) if y and not math.isinf(x) else math.nan,
        "degrees": np.degrees,
        "radians": np.radians,
        "hypot": lambda *sides: functools.reduce(np.hypot, sides, 0),
        "log": lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    }
    table = {getattr(math, name): _keeping_type(value) for name, value in functions.items()}
    on_complex = {name: functions[name] for name in dir(cmath) if name in functions} | {"phase": np.angle}
    on_complex["polar"] = lambda z: (np.abs(z), np.angle(z))
    table |= {getattr(cmath, name): _keeping_type(value, 0j) for name, value in on_complex.items()}
    table[math.ldexp] = lambda x, n: _keeping_type(lambda y: np.ldexp(y, n))(x)
    return table | {getattr(math, name): _rounding(getattr(np, name)) for name in ("floor", "ceil", "trunc")}


_MATH = _math()


def replacements(hooks: Hooks) -> dict[Any, Function]:
    def folding(name: str, neutral: int) -> Function:
        def fold(values: Iterable[Any], start: Any = neutral) -> Any:
            return functools.reduce(functools.partial(hooks.binary, name), values, start)

        return fold

    def absolute(x: Any) -> Any:
        x = number(x)
        return arithmetic.wrapped(abs(x)) if is_number(x) else hooks.callee(x.__abs__)()

    operators = {
        function: functools.partial(hooks.unary if name in ("USub", "UAdd", "Invert") else hooks.binary, name)
        for name, (function, _) in OPERATORS.items()
    }
    return {
        **_MATH,
        **operators,
        abs: absolute,
        operator.abs: absolute,
        divmod: lambda a, b: (hooks.binary("FloorDiv", a, b), hooks.binary("Mod", a, b)),
        pow: lambda a, b, modulus=None: hooks.binary("Pow", a, b) if modulus is None else pow(a, b, modulus),
        int: _to_int,
        round: _round,
        min: _extreme(hooks, min, np.minimum),
        max: _extreme(hooks, max, np.maximum),
        sum: folding("Add", 0),
        math.prod: folding("Mult", 1),
        isinstance: _isinstance,
        range: _range,
        type: lambda value: np.ndarray if type(value) is CheckedArray else type(value),
        map: lambda function, *rest: map(hooks.callee(function), *rest),
        filter: lambda function, values: filter(function and hooks.callee(function), values),
        functools.reduce: lambda function, *rest: functools.reduce(hooks.callee(function), *rest),
        language.unroll: tuple,
        language.stop_gradient: lambda x: x.copy() if type(x) in (CheckedArray, CheckedRecords, np.ndarray) else x,
    }


def with_signatures(function: Any, signatures: list[Any]) -> Any:
    """A function under `numba.njit`, which converts its numbers to the types that it was declared with."""

    def converted(value: Any, declared: Any) -> Any:
        if isinstance(value, tuple) and hasattr(declared, "types"):
            return tuple.__new__(type(value), map(converted, value, declared.types))
        kind = numba_calls.scalar_kind(declared)
        return of_scalar_type(kind.dtype.type)(value) if kind else value

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        given = [
            np.dtype(type(x)) if isinstance(x, int | float | complex) else getattr(x, "dtype", None) for x in bound.args
        ]
        signature = numba_calls.choose(signatures, given)
        return converted(function(*map(converted, bound.args, signature.args)), signature.return_type)

    return call

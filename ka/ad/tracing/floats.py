"""Differentiated floats: Python arithmetic that remembers its slopes."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ka.dtypes import NumPyFloat, NumPyNumber
from ka.errors import DifferentiationError
from ka.memory.arrays import Array
from ka.memory.backends import backend
from ka.memory.interop.conversion import require_plain
from ka.memory.numpy_protocols import ASK_LAYOUT, follow_function, follow_ufunc, mapped, operands_in
from ka.tracebacks import calling_line
from ka.tracked import Tracked, at_run_time, concrete, example, primal

if TYPE_CHECKING:
    from ka.ad.tracing.tracer import Tracer

serials = itertools.count()  # orders floats and regions by when they were made


def settled(number: Any) -> Any:
    """`number` without the tracers that have closed."""
    while isinstance(number, Float) and not number.tracer.is_open:
        number = number.value
    return number


def times(a: Any, b: Any) -> Any:
    """A chain-rule product, as in kernels."""
    if isinstance(settled(a), Float) or isinstance(settled(b), Float):
        return _apply("times", times, a, b)
    return at_run_time(_product, primal(a), primal(b))


def _product(a: Any, b: Any) -> Any:
    return a * b if a and b else (a**0 - 1) * (b**0 - 1)  # a zero of the product's type, which ka.jit relies on


def _sign(x: Any) -> float:
    return float(np.sign(x))


def _item(x: Any) -> Any:
    return x.item() if hasattr(x, "item") else x


def _share(wins: Any, a: Any, b: Any) -> tuple[float, float]:
    return (0.5, 0.5) if a == b else (1.0, 0.0) if wins else (0.0, 1.0)


def _over(a: Any, b: Any) -> Any:
    return np.true_divide(a, b)  # infinite, not an exception, where `b` is zero


# By NumPy's name: (result, *operands) -> slopes. Operands may be an outer tracer's floats.
_SLOPES: dict[str, Callable[..., Sequence[Any]]] = {
    "add": lambda y, a, b: (1.0, 1.0),
    "subtract": lambda y, a, b: (1.0, -1.0),
    "multiply": lambda y, a, b: (b, a),
    "times": lambda y, a, b: (b, a),
    "divide": lambda y, a, b: (_over(1.0, b), -_over(y, b)),
    "floor_divide": lambda y, a, b: (0.0, 0.0),
    "remainder": lambda y, a, b: (1.0, -(primal(a) // primal(b))),
    "power": lambda y, a, b: (times(b, np.power(a, b - 1.0)), times(y, np.log(a))),
    "negative": lambda y, x: (-1.0,),
    "positive": lambda y, x: (1.0,),
    "absolute": lambda y, x: (at_run_time(_sign, primal(x)),),
    "square": lambda y, x: (2 * x,),
    "reciprocal": lambda y, x: (-y * y,),
    "sqrt": lambda y, x: (_over(0.5, y),),
    "cbrt": lambda y, x: (_over(1 / 3, y * y),),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (math.log(2) * y,),
    "expm1": lambda y, x: (np.exp(x),),
    "log": lambda y, x: (_over(1.0, x),),
    "log2": lambda y, x: (_over(1 / math.log(2), x),),
    "log10": lambda y, x: (_over(1 / math.log(10), x),),
    "log1p": lambda y, x: (_over(1.0, 1 + x),),
    "sin": lambda y, x: (np.cos(x),),
    "cos": lambda y, x: (-np.sin(x),),
    "tan": lambda y, x: (1 + y * y,),
    "arcsin": lambda y, x: (_over(1.0, np.cos(y)),),
    "arccos": lambda y, x: (_over(-1.0, np.sin(y)),),
    "arctan": lambda y, x: (1 / (1 + x * x),),
    "sinh": lambda y, x: (np.cosh(x),),
    "cosh": lambda y, x: (np.sinh(x),),
    "tanh": lambda y, x: (np.cosh(x) ** -2.0,),
    "hypot": lambda y, a, b: (times(a, _over(1.0, y)), times(b, _over(1.0, y))),
    "maximum": lambda y, a, b: _share(a > b, a, b),
    "minimum": lambda y, a, b: _share(a < b, a, b),
}
_PIECEWISE_CONSTANT = frozenset(
    "less less_equal greater greater_equal equal not_equal isnan isinf isfinite sign floor ceil trunc rint".split()
)


def _is_real(value: Any) -> bool:
    return isinstance(value, Float | int | float | np.integer | NumPyFloat | np.bool_)


def _apply(name: str, compute: Callable[..., Any], *given: Any) -> Any:
    operands = [settled(operand) for operand in given]
    tracers = [operand.tracer for operand in operands if isinstance(operand, Float)]
    if not tracers:
        return compute(*operands)
    tracer = max(tracers, key=lambda candidate: candidate.level)
    own = [isinstance(operand, Float) and operand.tracer is tracer for operand in operands]
    values = [operand.value if is_own else operand for operand, is_own in zip(operands, own)]
    result = compute(*values)
    if not _is_real(result):
        raise _escape(f"a power with the complex result {result}")
    with np.errstate(all="ignore"):
        slopes = _SLOPES[name](result, *values)
    return tracer.derive(result, [(operand, slope) for operand, slope, is_own in zip(operands, slopes, own) if is_own])


def _escape(how: str) -> DifferentiationError:
    return DifferentiationError(
        f"{how} would lose the derivative of a differentiated float. Use Python's operators and NumPy's functions "
        "on it (np.exp, not math.exp), combine it with ka.Arrays, or pass it to a kernel.",
        calling_line(),
    )


def _by_arrays(call: Callable[[Any], Any], operands: Any) -> Any:
    """`call(operands)` by `ka.array`, on the default backend. A real result with no axes becomes a float again."""
    from ka.ad.tracing.tracer import numbers

    def lifted(x: Any) -> Any:
        return backend().asarray(x, copy=True) if isinstance(x, np.ndarray) else x

    def lowered(x: Any) -> Any:
        return numbers(x)[()] if isinstance(x, Array) and not x.ndim and x.dtype.kind != "c" else x

    return mapped(lowered, call(mapped(lifted, operands)))


def _arithmetic(name: str, compute: Callable[..., Any], reflected: bool = False) -> Callable[[Float, Any], Any]:
    def method(self: Float, other: Any) -> Any:
        if not _is_real(other):
            plain = settled(self)
            if not isinstance(plain, Float):
                return compute(*(plain, other)[:: -1 if reflected else 1])
            if isinstance(other, np.ndarray | complex):
                return self.__array_ufunc__(getattr(np, name), "__call__", *(self, other)[:: -1 if reflected else 1])
            return NotImplemented
        return _apply(name, compute, *(self, other)[:: -1 if reflected else 1])

    return method


def _comparison(compare: Callable[[Any, Any], Any]) -> Any:
    def method(self: Float, other: Any) -> Any:
        for number in (self, other):
            if isinstance(number, Float):
                number.tracer.uses += 1
        return compare(self.primal, primal(other))

    return method


class Float(Tracked):
    """A float and its derivative for one tracer. `value` may be an outer tracer's `Float`."""

    __slots__ = ("derivative", "serial", "tracer", "value")

    ndim = 0
    shape = ()

    def __init__(self, tracer: Tracer, value: Any, derivative: Any) -> None:
        self.tracer = tracer
        self.value = value
        self.derivative = derivative  # forward: the tangent. Reverse: (operand, slope) pairs
        self.serial = next(serials)

    @property
    def concrete(self) -> Any:
        return concrete(self.value)

    @property
    def example(self) -> Any:
        return example(self.value)

    @property
    def primal(self) -> Any:
        return primal(self.value)

    __add__, __radd__ = _arithmetic("add", operator.add), _arithmetic("add", operator.add, True)
    __sub__, __rsub__ = _arithmetic("subtract", operator.sub), _arithmetic("subtract", operator.sub, True)
    __mul__, __rmul__ = _arithmetic("multiply", operator.mul), _arithmetic("multiply", operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic("divide", operator.truediv), _arithmetic("divide", operator.truediv, True)
    __floordiv__ = _arithmetic("floor_divide", operator.floordiv)
    __rfloordiv__ = _arithmetic("floor_divide", operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic("remainder", operator.mod), _arithmetic("remainder", operator.mod, True)
    __pow__, __rpow__ = _arithmetic("power", operator.pow), _arithmetic("power", operator.pow, True)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)

    def __hash__(self) -> int:
        return id(self)  # equal values may have different derivatives

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return _apply("negative", operator.neg, self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return _apply("absolute", abs, self)

    def item(self) -> Any:
        """As a Python float, with its derivative."""
        return _apply("positive", _item, self)

    def __bool__(self) -> bool:
        return bool(self.primal)

    def __int__(self) -> int:
        return int(self.primal)

    def __floor__(self) -> Any:
        return math.floor(self.primal)

    def __ceil__(self) -> Any:
        return math.ceil(self.primal)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.primal, digits)

    def __float__(self) -> float:
        if isinstance(settled(self), Float):
            raise _escape("float(), or a function that takes a plain float,")
        return float(self.concrete)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if isinstance(settled(self), Float):
            raise _escape("making a NumPy array")
        return np.array(self.concrete, dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        operands = tuple(x[()] if isinstance(x, np.ndarray) and not x.ndim else settled(x) for x in operands)
        name = ufunc.__name__
        if name in _PIECEWISE_CONSTANT or not any(isinstance(operand, Float) for operand in operands):
            return getattr(ufunc, method)(*map(primal, operands), **options)
        if method == "__call__" and not options and name in _SLOPES and all(map(_is_real, operands)):
            return _apply(name, ufunc, *operands)
        if any(isinstance(x, Array) for x in (*operands, *options.get("out", ()))):
            return NotImplemented
        require_plain(operands)
        if not all(_is_real(x) or isinstance(x, np.ndarray | complex | list | tuple | NumPyNumber) for x in operands):
            return NotImplemented
        return _by_arrays(lambda given: follow_ufunc(ufunc, method, given, options), operands)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if any(issubclass(cls, Array) for cls in types):
            return NotImplemented
        args, options = mapped(settled, (args, options))
        if function in ASK_LAYOUT or not any(isinstance(x, Float) for x in operands_in((args, options))):
            return function._implementation(*map(example if function in ASK_LAYOUT else settled, args), **options)
        if function is np.copyto:
            return follow_function(function, args, options)
        return _by_arrays(lambda given: follow_function(function, given, options), args)

    def __format__(self, spec: str) -> str:
        return format(self.concrete, spec)

    def __repr__(self) -> str:
        return repr(self.concrete)

    def __copy__(self) -> Float:
        return self

    def __deepcopy__(self, memo: Any) -> Float:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)

"""The objects that stand for numbers while a function is recorded.

None is an instance of its value's type, so C code can get the value only through a method, and each of those ties it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache, partial
from types import WrapperDescriptorType
from typing import Any

import numpy as np

from ka.dtypes import category
from ka.memory.numpy_protocols import ASK_LAYOUT
from ka.memory.operators import Operators
from ka.program.numbers.expressions import RESULT_TYPES, Computation, Expression
from ka.tracked import RuntimeNumber, Tracked, example, tied

_MAX_TABLE = 1 << 16  # elements of an array that an expression keeps, as for `np.interp`
_OF_TYPE = frozenset({"dtype", "shape", "ndim", "size", "itemsize", "nbytes"})
_PARTS = {name: operator.attrgetter(name) for name in ("real", "imag", "numerator", "denominator")}
_METHODS = frozenset("conjugate conj item tolist astype is_integer bit_length bit_count round clip copy".split())
_PURE = frozenset(
    getattr(np, name)
    for name in """clip round around interp isclose allclose real imag angle sinc nan_to_num fix polyval i0 isposinf
    isneginf sum prod mean max min any all dot searchsorted""".split()
)


def applied(function: Callable[..., Any], *operands: Any) -> Any:
    """The result is traced if it is a number, and varies."""
    computation: Computation | None = None
    terms = list(operands)
    for n, operand in enumerate(operands):
        if isinstance(operand, TracedNumber):
            term = operand._expression
            if term.is_variable and computation in (None, term.computation):
                computation, terms[n] = term.computation, term
            else:
                terms[n] = term.tie()
    if computation is None:
        return function(*terms)
    try:
        value = function(*[term.value if type(term) is Expression else term for term in terms])
    except BaseException:  # which the function may catch
        _all_tied(operands)
        raise
    if type(value) not in RESULT_TYPES:
        _all_tied(operands)
        return value
    return traced(
        computation.add(value, function, [term.copy() if type(term) is np.ndarray else term for term in terms])
    )


def traced(expression: Expression) -> Any:
    if expression.is_tied:
        return expression.value
    kind: Any = type(expression.value)
    number = object.__new__(_class_for(kind))
    number._expression = expression
    return number


def expression_of(number: Any) -> Expression | None:
    return number._expression if isinstance(number, TracedNumber) else None


def _all_tied(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_all_tied, value))
    return {name: _all_tied(each) for name, each in value.items()} if type(value) is dict else tied(value)


def _is_number(value: Any) -> bool:
    return type(value) in RESULT_TYPES or isinstance(value, TracedNumber)


def _is_constant(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.size <= _MAX_TABLE and category(value.dtype) in "biufc"
    if type(value) in (list, tuple):
        return all(type(each) in RESULT_TYPES for each in value)
    return value is None or isinstance(value, str | type | np.dtype)


def _called(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """A function that has no effects, unless it is given `out`."""
    operands = (*args, *options.values())
    if "out" in options or not all(_is_number(each) or _is_constant(each) for each in operands):
        return function(*_all_tied(args), **_all_tied(options))
    operands = tuple([tuple(each) if type(each) is list else each for each in operands])
    return applied(_with_keywords(function, tuple(options)) if options else function, *operands)


@cache
def _with_keywords(function: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
    return lambda *given: function(*given[: -len(names)], **dict(zip(names, given[-len(names) :])))


@cache
def _method(name: str) -> Callable[..., Any]:
    return lambda number, *args, **options: getattr(number, name)(*args, **options)


@cache
def _nth(function: Callable[..., Any], n: int) -> Callable[..., Any]:
    return lambda *operands: function(*operands)[n]


def _several(function: Callable[..., Any], count: int, *operands: Any) -> tuple[Any, ...]:
    return tuple([applied(_nth(function, n), *operands) for n in range(count)])


def _where(condition: Any, a: Any, b: Any) -> Any:
    """A scalar, where NumPy gives an array of no axes."""
    return np.where(condition, a, b)[()]


def _binary(function: Callable[[Any, Any], Any], mirror: str | None = None) -> Any:
    """`mirror` names the other operand's method, which Python tries next. Without one, this is the reflected form."""

    def method(self: TracedNumber, other: Any) -> Any:
        operands = (self, other) if mirror else (other, self)
        if _is_number(other):
            return _several(divmod, 2, *operands) if function is divmod else applied(function, *operands)
        if isinstance(other, Tracked | Operators):
            return NotImplemented
        if mirror and not isinstance(other, int | float | complex | np.generic):
            # Python code can take a traced number, and sequences ask for its index. Other C code needs its value.
            found = getattr(type(other), mirror, None)
            if type(found) is not WrapperDescriptorType or found.__objclass__ in (object, str, tuple, list):
                return NotImplemented
        return function(*map(tied, operands))

    return method


def _operator(name: str) -> tuple[Any, Any]:
    function = divmod if name == "divmod" else getattr(operator, f"__{name}__")
    return _binary(function, f"__r{name}__"), _binary(function)


def _unary(function: Any) -> Any:
    return lambda self, *args: applied(function, self, *args)


def _needed(function: Any) -> Any:
    """Ties the result, which is less than the number: `int(t)` holds for a whole range of `t`."""
    return lambda self: tied(applied(function, self))


def _of_value(function: Any) -> Any:
    return lambda self, *args: function(self.concrete, *args)


class TracedNumber(RuntimeNumber):
    """Once its recording has ended, it acts as the value that it had."""

    __slots__ = ("_expression",)

    _expression: Expression
    applied = staticmethod(applied)

    @property
    def concrete(self) -> Any:
        return self._expression.tie()

    @property
    def example(self) -> Any:
        return self._expression.value

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("sub")
    __mul__, __rmul__ = _operator("mul")
    __truediv__, __rtruediv__ = _operator("truediv")
    __floordiv__, __rfloordiv__ = _operator("floordiv")
    __mod__, __rmod__ = _operator("mod")
    __divmod__, __rdivmod__ = _operator("divmod")
    __and__, __rand__ = _operator("and")
    __or__, __ror__ = _operator("or")
    __xor__, __rxor__ = _operator("xor")
    __lshift__, __rlshift__ = _operator("lshift")
    __rshift__, __rrshift__ = _operator("rshift")
    _power, __rpow__ = _operator("pow")
    __lt__, __gt__ = _binary(operator.lt, "__gt__"), _binary(operator.gt, "__lt__")
    __le__, __ge__ = _binary(operator.le, "__ge__"), _binary(operator.ge, "__le__")
    __eq__, __ne__ = _binary(operator.eq, "__eq__"), _binary(operator.ne, "__ne__")
    __neg__, __pos__, __abs__, __invert__ = map(_unary, (operator.neg, operator.pos, abs, operator.invert))
    __floor__, __ceil__, __trunc__, __round__ = map(_unary, (math.floor, math.ceil, math.trunc, round))
    __bool__, __int__, __float__, __complex__ = map(_needed, (bool, int, float, complex))
    __hash__, __repr__, __str__, __format__ = map(_of_value, (hash, repr, str, format))

    def __pow__(self, other: Any, modulus: Any = None) -> Any:
        return self._power(other) if modulus is None else _called(pow, self, other, modulus)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # NumPy's scalars offer their memory under such names
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        found = getattr(self.example, name)
        if name in _OF_TYPE:
            return found
        if name in _PARTS:
            return applied(_PARTS[name], self)
        return partial(_called, _method(name), self) if name in _METHODS else getattr(self.concrete, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.concrete, dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if any(isinstance(x, Tracked | Operators) and not _is_number(x) for x in (*operands, *options.get("out", ()))):
            return NotImplemented
        numbers = [x[()] if type(x) is np.ndarray and not x.ndim else x for x in operands]
        if method == "__call__" and all(map(_is_number, numbers)):
            if ufunc.nout == 1:
                return _called(ufunc, *numbers, **options)
            if not options:
                return _several(ufunc, ufunc.nout, *numbers)
        return getattr(ufunc, method)(*_all_tied(operands), **_all_tied(options))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if not all(issubclass(cls, TracedNumber | np.ndarray) for cls in types):
            return NotImplemented
        if function in ASK_LAYOUT:
            return function(*map(example, args), **_all_tied(options))
        if function is np.where and len(args) == 3 and all(map(_is_number, args)):
            return applied(_where, *args)
        if function in _PURE:
            return _called(function, *args, **options)
        return getattr(function, "_implementation", function)(*_all_tied(args), **_all_tied(options))

    def __copy__(self) -> TracedNumber:
        return self

    def __deepcopy__(self, memo: Any) -> TracedNumber:
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return operator.getitem, ((self.concrete,), 0)


@cache
def _class_for(kind: type) -> type[TracedNumber]:
    """It has the name of `kind`, for messages, and converts as `kind` does, for `type(x)(y)`."""
    members: dict[str, Any] = {
        "__slots__": (),
        "__class__": property(lambda self: kind),
        "__new__": lambda cls, *args: _called(kind, *args),
    }
    if hasattr(kind, "__index__"):
        members["__index__"] = _of_value(operator.index)
    if issubclass(kind, np.generic):
        members["__getitem__"] = lambda self, key: self if type(key) is tuple and not key else self.concrete[key]
        members["__iter__"] = None
    return type(kind.__name__, (TracedNumber,), members)

"""The operators and methods of `ka.Array` that compute. `ka.array` does the work, and is imported at first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ka.containers import is_container
from ka.dtypes import NumPyNumber
from ka.errors import LaunchError
from ka.memory import numpy_protocols
from ka.memory.interop.conversion import require_plain
from ka.memory.operations import operations
from ka.tracked import Tracked

_BASIC = frozenset({int, slice, type(None), type(...)})
_API_VERSIONS = (None, "2021.12", "2022.12", "2023.12", "2024.12")


def _is_operand(value: Any) -> bool:
    if isinstance(value, _OPERANDS):
        return True
    require_plain(value)
    return hasattr(value, "__dlpack__") or is_container(value)


def _operator(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    return lambda x, y: operations().BY_UFUNC[ufunc](x, y) if type(y) is type(x) or _is_operand(y) else NotImplemented


def _operators(ufunc: np.ufunc) -> tuple[Callable[[Any, Any], Any], ...]:
    """The plain, reflected and in-place forms."""
    return (
        _operator(ufunc),
        lambda x, y: operations().BY_UFUNC[ufunc](y, x) if _is_operand(y) else NotImplemented,
        lambda x, y: operations().BY_UFUNC[ufunc](x, y, out=x) if _is_operand(y) else NotImplemented,
    )


def _method(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(operations().namespace, name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"`ka.array.{name}` of this array, with the same options."
    return method


def is_advanced(key: Any) -> bool:
    """Whether a subscript holds a mask or an array of indices."""
    for part in key if isinstance(key, tuple) else (key,):
        if type(part) not in _BASIC and (isinstance(part, _ADVANCED) or is_container(part)):
            return True
    return False


class Operators:
    __slots__ = ()

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __neg__, __pos__, __abs__, __invert__ = map(_method, ("negative", "positive", "abs", "bitwise_invert"))
    __hash__ = object.__hash__  # by identity, so that an array can be a key

    sum, prod, mean, var, std, min, max = map(_method, ("sum", "prod", "mean", "var", "std", "min", "max"))
    any, all, argmin, argmax, nonzero = map(_method, ("any", "all", "argmin", "argmax", "nonzero"))
    cumsum, cumprod, argsort, take, repeat = map(_method, ("cumsum", "cumprod", "argsort", "take", "repeat"))
    clip, round, conj, conjugate, dot, squeeze = map(_method, ("clip", "round", "conj", "conj", "dot", "squeeze"))
    swapaxes, diagonal, trace, searchsorted = map(_method, ("swapaxes", "diagonal", "trace", "searchsorted"))
    real, imag, mT = property(_method("real")), property(_method("imag")), property(_method("matrix_transpose"))

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __round__(self: Any, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __contains__(self, value: Any) -> bool:
        return _is_operand(value) and bool((self == value).any())

    def sort(self, axis: int = -1, **options: Any) -> None:
        """Sort in place.

        Args:
            axis: the axis along which to sort.
            **options: the other options of `ka.array.sort`.
        """
        operations().namespace.sort(self, axis, out=self, **options)

    @property
    def device(self: Any) -> Any:
        """The Array API's name for `backend`."""
        return self.backend

    def to_device(self, device: Any, /, *, stream: Any = None) -> Any:
        """This array if it is on that backend already, and otherwise a copy there.

        Args:
            device: a backend or its name.
            stream: the stream that makes the copy. The default is the current one.
        """
        if stream is None:
            return operations().namespace.asarray(self, device=device)
        if not hasattr(stream, "backend") or not hasattr(stream, "__enter__"):
            raise LaunchError(f"stream must be a ka.Stream, such as backend.stream() gives, not {stream!r}.")
        with stream:
            return self.to_device(device)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in _API_VERSIONS:
            raise ValueError(f"ka.array follows version {_API_VERSIONS[-1]} of the Array API, not {api_version!r}.")
        return operations().namespace

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        """A plain call of a ufunc that `ka.array` has always runs on the array's backend."""
        outs, own = options.get("out", ()), operations().BY_UFUNC.get(ufunc)
        if own and method == "__call__" and len(options) == len(outs) and all(map(_is_operand, inputs)):
            return own(*inputs, out=outs[0] if outs else None)
        require_plain(inputs)
        is_followed = numpy_protocols.is_followed((inputs, options))
        return (numpy_protocols.follow_ufunc if is_followed else numpy_protocols.ufunc_on_host)(
            ufunc, method, inputs, options
        )

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return numpy_protocols.array_function(function, types, args, options)


_OPERANDS = (Operators, int, float, complex, NumPyNumber, np.bool_, np.ndarray, list, tuple, Tracked)
_ADVANCED = (Operators, np.ndarray, list, tuple, range, bool, np.bool_)

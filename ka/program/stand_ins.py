"""What a jitted function gets in place of a NumPy array while it is recorded.

NumPy's own arithmetic and assignments would go unseen. A stand-in has the same memory, and `ka.array` does its work.
It is no `ndarray`, so NumPy can get its values only by asking, which the recorder refuses.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from ka.abi.contract import Allocation
from ka.device import recording
from ka.fields import is_numeric
from ka.memory import backends
from ka.memory.arrays import Array
from ka.memory.interop.foreign import Borrowed, Irregular, borrow
from ka.memory.numpy_protocols import ASK_LAYOUT, follow_function, mapped, not_followed, operands_in
from ka.memory.operators import Operators
from ka.memory.views import address_of, allocation_of, as_numpy, is_contiguous, is_writable, layout_of
from ka.program.names import is_users

_KEEP_AXES = frozenset("reshape transpose copy astype squeeze __copy__ __deepcopy__".split())


class NumPyStandIn(Borrowed):
    __slots__ = ("_original",)

    _original: np.ndarray[Any, Any]

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance` tells the user's code what it would of the original."""
        if not is_users(sys._getframe(1).f_globals):
            return type(self)
        return self.dtype.type if type(self) is _ScalarStandIn else np.ndarray

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function in ASK_LAYOUT or not recording.is_compiling():
            return function(*mapped(plain, args), **mapped(plain, options))
        keeps_axes = function.__name__.endswith("_like")
        return _as_numpy_would(
            lambda *args, **options: follow_function(function, args, options), args, options, keeps_axes
        )

    def __getitem__(self, key: Any) -> Array:
        found = super().__getitem__(key)
        if allocation_of(found) is allocation_of(self):
            return found
        return _retyped(found, NumPyStandIn if found.shape else _ScalarStandIn)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name in (self.dtype.names or ()) and not hasattr(np.ndarray, name):
            return self.__setitem__(name, value)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in (self.dtype.names or ()) and not hasattr(np.ndarray, name):  # as of a recarray
            return self[name]
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        if name == "flags" or not recording.is_compiling():
            return getattr(as_numpy(self), name)
        raise not_followed(f"NumPy's .{name}")


class _IrregularStandIn(NumPyStandIn, Irregular):
    __slots__ = ()


class _ScalarStandIn(NumPyStandIn):
    """For a NumPy scalar, which nothing changes in place."""

    __slots__ = ()


def _retyped(array: Array, cls: type[NumPyStandIn], allocation: Allocation | None = None) -> NumPyStandIn:
    shape, strides, dtype, backend = layout_of(array)
    place = allocation or allocation_of(array), address_of(array)
    return cls._at(backend, *place, shape, strides, dtype, is_writable(array))


def stand_in(array: Any, allocation: Allocation | None = None) -> NumPyStandIn:
    borrowed = borrow(np.asarray(array))  # it may be one record
    made = _retyped(borrowed, _IrregularStandIn if type(borrowed) is Irregular else NumPyStandIn, allocation)
    made._original = array
    return made


def as_numpy_result(array: Array) -> NumPyStandIn:
    """In place of `array.numpy()`."""
    if not array.backend.device.is_host:
        array = backends.backend("cpu").asarray(array)
    return _retyped(array, NumPyStandIn)


def converted_like_numpy(name: str, array: NumPyStandIn, dtype: Any = None, **options: Any) -> Array | None:
    """What `np.asarray` or its relative of this name gives. None for the options that only NumPy has."""
    copy, order = options.pop("copy", name == "array" or None), options.pop("order", None)
    is_scalar, dtype = type(array) is _ScalarStandIn, array.dtype if dtype is None else np.dtype(dtype)
    if options or order not in (None, "C", "K") or not is_numeric(dtype) or (name[:3] == "asc" and not array.ndim):
        return None
    needs_rows = (order == "C" or name == "ascontiguousarray") and not is_contiguous(array)
    if not (copy or needs_rows or is_scalar or dtype != array.dtype):
        return array
    return None if copy is False else _retyped(Array.astype(array, dtype, copy=True), NumPyStandIn)


def numpy_form(value: Any) -> Callable[[Array], Any] | None:
    """What turns a like array into what this stand-in stands for. None if it is no stand-in."""
    if not isinstance(value, NumPyStandIn | np.ndarray):
        return None
    return _to_scalar if type(value) is _ScalarStandIn else _to_ndarray


def _to_ndarray(array: Array) -> np.ndarray[Any, Any]:
    allocation_of(array).shared = True
    return as_numpy(array)


def _to_scalar(array: Array) -> Any:
    return as_numpy(array)[()]


def plain(value: Any) -> Any:
    """The NumPy array or scalar that a stand-in stands for. Anything else stays as it is."""
    if not isinstance(value, NumPyStandIn):
        return value
    original = getattr(value, "_original", None)
    return cast(Any, numpy_form(value))(value) if original is None else original


def _as_numpy_would(function: Callable[..., Any], args: Any, options: Any, keeps_axes: bool) -> Any:
    """The result is NumPy's unless an operand is a ka.Array."""
    result = function(*args, **options)
    is_numpy = keeps_axes or not any(type(operand) is Array for operand in operands_in((args, options)))

    def converted(each: Any) -> Any:
        if type(each) is not Array or not is_numpy:
            return each
        return _retyped(each, NumPyStandIn if each.shape or keeps_axes else _ScalarStandIn)

    return mapped(converted, result)


def _method(name: str) -> Callable[..., Any]:
    function = getattr(Array, name)

    def method(*args: Any, **options: Any) -> Any:
        return _as_numpy_would(function, args, options, name in _KEEP_AXES and type(args[0]) is not _ScalarStandIn)

    return method


def _add_methods() -> None:
    for name, member in vars(Operators).items():
        if isinstance(member, property) and name != "device":
            setattr(NumPyStandIn, name, property(lambda x, get=member.fget: _as_numpy_would(get, (x,), {}, True)))  # type: ignore[misc]
        elif callable(member) and name not in ("__hash__", "to_device", "__array_namespace__", "__array_function__"):
            setattr(NumPyStandIn, name, _method(name))
            if name.startswith("__i") and (pure := "__" + name[3:]) in vars(Operators):
                setattr(_ScalarStandIn, name, _method(pure))
    for name in _KEEP_AXES:
        if hasattr(Array, name):
            setattr(NumPyStandIn, name, _method(name))


_add_methods()

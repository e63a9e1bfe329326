"""What a jitted function gets in place of a tensor, or any array but ka's and NumPy's, while it is recorded.

That library's own operations would go unseen. A stand-in has the same memory, and refuses those that make an array.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ka.errors import LaunchError
from ka.memory.arrays import Array
from ka.memory.interop.foreign import Borrowed
from ka.memory.operators import Operators
from ka.memory.views import address_of, allocation_of, is_writable, layout_of
from ka.tracebacks import calling_line, is_own


def refusal(what: str) -> LaunchError:
    return LaunchError(
        f"ka.jit cannot replay {what} of another library's array. Launch kernels on it, use ka.array's functions, or "
        "move this into a function marked with ka.eager.",
        calling_line(),
    )


class TensorStandIn:
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, *rest: Any, **options: Any) -> Any:
        raise refusal(f"torch's {getattr(function, '__name__', 'function')}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or is_own(str(sys._getframe(1).f_globals.get("__name__"))):
            raise AttributeError(name)
        raise refusal(f"the .{name}")


def _refusing(name: str) -> Callable[..., Any]:
    def method(*args: Any, **options: Any) -> Any:
        if is_own(str(sys._getframe(1).f_globals.get("__name__"))) or any(type(arg) is Array for arg in args):
            return getattr(Array, name)(*args, **options)
        raise refusal(f"the {name.strip('_')}")

    return method


for _name, _member in vars(Operators).items():
    _is_in_place = _name.startswith("__i") and _name != "__invert__"
    if (
        callable(_member)
        and not _is_in_place
        and _name not in ("__hash__", "__array_namespace__", "__array_function__")
    ):
        setattr(TensorStandIn, _name, _refusing(_name))


class _HostStandIn(TensorStandIn, Borrowed):
    __slots__ = ()


class _DeviceStandIn(TensorStandIn, Array):
    __slots__ = ()


def tensor_stand_in(array: Array) -> Array:
    shape, strides, dtype, backend = layout_of(array)
    cls = _HostStandIn if isinstance(array, Borrowed) else _DeviceStandIn
    return cls._at(backend, allocation_of(array), address_of(array), shape, strides, dtype, is_writable(array))

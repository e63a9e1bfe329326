"""What every operation does first and last: take its operands and axes, and hand over its result."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np

from ka.device import host_routines
from ka.device.recording import is_differentiating
from ka.dtypes import NumPyNumber, can_cast, category
from ka.errors import LaunchError
from ka.launch.dispatch import Kernel, kernel
from ka.matrices import LinAlgError
from ka.memory import backends, geometry
from ka.memory.arrays import Array
from ka.memory.backends import Backend
from ka.memory.geometry import Ints
from ka.memory.interop.foreign import Borrowed, Irregular, as_array
from ka.memory.interop.tensors import mark_written
from ka.memory.views import assign_to, view_of
from ka.tracked import Tracked, example

DType: TypeAlias = "np.dtype[Any]"
Layout: TypeAlias = tuple[Ints, Ints]  # a shape and its strides

BOOL, INDEX = np.dtype(bool), np.dtype(np.int64)

# A plan holds all that follows from shapes, strides and types, so that a repeated call only allocates and launches.
planned = lru_cache(maxsize=512)


@cache
def kernel_of(function: Callable[..., None], checked: bool = False, masked: bool = True) -> Kernel:
    """Indices are `checked` where they come from the user, or where the user's function is inlined.

    A kernel whose groups are always whole need not be `masked`, and the results of its group operations stay uniform.
    """
    return kernel(function, boundscheck=checked, masked=masked)


def host_threads(backend: Backend) -> int:
    return host_routines.host_threads(backend.device)


def is_scalar(value: Any) -> bool:
    return isinstance(value, (int, float, complex, NumPyNumber, np.bool_, Tracked))


def home(values: Sequence[Any]) -> Backend:
    """Where the ka.Arrays are, else where the other arrays are, else the default backend."""
    own = {value.backend for value in values if type(value) is Array}
    if len(own) > 1:
        names = " and ".join(sorted(backend.name for backend in own))
        raise LaunchError(f"the operands are on {names}. Move one with backend.asarray.")
    if own:
        return own.pop()
    others = (as_array(value) for value in values if not is_scalar(value))
    return next((array.backend for array in others if array is not None), None) or backends.backend()


def holds_arrays(values: Any) -> bool:
    return isinstance(values, list | tuple) and any(
        isinstance(value, Array | Tracked) or holds_arrays(value) for value in values
    )


def placed(value: Any, backend: Backend) -> Array:
    if type(value) is Array and value.backend is backend:
        return value
    if holds_arrays(value):
        from ka.array import creation

        return creation.asarray(value, device=backend)
    # A reverse pass may read it long after its owner has changed it.
    return backend.asarray(value, copy=True if is_differentiating() else None)


def array_of(value: Any) -> Array:
    return value if type(value) is Array else placed(value, home((value,)))


def arrays_of(*values: Any) -> list[Array]:
    backend = home(values)
    return [placed(value, backend) for value in values]


def inexact(x: Array) -> Array:
    """In a type that libraries compute in."""
    if x.dtype.char in "fdFD":
        return x
    if category(x.dtype) not in "biuf":
        raise TypeError(f"this needs an array of numbers, not of {x.dtype}.")
    return x.astype(np.float64 if category(x.dtype) != "f" and x.backend.limits.has_float64 else np.float32)


def stack_of(x: Any, name: str) -> tuple[Array, Ints]:
    """Inexact matrices along one axis, and the shape in which they were stacked. `name` is of who needs them."""
    if (array := inexact(array_of(x))).ndim < 2:
        raise LinAlgError(f"{name} needs a matrix or a stack of them, not an array of shape {array.shape}.")
    return array.reshape(math.prod(array.shape[:-2]), *array.shape[-2:]), array.shape[:-2]


def promotable(value: Any) -> Any:
    """What stands for an operand in `np.result_type`."""
    return value.dtype if isinstance(value, Array) else example(value)


def axis_of(axis: Any, ndim: int) -> int:
    number = operator.index(axis)
    if not -ndim <= number < ndim:
        raise np.exceptions.AxisError(number, ndim)
    return number % ndim


def axes_of(axis: Any, ndim: int) -> Ints:
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int:
        return (axis_of(axis, ndim),)
    axes = tuple([axis_of(each, ndim) for each in (axis if isinstance(axis, (tuple, list)) else (axis,))])
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis {axis} names an axis twice.")
    return axes


def pieces(length: int, size: int) -> int:
    return -(-length // size)


def sliced(x: Array, axis: int, start: int | None, stop: int | None) -> Array:
    return x[(*[slice(None)] * axis, slice(start, stop))]


def moved_last(x: Array, axis: int) -> Array:
    return x.transpose(*range(axis), *range(axis + 1, x.ndim), axis)


def stretched(x: Array, shape: Ints) -> Array:
    """A broadcast view."""
    if x.shape == shape:
        return x
    if x.ndim > len(shape):
        raise ValueError(f"cannot broadcast an array of shape {x.shape} to shape {shape}.")
    return view_of(x, 0, shape, geometry.broadcast_strides(x.shape, x.strides, shape))


def output(out: Any) -> Array:
    """`out=` as an array, which may be another library's."""
    target = as_array(out)
    if target is None:
        raise TypeError(f"out must be an array, not a {type(out).__name__}.")
    if target is not out:
        mark_written([out])
    return target


def is_direct(out: Any, backend: Backend) -> bool:
    """Whether a kernel may write `out` itself. Under differentiation only a ka.Array may take a result so."""
    if type(out) is Array:
        return out.backend is backend
    return (
        isinstance(target := output(out), Borrowed)
        and not isinstance(target, Irregular)
        and backend.device.is_host
        and not is_differentiating()
    )


def deliver(result: Array, out: Any, casting: Any = "same_kind") -> Any:
    """`result`, or `out` once it holds it."""
    if out is None:
        return result
    target = output(out)
    if target.shape != result.shape:
        raise ValueError(f"out has the shape {target.shape}, but the result has {result.shape}.")
    check_cast(result.dtype, target.dtype, casting)
    assign_to(target, result)
    return out


def check_cast(result: DType, out: DType, casting: Any = "same_kind") -> None:
    if not can_cast(result, out, casting):
        raise TypeError(f"a result of {result} cannot be stored in an array of {out}. Convert it with astype.")

"""A user's function as a pure map from a list of arrays to another, which is what other frameworks differentiate.

Its derivatives are such maps too, so a framework gets any order by wrapping them as it wrapped the function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ka.ad.tracing.transformations import jvp, vjp
from ka.device.recording import is_compiling
from ka.dtypes import NumPyNumber, can_cast, category
from ka.errors import DifferentiationError, LaunchError
from ka.memory.arrays import Array
from ka.memory.backends import Backend, backend
from ka.memory.interop.foreign import as_array
from ka.memory.views import address_of, allocation_of, array_at, is_writable
from ka.tracked import example

Operation: TypeAlias = Callable[[Sequence[Array]], list[Array]]  # may write those inputs that are writable


def refuse_in_jit(bridge: str) -> None:
    if is_compiling():
        raise LaunchError(
            f"ka.jit cannot replay an operation from {bridge}, as that framework must see each call. Put ka.jit "
            f"inside, as in {bridge}(ka.jit(f)), or call f itself here."
        )


def shared(foreign: Any, writable: bool = False) -> Array:
    """A `ka.Array` on the memory, and so on the device, of another library's array."""
    array = as_array(foreign)
    assert array is not None
    array = array.backend.asarray(array)
    return array_at(
        array.backend, allocation_of(array), address_of(array), array.shape, array.strides, array.dtype, writable
    )


def own(array: Array) -> Array:
    return array if is_writable(array) else array.copy()


def as_result(leaf: Any, inputs: Sequence[Array]) -> Array:
    """One leaf of what the function returned. A number becomes a 0-d array."""
    home: Backend = inputs[0].backend if inputs else backend("cpu")
    is_number = isinstance(example(leaf), int | float | complex | NumPyNumber | np.bool_)
    if not is_number and as_array(leaf) is None:
        raise DifferentiationError(
            f"the function returned a {type(leaf).__name__}. Return arrays, in tuples, lists or dicts."
        )
    return leaf if isinstance(leaf, Array) else home.asarray(leaf)


def is_inexact(array: Array) -> bool:
    return category(array.dtype) in "fc"


def _partly(operation: Operation, inputs: Sequence[Array], varied: Sequence[int]) -> Callable[..., list[Array]]:
    def of_varied(*arrays: Array) -> list[Array]:
        given = dict(zip(varied, arrays))
        return operation([given.get(n, array) for n, array in enumerate(inputs)])

    return of_varied


def recorded(operation: Operation, inputs: Sequence[Array], varied: Sequence[int]) -> tuple[list[Array], Operation]:
    """The outputs, and a map from cotangents of the inexact ones to the gradients of the inputs at `varied`."""
    outputs, pullback = vjp(_partly(operation, inputs, varied), *[inputs[n] for n in varied])
    takes_seed = list(map(is_inexact, outputs))

    def pull(cotangents: Sequence[Array]) -> list[Array]:
        seeds = iter(cotangents)
        return list(pullback([next(seeds) if takes else None for takes in takes_seed]))

    return outputs, pull


def pulled_back(operation: Operation, count: int, varied: Sequence[int]) -> Operation:
    """From the `count` inputs and then the cotangents, to the gradients. It runs the operation again."""
    return lambda arrays: recorded(operation, arrays[:count], varied)[1](arrays[count:])


def pushed_forward(operation: Operation, count: int, varied: Sequence[int]) -> Operation:
    """From the `count` inputs and then the tangents of those at `varied`, to the tangents of the inexact outputs."""

    def push(arrays: Sequence[Array]) -> list[Array]:
        inputs = arrays[:count]
        _, tangents = jvp(_partly(operation, inputs, varied), [inputs[n] for n in varied], list(arrays[count:]))
        return [tangent for tangent in tangents if tangent is not None]

    return push


def as_declared(result: Any, shape: tuple[int, ...], dtype: Any, inputs: Sequence[Array], lead: int = 0) -> Array:
    """`as_result`, for one that `out_shapes` describes. It has `lead` axes from `vmap` in front."""
    array = as_result(result, inputs)
    if not hasattr(result, "dtype") and can_cast(array.dtype, dtype, "same_kind"):
        array = array.astype(dtype)  # a Python number
    if (array.shape[lead:], array.dtype) != (shape, dtype):
        raise LaunchError(
            f"the function returned {array.dtype} of shape {array.shape} where out_shapes has {np.dtype(dtype)} of "
            f"shape {(*inputs[0].shape[:lead], *shape) if lead else shape}. Make them alike."
        )
    return array

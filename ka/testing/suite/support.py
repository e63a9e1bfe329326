"""Inputs and comparisons that the suite's tests share."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from ka.memory.backends import Backend

Array = np.ndarray[Any, Any]
SIGNED = (np.int8, np.int16, np.int32, np.int64)
UNSIGNED = (np.uint8, np.uint16, np.uint32, np.uint64)
FLOATS = (np.float16, np.float32, np.float64)
COMPLEX = (np.complex64, np.complex128)
REALS = (np.bool_, *SIGNED, *UNSIGNED, *FLOATS)


def supported(backend: Backend, dtypes: Iterable[Any]) -> list[Any]:
    return [t for t in dtypes if backend.device.limits.has_float64 or t not in (np.float64, np.complex128)]


def supported_by_atomics(backend: Backend, dtypes: Iterable[Any]) -> list[Any]:
    return [t for t in supported(backend, dtypes) if backend.device.limits.has_atomics64 or np.dtype(t).itemsize < 8]


def is_interpreted(backend: Backend) -> bool:
    """Whether it runs kernels in Python, where a huge range would take days."""
    from ka_debug.device import InterpreterDevice

    return isinstance(backend.device, InterpreterDevice)


def edges(dtype: Any) -> Array:
    """The values of a type at which operations most often go wrong."""
    kind = np.dtype(dtype).kind
    if kind == "b":
        return np.array([False, True])
    if kind == "f":
        real = np.finfo(dtype)
        special = [np.inf, -np.inf, np.nan, real.max, real.smallest_subnormal]
        return np.array([0.0, -0.0, 1, -1, 0.5, -2.5, 3, 0.1, 10.75, *special], dtype)
    whole = np.iinfo(dtype)
    others = [-1, -7, whole.min] if kind == "i" else [whole.max // 2 + 1]
    return np.array([0, 1, 2, 3, whole.bits - 1, whole.bits, whole.max, *others], dtype)


def pairs(values: Array) -> tuple[Array, Array]:
    left, right = zip(*itertools.product(values, values))
    return np.array(left), np.array(right)


def assert_same(found: Array, expected: Array, label: str, inputs: Iterable[Array] = (), ulps: int = 0) -> None:
    """Equal, NaN included, or within `ulps` units in the last place."""
    with np.errstate(all="ignore"):
        good = (found == expected) | ((found != found) & (expected != expected))
        if ulps:
            real = np.finfo(found.dtype)
            allowed = ulps * np.maximum(abs(expected) * real.eps, real.smallest_subnormal)
            good |= np.isfinite(expected) & (abs(found - expected) <= allowed)
    if not good.all():
        wrong = [
            f"{label}{tuple(x[at].item() for x in inputs)} is {found[at]}, not {expected[at]}"
            for at in np.flatnonzero(~good)[:5]
        ]
        raise AssertionError("\n".join(wrong))

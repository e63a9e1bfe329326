"""Two numbers that stand for some arrays, so that a function that runs again can be compared with its first run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ka.device.recording import untraced
from ka.dtypes import finfo
from ka.language import atomic_add, global_id
from ka.launch.dispatch import kernel
from ka.memory.arrays import Array
from ka.memory.structured import float_parts
from ka.memory.views import peek

_SIDE = 64  # each item sums a column of a square tile, which spares the atomics


@kernel(boundscheck=False)
def _project(sums: Any, x: Any) -> None:
    tile, column = global_id()
    real = sums.dtype.type
    projection = squares = real(0)
    for row in range(_SIDE):
        n = (tile * _SIDE + row) * _SIDE + column
        if n < len(x):
            value = real(x[n].real - 0.7 * x[n].imag)
            value = value if math.isfinite(value) else 0.0
            scrambled = np.uint32(n) * np.uint32(2654435761)
            projection += value * real(np.int32(scrambled * scrambled + scrambled) | 1 << 30) / 2**31
            squares += value * value
    atomic_add(sums, 0, projection)
    atomic_add(sums, 1, squares)


def sketch(arrays: Sequence[Array]) -> tuple[float, float]:
    """A sum of the finite elements with scattered weights, and their Euclidean norm."""
    projection = squares = 0.0
    with untraced():
        for number, array in enumerate([part for each in arrays for part in float_parts(each)]):
            if array.size:
                sums = array.backend.zeros(2, np.float64 if array.backend.device.limits.has_float64 else np.float32)
                _project(sums, array.reshape(-1), ndrange=(-(-array.size // _SIDE**2), min(array.size, _SIDE)))
                own, own_squares = peek(sums).tolist()
                projection, squares = projection + own * (1 + math.sin(number) / 2), squares + own_squares
    return projection, math.sqrt(squares)


def differs(arrays: Sequence[Array], expected: Sequence[float], digits: float) -> bool:
    """`digits` is the share of their digits in which the arrays must agree with the sketch."""
    epsilon = max((float(finfo(a.dtype).eps) for each in arrays for a in float_parts(each)), default=0.0)
    return any(abs(now - then) > epsilon**digits * expected[1] for now, then in zip(sketch(arrays), expected))

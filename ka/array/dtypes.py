"""Questions about types, which NumPy answers."""

from __future__ import annotations

from typing import Any

import numpy as np

from ka.array.operands import DType, promotable
from ka.memory.arrays import Array


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The type that these promote to. Python numbers are weak."""
    return np.result_type(*map(promotable, arrays_and_dtypes))


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether every value of one type is a value of the other."""
    return np.can_cast(promotable(from_), to)


def finfo(type: Any, /) -> Any:
    """The limits of a float type, or of an array's."""
    return np.finfo(type.dtype if isinstance(type, Array) else type)


def iinfo(type: Any, /) -> Any:
    """The limits of an integer type, or of an array's."""
    return np.iinfo(type.dtype if isinstance(type, Array) else type)

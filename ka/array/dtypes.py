"""Questions about types, which NumPy answers."""

from __future__ import annotations

from typing import Any

import numpy as np

from ka import dtypes
from ka.array.operands import DType, promotable
from ka.dtypes import is_bfloat16
from ka.memory.arrays import Array


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The type that these promote to. Python numbers are weak."""
    return dtypes.result_type(*map(promotable, arrays_and_dtypes))


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether every value of one type is a value of the other."""
    return np.can_cast(promotable(from_), to)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether a type is of a kind, such as "real floating", or of any in a tuple of kinds and types."""
    kinds = kind if isinstance(kind, tuple) else (kind,)
    types = [each for each in kinds if not isinstance(each, str) and is_bfloat16(np.dtype(each))]
    if isinstance(dtype, type | np.dtype) and is_bfloat16(np.dtype(dtype)):
        return bool(types) or np.isdtype(np.float16, tuple([each for each in kinds if isinstance(each, str)]))
    return np.isdtype(dtype, tuple([each for each in kinds if not any(each is other for other in types)]))


def finfo(type: Any, /) -> Any:
    """The limits of a float type, or of an array's."""
    return dtypes.finfo(type.dtype if isinstance(type, Array) else type)


def iinfo(type: Any, /) -> Any:
    """The limits of an integer type, or of an array's."""
    return np.iinfo(type.dtype if isinstance(type, Array) else type)

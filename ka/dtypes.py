"""Questions about dtypes that NumPy answers wrongly for bfloat16, whose kind is "V" and which is no `np.number`.

Only `bfloat16()` imports ml_dtypes: a program that holds such a number has imported it already.
"""

from __future__ import annotations

from abc import ABCMeta
from typing import TYPE_CHECKING, Any

import numpy as np

HALVES = ("float16", "bfloat16")  # which are stored in 16 bits, and computed in float32


def bfloat16() -> Any:
    """The scalar type."""
    try:
        import ml_dtypes
    except ImportError as error:
        raise ImportError("bfloat16 needs the package ml_dtypes. Run: pip install ml_dtypes") from error
    return ml_dtypes.bfloat16


def named(name: str) -> np.dtype[Any]:
    return np.dtype(bfloat16() if name == "bfloat16" else name)


def _is_its_class(cls: type) -> bool:
    return cls.__name__ == "bfloat16" and cls.__module__ == "ml_dtypes"


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "V" and _is_its_class(dtype.type)


def is_half(dtype: np.dtype[Any]) -> bool:
    return dtype.char == "e" or is_bfloat16(dtype)


def category(dtype: np.dtype[Any]) -> str:
    """Use this for `dtype.kind` wherever floats matter."""
    return "f" if is_bfloat16(dtype) else dtype.kind


class _Recognising(ABCMeta):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _is_its_class(subclass)


if TYPE_CHECKING:
    from numpy import floating as _Floating
else:
    _Floating = object


class BFloat16(_Floating, metaclass=_Recognising):
    """Stands for the scalar type in `isinstance` and `issubclass`."""


NumPyFloat = np.floating | BFloat16
NumPyInexact = np.inexact | BFloat16
NumPyNumber = np.number | BFloat16

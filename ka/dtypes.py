"""Dtypes, and the questions that NumPy answers wrongly for bfloat16, whose kind is "V" and which is no `np.number`.

Only `bfloat16()` imports ml_dtypes: a program that holds such a number has imported it already.
"""

from __future__ import annotations

import sys
from abc import ABCMeta
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

BYTE = np.dtype(np.uint8)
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


def result_type(*operands: Any) -> np.dtype[Any]:
    """Use this for `np.result_type`. Before 0.7, ml_dtypes widens bfloat16 beside a Python float, and has gaps."""
    if (brain := _first_bfloat16(operands)) is None:
        return np.result_type(*operands)
    found: np.dtype[Any] = np.result_type(*_with_float16(operands))
    return brain if found.char == "e" else found


def loop_types(
    ufunc: np.ufunc, operands: Sequence[Any], dtype: np.dtype[Any] | None = None, casting: Any = "same_kind"
) -> tuple[np.dtype[Any], ...]:
    """Use this for `ufunc.resolve_dtypes`, likewise. Each operand is a dtype, or Python's int, float or complex.

    `dtype` and `casting` are the ufunc's keywords.
    """
    half = _first_bfloat16((*operands, dtype))
    if half is not None:
        operands = _with_float16(operands)
        if dtype is not None and is_half(dtype):
            half, dtype = dtype, np.dtype(np.float16)
    options: dict[str, Any] = {} if dtype is None else {"signature": (None,) * ufunc.nin + (dtype,) * ufunc.nout}
    found = ufunc.resolve_dtypes((*operands, *[None] * ufunc.nout), casting=casting, **options)
    return found if half is None else tuple(half if each.char == "e" else each for each in found)


def can_cast(source: Any, target: Any, casting: Any = "safe") -> bool:
    """Use this for `np.can_cast`. Before 0.7, ml_dtypes has complex numbers and bfloat16 as one kind."""
    if casting == "same_kind":
        source, target = (np.float16 if _first_bfloat16([each]) is not None else each for each in (source, target))
    return np.can_cast(source, target, casting)


def finfo(dtype: Any) -> Any:
    """Use this for `np.finfo`, which knows bfloat16 only from ml_dtypes 0.7 on."""
    return sys.modules["ml_dtypes"].finfo(dtype) if _first_bfloat16([dtype]) is not None else np.finfo(dtype)


def scalar_maker(dtype: np.dtype[Any]) -> Callable[[Any], Any]:
    """Use this for `dtype.type` on any NumPy scalar. Before 0.7, ml_dtypes refuses NumPy's bools."""
    return _as_bfloat16 if is_bfloat16(dtype) else dtype.type


def _as_bfloat16(number: Any) -> Any:
    return bfloat16()(int(number) if isinstance(number, np.bool_) else number)


def _dtype_of(operand: Any) -> np.dtype[Any] | None:
    if isinstance(operand, np.dtype):
        return operand
    if isinstance(operand, type | str):
        return np.dtype(operand)
    return getattr(operand, "dtype", None)


def _first_bfloat16(operands: Sequence[Any]) -> np.dtype[Any] | None:
    for operand in operands if "ml_dtypes" in sys.modules else ():
        if (dtype := _dtype_of(operand)) is not None and is_bfloat16(dtype):
            return dtype
    return None


def _with_float16(operands: Sequence[Any]) -> list[Any]:
    """bfloat16 is promoted as float16 is, and float16 beside it as float32 is."""
    halves = [None if (dtype := _dtype_of(each)) is None or not is_half(dtype) else dtype for each in operands]
    return [
        each if half is None else np.dtype(np.float16 if is_bfloat16(half) else np.float32)
        for each, half in zip(operands, halves, strict=True)
    ]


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

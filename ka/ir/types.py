"""Scalar types. The front end splits complex numbers into pairs and resolves weak numbers."""

from __future__ import annotations

from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from ka import dtypes


class Type(Enum):
    BOOL = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F16 = "float16"
    F32 = "float32"
    F64 = "float64"
    BF16 = "bfloat16"

    __hash__ = object.__hash__  # Enum's own is slow, and types key most tables

    def __init__(self, numpy_name: str) -> None:
        self.is_half: bool = numpy_name in dtypes.HALVES  # stored in 16 bits, and computed as `computed`
        like = np.dtype("float16" if self.is_half else numpy_name)
        self.kind: str = like.kind  # b, i, u or f
        self.size: int = like.itemsize
        self.bits: int = 8 * self.size
        self.is_float: bool = self.kind == "f"
        self.is_integer: bool = self.kind in "iu"

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.named(self._value_)

    @property
    def computed(self) -> Type:
        """The type that its arithmetic is done in, and its adjoints are summed in."""
        return F32 if self.is_half else self

    def __repr__(self) -> str:
        return self._name_.lower()

    __str__ = __repr__

    @staticmethod
    def of(dtype: np.dtype[Any]) -> Type:
        """The type of a dtype, or of each half of a complex one."""
        return Type(f"float{4 * dtype.itemsize}" if dtype.kind == "c" else dtype.name)

    def wrap(self, number: int) -> int:
        """An integer reduced to this type's range."""
        number &= (1 << self.bits) - 1
        return number - (1 << self.bits) if self.kind == "i" and number >> (self.bits - 1) else number


BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, BF16 = tuple(Type)
# Backends make tables by iterating over `Type`, and not all of them know this one.
Type._member_names_.remove("BF16")
TYPES = (*Type, BF16)

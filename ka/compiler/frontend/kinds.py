"""The types of numbers, and NumPy 2's promotion between them."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ka.dtypes import category, result_type
from ka.ir import BOOL, F32, F64, I64, Type


class Kind(NamedTuple):
    type: Type  # of each half, if complex
    weak: bool = False  # a Python number, which takes the other operand's precision
    is_complex: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"c{2 * self.type.size}") if self.is_complex else self.type.dtype

    @property
    def python_type(self) -> Any:
        """What `type()` gives for a number of this kind."""
        return type(self.dtype.type(0).item()) if self.weak else self.dtype.type

    @property
    def real(self) -> Kind:
        return Kind(self.type, self.weak)

    @property
    def strong(self) -> Kind:
        return Kind(self.type, False, self.is_complex)

    def holds(self, number: int) -> bool:
        return self.type.wrap(number) == number

    def __str__(self) -> str:
        return str(self.python_type.__name__ if self.weak else self.dtype.name)


WEAK_BOOL, WEAK_INT, WEAK_FLOAT = Kind(BOOL, True), Kind(I64, True), Kind(F64, True)
WEAK_COMPLEX = Kind(F64, True, True)
WEAK = {bool: WEAK_BOOL, int: WEAK_INT, float: WEAK_FLOAT, complex: WEAK_COMPLEX}
_WEAK_ORDER = list(WEAK.values())


@cache
def of_dtype(dtype: np.dtype[Any]) -> Kind | None:
    """None for a dtype that kernels lack."""
    if category(dtype) not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        return None
    return Kind(Type.of(dtype), False, dtype.kind == "c")


def of_constant(value: Any) -> Kind | None:
    """None for anything but a number."""
    if kind := WEAK.get(type(value)):
        return kind
    if isinstance(value, np.generic):
        return of_dtype(value.dtype)
    if isinstance(value, int | float):  # a subclass, such as an IntEnum
        return WEAK_INT if isinstance(value, int) else WEAK_FLOAT
    return None


def accumulating(kind: Kind) -> Kind:
    """NumPy sums float16 in float32."""
    return Kind(F32) if kind.type.is_half else kind


@cache
def promote(a: Kind, b: Kind) -> Kind:
    if a.weak and b.weak:
        return max(a, b, key=_WEAK_ORDER.index)
    kind = of_dtype(result_type(*(side.python_type(0) if side.weak else side.dtype for side in (a, b))))
    assert kind is not None
    return kind

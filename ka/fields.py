"""The fields of a structured dtype. Each is an ordinary strided array, so no pass or backend knows of records."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ka.dtypes import category

DType: TypeAlias = np.dtype[Any]


class RecordField(NamedTuple):
    """A field that holds no further records. Its array has the axes of the records, and then `shape`."""

    path: tuple[str, ...]
    dtype: DType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def name_in(self, parent: str) -> str:
        return parent + "".join(f"[{name!r}]" for name in self.path)

    def part_of(self, records: Any) -> Any:
        for name in self.path:
            records = records[name]
        return records


def is_structured(dtype: DType) -> bool:
    return dtype.names is not None


def is_numeric(dtype: DType) -> bool:
    """Whether kernels have numbers of this type."""
    kind = category(dtype)
    return kind in "biufc" and (2 if kind == "f" else 1) <= dtype.itemsize <= (16 if kind == "c" else 8)


def member(dtype: DType, name: str) -> RecordField:
    """One of the dtype's own fields, which may be structured in its turn."""
    assert dtype.fields is not None
    inner, offset = dtype.fields[name][:2]
    shape: tuple[int, ...] = ()
    while inner.subdtype:
        inner, shape = inner.base, shape + inner.shape
    strides, step = [], inner.itemsize
    for extent in reversed(shape):
        strides.append(step)
        step *= extent
    return RecordField((name,), inner, offset, shape, tuple(strides[::-1]))


@lru_cache(maxsize=256)
def all_fields(dtype: DType) -> tuple[RecordField, ...]:
    """Depth first."""
    found = []
    for own in [member(dtype, name) for name in dtype.names or ()]:
        if not is_structured(own.dtype):
            found.append(own)
        for path, inner, offset, shape, strides in all_fields(own.dtype):
            found.append(
                RecordField(own.path + path, inner, own.offset + offset, own.shape + shape, own.strides + strides)
            )
    return tuple(found)


@lru_cache(maxsize=256)
def numeric_fields(dtype: DType) -> tuple[RecordField, ...]:
    """Those that a kernel gets, in the order of its arrays."""
    return tuple([field for field in all_fields(dtype) if is_numeric(field.dtype)])


def has_floats(dtype: DType) -> bool:
    """Whether an array of this dtype can have a derivative."""
    return category(dtype) in "fc" or (dtype.kind == "V" and any(has_floats(f.dtype) for f in numeric_fields(dtype)))


def alignment(dtype: DType) -> int:
    """What a device needs the addresses of numbers to be multiples of. For records, the most that any field needs."""
    if is_structured(dtype):
        return max([alignment(field.dtype) for field in numeric_fields(dtype)], default=1)
    return dtype.itemsize >> (dtype.kind == "c")

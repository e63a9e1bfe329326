"""What a kernel is specialised on: the shape of its arguments, and how it is launched.

Flattening an argument tree depth first gives the IR's parameters. An `ArraySpec` adds one entry to
`Kernel.arrays` and, if it has an origin, one int64 to `Kernel.scalars` for each axis. A `StructuredSpec` does the
same, with one array for each field. A `ScalarSpec` adds one scalar, or two if it is complex. A `StaticSpec` adds
nothing. Neither does an `ObjectSpec`: what the kernel reads from objects follows the arguments, in the order of
`ka.reads`.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np


@dataclass(frozen=True, slots=True)
class ArraySpec:
    dtype: np.dtype[Any]
    ndim: int
    unit_stride: bool  # the last axis is contiguous
    has_origin: bool = False  # made by `ka.offset`


@dataclass(frozen=True, slots=True)
class StructuredSpec:
    """An array of records, or one record."""

    dtype: np.dtype[Any]
    ndim: int
    has_origin: bool
    members: tuple[ArraySpec, ...]  # for each of `ka.fields.numeric_fields`; none has an origin of its own


@dataclass(frozen=True, slots=True)
class ScalarSpec:
    dtype: np.dtype[Any]  # bool, int64, float64 or complex128 when weak
    weak: bool  # a Python number, which takes the other operand's precision


@dataclass(frozen=True, slots=True)
class StaticSpec:
    """None, a function, a dtype, a string or the content of a `ka.Static`."""

    key: Hashable  # equal only for values that compile alike: 1, 1.0 and True differ
    value: Any = field(compare=False)


@dataclass(frozen=True, slots=True)
class RecordSpec:
    """A tuple, a named tuple or a kernel's `**kwargs`."""

    cls: type
    names: tuple[str, ...] | None  # None for a plain tuple
    members: tuple[Spec, ...]


@dataclass(frozen=True, slots=True)
class ObjectSpec:
    """A list, a dict, a bound method or an instance of the user's class."""

    cls: type
    position: int  # among the launch's objects
    number: ScalarSpec | None = None  # its value, if it is of a subclass of a number


@dataclass(frozen=True, slots=True)
class RefusedSpec:
    """A member that a kernel cannot take, which is an error only if it is used."""

    reason: str


Spec: TypeAlias = ArraySpec | StructuredSpec | ScalarSpec | StaticSpec | RecordSpec | ObjectSpec | RefusedSpec


class Options(NamedTuple):
    """The arguments of `ka.kernel`."""

    boundscheck: bool = True
    masked: bool | None = None
    fastmath: bool = False


class Space(NamedTuple):
    """What is known of the iteration space and the device at compile time."""

    rank: int
    unit_steps: bool  # every axis of the range has step 1
    workgroup: tuple[int, ...]  # one entry an axis
    workgroup_given: bool  # else it is the backend's default, binding only if the kernel can observe groups
    has_float64: bool = True

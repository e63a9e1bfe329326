"""The values that a recording is tied to."""

from __future__ import annotations

from array import array
from collections.abc import Hashable
from datetime import date, time, timedelta
from numbers import Number
from operator import is_
from pathlib import PurePath
from types import BuiltinMethodType
from typing import Any

import numpy as np

from ka.reads import Pinned
from ndrange import NDRange

_BY_TEXT = (float, complex, range, slice, Number, date, time, timedelta, NDRange)
_BY_VALUE = (int, str, bytes, np.dtype, PurePath, BuiltinMethodType)


def constant_key(value: Any) -> Hashable:
    """Equal only for values that act alike: 1 is not like 1.0, nor 0.0 like -0.0. Most go by identity."""
    cls: Any = type(value)
    if issubclass(cls, np.generic):
        return cls, value.dtype, value.tobytes()
    if issubclass(cls, _BY_VALUE) and cls.__hash__ is not None:
        return cls, value
    return (cls, repr(value)) if issubclass(cls, _BY_TEXT) else Pinned(value)


def are_alike(values: list[Any], constants: list[Any]) -> bool:
    if len(values) != len(constants):
        return False
    return all(map(is_, values, constants)) or [*map(constant_key, values)] == [*map(constant_key, constants)]


def has_contents(value: Any) -> bool:
    return type(value) in (np.ndarray, bytearray, array)


def contents_key(value: Any) -> Hashable:
    return (value.dtype, value.shape, value.tobytes()) if type(value) is np.ndarray else bytes(value)

"""Finds where CPython, NumPy and ka keep the fields that the launcher reads, by looking for known values in samples."""

from __future__ import annotations

import ctypes
import sys
import sysconfig
from functools import cache
from types import CellType
from typing import Any

import numpy as np

from ka.abi.contract import Allocation
from ka.launch.native import tables as at
from ka.memory.views import array_at

_WORD = 8
_ODD = 37  # no other field of a sample holds it, and CPython has one object for it


class UnknownLayout(Exception):
    """The message says why objects cannot be read directly here."""


def _find(sample: Any, wanted: bytes, start: int = _WORD) -> int:
    """The one aligned offset at which `sample` holds these bytes. The first word, which counts references, varies."""
    cls = type(sample)
    size = cls.__basicsize__ + (cls.__itemsize__ and cls.__itemsize__ * len(sample))
    contents = ctypes.string_at(id(sample), size)
    step = 4 if len(wanted) == 4 and start == _WORD else _WORD
    found = [n for n in range(start, size - step + 1, step) if contents.startswith(wanted, n)]
    if len(found) != 1:
        raise UnknownLayout(f"the layout of a {cls.__name__} object is not understood")
    return found[0]


def _number(sample: Any, number: int, nbytes: int = _WORD) -> int:
    return _find(sample, number.to_bytes(nbytes, "little"))


def _references(sample: Any, members: dict[int, Any]) -> dict[int, int]:
    return {field: _number(sample, id(member)) for field, member in members.items()}


def _of_python() -> dict[int, int]:
    first, second, ids = object(), object(), range(1000, 1000 + 2000 * _ODD, 2000)
    items = (first, second, *[None] * (_ODD - 2))
    found = _references(items, {at.TYPE: tuple, at.ITEMS: first}) | {at.LENGTH: _number(items, _ODD)}
    longer = [None] * 2 * _ODD  # so that its capacity differs from its length
    del longer[_ODD:]
    if _number(items, id(second)) != found[at.ITEMS] + _WORD or _number(longer, _ODD) != found[at.LENGTH]:
        raise UnknownLayout("the layout of a sequence is not understood")
    parts = {at.RANGE_START: ids.start, at.RANGE_STOP: ids.stop, at.RANGE_STEP: ids.step, at.RANGE_LENGTH: _ODD}
    return found | _references(ids, parts) | _references(CellType(first), {at.CELL_CONTENTS: first})


def _of_numpy() -> dict[int, int]:
    array = np.zeros((3, 5, *[1] * 9), np.float32)[1:, ::2]
    ndim = _number(array, array.ndim, 4)
    # Only following these two pointers could tell them from others. NumPy's C API puts them between `nd` and `base`.
    shape, strides, base = (ndim + n * _WORD for n in (1, 2, 3))
    if (
        base != _number(array, id(array.base))
        or array.flags.num != at.NUMPY_ALIGNED | at.NUMPY_WRITABLE
        or (_follow(array, shape), _follow(array, strides)) != (array.shape, array.strides)
    ):
        raise UnknownLayout("the layout of NumPy's arrays is not understood")
    return {
        at.NUMPY_DATA: _number(array, array.__array_interface__["data"][0]),
        at.NUMPY_NDIM: ndim,
        at.NUMPY_SHAPE: shape,
        at.NUMPY_STRIDES: strides,
        at.NUMPY_DTYPE: _number(array, id(array.dtype)),
        at.NUMPY_FLAGS: _number(array, array.flags.num, 4),
    }


def _follow(array: Any, offset: int) -> tuple[int, ...]:
    return tuple((ctypes.c_int64 * array.ndim).from_address(ctypes.c_size_t.from_address(id(array) + offset).value))


def _of_ka() -> dict[int, int]:
    members: dict[int, Any] = {field: object() for field in range(at.ARRAY_BACKEND, at.ARRAY_WRITABLE + 1)}
    allocation = Allocation(0, 0, None, True)
    allocation.watchers = _ODD
    flags = {at.ALLOCATION_SHARED: True, at.ALLOCATION_WATCHERS: _ODD}
    return _references(array_at(*members.values()), members) | _references(allocation, flags)


def probe(site: Any, plans: Any) -> list[int]:
    """The offset of each field in `tables`. `site` is a sample that holds `plans`."""
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise UnknownLayout("it needs CPython with its global interpreter lock")
    if ctypes.sizeof(ctypes.c_void_p) != _WORD or sys.byteorder != "little":
        raise UnknownLayout("it needs a 64-bit, little-endian machine")
    found = _of_python() | _of_numpy() | _of_ka() | _references(site, {at.SITE_PLANS: plans})
    return [found[field] for field in range(len(found))]


@cache
def of_contents(cls: type) -> int:
    """Where a number, or a `bytes`, keeps its value. A whole word can be read from there."""
    sample = b"contents" if cls is bytes else cls(3 + 5j if issubclass(cls, complex | np.complexfloating) else 3)
    return _find(sample, sample if cls is bytes else np.asarray(sample).tobytes(), object.__basicsize__)

"""Arrays of records as their fields, which recorders and derivatives follow as they do any other array."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ka import fields
from ka.device import recording
from ka.dtypes import BYTE, category
from ka.fields import RecordField
from ka.memory import overlap
from ka.tracked import Tracked

if TYPE_CHECKING:
    from ka.memory.arrays import Array


def view_of_field(array: Array, field: RecordField) -> Array:
    from ka.memory.arrays import DTYPES

    dtype = DTYPES.get(field.dtype, field.dtype) if field.dtype.isnative else field.dtype
    return array._view(field.offset, array._shape + field.shape, array._strides + field.strides, dtype)


def numeric_parts(array: Array) -> list[Array]:
    """The fields that hold numbers, or else the array itself."""
    if not fields.is_structured(array._dtype):
        return [array]
    return [view_of_field(array, field) for field in fields.numeric_fields(array._dtype)]


def float_parts(array: Array) -> list[Array]:
    """Those that can have a derivative."""
    return [part for part in numeric_parts(array) if category(part._dtype) in "fc"]


def as_bytes(array: Array) -> Array:
    return array._view(0, (*array._shape, array._dtype.itemsize), (*array._strides, 1), BYTE)


def named(array: Array, name: str) -> Array:
    """`array[name]`."""
    if name not in (array._dtype.fields or ()):
        raise ValueError(f"there is no field {name!r}. The fields are {array._dtype.names}.")
    field = fields.member(array._dtype, name)
    if not (fields.is_numeric(field.dtype) or fields.is_structured(field.dtype)):
        raise TypeError(f"the field {name!r} holds {field.dtype}, and a ka.Array cannot. Use .numpy()[{name!r}].")
    return view_of_field(array, field)


def _with_own_axes(key: Any, field: RecordField) -> tuple[Any, ...]:
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, list) and any(isinstance(name, str) for name in part) for part in parts):
        raise IndexError("a ka.Array takes one field's name at a time. Take a view of each.")
    return (*parts, *[slice(None)] * len(field.shape))


def _movable(array: Array) -> list[tuple[RecordField, Array]]:
    """Every field, with those that hold no numbers as bytes."""
    found = []
    for field in fields.all_fields(array._dtype):
        if not fields.is_numeric(field.dtype):
            field = RecordField(
                field.path, BYTE, field.offset, (*field.shape, field.dtype.itemsize), (*field.strides, 1)
            )
        found.append((field, view_of_field(array, field)))
    return found


def field_parts(array: Array) -> list[Array]:
    """Arrays of numbers that hold all that this one does."""
    return [part for _, part in _movable(array)] if fields.is_structured(array._dtype) else [array]


def take(array: Array, key: Any) -> Array:
    """`array[key]`, for masks and arrays of indices."""
    parts = _movable(array)
    taken = [part[_with_own_axes(key, field)] for field, part in parts]
    result = array._backend.empty(taken[0].shape[: taken[0].ndim - len(parts[0][0].shape)], array._dtype)
    for (_, target), source in zip(_movable(result), taken):
        target._assign(source)
    return result


def put(array: Array, key: Any, value: Any) -> None:
    """`array[key] = value`, likewise."""
    source = array._backend.asarray(value, array._dtype, copy=True)
    for (field, target), (_, part) in zip(_movable(array), _movable(source)):
        target[_with_own_axes(key, field)] = part


def assign(target: Array, value: Any) -> None:
    """`target[...] = value`, by NumPy's rules: fields pair up by position, and a number goes into each of them."""
    from ka.memory.interop import foreign

    dtype = target._dtype
    if isinstance(value, Tracked):
        for part in numeric_parts(target):
            part._assign(value)
        return
    source = foreign.as_array(value)
    if source is None or (source._is_borrowed and source._dtype != dtype and not recording.opened):
        source = foreign.borrow(_converted(value, dtype))
        source._allocation.shared = False
    elif overlap.shares(target, source):
        source = source.copy()
    if source._dtype != dtype:
        return _assign_converting(target, source)
    # On the host, a gap may be a field that this view leaves out.
    is_whole = not target._backend.device.is_host or sum(f.nbytes for _, f in _movable(target)) == target.nbytes
    if is_whole and not recording.opened and target._is_contiguous() and source._is_contiguous():
        return as_bytes(target)._assign(as_bytes(source))
    for (_, part), (_, given) in zip(_movable(target), _movable(source)):
        part._assign(given)


def _converted(value: Any, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    return value.astype(dtype) if isinstance(value, np.ndarray) else np.array(value, dtype)


def _assign_converting(target: Array, source: Array) -> None:
    names, given = target._dtype.names or (), source._dtype.names
    if given is not None and len(given) != len(names):
        raise TypeError(f"records of {len(given)} fields cannot be assigned to records of {len(names)}.")
    for position, name in enumerate(names):
        part, other = named(target, name), source if given is None else named(source, given[position])
        missing = (part.ndim - target.ndim) - (other.ndim - source.ndim)
        part._assign(other[(*[slice(None)] * source.ndim, *[None] * missing, ...)])

"""Records as a kernel sees them: a checked array for each field, so that different fields never race."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ka import fields
from ka.errors import KernelIndexError
from ka.fields import DType, RecordField
from ka_debug.arithmetic import Fault
from ka_debug.views import CheckedArray, WatchedMemory

if TYPE_CHECKING:
    from ka_debug.python_launch import PythonLaunch

MAKERS = frozenset("copy empty empty_like ones ones_like zeros zeros_like".split())
_WHOLE = slice(None)


class CheckedRecords:
    """An array of records, or one of them. The first axes of each leaf are those of the records.

    One record keeps the leaves of its array, and its indices in them as `at`.
    """

    dtype: DType
    shape: tuple[int, ...]
    _name: str
    _leaves: Sequence[CheckedArray]
    _at: tuple[int, ...]

    def __init__(self, name: str, dtype: DType, leaves: Sequence[CheckedArray], at: tuple[int, ...] = ()) -> None:
        shape = leaves[0].shape[len(at) : leaves[0].ndim - len(fields.numeric_fields(dtype)[0].shape)]
        vars(self).update(_name=name, dtype=dtype, _leaves=leaves, _at=at, shape=shape)

    def __repr__(self) -> str:
        return f"{self._name}: {self.numpy()!r}"

    def numpy(self) -> Any:
        """A copy of the contents, for a debugger."""
        records = np.zeros(self.shape, self.dtype)
        for field, leaf in zip(fields.numeric_fields(self.dtype), self._leaves):
            field.part_of(records)[...] = leaf.numpy()[tuple(np.subtract(self._at, leaf.origin[: len(self._at)]))]
        return records[()]

    def __getattr__(self, name: str) -> Any:
        ndim = len(self.shape)
        own = {"ndim": ndim, "size": math.prod(self.shape), "itemsize": self.dtype.itemsize}
        if name in own:
            return own[name]
        if name in (self.dtype.names or ()):
            return self[name]
        if name == "origin":
            return self._leaves[0].origin[:ndim]
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __len__(self) -> int:
        return self.shape[0] if self.shape else len(self.dtype.names or ())

    def __iter__(self) -> Iterator[Any]:
        return map(self._row, range(len(self)))

    def __reversed__(self) -> Iterator[Any]:
        return map(self._row, reversed(range(len(self))))

    def _row(self, position: int) -> Any:
        return self[position + (self._leaves[0].origin[0] if self.shape else 0)]

    def _field(self, key: Any) -> CheckedRecords | CheckedArray | None:
        """Records, or the leaf in which `_at` finds the field. None if the key names no field."""
        if not isinstance(key, str):
            if self.shape or key is ... or isinstance(key, tuple):
                return None
            key = (self.dtype.names or ())[key]
        own = fields.member(self.dtype, key)
        leaves = [leaf for f, leaf in zip(fields.numeric_fields(self.dtype), self._leaves) if f.path[0] == key]
        if not fields.is_structured(own.dtype):
            return leaves[0]
        if own.shape and self._at:
            return CheckedRecords(own.name_in(self._name), own.dtype, [leaf[self._at] for leaf in leaves])
        return CheckedRecords(own.name_in(self._name), own.dtype, leaves, self._at)

    def __getitem__(self, key: Any) -> Any:
        if (field := self._field(key)) is not None:
            return field if isinstance(field, CheckedRecords) or self.shape else field[self._at]
        if not self.shape:
            return self
        first, ndim = self._leaves[0], len(self.shape)
        corner = np.lib.stride_tricks.as_strided(first.numpy(), self.shape, [0] * ndim)
        frame = CheckedArray(corner, WatchedMemory(first._buffer.launch, self._name), first._origins[:ndim])
        parts, positions = frame._resolve(key)
        if slice in map(type, parts):
            leaves = [leaf[(*parts, *[_WHOLE] * (leaf.ndim - ndim))] for leaf in self._leaves]
            return CheckedRecords(self._name, self.dtype, leaves)
        at = tuple([position + start for position, start in zip(positions, frame.origin)])
        return CheckedRecords(self._name, self.dtype, self._leaves, at)

    def __setitem__(self, key: Any, value: Any) -> None:
        field = self._field(key)
        if not isinstance(field, CheckedArray):
            (self[key] if field is None else field).fill(value)
        elif not (isinstance(value, CheckedArray) and value.ndim and _is_same(field[self._at], value)):
            field[self._at] = value  # unless this ends `one["x"] += v`

    def fill(self, value: Any) -> None:
        if self.shape and isinstance(value, tuple):  # whose members may be views of these records
            given, value = value, of_numpy(np.zeros((), self.dtype), self._leaves[0]._buffer.launch)
            value.fill(given)
        if self.shape and isinstance(value, CheckedRecords | np.void) and not value.shape:
            value = [value] * len(self)
        if isinstance(value, list):
            if len(value) != len(self):
                raise Fault(KernelIndexError, f"this list does not fit {self._name}")
            for position, member in enumerate(value):
                self._row(position).fill(member)
            return
        for position, name in enumerate(self.dtype.names or ()):
            if isinstance(value, CheckedRecords | np.void):
                self[name] = value[(value.dtype.names or ())[position]]
            else:
                self[name] = value[position] if isinstance(value, tuple) else value

    def copy(self) -> CheckedRecords:
        launch = self._leaves[0]._buffer.launch
        values = [np.array(leaf[self._at]) for leaf in self._leaves]
        return CheckedRecords(
            self._name, self.dtype, [CheckedArray(v, WatchedMemory(launch, self._name)) for v in values]
        )

    def name_once(self, name: str) -> None:
        if not self._leaves[0]._buffer.is_named:
            vars(self)["_name"] = name
            for field, leaf in zip(fields.numeric_fields(self.dtype), self._leaves):
                leaf.name_once(field.name_in(name))


def _is_same(target: Any, value: CheckedArray) -> bool:
    return isinstance(target, CheckedArray) and target.numpy().__array_interface__ == value.numpy().__array_interface__


def of_fields(name: str, dtype: DType, make: Callable[[RecordField], CheckedArray]) -> CheckedRecords:
    return CheckedRecords(name, dtype, list(map(make, fields.numeric_fields(dtype))))


def of_numpy(records: Any, launch: PythonLaunch, name: str = "an array of records") -> CheckedRecords:
    """For records that are no argument."""
    whole = np.asarray(records)
    return of_fields(name, records.dtype, lambda field: CheckedArray(field.part_of(whole), WatchedMemory(launch, name)))


def making_records(function: Callable[..., Any], launch: PythonLaunch) -> Callable[..., Any]:
    """For NumPy's functions that make arrays."""

    def call(*args: Any, **keywords: Any) -> Any:
        made = function(*[x.copy().numpy() if type(x) is CheckedRecords else x for x in args], **keywords)
        return of_numpy(made, launch) if isinstance(made, np.ndarray | np.void) and made.dtype.names else made

    return call

"""Arrays as a kernel sees them: bounds checked, and watched for races and for reads of unfilled memory."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ka.abi.reports import index_error
from ka.errors import KernelIndexError, KernelZeroDivisionError, RaceError
from ka_debug import shared_ops
from ka_debug.arithmetic import Fault, convert, is_number
from ka_debug.races import ADD, ATOMIC, READ, WRITE, MemoryAccess, Races, address_of, subscript

if TYPE_CHECKING:
    from ka_debug.python_launch import PythonLaunch
    from ka_debug.updates import Write

Array = np.ndarray[Any, Any]
_WHOLE = slice(None)
_VIEWING = ("reshape", "ravel", "transpose", "swapaxes", "squeeze", "diagonal", "astype", "conj", "conjugate")


class NegativeLiteral(int):
    """A negative literal in a subscript."""


@dataclass
class WatchedMemory:
    """The memory that an array and its views share."""

    launch: PythonLaunch
    name: str
    races: Races | None = None
    written: set[int] | None = None  # the addresses that hold a value, if it was not filled
    is_named: bool = True
    is_plain: bool = False  # a NumPy array that the kernel made or captured, whose views are NumPy's too

    def __post_init__(self) -> None:
        self.is_argument = self.is_named and self.races is not None


def number(x: Any) -> Any:
    """A 0-d array stands for its element, and a member of an `IntEnum` for its value."""
    if type(x) is CheckedArray:
        return x if x.ndim else x[()]
    return int(x) if isinstance(x, int) and type(x) is not bool else x


def contents(x: Any) -> Any:
    """As `number`, and a checked array is read as a NumPy array."""
    return np.asarray(x) if type(x) is CheckedArray and x.ndim else number(x)


def _of_contents(function: Any) -> Callable[..., Any]:
    return lambda self, *others: function(contents(self), *map(contents, others))


class CheckedArray:
    """An array or a part of one. In a debugger, `a.numpy()` gives its contents."""

    def __init__(self, array: Array, buffer: WatchedMemory, origins: Sequence[int | None] = (), path: str = "") -> None:
        self._array = array
        self._buffer = buffer
        self._origins = tuple(origins) or (None,) * array.ndim  # None: not from `ka.offset`, so it may wrap
        self._path = path  # the subscripts that made it from the whole array
        self._address = address_of(array)
        self.shape, self.size, self.ndim = array.shape, array.size, array.ndim
        self.dtype, self.itemsize = array.dtype, array.itemsize
        self.origin = tuple(first or 0 for first in self._origins)

    def numpy(self) -> Array:
        return self._array

    def name_once(self, name: str) -> None:
        if not self._buffer.is_named:
            self._buffer.name, self._buffer.is_named = name, True

    def __repr__(self) -> str:
        return f"{self._buffer.name}{self._path}: {self._array!r}" + f" from {self.origin}" * any(self.origin)

    def __str__(self) -> str:
        return str(contents(self))

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Any]:
        return (self[self.origin[0] + i] for i in range(len(self)))

    def __reversed__(self) -> Iterator[Any]:
        return (self[self.origin[0] + i] for i in reversed(range(len(self))))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        made = np.empty_like(self._array, dtype)
        made[...] = np.array([self[index] for index in self._indices()], self.dtype).reshape(self.shape)
        return made

    __bool__, __float__, __complex__, __index__ = map(_of_contents, (bool, float, complex, operator.index))
    __eq__, __ne__, __lt__, __le__ = map(_of_contents, (operator.eq, operator.ne, operator.lt, operator.le))
    __gt__, __ge__, __format__, __abs__ = map(_of_contents, (operator.gt, operator.ge, format, abs))

    def __getattr__(self, name: str) -> Any:
        """The rest of what NumPy's arrays have."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if not callable(getattr(np.ndarray, name)):
            return self.viewed(operator.attrgetter(name))
        if name == "sort":
            return lambda *args, **keywords: self.fill(np.sort(np.asarray(self), *args, **keywords))
        if name in _VIEWING:
            return lambda *args, **keywords: self.viewed(operator.methodcaller(name, *args, **keywords))
        return getattr(np.asarray(self), name)

    def viewed(self, function: Callable[[Array], Any]) -> Any:
        """What a function gives that may make a view, which is then watched too."""
        result = function(self._array)
        members = result if isinstance(result, list) else [result]
        if not all(isinstance(x, np.ndarray) and (np.may_share_memory(x, self._array) or not x.size) for x in members):
            np.asarray(self)  # it has read every element
            return result
        views = [self if x is self._array else self._part(x, (), f"{self._path}[...]") for x in members]
        return views if isinstance(result, list) else views[0]

    def _part(self, array: Array, origins: Sequence[int | None], path: str) -> Any:
        return array if self._buffer.is_plain else CheckedArray(array, self._buffer, origins, path)

    def update(self, combine: Callable[[Any, Any], Any], operand: Any, is_sum: bool, key: Any = ...) -> None:
        """An operator in place, such as `a[i, :] += operand`. An index that `key` repeats counts once."""
        for index, given in dict(
            self.paired(key, np.copy(operand) if type(operand) is np.ndarray else operand)
        ).items():
            old, write = self.place(index, is_sum)
            write(combine, old, given)

    def paired(self, key: Any, value: Any) -> list[tuple[tuple[int, ...], Any]]:
        """The index of each element that `key` names, with the number that is broadcast to it."""
        shape, indices = self._picked(key)
        if not isinstance(value, tuple | list | range | CheckedArray | np.ndarray):
            return [(index, value) for index in indices]
        values = np.asarray(value)
        try:
            spread = np.broadcast_to(values, (*[1] * (values.ndim - len(shape)), *shape))
        except ValueError:
            raise Fault(KernelIndexError, f"what is assigned differs in shape from {self._name}") from None
        return list(zip(indices, spread.flat))

    def _picked(self, key: Any) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
        """The shape of what `key` names, and the index of each element."""
        if key is ...:
            return self.shape, list(self._indices())
        parts = [contents(part) for part in (key if isinstance(key, tuple) else (key,))]
        if any(self.origin):
            parts = [_from_zero(p, o) if type(p) is slice else np.subtract(p, o) for p, o in zip(parts, self.origin)]
        grids: Any = np.indices(self.shape, sparse=True)
        try:
            found = [np.broadcast_to(grid + first, self.shape)[tuple(parts)] for grid, first in zip(grids, self.origin)]
        except IndexError as error:
            raise Fault(KernelIndexError, f"{error}, in {self._name}") from None
        return np.shape(found[0]), list(zip(*[np.ravel(axis).tolist() for axis in found]))

    def place(self, index: Any, is_sum: bool) -> tuple[Any, Write]:
        """An element's value, and the function `(combine, old, operand)` that ends an update of it."""
        parts, positions = self._resolve(index)
        races = self._buffer.races
        if not (is_sum and races and self._buffer.is_argument):
            return self[index], lambda combine, old, operand: self.__setitem__(index, combine(old, operand))

        def add(combine: Callable[[Any, Any], Any], old: Any, operand: Any) -> None:
            # Others may have added while the operand waited for the group. What it stored itself is lost, as in Python.
            if races.last_writer.get(self._address_of(positions)) is not self._buffer.launch.item:
                old = self._array[positions]
            self._touch(ADD, parts, positions)
            self._array[positions] = convert(number(combine(old, operand)), self.dtype)

        return self._array[positions], add

    def address(self, index: Any) -> int:
        return self._address_of(self._resolve(index)[1])

    def names_element(self, index: Any) -> bool:
        return is_basic(index) and slice not in map(type, self._resolve(index)[0])

    @property
    def T(self) -> CheckedArray:
        return CheckedArray(self._array.T, self._buffer, self._origins[::-1], f"{self._path}.T")

    def fill(self, value: Any) -> None:
        self[...] = value

    def __getitem__(self, index: Any) -> Any:
        if not is_basic(index):
            return self._advanced(index)
        parts, positions = self._resolve(index)
        if slice in map(type, parts):
            kept = [(part, first) for part, first in zip(parts, self._origins) if type(part) is slice]
            origins = [first if part == _WHOLE else None for part, first in kept]
            return self._part(self._array[positions], origins, self._path + subscript(parts))
        if self._buffer.is_argument and (forwarder := self._buffer.launch.hooks.forwarder):
            return forwarder.read(self, index)
        self._touch(READ, parts, positions)
        return self._array[positions]

    def _advanced(self, key: Any) -> Any:
        """With new axes, index arrays or a mask."""
        if has_index_array(key):
            shape, indices = self._picked(key)
            return np.array([self[index] for index in indices], self.dtype).reshape(shape)
        written = key if isinstance(key, tuple) else (key,)
        parts, positions = self._resolve(tuple([part for part in written if part is not None]))
        part = self._array[(*positions, ...)]
        axes = tuple(
            [p if p is None or p is ... else _WHOLE for p in written if isinstance(p, slice | None) or p is ...]
        )
        return self._part(part[axes], (), self._path + subscript(parts))

    def __setitem__(self, index: Any, value: Any) -> None:
        value = number(value)
        if self.names_element(index):
            if self._buffer.is_argument and (forwarder := self._buffer.launch.hooks.forwarder):
                return forwarder.write(self, index, value)
            parts, positions = self._resolve(index)
            self._touch(WRITE, parts, positions)
            self._array[positions] = convert(value, self.dtype)
            return
        target, key = (self, index) if has_index_array(index) else (self.checked(self[index]), ...)
        if isinstance(value, tuple | list) and all(map(is_number, value)):
            value = np.array(value, object)  # so that each is converted by itself
        if not (type(value) is CheckedArray and key is ... and _are_same(value._array, target._array)):
            for position, member in target.paired(key, np.copy(value) if type(value) is np.ndarray else value):
                target[position] = member

    def checked(self, part: Any) -> CheckedArray:
        return part if type(part) is CheckedArray else CheckedArray(part, self._buffer)

    def atomic(self, kind: str, index: Any, *operands: Any) -> Any:
        if not self.names_element(index):
            part = self[index]
            columns = [part.paired(..., contents(operand)) for operand in operands]
            olds = [part.atomic(kind, row[0][0], *[given for _, given in row]) for row in zip(*columns)]
            return np.array(olds, self.dtype).reshape(part.shape)
        parts, positions = self._resolve(index)
        self._touch(ATOMIC, parts, positions)
        old = self._array[positions]
        self._array[positions] = shared_ops.after_atomic(kind, old, [convert(x, self.dtype) for x in operands])
        return old

    @property
    def _name(self) -> str:
        return "a view of " * ("[" in self._path) + self._buffer.name + ".T" * self._path.count(".T")

    def _indices(self) -> Iterator[tuple[int, ...]]:
        return (tuple(map(operator.add, position, self.origin)) for position in np.ndindex(self.shape))

    def _resolve(self, index: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The subscript with one part an axis, and the same counted from 0."""
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) != self.ndim or type(...) in map(type, parts):
            gap = next((n for n, part in enumerate(parts) if part is ...), len(parts))
            before, after = parts[:gap], parts[gap + 1 :]
            parts = (*before, *[_WHOLE] * (self.ndim - len(before) - len(after)), *after)
        positions: list[Any] = []
        for part, first, extent in zip(parts, self._origins, self.shape):
            if type(part) is slice:
                positions.append(_from_zero(part, first))
                continue
            position = operator.index(part) + (extent * (type(part) is NegativeLiteral) if first is None else -first)
            if not 0 <= position < extent:
                written = [o if type(p) is slice else int(p) for p, o in zip(parts, self.origin)]
                launch = self._buffer.launch
                raise index_error(self._name, written, self.shape, self.origin, launch.item.where, launch.here())
            positions.append(position)
        return parts, tuple(positions)

    def _address_of(self, positions: tuple[int, ...]) -> int:
        return self._address + sum(map(operator.mul, positions, self._array.strides))

    def _touch(self, kind: int, parts: tuple[Any, ...], positions: tuple[int, ...]) -> None:
        buffer, launch = self._buffer, self._buffer.launch
        if not (buffer.races or buffer.written is not None) or not (stack := launch.stack()):
            return
        address = self._address_of(positions)
        if buffer.races:
            access = MemoryAccess(launch.item, launch.phase, kind, buffer.name, parts, stack, self._path)
            buffer.races.record(address, self.itemsize, access)
        if buffer.written is not None:
            if kind != WRITE and address not in buffer.written:
                raise RaceError(
                    f"{launch.item.where} reads {buffer.name}{self._path}{subscript(parts)}, which is unfilled "
                    "(uninitialised): it was made with fill=None, and nothing has written it yet. Write it first, "
                    "before a ka.barrier() if another item does so, or give the array a fill.",
                    launch.here(),
                )
            buffer.written.add(address)


def has_index_array(key: Any) -> bool:
    parts = key if isinstance(key, tuple) else (key,)
    return any(isinstance(part, tuple | list | range) or getattr(part, "ndim", 0) for part in parts)


def is_basic(key: Any) -> bool:
    """Whether it has only integers, slices and `...`."""
    if type(key) is int:
        return True
    return not has_index_array(key) and all(part is not None for part in (key if isinstance(key, tuple) else (key,)))


def _are_same(a: Array, b: Array) -> bool:
    return a.__array_interface__ == b.__array_interface__


def _from_zero(part: slice, first: int | None) -> slice:
    if part.step is not None and not part.step:
        raise Fault(KernelZeroDivisionError, "the step of a slice is zero")
    if first is None:
        return part
    start, stop = (None if end is None else int(end) - first for end in (part.start, part.stop))
    before_all = -(2**62)  # a small negative bound would count from the end
    start, stop = (before_all if end is not None and end < 0 else end for end in (start, stop))
    return slice(start, stop, part.step)

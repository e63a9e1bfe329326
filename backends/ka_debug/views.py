"""Arrays as a kernel sees them: bounds checked, and watched for races and for reads of unfilled memory."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from ka.abi.reports import index_error
from ka.errors import KernelAssertionError, KernelIndexError, KernelZeroDivisionError, RaceError
from ka_debug import shared_ops
from ka_debug.arithmetic import Fault, convert
from ka_debug.races import ADD, ATOMIC, READ, WRITE, MemoryAccess, Races, address_of, subscript

if TYPE_CHECKING:
    from ka_debug.python_launch import PythonLaunch
    from ka_debug.updates import Write

Array = np.ndarray[Any, Any]
_WHOLE = slice(None)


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

    def __post_init__(self) -> None:
        self.is_argument = self.is_named and self.races is not None


def number(x: Any) -> Any:
    """A 0-d array stands for its element, and a member of an `IntEnum` for its value."""
    if type(x) is CheckedArray:
        return x if x.ndim else x[()]
    return int(x) if isinstance(x, int) and type(x) is not bool else x


def _of_element(function: Any) -> Callable[..., Any]:
    return lambda self, *others: function(self[()], *map(number, others))


def _of_contents(name: str) -> Callable[[CheckedArray], Any]:
    return lambda self: getattr(np.asarray(self), name)()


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
        return repr(self) if self.ndim else str(self[()])

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Any]:
        return (self[self.origin[0] + i] for i in range(len(self)))

    def __reversed__(self) -> Iterator[Any]:
        return (self[self.origin[0] + i] for i in reversed(range(len(self))))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array([self[index] for index in self._indices()], dtype or self.dtype).reshape(self.shape)

    __bool__, __float__, __complex__, __index__ = map(_of_element, (bool, float, complex, operator.index))
    __eq__, __ne__, __lt__, __le__ = map(_of_element, (operator.eq, operator.ne, operator.lt, operator.le))
    __gt__, __ge__, __format__ = map(_of_element, (operator.gt, operator.ge, format))
    sum, prod, min, max, mean, item = map(_of_contents, ("sum", "prod", "min", "max", "mean", "item"))
    argmin, argmax = map(_of_contents, ("argmin", "argmax"))

    def dot(self, other: Any) -> Any:
        if len(self) != len(other):
            raise Fault(KernelAssertionError, "these sequences differ in length")
        return np.dot(np.asarray(self), np.asarray(other))

    __matmul__ = dot

    def update(self, combine: Callable[[Any, Any], Any], operand: Any, is_sum: bool) -> None:
        """An operator in place, such as `a[i, :] += operand`."""
        operands = np.asarray(operand) if isinstance(operand, CheckedArray) and operand.ndim else number(operand)
        if np.ndim(operands) and np.shape(operands) != self.shape:
            raise Fault(KernelIndexError, f"what is assigned differs in shape from {self._name}")
        for index, position in zip(self._indices(), np.ndindex(self.shape)):
            given = reduce(operator.getitem, position, operands) if np.ndim(operands) else operands
            old, write = self.place(index, is_sum)
            write(combine, old, given)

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
        return slice not in map(type, self._resolve(index)[0])

    @property
    def T(self) -> CheckedArray:
        return CheckedArray(self._array.T, self._buffer, self._origins[::-1], f"{self._path}.T")

    def fill(self, value: Any) -> None:
        self[...] = value

    def __getitem__(self, index: Any) -> Any:
        parts, positions = self._resolve(index)
        if slice in map(type, parts):
            kept = [(part, first) for part, first in zip(parts, self._origins) if type(part) is slice]
            origins = [first if part == _WHOLE else None for part, first in kept]
            return CheckedArray(self._array[positions], self._buffer, origins, self._path + subscript(parts))
        if self._buffer.is_argument and (forwarder := self._buffer.launch.hooks.forwarder):
            return forwarder.read(self, index)
        self._touch(READ, parts, positions)
        return self._array[positions]

    def __setitem__(self, index: Any, value: Any) -> None:
        parts, positions = self._resolve(index)
        value = number(value)
        if slice not in map(type, parts):
            if self._buffer.is_argument and (forwarder := self._buffer.launch.hooks.forwarder):
                return forwarder.write(self, index, value)
            self._touch(WRITE, parts, positions)
            self._array[positions] = convert(value, self.dtype)
            return
        target = self[index]
        value = np.asarray(value) if isinstance(value, CheckedArray) else value  # read first, as the two may overlap
        is_sequence = isinstance(value, tuple | list | CheckedArray | np.ndarray)
        if is_sequence and len(value) != len(target):
            raise Fault(KernelIndexError, f"what is assigned differs in shape from {target._name}")
        for position, member in enumerate(value if is_sequence else [value] * len(target)):
            target[target.origin[0] + position] = member

    def atomic(self, kind: str, index: Any, *operands: Any) -> Any:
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


def _from_zero(part: slice, first: int | None) -> slice:
    if part.step is not None and not part.step:
        raise Fault(KernelZeroDivisionError, "the step of a slice is zero")
    if first is None:
        return part
    start, stop = (None if end is None else int(end) - first for end in (part.start, part.stop))
    before_all = -(2**62)  # a small negative bound would count from the end
    start, stop = (before_all if end is not None and end < 0 else end for end in (start, stop))
    return slice(start, stop, part.step)

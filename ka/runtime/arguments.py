"""From trees of arguments to the flat arrays and scalars of a launch, in the order that `ka.signature` gives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import is_dataclass
from enum import Enum
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from ka.errors import LaunchError
from ka.runtime import trees
from ka.runtime.arrays import DTYPES, SUPPORTED, Array
from ka.runtime.foreign import as_array, borrow
from ka.runtime.interception import Tracked
from ka.runtime.tensors import is_tensor
from ka.runtime.wrappers import Offset, Static
from ka.signature import ArraySpec, RecordSpec, ScalarSpec, Spec, StaticSpec

_ALWAYS_STATIC = frozenset({type(None), type, FunctionType, np.ufunc})
MAX_DEPTH = 64
TOO_DEEP = f"contains itself, or is nested more than {MAX_DEPTH} deep. Pass a tree without cycles."
_INT64_END = 1 << 63
_WEAK = {bool: np.dtype(bool), int: np.dtype(np.int64), float: np.dtype(np.float64), complex: np.dtype(np.complex128)}


class Flat(NamedTuple):
    spec: Spec
    arrays: list[Array]
    array_names: list[str]
    scalars: list[Any]
    scalar_names: list[str]


def flatten(value: Any, name: str) -> Flat:
    """Take one argument apart. Host and foreign arrays are wrapped, never copied."""
    leaves = Leaves([(name, value)])
    (spec,) = leaves.specs(leaves.layouts)
    array_names, scalar_names = leaf_names([(name, spec)])
    return Flat(spec, leaves.arrays, array_names, leaves.scalars, scalar_names)


class _Refusal(Exception):
    """Gathers the path to a bad member on the way out, so that good arguments pay nothing for names."""

    def __init__(self, reason: str, path: str = "") -> None:
        self.reason = reason
        self.path = path


class Leaves:
    """The contents of named arguments. `types` stands for their specs, layout aside, and is much cheaper to hash."""

    __slots__ = ("_statics", "arrays", "layouts", "scalars", "tensors", "types")

    def __init__(self, arguments: Iterable[tuple[str, Any]]) -> None:
        self.arrays: list[Array] = []
        self.scalars: list[Any] = []
        self.tensors: dict[int, Any] = {}  # the torch tensors among the arrays, by position
        self.layouts: list[bool] = []  # each array's `unit_stride`
        self.types: list[Any] = []  # one entry a node, parents first
        self._statics: list[Any] = []
        for name, value in arguments:
            try:
                self._add(value, 0)
            except _Refusal as refusal:
                raise LaunchError(f"argument {name}{refusal.path} {refusal.reason}") from None

    def _add(self, value: Any, depth: int) -> None:
        cls = type(value)
        try:
            if cls is np.ndarray:
                self._add_array(borrow(value), False)
            elif cls is Array:
                self._add_array(value, False)
            elif cls is float or cls is bool or (cls is int and -_INT64_END <= value < _INT64_END):
                self.scalars.append(value)
                self.types.append(cls)
            elif cls in _ALWAYS_STATIC:
                self._add_static(value)
            else:
                self._add_other(value, depth)
        except LaunchError as error:
            raise _Refusal(f"cannot be passed: {error.message}") from None

    def _add_array(self, array: Array, has_origin: bool) -> None:
        shape, dtype = array._shape, array._dtype
        self.arrays.append(array)
        self.types.append((ArraySpec, dtype, len(shape), has_origin))
        # NumPy makes up the strides of empty arrays and new axes
        self.layouts.append(
            not shape or array._strides[-1] == dtype.itemsize or 0 in shape or (shape[-1], array._strides[-1]) == (1, 0)
        )

    def _add_foreign(self, value: Any, array: Array, has_origin: bool) -> None:
        if is_tensor(value):
            self.tensors[len(self.arrays)] = value
        self._add_array(array, has_origin)

    def _add_other(self, value: Any, depth: int) -> None:
        if isinstance(value, np.number | np.bool_):
            self._add_strong(value)
        elif isinstance(value, int | float | complex):
            self._add_weak(value)
        elif isinstance(value, Tracked):
            self._add(value.concrete, depth)
            self.scalars[-1] = value
        elif isinstance(value, Static):
            self._add_static(value.value)
        elif isinstance(value, Offset):
            array = as_array(value.array)
            if array is None or array.ndim != len(value.origin):
                raise _Refusal(f"has the origin {value.origin}, which no longer suits its array. Call ka.offset again.")
            self._add_foreign(value.array, array, True)
            self.scalars += value.origin
        elif value is None or isinstance(value, str | np.dtype | Enum):
            self._add_static(value)
        elif (isinstance(value, tuple | dict) or is_dataclass(value)) and (record := trees.members(value)):
            self._add_record(type(value), *record, depth)
        elif (array := as_array(value)) is not None:
            self._add_foreign(value, array, False)
        elif callable(value):
            self._add_static(value)
        else:
            raise _Refusal(f"is a {type(value).__name__}, which a kernel cannot take. {_remedy(value)}")

    def _add_strong(self, value: Any) -> None:
        dtype = DTYPES.get(value.dtype)
        if dtype is None:
            raise _Refusal(f"is a {value.dtype}, but kernels take {SUPPORTED}. Convert it.")
        number = value.item()
        self.scalars += (number.real, number.imag) if dtype.kind == "c" else (number,)
        self.types.append((ScalarSpec, dtype))

    def _add_weak(self, value: int | float | complex) -> None:
        if isinstance(value, complex):
            self.scalars += (value.real, value.imag)
            self.types.append(complex)
        elif isinstance(value, float):
            self._add(float(value), 0)
        elif -_INT64_END <= value < _INT64_END:
            self._add(int(value), 0)
        elif 0 < value < 2 * _INT64_END:
            self._add_strong(np.uint64(value))
        else:
            raise _Refusal(f"is an int of {value.bit_length()} bits, which no 64-bit type holds. Pass it as a float.")

    def _add_static(self, value: Any) -> None:
        from ka.frontend import static_key

        self.types.append((StaticSpec, static_key(value)))
        self._statics.append(value)

    def _add_record(self, cls: type, names: tuple[str, ...] | None, members: Sequence[Any], depth: int) -> None:
        if depth >= MAX_DEPTH:
            raise _Refusal(TOO_DEEP)
        if issubclass(cls, dict) and not all(isinstance(name, str) for name in names or ()):
            raise _Refusal("is a dict with keys that are not strings. Use string keys, or a tuple.")
        self.types.append((RecordSpec, cls, names, len(members)))
        for position, member in enumerate(members):
            try:
                self._add(member, depth + 1)
            except _Refusal as refusal:
                if refusal.reason is not TOO_DEEP:
                    refusal.path = trees.path("", cls, names, position) + refusal.path
                raise

    def specs(self, layouts: Iterable[bool]) -> list[Spec]:
        """One for each argument."""
        types, unit_strides, statics = iter(self.types), iter(layouts), iter(self._statics)
        return [_spec(node, types, unit_strides, statics) for node in types]


def _spec(node: Any, types: Iterator[Any], unit_strides: Iterator[bool], statics: Iterator[Any]) -> Spec:
    if not isinstance(node, tuple):
        return ScalarSpec(_WEAK[node], True)
    if node[0] is ArraySpec:
        return ArraySpec(DTYPES[node[1]], node[2], next(unit_strides), node[3])
    if node[0] is ScalarSpec:
        return ScalarSpec(node[1], False)
    if node[0] is StaticSpec:
        return StaticSpec(node[1], next(statics))
    return RecordSpec(
        node[1], node[2], tuple([_spec(next(types), types, unit_strides, statics) for _ in range(node[3])])
    )


def _remedy(value: Any) -> str:
    if isinstance(value, list):
        return "Pass np.array(it) for an array, or tuple(it) for a fixed number of members."
    if type(value).__module__.startswith("ka.ad"):
        return "Annotations go on whole arguments of ad.forward or ad.reverse, not on members or in a plain launch."
    return "Pass arrays and numbers, in tuples, dataclasses or dicts, or wrap a constant in ka.Static."


def leaf_names(arguments: Iterable[tuple[str, Spec]]) -> tuple[list[str], list[str]]:
    """The paths of the arrays, and of the scalars."""
    arrays: list[str] = []
    scalars: list[str] = []
    pending = list(arguments)[::-1]
    while pending:
        name, spec = pending.pop()
        if isinstance(spec, ArraySpec):
            arrays.append(name)
            scalars += [f"{name}.origin[{axis}]" for axis in range(spec.ndim * spec.has_origin)]
        elif isinstance(spec, ScalarSpec):
            scalars += [f"{name}.real", f"{name}.imag"] if spec.dtype.kind == "c" else [name]
        elif isinstance(spec, RecordSpec):
            pending += [(trees.path(name, spec.cls, spec.names, n), m) for n, m in enumerate(spec.members)][::-1]
    return arrays, scalars

"""From trees of arguments to the flat arrays and scalars of a launch, in the order that `ka.signature` gives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import Enum
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from ka import trees
from ka.dtypes import NumPyNumber
from ka.errors import LaunchError
from ka.fields import is_numeric, numeric_fields
from ka.launch.parameters import Keywords
from ka.memory.arrays import DTYPES, SUPPORTED, Array
from ka.memory.interop.foreign import as_argument, borrow
from ka.memory.interop.tensors import is_tensor
from ka.memory.structured import numeric_parts
from ka.reads import MISSING, Read, Reading, in_class, stored
from ka.signature import ArraySpec, ObjectSpec, RecordSpec, RefusedSpec, ScalarSpec, Spec, StaticSpec, StructuredSpec
from ka.tracked import RuntimeNumber, Tracked, tied_within
from ka.wrappers import Offset, Static

_ALWAYS_STATIC = frozenset({type(None), type, FunctionType, np.ufunc, type(MISSING)})
_MAX_SEARCHED = 256
_MAX_DEPTH = 64  # of tuples
_INTERFACES = ("__array_interface__", "__cuda_array_interface__")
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


class AnnotationBase:
    """The base of `ka.ad`'s wrappers of arguments."""

    __slots__ = ()

    def _inspect_launch(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any], stage: str) -> str:
        """What `Kernel.inspect` shows for a launch that has this among its arguments."""
        raise NotImplementedError


class _Refusal(Exception):
    """The message completes "argument x ..."."""


class Leaves:
    """The contents of named arguments, then of what is read from the objects among them.

    `types` stands for their specs, layout aside, and is much cheaper to hash.
    """

    __slots__ = (
        "_names",
        "_statics",
        "answers",
        "arrays",
        "layouts",
        "objects",
        "reads",
        "scalars",
        "tensors",
        "types",
    )

    def __init__(self, arguments: Iterable[tuple[str, Any]]) -> None:
        self.arrays: list[Array] = []
        self.scalars: list[Any] = []
        self.tensors: dict[int, Any] = {}  # the torch tensors among the arrays, by position
        self.layouts: list[bool] = []  # each array's `unit_stride`
        self.types: list[Any] = []  # one entry a node, parents first
        self.objects: list[Any] = []
        self.reads: list[Read] = []
        self.answers: list[Any] = []  # one for each read
        self._statics: list[Any] = []
        self._names: list[str] = []
        for name, value in arguments:
            self._names.append(name)
            try:
                self._add(value, 0)
            except _Refusal as refusal:
                raise LaunchError(f"argument {name} {refusal}") from None

    def answer(self, read: Read) -> Any:
        """This may run the user's code, and raise anything."""
        holder = self.objects[read.holder]
        if read.other is None:
            return read.function(holder, *read.args)
        return read.function(holder, self.objects[read.other], *read.args)

    def add_answer(self, read: Read, value: Any) -> Spec:
        types, layouts, statics = len(self.types), len(self.layouts), len(self._statics)
        self._add_answer(read, value)
        rest = iter(self.types[types + 1 :])
        return _spec(self.types[types], rest, iter(self.layouts[layouts:]), iter(self._statics[statics:]))

    def _add_answer(self, read: Read, value: Any) -> None:
        self.reads.append(read)
        self.answers.append(value)
        if read.is_constant:
            self._add_static(value)
        else:
            self._add_member(value, 1)

    def follow(self, reading: Reading) -> bool:
        """Make an earlier trace's reads, if these objects allow. A new trace will report what any of them raises."""
        objects = self.objects
        for read in reading.reads:
            if read.holder >= len(objects) or type(objects[read.holder]) is not read.cls:
                return False
            try:
                value = self.answer(read)
            except Exception:
                return False
            self._add_answer(read, value)
        return True

    def _lists(self) -> tuple[list[Any], ...]:
        return (
            self.arrays,
            self.scalars,
            self.layouts,
            self.types,
            self.objects,
            self.reads,
            self.answers,
            self._statics,
        )

    def mark(self) -> tuple[int, ...]:
        return tuple(map(len, self._lists()))

    def rewind(self, mark: tuple[int, ...]) -> None:
        """Forget what has been read since `mark`."""
        for entries, count in zip(self._lists(), mark):
            del entries[count:]
        self.tensors = {position: tensor for position, tensor in self.tensors.items() if position < len(self.arrays)}

    def _add(self, value: Any, depth: int) -> None:
        cls = type(value)
        try:
            if cls is np.ndarray:
                self._add_array(borrow(value, True), False)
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

    def _add_member(self, value: Any, depth: int) -> None:
        try:
            self._add(value, depth)
        except _Refusal as refusal:
            self.types.append((RefusedSpec, str(refusal)))

    def _add_array(self, array: Array, has_origin: bool) -> None:
        shape, dtype = array.shape, array.dtype
        if dtype.names:
            return self._add_records(array, has_origin)
        self.arrays.append(array)
        self.types.append((ArraySpec, dtype, len(shape), has_origin))
        # NumPy makes up the strides of empty arrays and new axes
        self.layouts.append(
            not shape or array.strides[-1] == dtype.itemsize or 0 in shape or (shape[-1], array.strides[-1]) == (1, 0)
        )

    def _add_records(self, array: Array, has_origin: bool) -> None:
        parts = numeric_parts(array)
        if not parts:
            raise _Refusal(f"has no field that a kernel can take, which are those of {SUPPORTED}. Convert it.")
        self.types.append((StructuredSpec, array.dtype, array.ndim, has_origin))
        for part in parts:
            self._add_array(part, False)

    def _add_foreign(self, value: Any, array: Array, has_origin: bool) -> None:
        if is_tensor(value):
            self.tensors[len(self.arrays)] = value
        self._add_array(array, has_origin)

    def _add_other(self, value: Any, depth: int) -> None:
        cls = type(value)
        if issubclass(cls, tuple | list | dict):
            self._add_container(value, depth)
        elif issubclass(cls, NumPyNumber | np.bool_ | int | float | complex):
            self._add_number(value)
        elif isinstance(value, RuntimeNumber):
            self._add_runtime_number(value)
        elif isinstance(value, Tracked):
            self._add(value.example, depth)
            self.scalars[-1] = value
        elif isinstance(value, Static):
            self._add_static(value.value)
        elif isinstance(value, Offset):
            array = as_argument(value.array)
            if array is None or array.ndim != len(value.origin):
                raise _Refusal(f"has the origin {value.origin}, which no longer suits its array. Call ka.offset again.")
            self._add_foreign(value.array, array, True)
            self.scalars += value.origin
        elif issubclass(cls, str | np.dtype | Enum):
            self._add_static(value)
        elif _is_object(value):
            self._add_object(value, False)
        elif (array := as_argument(value)) is not None:
            self._add_foreign(value, array, False)
        elif isinstance(value, AnnotationBase):
            raise _Refusal(
                f"is a {cls.__name__}, which a kernel cannot take. Annotations go on whole arguments of ad.forward "
                "or ad.reverse, not on members or in a plain launch."
            )
        elif depth or callable(value):
            self._add_static(value)
        else:
            raise _Refusal(
                f"is a {cls.__name__}, which a kernel cannot take. Pass arrays and numbers, in tuples, lists, dicts "
                "or your own objects, or wrap a constant in ka.Static."
            )

    def _add_object(self, value: Any, is_number: bool) -> None:
        self.types.append((ObjectSpec, type(value), len(self.objects), is_number))
        self.objects.append(value)

    def _add_container(self, value: Any, depth: int) -> None:
        cls = type(value)
        names: tuple[str, ...] | None
        if cls is Keywords:
            names, members = tuple(value), list(value.values())
        elif issubclass(cls, tuple) and not (cls.__dictoffset__ and trees.instance_dict(value)):
            names, members = getattr(cls, "_fields", None), list(tuple.__iter__(value))
        else:
            return self._add_object(value, False)
        if depth >= _MAX_DEPTH:
            raise _Refusal(f"is nested more than {_MAX_DEPTH} deep. Pass a flatter structure.")
        self.types.append((RecordSpec, cls, names, len(members)))
        for member in members:
            self._add_member(member, depth + 1)

    def _add_number(self, value: Any) -> None:
        cls = type(value)
        is_strong = isinstance(value, np.generic)
        if is_strong and not is_numeric(value.dtype):
            raise _Refusal(f"is a {value.dtype}, but kernels take {SUPPORTED}. Convert it.")
        if isinstance(value, int) and not -_INT64_END <= value < 2 * _INT64_END:
            raise _Refusal(f"is an int of {value.bit_length()} bits, which no 64-bit type holds. Pass it as a float.")
        if cls not in _WEAK and not (is_strong and cls is value.dtype.type):
            for attribute in ("units", "unit"):
                if (units := getattr(value, attribute, None)) is not None:
                    raise _Refusal(
                        f"is a {cls.__name__}, which would lose its units ({units}). Pass float(it), the bare "
                        "magnitude in the unit that the code expects."
                    )
            self._add_object(value, True)
        (self._add_strong if is_strong else self._add_weak)(value)

    def _add_runtime_number(self, value: Any) -> None:
        cls = type(value.example)
        if cls is int and not _fits_int64(value):  # its value decides its type
            return self._add(value.concrete, 0)
        count = len(self.scalars)
        self._add(value.example, 0)
        number = value if cls in _WEAK else value.item()
        self.scalars[count:] = (number.real, number.imag) if len(self.scalars) == count + 2 else (number,)

    def _add_strong(self, value: Any) -> None:
        dtype = DTYPES[value.dtype]
        number = value.item()
        self.scalars += (number.real, number.imag) if dtype.kind == "c" else (number,)
        self.types.append((ScalarSpec, dtype))

    def _add_weak(self, value: int | float | complex) -> None:
        if isinstance(value, complex):
            self.scalars += (value.real, value.imag)
            self.types.append(complex)
        elif isinstance(value, float):
            self._add(float.__float__(value), 0)
        elif (whole := int.__int__(value)) < _INT64_END:
            self._add(whole, 0)
        else:
            self._add_strong(np.uint64(whole))

    def _add_static(self, value: Any) -> None:
        from ka.compiler.frontend import static_key

        self.types.append((StaticSpec, static_key(value)))
        self._statics.append(value)

    def specs(self, layouts: Iterable[bool]) -> list[Spec]:
        """One for each argument, then one for each read."""
        types, unit_strides, statics = iter(self.types), iter(layouts), iter(self._statics)
        return [_spec(node, types, unit_strides, statics) for node in types]

    def named_specs(self) -> list[tuple[str, Spec]]:
        return list(zip([*self._names, *[read.name for read in self.reads]], self.specs(self.layouts)))

    def array_names(self) -> list[str]:
        return leaf_names(self.named_specs())[0]

    def nearby_array(self) -> Array | None:
        """Some `ka.Array` that the objects hold, which the kernel may or may not read."""
        pending = self.objects[:_MAX_SEARCHED]
        for value in pending:  # grows on the way
            if type(value) is Array:
                return value
            members = [value.array] if type(value) is Offset else (trees.members(value) or ((), ()))[1]
            pending += members[: _MAX_SEARCHED - len(pending)]
        return None


def _fits_int64(number: Any) -> bool:
    return bool(-_INT64_END <= number < _INT64_END)


def _spec(node: Any, types: Iterator[Any], unit_strides: Iterator[bool], statics: Iterator[Any]) -> Spec:
    if not isinstance(node, tuple):
        return ScalarSpec(_WEAK[node], True)
    if node[0] is ArraySpec:
        return ArraySpec(DTYPES[node[1]], node[2], next(unit_strides), node[3])
    if node[0] is StructuredSpec:
        members: Any = [_spec(next(types), types, unit_strides, statics) for _ in numeric_fields(node[1])]
        return StructuredSpec(node[1], node[2], node[3], tuple(members))
    if node[0] is ScalarSpec:
        return ScalarSpec(node[1], False)
    if node[0] is StaticSpec:
        return StaticSpec(node[1], tied_within(next(statics)))
    if node[0] is RefusedSpec:
        return RefusedSpec(node[1])
    if node[0] is ObjectSpec:
        number: Any = _spec(next(types), types, unit_strides, statics) if node[3] else None
        return ObjectSpec(node[1], node[2], number)
    return RecordSpec(
        node[1], node[2], tuple([_spec(next(types), types, unit_strides, statics) for _ in range(node[3])])
    )


def _is_object(value: Any) -> bool:
    """Not if it offers itself as an array, which it may do by forwarding attributes to one."""
    cls = type(value)
    if cls is MethodType:
        return trees.is_structure(type(value.__self__))
    if not trees.is_structure(cls):
        return False
    if hasattr(cls, "__dataclass_fields__"):
        return True
    if in_class(cls, "__getattr__") is MISSING:
        return all(stored(value, name) is MISSING for name in (*_INTERFACES, "__dlpack__"))
    try:
        described = any(type(getattr(value, name, None)) is dict for name in _INTERFACES)
        return not (described or getattr(getattr(value, "__dlpack__", None), "__name__", None) == "__dlpack__")
    except Exception:  # as from a `__getattr__` that lets a KeyError out
        return True


def leaf_names(arguments: Iterable[tuple[str, Spec]]) -> tuple[list[str], list[str]]:
    """The paths of the arrays, and of the scalars."""
    arrays: list[str] = []
    scalars: list[str] = []
    pending = list(arguments)[::-1]
    while pending:
        name, spec = pending.pop()
        if isinstance(spec, ArraySpec | StructuredSpec):
            arrays += [field.name_in(name) for field in numeric_fields(spec.dtype)] or [name]
            scalars += [f"{name}.origin[{axis}]" for axis in range(spec.ndim * spec.has_origin)]
        elif isinstance(spec, ScalarSpec):
            scalars += [f"{name}.real", f"{name}.imag"] if spec.dtype.kind == "c" else [name]
        elif isinstance(spec, ObjectSpec) and spec.number:
            pending.append((name, spec.number))
        elif isinstance(spec, RecordSpec):
            pending += [(trees.path(name, spec.cls, spec.names, n), m) for n, m in enumerate(spec.members)][::-1]
    return arrays, scalars

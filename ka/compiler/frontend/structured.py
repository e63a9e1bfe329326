"""Arrays of records, and single records. Each is a view for each of its fields, and indexing it indexes them all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from ka import fields
from ka.compiler.frontend import arrays, registry
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.branches import each_option
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import constant_int, dtype_kind, present
from ka.compiler.frontend.diagnostics import describe, suggestion
from ka.compiler.frontend.storage import Made
from ka.compiler.frontend.values import Abstract, Choice, IndexedIterator, List, Parts, as_number, integer
from ka.fields import DType, RecordField
from ka.ir import I64, Memory, Param, Value, const
from ka.signature import StructuredSpec


class StructuredView(Abstract):
    """`leaves` has a view for each of `fields.numeric_fields`, whose first `rank` axes are those of the records.

    After a join of paths, a leaf that the kernel made may be a choice among views.
    """

    def __init__(self, dtype: DType, name: str, rank: int, leaves: Sequence[Any]) -> None:
        self.dtype = dtype
        self.name = name
        self.rank = rank
        self.leaves = tuple(leaves)
        self.cls = np.ndarray if rank else np.void
        self.description = "an array of records" if rank else "a record"

    @property
    def names(self) -> tuple[str, ...]:
        return self.dtype.names or ()

    def frame(self, t: Trace) -> View:
        """A view with just the axes of the records, for checks and shapes."""
        first = self.leaves[0].options[0] if isinstance(self.leaves[0], Choice) else self.leaves[0]
        view = arrays.restrict(t, first, [None] * self.rank + [const(0)] * (len(first.shape) - self.rank))
        view.name = self.name
        return view

    def with_leaves(self, t: Trace, make: Callable[[View], Any]) -> StructuredView:
        """Records of what `make` gives for each field's view. It may change only the axes of the records."""
        leaves = [each_option(t, leaf, make) if isinstance(leaf, Choice) else make(leaf) for leaf in self.leaves]
        first = leaves[0].options[0] if isinstance(leaves[0], Choice) else leaves[0]
        rank = len(first.shape) - len(fields.numeric_fields(self.dtype)[0].shape)
        return StructuredView(self.dtype, self.name, rank, leaves)

    def field(self, t: Trace, name: str) -> Any:
        """As a view, even if it is one number."""
        if name not in self.names:
            t.refuse(
                f"'{self.name}' has no field {name!r}.{suggestion(name, self.names)} It has {', '.join(self.names)}."
            )
        own = fields.member(self.dtype, name)
        leaves = [leaf for field, leaf in zip(fields.numeric_fields(self.dtype), self.leaves) if field.path[0] == name]
        if not leaves:
            t.refuse(
                f"the field {name!r} of '{self.name}' holds {own.dtype}, which kernels do not have. Use only the "
                "fields that are numbers, and copy records field by field."
            )
        if not fields.is_structured(own.dtype):
            return leaves[0]
        return StructuredView(own.dtype, own.name_in(self.name), self.rank + len(own.shape), leaves)

    def select(self, t: Trace, key: Any) -> Any:
        """What a subscript names, as a view."""
        if isinstance(key, str):
            return self.field(t, key)
        parts = key if type(key) is tuple else (key,)
        if any(
            isinstance(part, str | tuple | list | List) or (isinstance(part, View) and part.shape) for part in parts
        ):
            t.refuse("records take integers and slices, or the name of one field, as in p[i]['x'].")
        if not self.rank and parts and parts[0] is not Ellipsis:
            position = constant_int(t, key, "the position of a field")
            if not -len(self.names) <= position < len(self.names):
                t.refuse(f"there is no field {position} in a record of {len(self.names)}. Use the field's name.")
            return self.field(t, self.names[position])
        parts = tuple([as_number(t, part) for part in parts])
        arrays.select(t, self.frame(t), parts)
        with _unchecked(t):
            return self.with_leaves(
                t, lambda v: arrays.select(t, v, (*parts, *[slice(None)] * (len(v.shape) - self.rank)))
            )

    def row(self, t: Trace, position: Any) -> Any:
        """At a position that counts from 0, and is known to be in range."""
        if not self.rank:
            return _read(t, self.select(t, position))
        index = position.parts[0] if isinstance(position, Abstract) else const(position)  # type: ignore[attr-defined]
        return self.with_leaves(t, lambda v: arrays.restrict(t, v, [index, *[None] * (len(v.shape) - 1)]))

    def get_item(self, t: Trace, key: Any) -> Any:
        if isinstance(key, Choice):
            return each_option(t, key, lambda option: self.get_item(t, option))
        return _read(t, self.select(t, key))

    def set_item(self, t: Trace, key: Any, value: Any) -> None:
        if isinstance(key, Choice):
            each_option(t, key, lambda option: self.set_item(t, option, value))
        else:
            assign(t, self.select(t, key), value)

    def get_attribute(self, t: Trace, name: str) -> Any:
        return self.get_item(t, name) if self._is_field(t, name) else NotImplemented

    def set_attribute(self, t: Trace, name: str, value: Any) -> Any:
        if self.rank and name in self.names and hasattr(np.ndarray, name):
            return NotImplemented
        self._is_field(t, name)
        return self.set_item(t, name, value)

    def _is_field(self, t: Trace, name: str) -> bool:
        """NumPy's own attributes come first."""
        if not self.rank and name in self.names and hasattr(np.record, name):
            t.refuse(f"to NumPy, .{name} of a record is not its field {name!r}. Write [{name!r}].")
        return not hasattr(self.cls, name)

    def length(self, t: Trace) -> Any:
        return integer(self.frame(t).shape[0]) if self.rank else len(self.names)

    def iterate(self, t: Trace) -> IndexedIterator:
        return IndexedIterator(self.length(t), lambda position: self.row(t, position), unrolled=not self.rank)

    def truth(self, t: Trace) -> Any:
        t.refuse(f"{self.description} is not a condition. Test one of its fields.")

    def operate(self, t: Trace, name: str, *operands: Any) -> Any:
        t.refuse(f"{self.description} takes no operators in a kernel. Apply this one to its fields.")

    def take_apart(self) -> Parts:
        roots = [id(leaf.root) for leaf in self.leaves if isinstance(leaf, View) and not _is_made(leaf)]
        return (StructuredView, self.dtype, self.rank, *roots), self.leaves

    def put_together(self, members: list[Any]) -> StructuredView:
        return StructuredView(self.dtype, self.name, self.rank, members)


def _is_made(view: View) -> bool:
    return isinstance(view.root, Made)


@contextmanager
def _unchecked(t: Trace) -> Iterator[None]:
    checks, t.kernel.boundscheck = t.kernel.boundscheck, False
    try:
        yield
    finally:
        t.kernel.boundscheck = checks


def _read(t: Trace, part: Any) -> Any:
    if isinstance(part, Choice) and not part.options[0].shape:
        return each_option(t, part, lambda option: as_number(t, option))
    return as_number(t, part)


def assign(t: Trace, target: Any, value: Any) -> None:
    """`target[...] = value`. As in NumPy, fields pair up by position, and a number goes into each of them."""
    if value is target:  # as `one["x"] += v` ends
        return
    if isinstance(target, Choice):
        return each_option(t, target, lambda option: assign(t, option, value))  # type: ignore[no-any-return]
    if isinstance(value := present(t, value), Choice):
        return each_option(t, value, lambda option: assign(t, target, option))  # type: ignore[no-any-return]
    if isinstance(target, View):
        t.call(registry.attributes[View]["fill"](t, target), [value])  # which broadcasts
        return
    if isinstance(value, np.void) and value.dtype.names:
        value = captured(t, np.asarray(value), "this record")
    if target.rank and isinstance(value, tuple):  # whose members may be views of the target
        given, value = value, of_fields(t, target.dtype, target.name, partial(_allocate, t))
        assign(t, value, given)
    if target.rank and isinstance(value, StructuredView) and not value.rank:
        t.for_(target.frame(t).shape[0], (), lambda position: assign(t, target.row(t, integer(position)), value))
        return
    members: Sequence[Any]
    if isinstance(value, StructuredView):
        if value.rank > target.rank:
            t.refuse(f"an array of records with {value.rank} axes does not fit {target.description}. Index it.")
        members = [value.field(t, name) for name in value.names]
    elif isinstance(value, tuple):
        members = tuple(tuple.__iter__(value))
    elif isinstance(value, List) and target.rank:
        length = target.frame(t).shape[0]
        t.check(t.op("eq", length, len(value.members)), "KernelIndexError", [f"this list does not fit {target.name}"])
        for position, member in enumerate(value.members):
            assign(t, target.row(t, position), member)
        return
    elif isinstance(value := as_number(t, value), View | List | list | np.ndarray):
        t.refuse(f"a record takes a record, a tuple with a member for each field, or a number, not {describe(value)}.")
    else:
        members = [value] * len(target.names)
    if len(members) != len(target.names):
        t.refuse(f"{len(members)} values do not fit the fields of '{target.name}': {', '.join(target.names)}.")
    for position, (name, member) in enumerate(zip(target.names, members)):
        if isinstance(value, StructuredView):
            own, other = fields.member(target.dtype, name), fields.member(value.dtype, value.names[position])
            if own.shape != other.shape and (other.shape or value.rank):
                t.refuse(f"the field {name!r} has the shape {own.shape}, and is given {other.shape}. Assign its parts.")
        assign(t, target.field(t, name), member)


def of_fields(t: Trace, dtype: DType, name: str, make: Callable[[RecordField], View]) -> StructuredView:
    """Records whose fields are the views that `make` gives."""
    own = fields.numeric_fields(dtype)
    if not own:
        t.refuse(f"{dtype} has no field of a type that kernels have. Use numbers.")
    leaves = list(map(make, own))
    for field, leaf in zip(own, leaves):
        leaf.name = field.name_in(name)
    return StructuredView(dtype, name, len(leaves[0].shape) - len(own[0].shape), leaves)


def _allocate(t: Trace, field: RecordField) -> View:
    return arrays.allocate(t, field.shape, dtype_kind(t, field.dtype), ())


def captured(t: Trace, array: np.ndarray[Any, Any], name: str) -> StructuredView:
    """Records from outside the kernel, as constant tables."""
    arrays.require_constant(t, array, name)

    def table(field: RecordField) -> View:
        return arrays.table(t, field.part_of(np.asarray(array)), name)

    return of_fields(t, array.dtype, name, table)


def declare(t: Trace, name: str, spec: StructuredSpec) -> StructuredView:
    """An argument, whose fields are added to the kernel's arrays."""
    origin = [Param(I64, f"{name}.origin[{axis}]") for axis in range(spec.ndim * spec.has_origin)]
    t.kernel.scalars += origin
    members, extents = iter(spec.members), list[Value]()

    def argument(field: RecordField) -> View:
        member = next(members)
        memory = Memory.argument(field.name_in(name), member.dtype, member.ndim, member.unit_stride)
        t.kernel.arrays.append(memory)
        for stride, usual in zip(memory.strides[: member.ndim][::-1], (*field.strides[::-1], spec.dtype.itemsize)):
            if isinstance(stride, Param):
                stride.usual = usual // memory.type.size
        extents[:] = extents or memory.shape[: spec.ndim]
        origins: Any = origin and (*origin, *[None] * len(field.shape))
        return arrays.whole(memory, name, dtype_kind(t, member.dtype), (*extents, *map(const, field.shape)), origins)

    return of_fields(t, spec.dtype, name, argument)

"""The functions of `ka.language`: ids, scratch arrays, barriers and atomics."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ka.compiler.frontend import arrays, registry, sequences, small_arrays, subscripts
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.branches import each_option
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import constant_int, dtype_kind, numeric, parts_as, present
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.extents import pinned_int
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.library import structures
from ka.compiler.frontend.registry import Handler
from ka.compiler.frontend.structured import StructuredView
from ka.compiler.frontend.values import (
    Choice,
    IndexedIterator,
    Instance,
    List,
    Number,
    boolean,
    integer,
    kind_of,
    number,
)
from ka.dtypes import category
from ka.ir import BOOL, Const, Memory, Scope, Value

MAX_PRIVATE_BYTES = 256 * 1024


def _per_axis(value_at: Callable[[Trace, int], Value], of_groups: bool = True) -> Handler:
    def call(t: Trace, axis: Any = None) -> Any:
        if of_groups:
            t.observe_groups()
        rank = t.space.rank
        if axis is None or isinstance(axis, Number):
            values = tuple([integer(value_at(t, n)) for n in range(rank)])
            return subscripts.get(t, values, axis) if axis is not None else values[0] if rank == 1 else values
        axis = constant_int(t, axis, "the axis")
        if not -rank <= axis < rank:
            t.refuse(
                f"there is no axis {axis} in a range of rank {rank}. Launch with one `ndrange` entry for each axis."
            )
        return integer(value_at(t, axis % rank))

    return call


def _linear(name: str) -> Handler:
    def call(t: Trace) -> Any:
        if name != "position":
            t.observe_groups()
        return integer(t.linear_id(name))

    return call


def _in_range(t: Trace) -> Any:
    t.observe_groups()
    return boolean(t.pure("in_range", (), BOOL))


def _scratch_shape(t: Trace, shape: Any) -> list[int]:
    given = [shape] if kind_of(shape) else sequences.members(t, shape)
    extents = [pinned_int(t, extent, "the shape of a local or private array") for extent in given]
    if any(extent < 0 for extent in extents) or math.prod(extents) >= 2**48:
        t.refuse(f"an array cannot have the shape {tuple(extents)}. Use a smaller, non-negative one.")
    return extents


def _scratch(t: Trace, scope: Scope, extents: list[int], kind: Kind, fill: tuple[Any, ...] = ()) -> Memory:
    assert t.location is not None
    target, equals, _ = t.location.text[: t.location.column].strip().rpartition("=")
    name = target.strip() if equals and target.strip().isidentifier() else f"a {scope.value} array"
    shape = extents + [2] * kind.is_complex
    return Memory.scratch(name, scope, kind.type, shape, is_complex=kind.is_complex, fill=fill, location=t.location)


def _view(memory: Memory, kind: Kind) -> View:
    return arrays.whole(memory, memory.name, kind, memory.shape[: memory.ndim])


def _local_array(t: Trace, shape: Any, dtype: Any, fill: Any = 0) -> View:
    t.observe_groups()
    extents, kind = _scratch_shape(t, shape), dtype_kind(t, dtype)
    parts = () if fill is None else parts_as(t, numeric(t, fill, "the fill")[0], kind)
    if not all(isinstance(part, Const) for part in parts):
        t.refuse("a local array's fill must be a compile-time constant. Store the value, then call ka.barrier().")
    # A loop is traced more than once, and one that the user did not unroll has one array for all its trips.
    site = tuple(step for step in t.path if step[1] >= 0)
    key = (site, tuple(extents), kind, parts)
    if key not in t.local_arrays:
        t.local_arrays[key] = _scratch(t, Scope.LOCAL, extents, kind, parts)
    return _view(t.local_arrays[key], kind)


def _private_array(t: Trace, shape: Any, dtype: Any, fill: Any = 0) -> View:
    extents, kind = _scratch_shape(t, shape), dtype_kind(t, dtype)
    if (size := math.prod(extents) * kind.dtype.itemsize) > MAX_PRIVATE_BYTES:
        t.refuse(
            f"this private array takes {size:,} bytes for each work-item, and the limit is {MAX_PRIVATE_BYTES:,}. "
            "Pass a scratch array with one row for each item."
        )
    t.private_arrays.append(_scratch(t, Scope.PRIVATE, extents, kind))
    view = _view(t.private_arrays[-1], kind)
    if fill is not None:
        arrays.fill(t, view, numeric(t, fill, "the fill")[0])
    return view


def _barrier(t: Trace) -> None:
    t.observe_groups()
    t.note_use("wait")
    t.emit("barrier")


def _atomic(t: Trace, name: str, a: Any, index: Any, *operands: Any) -> Any:
    if isinstance(a := present(t, a), Choice):
        return each_option(t, a, lambda option: _atomic(t, name, option, index, *operands))
    if not isinstance(a, View):
        t.refuse(f"ka.atomic_{name} takes an array and an index, as in ka.atomic_{name}(a, i, v), not {describe(a)}.")
    memory, kind = arrays.memory_of(t, a), a.kind
    if memory.scope is Scope.PRIVATE:
        t.refuse("no other item sees a private array, so it needs no atomics. Update it with an assignment.")
    allowed = {"add": "iufc", "sub": "iufc", "min": "biuf", "max": "biuf", "exchange": "biuf", "cas": "biuf"}
    if category(kind.dtype) not in allowed.get(name, "biu"):
        t.refuse(f"ka.atomic_{name} does not work on an array of {kind}. Use an array of another dtype.")
    if any(isinstance(operand, Choice) for operand in operands):
        operands = tuple([small_arrays.as_array(t, x).as_number(t) if isinstance(x, Choice) else x for x in operands])
    keys = index if type(index) is tuple else [index]
    has_slice = any(isinstance(part, slice) or part is Ellipsis for part in keys)
    if has_slice or any(map(small_arrays.is_array_like, operands)):
        return small_arrays.each_element(t, arrays.select(t, a, index), partial(_atomic_on, t, name), *operands)
    given = [numeric(t, operand, "the value") for operand in operands]
    if any(
        own.type.is_float and (isinstance(v, Number) or v != v.real // 1) for v, own in given if kind.type.is_integer
    ):
        t.refuse(f"'{a.name}' holds {kind}, so ka.atomic_{name} would drop the fraction. Convert the value with int().")
    values = [parts_as(t, value, kind) for value, _ in given]
    element = arrays.select(t, a, index)
    if element.shape:
        t.refuse(f"ka.atomic_{name} needs one index for each of the {len(a.shape)} axes of '{a.name}'. Pass a tuple.")
    if name == "sub":
        name, values = "add", [tuple(t.op("neg", part) for part in values[0])]
    elif kind.type is BOOL:
        name = {"min": "and", "max": "or"}.get(name, name)
    olds = [t.atomic(name, memory, address, *parts) for address, parts in zip(arrays.addresses(element), zip(*values))]
    return number(kind, *olds)


def _atomic_on(t: Trace, name: str, element: View, *operands: Any) -> Any:
    return _atomic(t, name, element, (), *operands)


def _atomic_update(name: str) -> Handler:
    return lambda t, a, index, v: _atomic(t, name, a, index, v)


def _unroll(t: Trace, sequence: Any) -> IndexedIterator:
    source = sequences.iterator_of(t, sequence)
    sequences.unrolled_count(t, source)
    return IndexedIterator(source.count, source.member, True, source.filtered)


def _stop_gradient(t: Trace, x: Any) -> Any:
    if isinstance(x, Choice):
        return each_option(t, x, lambda option: _stop_gradient(t, option))
    if isinstance(x, StructuredView):
        stop = partial(small_arrays.elementwise, t, partial(_stop_gradient, t))
        return x.with_leaves(t, lambda leaf: small_arrays.as_array(t, stop(leaf)))
    if isinstance(x, View) and x.kind.type.is_float:
        if x.shape and isinstance(x.root, Memory) and x.shape[0] is x.root.shape[0] and x.root.scope is Scope.GLOBAL:
            t.refuse(
                "ka.stop_gradient takes numbers and small arrays, not an array that is an argument. Apply it to the "
                "element, or pass the array as ad.Const."
            )
        return small_arrays.elementwise(t, partial(_stop_gradient, t), x)
    if isinstance(x, tuple | Instance | List):
        return structures.map_members(t, x, lambda member: _stop_gradient(t, member))
    if not (isinstance(x, Number) and x.kind.type.is_float):
        return x
    return number(x.kind, *[t.pure("stop_gradient", (part,), part.type) for part in x.parts])


_HANDLERS: dict[str, Handler] = {
    "global_id": _per_axis(lambda t, axis: t.global_id(axis), of_groups=False),
    "global_size": _per_axis(lambda t, axis: t.kernel.axes[axis].size, of_groups=False),
    "local_id": _per_axis(lambda t, axis: t.id("local_id", axis)),
    "group_id": _per_axis(lambda t, axis: t.id("group_id", axis)),
    "group_size": _per_axis(lambda t, axis: t.kernel.axes[axis].workgroup),
    "num_groups": _per_axis(lambda t, axis: t.kernel.axes[axis].groups),
    "global_linear_id": _linear("position"),
    "local_linear_id": _linear("local_id"),
    "group_linear_id": _linear("group_id"),
    "in_range": _in_range,
    "local_array": _local_array,
    "private_array": _private_array,
    "barrier": _barrier,
    **{f"atomic_{name}": _atomic_update(name) for name in ("add", "sub", "min", "max", "and", "or", "xor", "exchange")},
    "atomic_cas": lambda t, a, index, expected, v: _atomic(t, "cas", a, index, expected, v),
    "unroll": _unroll,
    "stop_gradient": _stop_gradient,
}


registry.register("ka", _HANDLERS)

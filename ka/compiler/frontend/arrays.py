"""Arrays and their views: indexing, bounds checks, and loads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ka.compiler.frontend import kinds, tables
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import index_value, numeric, parts_as
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.values import List, View, integer, number
from ka.ir import I64, Const, Memory, Value, const
from ka.ir.sites import check_index


class FromEnd(int):
    """A negative literal in a subscript."""


def whole(root: Any, name: str, kind: Kind, shape: Sequence[Value], origin: Sequence[Value] = ()) -> View:
    rank = len(shape)
    origins = tuple(origin) or (None,) * rank
    return View(root, name, kind, tuple(range(rank)), (const(0),) * rank, (const(1),) * rank, tuple(shape), origins)


def captured(t: Trace, array: Any, name: str) -> Any:
    """An array from outside the kernel, as a constant table."""
    if not isinstance(array, np.ndarray) or array.flags.writeable:
        t.refuse(
            f"the kernel captures the writable array '{name}', whose changes it would miss. Pass it as an argument "
            "instead, or make a constant table read-only with .setflags(write=False)."
        )
    if array.size <= tables.MAX_TABLE:
        t.guards.contents(array)
    elif isinstance(array.base, np.ndarray) and array.base.flags.writeable:
        t.refuse(f"the captured array '{name}' is a view of a writable one. Pass it as an argument instead.")
    return table(t, array, name)


def table(t: Trace, array: np.ndarray[Any, Any], name: str) -> View:
    kind = kinds.of_dtype(array.dtype)
    if kind is None:
        t.refuse(f"'{name}' has dtype {array.dtype}, which kernels do not have. Convert it with .astype().")
    return whole(array, name, kind, [const(extent) for extent in array.shape])


def as_constant(view: View) -> Any:
    """The NumPy array that a view of a table is, or None if it is not known at compile time."""
    numbers: list[Any] = [*view.starts, *view.steps, *view.shape]
    if isinstance(view.root, Memory) or not all(isinstance(part, Const) for part in numbers):
        return None
    rank = len(view.starts)
    index = [start.value for start in numbers[:rank]]
    grids = np.indices([extent.value for extent in numbers[rank + len(view.axes) :]], sparse=True)
    for axis, step, grid in zip(view.axes, numbers[rank:], grids):
        index[axis] = index[axis] + step.value * grid
    return view.root[tuple(index)]


def transposed(view: View) -> View:
    reverse = slice(None, None, -1)
    axes, steps, shape, origin = view.axes[reverse], view.steps[reverse], view.shape[reverse], view.origin[reverse]
    return View(view.root, f"{view.name}.T", view.kind, axes, view.starts, steps, shape, origin)


def row(t: Trace, view: View, position: Value) -> Any:
    """The member at a position along the first axis that is known to be in range."""
    part = restrict(t, view, [position, *[None] * (len(view.shape) - 1)])
    return part if part.shape else load(t, part)


def get(t: Trace, view: View, key: Any) -> Any:
    part = select(t, view, key)
    return part if part.shape else load(t, part)


def select(t: Trace, view: View, key: Any) -> View:
    """The part that `key` names, after checking its indices. One element is a view with no axes."""
    if type(key) is tuple and not key:
        return view
    keys = _one_per_axis(t, view, key)
    picks: list[Any] = []
    for axis, part in enumerate(keys):
        extent, origin = view.shape[axis], view.origin[axis]
        if isinstance(part, slice):
            picks.append(_span(t, part, extent, origin))
            continue
        if isinstance(view.root, np.ndarray):
            t.prefer_constant(part)
        index = _array_index(t, part)
        picks.append(
            t.op("sub", index, origin) if origin else t.op("add", extent, index) if type(part) is FromEnd else index
        )
    if t.kernel.boundscheck and any(isinstance(pick, Value) for pick in picks):
        # A sliced axis is reported as index 0, and must not fail even if it is empty.
        indices = [pick if isinstance(pick, Value) else const(0) for pick in picks]
        shape = [n if isinstance(pick, Value) else t.op("max", n, 1) for pick, n in zip(picks, view.shape)]
        origins = [origin or const(0) for origin in view.origin] if any(view.origin) else None
        from_end = [type(part) is FromEnd and not origin for part, origin in zip(keys, view.origin)]
        check_index(t, view.name, indices, shape, origins, from_end)
    return restrict(t, view, picks)


def _array_index(t: Trace, value: Any) -> Value:
    if isinstance(value, View) and value.shape or isinstance(value, List | tuple | list):
        t.refuse("a kernel indexes an array with integers and slices. Loop over the indices, or unpack them with *.")
    if value is None:
        t.refuse("np.newaxis is not supported in a kernel. Index the array's own axes.")
    if numeric(t, value, "an index")[1].type.kind == "b":
        t.refuse("an index must be an integer, not a bool, which NumPy would take as a mask. Convert it with int().")
    return index_value(t, value)


def _one_per_axis(t: Trace, view: View, key: Any) -> list[Any]:
    keys = list(key) if isinstance(key, tuple) else [key]
    rank = len(view.shape)
    dots = next((n for n, part in enumerate(keys) if part is Ellipsis), len(keys))
    del keys[dots : dots + 1]
    if len(keys) > rank:
        t.refuse(
            f"too many indices: '{view.name}' has {rank} {'axis' if rank == 1 else 'axes'}, and this gives "
            f"{len(keys)}. Give one index for each axis, or pass an array of another rank."
        )
    keys[dots:dots] = [slice(None)] * (rank - len(keys))
    return keys


def _span(t: Trace, key: slice, extent: Value, origin: Value | None) -> tuple[Value, Value, Value] | None:
    """A slice's start, step and length, clamped as Python does; None for the whole axis."""
    if key.start is None and key.stop is None and key.step is None:
        return None
    step = const(1) if key.step is None else index_value(t, key.step, "a slice's step")
    require_step(t, step, "a slice")
    backwards = t.op("lt", step, 0)
    shift = t.op("neg", t.cast(backwards, I64))
    lowest, highest = shift, t.op("add", extent, shift)

    def bound(written: Any, absent: Value) -> Value:
        if written is None:
            return absent
        index = index_value(t, written, "a slice's bound")
        index = (
            t.op("sub", index, origin) if origin else t.select(t.op("lt", index, 0), t.op("add", index, extent), index)
        )
        return t.op("min", t.op("max", index, lowest), highest)

    start = bound(key.start, t.select(backwards, highest, lowest))
    stop = bound(key.stop, t.select(backwards, lowest, highest))
    return start, step, trip_count(t, start, stop, step)


def require_step(t: Trace, step: Value, owner: str) -> None:
    if step is const(0):
        t.refuse(f"the step of {owner} cannot be zero.")
    t.check(t.op("ne", step, 0), "KernelZeroDivisionError", [f"the step of {owner} is zero"])


def trip_count(t: Trace, start: Value, stop: Value, step: Value) -> Value:
    """`len(range(start, stop, step))`."""
    (first, ahead), (last, behind) = _without_offset(start), _without_offset(stop)
    if first is last and max(abs(ahead), abs(behind)) < 2**31:  # as in range(i - 1, i + 2)
        start, stop = const(ahead), const(behind)
    if step is const(1) or step is const(-1):
        return t.op("max", t.op("sub", *((stop, start) if step is const(1) else (start, stop))), 0)
    return t.op("max", t.op("neg", t.op("floordiv", t.op("sub", start, stop), step)), 0)


def _without_offset(value: Value) -> tuple[Value, int]:
    """`value` as another plus a constant."""
    offset = 0
    while (op := value.op) and op.name in ("add", "sub"):
        a, b = op.args
        if isinstance(b, Const):
            value, offset = a, offset + (b.value if op.name == "add" else -b.value)
        elif isinstance(a, Const) and op.name == "add":
            value, offset = b, offset + a.value
        else:
            break
    return value, offset


def restrict(t: Trace, view: View, picks: Sequence[Any]) -> View:
    """Each pick is an index, a span, or None for the whole axis."""
    starts, kept = list(view.starts), []
    for pick, axis, step, extent, origin in zip(picks, view.axes, view.steps, view.shape, view.origin):
        if pick is None:
            kept.append((axis, step, extent, origin))
            continue
        first = pick if isinstance(pick, Value) else pick[0]
        starts[axis] = t.op("add", t.op("mul", first, step), starts[axis])
        if not isinstance(pick, Value):
            kept.append((axis, t.op("mul", pick[1], step), pick[2], None))
    axes, steps, shape, origins = zip(*kept) if kept else ((), (), (), ())
    name = view.name if not kept or view.name.startswith("a view of") else f"a view of {view.name}"
    return View(view.root, name, view.kind, axes, tuple(starts), steps, shape, origins)


def addresses(element: View) -> list[tuple[Value, ...]]:
    """The IR indices of each part of one element."""
    return [(*element.starts, const(0)), (*element.starts, const(1))] if element.kind.is_complex else [element.starts]


def load(t: Trace, element: View) -> Any:
    root = element.root
    if isinstance(root, Memory):
        return number(element.kind, *[t.load(root, address) for address in addresses(element)])
    position: Value = const(0)
    for index, extent in zip(element.starts, root.shape):
        position = t.op("add", t.op("mul", position, extent), index)
    if not root.size or isinstance(position, Const):
        inside = isinstance(position, Const) and 0 <= position.value < root.size  # or else the check has failed
        return root.flat[position.value] if inside else root.dtype.type(0)  # type: ignore[attr-defined]
    tables.require_small(t, root.size)
    if id(root) not in t.columns:
        t.columns[id(root)] = root, list(zip(*[parts_as(t, entry, element.kind) for entry in root.flat]))
    return number(element.kind, *[tables.look_up(t, position, column) for column in t.columns[id(root)][1]])


def memory_of(t: Trace, view: View) -> Memory:
    """The memory to write."""
    if not isinstance(view.root, Memory):
        t.refuse(f"'{view.name}' is a constant table. For scratch space use ka.private_array, or pass an array.")
    return view.root


def size(t: Trace, view: View) -> Any:
    total: Value = const(1)
    for extent in view.shape:
        total = t.op("mul", total, extent)
    return integer(total)

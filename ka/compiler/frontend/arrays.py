"""Arrays and their views: indexing, bounds checks, loads and stores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ka.compiler.frontend import arithmetic, kinds, tables
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import index_value, numeric, parts_as
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.ranges import clamped_slice
from ka.compiler.frontend.registry import from_library
from ka.compiler.frontend.values import Abstract, IndexedIterator, List, Number, Parts, integer, number
from ka.ir import Const, Memory, Scope, Value, const
from ka.ir.sites import check_index

Combine = Callable[[Any, Any], Any] | None  # makes what is stored from an element and the given number


class FromEnd(int):
    """A negative literal in a subscript."""


class View(Abstract):
    """An array or a part of one. Its axis `n` runs along the root's axis `axes[n]`, from that axis's start."""

    description = "an array"
    cls = np.ndarray

    def __init__(
        self,
        root: Memory | np.ndarray[Any, Any],
        name: str,
        kind: Kind,
        axes: tuple[int, ...],
        starts: tuple[Value, ...],
        steps: tuple[Value, ...],
        shape: tuple[Value, ...],
        origin: tuple[Value | None, ...],
    ) -> None:
        self.root = root  # a NumPy array is a constant table
        self.name = name
        self.kind = kind
        self.axes = axes
        self.starts = starts
        self.steps = steps
        self.shape = shape
        self.origin = origin  # of each axis, from `ka.offset`

    def as_number(self, t: Trace) -> Any:
        return self if self.shape else load(t, self)

    def truth(self, t: Trace) -> Any:
        return numeric(t, self, "a condition")[0]

    def iterate(self, t: Trace) -> IndexedIterator | None:
        if not self.shape:
            return None
        return IndexedIterator(
            integer(self.shape[0]), lambda n: _row(t, self, index_value(t, n)).as_number(t), unrolled=False
        )

    def get_item(self, t: Trace, key: Any) -> Any:
        return select(t, self, key).as_number(t)

    def set_item(self, t: Trace, key: Any, value: Any) -> None:
        memory_of(t, self)
        if not (value is self and key == ()):  # as `a[i, :] += 1` ends
            fill(t, select(t, self, key), value)

    def operate(self, t: Trace, name: str, *operands: Any) -> Any:
        is_dot = name == "matmul" and all(isinstance(side, View) and len(side.shape) == 1 for side in operands)
        return from_library(t, "numpy_dot", *operands) if is_dot else NotImplemented

    def update(self, t: Trace, name: str, operand: Any, apply: Callable[[Any, Any], Any]) -> View:
        def combine(old: Any, operand: Any) -> Any:
            if name == "matmul":
                t.refuse("`@=` does not work in a kernel. Write the product as loops.")
            new = apply(old, operand)
            given, wanted = arithmetic.kind(new).dtype, self.kind.dtype
            if not np.can_cast(given, wanted, "same_kind"):  # NumPy never rounds to a lesser kind of number
                t.refuse(f"this would store {given} results in an array of {wanted}. Convert the operand.")
            return new

        fill(t, self, operand, combine)
        return self

    def take_apart(self) -> Parts:
        numbers = (*self.starts, *self.steps, *self.shape, *filter(None, self.origin))
        return (id(self.root), self.axes, tuple(map(bool, self.origin))), [integer(part) for part in numbers]

    def put_together(self, members: list[Any]) -> View:
        parts = (member.parts[0] if type(member) is Number else const(member) for member in members)
        groups = (self.starts, self.steps, self.shape, self.origin)
        rebuilt: list[Any] = [tuple([old and next(parts) for old in group]) for group in groups]
        return View(self.root, self.name, self.kind, self.axes, *rebuilt)


def whole(root: Any, name: str, kind: Kind, shape: Sequence[Value], origin: Sequence[Value] = ()) -> View:
    rank = len(shape)
    origins = tuple(origin) or (None,) * rank
    return View(root, name, kind, tuple(range(rank)), (const(0),) * rank, (const(1),) * rank, tuple(shape), origins)


def captured(t: Trace, array: Any, name: str) -> Any:
    """An array from outside the kernel, as a constant table."""
    require_constant(t, array, name)
    return table(t, array, name)


def require_constant(t: Trace, array: Any, name: str) -> None:
    if not isinstance(array, np.ndarray) or array.flags.writeable:
        t.refuse(
            f"the kernel captures the writable array '{name}', whose changes it would miss. Pass it as an argument "
            "instead, or make a constant table read-only with .setflags(write=False)."
        )
    if array.size <= tables.MAX_TABLE:
        t.guards.contents(array)
    elif isinstance(array.base, np.ndarray) and array.base.flags.writeable:
        t.refuse(f"the captured array '{name}' is a view of a writable one. Pass it as an argument instead.")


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


def _row(t: Trace, view: View, position: Value) -> View:
    """The part at a position along the first axis that is known to be in range."""
    return restrict(t, view, [position, *[None] * (len(view.shape) - 1)])


def select(t: Trace, view: View, key: Any) -> View:
    """The part that `key` names, after checking its indices. One element is a view with no axes."""
    if type(key) is tuple and not key:
        return view
    keys = _one_per_axis(t, view, key)
    picks: list[Any] = []
    for axis, part in enumerate(keys):
        extent, origin = view.shape[axis], view.origin[axis]
        if isinstance(part, slice):
            picks.append(clamped_slice(t, part, extent, origin))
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


def restrict(t: Trace, view: View, picks: Sequence[Any]) -> View:
    """Each pick is an index, a slice's start, step and length, or None for the whole axis."""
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


def fill(t: Trace, view: View, value: Any, combine: Combine = None) -> None:
    """`view[...] = value`."""
    memory = memory_of(t, view)
    if isinstance(value, List):
        value = tuple(value.members)
    if view.shape and (isinstance(value, tuple) or (isinstance(value, View) and value.shape)):
        _copy(t, view, value, combine)
        return
    value = numeric(t, value, "what is stored in an array element")[0]

    def store(positions: tuple[Value, ...]) -> None:
        element = restrict(t, view, positions) if positions else view
        stored = combine(load(t, element), value) if combine else value
        for address, part in zip(addresses(element), parts_as(t, stored, view.kind)):
            t.store(memory, address, part)

    _for_each(t, view.shape, store)


def _for_each(t: Trace, shape: Sequence[Value], action: Callable[[tuple[Value, ...]], None], *positions: Value) -> None:
    if len(positions) == len(shape):
        action(positions)
    else:
        t.for_(shape[len(positions)], (), lambda position: _for_each(t, shape, action, *positions, position))


def _copy(t: Trace, view: View, source: tuple[Any, ...] | View, combine: Combine) -> None:
    if isinstance(source, tuple):
        shape: Sequence[Value] = [const(len(source))]
        if any(isinstance(member, tuple | List) != (len(view.shape) > 1) for member in source):
            t.refuse("kernels do not broadcast. Assign each row in a loop.")
    elif len(shape := source.shape) != len(view.shape):
        t.refuse("kernels do not broadcast. Assign each row in a loop.")
    if t.kernel.boundscheck:
        for extent, other in zip(view.shape, shape):
            problem = f"what is assigned differs in shape from {view.name}"
            t.check(t.op("eq", extent, other), "KernelIndexError", [problem])
    if isinstance(source, tuple):
        for position, member in enumerate(source):
            fill(t, _row(t, view, const(position)), member, combine)
        return
    backwards = _directions(t, view, source)

    def copy(positions: tuple[Value, ...]) -> None:
        at = [
            t.select(turned, t.op("sub", t.op("sub", extent, 1), position), position) if turned else position
            for turned, extent, position in zip(backwards, view.shape, positions)
        ]
        fill(t, restrict(t, view, at), load(t, restrict(t, source, at)), combine)

    _for_each(t, view.shape, copy)


def _directions(t: Trace, view: View, source: View) -> Sequence[Value | None]:
    """Whether to go backwards along each axis, so that no element is stored before it has been read."""
    memory, root = memory_of(t, view), source.root
    if root is not memory:
        if isinstance(root, Memory) and root.scope is memory.scope is Scope.GLOBAL:
            t.kernel.copies.append((memory, root, t.location))
        return [None] * len(view.shape)
    if (view.axes, view.steps) != (source.axes, source.steps):
        t.refuse("these views may overlap, so the order of the copy matters. Copy the elements in a loop.")
    leads = [t.op("sub", view.starts[axis], source.starts[axis]) for axis in view.axes]
    return [t.op("lt", 0, t.op("mul", lead, step)) for lead, step in zip(leads, view.steps)]

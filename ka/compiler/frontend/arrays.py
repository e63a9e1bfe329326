"""Arrays and their views: indexing, bounds checks, loads and stores."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ka.compiler.frontend import kinds, tables
from ka.compiler.frontend.context import Restart, Trace
from ka.compiler.frontend.conversions import index_value, numeric, parts_as
from ka.compiler.frontend.extents import known
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.ranges import clamped_slice
from ka.compiler.frontend.storage import MAX_ELEMENTS, MAX_UNROLLED, MadeTable, SmallMemory
from ka.compiler.frontend.values import Abstract, IndexedIterator, List, Number, Parts, integer, number
from ka.ir import Const, Memory, Scope, Value, const
from ka.ir.sites import check_index

Combine = Callable[[Any, Any], Any] | None  # makes what is stored from an element and the given number
ViewAxis = tuple[int, Value, Value, Value | None]  # the root's axis, the step, the extent and the origin
UNNAMED = "an array"  # until a variable is given it
NEW_AXIS: ViewAxis = (0, const(0), const(1), None)


class FromEnd(int):
    """A negative literal in a subscript."""


class View(Abstract):
    """An array or a part of one. Its axis `n` runs along the root's axis `axes[n]`, from that axis's start.

    Several may run along one. A new axis has the step 0.
    """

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
        folded: tuple[tuple[int, int, int], ...] = (),
    ) -> None:
        self.root = root  # a NumPy array is a constant table
        self.name = name
        self.kind = kind
        self.axes = axes
        self.starts = starts
        self.steps = steps
        self.shape = shape
        self.origin = origin  # of each axis, from `ka.offset`
        # After a reshape, the last of `starts` counts through several of the root's axes: each with a step and extent.
        self.folded = folded

    @property
    def description(self) -> str:  # type: ignore[override]
        shape = tuple([extent.value for extent in self.shape if isinstance(extent, Const)])
        return f"an array of shape {shape}" if len(shape) == len(self.shape) else "an array"

    def as_number(self, t: Trace) -> Any:
        return self if self.shape else load(t, self)

    def truth(self, t: Trace) -> Any:
        if any(known(t, extent) is not const(1) for extent in self.shape):
            t.refuse(
                "a condition must be a number, not an array. Kernels work on one element at a time: index it, "
                "or use .any(), .all() or np.where."
            )
        return load(t, restrict(t, self, [const(0)] * len(self.shape)))

    def iterate(self, t: Trace) -> IndexedIterator | None:
        if not self.shape:
            return None
        count = integer(known(t, self.shape[0]))
        return IndexedIterator(count, lambda n: _row(t, self, index_value(t, n)).as_number(t), unrolled=False)

    def get_item(self, t: Trace, key: Any) -> Any:
        return t.call(operator.getitem, [self, key])

    def set_item(self, t: Trace, key: Any, value: Any) -> None:
        t.call(operator.setitem, [self, key, value])

    def take_apart(self) -> Parts:
        numbers = (*self.starts, *self.steps, *self.shape, *filter(None, self.origin))
        key = id(self.root), self.axes, tuple(map(bool, self.origin)), self.folded
        return key, [integer(part) for part in numbers]

    def put_together(self, members: list[Any]) -> View:
        parts = (member.parts[0] if type(member) is Number else const(member) for member in members)
        groups = (self.starts, self.steps, self.shape, self.origin)
        rebuilt: list[Any] = [tuple([old and next(parts) for old in group]) for group in groups]
        starts, steps, shape, origin = rebuilt
        return View(self.root, self.name, self.kind, self.axes, starts, steps, shape, origin, self.folded)

    def with_axes(self, axes: Sequence[ViewAxis], starts: Sequence[Value] | None = None) -> View:
        """Another view of the same elements."""
        along, steps, shape, origin = zip(*axes) if axes else ((), (), (), ())
        starts = self.starts if starts is None else tuple(starts)
        return View(self.root, self.name, self.kind, along, starts, steps, shape, origin, self.folded)

    def each_axis(self) -> list[ViewAxis]:
        return list(zip(self.axes, self.steps, self.shape, self.origin))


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


def flat(root: Any, name: str, kind: Kind, shape: Sequence[int]) -> View:
    """A root of one axis, seen in C order."""
    steps = tuple([const(math.prod(shape[axis + 1 :])) for axis in range(len(shape))])
    return View(root, name, kind, (0,) * len(shape), (const(0),), steps, tuple(map(const, shape)), (None,) * len(shape))


def allocate(t: Trace, shape: Sequence[int], kind: Kind, follows: tuple[View, ...] | None = ()) -> View:
    """A small array that is not filled."""
    return flat(SmallMemory(t, kind, math.prod(shape), follows), UNNAMED, kind, shape)


def made_table(t: Trace, array: np.ndarray[Any, Any], name: str, follows: tuple[View, ...] | None = ()) -> View:
    """Constants that the kernel worked out. It may go on to write them, if they are few."""
    kind, follows = table(t, array, name).kind, follows if array.flags.c_contiguous else None
    if array.size > MAX_ELEMENTS:
        return table(t, array, name)
    if t.location not in t.hints.writable:
        root = array.flatten().view(MadeTable)
        root.register(t, follows)
        return flat(root, name, kind, array.shape)
    made = allocate(t, array.shape, kind, follows)
    if array.size > MAX_UNROLLED:
        is_uniform = array.tobytes() == array.flat[0].tobytes() * array.size
        fill(t, made, array.flat[0] if is_uniform else table(t, array, name))
        return made
    for position, value in enumerate(array.flat):
        store(t, made.with_axes((), [const(position)]), value)
    return made


def as_constant(view: View) -> Any:
    """The NumPy array that a view of a table is, or None if it is not known at compile time."""
    numbers: list[Any] = [*view.starts, *view.steps, *view.shape]
    if isinstance(view.root, Memory) or view.folded or not all(isinstance(part, Const) for part in numbers):
        return None
    rank = len(view.starts)
    index = [start.value for start in numbers[:rank]]
    grids = np.indices([extent.value for extent in numbers[rank + len(view.axes) :]], sparse=True)
    for axis, step, grid in zip(view.axes, numbers[rank:], grids):
        index[axis] = index[axis] + step.value * grid
    return np.asarray(view.root)[tuple(index)]


def transposed(view: View) -> View:
    turned = view.with_axes(view.each_axis()[::-1])
    turned.name = f"{view.name}.T"
    return turned


def _row(t: Trace, view: View, position: Value) -> View:
    """The part at a position along the first axis that is known to be in range."""
    return restrict(t, view, [position, *[None] * (len(view.shape) - 1)])


def select(t: Trace, view: View, key: Any) -> View:
    """The part that `key` names, after checking its indices. One element is a view with no axes."""
    if type(key) is tuple and not key:
        return view
    written = one_per_axis(t, view, key)
    keys = [part for part in written if part is not None]
    picks: list[Any] = []
    for axis, part in enumerate(keys):
        extent, origin = known(t, view.shape[axis]), view.origin[axis]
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
    part = restrict(t, view, picks)
    if len(keys) == len(written):
        return part
    kept = iter(part.each_axis())
    return part.with_axes([next(kept) if own else NEW_AXIS for own in written if isinstance(own, slice | None)])


def _array_index(t: Trace, value: Any) -> Value:
    if isinstance(value, View) and value.shape or isinstance(value, List | tuple | list):
        t.refuse("this takes integers and slices as indices. For one index on each axis, pass tuple(indices).")
    if numeric(t, value, "an index")[1].type.kind == "b":
        t.refuse("an index must be an integer, not a bool, which NumPy would take as a mask. Convert it with int().")
    return index_value(t, value)


def one_per_axis(t: Trace, view: View, key: Any) -> list[Any]:
    """With None for each new axis."""
    keys = list(key) if isinstance(key, tuple) else [key]
    rank = len(view.shape)
    dots = next((n for n, part in enumerate(keys) if part is Ellipsis), len(keys))
    del keys[dots : dots + 1]
    if (given := sum(part is not None for part in keys)) > rank:
        t.refuse(
            f"too many indices: '{view.name}' has {rank} {'axis' if rank == 1 else 'axes'}, and this gives "
            f"{given}. Give one index for each axis, or pass an array of another rank."
        )
    keys[dots:dots] = [slice(None)] * (rank - given)
    return keys


def restrict(t: Trace, view: View, picks: Sequence[Any]) -> View:
    """Each pick is an index, a slice's start, step and length, or None for the whole axis."""
    starts, kept = list(view.starts), []
    for pick, axis, step, extent, origin in zip(picks, view.axes, view.steps, view.shape, view.origin):
        if pick is None:
            kept.append((axis, step, extent, origin))
            continue
        first = pick if isinstance(pick, Value) else pick[0]
        if type(first) is Const and type(step) is Const:
            if offset := first.value * step.value:
                start = starts[axis]
                starts[axis] = const(start.value + offset) if type(start) is Const else t.op("add", start, offset)
        elif step is not const(0):
            starts[axis] = t.op("add", t.op("mul", first, step), starts[axis])
        if not isinstance(pick, Value):
            kept.append((axis, t.op("mul", pick[1], step), pick[2], None))
    if view.folded and not kept:
        count = starts.pop()
        for n, (axis, stride, length) in reversed(list(enumerate(view.folded))):
            position, count = (t.op("mod", count, length), t.op("floordiv", count, length)) if n else (count, count)
            starts[axis] = t.op("add", t.op("mul", position, stride), starts[axis])
    part = view.with_axes(kept, starts)
    if not kept:
        part.folded = ()
    elif not view.name.startswith("a view of"):
        part.name = f"a view of {view.name}"
    return part


def addresses(element: View) -> list[tuple[Value, ...]]:
    """The IR indices of each part of one element."""
    return [(*element.starts, const(0)), (*element.starts, const(1))] if element.kind.is_complex else [element.starts]


def load(t: Trace, element: View) -> Any:
    root = element.root
    if type(root) is SmallMemory:
        t.note_use("read", root)
        if (stored := root.contents(t.block).get(element.starts[0])) is not None:
            return stored
    if isinstance(root, Memory):
        return number(element.kind, *[t.load(root, address) for address in addresses(element)])
    position: Value = element.starts[0] if root.ndim else const(0)
    for index, extent in zip(element.starts[1:], root.shape[1:]):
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
    if isinstance(view.root, MadeTable) and view.root.site not in t.hints.writable:
        t.hints.writable.add(view.root.site)
        raise Restart
    if not isinstance(view.root, Memory):
        if view.root.size > MAX_ELEMENTS:
            t.refuse(
                f"'{view.name}' is a constant table, and over {MAX_ELEMENTS:,} elements are too many for a small "
                "array. Fill a ka.private_array in a loop, or pass an array."
            )
        t.refuse(f"'{view.name}' is a constant table. Write to a .copy() or a ka.private_array, or pass an array.")
    return view.root


def store(t: Trace, element: View, value: Any) -> None:
    memory, parts = memory_of(t, element), parts_as(t, value, element.kind)
    if type(memory) is SmallMemory:
        position = element.starts[0] if type(element.starts[0]) is Const else None
        memory.note_store(t.block, position, number(element.kind, *parts))
    for address, part in zip(addresses(element), parts):
        t.store(memory, address, part)


def fill(t: Trace, view: View, value: Any, combine: Combine = None) -> None:
    """`view[...] = value` by loops, for a number or a source of the same shape. `small_arrays.assign` takes any."""
    memory_of(t, view)
    if isinstance(value, List):
        value = tuple(value.members)
    if view.shape and (isinstance(value, tuple) or (isinstance(value, View) and value.shape)):
        _copy(t, view, value, combine)
        return
    value = numeric(t, value, "what is stored in an array element")[0]

    def write(positions: tuple[Value, ...]) -> None:
        element = restrict(t, view, positions) if positions else view
        store(t, element, combine(load(t, element), value) if combine else value)

    _for_each(t, view.shape, write)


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


def are_parallel(a: View, b: View) -> bool:
    """Whether two views of one root differ only by a shift along each axis."""
    is_plain = not (a.folded or b.folded) and len(set(a.axes)) == len(a.axes) and const(0) not in a.steps
    return is_plain and (a.axes, a.steps) == (b.axes, b.steps)


def _directions(t: Trace, view: View, source: View) -> Sequence[Value | None]:
    """Whether to go backwards along each axis, so that no element is stored before it has been read."""
    memory, root = memory_of(t, view), source.root
    if root is not memory:
        if isinstance(root, Memory) and root.scope is memory.scope is Scope.GLOBAL:
            t.kernel.copies.append((memory, root, t.location))
        return [None] * len(view.shape)
    if not are_parallel(view, source):
        t.refuse("these views may overlap, so the order of the copy matters. Copy the elements in a loop.")
    leads = [t.op("sub", view.starts[axis], source.starts[axis]) for axis in view.axes]
    return [t.op("lt", 0, t.op("mul", lead, step)) for lead, step in zip(leads, view.steps)]

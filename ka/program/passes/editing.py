"""Changes where a launch finds an array's old contents, or whether it writes them. Like launches share the result."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from ka.compiler.passes.dead_code import prune
from ka.compiler.passes.promote_private import promote_private
from ka.compiler.passes.simplify import simplify
from ka.ir import Block, Kernel, Memory, Op, Param, Rewriter, Scope, Value, const
from ka.ir.ops import WRITES
from ka.launch.overloads import Overload
from ka.program.effects import Use
from ka.program.fusion.derived import derive
from ka.program.passes.arguments import trim_arguments
from ka.program.record import BufferView, LaunchEntry


class Uniform(NamedTuple):
    """Contents that are one scalar throughout: a number or a `Parameter`, or None for zero bytes."""

    scalar: Any


ZEROS = Uniform(None)
Contents: TypeAlias = BufferView | Uniform


class _Change(NamedTuple):
    position: int
    origin: Literal["itself", "zero", "scalar", "array", "strided array"]
    cells: tuple[tuple[Op, ...], ...]  # empty if the array is only read


def with_contents(entry: LaunchEntry, uses: Sequence[Use], contents: Mapping[int, Contents]) -> LaunchEntry:
    """The launch with the old contents of some arrays taken from elsewhere, which nothing in it writes.

    Of those that it writes, items must own their cells. Each such cell is then stored once, unless it is unchanged.
    """
    overload, views, scalars, changes = entry.overload, list(entry.views), list(entry.scalars), []
    for position, found in contents.items():
        use = uses[position]
        if overload.routine and (isinstance(found, Uniform) or found.strides != use.view.strides):
            continue
        cells = use.footprint.cells if use.writes else ()
        if isinstance(found, Uniform):
            changes.append(_Change(position, "zero" if found.scalar is None else "scalar", cells))
            scalars += [found.scalar] * (found.scalar is not None)
        elif not use.writes and found.strides == use.view.strides:
            views[position] = found
        elif found == views[position]:
            changes.append(_Change(position, "itself", cells))
        else:
            is_unit = found.strides[-1:] == (found.dtype.itemsize,)
            changes.append(_Change(position, "array" if is_unit else "strided array", cells))
            views.append(found)
    if changes:
        overload = overload.remembered(("changed", *changes), lambda: _changed(entry.overload, changes))
    return trim_arguments(LaunchEntry(overload, entry.ranges, views, scalars, entry.workgroup))


def without_writes(entry: LaunchEntry, positions: Collection[int]) -> LaunchEntry:
    if entry.overload.routine:
        return entry

    def make() -> Overload:
        kernel = entry.overload.prepared()
        return derive(simplify(_Unwriting(kernel, {kernel.arrays[n] for n in positions}).run()), entry.overload)

    overload = entry.overload.remembered(("unwritten", *positions), make)
    return trim_arguments(LaunchEntry(overload, entry.ranges, entry.views, entry.scalars, entry.workgroup))


class _Unwriting(Rewriter):
    def __init__(self, source: Kernel, arrays: set[Memory]) -> None:
        super().__init__(source)
        self._arrays = arrays

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name in WRITES and op.memory in self._arrays:
            return [const(0, result.type) for result in op.results]  # which nothing that runs uses
        return self.copy(op, args)


def _changed(overload: Overload, changes: Sequence[_Change]) -> Overload:
    changing = _Changing(overload.prepared(), changes)
    kernel = simplify(promote_private(changing.run()))
    kernel = _Tidying(kernel, changing.owned).run()
    prune(kernel)
    return derive(kernel, overload)


class _Changing(Rewriter):
    def __init__(self, source: Kernel, changes: Sequence[_Change]) -> None:
        super().__init__(source)
        self.owned = {source.arrays[change.position] for change in changes if change.cells}
        self._origins: dict[Memory, Memory | Value] = {}
        self._registers: dict[Op, Memory] = {}  # for each access to an owned cell
        self._firsts = {cell[0] for change in changes for cell in change.cells}
        self._open: list[tuple[Op, list[Value]]] = []  # the cells to store at the end of the current block
        for position, origin, cells in changes:
            array = source.arrays[position]
            self._origins[array] = self._origin(array, origin)
            for cell in cells:
                self._registers |= dict.fromkeys(cell, Memory.scratch(array.name, Scope.PRIVATE, array.type, ()))

    def _origin(self, array: Memory, origin: str) -> Memory | Value:
        if origin in ("itself", "zero"):
            return array if origin == "itself" else const(0, array.type)
        if origin == "scalar":
            self.kernel.scalars.append(Param(array.type, array.name))
            return self.kernel.scalars[-1]
        strides = list(Memory.argument(f"old {array.name}", array.type.dtype, array.ndim, unit_stride=False).strides)
        if origin == "array":
            strides[-1] = const(1 + array.is_complex)
        strides += array.strides[array.ndim :]
        self.kernel.arrays.append(
            Memory(array.name, Scope.GLOBAL, array.type, array.shape, strides, is_complex=array.is_complex)
        )
        return self.kernel.arrays[-1]

    def _old(self, array: Memory, indices: Sequence[Value]) -> Value:
        origin = self._origins[array]
        return self.load(origin, indices) if isinstance(origin, Memory) else origin

    def inline(self, block: Block, *params: Value) -> list[Value]:
        outer, self._open = self._open, []
        yields = super().inline(block, *params)
        for first, indices in self._open:
            self.location = first.location
            self.store(first.array, indices, self.load(self._registers[first], ()))
        self._open = outer
        return yields

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        register = self._registers.get(op)
        if register is None:
            is_moved = op.name == "load" and op.memory in self._origins and op.memory not in self.owned
            return [self._old(op.array, args)] if is_moved else self.copy(op, args)
        if op in self._firsts:
            indices = args[: len(op.indices)]
            self._open.append((op, indices))
            self.store(register, (), self._old(op.array, indices))
        old = self.load(register, ())
        if op.name != "load":
            self.store(register, (), self.op("add", old, args[-1]) if op.attr == "add" else args[-1])
        return [old] * len(op.results)


class _Tidying(Rewriter):
    """Drops stores that change nothing, and lets a shadow that is added to zeros be seen as a copy."""

    def __init__(self, source: Kernel, owned: set[Memory]) -> None:
        super().__init__(source)
        self._owned = owned

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "add" and args[1] is const(0, args[1].type) and (load := _load_of(args[0])):
            if load.array.name.startswith("the shadow of "):  # else the sum must turn -0.0 into 0.0
                return args[:1]
        if op.name == "store" and op.memory in self._owned and (load := _load_of(args[-1])):
            if load.memory is op.memory and load.args == tuple(args[:-1]):
                return ()
        return self.copy(op, args)


def _load_of(value: Value) -> Op | None:
    return value.op if value.op and value.op.name == "load" else None

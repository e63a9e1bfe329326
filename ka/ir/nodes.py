"""The data that a kernel is made of. `ka.ir.ops` says what each op means."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ka.dtypes import scalar_maker
from ka.errors import InternalError
from ka.ir.ops import OPS, WRITES, OpName
from ka.ir.types import BOOL, F64, I64, Type
from ka.location import Location


class Value:
    """One scalar, assigned once: an op's result, or a block's parameter if `op` is None."""

    __slots__ = ("op", "type")

    def __init__(self, type: Type, op: Op | None = None) -> None:
        self.type = type
        self.op = op


class Const(Value):
    """Made only by `const`, so equal constants are one object."""

    __slots__ = ("__weakref__", "value")

    def __init__(self, type: Type, value: Any) -> None:
        super().__init__(type)
        self.value = value  # a Python bool, int or float that `type` holds exactly

    def __repr__(self) -> str:
        return f"{self.value!r}:{self.type}"


class Param(Value):
    """A scalar from the argument block: the same for the whole launch, and in scope everywhere."""

    __slots__ = ("name", "usual")

    def __init__(self, type: Type, name: str) -> None:
        super().__init__(type)
        self.name = name
        self.usual: int | None = None  # of a stride: a guess, which code must test before it relies on it


_constants: WeakValueDictionary[tuple[Type, Any], Const] = WeakValueDictionary()


def const(number: Any, type: Type = I64) -> Const:
    """`number` rounded or wrapped to `type`."""
    value: Any
    if type.is_float:
        if type is F64:
            value = float(number)
        else:
            with np.errstate(all="ignore"):
                value = float(scalar_maker(type.dtype)(number))
        key = value.hex()  # tells -0.0 from 0.0, and makes NaN equal itself
    else:
        key = value = bool(number) if type is BOOL else type.wrap(int(number))
    return _constants.get((type, key)) or _constants.setdefault((type, key), Const(type, value))


class Op:
    """One operation. `attr` is its hashable compile-time part, and `memory` the array it accesses."""

    __slots__ = ("args", "attr", "blocks", "location", "memory", "name", "results")

    def __init__(
        self,
        name: str,
        args: Sequence[Value],
        result_types: Sequence[Type] = (),
        *,
        attr: Any = None,
        memory: Memory | None = None,
        blocks: Sequence[Block] = (),
        location: Location | None = None,
    ) -> None:
        if name not in OPS:
            raise InternalError(f"`{name}` is not an op. Declare it in ka.ir.ops.OPS.", location)
        self.name: OpName = name  # type: ignore[assignment]
        self.args = tuple(args)
        if len(result_types) == 1:  # most ops, and quicker so
            self.results: tuple[Value, ...] = (Value(result_types[0], self),)
        else:
            self.results = tuple([Value(type, self) for type in result_types])
        self.attr = attr
        self.memory = memory
        self.blocks = tuple(blocks)
        self.location = location

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    @property
    def array(self) -> Memory:
        """The memory of a load, store or atomic."""
        assert self.memory is not None
        return self.memory

    @property
    def indices(self) -> tuple[Value, ...]:
        return self.args[: len(self.array.shape)]

    @property
    def operands(self) -> tuple[Value, ...]:
        """What follows the indices of a store or atomic."""
        return self.args[len(self.array.shape) :]

    def walk(self) -> Iterator[Op]:
        """This op and all inside it, in program order."""
        yield self
        for block in self.blocks:
            yield from block.walk()


class Block:
    """Ops in order. It sees its parameters and all that is defined before it in enclosing blocks."""

    __slots__ = ("ops", "params", "yields")

    def __init__(self, param_types: Sequence[Type] = ()) -> None:
        self.params = [Value(type) for type in param_types]
        self.ops: list[Op] = []
        self.yields: list[Value] = []

    def walk(self) -> Iterator[Op]:
        pending = [iter(self.ops)]  # nested generators would hand each op up through every level
        while pending:
            for op in pending[-1]:
                yield op
                if op.blocks:
                    pending += [iter(block.ops) for block in reversed(op.blocks)]
                    break
            else:
                pending.pop()

    def all_blocks(self) -> list[Block]:
        """Itself and every block inside it. The list is complete, so the caller may change their ops."""
        return [self, *[block for op in self.walk() for block in op.blocks]]

    def op_names(self) -> set[OpName]:
        """Of all the ops inside it."""
        return {op.name for op in self.walk()}

    def used_values(self) -> set[Value]:
        """What the ops inside it take as operands, and their blocks yield."""
        used: set[Value] = set()
        for op in self.walk():
            used.update(op.args, *(block.yields for block in op.blocks))
        return used


class Scope(Enum):
    GLOBAL = "global"  # an argument
    LOCAL = "local"  # one a workgroup
    PRIVATE = "private"  # one a work-item, alive for the whole kernel and not filled


class Memory:
    """An array of one scalar type. Shapes and strides are int64 `Param`s or `Const`s; strides count elements.

    A complex array has a last axis of two, with stride one, that the user does not see.
    """

    __slots__ = ("fill", "is_complex", "location", "name", "scope", "shape", "stride_bytes", "strides", "type")

    def __init__(
        self,
        name: str,
        scope: Scope,
        type: Type,
        shape: Sequence[Value],
        strides: Sequence[Value],
        *,
        is_complex: bool = False,
        fill: Sequence[Const] = (),
        location: Location | None = None,
    ) -> None:
        self.name = name  # as the user wrote it, such as "grid.dx": not an identifier, nor unique
        self.scope = scope
        self.type = type
        self.shape = tuple(shape)
        self.strides = tuple(strides)
        self.stride_bytes = type.size  # what they count. It differs only for a device that `takes_unaligned` numbers
        self.is_complex = is_complex
        self.fill = tuple(fill)  # repeated over a local array before the group starts; empty: not filled
        self.location = location

    @staticmethod
    def argument(name: str, dtype: np.dtype[Any], ndim: int, unit_stride: bool) -> Memory:
        is_complex = dtype.kind == "c"
        shape: list[Value] = [Param(I64, f"{name}.shape[{axis}]") for axis in range(ndim)]
        strides: list[Value] = [Param(I64, f"{name}.strides[{axis}]") for axis in range(ndim)]
        if unit_stride and ndim:
            strides[-1] = const(2 if is_complex else 1)
        if is_complex:
            shape.append(const(2))
            strides.append(const(1))
        return Memory(name, Scope.GLOBAL, Type.of(dtype), shape, strides, is_complex=is_complex)

    @staticmethod
    def scratch(name: str, scope: Scope, type: Type, shape: Sequence[int], **details: Any) -> Memory:
        """A local or private array in C order. A complex one's `shape` includes its last axis of two."""
        strides = [const(np.prod(shape[axis + 1 :], dtype=np.int64)) for axis in range(len(shape))]
        return Memory(name, scope, type, [const(extent) for extent in shape], strides, **details)

    @property
    def ndim(self) -> int:
        """The number of axes that the user sees."""
        return len(self.shape) - self.is_complex

    @property
    def size(self) -> int:
        """The number of scalars in a local or private array."""
        total = 1
        for extent in self.shape:
            assert isinstance(extent, Const)
            total *= extent.value
        return total


class Axis(NamedTuple):
    """One axis of the iteration space. A global id is `start + position * step`."""

    size: Value
    start: Value
    step: Value  # the constant 1 where that is known
    workgroup: Value  # a constant, or a parameter if the workgroup is chosen at each launch
    groups: Value

    @staticmethod
    def make(axis: int, unit_step: bool, workgroup: int | None) -> Axis:
        size, start, step, chosen, groups = (Param(I64, f"{field}[{axis}]") for field in Axis._fields)
        return Axis(size, start, const(1) if unit_step else step, const(workgroup) if workgroup else chosen, groups)


class Kernel:
    """What one work-item does. Passes return a changed copy, and leave the kernel they were given alone."""

    def __init__(self, name: str, axes: Sequence[Axis], location: Location | None = None) -> None:
        self.name = name
        self.location = location
        self.axes = tuple(axes)
        self.arrays: list[Memory] = []
        self.scalars: list[Param] = []
        self.body = Block()
        self.overlaps: tuple[tuple[int, ...], ...] = ()  # sets of positions in `arrays` that may share bytes
        self.copies: list[tuple[Memory, Memory, Location | None]] = []  # whole views, whose arrays must not overlap
        self.adds: set[Op] = set()  # the front end's stores that `+=` and `-=` made
        self.skips_padding = True  # padding items are inactive; else they run the body
        self.whole_groups = False  # launches with a partial group are refused, so there is no padding
        self.boundscheck = True
        self.fastmath = False
        self.ordered: tuple[int, ...] = ()  # positions in `arrays`, for a device that `orders_adds`

    def with_body(self, body: Block) -> Kernel:
        other = copy.copy(self)
        other.arrays, other.scalars, other.body = list(self.arrays), list(self.scalars), body
        return other

    @property
    def workgroup(self) -> tuple[int, ...] | None:
        """The workgroup that the code is fixed to. Only a kernel without barriers or local arrays has None."""
        sizes = tuple(axis.workgroup.value for axis in self.axes if isinstance(axis.workgroup, Const))
        return sizes if len(sizes) == len(self.axes) else None

    def memories(self, scope: Scope) -> list[Memory]:
        """The arrays of one scope that the body accesses, in order of first use."""
        return list({op.memory: None for op in self.body.walk() if op.memory and op.memory.scope is scope})

    def written(self) -> set[Memory]:
        return {op.array for op in self.body.walk() if op.name in WRITES}

    def written_positions(self) -> tuple[int, ...]:
        written = self.written()
        return tuple([position for position, array in enumerate(self.arrays) if array in written])

    def aliases(self, memory: Memory) -> list[Memory]:
        """`memory` and all that may share bytes with it. Overlap is tracked only where an array is written."""
        for positions in self.overlaps:
            members = [self.arrays[position] for position in positions]
            if memory in members:
                return members
        return [memory]

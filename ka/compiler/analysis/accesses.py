"""Which items touch which cells. Passes and backends ask here, and each answer is worked out when first needed.

Every answer is certain: None, False or a missing entry means only that nothing was proved. Cells are told apart by
their indices, so the answers hold for arrays that overlap no more than `kernel.overlaps` says.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from ka.compiler.analysis.affine import Affine, Form
from ka.compiler.analysis.indices import Indices, Paths
from ka.compiler.analysis.intervals import Interval
from ka.compiler.analysis.linear import LinearForm
from ka.compiler.analysis.ownership import is_owned
from ka.ir import Const, Kernel, Memory, Op, Param, Value, const
from ka.ir.ops import IDS, PURE

REDUCTIONS = frozenset({"add", "min", "max", "and", "or", "xor"})
_MAX_REACH = 1 << 20  # of distances and coefficients, which keeps indices far from wrapping


class Stencil(NamedTuple):
    """Each access by the item at position `p` is to the cell `origin + p + offset`."""

    axes: tuple[int, ...]  # for each axis of the range, the array's axis that follows it
    origin: tuple[Form, ...]  # on each axis of the array, and the same for the whole launch
    offsets: dict[Op, tuple[int, ...]]  # on each axis of the array


class Reach(NamedTuple):
    """Items whose positions differ by more than `distance` never touch one cell.

    With a `period`, some indices are taken modulo that, and the distance is measured round a ring of that length.
    """

    distance: int
    period: Value | None


class _Line(NamedTuple):
    """`origin + scale * position`, with the position on `axis`, times the range's step if `is_stepped`."""

    origin: Form
    axis: int | None = None
    scale: int = 0
    is_stepped: bool = False


class Accesses:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._ops = list(kernel.body.walk())
        self._forms = Affine()
        self.by_array: dict[Memory, list[Op]] = {}  # in program order
        for op in self._ops:
            if op.memory:
                self.by_array.setdefault(op.memory, []).append(op)

    # What is done to an array

    @cached_property
    def used(self) -> set[Value]:
        return self.kernel.body.used_values()

    @cached_property
    def kinds(self) -> dict[Memory, set[str]]:
        """Through any alias: "load", "store", "atomic", or the kind of an atomic whose result is unused."""
        return {
            memory: {
                op.attr if op.name == "atomic" and op.result not in self.used else op.name
                for alias in self.kernel.aliases(memory)
                for op in self.by_array.get(alias, ())
            }
            for memory in self.by_array
        }

    @cached_property
    def read_only(self) -> set[Memory]:
        return {memory for memory, kinds in self.kinds.items() if kinds == {"load"}}

    def is_alone(self, memory: Memory) -> bool:
        """Whether it overlaps no argument, not even itself."""
        return len(self.kernel.aliases(memory)) == 1

    def reduction(self, memory: Memory) -> str | None:
        """The one kind of atomic, such as "add", that alone touches it. No item sees the order of those."""
        kind, *others = self.kinds[memory]
        return kind if kind in REDUCTIONS and not others else None

    # Where it is done

    def is_owned(self, memory: Memory) -> bool:
        """Whether no two items touch one cell.

        Note: ownership. The proof uses the branches, loops, returns and checks that lead to each access. So it covers
        an access that a pass adds or moves only if that runs in no item, and at no index, that the first did not.
        """
        return self.are_owned(self.by_array[memory])

    def are_owned(self, ops: Sequence[Op]) -> bool:
        """As `is_owned`, for only these accesses of one array, in program order."""
        return self.is_alone(ops[0].array) and is_owned(self._indices, ops)

    def stencil(self, memory: Memory) -> Stencil | None:
        ops = self.by_array[memory]
        columns = [found for column in zip(*[op.indices for op in ops]) if (found := self._column(column))]
        if len(columns) < len(memory.shape) or not self.is_alone(memory):
            return None
        moving = sorted((line.axis, n) for n, (line, _) in enumerate(columns) if line.axis is not None)
        if [axis for axis, _ in moving] != list(range(len(self.kernel.axes))):
            return None
        for line, offsets in columns:
            if line.scale not in (0, 1) or line.is_stepped or any(low != high for low, high in offsets):
                return None
        cells = {op: tuple(offsets[n][0] for _, offsets in columns) for n, op in enumerate(ops)}
        return Stencil(tuple(n for _, n in moving), tuple(line.origin for line, _ in columns), cells)

    def reach(self, memory: Memory) -> dict[int, Reach]:
        """By axis of the range."""
        found: list[tuple[int, Reach]] = []
        for column in zip(*[op.indices for op in self.by_array[memory]]) if self.is_alone(memory) else ():
            indices, moduli = zip(*map(_unwrapped, column))
            line, offsets = self._column(indices) or (None, [])
            if line is None or line.axis is None:
                continue
            distance = max(high for _, high in offsets) - min(low for low, _ in offsets)
            period, *others = {modulus for modulus in moduli if modulus} or [None]
            is_global_id = line == _Line(self._forms[self.kernel.axes[line.axis].start], line.axis, 1)
            if distance < _MAX_REACH and (period is None or (is_global_id and not others)):
                found.append((line.axis, Reach(distance, period)))
        return dict(sorted(found, key=lambda pair: (pair[1].period is None, -pair[1].distance)))  # the best last

    @cached_property
    def _indices(self) -> Indices:
        return Indices(Paths(self.kernel), {})

    @cached_property
    def _fixed(self) -> set[Value]:
        """The results that are the same for the whole launch."""
        fixed: set[Value] = set()
        for op in self._ops:
            if op.name in PURE and op.name not in IDS:
                if all(arg in fixed or isinstance(arg, Const | Param) for arg in op.args):
                    fixed.add(op.result)
        return fixed

    @cached_property
    def _trips(self) -> dict[Value, int]:
        loops = [op for op in self._ops if op.name == "for"]
        return {op.blocks[0].params[0]: op.args[0].value for op in loops if isinstance(op.args[0], Const)}

    def _column(self, indices: Sequence[Value]) -> tuple[_Line, list[Interval]] | None:
        """The line that all the indices follow, and how far each may be from it."""
        found = [pair for index in indices if (pair := self._near_line(index))]
        if len(found) < len(indices) or any(line != found[0][0] for line, _ in found):
            return None
        return found[0][0], [offset for _, offset in found]

    def _near_line(self, index: Value) -> tuple[_Line, Interval] | None:
        form = self._forms[index]
        low = high = form.constant
        origin, moving = {}, []
        for atom, n in form.terms.items():
            if abs(n) > _MAX_REACH:
                return None
            if atom in self._trips:
                far = n * max(self._trips[atom] - 1, 0)
                low, high = low + min(far, 0), high + max(far, 0)
            elif isinstance(atom, Param) or atom in self._fixed:
                origin[atom] = n
            elif position := self._position_in(atom):
                moving.append((position.attr, n, position is not atom.op))
            else:
                return None
        return None if moving[1:] else (_Line(LinearForm(origin), *(moving[0] if moving else ())), (low, high))

    def _position_in(self, atom: Value) -> Op | None:
        """The `position` op, if the atom is a position, or a position times its range's step."""
        op = atom.op
        if op and op.name == "mul" and (inner := op.args[0].op) and inner.name == "position":
            return inner if op.args[1] is self.kernel.axes[inner.attr].step else None
        return op if op and op.name == "position" else None


def _unwrapped(index: Value) -> tuple[Value, Value | None]:
    """`i` and `n` of `i % n`, where `n` is known at the launch."""
    op = index.op
    if op and op.name == "mod" and isinstance(op.args[1], Const | Param):
        return op.args[0], op.args[1]
    if op and op.name == "and" and isinstance(mask := op.args[1], Const) and not mask.value & (mask.value + 1):
        return op.args[0], const(mask.value + 1)
    return index, None

"""Describes a kernel's loads of float16 and float32, so that a launch can bound how many meet in one cell."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.analysis.affine import Affine, Form
from ka.compiler.analysis.conditions import choices, implied
from ka.compiler.analysis.linear import LinearForm
from ka.compiler.analysis.uniformity import Level, Uniformity
from ka.compiler.autodiff.cells import find_cells
from ka.compiler.autodiff.extras import numbered
from ka.compiler.autodiff.interface import Clue, FormulaStep, LoadPattern, LoadSummary, Part, ScratchArray
from ka.compiler.autodiff.nesting import Nesting
from ka.compiler.autodiff.restoring import Refills
from ka.ir import F32, I64, Const, Kernel, Op, Scope, Value

_FOLLOWED = ("add", "sub", "neg", "mul", "floordiv", "mod", "min", "max", "and", "shl", "shr", "cast")
_MAX_DEPTH = 24
_ANY_WORKGROUP = 1 << 13
_MAX_CHOICES = 4  # conditional indices of one load that are followed both ways

Guard: TypeAlias = tuple[Value, bool]


def narrow_loads(kernel: Kernel) -> list[Op]:
    return [op for op in kernel.body.walk() if op.name == "load" and op.array.type.computed is F32]


def find_reads(kernel: Kernel) -> LoadSummary:
    finder, numbers = _Finder(kernel), numbered(kernel)
    by_memory = defaultdict(list)
    for load in finder.loads:
        by_memory[load.array].append(load)
    reads = {numbers[memory]: finder.parts(loads) for memory, loads in by_memory.items()}
    scratch = [
        ScratchArray(number, memory.scope is Scope.LOCAL, memory.size, memory.type.value)
        for memory, number in numbers.items()
        if memory.scope is not Scope.GLOBAL
    ]
    return LoadSummary(tuple(finder.steps), reads, tuple(scratch))


class _Finder:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.nesting, self.uniformity, self.forms = Nesting(kernel), Uniformity(kernel), Affine()
        ops = self.nesting.order
        self.loads = narrow_loads(kernel)
        accesses = Accesses(kernel)
        unchanging = [op for op in self.loads if op.memory in accesses.read_only]
        self.cell_of, _ = find_cells(unchanging, self.nesting, self.uniformity)
        homes = Refills(accesses, self.nesting, self.uniformity).home
        self.refilled = {memory: len(self.nesting.around[block]) for memory, block in homes.items()}
        self.stores = {(op.array, op.indices, self.nesting.block_of[op]) for op in ops if op.name == "store"}
        self.counted = {op.blocks[0].params[0]: op for op in ops if op.name == "for"}
        self.steps: dict[FormulaStep, int] = {}
        self.numbers: dict[Value, int] = {}
        self.arguments: dict[Value, tuple[Any, ...]] = {s: ("scalar", n) for n, s in enumerate(kernel.scalars)}
        for n, axis in enumerate(kernel.axes):
            self.arguments |= {value: ("axis", n, field) for field, value in enumerate(axis[:3])}
        for n, array in enumerate(kernel.arrays):
            self.arguments |= {extent: ("shape", n, axis) for axis, extent in enumerate(array.shape)}

    def parts(self, loads: list[Op]) -> tuple[Part, ...]:
        """On an axis where all the loads have constant indices, those that differ never meet."""
        columns = zip(*[load.indices for load in loads])
        fixed = [axis for axis, column in enumerate(columns) if all(isinstance(index, Const) for index in column)]
        parts: dict[tuple[Value, ...], Counter[LoadPattern]] = defaultdict(Counter)
        for load in loads:
            parts[tuple([load.indices[axis] for axis in fixed])].update(self._reads(load))
        return tuple([tuple(part.items()) for part in parts.values()])

    def _reads(self, load: Op) -> Iterator[LoadPattern]:
        memory, path = load.array, self.nesting.path(load)
        axes = [] if memory.scope is Scope.PRIVATE else list(range(len(self.kernel.axes)))
        # A register sums the trips of the loops that a cell outlasts, and a store takes what a cell has gathered.
        depth = self.cell_of[load].depth if load in self.cell_of else len(path) - 1
        is_replaced = (memory, load.indices, self.nesting.block_of[load]) in self.stores
        first = depth if is_replaced else self.refilled.get(memory, 0)
        loops = [op for op in path[first:depth] if op.name != "if"]
        indices = [self._moving(self.forms[index]) for index in load.indices]
        alone = [next(iter(form.terms)) for form in indices if len(form.terms) == 1]
        told = {atom.op.attr for atom in alone if atom.op and atom.op.name == "position"}
        if told.issuperset(axes) and all(op.name == "for" and op.blocks[0].params[0] in alone for op in loops):
            yield LoadPattern((), ())
            return
        variables = [self._position(axis) for axis in axes] + [self._trip(op) for op in loops]
        same = [self._id("group_id", axis) for axis in axes if memory.scope is Scope.LOCAL]
        same += [self._trip(op) for op in path[:first] if op.name == "for"]
        guards = [
            (op.args[0], self.nesting.block_of[inner] is op.blocks[0])
            for op, inner in zip(path, path[1:])
            if op.name == "if"
        ]
        for forms, conditions in self._cases(indices, guards, _MAX_CHOICES):
            clues = [Clue(step, None) for step in (*same, *map(self._sum, forms))]
            clues += [clue for guard in conditions for clue in self._clues(*guard)]
            yield LoadPattern(tuple(variables), tuple(clues))

    def _moving(self, form: Form) -> Form:
        """What is the same for the whole launch moves all cells alike."""
        return LinearForm({atom: n for atom, n in form.terms.items() if self.uniformity[atom] is not Level.LAUNCH})

    def _cases(
        self, indices: Sequence[Form], guards: list[Guard], budget: int
    ) -> Iterator[tuple[Sequence[Form], list[Guard]]]:
        atom = next((atom for form in indices for atom in form.terms if _arms(atom)), None)
        if atom is None or atom.op is None or not budget:
            yield indices, guards
            return
        for arm, taken in zip(_arms(atom), (True, False)):
            change = self._moving(self.forms[arm]) - LinearForm({atom: 1})
            chosen = [form.plus(change, form.terms.get(atom, 0)) for form in indices]
            yield from self._cases(chosen, [*guards, (atom.op.args[0], taken)], budget - 1)

    def _clues(self, condition: Value, truth: bool) -> Iterator[Clue]:
        for value, holds in implied(condition, truth):
            op = value.op
            if op and op.name in ("lt", "le", "eq" if holds else "ne") and op.args[0].type.is_integer:
                if self.uniformity[value] is not Level.LAUNCH:
                    a, b = map(self._value, op.args if holds else op.args[::-1])
                    most = -((op.name == "lt") == holds) if op.name in ("lt", "le") else None
                    yield Clue(self._step("sum", "", (a, 1), (b, -1)), most)

    def _step(self, name: str, dtype: str, *operands: Any) -> int:
        return self.steps.setdefault(FormulaStep(name, dtype, operands), len(self.steps))

    def _sum(self, form: Form) -> int:
        return self._step("sum", "int64", *[(self._value(atom), n) for atom, n in form.terms.items()])

    def _position(self, number: int) -> int:
        """A variable's operands are its extent, a number that this is rounded up to a multiple of, and a label."""
        axis = self.kernel.axes[number]
        width = axis.workgroup.value if isinstance(axis.workgroup, Const) else _ANY_WORKGROUP
        return self._step("variable", "", self._value(axis.size), 1 if self.kernel.skips_padding else width, number)

    def _id(self, name: str, axis: int) -> int:
        if name == "position":
            return self._position(axis)
        width = self._value(self.kernel.axes[axis].workgroup)
        return self._step("mod" if name == "local_id" else "floordiv", "int64", self._position(axis), width)

    def _trip(self, loop: Op) -> int:
        count = self._value(loop.args[0]) if loop.name == "for" else self._step("unknown", "int64")
        return self._step("variable", "", count, 1, -1 - self.nesting.order[loop])

    def _value(self, value: Value, depth: int = 0) -> int:
        if value not in self.numbers:
            self.numbers[value] = self._spell(value, depth)
        return self.numbers[value]

    def _spell(self, value: Value, depth: int) -> int:
        op, dtype = value.op, value.type.value
        if not value.type.is_integer:
            return self._step("unknown", I64.value)
        if isinstance(value, Const):
            return self._step("const", dtype, value.value)
        if value in self.arguments:
            name, *operands = self.arguments[value]
            return self._step(name, dtype, *operands)
        if value in self.counted:
            return self._trip(self.counted[value])
        if op and op.name in ("position", "local_id", "group_id"):
            return self._id(op.name, op.attr)
        if op and depth < _MAX_DEPTH and (op.name in _FOLLOWED or _arms(value)):
            name, args = (op.name, op.args) if op.name in _FOLLOWED else ("select", _arms(value))
            return self._step(name, dtype, *[self._value(arg, depth + 1) for arg in args])
        return self._step("unknown", dtype)


def _arms(value: Value) -> Sequence[Value]:
    """The two values between which this one is chosen, if it is."""
    return (choices(value) or ())[1:]

"""Replaces a kernel's loads from an array by the computation that filled it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ka.compiler.analysis import intervals
from ka.compiler.analysis.costs import cost
from ka.compiler.analysis.intervals import LIMITS, Interval
from ka.compiler.analysis.slices import Slice
from ka.compiler.fusion.bodies import FixedBody, Ints
from ka.compiler.fusion.joining import argument, fused_name, rounded
from ka.compiler.passes.dead_code import keep_only
from ka.compiler.passes.simplify import simplify
from ka.ir import I64, Block, Const, Kernel, Memory, Op, Param, Rewriter, Value
from ka.ir.ops import ELEMENTWISE


class CellFormula:
    """What a body stores in one cell, as a function of its scalars and of the cells at `inputs`."""

    def __init__(self, body: FixedBody, needed: Slice) -> None:
        self.body, self.kernel = body, keep_only(body.kernel, needed)
        self.ops = {op for op in needed.ops if not op.memory}
        loaded = {op.memory for op in needed.ops if op.name == "load"}
        self.inputs = [n for n, memory in enumerate(body.kernel.arrays) if memory in loaded]
        self.cost = sum(map(cost, self.ops))


def formula_of(body: FixedBody, operand: int) -> CellFormula | None:
    """None if the value depends on the item's position, or on anything that the body changes."""
    arrays = body.kernel.arrays
    stores = [op for op in body.kernel.body.walk() if op.memory is arrays[operand] and op.name != "load"]
    if body.has_loops or len(stores) != 1 or not body.operands[operand].overwrites:
        return None
    needed = Slice(body.kernel, stores.__contains__)
    unchanged = {memory for memory, each in zip(arrays, body.operands) if each.place and not each.writes}
    if any(op.name == "position" or (op.memory and op.memory not in unchanged) for op in needed.ops - {*stores}):
        return None
    return CellFormula(body, needed) if needed.values.isdisjoint(body.extents) else None


class Substitution(NamedTuple):
    """The array at `position` gives way to a formula. Its inputs are new arguments of that array's shape."""

    position: int
    formula: CellFormula
    inputs: Ints  # among the new arrays
    first_scalar: int  # among the new scalars


def substitute(kernel: Kernel, substitutions: Sequence[Substitution], strides: Sequence[Ints]) -> Kernel:
    """New arrays, which have these `strides`, follow those that remain, and new scalars follow the old ones.

    Last among the scalars come the extents of each array whose formula has no inputs.
    """
    return simplify(_Substituter(kernel, substitutions, strides).run())


class _Substituter(Rewriter):
    def __init__(self, source: Kernel, substitutions: Sequence[Substitution], strides: Sequence[Ints]) -> None:
        super().__init__(source)
        self._by_array = {source.arrays[each.position]: each for each in substitutions}
        self._arrays: dict[int, Memory] = {}
        self._scalars: dict[int, Param] = {}
        extents = []
        for old, (_, formula, inputs, first_scalar) in self._by_array.items():
            for n, operand in zip(inputs, formula.inputs):
                self._arrays.setdefault(n, argument(formula.kernel.arrays[operand], strides[n]))
            for n, scalar in enumerate(formula.kernel.scalars, first_scalar):
                self._scalars.setdefault(n, Param(scalar.type, scalar.name))
            own = [] if inputs else [Param(I64, f"{old.name}.shape[{axis}]") for axis in range(old.ndim)]
            self.renamed.update(zip(old.shape, self._arrays[inputs[0]].shape if inputs else own))
            extents += own
        kernel, kept = self.kernel, [array for array in source.arrays if array not in self._by_array]
        kernel.name = fused_name([*[each.formula.kernel.name for each in substitutions], source.name])
        kernel.overlaps = tuple(tuple(kept.index(source.arrays[n]) for n in each) for each in source.overlaps)
        kernel.arrays = [*kept, *[self._arrays[n] for n in sorted(self._arrays)]]
        kernel.scalars += [*[self._scalars[n] for n in sorted(self._scalars)], *extents]

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.memory not in self._by_array:
            return self.copy(op, args)
        _, formula, inputs, first_scalar = self._by_array[op.array]
        arrays = {formula.kernel.arrays[operand]: self._arrays[n] for operand, n in zip(formula.inputs, inputs)}
        evaluator = _FormulaInliner(formula.kernel, arrays, args)
        evaluator.renamed.update({old: self._scalars[n] for n, old in enumerate(formula.kernel.scalars, first_scalar)})
        self.block.ops += evaluator.run().body.ops
        return evaluator.stored


class _FormulaInliner(Rewriter):
    def __init__(self, source: Kernel, arrays: dict[Memory, Memory], indices: Sequence[Value]) -> None:
        super().__init__(source)
        self._arrays, self._indices = arrays, indices
        self.stored: list[Value] = []

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "store":
            self.stored.append(rounded(self, args[0]))
            return ()
        return [self.load(self._arrays[op.array], self._indices)] if op.memory else self.copy(op, args)


def count_loads(kernel: Kernel, numbers: Mapping[Value, int]) -> dict[Memory, list[float]]:
    """For each load from each array, the most times that one item may run it, given the parameters' values."""
    known: dict[Value, Interval] = {value: (n, n) for value, n in numbers.items()}
    counts: dict[Memory, list[float]] = {}

    def interval(value: Value) -> Interval:
        return (value.value, value.value) if isinstance(value, Const) else known.get(value) or LIMITS[value.type]

    def visit(block: Block, times: float) -> None:
        for op in block.ops:
            if op.name == "load":
                counts.setdefault(op.array, []).append(times)
            elif op.blocks:
                trips = math.inf if op.name == "loop" else max(interval(op.args[0])[1], 1) if op.name == "for" else 1
                for inner in op.blocks:
                    visit(inner, times * trips)
            elif op.name in ("position", "group_id", "local_id"):
                axis = kernel.axes[op.attr]
                known[op.result] = 0, interval(axis.workgroup if op.name == "local_id" else axis.size)[1] - 1
            elif op.name in ELEMENTWISE and op.result.type is I64:
                known[op.result] = intervals.of_result(op.name, [*map(interval, op.args)], I64) or LIMITS[I64]

    visit(kernel.body, 1)
    return counts

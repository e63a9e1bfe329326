"""Spells the ids of a thread's items from the grid that `ka.compiler.gpu.program.pieces` lays out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ka.compiler.gpu.c.dialect import Dialect
from ka.compiler.gpu.passes.plan import VariantPlan
from ka.compiler.gpu.program import coarse_axis
from ka.ir import Value


class GridIds:
    def __init__(self, plan: VariantPlan, dialect: Dialect, spell: Callable[[Value], str]) -> None:
        self.plan, self.dialect = plan, dialect
        self.type = "i32" if plan.is_fast else "i64"
        self._spell = spell
        self._axes = plan.kernel.axes

    def _sized(self, value: Value) -> str:
        return f"({self.type}){self._spell(value)}"

    def definitions(self) -> list[str]:
        """Of `me`, the local linear id, `items`, the group's size, and each axis's `local` and `group`."""
        rank, fixed, dialect = len(self._axes), self.plan.kernel.workgroup, self.dialect
        widths = [f"(u32){self._spell(axis.workgroup)}" for axis in self._axes]
        x, y, z = (f"(u32){name}" for name in dialect.thread_ids)
        if fixed:
            me, items, local_ids = x, str(math.prod(fixed)), _unfolded(x, widths)
        else:
            local_ids = [*_unfolded(z, widths[:-2]), y, x][-rank:]
            me = x if rank == 1 else f"({z} * {widths[-2]} + {y}) * {widths[-1]} + {x}"
            items = " * ".join(widths)
        word = self.type.replace("i", "u")
        x, y, z = (f"(({word}){name} + ({word})first_{axis})" for name, axis in zip(dialect.group_ids, "xyz"))
        counts = [f"({word}){self._spell(axis.groups)}" for axis in self._axes[:-2]]
        group_ids = [*_unfolded(z, counts), y, x][-rank:]
        lines = [f"const int me = {me}, items = {items};"]
        for n, (local, group) in enumerate(zip(local_ids, group_ids)):
            lines.append(
                f"const {self.type} local{n} = {'0' if fixed and fixed[n] == 1 else local}, group{n} = {group};"
            )
        return lines

    def spell(self, name: str, axis: int, slot: str = "0") -> str:
        """An op of `IDS`. `slot` says which of the thread's groups is meant."""
        if name == "in_range":
            return " && ".join(
                f"{self.spell('position', n, slot)} < {self._sized(each.size)}" for n, each in enumerate(self._axes)
            )
        if name == "local_id":
            return f"local{axis}"
        group, plan = f"group{axis}", self.plan
        if axis == coarse_axis(len(self._axes)) and (plan.interleaved > 1 or plan.repeats):
            group = f"({group} * {plan.interleaved}{' * repeats' * plan.repeats} + {slot})"
        return group if name == "group_id" else f"({group} * {self._sized(self._axes[axis].workgroup)} + local{axis})"


def _unfolded(linear: str, extents: Sequence[str]) -> list[str]:
    """The C-order coordinates of a linear position."""
    coordinates = []
    for extent in reversed(extents[1:]):
        coordinates.append(f"{linear} % {extent}")
        linear = f"{linear} / {extent}"
    return [linear, *reversed(coordinates)] if extents else []

"""Finds the accesses that each item makes to its own short row or record, so that a vector can make them together."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TypeAlias

from ka.ir import Block, Const, Kernel, Memory, Op, Param, Scope, Value
from ka.ir.ops import PURE
from ka_cpu.analysis.lanes import Lanes
from ka_cpu.target import CpuTarget

Cell: TypeAlias = tuple[int, ...]  # the constant part of each index
MAX_RUN = 4  # elements that one lane moves at once


class Bundle:
    """Loads, or stores, of one block. The loads may all be made at the first of them, and the stores at the last.

    Where the array's strides are the `usual` ones, each lane is `period` elements after the one before.
    """

    def __init__(self, row: Hashable, usual: dict[Value, int], period: int | None) -> None:
        self.row, self.usual, self.period = row, usual, period
        self.cells: dict[Op, Cell] = {}
        self.stale: set[Cell] = set()  # stored since its first load

    @property
    def first(self) -> Op:
        return next(iter(self.cells))

    def offsets(self) -> dict[Op, int]:
        """In elements, under the usual strides."""
        steps = [
            step.value if isinstance(step, Const) else self.usual.get(step, 0) for step in self.first.array.strides
        ]
        return {op: sum(map(int.__mul__, cell, steps)) for op, cell in self.cells.items()}

    def is_dense(self, target: CpuTarget) -> bool:
        """Whether whole vectors that cover all the lanes' rows take fewer instructions than a move for each lane."""
        lanes = target.vector_bytes // self.first.array.type.size
        if self.period is None or not 0 < self.period <= max(lanes // 2 + 1, MAX_RUN):
            return False
        offsets = set(self.offsets().values())
        if max(offsets) - min(offsets) >= self.period or len(offsets) < len(set(self.cells.values())):
            return False
        return self.first.name == "load" or len(offsets) == self.period or target.has_mask_registers  # for the gaps

    def runs(self, longest: int = MAX_RUN) -> list[list[Op]]:
        """Its ops by stretches of neighbours in memory, whatever the strides are."""
        step = self.first.array.strides[-1]
        runs: list[list[Op]] = []
        for op in sorted(self.cells, key=self.cells.__getitem__):
            *row, column = self.cells[op]
            follows = runs and self.cells[runs[-1][-1]] == (*row, column - 1) and len(runs[-1]) < min(longest, MAX_RUN)
            if follows and isinstance(step, Const) and step.value == 1:
                runs[-1].append(op)
            else:
                runs.append([op])
        return runs


def is_of_row(op: Op) -> bool:
    """Whether the access is to a fixed element of a contiguous row, as that of a vector's component is."""
    step = op.array.strides[-1] if op.indices else None
    return isinstance(step, Const) and step.value == 1 and isinstance(op.indices[-1], Const)


def find_bundles(kernel: Kernel, lanes: Lanes, target: CpuTarget) -> dict[Op, Bundle]:
    """Those that are worth having, for each of their ops."""
    finder = _BundleFinder(kernel, lanes)
    for block in [kernel.body, *[block for op in kernel.body.walk() for block in op.blocks]]:
        finder.visit(block)
    useful = [each for each in finder.bundles if each.is_dense(target) or len(each.runs()) < len(each.cells)]
    return {op: bundle for bundle in useful for op in bundle.cells}


class _BundleFinder:
    def __init__(self, kernel: Kernel, lanes: Lanes) -> None:
        self.kernel, self.lanes = kernel, lanes
        self.bundles: list[Bundle] = []
        self._extents: dict[tuple[Memory, int], int] = {}  # as far as constant indices tell
        for op in kernel.body.walk():
            for axis, index in enumerate(op.indices if op.name in ("load", "store") else ()):
                if isinstance(index, Const):
                    self._extents[op.array, axis] = max(self._extents.get((op.array, axis), 0), index.value + 1)

    def visit(self, block: Block) -> None:
        loads: dict[Memory, dict[Hashable, Bundle]] = {}
        stores: dict[Memory, Bundle] = {}
        for op in block.ops:
            if op.name not in ("load", "store"):
                if op.name not in PURE:
                    loads, stores = {}, {}
                continue
            # Two accesses to one row are known to be apart if their cells differ. Any others may meet.
            new, cell = self._alone(op)
            row, open_loads, waiting = new and new.row, loads.setdefault(op.array, {}), stores.get(op.array)
            if waiting and (waiting.row != row or cell in waiting.cells.values()):
                del stores[op.array]
            if op.name == "store":
                loads[op.array] = {row: open_loads[row]} if row in open_loads else {}
                for bundle in loads[op.array].values():
                    bundle.stale.add(cell)
            if new is None:
                continue
            if op.name == "store":
                bundle = stores.setdefault(op.array, new)
            else:
                if row not in open_loads or cell in open_loads[row].stale:
                    open_loads[row] = new
                    new.stale.update(stores[op.array].cells.values() if op.array in stores else ())
                bundle = open_loads[row]
            bundle.cells[op] = cell
            self.bundles += [new] * (bundle is new)

    def _alone(self, op: Op) -> tuple[Bundle | None, Cell]:
        """An empty bundle for an access to a row, if it is one, and its cell."""
        memory, lanes = op.array, self.lanes
        if memory.scope is not Scope.GLOBAL or memory.type.size < 4 or len(self.kernel.aliases(memory)) > 1:
            return None, ()
        if memory.stride_bytes != memory.type.size:
            return None, ()
        stride = lanes.access_stride(op)
        moving = [axis for axis, index in enumerate(op.indices) if not lanes.is_uniform(index)]
        if not moving or not all(isinstance(index, Const) for index in op.indices[moving[-1] + 1 :]):
            return None, ()
        if stride is None:  # a row that data chose
            if op.name == "store" or not is_of_row(op):
                return None, ()
            cell = [lanes.forms[index].constant * (axis > moving[-1]) for axis, index in enumerate(op.indices)]
            return Bundle(op.indices[: moving[-1] + 1], {}, None), tuple(cell)
        if not stride.terms and stride.constant < 2:
            return None, ()
        usual = self._usual_strides(memory, moving[-1])
        is_known = stride.terms.keys() <= usual.keys() and all(
            isinstance(step, Const) or step in usual for step in memory.strides[moving[-1] + 1 :]
        )
        period = stride.constant + sum(usual[term] * n for term, n in stride.terms.items()) if is_known else None
        forms = [lanes.forms[index] for index in op.indices]
        cell = [form.constant if axis > moving[-1] else 0 for axis, form in enumerate(forms)]
        if moving[-1] == len(forms) - 1 and not stride.terms:  # as in x[3 * i + 1]
            cell[-1] = forms[-1].constant % stride.constant
        row = tuple([(frozenset(form.terms.items()), form.constant - own) for form, own in zip(forms, cell)])
        return Bundle(row, usual, period), tuple(cell)

    def _usual_strides(self, memory: Memory, first: int) -> dict[Value, int]:
        """From that axis on. Without a hint, rows are taken to end where the kernel's indices do."""
        usual: dict[Value, int] = {}
        dense = 0
        for axis in reversed(range(first, len(memory.strides))):
            step = memory.strides[axis]
            if isinstance(step, Param) and (step.usual or dense > 1):
                usual[step] = step.usual or dense
            size = step.value if isinstance(step, Const) else usual.get(step, 0)
            dense = size * self._extents.get((memory, axis), 0)
        return usual

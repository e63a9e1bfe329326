"""The cost model: how many lanes to run, and roughly how many cycles an item takes."""

from __future__ import annotations

from typing import NamedTuple

from ka.ir import F32, F64, Block, Const, Kernel, Memory, Op, Param, Scope, Value
from ka.ir.ops import ELEMENTWISE, LOOPS
from ka_cpu.analysis.interleaving import find_bundles, is_of_row
from ka_cpu.analysis.lanes import UNIFORM, UNIT, Lanes, hot_blocks
from ka_cpu.analysis.row_loops import trips_as_lanes
from ka_cpu.target import CpuTarget

INLINE_FLOAT_OPS = frozenset(  # the others call the C library, lane by lane
    "add sub mul mul_zero div fma neg abs min max sqrt floor ceil trunc rint copysign eq ne lt le".split()
)
_ASSUMED_TRIPS = 32
_DIVERGENCE = 1.5  # what idle lanes and masks add to a divergent loop
_ROW_LOOP_SHARE = 0.4  # of its scalar cost that a loop keeps with its trips as lanes; its rows may be short
_TWO_COPIES = 440  # the most vector instructions for which a second, unmasked copy is worth its compile time
_BUNDLED_SIZE = 16  # of an access to a row, which has code for several layouts
_SHUFFLE = 1.5  # an access to whole vectors of rows takes about one for each element of a row
_ROW_SHARE = 0.35  # of an access's cost that it keeps if each lane moves its whole row at once
_BUDGET = 900  # the most vector instructions that widening may lead to


class Widths(NamedTuple):
    full: int  # lanes of the unmasked loop; 0 if there is none
    masked: int  # lanes of the masked loop that takes the rest
    cycles: float  # for one item
    is_bounded: bool  # no loop has a length that only the launch knows
    atomics: dict[Memory, float]  # how many an item does on each array

    def fitted(self, row: int | None) -> Widths:
        """For a workgroup with `row` items along the lanes."""
        if row is None or self.masked == 1:
            return self
        if row <= self.masked:
            return self._replace(full=row if self.full or row == 1 else 0, masked=row)
        full = self.full or (0 if row % self.masked else self.masked)
        while full > self.masked and row % full >= self.masked:
            full //= 2
        return self._replace(full=full)


def lane_axis(kernel: Kernel, sees_groups: bool) -> int:
    """The last axis, unless the workgroup is too thin there."""
    workgroup, last = kernel.workgroup, len(kernel.axes) - 1
    if not sees_groups or not workgroup or workgroup[last] >= 4:
        return last
    return max(range(last + 1), key=lambda axis: (min(workgroup[axis], 16), axis))


def length_parameters(kernel: Kernel) -> set[Value]:
    """The integer arguments that the lengths of loops are computed from."""
    pending = [
        op.args[0] if op.name == "for" else op.blocks[0].yields[0] for op in kernel.body.walk() if op.name in LOOPS
    ]
    seen = set(pending)
    while pending:
        op = pending.pop().op
        if op and not op.memory:
            sources = {*op.args, *(value for block in op.blocks for value in block.yields)} - seen
            seen |= sources
            pending += sources
    return {value for value in seen if isinstance(value, Param) and value.type.is_integer}


def needs_item_order(kernel: Kernel) -> bool:
    """Items that ran in step would interleave their prints, or wait for a lock that one of them holds."""
    used = kernel.body.used_values()
    loops = [op for op in kernel.body.walk() if op.name == "loop"]
    waits = any(op.name == "atomic" and op.result in used for loop in loops for op in loop.walk())
    return waits or "print" in kernel.body.op_names()


def choose_widths(kernel: Kernel, lanes: Lanes, target: CpuTarget, is_joined: bool = False) -> Widths:
    """`is_joined` says that `join_rows` has made the body large, though its loops are still worth unmasking."""
    cost = _Cost(kernel, lanes, target)
    cost.add_block(kernel.body, 1.0, 1.0)
    if needs_item_order(kernel) or cost.prefers_one_lane:
        return Widths(1, 1, cost.scalar, cost.is_bounded, cost.atomics)
    single, double = cost.floats[F32], cost.floats[F64]
    element = 8 if double > single or (not single and cost.wide_integers > cost.narrow_integers) else 4
    native = max(target.vector_bytes // element, 2)
    # Several vectors in flight hide the latency of a loop's chain of dependent ops, and spread its scalar work.
    copies = 4 if cost.hottest_loop < 24 * target.registers // 16 and not cost.has_ragged_loop else 2
    if not cost.hottest_loop:
        copies = 4 if cost.size < 40 else 2
    is_local_tally = cost.size < 24 and not cost.scatters_far  # as a histogram is: its checks are then worth sharing
    if is_local_tally and cost.per_lane:
        copies = max(32 // native, 1)
    elif cost.per_lane > 0.25 * cost.vector:
        native, copies = min(native, 8), 1  # more rows than the cache has ways would evict each other
    if cost.dense and not cost.hottest_loop:
        copies = 1  # the elements of a row are chains enough
    while copies > 1 and cost.size * copies > _BUDGET:
        copies //= 2
    has_interior = any(op.name == "versions" for op in kernel.body.ops)
    if cost.size > _TWO_COPIES and not has_interior and not is_joined:
        return Widths(0, native * copies, cost.vector, cost.is_bounded, cost.atomics)
    return Widths(min(native * copies, 64), native, cost.vector, cost.is_bounded, cost.atomics)


class _Cost:
    """Cycles an item, with one lane and with many."""

    def __init__(self, kernel: Kernel, lanes: Lanes, target: CpuTarget) -> None:
        self.kernel, self.lanes, self.used, self.target = kernel, lanes, kernel.body.used_values(), target
        self.bundles = find_bundles(kernel, lanes, target)
        self.dense = {op: each for op, each in self.bundles.items() if each.is_dense(target)}
        self.scalar = self.vector = 0.25
        self.per_lane = 0.0  # the part of `vector` that is done lane by lane
        self.size = 0  # vector instructions
        self.hottest_loop = 0  # vector instructions in the most deeply weighted loop
        self._hottest_weight = 0.0
        self.floats = {F32: 0.0, F64: 0.0}
        self.wide_integers = self.narrow_integers = 0.0
        self.is_bounded = True
        self.scatters_far = False  # something goes lane by lane, other than an atomic on a local array
        self.has_ragged_loop = False  # whose counts fill the registers with int64 lanes
        self.atomics: dict[Memory, float] = {}

    @property
    def prefers_one_lane(self) -> bool:
        return self.scalar <= self.vector

    def add_block(self, block: Block, weight: float, waste: float) -> None:
        for op in block.ops:
            if op.name in LOOPS:
                self._add_loop(op, weight, waste)
            elif op.blocks:
                for inner in hot_blocks(op):
                    self.add_block(inner, weight, waste)
            else:
                self._add_op(op, weight, waste)

    def _add_loop(self, op: Op, weight: float, waste: float) -> None:
        count = op.args[0] if op.name == "for" else None
        self.is_bounded &= isinstance(count, Const)
        weight = min(weight * (max(count.value, 1) if isinstance(count, Const) else _ASSUMED_TRIPS), 1e30)
        if self.lanes.diverges(op):
            waste *= _DIVERGENCE
            self.has_ragged_loop |= op.name == "for"
        before, scalar, per_lane = self.size, self.scalar, self.per_lane
        self.scalar += weight * 0.5
        self.add_block(op.blocks[0], weight, waste)
        if self.per_lane > per_lane and trips_as_lanes(self.kernel, op, self.lanes):
            self.scalar = scalar + _ROW_LOOP_SHARE * (self.scalar - scalar)
        if weight > self._hottest_weight and self.size > before:
            self._hottest_weight, self.hottest_loop = weight, self.size - before

    def _add_op(self, op: Op, weight: float, waste: float) -> None:
        values = (*op.results, *op.args[-1:])
        type = op.memory.type if op.memory else max([value.type for value in values], key=lambda t: t.size, default=F32)
        share = max(type.size, 4) / self.target.vector_bytes  # of a vector instruction, for one item
        cycles, per_lane = 0.3, 0.0
        is_vector = any(self.lanes.is_varying(value) for value in values)
        if op.memory:
            cycles, per_lane = self._access(op)
            if op.name == "atomic":
                self.atomics[op.memory] = self.atomics.get(op.memory, 0.0) + weight * self._atomics_per_item(op)
        elif op.name in ("div", "sqrt"):
            cycles = 4.0
        elif op.name in ("floordiv", "mod"):
            cycles, is_vector = 6.0, not self.lanes.is_uniform(op.result)
        elif op.name in ELEMENTWISE and type.is_float and op.name not in INLINE_FLOAT_OPS:
            cycles, per_lane = 40.0, 40.0 * is_vector
        if bundle := self.dense.get(op):
            self.scalar += weight * cycles
            self.vector += weight * waste * _SHUFFLE * share * ((bundle.period or 1) - 0.8)
            self.size += _BUNDLED_SIZE
            self.floats[F64 if type.size == 8 else F32] += weight
            return
        self.scatters_far |= bool(per_lane) and not (op.name == "atomic" and op.array.scope is Scope.LOCAL)
        self.scalar += weight * cycles
        self.per_lane += 0 if op.memory and self._moves_row(op) else weight * waste * per_lane
        self.vector += weight * waste * (per_lane or 1.3 * cycles * share * (1 if is_vector else 0.3))
        if is_vector or per_lane:
            self.size += 8 if per_lane else 1
            if type in self.floats:
                self.floats[type] += weight
            elif op.memory and type.size == 8:
                self.wide_integers += weight
            elif op.memory:
                self.narrow_integers += weight

    def _atomics_per_item(self, op: Op) -> float:
        if op.result not in self.used and all(isinstance(index, Const | Param) for index in op.indices):
            return 1e-4  # one for a whole tile
        return 0.1 if self.lanes.access_stride(op) == UNIFORM else 1.0

    def _moves_row(self, op: Op) -> bool:
        """Whether each lane moves a whole row that data chose."""
        is_grouped = op in self.bundles or (op.name == "atomic" and op.result not in self.used and is_of_row(op))
        return is_grouped and self.lanes.access_stride(op) is None

    def _access(self, op: Op) -> tuple[float, float]:
        """Cycles for a scalar access, and for each lane if the lanes go one by one."""
        cycles = {"load": 0.5, "store": 1.0, "atomic": 1.5}.get(op.name, 1.0)
        stride = self.lanes.access_stride(op)
        if op.name == "atomic" and op.result in self.used:
            return 8.0, 10.0
        if stride == UNIFORM or (op.array.scope is not Scope.PRIVATE and stride == UNIT):
            return cycles, 0.0
        if stride is None and self.lanes.is_mostly_unit(op):
            return cycles + 0.5, 0.0
        if self._moves_row(op):
            return cycles, _ROW_SHARE * (cycles + 1.2)
        return cycles, cycles + (1.2 if stride is None else 0.4)

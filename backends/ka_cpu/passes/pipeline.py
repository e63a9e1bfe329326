"""The order of the passes from a lowered kernel to one whose vectors are decided."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

from ka.compiler.analysis.uniformity import Level, Uniformity
from ka.compiler.passes.guarded_products import fuse_guarded_sums
from ka.ir import Kernel, Value
from ka.ir.ops import COLLECTIVES
from ka.ir.pipeline import Pipeline
from ka_cpu.analysis.array_uses import group_arrays
from ka_cpu.analysis.lanes import Lanes
from ka_cpu.analysis.widths import Widths, choose_widths, lane_axis, needs_item_order
from ka_cpu.passes.fast_math import mark_fast_math
from ka_cpu.passes.groups import split_at_collectives
from ka_cpu.passes.interchange import interchange
from ka_cpu.passes.interior import with_interior
from ka_cpu.passes.join_rows import join_rows
from ka_cpu.passes.transpose import transpose
from ka_cpu.passes.unmasked_loops import unmask_loops
from ka_cpu.passes.unravel import unravel
from ka_cpu.passes.vector_math import expand_math
from ka_cpu.target import CpuTarget


class Granularity(Enum):
    """For how many items the kernel's body runs at once. With more than a vector, the body has `items` ops."""

    VECTOR = 0
    STRIP = 1  # a piece of a row
    GROUP = 2


class Vectorised(NamedTuple):
    kernel: Kernel
    axis: int  # that the lanes run along
    lanes: Lanes
    widths: Widths
    sees_groups: bool
    granularity: Granularity
    unit_strides: Sequence[Value] = ()  # that it takes to be 1


def vectorise(kernel: Kernel, target: CpuTarget) -> list[Vectorised]:
    """One form that suits every launch, and perhaps a second that is faster where its `unit_strides` hold."""
    passes = Pipeline(kernel, "cpu")
    if kernel.fastmath:
        passes.run(mark_fast_math)
    passes.run(expand_math, target.has_fma)
    kernel = passes.run(unmask_loops)
    names = kernel.body.op_names()
    sees_groups = bool(names & {*COLLECTIVES, "local_id", "group_id"} or group_arrays(kernel))

    def along(axis: int, kernel: Kernel, is_joined: bool = False) -> Vectorised:
        return _along_axis(Pipeline(kernel, "cpu"), axis, target, sees_groups, bool(names & COLLECTIVES), is_joined)

    other = None if sees_groups or needs_item_order(kernel) else passes.run(transpose)
    if other and not other.unit_strides:
        return [along(0, other.kernel)]
    joined = kernel if sees_groups else Pipeline(kernel, "cpu").run(join_rows)
    forms = [along(lane_axis(kernel, sees_groups), joined, joined is not kernel)]
    if other and "atomic" not in names:  # whose tiles would have to suit both forms
        forms.append(along(0, other.kernel)._replace(unit_strides=other.unit_strides))
    return forms


def _along_axis(
    passes: Pipeline, axis: int, target: CpuTarget, sees_groups: bool, has_collectives: bool, is_joined: bool
) -> Vectorised:
    def uniformity() -> Callable[[Value], bool]:
        if not has_collectives:
            return Lanes(passes.kernel, axis, sees_groups).is_uniform
        levels = Uniformity(passes.kernel)
        return lambda value: levels[value] < Level.ITEM

    if target.has_mask_registers:
        passes.run(fuse_guarded_sums)
    kernel = passes.kernel
    lanes, granularity = Lanes(kernel, axis, sees_groups), Granularity.GROUP if has_collectives else Granularity.VECTOR
    if "for" in kernel.body.op_names() and not needs_item_order(kernel):
        if passes.run(interchange, lanes, uniformity()) is not kernel and not has_collectives:
            granularity = Granularity.STRIP
    row = kernel.workgroup[axis] if sees_groups and kernel.workgroup else None
    general = kernel  # which also runs one item at a time
    if granularity is not Granularity.VECTOR:
        general = passes.run(split_at_collectives, uniformity())
    elif row is None and (sees_groups or passes.run(unravel, axis) is general):
        passes.run(with_interior, lanes)
    if passes.kernel is not kernel:
        lanes = Lanes(passes.kernel, axis, sees_groups)
    widths = choose_widths(passes.kernel, lanes, target, is_joined).fitted(row)
    if widths.masked == 1:
        return Vectorised(general, axis, Lanes(general, None, sees_groups), widths, sees_groups, granularity)
    return Vectorised(passes.kernel, axis, lanes, widths, sees_groups, granularity)

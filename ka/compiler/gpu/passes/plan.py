"""The order of the GPU passes, and all that they decide for the printer."""

from __future__ import annotations

from typing import NamedTuple

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.gpu.passes.accumulate import accumulate, enclose
from ka.compiler.gpu.passes.batch_loads import batch_loads
from ka.compiler.gpu.passes.coarsen import can_coarsen, coarsen, interleaving
from ka.compiler.gpu.passes.isolate_regions import isolate_regions
from ka.compiler.gpu.passes.joint_adds import joint_adds, mark_joint_adds
from ka.compiler.gpu.passes.launch_test import LaunchTest
from ka.compiler.gpu.passes.local_copies import copy_small_arrays
from ka.compiler.gpu.passes.narrow import Narrow, narrow_values
from ka.compiler.gpu.passes.order_accesses import order_accesses
from ka.compiler.gpu.passes.prove_checks import prove_checks
from ka.compiler.gpu.passes.qualifiers import Qualifiers
from ka.compiler.gpu.passes.row_threads import give_rows_to_threads
from ka.compiler.passes.guarded_products import fuse_guarded_sums
from ka.ir import Block, Kernel, Memory, Op, Scope, Value
from ka.ir.ops import COLLECTIVES
from ka.ir.pipeline import Pipeline


class VariantPlan(NamedTuple):
    kernel: Kernel  # its body is the three blocks below, one after the other
    before: Block
    body: Block  # a thread that faults leaves this block, which then has no collectives
    after: Block
    is_fast: bool
    narrow: Narrow
    qualifiers: Qualifiers
    used: set[Value]
    interleaved: int
    repeats: bool
    rows: int
    joint_adds: dict[Op, list[Op]]
    copied: list[Memory]  # into the one local array, if they are small
    has_totals: bool  # in registers, which a thread keeps over several groups


def make_plan(kernel: Kernel, test: LaunchTest | None, isolates_regions: bool, room_for_copies: int = 0) -> VariantPlan:
    """For the fast variant, whose assumptions go into `test`; without one, for the general variant."""
    passes = Pipeline(kernel, "gpu")
    if test:
        passes.run(prove_checks, test)
    rows = passes.run(give_rows_to_threads).rows if test else 1
    passes.run(fuse_guarded_sums)
    names = passes.kernel.body.op_names()
    needs_flags = "check" in names and not names.isdisjoint(COLLECTIVES)  # no item may leave early
    if needs_flags:
        from ka.compiler.passes.retire_on_fault import retire_on_fault

        if test:  # the flags would hide the loads, and that pass knows no vectors
            passes.run(batch_loads, Qualifiers(Accesses(passes.kernel)), vectors=False)
        passes.run(retire_on_fault)
    if isolates_regions:
        passes.run(isolate_regions)
    accesses = Accesses(passes.kernel)
    qualifiers = Qualifiers(accesses)
    _, before, after, per_group = passes.run(accumulate, accesses)
    interleaved = interleaving(accesses, passes.kernel) if test and not per_group else 1
    has_totals = bool(after.ops) and not per_group and can_coarsen(passes.kernel)
    passes.run(mark_joint_adds, only_colliding=not test)  # the others would lengthen a compile for little
    room = room_for_copies if test and not per_group else 0
    _, clearing, adding, copied = passes.run(copy_small_arrays, accesses, room)
    qualifiers.unseen.update(passes.kernel.memories(Scope.LOCAL) if copied else ())
    before.ops += clearing.ops
    after.ops += adding.ops
    repeats = has_totals or bool(copied)
    if test and not needs_flags:
        passes.run(batch_loads, qualifiers, vectors=True)
    if test:
        passes.run(order_accesses, qualifiers.unseen)
    body = passes.run(coarsen, interleaved, repeats).body
    kernel = passes.run(enclose, before, after)
    narrow = narrow_values(kernel, test, interleaved) if test else Narrow(set(), {})
    used, joint = kernel.body.used_values(), joint_adds(body, accesses)
    decisions = interleaved, repeats, rows, joint, copied, has_totals
    return VariantPlan(kernel, before, body, after, bool(test), narrow, qualifiers, used, *decisions)

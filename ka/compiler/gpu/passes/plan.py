"""The order of the GPU passes, and all that they decide for the printer."""

from __future__ import annotations

from typing import NamedTuple

from ka.compiler.gpu.passes.accesses import Accesses, used_values, waiting_loops
from ka.compiler.gpu.passes.accumulate import accumulate
from ka.compiler.gpu.passes.batch_loads import batch_loads
from ka.compiler.gpu.passes.coarsen import can_coarsen, coarsen, interleaving
from ka.compiler.gpu.passes.colliding_adds import joint_adds, mark_colliding_adds
from ka.compiler.gpu.passes.isolate_regions import isolate_regions
from ka.compiler.gpu.passes.launch_test import LaunchTest
from ka.compiler.gpu.passes.narrow import Narrow, narrow_values
from ka.compiler.gpu.passes.order_accesses import order_accesses
from ka.compiler.gpu.passes.prove_checks import prove_checks
from ka.ir import Block, Kernel, Op, Value
from ka.ir.ops import COLLECTIVES


class Plan(NamedTuple):
    kernel: Kernel  # its body is the three blocks below, one after the other
    before: Block
    body: Block  # a thread that faults leaves this block, which then has no collectives
    after: Block
    is_fast: bool
    narrow: Narrow
    accesses: Accesses
    used: set[Value]
    interleaved: int
    repeats: bool
    waiting_loops: set[Op]  # these may spin until another item acts
    leaves_on_fault: bool
    joint_adds: dict[Op, list[Op]]


def make_plan(kernel: Kernel, test: LaunchTest | None, isolates_regions: bool) -> Plan:
    """For the fast variant, whose assumptions go into `test`; without one, for the general variant."""
    if test:
        kernel = prove_checks(kernel, test)
    names = {op.name for op in kernel.body.walk()}
    needs_flags = "check" in names and not names.isdisjoint(COLLECTIVES)  # no item may leave early
    if needs_flags:
        from ka.compiler.passes.retire_on_fault import retire_on_fault

        # The flags would hide the loads, and that pass knows no vectors.
        kernel = retire_on_fault(batch_loads(kernel, Accesses(kernel).read_only, vectors=False) if test else kernel)
    if isolates_regions:
        kernel = isolate_regions(kernel)
    accesses = Accesses(kernel)
    interleaved = interleaving(kernel, accesses.used) if test else 1
    kernel, before, after, per_group = accumulate(kernel, accesses)
    if per_group:
        interleaved = 1
    repeats = bool(after.ops) and not per_group and can_coarsen(kernel)
    kernel = mark_colliding_adds(kernel)
    if test and not needs_flags:
        kernel = batch_loads(kernel, accesses.read_only, vectors=True)
    body = coarsen(order_accesses(kernel) if test else kernel, interleaved, repeats).body
    whole = Block()
    whole.ops = before.ops + body.ops + after.ops
    kernel = kernel.with_body(whole)
    narrow = narrow_values(kernel, test, interleaved) if test else Narrow(set(), {})
    used, leaves = used_values(kernel), any(op.name == "check" for op in body.walk())
    waiting, joint = waiting_loops(kernel, used), joint_adds(body, accesses)
    return Plan(
        kernel, before, body, after, bool(test), narrow, accesses, used, interleaved, repeats, waiting, leaves, joint
    )

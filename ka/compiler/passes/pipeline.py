"""The order of the passes. Differentiation goes between the two halves."""

from __future__ import annotations

from ka.abi.reports import SiteTable
from ka.compiler.passes.carry_stores import carry_stores
from ka.compiler.passes.count_loops import count_loops
from ka.compiler.passes.dead_code import prune
from ka.compiler.passes.expand_runs import expand_runs
from ka.compiler.passes.hoist_checks import hoist_checks
from ka.compiler.passes.hoist_invariants import hoist_invariants
from ka.compiler.passes.lower_ops import lower_ops
from ka.compiler.passes.lower_retire import lower_retire
from ka.compiler.passes.merge_checks import merge_checks
from ka.compiler.passes.number_sites import number_sites
from ka.compiler.passes.periodic_indices import flatten_periodic_indices
from ka.compiler.passes.promote_private import promote_private
from ka.compiler.passes.roll_stores import roll_stores
from ka.compiler.passes.share_values import share_values
from ka.compiler.passes.simplify import simplify
from ka.compiler.passes.sink_adds import sink_adds
from ka.errors import CompileError
from ka.ir import Kernel
from ka.ir.pipeline import Pipeline


def prepare(kernel: Kernel) -> Kernel:
    """From the front end's IR to a form with no `retire`, whose collectives the whole group reaches.

    If it has collectives, what padding items do is spelt out and `skips_padding` is false.
    """
    for target, source, location in kernel.copies:
        if source in kernel.aliases(target):
            problem = f"{target.name} and {source.name} overlap, so the order of this copy matters."
            raise CompileError(f"{problem} Copy the elements in a loop, or pass separate arrays.", location)
    passes = Pipeline(kernel, "traced")
    passes.log("trace", kernel)
    passes.stage = "prepared"
    return tidy(passes.run(lower_retire))


def tidy(kernel: Kernel) -> Kernel:
    """The rest of `prepare`, for a prepared kernel to which code has been added."""
    passes = Pipeline(kernel, "prepared")
    passes.run(simplify)
    if passes.run(count_loops) | passes.run(flatten_periodic_indices):
        passes.run(simplify)
    while passes.kernel is not passes.run(promote_private):  # the elements of one array may index another
        passes.run(simplify)
    return passes.verified()


def lower(kernel: Kernel) -> tuple[Kernel, SiteTable]:
    """From a prepared kernel, or a derivative of one, to what backends take.

    No derivative markers remain. Halves are only loaded, stored, updated atomically, converted, selected and
    carried, and only a float32 is converted to bfloat16. Checks and prints are numbered, and their payloads are int64.
    """
    passes = Pipeline(kernel, "prepared")
    passes.run(expand_runs)
    passes.stage = "lowered"
    passes.run(lower_ops)  # a copy, which the rest change in place
    passes.run(roll_stores)
    passes.run(merge_checks)
    passes.run(hoist_invariants)
    if passes.run(hoist_checks):
        passes.run(prune)
        passes.run(hoist_invariants)  # loads that the checks held back
    passes.run(carry_stores)
    passes.run(sink_adds)
    passes.run(prune)
    sites = passes.run(number_sites)
    passes.run(share_values)
    return passes.verified(), sites

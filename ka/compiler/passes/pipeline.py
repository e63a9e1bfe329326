"""The order of the passes. Differentiation goes between the two halves."""

from __future__ import annotations

from ka.abi.reports import SiteTable
from ka.compiler.passes.carry_stores import carry_stores
from ka.compiler.passes.count_loops import count_loops
from ka.compiler.passes.dead_code import prune
from ka.compiler.passes.hoist_checks import hoist_checks
from ka.compiler.passes.hoist_invariants import hoist_invariants
from ka.compiler.passes.lower_ops import lower_ops
from ka.compiler.passes.lower_retire import lower_retire
from ka.compiler.passes.merge_checks import merge_checks
from ka.compiler.passes.number_sites import number_in_place
from ka.compiler.passes.periodic_indices import flatten_periodic_indices
from ka.compiler.passes.promote_private import promote_private
from ka.compiler.passes.share_values import share_values
from ka.compiler.passes.simplify import simplify
from ka.compiler.passes.sink_adds import sink_adds
from ka.errors import CompileError
from ka.ir import Kernel
from ka.ir.verifier import verify


def prepare(kernel: Kernel) -> Kernel:
    """From the front end's IR to a form with no `retire`, whose collectives the whole group reaches.

    If it has collectives, what padding items do is spelt out and `skips_padding` is false.
    """
    for target, source, location in kernel.copies:
        if source in kernel.aliases(target):
            problem = f"{target.name} and {source.name} overlap, so the order of this copy matters."
            raise CompileError(f"{problem} Copy the elements in a loop, or pass separate arrays.", location)
    return verify(_optimise(lower_retire(kernel)))


def _optimise(kernel: Kernel) -> Kernel:
    kernel = simplify(kernel)
    if count_loops(kernel) | flatten_periodic_indices(kernel):
        kernel = simplify(kernel)
    while (promoted := promote_private(kernel)) is not kernel:  # the elements of one array may index another
        kernel = simplify(promoted)
    return kernel


def lower(kernel: Kernel) -> tuple[Kernel, SiteTable]:
    """From a prepared kernel, or a derivative of one, to what backends take.

    No derivative markers remain. Float16 is only loaded, stored, updated atomically, converted, selected
    and carried. Checks and prints are numbered, and their payloads are int64.
    """
    kernel = lower_ops(kernel)  # a copy, which the rest change in place
    merge_checks(kernel)
    hoist_invariants(kernel)
    if hoist_checks(kernel):
        hoist_invariants(prune(kernel))  # loads that the checks held back
    carry_stores(kernel)
    sink_adds(kernel)
    sites = number_in_place(prune(kernel))
    share_values(kernel)
    return verify(kernel), sites

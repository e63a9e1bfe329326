"""For devices on which an item cannot leave early: a failed check reports and makes the item inactive."""

from __future__ import annotations

from ka.compiler.passes.inactive_items import predicate_inactive_items
from ka.compiler.passes.simplify import simplify
from ka.ir import Kernel
from ka.ir.verifier import verify


def retire_on_fault(kernel: Kernel) -> Kernel:
    """A lowered kernel with `report`s for its `check`s and its padding spelt out. All items reach each collective."""
    if not kernel.skips_padding and "check" not in kernel.body.op_names():
        return kernel
    return verify(simplify(predicate_inactive_items(kernel, "check")))

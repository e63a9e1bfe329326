"""Refuses a barrier or group operation that only part of a workgroup might reach."""

from __future__ import annotations

from ka.compiler.analysis.uniformity import Level, Uniformity
from ka.errors import CompileError
from ka.ir import Block, Kernel, Op
from ka.ir.ops import COLLECTIVES

_REMEDIES = {
    "if": "Move it out of the branch and keep only the work inside, or let the other items `return` first.",
    "for": "Loop as often in every item (for example up to ka.group_max of the count) and guard the work inside.",
    "loop": "Make the whole group decide together (for example with ka.group_max) and guard the work inside.",
}


def check_barriers(kernel: Kernel) -> None:
    _check(kernel.body, Uniformity(kernel), None)


def _check(block: Block, levels: Uniformity, varying: Op | None) -> None:
    for op in block.ops:
        if varying and op.name in COLLECTIVES:
            raise _refusal(op, varying)
        for inner in op.blocks:
            decider = inner.yields[0] if op.name == "loop" else op.args[0]
            _check(inner, levels, varying or (op if levels[decider] is Level.ITEM else None))


def _refusal(collective: Op, control: Op) -> CompileError:
    name = {"add": "group_sum", "min": "group_min", "max": "group_max"}.get(collective.attr, collective.name)
    name = {"run_scan": "group_scan", "run_previous": collective.attr}.get(collective.name, name)
    subject = {"if": "the condition", "for": "the trip count of the loop", "loop": "the end of the loop"}[control.name]
    if place := control.location:
        elsewhere = collective.location is None or collective.location.file != place.file
        subject += f" on line {place.line}{f' of {place.file}' * elsewhere} (`{place.text.strip()}`)"
    return CompileError(
        f"every item of the workgroup must reach this ka.{name}(), but {subject} can differ between items. "
        f"{_REMEDIES[control.name]} Constants, scalar arguments, shapes, group ids, group reductions and loads "
        "at such indices are the same for the group.",
        collective.location,
    )

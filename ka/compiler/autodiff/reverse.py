"""Reverse mode, from a kernel to its recording and backward halves."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from ka.compiler.autodiff.adjoint import AdjointWriter
from ka.compiler.autodiff.checkpoint_plans import CheckpointPlanner
from ka.compiler.autodiff.extras import Derivative, Extras
from ka.compiler.autodiff.flow import decider
from ka.compiler.autodiff.gather import gather_stencils
from ka.compiler.autodiff.hoist_indices import hoist_indices
from ka.compiler.autodiff.interface import Extra, Request, Slot
from ka.compiler.autodiff.reasons import reason
from ka.compiler.autodiff.record import record
from ka.compiler.autodiff.row_copies import copy_rows
from ka.compiler.autodiff.rules import apply_rules, drop_used_rules
from ka.compiler.autodiff.schedule import compute_late
from ka.compiler.autodiff.tape_layout import Key
from ka.compiler.passes.simplify import simplify
from ka.ir import Kernel, Memory, Op, Rewriter, Type, Value
from ka.ir.pipeline import Pipeline
from ka.ir.sites import check_index

_TRUSTED = ("slot", "stride", "gradients", "keys", "sums")


class Halves(NamedTuple):
    forward: Derivative | None  # None if the kernel itself will do, or if `backward` is fused with it
    backward: Derivative
    afterwards: Derivative | None  # consumes the seeds that `backward` only read
    fused: bool
    slots: dict[int, Slot]


def normalised(kernel: Kernel) -> Kernel:
    passes = Pipeline(kernel, "prepared")
    passes.run(hoist_indices)
    passes.run(simplify)
    return passes.run(copy_rows)


def reverse(
    kernel: Kernel, request: Request, *, fuse: bool, gather: bool, shards: int, sum_type: Type, private_bytes: int
) -> Halves:
    """With `fuse`, one kernel makes both passes if it can do without a tape.

    `gather` is for devices on which atomics cost more than a second launch. `private_bytes` is an item's limit.
    """
    counted = normalised(kernel)
    passes = Pipeline(counted, "prepared")
    kernel, active = passes.run(apply_rules, request)
    pinned: set[Op] = set()
    checkpoints = CheckpointPlanner(private_bytes)
    while True:
        extras = Extras(kernel, request, counted)
        adjoint = AdjointWriter(kernel, active, extras, pinned, sum_type, checkpoints.plans)
        fuse = fuse and not (adjoint.shadows.exclusive or adjoint.shadows.levelled)
        passes.log("adjoint", extras.attach(adjoint.differentiate(fuse, shards)).kernel)
        passes.run(drop_used_rules)
        taped, unsure = needed_tape(adjoint, passes.run(simplify))
        if checkpoints.replace(adjoint, active, taped):
            fuse = fuse and not checkpoints.unsure and checkpoints.spare(taped)
        elif unsure or (fuse and taped):
            pinned |= unsure
            checkpoints.plan(adjoint, active)
            fuse = False
        else:
            break
        pinned |= checkpoints.unsure

    afterwards = None
    if gather and not taped and not request.widening.compensated:
        _, afterwards = passes.run(gather_stencils, adjoint.shadows.of_owned_outputs())
    passes.run(compute_late, extras.all_shadows())
    backward = passes.kernel
    trusted = {array for extra, array in extras.arrays.items() if extra.kind in _TRUSTED}

    def finished(half: Kernel) -> Derivative:
        return extras.attach(Pipeline(half, "prepared").run(check_accesses, trusted))

    forward = None
    if taped or adjoint.shadows.exclusive:
        recording = record(kernel, adjoint.layout, taped, adjoint.shadows.exclusive, extras)
        passes.log("record", extras.attach(recording).kernel)
        passes.run(drop_used_rules)
        forward = extras.attach(passes.run(simplify))
    described = {n: adjoint.layout.describe(key, reason(key, adjoint, checkpoints)) for key, n in taped.items()}
    return Halves(forward, finished(backward), finished(afterwards) if afterwards else None, fuse, described)


def needed_tape(adjoint: AdjointWriter, backward: Kernel) -> tuple[dict[Key, int], set[Op]]:
    """The slots that the simplified adjoint reads, and the control ops whose decisions must be pinned for that."""
    used = {op.memory for op in backward.body.walk()}
    slots, arrays = adjoint.layout.slots, adjoint.extras.arrays
    taped = {key: n for key, (n, _, _) in slots.items() if arrays[Extra("slot", n)] in used}
    holding_tape = {op for key in taped for op in adjoint.nesting.around[slots[key][1]] if op not in adjoint.pinned}
    # A decision that came out otherwise would read slots that were never written. A `while` also saves a whole
    # run by taping its count.
    return taped, {op for op in holding_tape if op.name == "loop" or decider(op) in adjoint.layout.rounded}


def check_accesses(kernel: Kernel, trusted: Container[Memory]) -> Kernel:
    """Checks every access again: the forward pass may have faulted, or its arguments changed against a promise."""
    return _Guarded(kernel, trusted).run() if kernel.boundscheck else kernel


class _Guarded(Rewriter):
    def __init__(self, source: Kernel, trusted: Container[Memory]) -> None:
        super().__init__(source)
        self.trusted = trusted

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.memory and op.memory not in self.trusted:
            ndim = op.memory.ndim
            check_index(self, op.memory.name, args[:ndim], list(op.memory.shape[:ndim]))
        return self.copy(op, args)

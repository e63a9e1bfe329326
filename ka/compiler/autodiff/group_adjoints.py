"""The adjoints of group operations, which are group operations themselves."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ka.compiler.analysis.uniformity import Level
from ka.compiler.autodiff.interface import FEW
from ka.compiler.autodiff.replay import Replayer
from ka.compiler.autodiff.slopes import chain, winner_share
from ka.compiler.passes.expand_runs import run_width, shuffled
from ka.ir import Memory, Op, Scope, Type, Value, const


def group_adjoint(
    builder: Replayer, op: Op, args: Sequence[Value], result: Value, seed: Value, sum_type: Type
) -> Value:
    """The adjoint of this item's operand, given that of its result."""

    def collective(name: str, *operands: Value, attr: str | None = None) -> Value:
        return builder.emit(name, operands, (seed.type,), attr=attr)[0]

    me, zero = builder.linear_id("local_id"), const(0, seed.type)
    items = math.prod(builder.kernel.workgroup or ())
    if op.name == "group_scan":
        # A scan from the other end. Taking a prefix from the total would cancel digits.
        opposite = builder.op("sub", items - 1, me)
        mirrored = collective("group_scan", collective("group_broadcast", seed, opposite))
        return collective("group_broadcast", mirrored, opposite)
    if op.name == "run_scan":
        width = run_width(op)
        last = builder.op("min", builder.op("or", me, width - 1), items - 1)
        opposite = builder.op("sub", last, builder.op("and", me, width - 1))
        mirrored = collective("run_scan", shuffled(builder, seed, opposite, width), const(width), attr="add")
        return shuffled(builder, mirrored, opposite, width)
    if op.name == "run_reduce":
        total = collective("run_reduce", seed, const(run_width(op)), attr="add")
        return total if op.attr == "add" else chain(builder, total, winner_share(builder, args[0], result, args[1]))
    if op.name == "group_broadcast" and builder.uniformity[op.args[1]] is Level.ITEM:
        share = builder.cast(seed, sum_type) if items > FEW else seed
        inbox = Memory.scratch("the adjoint of a broadcast", Scope.LOCAL, share.type, (items,), location=op.location)
        inbox = builder.inboxes.setdefault(share.type, inbox)
        builder.store(inbox, [me], const(0, share.type))
        builder.emit("barrier")
        builder.when(builder.bounds(args[1:], inbox.shape), lambda: builder.atomic("add", inbox, args[1:], share))
        builder.emit("barrier")
        return builder.cast(builder.load(inbox, [me]), seed.type)
    total = collective("group_reduce", seed, attr="add")
    if op.name == "group_broadcast":
        return builder.select(builder.op("eq", me, args[1]), total, zero)
    return total if op.attr == "add" else chain(builder, total, winner_share(builder, args[0], result))

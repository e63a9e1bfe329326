"""Turns `while i < n: ...; i += step` into a counted loop, whose checks can be hoisted and which needs no tape."""

from __future__ import annotations

from ka.compiler.analysis.affine import split
from ka.ir import I64, U64, Block, Builder, Kernel, Op, Value, const

_ENDLESS = const((1 << 63) - 1)


def count_loops(kernel: Kernel) -> bool:
    """In place, after `simplify`. Returns whether any loop changed."""
    changed = False
    for branch in [op for op in kernel.body.walk() if op.name == "if"]:
        entered, block = branch.args[0].op, branch.blocks[0]
        if entered and entered.name in ("lt", "le") and entered.args[0].type is I64:
            builder = Builder(kernel)
            builder.block, ops, block.ops = block, block.ops, []
            for op in ops:
                changed |= op.name == "loop" and _count(builder, op, entered)
                block.ops.append(op)
    return changed


def _count(builder: Builder, loop: Op, entered: Op) -> bool:
    """Make the loop a `for`, if it goes on by the test that it was entered by, with one side stepping."""
    (body,) = loop.blocks
    again, *following = body.yields
    if not again.op or again.op.name != entered.name:
        return False
    for side, direction in ((0, 1), (1, -1)):
        moving, limit = again.op.args[side], again.op.args[1 - side]
        param, step = split(moving)
        if limit is entered.args[1 - side] and step * direction > 0 and param in body.params:
            n = body.params.index(param)
            if following[n] is moving and loop.args[n] is entered.args[side]:
                builder.location = loop.location
                _rebuild(builder, loop, n, step, _trips(builder, entered, abs(step)))
                return True
    return False


def _trips(builder: Builder, entered: Op, stride: int) -> Value:
    """A count that does not fit is as good as endless."""
    last = builder.op("sub", builder.op("sub", *entered.args[::-1]), int(entered.name == "lt"))
    if stride == 1:
        count = builder.op("add", last, 1)
        return builder.select(builder.op("lt", 0, count), count, _ENDLESS)
    steps = builder.op("floordiv", builder.cast(last, U64), stride)
    return builder.op("add", builder.cast(builder.op("min", steps, _ENDLESS.value - 1), I64), 1)


def _rebuild(builder: Builder, loop: Op, n: int, step: int, count: Value) -> None:
    """The variable at `n` stays carried, for its last value, but the body works it out from the counter."""
    (body,) = loop.blocks
    counter, variable = Value(I64), body.params[n]
    with builder.inside(Block()) as start:
        builder.emit("add", [loop.args[n], builder.op("mul", counter, step)], [I64])
    variable.op = start.ops[-1]
    variable.op.results = (variable,)
    body.ops[:0] = start.ops
    body.params[n] = Value(I64)
    body.params.insert(0, counter)
    del body.yields[0]
    loop.name, loop.args = "for", (count, *loop.args)

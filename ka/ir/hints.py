"""Attributes that only permit something, so that a backend may ignore them."""

from __future__ import annotations

from ka.ir.nodes import Value

SHARE = "share"  # on a cast that widens what an atomic adds: a vector's or a warp's may first be summed pairwise


def unwidened(value: Value) -> Value:
    """What a backend may sum in place of an atomic add's operand."""
    op = value.op
    return op.args[0] if op and op.name == "cast" and op.attr == SHARE else value

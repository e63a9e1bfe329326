"""Attributes by which one pass tells a later one what it knows or did."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ka.ir.nodes import Value

# Lowered IR may have these. They only permit something, so a backend may ignore them.
SHARE = "share"  # on a cast that widens what an atomic adds: a vector's or a warp's may first be summed pairwise
RESCAN = "rescan"  # on an `if` that runs a loop's index checks alone, when a quick test of them all has failed
VERSIONED = "versioned"  # on an `if` whose quick test picks a loop without its index checks, or else the loop with them

# Any stage may have this.
ROUNDED = "rounded"  # on a product that should not become part of a fused multiply-add
SHARD = "shard"  # on an `and` of a group's number and a mask, for which any other group's number would do

# Any backend's passes may set these.
USUALLY = "usually"  # on an `if` whose second arm is right for any item, so a vector takes the first only if all can
GUARD = "guard"  # on a `select` between a chain-rule product and a zero, whose sign does not matter

# The CPU backend's.
FAST = "fast"  # on arithmetic that may be reassociated
FIRST_LANE = "first lane"  # on an `assume_uniform` that gives that lane's value to all
LEAST = "least"  # a `group_reduce` of int64s that works for any number of items

# The GPU backends'.
COLLIDING_ADD = "colliding_add"  # an atomic add with no use, whose address neighbouring items probably share
SLIDING_ADD = "sliding_add"  # one whose address is probably one on from the last item's
SCATTERED_ADD = "scattered_add"  # any other
JOINT_ADDS = (COLLIDING_ADD, SLIDING_ADD, SCATTERED_ADD)
ROLLED = "rolled"  # on a `for` that is not to be unrolled

WARP = 32  # the longest run of items within which a GPU may move values without memory


class Within(NamedTuple):
    """On a `group_broadcast`, at any stage: each item's source is in its own run. A backend may ignore this."""

    width: int  # a power of two, of which the runs start at multiples
    is_checked: bool  # the source is known to be an active item


def unwidened(value: Value) -> Value:
    """What a backend may sum in place of an atomic add's operand."""
    op = value.op
    return op.args[0] if op and op.name == "cast" and op.attr == SHARE else value

"""The derivative of a call, stated as a linear map that is kept beside the kernel until it is differentiated."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ka.ir.nodes import Block


class TangentRule:
    """The attribute of a `rule` op, whose operands start with the call's float results.

    `body` takes those operands, and then a tangent for each one whose position is in `moving`. It yields the tangents
    of the results. It sees nothing else but private arrays of its own. It may hold `rule` ops, of this very rule too.
    """

    body: Block

    def __init__(self, name: str) -> None:
        self.name = name
        self.moving: tuple[int, ...] = ()
        self.problem: str | None = None  # the message to raise if the rule is needed

    def __repr__(self) -> str:
        return self.name


def rules_in(block: Block) -> list[TangentRule]:
    """Those that its ops have, and those that their bodies have in turn."""
    blocks, found = [block], dict[TangentRule, None]()
    for each in blocks:
        for op in each.walk():
            if op.name == "rule" and op.attr not in found:
                found[op.attr] = None
                blocks.append(op.attr.body)
    return list(found)

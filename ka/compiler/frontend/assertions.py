"""`assert` and `raise`, which become faults."""

from __future__ import annotations

import ast

from ka.compiler.frontend import expressions, text
from ka.compiler.frontend.branches import branch
from ka.compiler.frontend.changes import Changes
from ka.compiler.frontend.context import Trace, Unreachable
from ka.ir import BOOL, Block, Const, Value, const
from ka.ir.ops import PURE
from ka.ir.sites import Field


def run_assert(t: Trace, node: ast.Assert) -> None:
    if not __debug__ and not t.frame.hidden:
        return
    holds = expressions.condition(t, node.test)
    if holds is const(True, BOOL):
        return

    def message() -> tuple[list[str | Field], list[Value]]:
        shown = expressions.evaluate(t, node.msg) if node.msg else ast.unparse(node.test)
        t.at(node)
        return text.site_of(t, ["assertion failed: ", *text.pieces_of(t, shown, False)])

    def fail() -> None:
        t.check(const(False, BOOL), "KernelAssertionError", *message())
        raise Unreachable

    if not isinstance(holds, Const):
        state, changes = t.frame.state.copy(), Changes()
        with t.inside(Block()) as block, changes.applied(t):
            fields, payload = message()
        t.frame.state = state
        if all(op.name in PURE for op in block.ops):  # else it must run only on failure
            t.block.ops += block.ops
            t.check(holds, "KernelAssertionError", fields, payload)
            return
    branch(t, holds, lambda: None, fail)


def run_raise(t: Trace, node: ast.Raise) -> None:
    """A fault, of the kernel error nearest to what is raised."""
    raised = node.exc
    called = raised if isinstance(raised, ast.Call) else None
    cls = expressions.evaluate(t, called.func if called else raised) if raised else None
    args = expressions.spread(t, called.args) if called else []
    t.at(node)
    if not (isinstance(cls, type) and issubclass(cls, BaseException)):
        t.refuse('a kernel raises only as in `raise ValueError("text")`.')
    if t.frame.hidden:  # ka's own functions raise only about types
        t.refuse(f"{args[0]}.")
    pieces = [
        cls.__name__,
        *([": ", *text.pieces_of(t, args[0] if len(args) == 1 else tuple(args), False)] if args else []),
    ]
    nearest = next((base for base in (IndexError, ZeroDivisionError) if issubclass(cls, base)), AssertionError)
    t.check(const(False, BOOL), f"Kernel{nearest.__name__}", *text.site_of(t, pieces))
    raise Unreachable

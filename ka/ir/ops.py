"""Every op, declared once: its types, its attribute, its effects and the stages at which it may appear.

`ka.ir.elementwise` gives the values of the arithmetic ops, and the comments in `OPS` those of the others.

A signature is `operands -> results`, in these words:

    bool, i64       that type
    T               the type of the first result; `Ts` is those of all results
    X               the type of the first operand
    indices         an int64 for each axis of the op's `memory`; `element` is that array's type
    slot            nothing, or at the "gpu" stage an int64 that says which of the thread's groups is meant
    ...             any more operands
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from ka.ir import hints
from ka.ir.elementwise import ELEMENTWISE as ELEMENTWISE
from ka.ir.elementwise import Elementwise
from ka.ir.rules import TangentRule
from ka.ir.types import I64

if TYPE_CHECKING:
    from ka.ir.nodes import Op

# The keys of `OPS`, so that mypy refuses a comparison with any other name.
OpName: TypeAlias = Literal[
    "add", "sub", "mul", "mul_zero", "div", "floordiv", "mod", "fmod", "neg", "abs", "min", "max", "and", "or", "xor",
    "not", "shl", "shr", "popcount", "eq", "ne", "lt", "le", "fma", "copysign", "pow", "atan2", "hypot", "floor",
    "ceil", "trunc", "rint", "sqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos",
    "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "gamma", "lgamma",
    "cast", "bitcast", "select", "bounds", "position", "local_id", "group_id", "in_range", "assume_uniform",
    "stop_gradient", "custom", "load", "store", "atomic", "fence", "barrier", "group_reduce", "group_scan",
    "group_broadcast", "check", "report", "print", "retire", "if", "for", "loop", "items", "versions", "fold", "scan",
    "aligned", "load_vector", "repeats", "is_leader", "run_reduce", "run_scan", "run_previous",
    "rule", "ruled", "once", "guarded", "enter", "leave", "derive",
]  # fmt: skip
Stage: TypeAlias = Literal["traced", "prepared", "lowered", "cpu", "gpu"]
Effect: TypeAlias = Literal[
    "pure",  # a total function of its operands and the item's ids, so it may be folded, shared and speculated
    "reads",  # its `memory`
    "writes",
    "orders",  # accesses to memory may not move across it
    "collective",  # the whole group must reach it together
    "reports",  # the user may see a fault or a print
    "stops",  # the item may get no further, or never
]

ATOMICS = ("add", "min", "max", "and", "or", "xor", "exchange", "cas")
_REDUCTIONS = ("add", "min", "max", "or")
_SITE = (tuple, int)  # a `ka.ir.sites.Site`, and from lowering on its number


class Declaration(NamedTuple):
    signature: str
    effects: tuple[Effect, ...] = ()  # with none, it is dropped if unused, but stays where it is
    attr: tuple[Any, ...] = (None,)  # the values that it may have, or their classes
    blocks: tuple[str, ...] = ()  # a signature for each: `parameters -> yields`
    stages: tuple[Stage, ...] = ("traced", "prepared", "lowered", "cpu", "gpu")
    rule: Callable[[Op], bool] | None = None  # what the signature cannot say of its types


def _arithmetic(op: Elementwise) -> Declaration:
    signature = "X " * op.arity + ("-> bool" if op.gives_bool else "-> X")

    def takes_kind(use: Op) -> bool:
        return use.args[0].type.kind in op.kinds

    return Declaration(signature, ("pure",), (None, hints.FAST, hints.ROUNDED, hints.SHARD), rule=takes_kind)


def _keeps_size(op: Op) -> bool:
    return op.args[0].type.size == op.result.type.size


def _gives_elements(op: Op) -> bool:
    return {result.type for result in op.results} == {op.array.type}


def _are_pairs(op: Op) -> bool:
    return len(op.args) % 2 == 0 and all(arg.type is I64 for arg in op.args)


def _are_slopes(op: Op) -> bool:
    return len(op.args) % 2 == 1 and all(arg.type.is_float for arg in op.args)


def _fits_atomic(op: Op) -> bool:
    return [operand.type for operand in op.operands] == [op.array.type] * (2 if op.attr == "cas" else 1)


OPS: dict[str, Declaration] = {
    **{name: _arithmetic(op) for name, op in ELEMENTWISE.items()},
    # Integers wrap; a float truncates and saturates, NaN giving 0; bool is `x != 0`.
    "cast": Declaration("X -> T", ("pure",), (None, hints.SHARE)),
    # The same bits as another type.
    "bitcast": Declaration("X -> T", ("pure",), rule=_keeps_size),
    "select": Declaration("bool T T -> T", ("pure",), (None, hints.GUARD)),
    # (i0, n0, i1, n1, ..): whether `0 <= i < n` for every pair. No `n` is negative.
    "bounds": Declaration("i64 ... -> bool", ("pure",), rule=_are_pairs),
    # On axis `attr`. `position` is `group_id * workgroup + local_id`.
    "position": Declaration("slot -> i64", ("pure",), (int,)),
    "local_id": Declaration("-> i64", ("pure",), (int,)),
    "group_id": Declaration("slot -> i64", ("pure",), (int,)),
    "in_range": Declaration("slot -> bool", ("pure",)),  # false for a padding item
    # Its operand, which is the same for all of the group's items that get here.
    "assume_uniform": Declaration("T -> T", (), (None, hints.FIRST_LANE)),
    "stop_gradient": Declaration("T -> T", ("pure",), stages=("traced", "prepared")),
    # (y, x0, p0, x1, ..): `y`, whose derivative is the sum of `p * dx`. `attr`, if set, is the message to raise when
    # that derivative is needed.
    "custom": Declaration("T ... -> T", ("pure",), (None, str), stages=("traced", "prepared"), rule=_are_slopes),
    # (*results, *others) of a call that has the rule `attr`. Only `ruled` ops take what this gives.
    "rule": Declaration("T ... -> T", ("pure",), (TangentRule,), stages=("traced", "prepared")),
    # (y, rule): `y`, whose derivative is the tangent that the rule yields at position `attr`.
    "ruled": Declaration("T ... -> T", ("pure",), (int,), stages=("traced", "prepared")),
    # As `custom`, for one differentiation alone, which then leaves `y` in its place.
    "once": Declaration("T ... -> T", ("pure",), stages=("prepared",), rule=_are_slopes),
    # (y, ok): `y`, whose derivative is the fault that `attr` describes unless `ok`.
    "guarded": Declaration("T bool -> T", ("pure",), _SITE, stages=("traced", "prepared")),
    # A function that the kernel differentiates runs between an `enter` and a `leave` in one block. The first gives a
    # token, and then its operands as the function's inputs; `attr` has the private arrays that there are by then. The
    # second takes that token and the outputs, and gives another. `autodiff.inner` replaces all three of these.
    "enter": Declaration("... -> i64 ...", (), (tuple,), stages=("traced",)),
    "leave": Declaration("i64 ... -> i64", stages=("traced",)),
    # (token, *seeds): the outputs' tangents, the inputs' adjoints, or with no seeds the Jacobian row by row.
    "derive": Declaration("i64 ... -> Ts", (), ("forward", "reverse", "jacobian"), stages=("traced",)),
    # No access is checked: a `check` goes before it, so never move one up.
    "load": Declaration("indices -> element", ("reads",)),
    "store": Declaration("indices element ->", ("writes",)),
    # Gives the old value. "cas" takes `expected` before the new value and compares bits; "min" and "max" propagate NaN.
    "atomic": Declaration(
        "indices element ... -> element", ("reads", "writes"), (*ATOMICS, *hints.JOINT_ADDS), rule=_fits_atomic
    ),
    "fence": Declaration("->", ("orders",)),  # other items see this item's earlier atomics before its later ones
    "barrier": Declaration("->", ("orders", "collective")),  # for local and global memory
    "group_reduce": Declaration("T -> T", ("collective",), (*_REDUCTIONS, hints.LEAST)),
    "group_scan": Declaration("T -> T", ("collective",)),  # the inclusive sum in local linear order
    # The value of the item at that position, which may differ between items.
    "group_broadcast": Declaration("T i64 -> T", ("collective",), (None, hints.Within)),
    # (x, width): as the two ops above that, for each run of `width` items. That is a constant power of two.
    "run_reduce": Declaration("T i64 -> T", ("collective",), ("add", "min", "max"), stages=("traced", "prepared")),
    "run_scan": Declaration("T i64 -> T", ("collective",), ("add", "max"), stages=("traced", "prepared")),
    # (width): the position of the nearest earlier active item of the run, or a number below the run's first.
    # `attr` names the user's call.
    "run_previous": Declaration("i64 -> T", ("collective",), (str,), stages=("traced",)),
    # (ok, *payload): unless `ok`, report the fault that `attr` describes and stop the item.
    "check": Declaration("bool ... ->", ("reports", "stops"), _SITE),
    # Report that fault and go on. Only `retire_on_fault` makes these.
    "report": Declaration("... ->", ("reports",), _SITE, stages=("lowered", "cpu", "gpu")),
    "print": Declaration("... ->", ("reports",), _SITE),  # `attr` describes the text
    "retire": Declaration("->", ("stops",), stages=("traced",)),  # the kernel's `return`: the item is then inactive
    # Gives what the block that it takes yields. The two loops give the last `carried`.
    "if": Declaration("bool -> Ts", (), (None, hints.RESCAN, hints.VERSIONED, hints.USUALLY), ("-> Ts", "-> Ts")),
    # (count, *initial): its block maps `(i, *carried)` to the next `carried`, for each `0 <= i < count`.
    "for": Declaration("i64 Ts -> Ts", (), (None, hints.ROLLED), ("i64 Ts -> Ts",)),
    # Its block maps `carried` to `(again, *carried)`. It runs once, and then while `again`.
    "loop": Declaration("Ts -> Ts", ("stops",), blocks=("Ts -> bool Ts",)),
    # Its block runs for every item of the group. What is outside runs once a group.
    "items": Declaration("->", blocks=("->",), stages=("cpu",)),
    # A body for the interior of a row, which lies within the limits in `attr`, then the general one.
    "versions": Declaration("->", (), (list, tuple), ("->", "->"), ("cpu",)),
    "fold": Declaration("-> element", ("reads",), _REDUCTIONS, stages=("cpu",)),  # of all of a local array
    "scan": Declaration("->", ("reads", "writes"), stages=("cpu",)),  # replaces a local array by its running sum
    "aligned": Declaration("indices -> bool", stages=("gpu",)),  # whether a vector may start at that element
    "load_vector": Declaration("indices -> Ts", ("reads",), stages=("gpu",), rule=_gives_elements),
    "repeats": Declaration("-> i64", stages=("gpu",)),  # how many times each thread goes on to further groups
    "is_leader": Declaration("-> bool", stages=("gpu",)),  # true in the group's first thread
}


def _having(effect: Effect) -> frozenset[str]:
    return frozenset(name for name, op in OPS.items() if effect in op.effects)


PURE, READS, WRITES = _having("pure"), _having("reads"), _having("writes")
ORDERING, COLLECTIVES, REPORTING = _having("orders"), _having("collective"), _having("reports")
CONTROL = frozenset(name for name, op in OPS.items() if op.blocks)
LOOPS = frozenset(name for name, op in OPS.items() if any(not block.startswith("->") for block in op.blocks))
GROUP_OPS = COLLECTIVES - ORDERING
OBSERVABLE = REPORTING | _having("stops")  # no check may move across these
EFFECTS = WRITES | ORDERING | OBSERVABLE - CONTROL  # kept though nothing uses their results
IDS = frozenset(name for name in PURE if OPS[name].signature.startswith(("->", "slot")))
MARKERS = frozenset(name for name in PURE if "lowered" not in OPS[name].stages)  # for differentiation alone

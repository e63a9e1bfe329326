"""Finds the bounds of loops that NVIDIA's assembler must not see into.

For compute capability 9.0 and up, ptxas (13.0 and 13.5 alike, and so the driver's OpenCL) moves a loop's step and
exit test from the end of a trip to its start, unless the bound is computed in between. But it first folds a negation
or an absolute value into the comparison, and then overlooks where that operand is computed. So `i < -x` or
`t < abs(x)` reads the register of `x` before it is written. Even an `x` from before the loop is at risk: when
registers are short, NVVM computes it again at the end of each trip.

No spelling of the negation is safe, as NVVM makes its own from `x * -1`, `k - x` or `i + x != 0`. Instead a bound
passes through `ptx.opaque` just before it is compared, unless it is made only of ops that cannot become one.
"""

from __future__ import annotations

from ka.ir import BOOL, Const, Kernel, Memory, Op, Value
from ka.ir.ops import ELEMENTWISE, IDS, LOOPS

_COMPARISONS = frozenset(name for name, op in ELEMENTWISE.items() if op.gives_bool)
_KEEP_SIGNS = frozenset({"add", "and", "min", "max", "shr", "cast", "select", "assume_uniform", "repeats", *IDS})
_SCALINGS = frozenset({"mul", "div", "floordiv", "mod"})


def opaque_bounds(kernel: Kernel, read_only: set[Memory]) -> dict[Op, set[Value]]:
    """The operands to hide, of each `for` and of each comparison that may end a `loop`."""
    loops = [op for op in kernel.body.walk() if op.name in LOOPS]
    sources = _sources(kernel) if loops else {}
    suspects = _may_be_negations(sources, read_only)
    bounds: dict[Op, set[Value]] = {}
    for loop in loops:
        if loop.name == "for":
            bounds[loop] = suspects.intersection(loop.args[:1])
        else:
            for test in _exit_tests(loop, sources):
                sums = {arg for arg in test.args if arg.op and test.name in ("eq", "ne")}  # terms may change sides
                bounds[test] = suspects.intersection(test.args) | sums
    return bounds


def _sources(kernel: Kernel) -> dict[Value, list[Value]]:
    """What each value is computed from, or chosen among."""
    sources: dict[Value, list[Value]] = {}
    for op in kernel.body.walk():
        if op.name == "if":
            for result, *outcomes in zip(op.results, *(block.yields for block in op.blocks)):
                sources[result] = [op.args[0], *outcomes]
        elif op.blocks:
            (body,) = op.blocks
            for result, *ends, param in zip(op.results[::-1], op.args[::-1], body.yields[::-1], body.params[::-1]):
                sources[result] = sources[param] = ends
        else:
            sources.update({result: [] if op.memory else [*op.args] for result in op.results})
    return sources


def _may_be_negations(sources: dict[Value, list[Value]], read_only: set[Memory]) -> set[Value]:
    users: dict[Value, list[Value]] = {}
    for value, operands in sources.items():
        for operand in operands:
            users.setdefault(operand, []).append(value)
    pending = [value for value in sources if value.op and not _keeps_signs(value.op, read_only)]
    found: set[Value] = set()
    while pending:
        value = pending.pop()
        if value not in found and value.type is not BOOL:
            found.add(value)
            pending += users.get(value, ())
    return found


def _keeps_signs(op: Op, read_only: set[Memory]) -> bool:
    if op.name in _SCALINGS:
        return isinstance(op.args[1], Const) and op.args[1].value > 0
    return op.name in _KEEP_SIGNS or bool(op.blocks) or op.memory in read_only  # a store may be forwarded to a load


def _exit_tests(loop: Op, sources: dict[Value, list[Value]]) -> list[Op]:
    (body,) = loop.blocks
    inside, seen, pending, tests = set(body.walk()), set(), [body.yields[0]], []
    while pending:
        value = pending.pop()
        if value not in seen:
            seen.add(value)
            pending += [source for source in sources.get(value, ()) if source.type is BOOL]
            if value.op in inside and value.op.name in _COMPARISONS and not any(map(_is_threshold, value.op.args)):
                tests.append(value.op)
    return tests


def _is_threshold(value: Value) -> bool:
    """A float constant leaves no second register to misread, unless NVVM can turn `t - x < 0` into `t < x`."""
    return isinstance(value, Const) and value.type.is_float and value.value != 0

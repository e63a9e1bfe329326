"""Makes constants of the extents and integer arguments that small arrays need, by adding them to the signature."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any, TypeAlias

from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import index_value
from ka.compiler.frontend.pins import LaunchNumber, Pin, PinStep
from ka.compiler.frontend.values import integer
from ka.ir import I64, Const, Param, Value, const
from ka.ir.ops import PURE

_MAX_STEPS = 200
_Polynomial: TypeAlias = dict[tuple[int, ...], int]  # the factor of each product of numbered atoms


def known(t: Trace, value: Value) -> Value:
    """A constant, if the signature has it already."""
    return t.pinned.get(value, value)


def pin(t: Trace, value: Value) -> Const | None:
    """Its value at this launch, which later ones must share. None if the launch alone does not decide it."""
    if isinstance(value := known(t, value), Const):
        return value
    steps: list[PinStep] = []
    positions: dict[Value, int] = {}

    def add(part: Value) -> bool:
        if part in positions:
            return True
        if isinstance(fixed := known(t, part), Const):
            step = PinStep(None, part.type, fixed)
        elif isinstance(part, Param) and (number := launch_number(t, part)):
            step = PinStep(None, part.type, number)
        elif (op := part.op) and op.name in PURE and op.args and len(steps) < _MAX_STEPS and all(map(add, op.args)):
            step = PinStep(op.name, part.type, tuple([positions[arg] for arg in op.args]))
        else:
            return False
        positions[part] = len(steps)
        steps.append(step)
        return True

    if t.reader is None or not add(value):
        return None
    names = [part.name for part in positions if isinstance(part, Param) and part not in t.pinned]
    name = names[0] if isinstance(value, Param) else f"what is worked out from {' and '.join(names)}"
    found = Pin(name, steps, t.reader.arrays, t.reader.scalars, t.location)
    if found.numbers:
        t.guards.pins.setdefault(found.steps, found)
    t.pinned[value] = found.value
    return found.value


def launch_number(t: Trace, param: Param) -> LaunchNumber | None:
    """None for a float, or a number of the iteration space."""
    if param in t.kernel.scalars:
        return None if param.type.is_float else LaunchNumber("scalar", t.kernel.scalars.index(param))
    for position, memory in enumerate(t.kernel.arrays):
        if param in memory.shape:
            return LaunchNumber("shape", position, memory.shape.index(param))
        if param in memory.strides:
            return LaunchNumber("strides", position, memory.strides.index(param), memory.type.size)
    return None


def is_row_length(t: Trace, value: Value) -> bool:
    """Whether it is an extent of an argument, other than the first."""
    return any(value in memory.shape[1:] for memory in t.kernel.arrays)


def from_the_start(t: Trace, param: Value) -> Value:
    """A new parameter, or its value if an earlier attempt at this trace pinned it too late to settle a branch."""
    is_wanted = t.hints.pinned and isinstance(param, Param) and launch_number(t, param) in t.hints.pinned
    return (pin(t, param) if is_wanted else None) or param


def pinned_int(t: Trace, value: Any, role: str) -> int:
    """An integer that must be known at compile time."""
    if type(value) is int:
        return value
    t.prefer_constant(value)
    found = index_value(t, value, role)
    return int((pin(t, found) or _refuse(t, found, role)).value)


def _refuse(t: Trace, value: Value, role: str) -> Const:
    if t.short_loops and any(counter in _sources(value) for counter in t.short_loops):
        t.try_unrolling()
    t.try_constant_loops(value)
    t.refuse(
        f"{role} must be a compile-time constant, or follow from the extents and integer arguments of the launch. "
        "It cannot differ between items or trips: use the largest size, or loop over the elements."
    )


def _sources(value: Value) -> set[Value]:
    found, pending = set(), [value]
    while pending:
        if (part := pending.pop()) not in found:
            found.add(part)
            pending += part.op.args if part.op else ()
    return found


def is_hidden(t: Trace, extent: Value) -> bool:
    """Whether it may follow from fixed lengths: through a join of paths, or as that of a part of a window."""
    if pin(t, extent):
        return False
    sources = _sources(extent)
    if any(counter in sources for counter in t.short_loops):  # unrolling is tried instead
        return False
    return any(
        _width(t, part) is not None or (bool(part.op.blocks) if part.op else not isinstance(part, Param | Const))
        for part in sources
    ) or (extent.op is not None and extent.op.name == "select")


def follows_from_rows(t: Trace, value: Value) -> bool:
    """Whether it is worked out from the lengths of the arguments' rows alone."""
    return all(is_row_length(t, part) for part in _sources(value) if part.op is None and not isinstance(part, Const))


def can_be_fixed(t: Trace, extent: Value) -> bool:
    """Whether it is a row's length, or a slice's that does not differ between items."""
    if isinstance(extent, Param):
        return is_row_length(t, extent)
    return _width(t, extent) is not None or pin(t, extent) is not None


def _width(t: Trace, extent: Value) -> Value | None:
    """The distance between the ends of a slice with a run-time start, if the launch decides it."""
    if extent not in t.slices:
        return None
    _, start, stop, step, _ = t.slices[extent]
    if isinstance(start, Const) or pin(t, step) is None:
        return None
    width = _difference(t, stop, start)
    return None if width is None or pin(t, width) is None else width


def window(t: Trace, extent: Value, name: str) -> tuple[int, Value, Value] | None:
    """For the length of a slice such as `i - 1 : i + 2`: what it is unless the array ends first, which is then a fault.

    Also the start as it was clamped, and as it was written.
    """
    if (width := _width(t, extent)) is None:
        return None
    clamped, start, stop, step, available = t.slices[extent]
    stride = pinned_int(t, integer(step), "a slice's step")
    length = len(range(0, pinned_int(t, integer(width), "a slice's length"), stride or 1))
    if t.kernel.boundscheck and length:
        inside = t.bounds([start, t.op("add", start, (length - 1) * stride)], [available, available])
        problem = f"a slice of {length} reaches outside {name}, so it cannot be used as a small array"
        t.check(t.op("and", inside, t.op("le", 0, stop)) if stride < 0 else inside, "KernelIndexError", [problem])
    return length, clamped, start


def span(t: Trace, start: Any, stop: Any) -> int:
    """`stop - start`, which must be known at compile time though neither need be."""
    ends = index_value(t, stop), index_value(t, start)
    return pinned_int(t, integer(_difference(t, *ends) or t.op("sub", *ends)), "the length of this")


def _difference(t: Trace, a: Value, b: Value) -> Value | None:
    """`a - b` with what cancels left out, or None if it is too long to tell."""
    atoms: dict[Any, tuple[int, Value]] = {}
    budget = [_MAX_STEPS]

    def expand(value: Value) -> _Polynomial:
        op, budget[0] = value.op, budget[0] - 1
        if isinstance(value, Const) and value.type is I64:
            return {(): value.value}
        if op is None or op.name not in PURE or budget[0] < 0:
            return {(atoms.setdefault(value, (len(atoms), value))[0],): 1}
        parts = list(map(expand, op.args))
        if value.type is I64 and op.name in ("add", "sub"):
            return _summed(parts[0], parts[1], 1 if op.name == "add" else -1)
        if value.type is I64 and op.name == "mul" and len(parts[0]) * len(parts[1]) < _MAX_STEPS:
            terms = [{tuple(sorted(p + q)): m * n} for p, m in parts[0].items() for q, n in parts[1].items()]
            return reduce(_summed, terms, {})
        key = (op.name, op.attr, value.type, *[frozenset(part.items()) for part in parts])
        return {(atoms.setdefault(key, (len(atoms), value))[0],): 1}

    left = _summed(expand(a), expand(b), -1)
    values = dict(atoms.values())
    terms = [reduce(partial(t.op, "mul"), [const(m), *[values[n] for n in term]]) for term, m in left.items()]
    return reduce(partial(t.op, "add"), [const(0), *terms]) if budget[0] >= 0 else None


def _summed(a: _Polynomial, b: _Polynomial, sign: int = 1) -> _Polynomial:
    total = {term: a.get(term, 0) + sign * b.get(term, 0) for term in a | b}
    return {term: factor for term, factor in total.items() if factor}


def substitute(t: Trace) -> None:
    """Put the pinned values into the code that was written before they were needed."""
    blocks = [t.kernel.body] if t.pinned else []
    for block in blocks:
        block.yields = [t.pinned.get(value, value) for value in block.yields]
        for op in block.ops:
            blocks += op.blocks
            if not t.pinned.keys().isdisjoint(op.args):
                op.args = tuple([t.pinned.get(value, value) for value in op.args])

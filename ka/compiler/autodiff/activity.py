"""Which values and arrays carry a derivative: those that vary with an input and reach an output."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from ka.compiler.autodiff.flow import merges, reachable
from ka.compiler.autodiff.interface import Request
from ka.errors import DifferentiationError
from ka.ir import Kernel, Memory, Op, Value
from ka.ir.ops import ELEMENTWISE

Carrier: TypeAlias = Value | Memory


def _all_edges(kernel: Kernel) -> list[tuple[Carrier, Carrier]]:
    edges = [edge for op in kernel.body.walk() for edge in derivative_edges(op)]
    written = kernel.written()
    for positions in kernel.overlaps:
        members = [kernel.arrays[position] for position in positions if kernel.arrays[position].type.is_float]
        edges += [(a, b) for a in members for b in members if a in written or b in written]
    return edges


def find_varied(kernel: Kernel, arrays: Iterable[int], scalars: Iterable[int]) -> set[Carrier]:
    inputs: list[Carrier] = [*(kernel.arrays[n] for n in arrays), *(kernel.scalars[n] for n in scalars)]
    return reachable(_all_edges(kernel), inputs)


def find_active(kernel: Kernel, request: Request) -> set[Carrier]:
    shadowed = [position for position, _ in request.shadowed]
    varied = find_varied(kernel, shadowed, request.scalars)
    outputs: list[Carrier] = [kernel.arrays[position] for position in shadowed]
    active = varied & reachable([(target, source) for source, target in _all_edges(kernel)], outputs)

    write_only = {kernel.arrays[position] for position in request.write_only}
    for op in kernel.body.walk():
        if op.memory in write_only and op.operands and op.operands[-1] in varied:
            name = op.array.name
            raise DifferentiationError(
                f"a differentiated value is stored in {name}, which has no shadow, so its derivative would be lost. "
                f"Pass {name} as ad.Duplicated to keep the derivative, or as ad.Const to drop it.",
                op.location,
            )
        if op.name == "custom" and op.attr and op.result in active:
            raise DifferentiationError(op.attr, op.location)
        if op.name == "rule" and op.attr.problem and op.result in active:
            raise DifferentiationError(op.attr.problem, op.location)
        if op.memory and op.name != "load":
            _check_aliases(kernel, op, active)
    return active


def _check_aliases(kernel: Kernel, write: Op, active: set[Carrier]) -> None:
    own = write.array
    for other in kernel.aliases(own):
        if (own.type, own.is_complex) != (other.type, other.is_complex) and other in active:
            raise DifferentiationError(
                f"{own.name} and {other.name} overlap but differ in dtype, which derivatives cannot follow. Copy one.",
                write.location,
            )


def derivative_edges(op: Op) -> Iterator[tuple[Carrier, Carrier]]:
    """The (source, target) pairs along which one op passes derivatives."""
    for source, target in _edges(op):
        if source.type.is_float and target.type.is_float:
            yield source, target


def _edges(op: Op) -> Iterator[tuple[Carrier, Carrier]]:
    if op.blocks:
        yield from merges(op)
    elif op.memory:
        yield from ((value, op.array) for value in op.operands[-1:])
        yield from ((op.array, result) for result in op.results)
    elif op.name == "rule":
        yield from ((op.args[position], op.result) for position in op.attr.moving)
    elif op.name in ("custom", "once", "ruled"):
        yield from ((value, op.result) for value in op.args[1::2])
    elif op.name in ELEMENTWISE:
        if ELEMENTWISE[op.name].partials:
            yield from ((value, op.result) for value in op.args)
    elif op.name not in ("stop_gradient", "bitcast"):
        yield from ((value, result) for value in op.args for result in op.results)


def swaps_of_loaded_values(kernel: Kernel, active: set[Carrier]) -> set[Op]:
    """The compare-and-swaps that expect what their array held: loops of these make atomics of the user's own."""
    swaps = [op for op in kernel.body.walk() if op.name == "atomic" and op.attr == "cas" and op.array in active]
    edges = _all_edges(kernel) if swaps else []
    return {op for op in swaps if op.operands[0] in active and op.operands[0] in reachable(edges, [op.array])}

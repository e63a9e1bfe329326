"""Work on a whole local array, done once for the group."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ka.ir import Memory, Op
from ka_cpu.llvm.arithmetic import apply, identity, reduce_lanes
from ka_cpu.llvm.atomics import running_sum
from ka_cpu.llvm.frame import VectorFrame
from ka_cpu.llvm.memory import from_stored, stored_type, to_stored
from ka_cpu.llvm.writer import Reg, constant

_LANES = 16


def _sweep(
    frame: VectorFrame, memory: Memory, body: Callable[..., Sequence[Reg]], initial: Sequence[Reg] = ()
) -> list[Reg]:
    """Run `body(pointer, lanes, *carried)` over the array, a vector at a time."""
    w, type, start = frame.w, stored_type(memory), frame.context.address(memory)
    rest = memory.size % _LANES
    whole = constant(memory.size - rest)
    carried = w.count(constant(0), whole, lambda i, *old: body(w.offset(start, i, type), _LANES, *old), _LANES, initial)
    return list(body(w.offset(start, whole, type), rest, *carried)) if rest else carried


def fill(frame: VectorFrame, memory: Memory) -> None:
    w = frame.w
    if _LANES % len(memory.fill):
        type, start, source = stored_type(memory), frame.context.address(memory), frame.context.pattern(memory)

        def copy(n: Reg) -> None:
            value = w.load(w.offset(source, w.binary("urem", n, len(memory.fill)), type), type)
            w.store(value, w.offset(start, n, type))

        w.count(constant(0), constant(memory.size), copy)
        return
    pattern = [to_stored(w, frame.get(value)) for value in memory.fill]

    def body(pointer: Reg, lanes: int) -> list[Reg]:
        scalars = [pattern[lane % len(pattern)] for lane in range(lanes)]
        w.store(w.splat(pattern[0], lanes) if len(pattern) == 1 else w.pack(scalars), pointer)
        return []

    _sweep(frame, memory, body)


def fold(frame: VectorFrame, op: Op) -> Reg:
    w, type = frame.w, stored_type(op.array)
    neutral = identity(op.attr, type, _LANES)

    def body(pointer: Reg, lanes: int, total: Reg) -> list[Reg]:
        part = w.load(pointer, type, lanes)
        if lanes < _LANES:
            part = w.splat(part, 2) if lanes == 1 else part
            order = [lane if lane < lanes else part.lanes for lane in range(_LANES)]
            part = w.shuffle(part, order, identity(op.attr, type, part.lanes))
        return [apply(w, op.attr, (total, part))]

    return from_stored(w, op.array, reduce_lanes(w, op.attr, _sweep(frame, op.array, body, [neutral])[0]))


def scan(frame: VectorFrame, op: Op) -> None:
    w, type = frame.w, stored_type(op.array)

    def body(pointer: Reg, lanes: int, before: Reg) -> list[Reg]:
        sums = apply(w, "add", (w.splat(before, lanes), running_sum(w, w.load(pointer, type, lanes))))
        w.store(sums, pointer)
        return [w.extract(sums, lanes - 1)]

    _sweep(frame, op.array, body, [identity("add", type, 1)])

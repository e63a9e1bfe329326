"""Checks and prints."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ka.abi.block import TAG_WORD
from ka.abi.reports import FAULT_CLAIM, PRINT_RECORDS, PRINT_USED, PRINT_WORDS
from ka.ir import BOOL, I32, I64, Op, Param, Value
from ka_cpu.analysis.lanes import UNIT
from ka_cpu.llvm.frame import VectorFrame
from ka_cpu.llvm.writer import MAX_LANES, Reg, Writer, constant

_SAFE_STRIDE = 1 << 48  # no vector's indices can wrap round and back into an array


def check(frame: VectorFrame, op: Op) -> None:
    """Indices with a stride are tested on the first and the last active lane alone."""
    w, mask = frame.w, frame.mask
    scalars, vectors, strided = _conditions(frame, op.args[0])
    good, bad, report = w.new_label(), w.new_label(), w.new_label()
    w.fork(surely_holds(frame, op.args[0]), good, bad, likely=True)
    w.start(bad)
    with w.scope(cold=True):
        failing = w.convert("sext", w.invert(w.all_of(scalars)), I64)
        if vectors:
            failing = w.binary("or", failing, w.bits(w.invert(w.all_of(vectors))))
        for index, extent in strided:
            args = [frame.get(index), frame.stride(index), frame.get(extent)]
            failing = w.binary("or", failing, w.call(w.module.helper("outside", [I64] * 3, _outside), args, failing))
        failing = w.binary("and", failing, mask.bits)
        if any(frame.lanes.stride(index) != UNIT for index, _ in strided):
            w.fork(w.compare("eq", failing, 0), good, report)  # only the stride was too large
            w.start(report)
        _write_record(frame, frame.context.scratch, op.attr, op.args[1:], w.lowest(failing))
        w.line(f"store atomic i64 1, {w.offset(frame.context.reports, FAULT_CLAIM)} monotonic, align 8")
        w.line("ret i32 1")
    w.start(good)


def surely_holds(frame: VectorFrame, ok: Value) -> Reg:
    """A scalar: true only if `ok` is in every active lane."""
    w = frame.w
    scalars, vectors, strided = _conditions(frame, ok)
    ends = [_ends_inside(frame, index, extent) for index, extent in strided]
    lanewise = [w.invert(frame.mask.any_of(w.invert(w.all_of(vectors))))] if vectors else []
    return w.all_of([*scalars, *ends, *lanewise])


def _conditions(frame: VectorFrame, ok: Value) -> tuple[list[Reg], list[Reg], list[tuple[Value, Value]]]:
    """The parts of a conjunction: scalars, vectors, and indices that have a stride with their extents."""
    parts: list[Reg] = []
    strided = []
    pending = [ok]
    while pending:
        value = pending.pop()
        op = value.op
        if op and op.name == "and":
            pending += op.args
        elif op and op.name == "bounds":
            for index, extent in zip(op.args[::2], op.args[1::2]):
                if frame.lanes.is_strided(index) and frame.lanes.is_uniform(extent):
                    strided.append((index, extent))
                else:
                    parts.append(frame.inside(index, extent))
        else:
            parts.append(frame.get(value))
    return [part for part in parts if part.lanes == 1], [part for part in parts if part.lanes > 1], strided


def _ends_inside(frame: VectorFrame, index: Value, extent: Value) -> Reg:
    w, mask, limit = frame.w, frame.mask, frame.get(extent)
    stride = frame.stride(index)
    is_safe = stride.number is not None and abs(stride.number) < _SAFE_STRIDE
    if mask.is_full and is_safe and stride.number > 0:
        return w.compare("ult", frame.get(index), w.intrinsic("usub.sat", limit, w.mul(stride, frame.width - 1)))
    inside = [w.compare("ult", frame.lane(index, lane), limit) for lane in (mask.first, mask.last)]
    safe = constant(True, BOOL) if is_safe else w.compare("ult", w.add(stride, _SAFE_STRIDE), 2 * _SAFE_STRIDE)
    return w.all_of([*inside, safe])


def _outside(w: Writer, first: Reg, stride: Reg, extent: Reg) -> Reg:
    """A bit for each lane whose index is out of bounds."""

    def one(lane: Reg, bits: Reg) -> list[Reg]:
        is_outside = w.compare("uge", w.add(first, w.mul(lane, stride)), extent)
        return [w.binary("or", bits, w.binary("shl", w.bits(is_outside), lane))]

    return w.count(constant(0), constant(MAX_LANES), one, initial=[constant(0)])[0]


def _write_record(frame: VectorFrame, record: Reg, site: int, payload: Sequence[Value], lane: Reg) -> None:
    w, context = frame.w, frame.context

    def reloaded(word: int) -> Reg:  # rather than held in a register all along
        return w.load(w.offset(context.block, word), I64)

    w.store(w.add(reloaded(TAG_WORD), site), record)
    for slot, value in enumerate(payload, 1):
        word = reloaded(context.layout.params[value]) if isinstance(value, Param) else frame.lane(value, lane)
        w.store(word, w.offset(record, slot))


def print_(frame: VectorFrame, op: Op) -> None:
    w, reports, length = frame.w, frame.context.reports, 1 + len(op.args)

    def one(lane: Reg) -> None:
        at = w.effect(I64, 1, f"atomicrmw add {w.offset(reports, PRINT_USED)}, i64 {length} monotonic")
        record = w.offset(w.offset(reports, PRINT_RECORDS), at)
        w.branch(
            w.compare("sle", at, PRINT_WORDS - length), lambda: _write_record(frame, record, op.attr, op.args, lane)
        )

    _each_lane(frame, one)


def _each_lane(frame: VectorFrame, body: Callable[[Reg], None]) -> None:
    if frame.width == 1:
        body(constant(0))
    else:
        frame.w.each_bit(frame.mask.bits, body)


def poll(frame: VectorFrame) -> None:
    """Give up if another thread has faulted: this one may be waiting for it."""
    w = frame.w
    faulted = w.effect(I64, 1, f"load atomic i64, {w.offset(frame.context.reports, FAULT_CLAIM)} monotonic, align 8")
    w.leave_if(w.compare("ne", faulted, 0), constant(0, I32))

"""Atomics. They take a lock only where the scheduler says that threads race; lanes can always collide."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ka.compiler.analysis.accesses import REDUCTIONS
from ka.ir import BOOL, F32, I64, Const, Memory, Op, Param, Type
from ka.ir.hints import unwidened
from ka_cpu.analysis.interleaving import MAX_RUN, is_of_row
from ka_cpu.llvm import memory
from ka_cpu.llvm.arithmetic import apply, fold_lanes, identity, reduce_each, reduce_lanes
from ka_cpu.llvm.bundles import transposed
from ka_cpu.llvm.conversions import cast
from ka_cpu.llvm.frame import VectorFrame
from ka_cpu.llvm.masks import Mask
from ka_cpu.llvm.memory import LaneAddresses
from ka_cpu.llvm.writer import POINTER, Reg, Writer, constant, spell
from ka_cpu.target import CpuTarget

_MAX_SHIFT = 8
_MAX_TOTALS = 16


def atomic(frame: VectorFrame, op: Op) -> Reg | None:
    """Gives the old value, if anything uses it."""
    w, kind, array, context = frame.w, op.attr, op.array, frame.context
    place = memory.locate(frame, op)
    if op.result in context.used or kind not in REDUCTIONS or array.type.is_half or array.type is BOOL:
        return memory.from_stored(w, array, _in_turn(frame, op, place))
    value = frame.vector(op.args[-1])
    accumulates = array in context.uses.accumulated
    is_scattered = place.spread or place.stride.number not in (0, 1)
    if place.spread and frame.lanes.is_mostly_unit(op):
        run = partial(_update_run, frame, array, kind, value=value, mask=frame.mask)
        memory.where_consecutive(frame, op, place, run, partial(_scatter, frame, array, kind, place, [value]))
    elif accumulates and (is_scattered or place.stride.number == 1):
        row = (array, place.row.text, (place.spread or place.stride).text)
        shifts = frame.queued.setdefault((*row, bool(place.spread) and is_of_row(op)), (place, {}))[1]
        shifts[place.offset] = apply(w, kind, (shifts[place.offset], value)) if place.offset in shifts else value
    elif is_scattered:
        _scatter(frame, array, kind, place, [value])
    elif place.stride.number == 1:
        _update_run(frame, array, kind, place.start(w), value, frame.mask)
    else:
        is_fixed = all(isinstance(index, Const | Param) for index in op.indices)
        is_gathered = accumulates and is_fixed and len(context.totals) < _MAX_TOTALS
        value = value if is_gathered else frame.vector(unwidened(op.args[-1]))
        value = w.select(frame.mask.flags, value, identity(kind, value.type, value.lanes))
        if is_gathered:
            key = (array, op.indices, frame.width)
            if key not in context.totals:
                context.totals[key] = op, w.variable(identity(kind, value.type, value.lanes))
            total = context.totals[key][1]
            w.store(apply(w, kind, (w.load(total, value.type, value.lanes), value)), total)
        elif accumulates and frame.width > 1 and not frame.width & (frame.width - 1):
            folded = fold_lanes(w, kind, value, context.target.vector_bytes // value.type.size)
            waiting = frame.shared.setdefault((array, value.type), [])
            waiting.append((place, folded))
            if len(waiting) == folded.lanes:
                update_shared(frame, array, frame.shared.pop((array, value.type)))
        else:
            total = reduce_lanes(w, kind, value)
            total = total if total.type is array.type else cast(w, context.target, total, array.type)
            _update_one(frame, array, kind, place.start(w), [total])
    return None


def update_shared(frame: VectorFrame, array: Memory, updates: list[tuple[LaneAddresses, Reg]]) -> None:
    """Apply updates in each of which all lanes have one element. They share their shuffles, and neighbours a store."""
    w, kind, rows = frame.w, frame.context.uses.accumulated[array], [place.row.text for place, _ in updates]
    updates.sort(key=lambda update: (rows.index(update[0].row.text), update[0].offset))
    totals = reduce_each(w, kind, [value for _, value in updates])
    if totals.type is not array.type:
        totals = cast(w, frame.context.target, totals, array.type)
    runs: list[tuple[LaneAddresses, list[int]]] = []
    for lane, (place, _) in enumerate(updates):
        start, lanes = runs[-1] if runs else (place, [])
        if lanes and (place.row.text, place.offset) == (start.row.text, start.offset + len(lanes)):
            lanes.append(lane)
        else:
            runs.append((place, [lane]))

    def locked() -> None:
        for place, lanes in runs:
            run = place._replace(stride=constant(1))
            _lock_each(frame, kind, run, w.shuffle(totals, lanes), Mask.full(w, len(lanes)))

    def unlocked() -> None:
        for place, lanes in runs:
            old = w.load(place.start(w), array.type, len(lanes))
            w.store(apply(w, kind, (old, w.shuffle(totals, lanes))), place.start(w))

    w.branch(frame.context.races(array), locked, unlocked, False)


def add_totals(frame: VectorFrame) -> None:
    """Atomics on a fixed element were gathered in a vector. This applies them, once for the whole call."""
    w = frame.w

    def add_total(op: Op, variable: Reg, lanes: int) -> None:
        total = reduce_lanes(w, op.attr, w.load(variable, op.array.type, lanes))
        # If no item came, the index was never checked.
        changed = w.compare("ne", _as_bits(w, total), _as_bits(w, identity(op.attr, total.type, 1)))
        w.branch(
            changed, lambda: [_update_one(frame, op.array, op.attr, memory.locate(frame, op).start(w), [total])][:0]
        )

    for (_, _, lanes), (op, variable) in frame.context.totals.items():
        add_total(op, variable, lanes)


def flush(frame: VectorFrame) -> None:
    """Apply a block's updates of arrays that are only accumulated into. Those a few elements apart go together.

    For consecutive lanes they are combined in registers, as a load that straddles a recent store stalls until that
    store reaches the cache. For scattered lanes, each lane updates its row, or a pair of neighbours, at once.
    """
    for (array, _, _, is_row), (place, shifts) in frame.queued.items():
        offsets, is_run = sorted(shifts), place.stride.number == 1
        while offsets:
            first = offsets[0]
            reach = min(_MAX_SHIFT, frame.width) if is_run else 1
            longest = min(MAX_RUN, frame.width & -frame.width, frame.context.target.vector_bytes // array.type.size)
            while is_row and reach + 1 < longest and {first + reach, first + reach + 1} <= shifts.keys():
                reach += 1
            near = {n - first: shifts[n] for n in offsets if n - first <= reach}
            offsets, moved = offsets[len(near) :], place._replace(offset=first)
            if is_run:
                _update_shifted(frame, array, moved.start(frame.w), near)
            else:
                scatter = _scatter_rows if len(near) > 2 else _scatter
                scatter(frame, array, frame.context.uses.accumulated[array], moved, list(near.values()))
    frame.queued.clear()
    for (array, _), updates in frame.shared.items():
        update_shared(frame, array, updates)
    frame.shared.clear()


def _update_shifted(frame: VectorFrame, array: Memory, start: Reg, shifts: dict[int, Reg]) -> None:
    w, width, mask, kind = frame.w, frame.width, frame.mask, frame.context.uses.accumulated[array]
    reach = max(shifts)
    if not reach:
        return _update_run(frame, array, kind, start, shifts[0], mask)
    neutral = identity(kind, array.type, width)
    values = {shift: w.select(mask.flags, value, neutral) for shift, value in shifts.items()}

    def part(first: int, lanes: int) -> None:
        total, bits = None, constant(0)
        for shift, value in values.items():
            sources = [first + lane - shift for lane in range(lanes)]
            if sources[0] < width and sources[-1] >= 0:
                moved = w.shuffle(value, [lane if 0 <= lane < width else width for lane in sources], neutral)
                total = apply(w, kind, (total, moved)) if total else moved
                bits = w.binary("or", bits, w.binary("lshr" if first else "shl", mask.bits, abs(sources[0])))
        assert total
        pointer = w.offset(start, first, array.type)
        if mask.is_full:
            return _update_run(frame, array, kind, pointer, total, Mask.full(w, lanes))
        bits = w.binary("and", bits, (1 << lanes) - 1)
        some = w.compare("ne", bits, 0) if first else constant(True, BOOL)
        on = Mask.full(w, 1) if lanes == 1 else Mask.from_bits(w, lanes, bits)
        w.branch(some, lambda: _update_run(frame, array, kind, pointer, total, on))

    part(0, width)
    part(width, reach)


def _update_run(frame: VectorFrame, array: Memory, kind: str, start: Reg, value: Reg, mask: Mask) -> None:
    w = frame.w

    def whole() -> None:
        w.store(apply(w, kind, (w.load(start, value.type, value.lanes), value)), start)

    def some() -> None:
        old = memory.load_some(frame, start, value.type, mask)
        memory.store_some(frame, start, apply(w, kind, (old, value)), mask)

    def unlocked() -> None:
        if frame.context.target.has_mask_registers and not mask.is_full:
            return some()
        w.branch(mask.all_on, whole, some)

    place = LaneAddresses(value.type, value.type, start, 0, constant(1))
    w.branch(frame.context.races(array), lambda: _lock_each(frame, kind, place, value, mask), unlocked, False)


def _scatter(frame: VectorFrame, array: Memory, kind: str, place: LaneAddresses, values: Sequence[Reg]) -> None:
    """Each lane updates one element or two neighbours, with its part of each of `values`."""
    w, count = frame.w, len(values)

    def locked() -> None:
        for shift, value in enumerate(values):
            _lock_each(frame, kind, place._replace(offset=place.offset + shift), value, frame.mask)

    def unlocked() -> None:
        if not frame.mask.is_full:
            w.store(constant(0, I64, 2), w.buffer(3))
        for lane, pointer in enumerate(memory.safe_pointers(frame, place)):
            own = w.shuffle(values[0], [lane, frame.width + lane][:count], values[-1])
            w.store(apply(w, kind, (w.load(pointer, place.type, count), own)), pointer)

    w.branch(frame.context.races(array), locked, unlocked, False)


def _scatter_rows(frame: VectorFrame, array: Memory, kind: str, place: LaneAddresses, values: Sequence[Reg]) -> None:
    """Likewise for a longer row. It is out of line, as a stencil has dozens. Idle lanes give the identity."""
    w, width, type, count, spread = frame.w, frame.width, place.type, len(values), place.spread
    size = min(width, frame.context.target.vector_bytes // type.size)
    assert spread

    def body(inner: Writer, start: Reg, offsets: Reg, races: Reg, bits: Reg, *columns: Reg) -> None:
        def locked(lane: Reg) -> None:
            row = inner.offset(start, inner.load(inner.offset(offsets, lane, spread.type), spread.type), type)
            for n, column in enumerate(columns):
                operand = inner.load(inner.offset(column, lane, type), type)
                _locked(inner, frame.context.target, kind, inner.offset(row, n, type), [operand])

        def unlocked() -> None:
            pointers = memory.spilled_pointers(inner, start, type, offsets, spread)
            for first in range(0, width, size):
                piece = [inner.load(inner.offset(column, first, type), type, size) for column in columns]
                for row, pointer in zip(transposed(inner, piece), pointers[first:]):
                    inner.store(apply(inner, kind, (inner.load(pointer, type, count), row)), pointer)

        inner.branch(races, lambda: inner.each_bit(bits, locked), unlocked, False)

    neutral, types = identity(kind, type, width), [POINTER, POINTER, BOOL, I64, *[POINTER] * count]
    given = [w.spill(w.select(frame.mask.flags, value, neutral), 4 + n) for n, value in enumerate(values)]
    helper = w.module.helper(f"rows.{kind}.{type}.{count}.{spread.type}.{width}", types, body)
    w.call(
        helper,
        [place.start(w), memory.spill_offsets(frame, spread), frame.context.races(array), frame.mask.bits, *given],
    )


def _lock_each(frame: VectorFrame, kind: str, place: LaneAddresses, value: Reg, mask: Mask) -> None:
    w, type = frame.w, value.type
    spread = place.spread.type if place.spread else None

    def body(inner: Writer, start: Reg, stride: Reg, offsets: Reg, values: Reg, bits: Reg) -> None:
        def one(lane: Reg) -> None:
            distance = inner.load(inner.offset(offsets, lane, spread), spread) if spread else inner.mul(lane, stride)
            operand = inner.load(inner.offset(values, lane, type), type)
            _locked(inner, frame.context.target, kind, inner.offset(start, distance, type), [operand])

        inner.each_bit(bits, one)

    helper = w.module.helper(f"atomic.{kind}.{type}.{spread}", [POINTER, I64, POINTER, POINTER, I64], body)
    offsets = w.spill(place.spread, 1) if place.spread else w.buffer(1)
    w.call(helper, [place.start(w), place.stride, offsets, w.spill(value, 0), mask.bits])


def _in_turn(frame: VectorFrame, op: Op, place: LaneAddresses) -> Reg:
    w, type = frame.w, place.type
    operands = [memory.to_stored(w, frame.vector(operand)) for operand in op.operands]
    if frame.width == 1:
        return _update_one(frame, op.array, op.attr, place.start(w), operands)
    if op.attr == "add" and type.is_integer and place.stride.number == 0 and not place.spread:
        return _claim_together(frame, op.array, place.start(w), operands[0])
    buffers = [w.spill(operand, number) for number, operand in enumerate(operands)]

    def one(lane: Reg) -> None:
        slots = [w.offset(buffer, lane, type) for buffer in buffers]
        old = _update_one(frame, op.array, op.attr, place.of_lane(w, lane), [w.load(slot, type) for slot in slots])
        w.store(old, slots[0])

    w.each_bit(frame.mask.bits, one)
    return w.load(buffers[0], type, frame.width)


def _claim_together(frame: VectorFrame, array: Memory, counter: Reg, amounts: Reg) -> Reg:
    """One atomic for all lanes, which then share out what it reserved."""
    w, width = frame.w, frame.width
    amounts = w.select(frame.mask.flags, amounts, 0)
    sums = running_sum(w, amounts)
    old = _update_one(frame, array, "add", counter, [w.extract(sums, width - 1)])
    return w.add(w.splat(old, width), w.sub(sums, amounts))


def running_sum(w: Writer, vector: Reg) -> Reg:
    lanes, shift = vector.lanes, 1
    while shift < lanes:
        order = [lane - shift if lane >= shift else lanes for lane in range(lanes)]
        vector = apply(w, "add", (vector, w.shuffle(vector, order, identity("add", vector.type, lanes))))
        shift *= 2
    return vector


def _update_one(frame: VectorFrame, array: Memory, kind: str, pointer: Reg, operands: Sequence[Reg]) -> Reg:
    w, target = frame.w, frame.context.target

    def unlocked() -> list[Reg]:
        old = w.load(pointer, operands[0].type)
        w.store(_combined(w, target, kind, old, operands), pointer)
        return [old]

    return w.branch(frame.context.races(array), lambda: [_locked(w, target, kind, pointer, operands)], unlocked, False)[
        0
    ]


def _as_bits(w: Writer, value: Reg) -> Reg:
    return w.convert("bitcast", value, Type(f"uint{value.type.bits}"))


def _combined(w: Writer, target: CpuTarget, kind: str, old: Reg, operands: Sequence[Reg]) -> Reg:
    if kind == "exchange":
        return operands[0]
    if kind == "cas":
        return w.select(w.compare("eq", _as_bits(w, old), _as_bits(w, operands[0])), operands[1], old)
    if old.type.is_half:
        return cast(w, target, apply(w, kind, [cast(w, target, x, F32) for x in (old, operands[0])]), old.type)
    return apply(w, kind, (old, operands[0]))


def _swap(w: Writer, pointer: Reg, expected: Reg, value: Reg) -> Reg:
    """Compare bits and swap. Gives the bits that were there."""
    expected, value = _as_bits(w, expected), _as_bits(w, value)
    pair = w.effect(value.type, 1, f"cmpxchg {pointer}, {expected}, {value} seq_cst seq_cst")
    return w.effect(value.type, 1, f"extractvalue {{{spell(value.type)}, i1}} {pair.text}, 0")


def _locked(w: Writer, target: CpuTarget, kind: str, pointer: Reg, operands: Sequence[Reg]) -> Reg:
    type = operands[0].type
    if kind == "cas":
        return w.convert("bitcast", _swap(w, pointer, *operands), type)
    if kind == "exchange" or not type.is_float:
        opcode = "xchg" if kind == "exchange" else "u" + kind if kind in ("min", "max") and type.kind == "u" else kind
        return w.effect(type, 1, f"atomicrmw {opcode} {pointer}, {operands[0]} seq_cst")

    def attempt(old: Reg) -> list[Reg]:
        found = _swap(w, pointer, old, _combined(w, target, kind, old, operands))
        return [w.compare("ne", found, _as_bits(w, old)), w.convert("bitcast", found, type)]

    first = w.effect(type, 1, f"load atomic {spell(type)}, {pointer} monotonic, align {type.size}")
    return w.loop([first], attempt)[0]

"""Loads and stores. A lane that is off never touches an address of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ka.ir import BOOL, I32, I64, U8, Const, Memory, Op, Scope, Type
from ka_cpu.analysis.lanes import UNIFORM
from ka_cpu.llvm.frame import VectorFrame
from ka_cpu.llvm.masks import Mask
from ka_cpu.llvm.writer import NONTEMPORAL, POINTER, Reg, Writer, constant, mangle, spell

_STREAM_ALIGNMENT = 16  # all that NumPy promises


class LaneAddresses(NamedTuple):
    """Lane `n` is `offset + n * stride + spread[n]` units from `row`."""

    type: Type
    unit: Type  # the same, unless the array is not aligned. Then no stride but 0 is a constant.
    row: Reg
    offset: int
    stride: Reg
    spread: Reg | None = None

    def start(self, w: Writer) -> Reg:
        return w.offset(self.row, self.offset, self.unit)

    def of_lane(self, w: Writer, lane: Reg) -> Reg:
        distance = w.extract(self.spread, lane) if self.spread else w.mul(lane, self.stride)
        return w.offset(self.start(w), distance, self.unit)


def stored_type(memory: Memory) -> Type:
    return U8 if memory.type is BOOL else memory.type


def to_stored(w: Writer, value: Reg) -> Reg:
    return w.convert("zext", value, U8) if value.type is BOOL else value


def from_stored(w: Writer, memory: Memory, value: Reg) -> Reg:
    return w.compare("ne", value, 0) if memory.type is BOOL else value


def locate(frame: VectorFrame, op: Op) -> LaneAddresses:
    """A place with a `spread` has no stride. Private arrays are laid out [vector][element][lane]."""
    w, lanes, memory = frame.w, frame.lanes, op.array
    is_private = memory.scope is Scope.PRIVATE
    scale = frame.width if is_private else 1
    scalars = [w.mul(frame.slot, memory.size)] if is_private else []
    offset, stride = 0, constant(int(is_private and frame.width > 1))
    spreads = []
    for index, step in zip(op.indices, memory.strides):
        if isinstance(step, Const):
            form = lanes.forms[index]
            offset += form.constant * step.value * scale
            parts = [(term, constant(factor * step.value * scale)) for term, factor in form.terms.items()]
        else:
            parts = [(index, frame.get(step))]
        for term, factor in parts:
            if lanes.is_varying(term):
                spreads.append(w.mul(frame.get(term), w.splat(factor, frame.width)))
            else:
                scalars += [w.mul(part, factor) for part in frame.addends(term)]
                stride = w.add(stride, w.mul(frame.stride(term), factor))
    type, row = stored_type(memory), frame.context.address(memory)
    unit = type if memory.stride_bytes == type.size else U8
    for part in sorted(scalars, key=lambda reg: reg.depth):
        if part.number is None:
            row = w.offset(row, part, unit)
        else:
            offset += part.number
    if not spreads:
        if not is_private and lanes.access_stride(op) == UNIFORM:  # the strides of its terms may cancel
            stride = constant(0)
        return LaneAddresses(type, unit, row, I64.wrap(offset), stride)
    if stride.number != 0:
        spreads.append(frame.ramp(stride))
    spread = spreads[0]
    for other in spreads[1:]:
        spread = w.add(spread, other)
    return LaneAddresses(type, unit, row, I64.wrap(offset), constant(0), spread.narrow or spread)


def load(frame: VectorFrame, op: Op) -> Reg:
    w, place, width, mask = frame.w, locate(frame, op), frame.width, frame.mask
    step = place.stride.number
    if place.spread:
        value = where_consecutive(
            frame, op, place, lambda start: [load_run(frame, start, place.type, mask)], lambda: [gather(frame, place)]
        )[0]
    elif step == 0:
        value = w.load(place.start(w), place.type)
        value = w.splat(value, width) if frame.lanes.is_varying(op.result) else value
    elif step == 1 and (since := _unchanged_since(frame, op.array, place)):
        start = place.start(w)
        value = w.pure(
            place.type, width, f"load {spell(place.type, width)}, {start}, align 1 ; {since.text}", start, since
        )
    elif step == 1:
        owned = op.array.scope is Scope.PRIVATE
        value = load_run(frame, place.start(w), place.type, Mask.full(w, width) if owned else mask)
    elif step is not None and abs(step) <= 4 and mask.is_full:
        span = abs(step) * (width - 1)
        first = span if step < 0 else 0
        run = w.load(w.offset(place.start(w), -first, place.type), place.type, span + 1)
        value = w.shuffle(run, [first + lane * step for lane in range(width)])
    else:
        value = gather(frame, place)
    return from_stored(w, op.array, value)


def _unchanged_since(frame: VectorFrame, memory: Memory, place: LaneAddresses) -> Reg | None:
    """For a fixed part of a tile that no item is writing: the point from which it can stay in registers."""
    since = frame.context.unchanged.get(memory)
    is_fixed = since and place.row.text == frame.context.address(memory).text
    return since if is_fixed and 0 <= place.offset <= memory.size - frame.width else None


def store(frame: VectorFrame, op: Op) -> None:
    w, place, mask = frame.w, locate(frame, op), frame.mask
    if place.stride.number == 0 and not place.spread:
        (source,) = op.operands
        one = frame.get(source) if frame.lanes.is_uniform(source) else frame.lane(source, mask.last)
        return w.store(to_stored(w, one), place.start(w))
    value = to_stored(w, frame.vector(op.args[-1]))
    if place.spread:
        where_consecutive(
            frame, op, place, lambda start: store_run(frame, start, value, mask), lambda: _scatter(frame, place, value)
        )
    elif place.stride.number != 1:
        _scatter(frame, place, value)
    elif op.array.scope is Scope.PRIVATE and not mask.is_full:
        w.store(w.select(mask.flags, value, w.load(place.start(w), place.type, frame.width)), place.start(w))
    elif frame.context.may_stream and op.array in frame.context.uses.write_only:
        start = place.start(w)
        w.branch(
            mask.all_on, lambda: _stream(frame, op.array, value, start), lambda: store_some(frame, start, value, mask)
        )
    else:
        store_run(frame, place.start(w), value, mask)


def _stream(frame: VectorFrame, array: Memory, value: Reg, start: Reg) -> None:
    """A store that skips the cache, so that the old contents need not be fetched."""
    w = frame.w
    if value.lanes * value.type.size % _STREAM_ALIGNMENT:
        return w.store(value, start)
    frame.context.streamed[array] = None
    is_aligned = w.compare("eq", w.binary("and", w.convert("ptrtoint", start, I64), _STREAM_ALIGNMENT - 1), 0)
    w.branch(
        w.both(frame.context.streams(), is_aligned),
        lambda: w.line(f"store {value}, {start}, align {_STREAM_ALIGNMENT}{NONTEMPORAL}"),
        lambda: w.store(value, start),
    )


def where_consecutive(
    frame: VectorFrame,
    op: Op,
    place: LaneAddresses,
    consecutive: Callable[[Reg], Sequence[Reg] | None],
    otherwise: Callable[[], Sequence[Reg] | None],
) -> Sequence[Reg]:
    w, spread = frame.w, place.spread
    assert spread
    if not frame.lanes.is_mostly_unit(op) or op.array.scope is Scope.PRIVATE or spread.type is not I64:
        return otherwise() or ()
    origins = w.sub(spread, frame.ramp(constant(1)))
    origin = w.extract(origins, frame.mask.first)
    jumps = frame.mask.any_of(w.compare("ne", origins, w.splat(origin, frame.width)))
    return w.branch(jumps, otherwise, lambda: consecutive(w.offset(place.start(w), origin, place.type)))


def _masked_intrinsic(name: str, value: Reg, pointer: Reg) -> str:
    return f"llvm.masked.{name}.{mangle(value.type, value.lanes)}.{mangle(POINTER, pointer.lanes)}"


def masked_load(w: Writer, start: Reg, type: Type, flags: Reg, name: str = "load") -> Reg:
    zero = constant(0, type, flags.lanes)
    loaded: Reg = w.call(_masked_intrinsic(name, zero, start), [start, constant(1, I32), flags, zero], zero)
    return loaded


def masked_store(w: Writer, start: Reg, value: Reg, flags: Reg, name: str = "store") -> None:
    w.call(_masked_intrinsic(name, value, start), [value, start, constant(1, I32), flags])


def _has_masked_moves(frame: VectorFrame, type: Type) -> bool:
    target = frame.context.target
    return target.has_mask_registers or (target.has_masked_moves and type.size >= 4)


def _copy_lanes(w: Writer, to: Reg, source: Reg, type: Type, mask: Mask) -> None:
    """Out of line, since LLVM would spell out a branch for each lane."""

    def body(inner: Writer, to: Reg, source: Reg, bits: Reg) -> None:
        inner.each_bit(
            bits,
            lambda lane: inner.store(inner.load(inner.offset(source, lane, type), type), inner.offset(to, lane, type)),
        )

    w.call(w.module.helper(f"copy.{mangle(type)}", [POINTER, POINTER, I64], body), [to, source, mask.bits])


def load_some(frame: VectorFrame, start: Reg, type: Type, mask: Mask) -> Reg:
    w = frame.w
    if _has_masked_moves(frame, type):
        return masked_load(w, start, type, mask.flags)
    _copy_lanes(w, w.spill(constant(0, type, mask.lanes), 0), start, type, mask)
    return w.load(w.buffer(0), type, mask.lanes)


def store_some(frame: VectorFrame, start: Reg, value: Reg, mask: Mask) -> None:
    if _has_masked_moves(frame, value.type):
        masked_store(frame.w, start, value, mask.flags)
    else:
        _copy_lanes(frame.w, start, frame.w.spill(value, 0), value.type, mask)


def load_run(frame: VectorFrame, start: Reg, type: Type, mask: Mask) -> Reg:
    w = frame.w
    if not mask.is_full and _has_masked_moves(frame, type):
        return load_some(frame, start, type, mask)
    return w.branch(
        mask.all_on, lambda: [w.load(start, type, mask.lanes)], lambda: [load_some(frame, start, type, mask)], True
    )[0]


def store_run(frame: VectorFrame, start: Reg, value: Reg, mask: Mask) -> None:
    """Without mask registers a masked store is slow, so full vectors avoid it."""
    w = frame.w
    if frame.context.target.has_mask_registers and not mask.is_full:
        return store_some(frame, start, value, mask)
    w.branch(mask.all_on, lambda: w.store(value, start), lambda: store_some(frame, start, value, mask))


def pointers(frame: VectorFrame, place: LaneAddresses) -> Reg:
    return frame.w.offset(place.start(frame.w), place.spread or frame.ramp(place.stride), place.unit)


def spill_offsets(frame: VectorFrame, spread: Reg) -> Reg:
    """Loading a lane's offset takes fewer micro-ops than extracting it. Idle lanes repeat an active one's."""
    w, mask = frame.w, frame.mask
    if not mask.is_full:
        spread = w.select(mask.flags, spread, w.splat(w.extract(spread, mask.first), frame.width))
    w.line(f"store volatile {spread}, {w.buffer(2)}, align 64")
    return w.buffer(2)


def spilled_pointers(w: Writer, start: Reg, unit: Type, offsets: Reg, like: Reg) -> list[Reg]:
    loaded = [w.load(w.offset(offsets, n, like.type), like.type) for n in range(like.lanes)]
    return [w.offset(start, offset, unit) for offset in loaded]


def active_pointers(frame: VectorFrame, place: LaneAddresses) -> list[Reg]:
    """One for each lane. Without a `spread`, none may be idle."""
    if not place.spread:
        return [place.of_lane(frame.w, constant(lane)) for lane in range(frame.width)]
    return spilled_pointers(frame.w, place.start(frame.w), place.unit, spill_offsets(frame, place.spread), place.spread)


def safe_pointers(frame: VectorFrame, place: LaneAddresses) -> list[Reg]:
    """One for each lane. Those of idle lanes point at the stack, so that no lane needs a branch."""
    w, mask = frame.w, frame.mask
    if mask.is_full:
        return active_pointers(frame, place)
    chosen = w.select(mask.flags, pointers(frame, place), w.splat(w.buffer(3), frame.width))
    return [w.extract(chosen, lane) for lane in range(frame.width)]


def gather(frame: VectorFrame, place: LaneAddresses) -> Reg:
    w = frame.w
    if frame.context.target.has_mask_registers and place.type.size >= 4 and (place.spread or not frame.mask.is_full):
        return masked_load(w, pointers(frame, place), place.type, frame.mask.flags, "gather")
    if not frame.mask.is_full:
        w.store(constant(0), w.buffer(3))
    return w.pack([w.load(pointer, place.type) for pointer in safe_pointers(frame, place)])


def _scatter(frame: VectorFrame, place: LaneAddresses, value: Reg) -> None:
    w = frame.w
    if frame.context.target.has_mask_registers and place.type.size >= 4 and not frame.mask.is_full:
        return masked_store(w, pointers(frame, place), value, frame.mask.flags, "scatter")
    for lane, pointer in enumerate(safe_pointers(frame, place)):
        w.store(w.extract(value, lane), pointer)

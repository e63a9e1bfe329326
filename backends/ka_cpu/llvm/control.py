"""Blocks, branches and loops. Where all lanes go the same way they are scalar; elsewhere they are masked."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ka.ir import BOOL, I64, Block, Const, Op
from ka.ir.hints import USUALLY
from ka.ir.ops import LOOPS, PURE
from ka_cpu.analysis.lanes import Lanes
from ka_cpu.analysis.row_loops import trips_as_lanes
from ka_cpu.llvm import atomics, bundles, reporting
from ka_cpu.llvm.arithmetic import identity, reduce_lanes
from ka_cpu.llvm.frame import VectorFrame
from ka_cpu.llvm.masks import Mask
from ka_cpu.llvm.writer import MAX_LANES, Reg, constant

_SPECULATED = frozenset(
    "add sub mul mul_zero neg abs min max and or xor not shl shr eq ne lt le fma copysign select cast bitcast bounds "
    "position local_id group_id in_range".split()
)
_MAX_SPECULATED = 16
_UNPOLLED_TRIPS = 1 << 16  # of an innermost `for`, between two looks for a fault or Ctrl-C

Handler = Callable[[VectorFrame, Op], Sequence[Reg] | Reg | None]


def run(frame: VectorFrame, block: Block) -> None:
    values, handlers = frame.values, frame.context.handlers
    for op in block.ops:
        if op.name in PURE or op.name == "assume_uniform":
            if not frame.is_lazy(op):
                values[op.results[0]] = frame.compute(op)
        elif results := handlers[op.name](frame, op):
            values.update(zip(op.results, [results] if isinstance(results, Reg) else results))
    atomics.flush(frame)


def _arm(frame: VectorFrame, op: Op, block: Block) -> list[Reg]:
    run(frame, block)
    return [frame.held_like(value, result) for value, result in zip(block.yields, op.results)]


def _is_trivial(block: Block) -> bool:
    return len(block.ops) <= _MAX_SPECULATED and all(op.name in _SPECULATED for op in block.ops)


def _if(frame: VectorFrame, op: Op) -> list[Reg]:
    w, (then, otherwise), is_usual = frame.w, op.blocks, op.attr == USUALLY
    condition = reporting.surely_holds(frame, op.args[0]) if is_usual else frame.get(op.args[0])
    # A vector of flags that crosses a branch is packed and unpacked again on most targets.
    has_flags = any(result.type is BOOL and frame.lanes.is_varying(result) for result in op.results)
    if condition.lanes == 1 and not (has_flags and _is_trivial(then) and _is_trivial(otherwise)):
        return w.branch(
            condition,
            lambda: _arm(frame.under(frame.mask), op, then),
            lambda: _arm(frame.under(frame.mask), op, otherwise),
            likely=is_usual or None,
        )

    def masked(block: Block, flags: Reg) -> list[Reg]:
        if _is_trivial(block):
            return _arm(frame.under(frame.mask), op, block)
        mask = frame.mask.within(flags)
        idle = [constant(0, result.type, frame.width) for result in op.results]
        return w.branch(w.any(mask.flags), lambda: _arm(frame.under(mask), op, block), lambda: idle)

    first, second = masked(then, condition), masked(otherwise, w.invert(condition))
    return [w.select(condition, a, b) for a, b in zip(first, second)]


def _polls_each_trip(op: Op) -> bool:
    return op.name == "loop" or not LOOPS.isdisjoint(op.blocks[0].op_names())


def _polls_between_strips(op: Op) -> bool:
    """Whether an innermost `for` could run for hours. One that walks along an array ends when that does."""
    if _polls_each_trip(op) or (isinstance(op.args[0], Const) and op.args[0].value <= _UNPOLLED_TRIPS):
        return False
    (body,) = op.blocks
    own = {*body.params, *(result for inner in body.ops for result in inner.results)}
    walkers = {body.params[0]}
    for inner in body.ops:
        varying = [arg for arg in inner.args if arg in own]
        if inner.name in ("add", "sub") and len(varying) == 1 and varying[0] in walkers:
            walkers.add(inner.results[0])
        elif inner.memory and not walkers.isdisjoint(inner.indices):
            return False
    return True


def _strip_end(frame: VectorFrame, start: Reg, limit: Reg) -> Reg:
    return frame.w.intrinsic("smin", limit, frame.w.add(start, _UNPOLLED_TRIPS))


class _LoopWriter:
    """A `for` is a `loop` that carries its counter first, and is skipped if its count is not positive."""

    def __init__(self, frame: VectorFrame, op: Op) -> None:
        self.frame, self.op = frame, op
        (self.body,) = op.blocks
        self.counted = op.name == "for"
        self.carried = self.body.params[self.counted :]
        self.initial = [constant(0)] * self.counted
        self.initial += [frame.held_like(value, param) for value, param in zip(op.args[self.counted :], self.carried)]

    def trip(self, mask: Mask, state: Sequence[Reg], limit: Reg | None) -> list[Reg]:
        """Gives whether to go again, and the next state. A `for` stops at `limit`."""
        frame, body, w = self.frame.under(mask), self.body, self.frame.w
        frame.values.update(zip(body.params, state))
        if _polls_each_trip(self.op):
            reporting.poll(frame)
        run(frame, body)
        last = [frame.held_like(value, param) for value, param in zip(body.yields[not self.counted :], self.carried)]
        if limit is None:
            return [frame.get(body.yields[0]), *last]
        following = w.binary("add nsw", state[0], 1)
        return [w.compare("slt", following, limit), following, *last]

    def together(self) -> list[Reg]:
        w, mask = self.frame.w, self.frame.mask
        limit = self.frame.get(self.op.args[0]) if self.counted else None
        runs = w.compare("sgt", limit, 0) if limit else constant(True, BOOL)

        def strip(*state: Reg) -> list[Reg]:
            assert limit
            end = _strip_end(self.frame, state[0], limit)
            last = w.loop(state, lambda *state: self.trip(mask, state, end))
            again = w.compare("slt", end, limit)
            w.branch(again, lambda: reporting.poll(self.frame))
            return [again, *last]

        def trips() -> list[Reg]:
            if _polls_between_strips(self.op):
                return w.loop(self.initial, strip)
            return w.loop(self.initial, lambda *state: self.trip(mask, state, limit))

        return w.branch(runs, trips, lambda: self.initial)[self.counted :]

    def _until_one_leaves(self, mask: Mask, state: Sequence[Reg], counts: Reg | None) -> list[Reg]:
        """Gives the bits of the lanes that go on, and the state."""
        w = self.frame.w
        if counts:
            limit = reduce_lanes(w, "min", w.select(mask.flags, counts, identity("min", counts.type, counts.lanes)))
            if _polls_between_strips(self.op):
                reporting.poll(self.frame)
                limit = w.convert("trunc", _strip_end(self.frame, state[0], w.convert("sext", limit, I64)), limit.type)
            last = w.loop(state, lambda *state: self.trip(mask, state, w.convert("sext", limit, I64)))
            return [w.binary("and", w.bits(w.compare("sgt", counts, w.splat(limit, counts.lanes))), mask.bits), *last]

        def trip(_: Reg, *state: Reg) -> list[Reg]:
            again, *last = self.trip(mask, state, None)
            staying = w.binary("and", w.bits(again), mask.bits)
            return [w.compare("eq", staying, mask.bits), staying, *last]

        return w.loop([constant(0), *state], trip)

    def apart(self) -> list[Reg]:
        """The mask is fixed in an inner loop, so results are blended only when a lane leaves."""
        frame, w, size = self.frame, self.frame.w, len(self.initial)
        kept = [n for n, result in enumerate(self.op.results) if result in frame.context.used]
        counts = frame.vector(self.op.args[0]) if self.counted else None
        counts = counts and (counts.narrow or counts)

        def stretch(bits: Reg, *state: Reg) -> list[Reg]:
            mask = Mask.from_bits(w, frame.width, bits)
            staying, *last = self._until_one_leaves(mask, state[:size], counts)
            frame.values.update(zip(self.body.params, last))
            results = [w.select(mask.flags, frame.vector(self.carried[n]), old) for n, old in zip(kept, state[size:])]
            return [w.compare("ne", staying, 0), staying, *last, *results]

        before = [frame.vector(self.op.args[self.counted + n]) for n in kept]
        entering = frame.mask.within(w.compare("sgt", counts, 0)) if counts else frame.mask
        runs = w.any(entering.flags) if counts else constant(True, BOOL)
        after = w.branch(
            runs, lambda: w.loop([entering.bits, *self.initial, *before], stretch)[1 + size :], lambda: before
        )
        frame.values.update(zip([self.op.results[n] for n in kept], after))
        return []


def _in_vectors(frame: VectorFrame, op: Op, lanes: Lanes) -> list[Reg]:
    """Whole vectors of trips, then the rest one by one."""
    w, context, (body,) = frame.w, frame.context, op.blocks
    size = max(inner.array.type.size for inner in body.walk() if inner.memory)
    width = min(2 * context.target.vector_bytes // size, MAX_LANES)

    def trips(start: Reg, stop: Reg, lanes: Lanes, step: int) -> None:
        def trip(first: Reg) -> None:
            context.values[body.params[0]] = first
            run(frame.under(Mask.full(w, step)), body)

        context.lanes = lanes
        w.count(start, stop, trip, step)
        for inner in body.walk():  # the other form may compute these where they are wanted
            for result in inner.results:
                context.values.pop(result, None)

    count = w.intrinsic("smax", frame.get(op.args[0]), constant(0))
    whole = w.binary("and", count, -width)

    def strip(start: Reg) -> None:
        reporting.poll(frame)
        trips(start, _strip_end(frame, start, whole), lanes, width)

    if _polls_between_strips(op):
        w.count(constant(0), whole, strip, _UNPOLLED_TRIPS)
    else:
        trips(constant(0), whole, lanes, width)
    trips(whole, count, frame.lanes, 1)
    return []


def _loop(frame: VectorFrame, op: Op) -> list[Reg]:
    if frame.lanes.is_single and (lanes := trips_as_lanes(frame.context.kernel, op, frame.lanes)):
        return _in_vectors(frame, op, lanes)
    loop = _LoopWriter(frame, op)
    return loop.apart() if frame.lanes.diverges(op) else loop.together()


def _fence(frame: VectorFrame, op: Op) -> None:
    frame.w.line("fence seq_cst")


HANDLERS: dict[str, Handler] = {
    "load": bundles.load,
    "store": bundles.store,
    "atomic": atomics.atomic,
    "fence": _fence,
    "check": reporting.check,
    "print": reporting.print_,
    "if": _if,
    "for": _loop,
    "loop": _loop,
}

"""Loads and stores of short rows and records, by whole vectors and shuffles.

A load stays between the first and the last element that its lanes want, and a store touches only theirs.
"""

from __future__ import annotations

from collections.abc import Sequence

from ka.ir import BOOL, Op
from ka_cpu.analysis.interleaving import MAX_RUN, Bundle
from ka_cpu.llvm import memory
from ka_cpu.llvm.frame import VectorFrame
from ka_cpu.llvm.writer import POINTER, Reg, Writer, table

_MAX_IN_LINE = 48  # accesses. With more, rows that data chose are loaded by a call, which compiles far faster.


def _bundle_of(frame: VectorFrame, op: Op) -> Bundle | None:
    width = frame.width
    if frame.mask.is_prefix and frame.context.has_full_vectors:  # too rare to repay its code
        return None
    return frame.context.bundles.get(op) if width > 1 and not width & (width - 1) else None


def load(frame: VectorFrame, op: Op) -> Reg:
    bundle = _bundle_of(frame, op)
    if bundle is None:
        return memory.load(frame, op)
    if op is bundle.first:
        frame.values.update(zip([each.result for each in bundle.cells], _BundleWriter(frame, bundle).write()))
    return frame.values[op.result]


def store(frame: VectorFrame, op: Op) -> None:
    bundle = _bundle_of(frame, op)
    if bundle is None:
        memory.store(frame, op)
    elif op is next(reversed(bundle.cells)):
        _BundleWriter(frame, bundle).write()


def _picked(w: Writer, sources: Sequence[Reg], picks: Sequence[tuple[int, int] | None]) -> Reg:
    """Each lane from a source's lane, or from anywhere. Shuffles of two vectors are what processors have."""
    size = len(picks)
    first, *others = dict.fromkeys(pick[0] for pick in picks if pick)
    result, order = sources[first], [pick[1] if pick and pick[0] == first else n for n, pick in enumerate(picks)]
    for other in others:
        order = [size + pick[1] if pick and pick[0] == other else old for old, pick in zip(order, picks)]
        result, order = w.shuffle(result, order, sources[other]), list(range(size))
    return w.shuffle(result, order)


def _joined(w: Writer, parts: Sequence[Reg]) -> Reg:
    while len(parts) > 1:
        parts = [w.shuffle(a, range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]


def transposed(w: Writer, columns: Sequence[Reg]) -> list[Reg]:
    """A short vector for each lane, of its part of each of these."""
    size, count, rows = columns[0].lanes, len(columns), []
    padded = 2 if count == 2 else 4
    cells = [divmod(at, padded) for at in range(size)]
    for first in range(0, size, size // padded):
        block = _picked(w, columns, [(column, first + n) if column < count else None for n, column in cells])
        rows += [w.shuffle(block, range(at, at + count)) for at in range(0, size, padded)]
    return rows


class _BundleWriter:
    """It works on one of the processor's vectors at a time. Each method gives what it loaded, in the ops' order."""

    def __init__(self, frame: VectorFrame, bundle: Bundle) -> None:
        self.frame, self.w, self.bundle = frame, frame.w, bundle
        self.type, self.is_load = bundle.first.array.type, bundle.first.name == "load"
        self.size = min(frame.width, frame.context.target.vector_bytes // self.type.size)
        self.pieces = range(0, frame.width, self.size)

    def write(self) -> list[Reg]:
        frame, w, bundle = self.frame, self.w, self.bundle

        def with_all_lanes() -> list[Reg]:
            if not bundle.is_dense(frame.context.target):
                return self._by_rows()
            holds = w.all_of([w.compare("eq", frame.get(step), usual) for step, usual in bundle.usual.items()])
            return w.branch(holds, self._dense, self._by_rows)

        if memory.locate(frame, bundle.first).spread:
            return self._by_rows()
        return w.branch(frame.mask.all_on, with_all_lanes, lambda: self._one_by_one(list(bundle.cells)))

    def _one_by_one(self, ops: Sequence[Op]) -> list[Reg]:
        if self.is_load:
            return [self.w.splat(memory.load(self.frame, op), self.frame.width) for op in ops]
        for op in ops:
            memory.store(self.frame, op)
        return []

    def _stored(self, ops: Sequence[Op], piece: int) -> list[Reg]:
        return [self.w.shuffle(self.frame.vector(op.args[-1]), range(piece, piece + self.size)) for op in ops]

    def _dense(self) -> list[Reg]:
        w, size, period, offsets = self.w, self.size, self.bundle.period, self.bundle.offsets()
        assert period
        lowest = min(offsets, key=offsets.__getitem__)
        columns = [offset - offsets[lowest] for offset in offsets.values()]
        origin, span = memory.locate(self.frame, lowest).start(w), (size - 1) * period + max(columns) + 1
        starts = [min(start, span - size) for start in range(0, span, size)]
        loaded = []
        for piece in self.pieces:
            pointers = [w.offset(origin, piece * period + start, self.type) for start in starts]
            if self.is_load:
                blocks = [w.load(pointer, self.type, size) for pointer in pointers]
                places = [[lane * period + column for lane in range(size)] for column in columns]
                picks = [[(at // size, at - starts[at // size]) for at in row] for row in places]
                loaded.append([_picked(w, blocks, each) for each in picks])
                continue
            values, owners = self._stored(list(offsets), piece), {column: n for n, column in enumerate(columns)}
            for start, pointer in zip(starts, pointers):
                cells = [divmod(at, period) for at in range(start, start + size)]
                wanted = [(owners[column], lane) if column in owners else None for lane, column in cells]
                if all(wanted):
                    w.store(_picked(w, values, wanted), pointer)
                elif any(wanted):
                    memory.masked_store(w, pointer, _picked(w, values, wanted), table(list(map(bool, wanted)), BOOL))
        return [_joined(w, parts) for parts in zip(*loaded)]

    def _by_rows(self) -> list[Reg]:
        loaded: dict[Op, Reg] = {}
        for run in self.bundle.runs(self.size):
            loaded.update(zip(run, self._run(run) if len(run) > 1 else self._one_by_one(run)))
        return [loaded[op] for op in self.bundle.cells if self.is_load]

    def _run(self, ops: Sequence[Op]) -> list[Reg]:
        """One short move for each lane, and a transposition."""
        w, place = self.w, memory.locate(self.frame, ops[0])
        if place.spread and len(self.frame.context.bundles) > _MAX_IN_LINE:
            if len(ops) < MAX_RUN and self.frame.context.target.has_mask_registers:  # whose gathers beat the call
                return self._one_by_one(ops)
            return self._loaded_out_of_line(place, place.spread, len(ops))
        pointers = memory.active_pointers(self.frame, place)
        if self.is_load:
            return self._columns(w, pointers, len(ops))
        for piece in self.pieces:
            for row, pointer in zip(transposed(w, self._stored(ops, piece)), pointers[piece:]):
                w.store(row, pointer)
        return []

    def _columns(self, w: Writer, pointers: Sequence[Reg], count: int) -> list[Reg]:
        size, padded, loaded = self.size, 2 if count == 2 else 4, []
        share = size // padded  # the lanes whose rows fill a vector
        for piece in self.pieces:
            rows = [w.shuffle(w.load(at, self.type, count), range(padded)) for at in pointers[piece : piece + size]]
            blocks = [_joined(w, rows[first : first + share]) for first in range(0, size, share)]
            picks = [[divmod(lane * padded + column, size) for lane in range(size)] for column in range(count)]
            loaded.append([_picked(w, blocks, each) for each in picks])
        return [_joined(w, parts) for parts in zip(*loaded)]

    def _loaded_out_of_line(self, place: memory.LaneAddresses, spread: Reg, count: int) -> list[Reg]:
        w, type, buffers = self.w, self.type, [self.w.buffer(4 + n) for n in range(count)]

        def body(inner: Writer, start: Reg, offsets: Reg, *targets: Reg) -> None:
            pointers = memory.spilled_pointers(inner, start, type, offsets, spread)
            for column, target in zip(self._columns(inner, pointers, count), targets):
                inner.store(column, target)

        helper = w.module.helper(f"columns.{type}.{count}.{spread.type}.{spread.lanes}", [POINTER] * (2 + count), body)
        w.call(helper, [place.start(w), memory.spill_offsets(self.frame, spread), *buffers])
        return [w.load(buffer, type, spread.lanes) for buffer in buffers]

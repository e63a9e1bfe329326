"""The loops over groups, rows and vectors that surround a kernel's body."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ka.ir import I32, I64, Block, Const, Op, Param, Scope
from ka.ir.ops import IDS, LOOPS
from ka_cpu.analysis.lanes import UNIT, Lanes
from ka_cpu.llvm import atomics, control, local_arrays, memory
from ka_cpu.llvm.context import FunctionContext
from ka_cpu.llvm.frame import VectorFrame
from ka_cpu.llvm.masks import Mask
from ka_cpu.llvm.writer import Reg, constant
from ka_cpu.passes.interior import InteriorLimit
from ka_cpu.passes.pipeline import Granularity, Vectorised

_CACHE_LINE = 64
_STRIP_ITEMS, _STRIP_BYTES = 512, 32 << 10  # the second is of private arrays
_LIGHT_CYCLES = 4  # for an item. In a slower kernel, streamed lines would be flushed while half written.
_MAX_STREAMS = 4  # a core has few write-combining buffers
_SHORT_ROW = 7  # items
_FEW_AT_AN_END = 3  # items, which cost less one by one than a vector that wraps or is clamped
_MAX_SPLIT_OPS = 150  # in a body that repays two more copies for the ends of its rows
_LONG_ROW = 32  # vectors, over which aligning the stores repays a masked vector or two


class LoopNest:
    def __init__(self, context: FunctionContext, form: Vectorised) -> None:
        self.context = context
        self.w = context.writer
        widths = self.widths = form.widths
        sees_groups = self.sees_groups = form.sees_groups
        granularity = self.granularity = form.granularity
        self.order = -1 if context.axis == 0 and not sees_groups else 1  # of the axes, from the outermost loop in
        self.extents: list[Reg] = []  # of the current group, or of the box if the kernel cannot see groups
        self.outside = VectorFrame(context, Mask.full(self.w, 1))
        context.handlers = control.HANDLERS | {"fold": local_arrays.fold, "scan": local_arrays.scan}
        kernel, widest = context.kernel, max(widths.full, widths.masked)
        context.private_slots = self.pitch = widest  # the slots that a row's private arrays take
        if granularity is Granularity.GROUP and kernel.workgroup:
            row = kernel.workgroup[context.axis]
            self.pitch = row + -row % widths.masked
            context.private_slots = self.pitch * math.prod(kernel.workgroup) // row
        elif granularity is Granularity.STRIP:
            nbytes = sum(array.size * array.type.size for array in kernel.memories(Scope.PRIVATE))
            items = min(_STRIP_ITEMS, _STRIP_BYTES // max(nbytes, 1))
            context.private_slots = self.pitch = max(items // widest, 2) * widest
        self.body = self.interior = kernel.body
        self.limits: tuple[InteriorLimit, ...] = ()
        if kernel.body.ops and (first := kernel.body.ops[0]).name == "versions":
            self.limits, (self.interior, self.body) = first.attr, first.blocks
        self.anchor = (
            self._find_anchor() if granularity is Granularity.VECTOR and widths.full > 1 and not sees_groups else None
        )
        names = [op.name for op in self.interior.walk()]
        is_light = widths.cycles < _LIGHT_CYCLES and names.count("store") <= _MAX_STREAMS
        self.splits_ends = bool(self.limits) and len(names) <= _MAX_SPLIT_OPS and LOOPS.isdisjoint(names)
        context.may_stream = is_light and {*LOOPS, "items"}.isdisjoint(names)

    def _find_anchor(self) -> Op | None:
        """A store that every item makes, at a place known before the body runs. Rows are cut so that it is aligned."""
        lanes = self.context.lanes
        for op in self.interior.ops:
            if op.name == "store" and op.array.scope is Scope.GLOBAL and lanes.access_stride(op) == UNIT:
                terms = [term for index in op.indices for term in lanes.forms[index].terms]
                if all(isinstance(term, Param) or (term.op and term.op.name in IDS) for term in terms):
                    return op
        return None

    def write(self, name: str) -> None:
        context, w = self.context, self.w
        bounds = [w.word(context.box, word) for word in range(2 * len(context.kernel.axes))]
        starts, stops = bounds[::2], bounds[1::2]
        if self.sees_groups:
            self._nested(starts, stops, self._group)
        else:
            context.origin = starts
            self.extents = [w.sub(stop, start) for start, stop in zip(starts, stops)]
            widths = self.widths
            if (
                len(starts) > 1
                and self.granularity is Granularity.VECTOR
                and widths.masked > 1
                and widths.cycles < _LIGHT_CYCLES
            ):
                w.branch(w.compare("slt", self.extents[context.axis], _SHORT_ROW), self._one_by_one, self._body)
            else:
                self._body()
        atomics.add_totals(self.outside)
        if context.streamed:
            w.branch(context.streams(), lambda: w.line("fence seq_cst"))
        w.finish(name, constant(0, I32), "" if name == "run" else "internal")

    def _nested(self, starts: Sequence[Reg], stops: Sequence[Reg], body: Callable[..., None], *outer: Reg) -> None:
        if not starts:
            return body(*outer)
        self.w.count(starts[0], stops[0], lambda i: self._nested(starts[1:], stops[1:], body, *outer, self.w.opaque(i)))

    def _group(self, *group: Reg) -> None:
        context, w, kernel = self.context, self.w, self.context.kernel
        self.extents = [context.parameter(axis.workgroup) for axis in kernel.axes]
        context.group = list(group)
        context.origin = [w.mul(number, extent) for number, extent in zip(group, self.extents)]
        if kernel.skips_padding and not kernel.whole_groups:
            for n, axis in enumerate(kernel.axes):
                if not (isinstance(axis.workgroup, Const) and axis.workgroup.value == 1):
                    left = w.sub(context.parameter(axis.size), context.origin[n])
                    self.extents[n] = w.intrinsic("smin", left, self.extents[n])
        for array in context.group_arrays:
            if array.fill:
                local_arrays.fill(self.outside, array)
        self._body()

    def _body(self) -> None:
        body, length = self.body, self.extents[self.context.axis]
        if self.granularity is Granularity.VECTOR:
            self._rows(lambda ids, _: self._row(body, ids, constant(0), length, None))
        elif self.granularity is Granularity.GROUP:
            self._split(self._whole_group)
        else:
            self._rows(lambda ids, _: self.w.count(constant(0), length, lambda x: self._strip(ids, x), self.pitch))

    def _one_by_one(self) -> None:
        """A few cheap items cost less than one masked vector."""

        def item(*ids: Reg) -> None:
            control.run(VectorFrame(self.context, self.outside.mask, ids[:: self.order]), self.body)

        with self._one_lane():
            self._nested([constant(0)] * len(self.extents), self.extents[:: self.order], item)

    @contextmanager
    def _one_lane(self) -> Iterator[None]:
        context = self.context
        lanes, context.lanes = context.lanes, Lanes(context.kernel, None, self.sees_groups)
        context.values.clear()
        yield
        context.lanes = lanes
        context.values.clear()

    def _split(self, items: Callable[[Block], None]) -> None:
        self.context.handlers["items"] = lambda _, op: items(op.blocks[0])
        control.run(self.outside, self.context.kernel.body)

    def _whole_group(self, block: Block) -> None:
        context, length = self.context, self.extents[self.context.axis]
        if context.target.registers >= 32:  # with fewer, a tile would only be copied to the stack
            written = {op.memory for op in block.walk() if op.name != "load"}
            start = Reg(self.w.new_label(), I64, depth=self.w.depth)
            context.unchanged = {array: start for array in context.group_arrays if array not in written}
        self._rows(lambda ids, slot: self._row(block, ids, constant(0), length, slot))
        context.unchanged = {}

    def _strip(self, ids: Sequence[Reg], start: Reg) -> None:
        w, whole = self.w, self.extents[self.context.axis]
        start = w.opaque(start)
        if whole.number is None or whole.number > self.pitch:
            whole = w.intrinsic("smin", w.sub(whole, start), constant(self.pitch))
        self._split(lambda block: self._row(block, ids, start, whole, constant(0)))

    def _rows(self, body: Callable[[Sequence[Reg], Reg], object]) -> None:
        """Run `body(local ids on the other axes, the row's first private slot)` for each row."""
        w, axis = self.w, self.context.axis
        others = self.extents[:axis] + self.extents[axis + 1 :]

        def row(*ids: Reg) -> None:
            number, ids = constant(0), ids[:: self.order]
            for local_id, extent in zip(ids, others):
                number = w.add(w.mul(number, extent), local_id)
            body(ids, w.mul(number, self.pitch))

        self._nested([constant(0)] * len(others), others[:: self.order], row)

    def _row(self, block: Block, ids: Sequence[Reg], start: Reg, length: Reg, slot: Reg | None) -> None:
        """Run `length` items from `start`. With no `slot`, every vector uses the same private arrays."""
        context, w, axis = self.context, self.w, self.context.axis
        full, masked = self.widths.full, self.widths.masked

        def frame(first: Reg, mask: Mask) -> VectorFrame:
            local_ids = [*ids[:axis], w.add(start, first), *ids[axis:]]
            return VectorFrame(context, mask, local_ids, w.add(slot, first) if slot else None)

        def run_full(begin: Reg, end: Reg) -> Reg:
            if end.number is not None and begin.number is not None:
                end = constant(end.number - (end.number - begin.number) % full)
            elif full > 1:
                end = w.sub(end, w.binary("urem", w.sub(end, begin), full))
            hot = self.interior if self.limits else block
            w.count(
                begin, end, lambda x: control.run(frame(w.opaque(x) if full > 1 else x, Mask.full(w, full)), hot), full
            )
            return end

        def run_masked(begin: Reg, end: Reg, block: Block = block) -> None:
            def one(first: Reg) -> None:
                if first.number is None or end.number is None:
                    count = w.intrinsic("smin", w.sub(end, first), constant(masked))
                else:
                    count = constant(min(end.number - first.number, masked))
                control.run(frame(w.opaque(first), Mask.prefix(w, masked, count)), block)

            if masked > 1:
                w.count(begin, end, one, masked)

        def run_singly(begin: Reg, end: Reg) -> None:
            with self._one_lane():
                w.count(begin, end, lambda x: control.run(frame(x, self.outside.mask), block))

        if not self.anchor and not self.limits:
            return run_masked(run_full(constant(0), length) if full else constant(0), length)
        low, high = self._interior(frame(constant(0), Mask.full(w, full)), length)
        if self.anchor:
            address = memory.locate(frame(low, Mask.full(w, full)), self.anchor).start(w)
            gap = w.binary("and", w.sub(constant(0), w.convert("ptrtoint", address, I64)), _CACHE_LINE - 1)
            head = w.intrinsic("smin", w.add(low, w.binary("udiv", gap, self.anchor.array.type.size)), length)
            low = w.select(w.compare("sge", length, _LONG_ROW * full), head, low)

        def segment(begin: Reg, end: Reg) -> list[Reg]:  # the head and the tail share one copy of the masked code
            if self.splits_ends:
                is_few = w.compare("sle", w.sub(end, begin), _FEW_AT_AN_END)
                w.branch(is_few, lambda: run_singly(begin, end), lambda: run_masked(begin, end), True)
            else:
                run_masked(begin, end)
            stop = w.intrinsic("smax", end, high)
            done = run_full(end, stop)
            if self.splits_ends:
                run_masked(done, stop, self.interior)
                done = stop
            return [w.compare("slt", done, length), done, length]

        w.loop([constant(0), low], segment)

    def _interior(self, first: VectorFrame, length: Reg) -> tuple[Reg, Reg]:
        """Where it starts and stops, counted from the row's first item."""
        w, low, high = self.w, constant(0), length
        for moving, fixed, margin, is_upper in self.limits:
            distance = w.intrinsic("ssub.sat", first.sum(fixed), first.sum(moving))
            distance = w.intrinsic("smin", distance, length)
            if is_upper:
                high = w.intrinsic("smin", high, w.add(distance, 1 - margin))
            else:
                low = w.intrinsic("smax", low, w.add(distance, margin))
        return w.intrinsic("smin", low, length), high

"""Makes inactive items (padding, returned or faulted) follow the live ones through a kernel's collectives.

Every item runs the *shared* ops: the collectives, the control around them, and what decides that control. All
of these are uniform, so the result passes the barrier check as it stands. Everything else goes under `if alive`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from ka.compiler.analysis.slices import Slice
from ka.compiler.analysis.uniformity import Level, Uniformity
from ka.compiler.passes.algebra import TRUE
from ka.compiler.passes.expand_runs import run_width, shuffled
from ka.compiler.passes.stopping import Stopper
from ka.ir import BOOL, I32, Block, Const, Kernel, Op, Value, const
from ka.ir.folding import neutral
from ka.ir.ops import COLLECTIVES, PURE, OpName
from ka.ir.sites import Field, TextSite

_SHORT = 4096  # trips that a group with no live item may idle through


def predicate_inactive_items(kernel: Kernel, stop: OpName) -> Kernel:
    """`stop` is the op that makes an item inactive: "retire" or "check"."""
    return _Predicator(kernel, stop).run()


class _Shared(Slice):
    def __init__(self, kernel: Kernel) -> None:
        self.levels = Uniformity(kernel)
        super().__init__(kernel, lambda op: op.name in COLLECTIVES)
        broadcasts = [op for op in self.ops if op.name == "group_broadcast"]
        while items := [op.args[1] for op in broadcasts if op.result in self.values and op.args[1] not in self.values]:
            self.add(items)

    def needs(self, op: Op) -> Sequence[Value]:
        if op.name in COLLECTIVES or (op.name == "assume_uniform" and self.levels[op.args[0]] is Level.ITEM):
            return ()
        return super().needs(op)


class _Predicator(Stopper):
    def __init__(self, source: Kernel, stop: OpName) -> None:
        super().__init__(source, lambda op: op.name == stop)
        self._on_fault = stop == "check"
        self._shared = _Shared(source)
        self._find_neighbours = {op for op in self._shared.ops if any(o.name == "run_previous" for o in op.walk())}
        self.kernel.skips_padding = False
        has_padding = source.skips_padding and not source.whole_groups
        self._at_start = self.pure("in_range", (), BOOL) if has_padding else TRUE  # true for some item of every group

    def run(self) -> Kernel:
        self._shared_block(self.source.body, self._at_start)
        return self.kernel

    def _shared_block(self, block: Block, alive: Value, *params: Value) -> list[Value]:
        """Who is alive after the block, then what it yields."""
        self.renamed.update(zip(block.params, params))
        location = self.location
        waiting: dict[Op, None] = {}
        for op in block.ops:
            shared = op in self._shared.ops
            # Indices stay out of the branches, where they would lose their form. Floats may have derivatives.
            if (
                op.name in PURE
                and (shared or not op.result.type.is_float)
                and not any(arg.op in waiting for arg in op.args)
            ):
                self.location = op.location
                self.renamed[op.result] = self.copy(op, self.all_new(op.args))[0]
            elif shared:
                alive = self.guarded(list(waiting), alive, op)
                waiting.clear()
                self.location = op.location
                alive, *results = self._shared_op(op, alive, self.all_new(op.args))
                self.renamed.update(zip(op.results, results))
            else:
                waiting[op] = None
        alive = self.guarded(list(waiting), alive, block)
        self.location = location
        return [alive, *self.all_new(block.yields)]

    def _shared_op(self, op: Op, alive: Value, args: list[Value]) -> Sequence[Value]:
        if op.name == "run_previous":
            return [alive, self._previous(alive, run_width(op))]
        if alive is TRUE and op not in self.stops and op not in self._find_neighbours:
            return [alive, *self.copy(op, args)]
        if not op.blocks:
            return [alive, *self._simple(op, alive, args)]
        if op.name == "if":
            then, otherwise = (partial(self._shared_block, block, alive) for block in op.blocks)
            results = self.if_(args[0], then, otherwise)
        else:
            results = self._shared_loop(op, alive, args)
        return results if op in self.stops else [alive, *results[1:]]

    def _simple(self, op: Op, alive: Value, args: list[Value]) -> Sequence[Value]:
        if op.name == "load":
            inside = self.bounds(args, op.array.shape)
            return self.if_(inside, lambda: self.copy(op, args), lambda: [const(0, op.array.type)])
        if op.name in ("group_reduce", "group_scan", "run_reduce", "run_scan"):
            return [self._among_live(op.name, op.attr, alive, *args)]
        if op.name == "group_broadcast":
            return self._broadcast(op, alive, *args)
        if op.name == "assume_uniform" and not self._shared.needs(op):
            return [self._among_live("group_reduce", "or" if args[0].type is BOOL else "max", alive, args[0])]
        return self.copy(op, args)

    def _among_live(self, name: str, kind: str | None, alive: Value, value: Value, *width: Value) -> Value:
        offered = self.select(alive, value, neutral(kind or "add", value.type))
        return self.emit(name, [offered, *width], [value.type], attr=kind)[0]

    def _previous(self, alive: Value, width: int) -> Value:
        me = self.linear_id("local_id")
        before = self.op("sub", me, 1)
        if alive is TRUE or (alive is self._at_start and len(self.kernel.axes) == 1):  # no gaps among the active
            return self.cast(before, I32)
        latest = self._among_live("run_scan", "max", alive, self.cast(me, I32), const(width))
        is_first = self.op("eq", self.op("and", me, width - 1), 0)
        return self.select(is_first, const(-1, I32), shuffled(self, latest, self.select(is_first, me, before), width))

    def _anyone(self, alive: Value) -> Value:
        return self.emit("group_reduce", [alive], [BOOL], attr="or")[0]

    def _broadcast(self, op: Op, alive: Value, value: Value, item: Value) -> Sequence[Value]:
        item = self.select(self.bounds([item], [group_items(self.kernel)]), item, const(0))
        if not self._on_fault and needs_check(op):
            (active,) = self.emit("group_broadcast", [self.cast(alive, I32), item], [I32], attr=op.attr)
            problem = "which has returned or is past the end of the range. Broadcast from an active item"
            site = broadcast_fault(op, problem)
            self.when(alive, lambda: self.emit("check", [self.op("ne", active, 0), item], attr=site))
        return self.copy(op, [value, item])

    def _shared_loop(self, op: Op, alive: Value, args: list[Value]) -> Sequence[Value]:
        """A group with no live item must leave: it may be reading values that no live item would have seen."""
        (body,) = op.blocks
        stops = op in self.stops
        all_may_stop = stops or alive not in (TRUE, self._at_start)

        def counted(counter: Value, living: Value, *carried: Value) -> list[Value]:
            return self._shared_block(body, living if stops else alive, counter, *carried)

        def trip(living: Value, *carried: Value) -> list[Value]:
            living, again, *carried_on = self._shared_block(body, living if stops else alive, *carried)
            return [self.op("and", again, self._anyone(living)) if all_may_stop else again, living, *carried_on]

        if op.name == "loop":
            return self.loop([alive, *args], trip)
        count, initial = args[0], [alive, *args[1:]]
        if not all_may_stop or self._is_modest(op.args[0]):
            return self.for_(count, initial, counted)
        if not self._on_fault:
            if stops:
                return self.until_stopped(count, initial, counted, self._anyone)
            return self.for_(self.select(self._anyone(alive), count, const(0)), initial, counted)

        def stretch(done: Value, *carried: Value) -> list[Value]:
            """Faults are rare, so the group asks who is left only between long stretches of trips."""
            left = self.op("sub", count, done)
            trips = self.op("min", left, _SHORT)
            after = self.for_(trips, carried, lambda i, *rest: counted(self.op("add", done, i), *rest))
            more = self.op("lt", _SHORT, left)
            (again,) = self.if_(more, lambda: [self._anyone(after[0])], lambda: [more])
            return [again, self.op("add", done, _SHORT), *after]

        return self.loop([const(0), *initial], stretch)[1:]

    def _is_modest(self, count: Value) -> bool:
        """Whether a trip count comes from small constants and the sizes of things alone."""
        sizes = {extent for array in self.source.arrays for extent in array.shape}
        sizes.update(value for axis in self.source.axes for value in (axis.size, axis.groups))
        seen, pending = {count}, [count]
        while pending:
            value = pending.pop()
            if value.op and value.op.name in PURE and value.op.name not in ("shl", "pow"):
                pending += [arg for arg in value.op.args if arg not in seen]
                seen.update(value.op.args)
            elif value not in sizes and not (isinstance(value, Const) and abs(value.value) <= _SHORT):
                return False
        return True


def group_items(kernel: Kernel) -> Const:
    assert kernel.workgroup is not None
    return const(math.prod(kernel.workgroup))


def needs_check(broadcast: Op) -> bool:
    return not (broadcast.attr and broadcast.attr.is_checked)


def broadcast_fault(op: Op, problem: str) -> TextSite:
    return TextSite(
        "KernelIndexError", ("ka.group_broadcast from item ", Field(0, "int64"), f", {problem}"), op.location
    )

"""Gives the reverse pass the kernel's own values: recomputed where that is possible, else read from the tape.

Note: taping on demand. Replaying a block offers *every* one of its values, reading from a tape slot each that
cannot be recomputed. Dead-code removal then drops what no adjoint uses, and only the surviving slots are recorded.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterator, Sequence
from contextlib import contextmanager

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.analysis.uniformity import Level, Uniformity
from ka.compiler.autodiff.extras import Extras
from ka.compiler.autodiff.flow import carried, decider, dependences, reachable
from ka.compiler.autodiff.loops import Counters
from ka.compiler.autodiff.nesting import Nesting
from ka.compiler.autodiff.ragged import catch_up
from ka.compiler.autodiff.restoring import Refills, Rerun
from ka.compiler.autodiff.tape_layout import Key, TapeLayout, TapePlace
from ka.ir import I64, Block, Kernel, Memory, Op, Rewriter, Scope, Type, Value, const
from ka.ir.ops import COLLECTIVES, EFFECTS


class Replayer(Rewriter):
    def __init__(self, source: Kernel, extras: Extras, pinned: Container[Op]) -> None:
        """The decisions of `pinned` control ops are taped even though they could be recomputed."""
        super().__init__(source)
        self.extras = extras
        self.pinned = pinned
        self.nesting = Nesting(source)
        self.uniformity = Uniformity(source)
        self.layout = TapeLayout(source, self.uniformity, extras)
        self.has_collectives = any(op.name in COLLECTIVES for op in self.nesting.order)
        self.accesses = Accesses(source)
        self.stable = self.accesses.read_only
        self.refills = Refills(self.accesses, self.nesting, self.uniformity)
        self.restored: set[Memory] = set()  # hold what the block being reversed saw in them
        self.inboxes: dict[Type, Memory] = {}  # the adjoints of all broadcasts take turns with these
        self.place = TapePlace()
        self._replayed = source.body
        self._repeated: Collection[Op] = ()  # the stores that are being made again
        self._rerun: Rerun | None = None  # of the loop that is being run again
        self._reads_tape = True
        self._waits = False  # whether that loop keeps its barriers
        self._running = False

    def run_for_real(self) -> None:
        """Start with the kernel itself. Its outermost values then need neither tape nor recomputation."""
        self._running = True
        self.inline(self.source.body)
        self._running = False
        self.restored |= self.completed_in(self.source.body)
        if self.has_collectives:
            self.emit("barrier")

    def replay(self, block: Block) -> None:
        """Define the values of a block that is about to be reversed, whose parameters are already renamed."""
        self._replayed = block
        self._repeated = stores = set(self.refills.stores.get(block, ()))
        self.restored |= self.completed_in(block)
        shared = {store.array for store in stores if store.array.scope is Scope.LOCAL}
        first_loads = {op.memory: op for op in reversed(list(block.walk())) if op.name == "load"} if shared else {}
        waits_until = max((self.nesting.order[first_loads[memory]] for memory in shared), default=-1)
        self._begin_refill(block)
        for op in block.ops:
            self.location = op.location
            if self.nesting.order[op] <= waits_until and any(inner.name == "barrier" for inner in op.walk()):
                self.emit("barrier")
            self.renamed.update(zip(op.results, self.rewrite(op, self.all_new(op.args))))
        self._repeated = ()

    def completed_in(self, block: Block) -> set[Memory]:
        return {op.array for op in self.refills.stores.get(block, ()) if self.refills.home[op.array] is block}

    def _begin_refill(self, block: Block) -> None:
        if any(op.array.scope is Scope.LOCAL and op in self._repeated for op in self.refills.stores.get(block, ())):
            self.emit("barrier")  # other items may still be reading what a later trip held
        if ragged := {op: stops for op, stops in self.refills.ragged.get(block, {}).items() if op in self._repeated}:
            catch_up(self, block, ragged, self.refills.rerun(self.nesting.around[block][-1], ragged).values)

    def inline(self, block: Block, *params: Value) -> list[Value]:
        if self._rerun:
            self.renamed.update(zip(block.params, params))
            self._begin_refill(block)
        return super().inline(block, *params)

    @contextmanager
    def rerunning(self, rerun: Rerun) -> Iterator[None]:
        """Code is then copied with no effects but the stores of `rerun`, and the barriers that those need."""
        outer = self._repeated
        self._rerun, self._repeated, self._reads_tape = rerun, rerun.stores, bool(rerun.lost)
        self._waits = any(store.array.scope is Scope.LOCAL for store in rerun.stores)
        yield
        self._rerun, self._repeated, self._reads_tape, self._waits = None, outer, True, False

    def places(self, loop: Op) -> Callable[[Value], TapePlace]:
        """Where each trip of a loop is on the tape, by its number."""
        outer = self.place
        if loop not in self.layout.dynamic:
            return lambda number: TapePlace(outer.record, (*outer.trips, number))
        start = self.from_tape(("start", loop), I64, self.nesting.block_of[loop])
        stride = self.layout.stride(self, loop)
        return lambda number: TapePlace(self.op("add", start, self.op("mul", number, stride)))

    def enter_trip(self, loop: Op, number: Value, stepping: Counters) -> None:
        """Define the loop's counters for the trip of this number."""
        if loop.name == "for":
            self.renamed[loop.blocks[0].params[0]] = number
        for counter, steps in stepping.items():
            value = self.new(counter.initial)
            for name, step in steps:
                value = self.op(name, value, self.op("mul", self.cast(number, value.type), self.new(step)))
            self.renamed[counter.param] = value

    def from_tape(self, key: Key, type: Type, block: Block, uniform: bool = False) -> Value:
        """`uniform` says that the whole group taped one value together, which barriers may then depend on."""
        if not self._reads_tape:
            return const(0, type)  # nothing that is kept depends on it: see `lost_in`
        value = self.load(self.layout.memory(key, type, block, self.location), self.layout.indices(self, self.place))
        return self.emit("assume_uniform", (value,), (type,))[0] if uniform and self.has_collectives else value

    def taped_value(self, value: Value, op: Op) -> Value:
        """A result of `op`, or a parameter of its block."""
        levels = [self.uniformity[value], self.uniformity.control[op]]
        if value.op is None:
            levels.append(self.uniformity[decider(op)])
        return self.from_tape(value, value.type, self.nesting.block_of[value], max(levels) <= Level.GROUP)

    def _taped_decision(self, op: Op) -> Value:
        uniform = max(self.uniformity[decider(op)], self.uniformity.control[op]) <= Level.GROUP
        type = decider(op).type if op.name == "if" else I64
        return self.from_tape(("decision", op), type, self.nesting.block_of[op], uniform)

    def decision(self, op: Op) -> Value:
        """The condition of an `if` or the trip count of a loop, in the block being reversed."""
        if op in self.pinned:
            return self._taped_decision(op)
        if op.name != "loop":
            return self.new(op.args[0])
        if decider(op) in self.lost_in(op):
            return self._taped_decision(op)

        def counting(trips: Value, *params: Value) -> list[Value]:
            again, *values = self.inline(op.blocks[0], *params)
            return [again, self.op("add", trips, 1), *values]

        with self.rerunning(Rerun(set(), set(), [])):
            return self.loop([const(0), *self.all_new(op.args)], counting)[0]

    def _can_reload(self, op: Op) -> bool:
        return op.name == "load" and (op.memory in self.stable or op.memory in self.restored)

    def lost_in(self, loop: Op) -> set[Value]:
        """The values of a loop that running it again would not give back."""
        ops = list(loop.walk())
        lost = [op.result for op in ops if op.memory and op.results and not self._can_reload(op)]
        lost += [result for op in ops if op in self.pinned for result in op.results]
        return reachable(dependences(ops), lost) if lost else set()

    def taped_results(self, loop: Op) -> Container[Value]:
        return self.lost_in(loop)

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        rerun = self._rerun
        if self._running or op in self._repeated or (op.name == "barrier" and self._waits):
            return self.copy(op, args)
        if op.memory and op.results and not self._can_reload(op):
            is_refilled = rerun and op.result in rerun.values and op not in rerun.lost
            return self.copy(op, args) if is_refilled else (self.taped_value(op.result, op),)
        if op.name in EFFECTS:
            return ()
        if not (op.blocks and self._reads_tape):
            return self.copy(op, args)
        if op.name == "if":
            return self.copy(op, [self.decision(op)])
        if rerun:
            return self._follow_tape(op, args)
        with self.rerunning(self.refills.fill(op, self._repeated, self._replayed)):
            results = self._follow_tape(op, args) if self._reads_tape else self.copy(op, args)
        lost = self.taped_results(op)
        return [self.taped_value(v.result, op) if v.result in lost else new for v, new in zip(carried(op), results)]

    def _follow_tape(self, loop: Op, args: list[Value]) -> Sequence[Value]:
        """Run a counted loop again, with its lost loads from the tape."""
        outer, count, place_of = self.place, self.decision(loop), self.places(loop)

        def trip(number: Value, *params: Value) -> list[Value]:
            self.place = place_of(number)
            return self.inline(loop.blocks[0], number, *params)

        results = self.for_(count, args[1:], trip)
        self.place = outer
        return results

"""Gives the reverse pass the kernel's own values: recomputed where that is possible, else read from the tape.

Note: taping on demand. Replaying a block offers *every* one of its values, reading from a tape slot each that
cannot be recomputed. Dead-code removal then drops what no adjoint uses, and only the surviving slots are recorded.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.analysis.uniformity import Level, Uniformity
from ka.compiler.autodiff.extras import Extras
from ka.compiler.autodiff.flow import carried, decider, dependences, reachable
from ka.compiler.autodiff.nesting import Nesting
from ka.compiler.autodiff.restoring import find_restorable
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
        self.restorable = find_restorable(self.accesses, self.nesting, self.uniformity)
        self.restored: set[Memory] = set()  # hold what the block being reversed saw in them
        self.inboxes: dict[Type, Memory] = {}  # the adjoints of all broadcasts take turns with these
        self.place = TapePlace()
        self._restoring: Container[Memory] = ()
        self._within_recomputed_loop = False
        self._running = False

    def run_for_real(self) -> None:
        """Start with the kernel itself. Its outermost values then need neither tape nor recomputation."""
        self._running = True
        self.inline(self.source.body)
        self._running = False
        self.restored |= self.restorable.get(self.source.body, set())
        if self.has_collectives:
            self.emit("barrier")

    def replay(self, block: Block) -> None:
        """Define the values of a block that is about to be reversed, whose parameters are already renamed."""
        self._restoring = refilled = self.restorable.get(block, set())
        self.restored |= refilled
        shared = {memory for memory in refilled if memory.scope is Scope.LOCAL}
        first_loads = {op.memory: op for op in reversed(list(block.walk())) if op.name == "load"} if shared else {}
        waits_until = max((self.nesting.order[first_loads[memory]] for memory in shared), default=-1)
        if shared:
            self.emit("barrier")  # other items may still be reading what a later trip held
        for op in block.ops:
            self.location = op.location
            if self.nesting.order[op] <= waits_until and any(inner.name == "barrier" for inner in op.walk()):
                self.emit("barrier")
            self.renamed.update(zip(op.results, self.rewrite(op, self.all_new(op.args))))
        self._restoring = ()

    def from_tape(self, key: Key, type: Type, block: Block, uniform: bool = False) -> Value:
        """`uniform` says that the whole group taped one value together, which barriers may then depend on."""
        if self._within_recomputed_loop:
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

        self._within_recomputed_loop = True
        trips = self.loop([const(0), *self.all_new(op.args)], counting)[0]
        self._within_recomputed_loop = False
        return trips

    def _can_reload(self, op: Op) -> bool:
        return op.name == "load" and (op.memory in self.stable or op.memory in self.restored)

    def lost_in(self, loop: Op) -> set[Value]:
        """The values of a loop that running it again would not give back."""
        ops = list(loop.walk())
        lost = [op.result for op in ops if op.memory and op.results and not self._can_reload(op)]
        lost += [result for op in ops if op in self.pinned for result in op.results]
        return reachable(dependences(ops), lost) if lost else set()

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if self._running or (op.name == "store" and op.memory in self._restoring):
            return self.copy(op, args)
        if op.memory and op.results and not self._can_reload(op):
            return (self.taped_value(op.result, op),)
        if op.name in EFFECTS:
            return ()
        if self._within_recomputed_loop or not op.blocks:
            return self.copy(op, args)
        if op.name == "if":
            return self.copy(op, [self.decision(op)])
        self._within_recomputed_loop = True
        results = self.copy(op, args)
        self._within_recomputed_loop = False
        lost = self.lost_in(op)
        return [self.taped_value(v.result, op) if v.result in lost else new for v, new in zip(carried(op), results)]

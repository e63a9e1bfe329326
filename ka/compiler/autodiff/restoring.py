"""Finds local and private arrays that the reverse pass can fill again, instead of taping every load from them.

Note: refills. Every store to such an array comes before all its loads, in a block that holds them all: the store's
*home*. Replaying a home repeats its stores. The reverse pass takes a loop's trips in another order, so no load may see
what an earlier trip left: each run of a home writes the same cells, or first writes all of them. The one exception is
a ragged tile, for which see `ragged.py`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.analysis.uniformity import Level, Uniformity
from ka.compiler.autodiff.flow import decider, dependences, reachable
from ka.compiler.autodiff.nesting import Nesting
from ka.compiler.autodiff.ragged import shrinks
from ka.ir import Block, Const, Memory, Op, Scope, Value
from ka.ir.ops import COLLECTIVES


class Rerun(NamedTuple):
    """The part of a loop that must run again to give some of its values or stores."""

    values: set[Value]
    stores: set[Op]
    lost: list[Op]  # the loads and atomics that would not give what they did


class Refills:
    def __init__(self, accesses: Accesses, nesting: Nesting, uniformity: Uniformity) -> None:
        self._accesses, self._nesting, self._uniformity = accesses, nesting, uniformity
        self._sources: dict[Op, dict[Value, list[Value]]] = {}
        self._varying: dict[Block, set[Value]] = {}
        self._depths: dict[Memory, list[int]] = {}  # of its homes
        self.home: dict[Memory, Block] = {}  # the innermost, in which the array is complete
        self.stores: dict[Block, list[Op]] = {}  # by home
        self.ragged: dict[Block, dict[Op, bool]] = {}  # the stores of ragged tiles, and whether each may stop
        self.obstacles: dict[Memory, str] = {}  # why the other arrays are not refilled
        loads = {op.memory: None for op in nesting.order if op.name == "load"}  # those that fill others come first
        for memory in loads:
            if memory and memory.scope is not Scope.GLOBAL and memory not in accesses.read_only:
                if obstacle := self._admit(memory):
                    self.obstacles[memory] = obstacle

    def rerun(self, loop: Op, roots: Iterable[Value | Op], replayed: Block | None = None) -> Rerun:
        """`roots` are values, stores and barriers within `loop`.

        The blocks out from `replayed`, which is by default the loop's own, have made their refills by then.
        """
        nesting, depth = self._nesting, self._nesting.depth(loop)
        skipped = range(len(nesting.around[replayed]) + 1 if replayed else depth + 1, depth + 1)
        if loop not in self._sources:
            self._sources[loop] = defaultdict(list)
            for source, target in dependences(loop.walk()):
                self._sources[loop][target].append(source)
        found, sources = Rerun(set(), set(), []), self._sources[loop]
        pending, filled = list(roots), set()
        while pending:
            node = pending.pop()
            if isinstance(node, Op):
                if node.name == "store":
                    found.stores.add(node)
                pending += [*node.args, *map(decider, nesting.path(node)[depth + 1 : -1])]
            elif node not in found.values:
                found.values.add(node)
                op = node.op
                if op and op.memory and op.memory not in self._accesses.read_only and nesting.is_within(op, loop):
                    if op.memory not in self.home or any(n in skipped for n in self._depths[op.memory]):
                        found.lost.append(op)
                        continue
                    if op.memory not in filled and loop in nesting.around[self.home[op.memory]]:
                        filled.add(op.memory)
                        pending += [store for store in self._writes(op.memory) if nesting.is_within(store, loop)]
                pending += sources.get(node, ())
        return found

    def fill(self, loop: Op, stores: Iterable[Op], home: Block) -> Rerun:
        """What it takes to repeat those of a home's `stores` that are within `loop`."""
        own = [store for store in stores if self._nesting.is_within(store, loop)]
        return self.rerun(loop, [*own, decider(loop)], home) if own else Rerun(set(), set(), [])

    def _writes(self, memory: Memory) -> list[Op]:
        return [op for op in self._accesses.by_array[memory] if op.name != "load"]

    def _admit(self, memory: Memory) -> str | None:
        """Or else say why not."""
        nesting, kernel = self._nesting, self._accesses.kernel
        loads = [op for op in self._accesses.by_array[memory] if op.name == "load"]
        readers = nesting.path(loads[0])[: nesting.common_depth(loads) + 1]
        levels: dict[int, list[Op]] = defaultdict(list)
        for write in self._writes(memory):
            depth = min(nesting.common_depth([write, loads[0]]), len(readers) - 1)
            if write.name == "atomic":
                return "atomics update it"
            if nesting.order[nesting.path(write)[depth]] >= nesting.order[readers[depth]]:
                return "it is written after it is read"
            levels[depth].append(write)
        may_wait = kernel.whole_groups or not kernel.skips_padding
        ragged: dict[Block, dict[Op, bool]] = {}
        for depth, writes in levels.items():
            home = nesting.block_of[readers[depth]]
            is_reached_by_all = may_wait and self._uniformity.control[readers[depth]] <= Level.GROUP
            if memory.scope is Scope.LOCAL and not is_reached_by_all:
                return "only some items reach the code that fills it"
            if not self._can_repeat(writes, home):
                return "the code that fills it cannot be repeated"
            if not nesting.loops_around(readers[depth]) or self._covers(writes, home):
                continue
            own = set(writes)
            if not all(same := [self._is_steady(write, own, home) for write in writes]):
                if len(levels) > 1 or not self._can_catch_up(writes, same, home):
                    return "a trip may leave cells as an earlier one wrote them"
                ragged[home] = {write: not steady for write, steady in zip(writes, same)}
        self._depths[memory] = sorted(levels)
        for depth in sorted(levels):
            self.home[memory] = nesting.block_of[readers[depth]]
            self.stores.setdefault(self.home[memory], []).extend(levels[depth])
        for home, stores in ragged.items():
            self.ragged.setdefault(home, {}).update(stores)
        return None

    def _can_repeat(self, writes: Sequence[Op], home: Block) -> bool:
        nesting, depth = self._nesting, len(self._nesting.around[home])
        if any(op.name == "barrier" for writer in {nesting.path(w)[depth] for w in writes} for op in writer.walk()):
            return False
        by_loop = defaultdict(list)
        for write in writes:
            if loop := next((op for op in nesting.path(write)[depth:-1] if op.name != "if"), None):
                by_loop[loop].append(write)
        for loop, own in by_loop.items():
            _, stores, lost = self.fill(loop, own, home)
            if any(store.array.scope is Scope.LOCAL for store in stores.difference(own)):
                return False
            # Lost loads come from the tape, which must not cost more than a value for each store.
            deepest = max(len(nesting.loops_around(write)) for write in own)
            if any(len(nesting.loops_around(op)) > deepest for op in lost):
                return False
            if lost and any(op.name == "loop" for op in loop.walk()):
                return False
        return True

    def _covers(self, writes: Sequence[Op], home: Block) -> bool:
        """Whether every item that runs the block writes every cell."""
        depth, memory, cells = len(self._nesting.around[home]), writes[0].array, set()
        for write in writes:
            around = self._nesting.path(write)[depth:-1]
            counts = {op.blocks[0].params[0]: op.args[0] for op in around if op.name == "for"}
            if len(counts) == len(around) and all(isinstance(n, Const) and n.value > 0 for n in counts.values()):
                extents = tuple(counts.get(index) for index in dict.fromkeys(write.indices))
                if extents == memory.shape:
                    return True
                indices = [i.value for i in write.indices if isinstance(i, Const)]
                if len(indices) == len(memory.shape):
                    if all(isinstance(n, Const) and 0 <= i < n.value for i, n in zip(indices, memory.shape)):
                        cells.add(write.indices)
        return len(cells) == memory.size

    def varying(self, home: Block) -> set[Value]:
        """The values that may differ from one run of a block to the next, at the same trips of the loops within it."""
        if home not in self._varying:
            loops = [op for op in self._nesting.around[home] if op.name != "if"]
            ops = list(loops[0].walk()) if loops else []
            seeds = [param for loop in loops for param in loop.blocks[0].params]
            seeds += [op.result for op in ops if op.memory and op.results and op.memory not in self._accesses.read_only]
            self._varying[home] = reachable(dependences(ops), seeds)
        return self._varying[home]

    def _is_steady(self, write: Op, writes: Container[Op], home: Block) -> bool:
        """Whether each run of the block writes the same cells by this store, or by others in its place."""

        def always_writes(block: Block) -> bool:
            return any(
                (op.name == "store" and op.indices == write.indices and op in writes)
                or (op.name == "if" and all(map(always_writes, op.blocks)))
                for op in block.ops
            )

        varying = self.varying(home)
        around = self._nesting.path(write)[len(self._nesting.around[home]) : -1]
        changing = next((op for op in around if decider(op) in varying), None)
        return varying.isdisjoint(write.indices) and (not changing or always_writes(self._nesting.block_of[changing]))

    def _can_catch_up(self, writes: Sequence[Op], steady: Sequence[bool], home: Block) -> bool:
        """Whether the stores make a ragged tile."""
        loop, varying = self._nesting.around[home][-1], self.varying(home)
        if loop.name != "for" or not all(varying.isdisjoint(write.indices) for write in writes):
            return False
        values, stores, lost = self.rerun(loop, writes)
        ops = [value.op for value in values if value.op and self._nesting.is_within(value.op, loop)]
        if lost or len(stores) > len(writes) or not values.isdisjoint(home.params[1:]):
            return False
        if any(op.name in COLLECTIVES or op.name == "assume_uniform" for op in ops):
            return False
        stopping = [write for write, same in zip(writes, steady) if not same]
        return all(shrinks(w, loop, self._nesting, varying) for w in stopping) and self._accesses.are_owned(writes)

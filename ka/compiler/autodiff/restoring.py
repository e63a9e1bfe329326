"""Finds local and private arrays that the reverse pass can fill again, instead of taping every load from them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.analysis.uniformity import Level, Uniformity
from ka.compiler.autodiff.flow import decider
from ka.compiler.autodiff.nesting import Nesting
from ka.ir import Block, Memory, Op, Scope


def find_restorable(accesses: Accesses, nesting: Nesting, uniformity: Uniformity) -> dict[Block, set[Memory]]:
    """By block: the arrays whose loads there see only what that run of the block wrote before all of them."""
    kernel, stable, restorable = accesses.kernel, accesses.read_only, defaultdict(set)
    for memory, ops in accesses.by_array.items():
        if memory.scope is Scope.GLOBAL or memory in stable:
            continue
        depth = nesting.common_depth(ops)
        writes = [op for op in ops if op.name != "load"]
        writers = [nesting.path(op)[depth] for op in writes]
        readers = [nesting.path(op)[depth] for op in ops if op.name == "load"]
        if not readers or nesting.order[writers[-1]] >= nesting.order[readers[0]]:
            continue
        block = nesting.block_of[readers[0]]
        may_wait = kernel.whole_groups or not kernel.skips_padding
        if memory.scope is Scope.LOCAL and not (may_wait and uniformity.control[readers[0]] <= Level.GROUP):
            continue
        repeatable = all(_can_repeat(op, depth, nesting, stable) for op in writes)
        alone = not any(op.name == "barrier" for writer in set(writers) for op in writer.walk())
        if repeatable and alone and _same_cells_each_time(writes, block, nesting):
            restorable[block].add(memory)
    return restorable


def _can_repeat(write: Op, depth: int, nesting: Nesting, stable: Container[Memory]) -> bool:
    if write.name == "atomic":
        return False
    # A loop is repeated without its tape.
    loop = next((op for op in nesting.path(write)[depth:-1] if op.name != "if"), None)
    return loop is None or all(op.memory in stable for op in loop.walk() if op.memory and op.results)


def _same_cells_each_time(writes: list[Op], block: Block, nesting: Nesting) -> bool:
    """If not, a load could see what an earlier trip of an enclosing loop left."""
    around = nesting.around[block]
    outside = next((n for n, op in enumerate(around) if op.name != "if"), None)
    if outside is None:
        return True

    def always_writes(inner: Block, write: Op) -> bool:
        return any(
            (op in writes and op.indices == write.indices)
            or (op.name == "if" and all(always_writes(branch, write) for branch in op.blocks))
            for op in inner.ops
        )

    for write in writes:
        if any(nesting.depth(index) > outside for index in write.indices):
            return False
        changing = [op for op in nesting.path(write)[len(around) : -1] if nesting.depth(decider(op)) > outside]
        if changing and not always_writes(nesting.block_of[changing[0]], write):
            return False
    return True

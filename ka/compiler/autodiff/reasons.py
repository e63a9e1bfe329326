"""Says why a value is on the tape, for `ad.inspect`."""

from __future__ import annotations

from ka.compiler.autodiff.checkpoint_plans import CheckpointPlanner
from ka.compiler.autodiff.replay import Replayer
from ka.compiler.autodiff.tape_layout import SEGMENT, Key, SegmentStart
from ka.ir import Memory, Scope, Value


def reason(key: Key, adjoint: Replayer, checkpoints: CheckpointPlanner) -> str:
    if isinstance(key, SegmentStart):
        return f"carried by the loop, and kept once in {SEGMENT} trips; the rest are recomputed"
    if not isinstance(key, Value):
        if key[0] == "start":
            return "for where the loop's trips are on the tape"
        what = "the branch taken" if key[1].name == "if" else "the number of trips"
        return f"for {what}, which must not come out otherwise in reverse"
    op = key.op
    if op is None:
        loop = adjoint.nesting.around[adjoint.nesting.block_of[key]][-1]
        obstacle = checkpoints.obstacles.get(loop, "it follows from memory that the kernel also writes")
        return f"carried by the loop: {obstacle}"
    if op.memory is None:
        return "left by the loop, which would otherwise have to run again"
    if op.name == "atomic":
        return f"found in {_name(op.memory)} by an atomic"
    if obstacle_to_refill := adjoint.refills.obstacles.get(op.memory):
        return f"read from {_name(op.memory)}, which cannot be filled again: {obstacle_to_refill}"
    return f"read from {_name(op.memory)}, which the kernel also writes"


def _name(memory: Memory) -> str:
    is_nameless = memory.scope is not Scope.GLOBAL and not memory.name.isidentifier()
    return f"{memory.name} from line {memory.location.line}" if is_nameless and memory.location else memory.name

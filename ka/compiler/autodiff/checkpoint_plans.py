"""Chooses, for each loop whose carried values the adjoint needs, between taping them and running the loop again."""

from __future__ import annotations

import math
from collections.abc import Collection, Container

from ka.compiler.analysis.costs import cost
from ka.compiler.analysis.uniformity import Level
from ka.compiler.autodiff.activity import Carrier
from ka.compiler.autodiff.checkpoint_loops import LADDER, CheckpointPlan
from ka.compiler.autodiff.flow import Carried, carried, decider, dependences, reachable
from ka.compiler.autodiff.loops import counters, is_order_free
from ka.compiler.autodiff.replay import Replayer
from ka.compiler.autodiff.tape_layout import SEGMENT, Key
from ka.compiler.autodiff.trip_bounds import most_trips
from ka.ir import Op, Scope, Value
from ka.ir.ops import COLLECTIVES

_MAX_ROOM = 32 << 10  # bytes of private memory. A GPU sets that aside for every thread that it can hold.
_PARTS = 4  # of the device's limit, which on CUDA costs half its memory. The rest is for second derivatives' shadows.
_MAX_GROUP_ROOM = 4 << 20  # a CPU's OpenCL driver keeps a whole group's on one stack
_LARGEST_GROUP = 256  # that is likely to be chosen at the launch
_WORK_PER_BYTE = 16  # additions that take as long as writing a byte to the tape and reading it back
_OWN_COPIES = 4  # of its own private arrays that a derivative may need, with their shadows


class CheckpointPlanner:
    """Its plans grow with what each attempt at the adjoint is found to need."""

    def __init__(self, private_bytes: int) -> None:
        self._private_bytes = private_bytes
        self._wanted: set[Value] = set()
        self.plans: dict[Op, CheckpointPlan] = {}
        self.obstacles: dict[Op, str] = {}  # why a loop has no plan
        self.unsure: set[Op] = set()  # loops whose trip counts must be taped, as rounding decides them

    def replace(self, adjoint: Replayer, active: Container[Carrier], taped: Collection[Key]) -> bool:
        """Plan to recompute those of the taped values for which that is better. Returns whether the plans changed."""
        params = {key for key in taped if isinstance(key, Value) and key.op is None} - self._wanted
        if not params:
            return False
        self._wanted |= params
        before = {loop: plan.state for loop, plan in self.plans.items()}
        self.plan(adjoint, active)
        return before != {loop: plan.state for loop, plan in self.plans.items()}

    def spare(self, taped: Collection[Key]) -> bool:
        """Whether the plans leave nothing of this tape."""
        kept = {value.param for plan in self.plans.values() for value in plan.state}
        is_left = any(isinstance(key, Value) and key not in kept for key in taped)
        return not is_left and not any(plan.is_taped for plan in self.plans.values())

    def plan(self, adjoint: Replayer, active: Container[Carrier]) -> None:
        """Inner loops come first: their trips are the most, and they start from the values of outer ones."""
        self.plans, self.unsure = {}, set()
        if not self._wanted:
            return
        kernel, nesting = adjoint.source, adjoint.nesting
        bounds, backwards = most_trips(kernel), None
        own = _OWN_COPIES * sum(memory.size * memory.type.size for memory in kernel.memories(Scope.PRIVATE))
        items = math.prod(kernel.workgroup or [_LARGEST_GROUP])
        room = min(_MAX_ROOM, self._private_bytes // _PARTS, min(self._private_bytes, _MAX_GROUP_ROOM // items) - own)
        for loop in sorted(bounds, key=nesting.depth, reverse=True):
            if self._wanted.isdisjoint(loop.blocks[0].params) or is_order_free(kernel, loop, active):
                continue
            plan = self._plan(adjoint, loop, bounds)
            if isinstance(plan, str) or (size := plan.states * _bytes(plan.state)) > room:
                self.obstacles[loop] = plan if isinstance(plan, str) else "checkpoints would not fit in private memory"
                continue
            self.plans[loop], room = plan, room - size
            if decider(loop) in adjoint.layout.rounded:
                self.unsure.add(loop)
            if nesting.loops_around(loop):
                backwards = backwards or [(target, source) for source, target in dependences(nesting.order)]
                needed = reachable(backwards, plan.rerun.values)
                self._wanted |= needed & {p for outer in nesting.loops_around(loop) for p in outer.blocks[0].params}

    def _plan(self, adjoint: Replayer, loop: Op, bounds: dict[Op, int]) -> CheckpointPlan | str:
        """Or why there is none."""
        if loop.name == "loop" and decider(loop) in adjoint.layout.rounded:
            return "rounding decides when the loop ends"
        ops, stepping = list(loop.blocks[0].walk()), counters(loop)
        values = [value for value in carried(loop) if value not in stepping]
        roots: list[Value | Op] = [value.param for value in values if value.param in self._wanted]
        rerun = adjoint.refills.rerun(loop, roots)
        if any(store.array.scope is Scope.LOCAL for store in rerun.stores):
            rerun = adjoint.refills.rerun(loop, [*roots, *(op for op in ops if op.name == "barrier")])
        state = tuple(value for value in values if value.param in rerun.values)
        if not state:
            return "it carries only counters"
        if rerun.lost:
            return f"it follows from {rerun.lost[0].array.name}, which the kernel also writes"
        repeated = [op for op in ops if op in rerun.stores or not rerun.values.isdisjoint(op.results)]
        deciding = {outer for op in repeated for outer in adjoint.nesting.path(op)[adjoint.nesting.depth(loop) + 1 :]}
        if any(op in adjoint.pinned or op in self.unsure for op in deciding):
            return "it follows from a branch or a loop that is taped"
        if any(op.name in COLLECTIVES for op in ops):
            if any(adjoint.uniformity[value.param] <= Level.GROUP for value in state):
                return "the whole group must agree on it"
        if 2 * _streamed_bytes(adjoint, loop, repeated) >= _bytes(state):
            return "taping it costs less than reading the loop's inputs again"
        is_nested, is_heavy = bool(adjoint.nesting.loops_around(loop)), any(op in bounds for op in deciding)
        if bounds[loop] > LADDER:
            is_taped = not (is_heavy or is_nested or loop in adjoint.layout.dynamic)
            return CheckpointPlan(state, rerun, 1 if is_heavy else SEGMENT, is_whole=False, is_taped=is_taped)
        if not is_nested and (is_heavy or sum(map(cost, repeated)) > _WORK_PER_BYTE * _bytes(state)):
            return "the loop is short, and taping costs less than running it again"
        return CheckpointPlan(state, rerun, max(bounds[loop], 2), is_whole=True, is_taped=False)


def _bytes(state: Collection[Carried]) -> int:
    return sum(value.param.type.size for value in state)


def _streamed_bytes(adjoint: Replayer, loop: Op, ops: Collection[Op]) -> int:
    """What each trip reads that no other item does, and so no cache holds. A tape is then no larger than the data."""
    nesting = adjoint.nesting
    loads = [op for op in ops if op.name == "load" and op.array.scope is Scope.GLOBAL]
    moving = [op for op in loads if any(nesting.depth(index) > nesting.depth(loop) for index in op.indices)]
    owned = {memory for memory in {op.array for op in moving} if adjoint.accesses.is_owned(memory)}
    return sum(op.array.type.size for op in moving if op.array in owned)

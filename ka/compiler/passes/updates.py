"""Stores that build on their cell's old value, in the front end's IR.

`a[k] += v` on a global array becomes an atomic add, unless each cell has one owner. That is right whatever else the
kernel does. An update of any other kind stays as it is, and a launch in which two items certainly share one is refused.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from ka.compiler.analysis.collisions import Collision, Collisions
from ka.compiler.analysis.indices import Indices, Paths
from ka.compiler.analysis.ownership import is_owned
from ka.compiler.analysis.slices import Slice
from ka.errors import RaceError
from ka.ir import BOOL, Kernel, Memory, Op, Param, Rewriter, Scope, Value, const
from ka.ir.ops import EFFECTS, WRITES

_MAX_STORES = 256  # of one array, that are searched for races


class _Add(NamedTuple):
    """`a[k] += share`. The `steps` lead from the old value to the new: conversions, and one op on the share."""

    load: Op
    steps: list[Op]

    @property
    def shares(self) -> list[Value]:
        return [op.args[1] for op in self.steps if op.name != "cast"]


class Verdict(NamedTuple):
    atomic: frozenset[Memory]  # whose adds must be atomic
    collision: Collision | None


class UpdateAnalysis:
    """What holds for every launch. `parameters` are those that the rest depends on, and `judge` settles it."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._paths = Paths(kernel)
        self._indices = Indices(self._paths, {})
        self._accesses = self._paths.accesses
        self._doubtful: dict[Memory, list[Op]] = {}  # the adds and atomics of arrays that only some launches own
        self._aliased: set[Memory] = set()
        suspects: dict[Op, list[Op]] = {}
        for memory, ops in self._accesses.items():
            writes = [op for op in ops if op.name in WRITES]
            if {"load", "store"} <= {op.name for op in ops}:
                if len(kernel.aliases(memory)) > 1 or not is_owned(self._indices, writes):
                    self._sort(memory, writes, suspects)
        self.may_be_atomic = frozenset({*self._doubtful, *self._aliased})
        self.collisions = Collisions(self._indices, suspects, self._live.values) if suspects else None
        self.parameters = self._parameters() if self._doubtful or suspects else []

    def _sort(self, memory: Memory, writes: list[Op], suspects: dict[Op, list[Op]]) -> None:
        others = [op for alias in self.kernel.aliases(memory) for op in self._accesses.get(alias, ())]
        if any(op in self._adds for op in writes):
            adds = dict.fromkeys(op for op in others if op in self._adds)
            meets = self._indices.may_meet
            sums = [op for op in others if op in adds or (op.name == "atomic" and any(meets(op, a) for a in adds))]
            if any(op.memory is not memory for op in sums):
                self._aliased.add(memory)
            elif not is_owned(self._indices, sums):
                self._doubtful[memory] = sums
            if all(map(self._only_adds, others)):
                return
        stores = [op for op in writes if op.name == "store"][:_MAX_STORES]
        updates = {op: loads for op in stores if (loads := self._old_values(op))}
        if updates and not is_owned(self._indices, list(updates)):
            suspects |= updates

    def _only_adds(self, op: Op) -> bool:
        if op.name == "store":
            return op in self._adds
        return op.result not in self._live.values and (op.name == "load" or op.attr == "add")

    @cached_property
    def _live(self) -> Slice:
        """What is still needed once the adds are atomic."""
        return _WithoutOldValues(self.kernel, self._adds)

    @cached_property
    def _adds(self) -> dict[Op, _Add]:
        adds = {}
        for memory, ops in self._accesses.items():
            places = {op: n for n, op in enumerate(ops) if memory.scope is Scope.GLOBAL}
            for op, n in places.items():
                if op in self.kernel.adds and (add := self._as_add(op, op.args[-1])):
                    between = ops[places[add.load] : n]  # Python drops what the right side stores in the cell
                    if not any(other.name in WRITES and self._indices.same_cell(other, op) for other in between):
                        adds[op] = add
        return adds

    def _as_add(self, store: Op, value: Value, has_share: bool = False) -> _Add | None:
        op = value.op
        if op is None:
            return None
        if op.name == "load":
            return _Add(op, []) if self._indices.same_cell(op, store) else None
        if op.name == "if":  # the array is chosen at run time, once for the load and again for the store
            for condition, truth in self._paths[store].branches:
                if self._indices[condition] == self._indices[op.args[0]]:
                    return self._as_add(store, op.blocks[not truth].yields[op.results.index(value)], has_share)
            return None
        is_sum = op.name in ("add", "sub") or (op.name == "or" and value.type is BOOL)
        if op.name == "cast" or (is_sum and not has_share):
            if add := self._as_add(store, op.args[0], has_share or is_sum):
                return _Add(add.load, [*add.steps, op])
        return None

    def _old_values(self, store: Op) -> list[Op]:
        """The loads that the store's value depends on, and that may be of its cell."""
        is_fixed = all(map(self._paths.is_invariant, store.indices))  # as in `y[0] = y.sum()`
        meets = self._indices.may_meet if is_fixed else self._indices.same_cell
        sources = self._flow.of(store.args[-1])
        return [op for op in sources if op.name == "load" and op.memory is store.memory and meets(op, store)]

    @cached_property
    def _flow(self) -> _Sources:
        return _Sources(self._paths)

    def _parameters(self) -> list[Param]:
        needed = Slice(self.kernel)
        for ops in self._doubtful.values():
            for op in ops:
                path = self._paths[op]
                needed.add([*op.indices, *(condition.value for condition in path.branches), *path.loops])
        values = needed.values | {value for axis in self.kernel.axes for value in (axis.size, axis.start, axis.step)}
        if self.collisions:
            values |= self.collisions.slice.values | {n for op in self.collisions.updates for n in op.array.shape}
        return [value for value in values if isinstance(value, Param) and not value.type.is_float]

    def judge(self, given: Mapping[Value, int]) -> Verdict:
        """For a launch that is not empty."""
        indices = Indices(self._paths, given)
        shared = {memory for memory, ops in self._doubtful.items() if not is_owned(indices, ops)}
        return Verdict(frozenset(shared | self._aliased), self.collisions.find(given) if self.collisions else None)

    def with_atomics(self, arrays: Collection[Memory]) -> Kernel:
        return _Atomics(self.kernel, {op: add for op, add in self._adds.items() if op.memory in arrays}).run()

    def refusal(self, collision: Collision) -> RaceError:
        store, memory = collision.store, collision.store.array
        first, second = (ids[0] if len(ids) == 1 else ids for ids in collision.items)
        name = memory.name
        if memory.scope is Scope.LOCAL:
            remedy = "Use ka.atomic_add or another atomic, ka.group_sum or its relatives, or let one item do it."
        elif store in self._adds:
            others = [op for alias in self.kernel.aliases(memory) for op in self._accesses.get(alias, ())]
            other = next(op for op in others if not self._only_adds(op))
            where = f" on line {other.location.line}" if other.location else ""
            overlap = f" as {other.array.name}, which overlaps it," * (other.memory is not memory)
            remedy = (
                f"`+=` and `-=` add every item's share only if the kernel does nothing else to the array, but it also "
                f"{'reads' if other.name == 'load' else 'writes'} {name}{overlap}{where}. Use ka.atomic_add, a "
                "separate array, or two launches."
            )
        else:
            remedy = (
                "For a sum write `+=` or `-=`. Otherwise use ka.atomic_max or another atomic, ka.array.reduce, or a "
                "loop in one item."
            )
        cell = f"{name}[{', '.join(map(str, collision.cell)) or '()'}]"
        return RaceError(
            f"race in kernel {self.kernel.name}: work-items {first} and {second} would both write {cell} from its old "
            f"value, so one update would be lost. {remedy}",
            store.location,
        )


class _WithoutOldValues(Slice):
    def __init__(self, kernel: Kernel, adds: Mapping[Op, _Add]) -> None:
        self._adds = adds
        super().__init__(kernel, lambda op: op.name in EFFECTS)

    def needs(self, op: Op) -> Sequence[Value]:
        return (*op.indices, *self._adds[op].shares) if op in self._adds else super().needs(op)


class _Sources(Slice):
    """What one value is made from, also by way of private arrays."""

    def __init__(self, paths: Paths) -> None:
        super().__init__(paths.kernel)
        self._private = {memory: ops for memory, ops in paths.accesses.items() if memory.scope is Scope.PRIVATE}

    def of(self, value: Value) -> set[Op]:
        self.ops, self.values, unread = set(), set(), dict(self._private)
        self.add([value])
        while read := unread.keys() & {op.memory for op in self.ops}:
            self.add([op for memory in read if memory for op in unread.pop(memory) if op.name == "store"])
        return self.ops


class _Atomics(Rewriter):
    def __init__(self, source: Kernel, adds: Mapping[Op, _Add]) -> None:
        super().__init__(source)
        self.adds = adds

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        add = self.adds.get(op)
        if add is None:
            return self.copy(op, args)
        memory, indices = op.array, args[:-1]
        types = [step.result.type for step in add.steps]
        if memory.type.is_float or all(
            type is memory.type or (type.is_integer and memory.type.is_integer and type.size >= memory.type.size)
            for type in types
        ):
            for step in add.steps:
                if step.name != "cast":
                    share = self.cast(self.new(step.args[1]), memory.type)
                    share = self.op("neg", share) if step.name == "sub" else share
                    self.atomic("or" if step.name == "or" else "add", memory, indices, share)
            return ()

        def attempt(old: Value) -> list[Value]:
            """The sum is rounded to an integer or a bool, so the share alone does not say what changes."""
            new = old
            for step in add.steps:
                new = self.pure(step.name, [new, *self.all_new(step.args[1:])], step.result.type)
            found = self.atomic("cas", memory, indices, old, new)
            return [self.op("ne", found, old), found]

        self.loop([const(0, memory.type)], attempt)
        return ()

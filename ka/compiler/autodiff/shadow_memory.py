"""What loads, stores and atomics do to shadows in reverse mode.

Note: levels. Of the atomics that replaced a cell's value between two barriers, only the last one's operand
survived, and the reverse pass runs them in no order. So an array under such atomics has a *level* beside its
shadow, holding the value whose adjoint the shadow holds: the final contents at first, and then whatever each
reversed load saw. An atomic takes the adjoint only if it put that value there.
"""

from __future__ import annotations

from collections.abc import Sequence

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.autodiff.activity import Carrier, swaps_of_loaded_values
from ka.compiler.autodiff.extras import Extras
from ka.compiler.autodiff.flow import dependences, reachable
from ka.compiler.autodiff.slopes import adjoint_type, replaced
from ka.compiler.autodiff.sums import add_in_memory, add_to_table
from ka.errors import DifferentiationError
from ka.ir import F64, Builder, Kernel, Memory, Op, Scope, Value, const
from ka.ir.hints import SHARE


class ShadowMemory:
    def __init__(self, builder: Builder, accesses: Accesses, active: set[Carrier], extras: Extras) -> None:
        source = accesses.kernel
        self._builder = builder
        self._extras = extras
        self._repeated = _repeated_stores(source)
        self._private = [memory for memory in source.memories(Scope.PRIVATE) if memory in active]
        self.owned = {memory for memory in accesses.by_array if memory in active and accesses.is_owned(memory)}
        self._outputs = {memory for memory in source.written() if memory in active and memory.scope is Scope.GLOBAL}
        atomics = [op for op in source.body.walk() if op.name == "atomic" and op.memory in active]
        shared = [op for op in atomics if op.memory not in self.owned]
        # A differentiated old value depends on the order of items, so the recording run insists that there is none.
        chained = swaps_of_loaded_values(source, active)
        self.exclusive = {op.array for op in shared if op.result in active or op in chained}
        self.levelled = {op.array for op in shared if op.attr != "add"} - self.exclusive
        for op in shared:
            if op.array in self.exclusive | self.levelled and len(source.aliases(op.array)) > 1:
                raise DifferentiationError(
                    f"reverse mode cannot follow this atomic, as {op.array.name} overlaps another argument. "
                    "Pass separate arrays.",
                    op.location,
                )
            if op.array in self.levelled and op.attr == "add":
                raise DifferentiationError(
                    f"{op.array.name} takes both atomic adds and atomics that replace its values, and reverse mode "
                    "cannot retrace their order. Give each kind its own array, or its own launch.",
                    op.location,
                )

    def of_owned_outputs(self) -> set[Memory]:
        return {shadow for memory in self._outputs & self.owned for shadow in self._extras.shadows(memory)}

    def clear_private(self) -> None:
        def clear(shadow: Memory, indices: list[Value]) -> None:
            if len(indices) == len(shadow.shape):
                self._builder.store(shadow, indices, const(0, shadow.type))
            else:
                self._builder.for_(shadow.shape[len(indices)], (), lambda i: clear(shadow, [*indices, i]))

        for memory in self._private:
            for shadow in (*self._extras.shadows(memory), *self._extras.residues(memory)):
                clear(shadow, [])

    def _conjugated(self, memory: Memory, indices: Sequence[Value], share: Value) -> Value:
        """JAX's cotangent of a complex number is the conjugate of the pair of real ones."""
        if not (memory.is_complex and memory.scope is Scope.GLOBAL):
            return share
        return self._builder.select(self._builder.op("eq", indices[-1], 1), self._builder.op("neg", share), share)

    def add(self, memory: Memory, indices: Sequence[Value], shares: Sequence[Value]) -> None:
        builder, residues = self._builder, self._extras.residues(memory)
        if tables := self._extras.hash_tables(memory):
            for (keys, sums), share in zip(tables, shares):
                add_to_table(builder, keys, sums, memory, indices, self._conjugated(memory, indices, share))
            return
        update = self._update_owned if memory in self.owned else self._update_shared
        for direction, (shadow, share) in enumerate(zip(self._extras.shadows(memory), shares)):
            share = self._conjugated(memory, indices, share)
            if residues:
                add_in_memory(builder, shadow, residues[direction], indices, share, update)
            else:
                update("add", shadow, indices, share)

    def _update_shared(self, kind: str, shadow: Memory, indices: Sequence[Value], value: Value) -> Value:
        value = self._builder.pure("cast", (value,), shadow.type, SHARE if shadow.type is F64 else None)
        return self._builder.atomic(kind, shadow, indices, value)

    def _update_owned(self, kind: str, shadow: Memory, indices: Sequence[Value], value: Value) -> Value:
        builder, type = self._builder, adjoint_type(shadow.type)
        old = builder.load(shadow, indices)
        if kind == "add":
            value = builder.op("add", builder.cast(old, type), builder.cast(value, type))
        builder.store(shadow, indices, builder.cast(value, shadow.type))
        return old

    def undo_read(self, memory: Memory, indices: Sequence[Value], seen: Value, shares: Sequence[Value]) -> None:
        if memory in self.levelled:
            self._builder.atomic("exchange", self._extras.companion("level", memory), indices, seen)
        self.add(memory, indices, shares)

    def undo_write(self, op: Op, args: Sequence[Value], old: Value | None) -> Sequence[Value]:
        """The adjoint of the value that a store or atomic wrote."""
        builder, memory = self._builder, op.array
        indices, operands = args[: len(op.indices)], args[len(op.indices) :]
        shadows, zero = self._extras.shadows(memory), const(0, adjoint_type(memory.type))
        parts = [*shadows, *self._extras.residues(memory)]

        def joined(values: list[Value]) -> list[Value]:
            if residues := values[len(shadows) :]:
                return [builder.op("add", total, residue) for total, residue in zip(values, residues)]
            return [builder.cast(value, zero.type) for value in values]

        def take(contended: bool) -> list[Value]:
            if contended:
                return joined([self._update_shared("exchange", part, indices, zero) for part in parts])
            values = [builder.load(part, indices) for part in parts]
            for part in parts:
                builder.store(part, indices, const(0, part.type))
            return joined(values)

        shares: Sequence[Value]
        if old is None:
            # Items that all store one value in one cell must take its adjoint once.
            shares = take(op in self._repeated and memory not in self.owned)
        elif op.attr == "add":
            shares = joined([builder.load(part, indices) for part in parts])
        else:
            survived = replaced(builder, op.attr, old, operands)
            if memory in self.levelled:
                level = builder.load(self._extras.companion("level", memory), indices)
                survived = builder.op("and", survived, builder.op("eq", level, operands[-1]))
            shares = builder.if_(survived, lambda: take(memory in self.levelled), lambda: [zero] * len(shadows))
        return [self._conjugated(memory, indices, share) for share in shares]


def _repeated_stores(kernel: Kernel) -> set[Op]:
    """The stores whose cell is the same along some axis of the range, so that only a guard keeps items apart."""
    ops = list(kernel.body.walk())
    edges, repeated = list(dependences(ops)), set()
    stores = [op for op in ops if op.name == "store"]
    for number, axis in enumerate(kernel.axes):
        by_item, by_group = (
            reachable(edges, [op.result for op in ops if op.name in ("position", name) and op.attr == number])
            for name in ("local_id", "group_id")
        )
        for op in stores:
            across_items = axis.workgroup is not const(1) and by_item.isdisjoint(op.indices)
            if across_items or (op.array.scope is Scope.GLOBAL and by_group.isdisjoint(op.indices)):
                repeated.add(op)
    return repeated

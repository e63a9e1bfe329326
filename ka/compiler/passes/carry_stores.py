"""Carries round a counted loop what one trip stores and the next loads, as in a recurrence `x[k] = f(x[k - 1])`."""

from __future__ import annotations

from collections import Counter

from ka.compiler.analysis.affine import Affine, Form
from ka.compiler.analysis.memory_state import SYNCHRONISING
from ka.ir import Builder, Kernel, Op, Value, const


def carry_stores(kernel: Kernel) -> bool:
    """In place, after checks have left the loops. Returns whether it replaced loads, which are left as dead code."""
    carrier = _Carrier(kernel)
    for op in carrier.edit(kernel.body):
        if op.name == "for":
            carrier.carry(op)
    return carrier.changed


class _Carrier(Builder):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.forms = Affine()
        self.changed = False

    def carry(self, loop: Op) -> None:
        (body,) = loop.blocks
        stores = {op.array: op for op in body.ops if op.name == "store"}
        if not stores:
            return
        everything = list(body.walk())
        if any(op.name in SYNCHRONISING or op.name == "check" for op in everything):
            return
        writes = Counter(op.array for op in everything if op.name == "store")
        varying = {*body.params[1:], *(result for op in body.ops for result in op.results)}
        replaced: dict[Value, Value] = {}
        for op in body.ops:
            if op.name == "store":
                stores.pop(op.array, None)
            elif op.name == "load" and (store := stores.get(op.array)):
                alone = sum(writes[alias] for alias in self.kernel.aliases(op.array)) == 1
                if alone and (first := self._first_indices(op, store, body.params[0], varying)) is not None:
                    replaced[op.result] = self._add_carried(loop, op, first, store.args[-1])
        if replaced:
            self.changed = True
            for op in everything:
                op.args = tuple(replaced.get(arg, arg) for arg in op.args)
            for block in (body, *(inner for op in everything for inner in op.blocks)):
                block.yields = [replaced.get(value, value) for value in block.yields]

    def _first_indices(self, load: Op, store: Op, counter: Value, varying: set[Value]) -> list[Form] | None:
        """The load's indices on the first trip, if on every other they are those of the last trip's store."""
        firsts = []
        for loaded, stored in zip(load.indices, store.indices):
            form = self.forms[loaded]
            step = form.terms.get(counter, 0)
            if not varying.isdisjoint(form.terms) or self.forms.distance(stored, loaded) != step:
                return None
            firsts.append(form.plus(self.forms[counter], -step))
        return firsts

    def _add_carried(self, loop: Op, load: Op, first: list[Form], stored: Value) -> Value:
        memory, (body,) = load.array, loop.blocks
        loop.args += tuple(
            self.if_(
                self.op("lt", 0, loop.args[0]),
                lambda: [self.load(memory, [self.forms.emit(self, form) for form in first])],
                lambda: [const(0, memory.type)],
            )
        )
        loop.results += (Value(memory.type, loop),)
        body.params.append(Value(memory.type))
        body.yields.append(stored)
        return body.params[-1]

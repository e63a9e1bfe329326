"""Checks that a kernel is well formed: every value in scope, and every op as `ka.ir.ops` declares it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NoReturn

from ka.errors import InternalError
from ka.ir.nodes import Block, Const, Kernel, Op, Scope, Value
from ka.ir.ops import OPS, READS, WRITES, Stage
from ka.ir.types import BOOL, I64, Type

_well_typed: set[Hashable] = set()  # the forms of op that have passed, of which there are few


def verify(kernel: Kernel, stage: Stage | None = None, after: str = "") -> Kernel:
    """Return `kernel`, or raise `InternalError`. With no `stage` any op may appear. `after` is the last pass."""
    _Verifier(kernel, stage, after).visit(kernel.body)
    return kernel


class _Verifier:
    def __init__(self, kernel: Kernel, stage: Stage | None, after: str) -> None:
        self.kernel, self.stage, self.after = kernel, stage, after
        self.arrays = set(kernel.arrays)
        self.visible: set[Value] = set(kernel.scalars)
        self.visible.update(*kernel.axes, *(array.shape + array.strides for array in kernel.arrays))

    def visit(self, block: Block) -> None:
        visible, defined = self.visible, list(block.params)
        visible.update(defined)
        for op in block.ops:
            if not visible.issuperset(op.args):
                self._require_constants(op.args, op)
            if (form := self._form(op)) not in _well_typed:
                self._check_declaration(op)
                _well_typed.add(form)
            for inner in op.blocks:
                self.visit(inner)
            if op.memory and op.memory.scope is Scope.GLOBAL and op.memory not in self.arrays:
                self._refuse(op, "accesses an array that is not an argument")
            for result in op.results:
                if result in visible or result.op is not op:
                    self._refuse(op, "defines a value twice")
                visible.add(result)
            defined += op.results
        if not visible.issuperset(block.yields):
            self._require_constants(block.yields, None)
        visible.difference_update(defined)

    def _form(self, op: Op) -> Hashable:
        """All that decides whether an op fits its declaration."""
        if len(op.args) == 2 and len(op.results) == 1 and op.attr is op.memory is None and not op.blocks:  # most are
            return op.name, self.stage, op.args[0].type, op.args[1].type, op.results[0].type
        attr = op.attr if type(op.attr) is str else type(op.attr)
        form: list[object] = [op.name, self.stage, attr, op.memory and (op.memory.type, len(op.memory.shape))]
        for value in op.args:
            form.append(value.type)
        form.append("->")
        for value in op.results:
            form.append(value.type)
        for block in op.blocks:
            form += ("block", *_types(block.params), "->", *_types(block.yields))
        return tuple(form)

    def _require_constants(self, values: Iterable[Value], op: Op | None) -> None:
        for value in values:
            if type(value) is Const:
                self.visible.add(value)
            elif value not in self.visible:
                self._refuse(op, "uses a value that is not in scope")

    def _check_declaration(self, op: Op) -> None:
        declared = OPS[op.name]
        if self.stage and self.stage not in declared.stages:
            self._refuse(op, f"has no place in {self.stage} IR")
        signatures = (declared.signature, *declared.blocks)
        found: list[tuple[Sequence[Value], Sequence[Value]]] = [(op.args, op.results)]
        found += [(block.params, block.yields) for block in op.blocks]
        if not (
            len(found) == len(signatures)
            and bool(op.memory) == (op.name in READS | WRITES or "indices" in declared.signature)
            and any(isinstance(op.attr, kind) if type(kind) is type else op.attr == kind for kind in declared.attr)
            and all(
                self._matches(op, words.split(), _types(values))
                for signature, sides in zip(signatures, found)
                for words, values in zip(signature.split("->"), sides)
            )
            and (declared.rule is None or declared.rule(op))
        ):
            attr = "" if op.attr is None else f", with the attribute {op.attr!r}"
            self._refuse(op, f"is ill typed: {_types(op.args)} -> {_types(op.results)}{attr}")

    def _matches(self, op: Op, words: list[str], types: list[Type]) -> bool:
        results = _types(op.results)
        meanings: dict[str, Sequence[Type | None]] = {
            "bool": [BOOL],
            "i64": [I64],
            "T": results[:1] or [None],
            "Ts": results,
            "X": _types(op.args[:1]) or [None],
            "slot": [I64] if op.args and self.stage in ("gpu", None) else [],
            "...": [],
        }
        if op.memory:
            meanings.update(indices=[I64] * len(op.memory.shape), element=[op.memory.type])
        expected = [type for word in words for type in meanings[word]]
        return expected == (types[: len(expected)] if "..." in words else types)

    def _refuse(self, op: Op | None, problem: str) -> NoReturn:
        maker = f"ka's pass {self.after}" if self.after else "ka"
        message = f"{maker} made bad code for {self.kernel.name}: `{op.name if op else 'yield'}` {problem}."
        raise InternalError(f"{message} Please report this.", op.location if op else self.kernel.location)


def _types(values: Iterable[Value]) -> list[Type]:
    return [value.type for value in values]

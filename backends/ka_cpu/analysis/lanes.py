"""How each value differs between the lanes of a vector: not at all, by a fixed stride, or freely."""

from __future__ import annotations

import copy
from typing import NamedTuple, TypeAlias

from ka.ir import I64, Block, Const, Kernel, Op, Scope, Value
from ka.ir.ops import IDS

# A sum of products of uniform values, each with a factor. None: the lanes are unrelated.
Stride: TypeAlias = dict[tuple[Value, ...], int] | None
UNIFORM: Stride = {}
UNIT: Stride = {(): 1}
_MAX_TERMS = 6
USUALLY = "usually"  # the `attr` of an `if` made by `votes` or `unravel`
FIRST_LANE = "first lane"  # the `attr` of an `assume_uniform` that gives that lane's value to all


class Linear(NamedTuple):
    """An int64 as `offset` plus the sum of each term times its factor."""

    terms: dict[Value, int]
    offset: int

    def is_small(self, small: set[Value]) -> bool:
        """Whether it is far from wrapping round, given values that are."""
        return abs(self.offset) < 1 << 40 and all(abs(n) < 1 << 20 and term in small for term, n in self.terms.items())


def small_values(kernel: Kernel) -> set[Value]:
    """Ids and extents."""
    small = {op.results[0] for op in kernel.body.walk() if op.name in IDS}
    return small.union(*kernel.axes, *[array.shape for array in kernel.arrays])


def _scaled_sum(a: dict, b: dict, factor: int) -> dict:  # type: ignore[type-arg]
    total = dict(a)
    for key, number in b.items():
        total[key] = I64.wrap(total.get(key, 0) + factor * number)
    return {key: number for key, number in total.items() if number}


def _constant_factor(op: Op) -> int | None:
    """`n`, if the op multiplies its first operand by the constant `n`."""
    last = op.args[-1]
    if op.name == "neg":
        return -1
    if isinstance(last, Const) and op.name == "mul":
        return int(last.value)
    return 1 << last.value if isinstance(last, Const) and op.name == "shl" and 0 <= last.value < 63 else None


def hot_blocks(op: Op) -> list[Block]:
    """Those that most items run."""
    return list(op.blocks[: 1 if op.name == "versions" or op.attr == USUALLY else None])


class Lanes:
    """For lanes that run along `axis`. With no axis there is one lane, and everything is uniform."""

    def __init__(self, kernel: Kernel, axis: int | None, sees_groups: bool) -> None:
        self._kernel = kernel
        self._axis = axis
        self._sees_groups = sees_groups
        self._strides: dict[Value, Stride] = {}
        self._linear: dict[Value, Linear] = {}
        self.mostly_unit: set[Value] = set()  # wrapped or clamped indices, which are consecutive in most vectors
        self.counters: set[Value] = set()
        self._visit(kernel.body)

    @property
    def is_single(self) -> bool:
        return self._axis is None

    def along(self, loop: Op) -> Lanes:
        """For the body of a `for` whose trips are the lanes."""
        (body,), other = loop.blocks, copy.copy(self)
        other._axis, other._strides, other.mostly_unit = -1, {body.params[0]: UNIT}, set()
        other._visit(body)
        return other

    def stride(self, value: Value) -> Stride:
        return self._strides.get(value, UNIFORM)

    def is_uniform(self, value: Value) -> bool:
        return self._strides.get(value, UNIFORM) == UNIFORM

    def is_varying(self, value: Value) -> bool:
        return self._strides.get(value, UNIFORM) is None

    def linear(self, value: Value) -> Linear:
        if isinstance(value, Const):
            return Linear({}, value.value)
        return self._linear.get(value) or Linear({value: 1}, 0)

    def is_sum(self, value: Value) -> bool:
        """Whether `linear` breaks the value up."""
        return value in self._linear

    def diverges(self, op: Op) -> bool:
        """Whether lanes may go different ways at an `if`, `for` or `loop`."""
        return not self.is_uniform(op.blocks[0].yields[0] if op.name == "loop" else op.args[0])

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if op.name in ("for", "loop"):
                self._visit_loop(op)
            elif op.blocks:
                for inner in op.blocks:
                    self._visit(inner)
                for n, result in enumerate(op.results):
                    self._choose(result, op.args[0], op.blocks[0].yields[n], op.blocks[1].yields[n])
            elif op.name == "select":
                self._choose(op.result, *op.args)
            elif op.results:
                result = op.results[0]
                if result.type is I64 and op.args:
                    self._note_index(op)
                if self._axis is not None:
                    self._strides[result] = self._stride_of(op)

    def _choose(self, result: Value, condition: Value, a: Value, b: Value) -> None:
        same = self.is_uniform(condition) and self.stride(a) == self.stride(b)
        self._strides[result] = self.stride(a) if same else None
        if self._runs(a) or self._runs(b):
            self.mostly_unit.add(result)

    def _runs(self, value: Value) -> bool:
        return self.stride(value) == UNIT or value in self.mostly_unit

    def _visit_loop(self, op: Op) -> None:
        (body,) = op.blocks
        counted = op.name == "for"
        carried = body.params[counted:]
        self.counters.update(body.params[:counted])
        for param, initial in zip(carried, op.args[counted:]):
            if not self.is_varying(param):  # it stays so from an earlier visit, which keeps nests linear
                self._strides[param] = self.stride(initial)
        while True:
            self._visit(body)
            pairs = zip(carried, body.yields[not counted :])
            changed = [param for param, last in pairs if self.stride(param) not in (None, self.stride(last))]
            if not changed:
                break
            self._strides.update(dict.fromkeys(changed))
        for result, param in zip(op.results, carried):
            self._strides[result] = None if self.diverges(op) else self.stride(param)

    def _note_index(self, op: Op) -> None:
        first, last = self.linear(op.args[0]), self.linear(op.args[-1])
        if op.name in ("add", "sub"):
            sign = 1 if op.name == "add" else -1
            terms = _scaled_sum(first.terms, last.terms, sign)
            if len(terms) <= _MAX_TERMS:
                self._linear[op.result] = Linear(terms, I64.wrap(first.offset + sign * last.offset))
        elif factor := _constant_factor(op):
            self._linear[op.result] = Linear(_scaled_sum({}, first.terms, factor), I64.wrap(first.offset * factor))
        if op.name in ("add", "sub", "mod", "and", "min", "max", "abs"):
            if self._runs(op.args[0]) or (op.name not in ("sub", "mod") and self._runs(op.args[-1])):
                self.mostly_unit.add(op.result)

    def _stride_of(self, op: Op) -> Stride:
        name = op.name
        if name in ("position", "local_id"):
            return UNIT if op.attr == self._axis else UNIFORM
        if name == "group_reduce":
            return UNIFORM
        if name in ("in_range", "atomic") or (op.memory and op.memory.scope is Scope.PRIVATE):
            return None
        strides = [self._strides.get(arg, UNIFORM) for arg in op.args]
        if strides.count(UNIFORM) == len(strides):
            return UNIFORM
        if name == "assume_uniform":
            return (
                UNIFORM if self._sees_groups or op.attr == FIRST_LANE else strides[0]
            )  # else a vector may span groups
        a, b = strides[0], strides[-1]
        if op.result.type is not I64 or a is None or b is None:
            return None
        if name in ("add", "sub"):
            total = _scaled_sum(a, b, 1 if name == "add" else -1)
            return total if len(total) <= _MAX_TERMS else None
        if factor := _constant_factor(op):
            return _scaled_sum({}, a, factor)
        if name == "mul" and not (a and b):
            product = {(*key, op.args[1 if a else 0]): number for key, number in (a or b).items()}
            return product if all(len(key) <= _MAX_TERMS for key in product) else None
        return None

    def access_stride(self, op: Op) -> Stride:
        """How far apart, in elements, the lanes of a load, store or atomic are."""
        total: dict[tuple[Value, ...], int] = {}
        for index, step in zip(op.indices, op.array.strides):
            stride = self.stride(index)
            if stride is None:
                return None
            if isinstance(step, Const):
                total = _scaled_sum(total, stride, step.value)
            else:
                total = _scaled_sum(total, {(*key, step): number for key, number in stride.items()}, 1)
        return total

    def is_mostly_unit(self, op: Op) -> bool:
        """Whether an access with unrelated lanes is worth testing for consecutive ones."""
        moving = [(index, step) for index, step in zip(op.indices, op.array.strides) if not self.is_uniform(index)]
        return len(moving) == 1 and moving[0][0] in self.mostly_unit and getattr(moving[0][1], "value", 0) == 1

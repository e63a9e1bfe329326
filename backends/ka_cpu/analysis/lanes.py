"""How each value differs between the lanes of a vector: not at all, by a fixed stride, or freely."""

from __future__ import annotations

import copy
from typing import TypeAlias

from ka.compiler.analysis.affine import Affine, Form, Polynomials, combination, summands
from ka.compiler.analysis.linear import ONE, ZERO, LinearForm
from ka.ir import I64, Block, Const, Kernel, Op, Scope, Value
from ka.ir.hints import FIRST_LANE, USUALLY
from ka.ir.ops import IDS, LOOPS

Stride: TypeAlias = Form | None  # a polynomial in uniform values; None if the lanes are unrelated
UNIFORM: Form = ZERO
UNIT: Form = ONE
_MAX_TERMS = 6


def is_small(form: Form, small: set[Value]) -> bool:
    """Whether it is far from wrapping round, given values that are."""
    return abs(form.constant) < 1 << 40 and all(abs(n) < 1 << 20 and term in small for term, n in form.terms.items())


def small_values(kernel: Kernel) -> set[Value]:
    """Ids and extents."""
    small = {op.results[0] for op in kernel.body.walk() if op.name in IDS}
    return small.union(*kernel.axes, *[array.shape for array in kernel.arrays])


def hot_blocks(op: Op) -> list[Block]:
    """Those that most items run."""
    return list(op.blocks[: 1 if op.name == "versions" or op.attr == USUALLY else None])


class Lanes:
    """For lanes that run along `axis`. With no axis there is one lane, and everything is uniform."""

    def __init__(self, kernel: Kernel, axis: int | None, sees_groups: bool) -> None:
        self._kernel = kernel
        self._axis = axis
        self._sees_groups = sees_groups
        self._strides: dict[Value, Stride] = {}  # of the values that are not uniform
        self._products = Polynomials()
        self.forms = Affine(_MAX_TERMS, is_atom=lambda value: value.type is not I64)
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
        return value not in self._strides

    def is_strided(self, value: Value) -> bool:
        return self._strides.get(value) is not None

    def is_varying(self, value: Value) -> bool:
        return self._strides.get(value, UNIFORM) is None

    def is_sum(self, value: Value) -> bool:
        """Whether `forms` breaks the value up."""
        return value.type is I64 and value not in self.forms[value].terms

    def factors(self, term: Value) -> tuple[Value, ...]:
        """The uniform values whose product is a term of a stride."""
        return self._products.factors(term)

    def diverges(self, op: Op) -> bool:
        """Whether lanes may go different ways at an `if`, `for` or `loop`."""
        return not self.is_uniform(op.blocks[0].yields[0] if op.name == "loop" else op.args[0])

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if op.name in LOOPS:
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
                if result.type is I64 and op.name in ("add", "sub", "mod", "and", "min", "max", "abs"):
                    if self._runs(op.args[0]) or (op.name not in ("sub", "mod") and self._runs(op.args[-1])):
                        self.mostly_unit.add(result)
                if self._axis is not None:
                    self._set(result, self._stride_of(op))

    def _set(self, value: Value, stride: Stride) -> None:
        if stride is None or stride.terms or stride.constant:
            self._strides[value] = stride
        else:
            self._strides.pop(value, None)

    def _choose(self, result: Value, condition: Value, a: Value, b: Value) -> None:
        same = self.is_uniform(condition) and self.stride(a) == self.stride(b)
        self._set(result, self.stride(a) if same else None)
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
                self._set(param, self.stride(initial))
        while True:
            self._visit(body)
            pairs = zip(carried, body.yields[not counted :])
            changed = [param for param, last in pairs if self.stride(param) not in (None, self.stride(last))]
            if not changed:
                break
            self._strides.update(dict.fromkeys(changed))
        for result, param in zip(op.results, carried):
            self._set(result, None if self.diverges(op) else self.stride(param))

    def _stride_of(self, op: Op) -> Stride:
        name = op.name
        if name in ("position", "local_id"):
            return UNIT if op.attr == self._axis else UNIFORM
        if name == "group_reduce":
            return UNIFORM
        if name in ("in_range", "atomic") or (op.memory and op.memory.scope is Scope.PRIVATE):
            return None
        if self._strides.keys().isdisjoint(op.args):
            return UNIFORM
        if name == "assume_uniform":  # in a kernel that cannot see its groups, a vector may span several
            return UNIFORM if self._sees_groups or op.attr == FIRST_LANE else self.stride(op.args[0])
        if op.result.type is not I64 or any(map(self.is_varying, op.args)):
            return None
        if parts := summands(op.result):
            total = combination(parts, lambda part: self.stride(part) or UNIFORM)
        elif name == "mul" and any(map(self.is_uniform, op.args)):
            moving, fixed = op.args[::-1] if self.is_uniform(op.args[0]) else op.args
            total = self._times(self.stride(moving) or UNIFORM, fixed)
        else:
            return None
        is_short = len(total.terms) <= _MAX_TERMS and all(len(self.factors(term)) <= _MAX_TERMS for term in total.terms)
        return total.wrapped(I64) if is_short else None

    def _times(self, stride: Form, factor: Value) -> Form:
        if isinstance(factor, Const):
            return stride * int(factor.value)
        return self._products.product(stride, LinearForm({factor: 1}))

    def access_stride(self, op: Op) -> Stride:
        """How far apart, in elements, the lanes of a load, store or atomic are."""
        total = UNIFORM
        for index, step in zip(op.indices, op.array.strides):
            if (stride := self.stride(index)) is None:
                return None
            if stride is not UNIFORM:
                total = (total + self._times(stride, step)).wrapped(I64)
        return total

    def is_mostly_unit(self, op: Op) -> bool:
        """Whether an access with unrelated lanes is worth testing for consecutive ones."""
        moving = [(index, step) for index, step in zip(op.indices, op.array.strides) if not self.is_uniform(index)]
        return len(moving) == 1 and moving[0][0] in self.mostly_unit and getattr(moving[0][1], "value", 0) == 1

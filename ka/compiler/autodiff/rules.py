"""Puts the tangent maps of ruled calls into a kernel that is about to be differentiated.

Note: rules. A map is linear, so its derivative at a tangent of zero is the map itself, and reverse mode transposes
it like any other code. `once` ops give those zeros the arguments' derivatives, hold the map's other inputs still, and
give the results the map's derivative. They go when this differentiation is done. What is left is the map applied to
real tangents, as ordinary code on results that still have their rule, so the next order does the same again.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from ka.compiler.autodiff.activity import Carrier, find_active
from ka.compiler.autodiff.hoist_indices import hoist_indices
from ka.compiler.autodiff.interface import Request
from ka.compiler.autodiff.splicing import splice
from ka.compiler.passes.pipeline import tidy
from ka.errors import DifferentiationError
from ka.ir import Kernel, Op, Rewriter, Value, const

_MAX_DEPTH = 8  # of maps that apply ruled functions to their tangents


def apply_rules(kernel: Kernel, request: Request) -> tuple[Kernel, set[Carrier]]:
    """A kernel in which no `rule` op is active, and what is."""
    for _ in range(_MAX_DEPTH):
        active = find_active(kernel, request)
        needed = [op for op in kernel.body.walk() if op.name == "rule" and op.result in active]
        if not needed:
            return kernel, active
        kernel = tidy(hoist_indices(_RuleApplier(kernel, active).run()))
    raise DifferentiationError(f"the rule of {needed[0].attr.name} applies itself to a tangent.", needed[0].location)


def drop_used_rules(kernel: Kernel) -> Kernel:
    return _OnceDropper(kernel).run() if "once" in kernel.body.op_names() else kernel


class _RuleApplier(Rewriter):
    def __init__(self, source: Kernel, active: Container[Carrier]) -> None:
        super().__init__(source)
        self._active = active
        self._results: dict[Value, list[Value]] = {}

    def _once(self, value: Value, *follows: Value) -> Value:
        terms = [term for other in follows for term in (other, const(1, value.type))]
        return self.pure("once", (value, *terms), value.type) if value.type.is_float else value

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "ruled" and op.args[1] in self._results:
            return [self._results[op.args[1]][op.attr]]
        if op.name != "rule" or op.result not in self._active:
            return self.copy(op, args)
        (token,), body = self.copy(op, args), op.attr.body
        results = [self.pure("ruled", (y, token), y.type, n) for n, y in enumerate(args[: len(body.yields)])]
        still = [self._once(value) for value in (*results, *args[len(results) :])]
        zeros = [self._once(const(0, args[n].type), *[args[n]] * (op.args[n] in self._active)) for n in op.attr.moving]
        self._results[op.result] = list(map(self._once, results, splice(self, body, [*still, *zeros])))
        return (token,)


class _OnceDropper(Rewriter):
    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        return args[:1] if op.name == "once" else self.copy(op, args)

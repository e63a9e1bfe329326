"""Transcendental functions as branch-free basic ops, so that they vectorise with the rest of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module

from ka.ir import F32, F64, Kernel, Op, Rewriter, Value

_MODULES = {
    **dict.fromkeys(("exp", "exp2", "expm1", "sinh", "cosh", "tanh", "erf", "erfc"), "exponentials"),
    **dict.fromkeys(("log", "log2", "log10", "log1p", "asinh", "acosh", "atanh", "cbrt", "pow"), "logarithms"),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot"), "trigonometry"),
}
_FUNCTIONS = {*_MODULES, "gamma", "lgamma"}


def expand_math(kernel: Kernel, has_fma: bool) -> Kernel:
    """Rewrite the math ops that have an inline form. The backend calls libm for the rest.

    The inline forms owe their accuracy to fused multiply-adds, so a CPU without them gets none.
    """
    if _FUNCTIONS.isdisjoint(kernel.body.op_names()):
        return kernel
    return _Expander(kernel, has_fma).run()


class _Expander(Rewriter):
    def __init__(self, source: Kernel, has_fma: bool) -> None:
        super().__init__(source)
        self.has_fma = has_fma

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name in _MODULES and self.has_fma:
            from ka_cpu.passes.vector_math.values import MathValue

            module = import_module(f"{__name__}.{_MODULES[op.name]}")
            function: Callable[..., MathValue] = getattr(module, "power" if op.name == "pow" else op.name)
            return [function(*(MathValue(self, arg) for arg in args)).value]
        if op.name in _FUNCTIONS and op.result.type is F32:  # some of libm's float32 forms are over 4 ULP
            return [self.cast(self.op(op.name, *(self.cast(arg, F64) for arg in args)), F32)]
        if op.name == "cbrt":
            from ka_cpu.passes.vector_math.logarithms import refined_cbrt
            from ka_cpu.passes.vector_math.values import MathValue

            return [refined_cbrt(MathValue(self, args[0])).value]
        return self.copy(op, args)

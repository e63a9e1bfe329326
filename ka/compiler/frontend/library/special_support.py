"""What the special functions need that the kernel language has no spelling for."""

from __future__ import annotations

from typing import Any

from ka.compiler.frontend import arithmetic
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import parts_as
from ka.compiler.frontend.library.special_coefficients import POLYNOMIALS
from ka.compiler.frontend.values import Builtin, Number, number
from ka.ir import Value, const


def _polynomial(t: Trace, name: str, u: Any) -> Any:
    kind = arithmetic.kind(u)
    centre, coefficients = POLYNOMIALS[name, kind.type.bits]
    offset = t.op("sub", parts_as(t, u, kind)[0], centre)
    total: Value = const(coefficients[0], kind.type)
    for coefficient in coefficients[1:]:
        total = t.op("add", t.op("mul", total, offset), coefficient)
    return number(kind, total)


def _with_derivatives(t: Trace, x: Any, values: tuple[Any, Any, Any]) -> Any:
    """The first of `values`, whose first two derivatives in `x` are the others. Unused ones are dropped later."""
    kind = arithmetic.kind(x)
    slope: Value = const(0, kind.type)
    problem: str | None = "this special function has only two orders of derivative. Give it an ad.custom_rule."
    for value in reversed(values):
        part = parts_as(t, value, kind)[0]
        slope = t.emit("custom", (part, *x.parts, slope), (kind.type,), attr=problem)[0] if type(x) is Number else part
        problem = None
    return number(kind, slope)


polynomial: Any = Builtin(_polynomial)
with_derivatives: Any = Builtin(_with_derivatives)
fused: Any = Builtin(lambda t, a, b, c: arithmetic.apply(t, "fma", arithmetic.kind(a), a, b, c))

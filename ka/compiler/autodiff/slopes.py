"""Spells the partial derivatives of `ka.ir.ops` as IR, for both modes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

from ka.ir import BOOL, Builder, Const, Op, Type, Value, const
from ka.ir.ops import ELEMENTWISE


def _operator(name: str, reflected: bool = False) -> Callable[[_SlopeValue, Any], _SlopeValue]:
    def apply(self: _SlopeValue, other: Any) -> _SlopeValue:
        operands = self.value, other.value if isinstance(other, _SlopeValue) else other
        return _SlopeValue(self.builder, self.builder.op(name, *operands[:: -1 if reflected else 1]))

    return apply


class _SlopeValue:
    """A value with Python's operators, so that the table reads as mathematics."""

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder = builder
        self.value = value

    def like(self, number: float) -> _SlopeValue:
        return _SlopeValue(self.builder, const(number, self.value.type))

    def __neg__(self) -> _SlopeValue:
        return _SlopeValue(self.builder, self.builder.op("neg", self.value))

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)


# The asymptotic series of the digamma function, in powers of 1 / x**2: Bernoulli numbers B(2k) over 2k.
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
_DIGAMMA_SHIFT = 10  # from here on the series is exact in float64


class _Functions:
    """The `m` of the table: every op by its name, and the few functions that only slopes need."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *terms: _SlopeValue(self._builder, self._builder.op(name, *(term.value for term in terms)))

    def select(self, condition: _SlopeValue, a: _SlopeValue, b: _SlopeValue) -> Any:
        return _SlopeValue(self._builder, self._builder.select(condition.value, a.value, b.value))

    def mul_zero(self, a: _SlopeValue, b: _SlopeValue) -> Any:
        return _SlopeValue(self._builder, chain(self._builder, a.value, b.value))

    def sign(self, x: _SlopeValue) -> Any:
        zero = x.like(0)
        return self.select(self.lt(zero, x), x.like(1), self.select(self.lt(x, zero), x.like(-1), zero))

    def sech_squared(self, x: _SlopeValue) -> Any:
        # Not `abs`, whose slope at 0 is a convention.
        decay = self.exp(self.select(self.lt(x, x.like(0)), 2 * x, -2 * x))
        return 4 * decay / ((1 + decay) * (1 + decay))

    def digamma(self, x: _SlopeValue) -> Any:
        reflected = self.lt(x, x.like(0.5))
        z = self.select(reflected, 1 - x, x)
        far = z + _DIGAMMA_SHIFT
        power, series = 1 / (far * far), x.like(0)
        for coefficient in reversed(_DIGAMMA_SERIES):
            series = (series + coefficient) * power
        total = self.log(far) - 0.5 / far - series
        for step in reversed(range(_DIGAMMA_SHIFT)):
            total = total - 1 / (z + step)
        return self.select(reflected, total - math.pi / self.tan(math.pi * (x - self.rint(x))), total)


def chain(builder: Builder, a: Value, b: Value) -> Value:
    """A chain-rule product, which is zero if either factor is.

    Any derivative may be infinite, having come through memory from a square root at zero, so only a
    constant factor allows the plain product.
    """
    for factor, other in ((a, b), (b, a)):
        if isinstance(factor, Const) and math.isfinite(factor.value) and factor.value:
            return builder.op("neg", other) if factor.value == -1 else builder.op("mul", other, factor)
    return builder.op("mul_zero", a, b)


def adjoint_type(type: Type) -> Type:
    """Adjoints of float16 are float32, so that their sums are rounded only when they are stored."""
    return type.computed


Linear: TypeAlias = Callable[[Value], Value]


def linearize(builder: Builder, op: Op, args: Sequence[Value], result: Value) -> list[tuple[Value, Linear]]:
    """For a pure op: each old operand, and the product with its slope. The product takes any float type."""

    def times(*factors: Value) -> Linear:
        return lambda derivative: reduce(partial(chain, builder), factors, builder.cast(derivative, factors[0].type))

    def as_values(slope: Any) -> list[Value]:
        factors = slope if isinstance(slope, tuple) else (slope,)
        return [factor.value if isinstance(factor, _SlopeValue) else const(factor, result.type) for factor in factors]

    def masked(taken: bool) -> Linear:
        def apply(derivative: Value) -> Value:
            zero = const(0, derivative.type)
            return builder.select(args[0], *((derivative, zero) if taken else (zero, derivative)))

        return apply

    def guarded(derivative: Value) -> Value:
        builder.emit("check", (builder.op("or", args[1], builder.op("eq", derivative, 0)),), attr=op.attr)
        return builder.pure("guarded", (derivative, args[1]), derivative.type, op.attr)

    if op.name == "guarded":
        return [(op.args[0], guarded)]
    if op.name == "select":
        return [(op.args[1], masked(True)), (op.args[2], masked(False))]
    if op.name in ("cast", "assume_uniform"):
        return [(op.args[0], lambda derivative: derivative)]
    if op.name in ("custom", "once"):
        return [(operand, times(slope)) for operand, slope in zip(op.args[1::2], args[2::2])]
    partials = ELEMENTWISE[op.name].partials
    assert partials is not None
    slopes = partials(_Functions(builder), *(_SlopeValue(builder, value) for value in (result, *args)))
    return [(operand, times(*as_values(slope))) for operand, slope in zip(op.args, slopes) if slope is not None]


def winner_share(builder: Builder, x: Value, extreme: Value, *width: Value) -> Value:
    """The slope of a group's or a run's minimum or maximum in this item's `x`: tied winners share evenly."""
    wins = builder.select(builder.op("eq", x, extreme), const(1, x.type), const(0, x.type))
    (winners,) = builder.emit("run_reduce" if width else "group_reduce", (wins, *width), (x.type,), attr="add")
    return builder.op("div", wins, builder.op("max", winners, 1))


def replaced(builder: Builder, kind: str, old: Value, operands: Sequence[Value]) -> Value:
    """Whether an atomic other than an add left its own value in the cell. On a tie the cell keeps its own."""
    if kind == "exchange":
        return const(True, BOOL)
    if kind == "cas":
        bits = Type(f"uint{old.type.bits}")
        return builder.op("eq", builder.bitcast(old, bits), builder.bitcast(operands[0], bits))
    return builder.op("lt", *((old, operands[0]) if kind == "max" else (operands[0], old)))

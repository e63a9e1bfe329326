"""Rounding to odd, after which a second rounding to a narrower type gives what a single one would."""

from __future__ import annotations

from ka.ir import F32, F64, I32, Builder, Value, const

_STEP = 12  # so an integer keeps between 12 and 24 of its bits


def round_to_odd(b: Builder, x: Value) -> Value:
    """A float32 that rounds to the same bfloat16 as `x`."""
    if x.type is F64:
        near = b.cast(x, F32)
        size, wanted = b.op("abs", b.cast(near, F64)), b.op("abs", x)
        is_above, is_below = b.op("lt", wanted, size), b.op("lt", size, wanted)
        bits = b.op("sub", b.bitcast(near, I32), b.cast(is_above, I32))
        return b.bitcast(b.op("or", bits, b.cast(b.op("or", is_above, is_below), I32)), F32)
    if x.type.is_integer and x.type.size >= 4:
        lost: Value = const(0, x.type)
        for bits_lost in range(_STEP, x.type.bits - _STEP, _STEP):
            limit = 1 << bits_lost + _STEP
            is_large = b.op("le", limit, x)
            if x.type.kind == "i":
                is_large = b.op("or", is_large, b.op("le", x, -limit))
            lost = b.select(is_large, const((1 << bits_lost) - 1, x.type), lost)
        x = b.op("and", b.op("or", x, b.op("add", b.op("and", x, lost), lost)), b.op("not", lost))
    return b.cast(x, F32)

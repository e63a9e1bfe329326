"""Sums in a window of bins that follows the largest share, after Demmel and Nguyen's reproducible summation.

The exponents are cut into bins of 28 bits, and a share into whole numbers of the units of two or three adjacent bins.
A cell has that many *slots*. Each holds the exact sum of the highest bin that has been offered to it, whatever the
order, with the bin's tag in its low bits. The cell's value is what the array itself holds, plus its slots.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ka.compiler.ordering.floats import BIAS, exponent_field, power_of_two, scaled, with_one_nan
from ka.ir import F32, I32, I64, Builder, Memory, Type, Value, const
from ka.ir.sites import TextSite

_WIDTH, _TAG_BITS = 28, 7
_TAG = (1 << _TAG_BITS) - 1
_FULL = "deterministic mode has no room for so many adds to one cell of {}. Sum some of them in a variable first."


def slot_count(precision: Type) -> int:
    return 2 if precision is F32 else 3


def add(b: Builder, array: Memory, slots: Memory, indices: Sequence[Value], share: Value) -> None:
    type, count = share.type, slot_count(share.type)
    field = exponent_field(b, share)

    def add_finite() -> None:
        top = b.op("floordiv", field, _WIDTH)
        rest = b.op("mul", share, power_of_two(b, b.op("sub", BIAS[type], b.op("mul", top, _WIDTH)), type))
        for n in range(count):
            whole = b.op("rint", rest)
            tag = b.op("add", top, count - n)
            cell = [b.cast(b.op("mod", tag, count), I64), *indices]
            piece = b.cast(b.cast(whole, I32), I64)
            b.when(b.op("ne", piece, 0), partial(_offer, b, array, slots, cell, b.cast(tag, I64), piece))
            rest = b.op("mul", b.op("sub", rest, whole), 2.0**_WIDTH)

    def add_other() -> None:
        b.atomic("add", array, indices, b.cast(share, array.type))

    b.if_(b.op("le", field, 2 * BIAS[type]), add_finite, add_other)


def _offer(b: Builder, array: Memory, slots: Memory, cell: Sequence[Value], tag: Value, piece: Value) -> None:
    step = b.op("shl", piece, _TAG_BITS)

    def attempt(seen: Value) -> list[Value]:
        held = b.op("and", seen, _TAG)
        kept = b.select(b.op("eq", held, tag), b.op("add", seen, step), seen)
        found = b.atomic("cas", slots, cell, seen, b.select(b.op("lt", held, tag), b.op("or", step, tag), kept))
        return [b.op("ne", found, seen), found]

    (before,) = b.loop([b.load(slots, cell)], attempt)  # a stale guess only costs a trip
    has_room = b.op("lt", b.op("abs", before), (1 << 63) - (1 << _WIDTH + _TAG_BITS + 1))
    b.emit("check", [has_room], attr=TextSite("LaunchError", (_FULL.format(array.name),), b.location))


def total(b: Builder, base: Value, slots: Sequence[Value], precision: Type, wide: Type) -> Value:
    """Of the type of `base`."""
    value: Value = const(-0.0, wide)
    for word in slots:
        number = b.op("sub", b.cast(b.op("and", word, _TAG), I32), len(slots))
        exponent = b.op("sub", b.op("mul", number, _WIDTH), BIAS[precision])
        value = b.op("add", value, scaled(b, b.cast(b.op("shr", word, _TAG_BITS), wide), exponent))
    return b.cast(with_one_nan(b, b.op("add", b.cast(base, wide), value)), base.type)

"""Long sums of float32 shares. They run in float64, or are *compensated* on a device that has none.

A compensated sum is a float32 total, and a *residue* that gathers what the total's rounding lost. Derivatives pass
through the total alone, as they would if it were exact.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ka.ir import BOOL, F32, Builder, Memory, Type, Value, const
from ka.ir.sites import check_index

_GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, whose multiples spread evenly
_CARRY = 2.0**-18  # a residue past this part of its total joins it, before it starts to lose digits itself


def _lost(builder: Builder, a: Value, b: Value) -> Value:
    """What `a + b` rounds away, by Knuth's two-sum. Zero if the sum is not finite."""
    a, b = (builder.pure("stop_gradient", (value,), value.type) for value in (a, b))
    builder.kernel.fastmath = False  # which would cancel all of this
    total = builder.op("add", a, b)
    from_b = builder.op("sub", total, a)
    from_a = builder.op("sub", total, from_b)
    lost = builder.op("add", builder.op("sub", a, from_a), builder.op("sub", b, from_b))
    return builder.select(builder.op("eq", lost, lost), lost, const(0, lost.type))


def summed(builder: Builder, a: Value, b: Value) -> Value:
    return builder.op("or" if a.type is BOOL else "add", a, b)


class LoopSums:
    """What a loop carries to sum its trips' shares, which have the types of `zeros`. A short one has no `sum_type`."""

    def __init__(self, builder: Builder, zeros: Sequence[Value], sum_type: Type | None) -> None:
        self._builder, self._zeros = builder, zeros
        self._compensated = sum_type is F32
        totals = [const(0, sum_type) if sum_type and zero.type.is_float else zero for zero in zeros]
        self.initial = totals * (1 + self._compensated)

    def add(self, carried: Sequence[Value], shares: Sequence[Value | None]) -> list[Value]:
        builder, after = self._builder, list(carried)
        for n, share in enumerate(shares):
            if share is not None:
                after[n] = summed(builder, carried[n], builder.cast(share, carried[n].type))
                if self._compensated and share.type.is_float:
                    total, at = after[n], len(shares) + n
                    residue = builder.op("add", carried[at], _lost(builder, carried[n], share))
                    after[n], after[at] = builder.op("add", total, residue), _lost(builder, total, residue)
        return after

    def finish(self, results: Sequence[Value]) -> list[Value]:
        return [self._builder.cast(total, zero.type) for total, zero in zip(results, self._zeros)]


def add_in_memory(builder: Builder, totals: Memory, residues: Memory, indices: Sequence[Value], share: Value,
                  update: Callable[[str, Memory, Sequence[Value], Value], Value]) -> None:  # fmt: skip
    """`update` is `Builder.atomic`, or does the same for a cell that the item owns."""

    def add(value: Value) -> tuple[Value, Value]:
        total = update("add", totals, indices, value)
        return total, update("add", residues, indices, _lost(builder, total, value))

    total, residue = add(share)
    is_large = builder.op("lt", builder.op("mul", builder.op("abs", total), _CARRY), builder.op("abs", residue))
    builder.when(is_large, lambda: add(update("exchange", residues, indices, const(0, share.type))))


def add_to_table(builder: Builder, keys: Memory, sums: Memory, array: Memory, indices: Sequence[Value],
                 share: Value) -> None:  # fmt: skip
    """Open addressing, in a table whose size is a power of two."""
    if builder.kernel.boundscheck:
        check_index(builder, array.name, list(indices[: array.ndim]), list(array.shape[: array.ndim]))
    rank: Value = const(0)
    for index, extent in zip(indices, array.shape):
        rank = builder.op("add", builder.op("mul", rank, extent), index)
    key, mask = builder.op("add", rank, 1), builder.op("sub", keys.shape[0], 1)

    def probe(before: Value) -> list[Value]:
        slot = builder.op("and", builder.op("add", before, 1), mask)
        found = builder.atomic("cas", keys, [slot], const(0), key)
        return [builder.op("and", builder.op("ne", found, 0), builder.op("ne", found, key)), slot]

    (slot,) = builder.loop([builder.op("shr", builder.op("mul", key, _GOLDEN), 32)], probe)
    builder.atomic("add", sums, [slot], builder.cast(share, sums.type))

"""Loads and stores the numbers of arguments that are not aligned as several smaller words, which are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ka.ir import I64, Const, Kernel, Memory, Op, Param, Rewriter, Scope, Type, Value, const


class Words(NamedTuple):
    size: int  # in bytes
    usual: tuple[int, ...]  # a guess at each of the array's strides, in words; 0 for none


def split_words(kernel: Kernel, words: Mapping[int, Words]) -> Kernel:
    """The arrays at these positions, which have no atomics, gain a last axis that counts the words of an element."""
    return _WordSplitter(kernel, words).run()


class _WordSplitter(Rewriter):
    def __init__(self, source: Kernel, words: Mapping[int, Words]) -> None:
        super().__init__(source)
        self.split: dict[Memory, Memory] = {}
        for position, (size, usual) in words.items():
            old = source.arrays[position]
            count, strides = old.type.size // size, list[Value]()
            for axis, step in enumerate(old.strides[: old.ndim]):
                stride = Param(I64, f"{old.name}.word_strides[{axis}]")
                stride.usual = usual[axis] or None
                strides.append(const(step.value * count) if isinstance(step, Const) else stride)
            shape = *old.shape[: old.ndim], const(count * (1 + old.is_complex))
            new = Memory(old.name, Scope.GLOBAL, Type(f"uint{8 * size}"), shape, (*strides, const(1)))
            self.kernel.arrays[position] = self.split[old] = new

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.memory not in self.split:
            return self.copy(op, args)
        old, new = op.array, self.split[op.array]
        count, bits = old.type.size // new.type.size, Type(f"uint{old.type.bits}")
        first = self.op("mul", args[old.ndim], count) if old.is_complex else const(0)
        places = [(*args[: old.ndim], self.op("add", first, n)) for n in range(count)]
        shifts = [const(n * new.type.bits, bits) for n in range(count)]  # every device is little-endian
        if op.name == "store":
            whole = self.bitcast(args[-1], bits)
            for place, shift in zip(places, shifts):
                self.store(new, place, self.cast(self.op("shr", whole, shift), new.type))
            return ()
        total: Value = const(0, bits)
        for place, shift in zip(places, shifts):
            total = self.op("or", total, self.op("shl", self.cast(self.load(new, place), bits), shift))
        return [self.bitcast(total, old.type)]

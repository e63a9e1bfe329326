"""Forms of a kernel for arguments that are not aligned, and have no atomics."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

from ka.ir import I64, Const, Kernel, Memory, Op, Param, Rewriter, Scope, Type, Value, const


def with_byte_strides(kernel: Kernel, positions: Sequence[int]) -> Kernel:
    """For a device that can load and store at any address."""
    other, changed = Rewriter(kernel).run(), {}
    for position in positions:
        old = kernel.arrays[position]
        new = other.arrays[position] = changed[old] = copy.copy(old)
        strides = [Param(I64, f"{old.name}.byte_strides[{axis}]") for axis in range(old.ndim)]
        new.strides, new.stride_bytes = (*strides, *[const(old.type.size)] * old.is_complex), 1
    for op in other.body.walk():
        op.memory = op.memory and changed.get(op.memory, op.memory)
    return other


def split_words(kernel: Kernel, words: Mapping[int, int]) -> Kernel:
    """The arrays at these positions gain a last axis, along which an element lies as words of that many bytes."""
    return _WordSplitter(kernel, words).run()


class _WordSplitter(Rewriter):
    def __init__(self, source: Kernel, words: Mapping[int, int]) -> None:
        super().__init__(source)
        self.split: dict[Memory, Memory] = {}
        for position, size in words.items():
            old = source.arrays[position]
            count, strides = old.type.size // size, list[Value]()
            for axis, step in enumerate(old.strides[: old.ndim]):
                stride = Param(I64, f"{old.name}.word_strides[{axis}]")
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

"""Which lanes are on. Only pure ops ever run with none on, so a uniform load or check needs no guard."""

from __future__ import annotations

from ka.ir import BOOL, I32
from ka_cpu.llvm.writer import Reg, Writer, constant, spell, table


class Mask:
    def __init__(self, writer: Writer, flags: Reg, count: Reg | None = None, bits: Reg | None = None) -> None:
        self._writer = writer
        self.flags = flags
        self.lanes = flags.lanes
        self.is_full = bool(flags.number)
        self.is_prefix = count is not None and not self.is_full
        self._count = count  # if set, just the first `count` lanes are on
        self._bits = bits

    @staticmethod
    def full(writer: Writer, lanes: int) -> Mask:
        return Mask(writer, constant(True, BOOL, lanes), constant(lanes))

    @staticmethod
    def prefix(writer: Writer, lanes: int, count: Reg) -> Mask:
        """The first `count` lanes, for `0 < count <= lanes`."""
        if count.number == lanes:
            return Mask.full(writer, lanes)
        return Mask(writer, lanes_below(writer, lanes, count), count)

    @staticmethod
    def from_bits(writer: Writer, lanes: int, bits: Reg) -> Mask:
        word = bits if lanes == 64 else writer.pure(bits.type, 1, f"trunc {bits} to i{lanes}", bits)
        flags = writer.pure(BOOL, lanes, f"bitcast i{lanes} {word.text} to {spell(BOOL, lanes)}", word)
        return Mask(writer, flags, bits=bits)

    def within(self, flags: Reg) -> Mask:
        return Mask(self._writer, self._writer.both(self.flags, flags))

    @property
    def bits(self) -> Reg:
        return self._bits or self._writer.bits(self.flags)

    @property
    def all_on(self) -> Reg:
        if self._count is None:
            return self._writer.compare("eq", self.bits, (1 << self.lanes) - 1)
        if self._count.number is None:
            return self._writer.compare("eq", self._count, self.lanes)
        return constant(self.is_full, BOOL)

    @property
    def first(self) -> Reg:
        return constant(0) if self._count else self._writer.lowest(self.bits)

    @property
    def last(self) -> Reg:
        if self._count:
            return self._writer.add(self._count, -1)
        return self._writer.binary("xor", self._writer.intrinsic("ctlz", self.bits, constant(True, BOOL)), 63)

    def any_of(self, flags: Reg) -> Reg:
        return self._writer.any(self._writer.both(self.flags, flags))


def lanes_below(writer: Writer, lanes: int, count: Reg) -> Reg:
    """Flags for the first `count` lanes, where `count` fits an int32."""
    if count.number is not None:
        return table([lane < count.number for lane in range(lanes)], BOOL)
    return writer.compare("slt", table(range(lanes), I32), writer.splat(writer.convert("trunc", count, I32), lanes))

"""What all parts of one kernel's code share: the analyses, the arguments, and where each array lies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ka.abi.block import layout
from ka.compiler.analysis.accesses import Accesses
from ka.ir import BOOL, I8, I64, U8, Const, Memory, Op, Scope, Value
from ka_cpu.analysis.array_uses import ArgumentUses, group_arrays
from ka_cpu.analysis.interleaving import find_bundles
from ka_cpu.analysis.lanes import small_values
from ka_cpu.binary import RECORD_BYTES, STREAM_FLAG
from ka_cpu.llvm.writer import POINTER, Module, Reg, Writer, constant
from ka_cpu.passes.pipeline import Vectorised
from ka_cpu.target import CpuTarget

_STACK_BYTES = 16 << 10  # more goes to the scratch memory, as a worker's stack may be small


def _needed_values(ops: list[Op]) -> set[Value]:
    """All but the parts of checks that are taken apart, and the conversions that only a fault's record needs."""
    needed = {value for op in ops for block in op.blocks for value in block.yields}
    for op in reversed(ops):
        if op.name == "check" or (op.name == "and" and op.results[0] not in needed):
            for arg in op.args:
                if not arg.op or arg.op.name not in (("and", "bounds") if arg.type is BOOL else ("cast",)):
                    needed.add(arg)
        else:
            needed.update(op.args)
    return needed


class FunctionContext:
    def __init__(self, form: Vectorised, target: CpuTarget, module: Module) -> None:
        kernel = self.kernel = form.kernel
        self.target = target
        self.lanes = form.lanes
        self.bundles = find_bundles(kernel, form.lanes, target)
        self.has_full_vectors = form.widths.full > 0  # so a prefix of lanes is only the end of a row
        self.axis = form.axis
        self.layout = layout(kernel)
        self.runs_padding = not kernel.skips_padding and not kernel.whole_groups
        accesses = Accesses(kernel)
        self.group_arrays = group_arrays(kernel)
        self.used = accesses.used
        self.needed = _needed_values(list(kernel.body.walk()))
        self.uses = ArgumentUses(accesses)
        self.small_values = small_values(kernel) | form.lanes.counters
        self.writer = Writer(module, [POINTER, POINTER, POINTER, POINTER, I64])
        self.block, self.box, self.scratch, self.reports, self._flags = self.writer.parameters
        self.handlers: dict[str, Callable[..., Any]] = {}  # for each op that is not pure
        self.values: dict[Value, Reg] = {}
        self.group: list[Reg] = []
        self.origin: list[Reg] = []  # the position of the group's first item
        self.private_slots = 1  # how many items have private arrays at once
        self.scratch_bytes = RECORD_BYTES
        self.unchanged: dict[Memory, Reg] = {}  # local arrays that the current `items` only reads, and its start
        self.streamed: dict[Memory, None] = {}
        self.totals: dict[tuple[Memory, tuple[Value, ...], int], tuple[Op, Reg]] = {}  # see `atomics.add_totals`
        self._stack_left = _STACK_BYTES
        self._storage: dict[Memory, Reg | int] = {}
        racing = [array for array in self.uses.reach if len(self.uses.distances(array)) < len(kernel.axes)]
        self.race_flags = {array: 2 << min(number, 61) for number, array in enumerate(racing)}
        self.may_stream = False

    def parameter(self, value: Value) -> Reg:
        if isinstance(value, Const):
            return constant(value.value, value.type)
        word = self.writer.word(self.block, self.layout.params[value], I8 if value.type is BOOL else value.type)
        return self.writer.compare("ne", word, 0) if value.type is BOOL else word

    def address(self, memory: Memory) -> Reg:
        if memory.scope is Scope.GLOBAL:
            return self.writer.word(self.block, self.layout.addresses[memory], POINTER)
        if memory.scope is Scope.LOCAL and memory not in self.group_arrays:
            return self.pattern(memory)
        if memory not in self._storage:
            nbytes = memory.size * memory.type.size * (self.private_slots if memory.scope is Scope.PRIVATE else 1)
            if nbytes <= self._stack_left:
                self._storage[memory] = self.writer.alloca(nbytes)
                self._stack_left -= -(-nbytes // 64) * 64
            else:
                self._storage[memory] = self.scratch_bytes
                self.scratch_bytes += -(-nbytes // 64) * 64
        place = self._storage[memory]
        return place if isinstance(place, Reg) else self.writer.offset(self.scratch, place, I8)

    def pattern(self, memory: Memory) -> Reg:
        """The address of a local array's `fill`."""
        type = U8 if memory.type is BOOL else memory.type
        return self.writer.module.data(memory, [constant(value.value, type) for value in memory.fill])

    def _is_set(self, flag: int) -> Reg:
        return self.writer.compare("ne", self.writer.binary("and", self._flags, flag), 0)

    def races(self, memory: Memory) -> Reg:
        """Whether other threads may update the array's elements at the same time."""
        return self._is_set(self.race_flags[memory]) if memory in self.race_flags else constant(False, BOOL)

    def streams(self) -> Reg:
        return self._is_set(STREAM_FLAG)

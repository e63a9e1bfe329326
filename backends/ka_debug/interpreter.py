"""Runs IR one item at a time, and refuses all that the IR leaves undefined.

Each instruction becomes a closure over the item's slots. Where a collective is inside, the closure is a
generator: a group's items each run up to the collective, and then all get their answers.
"""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ka.abi import reports
from ka.abi.block import GROUPS, TAG_WORD, WORD_BYTES, axis_word
from ka.errors import Error, InternalError
from ka.ir import Scope
from ka.ir.ops import COLLECTIVES, CONTROL, IDS
from ka_debug import shared_ops
from ka_debug.flat_kernel import Body, FlatKernel, Instruction, Storage
from ka_debug.items import Grid, Item
from ka_debug.pure_ops import function_of
from ka_debug.races import ATOMIC, READ, WRITE, MemoryAccess, Races, address_of, granule_of

Slots = list[Any]
Step = Callable[[Slots], Any]
Array = np.ndarray[Any, Any]
_KINDS = {"load": READ, "store": WRITE, "atomic": ATOMIC}
_UNFILLED_BYTE = 0xFF  # NaN as any float, so that using unfilled memory shows in the result


class _Retired(Exception):
    pass


class _Faulted(Exception):
    pass


class _Wait(NamedTuple):
    instruction: Instruction
    trips: list[Any]
    args: list[Any]


Run = Generator[_Wait, Any, Any]


def run(kernel: FlatKernel, block: bytes) -> reports.Reports:
    launch = _Interpretation(kernel, block)
    refusal = None
    try:
        with np.errstate(all="ignore"):
            launch.run()
    except _Faulted:
        pass
    except Error as error:
        refusal = error.with_traceback(None)
    text, fault = reports.decode(launch.buffer)
    return reports.Reports(text, fault or refusal)


class _Interpretation:
    item: Item
    private: dict[int, Array]  # of `item`

    def __init__(self, kernel: FlatKernel, block: bytes) -> None:
        self.kernel = kernel
        words: list[int] = np.frombuffer(block, np.int64).tolist()
        self.tag = words[TAG_WORD]
        axes = [words[axis_word(axis) : axis_word(axis, GROUPS)] for axis in range(kernel.rank)]
        ranges = tuple(range(start, start + size * step, step) for size, start, step, _ in axes)
        self.grid = Grid(kernel.name, ranges, tuple(axis[3] for axis in axes))
        self.slots = list(kernel.slots)
        for slot, word, type in kernel.params:
            self.slots[slot] = np.frombuffer(block, type.dtype, 1, WORD_BYTES * word)[0]
        self.arguments = {
            number: self._argument(memory, words[memory.address_word])
            for number, memory in enumerate(kernel.memories)
            if memory.address_word is not None
        }
        self.races = Races(granule_of(self.arguments.values()))
        self.buffer = np.zeros(reports.REPORT_WORDS, np.int64)
        self.phase = 0
        self.local: dict[int, tuple[Array, Races]] = {}
        self.uniform: dict[tuple[Any, ...], tuple[Item, Any]] = {}

    def _argument(self, memory: Storage, address: int) -> Array:
        shape = [int(self.slots[slot]) for slot in memory.shape]
        if 0 in shape:
            return np.empty(shape, memory.type.dtype)
        strides = [int(self.slots[slot]) * memory.type.size for slot in memory.strides]
        reach = [(extent - 1) * stride for extent, stride in zip(shape, strides)]
        before, after = -sum(n for n in reach if n < 0), sum(n for n in reach if n > 0) + memory.type.size
        raw = (ctypes.c_char * (before + after)).from_address(address - before)
        return np.ndarray(shape, memory.type.dtype, memoryview(raw), before, strides)

    def _scratch(self, memory: Storage) -> Array:
        array = np.empty([self.slots[slot] for slot in memory.shape], memory.type.dtype)
        if memory.fill:
            array[...] = np.resize(np.array(memory.fill, array.dtype), array.shape)
        else:
            array.reshape(-1).view(np.uint8)[:] = 1 if array.dtype.kind == "b" else _UNFILLED_BYTE
        return array

    def run(self) -> None:
        body = self._waiting_body(self.kernel.body)
        for items in self.grid.items_by_group(with_padding=not self.kernel.skips_padding):
            self.local, self.uniform = {}, {}
            self.phase += 1
            self._run_group([(item, body(list(self.slots)), {}) for item in items])

    def _run_group(self, live: list[tuple[Item, Run, dict[int, Array]]]) -> None:
        answers: Sequence[Any] = [None] * len(live)
        while live:
            waiting, waits, ended = [], [], None
            for member, answer in zip(live, answers):
                self.item, generator, self.private = member
                try:
                    waits.append(generator.send(answer))
                    waiting.append(member)
                except StopIteration:
                    ended = self.item
                except _Retired:
                    pass
            live = waiting
            if live:
                answers = self._meet([member[0] for member in live], waits, ended)

    def _meet(self, items: list[Item], waits: list[_Wait], ended: Item | None) -> Sequence[Any]:
        op, trips, _ = waits[0]
        strays = (item for item, wait in zip(items, waits) if wait.instruction is not op or wait.trips != trips)
        if stray := ended or next(strays, None):
            raise self._refusal(f"{items[0].name} reaches `{op.name}` without {stray.name}", op)
        if op.name == "barrier":
            self.phase += 1
            return [None] * len(items)
        values = [wait.args[0] for wait in waits]
        if op.name == "group_reduce":
            return shared_ops.reduced(op.attr, values)
        if op.name == "group_scan":
            return shared_ops.scanned(values)
        ranks = [item.rank for item in items]
        if op.name in ("run_reduce", "run_scan"):
            return shared_ops.over_runs(op.attr, op.name == "run_scan", ranks, values, waits[0].args[1])
        if op.name == "run_previous":
            return [np.int32(max((other for other in ranks if other < rank), default=-1)) for rank in ranks]
        offered = {item.rank: value for item, value in zip(items, values)}
        for item, wait in zip(items, waits):
            if not 0 <= wait.args[1] < np.prod(self.grid.workgroup):
                raise self._refusal(f"{item.name} broadcasts from position {wait.args[1]}, outside its group", op)
        return [offered.get(wait.args[1], values[0].dtype.type(0)) for wait in waits]

    def _refusal(self, problem: str, op: Instruction) -> InternalError:
        return InternalError(f"ka made bad code for {self.kernel.name}: {problem}. Please report this.", op.location)

    # Control flow. Blocks without collectives run as plain calls, which are several times faster.

    def _body(self, body: Body) -> Step:
        steps, yields = [self._step(op) for op in body.instructions], body.yields

        def run(slots: Slots) -> list[Any]:
            for step in steps:
                step(slots)
            return [slots[slot] for slot in yields]

        return run

    def _waiting_body(self, body: Body) -> Callable[[Slots], Run]:
        steps = [(op.waits, self._step(op)) for op in body.instructions]

        def run(slots: Slots) -> Run:
            for waits, step in steps:
                if waits:
                    yield from step(slots)
                else:
                    step(slots)
            return [slots[slot] for slot in body.yields]

        return run

    def _control(self, op: Instruction) -> Step:
        bodies: list[Step] = [self._waiting_body(body) if op.waits else self._body(body) for body in op.bodies]

        def run(slots: Slots) -> Run:
            values = [slots[slot] for slot in op.args]
            if op.name == "if":
                taken = bodies[not values[0]](slots)
                values = (yield from taken) if op.waits else taken
            else:
                count = values.pop(0) if op.name == "for" else None
                trip, again = 0, count is None or count > 0
                while again:
                    slots[op.trip] = trip
                    for slot, value in zip(op.bodies[0].params, values if count is None else [np.int64(trip), *values]):
                        slots[slot] = value
                    values = (yield from bodies[0](slots)) if op.waits else bodies[0](slots)
                    trip += 1
                    again = values.pop(0) if count is None else trip < count
            for slot, value in zip(op.results, values):
                slots[slot] = value

        return run if op.waits else lambda slots: next(run(slots), None)

    def _collective(self, op: Instruction) -> Step:
        def run(slots: Slots) -> Run:
            answer = yield _Wait(op, [slots[slot] for slot in op.trips], [slots[slot] for slot in op.args])
            for slot in op.results:
                slots[slot] = answer

        return run

    # Single ops

    def _step(self, op: Instruction) -> Step:
        if op.name in CONTROL:
            return self._control(op)
        if op.name in COLLECTIVES:
            return self._collective(op)
        if op.name in _KINDS:
            return self._access(op)
        if op.name in IDS:
            return _assigning(op, self._id(op))
        if op.name == "assume_uniform":
            return lambda slots: self._assume_uniform(op, slots)
        if op.type is None:
            return lambda slots: self._effect(op, slots)
        return _assigning(op, function_of(op.name, op.type))

    def _id(self, op: Instruction) -> Callable[[], Any]:
        if op.name == "in_range":
            return lambda: np.bool_(self.item.in_range)
        field = operator.attrgetter(op.name.removesuffix("_id"))
        return lambda: np.int64(field(self.item)[op.attr])

    def _assume_uniform(self, op: Instruction, slots: Slots) -> None:
        value = slots[op.results[0]] = slots[op.args[0]]
        key = (op.results[0], *[slots[slot] for slot in op.trips])
        other, expected = self.uniform.setdefault(key, (self.item, value))
        if value.tobytes() != expected.tobytes():
            problem = f"a value assumed uniform is {expected} in {other.name} but {value} in {self.item.name}"
            raise self._refusal(problem, op)

    def _effect(self, op: Instruction, slots: Slots) -> None:
        if op.name == "retire":
            raise _Retired
        if op.name == "fence" or (op.name == "check" and slots[op.args[0]]):
            return
        buffer = self.buffer
        record = [self.tag + op.attr, *[slots[slot] for slot in op.args[op.name == "check" :]]]
        if op.name == "print":
            used = buffer[reports.PRINT_USED]
            if used <= reports.PRINT_WORDS:
                buffer[reports.PRINT_USED] += len(record)
            if used + len(record) <= reports.PRINT_WORDS:
                buffer[reports.PRINT_RECORDS + used :][: len(record)] = record
        elif not buffer[reports.FAULT_CLAIM]:
            buffer[reports.FAULT_CLAIM] = 1
            buffer[reports.FAULT_RECORD :][: len(record)] = record
        if op.name == "check":
            raise _Faulted

    def _finder(self, number: int) -> Callable[[], tuple[Array, Races | None]]:
        """The running item's array of this number, and its history if it can have a race."""
        memory = self.kernel.memories[number]
        if memory.scope is Scope.GLOBAL:
            array = self.arguments[number]
            written = [self.arguments[other] for other in self.kernel.written if other in self.arguments]
            found = array, self.races if any(np.may_share_memory(array, other) for other in written) else None
            return lambda: found

        def local() -> tuple[Array, Races]:
            if number not in self.local:
                self.local[number] = self._scratch(memory), Races(memory.type.size)
            return self.local[number]

        def private() -> tuple[Array, None]:
            if number not in self.private:
                self.private[number] = self._scratch(memory)
            return self.private[number], None

        return local if memory.scope is Scope.LOCAL else private

    def _access(self, op: Instruction) -> Step:
        memory, find, kind = self.kernel.memories[op.memory], self._finder(op.memory), _KINDS[op.name]
        rank = len(memory.shape)
        index_slots, operand_slots = op.args[:rank], op.args[rank:]
        base = address_of(self.arguments[op.memory]) if memory.scope is Scope.GLOBAL else 0

        def run(slots: Slots) -> None:
            array, races = find()
            index = tuple([int(slots[slot]) for slot in index_slots])
            address = base
            for i, extent, stride in zip(index, array.shape, array.strides):
                if not 0 <= i < extent:
                    where = f"{self.item.where}, in an access that no check guards"
                    raise reports.index_error(memory.name, index, array.shape, (), where, op.location)
                address += i * stride
            if races:
                races.record(
                    address, array.itemsize, MemoryAccess(self.item, self.phase, kind, memory.name, index, op.location)
                )
            if kind == WRITE:
                array[index] = slots[operand_slots[0]]
                return
            old = slots[op.results[0]] = array[index]
            if kind == ATOMIC:
                array[index] = shared_ops.after_atomic(op.attr, old, [slots[slot] for slot in operand_slots])

        return run


def _assigning(op: Instruction, function: Callable[..., Any]) -> Step:
    (result,), args = op.results, op.args
    if len(args) == 2:
        left, right = args

        def binary(slots: Slots) -> None:
            slots[result] = function(slots[left], slots[right])

        return binary

    def general(slots: Slots) -> None:
        slots[result] = function(*[slots[slot] for slot in args])

    return general

"""Writes down, for the launcher, what a call must be like to run as one that has just run. `layouts` has the format."""

from __future__ import annotations

import functools
import itertools
from array import array as packed
from collections.abc import Iterable, Sequence
from enum import Enum
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ka import reads
from ka.compiler.frontend import static_key
from ka.compiler.frontend.guards import MISSING, Guards, Watch, same_constant
from ka.launch.calls import Call
from ka.launch.native import layouts as at
from ka.launch.parameters import LAUNCH_OPTIONS
from ka.memory.arrays import Array
from ka.memory.interop.foreign import Irregular
from ka.memory.views import address_of, span_of
from ka.signature import ArraySpec, ObjectSpec, RecordSpec, RefusedSpec, ScalarSpec, Spec, StaticSpec
from ka.wrappers import Offset, Static
from ndrange import NDRange

if TYPE_CHECKING:
    from ka.launch.dispatch import Kernel

_AXIS_WORDS = 5
_MAX_WORDS = 4096  # the block goes on the stack


class Plan(NamedTuple):
    address: int
    kept: list[Any]  # all that the words point at; never an argument's array


class _Unplannable(Exception):
    """The launcher cannot check such a call, or another thread has changed its arguments since it was made."""


class _Slot:
    """Stands for a value in the launcher's vector of arguments."""

    def __init__(self, position: int) -> None:
        self.position = position


def make_plan(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], call: Call) -> Plan | None:
    try:
        return _Planner(kernel, call, [*args, *kwargs.values()]).plan(len(args), tuple(kwargs))
    except _Unplannable:
        return None


class _Planner:
    def __init__(self, kernel: Kernel, call: Call, values: list[Any]) -> None:
        self.kernel = kernel
        self.call = call
        self.values = values
        self.routine = call.overload.loaded()
        self.kept: list[Any] = []
        self.arguments = [0] * len(values)  # their nodes
        self.constants: list[int] = []
        self.reads: list[int] = []
        self.objects = len(call.leaves.objects)
        self.held = 0
        sizes = [1 + _AXIS_WORDS * len(call.ranges), *[1 + 2 * array.ndim for array in call.arrays]]
        *self.array_words, first_scalar = itertools.accumulate(sizes)
        self.next_array = itertools.count()
        self.next_scalar = itertools.count(first_scalar)
        self.block_words = first_scalar + len(call.scalars)

    def plan(self, positional: int, keywords: tuple[str, ...]) -> Plan:
        call, workgroup = self.call, self.routine.compiled.workgroup
        slots = [_Slot(position) for position in range(len(self.values))]
        by_keyword = dict(zip(keywords, slots[positional:]))
        given = {name: by_keyword.pop(name) for name in LAUNCH_OPTIONS if name in by_keyword}
        parameters = self.kernel._parameters
        bound = parameters.bind(tuple(slots[:positional]), by_keyword)
        for name, value in bound.items():
            if name not in parameters.variadic and not isinstance(value, _Slot):
                self.default(name, value)
            self.parameter(value, call.trace.specs[name], name in parameters.variadic)
        for read, answer, (_, spec) in zip(call.leaves.reads, call.leaves.answers, call.trace.all_specs[len(bound) :]):
            self.read(read, answer, spec)
        for name, slot in given.items():
            value = self.values[slot.position]
            is_free = name == "ndrange" and name not in self.kernel._fixed
            self.arguments[slot.position] = self.ndrange(value) if is_free else self.equal(value)
        self.guards(call.trace.guards.watched)
        named = self.kernel._fixed.get("backend") or ("backend" in given and self.values[given["backend"].position])
        if self.block_words > _MAX_WORDS or not (call.arrays or named):  # else $KA_BACKEND decides
            raise _Unplannable

        template = [self.routine.tag]
        for axis, span in enumerate(call.ranges):
            start, step = (span.start, span.step) if "ndrange" in self.kernel._fixed else (0, 1)
            template += [len(span), start, step, workgroup[axis] if workgroup else 0, 0]
        disjoint, distances = self.overlap()
        address, context = self.routine.executable.native_entry or (0, 0)
        watched, approve = call.trace.updates[call.overload.kernel.overlaps].guard(call)
        header = {
            at.POSITIONAL: positional,
            at.KEYWORDS: self.equal(keywords) if keywords else 0,
            at.ARGUMENTS: self.rows(self.arguments, 1),
            at.OBJECTS: self.objects,
            at.READS: self.rows(self.reads, at.READ_WORDS),
            at.CONSTANTS: self.rows(self.constants, 2),
            at.TEMPLATE: self.rows(template + [0] * (self.block_words - len(template)), 1),
            at.ARRAYS: len(call.arrays),
            at.HELD: self.held,
            at.DISJOINT: self.rows(disjoint, 2),
            at.DISTANCES: self.rows(distances, 3),
            at.RANK: len(call.ranges),
            at.CHOOSE: 0 if workgroup else self.pin(self.routine.choose_workgroup),
            at.WHOLE_GROUPS: call.trace.kernel.whole_groups,
            at.ENTRY_ADDRESS: address,
            at.ENTRY_CONTEXT: context,
            at.DELIVER: self.pin(call.backend.synchronize),
            at.WATCHED: self.rows(watched, 1),
            at.APPROVE: self.pin(approve) if approve else 0,
        }
        self.pin(self.routine)
        return Plan(self.words(*[header[field] for field in range(len(header))]), self.kept)

    def pin(self, value: Any) -> int:
        self.kept.append(value)
        return id(value)

    def words(self, *words: int) -> int:
        self.kept.append(packed("q", words))
        return int(self.kept[-1].buffer_info()[0])

    def rows(self, words: Sequence[int], width: int) -> int:
        return self.words(len(words) // width, *words)

    def node(self, kind: int, cls: type | None, *words: int) -> int:
        return self.words(kind, self.pin(cls) if cls else 0, *words)

    def attributes(self, cls: type | None, nodes: dict[str, int]) -> int:
        self.held += len(nodes)
        return self.node(at.FIELDS, cls, len(nodes), *_chain((self.pin(name), node) for name, node in nodes.items()))

    def parameter(self, value: Any, spec: Spec, is_variadic: bool) -> None:
        if is_variadic:
            assert isinstance(spec, RecordSpec)
            for slot, member in zip(value.values() if isinstance(value, dict) else value, spec.members):
                self.parameter(slot, member, False)
        elif isinstance(value, _Slot):
            self.arguments[value.position] = self.argument(self.values[value.position], spec)
        else:
            self.constants += [self.argument(value, spec), self.pin(value)]

    def default(self, name: str, value: Any) -> None:
        """It must remain the parameter's default."""
        function = self.kernel.function
        if value is not self.call.arguments[name]:
            raise _Unplannable
        if name in self.kernel._parameters.positional:
            nodes = {"__defaults__": self.same(function.__defaults__)}
        else:
            nodes = {"__kwdefaults__": self.node(at.ENTRY, dict, self.pin(name), self.same(value))}
        self.constants += [self.attributes(None, nodes), self.pin(function)]

    def read(self, read: reads.Read, answer: Any, spec: Spec) -> None:
        if read.function is getattr and answer is not MISSING:
            how = at.ATTRIBUTE
        else:
            how = {reads.stored: at.STORED, dict.get: at.ITEM}.get(read.function) or self.pin(read.function)
        if answer is MISSING and how in (at.STORED, at.ITEM):
            node = 0
        else:
            node = self.constant(answer, spec) if read.is_constant else self.argument(answer, spec)
        self.row(how, read.holder, node, read.args, read.other)

    def row(self, how: int, holder: int, node: int, args: Sequence[Any] = (), other: int | None = None) -> None:
        first, second = [*map(self.pin, args), 0, 0][:2]
        self.reads += [
            how,
            holder,
            node,
            -1 if other is None else other,
            len(args) + (other is not None),
            first,
            second,
        ]
        self.held += 2

    def constant(self, value: Any, spec: Spec) -> int:
        assert isinstance(spec, StaticSpec)
        is_plain = type(value) is tuple and all(type(member) in (int, str) for member in value)
        return self.equal(value) if is_plain else self.static(value, spec)

    def argument(self, value: Any, spec: Spec) -> int:
        if isinstance(spec, ScalarSpec):
            return self.scalar(value, spec.dtype, spec.weak)
        if isinstance(spec, StaticSpec):
            if type(value) is Static:
                return self.attributes(Static, {"value": self.static(value.value, spec)})
            return self.static(value, spec)
        if isinstance(spec, RecordSpec):
            return self.record(value, spec)
        if isinstance(spec, ObjectSpec):
            number = self.scalar(value, spec.number.dtype, spec.number.weak, spec.cls) if spec.number else 0
            return self.node(at.OBJECT, spec.cls, spec.position, number)
        if isinstance(spec, RefusedSpec):  # the kernel never uses it
            return self.node(at.SAME, type(value), 0, self.pin(_anything))
        if spec.has_origin:
            if type(value) is not Offset or len(value.origin) != spec.ndim:
                raise _Unplannable
            array = self.array(value.array, spec)
            origin = [self.scalar(start, np.dtype(np.int64), True) for start in value.origin]
            return self.attributes(Offset, {"array": array, "origin": self.node(at.TUPLE, tuple, len(origin), *origin)})
        return self.array(value, spec)

    def record(self, value: Any, spec: RecordSpec) -> int:
        members = tuple(tuple.__iter__(value))
        nodes = [self.argument(member, member_spec) for member, member_spec in zip(members, spec.members)]
        node = self.node(at.TUPLE, spec.cls, len(nodes), *nodes)
        if not spec.cls.__dictoffset__:
            return node
        self.objects += 1  # it must gain no attributes
        self.row(self.pin(vars), self.objects - 1, self.node(at.EQUAL, dict, self.pin({})))
        return self.node(at.OBJECT, spec.cls, self.objects - 1, node)

    def array(self, value: Any, spec: ArraySpec) -> int:
        position = next(self.next_array)
        wrapped = self.call.arrays[position]
        is_numpy = type(value) is np.ndarray
        if type(wrapped) is Irregular or not (self.call.backend.device.is_host if is_numpy else type(value) is Array):
            raise _Unplannable
        if value.dtype != spec.dtype:
            raise _Unplannable
        layout = {
            at.DTYPE: self.pin(value.dtype),
            at.NDIM: spec.ndim,
            at.ITEMSIZE: spec.dtype.itemsize,
            at.STRIDE_SHIFT: self.routine.compiled.element_sizes[position].bit_length() - 1,
            at.UNIT_STRIDE: spec.unit_stride,
            at.WRITTEN: position in self.call.overload.writes,
            at.DESTINATION: self.array_words[position],
            at.SPAN: position,
            at.BACKEND: self.pin(wrapped.backend),
            at.MAY_SHARE: 0 if self.call.backend.device.is_host else self.pin(self.call.stream.may_skip),
        }
        return self.node(at.NUMPY if is_numpy else at.DEVICE, type(value), *[layout[field] for field in sorted(layout)])

    def scalar(self, value: Any, dtype: np.dtype[Any], weak: bool, subclass: type | None = None) -> int:
        base = type(dtype.type().item()) if weak else dtype.type
        cls = subclass or base
        if type(value) is not cls or not issubclass(cls, base):
            raise _Unplannable
        if base in (int, bool):
            return self.node(at.INTEGER, cls, next(self.next_scalar))
        count = 2 if dtype.kind == "c" else 1
        bits = 8 * dtype.itemsize // count
        mask = -1 if dtype.kind == "i" or bits == 64 else (1 << bits) - 1
        parts = [
            (next(self.next_scalar), at.PAYLOAD + start // 64, 64 - bits - start % 64, 64 - bits, mask)
            for start in range(0, count * bits, bits)
        ]
        return self.node(at.BITS, cls, count, *_chain(parts))

    def static(self, value: Any, spec: StaticSpec) -> int:
        if static_key(value) != spec.key:
            raise _Unplannable
        if type(value) in (int, str, bool, type(None)):
            return self.equal(value)
        if value is MISSING:
            return self.same(value)
        is_plain_function = type(value) is FunctionType and not (
            value.__closure__ or value.__defaults__ or value.__kwdefaults__ or vars(value)
        )
        never_changes = is_plain_function or isinstance(value, float | type | np.dtype | np.generic | np.ufunc | Enum)
        if is_plain_function:  # a reloader may give it new code
            self.constants += [self.attributes(None, {"__code__": self.same(value.__code__)}), self.pin(value)]
        key = spec.key
        has_key = self.pin(lambda other: bool(static_key(other) == key))
        return self.node(at.SAME, type(value), self.pin(value) if never_changes else 0, has_key)

    def same(self, value: Any) -> int:
        return self.node(at.SAME, None, self.pin(value), 0)

    def equal(self, value: Any) -> int:
        """For options and names."""
        if type(value) is tuple:
            return self.node(at.TUPLE, tuple, len(value), *map(self.equal, value))
        if isinstance(value, list | np.ndarray | Array):  # these can change in place
            raise _Unplannable
        return self.node(at.EQUAL, type(value), self.pin(value))

    def ndrange(self, value: Any) -> int:
        if type(value) is NDRange:
            return self.attributes(
                NDRange, {"_ranges": self.ndrange(value.ranges), "_workgroup": self.equal(value.workgroup)}
            )
        if type(value) is tuple:
            return self.node(at.TUPLE, tuple, len(value), *itertools.starmap(self.axis, enumerate(value)))
        return self.axis(0, value)

    def axis(self, number: int, value: Any) -> int:
        first_word = 1 + _AXIS_WORDS * number
        if type(value) is range:
            return self.node(at.RANGE, range, first_word, value.step == 1)
        if type(value) is int or isinstance(value, np.integer):
            return self.node(at.INTEGER, type(value), first_word)
        raise _Unplannable

    def guards(self, watched: Iterable[Watch]) -> None:
        others = Guards()  # those that only Python can check
        for watch in watched:
            holder, key, value, kind = watch
            if kind == "attribute" and type(holder) in (ModuleType, FunctionType) and not hasattr(type(holder), key):
                if key in vars(holder) or type(holder) is FunctionType:
                    holder, kind = vars(holder), "item"  # the same answer, several times as fast
            unchanged = self.node(at.SAME, None, self.pin(value), self.pin(functools.partial(same_constant, value)))
            if kind == "item" and type(holder) is dict:
                node = self.node(at.ENTRY, None, self.pin(key), 0 if value is MISSING else unchanged)
            elif kind == "class":
                node = self.node(at.IN_CLASS, None, self.pin(key), 0 if value is MISSING else self.pin(value))
            elif kind == "cell" and value is not MISSING:
                node = self.node(at.CELL, None, unchanged)
            elif kind == "attribute" and value is not MISSING:
                node = self.attributes(None, {key: unchanged})
            else:
                others.watched.append(watch)
                continue
            self.constants += [node, self.pin(holder)]
        if others.watched:
            self.constants += [self.node(at.SAME, None, 0, self.pin(Guards.hold)), self.pin(others)]

    def overlap(self) -> tuple[list[int], list[int]]:
        """Arrays whose spans are apart must stay so. Those whose spans meet must keep their relative places."""
        arrays, overload = self.call.arrays, self.call.overload
        spans = [span_of(array) for array in arrays]
        sets = {position: members for members in overload.kernel.overlaps for position in members}
        disjoint: list[int] = []
        distances: list[int] = []
        interleaved = set()
        for a, b in sorted({(min(w, n), max(w, n)) for w in overload.writes for n in range(len(arrays)) if n != w}):
            if max(spans[a][0], spans[b][0]) >= min(spans[a][1], spans[b][1]):
                disjoint += [a, b]
            else:
                distances += [self.array_words[a], self.array_words[b], address_of(arrays[a]) - address_of(arrays[b])]
                interleaved |= set() if b in sets.get(a, ()) else {a, b}
        for position in sorted(interleaved):  # they share no byte only with these very shapes and strides
            array, size = arrays[position], self.routine.compiled.element_sizes[position]
            numbers = (*array.shape, *[stride // size for stride in array.strides])
            for word, number in enumerate(numbers, self.array_words[position] + 1):
                distances += [word, 0, number - self.routine.tag]
        return disjoint, distances


def _anything(value: Any) -> bool:
    return True


def _chain(rows: Iterable[Iterable[int]]) -> Iterable[int]:
    return itertools.chain.from_iterable(rows)

"""Writes down, for the launcher, what a call of a kernel must be like to run as one that has just run."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from enum import Enum
from functools import lru_cache, partial
from types import FunctionType
from typing import Any, cast

import numpy as np

from ka import reads
from ka.abi import block
from ka.abi.contract import Device
from ka.compiler.frontend import static_key
from ka.compiler.frontend.pins import LaunchNumber, Pin
from ka.device import determinism, queues, recording
from ka.dtypes import category, is_bfloat16
from ka.fields import RecordField, numeric_fields
from ka.ir import I64
from ka.launch.calls import Call
from ka.launch.native import handover, offsets
from ka.launch.native import tables as at
from ka.launch.native.nodes import CallPlan, PlanWriter, Unplannable
from ka.launch.overloads import Overload
from ka.launch.parameters import LAUNCH_OPTIONS
from ka.launch.record import Launch, submit
from ka.memory.arrays import Array
from ka.memory.interop.foreign import Irregular, as_argument, as_array, is_record
from ka.memory.interop.tensors import tensor_describer
from ka.memory.structured import view_of_field
from ka.memory.views import address_of, default_queue, is_unaligned, queue_behind, span_of
from ka.reads import MISSING
from ka.signature import ArraySpec, ObjectSpec, RecordSpec, RefusedSpec, ScalarSpec, Spec, StaticSpec, StructuredSpec
from ka.tracked import RuntimeNumber, Tracked
from ka.wrappers import Offset, Static
from ndrange import NDRange

_MAX_VERDICTS = 1024


class _ArgumentNumber:
    """Stands for a value in the launcher's vector of arguments."""

    def __init__(self, number: int) -> None:
        self.number = number


class CallPlanner(PlanWriter):
    """`fixed` holds the launch options that the kernel's form fixes."""

    def __init__(self, call: Call, fixed: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.call, self.launch, self.fixed = call, call.launch, fixed
        self.values, self.keywords = [*args, *kwargs.values()], tuple(kwargs)
        self.backend = call.launch.backend
        self.arrays = list(call.launch.arrays)
        rank = len(call.launch.ranges)
        *self.array_words, self.first_scalar = block.array_words(rank, [array.ndim for array in self.arrays])
        super().__init__(rank, self.first_scalar + len(call.launch.scalars), len(call.leaves.objects))
        self.written: Collection[int] = call.launch.overload.writes
        self.used = {*call.launch.overload.reads, *self.written}
        self.siblings: dict[int, int] = {}  # for each field of records, the number of their first
        self.element_sizes: Sequence[int] = ()  # for a direct launch; strides are in bytes otherwise
        self.next_array = itertools.count()
        self.array_places: dict[int, int] = {}
        self.scalar_places: list[int] = []
        self.tensors: dict[int, int] = {}  # the place of each one's description
        self.array_conversions: list[tuple[int, Callable[[Any], Any]]] = []
        self.scalar_conversions: list[tuple[int, Callable[[Any], Any]]] = []
        self.integer_words: list[int] = []  # of the scalars
        self.lists[at.KEY] = [
            block.axis_word(axis, field) for axis in range(rank) for field in (block.SIZE, block.START, block.STEP)
        ]

    def plan(self) -> list[CallPlan]:
        overload = self.launch.overload
        is_ready = overload.kernel.overlaps in self.call.trace.listed  # else only its derivatives have been needed
        has_tracked = any(isinstance(scalar, Tracked) for scalar in self.launch.scalars)
        direct = self.direct_form() if is_ready and not has_tracked else None
        if direct and (entry := direct.loaded().native_entry()):
            self.launch_by(direct.loaded(), entry, chooses_workgroup=True)
            self.element_sizes = direct.loaded().compiled.block.element_sizes
            self.header[at.KEEP] = self.pin(direct.loaded().keep) if direct.loaded().takes_streams else 0
            self.header[at.DELIVER] = self.pin(self.backend.synchronize)
            if any(op.name == "atomic" and op.array.type.is_float for op in overload.kernel.body.walk()):
                self.require(self.node(at.DIRECT_IF, None, self.node(at.SAME, None, 0, self.pin(_may_race))), overload)
        self.match()
        self.keep_overlap(self.written, exactly=False)
        return [self.finish_with(_run if is_ready else _run_if_differentiated)]

    def direct_form(self) -> Overload | None:
        if not any(is_unaligned(self.arrays[n]) for n in self.used):
            return self.launch.overload
        from ka.launch.unaligned import direct_form

        return direct_form(self.launch)

    def match(self) -> None:
        call, trace, positional = self.call, self.call.trace, len(self.values) - len(self.keywords)
        self.header[at.POSITIONAL] = positional
        self.header[at.KEYWORDS] = self.equal(self.keywords) if self.keywords else 0
        self.lists[at.ARGUMENTS] = [0] * len(self.values)
        positions = list(map(_ArgumentNumber, range(len(self.values))))
        by_keyword = dict(zip(self.keywords, positions[positional:]))
        options = {name: by_keyword.pop(name).number for name in LAUNCH_OPTIONS if name in by_keyword}
        parameters = call.dispatcher.parameters
        bound = parameters.bind(tuple(positions[:positional]), by_keyword)
        for name, value in bound.items():
            if name not in parameters.variadic and not isinstance(value, _ArgumentNumber):
                self.default(name, value)
            self.parameter(value, trace.specs[name], name in parameters.variadic)
        for read, answer, (_, spec) in zip(call.leaves.reads, call.leaves.answers, trace.all_specs[len(bound) :]):
            self.read(read, answer, spec)
        self.options(options)
        self.guards(trace.guards.watched)
        tested, approve = trace.updates[self.launch.overload.kernel.overlaps].guard(self.launch)
        if formulas := self.pins(trace.pins):
            tested, approve = self.with_formulas(formulas, tested, approve)
        self.lists[at.TESTED], self.header[at.APPROVE] = tested, self.pin(approve) if approve else 0

    def pins(self, pins: Sequence[Pin]) -> list[Pin]:
        """Require the pinned extents and integers. Those that are formulas are left over."""
        for pin in pins:
            if len(pin.steps) == 1:
                expected = I64.wrap(int(pin.value.value)) - self.template[block.TAG_WORD]
                self.lists[at.DISTANCES] += [self.word_of(pin.numbers[0]), block.TAG_WORD, expected]
        return [pin for pin in pins if len(pin.steps) > 1]

    def word_of(self, number: LaunchNumber) -> int:
        if number.field == "scalar":
            return self.first_scalar + number.position
        is_stride = number.field == "strides"
        return self.layout_words(number.position)[number.axis + is_stride * self.arrays[number.position].ndim]

    def with_formulas(
        self, pins: Sequence[Pin], tested: list[int], approve: Callable[[tuple[int, ...]], bool] | None
    ) -> tuple[list[int], Callable[[tuple[int, ...]], bool]]:
        numbers, count = [number for pin in pins for number in pin.numbers], len(tested)
        scales = [self.element_size(n.position) if n.field == "strides" else 1 for n in numbers]

        @lru_cache(_MAX_VERDICTS)  # so a known answer runs no Python
        def suits(words: tuple[int, ...]) -> bool:
            given = {n: word * scale // n.unit for n, word, scale in zip(numbers, words[count:], scales)}
            holds = all(pin.holds_for([given[n] for n in pin.numbers]) for pin in pins)
            return holds and (approve is None or approve(words[:count]))

        return [*tested, *map(self.word_of, numbers)], suits

    def finish_with(self, run: Callable[[handover.Key, Launch], Any]) -> CallPlan:
        """`run` takes the calls that are handed over."""
        self.lists[at.ARRAY_PLACES] = [self.array_places[n] for n in range(len(self.arrays))]
        self.lists[at.SCALAR_PLACES], self.lists[at.DESCRIPTIONS] = self.scalar_places, list(self.tensors.values())
        conversions, written = (self.array_conversions, self.scalar_conversions), self.tensors.keys() & self.written
        finish = handover.make_handover(self.launch.overload, self.header[at.RANK], *conversions, list(written), run)
        self.header[at.HANDOVER] = self.pin(finish)
        if self.tensors:
            among, is_host = [k for k, n in enumerate(self.tensors) if n in written], self.backend.device.is_host
            self.header[at.AFTER], self.header[at.KEEP] = self.pin(handover.after_tensors(among, is_host)), 0
            if self.header[at.ENTRY_ADDRESS] and not is_host:
                is_ordered = self.node(at.SAME, None, 0, self.pin(queues.Queue.has_no_foreign_streams))
                self.require(self.node(at.DIRECT_IF, None, is_ordered), default_queue(self.backend))
        return self.finish()

    def options(self, numbers: dict[str, int]) -> None:
        given = {name: self.values[n] for name, n in numbers.items() if self.values[n] is not None}
        if not (self.arrays or {"backend", "stream"} & {*given, *self.fixed}):  # $KA_BACKEND decides
            raise Unplannable
        self.header[at.DEFAULT_QUEUE] = self.pin(default_queue(self.backend))
        for name, number in numbers.items():
            node = self.equal
            if name in given and name not in self.fixed:
                node = {"ndrange": self.ndrange, "stream": self.stream}.get(name, node)
            self.lists[at.ARGUMENTS][number] = node(self.values[number])
        if "stream" not in given and _has_side_streams(self.backend.device):
            current = self.entry(default_queue(self.backend).owner, self.queue(), may_be_absent=True, cls=dict)
            self.require(self.attributes(None, {"queues": current}), queues.thread)
        self.header[at.WHOLE_GROUPS] = self.call.trace.kernel.whole_groups
        for axis, (ids, width) in enumerate(zip(self.launch.ranges, self.call.trace.space.workgroup)):
            words = (len(ids), ids.start, ids.step) if "ndrange" in self.fixed else (0, 0, 1)
            for field, word in zip((block.SIZE, block.START, block.STEP), words):
                self.template[block.axis_word(axis, field)] = word
            if self.call.trace.kernel.whole_groups:
                self.template[block.axis_word(axis, block.WORKGROUP)] = width

    def stream(self, value: Any) -> int:
        """Any stream of the backend. The plan keeps none, as its queue could then pass to no other."""
        place = self.new_place()
        self.row(self.pin(queue_behind), place, self.queue())
        return self.node(at.OBJECT, type(value), place, 0)

    def queue(self) -> int:
        inner = self.attributes(None, {"entry_word": self.node(at.INTEGER, int, len(self.template) - 1)})
        nodes = {"owner": self.same(default_queue(self.backend).owner), "inner": inner}
        return self.node(at.OBJECT, None, self.header[at.QUEUE_PLACE], self.attributes(None, nodes))

    def ndrange(self, value: Any) -> int:
        if type(value) is NDRange:
            nodes = {"_ranges": self.ndrange(value.ranges), "_workgroup": self.equal(value.workgroup)}
            return self.attributes(NDRange, nodes)
        if type(value) is tuple:
            return self.members(list(itertools.starmap(self.axis, enumerate(value))))
        return self.axis(0, value)

    def axis(self, number: int, value: Any) -> int:
        if type(value) is range:
            return self.node(at.RANGE, range, block.axis_word(number), value.step == 1)
        if type(value) is int or isinstance(value, np.integer):
            return self.node(at.INTEGER, type(value), block.axis_word(number))
        raise Unplannable

    def parameter(self, value: Any, spec: Spec, is_variadic: bool) -> None:
        if is_variadic:
            assert isinstance(spec, RecordSpec)
            for position, member in zip(value.values() if isinstance(value, dict) else value, spec.members):
                self.parameter(position, member, False)
        elif isinstance(value, _ArgumentNumber):
            self.lists[at.ARGUMENTS][value.number] = self.whole_argument(self.values[value.number], spec)
        else:
            self.require(self.argument(value, spec), value)

    def whole_argument(self, value: Any, spec: Spec) -> int:
        return self.argument(value, spec)

    def default(self, name: str, value: Any) -> None:
        """It must remain the parameter's default."""
        function = self.call.dispatcher.function
        if value is not self.call.arguments[name]:
            raise Unplannable
        if name in self.call.dispatcher.parameters.positional:
            nodes = {"__defaults__": self.same(function.__defaults__)}
        else:
            nodes = {"__kwdefaults__": self.entry(name, self.same(value), cls=dict)}
        self.require(self.attributes(None, nodes), function)

    def read(self, read: reads.Read, answer: Any, spec: Spec) -> None:
        start = len(self.lists[at.READS])
        if read.function is getattr and answer is not MISSING:
            how = at.ATTRIBUTE
        else:
            how = {reads.stored: at.STORED, dict.get: at.ITEM}.get(read.function) or self.pin(read.function)
        if answer is MISSING and how in (at.STORED, at.ITEM):
            node = 0
        else:
            node = self.constant(answer, spec) if read.is_constant else self.argument(answer, spec)
        self.row(how, read.holder, node, read.args, read.other)
        rows = self.lists[at.READS]  # any that the answer's node added need the answer
        rows[start:] = rows[-at.READ_WORDS :] + rows[start : -at.READ_WORDS]

    def row(self, how: int, holder: int, node: int, args: Sequence[Any] = (), other: int | None = None) -> None:
        first, second = [*map(self.pin, args), 0, 0][:2]
        count = len(args) + (other is not None)
        self.lists[at.READS] += [how, holder, node, -1 if other is None else other, count, first, second]
        self.header[at.HELD] += 2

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
                raise Unplannable
            array = self.next_array_node(value.array, spec)
            origin = [self.scalar(start, np.dtype(np.int64), True) for start in value.origin]
            return self.attributes(Offset, {"array": array, "origin": self.members(origin)})
        return self.next_array_node(value, spec)

    def next_array_node(self, value: Any, spec: ArraySpec | StructuredSpec) -> int:
        if isinstance(spec, ArraySpec):
            return self.array(value, next(self.next_array), spec.unit_stride)
        return self.records(value, spec, [(next(self.next_array), member.unit_stride) for member in spec.members])

    def records(self, value: Any, spec: StructuredSpec, parts: Sequence[tuple[int | None, int]]) -> int:
        """`parts` has each field's number, or None if it is left out, and whether its last axis is contiguous."""
        if is_record(value):
            place = self.new_place()
            self.row(self.pin(np.asarray), place, self.records(np.asarray(value), spec, parts))
            return self.node(at.OBJECT, type(value), place, 0)
        kept = [(n, unit, field) for (n, unit), field in zip(parts, numeric_fields(spec.dtype)) if n is not None]
        if type(value) not in (Array, np.ndarray, np.recarray) or (value.dtype, value.ndim) != (spec.dtype, spec.ndim):
            raise Unplannable
        if any(self.arrays[n].ndim > at.MAX_FIELD_AXES for n, _, _ in kept):
            raise Unplannable
        place, first, rows = self.new_place(), kept[0][0], []
        for n, unit_stride, field in kept:
            axes = self.words(*itertools.chain(*zip(field.shape, field.strides)), 0)
            rows += [self.array_node(at.RECORDS, None, self.layout(n, unit_stride)), field.offset, axes]
            self.array_places[n], self.siblings[n] = place, first
            self.array_conversions.append((n, partial(_field_of, field)))
        fields = self.layout(first, at.EITHER) | {at.STRIDE_SHIFT: 0, at.ALIGNMENT: 0, at.NDIM: spec.ndim}
        fields |= {at.DESTINATION: self.spare_words(spec.ndim), at.ITEMSIZE: spec.dtype.itemsize}
        fields[at.WRITTEN] = any(n in self.written for n, _, _ in kept)
        whole = self.array_node(self.owned_by(value, fields), type(value), fields)
        self.require(self.attributes(None, {"names": self.same(value.dtype.names)}), value.dtype)  # they can be set
        return self.node(at.OBJECT, None, place, self.node(at.RECORDS, None, whole, len(kept), *rows))

    def record(self, value: Any, spec: RecordSpec) -> int:
        node = self.members(list(map(self.argument, tuple.__iter__(value), spec.members)), spec.cls)
        if not spec.cls.__dictoffset__:
            return node
        place = self.new_place()  # it must gain no attributes
        self.row(self.pin(vars), place, self.node(at.EQUAL, dict, self.pin({})))
        return self.node(at.OBJECT, spec.cls, place, node)

    def layout(self, number: int, unit_stride: int) -> dict[int, int]:
        """The fields of an array's node that do not depend on whose array it is."""
        wrapped, is_host = self.arrays[number], self.backend.device.is_host
        if isinstance(wrapped, Irregular) or not (
            wrapped.backend.device.is_host if is_host else wrapped.backend is self.backend
        ):
            raise Unplannable  # it is copied
        return {
            at.ALIGNMENT: self.element_size(number) - 1 if number in self.used else 0,
            at.NDIM: wrapped.ndim,
            at.STRIDE_SHIFT: self.element_size(number).bit_length() - 1,
            at.DESTINATION: self.array_words[number],
            at.UNIT_STRIDE: unit_stride,
            at.NUMBER: number,
            at.ITEMSIZE: wrapped.itemsize,
            at.WRITTEN: number in self.written,
            at.BACKEND: self.pin(wrapped.backend),
        }

    def owned_by(self, value: Any, fields: dict[int, int]) -> int:
        """The kind of node for an array of ka's or NumPy's, whose fields this completes."""
        fields[at.DTYPE] = self.pin(value.dtype)
        if self.header[at.ENTRY_ADDRESS] and not self.backend.device.is_host:
            fields[at.MAY_SHARE] = self.pin(default_queue(self.backend).may_skip)
        return at.DEVICE if type(value) is Array else at.NUMPY

    def array(self, value: Any, number: int, unit_stride: int) -> int:
        wrapped, fields = self.arrays[number], self.layout(number, unit_stride)
        if type(value) in (Array, np.ndarray) and value.dtype == wrapped.dtype:
            kind = self.owned_by(value, fields)
        elif describe := tensor_describer(value, wrapped.dtype):
            kind, fields[at.DESCRIBE] = at.TENSOR, self.pin(describe)
            fields[at.DESCRIPTION] = self.tensors[number] = self.new_place()
            self.header[at.HELD] += 1
        else:
            raise Unplannable
        if kind != at.DEVICE:
            self.array_conversions.append((number, as_array))
        self.array_places[number] = self.new_place()
        return self.node(at.OBJECT, None, self.array_places[number], self.array_node(kind, type(value), fields))

    def add_arrays(self, arrays: Sequence[Array]) -> range:
        """Numbers for arrays that are checked and handed over beside the launch's own. Their words follow its block."""
        self.array_words += [self.spare_words(array.ndim) for array in arrays]
        self.arrays += arrays
        return range(len(self.arrays) - len(arrays), len(self.arrays))

    def spare_words(self, ndim: int) -> int:
        """Room after the block for an array's address and layout."""
        word = len(self.template) - 1
        self.template += [0] * (block.stride_word(word, ndim, ndim) - word)
        return word

    def element_size(self, number: int) -> int:
        return self.element_sizes[number] if self.element_sizes else 1

    def scalar(self, value: Any, dtype: np.dtype[Any], weak: bool, subclass: type | None = None) -> int:
        """A complex number is two scalars. A tracked one is checked by its value, and handed over whole."""
        base: Any = type(dtype.type().item()) if weak else dtype.type
        cls, is_tracked = subclass or base, isinstance(value, Tracked)
        count, first = 2 if dtype.kind == "c" else 1, len(self.scalar_places)
        if type(value.example if is_tracked else value) is not cls or not issubclass(cls, base):
            raise Unplannable
        if is_tracked and (subclass or count > 1 or isinstance(value, RuntimeNumber)):
            raise Unplannable
        word, bits = self.first_scalar + first, 8 * dtype.itemsize // count
        if base in (int, bool):
            node = self.node(at.INTEGER, cls, word)
        elif is_bfloat16(dtype):  # it travels as a float32
            node = self.bits(cls, [(word, offsets.of_contents(base), 48, 32, 0xFFFF0000)])
        else:
            mask, contents = -1 if dtype.kind == "i" or bits == 64 else (1 << bits) - 1, offsets.of_contents(base)
            parts = [(n, *divmod(n * bits, 64)) for n in range(count)]
            node = self.bits(
                cls, [(word + n, contents + 8 * w, 64 - bits - low, 64 - bits, mask) for n, w, low in parts]
            )
        if category(dtype) not in "fc":
            self.integer_words.append(word)
        if is_tracked:
            node = self.attributes(type(value), {"example": node})
        elif cls not in (bool, int, float):
            self.scalar_conversions += [(first + n, partial(_part, base, n)) for n in range(count)]
        self.scalar_places += [self.new_place()] * count
        return self.node(at.OBJECT, None, self.scalar_places[-1], node)

    def static(self, value: Any, spec: StaticSpec) -> int:
        if static_key(value) != spec.key:
            raise Unplannable
        if type(value) in (int, str, bool, type(None)):
            return self.equal(value)
        if value is MISSING:
            return self.same(value)
        is_plain_function = type(value) is FunctionType and not (
            value.__closure__ or value.__defaults__ or value.__kwdefaults__ or vars(value)
        )
        never_changes = is_plain_function or isinstance(value, float | type | np.dtype | np.generic | np.ufunc | Enum)
        if is_plain_function:  # a reloader may give it new code
            self.require(self.attributes(None, {"__code__": self.same(value.__code__)}), value)
        key = spec.key
        has_key = self.pin(lambda other: bool(static_key(other) == key))
        return self.node(at.SAME, type(value), self.pin(value) if never_changes else 0, has_key)

    def layout_words(self, number: int) -> range:
        """Those of an array's extents and strides."""
        first = block.extent_word(self.array_words[number])
        return range(first, first + 2 * self.arrays[number].ndim)

    def keep_overlap(self, concerned: Collection[int], exactly: bool) -> None:
        """Arrays that lie apart from those `concerned` must stay so. The others must keep their relative places."""
        arrays, words, distances = self.arrays, self.array_words, self.lists[at.DISTANCES]
        bounds = [span_of(array) for array in arrays]
        sets = {} if exactly else {n: members for members in self.launch.overload.kernel.overlaps for n in members}
        interleaved = set()
        for a, b in sorted({(min(w, n), max(w, n)) for w in concerned for n in range(len(arrays)) if n != w}):
            if self.siblings.get(a, -1) == self.siblings.get(b) and {a, b} & {*self.written} and arrays[a].size:
                continue  # their dtype says how they lie, as records that are written never overlap
            if max(bounds[a][0], bounds[b][0]) >= min(bounds[a][1], bounds[b][1]):
                self.lists[at.DISJOINT] += [a, b]
            else:
                distances += [words[a], words[b], address_of(arrays[a]) - address_of(arrays[b])]
                interleaved |= set() if b in sets.get(a, ()) else {a, b}
        for n in sorted(interleaved):  # what they share is known only for these very shapes and strides
            numbers = (*arrays[n].shape, *[stride // self.element_size(n) for stride in arrays[n].strides])
            for word, number in zip(self.layout_words(n), numbers):
                distances += [word, block.TAG_WORD, number - self.template[block.TAG_WORD]]


def _may_race(overload: Overload) -> bool:
    return not determinism.is_on()


def _run(key: handover.Key, launch: Launch) -> None:
    submit(launch)
    launch.queue.settle()


def _run_if_differentiated(key: handover.Key, launch: Launch) -> Any:
    return _run(key, launch) if recording.is_differentiating() else NotImplemented


def _has_side_streams(device: Device) -> bool:
    return type(device).new_stream is not Device.new_stream


def _part(base: Any, which: int, value: Any) -> Any:
    """As `Leaves` takes a number apart."""
    number = value.item() if isinstance(value, np.generic) else value
    if isinstance(number, complex):
        return (number.real, number.imag)[which]
    return float.__float__(number) if base is float else int.__int__(number) if base is int else number


def _field_of(field: RecordField, value: Any) -> Array:
    return view_of_field(cast(Array, as_argument(value)), field)


def _anything(value: Any) -> bool:
    return True

"""The kernel's arguments as values. An object's members are read, by `ka.reads`, when the kernel asks."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from ka import reads, trees
from ka.compiler.frontend import arithmetic, arrays, extents, structured
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import dtype_kind, parts_as
from ka.compiler.frontend.values import Instance, LazyObject, List, Number, Partial, Refused, is_constant, number
from ka.errors import CompileError, LaunchError
from ka.ir import BF16, F32, I64, Memory, Param
from ka.reads import MISSING, Read, Reader
from ka.signature import ArraySpec, ObjectSpec, RefusedSpec, ScalarSpec, Spec, StaticSpec, StructuredSpec

MAX_MEMBERS = 4096  # of a list that is read as a whole
_MAX_PLAIN = 256  # members of an object that a join may copy


class _Lazy(LazyObject):
    def __init__(self, t: Trace, position: int, name: str, cls: type) -> None:
        super().__init__(position, name, cls)
        self.trace = t

    def truth(self, t: Trace) -> Any:
        return constant(t, self, f"bool({self.name})", operator.truth)

    def length(self, t: Trace) -> Any:
        return constant(t, self, f"len({self.name})", len)

    def is_plain(self) -> bool:
        if issubclass(self.cls, dict | list | tuple) and self.cls not in (dict, list):
            return False
        pending, count = [example(self.trace, self)], 0
        while pending and count <= _MAX_PLAIN:  # a cycle never ends
            record = trees.members(pending.pop())
            count += len(record[1]) if record else 0
            pending += record[1][:_MAX_PLAIN] if record else ()
        return count <= _MAX_PLAIN


class _Object(_Lazy, Instance):
    def contains(self, t: Trace, member: Any) -> Any:
        can_ask = is_constant(member) and hasattr(self.cls, "__contains__")
        return related(t, operator.contains, self, member) if can_ask else NotImplemented

    @property
    def fields(self) -> dict[Any, Any]:  # type: ignore[override]
        """Reads everything that it stores."""
        t = self.trace
        if issubclass(self.cls, dict):
            return {key: entry(t, self, key) for key in keys(t, self)}
        known, _ = trees.members(example(t, self)) or ((), ())
        names = [*(known or ()), *trees.slots(self.cls)]
        if self.cls.__dictoffset__:
            names += keys(t, read(t, self, f"vars({self.name})", vars))
        found = {name: attribute(t, self, name) for name in names}
        return {name: value for name, value in found.items() if value is not MISSING}


class _Sequence(_Lazy, List):
    @property
    def members(self) -> list[Any]:  # type: ignore[override]
        """Reads them all."""
        if (count := length(self.trace, self)) > MAX_MEMBERS:
            self.trace.refuse(
                f"this needs all {count:,} members of {self.name}, and the limit is {MAX_MEMBERS:,}. "
                "Pass np.array(it) in its place."
            )
        return [member(self.trace, self, position) for position in range(count)]


def declare(t: Trace, name: str, spec: Spec) -> Any:
    """The value of an argument, whose arrays and scalars are added to the kernel's."""
    kernel = t.kernel
    if isinstance(spec, StaticSpec):
        return spec.value
    if isinstance(spec, RefusedSpec):
        return Refused(f"argument {name} {spec.reason}")
    if isinstance(spec, ScalarSpec):
        kind = dtype_kind(t, spec.dtype)._replace(weak=spec.weak)
        if kind.type is BF16:  # `struct` cannot pack one
            kernel.scalars.append(Param(F32, name))
            return number(kind, t.cast(kernel.scalars[-1], BF16))
        parts = [Param(t.storage(kind), name + part) for part in ((".real", ".imag") if kind.is_complex else ("",))]
        kernel.scalars += parts
        return number(kind, *[extents.from_the_start(t, part) for part in parts])
    if isinstance(spec, ArraySpec):
        kind = dtype_kind(t, spec.dtype)
        memory = Memory.argument(name, spec.dtype, spec.ndim, spec.unit_stride)
        origin = [Param(I64, f"{name}.origin[{axis}]") for axis in range(spec.ndim * spec.has_origin)]
        kernel.arrays.append(memory)
        kernel.scalars += origin
        shape = [extents.from_the_start(t, extent) for extent in memory.shape[: spec.ndim]]
        return arrays.whole(memory, name, kind, shape, origin)
    if isinstance(spec, StructuredSpec):
        return structured.declare(t, name, spec)
    if isinstance(spec, ObjectSpec):
        holder = (_Sequence if issubclass(spec.cls, list | tuple) else _Object)(t, spec.position, name, spec.cls)
        if spec.number is None:
            return holder
        plain = declare(t, name, spec.number)
        own = arithmetic.kind(plain)
        return Number(own, parts_as(t, plain, own), frozenset({spec.cls}), holder)
    members = [declare(t, trees.path(name, spec.cls, spec.names, n), inner) for n, inner in enumerate(spec.members)]
    if spec.names is not None and issubclass(spec.cls, dict):
        return Instance(dict, dict(zip(spec.names, members)))
    return tuple.__new__(spec.cls if trees.native_base(spec.cls) is tuple else tuple, members)


def resolved(t: Trace, value: Any) -> Any:
    """What the kernel sees of a value that has been declared. Unlike `declare`, this may read."""
    if isinstance(value, tuple) and not is_constant(value):
        return tuple.__new__(type(value), [resolved(t, member) for member in tuple.__iter__(value)])
    if type(value) is Instance:
        return Instance(dict, {key: resolved(t, member) for key, member in value.fields.items()})
    if not isinstance(value, LazyObject):
        return value
    is_function = value.cls is MethodType or reads.in_class(value.cls, "__call__") is not MISSING
    if is_function and not hasattr(value.cls, "__dataclass_fields__"):
        t.hints.met_callables = True
        if t.hints.constant_callables:
            return constant(t, value, f"ka.Static({value.name})", reads.itself)
    if value.cls is MethodType:
        return Partial(attribute(t, value, "__func__"), (attribute(t, value, "__self__"),))
    return value


def example(t: Trace, holder: LazyObject) -> Any:
    """The object at this launch. It may guide what to read, but only what is read may shape the code."""
    assert t.reader is not None
    return t.reader.objects[holder.position]


def read(
    t: Trace,
    holder: LazyObject,
    name: str,
    function: Callable[..., Any],
    *args: Any,
    as_constant: bool = False,
    other: LazyObject | None = None,
) -> Any:
    """`function(holder, *args)`, as Python gives it at each launch."""
    key = holder.position, function, args, other.position if other else None
    if key not in t.answers:
        assert t.reader is not None
        cls = type(example(t, holder))
        request = Read(name, holder.position, cls, function, args, as_constant, key[-1])
        try:
            value = t.reader.answer(request)
        except Exception as error:
            t.refuse(f"reading {name} raised {type(error).__name__}: {error}")
        if type(value) in (bool, np.bool_) and not as_constant:
            t.hints.met_flags = True
            request = request._replace(is_constant=t.hints.constant_flags)
        spec = t.reader.add_answer(request, value)
        value = declare(t, name, spec)
        t.answers[key] = value if isinstance(spec, StaticSpec) else resolved(t, value)
    return t.answers[key]


def constant(t: Trace, holder: LazyObject, name: str, function: Callable[..., Any], *args: Any) -> Any:
    return read(t, holder, name, function, *args, as_constant=True)


def attribute(t: Trace, holder: LazyObject, name: str) -> Any:
    """Python's whole lookup, or MISSING."""
    return read(t, holder, f"{holder.name}.{name}", getattr, name, MISSING)


def stored(t: Trace, holder: LazyObject, name: str) -> Any:
    """What the instance's own dict has, or MISSING."""
    if not holder.cls.__dictoffset__:
        return MISSING
    return read(t, holder, f"{holder.name}.{name}", reads.stored, name)


def _base(holder: LazyObject) -> Any:
    return list if issubclass(holder.cls, list) else tuple if issubclass(holder.cls, tuple) else dict


def length(t: Trace, holder: LazyObject) -> int:
    """Of what a list, tuple or dict stores."""
    function = len if type(example(t, holder)) in (list, dict) else _base(holder).__len__
    return int(constant(t, holder, f"len({holder.name})", function))


def member(t: Trace, holder: LazyObject, position: int) -> Any:
    function = operator.getitem if type(example(t, holder)) is list else _base(holder).__getitem__
    name = trees.path(holder.name, holder.cls, getattr(holder.cls, "_fields", None), position)
    return read(t, holder, name, function, position)


def has_member(t: Trace, holder: LazyObject, position: int) -> bool:
    count = _base(holder).__len__(example(t, holder))
    return bool(-count <= position < count)


def keys(t: Trace, holder: LazyObject) -> tuple[Any, ...]:
    function = tuple if type(example(t, holder)) is dict else reads.keys
    return tuple(constant(t, holder, f"tuple({holder.name})", function))


def entry(t: Trace, holder: LazyObject, key: Any) -> Any:
    """What a dict stores, or MISSING."""
    return read(t, holder, f"{holder.name}[{key!r}]", dict.get, key, MISSING)


def item(t: Trace, holder: LazyObject, key: Any) -> Any:
    """Python's whole `holder[key]`."""
    return read(t, holder, f"{holder.name}[{key!r}]", operator.getitem, key)


def iterated(t: Trace, holder: LazyObject) -> Any:
    """What Python's own loop over it gives."""
    found = read(t, holder, f"list({holder.name})", reads.first, MAX_MEMBERS + 1)
    return tuple(found.members)


def related(t: Trace, relation: Callable[[Any, Any], Any], holder: LazyObject, other: Any) -> Any:
    """Such as `holder is other`, for another argument or a constant."""
    name = f"operator.{relation.__name__}({holder.name}, {other.name if isinstance(other, LazyObject) else '...'})"
    if isinstance(other, LazyObject):
        return read(t, holder, name, relation, as_constant=True, other=other)
    return constant(t, holder, name, reads.compared, relation, reads.Pinned(other))


def as_base(holder: LazyObject) -> Any:
    """An instance of a subclass of dict, list or tuple, with nothing overridden."""
    assert isinstance(holder, _Lazy)
    base = _base(holder)
    plain = type(holder)(holder.trace, holder.position, holder.name, base)
    return tuple(plain.members) if isinstance(plain, _Sequence) and base is tuple else plain


def compiled_or_read(t: Trace, compiled: Callable[[], Any], by_python: Callable[[], Any]) -> Any:
    """The user's code for a lookup is compiled, so that derivatives pass through it. Failing that, Python runs it."""
    try:
        with _undone_on_error(t):
            return compiled()
    except (CompileError, LaunchError) as error:
        try:
            return by_python()
        except CompileError as other:
            raise type(error)(f"{error.message} Python cannot run it either: {other.message}", error.location) from None


def rewinder(reader: Reader | None) -> Callable[[], None]:
    """A function that forgets what is read from now on."""
    return partial(reader.rewind, reader.mark()) if reader else lambda: None


@contextmanager
def _undone_on_error(t: Trace) -> Iterator[None]:
    grown: list[list[Any]] = [t.block.ops, t.kernel.arrays, t.kernel.scalars, t.short_loops, t.entered_loops]
    sizes, answered = list(map(len, grown)), len(t.answers)
    pins, pinned = dict(t.guards.pins), dict(t.pinned)
    rewind, location, deferred, t.deferred = rewinder(t.reader), t.location, t.deferred, None
    try:
        yield
    except (CompileError, LaunchError):
        for added, size in zip(grown, sizes):
            del added[size:]
        t.answers = dict(list(t.answers.items())[:answered])
        t.guards.pins = pins  # which may name arguments that are forgotten here
        for value in t.pinned.keys() - pinned.keys():
            del t.pinned[value]
        rewind()
        t.location = location
        raise
    finally:
        t.deferred = deferred

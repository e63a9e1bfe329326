"""`holder[key]`, for every kind of holder."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ka.compiler.frontend import arguments, array_indexing, arrays, mappings, operators, registry, sequences
from ka.compiler.frontend.branches import branch, each_option, pick
from ka.compiler.frontend.changes import MemberSlot, store
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import constant_int, index_value, present
from ka.compiler.frontend.diagnostics import describe, suggestion
from ka.compiler.frontend.mappings import dict_key, is_mapping
from ka.compiler.frontend.ranges import Range, checked_position
from ka.compiler.frontend.small_arrays import without_number
from ka.compiler.frontend.special_methods import call_special, special_method
from ka.compiler.frontend.values import (
    Abstract,
    Choice,
    Instance,
    LazyObject,
    List,
    Number,
    class_of,
    is_constant,
    kind_of,
)
from ka.ir import Const, Value, const
from ka.reads import MISSING

MAX_SELECTED = 64  # members of a list that is stored into at a run-time index


def _plain(key: Any) -> Any:
    return tuple(map(_plain, key)) if type(key) is tuple else int(key) if isinstance(key, arrays.FromEnd) else key


def get(t: Trace, holder: Any, key: Any) -> Any:
    holder = without_number(t, present(t, holder))
    if isinstance(holder, arrays.View):
        return array_indexing.get(t, holder, key)
    if isinstance(holder, Abstract) and (value := holder.get_item(t, key)) is not NotImplemented:
        return value
    if isinstance(holder, Choice):
        return each_option(t, holder, lambda option: get(t, option, key))
    key = _plain(key)
    if handler := registry.subscripts.get(type(holder)):
        return handler(t, key)
    if type(key) is tuple and not key and (kind := kind_of(holder)) and not kind.weak:
        return holder
    if special_method(t, holder, "__getitem__"):
        compiled = partial(call_special, t, holder, "__getitem__", key)
        if isinstance(holder, LazyObject) and _is_key(key):
            return arguments.compiled_or_read(t, compiled, partial(arguments.item, t, holder, key))
        return compiled()
    if is_mapping(holder):
        if isinstance(key, Choice):
            return each_option(t, key, lambda option: get(t, holder, option))
        t.prefer_constant(key)
        if type(key) is Number:
            return _search(t, mappings.entries(t, holder), key)
        return stored_or_missing(t, holder, holder, key)
    if isinstance(holder, LazyObject) and not isinstance(key, slice):
        t.prefer_constant(key)
        if not isinstance(holder, List) and hasattr(holder.cls, "__getitem__"):
            return arguments.item(t, holder, dict_key(t, key))
        if isinstance(holder, List) and isinstance(index := index_value(t, key), Const):
            if arguments.has_member(t, holder, index.value):
                return arguments.member(t, holder, index.value)
    if isinstance(holder, range):
        return holder[_constant_slice(t, key)] if isinstance(key, slice) else Range.of(holder).get_item(t, key)
    found = sequences.listed(t, holder)
    if found is None:
        remedy = " In a 1-D range an id is an int: pass an axis, as in ka.global_id(0)." if kind_of(holder) else ""
        t.refuse(f"{describe(holder)} cannot be indexed.{remedy}")
    if isinstance(key, slice):
        part = found[_constant_slice(t, key)]
        return List(list(part), t.block) if issubclass(class_of(holder), list) else part
    return _member(t, found, key)


def _is_key(key: Any) -> bool:
    return all(map(_is_key, key)) if type(key) is tuple else is_constant(key) and not isinstance(key, slice | list)


def stored_or_missing(t: Trace, holder: Any, entries: Any, key: Any) -> Any:
    """`dict.__getitem__(holder, key)`, where `entries` is what it stores."""
    if (value := mappings.entry(t, entries, key)) is not MISSING:
        return value
    if isinstance(holder, LazyObject) and hasattr(holder.cls, "__missing__"):
        by_python = partial(arguments.read, t, holder, f"{holder.name}[{key!r}]", dict.__getitem__, key)
        if not special_method(t, holder, "__missing__"):
            return by_python()
        return arguments.compiled_or_read(t, partial(call_special, t, holder, "__missing__", key), by_python)
    if (value := call_special(t, holder, "__missing__", key)) is NotImplemented:
        t.refuse(f"this dict has no key {key!r}.{suggestion(key, sequences.listed(t, entries) or ())}")
    return value


def _search(t: Trace, entries: dict[Any, Any], key: Number) -> Any:
    """A dict's value for a run-time number."""
    keys = [known for known in entries if kind_of(known)]
    if not keys:
        t.refuse("this dict has no numbers as keys.")
    position: Value = const(-1)
    for n, known in enumerate(keys):
        position = t.select(operators.truth(t, operators.compare(t, "eq", key, known)), const(n), position)
    t.check(t.op("le", 0, position), "KernelIndexError", ["this dict has no such key"])
    return pick(t, position, [entries[known] for known in keys])


def _member(t: Trace, found: Sequence[Any], key: Any) -> Any:
    t.prefer_constant(key)
    index = index_value(t, key)
    if isinstance(index, Const) or not found:
        return found[_constant_position(t, key, len(found))]
    return pick(t, checked_position(t, key, const(len(found)), "this sequence"), found)


def _constant_position(t: Trace, key: Any, length: int) -> int:
    position = constant_int(t, key, "this index") if length else 0
    if not -length <= position < length:
        t.refuse(f"index {position} is out of range for a sequence of length {length}.")
    return position


def _constant_slice(t: Trace, key: slice) -> slice:
    parts = [
        part if part is None else constant_int(t, part, "a slice of a tuple")
        for part in (key.start, key.stop, key.step)
    ]
    if parts[2] == 0:
        t.refuse("a slice's step cannot be zero.")
    return slice(*parts)


def _put_member(t: Trace, holder: List, key: Any, value: Any) -> None:
    length = len(holder.members)
    if isinstance(key, slice):
        t.require_changeable(holder, "list")
        new, part = sequences.members(t, value), _constant_slice(t, key)
        try:
            holder.members[part] = new
        except ValueError as error:
            t.refuse(f"{error}.")
        return
    t.prefer_constant(key)
    if isinstance(index_value(t, key), Const) or not 0 < length <= MAX_SELECTED:
        store(t, MemberSlot(holder, _constant_position(t, key, length) % length), value)
        return
    position = checked_position(t, key, const(length), "this list")
    for n in range(length):
        branch(t, t.op("eq", position, n), partial(store, t, MemberSlot(holder, n), value), lambda: None)


def put(t: Trace, holder: Any, key: Any, value: Any) -> None:
    holder = without_number(t, present(t, holder))
    if isinstance(holder, arrays.View):
        return array_indexing.put(t, holder, key, value)
    if isinstance(holder, Abstract) and holder.set_item(t, key, value) is not NotImplemented:
        return
    if isinstance(holder, Choice):
        each_option(t, holder, lambda option: put(t, option, key, value))
    elif special_method(t, holder, "__setitem__"):
        call_special(t, holder, "__setitem__", _plain(key), value)
    elif isinstance(holder, List):
        _put_member(t, holder, key, value)
    elif isinstance(holder, Instance) and issubclass(holder.cls, dict):
        store(t, MemberSlot(holder, dict_key(t, _plain(key))), value)
    else:
        t.refuse(f"a kernel cannot store into {describe(holder)}. Pass an array, or use ka.private_array.")

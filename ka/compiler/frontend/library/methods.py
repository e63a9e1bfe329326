"""The attributes and methods of numbers, arrays and containers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from ka.compiler.frontend import arithmetic, arrays, calls, copies, kinds, records, sequences, subscripts
from ka.compiler.frontend.branches import each_option
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import constant_int, convert, dtype_kind, numeric, parts_as
from ka.compiler.frontend.guards import MISSING
from ka.compiler.frontend.library import constant_calls, mathematics, text
from ka.compiler.frontend.values import (
    Builtin,
    Choice,
    DictView,
    List,
    Number,
    Partial,
    Range,
    Record,
    View,
    integer,
    is_constant,
    number,
)

Getter: TypeAlias = Callable[[Trace, Any], Any]
NOTHING = Builtin(lambda t, *args: None)


def attributes_of(holder: Any) -> dict[str, Getter]:
    if isinstance(holder, Number):
        return _PYTHON_NUMBER if holder.kind.weak else _NUMPY_NUMBER
    if isinstance(holder, View):
        return _ARRAY
    if isinstance(holder, List | Range):
        return _LIST if isinstance(holder, List) else {}
    if isinstance(holder, tuple):
        return _NAMED_TUPLE if hasattr(holder, "_fields") else _SEQUENCE
    if type(holder) is str:
        return _STRING
    return _DICT if sequences.is_mapping(holder) else {}


def _method(handler: Callable[..., Any]) -> Getter:
    def call(t: Trace, holder: Any, /, *args: Any, **keywords: Any) -> Any:
        if isinstance(holder, Choice):
            return each_option(t, holder, lambda option: call(t, option, *args, **keywords))
        return calls.run_handler(t, handler, "this method", [holder, *args], keywords)

    method = Builtin(call)
    return lambda t, holder: Partial(method, (holder,))


def _library_method(name: str) -> Getter:
    return _method(lambda t, holder, *args: mathematics.from_library(t, name, holder, *args))


def real(t: Trace, value: Any) -> Any:
    value, kind = numeric(t, value)
    return number(kind.real, parts_as(t, value, kind)[0])


def imag(t: Trace, value: Any) -> Any:
    value, kind = numeric(t, value)
    return number(kind.real, parts_as(t, value, kind)[1]) if kind.is_complex else kind.python_type(0)


def _item(t: Trace, value: Any) -> Any:
    value, kind = numeric(t, value)
    return convert(t, value, kinds.WEAK[type(kind.dtype.type(0).item())])


def _reinterpret(t: Trace, value: Number, dtype: Any) -> Any:
    kind = dtype_kind(t, dtype)
    if kind.is_complex or value.kind.is_complex or kind.type.size != value.kind.type.size or kind.type.kind == "b":
        t.refuse(f".view() needs two real types of one size, and these are {value.kind} and {kind}.")
    return number(kind, t.bitcast(value.parts[0], kind.type))


_PYTHON_NUMBER: dict[str, Getter] = {
    "real": real,
    "imag": imag,
    "conjugate": _method(lambda t, value: arithmetic.conjugate(t, value)),
    "is_integer": _library_method("is_integer"),
    "bit_count": _method(lambda t, value: convert(t, mathematics.bit_count(t, value), kinds.WEAK_INT)),
    "bit_length": _library_method("bit_length"),
}
_NUMPY_NUMBER: dict[str, Getter] = {
    **_PYTHON_NUMBER,
    "conj": _PYTHON_NUMBER["conjugate"],
    "dtype": lambda t, value: value.kind.dtype,
    "itemsize": lambda t, value: value.kind.dtype.itemsize,
    "shape": lambda t, value: (),
    "ndim": lambda t, value: 0,
    "size": lambda t, value: 1,
    "item": _method(_item),
    "astype": _method(lambda t, value, dtype: convert(t, value, dtype_kind(t, dtype))),
    "view": _method(_reinterpret),
}
_ARRAY: dict[str, Getter] = {
    "shape": lambda t, view: tuple(map(integer, view.shape)),
    "size": lambda t, view: arrays.size(t, view),
    "ndim": lambda t, view: len(view.shape),
    "dtype": lambda t, view: view.kind.dtype,
    "itemsize": lambda t, view: view.kind.dtype.itemsize,
    "origin": lambda t, view: tuple(integer(origin) if origin else 0 for origin in view.origin),
    "T": lambda t, view: arrays.transposed(view),
    "item": _method(_item),
    "fill": _method(lambda t, view, value: copies.fill(t, view, value)),
    **{name: _library_method(f"array_{name}") for name in ("sum", "prod", "min", "max", "mean", "argmin", "argmax")},
    "dot": _library_method("numpy_dot"),
}


def _changed(t: Trace, holder: List) -> list[Any]:
    t.require_changeable(holder, "list")
    return holder.members


def _pop(t: Trace, holder: List, index: Any = -1) -> Any:
    member = subscripts.get(t, holder, position := constant_int(t, index, "this index"))
    del _changed(t, holder)[position]
    return member


def _format(t: Trace, template: str, /, *args: Any, **keywords: Any) -> Any:
    if is_constant((*args, *keywords.values())):
        return constant_calls.call(t, template.format, list(args), keywords)
    return text.format_method(t, template, *args, **keywords)


_STRING: dict[str, Getter] = {"format": _method(_format)}
_SEQUENCE: dict[str, Getter] = {"count": _library_method("count_of"), "index": _library_method("index_of")}
_LIST: dict[str, Getter] = {
    **_SEQUENCE,
    "append": _method(lambda t, holder, member: _changed(t, holder).append(member)),
    "extend": _method(lambda t, holder, more: _changed(t, holder).extend(sequences.members(t, more))),
    "insert": _method(
        lambda t, holder, at, member: _changed(t, holder).insert(constant_int(t, at, "this index"), member)
    ),
    "reverse": _method(lambda t, holder: _changed(t, holder).reverse()),
    "copy": _method(lambda t, holder: List(list(holder.members), t.block)),
    "pop": _method(_pop),
}
_NAMED_TUPLE: dict[str, Getter] = {
    **_SEQUENCE,
    "_replace": _method(lambda t, holder, /, **changes: records.replace(t, holder, **changes)),
    "_asdict": _method(lambda t, holder: Record(dict, records.field_values(t, holder), t.block)),
}


def _get(t: Trace, holder: Any, key: Any, default: Any = None) -> Any:
    value = subscripts.entry(t, holder, key)
    return default if value is MISSING else value


def _dict_view(t: Trace, holder: Any, with_keys: bool) -> Any:
    if isinstance(holder, Record) and holder.owner:
        return DictView(holder, with_keys)
    entries = sequences.entries(t, holder)
    return tuple(entries.items() if with_keys else entries.values())


_DICT: dict[str, Getter] = {
    "keys": _method(lambda t, holder: tuple(sequences.listed(t, holder) or ())),
    "values": _method(lambda t, holder: _dict_view(t, holder, False)),
    "items": _method(lambda t, holder: _dict_view(t, holder, True)),
    "get": _method(_get),
}

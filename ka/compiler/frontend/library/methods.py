"""The attributes and methods of numbers, arrays and containers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from ka.compiler.frontend import arithmetic, arrays, kinds, mappings, records, registry, sequences, subscripts
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.branches import each_option
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import constant_int, convert, dtype_kind, numeric, parts_as
from ka.compiler.frontend.extents import known
from ka.compiler.frontend.registry import Getter, from_library, run_handler
from ka.compiler.frontend.values import Builtin, Choice, DictView, Instance, List, Number, Partial, integer, number
from ka.ir import const
from ka.reads import MISSING


def method(handler: Callable[..., Any]) -> Getter:
    def call(t: Trace, holder: Any, /, *args: Any, **keywords: Any) -> Any:
        if isinstance(holder, Choice):
            return each_option(t, holder, lambda option: call(t, option, *args, **keywords))
        return run_handler(t, handler, "this method", [holder, *args], keywords)

    method = Builtin(call)
    return lambda t, holder: Partial(method, (holder,))


def _library_method(name: str) -> Getter:
    return method(lambda t, holder, *args: from_library(t, name, holder, *args))


def real(t: Trace, value: Any) -> Any:
    value, kind = numeric(t, value)
    return number(kind.real, parts_as(t, value, kind)[0])


def imag(t: Trace, value: Any) -> Any:
    value, kind = numeric(t, value)
    return number(kind.real, parts_as(t, value, kind)[1]) if kind.is_complex else kind.python_type(0)


def item(t: Trace, value: Any) -> Any:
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
    "conjugate": method(arithmetic.conjugate),
    "is_integer": _library_method("is_integer"),
    "bit_count": method(lambda t, value: convert(t, arithmetic.bit_count(t, value), kinds.WEAK_INT)),
    "bit_length": _library_method("bit_length"),
}
registry.attributes[Number] = _PYTHON_NUMBER
registry.attributes[np.generic] = {
    **_PYTHON_NUMBER,
    "conj": _PYTHON_NUMBER["conjugate"],
    "dtype": lambda t, value: value.kind.dtype,
    "itemsize": lambda t, value: value.kind.dtype.itemsize,
    "shape": lambda t, value: (),
    "ndim": lambda t, value: 0,
    "size": lambda t, value: 1,
    "item": method(item),
    "astype": method(lambda t, value, dtype: convert(t, value, dtype_kind(t, dtype))),
    "view": method(_reinterpret),
}
registry.attributes[View] = {
    "shape": lambda t, view: tuple([integer(known(t, extent)) for extent in view.shape]),
    "size": lambda t, view: integer(reduce(partial(t.op, "mul"), [const(1), *[known(t, n) for n in view.shape]])),
    "ndim": lambda t, view: len(view.shape),
    "dtype": lambda t, view: view.kind.dtype,
    "itemsize": lambda t, view: view.kind.dtype.itemsize,
    "origin": lambda t, view: tuple(integer(origin) if origin else 0 for origin in view.origin),
    "T": lambda t, view: arrays.transposed(view),
}


def _changed(t: Trace, holder: List) -> list[Any]:
    t.require_changeable(holder, "list")
    return holder.members


def _pop(t: Trace, holder: List, index: Any = -1) -> Any:
    member = subscripts.get(t, holder, position := constant_int(t, index, "this index"))
    del _changed(t, holder)[position]
    return member


_SEQUENCE: dict[str, Getter] = {"count": _library_method("count_of"), "index": _library_method("index_of")}
registry.attributes[tuple] = _SEQUENCE
registry.attributes[List] = {
    **_SEQUENCE,
    "append": method(lambda t, holder, member: _changed(t, holder).append(member)),
    "extend": method(lambda t, holder, more: _changed(t, holder).extend(sequences.members(t, more))),
    "insert": method(
        lambda t, holder, at, member: _changed(t, holder).insert(constant_int(t, at, "this index"), member)
    ),
    "reverse": method(lambda t, holder: _changed(t, holder).reverse()),
    "copy": method(lambda t, holder: List(list(holder.members), t.block)),
    "pop": method(_pop),
}
registry.attributes[NamedTuple] = {
    **_SEQUENCE,
    "_replace": method(records.replace),
    "_asdict": method(lambda t, holder: Instance(dict, records.field_values(t, holder), t.block)),
}


def _get(t: Trace, holder: Any, key: Any, default: Any = None) -> Any:
    value = mappings.entry(t, holder, key)
    return default if value is MISSING else value


def _dict_view(t: Trace, holder: Any, with_keys: bool) -> Any:
    if isinstance(holder, Instance) and holder.owner:
        return DictView(holder, with_keys)
    entries = mappings.entries(t, holder)
    return tuple(entries.items() if with_keys else entries.values())


registry.attributes[dict] = {
    "keys": method(lambda t, holder: tuple(sequences.listed(t, holder) or ())),
    "values": method(lambda t, holder: _dict_view(t, holder, False)),
    "items": method(lambda t, holder: _dict_view(t, holder, True)),
    "get": method(_get),
}

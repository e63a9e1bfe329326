"""Building named tuples, dataclasses and instances of other classes."""

from __future__ import annotations

import dataclasses
from typing import Any

from ka.compiler.frontend import attributes, sequences
from ka.compiler.frontend.binding import ParameterList, bind
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.diagnostics import describe, suggestion
from ka.compiler.frontend.special_methods import call_special, is_generated, special_method
from ka.compiler.frontend.values import Instance, class_of


def construct(t: Trace, cls: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
    maker = next(vars(base)["__new__"] for base in cls.__mro__ if "__new__" in vars(base))
    if issubclass(cls, tuple) and hasattr(cls, "_fields") and is_generated(maker.__func__):
        parameters = ParameterList(cls._fields)
        bound = bind(t, cls.__name__, parameters, lambda: cls._field_defaults, args, keywords)
        return tuple.__new__(cls, [bound[name] for name in cls._fields])
    if maker is not object.__new__:
        t.refuse(f"{cls.__name__} cannot be built in a kernel. Use a named tuple, a dataclass or a plain class.")
    record = Instance(cls, {}, t.block)
    if initialise := special_method(t, record, "__init__"):
        t.call(initialise, [record, *args], keywords)
    elif dataclasses.is_dataclass(cls):
        _fill_dataclass(t, record, args, keywords)
    elif args or keywords:
        t.refuse(f"{cls.__name__}() takes no arguments.")
    return record


def _fill_dataclass(t: Trace, record: Instance, args: list[Any], keywords: dict[str, Any]) -> None:
    cls: Any = record.cls
    code = cls.__init__.__code__
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    fields = {field.name: field for field in dataclasses.fields(cls)}

    def default(name: str) -> Any:
        field = cls.__dataclass_fields__[name]
        return field.default if field.default_factory is dataclasses.MISSING else t.call(field.default_factory, [])

    def defaults() -> dict[str, Any]:
        absent = [name for name in names[len(args) :] if name not in keywords]
        return {name: value for name in absent if (value := default(name)) is not dataclasses.MISSING}

    parameters = ParameterList(names[: code.co_argcount - 1], keyword_only=names[code.co_argcount - 1 :])
    bound = bind(t, cls.__name__, parameters, defaults, args, keywords)
    for name in fields:
        value = bound[name] if name in bound else default(name)
        if value is not dataclasses.MISSING:
            record.fields[name] = value
    call_special(t, record, "__post_init__", *[bound[name] for name in names if name not in fields])


def field_values(t: Trace, value: Any, purpose: str = "init") -> dict[str, Any]:
    """A named tuple's fields, or those of a dataclass or attrs class that are marked for `purpose`."""
    cls = class_of(value)
    if hasattr(cls, "_fields"):
        return dict(zip(cls._fields, sequences.listed(t, value) or ()))
    if hasattr(cls, "__attrs_attrs__") and purpose == "init":
        return {f.alias: attributes.get(t, value, f.name) for f in cls.__attrs_attrs__ if f.init}
    if not dataclasses.is_dataclass(cls):
        t.refuse(f"a named tuple or a dataclass is needed here, not {describe(value)}.")
    return {f.name: attributes.get(t, value, f.name) for f in dataclasses.fields(cls) if getattr(f, purpose)}


def replace(t: Trace, value: Any, /, **changes: Any) -> Any:
    fields = field_values(t, value)
    for name in changes.keys() - fields.keys():
        t.refuse(f"{describe(value)} has no field '{name}'.{suggestion(name, fields)}")
    return construct(t, class_of(value), [], fields | changes)

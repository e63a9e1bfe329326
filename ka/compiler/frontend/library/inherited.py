"""The methods that a subclass of dict, list, tuple or a number reaches as `super().name` or `dict.name`."""

from __future__ import annotations

from functools import partial
from typing import Any

from ka.compiler.frontend import arguments, attributes, operators, registry, subscripts
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import convert
from ka.compiler.frontend.mappings import is_mapping
from ka.compiler.frontend.values import Instance, LazyObject, List, class_of, is_constant, kind_of


def _call(found: Any, t: Trace, instance: Any, /, *args: Any) -> Any:
    name, plain = found.__name__, _as_base(t, instance)
    if name == "__getitem__" and len(args) == 1:
        if is_mapping(plain) and is_constant(args[0]):
            return subscripts.stored_or_missing(t, instance, plain, args[0])
        return subscripts.get(t, plain, args[0])
    if name == "__contains__" and len(args) == 1:
        return operators.compare(t, "in", args[0], plain)
    if function := {"__len__": len, "__iter__": iter, "__abs__": abs, "__float__": float, "__int__": int}.get(name):
        return t.call(function, [plain, *args])
    operands = [plain, *[_as_base(t, arg) if kind_of(arg) else arg for arg in args]]
    stem = name.strip("_")
    if stem in operators.BINARY and len(args) == 1:
        return operators.binary(t, stem, *operands)
    if stem[0] == "r" and stem[1:] in operators.BINARY and len(args) == 1:
        return operators.binary(t, stem[1:], *operands[::-1])
    if stem in operators.COMPARISONS and len(args) == 1:
        return operators.compare(t, stem, *operands)
    if stem == "neg":
        return operators.unary(t, stem, plain)
    if name not in attributes.attributes_of(plain) and not (is_constant(plain) and kind_of(plain)):
        t.refuse(f"{found.__qualname__} cannot be called in a kernel. Call it on the host.")
    return t.call(attributes.get(t, plain, name), list(args))


def _as_base(t: Trace, instance: Any) -> Any:
    if kind := kind_of(instance):
        return convert(t, instance, kind)
    if class_of(instance) in attributes.BASES:
        return instance
    if isinstance(instance, LazyObject):
        return arguments.as_base(instance)
    if isinstance(instance, tuple):
        return tuple(tuple.__iter__(instance))
    if isinstance(instance, Instance):
        return Instance(dict, instance.fields)
    contents = t.guards.stored_contents(instance)
    return Instance(dict, dict(contents)) if isinstance(instance, dict) else List(list(contents))


registry.families.append(lambda found: partial(_call, found) if attributes.is_inherited(found) else None)

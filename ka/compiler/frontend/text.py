"""Strings with run-time numbers in them. Only numbers reach the device; the host writes the text."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from ka.compiler.frontend import arithmetic, mappings, records, sequences, small_arrays
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import parts_as
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.mappings import is_mapping
from ka.compiler.frontend.values import Abstract, List, Number, as_number, class_of, is_constant
from ka.ir import Value
from ka.ir.sites import Field

MAX_NUMBERS = 200  # in one text: a fault's record has room for few more


class Text(Abstract):
    """Each piece is a string, (number, format, as_repr), or an array's `Field` or one of the values that follow it."""

    description = "a string with run-time values"
    cls = str
    can_join = False

    def __init__(self, pieces: list[Any]) -> None:
        self.pieces = pieces

    def operate(self, t: Trace, name: str, *operands: Any) -> Any:
        if name != "add" or not all(isinstance(side, str | Text) for side in operands):
            return NotImplemented
        return Text([piece for side in operands for piece in (side.pieces if isinstance(side, Text) else [side])])


def pieces_of(t: Trace, value: Any, as_repr: bool) -> list[Any]:
    """What `str(value)` or `repr(value)` is made of."""
    value = as_number(t, value)
    if small_arrays.is_array(value):
        shape, numbers = small_arrays.shape_of(t, value), small_arrays.elements(t, value)
        parts = [part for found in numbers for part in parts_as(t, found, value.kind)]
        return [Field(0, value.kind.dtype.name, as_repr=as_repr, shape=shape), *parts]
    if isinstance(value, Number):
        return [(value, "", as_repr)]
    if isinstance(value, Text):
        return ["'", *value.pieces, "'"] if as_repr else value.pieces
    cls = class_of(value)
    if hasattr(cls, "_fields") or (dataclasses.is_dataclass(cls) and not isinstance(value, type)):
        fields = records.field_values(t, value, "repr")
        title = cls.__name__ if issubclass(cls, tuple) else cls.__qualname__
        return _listing(t, f"{title}(", [(f"{name}=", member) for name, member in fields.items()], ")")
    if isinstance(value, tuple | List | list):
        members = [("", member) for member in sequences.members(t, value)]
        opening, closing = ("(", ",)" if len(members) == 1 else ")") if cls is tuple else "[]"
        return _listing(t, opening, members, closing)
    if is_mapping(value):
        return _listing(t, "{", [(f"{key!r}: ", member) for key, member in mappings.entries(t, value).items()], "}")
    if isinstance(value, Abstract):
        t.refuse(f"a kernel cannot show {describe(value)}. Show its elements or its shape.")
    t.guards.whole(value)
    return [repr(value) if as_repr else str(value)]


def _listing(t: Trace, opening: str, members: list[tuple[str, Any]], closing: str) -> list[Any]:
    pieces = [opening]
    for n, (label, member) in enumerate(members):
        pieces += [", " * bool(n) + label, *pieces_of(t, member, True)]
    return [*pieces, closing]


def joined(pieces: list[Any]) -> str | Text:
    return "".join(pieces) if all(isinstance(piece, str) for piece in pieces) else Text(pieces)


def formatted(t: Trace, value: Any, spec: Any, as_repr: bool) -> str | Text:
    """`format(value, spec)`, or `str(value)` if there is no `spec`."""
    if not isinstance(spec, str | None):
        t.refuse("a format must be a compile-time string.")
    example = value.kind.python_type(0) if isinstance(value, Number) else value
    if not spec or isinstance(example, Abstract | tuple):
        if spec:
            t.refuse(f"{describe(value)} takes no format. Format its numbers one by one.")
        return joined(pieces_of(t, value, as_repr))
    try:
        shown = format(repr(example) if as_repr else example, spec)
    except (ValueError, TypeError) as error:
        t.refuse(f"the format '{spec}' does not suit {describe(value)}: {error}")
    return Text([(value, spec, as_repr)]) if isinstance(value, Number) else shown


def percent_format(t: Trace, template: str, given: Any) -> str | Text:
    """`template % given`."""
    values, pieces = list(given) if isinstance(given, tuple) else [given], []
    for n, part in enumerate(re.split(r"(%[-+ 0]*\d*(?:\.\d+)?.?)", template)):
        if n % 2 == 0 or part == "%%":
            pieces.append(part[n % 2 :])
            continue
        if not values:
            t.refuse("this format has more fields than values. Make the numbers agree.")
        value = values.pop(0)
        if part in ("%s", "%r"):
            pieces += pieces_of(t, value, part == "%r")
        elif is_constant(value) and not isinstance(value, tuple):
            try:
                pieces.append(part % value)
            except (TypeError, ValueError) as error:
                t.refuse(f"the format '{part}' does not suit {describe(value)}: {error}")
        elif found := re.fullmatch(r"%([+ ]?0?\d*)(?:[di]|((?:\.\d+)?[eEfFgG]|[xXo]))", part):
            value = value if found[2] else arithmetic.to_int(t, "trunc", value)
            pieces += pieces_of(t, formatted(t, value, found[1] + (found[2] or "d"), False), False)
        else:
            t.refuse(f"a kernel does not have the format '{part}'. Use an f-string.")
    if values:
        t.refuse("this format has fewer fields than values. Make the numbers agree.")
    return joined(pieces)


def site_of(t: Trace, pieces: list[Any]) -> tuple[list[str | Field], list[Value]]:
    fields: list[str | Field] = []
    payload: list[Value] = []
    for piece in pieces:
        if isinstance(piece, str):
            fields.append(piece)
        elif isinstance(piece, Field):
            fields.append(piece._replace(slot=len(payload)))
        elif isinstance(piece, Value):
            payload.append(piece)
        else:
            value, spec, as_repr = piece
            stored = value.kind._replace(type=value.parts[0].type)
            fields.append(Field(len(payload), stored.dtype.name, stored.weak, spec, as_repr))
            payload += value.parts
    if len(payload) > MAX_NUMBERS:
        t.refuse(f"one text can show {MAX_NUMBERS} run-time numbers, and this has {len(payload)}. Split it.")
    return fields, payload

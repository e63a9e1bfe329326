"""`print`, `assert`, `raise` and f-strings. Only numbers reach the device; the host writes the text."""

from __future__ import annotations

import ast
import dataclasses
import re
import string
import sys
from typing import Any

from ka.compiler.frontend import arrays, expressions, records, sequences
from ka.compiler.frontend.branches import branch, each_option
from ka.compiler.frontend.changes import Changes
from ka.compiler.frontend.context import Trace, Unreachable
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.library import mathematics
from ka.compiler.frontend.values import Abstract, Choice, List, Number, Text, View, class_of, is_constant
from ka.ir import BOOL, Block, Const, Value, const
from ka.ir.ops import PURE
from ka.ir.sites import Field, TextSite

MAX_NUMBERS = 200  # in one text: a fault's record has room for few more


def _pieces(t: Trace, value: Any, as_repr: bool) -> list[Any]:
    """What `str(value)` or `repr(value)` is made of."""
    if isinstance(value, View) and not value.shape:
        value = arrays.load(t, value)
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
    if sequences.is_mapping(value):
        return _listing(t, "{", [(f"{key!r}: ", member) for key, member in sequences.entries(t, value).items()], "}")
    if isinstance(value, Abstract):
        t.refuse(f"a kernel cannot show {describe(value)}. Show its elements or its shape.")
    t.guards.whole(value)
    return [repr(value) if as_repr else str(value)]


def _listing(t: Trace, opening: str, members: list[tuple[str, Any]], closing: str) -> list[Any]:
    pieces = [opening]
    for n, (label, member) in enumerate(members):
        pieces += [", " * bool(n) + label, *_pieces(t, member, True)]
    return [*pieces, closing]


def _joined(pieces: list[Any]) -> str | Text:
    return "".join(pieces) if all(isinstance(piece, str) for piece in pieces) else Text(pieces)


def formatted(t: Trace, value: Any, spec: Any, as_repr: bool) -> str | Text:
    """`format(value, spec)`, or `str(value)` if there is no `spec`."""
    if not isinstance(spec, str | None):
        t.refuse("a format must be a compile-time string.")
    example = value.kind.python_type(0) if isinstance(value, Number) else value
    if not spec or isinstance(example, Abstract | tuple):
        if spec:
            t.refuse(f"{describe(value)} takes no format. Format its numbers one by one.")
        return _joined(_pieces(t, value, as_repr))
    try:
        shown = format(repr(example) if as_repr else example, spec)
    except (ValueError, TypeError) as error:
        t.refuse(f"the format '{spec}' does not suit {describe(value)}: {error}")
    return Text([(value, spec, as_repr)]) if isinstance(value, Number) else shown


def formatted_string(t: Trace, node: ast.JoinedStr) -> str | Text:
    pieces = []
    for part in node.values:
        if isinstance(part, ast.FormattedValue):
            value = expressions.evaluate(t, part.value)
            spec = expressions.evaluate(t, part.format_spec) if part.format_spec else ""
            t.at(node)
            shown = formatted(t, value, spec, part.conversion in (ord("r"), ord("a")))
        else:
            shown = expressions.evaluate(t, part)
        pieces += _pieces(t, shown, False)
    return _joined(pieces)


def format_method(t: Trace, template: str, /, *args: Any, **keywords: Any) -> str | Text:
    """`template.format(...)`."""
    given, pieces, automatic = {str(n): arg for n, arg in enumerate(args)} | keywords, [], iter(range(len(template)))
    try:
        parsed = list(string.Formatter().parse(template))
    except ValueError as error:
        t.refuse(f"this format is malformed: {error}.")
    for literal, field, spec, conversion in parsed:
        pieces.append(literal)
        if field is not None:
            if (name := field or str(next(automatic))) not in given:
                t.refuse(f"no argument fills the field '{name}'. Give one for each field, or use an f-string.")
            pieces += _pieces(t, formatted(t, given[name], spec, conversion in ("r", "a")), False)
    return _joined(pieces)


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
            pieces += _pieces(t, value, part == "%r")
        elif is_constant(value) and not isinstance(value, tuple):
            try:
                pieces.append(part % value)
            except (TypeError, ValueError) as error:
                t.refuse(f"the format '{part}' does not suit {describe(value)}: {error}")
        elif found := re.fullmatch(r"%([+ ]?0?\d*)(?:[di]|((?:\.\d+)?[eEfFgG]|[xXo]))", part):
            value = value if found[2] else mathematics.to_int(t, "trunc", value)
            pieces += _pieces(t, formatted(t, value, found[1] + (found[2] or "d"), False), False)
        else:
            t.refuse(f"a kernel does not have the format '{part}'. Use an f-string.")
    if values:
        t.refuse("this format has fewer fields than values. Make the numbers agree.")
    return _joined(pieces)


def _site(t: Trace, pieces: list[Any]) -> tuple[list[str | Field], list[Value]]:
    fields: list[str | Field] = []
    payload: list[Value] = []
    for piece in pieces:
        if isinstance(piece, str):
            fields.append(piece)
        else:
            value, spec, as_repr = piece
            stored = value.kind._replace(type=value.parts[0].type)
            fields.append(Field(len(payload), stored.dtype.name, stored.weak, spec, as_repr))
            payload += value.parts
    if len(payload) > MAX_NUMBERS:
        t.refuse(f"one text can show {MAX_NUMBERS} run-time numbers, and this has {len(payload)}. Split it.")
    return fields, payload


def run_print(t: Trace, *values: Any, sep: Any = None, end: Any = None, file: Any = None, flush: Any = False) -> None:
    for n, value in enumerate(values):
        if isinstance(value, Choice):
            before, after = values[:n], values[n + 1 :]
            each_option(t, value, lambda option: run_print(t, *before, option, *after, sep=sep, end=end, file=file))  # noqa: B023
            return
    if file is not None and file is not sys.stdout:
        t.refuse("a kernel prints only to standard output. Leave out `file`.")
    pieces = []
    for n, value in enumerate(values):
        pieces += _pieces(t, " " if sep is None else sep, False) * bool(n) + _pieces(t, value, False)
    fields, payload = _site(t, pieces + _pieces(t, "\n" if end is None else end, False))
    t.emit("print", payload, attr=TextSite("print", tuple(fields), t.location))


def run_assert(t: Trace, node: ast.Assert) -> None:
    if not __debug__ and not t.frame.hidden:
        return
    holds = expressions.condition(t, node.test)
    if holds is const(True, BOOL):
        return

    def message() -> tuple[list[str | Field], list[Value]]:
        shown = expressions.evaluate(t, node.msg) if node.msg else ast.unparse(node.test)
        t.at(node)
        return _site(t, ["assertion failed: ", *_pieces(t, shown, False)])

    def fail() -> None:
        t.check(const(False, BOOL), "KernelAssertionError", *message())
        raise Unreachable

    if not isinstance(holds, Const):
        state, changes = t.frame.state.copy(), Changes()
        with t.inside(Block()) as block, changes.applied(t):
            fields, payload = message()
        t.frame.state = state
        if all(op.name in PURE for op in block.ops):  # else it must run only on failure
            t.block.ops += block.ops
            t.check(holds, "KernelAssertionError", fields, payload)
            return
    branch(t, holds, lambda: None, fail)


def run_raise(t: Trace, node: ast.Raise) -> None:
    """A fault, of the kernel error nearest to what is raised."""
    raised = node.exc
    called = raised if isinstance(raised, ast.Call) else None
    cls = expressions.evaluate(t, called.func if called else raised) if raised else None
    args = expressions.spread(t, called.args) if called else []
    t.at(node)
    if not (isinstance(cls, type) and issubclass(cls, BaseException)):
        t.refuse('a kernel raises only as in `raise ValueError("text")`.')
    if t.frame.hidden:  # ka's own functions raise only about types
        t.refuse(f"{args[0]}.")
    pieces = [cls.__name__, *([": ", *_pieces(t, args[0] if len(args) == 1 else tuple(args), False)] if args else [])]
    nearest = next((base for base in (IndexError, ZeroDivisionError) if issubclass(cls, base)), AssertionError)
    t.check(const(False, BOOL), f"Kernel{nearest.__name__}", *_site(t, pieces))
    raise Unreachable

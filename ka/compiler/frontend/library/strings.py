"""`print`, and the functions that make strings."""

from __future__ import annotations

import string
import sys
from typing import Any

from ka.compiler.frontend import constant_calls, registry, text
from ka.compiler.frontend.branches import each_option
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.library import methods
from ka.compiler.frontend.registry import Handler
from ka.compiler.frontend.values import Choice, is_constant
from ka.ir.sites import TextSite


def _format(t: Trace, template: str, /, *args: Any, **keywords: Any) -> Any:
    if is_constant((*args, *keywords.values())):
        return constant_calls.call(t, template.format, list(args), keywords)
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
            pieces += text.pieces_of(t, text.formatted(t, given[name], spec, conversion in ("r", "a")), False)
    return text.joined(pieces)


def _print(t: Trace, *values: Any, sep: Any = None, end: Any = None, file: Any = None, flush: Any = False) -> None:
    for n, value in enumerate(values):
        if isinstance(value, Choice):
            before, after = values[:n], values[n + 1 :]
            each_option(t, value, lambda option: _print(t, *before, option, *after, sep=sep, end=end, file=file))  # noqa: B023
            return
    if file is not None and file is not sys.stdout:
        t.refuse("a kernel prints only to standard output. Leave out `file`.")
    pieces = []
    for n, value in enumerate(values):
        pieces += text.pieces_of(t, " " if sep is None else sep, False) * bool(n) + text.pieces_of(t, value, False)
    fields, payload = text.site_of(t, pieces + text.pieces_of(t, "\n" if end is None else end, False))
    t.emit("print", payload, attr=TextSite("print", tuple(fields), t.location))


_BUILTINS: dict[str, Handler] = {
    "format": lambda t, value, spec="": text.formatted(t, value, spec, False),
    "print": _print,
    "repr": lambda t, value: text.formatted(t, value, "", True),
    "str": lambda t, value="": text.formatted(t, value, None, False),
}
registry.register("builtins", _BUILTINS)
registry.attributes[str] = {"format": methods.method(_format)}

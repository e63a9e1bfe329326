"""Words for error messages."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from ka.compiler.frontend.values import Abstract, Choice, Instance, kind_of


def describe(value: Any) -> str:
    """Such as "a float32" or "a tuple of 3"."""
    if value is None:
        return "None"
    if isinstance(value, Choice):
        return " or ".join({describe(option): None for option in value.options}) + ", chosen at run time"
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if type(value) is tuple:
        return f"a tuple of {len(value)}"
    if kind := kind_of(value):
        noun = str(kind)
    elif isinstance(value, Instance):
        noun = value.cls.__name__
    elif isinstance(value, Abstract):
        return value.description
    else:
        noun = "function" if callable(value) and hasattr(value, "__name__") else type(value).__name__
    return f"{'an' if noun[0] in 'aeioAEIO' else 'a'} {noun}"


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", None)
    if name is None:
        return describe(function)
    parts = (getattr(function, "__module__", None) or "builtins").lstrip("_").split(".")
    if parts[0] in ("builtins", "main__"):
        return str(name)
    # The shortest path that leads to it, since a package may offer what a private module defines.
    modules = [".".join(parts[: n + 1]) for n in range(len(parts))]
    offering = (module for module in modules if getattr(sys.modules.get(module), "__dict__", {}).get(name) is function)
    public = ".".join(takewhile(lambda part: not part.startswith("_"), parts))
    return f"{next(offering, public)}.{name}"


def suggestion(name: Any, known: Iterable[Any]) -> str:
    """A sentence to append, or nothing if no known name is close."""
    from difflib import get_close_matches

    names = sorted(other for other in known if isinstance(other, str) and not other.startswith(("<", "__")))
    close = get_close_matches(str(name), names, n=1)
    return f" Did you mean '{close[0]}'?" if close else ""

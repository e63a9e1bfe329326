"""What the modules of `library` offer to kernels. Each adds its own entries when it is imported.

The evaluator finds them here, and imports none of those modules.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeAlias

from ka.compiler.frontend.source import is_library

if TYPE_CHECKING:
    from ka.compiler.frontend.context import Trace

Handler: TypeAlias = Callable[..., Any]  # called with the trace, and then as the function that it stands for
Getter: TypeAlias = Callable[["Trace", Any], Any]

_functions: dict[tuple[str | None, str], Handler] = {}
# For functions that no list of names covers, such as ufuncs: each gives a function's handler, or None.
families: list[Callable[[Any], Handler | None]] = []
# Each may take over the call of a Python function. From the trace, the callable, the function inside that, the
# arguments and the keywords, it gives the result or MISSING.
decorators: list[Callable[[Trace, Any, FunctionType, list[Any], dict[str, Any]], Any]] = []
subscripts: dict[type, Handler] = {}  # by the class of a library's object, such as `np.r_`: from the trace and a key
attributes: dict[Any, dict[str, Getter]] = {}  # by the holder's class, as in `attributes.attributes_of`

_definitions: dict[str, FunctionType] = {}
hidden_modules = {"ka.random"}  # ka's own code in the kernel language: it never changes, and reports its caller's line


def register(package: str, handlers: dict[str, Handler]) -> None:
    """Give a meaning to these functions of a package of Python, NumPy, Numba or ka."""
    _functions.update({(package, name): handler for name, handler in handlers.items()})


def define(scope: dict[str, Any], prefix: str = "") -> None:
    """Offer the functions of a module that is written in the kernel language to `from_library`."""
    hidden_modules.add(scope["__name__"])
    _definitions.update({prefix + name: value for name, value in scope.items() if isinstance(value, FunctionType)})


def package_of(function: Any) -> str | None:
    """None for the user's own."""
    module = getattr(function, "__module__", None)
    module = "numpy" if module == "ml_dtypes" else module  # whose types are scalar types like NumPy's own
    is_known = is_library(module) and is_library(type(function).__module__)
    return str(module).lstrip("_").partition(".")[0] if is_known else None


def handler_of(function: Any) -> Handler | None:
    package = package_of(function)
    named = _functions.get((package, getattr(function, "__name__", ""))) if package else None
    return named or next(filter(None, (family(function) for family in families)), None)


def run_handler(t: Trace, handler: Handler, name: str, args: list[Any], keywords: dict[str, Any]) -> Any:
    try:
        return handler(t, *args, **keywords)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # not from binding the arguments
            raise
    given = f"{len(args)} argument{'s' * (len(args) != 1)}" + "".join(f" and '{keyword}'" for keyword in keywords)
    t.refuse(f"{name.replace('ka.language', 'ka')} cannot be called with {given} in a kernel. Check its arguments.")


def from_library(t: Trace, name: str, /, *args: Any, **keywords: Any) -> Any:
    return t.inline(_definitions[name], list(args), keywords)


def from_complex_library(t: Trace, name: str, *args: Any) -> Any:
    if f"complex.{name}" not in _definitions:
        t.refuse(f"{name} does not take a complex number in a kernel. Apply it to .real and .imag.")
    return from_library(t, f"complex.{name}", *args)


def library_handler(name: str) -> Handler:
    return lambda t, /, *args, **keywords: from_library(t, name, *args, **keywords)

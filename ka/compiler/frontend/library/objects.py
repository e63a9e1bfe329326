"""Python's functions that inspect or make objects."""

from __future__ import annotations

from types import FunctionType, MethodWrapperType, SimpleNamespace
from typing import Any

import numpy as np

from ka.bases import includes_arrays
from ka.compiler.frontend import arguments, attributes, records, registry
from ka.compiler.frontend.branches import each_option
from ka.compiler.frontend.context import Keywords, Trace
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.registry import Handler, run_handler
from ka.compiler.frontend.values import Choice, Function, Instance, LazyObject, Number, Partial, class_of
from ka.reads import MISSING


def _isinstance(t: Trace, value: Any, classes: Any) -> Any:
    if isinstance(value, Choice):
        return each_option(t, value, lambda option: _isinstance(t, option, classes))
    possible = value.classes if type(value) is Number and value.classes else [class_of(value)]
    try:
        if isinstance(value, LazyObject) and not _are_plain(classes):  # such as a Protocol, which asks the instance
            return arguments.related(t, isinstance, value, classes)
        answers = {includes_arrays(classes) if cls is np.ndarray else issubclass(cls, classes) for cls in possible}
    except TypeError:
        t.refuse(f"isinstance() needs a class or a tuple of classes, not {describe(classes)}.")
    if len(answers) > 1:
        t.refuse("the class of this number is chosen at run time. Test it before the choice.")
    return answers.pop()


def _are_plain(classes: Any) -> bool:
    if isinstance(classes, tuple):
        return all(map(_are_plain, classes))
    return not getattr(classes, "_is_protocol", False)


def _type(t: Trace, value: Any) -> Any:
    if type(value) is Number and len(value.classes) > 1:
        t.refuse("the class of this number is chosen at run time. Test it before the choice.")
    return each_option(t, value, class_of) if isinstance(value, Choice) else class_of(value)


def _getattr(t: Trace, holder: Any, name: Any, default: Any = MISSING) -> Any:
    if isinstance(holder, Choice) and default is not MISSING:
        return each_option(t, holder, lambda option: _getattr(t, option, name, default))
    if default is not MISSING and not _hasattr(t, holder, name):
        return default
    return attributes.get(t, holder, _attribute_name(t, name))


def _attribute_name(t: Trace, name: Any) -> str:
    if not isinstance(name, str):
        t.refuse(f"an attribute's name must be a compile-time string, not {describe(name)}.")
    return name


def _hasattr(t: Trace, holder: Any, name: Any) -> bool:
    return attributes.has(t, holder, _attribute_name(t, name))


def _callable(t: Trace, value: Any) -> Any:
    if isinstance(value, Choice):
        return each_option(t, value, lambda option: _callable(t, option))
    return isinstance(value, Function) or any("__call__" in vars(c) for c in class_of(value).__mro__)


def _super(t: Trace, *args: Any) -> attributes.Super:
    function = t.frame.function
    code = function.__code__
    if not args and function.__closure__ and "__class__" in code.co_freevars:
        cls = function.__closure__[code.co_freevars.index("__class__")].cell_contents
        args = cls, t.frame.state.variables.get(code.co_varnames[0])
    if len(args) != 2 or args[0] not in class_of(args[1]).__mro__:
        t.refuse("super() works only in an instance's method in a kernel. Name the base class.")
    return attributes.Super(*args)


def _debugger(t: Trace, *args: Any, **keywords: Any) -> None:
    """Only the debug backend stops, and it runs the Python function itself."""


def _setter(function: Any) -> Handler | None:
    if isinstance(function, MethodWrapperType) and function == object.__setattr__.__get__:  # in attrs' constructors
        return lambda t, holder: Partial(object.__setattr__, (holder,))
    return attributes.set_field if function is object.__setattr__ else None


def _evolve(t: Trace, function: Any, plain: FunctionType, args: list[Any], keywords: Keywords) -> Any:
    is_evolve = (plain.__module__, plain.__name__) == ("attr._make", "evolve")
    return run_handler(t, records.replace, "attrs.evolve", args, keywords) if is_evolve else MISSING


_BUILTINS: dict[str, Handler] = {
    "breakpoint": _debugger,
    "callable": _callable,
    "getattr": _getattr,
    "hasattr": _hasattr,
    "isinstance": _isinstance,
    "super": _super,
    "type": _type,
    "vars": lambda t, holder: attributes.get(t, holder, "__dict__"),
}
registry.register("builtins", _BUILTINS)
registry.register("dataclasses", {"replace": records.replace})
registry.register("functools", {"partial": lambda t, f, /, *args, **keywords: Partial(f, args, keywords)})
registry.register("pdb", {"set_trace": _debugger})
registry.register("types", {"SimpleNamespace": lambda t, /, **fields: Instance(SimpleNamespace, fields, t.block)})
registry.register("typing", {"cast": lambda t, annotation, value: value})
registry.families.append(_setter)
registry.decorators.append(_evolve)

"""How NumPy's functions are entered in `registry`, and the arguments that many of them share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ka.compiler.frontend import constant_calls, extents, registry, sequences, small_arrays
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.branches import each_option
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import dtype_kind, present
from ka.compiler.frontend.diagnostics import name_of
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.library import methods
from ka.compiler.frontend.registry import Handler, run_handler
from ka.compiler.frontend.values import Choice, Number, is_constant

_handlers: dict[int, Handler] = {}  # by the function's id, as NumPy has several functions of one name


def offer(path: str, handler: Handler, folds: bool = True) -> None:
    """Give a meaning to `np.<path>`, if this NumPy has it. NumPy itself answers for constants, if it `folds`."""
    function: Any = np
    for name in path.split("."):
        function = getattr(function, name, None)
    if function is not None:
        _handlers[id(function)] = taking_choices(function, handler, folds)


def offer_method(name: str, handler: Handler) -> None:
    def call(t: Trace, *args: Any, **keywords: Any) -> Any:
        return run_handler(t, handler, f".{name}()", list(args), keywords)

    registry.attributes[View][name] = methods.method(taking_choices(None, call, False))


def taking_choices(function: Any, handler: Handler, folds: bool) -> Handler:
    def call(t: Trace, /, *args: Any, **keywords: Any) -> Any:
        for n, arg in enumerate(args):
            if isinstance(arg, Choice):
                given = present(t, arg) if n == 0 else arg
                others = given.options if isinstance(given, Choice) else None

                def with_option(option: Any, n: int = n) -> Any:
                    return call(t, *args[:n], option, *args[n + 1 :], **keywords)

                return each_option(t, given, with_option) if others else with_option(given)
        has_out = "out" in keywords or (isinstance(function, np.ufunc) and len(args) > function.nin)
        if folds and not has_out and constant_calls.is_known((*args, *keywords.values())):
            return constant_calls.call(t, function, list(args), keywords)
        return run_handler(t, handler, name_of(function), list(args), keywords)

    return call


def _family(function: Any) -> Handler | None:
    return _handlers.get(id(function))


def of_numbers(function: Any) -> Handler:
    """What the rest of the library makes of a function that is offered here too."""
    others = [family for family in registry.families if not family.__module__.startswith(str(__package__))]
    return next(filter(None, (family(function) for family in others)))


registry.families.insert(0, _family)


def integers(t: Trace, value: Any, role: str) -> tuple[int, ...]:
    """One integer or several, which join the signature where they must."""
    if isinstance(value, View) and value.shape:
        value = tuple(small_arrays.elements(t, value))
    given = sequences.members(t, value) if small_arrays.is_array_like(value) else [value]
    return tuple([extents.pinned_int(t, member, role) for member in given])


def axes_of(t: Trace, axis: Any, rank: int) -> tuple[int, ...]:
    """From 0. None stands for all."""
    given = range(rank) if axis is None else integers(t, axis, "an axis")
    for n in given:
        if not -rank <= n < rank:
            t.refuse(f"there is no axis {n} in an array with {rank} {'axis' if rank == 1 else 'axes'}.")
    if len({n % rank for n in given}) < len(given):
        t.refuse(f"the axes {tuple(given)} name one axis twice.")
    return tuple([n % rank for n in given])


def axis_of(t: Trace, axis: Any, rank: int) -> int:
    return axes_of(t, extents.pinned_int(t, axis, "an axis"), rank)[0]


def flag_of(t: Trace, value: Any, name: str) -> bool:
    if type(value) is Number or not is_constant(value):
        return bool(extents.pinned_int(t, value, f"`{name}`"))
    return bool(value)


def kind_or(t: Trace, dtype: Any, default: Kind) -> Kind:
    return default if dtype is None else dtype_kind(t, dtype)


def require_c_order(t: Trace, order: Any, allowed: str = "C") -> None:
    if order is not None and order not in tuple(allowed):
        t.refuse(f"a kernel does not take order={order!r}. Leave it out, and use .T.")


def by_numpy(t: Trace, name: str, shapes: Any, work: Callable[[], Any]) -> Any:
    """Let NumPy work on stand-ins for the operands, and report its refusal."""
    try:
        return work()
    except (ValueError, TypeError, IndexError, ZeroDivisionError, OverflowError, MemoryError) as error:
        shown = f"the shape{'s' * (len(shapes) > 1)} {' and '.join(map(str, shapes))}" if shapes else "this"
        t.refuse(f"np.{name} cannot take {shown}: {error}")


def into(t: Trace, out: Any, result: Any) -> Any:
    """The result of a function that takes `out`."""
    if out is None:
        return result
    if not isinstance(out, View):
        t.refuse("`out` must be an array.")
    small_arrays.require_castable(t, small_arrays.as_array(t, result).kind, out.kind)
    small_arrays.assign(t, out, result)
    return out

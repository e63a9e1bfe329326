"""Decides who does a NumPy function or ufunc of ka's data.

`ka.array` does it if a derivative or `ka.jit` must follow that data. Otherwise NumPy does, on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ka.bases import ArrayBase
from ka.device import recording
from ka.errors import DifferentiationError, Error, LaunchError
from ka.memory.interop.conversion import require_plain
from ka.memory.operations import operations
from ka.tracebacks import calling_line
from ka.tracked import Tracked, example

ASK_LAYOUT = frozenset({np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj, np.can_cast})
# NumPy's own code would give a ka.Array, or a view where it promises a copy, or would need more of an ndarray.
_ALWAYS_HOST = frozenset({np.swapaxes, np.searchsorted, np.tile, np.take_along_axis})


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Arguments or results, with `function` of each member of their lists, tuples and dicts."""
    if type(value) is dict:
        return {name: mapped(function, member) for name, member in value.items()}
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [mapped(function, each) for each in value])
    return [mapped(function, each) for each in value] if type(value) is list else function(value)


def operands_in(value: Any) -> Iterator[Any]:
    if type(value) is dict or isinstance(value, list | tuple):
        for member in value.values() if type(value) is dict else value:
            yield from operands_in(member)
    else:
        yield value


def is_followed(arguments: Any) -> bool:
    recorder = recording.thread.recorder
    while recorder and recorder.differentiates:
        if any(recorder.follows(x) if isinstance(x, ArrayBase) else recorder.owns(x) for x in operands_in(arguments)):
            return True
        recorder = recorder.below
    return recording.is_compiling()


def not_followed(what: str) -> Error:
    if recording.is_compiling():
        return LaunchError(
            f"ka.jit cannot replay {what}, which ka.array lacks. Write it with ka.array's functions or a kernel, or "
            "move it into a function marked with ka.eager.",
            calling_line(),
        )
    return DifferentiationError(
        f"{what}, which ka.array lacks, would lose the derivative of this data. Write it with ka.array's functions or "
        "a kernel, give it a rule with ad.custom_vjp, or pass it ad.stop_gradient of the data.",
        calling_line(),
    )


def follow_function(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if function in ASK_LAYOUT:
        return function._implementation(*map(example, args), **options)
    result = operations().call_function(function, args, options)
    if result is not NotImplemented:
        return result
    try:  # some of NumPy's need only operators, methods and other functions
        return function._implementation(*args, **options)
    except (DifferentiationError, LaunchError) as error:
        raise not_followed(f"{function.__module__}.{function.__name__}") from error


def follow_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    result = operations().call_ufunc(ufunc, method, inputs, options)
    if result is NotImplemented:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        raise not_followed(f"the ufunc {name}{' with ' * bool(options)}{', '.join(f'{key}=' for key in options)}")
    return result


def array_function(function: Any, types: Sequence[type], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if not hasattr(function, "_implementation"):  # as for `like=`
        return NotImplemented
    if function not in ASK_LAYOUT and is_followed((args, options)):
        require_plain([x for x in operands_in((args, options)) if isinstance(x, np.ndarray)])
        return follow_function(function, args, options)
    is_own = all(issubclass(cls, ArrayBase | Tracked) or cls is np.ndarray for cls in types)
    if is_own and function not in _ALWAYS_HOST:
        return function._implementation(*args, **options)
    if not any(isinstance(x, ArrayBase) for x in operands_in((args, options))):  # they are in some other container
        return function._implementation(*args, **options) if is_own else NotImplemented
    args, options = mapped(lambda x: np.asarray(x) if isinstance(x, ArrayBase) else x, (args, options))
    return function(*args, **options)


def ufunc_on_host(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    outs = options.get("out", ())
    on_host = {id(x): x.numpy() for x in (*inputs, *outs, *options.values()) if isinstance(x, ArrayBase)}  # type: ignore[attr-defined]
    options = {name: on_host.get(id(x), x) for name, x in options.items()}
    if outs:
        options["out"] = tuple([on_host.get(id(x), x) for x in outs])
    result = getattr(ufunc, method)(*[on_host.get(id(x), x) for x in inputs], **options)
    for x in (*outs, *inputs[: method == "at"]):
        if id(x) in on_host:
            x[...] = on_host[id(x)]
    return outs[0] if len(outs) == 1 else result

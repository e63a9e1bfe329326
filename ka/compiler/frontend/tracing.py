"""One trace from start to end: declare the arguments, run the body, and settle the kernel's flags."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ka.compiler.frontend import aliasing, arguments, calls, extents, inlining, storage
from ka.compiler.frontend.context import Ending, Hints, Restart, Trace, Unreachable
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.guards import Guards
from ka.errors import CompileError, Error, InternalError
from ka.ir import F64, Axis, Block, Kernel, Memory, Param, Scope
from ka.location import Location
from ka.reads import Reader
from ka.signature import Options, Space, Spec, StaticSpec


class _Evaluator(Trace):
    call, inline = calls.call, inlining.inline


def trace_kernel(
    function: Callable[..., Any], specs: dict[str, Spec], space: Space, options: Options, reader: Reader | None
) -> tuple[Kernel, Guards]:
    rewind, hints = arguments.rewinder(reader), Hints()
    while True:
        try:
            return _trace(function, specs, space, options, reader, hints)
        except CompileError as error:
            if not hints.constant_callables:
                cls, message, location = type(error), error.message, error.location
            tried, hints = hints, Hints()
            hints.constant_callables, hints.constant_flags = tried.constant_callables, tried.constant_flags
            if tried.met_flags and not tried.constant_flags:
                hints.constant_flags = True
            elif tried.met_callables and not tried.constant_callables:
                # A callable stands for a function, so its members may be needed at compile time, as a closure's are.
                hints.constant_callables = True
            else:
                raise cls(message, location) from None
            rewind()


def _trace(
    function: Callable[..., Any],
    specs: dict[str, Spec],
    space: Space,
    options: Options,
    reader: Reader | None,
    hints: Hints,
) -> tuple[Kernel, Guards]:
    rewind = arguments.rewinder(reader)
    try:
        while True:
            t = _start(getattr(function, "__name__", "kernel"), space, options, hints)
            t.reader = reader
            try:
                _run(t, function, specs)
                _finish(t, options)
                return t.kernel, t.guards
            except Restart:
                rewind()
            except CompileError:
                # The error may be in a branch that the pinned numbers rule out, as under `if x.shape[1] == 3`.
                numbers = {pin.numbers[0] for pin in t.guards.pins.values() if len(pin.steps) == 1}
                if numbers <= hints.pinned:
                    raise
                hints.pinned |= numbers
                rewind()
            finally:
                del t.reader  # a trace is in cycles, and must not keep the arrays until they are collected
    except Error as error:
        refusal = type(error)(error.message, error.location)
    except RecursionError:
        message = (
            "the kernel nests its calls, branches or expressions too deeply. Write recursion as a loop, split a long "
            "expression, and bind no names in the tests of a long chain of `elif`s or `case`s."
        )
        refusal = CompileError(message, t.kernel.location)
    except Warning:  # raised by the user's filter
        raise
    except Exception as error:
        raise InternalError(f"ka failed to compile this line: {error!r}. Please report this.", t.location) from error
    raise refusal  # made anew, so that the traceback shows nothing of the compiler


def _start(name: str, space: Space, options: Options, hints: Hints) -> Trace:
    given = space.workgroup if space.workgroup_given else (None,) * space.rank
    axes = [Axis.make(axis, space.unit_steps, size) for axis, size in enumerate(given)]
    t = _Evaluator(Kernel(name, axes), space, hints)
    t.kernel.boundscheck, t.kernel.fastmath = options.boundscheck, options.fastmath
    if options.masked is False:
        t.kernel.skips_padding = False
        t.observe_groups()
    return t


def _run(t: Trace, function: Any, specs: dict[str, Spec]) -> None:
    plain = calls.python_function(function)
    if plain is None:
        t.refuse(f"a kernel must be a Python function, not {describe(function)}. Wrap the call in a `def`.")
    t.location = Location(plain.__code__.co_filename, plain.__code__.co_firstlineno, plain.__name__, "")
    t.frame = inlining.frame_for(t, plain, {}, None)
    node = t.frame.source.node
    t.at(node)
    t.kernel.location = t.location = t.location._replace(column=0, end_column=0)
    declared = {name: arguments.declare(t, name, spec) for name, spec in specs.items()}
    for name, value in declared.items():
        t.frame.state.assign(name, value if isinstance(specs[name], StaticSpec) else arguments.resolved(t, value))
    with suppress(Unreachable):
        inlining.run_body(t, t.frame, node, Ending(may_return_value=False))


def _finish(t: Trace, options: Options) -> None:
    kernel = t.kernel
    aliasing.check(t)
    storage.drop_unread(t)
    extents.substitute(t)
    _drop_last_retire(kernel.body)
    if t.tables:
        t.observe_groups()
    if options.masked is None and t.local_arrays:
        has_arrays = not set(kernel.memories(Scope.LOCAL)) <= set(t.tables.values())
        kernel.whole_groups = has_arrays and any(op.name == "barrier" for op in kernel.body.walk())
    if not t.space.has_float64:
        _require_no_float64(t)


def _drop_last_retire(block: Block) -> None:
    """A `return` that nothing follows has no effect."""
    if block.ops and block.ops[-1].name == "retire":
        block.ops.pop()
    if block.ops and block.ops[-1].name == "if":
        for inner in block.ops[-1].blocks:
            _drop_last_retire(inner)


def _require_no_float64(t: Trace) -> None:
    kernel = t.kernel
    given: list[Memory | Param] = [*kernel.arrays, *kernel.scalars]
    for argument in given:
        if argument.type is F64:
            raise CompileError(f"this device has no float64, which '{argument.name}' is. Use float32.", kernel.location)
    for op in kernel.body.walk():
        if any(value.type is F64 for value in (*op.args, *op.results)):
            raise CompileError("this device has no float64, which this needs. Convert with np.float32().", op.location)
    if place := t.narrowed_at:
        message = f"this device has no float64, so kernel {kernel.name} computes on Python floats in float32"
        warnings.warn_explicit(message, RuntimeWarning, place.file, place.line)

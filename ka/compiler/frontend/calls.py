"""Calls: finding what a callable means, binding its parameters and inlining it."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from enum import EnumMeta
from functools import partial
from types import FunctionType, MethodType, MethodWrapperType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ka.compiler.frontend import attributes, inherited, records, source, statements, syntax
from ka.compiler.frontend.branches import each_option, when_running
from ka.compiler.frontend.context import HIDDEN_MODULES, RESULT, RETURN, RUNNING, UNASSIGNED, Frame, Trace
from ka.compiler.frontend.conversions import present
from ka.compiler.frontend.diagnostics import describe, name_of, suggestion
from ka.compiler.frontend.guards import Guards
from ka.compiler.frontend.library import (
    constant_calls,
    custom_rules,
    intrinsics,
    mathematics,
    numba_calls,
    python_builtins,
)
from ka.compiler.frontend.values import Abstract, Builtin, Choice, Closure, Partial, Record, Unusable, class_of
from ka.errors import CompileError

MAX_RECURSION = 32
_VARIADIC = 0x04
_SUSPENDS = 0x20 | 0x80 | 0x200  # the code flags of generators and coroutines


class Ending(NamedTuple):
    """Marks a call that is the kernel's last action, so that its `return` can retire the item."""

    may_return_value: bool


class Parameters(NamedTuple):
    positional: Sequence[str]
    positional_only: int = 0
    keyword_only: Sequence[str] = ()
    more: str | None = None
    more_keywords: str | None = None


def call(
    t: Trace, function: Any, args: list[Any], keywords: dict[str, Any] | None = None, ending: Ending | None = None
) -> Any:
    keywords = keywords or {}
    function = present(t, function)
    if isinstance(function, Closure):
        return _inline_closure(t, function, args, keywords, ending)
    if isinstance(function, Choice):
        return each_option(t, function, lambda option: call(t, option, args, keywords, ending))
    if isinstance(function, Builtin):
        return run_handler(t, function.handler, "this method", args, keywords)
    if isinstance(function, MethodType):
        function = Partial(function.__func__, (function.__self__,))
    elif isinstance(function, partial):
        function = Partial(function.func, function.args, dict(t.guards.contents(function.keywords)))
    if isinstance(function, Partial):
        return call(t, function.function, [*function.args, *args], function.keywords | keywords, ending)
    if args and source.is_single_dispatch(function):
        if isinstance(args[0], Choice):
            return each_option(t, args[0], lambda first: call(t, function, [first, *args[1:]], keywords, ending))
        t.guards.contents(function.registry)
        return call(t, function.dispatch(class_of(args[0])), args, keywords, ending)
    if isinstance(function, FunctionType):  # one of ka.array's element-wise functions means NumPy's
        function = function.__dict__.get("_ka_for_numbers", function)
        if (getattr(function, "__module__", None), getattr(function, "__name__", None)) == ("attr._make", "evolve"):
            return run_handler(t, records.replace, "attrs.evolve", args, keywords)
    if plain := python_function(function):
        if rule := custom_rules.rule_of(t, function, plain):
            return custom_rules.call_with_rule(t, plain, rule, args, keywords)
        if plain is not function and (signatures := numba_calls.fixed_signatures(function)):
            args = list(map(bind_function(t, plain, args, keywords).get, plain.__code__.co_varnames))
            args = args[: plain.__code__.co_argcount]
            return numba_calls.call_converting(t, signatures, args, lambda given: inline(t, plain, given, {}))
        return inline(t, plain, args, keywords, ending)
    if not isinstance(function, Abstract) and (handler := _handler(function)):
        return run_handler(t, handler, name_of(function), args, keywords)
    if isinstance(function, type) and not (source.is_library(function.__module__) or isinstance(function, EnumMeta)):
        return records.construct(t, function, args, keywords)
    if method := attributes.special_method(t, function, "__call__"):
        return call(t, method, [function, *args], keywords, ending)
    if isinstance(function, Abstract) or not callable(function):
        t.refuse(f"{describe(function)} cannot be called.")
    return constant_calls.call(t, function, args, keywords)


def python_function(function: Any) -> FunctionType | None:
    """The function to compile for a plain one, a kernel, or one under numba.njit or functools.cache."""
    while not isinstance(function, FunctionType):
        maker = type(function).__module__
        if isinstance(function, Abstract | type) or not (source.is_library(maker) or maker.startswith("ka.launch")):
            return None
        function = getattr(function, "py_func", None) or getattr(function, "__wrapped__", None)
        if function is None:
            return None
    module = function.__globals__.get("__name__", "")
    return function if module in HIDDEN_MODULES or not source.is_library(module) else None


def _handler(function: Any) -> Callable[..., Any] | None:
    """The compiler's own meaning for a function of Python, NumPy or ka."""
    if isinstance(function, np.ufunc):
        return mathematics.ufunc_handler(function)
    if kind := numba_calls.scalar_kind(function):
        return mathematics.handler("numpy", kind.dtype.type)
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    if module == "ka.language":
        return intrinsics.HANDLERS.get(name)
    if function is object.__setattr__:
        return attributes.set_field
    if isinstance(function, MethodWrapperType) and function == object.__setattr__.__get__:  # in attrs' constructors
        return lambda t, holder: Partial(object.__setattr__, (holder,))
    if function is SimpleNamespace:
        return lambda t, /, **fields: Record(SimpleNamespace, fields, t.block)
    if inherited.is_method(function):
        return partial(inherited.call, function)
    if not isinstance(module, str) or not source.is_library(module) or not source.is_library(type(function).__module__):
        return None
    package = module.lstrip("_").partition(".")[0]
    if package in ("math", "cmath", "numpy"):
        return mathematics.handler(package, function)
    return python_builtins.handler(package, name)


def arity(function: Any) -> int | None:
    """The number of arguments, if a function or record takes just one number of them."""
    if isinstance(function, type):
        if hasattr(function, "_fields"):
            return None if getattr(function, "_field_defaults", None) else len(function._fields)
        function = Partial(function.__init__, (None,))  # type: ignore[misc]
    if isinstance(function, Partial):
        whole = None if function.keywords else arity(function.function)
        return whole and whole - len(function.args)
    plain = python_function(function)
    if plain is None or plain.__defaults__ or plain.__code__.co_flags & _VARIADIC:
        return None
    return plain.__code__.co_argcount


def run_handler(t: Trace, handler: Callable[..., Any], name: str, args: list[Any], keywords: dict[str, Any]) -> Any:
    try:
        return handler(t, *args, **keywords)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # not from binding the arguments
            raise
    given = f"{len(args)} argument{'s' * (len(args) != 1)}" + "".join(f" and '{keyword}'" for keyword in keywords)
    t.refuse(f"{name.replace('ka.language', 'ka')} cannot be called with {given} in a kernel. Check its arguments.")


def source_of(t: Trace, function: FunctionType) -> source.Source:
    code = function.__code__
    if code.co_flags & _SUSPENDS:
        t.refuse(f"{function.__name__} uses `yield` or `async`, which kernels do not support. Return a tuple.")
    try:
        found = source.find(function)
    except source.NoSource as problem:
        message = str(problem)
    else:
        if not source.is_library(function.__globals__.get("__name__")):
            t.guards.attribute(function, "__code__")
        return found
    t.refuse(message)


def parameters_of(node: ast.FunctionDef | ast.Lambda) -> Parameters:
    spec = node.args
    return Parameters(
        [arg.arg for arg in (*spec.posonlyargs, *spec.args)],
        len(spec.posonlyargs),
        [arg.arg for arg in spec.kwonlyargs],
        spec.vararg.arg if spec.vararg else None,
        spec.kwarg.arg if spec.kwarg else None,
    )


def bind(
    t: Trace,
    name: str,
    parameters: Parameters,
    defaults: Callable[[], dict[str, Any]],
    args: Sequence[Any],
    keywords: dict[str, Any],
) -> dict[str, Any]:
    positional = parameters.positional
    bound = dict(zip(positional, args))
    if parameters.more:
        bound[parameters.more] = tuple(args[len(positional) :])
    elif len(args) > len(positional):
        t.refuse(f"{name}() takes {len(positional)} positional arguments, but {len(args)} were given.")
    named, others = [*positional[parameters.positional_only :], *parameters.keyword_only], {}
    for keyword, value in keywords.items():
        if keyword not in named:
            if not parameters.more_keywords:
                t.refuse(f"{name}() has no parameter '{keyword}'.{suggestion(keyword, named)}")
            others[keyword] = value
        elif keyword in bound:
            t.refuse(f"{name}() got two values for '{keyword}'.")
        else:
            bound[keyword] = value
    if parameters.more_keywords:
        bound[parameters.more_keywords] = Record(dict, others, t.block)
    if absent := [parameter for parameter in (*positional, *parameters.keyword_only) if parameter not in bound]:
        known = defaults()
        for parameter in absent:
            if parameter not in known:
                t.refuse(f"{name}() is missing the argument '{parameter}'.")
            bound[parameter] = known[parameter]
    return bound


def bind_function(t: Trace, function: FunctionType, args: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    parameters = parameters_of(source_of(t, function).node)

    def defaults() -> dict[str, Any]:
        guards = Guards() if function.__module__ in HIDDEN_MODULES else t.guards
        last = guards.attribute(function, "__defaults__") or ()
        by_name = guards.attribute(function, "__kwdefaults__") if parameters.keyword_only else None
        named = guards.contents(by_name) if by_name else ()
        return dict([*zip(parameters.positional[::-1], last[::-1]), *named])

    return bind(t, function.__name__, parameters, defaults, args, keywords)


def frame_for(t: Trace, function: FunctionType, variables: dict[str, Any], caller: Any) -> Frame:
    code = function.__code__
    found = source_of(t, function)
    local_names = {*code.co_varnames, *code.co_cellvars}
    if doubtful := local_names.intersection(code.co_names + code.co_freevars):  # perhaps only a comprehension's
        local_names -= doubtful.difference(syntax.assigned_names(found.node))
    return Frame(function, found, code.co_name, variables, caller, None, local_names)


def inline(
    t: Trace, function: FunctionType, args: list[Any], keywords: dict[str, Any], ending: Ending | None = None
) -> Any:
    frame = frame_for(t, function, bind_function(t, function, args, keywords), t.location)
    return run_body(t, frame, frame.source.node, ending)


def _inline_closure(
    t: Trace, closure: Closure, args: list[Any], keywords: dict[str, Any], ending: Ending | None
) -> Any:
    node, outer = closure.node, closure.frame
    name = getattr(node, "name", "<lambda>")
    variables = bind(t, name, parameters_of(node), lambda: closure.defaults, args, keywords)
    frame = Frame(outer.function, outer.source, name, variables, t.location, outer, syntax.assigned_names(node))
    return run_body(t, frame, node, ending)


def run_body(t: Trace, frame: Frame, node: ast.FunctionDef | ast.Lambda, ending: Ending | None) -> Any:
    _limit_recursion(t, frame, node)
    body = [ast.copy_location(ast.Return(node.body), node.body)] if isinstance(node, ast.Lambda) else node.body
    if ending and not frame.hidden:
        frame.ends_kernel, frame.last_calls = True, syntax.last_calls(body)
        frame.may_return_value = ending.may_return_value or isinstance(node, ast.Lambda)
    frame.node = node
    for name in t.lessons.tracked.get(node, ()):
        frame.state.assign(name, UNASSIGNED)
    t.calls.append((node, t.location))
    try:
        with t.entering(frame, ((node, t.location), 0)):
            statements.run(t, body)
            if RETURN in frame.state.paths:
                when_running(t, lambda: statements.leave(t, None))
                frame.state.paths[RUNNING] = frame.state.paths.pop(RETURN)
    finally:
        t.calls.pop()
    frame.finished = True
    result = frame.state.variables.get(RESULT)
    if isinstance(result, Unusable):
        t.refuse(f"the result of {frame.name}() {result.reason}.")
    return result


def _limit_recursion(t: Trace, frame: Frame, node: ast.AST) -> None:
    entries = [location for active, location in t.calls if active is node]
    if len(entries) >= MAX_RECURSION:
        raise CompileError(
            f"{frame.name}() is recursive. Calls are inlined, so recursion must end at compile time, within "
            f"{MAX_RECURSION} levels. Write it as a loop.",
            entries[1],
        )

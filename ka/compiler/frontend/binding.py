"""Matching a call's arguments to parameters."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.diagnostics import suggestion
from ka.compiler.frontend.values import Instance


class ParameterList(NamedTuple):
    positional: Sequence[str]
    positional_only: int = 0
    keyword_only: Sequence[str] = ()
    more: str | None = None
    more_keywords: str | None = None


def parameters_of(node: ast.FunctionDef | ast.Lambda) -> ParameterList:
    spec = node.args
    return ParameterList(
        [arg.arg for arg in (*spec.posonlyargs, *spec.args)],
        len(spec.posonlyargs),
        [arg.arg for arg in spec.kwonlyargs],
        spec.vararg.arg if spec.vararg else None,
        spec.kwarg.arg if spec.kwarg else None,
    )


def bind(
    t: Trace,
    name: str,
    parameters: ParameterList,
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
        bound[parameters.more_keywords] = Instance(dict, others, t.block)
    if absent := [parameter for parameter in (*positional, *parameters.keyword_only) if parameter not in bound]:
        known = defaults()
        for parameter in absent:
            if parameter not in known:
                t.refuse(f"{name}() is missing the argument '{parameter}'.")
            bound[parameter] = known[parameter]
    return bound

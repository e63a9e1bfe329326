"""Calls on the host of functions that have a rule from `ad.custom_rule`.

The function and its rule get their arguments without the derivatives of the innermost tracer that follows any. Outer
tracers still follow both, and so come here in turn.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from ka import trees
from ka.ad.tracing.floats import Float, settled
from ka.ad.tracing.tracer import Tracer, chain
from ka.custom_rules import Detour, custom_rule, warn
from ka.device.recording import under
from ka.dtypes import NumPyFloat, NumPyNumber, result_type
from ka.errors import DifferentiationError, Error
from ka.fields import has_floats
from ka.introspection import signature
from ka.memory.arrays import Array
from ka.memory.backends import backend
from ka.memory.views import make_read_only, peek
from ka.tracebacks import calling_line
from ka.tracked import concrete, example


class _UnusableRule(Exception):
    """The rule does not suit this call."""


def call(detour: Detour, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tracers = list(chain())
    leaves = trees.leaves((args, kwargs)) if tracers else []
    tracer = next((tracer for tracer in tracers if any(_follows(tracer, leaf) for leaf in leaves)), None)
    if tracer is None:
        return tracers[-1].call_ruled(detour, args, kwargs) if tracers else detour.body(*args, **kwargs)
    tracer.before_rule()
    plain: dict[int, Any] = {id(leaf): _without(tracer, leaf) for leaf in leaves if _follows(tracer, leaf)}
    plain_args, plain_kwargs = trees.map_leaves(lambda leaf: plain.get(id(leaf), leaf), (args, kwargs))
    try:
        if any(_follows(tracer, leaf) for leaf in trees.leaves(kwargs)):
            raise _UnusableRule("it covers positional arguments, and a keyword argument is differentiated")
        partials = _partials(detour.rule, plain_args, plain_kwargs)
        uses = tracer.uses
        try:
            value = call(detour, plain_args, plain_kwargs)
        except (Error, ValueError) as error:
            if "read-only" not in str(error) or not any(isinstance(leaf, Array) for leaf in plain.values()):
                raise
            raise _refusal(detour, "it updates an array in place. Let it update a copy of its argument") from error
        has_several = isinstance(value, tuple | list)
        results = list(value) if has_several else [value]
        rows = _rows(detour, partials, len(results), len(args)) if has_several else [partials]
        if any(row is not None and len(row) > len(args) for row in rows):
            raise _UnusableRule(f"it must return a tuple of {len(args)} partial derivatives, one an argument")
        terms = [[] if row is None else list(_terms(tracer, args, row)) for row in rows]
    except _UnusableRule as problem:
        warn(detour.function, detour.rule, f"{problem}. The function's own code is differentiated instead")
        return detour.body(*args, **kwargs)

    if tracer.uses != uses or any(_follows(tracer, result) for result in results):
        reason = "the function also reads differentiated data that is no argument. Pass that as an argument"
        warn(detour.function, detour.rule, reason, "does not cover everything")
    if not has_several:
        return _moved(detour, tracer, value, terms[0], plain)
    terms = [[term for term in own if term[1] is not None] for own in terms]
    moved = [_moved(detour, tracer, result, own, plain) if own else result for result, own in zip(results, terms)]
    return tuple.__new__(type(value), moved) if isinstance(value, tuple) else moved


def _rows(detour: Detour, partials: tuple[Any, ...], results: int, arguments: int) -> list[Any]:
    """The partial derivatives of each of several results. Those in an only argument need no tuple."""
    rows = [(row,) if arguments == 1 and not isinstance(row, tuple | list) else row for row in partials]
    if len(rows) != results or not all(isinstance(row, tuple | list | None) for row in rows):
        raise _refusal(detour, f"it has {results} results. Give a tuple of partial derivatives for each")
    return rows


def _moved(detour: Detour, tracer: Tracer, value: Any, terms: list[tuple[Any, Any]], plain: dict[int, Any]) -> Any:
    """One result, with the derivative that the terms give it."""
    if any(getattr(getattr(each, "dtype", None), "names", None) for each in (value, *[x for x, _ in terms])):
        raise _refusal(detour, "it takes or returns an array of records. Pass and return their fields")
    dtype = getattr(value, "dtype", None)
    if isinstance(value, bool) or (isinstance(dtype, np.dtype) and not has_floats(dtype)):
        return value
    if not isinstance(value, Float | Array | np.ndarray | NumPyNumber | int | float | complex):
        raise _refusal(detour, f"it returned a {type(value).__name__}. Return numbers or arrays, alone or in a tuple")
    if any(slope is None and not _stretches(_shape(x), _shape(value)) for x, slope in terms):
        raise _refusal(detour, "that gives None for a differentiated array. Return its gradient there")
    terms = [(operand, slope) for operand, slope in terms if slope is not None]
    if isinstance(value, int) and not any(np.any(_peeked(slope)) for _, slope in terms):
        return value  # it may be an index
    if all(_is_real(each) for each in (value, *[part for term in terms for part in term])):
        return _as_float(tracer, float(value) if isinstance(value, int) else value, terms)
    return _as_array(detour, value, [(operand, plain[id(operand)], slope) for operand, slope in terms])


def _refusal(detour: Detour, reason: str) -> DifferentiationError:
    return DifferentiationError(f"{detour.function.__name__} has a custom rule, but {reason}.", calling_line())


def _follows(tracer: Tracer, leaf: Any) -> bool:
    if isinstance(leaf, Array):
        return has_floats(leaf.dtype) and tracer.regions.find(leaf) is not None
    return tracer.owns(settled(leaf))


def _without(tracer: Tracer, leaf: Any) -> Any:
    if not isinstance(leaf, Array):
        return settled(leaf).value
    with under(tracer.below):
        tracer.before_access([leaf], [])
        copy = leaf.copy()
    make_read_only(copy)  # the caller would not see an update
    return copy


def _peeked(value: Any) -> Any:
    return peek(value) if isinstance(value, Array) else concrete(value)


def _is_real(value: Any) -> bool:
    return isinstance(value, Float | int | float | np.integer | NumPyFloat)


def _partials(rule: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    try:
        parameters = signature(rule).parameters.values()
        kinds = [parameter.kind for parameter in parameters]
        if inspect.Parameter.VAR_POSITIONAL not in kinds:  # it may leave out parameters that have defaults
            args = args[: sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)]
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            kwargs = {each.name: kwargs[each.name] for each in parameters if each.name in kwargs}
        try:
            partials = rule(*args, **kwargs)
        except (DifferentiationError, TypeError, ValueError):
            if kwargs or not any(isinstance(leaf, Array | Float) for leaf in args):
                raise
            partials = _compiled_partials(rule, args)
    except (Error, TypeError, ValueError) as error:
        reason = (error.message if isinstance(error, Error) else str(error)).rstrip(".")
        raise _UnusableRule(f"it raised {type(error).__name__} for these arguments ({reason})") from None
    if not isinstance(partials, tuple | list):
        raise _UnusableRule(f"it must return a tuple of {len(args)} partial derivatives, one an argument")
    return tuple(partials)


def _compiled_partials(rule: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A rule that branches or uses `math` takes only plain numbers on the host, but anything in a kernel."""
    from ka import array as xp

    def partial(n: int) -> Any:
        def element(*numbers: Any) -> Any:
            partials = rule(*numbers)
            return 0.0 if n >= len(partials) or partials[n] is None else partials[n]

        return xp.map(element, *args) if isinstance(args[n], Array | Float | float | NumPyFloat) else None

    return tuple(map(partial, range(len(args))))


def _terms(tracer: Tracer, value: Any, partial: Any) -> Iterator[tuple[Any, Any]]:
    """Each differentiated leaf of `value`, with its slope or None."""
    slopes = dict(trees.named_leaves("", partial))
    by_position = isinstance(value, tuple | list) and isinstance(partial, tuple | list)
    for n, member in enumerate(value) if by_position else ():
        if any(_follows(tracer, leaf) for leaf in trees.leaves(member)):
            if n >= len(partial):
                raise _UnusableRule("it must return one partial derivative for each argument")
            yield from _terms(tracer, member, partial[n])
    for name, leaf in () if by_position else trees.named_leaves("", value):
        if _follows(tracer, leaf):
            if partial is not None and name not in slopes:
                raise _UnusableRule(f"the partial derivative for a {type(value).__name__} must have its structure")
            yield leaf, slopes.get(name)


def _as_float(tracer: Tracer, value: Any, terms: list[tuple[Any, Any]]) -> Any:
    slopes = [(settled(x), slope.value if tracer.owns(slope) else slope) for x, slope in terms]
    if isinstance(settled(value), Float) and settled(value).tracer.level >= tracer.level:
        return value + tracer.derive(0.0, slopes)
    return tracer.derive(value, slopes)


def _moving(value: Any, change: Any, slope: Any) -> Any:
    return value


custom_rule(_moving)(lambda value, change, slope: (1.0, slope, 0.0))


def _as_array(detour: Detour, value: Any, terms: list[tuple[Any, Any, Any]]) -> Any:
    """`value`, which moves element by element with each operand, or with all its elements by a Jacobian."""
    from ka import array as xp

    parts = [value, *[part for term in terms for part in term]]
    home = next((part.backend for part in parts if isinstance(part, Array)), None) or backend()
    if isinstance(value, Array):
        result = value
    else:
        is_weak = type(example(value)) in (int, float)
        kinds = [operand.dtype for operand, _, _ in terms if isinstance(operand, Array) and is_weak]
        result = home.asarray(value, result_type(*kinds) if kinds else float if is_weak else None, copy=True)
    for operand, plain, slope in terms:
        slope = slope if isinstance(slope, Array | Float) or not np.ndim(slope) else home.asarray(slope, copy=True)
        change = operand - plain  # it has the derivative of this tracer alone
        shape, slopes = _shape(operand), _shape(slope)
        if result.dtype.kind != "c" and "c" in (
            getattr(getattr(x, "dtype", None), "kind", "") for x in (operand, slope)
        ):
            raise _refusal(detour, "it is a real function of a complex argument. Pass the real and imaginary parts")
        if shape and not result.shape and slopes in (shape, ()):
            change, slope = xp.sum(xp.map(_moving, xp.zeros_like(result), change, slope)), 1.0
        elif shape and slopes == result.shape + shape:  # a Jacobian
            products = xp.map(_moving, xp.zeros((), dtype=result.dtype, device=home), change, slope)
            change, slope = xp.sum(products, axis=tuple(range(result.ndim, products.ndim))), 1.0
        elif not (_stretches(shape, result.shape) and _stretches(slopes, result.shape)):
            raise _refusal(
                detour,
                f"it took the shape {shape} to {result.shape}, with a partial derivative of shape {slopes}. Give "
                f"one of shape {result.shape + shape}, or work element by element",
            )
        result = xp.map(_moving, result, change, slope)
    return result


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def _stretches(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(extent in (1, other) for extent, other in zip(shape[::-1], to[::-1]))

"""Calls of functions that have a rule from `ad.custom_rule`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import count
from types import FunctionType
from typing import Any, TypeAlias

import numpy as np

from ka.bases import HostRuleBase
from ka.compiler.frontend import array_elements, calls, inlining, registry
from ka.compiler.frontend import small_arrays as small
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.binding import parameters_of
from ka.compiler.frontend.context import Keywords, Trace, Unreachable
from ka.compiler.frontend.conversions import parts_as
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.library.structures import (
    NumberLeaf,
    Structure,
    float_parts,
    has_fixed_size,
    has_floats,
    leaf_of,
)
from ka.compiler.frontend.library.tangent_rules import (
    OpenRule,
    apart,
    attach,
    failing,
    hidden_inputs,
    is_operand,
    require_depth,
)
from ka.compiler.frontend.source import is_library
from ka.compiler.frontend.values import List, Number, kind_of
from ka.custom_rules import RULE_ATTRIBUTE, detour_of
from ka.errors import CompileError
from ka.ir import Block, Memory, Op, Value, const
from ka.reads import MISSING

# For each part of the results: the positions of parts of the arguments, each with the partial derivative in it.
Terms: TypeAlias = list[list[tuple[int, Value]]]


def _rule_of(t: Trace, function: Any, plain: FunctionType) -> Any:
    if detour := detour_of(plain):
        return t.guards.item(vars(detour), "rule")
    for holder in (function, plain):
        own = getattr(holder, "__dict__", None)
        if own is not None and not is_library(plain.__globals__.get("__name__")):
            if (rule := t.guards.item(own, RULE_ATTRIBUTE)) is not MISSING:
                return rule
    return None


def _call_with_rule(t: Trace, called: Any, function: FunctionType, args: list[Any], keywords: Keywords) -> Any:
    if not (rule := _rule_of(t, called, function)):
        return MISSING
    if detour := detour_of(function):
        function = t.guards.attribute(detour, "body")
    start, older = len(t.block.ops), len(t.small_memories)
    result = t.inline(function, args, keywords)
    name, made, location = function.__name__, t.small_memories[older:], t.location
    call = _RuledCall(t, function, rule, args, keywords)
    try:
        results = Structure(t, result, has_floats)
    except CompileError:  # a view of a large array, which keeps that array's derivative
        results = Structure(t, result, lambda value: has_floats(value) and has_fixed_size(value))
    ops, given = t.block.ops[start:], Structure(t, (call.args, call.named), _is_run_time_float)
    hidden = hidden_inputs(t, ops, results.parts, given.parts)
    if not (results.parts and (given.parts or hidden or any(isinstance(other, View) for other in given.others))):
        return result
    try:
        parts = call.differentiated(results)
        hidden = call.beside_arrays(ops) if call.covered else hidden
    except (CompileError, Unreachable) as error:  # a launch that needs no derivative must still work
        problem, parts, hidden = f"the custom rule of {name} always raises.", results.parts, given.parts + hidden
        if isinstance(error, CompileError):
            problem, t.location = f"in the custom rule of {name}: {error.message}", error.location
    else:
        problem = (
            f"{name} has a custom rule, which covers only its float arguments, but it also reads differentiated data "
            "from an array or an enclosing function. Pass those values as arguments, with a derivative for each."
        )
    parts = failing(t, parts, hidden, problem)
    t.location = location
    return results.map(t, partial(_result, t, name, made, iter(parts)))


def _result(t: Trace, name: str, made: Sequence[Memory], parts: Iterator[Value], leaf: NumberLeaf) -> Any:
    """An array is a copy, which must not show if the function returned one that it did not make."""
    copy, source = leaf.like(t, parts), leaf.source
    if not (isinstance(source, View) and isinstance(source.root, Memory)) or source.root in made:
        return copy
    problem = f"{name} has a custom rule, so it cannot return a view of an array that then changes. Return a .copy()."
    return array_elements.stand_in(t, source, leaf.shape, leaf.kind, lambda: small.elements(t, copy), problem)


def _is_run_time_float(value: Any) -> bool:
    return isinstance(value, Number) and value.kind.type.is_float


class _MoreArrays(Exception):
    """The rule gave partial derivatives in arrays that were not taken apart."""


class _RuledCall:
    """An array among the arguments may be a large table, so it counts only if the rule gives a derivative in it."""

    def __init__(self, t: Trace, function: FunctionType, rule: Any, args: list[Any], keywords: Keywords) -> None:
        self.t, self.function, self.rule = t, function, rule
        positional = parameters_of(inlining.source_of(t, function).node).positional
        bound = inlining.bind_function(t, function, args, keywords)
        self.args = (*(bound[name] for name in positional), *args[len(positional) :])
        self.names = [name for name in keywords if name not in positional]
        self.named = tuple([keywords[name] for name in self.names])
        self.written = len(args)
        # Positions among the arrays of floats. A call from its own rule is likely to have the same.
        self.covered = next((each.covered for each in t.rules[::-1] if each.function is function), frozenset[int]())

    def _taken_apart(self, args: tuple[Any, ...]) -> tuple[Structure, list[View]]:
        arrays: list[View] = []

        def wanted(value: Any) -> bool:
            if isinstance(value, View) and value.kind.type.is_float:
                arrays.append(value)
                return len(arrays) - 1 in self.covered
            if isinstance(value, View):
                return isinstance(value.root, Memory) and has_fixed_size(value)
            return is_operand(value) and not isinstance(value, np.ndarray)

        return Structure(self.t, args, wanted), arrays

    def _entry(self) -> OpenRule:
        return OpenRule(self.function, covered=self.covered)

    def differentiated(self, results: Structure) -> list[Value]:
        if Structure(self.t, self.named, _is_run_time_float).parts:
            self.t.refuse("it covers positional arguments, and this call has a keyword-only float. Make it positional.")
        while True:
            try:
                return self._as_rule(results) or self._in_place(results)
            except _MoreArrays:
                pass

    def _as_rule(self, results: Structure) -> list[Value] | None:
        t = self.t

        def tangents(result: Any, args: tuple[Any, ...], seeds: list[Value]) -> Sequence[Value]:
            def total(part: Value, terms: list[tuple[int, Value]]) -> Value:
                products = [t.op("mul_zero", t.cast(seeds[n], part.type), slope) for n, slope in terms]
                return reduce(partial(t.op, "add"), products or [const(0, part.type)])

            return list(map(total, results.parts, self._terms(results, args)[1]))

        try:
            return attach(t, self._entry(), results, self._taken_apart(self.args)[0], tangents)
        except CompileError:  # it may need an argument to be a constant
            return None

    def _in_place(self, results: Structure) -> list[Value]:
        """For a rule that reads the kernel's arrays: its partial derivatives are worked out beside the call."""
        t = self.t
        require_depth(t, self.function)
        with apart(t, Block(), self._entry()) as block:
            inputs, terms = self._terms(results, self.args)
        t.block.ops += block.ops
        pairs = [[value for n, slope in own for value in (inputs[n], slope)] for own in terms]
        return [t.pure("custom", (part, *own), part.type) for part, own in zip(results.parts, pairs)]

    def beside_arrays(self, ops: list[Op]) -> list[Value]:
        """The hidden inputs, found by a call on copies: an array may be a row of one that the function also reads."""
        t = self.t
        given, arrays = self._taken_apart(self.args)
        written = {inner.memory for op in ops for inner in op.walk() if inner.name != "load"}
        if any(isinstance(root := arrays[n].root, Memory) and root in written for n in self.covered):
            t.refuse("the function updates an array in place. Let it update a copy of its argument.")
        with apart(t, Block([part.type for part in given.parts]), self._entry()) as block:
            result = t.inline(self.function, list(given.build(t, block.params)), dict(zip(self.names, self.named)))
            outputs = Structure(t, result, has_floats).parts
        return hidden_inputs(t, block.ops, outputs, block.params)

    def _terms(self, results: Structure, args: tuple[Any, ...]) -> tuple[list[Value], Terms]:
        """The parts of the arguments' floats, and the terms."""
        t = self.t
        given, arrays = self._taken_apart(args)
        positions = count()
        places = {x: [next(positions) for _ in x.parts] for x in given.leaves if x.kind.type.is_float}
        taken = args
        plain = calls.python_function(self.rule)
        if plain and not plain.__code__.co_flags & 0x04:  # without *args, it may leave out parameters with defaults
            taken = args[: max(self.written, plain.__code__.co_argcount)]
            taken = taken if self._are_constant(len(taken)) else args
        found = t.call(self.rule, list(taken), dict(zip(self.names, self.named)))
        terms: Terms = []
        covered = set(self.covered)
        for y, partials in results.paired(t, found, "what it returns, with an entry for each result,"):
            if not isinstance(y, NumberLeaf):
                continue
            rows: Terms = [[] for _ in y.parts]
            terms += rows
            partials = self._one_an_argument(partials, len(taken), results.is_leaf)
            for x, slope in given.paired(t, partials, "a partial derivative"):
                if isinstance(x, NumberLeaf):
                    if x in places and slope is not None:
                        _add_terms(t, rows, y, x, places[x], slope)
                elif isinstance(x, View) and _needs_elements(x, slope):
                    covered.update(n for n, array in enumerate(arrays) if array is x)
        if covered != self.covered:
            self.covered = frozenset(covered)
            raise _MoreArrays
        return float_parts(given.leaves), terms

    def _are_constant(self, first: int) -> bool:
        """Whether the arguments from this one on need no partial derivatives."""
        return not Structure(self.t, self.args[first:], _is_run_time_float).parts

    def _one_an_argument(self, partials: Any, given: int, is_only_result: bool) -> tuple[Any, ...] | None:
        if isinstance(partials, List):
            partials = tuple(partials.members)
        if partials is None and not is_only_result:
            return None
        if self.written == 1 and (small.is_array(partials) or (kind_of(partials) and not is_only_result)):
            partials = (partials,)
        if not isinstance(partials, tuple) or not self.written <= len(partials) <= given:
            each = "" if is_only_result else "for each result "
            wanted = f"{each}a tuple of {given} partial derivatives, one an argument"
            self.t.refuse(f"it must return {wanted}, not {describe(partials)}.")
        if not self._are_constant(len(partials)):
            self.t.refuse("it must return one partial derivative for each argument.")
        return (*partials, *[None] * (len(self.args) - len(partials)))


def _is_zero(value: Any) -> bool:
    return bool(kind_of(value)) and type(value) is not Number and not value


def _needs_elements(array: View, slope: Any) -> bool:
    return isinstance(array.root, Memory) and slope is not None and (has_fixed_size(array) or not _is_zero(slope))


def _add_terms(t: Trace, rows: Terms, y: NumberLeaf, x: NumberLeaf, places: list[int], given: Any) -> None:
    if x.kind.is_complex and not y.kind.is_complex:
        t.refuse("a real function of a complex argument has no one derivative. Pass the real and imaginary parts.")
    for row, column, entry in _entries(t, y.shape, x.shape, leaf_of(t, given, "a partial derivative")):
        if _is_zero(entry):
            continue
        slope = parts_as(t, entry, y.kind)
        # The function is holomorphic, so its slope along the imaginary axis is i times that along the real one.
        slopes = [slope, (t.op("neg", slope[1]), slope[0])] if x.kind.is_complex else [slope]
        for place, along in zip(places[column * len(slopes) :], slopes):
            for half, component in enumerate(along):
                rows[row * len(along) + half].append((place, component))


def _entries(
    t: Trace, result: tuple[int, ...], argument: tuple[int, ...], slope: NumberLeaf
) -> Iterator[tuple[int, int, Any]]:
    """Of the Jacobian: an element of the result, one of the argument, and the derivative."""
    rows, columns = math.prod(result), math.prod(argument)
    if slope.shape == result + argument:
        yield from ((*divmod(n, columns), entry) for n, entry in enumerate(slope.numbers))
    elif slope.shape == result == argument:
        yield from ((n, n, entry) for n, entry in enumerate(slope.numbers))
    elif not slope.shape and (result == argument or not result or not argument):
        yield from ((n % rows, n % columns, slope.numbers[0]) for n in range(rows * columns and max(rows, columns)))
    elif slope.shape or not _is_zero(slope.numbers[0]):
        t.refuse(
            f"the partial derivative of a result of shape {result} in an argument of shape {argument} must have the "
            f"shape {result + argument}, not {slope.shape}."
        )


def _refuse_host_rule(t: Trace, *args: Any, **keywords: Any) -> Any:
    t.refuse("a function from ad.custom_vjp or ad.linear runs on the host. In a kernel, use ad.custom_rule.")


registry.families.append(lambda function: _refuse_host_rule if isinstance(function, HostRuleBase) else None)
registry.decorators.append(_call_with_rule)

"""Operators and truth on every kind of value. Those on numbers are in `arithmetic`."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from ka.compiler.frontend import (
    arguments,
    arithmetic,
    constant_calls,
    kinds,
    mappings,
    records,
    sequences,
    small_arrays,
    text,
)
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.branches import each_option
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import constant_int, numeric, parts_as, present
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.mappings import is_mapping
from ka.compiler.frontend.ranges import Range
from ka.compiler.frontend.special_methods import call_special, special_method
from ka.compiler.frontend.text import Text
from ka.compiler.frontend.values import (
    Abstract,
    Choice,
    Instance,
    LazyObject,
    List,
    Number,
    as_number,
    boolean,
    class_of,
    is_constant,
    kind_of,
    subclasses_of,
)
from ka.ir import BOOL, Value, const
from ka.reads import MISSING

# Operators go by their names in Python's `operator` module.
BINARY = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "matmul": "@",
    "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
}  # fmt: skip
UNARY = ("neg", "pos", "invert")
COMPARISONS = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}  # each with its mirror image


def truth(t: Trace, value: Any) -> Value:
    if type(value) is Number and not (value.classes and special_method(t, value, "__bool__")):
        return parts_as(t, value, kinds.WEAK_BOOL)[0]
    if isinstance(value, Choice):
        return truth(t, each_option(t, value, lambda option: to_bool(t, option)))
    for name in ("__bool__", "__len__"):
        if special_method(t, value, name):
            return truth(t, call_special(t, value, name))
    if isinstance(value, Abstract) and (own := value.truth(t)) is not NotImplemented:
        return truth(t, own)
    found = sequences.listed(t, value)
    return const(bool(value if found is None else found), BOOL)


def to_bool(t: Trace, value: Any) -> Any:
    return boolean(truth(t, value))


def _operand(t: Trace, value: Any) -> Any:
    return present(t, as_number(t, value))


def _by_option(t: Trace, a: Any, b: Any, action: Callable[[Any, Any], Any]) -> Any:
    if isinstance(a, Choice):
        return each_option(t, a, lambda option: action(option, b))
    return each_option(t, b, lambda option: action(a, option))


def binary(t: Trace, name: str, a: Any, b: Any) -> Any:
    if not (kind_of(a) and kind_of(b)):
        a, b = _operand(t, a), _operand(t, b)
        if name == "matmul":
            a, b = small_arrays.without_number(t, a), small_arrays.without_number(t, b)
    if kind_of(a) and kind_of(b) and name != "matmul":
        result = _of_subclass(t, a, b, name, f"r{name}")
        return arithmetic.binary(t, name, a, b) if result is NotImplemented else result
    if isinstance(a, Choice) or isinstance(b, Choice):
        return _by_option(t, a, b, lambda left, right: binary(t, name, left, right))
    if (result := _overloaded(t, a, b, name, f"r{name}")) is not NotImplemented:
        return result
    if name == "matmul" and any(isinstance(side, View | np.ndarray) for side in (a, b)):
        return t.call(np.matmul, [a, b])
    if (result := _on_arrays(t, f"__{name}__", partial(arithmetic.binary, t, name), a, b)) is not NotImplemented:
        return result
    if (result := _on_sequences(t, name, a, b)) is not NotImplemented:
        return result
    if is_constant(a) and is_constant(b):
        try:
            return getattr(operator, f"__{name}__")(*t.guards.whole((a, b)))
        except (TypeError, ValueError, ArithmeticError):
            pass
    if isinstance(a, str) and name == "mod":
        return text.percent_format(t, a, b)
    remedy = ""
    if isinstance(a, tuple) or isinstance(b, tuple):
        remedy = " Unpack the tuple, and work on its members, or make it an array with np.array."
    t.refuse(f"`{BINARY[name]}` does not work on {describe(a)} and {describe(b)}.{remedy}")


def _on_arrays(t: Trace, method: str, on_numbers: Callable[..., Any], *operands: Any) -> Any:
    tables = [x for x in operands if isinstance(x, View) and small_arrays.is_long_table(x)]
    if tables and all(constant_calls.is_known(x) for x in operands):
        return constant_calls.call(t, getattr(operator, method), list(operands), {})
    return small_arrays.operate(t, on_numbers, *operands)


def _overloaded(t: Trace, a: Any, b: Any, name: str, reflected: str) -> Any:
    """By the operands' own methods. The right one goes first if it is of a subclass that has its own."""
    attempts = [(a, f"__{name}__", b), (b, f"__{reflected}__", a)]
    if class_of(a) is not class_of(b) and issubclass(class_of(b), class_of(a)):
        mine, theirs = (special_method(t, side, f"__{reflected}__") for side in (a, b))
        if mine is not theirs:
            attempts.reverse()
    for own, method, other in attempts:
        if (result := call_special(t, own, method, other)) is not NotImplemented:
            return result
    return _own_operator(t, name, a, b)


def _own_operator(t: Trace, name: str, *operands: Any) -> Any:
    results = (operand.operate(t, name, *operands) for operand in operands if isinstance(operand, Abstract))
    return next((result for result in results if result is not NotImplemented), NotImplemented)


def _of_subclass(t: Trace, a: Any, b: Any, name: str, reflected: str) -> Any:
    """An operator that a subclass of a number overrides. A plain left operand defers only where it does in Python."""
    if not (subclasses_of(a) or subclasses_of(b)):
        return NotImplemented
    left, right = class_of(a), class_of(b)
    if issubclass(right, left) or (issubclass(left, int) and not issubclass(right, int)):
        return _overloaded(t, a, b, name, reflected)
    return call_special(t, a, f"__{name}__", b)


def _on_sequences(t: Trace, name: str, a: Any, b: Any) -> Any:
    if name == "mul" and kind_of(a):
        a, b = b, a
    family = next((cls for cls in (tuple, list) if issubclass(class_of(a), cls)), None)
    if family and name == "add" and issubclass(class_of(b), family):
        members = sequences.members(t, a) + sequences.members(t, b)
    elif family and name == "mul" and (kind := kind_of(b)) and not kind.type.is_float:
        members, times = sequences.members(t, a), constant_int(t, b, "the number of repeats")
        if len(members) * times > sequences.MAX_UNROLLED:
            t.refuse(f"this has over {sequences.MAX_UNROLLED:,} members. Use ka.private_array.")
        members *= times
    else:
        return NotImplemented
    return tuple(members) if family is tuple else List(members, t.block)


def in_place(t: Trace, name: str, a: Any, b: Any) -> Any:
    if type(a) is not Number or a.classes:
        if isinstance(a := present(t, a), Choice):
            return each_option(t, a, lambda option: in_place(t, name, option, b))
        if (result := call_special(t, a, f"__i{name}__", b)) is not NotImplemented:
            return result
        if isinstance(a, View):
            return small_arrays.update(t, a, name, b, partial(binary, t, name))
        if isinstance(a, Abstract) and (result := a.update(t, name, b, partial(binary, t, name))) is not NotImplemented:
            return result
        if isinstance(a, list):
            t.refuse("a kernel cannot update a list from outside it. Make a new one, or store into an array.")
        if isinstance(a, List):
            t.require_changeable(a, "list")
            a.members[:] = binary(t, name, a, List(sequences.members(t, b)) if name == "add" else b).members
            return a
    return binary(t, name, a, b)


def unary(t: Trace, name: str, value: Any) -> Any:
    if isinstance(value := present(t, value), Choice):
        return each_option(t, value, lambda option: unary(t, name, option))
    if special_method(t, value, f"__{name}__"):
        return call_special(t, value, f"__{name}__")
    if (result := _own_operator(t, name, value)) is not NotImplemented:
        return result
    if (result := _on_arrays(t, f"__{name}__", partial(arithmetic.unary, t, name), value)) is not NotImplemented:
        return result
    return arithmetic.unary(t, name, numeric(t, value, "the operand")[0])


def compare(t: Trace, name: str, a: Any, b: Any) -> Any:
    if name in COMPARISONS and kind_of(a) and kind_of(b):
        result = _of_subclass(t, a, b, name, COMPARISONS[name])
        return arithmetic.compare(t, name, a, b) if result is NotImplemented else result
    if name in ("is not", "not in"):
        return boolean(t.op("not", truth(t, compare(t, "is" if name == "is not" else "in", a, b))))
    if name in ("lt", "le", "gt", "ge"):
        a, b = present(t, a), present(t, b)
    if isinstance(a, Choice) or isinstance(b, Choice):
        return _by_option(t, a, b, lambda left, right: compare(t, name, left, right))
    if name == "is":
        return _identical(t, a, b)
    if name == "in":
        return _contains(t, b, a)
    a, b = _operand(t, a), _operand(t, b)
    return arithmetic.compare(t, name, a, b) if kind_of(a) and kind_of(b) else _compare_objects(t, name, a, b)


def _identical(t: Trace, a: Any, b: Any) -> Any:
    first, second = kind_of(a), kind_of(b)
    if first and second and not is_constant((a, b)):
        if first == second == kinds.WEAK_BOOL:
            return arithmetic.compare(t, "eq", a, b)
        classes = subclasses_of(a), subclasses_of(b)
        if all(len(own) == 1 and issubclass(next(iter(own)), Enum) for own in classes):
            return classes[0] == classes[1] and arithmetic.compare(t, "eq", a, b)
        t.refuse("`is` does not compare numbers. Use ==.")
    if a is not b and class_of(a) is class_of(b) and (isinstance(a, LazyObject) or isinstance(b, LazyObject)):
        a, b = (a, b) if isinstance(a, LazyObject) else (b, a)
        if isinstance(b, Instance) and b.is_copy:
            t.refuse("a kernel cannot tell which object a run-time branch or loop chose. Keep a flag beside it.")
        if isinstance(b, LazyObject) or not isinstance(b, Abstract):
            return arguments.related(t, operator.is_, a, b)
    if isinstance(a, View) and isinstance(b, View) and a is not b:
        t.refuse("a kernel cannot tell whether two arrays are the same object. Test that on the host, and pass a flag.")
    return a is b


def _contains(t: Trace, container: Any, member: Any) -> Any:
    if special_method(t, container, "__contains__"):
        return to_bool(t, call_special(t, container, "__contains__", member))
    if is_mapping(container) and is_constant(member):
        return mappings.entry(t, container, member) is not MISSING
    if isinstance(container, str) and isinstance(member, str):
        return member in container
    if isinstance(container, range):
        container = Range.of(container)
    if isinstance(container, Abstract) and (own := container.contains(t, member)) is not NotImplemented:
        return own
    found: Value = const(False, BOOL)
    for candidate in sequences.members(t, container):
        found = t.op("or", found, truth(t, compare(t, "eq", member, candidate)))
    return boolean(found)


def _compare_objects(t: Trace, name: str, a: Any, b: Any) -> Any:
    if (result := _overloaded(t, a, b, name, COMPARISONS[name])) is not NotImplemented:
        return result
    if (result := _on_arrays(t, f"__{name}__", partial(arithmetic.compare, t, name), a, b)) is not NotImplemented:
        return result
    if name == "ne":
        return boolean(t.op("not", truth(t, _compare_objects(t, "eq", a, b))))
    first, second = class_of(a), class_of(b)
    if any(issubclass(first, family) and issubclass(second, family) for family in (tuple, list)):
        return _compare_members(t, name, sequences.members(t, a), sequences.members(t, b))
    if name == "eq" and is_mapping(a) and is_mapping(b) and not is_constant((a, b)):
        mine, theirs = mappings.entries(t, a), mappings.entries(t, b)
        return mine.keys() == theirs.keys() and _compare_members(t, name, [*mine.values()], [*map(theirs.get, mine)])
    if first is second and dataclasses.is_dataclass(first):
        if getattr(first.__dataclass_params__, "eq" if name == "eq" else "order"):  # type: ignore[attr-defined]
            return _compare_members(t, name, *([*records.field_values(t, side, "compare").values()] for side in (a, b)))
    for own, other, relation in ((a, b, name), (b, a, COMPARISONS[name])):
        if isinstance(own, LazyObject) and first is second and (isinstance(other, LazyObject) or is_constant(other)):
            return arguments.related(t, getattr(operator, relation), own, other)
    if not isinstance(a, Abstract) and not isinstance(b, Abstract) and is_constant((a, b)):
        try:
            return bool(getattr(operator, name)(*t.guards.whole((a, b))))
        except (TypeError, ValueError):
            pass
    elif name == "eq" and not any(isinstance(side, View | Text | Range) for side in (a, b)):
        sides = (a, b), (b, a)
        numpy_broadcasts = any(kind_of(one) and issubclass(class_of(other), tuple | list) for one, other in sides)
        if not numpy_broadcasts:
            return _identical(t, a, b)
    t.refuse(f"a kernel cannot compare {describe(a)} with {describe(b)}. Compare one number with another.")


def _compare_members(t: Trace, name: str, a: Sequence[Any], b: Sequence[Any]) -> Any:
    """As Python compares tuples: by the first pair that differs."""
    result: Value = const(getattr(operator, name)(len(a), len(b)), BOOL)
    for left, right in reversed(list(zip(a, b))):
        equal = truth(t, compare(t, "eq", left, right))
        if_unequal = const(False, BOOL) if name == "eq" else truth(t, compare(t, name, left, right))
        result = t.select(equal, result, if_unequal)
    return boolean(result)

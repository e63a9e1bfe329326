"""What a user's function gives for operands of some types, found by tracing it without compiling."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import numpy as np

from ka.array.operands import DType
from ka.compiler.frontend import Guards, static_key, trace
from ka.dtypes import category
from ka.errors import CompileError, Error
from ka.launch.arguments import Leaves
from ka.location import Location
from ka.memory.backends import Backend
from ka.signature import Options, Space
from ka.tracebacks import for_user
from ka.wrappers import Static

_MAX_KNOWN = 512


class Inferred(NamedTuple):
    dtype: DType
    commuting_op: str | None  # the IR's name for the function, if it is one op whose operands can swap
    members: int = 0  # how many, if it returns a tuple


_known: dict[Hashable, tuple[Guards, Inferred]] = {}


def _probe(note: Any, function: Any, operands: Any) -> None:
    note(function(*operands), operands)


def infer(function: Any, types: Sequence[Any], backend: Backend, may_be_tuple: bool = False) -> Inferred:
    """`types` are dtypes, or Python's own types for weak numbers."""
    # A compiled function, such as `operator.add`, has nothing in it that can change.
    is_compiled = type(function) is np.ufunc or type(function) is BuiltinFunctionType
    key = function if is_compiled else static_key(function), backend, *types, *map(type, types)  # as float64 == float
    found = _known.get(key)
    if found is None or not found[0].hold():
        if not callable(function):
            raise TypeError(f"a function is needed here, not a {type(function).__name__}.")
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        examples = tuple([each(0) if isinstance(each, type) else each.type(0) for each in types])
        try:
            found = _known[key] = _trace(function, examples, backend)
        except Error as error:
            raise for_user(type(error)(error.message, _without_probe(error.location))) from None
    if found[1].members and not may_be_tuple:
        raise for_user(_not_one_number(function))
    return found[1]


def _not_one_number(function: Any) -> CompileError:
    return CompileError(f"{getattr(function, '__name__', 'the function')} must return one number for each element.")


def _without_probe(place: Location | None) -> Location | None:
    return place._replace(caller=_without_probe(place.caller)) if place and place.caller else None


def _trace(function: Any, examples: tuple[Any, ...], backend: Backend) -> tuple[Guards, Inferred]:
    from ka.compiler.frontend.values import Builtin, kind_of

    seen: list[Any] = []
    note = Builtin(lambda t, *values: seen.extend(values))
    given = {"note": Static(note), "function": Static(function), "operands": examples}
    leaves = Leaves(given.items())
    space = Space(1, True, (1,), False, backend.limits.has_float64)
    guards = trace(_probe, dict(zip(given, leaves.specs(()))), space, Options()).guards
    if seen and isinstance(seen[0], tuple) and seen[0]:
        return guards, Inferred(np.dtype(object), None, len(seen[0]))
    kind = kind_of(seen[0]) if seen else None
    if kind is None:
        raise _not_one_number(function)
    dtype = kind.dtype
    if kind.weak and category(dtype) in "fc" and not backend.limits.has_float64:
        dtype = np.dtype(f"{dtype.kind}{dtype.itemsize // 2}")
    return guards, Inferred(dtype, _commuting_op(*seen))


def _commuting_op(result: Any, operands: tuple[Any, ...]) -> str | None:
    from ka.compiler.frontend.values import Number
    from ka.ir.ops import ELEMENTWISE

    if type(result) is not Number or len(operands) != 2 or any(each.kind != result.kind for each in operands):
        return None
    names = set()
    for part, *given in zip(result.parts, *[operand.parts for operand in operands]):
        op = part.op
        if op is None or op.name not in ELEMENTWISE or not ELEMENTWISE[op.name].commutes or {*op.args} != {*given}:
            return None
        names.add(op.name)
    return names.pop() if len(names) == 1 else None

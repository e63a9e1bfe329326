"""Arguments and `out_shapes`, taken apart by Python that torch.compile can trace.

An outline is nested tuples of literals, so it can stand in a graph as text.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from ka.ad.tracing import operations
from ka.errors import LaunchError
from ka.memory.arrays import Array
from ka.torch.tensors import NUMPY_DTYPES

Outline = tuple[Any, ...]
_INTEGERS = 1 << 63
_CONSTANTS = (type, FunctionType, Enum, torch.dtype, complex, int, slice, range)
COMPILES_OBJECTS = torch.__version__ >= (2, 13)


def _members(value: Any) -> tuple[tuple[Any, ...] | None, list[Any]] | None:
    """The names, if it has any, and the values."""
    if isinstance(value, dict):
        return tuple(value.keys()), list(value.values())
    if isinstance(value, (tuple, list)):
        return None, list(value)
    if hasattr(type(value), "__dataclass_fields__"):
        names = tuple([field.name for field in dataclasses.fields(value)])
        return names, [getattr(value, name) for name in names]
    return None


def can_compile(value: Any) -> bool:
    """Whether this version of torch.compile can put such an argument in a graph."""
    if COMPILES_OBJECTS:
        return True
    members = _members(value)
    if members is None:
        return value is None or isinstance(value, (torch.Tensor, torch.SymInt, torch.SymFloat, float, str, *_CONSTANTS))
    return all(type(name) in (str, int) for name in members[0] or ()) and all(can_compile(each) for each in members[1])


def rebuilt(cls: Any, names: Any, values: list[Any]) -> Any:
    if names is None:
        return cls(*values) if hasattr(cls, "_fields") else cls(values)
    if issubclass(cls, dict):
        return cls(zip(names, values)) if cls is not dict else dict(zip(names, values))
    instance = (SimpleNamespace if issubclass(cls, SimpleNamespace) else object).__new__(cls)
    for name, value in zip(names, values):
        object.__setattr__(instance, name, value)
    return instance


_CONTAINERS = {"tuple": tuple, "list": list, "dict": dict}


class ArgumentParts:
    """What a graph can carry, and the other objects. `slots_of` gives None for a class that is not taken apart."""

    def __init__(self, slots_of: Callable[[type], tuple[str, ...] | None]) -> None:
        self._slots_of = slots_of
        self.tensors: list[torch.Tensor] = []
        self.integers: list[int] = []
        self.floats: list[float] = []
        self.objects: list[Any] = []

    def _kept(self, value: Any) -> int:
        id(value)  # which makes torch.compile guard on it
        self.objects.append(value)
        return len(self.objects) - 1

    def take(self, value: Any) -> Outline:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return ("tensor",)
        if value is None or type(value) in (bool, str):
            return "literal", value
        if isinstance(value, torch.SymInt) or (type(value) is int and -_INTEGERS <= value < _INTEGERS):
            self.integers.append(value)
            return ("integer",)
        if isinstance(value, torch.SymFloat) or type(value) is float:
            self.floats.append(value)
            return ("float",)
        if torch.compiler.is_dynamo_compiling() and isinstance(value, np.ndarray):
            raise LaunchError("torch.compile cannot give NumPy's values to a ka.torch.function. Pass a tensor.")
        members = _members(value)
        if members is None and (slots := self._slots_of(type(value))) is not None:
            # While torch.compile traces, the object itself lacks what the traced code has stored in it.
            names = (*[name for name in slots if hasattr(value, name)], *getattr(value, "__dict__", {}).keys())
            members = names, [getattr(value, name) for name in names]
        if members is None or not all(type(name) in (str, int) for name in members[0] or ()):
            return "object", self._kept(value)
        cls = type(value)
        kind = cls.__name__ if cls in (tuple, list, dict) else "tuple" if cls is torch.Size else self._kept(cls)
        return "structure", kind, members[0], tuple([self.take(member) for member in members[1]])


def arranged(outline: Outline, parts: dict[str, Iterator[Any]], objects: Sequence[Any]) -> Any:
    """The value again. `parts` has the tensors, integers and floats."""
    match outline:
        case "literal", value:
            return value
        case "object", position:
            return objects[position]
        case "structure", kind, names, members:
            cls = _CONTAINERS.get(kind) or objects[kind]
            return rebuilt(cls, names, [arranged(member, parts, objects) for member in members])
    return next(parts[outline[0]])


def _is_shape(node: Any) -> bool:
    if type(node) is not tuple:
        return type(node) is torch.Size
    return all(isinstance(n, (int, np.integer, torch.SymInt)) for n in node)


def _dtype_name(dtype: Any) -> str:
    if isinstance(dtype, torch.dtype):
        return str(dtype)[len("torch.") :]
    return dtype.__name__ if isinstance(dtype, type) else str(dtype.name)


class _ShapeAndDtype(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def described(out_shapes: Any) -> Any:
    """Without arrays of other libraries, which torch.compile cannot look at."""
    if hasattr(out_shapes, "shape") and hasattr(out_shapes, "dtype"):
        return _ShapeAndDtype(tuple(out_shapes.shape), getattr(torch, _dtype_name(out_shapes.dtype)))
    if _is_shape(out_shapes):
        return tuple(map(int, out_shapes))
    members = None if callable(out_shapes) else _members(out_shapes)
    return rebuilt(type(out_shapes), members[0], [*map(described, members[1])]) if members else out_shapes


class DeclaredResults:
    """`out_shapes` for one call. A bare shape takes the dtype of the first inexact tensor."""

    def __init__(self, declared: Any, tensors: Sequence[torch.Tensor]) -> None:
        inexact = [tensor.dtype for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
        self._default = inexact[0] if inexact else torch.get_default_dtype()
        self._declared = declared
        self.extents: list[int] = []
        self.outline = self._take(declared)

    def _take(self, node: Any) -> Outline:
        if node is None:
            return ("none",)
        if _is_shape(node) or (hasattr(node, "shape") and hasattr(node, "dtype")):
            shape, dtype = (node, self._default) if _is_shape(node) else (node.shape, node.dtype)
            self.extents += [int(n) if isinstance(n, (np.integer, torch.Tensor)) else n for n in shape]
            return "array", len(shape), _dtype_name(dtype)
        members = _members(node)
        if members is None:
            raise LaunchError(f"out_shapes holds {node!r}. Give a shape, or a tensor on any device, for each result.")
        return "structure", members[0], tuple([self._take(member) for member in members[1]])

    def filled(self, outputs: Sequence[torch.Tensor]) -> Any:
        return _filled(self._declared, self.outline, list(reversed(outputs)))


def _filled(node: Any, outline: Outline, outputs: list[torch.Tensor]) -> Any:
    if outline[0] != "structure":
        return outputs.pop() if outline[0] == "array" else None
    names, members = _members(node) or (None, [])
    return rebuilt(type(node), names, [_filled(member, inner, outputs) for member, inner in zip(members, outline[2])])


def shapes_of(outline: Outline, extents: Iterator[int]) -> list[tuple[tuple[int, ...], torch.dtype]]:
    if outline[0] == "array":
        return [(tuple([next(extents) for _ in range(outline[1])]), getattr(torch, outline[2]))]
    return [each for inner in outline[2] for each in shapes_of(inner, extents)] if outline[0] == "structure" else []


def declared_leaves(outline: Outline, result: Any) -> list[Any]:
    """In the outline's order. A list may stand for a tuple."""
    members = _members(result)
    if outline[0] == "none" and result is None:
        return []
    if outline[0] == "array" and members is None and result is not None:
        return [result]
    if outline[0] == "structure" and members and len(members[1]) == len(outline[2]):
        names, values = members
        if names is None and outline[1] is None:
            return [leaf for pair in zip(outline[2], values) for leaf in declared_leaves(*pair)]
        if names is not None and set(names) == set(outline[1] or ()):
            pairs = [(inner, values[names.index(name)]) for name, inner in zip(outline[1], outline[2])]
            return [leaf for pair in pairs for leaf in declared_leaves(*pair)]
    raise LaunchError(
        f"the function returned {_described(result)} where out_shapes has {_expected(outline)}. Make them alike."
    )


def _described(result: Any) -> str:
    members = _members(result)
    return f"a {type(result).__name__}" + (f" of {list(members[0] or ()) or len(members[1])}" if members else "")


def _expected(outline: Outline) -> str:
    if outline[0] == "structure":
        return f"the members {list(outline[1])}" if outline[1] else f"{len(outline[2])} members"
    return "one array" if outline[0] == "array" else "None"


def declared_arrays(
    outline: Outline, extents: Sequence[int], result: Any, inputs: Sequence[Array], lead: int
) -> list[Array]:
    pairs = zip(declared_leaves(outline, result), shapes_of(outline, iter(extents)))
    return [operations.as_declared(leaf, shape, _numpy_dtype(dtype), inputs, lead) for leaf, (shape, dtype) in pairs]


def _numpy_dtype(dtype: torch.dtype) -> Any:
    if dtype not in NUMPY_DTYPES:
        raise LaunchError(f"out_shapes asks for {dtype}, which kernels do not take. Convert the result afterwards.")
    return NUMPY_DTYPES[dtype]


def _holds_tensors(value: Any) -> bool:
    members = _members(value)
    return isinstance(value, torch.Tensor) if members is None else any(_holds_tensors(each) for each in members[1])


def map_tensors(convert: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if not _holds_tensors(value):
        return value
    members = _members(value)
    if members is None:
        return convert(value)
    return rebuilt(type(value), members[0], [map_tensors(convert, member) for member in members[1]])

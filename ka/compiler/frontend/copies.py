"""Stores into one element of an array, or into every element of a view."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ka.compiler.frontend.arrays import addresses, load, memory_of, restrict, select
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import numeric, parts_as
from ka.compiler.frontend.values import List, View
from ka.ir import Memory, Scope, Value, const

Combine = Callable[[Any, Any], Any] | None  # makes what is stored from an element and the given number


@contextmanager
def noting_adds(t: Trace, operator: ast.operator) -> Iterator[None]:
    """Around the end of an augmented assignment. `ka.compiler.passes.updates` decides what becomes of its stores."""
    ops, first = t.block.ops, len(t.block.ops)
    yield
    if isinstance(operator, ast.Add | ast.Sub):
        t.kernel.adds.update(inner for op in ops[first:] for inner in op.walk() if inner.name == "store")


def put(t: Trace, view: View, key: Any, value: Any) -> None:
    memory_of(t, view)
    if not (value is view and key == ()):  # as `a[i, :] += 1` ends
        fill(t, select(t, view, key), value)


def fill(t: Trace, view: View, value: Any, combine: Combine = None) -> None:
    """`view[...] = value`."""
    memory = memory_of(t, view)
    if isinstance(value, List):
        value = tuple(value.members)
    if view.shape and (isinstance(value, tuple) or (isinstance(value, View) and value.shape)):
        _copy(t, view, value, combine)
        return
    value = numeric(t, value, "what is stored in an array element")[0]

    def store(positions: tuple[Value, ...]) -> None:
        element = restrict(t, view, positions) if positions else view
        stored = combine(load(t, element), value) if combine else value
        for address, part in zip(addresses(element), parts_as(t, stored, view.kind)):
            t.store(memory, address, part)

    _for_each(t, view.shape, store)


def _for_each(t: Trace, shape: Sequence[Value], action: Callable[[tuple[Value, ...]], None], *positions: Value) -> None:
    if len(positions) == len(shape):
        action(positions)
    else:
        t.for_(shape[len(positions)], (), lambda position: _for_each(t, shape, action, *positions, position))


def _copy(t: Trace, view: View, source: tuple[Any, ...] | View, combine: Combine) -> None:
    if isinstance(source, tuple):
        shape: Sequence[Value] = [const(len(source))]
        if any(isinstance(member, tuple | List) != (len(view.shape) > 1) for member in source):
            t.refuse("kernels do not broadcast. Assign each row in a loop.")
    elif len(shape := source.shape) != len(view.shape):
        t.refuse("kernels do not broadcast. Assign each row in a loop.")
    if t.kernel.boundscheck:
        for extent, other in zip(view.shape, shape):
            problem = f"what is assigned differs in shape from {view.name}"
            t.check(t.op("eq", extent, other), "KernelIndexError", [problem])
    if isinstance(source, tuple):
        for position, member in enumerate(source):
            fill(t, restrict(t, view, [const(position), *[None] * (len(view.shape) - 1)]), member, combine)
        return
    backwards = _directions(t, view, source)

    def copy(positions: tuple[Value, ...]) -> None:
        at = [
            t.select(turned, t.op("sub", t.op("sub", extent, 1), position), position) if turned else position
            for turned, extent, position in zip(backwards, view.shape, positions)
        ]
        fill(t, restrict(t, view, at), load(t, restrict(t, source, at)), combine)

    _for_each(t, view.shape, copy)


def _directions(t: Trace, view: View, source: View) -> Sequence[Value | None]:
    """Whether to go backwards along each axis, so that no element is stored before it has been read."""
    memory, root = memory_of(t, view), source.root
    if root is not memory:
        if isinstance(root, Memory) and root.scope is memory.scope is Scope.GLOBAL:
            t.kernel.copies.append((memory, root, t.location))
        return [None] * len(view.shape)
    if (view.axes, view.steps) != (source.axes, source.steps):
        t.refuse("these views may overlap, so the order of the copy matters. Copy the elements in a loop.")
    leads = [t.op("sub", view.starts[axis], source.starts[axis]) for axis in view.axes]
    return [t.op("lt", 0, t.op("mul", lead, step)) for lead, step in zip(leads, view.steps)]

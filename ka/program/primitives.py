"""Operations that have derivative rules of their own, so that no tracer looks at how they are computed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ka.device import recording
from ka.memory.arrays import Array

Derivatives = Sequence[Array | None]  # None stands for zeros, and goes with whatever has no floats


class Primitive:
    """A pure function from arrays to a list of new arrays. Anything else in that list reaches the caller as it is.

    A rule does its work with `ka.array` and `apply`, which outer tracers then differentiate in turn.
    """

    __slots__ = ()

    is_static = True  # it holds only constants, and equal ones are the same function
    is_repeatable = True  # else it may read state that changes, and a later run is compared with the first
    is_collective = False  # other processes take part, so its rules run even where no operand has a derivative

    def evaluate(self, operands: Sequence[Array]) -> list[Any]:
        """No tracer is open here, but `ka.jit` may be: call other libraries through `recording.on_host`."""
        raise NotImplementedError

    def tangents(self, operands: Sequence[Array], results: Sequence[Any], tangents: Derivatives) -> Derivatives:
        """One for each array among the results."""
        raise NotImplementedError

    def kept(self, operands: Sequence[Array], results: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        """What `cotangents` needs. An array here is copied only if something is about to overwrite it."""
        return ()

    def cotangents(self, kept: Sequence[Any], cotangents: Derivatives, wanted: Sequence[bool]) -> Derivatives:
        """One for each operand, from one for each array among the results. Complex ones are not conjugated."""
        raise NotImplementedError

    def push(self, operands: Sequence[Array], tangents: Derivatives) -> tuple[list[Any], Derivatives]:
        """The results and their tangents."""
        results = apply(self, *operands)
        return results, self.tangents(operands, results, tangents)

    def record(self, operands: Sequence[Array], wanted: Sequence[bool]) -> tuple[list[Any], Sequence[Any]]:
        """The results, and what is `kept`."""
        results = apply(self, *operands)
        return results, self.kept(operands, results, wanted)


class LinearPrimitive(Primitive):
    """Linear in its one operand, so both modes and all orders follow from its transpose."""

    __slots__ = ()

    def transposed(self, shape: tuple[int, ...], dtype: Any) -> Primitive:
        """The map back to an operand of this shape and dtype. It does not conjugate."""
        raise NotImplementedError

    def tangents(self, operands: Sequence[Array], results: Sequence[Any], tangents: Derivatives) -> Derivatives:
        assert tangents[0] is not None
        return apply(self, tangents[0])

    def kept(self, operands: Sequence[Array], results: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        return operands[0].shape, operands[0].dtype

    def cotangents(self, kept: Sequence[Any], cotangents: Derivatives, wanted: Sequence[bool]) -> Derivatives:
        assert cotangents[0] is not None
        return apply(self.transposed(*kept), cotangents[0])


def apply(primitive: Primitive, *operands: Array) -> list[Any]:
    """Its results, which this thread's tracers follow."""
    recorder: Any = recording.thread.recorder
    if recorder is not None and recorder.differentiates:
        results: list[Any] = recorder.call_primitive(primitive, operands)
        return results
    return primitive.evaluate(operands)

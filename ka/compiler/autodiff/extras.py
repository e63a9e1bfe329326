"""The arrays that a derivative needs beside the kernel's own."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from ka.compiler.autodiff.interface import Extra, Interface, Request
from ka.ir import F32, F64, I64, Kernel, Memory, Param, Scope, Type, Value, const
from ka.ir.ops import READS, WRITES

_SUMS = ("shadow", "residue")


class Derivative(NamedTuple):
    kernel: Kernel
    interface: Interface


def numbered(kernel: Kernel) -> dict[Memory, int]:
    """The arguments by position, and then the local and private arrays."""
    arrays = *kernel.arrays, *kernel.memories(Scope.LOCAL), *kernel.memories(Scope.PRIVATE)
    return {array: number for number, array in enumerate(arrays)}


class Extras:
    """Makes each array once, when it is first asked for."""

    def __init__(self, primal: Kernel, request: Request, counted: Kernel | None = None) -> None:
        """`counted` is the kernel whose arrays the request numbers, if rules have been applied to it since."""
        self.primal = primal
        self.request = request
        self.arrays: dict[Extra, Memory] = {}
        self._positions = numbered(counted or primal)
        for memory in primal.memories(Scope.PRIVATE):
            self._positions.setdefault(memory, len(self._positions))
        self._types = {number: Type(dtype) for number, dtype in request.widening.types}
        self._layouts = dict(request.shadowed)
        self._companions: dict[tuple[str, Memory, int], Memory] = {}

    def shadows(self, memory: Memory) -> list[Memory]:
        type = self._types.get(self._positions[memory])
        return [self.companion("shadow", memory, direction, type) for direction in range(self.request.width)]

    def residues(self, memory: Memory) -> list[Memory]:
        """One for each shadow, if those are compensated."""
        if self._positions[memory] not in self.request.widening.compensated:
            return []
        return [self.companion("residue", memory, direction, F32) for direction in range(self.request.width)]

    def hash_tables(self, memory: Memory) -> list[tuple[Memory, Memory]]:
        """The keys and sums that take the place of each shadow, if those are sparse."""
        number = self._positions[memory]
        return [
            (self.table(Extra("keys", number, direction), I64, 1), self.table(Extra("sums", number, direction), F64, 1))
            for direction in range(self.request.width * (number in self.request.widening.sparse))
        ]

    def all_shadows(self) -> set[Memory]:
        return {memory for (kind, _, _), memory in self._companions.items() if kind in _SUMS}

    def companion(self, kind: str, memory: Memory, direction: int = 0, type: Type | None = None) -> Memory:
        """An array in the shape and scope of `memory`. A local one starts zeroed; a private one does not."""
        key = kind, memory, direction
        if key not in self._companions:
            element = type or memory.type
            is_argument = memory.scope is Scope.GLOBAL
            self._companions[key] = Memory(
                f"the {kind} of {memory.name}",
                memory.scope,
                element,
                memory.shape,
                self._strides(kind, memory) if is_argument else memory.strides,
                is_complex=memory.is_complex,
                fill=[const(0, element)] * (memory.scope is Scope.LOCAL),
                location=memory.location,
            )
            if is_argument:
                self.arrays[Extra(kind, self._positions[memory], direction)] = self._companions[key]
        return self._companions[key]

    def _strides(self, kind: str, memory: Memory) -> tuple[Value, ...]:
        layout = self._layouts.get(self._positions[memory]) if kind == "shadow" else "strided"
        if layout == "same":
            return memory.strides
        if layout is None:  # scratch, which is laid out like its array
            layout = "unit" if memory.ndim and memory.strides[memory.ndim - 1] is const(1 + memory.is_complex) else None
        template = Memory.argument(f"{kind}({memory.name})", memory.type.dtype, memory.ndim, unit_stride=False)
        strides = [*template.strides, *memory.strides[memory.ndim :]]
        for own, like in zip(template.strides, memory.strides):
            if isinstance(own, Param) and isinstance(like, Param):
                own.usual = like.usual
        if layout == "unit" and memory.ndim:
            strides[memory.ndim - 1] = const(1 + memory.is_complex)
        return tuple(strides)

    def table(self, extra: Extra, type: Type, ndim: int) -> Memory:
        """A contiguous array that belongs to no array of the kernel."""
        if extra not in self.arrays:
            self.arrays[extra] = Memory.argument(f"{extra.kind}{extra.number}", type.dtype, ndim, unit_stride=True)
        return self.arrays[extra]

    def attach(self, kernel: Kernel) -> Derivative:
        """Make arguments of those that `kernel` still accesses. No pass may run on it before: it would not see which
        shadows overlap.
        """
        accesses = [op for op in kernel.body.walk() if op.memory]
        used = {op.memory for op in accesses}
        kept = {extra: array for extra, array in self.arrays.items() if array in used}
        kernel = kernel.with_body(kernel.body)
        kernel.arrays = [*self.primal.arrays, *kept.values()]
        position = {extra: len(self.primal.arrays) + n for n, extra in enumerate(kept)}
        mirrored = [
            tuple(position[extra] for member in members if (extra := Extra(kind, member, direction)) in position)
            for members in self.primal.overlaps
            for direction in range(self.request.width)
            for kind in _SUMS
        ]
        kernel.overlaps = (*self.primal.overlaps, *(members for members in mirrored if len(members) > 1))

        def accessed_by(names: Container[str]) -> tuple[int, ...]:
            touched = {op.memory for op in accesses if op.name in names}
            return tuple(n for n, array in enumerate(kernel.arrays) if array in touched)

        read, written = accessed_by(READS), accessed_by(WRITES)
        return Derivative(kernel, Interface(len(self.primal.arrays), tuple(kept), read, written))

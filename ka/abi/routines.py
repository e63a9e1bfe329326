"""Routines: work that a library does, such as BLAS, in place of a kernel. Each overwrites its outputs, reads only its
inputs, and is given no output that overlaps another operand. No operand is empty, and outputs are in C order.

    gemm                            a, b -> a @ b, for stacks of matrices whose rows or columns are contiguous
    c2c (axes, is_forward, power)   a Fourier transform, divided by sqrt(n) ** power
    r2c, c2r (axes, power)          forward from real numbers, and backward to them; the last of `axes` is halved
    dct, dst (type, axis, power)    SciPy's, divided by sqrt(2 * n) ** power, and orthogonal if that is 1

The others are the decompositions in `ka.device.host_linalg`, for stacks of matrices. A device that has no library for
one has the host do it.
"""

from __future__ import annotations

import struct
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ka.abi.contract import Allocation, Executable, Stream

BLAS_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}


class OperandLayout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype[Any]


def as_columns(operand: OperandLayout) -> tuple[int, int, int]:
    """How BLAS, whose matrices lie in columns, gets a stack's transposes: whether it turns them, and two strides."""
    (count, rows, columns), size = operand.shape, operand.dtype.itemsize
    between, down, across = (stride // size for stride in operand.strides)
    is_in_rows = across == 1 and down >= columns
    return (0, down, between * (count > 1)) if is_in_rows else (1, max(across, rows), between * (count > 1))


class RoutineCall(NamedTuple):
    """All of a call but its addresses."""

    name: str
    options: tuple[Any, ...]
    operands: tuple[OperandLayout, ...]  # the inputs, then the outputs
    inputs: int


class RoutineExecutable(Executable):
    """Its block starts with the address of each operand."""

    fits_replay = False

    def __init__(self, call: RoutineCall) -> None:
        self.call, self._addresses = call, struct.Struct(f"<{len(call.operands)}Q")

    def pack(self, addresses: Sequence[int]) -> bytes:
        return self._addresses.pack(*addresses)

    def choose_workgroup(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (1,)

    def launch(
        self,
        block: bytes,
        groups: tuple[int, ...],
        workgroup: tuple[int, ...],
        allocations: Sequence[Allocation],
        stream: Stream,
    ) -> None:
        self.run(self._addresses.unpack_from(block), allocations, stream)

    @abstractmethod
    def run(self, addresses: Sequence[int], allocations: Sequence[Allocation], stream: Stream) -> None: ...

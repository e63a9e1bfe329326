"""Routines: work that a library does, such as BLAS, in place of a kernel. Each overwrites its outputs, reads only its
inputs, and is given no output that overlaps another operand. No operand is empty, and outputs are in C order.

    gemm                            a, b -> a @ b, for stacks of matrices whose rows or columns are contiguous
    c2c (axes, is_forward, power)   a Fourier transform, divided by sqrt(n) ** power
    r2c, c2r (axes, power)          forward from real numbers, and backward to them; the last of `axes` is halved
    dct, dst (type, axis, power)    SciPy's, divided by sqrt(2 * n) ** power, and orthogonal if that is 1
    solve, slogdet, cholesky, eigh, eigvalsh, qr, svd, svdvals      NumPy's, for stacks of matrices
"""

from __future__ import annotations

import struct
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ka.abi.contract import Allocation, Executable, Stream


class OperandLayout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype[Any]


class RoutineCall(NamedTuple):
    """All of a call but its addresses."""

    name: str
    options: tuple[Any, ...]
    operands: tuple[OperandLayout, ...]  # the inputs, then the outputs
    inputs: int


class RoutineExecutable(Executable):
    """Its block is the address of each operand."""

    is_kernel = False

    def __init__(self, call: RoutineCall) -> None:
        self.call, self.block = call, struct.Struct(f"<{len(call.operands)}Q")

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
        self.run(self.block.unpack(block), allocations, stream)

    @abstractmethod
    def run(self, addresses: Sequence[int], allocations: Sequence[Allocation], stream: Stream) -> None: ...

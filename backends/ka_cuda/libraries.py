"""The routines of `ka.abi.routines` by cuBLAS and cuFFT, through nvmath-python if that is installed.

Handles and plans are made when a routine is loaded, and scratch memory is kept, so that a call can be captured.
"""

from __future__ import annotations

import math
import sys
import threading
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ka.abi.contract import Allocation, Stream
from ka.abi.routines import BLAS_PREFIXES, OperandLayout, RoutineCall, RoutineExecutable, as_columns
from ka.errors import BackendError, Error
from ka_cuda.driver import checked, cu
from ka_cuda.graph import capture
from ka_cuda.stream import CudaStream

if TYPE_CHECKING:
    from ka_cuda.device import CudaDevice

_BLAS_SCRATCH = 32 << 20  # what cuBLAS recommends for Hopper. With less, even small products take up to twice as long
_ALIGNMENT = 256
DATA_TYPES = {"f": 0, "d": 1, "F": 4, "D": 5}  # cudaDataType
_FORWARD, _BACKWARD = -1, 1


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def _nbytes(operand: OperandLayout) -> int:
    return math.prod(operand.shape) * operand.dtype.itemsize


class CudaLibraries:
    """Those of one device. A library is None if nvmath-python or NVIDIA's own library is missing."""

    def __init__(self, device: CudaDevice) -> None:
        self.device = device
        self.lock, self.solver_lock = (
            threading.RLock(),
            threading.RLock(),
        )  # a handle or a plan has one stream at a time
        self._scratch: dict[int, list[Allocation]] = {}
        self.retired_plans: list[int] = []  # a finaliser may run in the middle of a capture, which freeing would ruin

    def _open(self, name: str, probe: str, *args: Any) -> Any:
        try:
            from nvmath import bindings

            module = getattr(bindings, name)
            with self.device.context:
                getattr(module, probe)(*args)
        except (ImportError, OSError, RuntimeError):
            return None
        return module

    @cached_property
    def blas(self) -> Any:
        return self._open("cublas", "get_property", 0)

    @cached_property
    def fft(self) -> Any:
        return self._open("cufft", "get_version")

    @cached_property
    def blas_handle(self) -> int:
        """Its math mode is the default, which never rounds to TF32."""
        return int(self.blas.create())

    @cached_property
    def solver(self) -> Any:
        return self.blas and self._open("cusolverDn", "create_params")

    @cached_property
    def solver_handles(self) -> tuple[int, int, int]:
        """Its handle and parameters, and a handle of cuBLAS that no graph uses."""
        return int(self.solver.create()), int(self.solver.create_params()), int(self.blas.create())

    def has(self, name: str) -> bool:
        return name in _ROUTINES and getattr(self, _ROUTINES[name].library) is not None

    def load(self, call: RoutineCall) -> RoutineExecutable | None:
        if call.name not in _ROUTINES:
            return None
        with self.device.context, self.device.context.capture_lock, Translated(call):
            if self.retired_plans:
                checked(cu.cuCtxSynchronize(), "wait for its transforms")
            while self.retired_plans:
                self.fft.destroy(self.retired_plans.pop())
            routine = _ROUTINES[call.name](call, self)
        self.scratch(self.device.default_stream, routine.scratch_bytes)
        return routine

    def scratch(self, stream: CudaStream, nbytes: int) -> int:
        """The address of memory that only this stream uses. Smaller ones stay, as graphs may still name them."""
        kept = self._scratch.setdefault(stream.reports, [])  # which a stand-in for the stream shares
        if not kept or kept[-1].nbytes < nbytes + _ALIGNMENT:
            kept.append(self.device.allocate(max(nbytes + _ALIGNMENT, 2 * kept[-1].nbytes if kept else 0)))
        return _padded(max(kept, key=lambda each: each.nbytes).address)


class Translated:
    """Turns a library's exceptions into ka's."""

    def __init__(self, call: RoutineCall) -> None:
        self._call = call

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, Error):
            name, shape = self._call.name, self._call.operands[0].shape
            raise BackendError(f"CUDA's library could not do {name} for an array of shape {shape}: {error}") from error


class CudaRoutine(RoutineExecutable):
    library: str
    scratch_bytes = 0
    fits_replay = True

    def __init__(self, call: RoutineCall, libraries: CudaLibraries) -> None:
        super().__init__(call)
        self._libraries, self._translated = libraries, Translated(call)

    def scratch_for(self, addresses: Sequence[int]) -> int:
        return self.scratch_bytes

    def capture(self, block: bytes, stream: CudaStream) -> int:
        """A graph of one call, which the caller must destroy."""
        addresses = self._addresses.unpack_from(block)
        self._libraries.scratch(stream, self.scratch_for(addresses))  # allocating may have to wait for a capture
        return int(capture(self._libraries.device.context, [partial(self.run, addresses, ())], stream))

    def run(self, addresses: Sequence[int], allocations: Sequence[Allocation], stream: Stream) -> None:
        assert isinstance(stream, CudaStream)
        libraries = self._libraries
        scratch = libraries.scratch(stream, self.scratch_for(addresses))  # before the locks, which a capture takes
        with libraries.device.context, stream.lock, libraries.lock, self._translated:
            if stream.timer:
                cu.cuEventRecord(stream.timer[0], stream.handle)
            self.enqueue(addresses, scratch, stream)
            if stream.timer:
                cu.cuEventRecord(stream.timer[1], stream.handle)

    @abstractmethod
    def enqueue(self, addresses: Sequence[int], scratch: int, stream: CudaStream) -> None: ...


class _Gemm(CudaRoutine):
    """It finds the transposed product, from the transposed factors."""

    library, scratch_bytes = "blas", _BLAS_SCRATCH

    def __init__(self, call: RoutineCall, libraries: CudaLibraries) -> None:
        super().__init__(call, libraries)
        a, b, product = call.operands
        self._handle, self._a, self._b = libraries.blas_handle, as_columns(a), as_columns(b)
        self._numbers = np.array([1, 0], product.dtype)
        self._one, self._zero = self._numbers.ctypes.data, self._numbers[1:].ctypes.data
        name = BLAS_PREFIXES[product.dtype.char] + ("gemm_strided_batched_64" if product.shape[0] > 1 else "gemm_64")
        self._gemm = getattr(libraries.blas, name)

    def enqueue(self, addresses: Sequence[int], scratch: int, stream: CudaStream) -> None:
        blas, handle, (a, b, c) = self._libraries.blas, self._handle, addresses
        (a_turn, a_lead, a_step), (b_turn, b_lead, b_step) = self._a, self._b
        (count, rows, columns), length = self.call.operands[2].shape, self.call.operands[0].shape[2]
        blas.set_stream(handle, stream.native)
        blas.set_workspace(handle, scratch, _BLAS_SCRATCH)  # which setting the stream forgets
        head = handle, b_turn, a_turn, columns, rows, length, self._one
        if count > 1:
            self._gemm(*head, b, b_lead, b_step, a, a_lead, a_step, self._zero, c, columns, rows * columns, count)
        else:
            self._gemm(*head, b, b_lead, a, a_lead, self._zero, c, columns)


class _Transform(CudaRoutine):
    """Of a contiguous array over its last axes, or for complex numbers its first. It does not scale."""

    library = "fft"

    def __init__(self, call: RoutineCall, libraries: CudaLibraries) -> None:
        super().__init__(call, libraries)
        self._plan = None
        fft, (source, target), axes = libraries.fft, call.operands, call.options[0]
        assert not call.options[-1]
        self._direction = _FORWARD if call.name == "r2c" or (call.name == "c2c" and call.options[1]) else _BACKWARD
        extents = [[operand.shape[axis] for axis in axes] for operand in (source, target)]
        count, is_last = math.prod(source.shape) // math.prod(extents[0]), axes[-1] == len(source.shape) - 1
        sides = [
            (own, *((1, math.prod(own)) if is_last else (count, 1)), DATA_TYPES[operand.dtype.char])
            for own, operand in zip(extents, call.operands)
        ]
        self._plan = plan = fft.create()
        fft.set_auto_allocation(plan, 0)
        lengths, computed = extents[call.name == "c2r"], DATA_TYPES[source.dtype.char.upper()]
        self._work_bytes = _padded(
            fft.xt_make_plan_many(plan, len(axes), lengths, *sides[0], *sides[1], count, computed)
        )
        self._pair_bytes = max(source.dtype.itemsize, target.dtype.itemsize)
        self.scratch_bytes = self._work_bytes + (_padded(_nbytes(source)) if call.name == "c2r" else 0)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if self._plan is not None and not is_finalizing():
            self._libraries.retired_plans.append(self._plan)

    def scratch_for(self, addresses: Sequence[int]) -> int:
        if any(address % self._pair_bytes for address in addresses):
            return self._work_bytes + sum(_padded(_nbytes(operand)) for operand in self.call.operands)
        return self.scratch_bytes

    def enqueue(self, addresses: Sequence[int], scratch: int, stream: CudaStream) -> None:
        libraries, plan, (source, target), operands = self._libraries, self._plan, addresses, self.call.operands
        sizes = [_nbytes(operand) for operand in operands]
        # cuFFT ruins the input of a transform to real numbers, and wants even real numbers to lie as complex ones do.
        moves_source, moves_target = self.call.name == "c2r" or source % self._pair_bytes, target % self._pair_bytes
        read = scratch + self._work_bytes if moves_source else source
        written = scratch + self._work_bytes + _padded(sizes[0]) if moves_target else target
        if moves_source:
            checked(cu.cuMemcpyDtoDAsync(read, source, sizes[0], stream.handle), "copy on the device")
        libraries.fft.set_stream(plan, stream.native)
        if self._work_bytes:
            libraries.fft.set_work_area(plan, scratch)
        libraries.fft.xt_exec(plan, read, written, self._direction)
        if moves_target:
            checked(cu.cuMemcpyDtoDAsync(target, written, sizes[1], stream.handle), "copy on the device")


_ROUTINES: dict[str, type[CudaRoutine]] = {"gemm": _Gemm, "c2c": _Transform, "r2c": _Transform, "c2r": _Transform}

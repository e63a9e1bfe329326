"""Decompositions by cuSOLVER. Its matrices lie in columns, so cuBLAS turns each on its way in and out.

Each call waits for the device, to learn whether it failed, and so is no part of a graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ka.abi.contract import Allocation, Stream
from ka.abi.routines import BLAS_PREFIXES, RoutineCall, RoutineExecutable
from ka.device.host_linalg import failure
from ka_cuda.libraries import DATA_TYPES, CudaLibraries, Translated
from ka_cuda.stream import CudaStream

_NAMES = ("solve", "cholesky", "eigh", "eigvalsh", "qr", "svd", "svdvals")
_LEAST_SIDE = 64  # the host is quicker with smaller matrices, copies and all
_LOWER, _AS_IT_IS, _TURNED = 0, 0, 1


class _ColumnMatrix(NamedTuple):
    address: int
    rows: int
    columns: int


def load(call: RoutineCall, libraries: CudaLibraries) -> RoutineExecutable | None:
    if call.name not in _NAMES or min(call.operands[0].shape[1:]) < _LEAST_SIDE or not libraries.solver:
        return None
    with libraries.device.context, libraries.device.context.capture_lock, Translated(call):
        return _CudaSolver(call, libraries)


class _CudaSolver(RoutineExecutable):
    fits_graph = False

    def __init__(self, call: RoutineCall, libraries: CudaLibraries) -> None:
        super().__init__(call)
        self._libraries, self._handles = libraries, libraries.solver_handles  # made while no graph is being captured

    def run(self, addresses: Sequence[int], allocations: Sequence[Allocation], stream: Stream) -> None:
        assert isinstance(stream, CudaStream)
        call, libraries, count = self.call, self._libraries, self.call.operands[0].shape[0]
        infos, status = np.zeros(count, np.int32), libraries.device.allocate(4 * count)
        with libraries.device.context, libraries.solver_lock, Translated(call):
            work = _Factoring(libraries, self._handles, call, stream)
            for n in range(count):
                work.start(status.address + 4 * n)
                getattr(work, call.name)(*[at + n * each.strides[0] for at, each in zip(addresses, call.operands)])
            stream.download(infos, status, status.address)
        if infos.any():
            raise failure(call.name)


class _Factoring:
    """Each public method but `start` is the routine of its name, given the addresses of one matrix's operands."""

    def __init__(self, libraries: CudaLibraries, handles: Sequence[int], call: RoutineCall, stream: CudaStream) -> None:
        self._libraries, self._call, self._solver = libraries, call, libraries.solver
        (_, self._rows, self._columns), _, self._dtype = call.operands[0]
        self._type, self._real = DATA_TYPES[self._dtype.char], DATA_TYPES[self._dtype.char.lower()]
        self._handles, self._blas_handle, self._numbers = handles[:2], handles[2], np.array([1, 0], self._dtype)
        self._memory: dict[tuple[int, int], tuple[Allocation, Any]] = {}
        libraries.blas.set_stream(self._blas_handle, stream.native)
        self._solver.set_stream(self._handles[0], stream.native)

    def start(self, info: int) -> None:
        self._info, self._taken = info, 0

    def _take(self, nbytes: int, host_bytes: int = 0) -> tuple[int, int]:
        """Memory on the device and on the host, which the next matrix uses again."""
        self._taken += 1
        if (key := (self._taken, nbytes)) not in self._memory:
            self._memory[key] = self._libraries.device.allocate(max(nbytes, 256)), np.empty(host_bytes + 1, np.uint8)
        return self._memory[key][0].address, self._memory[key][1].ctypes.data

    def _matrix(self, rows: int, columns: int) -> _ColumnMatrix:
        return _ColumnMatrix(self._take(rows * columns * self._dtype.itemsize)[0], rows, columns)

    def _move(self, how: int, source: int, lead: int, target: _ColumnMatrix) -> None:
        geam = getattr(self._libraries.blas, f"{BLAS_PREFIXES[self._dtype.char]}geam")
        (to, rows, columns), one, zero = target, self._numbers.ctypes.data, self._numbers[1:].ctypes.data
        geam(self._blas_handle, how, how, rows, columns, one, source, lead, zero, source, lead, to, rows)

    def _load(self, address: int, rows: int, columns: int, room: int = 0) -> _ColumnMatrix:
        matrix = self._matrix(rows, max(columns, room))._replace(columns=columns)
        self._move(_TURNED, address, columns, matrix)
        return matrix

    def _store(self, address: int, matrix: _ColumnMatrix, rows: int = 0) -> None:
        self._move(_TURNED, matrix.address, matrix.rows, _ColumnMatrix(address, matrix.columns, rows or matrix.rows))

    def _described(self, matrix: _ColumnMatrix) -> tuple[int, int, int]:
        return self._type, matrix.address, matrix.rows

    def _run(self, name: str, *args: int, outputs: Sequence[int] = ()) -> None:
        """One of the generic functions. Its `outputs` are arguments that its workspace does not depend on."""
        nbytes, host_bytes = getattr(self._solver, f"{name}_buffer_size")(*self._handles, *args, self._type)
        device, host = self._take(nbytes, host_bytes)
        space = device, nbytes, host, host_bytes
        getattr(self._solver, name)(*self._handles, *args, *outputs, self._type, *space, self._info)

    def solve(self, a: int, b: int, x: int) -> None:
        size, count = self._rows, self._call.operands[1].shape[2]
        factors, right = self._described(self._load(a, size, size)), self._load(b, size, count)
        (pivots, _), (unused, _) = self._take(8 * size), self._take(4)
        self._run("xgetrf", size, size, *factors, outputs=[pivots])
        self._solver.xgetrs(*self._handles, _AS_IT_IS, size, count, *factors, pivots, *self._described(right), unused)
        self._store(x, right)

    def cholesky(self, a: int, factor: int) -> None:
        matrix = self._load(a, self._rows, self._rows)
        self._run("xpotrf", _LOWER, self._rows, *self._described(matrix))
        self._store(factor, matrix)

    def eigh(self, a: int, values: int, vectors: int = 0) -> None:
        matrix = self._load(a, self._rows, self._rows)
        self._run("xsyevd", int(vectors != 0), _LOWER, self._rows, *self._described(matrix), self._real, values)
        if vectors:
            self._store(vectors, matrix)

    eigvalsh = eigh

    def qr(self, a: int, q: int, r: int) -> None:
        rows, columns, inner = self._rows, self._columns, self._call.operands[1].shape[2]
        matrix, scales = self._load(a, rows, columns, inner), self._matrix(min(rows, columns), 1)
        self._run("xgeqrf", rows, columns, *self._described(matrix), self._type, scales.address)
        self._store(r, matrix, inner)
        name = BLAS_PREFIXES[self._dtype.char] + ("ungqr" if self._dtype.kind == "c" else "orgqr")
        args = self._handles[0], rows, inner, scales.rows, matrix.address, rows, scales.address
        length = getattr(self._solver, f"{name}_buffer_size")(*args)
        getattr(self._solver, name)(*args, self._matrix(length, 1).address, length, self._info)
        self._store(q, matrix._replace(columns=inner))

    def svd(self, a: int, values: int, u: int = 0, vh: int = 0) -> None:
        """It takes no wide matrix. But one that is read in columns is its tall transpose, whose bases are swapped."""
        rows, columns = sorted((self._rows, self._columns), reverse=True)
        is_full = bool(u and self._call.options[0])
        job = ord("A" if is_full else "S" if u else "N")
        left, right = self._matrix(rows, rows if is_full else columns), self._matrix(columns, columns)
        if is_wide := self._rows < self._columns:
            self._move(_AS_IT_IS, a, rows, matrix := self._matrix(rows, columns))
            left, right = (left._replace(address=vh), right._replace(address=u)) if u else (left, right)
        else:
            matrix = self._load(a, rows, columns)
        bases = *self._described(left), *self._described(right)
        self._run("xgesvd", job, job, rows, columns, *self._described(matrix), self._real, values, *bases)
        if u and not is_wide:
            self._store(u, left)
            self._store(vh, right)

    svdvals = svd

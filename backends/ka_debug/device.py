"""The debug backend as a `Device`."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ka.abi.contract import Allocation, Device, Executable, Limits, Stream
from ka.abi.reports import Reports
from ka.errors import BackendError
from ka.machine import system

if TYPE_CHECKING:
    from ka.abi.python_arguments import PythonArguments
    from ka.ir import Kernel
    from ka.signature import Options
    from ka_debug.flat_kernel import FlatKernel

_ALIGNMENT = 64


class _ImmediateStream(Stream):
    """Work ends before the call that gave it returns, so each thread collects its own reports."""

    def __init__(self) -> None:
        self._pending = threading.local()

    def leave(self, reports: Reports) -> None:
        if earlier := self.collect():
            reports = Reports(earlier.text + reports.text, earlier.fault or reports.fault)
        self._pending.reports = reports if reports.text or reports.fault else None

    def collect(self) -> Reports | None:
        reports: Reports | None = vars(self._pending).pop("reports", None)
        return reports

    def upload(self, target: Allocation, address: int, source: np.ndarray[Any, Any]) -> None:
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def download(self, target: np.ndarray[Any, Any], source: Allocation, address: int) -> None:
        ctypes.memmove(target.ctypes.data, address, target.nbytes)

    def copy(self, target: Allocation, to: int, source: Allocation, at: int, nbytes: int) -> None:
        ctypes.memmove(to, at, nbytes)

    def clear(self, target: Allocation, address: int, nbytes: int) -> None:
        ctypes.memset(address, 0, nbytes)


class _Interpreted(Executable):
    def __init__(self, kernel: FlatKernel) -> None:
        self._kernel = kernel

    def choose_workgroup(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        # Small, so that even a small test has several groups, and usually a partial one.
        return (1,) * (len(shape) - 1) + (min(shape[-1], 8),)

    def launch(
        self,
        block: bytes,
        groups: tuple[int, ...],
        workgroup: tuple[int, ...],
        allocations: Sequence[Allocation],
        stream: Stream,
    ) -> None:
        from ka_debug import interpreter

        assert isinstance(stream, _ImmediateStream)
        stream.leave(interpreter.run(self._kernel, block))


class InterpreterDevice(Device):
    """Interprets lowered IR."""

    is_host = True
    takes_bfloat16 = True

    def __init__(self) -> None:
        memory = system.memory_bytes()
        self.limits = Limits("the Python interpreter", memory, memory, 1 << 24, 1 << 24, 1024, True, 1)
        self.default_stream = _ImmediateStream()

    def allocate(self, nbytes: int) -> Allocation:
        if nbytes > self.limits.allocation_bytes:
            raise BackendError(f"cannot allocate {nbytes} bytes: this machine has {self.limits.memory_bytes}.")
        try:
            owner = np.empty(nbytes + _ALIGNMENT, np.uint8)
        except MemoryError:
            raise BackendError(f"cannot allocate {nbytes} bytes: the host is out of memory.") from None
        return Allocation(owner.ctypes.data + -owner.ctypes.data % _ALIGNMENT, nbytes, owner)

    def default_workgroup(self, rank: int) -> tuple[int, ...]:
        return (64,) if rank == 1 else (1,) * (rank - 2) + (8, 8)

    def cache_key(self) -> str:
        return "debug"

    def compile(self, kernel: Kernel) -> FlatKernel:
        from ka_debug.flat_kernel import flatten

        return flatten(kernel)

    def load(self, compiled: FlatKernel) -> Executable:
        return _Interpreted(compiled)

    def render(self, kernel: Kernel, stage: str) -> str:
        from ka.ir.printer import show

        return show(kernel)


class DebugDevice(InterpreterDevice):
    """Derivative kernels are interpreted, and plain launches run as Python."""

    runs_python = True

    def run_function(
        self,
        function: Callable[..., Any],
        arguments: PythonArguments,
        ranges: Sequence[range],
        workgroup: tuple[int, ...],
        options: Options,
    ) -> None:
        from ka_debug.python_launch import run_items

        run_items(function, arguments, tuple(ranges), workgroup, options)

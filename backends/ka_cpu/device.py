"""The host as a device."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ka.abi.block import layout
from ka.abi.contract import Allocation, Device, Limits, Stream
from ka.abi.reports import Reports
from ka.errors import BackendError
from ka.machine import system
from ka_cpu import target
from ka_cpu.binary import CpuBinary
from ka_cpu.runtime import numba_pool
from ka_cpu.runtime.allocator import Allocator, address_of
from ka_cpu.runtime.executable import CpuExecutable
from ka_cpu.runtime.scheduler import scheduler

if TYPE_CHECKING:
    from ka.abi.packed import PackedCommand
    from ka.abi.routines import RoutineCall, RoutineExecutable
    from ka.ir import Kernel

_BULK_BYTES = 2 << 20


class CpuStream(Stream):
    """All work has ended when the call that gave it returns."""

    def __init__(self, device: CpuDevice) -> None:
        self._device = device

    def collect(self) -> Reports | None:
        return scheduler.collect()

    def upload(self, target: Allocation, address: int, source: np.ndarray[Any, Any]) -> None:
        self._move(address, address_of(source), source.nbytes)

    def download(self, target: np.ndarray[Any, Any], source: Allocation, address: int) -> None:
        self._move(address_of(target), address, target.nbytes)

    def copy(self, target: Allocation, to: int, source: Allocation, at: int, nbytes: int) -> None:
        self._move(to, at, nbytes)

    def clear(self, target: Allocation, address: int, nbytes: int) -> None:
        self._move(address, None, nbytes)

    def _move(self, to: int, source: int | None, nbytes: int) -> None:
        done = 0
        if nbytes >= _BULK_BYTES and scheduler.has_threads and (source is None or abs(to - source) >= nbytes):
            from ka_cpu.runtime import bulk

            done, word = nbytes - nbytes % 4, np.uint32(0)
            with scheduler:
                if source is None:
                    bulk.fill(self._device, to, nbytes // 4, word)
                else:
                    bulk.copy(self._device, to, source, nbytes // 4, word.dtype)
        if source is None:
            ctypes.memset(to + done, 0, nbytes - done)
        else:
            ctypes.memmove(to + done, source + done, nbytes - done)


class CpuDevice(Device):
    is_host = takes_unaligned = takes_bfloat16 = orders_adds = True

    def __init__(self) -> None:
        self._level = target.requested_level()
        memory = system.memory_bytes()
        self.limits = Limits(
            device=target.processor().get("model name", "the CPU"),
            memory_bytes=memory,
            allocation_bytes=memory,
            local_bytes=4 << 20,
            private_bytes=256 << 10,
            workgroup_items=4096,
            has_float64=True,
            compute_units=numba_pool.core_count(),
        )
        self.default_stream = CpuStream(self)
        self._allocator = Allocator(spare_bytes=min(memory // 16, 1 << 30))

    def allocate(self, nbytes: int) -> Allocation:
        try:
            if nbytes <= self.limits.allocation_bytes:
                return self._allocator.allocate(nbytes)
        except MemoryError:
            pass
        raise BackendError(
            f"cannot allocate {nbytes} bytes on the CPU, which has {self.limits.memory_bytes} in all. "
            "Use smaller arrays, or free some."
        )

    def make_replay(self, commands: Sequence[PackedCommand], stream: Stream) -> Callable[[bytes, int], int] | None:
        from ka_cpu.runtime.replay import CpuReplay

        return CpuReplay(self, commands).run

    def load_routine(self, call: RoutineCall) -> RoutineExecutable | None:
        from ka.device import host_routines, openblas
        from ka_cpu.runtime import transforms
        from ka_cpu.runtime.products import TiledProduct

        is_indexable = all(abs(n) < 1 << 31 for each in call.operands for n in (*each.shape, *each.strides[1:]))
        blas = openblas.find() if call.name == "gemm" and is_indexable else None
        threads = host_routines.host_threads(self)
        return TiledProduct(call, blas, threads) if blas else transforms.load(call, threads)

    def default_workgroup(self, rank: int) -> tuple[int, ...]:
        return (256,) if rank == 1 else (*[1] * (rank - 2), 16, 16)

    def cache_key(self) -> str:
        return f"cpu {target.describe(self._level)}"

    def compile(self, kernel: Kernel) -> CpuBinary:
        from ka.machine import toolchain
        from ka_cpu.llvm.module import generate

        host = target.find(self._level)
        text, traits = generate(kernel, host)
        words = layout(kernel).addresses
        ordered = tuple([words[kernel.arrays[n]] for n in kernel.ordered])
        return CpuBinary(toolchain.build(text, ["run"], host.cpu, host.features), traits, ordered)

    def load(self, compiled: CpuBinary) -> CpuExecutable:
        if compiled.ordered:
            from ka_cpu.runtime.fixed_order import FixedOrderExecutable

            return FixedOrderExecutable(compiled, self)
        return CpuExecutable(compiled, self)

    def render(self, kernel: Kernel, stage: str) -> str:
        from ka.machine import toolchain
        from ka_cpu.llvm.module import generate

        host = target.find(self._level)
        text = generate(kernel, host)[0]
        return text if stage == "source" else toolchain.assembly(text, host.cpu, host.features)

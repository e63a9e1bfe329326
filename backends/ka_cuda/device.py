"""One NVIDIA GPU."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ka.abi.contract import Allocation, Device, Executable, Limits, Stream, Timeline
from ka.compiler.gpu.program import default_workgroup
from ka.errors import BackendError
from ka_cuda import compiler, ordering
from ka_cuda.driver import PrimaryContext, checked, cu, device_count
from ka_cuda.executable import CudaExecutable
from ka_cuda.memory import CudaPool
from ka_cuda.native import LaunchConfiguration
from ka_cuda.stream import CudaStream

if TYPE_CHECKING:
    from ka.abi.packed import PackedCommand
    from ka.abi.routines import RoutineCall, RoutineExecutable
    from ka.ir import Kernel
    from ka_cuda.libraries import CudaLibraries

_DLPACK_CUDA = 2
_MAX_PRIVATE_BYTES = 480 << 10  # CUDA allows a thread 512 KiB, spills included


class CudaDevice(Device):
    default_stream: CudaStream
    is_gpu = True
    takes_bfloat16 = True
    orders_streams = True

    def __init__(self, index: int) -> None:
        if not 0 <= index < device_count():
            raise BackendError(f"there is no CUDA device {index}: this machine has {device_count()}.")
        self._versions = self._matching_versions()
        action = f"describe device {index}"
        handle = checked(cu.cuDeviceGet(index), action)

        def attribute(name: str) -> int:
            key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(checked(cu.cuDeviceGetAttribute(key, handle), action))

        name = checked(cu.cuDeviceGetName(256, handle), action).split(b"\0")[0].decode()
        memory, units = checked(cu.cuDeviceTotalMem(handle), action), attribute("MULTIPROCESSOR_COUNT")
        resident_threads = units * attribute("MAX_THREADS_PER_MULTIPROCESSOR")  # each gets its private arrays
        self.limits = Limits(
            device=name,
            memory_bytes=memory,
            allocation_bytes=memory,
            local_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            private_bytes=min(memory // 2 // resident_threads, _MAX_PRIVATE_BYTES),
            workgroup_items=attribute("MAX_THREADS_PER_BLOCK"),
            has_float64=True,
            compute_units=units,
        )
        capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        parameter_bytes = 32764 if min(self._versions) >= (12, 1) else 4096
        self._target = compiler.CudaTarget(capability, name, self.limits.local_bytes, parameter_bytes)
        self.unit_threads = attribute("MAX_THREADS_PER_MULTIPROCESSOR")
        self._index, self.dlpack_device = index, (_DLPACK_CUDA, index)
        self.context = PrimaryContext(handle)
        # The legacy stream, which PyTorch and CuPy use by default too.
        self.default_stream = CudaStream(self.context, cu.CUstream(0))
        with self.context:
            has_pools = bool(attribute("MEMORY_POOLS_SUPPORTED"))
            self.pool = CudaPool(self.context, index, self.limits, self.default_stream.handle, has_pools)

    @staticmethod
    def _matching_versions() -> tuple[tuple[int, int], tuple[int, int]]:
        """NVRTC's and the driver's."""
        number = checked(cu.cuDriverGetVersion(), "give its version")
        nvrtc, driver = compiler.version(), (number // 1000, number % 1000 // 10)
        if nvrtc[0] > driver[0]:
            raise BackendError(
                f"NVRTC is version {nvrtc[0]}, but the driver supports only CUDA {driver[0]}. Update the driver, or: "
                "pip install 'kernel-abstractions[cuda12]'"
            )
        return nvrtc, driver

    def allocate(self, nbytes: int) -> Allocation:
        return self.pool.allocate(nbytes)

    def new_stream(self) -> Stream:
        """A blocking stream, which CUDA orders with the legacy one."""
        with self.context:
            return CudaStream(self.context, checked(cu.cuStreamCreate(0), "create a stream"))

    def allocate_pinned(self, nbytes: int) -> Any:
        from ka_cuda.pinned import PinnedMemory

        return PinnedMemory(self.context, nbytes)

    def make_graph(self, works: Sequence[Callable[[Stream], Any]], stream: Stream) -> Callable[[Stream], None]:
        from ka_cuda.graph import CudaGraph

        assert isinstance(stream, CudaStream)
        return CudaGraph(self.context, works, stream)

    def make_replay(self, commands: Sequence[PackedCommand], stream: Stream) -> Callable[[bytes, int], int] | None:
        from ka_cuda.replay import CudaReplay, driver_functions

        assert isinstance(stream, CudaStream)
        self.context.guard.check()
        if not all(each.code.is_one_piece(each) for each in commands if isinstance(each.code, CudaExecutable)):
            return None
        return CudaReplay(driver_functions(), self.context, commands, stream, self._configure)

    def _configure(self, command: PackedCommand, block: bytes) -> LaunchConfiguration:
        if isinstance(command.code, CudaExecutable):
            return command.code.configure(command, block)
        from ka_cuda import bulk

        return bulk.configure(self._bulk_function, block)

    @cached_property
    def _bulk_function(self) -> int:
        from ka_cuda import bulk

        return bulk.load(self.context, self._target, self.cache_key())

    @cached_property
    def _libraries(self) -> CudaLibraries:
        from ka_cuda.libraries import CudaLibraries

        return CudaLibraries(self)

    def has_routine(self, name: str) -> bool:
        return self._libraries.has(name)

    def load_routine(self, call: RoutineCall) -> RoutineExecutable | None:
        from ka_cuda import solvers

        return self._libraries.load(call) or solvers.load(call, self._libraries)

    def foreign_streams(self, allocations: Sequence[Allocation], own: Stream) -> Sequence[Timeline]:
        return ordering.foreign_streams(self.context, self._index, allocations, own)

    def foreign_stream(self, handle: int) -> Timeline:
        return ordering.CudaTimeline(self.context, cu.CUstream(handle))

    def default_workgroup(self, rank: int) -> tuple[int, ...]:
        return default_workgroup(rank)

    def cache_key(self) -> str:
        return f"cuda {self._target} {self._versions}"

    def compile(self, kernel: Kernel) -> compiler.Cubins:
        self.context.guard.check()
        return compiler.compile_for(kernel, self._target)

    def load(self, compiled: compiler.Cubins) -> Executable:
        return CudaExecutable(self, compiled)

    def unload(self, modules: list[Any]) -> None:
        """Runs in a finaliser, so it raises nothing. Launches of this code may still be in flight."""
        if not self.context.guard.forked and not cu.cuCtxPushCurrent(self.context.handle)[0]:
            cu.cuStreamSynchronize(self.default_stream.handle)
            for module in modules:
                cu.cuModuleUnload(module)
            cu.cuCtxPopCurrent()

    def render(self, kernel: Kernel, stage: str) -> str:
        from ka.compiler.gpu.generate import readable

        program = compiler.generate_for(kernel, self._target)
        if stage == "source":
            return readable(program)
        text = compiler.translate(program, program.fast, self._target, as_ptx=True).rstrip(b"\0").decode()
        return re.sub(r"(?m)^\s*\.(loc|file)\s.*\n", "", text.partition("\t.section")[0])

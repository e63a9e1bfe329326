"""One OpenCL device."""

from __future__ import annotations

import atexit
import ctypes
import gc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ka.abi import waiting
from ka.abi.contract import Allocation, Device, Executable, Limits, Marker, Stream, Timeline
from ka.compiler.gpu.program import GpuProgram, Variant, default_workgroup
from ka.errors import BackendError
from ka_opencl import driver
from ka_opencl.driver import cl, devices, driver_call, guard, is_gpu, is_nvidia, is_pocl, misreads_bit_vectors
from ka_opencl.executable import OpenCLBinary, OpenCLExecutable
from ka_opencl.memory import OFFSET_MASK, OpenCLPool
from ka_opencl.sharing import PyOpenCLArrays
from ka_opencl.stream import OpenCLStream

if TYPE_CHECKING:
    from ka.ir import Kernel

_PRIVATE_BYTES = 128 << 10
_CPU_STACK_BYTES = 6 << 20  # a CPU driver keeps a whole group's private arrays on one thread's stack


class OpenCLDevice(Device):
    default_stream: OpenCLStream

    takes_bfloat16 = True

    def __init__(self, index: int) -> None:
        found = devices()
        if not 0 <= index < len(found):
            raise BackendError(f"there is no OpenCL device {index}: this machine has {len(found)}.")
        self.handle = handle = found[index]
        self.is_gpu = is_gpu(handle)
        self.is_nvidia = is_nvidia(handle)
        self.limits = Limits(
            device=handle.name.strip(),
            memory_bytes=handle.global_mem_size,
            # NVIDIA's driver reports a quarter of its memory, the least that the standard allows, but takes more.
            allocation_bytes=min(handle.global_mem_size if self.is_nvidia else handle.max_mem_alloc_size, OFFSET_MASK),
            local_bytes=handle.local_mem_size,
            private_bytes=_PRIVATE_BYTES,
            workgroup_items=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
            has_float64="cl_khr_fp64" in driver.extensions(handle),
            compute_units=handle.max_compute_units,
            has_atomics64="cl_khr_int64_base_atomics" in driver.extensions(handle),
        )
        with driver_call(f"open {self.limits.device}"):
            self._context = cl.Context([handle])
            self.default_stream = OpenCLStream(self._context)
        idle_bytes = handle.global_mem_size // 4 if self.is_gpu else 256 << 20
        self._pool = OpenCLPool(self.default_stream.queue, self.limits, idle_bytes)
        self._last_built: tuple[str, bool, Any] = ("", False, None)
        self._streams = [self.default_stream]
        self._sharing = PyOpenCLArrays(self.default_stream)
        atexit.register(self._drain)

    def _drain(self) -> None:
        """A driver's threads crash if the process ends under them, unless it ends by a signal."""
        if waiting.was_interrupted():  # NVIDIA's driver waits for running kernels when a handle is released
            holders = (OpenCLDevice, OpenCLExecutable, Allocation, Marker)
            kept = [found for found in gc.get_objects() if issubclass(type(found), holders)]
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
        elif not guard.forked:
            for stream in self._streams:
                stream.wait()
                stream.queue.finish()

    def allocate(self, nbytes: int) -> Allocation:
        return self._pool.allocate(nbytes)

    def new_stream(self) -> Stream:
        with driver_call("create a queue"):
            stream = OpenCLStream(self._context)
        self._streams.append(stream)
        return stream

    def allocate_pinned(self, nbytes: int) -> Any:
        """OpenCL has no word for it, but drivers pin a buffer that they allocate on the host. It stays mapped."""
        with driver_call(f"pin {nbytes} bytes of host memory"):
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, nbytes)
            access = cl.map_flags.READ | cl.map_flags.WRITE
            return cl.enqueue_map_buffer(self.default_stream.queue, buffer, access, 0, (nbytes,), np.uint8)[0]

    def foreign_streams(self, allocations: Sequence[Allocation], own: Stream) -> Sequence[Timeline]:
        assert isinstance(own, OpenCLStream)
        return self._sharing.foreign_streams(allocations, own)

    def adopt(self, array: Any) -> tuple[int, Allocation, Any] | None:
        return self._sharing.adopt(array)

    def export(self, allocation: Allocation, address: int, shape: Any, strides: Any, dtype: Any) -> Any:
        return self._sharing.export(allocation, address, shape, strides, dtype)

    def default_workgroup(self, rank: int) -> tuple[int, ...]:
        return default_workgroup(rank, self.limits.workgroup_items)

    def items_that_fit(self, program: GpuProgram) -> int:
        """How large a group its private arrays allow."""
        return self.limits.workgroup_items if self.is_gpu else _CPU_STACK_BYTES // max(program.private_bytes, 1)

    def cache_key(self) -> str:
        handle = self.handle
        return f"opencl {handle.platform.name} {handle.platform.version} {handle.name} {handle.driver_version}"

    def _generate(self, kernel: Kernel) -> GpuProgram:
        from ka.compiler.gpu.generate import generate
        from ka_opencl.dialect import OpenCL

        return generate(kernel, OpenCL(self.handle))

    def compile(self, kernel: Kernel) -> OpenCLBinary:
        program = self._generate(kernel)
        # PoCL keeps its own cache, and compiles once more to hand out a binary.
        return OpenCLBinary(program, None if is_pocl(self.handle) else self._binary(program))

    def _binary(self, program: GpuProgram) -> bytes:
        with driver_call(f"compile kernel {program.name}"):
            return bytes(self.build(program, program.fast).get_info(cl.program_info.BINARIES)[0])

    def build(self, program: GpuProgram, variant: Variant, binary: bytes | None = None) -> Any:
        source, fastmath, built = self._last_built  # `load` usually follows `compile`
        if (source, fastmath) != (variant.source, program.fastmath):
            standard = "atomic_work_item_fence(" in variant.source and driver.scoped_fence_standard(self.handle)
            options = [f"-cl-std={standard or 'CL1.2'}", "-w"]
            if self.handle.platform.name == "Oclgrind":  # it cannot run all that its own optimiser makes
                options.append("-cl-opt-disable")
            elif program.has_collectives and misreads_bit_vectors(self.handle):
                options.append("-cl-opt-disable")
            if program.fastmath:
                options.append("-cl-mad-enable")
            elif self.handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
                options.append("-cl-fp32-correctly-rounded-divide-sqrt")
            # pyopencl's public `Program` adds a disk cache of its own, and warns of a compiler's every remark.
            contents = ([self.handle], [binary]) if binary else (variant.source,)
            built = cl._cl._Program(self._context, *contents)
            try:
                built._build(options=" ".join(options).encode(), devices=None)
            except cl.Error as error:
                log = built.get_build_info(self.handle, cl.program_build_info.LOG)
                raise BackendError(f"OpenCL could not compile kernel {program.name}: {error}\n{log}") from None
            self._last_built = variant.source, program.fastmath, built
        return built

    def load(self, compiled: OpenCLBinary) -> Executable:
        return OpenCLExecutable(self, compiled)

    def render(self, kernel: Kernel, stage: str) -> str:
        from ka.compiler.gpu.generate import readable

        program = self._generate(kernel)
        if stage == "source":
            return readable(program)
        binary = self._binary(program).rstrip(b"\0")
        if binary.isascii() and b"\0" not in binary:
            return binary.decode()
        notice = f"// {self.limits.device} gives no assembly, only a binary of {len(binary)} bytes, built from this:\n"
        return notice + readable(program)

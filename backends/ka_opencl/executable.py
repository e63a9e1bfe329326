"""Builds and launches a program's variants."""

from __future__ import annotations

import math
import struct
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ka.abi.block import WORD_BYTES
from ka.abi.contract import Allocation, Executable, Resources, Stream
from ka.compiler.gpu.program import (
    MAX_CHOSEN_ITEMS,
    GpuProgram,
    Triple,
    Variant,
    VariantChooser,
    pieces,
    shape_workgroup,
)
from ka.errors import LaunchError
from ka_opencl.driver import cl, driver_call, guard
from ka_opencl.stream import OpenCLStream

if TYPE_CHECKING:
    from ka_opencl.device import OpenCLDevice


class OpenCLBinary(NamedTuple):
    program: GpuProgram
    binary: bytes | None  # of the fast variant


class _OpenCLLaunch(NamedTuple):
    kernel: Any
    variant: Variant
    pieces: list[tuple[bytes, tuple[int, ...], Triple]]  # arguments, global size and local size


class OpenCLExecutable(Executable):
    """The general variant, which most programs never need, is built when it is first launched."""

    def __init__(self, device: OpenCLDevice, compiled: OpenCLBinary) -> None:
        self._device, self._program = device, compiled.program
        self._launches: VariantChooser[_OpenCLLaunch] = VariantChooser(compiled.program)
        self._lock = threading.Lock()  # a kernel object holds its arguments
        self._kernels = {True: self._kernel(compiled.program.fast, compiled.binary)}
        self._positions = [use.position for use in compiled.program.arrays]

    def _kernel(self, variant: Variant, binary: bytes | None = None) -> Any:
        program, device = self._program, self._device
        with driver_call(f"load kernel {program.name}"):
            kernel = cl.Kernel(device.build(program, variant, binary), variant.entry)
            allowed = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device.handle)
        items = math.prod(program.workgroup or (1,))
        # NVIDIA's driver answers 256 for every kernel, and compiles for the size that the source asks for.
        if items > allowed and not device.is_nvidia:
            raise LaunchError(
                f"workgroup {program.workgroup} has {items} items, but {device.limits.device} allows {allowed} for "
                f"kernel {program.name}. Use a smaller workgroup, or leave it out.",
                program.location,
            )
        self._most_items = min(allowed, MAX_CHOSEN_ITEMS)
        return kernel

    def choose_workgroup(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        device = self._device
        if device.is_gpu:
            items = min(
                self._most_items, MAX_CHOSEN_ITEMS // 2
            )  # OpenCL tells no occupancy, and small groups pack well
            return shape_workgroup(shape, items, device.limits.compute_units)
        # A CPU driver compiles again for each new workgroup, so the shape has little say.
        items = min(self._most_items, 64, device.items_that_fit(self._program))
        width = 1 if shape[-1] < 4 and len(shape) > 1 else items
        return (*[1] * (len(shape) - 2), items // width, width)[-len(shape) :]

    def resources(self, workgroup: tuple[int, ...]) -> Resources:
        ask, about = self._kernels[True].get_work_group_info, cl.kernel_work_group_info
        with driver_call(f"describe kernel {self._program.name}"):
            local, private = (ask(key, self._device.handle) for key in (about.LOCAL_MEM_SIZE, about.PRIVATE_MEM_SIZE))
        return Resources(workgroup, local_bytes=max(local, self._program.fast.local_bytes), private_bytes=private)

    def _prepare(self, is_fast: bool, groups: tuple[int, ...], workgroup: tuple[int, ...]) -> _OpenCLLaunch:
        program, device = self._program, self._device
        if math.prod(workgroup) > (most := device.items_that_fit(program)):
            raise LaunchError(
                f"kernel {program.name} has {program.private_bytes} bytes of private arrays, which leaves room for "
                f"{most} items a group on {device.limits.device}. Use a smaller workgroup than {workgroup}.",
                program.location,
            )
        variant = program.variant(is_fast)
        if is_fast not in self._kernels:
            self._kernels[is_fast] = self._kernel(variant)
        parts = [
            (piece.arguments, tuple([count * size for count, size in zip(piece.grid, piece.threads)]), piece.threads)
            for piece in pieces(program, variant, groups, workgroup, device.limits.compute_units)
        ]
        return _OpenCLLaunch(self._kernels[is_fast], variant, parts)

    def launch(
        self,
        block: bytes,
        groups: tuple[int, ...],
        workgroup: tuple[int, ...],
        allocations: Sequence[Allocation],
        stream: Stream,
    ) -> Allocation | None:
        guard.check()
        assert isinstance(stream, OpenCLStream)
        with stream.lock, self._lock:
            launch = self._launches.find(block, groups, workgroup, self._prepare)
            used = [allocations[position] for position in self._positions]
            try:
                if self._program.shares_buffer:
                    return self._run_in_one_buffer(launch, block, used, stream)
                self._run(launch, block, used, stream)
                return None
            except cl.Error as error:
                message = f"OpenCL refused to launch kernel {self._program.name} in workgroups of {workgroup}: {error}"
                raise LaunchError(f"{message}. Try a smaller workgroup.", self._program.location) from None

    def _run(self, launch: _OpenCLLaunch, block: bytes, buffers: Sequence[Allocation], stream: OpenCLStream) -> None:
        kernel, set_arg = launch.kernel, launch.kernel.set_arg
        set_bytes = kernel._set_arg_buf  # `set_arg` takes 10 microseconds to find that it was given bytes
        if self._program.spills_block:
            words = cl.Buffer(stream.queue.context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=block)
            set_arg(0, words)
        else:
            set_bytes(0, block)
        if launch.variant.reports:
            stream.expect_reports(self._program.prints)
        set_arg(2, stream.reports)
        for number, buffer in enumerate(buffers, 3):
            set_arg(number, buffer.handle)
        for arguments, total, threads in launch.pieces:
            set_bytes(1, arguments)
            stream.last = cl.enqueue_nd_range_kernel(stream.queue, kernel, total, threads)
            if stream.kernels is not None:
                stream.kernels.append(stream.last)
        stream.queue.flush()

    def _run_in_one_buffer(
        self, launch: _OpenCLLaunch, block: bytes, used: list[Allocation], stream: OpenCLStream
    ) -> Allocation:
        """Past the limit on handles, the allocations are copied into one buffer, and the written ones back."""
        places, size = {}, 0
        for allocation in dict.fromkeys(used):
            places[allocation] = size
            size += -(-allocation.nbytes // 64) * 64
        shared, moved = self._device.allocate(size), bytearray(block)
        for use, allocation in zip(self._program.arrays, used):
            (address,) = struct.unpack_from("<Q", block, WORD_BYTES * use.word)
            struct.pack_into("<q", moved, WORD_BYTES * use.word, address - allocation.address + places[allocation])
        for allocation, place in places.items():
            stream.copy(shared, shared.address + place, allocation, allocation.address, allocation.nbytes)
        self._run(launch, bytes(moved), [shared], stream)
        for allocation in {allocation: None for use, allocation in zip(self._program.arrays, used) if use.written}:
            stream.copy(allocation, allocation.address, shared, shared.address + places[allocation], allocation.nbytes)
        return shared

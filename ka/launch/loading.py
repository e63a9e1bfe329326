"""A compiled IR kernel, launched on flat lists of arrays and scalars. Plain and derivative launches both end here."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ka import stopwatch
from ka.abi import reports
from ka.abi.contract import Device, Stream
from ka.errors import LaunchError
from ka.memory.views import address_of, allocation_of
from ka.tracked import concrete

if TYPE_CHECKING:
    from ka.ir import Kernel
    from ka.memory.arrays import Array

_SCALAR_FORMATS = {"bool": "q", "uint64": "Q", "float16": "e6x", "float32": "f4x", "float64": "d"}


class CompiledKernel(NamedTuple):
    """All that launching needs, without the IR. The disk cache holds these."""

    code: Any
    sites: reports.SiteTable
    workgroup: tuple[int, ...] | None
    block_format: str
    element_sizes: tuple[int, ...]  # of each array's `Memory.type`


def compile_kernel(kernel: Kernel, device: Device) -> CompiledKernel:
    """Compile the result of `ka.compiler.passes.pipeline.prepare`, or a derivative of it."""
    from ka.compiler.passes.pipeline import lower

    lowered, sites = lower(kernel)
    check_limits(lowered, device)
    arrays = "".join(f"Q{2 * array.ndim}q" for array in kernel.arrays)
    scalars = "".join(_SCALAR_FORMATS.get(scalar.type.value, "q") for scalar in kernel.scalars)
    block_format = f"<q{5 * len(kernel.axes)}q{arrays}{scalars}"
    sizes = tuple(array.type.size for array in kernel.arrays)
    code = device.compile(lowered)
    stopwatch.charge(kernel.name, device)
    return CompiledKernel(code, sites, kernel.workgroup, block_format, sizes)


def check_workgroup(workgroup: tuple[int, ...], device: Device) -> None:
    limits = device.limits
    if math.prod(workgroup) > limits.workgroup_items:
        raise LaunchError(
            f"workgroup {workgroup} has {math.prod(workgroup)} items, but {limits.device} allows "
            f"{limits.workgroup_items}. Use a smaller workgroup, or leave it out."
        )


def check_limits(kernel: Kernel, device: Device) -> None:
    from ka.ir import Scope

    limits = device.limits
    check_workgroup(kernel.workgroup or (), device)
    for scope, allowed in ((Scope.LOCAL, limits.local_bytes), (Scope.PRIVATE, limits.private_bytes)):
        sizes = {memory: memory.size * memory.type.size for memory in kernel.memories(scope)}
        if sum(sizes.values()) > allowed:
            parts = ", ".join(f"{memory.name}: {size}" for memory, size in sizes.items())
            raise LaunchError(
                f"kernel {kernel.name} needs {sum(sizes.values())} bytes of {scope.value} memory ({parts}), but "
                f"{limits.device} allows {allowed}. Use smaller {scope.value} arrays, or pass a scratch array.",
                max(sizes, key=sizes.__getitem__).location,
            )


def local_bytes(kernel: Kernel) -> int:
    from ka.ir import Scope

    return sum(memory.size * memory.type.size for memory in kernel.memories(Scope.LOCAL))


class LoadedKernel:
    def __init__(self, compiled: CompiledKernel, device: Device) -> None:
        self.compiled = compiled
        self.device = device
        self.name = compiled.sites.kernel
        self.executable = device.load(compiled.code)
        stopwatch.charge(self.name, device)
        self.tag = reports.register(compiled.sites)
        self._pack = struct.Struct(compiled.block_format).pack
        choose = self.executable.choose_workgroup
        self.choose_workgroup = functools.lru_cache(maxsize=256)(lambda shape: tuple(map(int, choose(shape))))

    def workgroup_for(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.compiled.workgroup or self.choose_workgroup(tuple([n or 1 for n in shape]))

    def launch(
        self,
        ranges: Sequence[range],
        workgroup: tuple[int, ...],
        arrays: Sequence[Array],
        scalars: Sequence[Any],
        stream: Stream,
    ) -> None:
        """Queue a launch. It never waits and never raises a fault: `stream.synchronize()` does both."""
        words: list[Any] = [self.tag]
        groups = []
        workgroup = workgroup or self.workgroup_for(tuple(map(len, ranges)))
        for axis, width in zip(ranges, workgroup):
            size = len(axis)
            if not size:
                return
            groups.append(-(-size // width))
            words += (size, axis.start, axis.step, width, groups[-1])
        for array, size in zip(arrays, self.compiled.element_sizes):
            words += (address_of(array), *array.shape, *[stride // size for stride in array.strides])
        allocations = [allocation_of(array) for array in arrays]
        stream.run(self, (self._pack(*words, *map(concrete, scalars)), tuple(groups), workgroup), allocations)

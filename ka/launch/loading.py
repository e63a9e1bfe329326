"""Compiles and loads an overload's IR, and launches the result on flat lists of arrays and scalars."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from ka import stopwatch
from ka.abi import reports
from ka.abi.block import BlockFormat
from ka.abi.contract import Device
from ka.device import recording
from ka.device.commands import Run
from ka.device.queues import Queue
from ka.errors import LaunchError
from ka.launch.native import sites
from ka.memory.views import address_of, allocation_of, is_unaligned
from ka.tracked import example

if TYPE_CHECKING:
    from ka.ir import Kernel
    from ka.launch.native.nodes import CallPlan
    from ka.memory.arrays import Array

_PATIENCE = 8  # launches before its records get plans; a plain call has its own by then


class CompiledKernel(NamedTuple):
    """All that launching needs, without the IR. The disk cache holds these."""

    code: Any
    sites: reports.SiteTable
    workgroup: tuple[int, ...] | None
    block: BlockFormat


def compile_kernel(kernel: Kernel, device: Device) -> CompiledKernel:
    """Compile the result of `ka.compiler.passes.pipeline.prepare`, or a derivative of it."""
    from ka.compiler.passes.pipeline import lower

    lowered, table = lower(kernel)
    check_limits(lowered, device)
    code = device.compile(lowered)
    stopwatch.charge(kernel.name, device)
    return CompiledKernel(code, table, kernel.workgroup, BlockFormat.of(kernel))


def check_workgroup(workgroup: tuple[int, ...], device: Device) -> None:
    limits = device.limits
    if math.prod(workgroup) > limits.workgroup_items:
        raise LaunchError(
            f"workgroup {workgroup} has {math.prod(workgroup)} items, but {limits.device} allows "
            f"{limits.workgroup_items}. Use a smaller workgroup, or leave it out."
        )


def check_limits(kernel: Kernel, device: Device) -> None:
    from ka.ir import BF16, Scope

    limits = device.limits
    check_workgroup(kernel.workgroup or (), device)
    for op in () if device.takes_bfloat16 else kernel.body.walk():
        if any(value.type is BF16 for value in (*op.args, *op.results)):
            raise LaunchError(f"{limits.device} has no bfloat16. Use float32 or float16 on it.", op.location)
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
        self._site = sites.CallSite(_PATIENCE)
        self._pack_scalars: Callable[..., bytes] | None = None  # once it has plans
        self.takes_streams = False  # its native entry can launch on a side queue
        choose = self.executable.choose_workgroup
        self.choose_workgroup = functools.lru_cache(maxsize=256)(lambda shape: tuple(map(int, choose(shape))))

    def workgroup_for(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.compiled.workgroup or self.choose_workgroup(tuple([n or 1 for n in shape]))

    def native_entry(self) -> tuple[int, int] | None:
        entry = self.executable.stream_entry
        self.takes_streams = entry is not None and self.device.orders_streams
        return entry or self.executable.native_entry

    def launch(
        self,
        ranges: tuple[range, ...],
        workgroup: tuple[int, ...],
        arrays: Sequence[Array],
        scalars: Sequence[Any],
        queue: Queue,
    ) -> bool:
        """False, with nothing done, if an array is not aligned."""
        if self._pack_scalars:
            # While anything is differentiated, `Queue.submit` orders a side queue with the others.
            word = queue.is_side and self.takes_streams and not recording.watching and queue.inner.entry_word
            if word or not queue.is_side:
                numbers = self._pack_scalars(*map(example, scalars))
                if self._site(workgroup, ranges, tuple(arrays), numbers, word or 0) is None:
                    if word:
                        self.keep(queue, arrays)
                    return True
        if not all(ranges):
            return True
        if any(map(is_unaligned, arrays)):
            return False
        began, workgroup = perf_counter(), workgroup or self.workgroup_for(tuple(map(len, ranges)))
        packed = self.compiled.block.pack(
            self.tag, ranges, workgroup, map(address_of, arrays), arrays, map(example, scalars)
        )
        queue.submit(Run(self.name, self.executable, *packed, workgroup, list(map(allocation_of, arrays))))
        if not sites.has_plans(self._site) and sites.is_due(self._site, began):
            sites.add_plans(self._site, lambda: self._plan(len(ranges), [array.ndim for array in arrays], len(scalars)))
        return True

    def keep(self, queue: Queue, arrays: Sequence[Array]) -> None:
        """After a native launch on a side queue. See Note [Order and lifetime]."""
        queue.keep([self.executable, *map(allocation_of, arrays)], _device_bytes)

    def _plan(self, rank: int, ndims: list[int], scalars: int) -> Sequence[CallPlan]:
        from ka.launch.native.records import plan_records

        plans = plan_records(self, rank, ndims, scalars)
        self._pack_scalars = struct.Struct(self.compiled.block.scalar_format).pack if plans else None
        return plans


def _device_bytes(thing: Any) -> int:
    return getattr(thing, "nbytes", 0)

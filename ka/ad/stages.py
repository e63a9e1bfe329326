"""Kernels that can be launched and differentiated: a user's, or a derivative of another stage.

The transforms are imported only when the cache misses.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ka import cache
from ka.abi.contract import Device
from ka.ad.shares import Reads, ShareCounter, sum_dtype
from ka.compiler.autodiff.interface import Interface, Request, Slot
from ka.launch.routine import Compiled, LoadedKernel, compile_kernel
from ka.memory.overlap import Overlaps

if TYPE_CHECKING:
    from ka.compiler.autodiff.extras import Derivative
    from ka.compiler.autodiff.reverse import Halves
    from ka.ir import Kernel
    from ka.launch.overloads import Overload

_T = TypeVar("_T")
_GPU_SHARDS = 64
_ROLES = ("record", "adjoint", "consume")  # of the kernels in `Halves`


class Stage:
    def __init__(self, root: Overload, device: Device, digest: str, interface: Interface) -> None:
        self.root = root  # the user's kernel that this comes from
        self.device = device
        self.digest = digest
        self.interface = interface
        self._derived: dict[Hashable, Any] = {}

    def outline(self) -> Kernel:
        """Its IR, in whichever form is cheapest to get."""
        return self.root.kernel

    def prepared(self) -> Kernel:
        return self.root.prepared()

    def routine(self) -> LoadedKernel:
        return self.root.routine()

    def remembered(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._derived:
            with self.root.lock:
                if key not in self._derived:
                    self._derived[key] = make()
        found: _T = self._derived[key]
        return found

    def _digest(self, *recipe: object) -> str:
        return hashlib.sha256(repr((self.digest, recipe)).encode()).hexdigest()

    def _source(self, overlaps: Overlaps) -> Kernel:
        prepared = self.prepared()
        kernel = prepared.with_body(prepared.body)
        kernel.overlaps = (*overlaps, *kernel.overlaps)
        return kernel

    def share_counter(self, overlaps: Overlaps) -> ShareCounter:
        def find() -> Reads:
            from ka.compiler.autodiff.reads import find_reads, narrow_loads
            from ka.compiler.autodiff.reverse import normalised

            source = self._source(overlaps)
            return find_reads(normalised(source)) if narrow_loads(source) else Reads((), {}, ())

        def make() -> ShareCounter:
            return ShareCounter(cache.fetch_uncounted(self._digest("reads", overlaps), find)[0])

        return self.remembered(("reads", overlaps), make)

    def tangent_ir(self, request: Request) -> Derivative:
        from ka.compiler.autodiff.forward import forward

        return forward(self._source(request.overlaps), request)

    def adjoint_ir(self, request: Request, fuse: bool) -> Halves:
        from ka.compiler.autodiff.reverse import reverse
        from ka.ir import Type

        sum_type = Type(sum_dtype(self.device.limits))
        gather, source = not self.device.is_host, self._source(request.overlaps)
        return reverse(source, request, fuse=fuse, gather=gather, shards=shards(self.device), sum_type=sum_type)

    def tangent(self, request: Request) -> Stage:
        def make() -> Stage:
            digest = self._digest("forward", request)
            built = cache.fetch(digest, self.device, lambda: _build(self.tangent_ir(request), "tangent", self.device))
            return _DerivedStage(self, digest, built, lambda: self.tangent_ir(request))

        return self.remembered(("forward", request), make)

    def adjoint(self, request: Request, fuse: bool) -> ReversePlan:
        def build() -> tuple[list[_Built | None], bool, dict[int, Slot], bool]:
            halves = self.adjoint_ir(request, fuse)
            waits = any(op.name == "assume_uniform" for op in halves.backward.kernel.body.walk())
            parts = [part and _build(part, role, self.device) for part, role in zip(halves[:3], _ROLES)]
            return parts, halves.fused, halves.slots, waits

        def part(built: _Built, digest: str, which: int) -> Stage:
            return _DerivedStage(self, f"{digest}.{which}", built, lambda: self.adjoint_ir(request, fuse)[which])

        def make() -> ReversePlan:
            digest = self._digest("reverse", request, fuse)
            parts, fused, slots, waits = cache.fetch(digest, self.device, build)
            recorder, *rest = [built and part(built, digest, which) for which, built in enumerate(parts)]
            backward = [stage for stage in rest if stage]
            plan = ReversePlan(None if fused else recorder or self, backward, recorder is not None, slots, waits)
            if not fused:
                self._derived.setdefault(("reverse", request, False), plan)
            return plan

        unfused: ReversePlan | None = self._derived.get(("reverse", request, False))
        return unfused if unfused and unfused.slots else self.remembered(("reverse", request, fuse), make)


class ReversePlan(NamedTuple):
    forward: Stage | None  # None if `backward` makes both passes
    backward: list[Stage]  # to run in order
    records: bool  # else `forward` is the kernel itself
    slots: dict[int, Slot]
    waits: bool  # barriers depend on the tape, so a fault in the forward pass must be known first


class _Built(NamedTuple):
    compiled: Compiled
    interface: Interface


def _build(derivative: Derivative, role: str, device: Device) -> _Built:
    from ka.compiler.passes.pipeline import prepare

    kernel = prepare(derivative.kernel)
    kernel.name += f".{role}"  # for profiles
    return _Built(compile_kernel(kernel, device), derivative.interface)


class _DerivedStage(Stage):
    def __init__(self, parent: Stage, digest: str, built: _Built, derive: Callable[[], Any]) -> None:
        super().__init__(parent.root, parent.device, digest, built.interface)
        self._routine = LoadedKernel(built.compiled, parent.device)
        self._derive = derive

    @cached_property
    def _kernel(self) -> Kernel:
        from ka.compiler.passes.pipeline import prepare

        return prepare(self._derive().kernel)

    def outline(self) -> Kernel:
        return self._kernel

    def prepared(self) -> Kernel:
        return self._kernel

    def routine(self) -> LoadedKernel:
        return self._routine


def shards(device: Device) -> int:
    """How many cells share a scalar's gradient: a GPU's atomics on one address run one at a time."""
    return _GPU_SHARDS if device.is_gpu else 1


def stage_of(overload: Overload, device: Device) -> Stage:
    stage: Stage | None = overload.derived.get("stage")
    if stage is None:
        kernel = overload.kernel
        used = {arg for op in kernel.body.walk() for arg in (*op.args, *(v for b in op.blocks for v in b.yields))}
        read = {op.memory for op in kernel.body.walk() if op.name == "load" or (op.memory and used & {*op.results})}
        positions = tuple(n for n, array in enumerate(kernel.arrays) if array in read)
        interface = Interface(len(kernel.arrays), (), positions, tuple(overload.written))
        stage = overload.derived.setdefault("stage", Stage(overload, device, overload.digest, interface))
    return stage

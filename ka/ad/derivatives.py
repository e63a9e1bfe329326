"""The overloads that are derivatives of another. The transforms are imported only when the cache misses."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ka import cache
from ka.abi.contract import Device
from ka.ad.shares import ShareCounter, sum_dtype
from ka.compiler.autodiff.interface import Extra, Interface, LoadSummary, Request, Slot
from ka.launch.loading import CompiledKernel, LoadedKernel, compile_kernel
from ka.launch.overloads import Overload
from ka.memory.overlap import Overlaps

if TYPE_CHECKING:
    from ka.compiler.autodiff.extras import Derivative
    from ka.compiler.autodiff.reverse import Halves
    from ka.ir import Kernel

_GPU_SHARDS = 64
_ROLES = ("record", "adjoint", "consume")  # of the kernels in `Halves`


class _Built(NamedTuple):
    compiled: CompiledKernel
    interface: Interface


class DerivedOverload(Overload):
    """It takes the arrays of the overload that it comes from, then its `extras`."""

    is_derivative = True

    def __init__(self, parent: Overload, digest: str, built: _Built, derive: Callable[[], Any]) -> None:
        def make_kernel() -> Kernel:
            from ka.compiler.passes.pipeline import prepare

            return prepare(derive().kernel)

        first_extra, self.extras, reads, writes = built.interface
        super().__init__(parent.backend, digest, make_kernel, writes, parent.root)
        self.reads = reads
        self.written_extras: list[Extra] = [self.extras[n - first_extra] for n in writes if n >= first_extra]
        self._loaded = LoadedKernel(built.compiled, parent.backend.device)

    def prepared(self) -> Kernel:
        return self.kernel


class ReversePasses(NamedTuple):
    forward: Overload | None  # the kernel itself if nothing is taped; None if `backward` makes both passes
    backward: list[DerivedOverload]  # to run in order
    records: bool  # else `forward` is the kernel itself
    slots: dict[int, Slot]
    waits: bool  # barriers depend on the tape, so a fault in the forward pass must be known first


def _digest(overload: Overload, *recipe: object) -> str:
    return hashlib.sha256(repr((overload.digest, recipe)).encode()).hexdigest()


def _source(overload: Overload, overlaps: Overlaps) -> Kernel:
    prepared = overload.prepared()
    kernel = prepared.with_body(prepared.body)
    kernel.overlaps = (*overlaps, *kernel.overlaps)
    return kernel


def _build(derivative: Derivative, role: str, device: Device) -> _Built:
    from ka.compiler.passes.pipeline import prepare

    kernel = prepare(derivative.kernel)
    kernel.name += f".{role}"  # for profiles
    return _Built(compile_kernel(kernel, device), derivative.interface)


def shards(device: Device) -> int:
    """How many cells share a scalar's gradient: a GPU's atomics on one address run one at a time."""
    return _GPU_SHARDS if device.is_gpu else 1


def share_counter(overload: Overload, overlaps: Overlaps) -> ShareCounter:
    def find() -> LoadSummary:
        from ka.compiler.autodiff.reads import find_reads, narrow_loads
        from ka.compiler.autodiff.reverse import normalised

        source = _source(overload, overlaps)
        return find_reads(normalised(source)) if narrow_loads(source) else LoadSummary((), {}, ())

    def make() -> ShareCounter:
        return ShareCounter(cache.fetch_uncounted(_digest(overload, "reads", overlaps), find)[0])

    return overload.remembered(("reads", overlaps), make)


def tangent_ir(overload: Overload, request: Request) -> Derivative:
    from ka.compiler.autodiff.forward import forward

    return forward(_source(overload, request.overlaps), request)


def adjoint_ir(overload: Overload, request: Request, fuse: bool) -> Halves:
    from ka.compiler.autodiff.reverse import reverse
    from ka.ir import Type

    device, source = overload.backend.device, _source(overload, request.overlaps)
    sum_type = Type(sum_dtype(device.limits))
    gather, room = not device.is_host, device.limits.private_bytes
    return reverse(
        source, request, fuse=fuse, gather=gather, shards=shards(device), sum_type=sum_type, private_bytes=room
    )


def tangent(overload: Overload, request: Request) -> DerivedOverload:
    def make() -> DerivedOverload:
        digest, device = _digest(overload, "forward", request), overload.backend.device
        built = cache.fetch(digest, device, lambda: _build(tangent_ir(overload, request), "tangent", device))
        return DerivedOverload(overload, digest, built, lambda: tangent_ir(overload, request))

    return overload.remembered(("forward", request), make)


def adjoint(overload: Overload, request: Request, fuse: bool) -> ReversePasses:
    device = overload.backend.device

    def build() -> tuple[list[_Built | None], bool, dict[int, Slot], bool]:
        halves = adjoint_ir(overload, request, fuse)
        waits = any(op.name == "assume_uniform" for op in halves.backward.kernel.body.walk())
        parts = [part and _build(part, role, device) for part, role in zip(halves[:3], _ROLES)]
        return parts, halves.fused, halves.slots, waits

    def part(built: _Built, digest: str, which: int) -> DerivedOverload:
        return DerivedOverload(overload, f"{digest}.{which}", built, lambda: adjoint_ir(overload, request, fuse)[which])

    def make() -> ReversePasses:
        digest = _digest(overload, "reverse", request, fuse)
        parts, fused, slots, waits = cache.fetch(digest, device, build)
        taping, *rest = [built and part(built, digest, which) for which, built in enumerate(parts)]
        backward = [each for each in rest if each]
        passes = ReversePasses(None if fused else taping or overload, backward, taping is not None, slots, waits)
        if not fused:
            overload.derived.setdefault(("reverse", request, False), passes)
        return passes

    unfused: ReversePasses | None = overload.derived.get(("reverse", request, False))
    return unfused if unfused and unfused.slots else overload.remembered(("reverse", request, fuse), make)

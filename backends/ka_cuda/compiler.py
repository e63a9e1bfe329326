"""From a lowered kernel to cubins, through NVRTC. None of this needs a GPU or its driver."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from ka.compiler.gpu.program import GpuProgram, Variant
from ka.errors import BackendError
from ka_cuda.driver import INSTALL

if TYPE_CHECKING:
    from ka.ir import Kernel

_MANY_STATEMENTS = 1000


class CudaTarget(NamedTuple):
    """The defaults describe an H100."""

    capability: int = 90  # 10 * major + minor
    name: str = "this GPU"
    local_bytes: int = 227 << 10
    parameter_bytes: int = 32764


class Cubins(NamedTuple):
    program: GpuProgram
    fast: bytes  # a cubin, or PTX if the GPU is newer than NVRTC
    general: bytes


def compile_for(kernel: Kernel, target: CudaTarget | int = 90) -> Cubins:
    """Compile a result of `ka.compiler.passes.pipeline.lower` for a target, or for a compute capability such as 80."""
    target = CudaTarget(target) if isinstance(target, int) else target
    program = generate_for(kernel, target)
    general: list[bytes | Exception] = []

    def compile_general() -> None:
        try:
            general.append(translate(program, program.general, target))
        except Exception as error:
            general.append(error)

    _nvrtc()
    helper = threading.Thread(target=compile_general)  # NVRTC releases the GIL
    helper.start()
    try:
        fast = translate(program, program.fast, target)
    finally:
        helper.join()
    if isinstance(general[0], Exception):
        raise general[0]
    return Cubins(program, fast, general[0])


def generate_for(kernel: Kernel, target: CudaTarget) -> GpuProgram:
    from ka.compiler.gpu.generate import generate
    from ka_cuda.dialect import Cuda

    return generate(kernel, Cuda(target))


def version() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError):
        raise BackendError(f"the CUDA backend needs NVRTC, whose library was not found. {INSTALL}") from None
    return nvrtc


def translate(program: GpuProgram, variant: Variant, target: CudaTarget, as_ptx: bool = False) -> bytes:
    options = []
    if variant is program.general and variant.source.count(";") > _MANY_STATEMENTS:
        options.append("-Xptxas=-O1")  # it seldom runs, and would hold up the first launch by seconds
    if program.fastmath:
        options += ["--prec-div=false", "--prec-sqrt=false"]
    return translate_source(program.name, variant.source, variant.entry, target, options, as_ptx)


def translate_source(
    name: str, source: str, entry: str, target: CudaTarget, options: Sequence[str] = (), as_ptx: bool = False
) -> bytes:
    nvrtc = _nvrtc()
    known = nvrtc.nvrtcGetSupportedArchs()[1]
    if target.capability < max(min(known), 70):
        raise BackendError(
            f"{target.name} has compute capability {target.capability / 10}, but ka with NVRTC "
            f"{'.'.join(map(str, version()))} needs {max(min(known), 70) / 10}. Use the OpenCL backend."
        )
    capability = max(arch for arch in known if arch <= target.capability)
    as_ptx = as_ptx or capability != target.capability
    options = [f"-arch={'compute' if as_ptx else 'sm'}_{capability}", "-lineinfo", "-w", *options]
    _, unit = nvrtc.nvrtcCreateProgram(source.encode(), f"{entry}.cu".encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(unit, len(options), [option.encode() for option in options])
        if status:
            log = _fetch(nvrtc, unit, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise BackendError(f"NVRTC could not compile kernel {name} ({status.name}):\n{log}")
        return _fetch(nvrtc, unit, "PTX" if as_ptx else "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(unit)


def _fetch(nvrtc: Any, unit: Any, product: str) -> bytes:
    data: bytes = b" " * getattr(nvrtc, f"nvrtcGet{product}Size")(unit)[1]
    if len(data) < 2:  # Python shares shorter strings, so they must not be written to
        return b""
    getattr(nvrtc, f"nvrtcGet{product}")(unit, data)
    return data

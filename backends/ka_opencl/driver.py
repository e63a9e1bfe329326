"""Finds pyopencl and the devices, and turns their failures into ka's errors."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from ka.device.forks import ForkGuard
from ka.errors import BackendError
from ka_opencl.stacks import large_stacks

try:
    import pyopencl
except ImportError as error:
    raise BackendError(
        f"the OpenCL backend needs pyopencl ({error}). Install it with: pip install 'kernel-abstractions[opencl]'"
    ) from None

cl: Any = pyopencl
guard = ForkGuard("OpenCL")


def devices() -> list[Any]:
    guard.start()
    return _devices()


@cache
def _devices() -> list[Any]:
    found = []
    with large_stacks():
        for platform in dict.fromkeys(_listed(cl.get_platforms)):  # a driver may be registered twice
            found += [device for device in _listed(platform.get_devices) if _is_usable(device)]
    if not found:
        raise BackendError(
            "no OpenCL 1.2 device was found. Install your GPU's OpenCL driver, or PoCL to run on the CPU "
            f"(on Debian: apt install pocl-opencl-icd). Drivers are looked for in {_vendors()}."
        )
    return sorted(found, key=lambda device: not is_gpu(device))


def _vendors() -> str:
    return os.environ.get("OCL_ICD_VENDORS", "/etc/OpenCL/vendors")


def _listed(query: Any) -> list[Any]:
    """OpenCL reports an empty list as an error."""
    try:
        return list(query())
    except cl.Error:
        return []


def _is_usable(device: Any) -> bool:
    too_old = device.version.startswith(("OpenCL 1.0", "OpenCL 1.1"))
    return bool(device.available and device.compiler_available and device.endian_little and not too_old)


def is_gpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.GPU and not device.type & cl.device_type.CPU)


def is_nvidia(device: Any) -> bool:
    return bool(device.platform.name == "NVIDIA CUDA")


def extensions(device: Any) -> list[str]:
    return list(device.extensions.split())


def scoped_fence_standard(device: Any) -> str | None:
    """The version of OpenCL C in which it has a fence for the whole device, if any does."""
    if device.opencl_c_version.startswith("OpenCL C 2."):
        return "CL2.0"
    with suppress(cl.Error, AttributeError):  # it, or pyopencl, knows nothing of OpenCL 3
        features = {feature.name for feature in device.opencl_c_features}
        if {"__opencl_c_atomic_scope_device", "__opencl_c_atomic_order_acq_rel"} <= features:
            return "CL3.0"
    return None


def misreads_bit_vectors(device: Any) -> bool:
    """PoCL may pack an item's conditions into a vector of bits, and keep that in memory across a barrier.

    Before LLVM 18, the optimiser then reads one of those bits as if each took a byte.
    """
    llvm = re.search(r"LLVM (\d+)", device.platform.version)
    return is_pocl(device) and (llvm is None or int(llvm[1]) < 18)


def is_pocl(device: Any) -> bool:
    return bool(device.platform.name == "Portable Computing Language")


@contextmanager
def driver_call(action: str) -> Iterator[None]:
    guard.check()
    try:
        yield
    except cl.Error as error:
        raise BackendError(f"OpenCL could not {action}: {error}") from None

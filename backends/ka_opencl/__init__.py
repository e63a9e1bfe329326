"""The OpenCL backend: OpenCL C 1.2 through pyopencl."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ka.abi.contract import Device


def device_count() -> int:
    from ka_opencl.driver import devices

    return len(devices())


def open_device(index: int) -> Device:
    """GPUs come before other devices."""
    from ka_opencl.device import OpenCLDevice

    return OpenCLDevice(index)

"""The CUDA backend: CUDA C, compiled by NVRTC and launched through cuda-bindings on the primary context."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ka.abi.contract import Device


def device_count() -> int:
    from ka_cuda import driver

    return driver.device_count()


def device_of(address: int) -> int | None:
    from ka_cuda import driver

    driver.device_count()
    ordinal = driver.cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, index = driver.cu.cuPointerGetAttribute(ordinal, address)
    return None if status else int(index)


def open_device(index: int) -> Device:
    from ka_cuda.device import CudaDevice

    return CudaDevice(index)

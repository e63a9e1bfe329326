"""The CPU backend: work-items are SIMD lanes, and threads share out the range. See docs/cpu.md."""

from __future__ import annotations

from ka.abi.contract import Device
from ka.errors import BackendError


def device_count() -> int:
    return 1


def open_device(index: int) -> Device:
    if index:
        raise BackendError(f'there is no CPU device {index}. Use "cpu", which runs on all cores.')
    from ka_cpu.device import CpuDevice

    return CpuDevice()

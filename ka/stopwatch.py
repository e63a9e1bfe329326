"""Shares the time that a thread spends compiling among the kernels that come of it, for `ka.profile`."""

from __future__ import annotations

import threading
from time import perf_counter
from typing import TYPE_CHECKING

from ka.device import interception

if TYPE_CHECKING:
    from ka.abi.contract import Device

_thread = threading.local()


def start() -> None:
    _thread.since = perf_counter()


def charge(kernel: str, device: Device) -> None:
    """All the time since `start`, or since the last charge, went into this kernel."""
    now = perf_counter()
    if interception.profiler:
        interception.profiler.compiled(kernel, device, now - getattr(_thread, "since", now))
    _thread.since = now

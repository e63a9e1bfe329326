"""Shares the time that a thread spends compiling among the kernels that come of it, for `ka.profile`."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

listener: Callable[[str, Any, float], None] | None = None  # takes a kernel's name, its device and the seconds
_thread = threading.local()


def start() -> None:
    _thread.since = perf_counter()


def charge(kernel: str, device: object) -> None:
    """All the time since `start`, or since the last charge, went into this kernel."""
    now = perf_counter()
    if tell := listener:
        tell(kernel, device, now - getattr(_thread, "since", now))
    _thread.since = now

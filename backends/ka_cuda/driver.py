"""Finds the driver, turns its failures into ka's errors, and keeps a device's context current."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from ka.device.forks import ForkGuard
from ka.errors import BackendError
from ka.locks import Lock

INSTALL = "Install it with: pip install 'kernel-abstractions[cuda]', or '[cuda12]' beside packages built for CUDA 12."

try:
    from cuda.bindings import driver
except ImportError as error:
    raise BackendError(f"the CUDA backend needs cuda-bindings ({error}). {INSTALL}") from None

cu: Any = driver
guard = ForkGuard("CUDA")
OUT_OF_MEMORY = cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
_NOTHING = nullcontext()
_RUINS_CONTEXT = ("ILLEGAL", "MISALIGNED", "INVALID_ADDRESS_SPACE", "LAUNCH_FAILED", "HARDWARE_STACK")


def describe(status: Any) -> str:
    text = f"{(cu.cuGetErrorString(status)[1] or b'unknown error').decode()} ({status.name})"
    if any(word in status.name for word in _RUINS_CONTEXT):
        text += (
            ". CUDA cannot be used again in this process. "
            "If a kernel has boundscheck=False, turn its checks on to find the access"
        )
    return text


def checked(answer: tuple[Any, ...], action: str) -> Any:
    """The value that a driver call gave besides its status."""
    if answer[0]:
        raise BackendError(f"CUDA could not {action}: {describe(answer[0])}.")
    return answer[1] if len(answer) > 1 else None


def device_count() -> int:
    guard.check()
    count = _device_count()
    guard.start()
    return count


@cache
def _device_count() -> int:
    remedy = "Install NVIDIA's driver, and check that `nvidia-smi` lists a GPU."
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError):
        raise BackendError(f"the CUDA driver's library was not found. {remedy}") from None
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        remedy = "A process cannot use CUDA if it was forked after CUDA started: start workers with 'spawn'."
    if status:
        raise BackendError(f"CUDA did not start: {describe(status)}. {remedy}")
    return int(checked(cu.cuDeviceGetCount(), "count its devices"))


class PrimaryContext:
    """`with context:` makes a device's primary context current, and puts back any other that the thread had."""

    def __init__(self, device: Any) -> None:
        self.handle = checked(cu.cuDevicePrimaryCtxRetain(device), "open the device")
        self.address = int(self.handle)
        self.guard = guard  # module globals may be gone when the last finalisers run
        self.capture_lock = Lock()  # an event or a wait for the whole context ruins any stream's capture
        self.per_thread = threading.local()
        self._cu = cu

    def if_needed(self) -> AbstractContextManager[None]:
        """Cheaper: a thread that has no context keeps this one, as the CUDA runtime would leave it."""
        current = int(self._cu.cuCtxGetCurrent()[1] or 0)
        if current == self.address or not (current or self._cu.cuCtxSetCurrent(self.handle)[0]):
            return _NOTHING
        return self

    def __enter__(self) -> None:
        self.guard.check()
        if status := self._cu.cuCtxPushCurrent(self.handle)[0]:
            checked((status,), "use the device")

    def __exit__(self, *exception: object) -> None:
        self._cu.cuCtxPopCurrent()

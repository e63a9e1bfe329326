"""Ctrl-C during a launch. Python would see it only afterwards, so a native handler stops threads as a fault does."""

from __future__ import annotations

import ctypes
import signal
import threading
from _signal import getsignal  # type: ignore[import-not-found]  # the public wrapper takes microseconds
from collections.abc import Callable
from functools import cache, partial

from ka.machine.helpers import load_helper
from ka.machine.image import c_library
from ka.machine.system import IS_WINDOWS
from ka_cpu.runtime import signal_handler
from ka_cpu.runtime.scheduler import scheduler
from ka_cpu.runtime.structs import SIGACTION_WORDS

_interrupted = ctypes.c_int64()


@cache
def _handler() -> int:
    symbols = {"ka_interrupted": ctypes.addressof(_interrupted), "ka_reports": scheduler.reports_address}
    return load_helper(signal_handler, "handle", **symbols)["handle"]


def _may_interrupt() -> bool:
    """A program with a handler of its own may go on, so its launches end."""
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and getsignal(signal.SIGINT) is signal.default_int_handler


def _raise_if_interrupted() -> None:
    if _interrupted.value:
        _interrupted.value = 0
        raise KeyboardInterrupt


def interruptibly(launch: Callable[[], None]) -> None:
    """For a caller that holds the scheduler's lock."""
    if not _may_interrupt():
        return launch()
    saved, handler = (ctypes.c_int64 * SIGACTION_WORDS)(), ctypes.c_void_p(_handler())
    if IS_WINDOWS:  # which has no `sigaction`, and so no flags to keep
        install = ctypes.pythonapi.PyOS_setsig
        restore = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    else:
        library = c_library()
        library.sigaction(signal.SIGINT, None, saved)
        install, restore = library.signal, partial(library.sigaction, signal.SIGINT, saved, None)
    try:
        install(signal.SIGINT, handler)
        launch()
    finally:
        restore()
        _raise_if_interrupted()


def call_interruptibly(function: Callable[..., int], *arguments: object) -> int:
    """The function's last parameter is a handler to install while it holds the lock, or 0."""
    outcome = function(*arguments, _handler() if _may_interrupt() else 0)
    _raise_if_interrupted()
    return outcome


def enter_interruptibly(kernel: int, block: bytes) -> int:
    """Calls the native entry."""
    if not _may_interrupt():
        return int(scheduler.driver.entry(kernel, block))
    status: int = scheduler.driver.interruptible_entry(kernel, block, _handler())
    _raise_if_interrupted()
    return status

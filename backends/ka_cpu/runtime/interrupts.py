"""Ctrl-C during a launch. Python would see it only afterwards, so a native handler stops threads as a fault does."""

from __future__ import annotations

import ctypes
import signal
import threading
from collections.abc import Callable
from functools import cache

from ka.abi.reports import FAULT_CLAIM
from ka.machine.image import Image, Mapping, c_library
from ka_cpu import target
from ka_cpu.runtime.team import cached, team

_HANDLER = """
@ka_interrupted = external global i64
@ka_stop = external global i64
define void @handle(i32 %signal) nounwind {
  store atomic i64 1, ptr @ka_interrupted seq_cst, align 8
  store atomic i64 1, ptr @ka_stop seq_cst, align 8
  ret void
}
"""
_Action = ctypes.c_int64 * 64  # room for any system's `struct sigaction`
_interrupted = ctypes.c_int64()


def _build() -> Image:
    from ka.machine import toolchain

    return toolchain.build(_HANDLER, ["handle"])


@cache
def _handler() -> Mapping:
    symbols = {"ka_interrupted": ctypes.addressof(_interrupted), "ka_stop": team.reports_address + 8 * FAULT_CLAIM}
    return Mapping(cached(f"interrupts {target.toolchain()}", _build), symbols)


def interruptibly(launch: Callable[[], None]) -> None:
    """For a caller that holds the team's turn. A program with a handler of its own may go on, so its launches end."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return launch()
    library, saved, handler = c_library(), _Action(), ctypes.c_void_p(_handler().addresses["handle"])
    library.sigaction(signal.SIGINT, None, saved)
    try:
        library.signal(signal.SIGINT, handler)
        launch()
    finally:
        library.sigaction(signal.SIGINT, saved, None)
        if _interrupted.value:
            _interrupted.value = 0
            team.drop_fault()
            raise KeyboardInterrupt

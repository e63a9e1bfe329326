"""Makes a fork wait for a moment at which no other thread is inside LLVM or inside one of ka's imports.

The child has none of those threads, so it would wait for ever for their locks, or find their modules half made.
"""

from __future__ import annotations

import _imp
import os
import sys
import threading
import time
from contextlib import AbstractContextManager, ExitStack
from importlib import _bootstrap
from types import FrameType
from typing import Any

from ka.tracebacks import is_own

PATIENCE_SECONDS = 10.0  # an import hook may itself be waiting for the thread that forks
held_across_forks: list[AbstractContextManager[Any]] = []  # locks round changes to state that must not be left so
_thread = threading.local()


def _is_importing_for_ka(frame: FrameType | None) -> bool:
    """Whether an import that ka asked for, or of one of its modules, is on this stack."""
    is_importing = False
    while frame:
        name = str(frame.f_globals.get("__name__"))
        is_importing |= frame.f_globals is vars(_bootstrap)
        if is_own(name) and (is_importing or frame.f_code.co_name == "<module>"):
            return True
        frame = frame.f_back
    return False


def _imports_of_others() -> list[str]:
    locks, own = vars(_bootstrap)["_module_locks"].copy(), threading.get_ident()
    return [name for name, reference in locks.items() if getattr(reference(), "owner", None) not in (None, own)]


def _others_are_importing() -> bool:
    if not getattr(sys, "_is_gil_enabled", lambda: True)():  # the frames of running threads are not safe to read
        return bool(_imports_of_others())
    own = threading.get_ident()
    return any(_is_importing_for_ka(frame) for thread, frame in sys._current_frames().items() if thread != own)


def _before() -> None:
    held = _thread.held = ExitStack()
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        for lock in held_across_forks:  # first, as their holders may import
            held.enter_context(lock)
        _imp.acquire_lock()  # no import can start now
        held.callback(_imp.release_lock)
        if llvm := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
            held.enter_context(llvm._lock)
        _thread.gave_up = time.monotonic() > deadline
        if _thread.gave_up or not _others_are_importing():
            return
        held.close()
        time.sleep(0.002)


def _in_parent() -> None:
    getattr(_thread, "held", ExitStack()).close()  # there is none if ka was imported during this fork


def _in_child() -> None:
    _in_parent()
    if getattr(_thread, "gave_up", False):  # treat the unfinished imports as failed, so that they start afresh
        for name in _imports_of_others():
            del vars(_bootstrap)["_module_locks"][name]
            sys.modules.pop(name, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)

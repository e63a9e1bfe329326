"""A wait for a device that Ctrl-C can end. A driver's own wait ignores signals."""

from __future__ import annotations

import _thread
import sys
import threading
from collections.abc import Callable
from time import perf_counter


def was_interrupted() -> bool:
    """Whether Ctrl-C is ending the program, which should then not wait for its kernels."""
    return isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)


def wait(is_done: Callable[[], bool], block: Callable[[], object], spin_seconds: float) -> None:
    """Poll at first, which adds no latency. Then leave `block`, which must release the GIL, to another thread."""
    if is_done():
        return
    if threading.current_thread() is not threading.main_thread():  # it gets no signals
        block()
        return
    deadline = perf_counter() + spin_seconds
    while perf_counter() < deadline:
        if is_done():
            return
    ended = threading.Lock()
    errors: list[Exception] = []

    def stand_in() -> None:
        try:
            block()
        except Exception as error:
            errors.append(error)
        finally:
            ended.release()

    ended.acquire()
    try:
        _thread.start_new_thread(stand_in, ())
    except RuntimeError:  # the interpreter is ending, or has no threads to spare
        stand_in()
    while not ended.acquire(timeout=0.1):  # a signal that another thread took does not wake this one
        pass
    if errors:
        raise errors.pop()

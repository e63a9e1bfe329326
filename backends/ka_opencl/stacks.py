"""Room on the stacks of a CPU driver's threads.

PoCL keeps on one thread's stack every value that the items of a group hold across a barrier. It does not say how much
that is, and crashes if it does not fit. Its threads take the C library's default size when the devices are first
listed.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_STACK_BYTES = 256 << 20  # of addresses; only the pages that are used take memory
_Attributes = ctypes.c_uint64 * 16  # more than any pthread_attr_t


@contextmanager
def large_stacks() -> Iterator[None]:
    """For the threads that start inside. Only Linux has the means."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    usual, large = _Attributes(), _Attributes()
    if libc is None or libc.pthread_getattr_default_np(usual) or libc.pthread_getattr_default_np(large):
        yield
        return
    libc.pthread_attr_setstacksize(large, ctypes.c_size_t(_STACK_BYTES))
    libc.pthread_setattr_default_np(large)
    try:
        yield
    finally:
        libc.pthread_setattr_default_np(usual)

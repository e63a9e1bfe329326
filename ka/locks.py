"""A lock that a forked child can take, whichever of its parent's threads held it."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable

from ka import forking


class Lock:
    """Re-entrant, and used only in `with`. One that `delays_forks` guards a passing change to global state."""

    __slots__ = ("__weakref__", "_lock")

    def __init__(self, delays_forks: bool = False) -> None:
        self._lock = threading.RLock()
        _all.add(self)
        if delays_forks:
            forking.held_across_forks.append(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


_all: weakref.WeakSet[Lock] = weakref.WeakSet()


def _free_orphans() -> None:
    for lock in list(_all):
        if lock._lock.acquire(blocking=False):  # free, or held by the one thread that lives on
            lock._lock.release()
        else:
            lock._lock = threading.RLock()


def after_fork(action: Callable[[], None]) -> None:
    """Call `action()` in each forked child, where the platform forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


after_fork(_free_orphans)

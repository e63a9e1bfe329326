"""Compiles and imports make many linked objects and free few, which the cyclic collector would walk over and over."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from ka.locks import after_fork

_pauses: set[object] = set()  # those that stopped the collector


@contextmanager
def paused() -> Iterator[None]:
    """Of threads that overlap, the one that found it running starts it again."""
    was_running, pause = gc.isenabled(), object()
    try:
        if was_running:
            _pauses.add(pause)
            gc.disable()
        yield
    finally:
        if was_running:
            gc.enable()
            _pauses.discard(pause)


def _resume() -> None:
    """The thread that would have done so is not in a forked child."""
    if _pauses:
        _pauses.clear()
        gc.enable()


after_fork(_resume)

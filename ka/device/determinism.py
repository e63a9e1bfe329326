"""The switch of deterministic mode. `ka.compiler.ordering` says what it does to a kernel."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Mode(threading.local):
    depth = 0


_thread = _Mode()
_open: list[object] = []  # a token for each block that any thread is in


@contextmanager
def deterministic() -> Iterator[None]:
    """Inside this block, float atomics whose results go unused and all gradients give the same bits on every run.

    It holds for this thread, on one device. A launch that cannot be made repeatable raises a `LaunchError`.
    `torch.use_deterministic_algorithms(True)` has the same effect on every thread.
    """
    token, depth = object(), _thread.depth
    try:
        _open.append(token)
        _thread.depth = depth + 1
        yield
    finally:
        _thread.depth = depth
        _open.remove(token)


def _is_asked_for() -> bool:
    """Torch and JAX run backward passes and callbacks on threads of their own, which Python did not start."""
    return bool(_thread.depth) or type(threading.current_thread()).__name__ == "_DummyThread"


def is_on() -> bool:
    if _open and _is_asked_for():
        return True
    if (torch := sys.modules.get("torch")) is None:
        return False
    ask = getattr(torch, "are_deterministic_algorithms_enabled", None)  # it may be half imported
    return ask is not None and ask() is True


def only_warns() -> bool:
    """Of what cannot be made repeatable, as torch can be asked to."""
    if _open and _is_asked_for():
        return False
    return bool(sys.modules["torch"].is_deterministic_algorithms_warn_only_enabled())

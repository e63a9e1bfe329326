"""Small helpers in machine code, made from LLVM IR. The disk cache keeps them, and does not count them as kernels."""

from __future__ import annotations

import ctypes
import sysconfig
from collections.abc import Callable
from typing import TypeVar

from ka import cache
from ka.locks import Lock
from ka.machine.image import Image, Mapping

_T = TypeVar("_T")

_addresses: dict[tuple[str, str], int] = {}
_lock = Lock()


def keep_for_good(value: _T) -> _T:
    """Never free `value`, not even at exit, when other threads may still be running code that uses it."""
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(value)
    return value


def load(text: str | Callable[[], str], name: str, symbols: dict[str, int] | None = None) -> int:
    """The address of the function `name`, which lasts for good. `symbols` are the addresses of what it imports.

    `text` may be a function of ka's own source alone, which is then not called if the cache has its result.
    """

    def build() -> Image:
        from ka.machine import toolchain

        return toolchain.build(text if isinstance(text, str) else text(), [name])

    key = (text if isinstance(text, str) else "", name)
    with _lock:
        if key not in _addresses:
            image, _ = cache.fetch_uncounted("\n".join([*key, sysconfig.get_platform()]), build)
            _addresses[key] = keep_for_good(Mapping(image, symbols)).addresses[name]
        return _addresses[key]

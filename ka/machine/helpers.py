"""Loads helpers, written as `words` describes. The disk cache keeps them, and does not count them as kernels."""

from __future__ import annotations

import ctypes
import platform
import sys
from types import ModuleType
from typing import TypeVar

from ka import cache
from ka.locks import Lock
from ka.machine.image import Image, LoadedImage, c_function

_T = TypeVar("_T")

_loaded: dict[ModuleType, dict[str, int]] = {}
_lock = Lock()


def keep_for_good(value: _T) -> _T:
    """Never free `value`, not even at exit, when other threads may still be running code that uses it."""
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(value)
    return value


def load_helper(source: ModuleType, *exports: str, **symbols: int) -> dict[str, int]:
    """The address of each of `exports`, which lasts for good. A helper is loaded once, with the first call's arguments.

    Raises `AttributeError` if it calls a C function that is neither in `symbols` nor in the process.
    """

    def build() -> tuple[Image, list[str]]:
        from ka.machine import toolchain, translate

        text, imports = translate.translate(source, exports)
        return toolchain.build(text, exports), imports

    with _lock:
        if source not in _loaded:
            key = f"{source.__name__} {exports} {sys.platform} {platform.machine()}"
            (image, imports), _ = cache.fetch_uncounted(key, build, source.__name__)
            found = {name: symbols[name] if name in symbols else c_function(name) for name in imports}
            _loaded[source] = keep_for_good(LoadedImage(image, found)).addresses
        return _loaded[source]

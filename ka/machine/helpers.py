"""Loads helpers, written as `words` describes. The disk cache keeps them, and does not count them as kernels."""

from __future__ import annotations

from types import ModuleType

from ka import cache
from ka.locks import Lock
from ka.machine import system
from ka.machine.image import Image, LoadedImage, keep_for_good

_loaded: dict[ModuleType, dict[str, int]] = {}
_lock = Lock()


def load_helper(source: ModuleType, *exports: str, **symbols: int) -> dict[str, int]:
    """The address of each of `exports`, which lasts for good. A helper is loaded once, with the first call's arguments.

    Raises `BackendError` if it calls a C function that is neither in `symbols` nor in the process.
    """

    def build() -> Image:
        from ka.machine import toolchain, translate

        return toolchain.build(translate.translate(source, exports), exports)

    with _lock:
        if source not in _loaded:
            key = f"{source.__name__} {exports} {system.DESCRIPTION}"
            image, _ = cache.fetch_uncounted(key, build, source.__name__)
            _loaded[source] = keep_for_good(LoadedImage(image, symbols)).addresses
        return _loaded[source]

"""The OpenBLAS that NumPy has loaded, if that is one with threads of its own.

Note [Two pools of threads]
Its threads and ka's each spin for milliseconds after their work, and so hold up the other's. A program that alternates
kernels with products of 128 by 128 ran ten times slower for that. So ka calls it on one thread at a time.
"""

from __future__ import annotations

import ctypes
from functools import cache
from importlib import import_module
from typing import Any

from ka.locks import Lock

_SPELLINGS = ("scipy_{}64_", "scipy_{}", "{}64_", "{}")
_HAS_OWN_THREADS = 1
_NEEDED = ["openblas_get_parallel", "openblas_get_num_threads", "openblas_set_num_threads"]
_NEEDED += [f"{prefix}{name}_" for prefix in "sdcz" for name in ("gemm", "gemv")]


class OpenBlas:
    """Within `with`, its calls use only their caller's thread."""

    def __init__(self, library: Any, spelling: str) -> None:
        self._library, self._spelling = library, spelling
        self._get, self._set = self.function("openblas_get_num_threads"), self.function("openblas_set_num_threads")
        self._lock, self._users, self._threads = Lock(), 0, 1

    def function(self, name: str) -> Any:
        return self._library[self._spelling.format(name)]

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._threads = self._get()
                self._set(1)
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._set(self._threads)


@cache
def find() -> OpenBlas | None:
    """None for another library, and on Windows, where a module does not show what it links to. NumPy then calls it."""
    try:
        library = ctypes.PyDLL(import_module("numpy._core._multiarray_umath").__file__)  # with what it links to
    except (ImportError, OSError):
        return None
    for spelling in _SPELLINGS:
        if all(hasattr(library, spelling.format(name)) for name in _NEEDED):
            blas = OpenBlas(library, spelling)
            return blas if blas.function("openblas_get_parallel")() == _HAS_OWN_THREADS else None
    return None

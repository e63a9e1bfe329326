"""All use of Numba: its pool of threads, which ka shares with the user's `prange` code. None of it is public API."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import NamedTuple

_MODULE = "numba.np.ufunc.parallel"
_LAYERS = {"omp": "omppool", "tbb": "tbbpool", "workqueue": "workqueue"}
_FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/self/stat


class NumbaPool(NamedTuple):
    parallel_for: int  # the address of the function that Numba's own code calls as `numba_parallel_for`
    get_num_threads: int
    layer: str


def is_imported() -> bool:
    return _MODULE in sys.modules


def is_started() -> bool:
    return bool(getattr(sys.modules.get(_MODULE), "_is_initialized", False))


def thread_count() -> int:
    """What `numba.get_num_threads()` would say, without importing Numba or starting its threads."""
    parallel = sys.modules.get(_MODULE)
    if is_started():
        with suppress(AttributeError, TypeError):
            return int(parallel._get_num_threads())  # type: ignore[union-attr]
    if hasattr(parallel, "NUM_THREADS"):
        return int(parallel.NUM_THREADS)  # type: ignore[union-attr]
    wanted = os.environ.get("NUMBA_NUM_THREADS", "")
    return int(wanted) if wanted.isdecimal() and int(wanted) else core_count()


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start() -> NumbaPool | None:
    """None if this Numba has no pool that works, or one that is not as ka knows it."""
    try:
        pool = _start()
    except Exception:
        return None
    return pool if all(type(address) is int and address for address in pool[:2]) else None


def _start() -> NumbaPool:
    import importlib
    import multiprocessing

    parallel = importlib.import_module(_MODULE)
    start_method = multiprocessing.get_start_method(allow_none=True)
    parallel._launch_threads()
    if start_method is None:  # Numba has just fixed it, which would make the user's `set_start_method` fail
        multiprocessing.set_start_method(None, force=True)
    layer = parallel.threading_layer()
    library = importlib.import_module(f"numba.np.ufunc.{_LAYERS[layer]}")
    return NumbaPool(library.parallel_for, library.get_num_threads, layer)


def was_forked() -> bool:
    """Whether this process is a fork, even one made before ka was imported. GNU OpenMP cannot run in one."""
    if sys.platform != "linux":
        return False
    try:
        with open(f"/proc/self/task/{os.getpid()}/stat", "rb") as file:  # qemu makes up /proc/self/stat
            return bool(int(file.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, ValueError, IndexError):
        return False

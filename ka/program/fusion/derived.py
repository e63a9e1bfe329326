"""Overloads for the kernels that passes over a record make."""

from __future__ import annotations

from weakref import WeakValueDictionary

from ka import cache
from ka.ir import Kernel
from ka.ir.printer import show
from ka.ir.verifier import verify
from ka.launch.overloads import Overload
from ka.memory.backends import Backend

_made: WeakValueDictionary[tuple[Backend, str], Overload] = WeakValueDictionary()


def derive(kernel: Kernel, like: Overload) -> Overload:
    """For an edited copy of `like.prepared()`."""
    return overload_of(kernel, like.backend, like.root)


def overload_of(kernel: Kernel, backend: Backend, root: Overload | None = None) -> Overload:
    """For prepared IR. Kernels that print alike share one, which is compiled when it is first launched."""
    digest = cache.digest("prepared\n", show(verify(kernel, "prepared"), exact=True))
    writes = kernel.written_positions()
    made = Overload(backend, digest, lambda: kernel, writes, root)
    made.derived["prepared"] = kernel
    return _made.setdefault((backend, digest), made)

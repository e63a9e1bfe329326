"""Page-locked host memory, which the GPU copies to and from while the host goes on."""

from __future__ import annotations

import sys
from typing import Any

from ka_cuda.driver import PrimaryContext, checked, cu


class PinnedMemory:
    def __init__(self, context: PrimaryContext, nbytes: int) -> None:
        self._context, self._address = context, 0
        with context:
            answer = cu.cuMemHostAlloc(nbytes, cu.CU_MEMHOSTALLOC_PORTABLE)
        self._address = int(checked(answer, f"pin {nbytes} bytes of host memory"))
        self.__array_interface__ = {"version": 3, "data": (self._address, False), "shape": (nbytes,), "typestr": "|u1"}

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing() and self._address and not self._context.guard.forked:
            with self._context:
                cu.cuMemFreeHost(self._address)

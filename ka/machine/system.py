"""Which kind of machine this is. The `platform` module is slow to import, and on Windows slow to answer."""

from __future__ import annotations

import ctypes
import os
import sys

IS_WINDOWS = sys.platform == "win32"
_MACHINE = os.uname().machine if hasattr(os, "uname") else "arm64" if "(ARM64)" in sys.version else "x86_64"
ARCHITECTURE = {"arm64": "aarch64", "amd64": "x86_64"}.get(_MACHINE, _MACHINE)
# Elsewhere LLVM links and loads the code. The variable lets that route be tested here too.
HAS_OWN_LINKER = (sys.platform, ARCHITECTURE) == ("linux", "x86_64") and os.environ.get("KA_LLVM_LOADER") != "1"
DESCRIPTION = f"{sys.platform} {ARCHITECTURE} {'linked' if HAS_OWN_LINKER else 'unlinked'}"  # for the cache's keys


def memory_bytes() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        return int(status[1]) if ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status) else 1 << 40
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

"""Machine code that runs without LLVM, whose import would take longer than the rest of a warm start."""

from __future__ import annotations

import ctypes
import mmap
import sys
from functools import cache
from typing import Any, NamedTuple

from ka.errors import BackendError


class Image(NamedTuple):
    code: bytes
    exports: dict[str, int]  # the offset of each function
    imports: tuple[tuple[str, int], ...]  # C functions, each with the offset at which its address goes
    is_linked: bool = True  # else `code` is an object file, of a format that only LLVM can link


@cache
def c_library() -> Any:
    return ctypes.CDLL(None, use_errno=True)


def c_function(name: str) -> int:
    library: ctypes.CDLL = ctypes.pythonapi  # on POSIX, all that the process has loaded
    if not hasattr(library, name) and sys.platform == "linux":
        library = ctypes.CDLL("libm.so.6")
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


class LoadedImage:
    """An image in executable memory, which is freed with this object."""

    def __init__(self, image: Image, symbols: dict[str, int] | None = None) -> None:
        """What the image imports is looked up in `symbols`, then in the process."""
        symbols = symbols or {}
        if not image.is_linked:
            from ka.machine.toolchain import link_in_memory

            self._owner, self.addresses = link_in_memory(image, symbols)
            return
        memory = self._owner = mmap.mmap(-1, len(image.code), flags=mmap.MAP_PRIVATE)
        memory.write(image.code)
        for name, offset in image.imports:
            memory[offset : offset + 8] = (symbols.get(name) or c_function(name)).to_bytes(8, "little")
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        if c_library().mprotect(ctypes.c_void_p(start), ctypes.c_size_t(len(memory)), mmap.PROT_READ | mmap.PROT_EXEC):
            raise BackendError(
                f"the system refused to make memory executable (errno {ctypes.get_errno()}). "
                "ka needs a security policy that allows just-in-time compilation."
            )
        self.addresses = {name: start + offset for name, offset in image.exports.items()}

"""Machine code that runs without LLVM, whose import would take longer than the rest of a warm start."""

from __future__ import annotations

import ctypes
import mmap
import sys
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, TypeVar

from ka.errors import BackendError
from ka.machine.system import IS_WINDOWS

_T = TypeVar("_T")

# Searched after Python's own library, which on POSIX stands for all that the process has loaded.
_LIBRARIES = {"linux": ("libm.so.6", "libgcc_s.so.1"), "win32": ("ucrtbase", "vcruntime140", "kernel32", "ntdll")}


class Image(NamedTuple):
    code: bytes
    exports: dict[str, int]  # the offset of each function
    imports: tuple[tuple[str, int], ...]  # C functions, each with the offset at which its address goes
    is_linked: bool = True  # else `code` is an object file for LLVM to link, and the offsets mean nothing


def keep_for_good(value: _T) -> _T:
    """Never free `value`, not even at exit, when other threads may still be running code that uses it."""
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(value)
    return value


@cache
def c_library() -> Any:
    return ctypes.CDLL(None, use_errno=True)


@cache
def _library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name) if name else ctypes.pythonapi
    except OSError:
        return None


def c_function(name: str) -> int:
    spellings = (name, f"_{name}") if IS_WINDOWS else (name,)  # as for `_hypotf`
    for spelling in spellings:
        for library in map(_library, ("", *_LIBRARIES.get(sys.platform, ()))):
            with suppress(AttributeError):
                if library is not None:
                    return ctypes.cast(library[spelling], ctypes.c_void_p).value or 0
    raise BackendError(f"compiled code needs the C function {name}, which this system lacks. Use another backend.")


def not_executable(errno: int | None) -> BackendError:
    return BackendError(
        f"the system refused to make memory executable (errno {errno}). "
        "ka needs a security policy that allows just-in-time compilation."
    )


class LoadedImage:
    """An image in executable memory, which is freed with this object."""

    def __init__(self, image: Image, symbols: dict[str, int] | None = None) -> None:
        """What the image imports is looked up in `symbols`, then in the process. One that is missing is an error."""
        found = {name: (symbols or {}).get(name) or c_function(name) for name, _ in image.imports}
        if not image.is_linked:
            from ka.machine.toolchain import link_in_memory

            self._owner, self.addresses = link_in_memory(image, found)
            return
        memory = self._owner = mmap.mmap(-1, len(image.code), flags=mmap.MAP_PRIVATE)
        memory.write(image.code)
        for name, offset in image.imports:
            memory[offset : offset + 8] = found[name].to_bytes(8, "little")
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        if c_library().mprotect(ctypes.c_void_p(start), ctypes.c_size_t(len(memory)), mmap.PROT_READ | mmap.PROT_EXEC):
            raise not_executable(ctypes.get_errno())
        self.addresses = {name: start + offset for name, offset in image.exports.items()}

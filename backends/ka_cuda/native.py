"""Repeats a launch without Python.

The Python path decides the variant and the grid, and leaves them in a table with a range for each tested word. The
machine code of `entry` looks a block up there and calls `cuLaunchKernel`, or declines if it does not find it.
"""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ka.compiler.gpu.program import Piece
from ka_cuda import entry
from ka_cuda.driver import checked, cu

_ROWS = 16
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_new_lock = _python_function("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_release = _python_function("PyThread_release_lock", None, ctypes.c_void_p)


class LaunchConfiguration(NamedTuple):
    """How to launch any block whose tested words are within their ranges."""

    function: int
    piece: Piece
    shared_bytes: int
    ranges: dict[int, tuple[int, int]]  # the least and the greatest, by word


class Gate:
    """A lock that machine code can take too. While Python holds it, native launches decline."""

    def __init__(self) -> None:
        self.address: int = _new_lock()

    def __enter__(self) -> None:
        _acquire(self.address, 1)

    def __exit__(self, *exception: object) -> None:
        _release(self.address)


@cache
def driver_functions() -> tuple[int, ...]:
    names = (b"cuCtxPushCurrent", b"cuCtxPopCurrent", b"cuLaunchKernel")
    return tuple(int(checked(cu.cuGetProcAddress(name, 11030, 0), "find its own functions")) for name in names)


class NativeStream:
    """What machine code knows of a stream."""

    def __init__(self, handle: int, reports: int) -> None:
        self.gate = Gate()
        self._words = (ctypes.c_uint64 * 3)(self.gate.address, handle, reports)
        self.address = ctypes.addressof(self._words)


class LaunchTable:
    """The launches of one kernel that native code may repeat, on any stream of a context."""

    _gate = Gate()  # never held for long, so one serves all tables

    def __init__(
        self, functions: Sequence[int], context: int, default: NativeStream, words: int, tested: Sequence[int]
    ) -> None:
        """`functions` are as `driver_functions` gives them."""
        from ka.machine.helpers import load_helper

        self._added = 0
        self._rows: deque[list[int]] = deque(maxlen=_ROWS)
        self._tested = np.array(tested, np.int64)
        self._table = np.zeros((_ROWS, entry.ROW_KEYS + 2 * len(tested)), np.int64)
        lookup = self._gate.address, words, len(tested), self._tested.ctypes.data, self._table.ctypes.data, 0
        self._words = np.array([*functions, context, default.address, *lookup], np.uint64)
        code, address = load_helper(entry, "launch_by_default", "launch"), self._words.ctypes.data
        self.entry, self.stream_entry = (code["launch_by_default"], address), (code["launch"], address)
        self.launch = partial(_ENTRY(code["launch"]), address)  # of a block and a stream's address

    def add(self, ends: tuple[list[int], list[int]], function: int, piece: Piece, shared: int) -> None:
        """`ends` are as `VariantChooser.neighbours` gives them. The oldest row makes way."""
        arguments = memoryview(piece.arguments).cast("q")
        row = [function, *piece.grid, *piece.threads, shared, *arguments, *ends[0], *ends[1]]
        with self._gate:
            if row not in self._rows:
                self._table[self._added % _ROWS] = row
                self._rows.append(row)
                self._added += 1
                self._words[entry.ROW_COUNT] = len(self._rows)

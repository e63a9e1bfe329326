"""Repeats a launch without Python.

The Python path decides the variant and the grid, and leaves them in a table with a range for each tested word. A few
lines of machine code look a block up there and call `cuLaunchKernel`, or decline if they do not find it.
"""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ka.abi.contract import DECLINED, LAUNCHED
from ka.compiler.gpu.program import PIECE, Piece
from ka_cuda.driver import checked, cu

BUFFER_POINTER, BUFFER_SIZE = 1, 2  # keys in the `extra` of `cuLaunchKernel`
TAIL_BYTES = PIECE.size + 8  # a kernel's parameters are the block, the piece, and the report buffer's address
_ROWS = 16
_FIELDS = "gate acquire release push pop launch context stream block_bytes keys tested rows row_words table".split()
_ROW = "function grid_x grid_y grid_z threads_x threads_y threads_z shared".split()
# The tail follows, then the least tested words, then the greatest.
_KEY_AT = len(_ROW) + TAIL_BYTES // 8


def _read(names: Sequence[str], base: str) -> str:
    return "\n  ".join(
        f"%{name}.at = getelementptr i64, ptr {base}, i64 {n}\n  %{name} = load i64, ptr %{name}.at\n  "
        f"%{name}.p = inttoptr i64 %{name} to ptr\n  %{name}.i = trunc i64 %{name} to i32"
        for n, name in enumerate(names)
    )


_ENTRY = f"""
define i32 @entry(ptr %fields, ptr %block) {{
start:
  {_read(_FIELDS[:3], "%fields")}
  %extra = alloca [5 x i64]
  %size = alloca i64
  %popped = alloca i64
  %entered = call i32 %acquire.p(ptr %gate.p, i32 0)
  %shut = icmp eq i32 %entered, 0
  br i1 %shut, label %busy, label %inside
busy:
  ret i32 {DECLINED}
inside:
  %others = getelementptr i64, ptr %fields, i64 3
  {_read(_FIELDS[3:], "%others")}
  br label %search
search:
  %r = phi i64 [0, %inside], [%r.next, %compare]
  %r.next = add i64 %r, 1
  %offset = mul i64 %r, %row_words
  %row = getelementptr i64, ptr %table.p, i64 %offset
  %key = getelementptr i64, ptr %row, i64 {_KEY_AT}
  %exhausted = icmp eq i64 %r, %rows
  br i1 %exhausted, label %leave, label %compare
compare:
  %k = phi i64 [0, %search], [%k.next, %equal]
  %k.next = add i64 %k, 1
  %number.at = getelementptr i64, ptr %tested.p, i64 %k
  %number = load i64, ptr %number.at
  %word.at = getelementptr i64, ptr %block, i64 %number
  %word = load i64, ptr %word.at
  %low.at = getelementptr i64, ptr %key, i64 %k
  %low = load i64, ptr %low.at
  %high.at = getelementptr i64, ptr %low.at, i64 %keys
  %high = load i64, ptr %high.at
  %above = icmp sge i64 %word, %low
  %below = icmp sle i64 %word, %high
  %same = and i1 %above, %below
  br i1 %same, label %equal, label %search
equal:
  %all = icmp eq i64 %k.next, %keys
  br i1 %all, label %found, label %compare
found:
  {_read(_ROW, "%row")}
  %bytes = add i64 %block_bytes, {TAIL_BYTES}
  %parameters = alloca i8, i64 %bytes, align 16
  br label %copy
copy:
  %b = phi i64 [0, %found], [%b.next, %copy]
  %b.next = add i64 %b, 8
  %in_block = icmp ult i64 %b, %block_bytes
  %past = sub i64 %b, %block_bytes
  %tail = getelementptr i64, ptr %row, i64 {len(_ROW)}
  %from.tail = getelementptr i8, ptr %tail, i64 %past
  %from.block = getelementptr i8, ptr %block, i64 %b
  %from = select i1 %in_block, ptr %from.block, ptr %from.tail
  %to = getelementptr i8, ptr %parameters, i64 %b
  %copied = load i64, ptr %from
  store i64 %copied, ptr %to
  %full = icmp eq i64 %b.next, %bytes
  br i1 %full, label %ready, label %copy
ready:
  store i64 %bytes, ptr %size
  store [5 x i64] [i64 {BUFFER_POINTER}, i64 0, i64 {BUFFER_SIZE}, i64 0, i64 0], ptr %extra
  %extra.1 = getelementptr i64, ptr %extra, i64 1
  %extra.3 = getelementptr i64, ptr %extra, i64 3
  store ptr %parameters, ptr %extra.1
  store ptr %size, ptr %extra.3
  %pushed = call i32 %push.p(ptr %context.p)
  %current = icmp eq i32 %pushed, 0
  br i1 %current, label %go, label %leave
go:
  %status = call i32 %launch.p(ptr %function.p, i32 %grid_x.i, i32 %grid_y.i, i32 %grid_z.i, i32 %threads_x.i,
      i32 %threads_y.i, i32 %threads_z.i, i32 %shared.i, ptr %stream.p, ptr null, ptr %extra)
  call i32 %pop.p(ptr %popped)
  %queued = icmp eq i32 %status, 0
  %answer = select i1 %queued, i32 {LAUNCHED}, i32 {DECLINED}
  br label %leave
leave:
  %result = phi i32 [{DECLINED}, %search], [{DECLINED}, %ready], [%answer, %go]
  call void %release.p(ptr %gate.p)
  ret i32 %result
}}
"""


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_new_lock = _python_function("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_release = _python_function("PyThread_release_lock", None, ctypes.c_void_p)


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


class LaunchTable:
    """The launches of one kernel on one stream that native code may repeat."""

    def __init__(
        self, gate: Gate, functions: Sequence[int], context: int, stream: int, words: int, tested: Sequence[int]
    ) -> None:
        """`functions` are as `driver_functions` gives them."""
        from ka.machine import helpers as machine_code

        self._gate, self._added = gate, 0
        self._rows: deque[list[int]] = deque(maxlen=_ROWS)
        self._tested = np.array(tested, np.int64)
        self._table = np.zeros((_ROWS, _KEY_AT + 2 * len(tested)), np.int64)
        locking = [ctypes.cast(function, ctypes.c_void_p).value for function in (_acquire, _release)]
        table = [len(tested), self._tested.ctypes.data, 0, self._table.shape[1], self._table.ctypes.data]
        self._fields = np.array([gate.address, *locking, *functions, context, stream, 8 * words, *table], np.uint64)
        self.entry: tuple[int, int] = machine_code.load(_ENTRY, "entry"), self._fields.ctypes.data

    def add(self, ends: tuple[list[int], list[int]], function: int, piece: Piece, shared: int, tail: bytes) -> None:
        """`ends` are as `Launches.neighbours` gives them. The oldest row makes way."""
        row = [function, *piece.grid, *piece.threads, shared, *memoryview(tail).cast("q"), *ends[0], *ends[1]]
        with self._gate:
            if row not in self._rows:
                self._table[self._added % _ROWS] = row
                self._rows.append(row)
                self._added += 1
                self._fields[_FIELDS.index("rows")] = len(self._rows)

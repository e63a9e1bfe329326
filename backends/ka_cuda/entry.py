"""The machine code that repeats a launch, in the notation of `ka.machine.words`. `native` fills in what it reads."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ka.abi.contract import DECLINED, LAUNCHED
from ka.compiler.gpu.program import PIECE

if TYPE_CHECKING:
    from ka.machine.words import array, c, c_int, call_int, set_word, stack, word

BUFFER_POINTER, BUFFER_SIZE = 1, 2  # keys in the `extra` of `cuLaunchKernel`
PIECE_WORDS = PIECE.size // 8  # a kernel's parameters are the block, the piece, and the report buffer's address

# The words of a table. The first three are the driver's functions.
PUSH, POP, LAUNCH, CONTEXT, DEFAULT_STREAM, TABLE_GATE, BLOCK_WORDS, KEYS, TESTED, ROWS, ROW_COUNT = range(11)
# The words of a stream.
STREAM_GATE, HANDLE, REPORTS = range(3)
# A row has the first eight arguments of `cuLaunchKernel`, the piece, the least tested words, then the greatest.
ROW_PIECE = 8
ROW_KEYS = ROW_PIECE + PIECE_WORDS


def launch_by_default(table: int, block: int) -> int:
    return launch(table, block, 0)


def launch(table: int, block: int, stream: int) -> int:
    words, row = word(table, BLOCK_WORDS), stack(ROW_KEYS)
    if not copy_row(table, block, row):
        return DECLINED
    if not stream:
        stream = word(table, DEFAULT_STREAM)
    count = words + PIECE_WORDS + 1
    parameters = stack(count)
    copy_words(parameters, block, words)
    copy_words(parameters + 8 * words, row + 8 * ROW_PIECE, PIECE_WORDS)
    set_word(parameters, count - 1, word(stream, REPORTS))
    if not c_int.PyThread_acquire_lock(word(stream, STREAM_GATE), 0):
        return DECLINED
    extra = array(BUFFER_POINTER, parameters, BUFFER_SIZE, array(8 * count), 0)
    failed = call_int(word(table, PUSH), word(table, CONTEXT))
    if not failed:
        failed = call_driver(word(table, LAUNCH), row, word(stream, HANDLE), extra)
        call_int(word(table, POP), stack(1))
    c.PyThread_release_lock(word(stream, STREAM_GATE))
    return DECLINED if failed else LAUNCHED


def call_driver(function: int, row: int, handle: int, extra: int) -> int:
    x, y, z, width, height, depth = word(row, 1), word(row, 2), word(row, 3), word(row, 4), word(row, 5), word(row, 6)
    return call_int(function, word(row, 0), x, y, z, width, height, depth, word(row, 7), handle, 0, extra)


def copy_row(table: int, block: int, target: int) -> int:
    """Whether a row covers the block. It is copied, since the driver may keep a launch waiting for long."""
    if not c_int.PyThread_acquire_lock(word(table, TABLE_GATE), 0):
        return False
    found = False
    for n in range(word(table, ROW_COUNT)):
        row = word(table, ROWS) + 8 * n * (ROW_KEYS + 2 * word(table, KEYS))
        if covers(table, row, block):
            copy_words(target, row, ROW_KEYS)
            found = True
            break
    c.PyThread_release_lock(word(table, TABLE_GATE))
    return found


def covers(table: int, row: int, block: int) -> int:
    keys = word(table, KEYS)
    for k in range(keys):
        value = word(block, word(word(table, TESTED), k))
        if value < word(row, ROW_KEYS + k) or value > word(row, ROW_KEYS + keys + k):
            return False
    return True


def copy_words(target: int, source: int, count: int) -> None:
    for n in range(count):
        set_word(target, n, word(source, n))

"""The machine code of a replay, in the notation of `ka.machine.words`. `replay` fills in what it reads."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ka.machine.words import call_int, set_word, stack, word

# The words of a table. The first five are the driver's functions. Without a graph, `EXECUTABLE` is 0.
PUSH, POP, LAUNCH, UPDATE, LAUNCH_GRAPH, CONTEXT, STREAM, EXECUTABLE, ROWS, COUNT = range(10)
# A row stands for one kernel. It starts with a `CUDA_KERNEL_NODE_PARAMS`, whose sizes take half a word each.
# A library's call has no function, and its patches allow only the addresses with which it was captured.
FUNCTION, GRID_XY, GRID_Z_WIDTH, HEIGHT_DEPTH, SHARED_BYTES, _, EXTRA = range(7)
NODE, PARAMETERS, PATCHES, PATCH_COUNT, IS_STALE, SIZE, EXTRA_WORDS = range(9, 16)
ROW_WORDS = EXTRA_WORDS + 5
# A patch sets a word of the parameters to `BASE` plus a value. The row's function takes it from `LOW` to `HIGH`.
WORD, VALUE, BASE, LOW, HIGH, PATCH_WORDS = range(6)
GRAPH_FAILED = -1  # and nothing was launched. Below it, `OUT_OF_RANGE - n` says that row `n` must be configured again
OUT_OF_RANGE = -2
_HALF = (1 << 32) - 1


def _row(table: int, number: int) -> int:
    return word(table, ROWS) + 8 * ROW_WORDS * number


def _patch(row: int, values: int) -> int:
    """Whether the row's function takes these values."""
    parameters = word(row, PARAMETERS)
    for n in range(word(row, PATCH_COUNT)):
        patch = word(row, PATCHES) + 8 * PATCH_WORDS * n
        new = word(patch, BASE) + word(values, word(patch, VALUE))
        if new < word(patch, LOW) or new > word(patch, HIGH):
            return False
        if new != word(parameters, word(patch, WORD)):
            set_word(parameters, word(patch, WORD), new)
            set_word(row, IS_STALE, True)
    return True


def _launch_graph(table: int) -> int:
    for number in range(word(table, COUNT)):
        row = _row(table, number)
        if word(row, IS_STALE):
            if call_int(word(table, UPDATE), word(table, EXECUTABLE), word(row, NODE), row):
                return GRAPH_FAILED
            set_word(row, IS_STALE, False)
    if call_int(word(table, LAUNCH_GRAPH), word(table, EXECUTABLE), word(table, STREAM)):
        return GRAPH_FAILED
    return word(table, COUNT)


def _launch_rows(table: int, first: int, stop: int) -> int:
    for number in range(first, stop):
        row = _row(table, number)
        xy, zw, hd = word(row, GRID_XY), word(row, GRID_Z_WIDTH), word(row, HEIGHT_DEPTH)
        x, y, z, width, height, depth = xy & _HALF, xy >> 32, zw & _HALF, zw >> 32, hd & _HALF, hd >> 32
        function, shared, stream = word(row, FUNCTION), word(row, SHARED_BYTES), word(table, STREAM)
        if call_int(word(table, LAUNCH), function, x, y, z, width, height, depth, shared, stream, 0, word(row, EXTRA)):
            return number
    return stop


def replay(table: int, values: int, first: int, patched: int) -> int:
    """The first row that was not launched, or a negative outcome. The rows before `patched` have these values."""
    has_graph, stop = word(table, EXECUTABLE) and not first, patched
    while stop < word(table, COUNT) and (has_graph or word(_row(table, stop), FUNCTION)):
        if not _patch(_row(table, stop), values):
            return OUT_OF_RANGE - stop
        stop += 1
    if call_int(word(table, PUSH), word(table, CONTEXT)):
        return first
    outcome = _launch_graph(table) if has_graph else _launch_rows(table, first, stop)
    call_int(word(table, POP), stack(1))
    return outcome

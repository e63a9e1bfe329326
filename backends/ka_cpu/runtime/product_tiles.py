"""The machine code that gives tiles of a matrix product to BLAS. Python never runs this; see `ka.machine.words`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ka.machine.words import array, call, word

A, B, PRODUCT, TABLE = range(4)  # the words of a block
# Those of its table. Strides are in bytes. Fortran takes each number by its address, and so does not mind its width.
FUNCTION, ONE, ZERO, ITEM_BYTES, ROWS, COLUMNS, LENGTH, HEIGHT, WIDTH = range(9)
A_TURN, A_LEAD, A_BETWEEN, A_DOWN, B_TURN, B_LEAD, B_BETWEEN, B_ACROSS = range(9, 17)
_AS_IT_IS, _TURNED = TURNS = b"NT"


def multiply_tiles(block: int, box: int, _scratch: int, _reports: int, _flags: int) -> None:
    """With a kernel's signature. The tiles are the same however threads share them, and so are the digits."""
    table = word(block, TABLE)
    rows, columns, height, width = word(table, ROWS), word(table, COLUMNS), word(table, HEIGHT), word(table, WIDTH)
    down, across = (rows + height - 1) // height, (columns + width - 1) // width
    for tile in range(word(box, 0), word(box, 1)):
        matrix, row, column = tile // (down * across), tile // across % down * height, tile % across * width
        a = word(block, A) + matrix * word(table, A_BETWEEN) + row * word(table, A_DOWN)
        b = word(block, B) + matrix * word(table, B_BETWEEN) + column * word(table, B_ACROSS)
        product = word(block, PRODUCT) + ((matrix * rows + row) * columns + column) * word(table, ITEM_BYTES)
        _multiply(table, array(min(width, columns - column), min(height, rows - row)), a, b, product)


def _multiply(table: int, sizes: int, a: int, b: int, product: int) -> None:
    """The transposed product, from the transposed factors."""
    a_turn, a_lead, b_turn, b_lead = table + 8 * A_TURN, table + 8 * A_LEAD, table + 8 * B_TURN, table + 8 * B_LEAD
    function, one, zero = word(table, FUNCTION), word(table, ONE), word(table, ZERO)
    k, lead = table + 8 * LENGTH, table + 8 * COLUMNS
    if word(table, COLUMNS) == 1:
        _multiply_vector(table, word(table, A_TURN) == _AS_IT_IS, sizes + 8, a, a_lead, b, b_lead, product)
    elif word(table, ROWS) == 1:
        _multiply_vector(table, word(table, B_TURN) == _TURNED, sizes, b, b_lead, a, array(1), product)
    else:
        call(function, b_turn, a_turn, sizes, sizes + 8, k, one, b, b_lead, a, a_lead, zero, product, lead, 1, 1)


def _multiply_vector(
    table: int, is_turned: int, n: int, matrix: int, lead: int, vector: int, step: int, product: int
) -> None:
    gemv, one, zero, k = word(table, FUNCTION), word(table, ONE), word(table, ZERO), table + 8 * LENGTH
    turn, rows, columns = array(_TURNED if is_turned else _AS_IT_IS), k if is_turned else n, n if is_turned else k
    call(gemv, turn, rows, columns, one, matrix, lead, vector, step, zero, product, array(1), 1)

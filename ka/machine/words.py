"""What helpers in machine code are written with: a subset of Python in which every value is a signed 64-bit word.

A helper is a module of functions that Python never calls. `translate` gives it meaning, and `load_helper` loads it.

- Statements: assignment (also of tuples), `if`, `while`, `for` over `range`, `break`, `continue` and `return`.
- Expressions: integer operators, single comparisons, `a if test else b`, `min`, `max` and calls.
- Comparisons, `and`, `or` and `not` give 0 or 1. `//` and `%` truncate. Arithmetic wraps round.
- Globals and their attributes are constants. The name of one of the module's functions is its address.
- Of an `if` on a global `bool`, only the branch taken is translated, so the other may call what this system lacks.

The names below have no values in Python, so a helper imports them for type checkers alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# These take an address, and the number of a word from there.
word: Callable[[int, int], int]
set_word: Callable[[int, int, int], None]
atomic_word: Callable[[int, int], int]  # acquires, and never passes an earlier `fetch_add` or `compare_exchange`
set_atomic_word: Callable[[int, int, int], None]  # releases
fetch_add: Callable[[int, int, int], int]  # gives the old word
compare_exchange: Callable[[int, int, int, int], int]  # (..., expected, new), and gives the old word

int32: Callable[[int], int]  # at an address
stack: Callable[[int], int]  # the address of that many words, which last until the function returns
array: Callable[..., int]  # (a, b, ...): likewise, of these words
pause: Callable[[], None]  # tells the processor that this is a spin-wait

# A function that returns a C `int` sets only half of a word, so it needs the second form of each pair.
c: Any  # `c.name(...)` calls a function of the process, or one of the `symbols` given to `load_helper`
c_int: Any
call: Callable[..., int]  # (address, ...)
call_int: Callable[..., int]
symbols: Any  # `symbols.name` is the address given to `load_helper` under that name

"""What helpers in machine code are written with: a subset of Python in which every value is a signed 64-bit word.

A helper is a module of functions that Python never calls. `translate` gives it its meaning and `helpers.load` loads it.

- Statements: assignment (also of tuples), `if`, `while`, `for` over `range`, `break`, `continue` and `return`.
- Expressions: integer operators, single comparisons, `a if test else b`, `min`, `max` and calls.
- Comparisons, `and`, `or` and `not` give 0 or 1. `//` and `%` truncate. Arithmetic wraps round.
- Globals and their attributes are constants. The name of one of the module's functions is its address.

The names below have no values in Python, so a helper imports them for type checkers alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# These take an address, and the number of a word from there.
word: Callable[[int, int], int]
set_word: Callable[[int, int, int], None]
atomic_word: Callable[[int, int], int]  # acquires
set_atomic_word: Callable[[int, int, int], None]  # releases
fetch_add: Callable[[int, int, int], int]  # gives the old word
compare_exchange: Callable[[int, int, int, int], int]  # (..., expected, new), and gives the old word

int32: Callable[[int], int]  # at an address
stack: Callable[[int], int]  # the address of that many words, which last until the function returns
array: Callable[..., int]  # (a, b, ...): likewise, of these words

# A function that returns a C `int` sets only half of a word, so it needs the second form of each pair.
c: Any  # `c.name(...)` calls a function of the process, or one of the `symbols` given to `helpers.load`
c_int: Any
call: Callable[..., int]  # (address, ...)
call_int: Callable[..., int]
symbols: Any  # `symbols.name` is the address given to `helpers.load` under that name
# The earlier notation, until the launcher has moved.
shared: int  # the address of the words that `switch` fills in
call_entry: Callable[[int, int, int], int]  # an `Executable.native_entry`, its context and a block


class _Api:
    def __getattr__(self, name: str) -> Callable[..., int]:
        raise AttributeError(f"{name} can be called only from translated code")


api = _Api()

# The functions of CPython that are used: the LLVM type of the result, and the number of parameters.
API = {
    "Py_DecRef": ("void", 1),
    "Py_IncRef": ("void", 1),
    "PyDict_GetItem": ("i64", 2),
    "PyErr_Clear": ("void", 0),
    "PyErr_ExceptionMatches": ("i32", 1),
    "PyErr_Occurred": ("i64", 0),
    "PyEval_RestoreThread": ("void", 1),
    "PyEval_SaveThread": ("i64", 0),
    "PyLong_AsLongLong": ("i64", 1),
    "PyLong_AsLongLongAndOverflow": ("i64", 2),
    "PyLong_FromLongLong": ("i64", 1),
    "PyObject_CallNoArgs": ("i64", 1),
    "PyObject_CallOneArg": ("i64", 2),
    "PyObject_GenericGetDict": ("i64", 2),
    "PyObject_GetAttr": ("i64", 2),
    "PyObject_GetAttrString": ("i64", 2),
    "PyObject_RichCompareBool": ("i32", 3),
    "PyObject_Vectorcall": ("i64", 4),
    "PyTuple_New": ("i64", 1),
    "_PyType_Lookup": ("i64", 2),
}
